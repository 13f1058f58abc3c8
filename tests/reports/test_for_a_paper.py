"""DeLong's method, and tables and paragraphs that can be pasted into a paper."""

import math
import pickle
import re
import shutil
import subprocess

import numpy as np
import pytest
from registry import fed
from scipy import stats

from deepml import metrics
from deepml.reports import ClassificationReport, MetricReport, RegressionReport, compare, table

RANDOM = np.random.default_rng(0)
TARGET = (RANDOM.random(80) < 0.4).astype(int)
# Rounded, so that there are ties.
A, B = (stats.norm.cdf(RANDOM.normal(size=80) + gap * TARGET - 0.5).round(1) for gap in (0.7, 1.6))
NAMES = ["50% & $x_1$", "β ≥ 2", "a_long_name_without_any_space_" * 2, "word " * 14, "W" * 40]


def ranked(scores, target=TARGET, classes=1, **info):
    weighted = "sample_weight" in info
    members = {"auroc": metrics.AUROC(classes), "ap": metrics.MeanAveragePrecision(classes)}
    report = ClassificationReport(classes, metrics=members, sample_weights=weighted)
    report.update(scores, target, **info)
    return report


def delong(scores, target):
    """Each model's area, and their covariance, as the paper defines them."""
    x, y = scores[:, target == 1, None], scores[:, None, target == 0]
    psi = (x > y) + (x == y) / 2
    s10, s01 = np.cov(psi.mean(2)), np.cov(psi.mean(1))
    return psi.mean((1, 2)), s10 / psi.shape[1] + s01 / psi.shape[2]


def test_delongs_interval_and_test():
    (a, b), covariance = delong(np.array([A, B]), TARGET)
    wanted = a, *stats.norm.interval(0.9, a, math.sqrt(covariance[0, 0]))
    assert ranked(A).interval("auroc", level=0.9, method="delong") == pytest.approx(wanted)
    error = math.sqrt([-1, 1] @ covariance @ [-1, 1])
    wanted = b - a, *stats.norm.interval(0.95, b - a, error), 2 * stats.norm.sf((b - a) / error)
    found = compare(ranked(A), ranked(B), "auroc", method="delong")
    assert (found.difference, found.low, found.high, found.p_value) == pytest.approx(wanted)
    assert "DeLong" in found.methods_text()
    both = table({"a": ranked(A), "b": ranked(B)}, "auroc", baseline="a", method="delong")
    assert both.to_dict()["rows"][1]["p_value"] == pytest.approx(wanted[3])
    assert compare(ranked(A), ranked(A), "auroc", method="delong").p_value == 1


def test_delong_takes_one_class_of_several():
    target = np.arange(60) % 3
    scores = np.random.default_rng(1).dirichlet([1, 1, 1], 60)
    (area, _), covariance = delong(scores.T[[2, 2]], target == 2)
    found = ranked(scores, target, 3).interval("auroc", of_class=2, method="delong")
    assert found[1:] == pytest.approx(stats.norm.interval(0.95, area, covariance[0, 0] ** 0.5))
    with pytest.raises(ValueError, match="binary task or of one class"):
        ranked(scores, target, 3).interval("auroc", method="delong")


@pytest.mark.parametrize(
    ("key", "info"),
    [
        ("ap", {}),
        ("f1", {}),
        ("auroc", {"groups": np.arange(80) // 2}),
        ("auroc", {"sample_weight": A + 1}),
    ],
)
def test_delong_refuses_what_it_does_not_cover(key, info):
    a, b = ranked(A, **info), ranked(B, **info)
    with pytest.raises(ValueError, match="delong"):
        a.interval(key, method="delong")
    with pytest.raises(ValueError, match="delong"):
        compare(a, b, key, method="delong")
    assert math.isnan(a.to_dict(method="delong")["summary"][key]["low"])


def test_delong_claims_no_certainty_for_a_perfect_ranking():
    assert math.isnan(ranked(TARGET * 0.8 + 0.1).interval("auroc", method="delong").low)


def classifiers(classes, samples, skills, names=None):
    rng, target = np.random.default_rng(0), np.arange(samples) % classes
    members = {"auroc": metrics.AUROC(classes), "mcc": metrics.MatthewsCorrCoef(classes)}
    return {
        name: fed(
            ClassificationReport(classes, class_names=names, metrics=members),
            (rng.normal(size=(samples, classes)) + skill * np.eye(classes)[target], target),
        )
        for name, skill in skills.items()
    }


@pytest.mark.parametrize("baseline", ["weak", "strong"])
def test_a_mark_agrees_with_the_p_value_beside_it(baseline):
    models = classifiers(8, 400, {"weak": 1.5, "strong": 2.1})
    rows = table(models, "recall", baseline=baseline, by_class=True).to_dict()["rows"]
    p_values = [row["p_value"] for row in rows if row["model"] != baseline]
    tied = [a["tied"] or b["tied"] for a, b in zip(rows[:8], rows[8:], strict=True)]
    assert tied == [p >= 0.05 for p in p_values]
    assert any(row["p_uncorrected"] < 0.05 <= row["p_value"] for row in rows)


def test_a_p_value_at_its_floor_is_a_bound():
    models = classifiers(3, 120, {"weak": 0.2, "strong": 4})
    found = compare(*models.values(), "f1")
    assert "p < 0.001:" in str(found) == str(pickle.loads(pickle.dumps(found)))
    assert "p < 0.005:" in str(compare(*models.values(), "f1", resamples=200))
    assert str(table(models, ["f1", "precision", "mcc"], baseline="weak")).count("<0.001") == 3


@pytest.fixture(scope="module")
def tables():
    skills = {"U-Net [2015]": 2, "Ours, with a rather long name_and_suffix": 2.5, "a&b": 2.4}
    models = classifiers(30, 300, skills, NAMES + [f"class {n}" for n in range(25)])
    options = {"baseline": "U-Net [2015]", "resamples": 100}
    keys = ["accuracy", "recall", "precision", "auroc", "mcc"]
    return table(models, keys, **options), table(models, "recall", by_class=True, **options)


def test_latex_is_one_tabular_with_readable_headers_and_comments(tables):
    by_key, by_class = (each.to_latex() for each in tables)
    for latex in (by_key, by_class):
        body, notes = latex.split(r"\end{tabular}")
        assert body.count(r"\begin{tabular}") == 1
        assert all(line.startswith("% ") for line in notes.splitlines()[1:])
    assert re.search("Accuracy.*AUROC.*MCC", by_key)
    assert re.search(r"\nclass 24 .*\n(.*\n){0,2}Mean ", by_class)
    assert r"$\beta$ $\geq$ 2" in by_class


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX")
def test_latex_fits_the_page_of_an_article(tables, tmp_path):
    sources = (each.to_latex(percent=percent) for each in tables for percent in (False, True))
    body = "\n\\newpage\n".join([*sources, ranked(A).to_latex()])
    (tmp_path / "a.tex").write_text(
        rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}"
    )
    command = "pdflatex", "-interaction=nonstopmode", "a.tex"
    log = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert "Overfull" not in log


def test_the_paragraph_tells_a_class_from_the_mean():
    report = ClassificationReport(3, metrics={"auroc": metrics.AUROC(3, bins=50, from_logits=True)})
    target = np.r_[np.arange(59) % 2, 2]
    report.update(np.random.default_rng(0).normal(size=(60, 3)) + np.eye(3)[target], target)
    assert report.interval("f1").low > 0
    text = report.methods_text()
    assert "An interval is missing in single classes of " in text
    assert "50 bins" in text
    assert "a class without positives or without negatives is left out" in text


def test_the_paragraph_says_that_matching_drops_empty_images():
    report = MetricReport({"f1": metrics.InstanceMatching(per_image=True)})
    assert "without an object on either side is left out" in report.methods_text()


def test_a_caution_gives_no_advice_that_would_be_refused():
    shown = str(fed(RegressionReport(), (A[:20], B[:20])))
    assert "can go unseen" in shown
    assert "conservative" not in shown

"""Intervals and tests against the textbooks, and the table of several models."""

import csv
import io
import math
from xml.etree import ElementTree

import numpy as np
import pytest
from cases import errors, right_on
from registry import fed
from scipy import special, stats

from benchmarks import coverage
from deepml import metrics as m
from deepml.reports import (
    ClassificationReport,
    RegressionReport,
    SegmentationReport,
    compare,
    table,
)


def ranking(scores, target):
    return fed(ClassificationReport(metrics={"auroc": m.AUROC()}), (scores, target))


def delong(target, *models):
    """The areas and their covariance."""
    pairs = np.array([np.sign(s[target == 1, None] - s[target == 0]) / 2 + 0.5 for s in models])
    spread = sum(np.atleast_2d(np.cov(pairs.mean(axis))) / pairs.shape[3 - axis] for axis in (1, 2))
    return pairs.mean((1, 2)), spread


@pytest.mark.slow
@pytest.mark.parametrize("name", coverage.QUICK)
def test_a_sample_of_the_simulation(name):
    """With 200 trials, a share has a standard error of about 0.015."""
    found = coverage.CELLS[name](200)
    assert found.share <= 0.095 if found.is_a_test else found.share >= 0.9
    assert not found.width > 1.3


def test_proportions_are_exact():
    class MissRate(m.ConfusionMetric):
        def score(self, counts):
            return counts.fn / (counts.fn + counts.tp)

    members = {"specificity": m.Specificity(), "miss": MissRate()}
    preds, target = np.repeat([[1, 0, 1, 0], [1, 1, 0, 0]], [40, 0, 3, 17], 1)
    report = fed(ClassificationReport(metrics=members), (preds, target))
    wanted = {"accuracy": (57, 60), "recall": (40, 40), "precision": (40, 43)}
    for key, counts in (wanted | {"specificity": (17, 20), "miss": (0, 40)}).items():
        assert report.interval(key)[1:] == pytest.approx(stats.binomtest(*counts).proportion_ci())
    assert report.to_dict()["methods"]["recall"] == "exact (Clopper-Pearson)"


def test_a_class_against_the_rest_is_exact():
    members = {"specificity": m.Specificity(3)}
    report = fed(ClassificationReport(3, metrics=members), ([0, 0, 1, 1, 2, 2], [0, 1, 1, 1, 1, 2]))
    for key, label, counts in (("recall", 1, (2, 4)), ("specificity", 0, (4, 5))):
        wanted = stats.binomtest(*counts).proportion_ci()
        assert report.interval(key, of_class=label)[1:] == pytest.approx(wanted)


def test_no_mistake_gives_no_certainty():
    target = np.arange(40) % 2
    masks = fed(SegmentationReport(2), [np.tile(target, (40, 2, 1))] * 2)
    for report in (ranking(target * 0.9, target), masks):
        for key, ends in report.to_dict()["summary"].items():
            assert ends["low"] < 0.95 < ends["value"] == ends["high"] == 1, key
            result = compare(report, report, key)
            assert result.low < 0 < result.high, key


@pytest.mark.parametrize(
    ("report", "key", "reason"),
    [
        (lambda: errors([0] * 9), "rmse", "nothing bounds what others might score"),
        (lambda: right_on([1, 0, 1], groups=["one"] * 3), "accuracy", "too few groups"),
        (lambda: ranking([0.9, 0.4, 0.95, 0.1], [1, 0, 0, 0]), "auroc", "too few samples"),
    ],
)
def test_a_missing_interval_has_its_reason(report, key, reason):
    assert math.isnan(report().interval(key).low)
    assert reason in report().to_dict()["convention"]


def test_a_rare_class_rests_on_its_own_images():
    """Images without the class add nothing to what is known of it."""
    preds, target = np.zeros((2, 100, 10), int)
    target[:4], preds[:4] = 1, np.arange(10) < np.array([[5], [6], [8], [9]])
    rare, alone = (
        fed(SegmentationReport(), (preds[:n], target[:n])).interval("iou") for n in (100, 4)
    )
    assert rare.high - rare.low >= alone.high - alone.low


@pytest.mark.parametrize(("losses", "gains"), [(0, 2), (3, 11), (400, 470), (0, 0)])
def test_accuracy_gets_mcnemars_p(losses, gains):
    a, b = np.repeat([[1, 0, 1, 0], [0, 1, 1, 0]], [losses, gains, 900, 70], 1)
    result = compare(right_on(a), right_on(b), "accuracy")
    assert result.p_value == pytest.approx(
        stats.binomtest(gains, losses + gains).pvalue if gains else 1
    )
    assert result.low < result.difference < result.high
    assert (result.low > 0) == (result.p_value < 0.05)


def test_two_groups_decide_nothing():
    groups = np.arange(200) % 2
    a, b = (right_on(np.arange(200) >= wrong, groups=groups) for wrong in (101, 4))
    result = compare(a, b, "accuracy")
    assert (result.p_value, result.low < 0, str(result).endswith("undecided")) == (0.5, True, True)


def test_auroc_is_close_to_delong():
    rng = np.random.default_rng(0)
    target, shared = np.arange(600) % 2, rng.normal(size=600)
    a, b = (shared + rng.normal(size=600) / 2 + gain * target for gain in (1.5, 1.65))
    areas, covariance = delong(target, a, b)
    error = math.sqrt(covariance[0, 0])
    ends = ranking(a, target).interval("auroc")[1:]
    assert ends == pytest.approx(stats.norm.interval(0.95, areas[0], error), abs=error / 4)

    error = math.sqrt(covariance.trace() - 2 * covariance[0, 1])
    result = compare(ranking(a, target), ranking(50 * b + 7, target), "auroc", resamples=20_000)
    wanted = stats.norm.interval(0.95, areas[1] - areas[0], error)
    assert (result.low, result.high) == pytest.approx(wanted, abs=error / 10)
    assert result.p_value == pytest.approx(
        2 * stats.norm.sf(abs(result.difference) / error), abs=0.02
    )


def test_a_monotone_rescaling_is_no_difference():
    target = np.arange(80) % 2
    logits = np.random.default_rng(0).normal(target, 1)
    result = compare(ranking(logits, target), ranking(special.expit(logits) ** 3, target), "auroc")
    assert (result.difference, result.low, result.high, result.p_value) == (0, 0, 0, 1)


def test_the_verdict_follows_the_scores_direction():
    result = compare(errors(np.arange(2.0, 12)), errors([*range(1, 10), 11.5]), "mae")
    assert (result.difference < 0, str(result).endswith("b is better")) == (True, True)
    assert result.regressions == [(9, 0.5)]


@pytest.mark.filterwarnings("error")
def test_an_infinite_error_decides_nothing():
    result = compare(errors([1, math.inf, 2]), errors([1, 2, 3]), "mae")
    assert (result.difference, math.isnan(result.p_value)) == (-math.inf, True)


def test_tiny_errors_keep_their_digits():
    a, b = errors([1e-6, 2e-6, 3e-6]), errors([2e-6, 3e-6, 7e-6])
    assert "2.00e-06" in str(a)
    assert "b - a = +2.00e-06" in str(compare(a, b, "mae"))


def test_members_under_one_key_must_be_one_metric():
    a, b = (
        fed(ClassificationReport(metrics={"it": m.FBetaScore(beta=beta)}), ([1, 0], [1, 1]))
        for beta in (1, 2)
    )
    with pytest.raises(ValueError, match="'it': beta=1 and beta=2"):
        compare(a, b, "it")
    with pytest.raises(ValueError, match="A score of b must be one of"):
        compare(a, right_on([1, 0]), "it")


@pytest.mark.filterwarnings("ignore:Precision loss")
def test_seeds_widen_a_comparison():
    """Each seed of b is clearly better or worse than a, but they disagree."""
    base = np.random.default_rng(0).gamma(9, 1, 200)
    a, seeds = errors(base), [errors(base + shift) for shift in (-1, -0.7, 0.5)]
    # With a pooled variance, the single run's seed is as unsure as each of the others.
    result, wanted = compare(a, seeds, "mae"), stats.ttest_ind([-1, -0.7, 0.5], [0])
    assert (result.difference, result.p_value) == pytest.approx((-0.4, wanted.pvalue), rel=1e-3)
    assert (result.low, result.high) == pytest.approx(wanted.confidence_interval(), rel=1e-3)
    assert compare([a], [seeds[0]], "mae").p_value == compare(a, seeds[0], "mae").p_value < 0.001
    with pytest.raises(ValueError, match="merge_state"):
        compare(a, [a, errors(base[:9])], "mae")


@pytest.fixture(scope="module")
def models():
    rows = np.arange(60)
    return {
        "old": right_on(rows >= 20),
        "<b>new</b> & 5%": right_on(rows >= 10),
        "newer": right_on(rows >= 14),
        "=site": right_on(rows[:30] >= 2, ids=rows[:30] + 100),
    }


def test_the_tables_tests(models):
    contents = table(models, "accuracy", baseline="old").to_dict()
    old, new, newer, site = contents["rows"]
    assert [row["paired"] for row in contents["rows"]] == [None, True, True, False]
    assert [row["best"] for row in contents["rows"]] == [False, False, False, True]
    assert (old["low"], old["high"]) == pytest.approx(stats.binomtest(40, 60).proportion_ci())
    fisher = stats.fisher_exact([[40, 20], [28, 2]]).pvalue
    assert fisher / 2 < site["p_uncorrected"] < 4 * fisher
    assert (new["p_value"], newer["p_uncorrected"]) == pytest.approx((3 * 2 / 2**10, 2 / 2**6))
    assert "unpaired for =site" in contents["convention"]


def test_the_table_in_each_format(models):
    found = table(models, ["accuracy", "recall"], baseline="old", percent=True)
    assert str(found).splitlines()[4].split()[:3] == ["=site", "*93.3", "[77.9,"]
    assert "**0.93** " in found.to_markdown(percent=False, digits=2)
    latex = found.to_latex()
    assert r"\textbf{93.3}" in latex
    assert r"Accuracy (\%) $\uparrow$" in latex
    assert r"\textless{}b\textgreater{}new" in latex
    cells = ElementTree.fromstring(found.to_html()).findall("table/tbody/tr/td[1]")
    assert [cell.text for cell in cells] == list(models)
    rows = list(csv.DictReader(io.StringIO(found.to_csv(level=0.5))))
    assert rows[-1]["model"] == "'=site"
    assert float(rows[0]["low"]) == pytest.approx(stats.binomtest(40, 60).proportion_ci(0.5).low)
    panel = found.plot()[1][0]
    assert panel.lines[0].get_xdata() == pytest.approx(100 * np.array([10, 6, 16]) / 60)


def test_the_least_error_is_best_and_is_no_percentage():
    found = table(
        {"a": errors([1, 2, 4]), "b": [errors([1, 2, 3]), errors([1, 1, 1])]}, "mae", percent=True
    )
    assert [line.split()[:2] for line in str(found).splitlines()[1:3]] == [
        ["a", "†2.333"],
        ["b", "*1.500"],
    ]
    assert "MAE ↓" in str(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "oldest"}, "baseline must be one of"),
        ({"keys": ["iou"]}, "must be one of 'accuracy'"),
        ({"keys": []}, "keys is empty"),
        ({"digits": -1}, "digits"),
        ({"of_class": 1}, "A class's score"),
        ({"models": {"a": []}}, "empty list"),
        ({"models": {"a": m.IoU()}}, "no report"),
    ],
)
def test_a_bad_table_is_refused(models, options, message):
    with pytest.raises(ValueError, match=message):
        table(**{"models": models, "keys": "accuracy"} | options)


def test_seeds_that_agree_say_no_more_than_the_samples_that_differ():
    a, b = (right_on(np.arange(200) >= wrong) for wrong in (24, 20))
    result = compare([a, a], [b, b], "accuracy")
    assert result.p_value == pytest.approx(stats.binomtest(4, 4).pvalue)
    assert result.low < 0 < result.high


@pytest.mark.parametrize("key", ["precision", "recall", "precision_weighted"])
def test_every_new_mistake_is_a_regression(key):
    target = [1, 0, 1, 0]
    a, b = (fed(ClassificationReport(), (preds, target)) for preds in (target, [0, 1, 1, 0]))
    assert compare(a, b, key).regressions == [(0, -1), (1, -1)]


def test_a_class_that_loses_a_sample_shows_it_under_precision():
    target = [0, 1, 2, 2]
    a, b = (fed(ClassificationReport(3), (preds, target)) for preds in (target, [0, 1, 2, 0]))
    assert compare(a, b, "precision", of_class=2).regressions == [(3, -1)]


def test_tiny_errors_keep_their_digits_in_a_table():
    found = table({"a": errors([1e-6, 2e-6, 3e-6]), "b": errors([1, 2, 3])}, "mae")
    assert [line.split()[1] for line in str(found).splitlines()[1:3]] == ["*2.00e-06", "†2.000"]
    assert "*0.00 " in found.to_text(digits=2)


def test_tiny_targets_in_another_order_are_refused():
    target = np.array([1e-19, 2e-19, 3e-19])
    a, b = (fed(RegressionReport(), (target, each)) for each in (target, target[::-1]))
    with pytest.raises(ValueError, match="targets of 2 samples"):
        compare(a, b, "mae")


def test_a_comparison_without_an_interval_says_so():
    assert "95% interval n/a, p = 1" in str(compare(errors([1]), errors([2]), "mae"))


@pytest.mark.parametrize("key", ["accuracy", "recall", "top"])
def test_heavy_samples_that_are_right_give_no_certainty(key):
    """Ten samples of weight 9 and ninety of weight 1 are worth 180² / 900 = 36 equal ones."""
    rows = np.arange(100)
    report = ClassificationReport(2, metrics={"top": m.TopKAccuracy(1)}, sample_weights=True)
    scores = np.eye(2)[(rows < 90).astype(int)]
    report.update(scores, np.ones(100, int), sample_weight=np.where(rows < 10, 9, 1))
    value, low, _ = report.interval(key, of_class=1 if key == "recall" else None)
    assert (value, low) == pytest.approx((34 / 36, stats.binomtest(34, 36).proportion_ci().low))


def test_a_table_takes_the_same_samples_for_no_independent_ones():
    plain, grouped = ClassificationReport(), ClassificationReport()
    plain.update([0, 1, 1, 0], [0, 1, 0, 1])
    grouped.update([0, 1, 0, 0], [0, 1, 0, 1], groups=[0, 0, 1, 1])
    with pytest.raises(ValueError, match="differ in their groups"):
        table({"a": plain, "b": grouped}, ["accuracy"], baseline="a").to_dict()


def test_seeds_cannot_make_three_samples_say_more_than_three_coins():
    def run(error):
        return fed(RegressionReport(), ([error, error + 0.01, error + 0.02], [0.0] * 3))

    assert compare([run(5), run(5.001)], [run(1), run(1.001)], "mae").p_value == 2 / 2**3

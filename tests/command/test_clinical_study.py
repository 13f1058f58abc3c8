"""A clinical study from the shell, against scikit-learn and DeLong's definition."""

import csv
import json
import re

import numpy as np
import pytest
from command_output import Parsed, as_json, printed, values
from mask_files import refusal
from scipy.special import expit, logit
from sklearn import metrics

from deepml.reports import ClassificationReport, compare

RANDOM = np.random.default_rng(0)
ILL = (RANDOM.random((90, 2)) < 0.3).astype(int)
RISKS = expit(RANDOM.normal(size=(90, 2)) + 1.5 * ILL - 2)
SICK, RISK = ILL[:, 0], RISKS[:, 0]
ASKED = "balanced_accuracy,mcc,kappa,brier,ece,log_loss"


@pytest.fixture
def score(tmp_path):
    """The arguments that score these columns beside the truths."""

    def arguments(*flags, truth="mass", **columns):
        columns = {"mass": SICK, "edema": ILL[:, 1], **columns}
        with (tmp_path / "rows.csv").open("w", newline="") as file:
            rows = zip(*(each.tolist() for each in columns.values()), strict=True)
            csv.writer(file).writerows([columns, *rows])
        return "score", tmp_path / "rows.csv", "--truth", truth, *flags

    return arguments


def of_labels(called):
    return {
        "recall": metrics.recall_score(SICK, called),
        "specificity": metrics.recall_score(SICK, called, pos_label=0),
        "npv": metrics.precision_score(SICK, called, pos_label=0),
    }


def assert_values(contents, wanted):
    assert {key: values(contents)[key] for key in wanted} == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("how", ["probabilities", "logits", "two columns", "percentages", "pred"])
def test_every_score_is_at_the_one_threshold(how, score, capsys):
    called, bins = RISK > 0.2, np.ceil(RISK * 15)
    columns = {
        "logits": {"p1": logit(RISK)},
        "two columns": {"p1": RISK, "p0": 1 - RISK},
        "percentages": {"p1": 100 * RISK, "p0": 100 - 100 * RISK},
    }.get(how, {"p1": RISK})
    cut = ("--pred", "called") if how == "pred" else ("--threshold", "0.2")
    flags = "--scores", ",".join(columns), *cut, "--metrics", ASKED
    assert_values(
        as_json(capsys, *score(*flags, **columns, called=called.astype(int))),
        of_labels(called)
        | {
            "balanced_accuracy": metrics.balanced_accuracy_score(SICK, called),
            "mcc": metrics.matthews_corrcoef(SICK, called),
            "kappa": metrics.cohen_kappa_score(SICK, called),
            "brier": metrics.brier_score_loss(SICK, RISK),
            "log_loss": metrics.log_loss(SICK, RISK),
            "ece": sum(abs((RISK - SICK)[bins == at].sum()) for at in range(16)) / len(SICK),
            "auroc": metrics.roc_auc_score(SICK, RISK),
        },
    )


@pytest.mark.parametrize(
    ("marker", "cut"), [(100 * RISK, 20), (np.log(RISK), -1.6), (logit(RISK), -1.4)]
)
def test_a_scale_of_its_own_is_cut_as_it_is(marker, cut, score, capsys):
    contents = as_json(capsys, *score("--scores", "m", f"--threshold={cut}", m=marker))
    assert_values(contents, of_labels(marker > cut))


@pytest.mark.parametrize("marker", [100 * RISK, np.log(RISK)])
def test_without_a_cut_a_scale_of_its_own_only_ranks(marker, score, capsys):
    wanted = {
        "auroc": metrics.roc_auc_score(SICK, RISK),
        "ap": metrics.average_precision_score(SICK, RISK),
    }
    assert values(as_json(capsys, *score("--scores", "m", m=marker))) == pytest.approx(wanted)


@pytest.mark.parametrize("cuts", ["0.2", "0.2,0.3"])
def test_several_truths_are_multilabel(cuts, score, capsys):
    flags = "--scores", "p_edema,p_mass", "--threshold", cuts, "--metrics", "specificity"
    given = score(*flags, truth="mass,edema", p_mass=RISK, p_edema=RISKS[:, 1])
    contents, called = as_json(capsys, *given), np.array(cuts.split(","), float) < RISKS
    assert [row["class"] for row in contents["classes"]] == ["mass", "edema"]
    wanted = {
        "auroc": metrics.roc_auc_score(ILL, RISKS),
        "f1": metrics.f1_score(ILL, called, average="macro"),
        "specificity": metrics.recall_score(1 - ILL, ~called, average="macro"),
    }
    assert_values(contents, wanted)


def test_a_truth_may_have_a_comma_in_its_name(score, capsys):
    given = score("--scores", "p", truth="ill, confirmed", p=RISK, **{"ill, confirmed": SICK})
    assert_values(as_json(capsys, *given), {"auroc": metrics.roc_auc_score(SICK, RISK)})


@pytest.mark.parametrize(
    ("flags", "truth", "said"),
    [
        ("--scores p --metrics sensitivity", "mass", "'sensitivity'.*Recall"),
        ("--pred edema --metrics brier", "mass", "no brier. Pass --scores"),
        ("--pred edema --scores p --threshold 0.2", "mass", "Leave one out"),
        ("--scores p --threshold nan", "mass", "finite"),
        ("--scores p --threshold 0.1,0.2", "mass", "one for each column of --truth"),
        ("--scores p --threshold 20", "mass", "0.2 for 20%"),
        ("--scores p", "mass,edema", "--scores needs one for each"),
        ("--scores p,m", "mass,grade", "'grade' holds '2'"),
        ("--scores m --metrics ece", "mass", "Turn them into probabilities"),
        ("--scores m --metrics npv", "mass", "pass --threshold"),
        ("--scores g0,g1,g2 --threshold 0.2", "grade", "cuts a binary task"),
        ("--pred p --regression --metrics mcc", "m", "--regression takes"),
    ],
)
def test_bad_flags_name_the_fix(flags, truth, said, score, capsys):
    columns = {"p": RISK, "m": RISK * 100, "grade": ILL.sum(1), "g0": RISK, "g1": RISK, "g2": RISK}
    assert re.search(said, refusal(capsys, *score(*flags.split(), truth=truth, **columns)))


def test_from_risks_to_the_table_and_its_paragraph(score, capsys, tmp_path):
    old, ours, marker = (tmp_path / name for name in ("old", "ours", "marker"))
    shown = printed(capsys, *score("--scores", "p", "--out", old, p=RISKS[:, 1])).out
    assert shown.startswith(f"AUROC: {metrics.roc_auc_score(SICK, RISKS[:, 1]):.4f}")
    assert "_weighted" not in shown
    printed(capsys, *score("--scores", "p", "--threshold", "0.2", "--out", ours, p=RISK))
    printed(capsys, *score("--scores", "p", "--out", marker, p=100 * RISKS[:, 1]))
    page = Parsed(ours / "report.html")
    assert [tag for tag, _ in page.tags].count("polyline") == 2
    assert {"ROC curve", "Calibration"} <= set(page.text)

    reports = [ClassificationReport.load(each / "report.npz") for each in (old, ours)]
    wanted = compare(*reports, "auroc", method="delong")
    for baseline in (old, marker):
        assert printed(capsys, "compare", baseline, ours, "--method", "delong").out == f"{wanted}\n"
    models = "table", f"Old={old}", f"Ours={ours}"
    rows = json.loads(printed(capsys, *models, "--format", "json").out)["rows"]
    assert [row["key"] for row in rows] == ["auroc", "auroc"]
    flags = "--keys", "auroc,specificity", "--percent", "--method", "bca", "--format"
    assert (
        rf"\textbf{{{100 * metrics.roc_auc_score(SICK, RISK):.1f}}}"
        in printed(capsys, *models, *flags, "latex").out
    )
    paragraph = printed(capsys, *models, *flags, "methods").out
    assert "BCa" in paragraph
    assert '"specificity" of Ours, a score counts as positive above 0.2' in paragraph


def test_the_paragraph_claims_no_cut_for_given_labels(score, capsys, tmp_path):
    printed(capsys, *score("--pred", "edema", "--out", tmp_path / "a"))
    paragraph = printed(capsys, "table", tmp_path / "a", "--format", "methods").out
    assert "the predicted labels were given" in paragraph
    assert "0.5" not in paragraph

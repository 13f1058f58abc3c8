"""One report has one threshold, which may be on the scores' own scale."""

import pickle

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
import torchmetrics.classification as stock
from project import STORED
from registry import fed

from deepml import metrics as m
from deepml._warnings import DeepmlWarning
from deepml.reports import ClassificationReport, SegmentationReport

RNG = np.random.default_rng(0)
ILL = np.arange(120) % 3 == 0
RISK = RNG.beta(1 + 2 * ILL, 12)
MARKER = RNG.lognormal(ILL - 1.5, 0.9)  # From 0.02 to about 4.


class Fallout(m.ConfusionMetric):
    def __init__(self, scale=1, threshold=0.5):
        super().__init__(threshold=threshold)
        self.scale = scale

    def score(self, counts):
        return self.scale * counts.fp / (counts.fp + counts.tn)


def members():
    return {
        "specificity": m.Specificity(),
        "right": m.Accuracy(),
        "stock": stock.BinarySpecificity(),
        "stock accuracy": stock.BinaryAccuracy(),
        "own": Fallout(2),
        "own at half": Fallout(1, 0.5),
        "at half": m.Specificity(threshold=0.5),
        "auroc": m.AUROC(),
    }


def by_sklearn(scores, cut):
    specificity, at_half = (sk.recall_score(~ILL, scores <= each) for each in (cut, 0.5))
    right = sk.accuracy_score(ILL, scores > cut)
    return {
        **{"recall": sk.recall_score(ILL, scores > cut), "auroc": sk.roc_auc_score(ILL, scores)},
        **{"specificity": specificity, "stock": specificity, "own": 2 * (1 - specificity)},
        **{"right": right, "stock accuracy": right, "at half": at_half, "own at half": 1 - at_half},
    }


@pytest.mark.parametrize(
    ("scores", "options"),
    [
        (RISK, {"threshold": 0.05}),
        (MARKER, {"threshold": 0.205, "from_logits": False}),
        (MARKER, {"threshold": 1.25, "from_logits": False}),
        (-MARKER, {"threshold": -0.3, "from_logits": False}),
    ],
)
def test_a_member_without_a_threshold_takes_the_reports(scores, options, tmp_path):
    given, wanted = members(), by_sklearn(scores, options["threshold"])
    report = fed(ClassificationReport(**options, metrics=given), (scores, ILL))
    report.save(tmp_path / "report")
    own = {key: each for key, each in members().items() if key.startswith(("own", "spec"))}
    loaded = ClassificationReport.load(tmp_path / "report", own)
    for each in (report, loaded, pickle.loads(pickle.dumps(report)), report.subset(range(120))):
        assert {key: each.compute()[key] for key in wanted} == pytest.approx(wanted)
    assert given["specificity"]([0.3], [0]) == 1  # The user's own object is as it was.


def test_members_take_a_threshold_for_each_label():
    cuts, target = [0.2, 0.8], [[1, 0], [0, 1]]
    more = {"right": m.Accuracy(), "mcc": m.MatthewsCorrCoef(2, False)}
    report = ClassificationReport(2, False, threshold=cuts, metrics=more)
    values = report([[0.3, 0.7], [0.1, 0.9]], target)
    assert values["right"] == values["mcc"] == 1


def test_a_surface_member_takes_it_too():
    chances, target = torch.zeros(1, 8, 8), torch.zeros(1, 8, 8, dtype=torch.int64)
    chances[:, 2:5, 2:5], target[:, 2:5, 2:5] = 0.3, 1
    report = SegmentationReport(threshold=0.2, metrics={"hd": m.HausdorffDistance()})
    assert report(chances, target)["hd"] == 0


def test_stored_reports_and_pickles_keep_their_values():
    """Of [0.3, 0.6, 0.9] against [0, 0, 1] at 0.2, with a specificity that was given no cut.

    The second report has the argmaxes [1, 1] for [0, 1], and an F1 whose threshold had no effect.
    """
    stored = torch.load(STORED / "pickled_thresholds_3.pt", weights_only=False)
    files = [ClassificationReport.load(STORED / f"{name}_report_2.npz") for name in stored]
    for cut, argmax in (stored.values(), files):
        assert (cut.compute()["specificity"], cut.compute()["precision"]) == pytest.approx(
            (1 / 2, 1 / 3)
        )
        assert "But specificity has threshold=0.5" in cut.to_dict()["convention"]
        assert argmax.compute()["own_f1"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("cut", [0.205, 0.5, 2.5, -1])
def test_scores_on_a_scale_of_their_own(cut, kernel):
    metric = fed(m.Recall(threshold=cut, from_logits=False), (MARKER, ILL))
    assert metric.compute() == pytest.approx(sk.recall_score(ILL, cut < MARKER))


def test_the_best_cut_of_such_a_scale_is_on_it():
    ranking = fed(m.MeanAveragePrecision(from_logits=False), ([1.0, 3.0, 5.0], [0, 1, 1]))
    with pytest.warns(DeepmlWarning, match="Logits"):
        assert ranking.best_threshold() == 2


def test_such_a_scale_has_no_confidences():
    report = ClassificationReport(threshold=2, from_logits=False)
    report.update([0.5, 3.0], [1, 0])
    assert [np.isnan(mistake.confidence) for mistake in report.mistakes()] == [True, True]
    assert "a score counts as positive above 2" in report.methods_text().lower()


def test_a_cut_off_the_unit_interval_needs_from_logits():
    with pytest.raises(ValueError, match="add from_logits=False"):
        m.Recall(threshold=2.5)
    with pytest.raises(ValueError, match="finite"):
        m.Recall(threshold=np.inf, from_logits=False)


@pytest.mark.parametrize(("scores", "cut"), [(MARKER, 0.205), (MARKER, 0.5), (100 * RISK, 0.5)])
@pytest.mark.parametrize("size", [4, 120])
def test_such_scores_read_as_logits_get_one_warning(scores, cut, size):
    batches = [(scores[at : at + size], ILL[at : at + size]) for at in range(0, 120, size)]
    with pytest.warns(DeepmlWarning, match="none is negative.*from_logits=False") as caught:
        fed(m.Recall(threshold=cut), *batches)
    assert len(caught) == 1


def test_logits_that_are_sorted_by_label_get_none():
    positives, negatives = (
        (torch.full((40,), 3.0), torch.ones(40)),
        (-torch.ones(9), torch.zeros(9)),
    )
    assert fed(m.Recall(threshold=0.3), positives, negatives).compute() == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: m.BrierScore(from_logits=False),
        lambda: m.LogLoss(from_logits=False),
        lambda: m.CalibrationError(from_logits=False),
        lambda: m.AUROC(bins=10, from_logits=False),
        lambda: ClassificationReport(threshold=2, from_logits=False, metrics={"b": m.BrierScore()}),
    ],
)
def test_scores_of_probabilities_refuse_such_a_scale(make, request):
    metric = make()
    with pytest.raises(ValueError, match="needs probabilities"):
        metric.update(MARKER, ILL)
    assert not metric.update_called
    request.getfixturevalue("as_on_an_accelerator")
    metric.update(MARKER, ILL)
    with pytest.raises(ValueError, match="needs probabilities"):
        metric.compute()

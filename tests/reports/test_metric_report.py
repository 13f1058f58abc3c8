"""`MetricReport`: every metric gets what it gets in a report of its own kind."""

import numpy as np
import pytest
import torch
from own_metrics import MeanRelativeError
from registry import CASES, MEMBERS, assert_right, data, fed, holding
from scipy import special, stats

from deepml import metrics as m
from deepml.reports import MetricReport, SegmentationReport, compare, table


@pytest.mark.parametrize("name", MEMBERS)
def test_any_metric_has_its_value_its_interval_and_its_file(name, tmp_path):
    (preds, target), report = data(name, 14), MetricReport({"it": CASES[name].make()})
    assert "n/a" in str(report)
    fed(report, (preds[:5], target[:5]), (preds[5:], target[5:])).save(tmp_path / "it.npz")
    own = {"it": CASES[name].make()} if "own" in name else None
    loaded = MetricReport.load(tmp_path / "it.npz", own)
    assert_right(name, loaded.compute()["it"], preds, target)
    assert_right(name, loaded.subset(range(8)).compute()["it"], preds[:8], target[:8])
    wanted = fed(holding(name), (preds, target)).interval("it", resamples=50)
    assert loaded.interval("it", resamples=50) == pytest.approx(wanted)
    assert "it" in loaded.to_csv(resamples=20) + loaded.to_latex(resamples=20)
    assert {row["id"] for row in loaded.cases()} == set(range(14))
    assert compare(report, loaded, "it", resamples=20).difference == 0


def sequences(skill):
    rng = np.random.default_rng(0)
    tokens = rng.integers(7, size=(10, 6))
    logits = rng.normal(size=(10, 7, 6)) + skill * np.moveaxis(np.eye(7)[tokens], 2, 1)
    losses = -np.take_along_axis(special.log_softmax(logits, 1), tokens[:, None], 1)[:, 0]
    counted = np.arange(6) <= np.arange(10)[:, None] % 6
    report = MetricReport({"perplexity": m.Perplexity(7, ignore_index=-100)})
    report.update(logits, np.where(counted, tokens, -100))
    return report, (losses * counted).sum(1), counted.sum(1)


def test_a_perplexity_by_sequence():
    (old, before, tokens), (new, after, _) = sequences(0.5), sequences(1)
    value, low, high = new.interval("perplexity")
    assert 1 < low < value == pytest.approx(np.exp(after.sum() / tokens.sum()))
    assert value < high
    assert new.worst(1) == [
        ((after / tokens).argmax(), pytest.approx(np.exp(after / tokens).max()))
    ]

    def gap(a, b):
        return np.exp(b.sum() / tokens.sum()) - np.exp(a.sum() / tokens.sum())

    exact = stats.permutation_test((before, after), gap, permutation_type="samples")
    found = compare(old, new, "perplexity")
    assert (found.difference, found.p_value) == pytest.approx((exact.statistic, exact.pvalue))
    assert "*" in str(table({"old": old, "new": new}, "perplexity", baseline="old"))
    assert new.higher_is_better is False


def test_metrics_of_unlike_tasks_keep_their_own_rows():
    metrics = {
        "acc": m.Accuracy(),
        "f1": m.F1Score(3),
        "without_2": m.Accuracy(3, ignore_index=2),
        "mae": m.MeanAbsoluteError(),
    }
    report = MetricReport(metrics, class_names=["a", "b", "c"])
    report.update([0, 1, 0, 0], [0, 1, 1, 2])
    assert report.compute() == pytest.approx(
        {"acc": 1 / 2, "f1": 7 / 18, "without_2": 2 / 3, "mae": 3 / 4}
    )
    assert [list(row)[:2] for row in report.to_dict()["classes"]] == [["class", "f1"]] * 3
    assert report.interval("f1", of_class="b").value == pytest.approx(2 / 3)
    exact = stats.binomtest(2, 4).proportion_ci()
    assert report.interval("acc") == pytest.approx((1 / 2, *exact))


def test_reports_of_other_samples_or_options_are_not_compared():
    def report(target, **options):
        return fed(MetricReport({"acc": m.Accuracy(3, **options)}), ([0, 1, 2], target))

    with pytest.raises(ValueError, match="differ in the targets of 2 samples"):
        compare(report([0, 1, 2]), report([0, 2, 1]), "acc")
    with pytest.raises(ValueError, match="ignore_index=None and ignore_index=2"):
        compare(report([0, 1, 2]), report([0, 1, 2], ignore_index=2), "acc")


def test_refusals():
    with pytest.raises(ValueError, match="metrics is empty"):
        MetricReport({})
    with pytest.raises(ValueError, match="no metric here has a value for each class"):
        MetricReport({"nll": m.LogLoss(2)}, class_names=["a", "b"])
    with pytest.raises(ValueError, match="ranks pixels"):
        MetricReport({"auroc": m.AUROC()}).update(torch.rand(2, 3), torch.ones(2, 3))


def test_an_additive_metric_drops_the_terms_of_the_void():
    preds, target = torch.tensor([[2.0, 9, 3]]), torch.tensor([[1.0, torch.nan, 0]])
    assert MeanRelativeError(ignore_index=[torch.nan, 0])(preds, target) == 1
    own = {"own": MeanRelativeError(ignore_index=255)}
    report = SegmentationReport(3, ignore_index=255, metrics=own)
    assert fed(report, ([[2, 0, 1]], [[1, 255, 1]])).compute()["own"] == 1 / 2
    with pytest.warns(UserWarning, match="MeanRelativeError gets them all"):
        SegmentationReport(3, ignore_index=255, metrics={"own": MeanRelativeError()})

    class BySample(MeanRelativeError):
        def measure(self, preds, target):
            return [term.sum(1) for term in super().measure(preds, target)]

    with pytest.raises(ValueError, match="terms of the target's shape"):
        BySample(ignore_index=0).update(preds, target)


def test_panoptic_classes_go_by_their_own_numbers(tmp_path):
    def report(**options):
        metrics = {"pq": m.PanopticQuality([7], [0, 1]), "other": m.PanopticQuality([0], [1, 7])}
        target = torch.tensor([7, 7, 0, 0, 0, 1]).expand(1, 2, 1, 6).movedim(1, 3)
        return fed(MetricReport(metrics, **options), (target.where(target != 1, 0), target))

    found = report()
    assert [found.interval("pq", of_class=label).value for label in (0, 1, 7)] == [3 / 4, 0, 1]
    rows = found.to_dict()["classes"]
    assert [(row["class"], row["pq"]) for row in rows] == [("7", 1), ("0", 3 / 4), ("1", 0)]
    assert "other" not in rows[0]
    with pytest.raises(ValueError, match=r"one of \[0, 1, 7\], got 2"):
        found.worst(1, of_class=2)
    report(class_names={0: "sky", 1: "road", "7": "car", 255: "void"}).save(tmp_path / "it.npz")
    loaded = MetricReport.load(tmp_path / "it.npz")
    assert [loaded.interval("pq", of_class=each).value for each in ("car", 7, "road")] == [1, 1, 0]
    with pytest.raises(ValueError, match="lacks a name for the class 7"):
        report(class_names={0: "sky", 1: "road", 2: "car"})


def test_a_detectors_only_class_is_0():
    box = [{"boxes": [[0, 0, 5, 5]], "labels": [0], "scores": [1]}]
    report = fed(MetricReport({"map": m.DetectionAP(1)}), (box, box))
    assert report.class_names == ("0",)
    assert report.interval("map", of_class=0).value == 1

"""Every metric inside a report: its value, its error, its test, and the reports made from it."""

import copy
import csv
import io
import itertools
import math
import pickle

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
import torchmetrics
from own_metrics import Cropped, MeanRelativeError, Tversky
from registry import (
    CASES,
    MEMBERS,
    assert_right,
    data,
    expected,
    fed,
    holding,
    masks,
    repeated,
    whole_weights,
)
from torch.utils.data import DataLoader

import deepml
from deepml import metrics as m
from deepml._stats.intervals import NOT_SMOOTH
from deepml.reports import ClassificationReport, RegressionReport, SegmentationReport, compare
from deepml.reports.store.snapshot import IntervalOptions, estimate_key

RANKINGS = m.AUROC, m.MeanAveragePrecision, m.SensitivityAtSpecificity


def one_number(name, preds, target):
    return np.nanmean(expected(name, preds, target))


@pytest.mark.parametrize("name", MEMBERS)
def test_a_member_has_its_value_everywhere(name, tmp_path):
    preds, target = data(name, 14)
    report = holding(name)
    assert math.isnan(report.interval("it").low)
    for rows in (slice(0), slice(9, 14), slice(0, 9)):
        report.update(preds[rows], target[rows], ids=range(14)[rows])
    report.save(tmp_path / "report")
    loaded = type(report).load(tmp_path / "report", metrics={"it": CASES[name].make()})
    for each in (report, loaded, pickle.loads(pickle.dumps(report))):
        assert_right(name, each.compute()["it"], preds, target)
    assert_right(name, report.subset(range(8)).compute()["it"], preds[:8], target[:8])

    value, low, high = report.interval("it", resamples=50)
    assert low <= value <= high > low
    summary = report.to_dict(resamples=50)["summary"]["it"]
    assert [summary[end] for end in ("value", "low", "high")] == pytest.approx([value, low, high])
    assert value == pytest.approx(one_number(name, preds, target))
    report.worst(key="it")
    assert len(report.cases()) == 14 * len(report.to_dict(resamples=1)["classes"])


@pytest.mark.parametrize("name", [name for name in MEMBERS if "own" not in name])
def test_a_file_makes_its_built_in_members_again(name, tmp_path):
    report = fed(holding(name), data(name))
    report.save(tmp_path / "report")
    assert_right(name, type(report).load(tmp_path / "report").compute()["it"], *data(name))


@pytest.mark.parametrize("name", MEMBERS)
def test_the_error_is_that_of_leaving_out_each_group(name):
    (preds, target), groups = data(name, 24), np.arange(24) % 5
    report = holding(name)
    report.update(preds, target, groups=groups)
    found = estimate_key([report._snapshot()], "it", [None], IntervalOptions(resamples=20))[None]
    if found.traits.kind not in NOT_SMOOTH:
        # The oracles take logits, so any sample may be left out.
        without = [one_number(name, preds[groups != g], target[groups != g]) for g in range(5)]
        assert found.spread.error == pytest.approx(2 * np.std(without), rel=1e-5)
    else:
        assert found.spread.error > 0


@pytest.mark.parametrize("name", MEMBERS)
def test_the_p_value_is_that_of_all_swaps(name):
    (a, target), groups = data(name, 16), np.arange(16) % 4
    b = a.roll(1, 0) * 0.5 + a * 0.5 + (torch.arange(16) == 0).view(-1, *[1] * (a.ndim - 1)) * -9
    if isinstance(CASES[name].make(), RANKINGS):
        if a.ndim > target.ndim:
            return  # A softmax's ranks are no logits, which the oracle needs.
        a, b = (x.argsort(0).argsort(0) / 4 - 2 for x in (a, b))
    reports = holding(name), holding(name)
    for report, preds in zip(reports, (a, b), strict=True):
        report.update(preds, target, groups=groups)
    gaps = []
    for swaps in itertools.product([False], *[[False, True]] * 3):
        swapped = torch.tensor(swaps)[groups].view(-1, *[1] * (a.ndim - 1))
        sides = a.where(~swapped, b), b.where(~swapped, a)
        gaps.append(np.subtract(*(one_number(name, side, target) for side in sides)))
    result = compare(*reports, "it", resamples=20)
    assert result.difference == pytest.approx(-gaps[0], abs=1e-9)
    assert result.p_value == np.mean(np.abs(gaps) >= abs(gaps[0]) - 1e-9)


@pytest.mark.parametrize("name", MEMBERS)
def test_whole_weights_equal_repeated_samples(name, tmp_path):
    batch, weights = data(name, 14), whole_weights(14)
    weighted, plain = holding(name, sample_weights=True), holding(name)
    weighted.update(*batch, groups=range(14), sample_weight=weights)
    plain.update(*repeated(batch, weights), groups=torch.arange(14).repeat_interleave(weights))
    weighted.save(tmp_path / "report")
    loaded = type(plain).load(tmp_path / "report", metrics={"it": CASES[name].make()})
    for report in (weighted, loaded, weighted.subset(range(14))):
        torch.testing.assert_close(report.compute(), plain.compute(), equal_nan=True)
    value, low, high = weighted.interval("it", resamples=20)
    assert low <= value <= high > low


@pytest.mark.parametrize(
    ("report", "metric", "message"),
    [
        (ClassificationReport, lambda: m.Recall(3), "multiclass with num_classes=3"),
        (ClassificationReport, lambda: m.AUROC(ignore_index=9), r"ignore_index=\[9\]"),
        (ClassificationReport, m.TopKAccuracy, "the report is binary"),
        (ClassificationReport, m.R2Score, "RegressionReport"),
        (ClassificationReport, m.BoundaryIoU, "SegmentationReport"),
        (ClassificationReport, m.ConfusionMatrix, "give a score"),
        (ClassificationReport, lambda: m.AUROC, "a class and no instance"),
        (ClassificationReport, lambda: m.AUROC(sample_weights=True), "sample_weights=True"),
        (SegmentationReport, m.AUROC, "ranks pixels"),
        (SegmentationReport, Cropped, "update and compute as they are"),
        (RegressionReport, m.Recall, "scores classes"),
        (RegressionReport, lambda: m.MeanSquaredError(2), "num_outputs=2"),
        (RegressionReport, lambda: m.MeanSquaredError(ignore_index=0), "ignore_index"),
        (RegressionReport, torchmetrics.MeanSquaredError, "deepml metrics"),
    ],
)
def test_a_member_that_does_not_fit_is_refused(report, metric, message):
    with pytest.raises(ValueError, match=f"Metric 'it'.*{message}"):
        report(metrics={"it": metric()})


@pytest.mark.parametrize("key", ["dice", "iou_low", "id", "missed"])
def test_a_member_cannot_take_the_name_of_a_column(key):
    with pytest.raises(ValueError, match="Choose another name"):
        SegmentationReport(metrics={key: m.Recall()})


def test_members_that_count_alike_keep_no_rows_and_count_once(monkeypatch):
    members = {
        "case": m.IoU(4, per_image=True, ignore_index=255),
        "acc": m.Accuracy(ignore_index=255),
    }
    report, calls = SegmentationReport(4, ignore_index=255, metrics=members), []
    count = deepml._kernels.counts.count
    monkeypatch.setattr(
        deepml._kernels.counts, "count", lambda *batch: calls.append(1) or count(*batch)
    )
    report.update(*masks(3, np.random.default_rng(0)))
    assert len(calls) == 1
    assert report.metric_state.keys() == SegmentationReport(4, ignore_index=255).metric_state.keys()


def test_a_member_may_have_its_own_threshold():
    report = ClassificationReport(metrics={"strict": m.Recall(threshold=0.8)})
    scores = fed(report, ([0.9, 0.7, 0.6, 0.1], [1, 1, 1, 1])).compute()
    assert (scores["recall"], scores["strict"]) == (3 / 4, 1 / 4)


def test_a_batch_that_a_member_refuses_changes_nothing():
    report = fed(ClassificationReport(3, metrics={"auroc": m.AUROC(3)}), (torch.eye(3), [0, 1, 2]))
    with pytest.raises(ValueError, match="float scores"):
        report.update([0, 1], [0, 1])
    assert report.to_dict()["samples"] == 3


def test_a_class_has_its_own_value_and_interval():
    preds, target = data("multilabel_map", 60)
    report = fed(holding("multilabel_map"), (preds, target))
    alone = fed(
        ClassificationReport(metrics={"it": m.MeanAveragePrecision()}), (preds[:, 1], target[:, 1])
    )
    found, row = report.interval("it", of_class=1), report.to_dict()["classes"][1]
    assert found.value == pytest.approx(sk.average_precision_score(target[:, 1], preds[:, 1]))
    assert found == pytest.approx(alone.interval("it"))
    assert found == pytest.approx((row["it"], row["it_low"], row["it_high"]))
    with pytest.raises(ValueError, match="A class's score must be one of 'f1'"):
        report.interval("accuracy", of_class=1)


def test_auroc_ranks_samples_by_the_pairs_that_they_win():
    scores, target = [0.9, 0.8, 0.5, 0.5, 0.6, 0.1], [1, 1, 1, 0, 0, 0]
    report = fed(ClassificationReport(metrics={"auroc": m.AUROC()}), (scores, target))
    wanted = {2: 1.5 / 3, 4: 2 / 3, 3: 2.5 / 3, 0: 1, 1: 1, 5: 1}
    assert dict(report.worst(key="auroc")) == pytest.approx(wanted)


def test_a_file_asks_for_the_users_own_classes(tmp_path):
    path = tmp_path / "report"
    fed(
        SegmentationReport(metrics={"tversky": Tversky(0.25)}), ([[1, 1, 1, 1]], [[1, 0, 0, 0]])
    ).save(path)
    loaded = SegmentationReport.load(path, metrics={"tversky": Tversky(0.25), "new": m.Precision()})
    assert (loaded.compute()["tversky"], loaded.compute()["new"]) == pytest.approx((4 / 7, 1 / 4))
    for metrics, message in (
        (None, r"Pass metrics={'tversky': Tversky\(...\)}"),
        ({"tversky": Tversky(0.5)}, "alpha=0.25 and alpha=0.5"),
        ({"tversky": Tversky(0.25), "ece": m.CalibrationError()}, "lacks"),
    ):
        with pytest.raises(ValueError, match=message):
            SegmentationReport.load(path, metrics=metrics)


def patients(*preds):
    """Two with a tumour of two voxels, and a healthy one."""
    report = SegmentationReport(metrics={"case_dice": m.DiceCoefficient(per_image=True)})
    target = [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]]
    report.update(list(preds), target, ids=["=a", "b", "healthy"], groups=[7, 7, 8])
    return report


def test_a_hallucinated_tumour_lowers_the_dice_by_case():
    found = [1, 1, 0, 0], [1, 0, 0, 0]
    assert patients(*found, [0, 0, 0, 0]).compute()["case_dice"] == pytest.approx((1 + 2 / 3) / 2)
    report = patients(*found, [0, 0, 0, 1])
    assert report.compute()["case_dice"] == pytest.approx((1 + 2 / 3 + 0) / 3)
    assert report.worst(1, key="case_dice") == [("healthy", 0)]
    contents = report.to_dict()
    wanted = {"sd": np.std([1, 2 / 3, 0], ddof=1), "median": 2 / 3, "q1": 1 / 3, "q3": 5 / 6}
    assert {name: contents["summary"]["case_dice"][name] for name in wanted} == pytest.approx(
        wanted
    )
    assert {name: contents["classes"][0][f"case_dice_{name}"] for name in wanted} == pytest.approx(
        wanted
    )


def test_cases_by_hand():
    report = patients([1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0])
    counts = {"id": "b", "group": 7, "class": "positive", "tp": 1, "fp": 0, "fn": 1, "tn": 2}
    scores = {"iou": 1 / 2, "dice": 2 / 3, "pixel_accuracy": 3 / 4, "case_dice": 2 / 3}
    assert report.cases()[1] == counts | scores
    first, _, healthy = csv.DictReader(io.StringIO(report.to_csv(per="case")))
    assert (first["id"], first["case_dice"], healthy["case_dice"]) == ("'=a", "1.0", "")


@pytest.mark.parametrize("void", [None, 255])
def test_slices_by_group_equal_the_volumes(void):
    classes = 4 if void else 1
    rng = np.random.default_rng(0)
    preds = torch.from_numpy(rng.normal(size=(6, classes, 3, 4, 5)))
    target = torch.from_numpy(rng.choice([0, 1, 2, 255] if void else [0, 1], (6, 3, 4, 5)))
    members = {
        "case_dice": m.DiceCoefficient(classes, per_image=True, ignore_index=void),
        "ece": m.CalibrationError(classes, ignore_index=void),
    }
    whole, sliced = (SegmentationReport(classes, ignore_index=void, metrics=members) for _ in "ab")
    whole.update(preds, target, ids=list("uvwxyz"))
    for depth in range(3):
        sliced.update(preds[:, :, depth], target[:, depth], groups=list("uvwxyz"))
    assert str(sliced.by_group()) == str(whole)
    assert sliced.by_group().confusion_matrix.equal(whole.confusion_matrix)
    probabilities = preds.sigmoid()[:, :, 0] if void is None else preds.softmax(1)[:, :, 0]
    wanted = m.CalibrationError(classes, ignore_index=void)(probabilities, target[:, 0])
    assert copy.deepcopy(sliced)(preds[:, :, 0], target[:, 0], groups=range(6))[
        "ece"
    ] == pytest.approx(wanted)
    with pytest.raises(ValueError, match="no groups"):
        whole.by_group()


@pytest.mark.parametrize("name", ["accuracy", "multilabel_f1", "binary_iou", "iou", "r2"])
def test_a_subset_is_a_report_on_those_samples(name, tmp_path):
    preds, target = data(name, 12)
    whole, part = holding(name), holding(name)
    whole.update(preds, target, groups=torch.arange(12) // 2)
    part.update(preds[::3], target[::3], ids=[0, 3, 6, 9], groups=[0, 1, 3, 4])
    whole.subset(np.array([9, 0, 3, 6, 6])).save(tmp_path / "part")
    subset = type(whole).load(tmp_path / "part")
    assert str(subset) == str(part)
    if name == "iou":
        with pytest.raises(ValueError, match="A subset has no confusion matrix"):
            subset.confusion_matrix  # noqa: B018
    elif name != "r2":
        assert subset.confusion_matrix.equal(part.confusion_matrix)
    for ids, message in (([0, "3"], r"lacks 1 .* \['3'\]"), (torch.ones(12) > 0, "not a mask")):
        with pytest.raises(ValueError, match=message):
            whole.subset(ids)


def test_five_folds_through_the_trainer_pool_into_one_report():
    preds, target = data("binary_auroc", 50)

    def predict(model, batch):
        return deepml.Output(model(batch[0]), batch[1], ids=batch[2])

    trainer = deepml.Trainer(torch.nn.Identity(), None, None, predict=predict, progress=False)
    folds = [holding("binary_auroc") for _ in range(5)]
    for fold, report in enumerate(folds):
        rows = [(preds[row], target[row], row) for row in range(fold, 50, 5)]
        trainer.evaluate(DataLoader(rows, 4), {"report": report})
    pooled = holding("binary_auroc")
    for report in folds:
        pooled.merge_state(report)
    with pytest.raises(ValueError, match="Duplicate id 2"):
        pooled.merge_state(folds[2])
    assert pooled.to_csv() == fed(holding("binary_auroc"), (preds, target)).to_csv()


def test_regression_by_hand():
    metrics = {"relative": MeanRelativeError(ignore_index=-1)}
    report = RegressionReport(2, output_names=["age", "mass"], ignore_index=-1, metrics=metrics)
    report.update([[1, 2], [4, 2], [3, 9]], [[1, 4], [2, -1], [6, 8]], ids=list("abc"))
    assert report.interval("mae", of_class="age").value == pytest.approx(5 / 3)
    assert report.interval("r2", of_class=1).value == pytest.approx(1 - 5 / 8)
    assert report.compute()["rmse"] == pytest.approx((math.sqrt(13 / 3) + math.sqrt(5 / 2)) / 2)
    assert report.worst(of_class="mass") == [("a", 2), ("c", 1)]
    assert [row["entries"] for row in report.to_dict()["classes"]] == [3, 2]
    assert report.plot_classes("r2")[1].get_xlim()[1] == 1
    with pytest.raises(ValueError, match="ignore_index"):
        report.update([[1, 1]], [[math.nan, 1]], ids="d")


def test_depth_maps_are_resampled_by_image():
    rng = np.random.default_rng(0)
    target = rng.normal(1e6, 1, (6, 1, 4, 4))
    preds = target + rng.normal(size=target.shape)
    report = fed(RegressionReport(), (preds, target))
    assert report.interval("r2").value == pytest.approx(sk.r2_score(target.ravel(), preds.ravel()))
    each = [sk.r2_score(t.ravel(), p.ravel()) for p, t in zip(preds, target, strict=True)]
    assert [case["r2"] for case in report.cases()] == pytest.approx(each)


def test_a_member_for_probabilities_warns_of_logits():
    report = ClassificationReport(metrics={"it": m.Specificity(from_logits=False)})
    report.update([-2.0, 3.0], [0, 1])
    with pytest.warns(UserWarning, match="'it' has from_logits=False"):
        report.compute()


def test_the_note_names_a_member_that_cuts_elsewhere():
    more = {"plain": m.Specificity(threshold=0.5), "same": m.Specificity(), "area": m.AUROC()}
    report = fed(ClassificationReport(threshold=0.8, metrics=more), ([0.6, 0.9], [0, 1]))
    note = report.to_dict()["convention"]
    assert "above 0.8.\nBut plain has threshold=0.5." in note
    assert note.count("threshold=") == 1


def test_folds_that_number_their_classes_differently_do_not_merge():
    a, b = (ClassificationReport(2, class_names=names) for names in (["x", "y"], ["y", "x"]))
    with pytest.raises(ValueError, match="another order"):
        a.merge_state(b)

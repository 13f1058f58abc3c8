"""What users wrote against, or stored with, a released version keeps working."""

import math
import shutil

import public_api
import pytest
import torch
import toy
from own_metrics import MeanRelativeError, Tversky
from project import STORED
from registry import CASES, OBJECTS, assert_right, data, fed, headline, repeated

from deepml.__main__ import main
from deepml.metrics import IoU, MeanSquaredError
from deepml.reports import (
    ClassificationReport,
    DetectionReport,
    MetricReport,
    RegressionReport,
    SegmentationReport,
)


@pytest.mark.parametrize(("path", "signature"), public_api.pinned())
def test_a_pinned_call_still_works(path, signature):
    assert public_api.breaks(signature, public_api.find(path)) == []


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a, b=1, new=0, *, newer=0, c=2, **more: 0, False),
        (lambda a, b=1, c=2: 0, False),
        (lambda a, b=1: 0, True),
        (lambda a, new=0, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=1, *, c=3: 0, True),
        (lambda a, b, *, c=2: 0, True),
        (lambda a, b=1, *, c=2, new: 0, True),
        (lambda a, /, b=1, *, c=2: 0, True),
    ],
)
def test_what_counts_as_a_break(now, broken):
    assert bool(public_api.breaks("(a, b=1, *, c=2)", now)) == broken


def test_a_name_that_is_no_longer_exported_is_not_found():
    for path in ("deepml.metrics.Gone", "deepml.metrics.IoU.gone", "deepml.metrics.ranking.math"):
        with pytest.raises(AttributeError):
            public_api.find(path)


def test_every_public_name_is_pinned():
    assert {path for path, _ in public_api.exported()} <= dict(public_api.pinned()).keys()


def test_every_public_name_has_an_example():
    assert [path for path, thing in public_api.exported() if ">>>" not in thing.__doc__] == []


@pytest.mark.parametrize("name", torch.load(STORED / "metric_states_1.pt"))
def test_stored_metric_state(name):
    preds, target, state = torch.load(STORED / "metric_states_1.pt")[name]
    metric = CASES[name].make()
    metric.load_state_dict(state)
    assert_right(name, metric.compute(), preds, target)


@pytest.mark.parametrize(("name", "weighted"), torch.load(STORED / "metric_states_2.pt"))
def test_stored_state_of_a_later_or_a_weighted_metric(name, weighted):
    *batch, weights, state = torch.load(STORED / "metric_states_2.pt")[name, weighted]
    metric = CASES[name].make(sample_weights=weighted)
    metric.load_state_dict(state)
    assert_right(name, metric.compute(), *(repeated(batch, weights) if weighted else batch))


def test_the_spelling_of_options_in_state_names():
    options = {"from_logits": True, "ignore_index": [255, -1], "per_image": True}
    metrics = [
        IoU(threshold=0.25, absent=1, zero_division=0.5, **options),
        IoU(2, False, threshold=[0.25, 0.5], from_logits=False),
        MeanSquaredError(ignore_index=[float("nan"), 0]),
    ]
    assert [name for metric in metrics for name in metric.metric_state] == [
        "counts_binary_ignorem1_ignore255_threshold0p25_logits",
        "image_iou_absent1p0_zerodivision0p5",
        "counts_multilabel2_thresholdsd683f8b1aa52bd06_probabilities",
        "entries_outputs1_ignore0p0_ignorenan",
        "squared_errors",
    ]


def test_stored_checkpoint(tmp_path):
    """It is of one epoch. Going on from it must give what two epochs in a row do."""
    shutil.copy(STORED / "checkpoint_1.pt", tmp_path / "last.pt")
    resumed, whole = (toy.trainer(scheduler=torch.optim.lr_scheduler.ConstantLR) for _ in range(2))
    resumed.fit(toy.loader(), toy.loader(), 2, checkpoint_dir=tmp_path, resume=True)
    torch.testing.assert_close(
        resumed.history, whole.fit(toy.loader(), toy.loader(), 2), rtol=1e-5, atol=0
    )


def test_stored_segmentation_report():
    """Of preds [[0, 1, 1], [0, 0, 0]] against [[0, 1, 255], [0, 1, 1]]."""
    report = SegmentationReport.load(STORED / "segmentation_report_1.npz")
    assert report.class_names == ("road", "道路")
    assert report.compute()["iou"] == pytest.approx((2 / 4 + 1 / 3) / 2)
    assert report.worst() == [("b.png", pytest.approx(1 / 6)), ("a.png", 1)]
    assert "2 groups" in report.to_dict()["convention"]


def test_stored_classification_report():
    """Of probabilities [0.75, 0.25, 0.875] against [1, 1, 0], without ids."""
    report = ClassificationReport.load(STORED / "classification_report_1.npz")
    assert report.compute()["f1"] == 1 / 2
    assert report.mistakes() == [(2, "ham", "spam", 0.875), (1, "spam", "ham", 0.75)]


def test_stored_reports_with_metrics():
    masks = SegmentationReport.load(STORED / "segmentation_report_2.npz", {"own": Tversky(0.25)})
    # Of preds [[1, 1, 1, 1], [1, 0, 0, 0]] against [[1, 0, 0, 0], [1, 0, 0, 0]], weighing 1 and 3.
    wanted = {"iou": 4 / 7, "case_dice": (2 / 5 + 3) / 4, "own": (4 / 7 + 3) / 4}
    assert {key: masks.compute()[key] for key in wanted} == pytest.approx(wanted)

    labels = ClassificationReport.load(STORED / "classification_report_2.npz")
    # Of probabilities [0.75, 0.25, 0.5] against [1, 1, 0].
    wanted = {"auroc": 1 / 2, "lax": 1, "brier": 14 / 48, "ece": 1 / 2}
    assert {key: labels.compute()[key] for key in wanted} == pytest.approx(wanted)

    metrics = {"own": MeanRelativeError()}
    values = RegressionReport.load(STORED / "regression_report_2.npz", metrics)
    # Of [1, 2, 7] against [1, 4, 4].
    wanted = {"mae": 5 / 3, "r2": 1 - 13 / 6, "mse": 13 / 3, "own": 5 / 12}
    assert {key: values.compute()[key] for key in wanted} == pytest.approx(wanted)
    assert values.output_names == ("age",)


@pytest.mark.parametrize("sample", ["pickled_model_1.pt", "pickled_model_2.pt"])
def test_pickled_metrics_go_on(sample):
    """Each has seen the first five samples of its batch."""
    pickled = torch.load(STORED / sample, weights_only=False)
    # It has seen [0.75, 0.75] against [1, 0].
    pickled["model"].together.update(torch.ones(2), torch.ones(2))
    assert pickled["model"].together.compute() == {"iou": 3 / 4, "l1": 1 / 4}
    for name, metric in pickled["model"].scores.items():
        preds, target = pickled["batches"][name]
        assert_right(name, metric.compute(), preds[:5], target[:5])
        assert_right(name, metric.clone()(preds[5:], target[5:]), preds[5:], target[5:])
        metric.merge_state(fed(CASES[name].make(), (preds[5:9], target[5:9])))
        assert_right(name, fed(metric, (preds[9:], target[9:])).compute(), preds, target)
        metric.reset()
        assert_right(name, fed(metric, (preds, target)).compute(), preds, target)


def test_pickled_subclasses_and_results():
    pickled = torch.load(STORED / "pickled_model_1.pt", weights_only=False)
    model, results = pickled["model"], pickled["results"]
    # Both have seen preds [1, 1, 1, 1] against [1, 0, 0, 0].
    batch = [[1, 1, 0, 0]], [[1, 1, 0, 0]]
    assert fed(model.tversky, batch).compute() == pytest.approx((4 / 7 + 1) / 2)
    assert fed(model.cropped, batch).compute() == pytest.approx(3 / 5)
    with pytest.raises(ValueError, match="Duplicate id 'a'"):
        model.named.update([[0, 1]], [[0, 1]], ids=["a"], groups=["p"])
    assert model.named.worst() == [("b", 0.25), ("a", 1)]
    assert "2 groups" in model.named.to_dict()["convention"]
    assert (results["interval"].value, results["mistakes"][0].id) == (3 / 4, 3)
    assert str(results["comparison"]).endswith("undecided")


def test_stored_state_of_a_users_per_image_metric():
    """Of preds [1, 1, 1, 1] against [1, 0, 0, 0]."""
    metric = Tversky(0.25)
    metric.load_state_dict(torch.load(STORED / "own_metric_state_1.pt"))
    assert metric.compute() == pytest.approx(4 / 7)


def test_pickled_weighted_metrics_go_on():
    """Each has seen the first five samples of its batch."""
    pickled = torch.load(STORED / "pickled_weights_and_members_2.pt", weights_only=False)
    for name, (metric, preds, target, weights) in pickled["weighted"].items():
        metric.update(preds[5:], target[5:], sample_weight=weights[5:])
        assert_right(name, metric.compute(), *repeated((preds, target), weights))


@pytest.mark.parametrize("stored_as", ["file", "pickle"])
def test_stored_reports_with_surface_and_weighted_members(stored_as):
    pickled = torch.load(STORED / "pickled_weights_and_members_2.pt", weights_only=False)
    reports = pickled["reports"]
    if stored_as == "file":
        reports["surface"] = SegmentationReport.load(STORED / "surface_report_2.npz")
        reports["weighted"] = ClassificationReport.load(STORED / "weighted_report_2.npz")
    wanted = {
        # Two regions of two pixels, in two images. One is missed once, and one is off by two once.
        "surface": {
            "hd": 3,
            "nsd": 5 / 8,
            "lesion_dice": 1 / 2,
            "lesion_f1": 7 / 12,
            "band": 5 / 12,
        },
        # The targets 0, 1 and 2 weigh 1, 1 and 2, and have the chances 1/2, 3/8 and 1/2.
        "weighted": {"accuracy": 3 / 4, "top2": 1, "nll": math.log(8 * 8 / 3) / 4},
        # [1, 2, 7] against [1, 4, 4], weighing 1, 1 and 2.
        "regression": {"mae": 2, "own": 1 / 2},
    }
    for name, scores in wanted.items():
        assert {key: reports[name].compute()[key] for key in scores} == pytest.approx(scores)
    assert pickled["multilabel_hd"].compute() == 3
    assert str(pickled["results"]["comparison"]).endswith("b is better")


def test_stored_states_and_pickles_of_objects():
    """Beside each is the value that its oracle gave."""
    stored = torch.load(STORED / "pickled_objects_3.pt", weights_only=False)
    for name, (pickled, state, wanted) in stored.items():
        loaded = (CASES | OBJECTS)[name].make()
        loaded.load_state_dict(state)
        for metric in (pickled, loaded):
            assert headline(metric.compute()).tolist() == pytest.approx(wanted, nan_ok=True)
            metric.reset()
            assert_right(name, fed(metric, data(name)).compute(), *data(name))


def test_stored_reports_of_objects():
    """One of two dogs is found, at an IoU of 0.8. In two folds, 1 of 2 and 2 of 2 cells are."""
    boxes = DetectionReport.load(STORED / "detection_report_2.npz")
    assert boxes.interval("map", of_class="dog").value == pytest.approx(0.7 * 51 / 101)
    assert boxes.worst(1) == [("b", 1)]
    cells = MetricReport.load(STORED / "metric_report_2.npz")
    assert cells.compute() == pytest.approx({"f1": 6 / 7, "pq": (2 / 3 + 1) / 2})
    assert "pooled" in cells.to_dict()["convention"]


def test_stored_report_of_the_command(capsys):
    """One of two lesions of two pixels is found."""
    path, keys = STORED / "command_report_2.npz", "lesion_recall,lesion_precision,volume_error"
    scores = SegmentationReport.load(path).compute()
    assert [scores[key] for key in keys.split(",")] == [0.5, 1, 2]
    assert not main(["table", f"it={path}", "--keys", keys])
    assert "Version: deepml 0.1.0" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("file", ["pickled_metrics_4.pt", "pickled_own_attributes_4.pt"])
def test_pickles_that_name_no_private_class(file):
    """Each has seen the first five samples of its batch, or the first two of a list."""
    stored = torch.load(STORED / file, weights_only=False)
    for name, (metric, preds, target, seen) in stored["registry"].items():
        assert_right(name, fed(metric, (preds[seen:], target[seen:])).compute(), preds, target)
    # These have seen [1, 1, 1, 1] against [1, 0, 0, 0].
    batch = torch.tensor([[1.0, 1, 0, 0]]), torch.tensor([[1, 1, 0, 0]])
    wanted = {"own": (4 / 7 + 1) / 2, "converted": 3 / 6, "l1": 3 / 8}
    assert fed(stored["set"], batch).compute() == pytest.approx(wanted)

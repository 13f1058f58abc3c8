"""What users wrote against, or stored with, a released version keeps working."""

import importlib
import inspect
import pkgutil
import shutil
from pathlib import Path

import pytest
import torch
import toy
from registry import CASES, assert_right

import deepml
from deepml.metrics import IoU, MeanSquaredError
from deepml.reports import ClassificationReport, SegmentationReport

STORED = Path(__file__).parent / "stored"


def public():
    names = [found.name for found in pkgutil.walk_packages(deepml.__path__, "deepml.")]
    for module in map(
        importlib.import_module, ["deepml", *(n for n in names if ".kernels." not in n)]
    ):
        for name in getattr(module, "__all__", ()):
            yield f"{module.__name__}.{name}", getattr(module, name)


def bare(function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return signature.replace(parameters=parameters, return_annotation=signature.empty)


def signatures():
    seen = set()
    for path, thing in public():
        if thing in seen:
            yield path
            continue
        seen.add(thing)
        yield f"{path}{bare(thing.__init__ if has_init(thing) else thing)}"
        for name, member in inspect.getmembers(thing) if isinstance(thing, type) else ():
            function = getattr(member, "fget", member)
            own = inspect.isfunction(function) and function.__module__.startswith("deepml")
            if own and not name.startswith("_") and function not in seen:
                seen.add(function)
                yield f"    .{name}{'' if isinstance(member, property) else bare(function)}"


def has_init(thing):
    return isinstance(thing, type) and not issubclass(thing, tuple)


def test_public_signatures():
    pinned = (STORED.parent / "public_api.txt").read_text().splitlines()
    assert list(signatures()) == pinned


def test_every_public_name_has_an_example():
    assert [path for path, thing in public() if ">>>" not in thing.__doc__] == []


@pytest.mark.parametrize("name", torch.load(STORED / "metric_states_1.pt"))
def test_stored_metric_state(name):
    preds, target, state = torch.load(STORED / "metric_states_1.pt")[name]
    metric = CASES[name].make()
    metric.load_state_dict(state)
    assert_right(name, metric.compute(), preds, target)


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

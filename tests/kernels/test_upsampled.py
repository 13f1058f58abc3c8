"""`Upsampled` against `F.interpolate`."""

import math

import numpy as np
import pytest
import torch
import torchmetrics.classification as stock
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import Operations, peak_megabytes
from registry import fed
from torch import nn
from torch.nn import functional

import deepml
from deepml import metrics as m
from deepml._batch.options import parse_settings
from deepml._engine.source import Source, source_of
from deepml._kernels.counts import strips
from deepml.metrics import Upsampled
from deepml.reports import SegmentationReport


def interpolated(logits, size, align_corners=False):
    """Class by class, because torch rounds the last few of a vector apart, which breaks ties."""
    logits = logits if logits.dtype == torch.float64 else logits.float()
    mode = "bilinear" if len(size) == 2 else "trilinear"
    planes = logits.flatten(0, 1)[:, None].contiguous()
    large = functional.interpolate(planes, size, mode=mode, align_corners=align_corners)
    return large.view(*logits.shape[:2], *size)


def example(classes=5, small=(7, 9), size=(27, 38), samples=3):
    target = torch.randint(max(2, classes), (samples, *size))
    return torch.randn(samples, classes, *small), target


@st.composite
def cases(draw):
    """Odd sizes in both directions, regions, noise, equal classes, NaN, infinities and void."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))

    def pick(*options):
        return options[rng.integers(len(options))]

    task = pick("multiclass", "multiclass", "multiclass", "any", "top k", "binary", "multilabel")
    classes = 1 if task == "binary" else pick(2, 3, 19, 30, 260 if task == "multiclass" else 4)
    small = [pick(1, 2, 3, 5, 8) for _ in range(pick(2, 2, 3))]
    size = [pick(4 * side, 4 * side - 3, 2 * side + 1, side, 2, 23) for side in small]
    logits = rng.normal(size=(pick(1, 3), classes, *small))
    logits[:, rng.integers(classes), ..., : small[-1] // 2 + 1] += pick(0, 3, 9)
    logits[:, -1] = logits[:, pick(0, -1)]
    odd = pick([], [], [math.nan], [-math.inf], [math.inf, -math.inf])
    # Where pixels fall right on the inputs, torch's kernels and versions differ on 0 times NaN.
    if odd and all(large not in (side, 3 * side) for side, large in zip(small, size, strict=True)):
        logits.reshape(-1)[rng.integers(logits.size, size=2)] = rng.choice(odd, 2)
    logits = torch.from_numpy(logits).float()

    binary = task in ("binary", "multilabel")
    shape = len(logits), classes if binary else 1, *size
    target = torch.from_numpy(rng.integers(2 if binary else classes, size=shape))
    target[torch.from_numpy(rng.random(shape) < 0.1)] = -100
    options = parse_settings(
        None if task in ("any", "top k") else classes,
        not binary,
        list(rng.random(classes)) if binary else 0.5,
        ignore_index=-100,
        infers_classes=True,
    )._replace(top_k=1 + (task == "top k"), per_image=task[0] in "mb" and rng.random() < 0.3)
    return Upsampled(logits, pick(False, True)), target.squeeze(1), options


def assert_counts_as_resized(preds, target, options):
    large = interpolated(preds.logits, target.shape[2 - preds.logits.ndim :], preds.align_corners)
    wanted, got = Source(large, target).count(options), source_of(preds, target).count(options)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@settings(max_examples=max(150, settings().max_examples))
@given(case=cases())
def test_counts_equal_those_of_the_resized_scores(case, kernel, monkeypatch):
    monkeypatch.setattr(strips, "_ON_A_CPU", 2**15)
    assert_counts_as_resized(*case)


@settings(max_examples=max(60, settings().max_examples))
@given(case=cases())
def test_the_code_for_accelerators_counts_alike(case, as_on_an_accelerator, monkeypatch):
    monkeypatch.setattr(strips, "SCRATCH_ON_A_DEVICE", 2**14)
    assert_counts_as_resized(*case)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_channels_last_scores_are_resized_in_float32(dtype, kernel):
    logits, target = example(30, size=(28, 36))
    logits = logits.contiguous(memory_format=torch.channels_last)
    assert_counts_as_resized(Upsampled(logits.to(dtype)), target, parse_settings(30, True))


@pytest.mark.parametrize("classes", [1, 3, 40])
def test_ties_go_to_the_first_class(classes, kernel):
    """Quarters of small integers are exact, so the ties are too."""
    logits, target = example(classes, size=(28, 36))
    assert_counts_as_resized(Upsampled(logits.round()), target, parse_settings(classes, None))
    flat = fed(m.ConfusionMatrix(classes), (Upsampled(0 * logits), target)).compute()
    assert flat[:, 0].sum() == target.numel()


def test_a_class_can_win_between_corners_that_it_loses(kernel):
    logits = torch.full((1, 40, 1, 2), -9.0)
    logits[0, :3, 0] = torch.tensor([[4.0, -4.0], [-4.0, 4.0], [1.0, 1.0]])
    target = torch.tensor([[[0, 0, 2, 1, 1]]])
    assert m.PixelAccuracy()(Upsampled(logits, align_corners=True), target) == 1


def test_a_batch_large_enough_for_threads(kernel):
    logits, target = example(19, (33, 65), (129, 257), samples=2)
    options = parse_settings(19, True)._replace(per_image=True)
    assert_counts_as_resized(Upsampled(logits.double()), target, options)


METRICS = {
    "iou": lambda: m.IoU(5, per_image=True),
    "weighted": lambda: m.DiceCoefficient(5, sample_weights=True),
    "accuracy": lambda: m.PixelAccuracy(is_multiclass=True),
    "boundary": lambda: m.BoundaryIoU(5),
    "auroc": lambda: m.AUROC(5),
    "calibration": lambda: m.CalibrationError(5),
    "log loss": lambda: m.LogLoss(5),
    "report": lambda: SegmentationReport(5),
}


@pytest.mark.parametrize("name", METRICS)
def test_any_metric_takes_it(name, kernel):
    (logits, target), make = example(), METRICS[name]
    info = {"sample_weight": [0.5, 0, 2]} if name == "weighted" else {}
    wanted = make()(interpolated(logits, (27, 38)), target, **info)
    rows = functional.one_hot(target, 5).movedim(-1, 1)
    for truth in (target, target[:, None].byte(), rows, target.numpy()):
        metric = make()
        metric.update(Upsampled(logits[:0]), truth[:0])
        got = metric(Upsampled(logits.clone().requires_grad_()), truth, **info)
        torch.testing.assert_close(got, wanted, equal_nan=True)


def test_regression_takes_it():
    depth, target = torch.randn(2, 1, 4, 4), torch.randn(2, 9, 9)
    wanted = functional.mse_loss(interpolated(depth, (9, 9))[:, 0], target)
    assert m.MeanSquaredError()(Upsampled(depth), target) == pytest.approx(wanted.item())


def test_a_set_resizes_once_and_only_for_members_that_need_it(monkeypatch):
    (logits, target), calls, resize = example(), [], functional.interpolate

    def counting():
        return {"iou": m.IoU(5), "inner": m.MetricSet({"report": SegmentationReport(5)})}

    def everything():
        others = {"stock": stock.MulticlassJaccardIndex(5), "loss": nn.CrossEntropyLoss()}
        return m.MetricSet(counting() | others | {"auroc": m.AUROC(5)})

    wanted = everything()(interpolated(logits, (27, 38)), target)
    monkeypatch.setattr(
        functional,
        "interpolate",
        lambda *args, **kwargs: calls.append(1) or resize(*args, **kwargs),
    )
    m.MetricSet(counting()).update(Upsampled(logits), target, ids=["a", "b", "c"])
    assert not calls
    torch.testing.assert_close(everything()(Upsampled(logits), target), wanted)
    assert len(calls) == 1


def test_the_trainer_learns_as_from_resized_logits():
    images, target = example(3, samples=4)

    def history(resize):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 3, 1)
        trainer = deepml.Trainer(
            model,
            torch.optim.SGD(model.parameters(), 0.5),
            nn.CrossEntropyLoss(),
            predict=lambda model, batch: deepml.Output(resize(model(batch[0])), batch[1]),
            progress=False,
        )
        return trainer.fit([(images, target)], [(images, target)], 2, {"iou": m.IoU(3)})

    wanted, got = history(lambda logits: interpolated(logits, (27, 38))), history(deepml.Upsampled)
    assert got["val_loss"][1] < got["val_loss"][0]
    for key in ("train_loss", "val_loss", "train_iou", "val_iou"):
        assert got[key] == pytest.approx(wanted[key])


@pytest.mark.parametrize("on_a_cpu", [True, False])
@pytest.mark.parametrize(
    ("classes", "small", "size", "samples"),
    [
        (19, (128, 128), (512, 512), 1),
        (150, (128, 64), (256, 128), 1),
        (1, (128, 128), (512, 512), 6),
        (8, (16, 16, 16), (64, 64, 64), 2),
    ],
)
def test_a_strip_keeps_to_its_memory(classes, small, size, samples, on_a_cpu, monkeypatch, request):
    monkeypatch.setenv("DEEPML_KERNEL", "portable")
    monkeypatch.setattr(strips, "_ON_A_CPU", 2**21)
    monkeypatch.setattr(strips, "SCRATCH_ON_A_DEVICE", 2**20)
    if not on_a_cpu:
        request.getfixturevalue("as_on_an_accelerator")
    logits, target = example(classes, small, size, samples)
    metric = fed(m.IoU(classes), (Upsampled(logits), target))
    assert peak_megabytes(lambda: metric.update(Upsampled(logits), target)) < 2.3


@pytest.mark.parametrize("classes", [1, 5])
def test_no_wait_and_nothing_that_mps_lacks(classes, without_float64):
    logits, target = example(classes)
    with Operations() as operations:
        assert m.IoU(classes)(Upsampled(logits.to("meta")), target).is_meta
    assert operations.refused == set()


def test_a_refusal_names_the_cause_and_loses_nothing(kernel):
    logits, target = example()
    metric = fed(m.IoU(5), (Upsampled(logits), target))
    before = metric.confusion_matrix
    for preds, truth, cause in [
        (logits, target + 1, "target holds 5"),
        (logits, target[0], r"take their size from a target of shape \(3, H, W\)"),
        (logits, target[:2], "take their size"),
        (logits[:, :4], target, "Check num_classes"),
        (logits[:, 0], target, r"logits\[:, None\]"),
        (logits.argmax(1, keepdim=True), target, "float scores"),
    ]:
        with pytest.raises(ValueError, match=cause):
            metric.update(Upsampled(preds), truth)
    with pytest.raises(ValueError, match="align_corners"):
        Upsampled(logits, (27, 38))
    assert metric.confusion_matrix.equal(before)

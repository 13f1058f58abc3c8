"""The fused kernels against plain loops and the portable kernel.

They run on a GPU, or else under TRITON_INTERPRET=1, as in `nox -s triton`.
"""

import math
import os

import pytest
import torch
import torchmetrics.classification as stock
from batches import INTEGERS, batches, counted_by_hand
from fused_cases import FLOATS, LAYOUTS, VOID, awkward, of_probabilities, scores_and_labels
from hypothesis import assume, given, settings
from probes import Counter, our_calls, replace_everywhere
from registry import CASES, assert_right, data, fed
from test_upsampled import cases as upsampled_cases
from test_upsampled import interpolated
from torch import nn

import deepml
from deepml import metrics as m
from deepml._batch.tensors import Batch
from deepml._engine.source import Source, source_of
from deepml._kernels import counts, fused
from deepml._kernels.fused import tiles
from deepml.reports import SegmentationReport

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
if not (INTERPRETED or torch.cuda.is_available()):
    pytest.skip("needs a GPU, or TRITON_INTERPRET=1", allow_module_level=True)

from triton.runtime.interpreter import InterpretedFunction  # noqa: E402

from deepml._kernels.counts import triton as counting  # noqa: E402
from deepml._kernels.fused.kernel import Kernel  # noqa: E402


def quick_call(function, *args, usual=InterpretedFunction.__call__, **named):
    """The interpreter patches the language again for each call of a helper, which is slow."""
    if function.fn.__module__.startswith("deepml."):
        return function.rewrite()(*args, **named)
    return usual(function, *args, **named)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The names of the kernels that were launched. A kernel that gives up warns, and so fails."""
    monkeypatch.setenv("DEEPML_KERNEL", "triton")
    for name, empty in (("_launchers", {}), ("_passed", set()), ("_failed", set())):
        monkeypatch.setattr(fused, name, empty)
    monkeypatch.setattr(InterpretedFunction, "__call__", quick_call)
    seen, launch = [], Kernel.__call__

    def noted(kernel, *pointers):
        seen.append(kernel.name.partition("{")[0])
        with torch.utils._python_dispatch._disable_current_modes():  # The interpreter uses torch.
            launch(kernel, *pointers)

    monkeypatch.setattr(Kernel, "__call__", noted)
    return seen


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    replace_everywhere(monkeypatch, "on_host", lambda tensor: False)


def placed(*tensors):
    """With the strides that they have."""
    return [
        torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device=DEVICE).copy_(part)
        for part in tensors
    ]


@settings(max_examples=max(60, settings().max_examples))
@given(batch=batches(floats=FLOATS, integers=[*INTEGERS, torch.uint32]))
def test_counts_as_a_plain_loop_does(batch, launches):
    launches.clear()
    plan, wanted = batch.plan, counted_by_hand(batch)
    out = torch.ones_like(wanted, device=DEVICE)
    fused.launch_for(counts._launcher, Batch(plan, *placed(*batch[1:])))(out)
    assert (out.cpu() - 1).equal(wanted)
    assert launches


@settings(max_examples=max(30, settings().max_examples))
@given(case=upsampled_cases())
def test_upsampled_counts_equal_those_of_the_resized_scores(case, launches, monkeypatch):
    preds, target, options = case
    assume(not INTERPRETED or target.numel() * preds.logits.shape[1] < 8000)
    monkeypatch.setenv("DEEPML_KERNEL", "portable")
    large = interpolated(preds.logits, target.shape[2 - preds.logits.ndim :], preds.align_corners)
    wanted = Source(large, target).count(options)
    monkeypatch.setenv("DEEPML_KERNEL", "triton")
    launches.clear()
    logits, target = placed(preds.logits, target)
    got = source_of(m.Upsampled(logits, preds.align_corners), target).count(options)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_device=False)
    assert launches


def fused_and_portable(make, preds, target, monkeypatch):
    found = []
    for kernel, batch in (("triton", (preds, target)), ("portable", (preds.cpu(), target.cpu()))):
        monkeypatch.setenv("DEEPML_KERNEL", kernel)
        metrics = make()
        values = {name: metric(*batch) for name, metric in metrics.items()}
        for metric in metrics.values():
            metric.update(*batch)
        found.append((values, {name: metric.metric_state for name, metric in metrics.items()}))
    monkeypatch.setenv("DEEPML_KERNEL", "triton")
    return found


def assert_close(got, wanted):
    torch.testing.assert_close(
        got, wanted, rtol=1e-5, atol=1e-6, equal_nan=True, check_device=False
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 3, 17), (2, 2, 3, 5)], ids=["2D", "3D"])
@pytest.mark.parametrize(("classes", "labels"), [(1, 1), (3, 3), (5, 1)])
def test_every_layout(layout, shape, classes, labels, launches, monkeypatch):
    def make():
        task = {"num_classes": classes, "is_multiclass": classes > 1 and labels == 1, **VOID}
        counted = {"iou": m.IoU(**task), "images": m.IoU(**task, per_image=True)}
        return counted | {"loss": m.LogLoss(**task), "calibration": m.CalibrationError(**task)}

    preds, target = placed(*scores_and_labels(classes, *shape, labels=labels))
    target = LAYOUTS[layout](target) if layout == "reversed" else target
    assert_close(*fused_and_portable(make, LAYOUTS[layout](preds), target, monkeypatch))
    assert {"count_classes" if classes == 5 else "count_binary", "sum_tiles"} <= set(launches)


@pytest.mark.filterwarnings("ignore:.*NaN scores")
@pytest.mark.parametrize("values", ["logits", "probabilities", "awkward", "NaN"])
@pytest.mark.parametrize(
    ("classes", "labels", "shape", "dtype"),
    [
        (1, 1, (3, 150), torch.bfloat16),
        (11, 11, (3,), torch.float32),
        (2, 1, (3, 50), torch.float16),
        (21, 1, (5,), torch.float32),
        (300, 1, (2, 3), torch.float32),
        (2500, 1, (4,), torch.bfloat16),
    ],
)
def test_sums_of_a_softmax(values, classes, labels, shape, dtype, launches, monkeypatch):
    logits, target = scores_and_labels(classes, *shape, labels=labels)
    if values == "probabilities":
        logits = logits.sigmoid() if classes == labels else logits.softmax(1)
    elif values == "awkward":
        logits = awkward(logits)
    elif values == "NaN":
        logits.view(-1)[::29] = math.nan
    batch = placed(logits.to(dtype), target)
    got, wanted = fused_and_portable(lambda: of_probabilities(classes, labels), *batch, monkeypatch)
    assert_close(got, wanted)
    assert set(launches) == {"sum_tiles", "add_rows"}


@pytest.mark.parametrize("classes", [1, 3])
def test_a_confident_models_loss_keeps_its_digits(classes):
    logits = torch.tensor([[20.0, 0, 0]])[:, :classes]
    target = torch.tensor([int(classes == 1)])
    wanted = math.log1p(max(1, classes - 1) * math.exp(-20))
    assert m.LogLoss(classes)(*placed(logits, target)).item() == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("classes", [1, 19, 40, 300])
def test_programs_take_several_large_tiles(classes, monkeypatch):
    monkeypatch.setattr(tiles, "_MANY_ENTRIES", 0)
    monkeypatch.setattr(tiles, "programs", lambda *how: 2)
    preds, target = scores_and_labels(classes, 2, 35, 37 if classes < 100 else 2)
    target[0, :, 5:] = 0  # Long runs in one cell.

    def make():
        return {"iou": m.IoU(classes, **VOID), "loss": m.LogLoss(classes, **VOID)}

    assert_close(*fused_and_portable(make, *placed(preds, target), monkeypatch))


@pytest.mark.parametrize("name", [name for name in CASES if not CASES[name].on_host])
def test_every_metric_gives_its_oracles_value(name, as_on_a_gpu):
    metric, batch = CASES[name].make(), placed(*data(name))
    metric.update(*(part[:5] for part in batch))
    metric(*(part[5:] for part in batch))
    assert_right(name, metric.compute(), *data(name))


def test_offsets_beyond_32_bits():
    """The memory between the samples is never touched, so a CPU does not even map it."""
    memory = torch.empty(2**32 + 64, dtype=torch.uint8, device=DEVICE)
    labels = memory.as_strided((3, 8), (2**31, 1)).copy_(torch.arange(3)[:, None])
    assert m.ConfusionMatrix(3)(labels, labels).tolist() == (8 * torch.eye(3)).tolist()
    scores = memory.view(torch.bfloat16).as_strided((1, 3, 8), (0, 2**30, 1))
    scores.copy_(torch.tensor([-1, 0, 2])[:, None])
    target = torch.full((1, 8), 2, device=DEVICE)
    assert m.Accuracy()(scores, target) == 1
    wanted = math.log(1 + math.exp(-2) + math.exp(-3))
    assert m.LogLoss(3)(scores, target).item() == pytest.approx(wanted)


def work_of(update, batch, launches):
    """The launches of a second call: our kernels, and torch's operations."""
    update(*batch)
    launches.clear()
    with Counter() as counter:
        update(*batch)
    return launches + [name for name in counter.names if "empty" not in name]


@pytest.mark.parametrize(
    ("make", "classes", "labels"),
    [
        (lambda: m.IoU(5, **VOID), 5, 1),
        (lambda: m.IoU(300, **VOID), 300, 1),
        (lambda: m.TopKAccuracy(2, **VOID), 5, 1),
        (lambda: m.Accuracy(**VOID), 1, 1),
        (lambda: m.F1Score(3, False, threshold=[0.2, 0.5, 0.7], **VOID), 3, 3),
        (lambda: deepml.convert(stock.MulticlassJaccardIndex(256, ignore_index=-100)), 256, 1),
    ],
)
@pytest.mark.parametrize("upsampled", [False, True])
def test_an_update_is_one_launch(make, classes, labels, upsampled, launches, as_on_a_gpu):
    preds, target = placed(*scores_and_labels(classes, 2, 4, 6, labels=labels))
    batch = m.Upsampled(preds[..., ::2, ::2]) if upsampled else preds, target
    assert len(work_of(make().update, batch, launches)) == 1


@pytest.mark.parametrize("kind", [m.Perplexity, m.CalibrationError])
def test_a_softmax_is_two_launches_and_no_copy(kind, launches, as_on_a_gpu):
    logits, target = placed(torch.randn(2, 6, 50), torch.randint(50, (2, 6)))
    batch = logits[:, :-1].transpose(1, 2), target[:, 1:]
    assert work_of(kind(50).update, batch, launches) == ["sum_tiles", "add_rows"]


@pytest.mark.parametrize("classes", [1, 5])
def test_a_set_is_three_launches(classes, launches, as_on_a_gpu):
    members = {"iou": m.IoU(classes), "dice": m.DiceCoefficient(classes), "acc": m.PixelAccuracy()}
    batch = placed(torch.randn(2, classes, 4, 6), torch.randint(2, (2, 4, 6)))
    assert len(work_of(m.MetricSet(members).update, batch, launches)) == 3
    for each in (m.MetricSet(members), m.IoU(classes), SegmentationReport(classes)):
        assert sum(name.startswith("count_") for name in work_of(each, batch, launches)) == 1


def test_an_update_makes_few_calls(as_on_a_gpu, monkeypatch):
    metric, batch = m.IoU(5), placed(torch.randn(2, 5, 4, 6), torch.randint(5, (2, 4, 6)))
    metric.update(*batch)
    (launcher,) = fused._launchers.values()
    monkeypatch.setattr(launcher._kernel, "_run", lambda *arguments: None)
    calls = our_calls(lambda: metric.update(*batch))
    assert len(calls) <= 19  # And `on_host`, which is patched here.
    assert len({file for file, _ in calls}) <= 7


def test_the_trainer_gives_the_portable_kernels_scores(launches, as_on_a_gpu, monkeypatch):
    loader = [(images, images.argmax(1)) for images in torch.randn(2, 2, 3, 8, 8)]
    histories = []
    for kernel in ("portable", "triton"):
        monkeypatch.setenv("DEEPML_KERNEL", kernel)
        torch.manual_seed(0)
        model = nn.Conv2d(3, 3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        trainer = deepml.Trainer(
            model, optimizer, nn.CrossEntropyLoss(), device=DEVICE, progress=False
        )
        metrics = {"iou": m.IoU(3), "dice": m.DiceCoefficient(3), "acc": m.PixelAccuracy()}
        histories.append(trainer.fit(loader, loader, 2, metrics))
    torch.testing.assert_close(*histories)
    assert launches == ["count_classes"] * (1 + 8)  # The first is the check.


@pytest.mark.parametrize("fault", ["is wrong", "does not compile"])
def test_a_kernel_that_fails_stays_portable_with_one_warning(fault, launches, monkeypatch):
    if fault == "is wrong":
        monkeypatch.setattr(counting.Launcher, "__call__", lambda *arguments: None)
    else:
        monkeypatch.setattr(Kernel, "compile", lambda *arguments: 1 / 0)
    metric, labels = m.IoU(3), torch.arange(3, device=DEVICE).repeat(3)
    with pytest.warns(UserWarning, match="slower portable kernel") as warned:
        fed(metric, *((labels[:size],) * 2 for size in (3, 6, 3, 9)))
    assert len(warned) == 1
    assert metric.confusion_matrix.tolist() == (7 * torch.eye(3)).tolist()


@pytest.mark.parametrize("wrong", [0, 1])
@pytest.mark.parametrize("kind", [m.LogLoss, m.CalibrationError])
def test_the_check_sees_a_wrong_sum(kind, wrong, monkeypatch):
    from deepml._kernels.likelihood.triton import Launcher

    def trial(launcher, batch, right=Launcher.trial):
        result = right(launcher, batch)
        result[wrong][0, -1] += 0.01 if wrong else 1
        return result

    monkeypatch.setattr(Launcher, "trial", trial)
    with pytest.warns(UserWarning, match="another result"):
        kind(4).update(*placed(torch.randn(9, 4), torch.randint(4, (9,))))


def test_the_check_of_upsampled_forgives_only_near_ties(monkeypatch):
    def trial(launcher, batch, right=counting.Launcher.trial):
        out = right(launcher, batch)[0]
        out[4:6] += torch.tensor([-1, 1], device=DEVICE)
        return [out]

    monkeypatch.setattr(counting.Launcher, "trial", trial)
    target = torch.zeros(1, 4, 4, dtype=torch.int64, device=DEVICE)
    m.IoU(2).update(m.Upsampled(torch.ones(1, 2, 2, 2, device=DEVICE)), target)
    with pytest.warns(UserWarning, match="another result"):
        m.IoU(3).update(m.Upsampled(torch.randn(1, 3, 2, 2, device=DEVICE)), target)


def test_other_input_goes_to_the_portable_kernel(launches):
    logits, target = placed(torch.eye(3).double(), torch.arange(3))
    assert m.IoU(3)(logits, target) == m.Accuracy()(logits, target) == 1
    assert m.LogLoss(3)(logits, target) < 1e-9
    assert not launches


def test_the_launchers_are_bounded(monkeypatch):
    monkeypatch.setattr(fused, "_MOST_LAUNCHERS", 3)
    metric, labels = m.Accuracy(), torch.ones(9, dtype=torch.int64, device=DEVICE)
    for size in range(2, 9):
        metric.update(labels[:size], labels[:size])
    assert (len(fused._launchers), metric.compute()) == (3, 1)


def test_a_new_signature_cannot_be_captured(as_on_a_gpu, monkeypatch):
    metric, labels = m.IoU(2), torch.ones(4, dtype=torch.int64, device=DEVICE)
    metric.update(labels, LAYOUTS["misaligned"](labels))  # That also serves an aligned copy.
    replace_everywhere(monkeypatch, "is_capturing", lambda: True)
    metric.update(labels, labels)
    with pytest.raises(RuntimeError, match="Run one such batch before the capture"):
        metric.update(labels[:3], labels[:3])
    assert metric.confusion_matrix.sum() == 8

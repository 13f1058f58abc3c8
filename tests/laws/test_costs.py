"""Work and memory that must not grow out of proportion."""

import time

import pytest
import sklearn.metrics as sk
import torch
from probes import peak_megabytes, replace_everywhere
from registry import fed

from deepml import metrics as m


def scores(*shape):
    return torch.randn(shape), torch.randint(2, shape)


def one_hot():
    labels = torch.randint(20, (2, 512, 512), dtype=torch.uint8)
    return labels, labels[:, None] == torch.arange(20)[:, None, None]


# The metric, its batch, and a bound: a few tables, or less than the batch itself.
WORK = {
    "matrix": (
        lambda: m.ConfusionMatrix(1000),
        lambda: (torch.randn(2**14, 1000), [0] * 2**14),
        50,
    ),
    "calibration": (lambda: m.CalibrationError(20_000, False), lambda: scores(128, 20_000), 70),
    "one-hot": (lambda: m.IoU(20), one_hot, 10),
    "bounded": (lambda: m.AUROC(bins=1024, from_logits=True), lambda: scores(24, 512, 512), 40),
}


@pytest.mark.parametrize("name", WORK)
def test_memory_does_not_grow_with_the_pieces(name, monkeypatch):
    monkeypatch.setenv("DEEPML_KERNEL", "portable")
    make, batch, bound = WORK[name]
    metric, batch = make(), batch()
    assert peak_megabytes(lambda: metric.update(*batch)) < bound


@pytest.mark.parametrize("shape", [(3, 300, 700), (700, 3, 300)])
def test_pieces_change_no_value(shape):
    preds, target = torch.randn(shape[0], 3, *shape[1:]), torch.randint(3, shape)
    rows = target[:, None] == torch.arange(3)[:, None, None]
    right = preds.argmax(1) == target
    assert m.Accuracy(3)(preds, rows) == pytest.approx(right.double().mean().item())
    # In one bin, the error is the gap between the means.
    gap = preds.double().softmax(1).amax(1).mean() - right.double().mean()
    assert m.CalibrationError(3, bins=1)(preds, target) == pytest.approx(gap.item())
    hits = m.AUROC(bins=8, from_logits=True)(right * 2.0 - 1, target == 0)
    wanted = 1 + right[target == 0].double().mean() - right[target != 0].double().mean()
    assert hits == pytest.approx(wanted.item() / 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: m.R2Score(20_000_000),
        lambda: m.MeanSquaredError(10**9),
        lambda: m.BoundaryIoU(10**7),
        lambda: m.IoU(10**7, per_image=True),
        lambda: m.CalibrationError(bins=10**7),
        lambda: m.ConfusionMatrix(5793),
    ],
)
def test_every_state_has_the_limit(make):
    with pytest.raises(ValueError, match="limit is 256 MiB"):
        make()


def test_a_state_at_the_limit_is_accepted():
    with torch.device("meta"):
        assert m.AUROC(1024, bins=16_384, from_logits=True).num_classes == 1024


@pytest.mark.parametrize("ratio", [20, 1e308])
def test_a_band_deeper_than_the_image_is_the_whole_mask(ratio):
    batch, start = torch.randint(3, (2, 2, 512, 512)).unbind(), time.process_time()
    assert m.BoundaryIoU(3, ratio=ratio)(*batch) == fed(m.IoU(3), batch).compute()
    assert time.process_time() - start < 10


def test_weights_follow_their_samples_through_a_devices_pieces(as_on_an_accelerator, monkeypatch):
    replace_everywhere(monkeypatch, "SCRATCH_ON_A_DEVICE", 200)
    preds, target, weights = torch.randn(50, 6), torch.randint(6, (50,)), torch.rand(50)
    wanted = sk.top_k_accuracy_score(target, preds, k=2, sample_weight=weights, labels=range(6))
    metric = m.TopKAccuracy(2, sample_weights=True)
    assert metric(preds, torch.eye(6)[target], sample_weight=weights) == pytest.approx(wanted)

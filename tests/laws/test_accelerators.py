"""As close to CUDA, MPS and NCCL as a CPU gets."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from probes import Operations, runs_on_mps
from registry import CASES, calibration, data, expected, fed, headline

from deepml import metrics as m
from deepml._batch import devices
from deepml._engine import collectives
from deepml.reports import ClassificationReport, SegmentationReport

MORE = {
    "binned probabilities": (
        functools.partial(m.AUROC, bins=64, from_logits=False),
        "binary_auroc",
    ),
    "binned classes": (
        functools.partial(m.AUROC, 4, bins=64, from_logits=True, ignore_index=255),
        "auroc",
    ),
    "binary report": (ClassificationReport, "binary_auroc"),
    "binary masks report": (SegmentationReport, "binary_iou"),
    "binary boundary": (m.BoundaryIoU, "binary_iou"),
    "missing values": (functools.partial(m.R2Score, ignore_index=[0, np.nan]), "r2"),
}
ALL = {name: (case.make, name) for name, case in CASES.items() if not case.on_host} | MORE


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    "weights", [None, torch.ones(12, device="meta")], ids=["plain", "weighted"]
)
def test_mps_has_every_operation(name, weights, without_float64):
    make, source = ALL[name]
    metric, (preds, target) = make(sample_weights=weights is not None), data(source)
    with Operations() as operations:
        metric.to("meta")
        metric(preds.to("meta"), target.double(), sample_weight=weights)
        metric(preds.double(), target.to("meta"))
    assert operations.seen
    assert operations.refused == set()


def test_the_check_knows_what_mps_lacks():
    with Operations() as operations:
        values = torch.ones(2, device="meta")
        values.add_(values > 0, alpha=2).double()
    assert operations.refused == {"add_.Tensor", "_to_copy"}
    assert not runs_on_mps("_sparse_semi_structured_tile")


@pytest.mark.parametrize("name", CASES)
def test_values_in_float32(name, as_on_an_accelerator, without_float64):
    batch = data(name, 40)
    with torch.autocast("cpu", torch.float16):
        value = fed(CASES[name].make(), [p[:9] for p in batch], [p[9:] for p in batch]).compute()
    np.testing.assert_allclose(headline(value), expected(name, *batch), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("spread", [0, 1])
def test_calibration_of_many_pixels_in_float32(spread, as_on_an_accelerator, without_float64):
    chances = 0.9 - spread * 0.9 * torch.rand(8, 512, 512) ** 8
    target = torch.rand_like(chances) < chances
    wanted = calibration(chances.double().numpy().ravel(), target.numpy().ravel())
    got = m.CalibrationError(from_logits=False)(chances, target)
    assert got == pytest.approx(wanted, abs=1e-5)


def test_a_report_of_many_pixels_under_autocast(without_float64):
    target = torch.ones(2, 300, 300, dtype=torch.uint8)
    with torch.autocast("cpu", torch.float16):
        assert SegmentationReport(2)(target, target)["iou_by_class"] == 1
        assert SegmentationReport(2)(target, target)["pixel_accuracy"] == 1


@pytest.mark.parametrize(
    ("device", "waits", "dtype"),
    [("cuda", False, torch.float64), ("mps", True, torch.float32), ("cpu", True, torch.float64)],
)
def test_only_a_copy_to_cuda_goes_without_waiting(device, waits, dtype):
    class Noted(torch.Tensor):
        def to(self, where, non_blocking=False):
            if isinstance(where, torch.dtype):
                return super().to(where)
            return not non_blocking, self.dtype

    tensor = torch.ones(1).double().as_subclass(Noted)
    assert devices.moved(tensor, torch.device(device)) == (waits, dtype)


@pytest.mark.parametrize(
    ("backends", "home", "bound", "current", "wanted"),
    [
        ("cpu:gloo,cuda:gloo", "mps", None, 0, "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda:1", None, 0, "cpu"),
        ("cuda:nccl", "cuda:1", None, 0, "cuda:1"),
        ("cuda:nccl", "cpu", torch.device("cuda:2"), 0, "cuda:2"),
        ("cuda:nccl", "cpu", None, 2, "cuda:2"),
        ("cuda:nccl", "cpu", None, 0, "cuda:3"),
    ],
)
def test_the_device_that_a_process_sends_on(backends, home, bound, current, wanted, monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "3")
    group = SimpleNamespace(bound_device_id=bound)
    assert collectives.wire(group, torch.device(home)) == torch.device(wanted)

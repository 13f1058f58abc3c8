"""Threads and real signals: a batch is in or out, whole."""

import contextlib
import gc
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from own_metrics import Cropped

from deepml import metrics as m
from deepml.reports import SegmentationReport

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")


@pytest.mark.parametrize("how", ["update", "set", "subclass"])
def test_two_threads_lose_no_count(how):
    metric = Cropped(4) if how == "subclass" else m.IoU(4)
    call = {"update": metric.update, "set": m.MetricSet({"iou": metric}).update}.get(how, metric)
    labels, before = torch.arange(3)[None], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: [call(labels, labels) for _ in range(300)], range(2)))
    finally:
        sys.setswitchinterval(before)
    assert metric.confusion_matrix.sum() == 2 * 300 * 3


@pytest.fixture
def interrupted():
    """Repeats work until a signal has come, and says whether its KeyboardInterrupt arrived."""
    handled = []

    def handler(*_):
        handled.append(True)
        raise KeyboardInterrupt

    def repeat(work, seconds):
        handled.clear()
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            while not handled:
                work()
            return False
        return True

    before = signal.signal(signal.SIGALRM, handler)
    gc.disable()  # Python drops an exception that is raised in another library's collection hook.
    with torch.enable_grad():  # A signal may also come inside torch's own no_grad.
        yield repeat
    gc.enable()
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("metric", [m.MeanSquaredError(), m.IoU()], ids=["errors", "counts"])
def test_ctrl_c_during_a_fused_kernel_arrives(metric, interrupted, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    batch = torch.ones(4, 512, 512), torch.zeros(4, 512, 512)
    metric.update(*batch)
    assert all(interrupted(lambda: metric.update(*batch), n * 2e-5) for n in range(1, 100))
    assert metric.compute() == isinstance(metric, m.MeanSquaredError)


def test_ctrl_c_at_any_point_of_the_mask_kernels_arrives(interrupted):
    members = {"hd95": m.HausdorffDistance(percentile=95), "lesions": m.LesionWise(dilation=1)}
    metrics, preds = m.MetricSet(members), torch.rand(1, 20, 40, 64) < 0.3
    target = torch.zeros_like(preds)
    target[:, :5, :5, :5] = True
    first = metrics(preds, target)
    assert all(interrupted(lambda: metrics.update(preds, target), n * 5e-5) for n in range(1, 150))
    torch.testing.assert_close(metrics.compute(), first)


def test_ctrl_c_tears_no_state(interrupted, tmp_path):
    members = {"mse": m.MeanSquaredError(), "report": SegmentationReport(), "auc": m.AUROC()}
    metrics, batch = m.MetricSet(members), (torch.tensor([[[1.0, 0]]]), torch.tensor([[[0, 1]]]))
    metrics.update(*batch)
    empty = m.MeanSquaredError()
    for trial in range(1, 400):
        interrupted(lambda: metrics.update(*batch), 1e-4 + trial * 3e-6)
        interrupted(lambda: members["mse"].merge_state(empty), trial * 1e-6)
    members["report"].save(tmp_path / "report")
    batches = len(SegmentationReport.load(tmp_path / "report").worst(10**6))
    assert torch.is_grad_enabled()
    assert members["mse"].compute() == 1
    assert members["report"].confusion_matrix.tolist() == [[0, batches], [batches, 0]]
    assert len(members["auc"].scores) == len(members["auc"].targets) == batches

"""These skip without a GPU. With one, `nox -s triton` runs them for both of its kernels."""

import pytest
import torch
import toy
from batches import batches, counted_by_hand
from hypothesis import given, settings
from registry import CASES, assert_right, data, fed, headline

from deepml.__main__ import main
from deepml._batch.tensors import Batch
from deepml._check import checks
from deepml._kernels import counts as kernels
from deepml._kernels import decode
from deepml.metrics import Accuracy, F1Score, IoU

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu_kernel")]


@pytest.fixture(params=["portable", "triton"])
def gpu_kernel(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("DEEPML_KERNEL", request.param)
    return request.param


def on_gpu(batch):
    return [part.cuda() for part in batch]


@settings(max_examples=40)  # Most examples compile a kernel.
@given(batches())
def test_counts_as_a_plain_loop_does(batch):
    pooled = kernels.count(Batch(batch.plan, *on_gpu(batch[1:]))).pooled
    assert pooled.cpu().equal(counted_by_hand(batch).view(-1, len(pooled)).sum(0))


@pytest.mark.parametrize("name", CASES)
def test_right_value_without_a_wait(name):
    metric, batch = CASES[name].make().cuda(), on_gpu(data(name))
    metric.clone()(*batch)  # The check of a new kernel waits.
    torch.cuda.set_sync_debug_mode("default" if CASES[name].on_host else "error")
    try:
        value = metric(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert headline(value).is_cuda
    assert_right(name, value, *data(name))
    assert_right(name, metric.compute(), *data(name))


@pytest.mark.parametrize("name", checks.ON_CUDA)
def test_situation(name):
    try:
        checks.ON_CUDA[name](torch.device("cuda", torch.cuda.current_device()))
    except checks.SkippedError:
        pytest.skip("the machine lacks memory or NCCL")


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].make()._can_replay])
def test_a_graph_counts_its_replays(name):
    metric, halves = CASES[name].make().cuda(), [part.chunk(2) for part in on_gpu(data(name))]
    step = checks._captured(metric, [part[0] for part in halves])
    for _ in range(2):
        metric.reset()
        for batch in zip(*halves, strict=True):
            step(*batch)
        assert_right(name, metric.compute(), *data(name))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("name", ["segmentation_report", "auroc", "hd95"])
def test_what_a_graph_cannot_replay_is_refused(name):
    with pytest.raises(RuntimeError, match="CUDA graph cannot replay"):
        checks._captured(CASES[name].make().cuda(), on_gpu(data(name)))


def test_thresholds_by_label_outlive_their_cache():
    metric = F1Score(2, False, threshold=[0.2, 0.8]).cuda()
    batch = on_gpu([torch.tensor([[0.5, 0.5], [0.9, 0.9]]), torch.tensor([[1, 0], [1, 1]])])
    step = checks._captured(metric.update, batch)
    decode._placed_cuts.cache_clear()
    litter = [torch.full((4,), 9.0, device="cuda") for _ in range(100)]
    step(*batch)
    assert (metric.compute(), litter[0][0]) == (1, 9)


def test_deterministic_mode_needs_no_more_memory(gpu_kernel):
    if gpu_kernel == "portable":
        pytest.skip("torch's deterministic scatter sorts")
    batch = torch.randn(4, 21, 256, 256), torch.randint(21, (4, 256, 256))
    wanted, batch, peaks = fed(IoU(21), batch).confusion_matrix, on_gpu(batch), []
    fed(IoU(21), batch)
    for fixed in (False, True):
        torch.cuda.reset_peak_memory_stats()
        torch.use_deterministic_algorithms(fixed)
        try:
            assert fed(IoU(21), batch).confusion_matrix.cpu().equal(wanted)
        finally:
            torch.use_deterministic_algorithms(False)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] <= 1.5 * peaks[0]


def test_bad_labels_raise_from_compute():
    metric = IoU(3)
    assert metric(*on_gpu([torch.randn(2, 3), torch.tensor([0, 2**40])])).isnan()
    with pytest.raises(ValueError, match="out of range"):
        metric.compute()


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_the_trainer_matches_the_cpu(precision, tmp_path):
    wanted = toy.trainer().fit(toy.loader(), toy.loader(), 2)
    for epochs in (1, 2):
        trainer = toy.trainer(device="cuda", precision=precision)
        options = {"checkpoint_dir": tmp_path, "resume": True}
        history = trainer.fit(toy.loader(), toy.loader(), epochs, {"a": Accuracy()}, **options)
    assert history["val_loss"] == pytest.approx(wanted["val_loss"], rel=0.05)


def test_the_command_passes(capsys):
    assert main(["check", "--device", "cuda"]) == 0, capsys.readouterr().out

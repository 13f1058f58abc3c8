import math
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from batches import batches, counted_by, counted_by_hand, relaid
from hypothesis import given, settings
from torch.utils.data import DataLoader

import deepml
from deepml._batch.options import parse_settings
from deepml._batch.tensors import Batch
from deepml._engine.source import Source
from deepml._kernels import choice, threads
from deepml._kernels.counts import numba as cpu
from deepml._kernels.counts import numpy_small, portable
from deepml.metrics import F1Score, IoU, TopKAccuracy, active_kernel


@settings(max_examples=max(150, settings().max_examples))
@given(batches())
def test_the_portable_kernel_counts_as_a_plain_loop_does(batch):
    assert counted_by(portable.count, batch).equal(counted_by_hand(batch))


def with_few_compilations(batch):
    """Parts that loops share get their rarer dtypes from some loops only, unless under stress."""
    plan, preds, target = batch
    is_matrix = plan.form.layout == "matrix" and plan.settings.top_k == 1
    usual = preds.dtype == torch.float32 and plan.binary
    if target.is_floating_point() and not (usual or (plan.classes > 2 and not plan.scores)):
        target = target.nan_to_num(-2, -2, -2).clamp(-200, 400).long()
    if plan.scores and not (plan.binary or (is_matrix and plan.classes <= 32)):
        preds = preds.float()
    return Batch(plan, preds, target)


@settings(max_examples=max(150, settings().max_examples))
@given(batch=batches())
def test_the_loops_count_as_a_plain_loop_does(batch, monkeypatch):
    if settings().max_examples <= 300:
        monkeypatch.setattr(cpu, "_SMALL", math.inf)
        batch = with_few_compilations(batch)
    assert counted_by(cpu.count, batch).equal(counted_by_hand(batch))


@pytest.mark.parametrize(
    ("classes", "preds_dtype", "target_dtype", "layout"),
    [
        (5, torch.bfloat16, torch.uint8, "spaced"),
        (40, torch.float16, torch.float16, "classes last"),
        (1, torch.float16, torch.bool, "spaced"),
        (5, torch.int8, torch.uint16, "spaced"),
    ],
)
def test_the_loops_read_other_dtypes_and_layouts_in_place(
    classes, preds_dtype, target_dtype, layout, monkeypatch
):
    monkeypatch.setattr(cpu, "_SMALL", 0)
    preds = torch.randint(-1, 6, (2, classes if preds_dtype.is_floating_point else 1, 9, 70))
    target = torch.randint(7, (2, 1, 9, 70))
    pair = relaid(preds.to(preds_dtype), layout)[:, :, 1:], relaid(target.to(target_dtype), layout)
    batch = Source(pair[0], pair[1][:, :, 1:]).batch(parse_settings(classes, None, ignore_index=6))
    assert counted_by(cpu.count, batch).equal(counted_by_hand(batch))


@settings(max_examples=max(100, settings().max_examples))
@given(batch=batches())
def test_small_pieces_change_no_count(batch, monkeypatch):
    for name in ("_PIECE_SCORES", "_PIECE_ENTRIES", "_WHOLE_IMAGE"):
        monkeypatch.setattr(portable, name, 100)
    monkeypatch.setattr(numpy_small, "count", lambda batch, out: False)
    assert counted_by(portable.count, batch).equal(counted_by_hand(batch))


@settings(max_examples=max(100, settings().max_examples))
@given(batch=batches())
def test_the_portable_kernel_counts_alike_off_the_host(batch, as_on_an_accelerator, monkeypatch):
    monkeypatch.setattr(portable, "SCRATCH_ON_A_DEVICE", 2**13)
    assert counted_by(portable.count, batch).equal(counted_by_hand(batch))


@pytest.mark.parametrize("classes", [(1, None), (3, False), (3, True), (300, True)])
@pytest.mark.parametrize("size", [(), (1,), (4, 5)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.uint8])
def test_the_short_cut_takes_any_small_clean_batch(classes, size, dtype):
    options = parse_settings(*classes, ignore_index=255)
    binary, channels = options.task != "multiclass", classes[0]
    target = torch.randint(2 if binary else 3, (6, channels if binary else 1, *size))
    if dtype.is_floating_point:
        preds = torch.randn(6, channels, *size).mul(2).round().div(2).to(dtype)
    else:
        preds = target.roll(1, 0).to(dtype)
    target[2] = 255
    batch = Source(preds, target.to(dtype if binary else torch.int16)).batch(options)
    assert counted_by(numpy_small.count, batch).equal(counted_by_hand(batch))


@pytest.mark.parametrize("layout", ["totals", "top k", "matrix", "margins"])
@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("ignore", [None, (1, -100)])
def test_the_short_cut_for_clean_rows_counts_as_a_plain_loop_does(layout, ties, ignore):
    classes = 300 if layout == "margins" else 7
    options = parse_settings(
        None if layout in ("totals", "top k") else classes,
        True,
        ignore_index=ignore,
        infers_classes=True,
    )._replace(top_k=3 if layout == "top k" else 1)
    preds, target = torch.randn(60, classes), torch.randint(7, (60,), dtype=torch.int16)
    target[::9] = -100 if ignore else 0
    batch = Source(preds.round() if ties else preds, target).batch(options)
    assert counted_by(numpy_small.count, batch).equal(counted_by_hand(batch))
    batch.raw_preds[target == 3, 5] = torch.nan
    assert not counted_by(numpy_small.count, batch).any()


@pytest.mark.parametrize("ignore", [65535, 2**31, -(2**31), 2**40])
def test_a_distant_void_is_no_other_label(ignore, kernel):
    metric = IoU(2, ignore_index=ignore)
    assert metric([0, 1, 1], [0, 1, ignore]) == 1
    for label in (ignore - 1, ignore + 1, ignore + 2**32, 2**32 + 1):
        with pytest.raises(ValueError, match=f"target holds {label}"):
            metric.update([0, 1], [0, label])


def large_batch(classes=5, side=513):
    generator = np.random.default_rng(0)
    preds = generator.standard_normal((2, classes, side, side), np.float32)
    return preds, generator.integers(max(2, classes), size=(2, side, side))


def matrix_by_numpy(preds, target):
    classes = preds.shape[1]
    return np.bincount((target * classes + preds.argmax(1)).ravel()).reshape(classes, -1).tolist()


def counted_matrix(_=None):
    metric = IoU(5)
    metric.update(*large_batch())
    return metric.confusion_matrix.tolist()


@pytest.mark.parametrize("side", [512, 513, 509])
@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
def test_batches_large_enough_for_threads(kernel, side, memory):
    preds, target = large_batch(side=side)
    given_preds = torch.from_numpy(preds).contiguous(memory_format=memory)
    for per_image in (False, True):
        metric = IoU(5, per_image=per_image)
        metric.update(given_preds, target)
        assert metric.confusion_matrix.tolist() == matrix_by_numpy(preds, target)
    own = np.take_along_axis(preds, target[:, None], 1)
    assert TopKAccuracy(2)(given_preds, target) == pytest.approx(((preds > own).sum(1) < 2).mean())


def test_large_binary_batches(kernel):
    (preds, target), metric = large_batch(1), F1Score()
    metric.update(preds, target)
    assert metric.confusion_matrix.tolist() == matrix_by_numpy(
        np.hstack([0 * preds, preds]), target
    )


@pytest.mark.parametrize("pool", [False, True])
def test_calls_from_several_threads(pool, monkeypatch):
    if pool:
        monkeypatch.setattr(threads, "_UNFORKED", None)
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(counted_matrix, range(8))) == [matrix_by_numpy(*large_batch())] * 8


@pytest.mark.parametrize("pool", [False, True])
def test_an_error_on_a_thread_reaches_the_caller(pool, monkeypatch):
    if pool:
        monkeypatch.setattr(threads, "_UNFORKED", None)
    with pytest.raises(ZeroDivisionError):
        threads.share(lambda: 1 / 0, 2)


def test_forks_and_dataloader_workers():
    wanted = counted_matrix()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(counted_matrix).get(60) == wanted == matrix_by_numpy(*large_batch())
    loader = DataLoader(range(2), num_workers=2, collate_fn=counted_matrix, timeout=60)
    assert list(loader) == [wanted] * 2


def test_small_batches_need_no_numba_and_the_loops_no_writable_cache(tmp_path):
    package = shutil.copytree(
        Path(deepml.__file__).parent,
        tmp_path / "deepml",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    # A file in a folder's place stops root too, which permissions would not.
    blocked = package / "_kernels/counts/__pycache__"
    blocked.touch()
    script = """if True:
        import sys, torch
        from deepml.metrics import *
        small = torch.ones(64, 2000), torch.zeros(64, dtype=torch.int64)
        metrics = MetricSet({"iou": IoU(2000), "nll": LogLoss(2000)})
        metrics(small[0][:8], small[1][:8]), MeanSquaredError()(small[0][:9], small[0][:9])
        print("numba" in sys.modules)
        from deepml._kernels.counts import numba_loops
        print(numba_loops.count_labels.stats.cache_path)
    """
    environment = {key: value for key, value in os.environ.items() if "NUMBA" not in key}
    environment |= {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked), "DEEPML_KERNEL": ""}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["False", "None"], done.stderr


def test_seeing_and_forcing_the_kernel(monkeypatch):
    monkeypatch.delenv("DEEPML_KERNEL", raising=False)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.10.0"))
    assert list(map(active_kernel, ["cpu", "cuda", "mps"])) == ["numba", "triton", "portable"]
    for lacking in (None, SimpleNamespace(__version__="3.3.1")):
        monkeypatch.setitem(sys.modules, "triton", lacking)
        assert active_kernel("cuda") == "portable"
    monkeypatch.setenv("DEEPML_KERNEL", "portable")
    assert active_kernel() == "portable"
    monkeypatch.setenv("DEEPML_KERNEL", "fastest")
    with pytest.raises(ValueError, match="DEEPML_KERNEL must be one of"):
        IoU(2).update([0], [0])


def test_a_large_batch_gets_the_compiled_kernel(monkeypatch):
    monkeypatch.delenv("DEEPML_KERNEL", raising=False)
    seen = []
    monkeypatch.setattr(cpu, "count", lambda batch, out: seen.append(batch))
    for size in (2**16 - 1, 2**16):
        IoU().update(torch.ones(size), torch.ones(size))
    assert [len(batch.raw_preds) for batch in seen] == [2**16]


def test_without_numba(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.delenv("DEEPML_KERNEL", raising=False)
    assert active_kernel() == "portable"
    monkeypatch.setenv("DEEPML_KERNEL", "numba")
    with pytest.raises(ImportError, match="pip install numba"):
        active_kernel()


def test_a_long_stream_of_small_batches_gets_the_compiled_kernel(monkeypatch):
    monkeypatch.delenv("DEEPML_KERNEL", raising=False)
    asked = []
    monkeypatch.setattr(choice, "cached_choice", lambda *how: asked.append(how[2]) or "portable")
    metric, labels = IoU(2), torch.ones(1, 2**15, dtype=torch.int64)
    for _ in range(200):
        metric.update(labels, labels)
    assert asked == [False] * 127 + [True] * 73

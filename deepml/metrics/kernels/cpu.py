"""The fused CPU kernel: picks a compiled loop for a batch and runs it on a few threads."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepml.metrics.inputs import Batch
from deepml.metrics.kernels import cpu_loops as loops
from deepml.metrics.kernels import decode
from deepml.metrics.kernels.cpu_loops import Array
from deepml.metrics.settings import Settings
from deepml.metrics.tally import FLAGS, UNIT_HIGH, UNIT_LOW

_BITS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}
_LAYOUTS = {"matrix": loops.MATRIX, "margins": loops.MARGINS, "totals": loops.TOTALS}
_UNBOUNDED = 2**63 - 1

# Below this many elements for each thread, waking it costs more than it saves.
_ELEMENTS_PER_THREAD = 2**18


def count(batch: Batch) -> Tensor:
    plan, preds, target = batch
    settings = plan.settings
    samples, channels, pixels = plan.preds_shape
    if plan.scores and preds.dtype not in _BITS:
        preds = preds.float()
    values = preds.view(_BITS[preds.dtype]).numpy() if plan.scores else _labels(preds)
    values = values.reshape(plan.preds_shape)
    labels = _labels(target).reshape(plan.target_shape)
    if pixels == 1 and not settings.per_image:
        # The loops run along pixels, so a batch of samples is read as one long image.
        values, labels, samples, pixels = values.T, labels.T, 1, samples

    ignore = _ignored(settings.ignore)
    arguments: tuple[Any, ...]
    if plan.binary and plan.scores:
        cuts = _cut_keys(settings, preds.dtype, channels)
        loop = loops.count_binary_scores
        arguments = values, labels, _limits(preds.dtype), cuts, ignore
    elif plan.binary:
        loop, arguments = loops.count_binary_labels, (values, labels, ignore)
    elif plan.scores:
        loop = loops.count_planes
        if values.strides[1] == values.itemsize:
            loop, values = loops.count_rows, values.transpose(0, 2, 1)
        options = _limits(preds.dtype), ignore, settings.top_k, _LAYOUTS[plan.form.layout]
        arguments = values, labels[:, 0], *options
    else:
        loop, layout = loops.count_labels, _LAYOUTS[plan.form.layout]
        arguments = values[:, 0], labels[:, 0], ignore, plan.classes or _UNBOUNDED, layout

    shape = (samples if settings.per_image else 1, FLAGS + plan.form.size)
    tally = _run(loop, arguments, shape, samples * -(-pixels // loops.BLOCK), values.size)
    return torch.from_numpy(tally if settings.per_image else tally[0])


def _labels(tensor: Tensor) -> Array:
    if tensor.is_floating_point():
        tensor = decode.widen(tensor)
    elif tensor.dtype == torch.bool:
        tensor = tensor.view(torch.uint8)
    elif tensor.dtype == torch.uint64:
        tensor = tensor.view(torch.int64)
    return tensor.numpy()


@functools.lru_cache(maxsize=64)
def _ignored(labels: tuple[int, ...]) -> Array:
    return np.array(labels, np.int64)


def _floor_keys(values: Tensor, dtype: torch.dtype) -> Array:
    """The keys of the largest numbers of `dtype` that do not exceed `values`."""
    nearest = values.to(dtype)
    magnitude = nearest.abs().view(_BITS[dtype])
    keys = torch.where(nearest < 0, -magnitude, magnitude)
    return (keys - (nearest.to(values.dtype) > values).to(keys.dtype)).numpy()


@functools.cache
def _limits(dtype: torch.dtype) -> Array:
    """The magnitude mask, then the keys of infinity and of both ends of the unit range."""
    wide = torch.promote_types(dtype, torch.float32)
    ends = torch.tensor([torch.inf, -UNIT_LOW, UNIT_HIGH], dtype=wide, device="cpu")
    infinity, low, high = keys = _floor_keys(ends, dtype)
    return np.array([np.iinfo(keys.dtype).max, infinity, -low, high], keys.dtype)


@functools.lru_cache(maxsize=64)
def _cut_keys(settings: Settings, dtype: torch.dtype, channels: int) -> Array:
    cuts = decode.cuts(settings, torch.promote_types(dtype, torch.float32), torch.device("cpu"))
    return _floor_keys(cuts.expand(2, channels).contiguous(), dtype)


def _run(
    loop: Callable[..., None],
    arguments: tuple[Any, ...],
    shape: tuple[int, int],
    blocks: int,
    elements: int,
) -> Array:
    worth_it = elements // max(_ELEMENTS_PER_THREAD, 4 * shape[0] * shape[1])
    threads = min(worth_it, blocks, torch.get_num_threads()) if worth_it > 1 else 1
    if threads == 1:
        tally = np.zeros(shape, np.int64)
        loop(*arguments, tally, 0, blocks)
        return tally

    # Threads draw from one queue of stretches, so one that starts late holds nobody up.
    step = -(-blocks // (threads * 8))
    starts = iter(range(0, blocks, step))

    def work() -> Array:
        own = np.zeros(shape, np.int64)
        for start in starts:
            loop(*arguments, own, start, min(start + step, blocks))
        return own

    helpers = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
    tally = work()
    for helper in helpers:
        if not helper.cancel():
            tally += helper.result()
    return tally


@functools.cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One pool a process, because a fork leaves the threads behind. They start on demand."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="deepml")

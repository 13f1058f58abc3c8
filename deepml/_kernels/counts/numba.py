"""The fused CPU kernel: picks a compiled loop for a batch and runs it on a few threads."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch.shapes import Plan
from deepml._batch.tally import FLAGS, UNIT_HIGH, UNIT_LOW
from deepml._batch.tensors import Batch
from deepml._batch.upsampled import UpsampledBatch, resized_dtype
from deepml._kernels import decode, threads
from deepml._kernels.counts import numba_loops as loops
from deepml._kernels.counts import numba_upsampled, strips
from deepml._kernels.counts.strips import taps
from deepml._kernels.jit import Array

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
# Each dtype and memory layout costs a compilation. Arrays this small are copied to the usual ones.
_SMALL = 2**14


class _Recipe(NamedTuple):
    """The loop and its arguments for one set of shapes and dtypes, cached for speed."""

    loop: Callable[..., None]
    keys: Array
    options: Array
    tally_shape: tuple[int, int]
    blocks: int
    useful_threads: int


def count(batch: Batch, out: Array) -> None:
    plan, preds, target = batch
    dtype, per_image = preds.dtype, plan.settings.per_image
    if not plan.scores:
        values = _labels(preds)
    elif dtype is torch.float32:
        values = preds.numpy().view(np.int32)
    else:
        dtype = dtype if dtype in _BITS else torch.float32
        values = preds.to(dtype).view(_BITS[dtype]).numpy()
    values, labels = values.reshape(plan.preds_shape), _labels(target).reshape(plan.target_shape)
    if plan.preds_shape[2] == 1 and not per_image:
        # The loops run along pixels, so a batch of whole samples is read as one long image.
        values, labels = values.T, labels.T
    in_rows = plan.scores and not plan.binary and values.strides[1] == values.itemsize
    shape = values.shape
    if in_rows:
        values = values.swapaxes(1, 2)
    if values.size <= _SMALL:
        values = np.ascontiguousarray(values, None if plan.scores else np.int64)
    _run(_recipe(plan, dtype, shape, in_rows, values.flags.c_contiguous), values, labels, out)


def count_upsampled(batch: UpsampledBatch, out: Array) -> None:
    plan, logits, target, align_corners = batch
    if plan.settings.top_k > 1 or logits.dtype not in _BITS:
        return strips.count(batch, out, count)
    dtype, corners = resized_dtype(logits), 2 if logits.ndim == 4 else 4
    if logits.ndim == 4:
        logits, target = logits[:, :, None], target[:, :, None]
    sizes = zip(logits.shape[2:], target.shape[2:], (False, False, True), strict=True)
    z, y, x = (_axis(*size, align_corners, dtype) for size in sizes)
    scores = logits.numpy() if logits.dtype == dtype else logits.view(torch.uint16).numpy()
    small = numba_upsampled.Small(scores, _halves(logits.dtype), z, y, x, corners)
    recipe = _recipe(plan, dtype, plan.preds_shape, False, True)._replace(
        loop=numba_upsampled.count_binary if plan.binary else numba_upsampled.count_classes,
        blocks=len(logits) * (len(z.starts) - 1) * (len(y.starts) - 1),
    )
    _run(recipe, small, _labels(target).reshape(plan.target_shape), out)


@functools.lru_cache(maxsize=256)
def _axis(
    inputs: int, outputs: int, is_last: bool, align_corners: bool, dtype: torch.dtype
) -> numba_upsampled.Axis:
    low, high, share = (part.numpy() for part in taps(inputs, outputs, align_corners, dtype))
    starts = np.searchsorted(low, np.arange(inputs + 1))
    if not is_last:
        place_in_run = np.arange(outputs) - starts[low]
        starts = np.append(np.flatnonzero(place_in_run % numba_upsampled.BAND == 0), outputs)
    return numba_upsampled.Axis(low.astype(np.uint32), high.astype(np.uint32), share, starts)


@functools.cache
def _halves(dtype: torch.dtype) -> Array:
    """Return a table of every 16-bit float's value, since numba cannot read those dtypes."""
    if dtype.itemsize > 2:
        return torch.empty(0, dtype=dtype, device="cpu").numpy()
    return torch.from_numpy(np.arange(2**16, dtype=np.uint16)).view(dtype).float().numpy()


def _labels(tensor: Tensor) -> Array:
    dtype = tensor.dtype
    if dtype.is_floating_point:
        return decode.widen(tensor).numpy()
    if dtype is torch.bool or dtype is torch.uint64:
        tensor = tensor.view(torch.uint8 if dtype is torch.bool else torch.int64)
    return tensor.numpy()


@functools.lru_cache(maxsize=512)
def _recipe(
    plan: Plan, dtype: torch.dtype, shape: tuple[int, ...], in_rows: bool, contiguous: bool
) -> _Recipe:
    settings, layout = plan.settings, plan.form.layout
    samples, channels, pixels = shape
    # Planes want long streams. The other loops keep a block's codes in the first cache.
    block = loops.MAX_BLOCK
    if plan.binary:
        loop = loops.count_binary_scores if plan.scores else loops.count_binary_labels
        block = 2048
    elif not plan.scores:
        loop, block = loops.count_labels, 2048
    elif not in_rows:
        loop = loops.count_planes if settings.top_k == 1 else loops.count_planes_top_k
    elif contiguous and settings.top_k == 1 and channels <= loops.WINDOW:
        loop, block = loops.count_short_rows, 1024
    else:
        loop, block = loops.count_rows, max(1, 2**15 // channels)
    block = min(block, pixels)

    rows, cells = samples if settings.per_image else 1, FLAGS + plan.form.size
    top_k, classes = min(settings.top_k, channels), plan.classes or _UNBOUNDED
    options = [block, classes, _LAYOUTS.get(layout, 0), top_k, *settings.ignore]
    keys = _keys(plan, dtype) if plan.scores else np.empty(0, "i4" if plan.classes else "i8")
    return _Recipe(
        loop,
        keys,
        np.array(options, np.int64),
        (rows, cells),
        blocks=samples * -(-pixels // block),
        useful_threads=samples * channels * pixels // max(_ELEMENTS_PER_THREAD, 4 * rows * cells),
    )


def _keys(plan: Plan, dtype: torch.dtype) -> Array:
    """Encode each limit as the key of the largest number of `dtype` that does not exceed it."""
    wide, cpu = torch.promote_types(dtype, torch.float32), torch.device("cpu")
    limits = torch.tensor([0, torch.inf, -UNIT_LOW, UNIT_HIGH], dtype=wide, device=cpu)
    if plan.binary:
        cuts = decode.cuts(plan.settings, wide, cpu)[..., 0].expand(2, plan.preds_shape[1])
        limits = torch.cat([limits, cuts.flatten()])
    nearest = limits.to(dtype)
    magnitude = nearest.abs().view(_BITS[dtype])
    keys = torch.where(nearest < 0, -magnitude, magnitude)
    table = (keys - (nearest.to(wide) > limits).to(keys.dtype)).numpy()
    table[loops.MAGNITUDE] = np.iinfo(table.dtype).max
    table[loops.UNIT_LOW] *= -1
    return table


def _run(recipe: _Recipe, values: Array | numba_upsampled.Small, labels: Array, out: Array) -> None:
    loop, keys, options, shape, blocks, useful = recipe
    if labels.size <= _SMALL:
        labels = np.ascontiguousarray(labels, np.float64 if labels.dtype.kind == "f" else np.int64)
    team = min(useful, blocks, torch.get_num_threads()) if useful > 1 else 1
    tally = out.reshape(shape)
    # Even with no blocks, this call compiles the loop, and on the user's own thread.
    loop(values, labels, keys, options, tally, 0, blocks if team == 1 else 0)
    if team == 1:
        return

    # Threads draw from one queue of stretches, so one that starts late holds nobody up.
    step = -(-blocks // min(useful, team * 16))
    starts, tallies = iter(range(0, blocks, step)), []

    def work() -> None:
        own = np.zeros(shape, np.int64)
        for start in starts:
            loop(values, labels, keys, options, own, start, min(start + step, blocks))
        tallies.append(own)

    threads.share(work, team)
    for own in tallies:
        tally += own

"""Counts a batch into a tally, with the kernel that suits it.

A CPU or portable kernel is a module with `count(batch, out)`. It adds a batch that has entries to a
new tally in the plan's form, or to one for each sample if the settings ask for that. On a CPU,
`out` is a NumPy array. A kernel without `count_upsampled` gets such a batch resized, in strips.
"""

import functools
import importlib
import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch import tally
from deepml._batch.devices import is_capturing, on_host
from deepml._batch.tally import BAD_PREDS, BAD_TARGETS, FLAGS, NAN_MARK, NAN_SCORES, TOTALS
from deepml._batch.tensors import Batch
from deepml._batch.upsampled import UpsampledBatch
from deepml._kernels import choice, fused
from deepml._kernels.counts import portable, strips
from deepml._kernels.fused import tiles

# Each sample has a whole matrix until it is folded to margins. This bounds how many exist at once.
_MAX_CELLS_AT_ONCE = 2**20
_FEW_ENTRIES = 64

AnyBatch = Batch | UpsampledBatch


class Tallies(NamedTuple):
    pooled: Tensor
    images: Tensor | None = None  # (N, cells) in the form `of_one_image`, if the settings ask.
    totals: Tensor | None = None  # `pooled` in the form "totals", if the kernel gave that too.


def count(batch: AnyBatch, weights: Tensor | None = None) -> Tallies:
    """Count a batch. Weights apply to the pooled cells, and not to the flags or the images."""
    plan, device = batch.plan, batch.raw_preds.device
    samples, _, pixels = plan.preds_shape
    if not samples * pixels:
        pooled = tally.zeros(plan.form, (), device)
        images = tally.zeros(plan.form.of_one_image, (samples,), device)[:, FLAGS:]
        return Tallies(pooled if weights is None else pooled.to(weights.dtype), images)
    if weights is not None or plan.settings.per_image:
        return _count_by_sample(batch, weights)
    kernel = _kernel(batch)
    if isinstance(kernel, ModuleType):
        return Tallies(_new_tally(kernel, batch))
    # The same launch gives the totals, so an accuracy in a set needs no launch of its own.
    size = plan.tally_size
    both = torch.zeros(size + FLAGS + TOTALS.size, dtype=torch.int64, device=device)
    pooled, totals = both[:size], None if plan.form == TOTALS else both[size:]
    kernel(pooled, totals)
    return Tallies(pooled, None, totals)


def direct_launch(batch: AnyBatch) -> fused.Launch | None:
    """Return a call that adds an unweighted batch to a tally in the form of its settings.

    On a GPU, that is the fused kernel's one launch. A CPU counts first, and the call only adds.
    The result is None if the batch needs `count`: for another kernel, or to be refused.
    """
    plan, is_on_host = batch.plan, on_host(batch.raw_preds)
    if 0 in plan.preds_shape:
        return None
    kernel, as_totals = _kernel(batch), plan.binary and plan.settings.classes is None
    if not isinstance(kernel, ModuleType):
        return None if is_on_host else functools.partial(kernel, None) if as_totals else kernel
    if not is_on_host or is_capturing():
        return None
    counts = _counted_by(kernel, batch, is_on_host)
    if counts.item(BAD_TARGETS) or counts.item(BAD_PREDS):
        return None
    counts = plan.form.to_totals(torch.from_numpy(counts)).numpy() if as_totals else counts
    return lambda out: np.add(cells := out.numpy(), counts, cells)


def _launcher(batch: AnyBatch) -> fused.Launcher | None:
    from deepml._kernels.counts.triton import Launcher

    grid = tiles.grid_of(batch, "sample" if batch.plan.settings.per_image else None)
    return grid and Launcher(batch, grid)


def _kernel(batch: AnyBatch) -> ModuleType | fused.Launch:
    """Return the batch's fused launch, or else the module that counts it."""
    scores = math.prod(batch.plan.preds_shape)
    is_large = scores >= choice.WORTH_COMPILING or choice.is_long_stream(scores)
    name = choice.cached_choice(choice.forced_kernel(), batch.raw_preds.device, is_large)
    return fused.launch_for(_launcher, batch) or portable if name == "triton" else _imported(name)


@functools.cache
def _imported(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _new_tally(kernel: ModuleType, batch: AnyBatch) -> Tensor:
    counts = _counted_by(kernel, batch, is_on_host := on_host(batch.raw_preds))
    return torch.from_numpy(counts) if is_on_host else counts


def _counted_by(kernel: ModuleType, batch: AnyBatch, is_on_host: bool) -> Any:
    plan, preds = batch.plan, batch.raw_preds
    shape = *plan.preds_shape[: plan.settings.per_image], plan.tally_size
    out = np.zeros(shape, np.int64) if is_on_host else preds.new_zeros(shape, dtype=torch.int64)
    if isinstance(batch, Batch):
        kernel.count(batch, out)
    elif hasattr(kernel, "count_upsampled"):
        kernel.count_upsampled(batch, out)
    else:
        strips.count(batch, out, kernel.count)
    return out


def _count_by_sample(batch: AnyBatch, weights: Tensor | None) -> Tallies:
    plan, device = batch.plan, batch.raw_preds.device
    samples, _, pixels = plan.preds_shape
    form, is_small = plan.form, pixels * plan.target_shape[1] < max(plan.form.size, _FEW_ENTRIES)
    if weights is not None and is_small and isinstance(batch, Batch):
        runs = batch.strips(portable.piece_size_on_a_device(plan))
        parts = (
            portable.count_weighted(one, weights[rows]) for rows, pieces in runs for one in pieces
        )
        pooled = functools.reduce(Tensor.add_, map(torch.cat, parts))
        return Tallies(pooled, count(batch).images if plan.settings.per_image else None)

    batch = batch._replace(plan=plan._replace(settings=plan.settings._replace(per_image=True)))
    dtype = torch.int64 if weights is None else weights.dtype
    pooled, images = torch.zeros(FLAGS + form.size, dtype=dtype, device=device), []
    step = max(1, _MAX_CELLS_AT_ONCE // form.size)
    for start in range(0, samples, step):
        part = batch if step >= samples else batch.samples(start, start + step)
        if isinstance(kernel := _kernel(part), ModuleType):
            rows = _new_tally(kernel, part)
        else:
            kernel(rows := tally.zeros(form, part.plan.preds_shape[:1], device))
        cells = rows[:, FLAGS:]
        if weights is None:
            pooled += rows.sum(0)
        else:
            weighed = (cells * weights[start : start + step, None]).sum(0)
            pooled += torch.cat([rows[:, :FLAGS].sum(0), weighed])
        cells = torch.cat(form.margins(cells, False), 1) if form.layout == "matrix" else cells
        cells[:, 0].sub_(rows[:, NAN_SCORES].sign(), alpha=NAN_MARK)
        images.append(cells)
    return Tallies(pooled, torch.cat(images) if plan.settings.per_image else None)

"""Canonical batch -> tally.

A kernel is a module with `count(batch) -> Tensor`. It is given a batch that has entries, and it
returns one tally in the plan's form, or one for each sample if the settings ask for that. It may
also have `count_upsampled`. Otherwise it gets such a batch resized, strip by strip.
"""

import functools
import importlib
import math
import os
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import torch
from torch import Tensor

from deepml._batch.tally import FLAGS, NAN_MARK, NAN_SCORES
from deepml._batch.tensors import Batch
from deepml._batch.upsampled import UpsampledBatch
from deepml._kernels.choice import choose, is_worth_compiling
from deepml._kernels.counts import portable, strips, weighted

# Each sample has a whole matrix until it is folded to margins. This bounds how many exist at once.
_MAX_CELLS_AT_ONCE = 2**20
_FEW_ENTRIES = 64

# The batch's tally and, if the settings ask for them, (N, cells) in the form `of_one_image`.
Tallies = tuple[Tensor, Tensor | None]
AnyBatch = TypeVar("AnyBatch", Batch, UpsampledBatch)


def _kernel(batch: AnyBatch) -> ModuleType:
    is_large = is_worth_compiling(math.prod(batch.plan.preds_shape))
    return _imported(os.environ.get("DEEPML_KERNEL"), batch.raw_preds.device, is_large)


@functools.cache
def _imported(forced: str | None, device: torch.device, is_large: bool) -> ModuleType:
    return importlib.import_module(f"{__name__}.{choose(forced, device, is_large)}")


def count(batch: Batch) -> Tallies:
    plan = batch.plan
    samples, _, pixels = plan.preds_shape
    form = plan.form
    if not samples * pixels:
        zeros = functools.partial(batch.raw_preds.new_zeros, dtype=torch.int64)
        return zeros(FLAGS + form.size), zeros(samples, form.of_one_image.size)
    kernel = _kernel(batch).count
    return _count_images(kernel, batch, None) if plan.settings.per_image else (kernel(batch), None)


def count_upsampled(batch: UpsampledBatch, weights: Tensor | None) -> Tallies:
    """As `count` or `count_weighted` would count the resized scores, which have entries."""
    module = _kernel(batch)
    in_strips = functools.partial(strips.count, kernel=module.count)
    kernel = getattr(module, "count_upsampled", in_strips)
    if weights is None and not batch.plan.settings.per_image:
        return kernel(batch), None
    return _count_images(kernel, batch, weights)


def _count_images(
    kernel: Callable[[AnyBatch], Tensor], batch: AnyBatch, weights: Tensor | None
) -> Tallies:
    plan = batch.plan
    batch = batch._replace(plan=plan._replace(settings=plan.settings._replace(per_image=True)))
    samples, form = plan.preds_shape[0], plan.form
    dtype = torch.int64 if weights is None else weights.dtype
    pooled, images = batch.raw_preds.new_zeros(FLAGS + form.size, dtype=dtype), []
    step = max(1, _MAX_CELLS_AT_ONCE // form.size)
    for start in range(0, samples, step):
        rows = kernel(batch if step >= samples else batch.samples(start, start + step))
        cells = rows[:, FLAGS:]
        if weights is None:
            pooled += rows.sum(0)
        else:
            weighed = (cells * weights[start : start + step, None]).sum(0)
            pooled += torch.cat([rows[:, :FLAGS].sum(0), weighed])
        cells = torch.cat(form.margins(cells, False), 1) if form.layout == "matrix" else cells
        cells[:, 0].sub_(rows[:, NAN_SCORES].sign(), alpha=NAN_MARK)
        images.append(cells)
    return pooled, torch.cat(images) if plan.settings.per_image else None


def count_weighted(batch: Batch, weights: Tensor) -> Tallies:
    """The pooled cells are weighted. The flags, and each image's cells, are plain counts."""
    plan = batch.plan
    samples, _, pixels = plan.preds_shape
    if not samples * pixels:
        pooled, images = count(batch)
        return pooled.to(weights.dtype), images
    if pixels * plan.target_shape[1] < max(plan.form.size, _FEW_ENTRIES):
        runs = batch.strips(portable.room_on_a_device(plan))
        parts = (weighted.count(one, weights[rows]) for rows, pieces in runs for one in pieces)
        pooled = functools.reduce(Tensor.add_, map(torch.cat, parts))
        return pooled, count(batch)[1] if plan.settings.per_image else None
    kernel = _kernel(batch).count
    return _count_images(kernel, batch, weights)

"""Canonical batch -> tally.

A kernel is a module with `count(batch) -> Tensor`. It is given a batch that has entries, and it
returns one tally in the plan's form, or one for each sample if the settings ask for that.
"""

import functools
import importlib
import os
from collections.abc import Callable

import torch
from torch import Tensor

from deepml._batch.tally import FLAGS
from deepml._batch.tensors import Batch
from deepml._kernels.choice import choose
from deepml._kernels.counts import weighted

# Each sample has a whole matrix until it is folded to margins. This bounds how many exist at once.
_MAX_CELLS_AT_ONCE = 2**20
_FEW_ENTRIES = 64

# The batch's tally and, if the settings ask for them, (N, cells) in the form `of_one_image`.
Counted = tuple[Tensor, Tensor | None]


@functools.cache
def _kernel(forced: str | None, device: torch.device) -> Callable[[Batch], Tensor]:
    return importlib.import_module(f"{__name__}.{choose(forced, device)}").count


def count(batch: Batch) -> Counted:
    plan = batch.plan
    samples, _, pixels = plan.preds_shape
    form = plan.form
    if not samples * pixels:
        zeros = functools.partial(batch.raw_preds.new_zeros, dtype=torch.int64)
        return zeros(FLAGS + form.size), zeros(samples, form.of_one_image.size)
    if plan.settings.per_image:
        return _count_images(batch, None)
    return _kernel(os.environ.get("DEEPML_KERNEL"), batch.raw_preds.device)(batch), None


def _count_images(batch: Batch, weights: Tensor | None) -> Counted:
    kernel = _kernel(os.environ.get("DEEPML_KERNEL"), batch.raw_preds.device)
    samples, form = batch.plan.preds_shape[0], batch.plan.form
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
        images.append(
            torch.cat(form.margins(cells, False), 1) if form.layout == "matrix" else cells
        )
    return pooled, torch.cat(images)


def count_weighted(batch: Batch, weights: Tensor) -> Counted:
    """The pooled cells are weighted. The flags, and each image's cells, are plain counts."""
    plan = batch.plan
    samples, _, pixels = plan.preds_shape
    if not samples * pixels:
        pooled, images = count(batch)
        return pooled.to(weights.dtype), images
    if pixels * plan.target_shape[1] < max(plan.form.size, _FEW_ENTRIES):
        flags, cells = weighted.count(batch, weights)
        return torch.cat([flags, cells]), count(batch)[1] if plan.settings.per_image else None
    by_image = plan._replace(settings=plan.settings._replace(per_image=True))
    pooled, images = _count_images(batch._replace(plan=by_image), weights)
    return pooled, images if plan.settings.per_image else None

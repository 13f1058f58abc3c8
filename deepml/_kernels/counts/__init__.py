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

# Each sample has a whole matrix until it is folded to margins. This bounds how many exist at once.
_MAX_CELLS_AT_ONCE = 2**20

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
    kernel = _kernel(os.environ.get("DEEPML_KERNEL"), batch.raw_preds.device)
    if not plan.settings.per_image:
        return kernel(batch), None

    pooled, images = batch.raw_preds.new_zeros(FLAGS + form.size, dtype=torch.int64), []
    step = max(1, _MAX_CELLS_AT_ONCE // form.size)
    for start in range(0, samples, step):
        rows = kernel(batch if step >= samples else batch.samples(start, start + step))
        pooled += rows.sum(0)
        cells = rows[:, FLAGS:]
        images.append(
            torch.cat(form.margins(cells, False), 1) if form.layout == "matrix" else cells
        )
    return pooled, torch.cat(images)

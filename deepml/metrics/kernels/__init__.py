"""Canonical batch -> tally. One interface, one chooser.

A kernel is a module with `count(batch) -> Tensor`. It is given a batch that has entries, and it
returns one tally in the plan's form, or one for each sample if the settings ask for that.
"""

import functools
import importlib
import os
from collections.abc import Callable

import torch
from torch import Tensor

from deepml._extras import require
from deepml.metrics.inputs import Batch
from deepml.metrics.kernels import threads as threads  # It has to be imported before any fork.
from deepml.metrics.settings import one_of
from deepml.metrics.tally import FLAGS

_MODULES = {"portable": "portable", "numba": "cpu", "triton": "cuda"}

# Each sample has a whole matrix until it is folded to margins. This bounds how many exist at once.
_MAX_CELLS_AT_ONCE = 2**20

# The batch's tally and, if the settings ask for them, (N, cells) in the form `of_one_image`.
Tally = tuple[Tensor, Tensor | None]


def active_kernel(device: torch.device | str = "cpu") -> str:
    """Name the kernel that counts batches on a device: "numba", "triton" or "portable".

    The environment variable `DEEPML_KERNEL` forces one of them on the devices that it serves.

    >>> active_kernel("meta")
    'portable'
    """
    return _choose(os.environ.get("DEEPML_KERNEL"), torch.device(device))


def _choose(forced: str | None, device: torch.device) -> str:
    if forced:
        one_of("DEEPML_KERNEL", forced, tuple(_MODULES))
        require("torch" if forced == "portable" else forced, f"DEEPML_KERNEL={forced}")
    if forced == "triton":
        interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        if device.type == "cuda" or interpreted:
            return "triton"
    if device.type != "cpu" or forced == "portable":
        return "portable"
    try:
        import numba  # noqa: F401
    except ImportError:
        return "portable"
    return "numba"


@functools.cache
def _kernel(forced: str | None, device: torch.device) -> Callable[[Batch], Tensor]:
    return importlib.import_module(f"{__name__}.{_MODULES[_choose(forced, device)]}").count


def count(batch: Batch) -> Tally:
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

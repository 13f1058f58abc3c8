"""A batch -> each sample's masks, on the host.

Images are scanned as they are, and only the values that their words hold are checked and decoded.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch.shapes import Plan
from deepml._batch.tally import BAD, BAD_PREDS, BAD_TARGETS, FLAGS, NAN, NAN_SCORES, VOID
from deepml._batch.tensors import Batch
from deepml._kernels import decode
from deepml._kernels.jit import Array
from deepml._kernels.masks import packing
from deepml._kernels.masks.grid import Grid
from deepml._kernels.masks.mask import EMPTY, Mask

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# One channel of one sample: a mask for each class that occurs, and for VOID, BAD and NAN.
_Channel = dict[int, Mask]


class Sample(NamedTuple):
    grid: Grid
    pairs: dict[int, tuple[Mask, Mask]]  # Prediction and truth, for each class that is in either.
    unscored: list[int]  # The classes that are left out, or for which all is void.
    memo: dict[Any, Any]  # What one metric has worked out, for the next.


def read(
    batch: Batch,
    size: tuple[int, ...],
    spacings: Sequence[Sequence[float]],
    readings: Sequence[int],
    with_background: bool,
) -> tuple[list[int], list[list[Sample]]]:
    """The flags for bad values, and the samples under each reading. `size` is an image's shape."""
    plan = batch.plan
    with_zero = with_background or 0 in plan.settings.ignore
    images = _images(batch.raw_target, size, with_zero, lambda values: decode.targets(values, plan))
    count = len(images)
    for reading in readings:
        labels, decoded = _predicted(batch, size, reading)
        images += _images(labels, size, with_background, decoded)
    grids = [Grid.of(images[0].voxels, spacing) for spacing in spacings]
    truths, *predictions = _in_groups(packing.pack(images, grids[0]), count)

    flags, found = [0] * FLAGS, []
    for guesses in predictions:
        for guess, truth in zip(guesses, truths, strict=True):
            void = truth.get(VOID, EMPTY)
            guess.update({code: mask.without(void) for code, mask in guess.items()})
            flags[BAD_PREDS] += guess.get(BAD, EMPTY).size
            flags[NAN_SCORES] += guess.get(NAN, EMPTY).size
        by_sample = _in_groups(list(zip(guesses, truths, strict=True)), plan.target_shape[1])
        found.append(
            [_sample(*one, plan, with_background) for one in zip(by_sample, grids, strict=True)]
        )
    flags[BAD_TARGETS] = sum(truth.get(BAD, EMPTY).size for truth in truths)
    # Masks of 0.0 and 1.0 read the same either way, and then one memo serves both readings.
    found[-1] = [
        a if a is b or _same_predictions(a, b) else b
        for a, b in zip(found[0], found[-1], strict=True)
    ]
    return flags, found


def _in_groups(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _predicted(
    batch: Batch, size: tuple[int, ...], reading: int
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """A value for each voxel, and what turns such values into classes."""
    plan, preds, _ = batch
    if not plan.scores:
        return preds, lambda values: decode.predicted_labels(values, plan)
    if not plan.binary:
        return decode.argmax(batch.preds), Tensor.long
    scores = decode.widen(preds).reshape(*plan.preds_shape[:2], *size)
    cuts = decode.cuts(plan.settings, scores.dtype, scores.device)[reading]
    return scores > cuts.view(-1, *[1] * len(size)), Tensor.long


def _images(
    values: Tensor, size: tuple[int, ...], with_zero: bool, decoded: Callable[[Tensor], Tensor]
) -> list[packing.Image]:
    """Sample by sample and channel by channel, each in the layout that it came in."""
    dtype, width = values.dtype, values.element_size()

    def classes_of(found: Array) -> Array:
        return decoded(torch.from_numpy(found).view(dtype)).numpy()

    # For single bytes, a table is quicker.
    lookup = classes_of(np.arange(256, dtype=np.uint8)).take if width == 1 else classes_of
    # NumPy lacks some of torch's types, so it sees them as integers.
    samples = values.cpu().reshape(len(values), -1, *size).view(_INTEGER_OF_SIZE[width]).numpy()
    return [packing.Image(image, with_zero, lookup) for sample in samples for image in sample]


def _sample(
    channels: list[tuple[_Channel, _Channel]], grid: Grid, plan: Plan, with_background: bool
) -> Sample:
    voxels = math.prod(grid.shape)
    all_void = [n for n, (_, true) in enumerate(channels) if true.get(VOID, EMPTY).size == voxels]
    if plan.binary:
        unscored = all_void
        pairs = {n: _pair(*channel, 1) for n, channel in enumerate(channels)}
    else:
        ((guess, true),) = channels
        skipped = {*plan.settings.ignore} if with_background else {0, *plan.settings.ignore}
        unscored = (
            [*range(plan.classes)] if all_void else [n for n in skipped if 0 <= n < plan.classes]
        )
        pairs = {n: _pair(guess, true, n) for n in sorted({*guess, *true} - skipped) if n >= 0}
    present = {n: pair for n, pair in pairs.items() if not (pair[0].empty and pair[1].empty)}
    return Sample(grid, present, unscored, {})


def _pair(guess: _Channel, true: _Channel, label: int) -> tuple[Mask, Mask]:
    return guess.get(label, EMPTY), true.get(label, EMPTY)


def _same_predictions(first: Sample, second: Sample) -> bool:
    return first.pairs.keys() == second.pairs.keys() and all(
        pair[0].equals(second.pairs[label][0]) for label, pair in first.pairs.items()
    )

"""Turns a batch into each sample's masks, on the host.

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
from deepml._kernels import decode, jit
from deepml._kernels.jit import Array
from deepml._kernels.masks import ALL, EMPTY, NONE, ONE, Grid, Mask, equal_bits, lowest_bit
from deepml._kernels.threads import run_tasks

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# One channel of one sample: a mask for each class that occurs, and for VOID, BAD and NAN.
_Channel = dict[int, Mask]


class Image(NamedTuple):
    voxels: Array  # Of any type: values are equal if their bytes are.
    with_zero: bool  # Whether the voxels that hold 0 get a mask.
    classes_of: Callable[[Array], Array]  # Values -> int64. Several may have one class.


class Sample(NamedTuple):
    grid: Grid
    pairs: dict[int, tuple[Mask, Mask]]  # Prediction and truth, for each class that is in either.
    unscored: list[int]  # The classes that are left out, or for which all is void.
    memo: dict[Any, Any]  # What one metric has worked out, for the next.


def read_samples(
    batch: Batch,
    size: tuple[int, ...],
    spacings: Sequence[Sequence[float]],
    interpretations: Sequence[int],
    with_background: bool,
) -> tuple[list[int], list[list[Sample]]]:
    """Return the flags, and the samples under each interpretation. `size` is an image's shape."""
    plan = batch.plan
    with_zero = with_background or 0 in plan.settings.ignore
    images = _images(batch.raw_target, size, with_zero, lambda values: decode.targets(values, plan))
    count = len(images)
    for logits in interpretations:
        labels, decoded = _predicted(batch, size, logits)
        images += _images(labels, size, with_background, decoded)
    grids = [Grid.of(images[0].voxels, spacing) for spacing in spacings]
    truths, *predictions = _in_groups(pack(images, grids[0]), count)

    flags, results = [0] * FLAGS, []
    for guesses in predictions:
        for guess, truth in zip(guesses, truths, strict=True):
            void = truth.get(VOID, EMPTY)
            guess.update({code: mask.without(void) for code, mask in guess.items()})
            flags[BAD_PREDS] += guess.get(BAD, EMPTY).size
            flags[NAN_SCORES] += guess.get(NAN, EMPTY).size
        by_sample = _in_groups(list(zip(guesses, truths, strict=True)), plan.target_shape[1])
        results.append(
            [_sample(*one, plan, with_background) for one in zip(by_sample, grids, strict=True)]
        )
    flags[BAD_TARGETS] = sum(truth.get(BAD, EMPTY).size for truth in truths)
    # Masks of 0.0 and 1.0 are the same under both interpretations, and then share one memo.
    results[-1] = [
        a if a is b or _same_predictions(a, b) else b
        for a, b in zip(results[0], results[-1], strict=True)
    ]
    return flags, results


def _in_groups(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _predicted(
    batch: Batch, size: tuple[int, ...], logits: int
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return a predicted value for each voxel, and the function from those values to classes."""
    plan, preds, _ = batch
    if not plan.scores:
        return preds, lambda values: decode.predicted_labels(values, plan)
    if not plan.binary:
        return decode.argmax(batch.preds), Tensor.long
    scores = decode.widen(preds).reshape(*plan.preds_shape[:2], *size)
    cuts = decode.cuts(plan.settings, scores.dtype, scores.device)[logits]
    return scores > cuts.view(-1, *[1] * len(size)), Tensor.long


def _images(
    values: Tensor, size: tuple[int, ...], with_zero: bool, decoded: Callable[[Tensor], Tensor]
) -> list[Image]:
    """Split values into an image for each sample and channel, keeping their memory layout."""
    dtype, width = values.dtype, values.element_size()

    def classes_of(raw: Array) -> Array:
        return decoded(torch.from_numpy(raw).view(dtype)).numpy()

    # For single bytes, a table is quicker.
    lookup = classes_of(np.arange(256, dtype=np.uint8)).take if width == 1 else classes_of
    # NumPy lacks some of torch's types, so it sees them as integers.
    samples = values.cpu().reshape(len(values), -1, *size).view(_INTEGER_OF_SIZE[width]).numpy()
    return [Image(image, with_zero, lookup) for sample in samples for image in sample]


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


# Images of labels -> a mask for each class, in one pass whatever the number of classes.


_VOXELS_FOR_A_THREAD = 2**19
_VOXELS_A_TASK = 2**23
_WORDS_FOR_A_THREAD = 2**14
_WORDS_A_CALL = 2**14


class _Words(NamedTuple):
    """A word for each value that occurs in each stretch of 64 voxels, in ascending order."""

    classes: Array
    at: Array
    bits: Array


def pack(images: Sequence[Image], grid: Grid) -> list[dict[int, Mask]]:
    """Return, for each image, the masks of the classes that occur in it."""
    rows = grid.shape[0] * grid.shape[1]
    step = max(1, _VOXELS_A_TASK // grid.shape[2])
    slabs = [(first, min(first + step, rows)) for first in range(0, rows, step)]
    flat = [image._replace(voxels=grid.flattened(image.voxels)) for image in images]
    tasks = [(image, grid, *slab) for image in flat for slab in slabs]
    costs = [(stop - first) * grid.shape[2] / _VOXELS_FOR_A_THREAD for first, stop in slabs]
    scanned = iter(run_tasks(_scan_slab, tasks, costs * len(images)))

    by_image = [[words for _ in slabs for words in next(scanned)] for _ in images]
    costs = [sum(len(words.at) for words in parts) / _WORDS_FOR_A_THREAD for parts in by_image]
    return run_tasks(_by_class, [(parts,) for parts in by_image], costs)


def _by_class(parts: list[_Words]) -> dict[int, Mask]:
    classes, at, bits = map(np.concatenate, zip(*parts, strict=True))
    lowest = int(classes.min(initial=0))
    classes -= lowest
    starts, stops = np.zeros((2, int(classes.max(initial=0)) + 1), np.int64)
    new_at, new_bits = np.empty_like(at), np.empty_like(bits)
    _sort(classes, at, bits, starts, stops, new_at, new_bits)
    (present,) = (stops > starts).nonzero()
    bounds = zip(present.tolist(), starts[present].tolist(), stops[present].tolist(), strict=True)
    return {lowest + n: Mask(new_at[a:b], new_bits[a:b]) for n, a, b in bounds}


def _scan_slab(image: Image, grid: Grid, row: int, stop: int) -> list[_Words]:
    voxels, with_zero, classes_of = image
    # One compilation serves all types of a size, writable or not.
    unsigned = voxels.view(f"u{voxels.itemsize}")
    unsigned.flags.writeable = False
    _, height, width = grid.shape
    room, chunks = min(_WORDS_A_CALL, len(voxels)) + width, []
    while row < stop:
        values = np.empty(room, unsigned.dtype)
        at, bits = np.empty(room, np.int64), np.empty(room, np.uint64)
        row, count = _scan_rows(
            unsigned, row, stop, height, width, grid.row, grid.plane, with_zero, values, at, bits
        )
        chunks.append(
            _Words(classes_of(values[:count].view(voxels.dtype)), at[:count], bits[:count])
        )
    return chunks


@jit.loop
def _scan_rows(
    voxels: Array,
    first: int,
    stop: int,
    height: int,
    width: int,
    row_words: int,
    plane_words: int,
    with_zero: bool,
    values: Array,
    at: Array,
    bits: Array,
) -> tuple[int, int]:
    """Pack rows into `values`, `at` and `bits` until full. Return the next row and the count."""
    count = 0
    for row in range(first, stop):
        if count + width > len(at):
            return row, count
        if not with_zero and width >= 64:  # Most rows are empty, which this finds without branches.
            zeros = ALL
            for x in range(0, width, 64):
                zeros &= equal_bits(voxels, row * width + min(x, width - 64), 0)
            if zeros == ALL:
                continue
        for x in range(0, width, 64):
            start = row * width + x
            pending = ALL >> np.uint64(max(0, x + 64 - width))
            if not with_zero:
                pending &= ~_matching(voxels, start, 0)
            while pending:
                values[count] = value = voxels[start + lowest_bit(pending)]
                at[count] = row // height * plane_words + row % height * row_words + x // 64
                bits[count] = pending & _matching(voxels, start, value)
                pending ^= bits[count]
                count += 1
    return stop, count


@jit.loop
def _sort(
    classes: Array,
    at: Array,
    bits: Array,
    starts: Array,
    stops: Array,
    new_at: Array,
    new_bits: Array,
) -> None:
    """Sort words by class into the last four arrays, joining those of one class and place."""
    for label in classes:
        stops[label] += 1
    total = 0
    for label in range(len(starts)):
        starts[label] = total
        total += stops[label]
        stops[label] = starts[label]
    for index, label in enumerate(classes):
        stop = stops[label]
        if stop > starts[label] and new_at[stop - 1] == at[index]:
            new_bits[stop - 1] |= bits[index]
        else:
            new_at[stop], new_bits[stop] = at[index], bits[index]
            stops[label] += 1


@jit.part
def _matching(voxels: Array, start: int, value: int) -> np.uint64:
    if start + 64 <= len(voxels):
        return equal_bits(voxels, start, value)
    word = NONE
    for place in range(len(voxels) - start):
        if voxels[start + place] == value:
            word |= ONE << np.uint64(place)
    return word

"""Images of labels -> a mask for each class, in one pass whatever the number of classes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks.grid import Grid
from deepml._kernels.masks.mask import Mask
from deepml._kernels.masks.words import ALL, NONE, ONE, equal_bits, lowest_bit
from deepml._kernels.tasks import each

_VOXELS_FOR_A_THREAD = 2**19
_VOXELS_A_TASK = 2**23
_WORDS_FOR_A_THREAD = 2**14
_WORDS_A_CALL = 2**14


class Image(NamedTuple):
    voxels: Array  # Of any type: values are equal if their bytes are.
    with_zero: bool  # Whether the voxels that hold 0 get a mask.
    classes_of: Callable[[Array], Array]  # Values -> int64. Several may have one class.


class _Words(NamedTuple):
    """In ascending order, one for each value that occurs in each stretch of 64 voxels."""

    classes: Array
    at: Array
    bits: Array


def pack(images: Sequence[Image], grid: Grid) -> list[dict[int, Mask]]:
    """For each image, the masks of the classes that occur in it."""
    rows = grid.shape[0] * grid.shape[1]
    step = max(1, _VOXELS_A_TASK // grid.shape[2])
    slabs = [(first, min(first + step, rows)) for first in range(0, rows, step)]
    flat = [image._replace(voxels=grid.flattened(image.voxels)) for image in images]
    tasks = [(image, grid, *slab) for image in flat for slab in slabs]
    costs = [(stop - first) * grid.shape[2] / _VOXELS_FOR_A_THREAD for first, stop in slabs]
    found = iter(each(_scan_slab, tasks, costs * len(images)))

    by_image = [[words for _ in slabs for words in next(found)] for _ in images]
    costs = [sum(len(words.at) for words in parts) / _WORDS_FOR_A_THREAD for parts in by_image]
    return each(_by_class, [(parts,) for parts in by_image], costs)


def _by_class(parts: list[_Words]) -> dict[int, Mask]:
    classes, at, bits = map(np.concatenate, zip(*parts, strict=True))
    lowest = int(classes.min(initial=0))
    classes -= lowest
    starts, stops = np.zeros((2, int(classes.max(initial=0)) + 1), np.int64)
    new_at, new_bits = np.empty_like(at), np.empty_like(bits)
    _sort(classes, at, bits, starts, stops, new_at, new_bits)
    (found,) = (stops > starts).nonzero()
    bounds = zip(found.tolist(), starts[found].tolist(), stops[found].tolist(), strict=True)
    return {lowest + n: Mask(new_at[a:b], new_bits[a:b]) for n, a, b in bounds}


def _scan_slab(image: Image, grid: Grid, row: int, stop: int) -> list[_Words]:
    voxels, with_zero, classes_of = image
    # One compilation serves all types of a size, writable or not.
    unsigned = voxels.view(f"u{voxels.itemsize}")
    unsigned.flags.writeable = False
    _, height, width = grid.shape
    room, found = min(_WORDS_A_CALL, len(voxels)) + width, []
    while row < stop:
        values = np.empty(room, unsigned.dtype)
        at, bits = np.empty(room, np.int64), np.empty(room, np.uint64)
        row, count = _scan_rows(
            unsigned, row, stop, height, width, grid.row, grid.plane, with_zero, values, at, bits
        )
        found.append(
            _Words(classes_of(values[:count].view(voxels.dtype)), at[:count], bits[:count])
        )
    return found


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
    """Fill the last three while there is room. Returns the next row and the number of words."""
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
    """A counting sort, which joins words of one class and place. Fills the last four."""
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

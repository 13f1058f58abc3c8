"""The IoU of each detection with each object of its image and class."""

from typing import NamedTuple

import numpy as np

from deepml._batch.records import Objects
from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks.words import count_bits, equal_bits

_UNLIKE_WEIGHTS = np.sqrt([2, 3, 5, 7])  # So that swapping x and y changes a sum.


class Pairs(NamedTuple):
    """Detection `kept[k]` has the pairs from `ends[k]` on, with `objects` from `first[k]` on."""

    kept: Array
    first: Array
    ends: Array
    objects: Array


def measure(found: Objects, true: Objects, pairs: Pairs) -> tuple[Array, Array, Array, Array]:
    """Return the pairs' IoUs, both sides' areas, and for each object a number for where it lies."""
    iou = np.empty(pairs.ends[len(pairs.kept)])
    if found.masks:
        own, other = _Packed.of(found.masks), _Packed.of(true.masks)
        _of_masks(own, other, true.crowd, pairs, iou)
        places = np.hypot(other.area, other.skipped)
        return iou, own.area, np.where(np.isnan(true.area), other.area, true.area), places
    _of_boxes(found.boxes, true.boxes, true.crowd, *pairs, iou)
    return iou, found.area, true.area, np.sqrt(true.boxes**2 @ _UNLIKE_WEIGHTS)


@jit.part
def _iou(shared: float, area: float, true_area: float, crowd: bool) -> float:
    """In pycocotools' order of operations: an IoU on a threshold turns on its last bit."""
    return shared / (area if crowd else area + true_area - shared) if shared else 0.0


@jit.part
def _shared(start: float, length: float, other: float, other_length: float) -> float:
    return max(min(start + length, other + other_length) - max(start, other), 0.0)


@jit.loop
def _of_boxes(
    a: Array,
    b: Array,
    crowd: Array,
    kept: Array,
    first: Array,
    ends: Array,
    objects: Array,
    out: Array,
) -> None:
    for at, i in enumerate(kept):
        for pair in range(ends[at], ends[at + 1]):
            j = objects[first[at] + pair - ends[at]]
            shared = _shared(a[i, 0], a[i, 2], b[j, 0], b[j, 2])
            shared *= _shared(a[i, 1], a[i, 3], b[j, 1], b[j, 3])
            out[pair] = _iou(shared, a[i, 2] * a[i, 3], b[j, 2] * b[j, 3], crowd[j])


class _Packed(NamedTuple):
    """Masks at 64 pixels a word, each from its first word that holds pixels to its last."""

    words: Array
    ends: Array  # of the masks in `words`
    skipped: Array  # The empty words before each mask's first.
    area: Array

    @classmethod
    def of(cls, images: list[Array]) -> "_Packed":
        parts, surveys = [np.empty(0, np.uint64)], []
        for masks in images:
            words = np.empty(masks[:1].size // 64 + 1, np.uint64)
            for mask in masks:
                first, stop, area = _pack(mask.ravel().view(np.uint8), words)
                parts.append(words[first:stop].copy())
                surveys.append((first, area))
        skipped, areas = np.array(surveys, np.int64).reshape(-1, 2).T.copy()
        return cls(np.concatenate(parts), np.cumsum(list(map(len, parts))), skipped, areas * 1.0)


@jit.loop
def _pack(mask: Array, words: Array) -> tuple[int, int, int]:
    """Gives the first and the stop of the words that hold pixels, and the number of those."""
    whole, rest = len(mask) // 64, np.zeros(64, np.uint8)
    for at in range(whole):
        words[at] = ~equal_bits(mask, 64 * at, 0)
    for at in range(len(mask) % 64):
        rest[at] = mask[64 * whole + at]
    words[whole] = ~equal_bits(rest, 0, 0)
    first, stop, pixels = 0, len(words), 0
    while stop and not words[stop - 1]:
        stop -= 1
    while first < stop and not words[first]:
        first += 1
    for word in words[first:stop]:
        pixels += count_bits(word)
    return first, stop, pixels


@jit.loop
def _of_masks(a: _Packed, b: _Packed, crowd: Array, pairs: Pairs, out: Array) -> None:
    kept, first, ends, objects = pairs
    for at, i in enumerate(kept):
        for pair in range(ends[at], ends[at + 1]):
            j, shared = objects[first[at] + pair - ends[at]], 0
            start = max(a.skipped[i], b.skipped[j])
            own = a.words[a.ends[i] + start - a.skipped[i] : a.ends[i + 1]]
            other = b.words[b.ends[j] + start - b.skipped[j] : b.ends[j + 1]]
            for word in range(min(len(own), len(other))):
                shared += count_bits(own[word] & other[word])
            out[pair] = _iou(shared, a.area[i], b.area[j], crowd[j])

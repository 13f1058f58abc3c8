"""The IoU of each detection with each object of its image and class."""

from typing import NamedTuple

import numpy as np

from deepml._batch.records import Objects
from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks.words import count_bits


class Pairs(NamedTuple):
    """Places in the two sides' `Objects`."""

    detection: Array
    object: Array


def measure(found: Objects, true: Objects, pairs: Pairs) -> tuple[Array, Array, Array]:
    """The pairs' IoUs, the detections' areas and the objects' areas."""
    shared = np.zeros(len(pairs.object))
    if found.masks:
        first, second = _Packed.of(found.masks), _Packed.of(true.masks)
        _shared_pixels(*first[:3], *second[:3], *pairs, shared)
        areas = first.area, second.area
    else:
        _shared_areas(found.boxes, true.boxes, *pairs, shared)
        areas = found.boxes[:, 2] * found.boxes[:, 3], true.boxes[:, 2] * true.boxes[:, 3]
    own = areas[0][pairs.detection]
    union = np.where(true.crowd[pairs.object], own, own + areas[1][pairs.object] - shared)
    return np.divide(shared, union, out=shared, where=shared > 0), *areas


@jit.loop
def _shared_areas(found: Array, true: Array, detections: Array, objects: Array, out: Array) -> None:
    for pair in range(len(out)):
        out[pair] = _shared_area(found[detections[pair]], true[objects[pair]])


@jit.part
def _shared_area(a: Array, b: Array) -> float:
    """In pycocotools' order of operations: an IoU on a threshold turns on its last bit."""
    width = min(a[0] + a[2], b[0] + b[2]) - max(a[0], b[0])
    height = min(a[1] + a[3], b[1] + b[3]) - max(a[1], b[1])
    return max(width, 0.0) * max(height, 0.0)


class _Packed(NamedTuple):
    """Masks at 64 pixels a word."""

    words: Array
    start: Array  # of each mask in `words`
    used: Array  # (masks, first | stop): its words that hold pixels, counted from its start
    area: Array

    @classmethod
    def of(cls, images: list[Array]) -> "_Packed":
        lengths = np.repeat([-(-x[:1].size // 64) for x in images], [len(x) for x in images])
        ends = np.append(0, lengths.cumsum())
        words = np.zeros(ends[-1], np.uint64)
        for start, mask in zip(ends, (mask for masks in images for mask in masks), strict=False):
            bits = np.packbits(mask)
            words[start:].view(np.uint8)[: len(bits)] = bits
        used, area = np.zeros((len(lengths), 2), np.int64), np.zeros(len(lengths))
        _survey(words, ends, used, area)
        return cls(words, ends, used, area)


@jit.loop
def _survey(words: Array, ends: Array, used: Array, area: Array) -> None:
    for mask in range(len(area)):
        own, pixels = words[ends[mask] : ends[mask + 1]], 0
        for at, word in enumerate(own):
            if word:
                if not pixels:
                    used[mask, 0] = at
                used[mask, 1], pixels = at + 1, pixels + count_bits(word)
        area[mask] = pixels


@jit.loop
def _shared_pixels(
    words: Array,
    start: Array,
    used: Array,
    true_words: Array,
    true_start: Array,
    true_used: Array,
    detections: Array,
    objects: Array,
    out: Array,
) -> None:
    for pair in range(len(out)):
        a, b = detections[pair], objects[pair]
        first, stop = max(used[a, 0], true_used[b, 0]), min(used[a, 1], true_used[b, 1])
        own, other, pixels = words[start[a] + first :], true_words[true_start[b] + first :], 0
        for at in range(stop - first):
            pixels += count_bits(own[at] & other[at])
        out[pair] = pixels

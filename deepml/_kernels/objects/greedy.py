"""COCO's matching: by falling score, for each image, class, threshold and range of sizes."""

from typing import NamedTuple

import numpy as np

from deepml._batch.records import Objects
from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.objects import ious
from deepml._kernels.objects.marks import (
    ALL,
    BEST_1,
    BEST_10,
    IGNORED,
    KEPT,
    LABEL,
    MATCHED,
    RANGES,
)


class Matches(NamedTuple):
    kept: Array  # The detections under the cap: image by image, class by class, the best first.
    marks: Array
    outcomes: Array  # (those that have matched, thresholds)
    object_marks: Array  # Of all objects, crowds too.
    places: Array  # For each object, a number that changes if it moves.


def match(found: Objects, true: Objects, classes: int, thresholds: Array, cap: int) -> Matches:
    (groups, order), (true_groups, objects) = (_grouped(side, classes) for side in (found, true))
    marks = np.empty(len(order), np.int32)
    first, ends = np.zeros((2, len(order) + 1), np.int64)
    scores = found.scores.astype(np.float64)
    count = _rank(groups, order, scores, cap, true_groups, marks, first, ends)
    kept, marks = order[:count], marks[:count].copy()
    pairs = ious.Pairs(kept, first, ends, objects)
    iou, areas, true_areas, places = ious.measure(found, true, pairs)

    object_marks = np.zeros(len(objects), np.int32)
    _mark(true.labels, true_areas, object_marks)
    _mark(found.labels[kept], areas[kept], marks)
    outcomes = np.zeros((count, len(thresholds)), np.uint8)
    count = _greedy(*pairs[1:], iou, object_marks, true.crowd, thresholds, marks, outcomes)
    return Matches(kept, marks, outcomes[:count].copy(), object_marks, places)


def _grouped(side: Objects, classes: int) -> tuple[Array, Array]:
    """A number for each image and class, ascending, and the places of what has them."""
    count = len(side.labels)  # Unique keys need no stable sort, which is several times slower.
    keys = np.sort((side.image * classes + side.labels) * count + np.arange(count))
    groups = keys // (count or 1)
    return groups, keys - groups * count


@jit.loop
def _rank(
    groups: Array,
    order: Array,
    scores: Array,
    cap: int,
    true_groups: Array,
    marks: Array,
    first: Array,
    ends: Array,
) -> int:
    """Leaves each group's best in `order`, fills in the rest of their `Pairs`, and counts them."""
    count = rank = low = high = 0
    for at in range(len(groups)):
        if not at or groups[at] != groups[at - 1]:
            rank = 0
            while low < len(true_groups) and true_groups[low] < groups[at]:
                low += 1
            while high < len(true_groups) and true_groups[high] <= groups[at]:
                high += 1
        own, place = order[at], count
        for _ in range(rank):
            # A NaN score goes first, so that the cap does not hide it.
            if not (scores[own] > scores[order[place - 1]] or np.isnan(scores[own])):
                break
            order[place], place = order[place - 1], place - 1
        order[place] = own
        if rank < cap:
            marks[count] = KEPT | (BEST_10 if rank < 10 else 0) | (BEST_1 if rank < 1 else 0)
            first[count], ends[count + 1] = low, ends[count] + high - low
            count, rank = count + 1, rank + 1
    return count


@jit.loop
def _mark(labels: Array, areas: Array, marks: Array) -> None:
    for at, area in enumerate(areas):
        marks[at] |= labels[at] << LABEL | np.isnan(area) << ALL  # An unknown area has no size.
        for size, (low, high) in enumerate(RANGES):
            marks[at] |= (low <= area <= high) << size


@jit.loop
def _greedy(
    first: Array,
    ends: Array,
    objects: Array,
    iou: Array,
    object_marks: Array,
    crowd: Array,
    thresholds: Array,
    marks: Array,
    outcomes: Array,
) -> int:
    """Gives each detection that matches a row of `outcomes`, and counts them."""
    taken = np.zeros((len(objects), len(thresholds)), np.uint8)  # A bit for each range of sizes.
    near, near_iou, matched = np.empty(len(objects), np.int64), np.empty(len(objects)), 0
    for detection in range(len(marks)):
        count = 0
        for at in range(ends[detection + 1] - ends[detection]):
            near[count], near_iou[count] = objects[first[detection] + at], iou[ends[detection] + at]
            count += near_iou[count] >= thresholds[0]
        for step in range(len(thresholds) if count else 0):
            for size in range(len(RANGES)):
                best, best_counts, best_iou = -1, False, 0.0
                for at in range(count):
                    other = near[at]
                    if near_iou[at] < thresholds[step] or taken[other, step] >> size & 1:
                        continue
                    # An object that counts beats any that is ignored. The later one wins a tie.
                    counts = object_marks[other] >> size & 1 > 0 and not crowd[other]
                    if counts > best_counts or (counts == best_counts and near_iou[at] >= best_iou):
                        best, best_counts, best_iou = other, counts, near_iou[at]
                if best >= 0:
                    marks[detection] |= MATCHED
                    outcomes[matched, step] |= 1 << (size if best_counts else IGNORED + size)
                    if not crowd[best]:
                        taken[best, step] |= 1 << size
        matched += marks[detection] & MATCHED > 0
    return matched

"""Matches detections to objects by COCO's rules, and computes average precision."""

from typing import NamedTuple

import numpy as np

from deepml._batch.records import Objects
from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.marks import ALL, BEST_1, BEST_10, IGNORED, KEPT, LABEL, MATCHED, RANGES
from deepml._kernels.masks import count_bits, equal_bits

# COCO's matching: by falling score, for each image, class, threshold and range of sizes.


class Matches(NamedTuple):
    kept: Array  # The detections under the cap: image by image, class by class, the best first.
    marks: Array
    outcomes: Array  # (those that have matched, thresholds)
    object_marks: Array  # Of all objects, crowds too.
    places: Array  # For each object, a number that changes if it moves.


def match(preds: Objects, true: Objects, classes: int, thresholds: Array, cap: int) -> Matches:
    (groups, order), (true_groups, objects) = (_grouped(side, classes) for side in (preds, true))
    marks = np.empty(len(order), np.int32)
    first, ends = np.zeros((2, len(order) + 1), np.int64)
    scores = preds.scores.astype(np.float64)
    count = _rank(groups, order, scores, cap, true_groups, marks, first, ends)
    kept, marks = order[:count], marks[:count].copy()
    pairs = _Pairs(kept, first, ends, objects)
    iou, areas, true_areas, places = _measure_pairs(preds, true, pairs)

    object_marks = np.zeros(len(objects), np.int32)
    _mark(true.labels, true_areas, object_marks)
    _mark(preds.labels[kept], areas[kept], marks)
    outcomes = np.zeros((count, len(thresholds)), np.uint8)
    count = _greedy(*pairs[1:], iou, object_marks, true.crowd, thresholds, marks, outcomes)
    return Matches(kept, marks, outcomes[:count].copy(), object_marks, places)


def _grouped(side: Objects, classes: int) -> tuple[Array, Array]:
    """Sort objects by image and class. Return their group numbers, and their indices."""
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
    """Keep each group's best `cap` detections in `order`, fill in `_Pairs`, and count them."""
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
    """Match detections greedily, write a row of `outcomes` for each match, and count those."""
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


# The IoU of each detection with each object of its image and class.


_UNLIKE_WEIGHTS = np.sqrt([2, 3, 5, 7])  # So that swapping x and y changes a sum.


class _Pairs(NamedTuple):
    """Detection `kept[k]` has the pairs from `ends[k]` on, with `objects` from `first[k]` on."""

    kept: Array
    first: Array
    ends: Array
    objects: Array


def _measure_pairs(
    preds: Objects, true: Objects, pairs: _Pairs
) -> tuple[Array, Array, Array, Array]:
    """Return the pairs' IoUs, both sides' areas, and for each object a number for where it lies."""
    iou = np.empty(pairs.ends[len(pairs.kept)])
    if preds.masks:
        own, other = _Packed.of(preds.masks), _Packed.of(true.masks)
        _of_masks(own, other, true.crowd, pairs, iou)
        places = np.hypot(other.area, other.skipped)
        return iou, own.area, np.where(np.isnan(true.area), other.area, true.area), places
    _of_boxes(preds.boxes, true.boxes, true.crowd, *pairs, iou)
    return iou, preds.area, true.area, np.sqrt(true.boxes**2 @ _UNLIKE_WEIGHTS)


@jit.part
def _iou(shared: float, area: float, true_area: float, crowd: bool) -> float:
    """Compute an IoU in pycocotools' order of operations, since the last bit can decide a match."""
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
    """Pack a mask into words. Return the range of nonempty words, and the number of pixels."""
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
def _of_masks(a: _Packed, b: _Packed, crowd: Array, pairs: _Pairs, out: Array) -> None:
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


# One class's average precision under many rows of whole weights for the images.
#
# The rows are the innermost axis, so that each step is a few vector instructions.


@jit.loop
def average_precision(
    image: Array,
    marks: Array,
    outcome_of: Array,
    outcomes: Array,
    size: int,
    weights: Array,
    objects: Array,
    out: Array,
) -> None:
    """Add each threshold's sum over the 101 points of recall to `out` (rows,).

    Detections come by falling score. `weights` is (images, rows), and `objects` (rows,).
    """
    rows, steps = len(out), outcomes.shape[1]
    # The weight up to here of the unmatched detections, and at each threshold of the hits and of
    # the other false ones.
    unmatched, hits = np.zeros(rows, np.int32), np.zeros((steps, rows), np.int32)
    false = np.zeros((steps, rows), np.int32)
    envelope, points = np.zeros((steps, rows)), np.zeros((steps, rows))
    # Precision rises along a run of hits, so only the run's last hit can lift the envelope.
    breaks, read_at = 0, np.full(steps, -1)

    # Sum them all, and then take them off from the right, which is where the envelope starts.
    for sign in (1, -1):
        for at in range(len(marks)) if sign > 0 else range(len(marks) - 1, -1, -1):
            own, is_inside = np.uint64(image[at]), marks[at] >> size & 1
            if is_inside and not marks[at] & MATCHED:
                breaks += 1
                for row in range(rows):
                    unmatched[row] += np.int32(sign * weights[own, row])
            for step in range(steps if marks[at] & MATCHED else 0):
                outcome = outcomes[outcome_of[at], step] >> size
                if outcome & 1 and sign < 0 and read_at[step] != breaks:
                    read_at[step] = breaks
                    for row in range(rows):
                        tp, best = hits[step, row], envelope[step, row]
                        reached = _reached(tp / objects[row])
                        out[row] += best * (points[step, row] - reached)
                        precision = tp / np.int32(max(tp + false[step, row] + unmatched[row], 1))
                        envelope[step, row] = precision if precision > best else best
                        points[step, row] = reached
                if outcome & 1:
                    for row in range(rows):
                        hits[step, row] += np.int32(sign * weights[own, row])
                elif is_inside and not outcome >> IGNORED & 1:
                    read_at[step] = -1
                    for row in range(rows):
                        false[step, row] += np.int32(sign * weights[own, row])
    for step in range(steps):
        for row in range(rows):
            out[row] += envelope[step, row] * (points[step, row] + 1)


@jit.part
def _reached(recall: float) -> float:
    """Return the index of the last point of `linspace(0, 1, 101)` that a recall reaches."""
    nearest = np.rint(recall * 100)
    return nearest - 1 if nearest * 0.01 > recall else nearest

"""The compiled loops of the CPU kernel.

Scores arrive as the signed integers that share their bits. One ordering then serves float16,
bfloat16, float32 and float64, and the loops vectorise without fast-math.

Nothing here checks bounds. A label becomes an index only after `_read_labels` has vetted it.
Each `count_*` function adds the blocks `start` to `stop` to the rows of `tally`.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from deepml.metrics.tally import (
    BAD,
    BAD_PREDS,
    BAD_TARGETS,
    FLAGS,
    NAN,
    NAN_SCORES,
    OUTSIDE_UNIT,
    VOID,
)

Array = NDArray[Any]

BLOCK = 2048
MATRIX, MARGINS, TOTALS = range(3)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
        return numba.njit(function, nogil=True, error_model="numpy")


@_compiled
def _key(bits: Any, magnitude_mask: Any, infinity: Any) -> Any:
    """An integer that sorts as the float does, with -0 equal to 0 and NaN above infinity."""
    # numba widens all integer arithmetic to 64 bits; the casts keep the vector lanes narrow.
    narrow = type(bits)
    magnitude = narrow(bits & magnitude_mask)
    return narrow(-magnitude) if (bits < 0) & (magnitude <= infinity) else magnitude


@_compiled
def _read_labels(values: Array, ignore: Array, classes: int, is_target: bool, codes: Array) -> None:
    for j in range(len(values)):
        value = values[j]
        valid = (value >= 0) & (value < classes)
        label = np.int64(value) if valid else 0
        codes[j] = label if valid & (label == value) else BAD
    for ignored in ignore:
        if is_target or not 0 <= ignored < classes:
            for j in range(len(values)):
                codes[j] = VOID if values[j] == ignored else codes[j]


@_compiled
def _add_pairs(
    target: Array, predicted: Array, size: int, classes: int, layout: int, tally: Array
) -> None:
    for j in range(size):
        truth, guess = target[j], predicted[j]
        if truth < 0:
            if truth == BAD:
                tally[BAD_TARGETS] += 1
        elif guess < VOID:
            tally[BAD_PREDS if guess == BAD else NAN_SCORES] += 1
        elif layout == MATRIX:
            column = classes if guess == VOID else guess
            tally[np.uint64(FLAGS + truth * (classes + 1) + column)] += 1
        elif layout == MARGINS:
            tally[FLAGS + truth] += guess == truth
            tally[FLAGS + 2 * classes + truth] += 1
            if guess != VOID:
                tally[FLAGS + classes + guess] += 1
        else:
            tally[FLAGS + (guess == truth)] += 1
            tally[FLAGS + 2 + (guess == truth)] += 1


@_compiled
def _locate(block: int, pixels: int) -> tuple[int, int, int]:
    sample, part = divmod(block, (pixels + BLOCK - 1) // BLOCK)
    return sample, part * BLOCK, min(part * BLOCK + BLOCK, pixels)


@_compiled
def count_labels(
    preds: Array, target: Array, ignore: Array, classes: int, layout: int,
    tally: Array, start: int, stop: int,
) -> None:  # fmt: skip
    """preds and target: (N, P)."""
    truth, guess = np.empty(BLOCK, np.int64), np.empty(BLOCK, np.int64)
    for block in range(start, stop):
        n, low, high = _locate(block, target.shape[1])
        _read_labels(target[n, low:high], ignore, classes, True, truth)
        _read_labels(preds[n, low:high], ignore, classes, False, guess)
        _add_pairs(truth, guess, high - low, classes, layout, tally[n % len(tally)])


@_compiled
def count_planes(
    scores: Array, target: Array, limits: Array, ignore: Array, top_k: int, layout: int,
    tally: Array, start: int, stop: int,
) -> None:  # fmt: skip
    """scores: (N, C, P). The classes are the outer loop, so the pixels vectorise."""
    classes, mask, infinity = scores.shape[1], limits[0], limits[1]
    truth, guess = np.empty(BLOCK, np.int64), np.empty(BLOCK, np.int64)
    best, own = np.empty(BLOCK, scores.dtype), np.empty(BLOCK, scores.dtype)
    place = np.empty(BLOCK, np.int32)
    for block in range(start, stop):
        n, low, high = _locate(block, target.shape[1])
        size = high - low
        _read_labels(target[n, low:high], ignore, classes, True, truth)
        for j in range(size):
            best[j], place[j] = -mask, 0
        if top_k == 1:
            for c in range(classes):
                plane = scores[n, c, low:high]
                for j in range(size):
                    key = _key(plane[j], mask, infinity)
                    place[j] = max(place[j], np.int32(c if key > best[j] else 0))
                    best[j] = max(key, best[j])
            for j in range(size):
                guess[j] = NAN if best[j] > infinity else place[j]
        else:
            for j in range(size):
                own[j] = _key(scores[n, max(truth[j], 0), low + j], mask, infinity)
            for c in range(classes):
                plane = scores[n, c, low:high]
                for j in range(size):
                    key = _key(plane[j], mask, infinity)
                    place[j] += (key > own[j]) | ((key == own[j]) & (c < truth[j]))
                    best[j] = max(key, best[j])
            for j in range(size):
                guess[j] = NAN if best[j] > infinity else truth[j] if place[j] < top_k else VOID
        _add_pairs(truth, guess, size, classes, layout, tally[n % len(tally)])


@_compiled
def _row_argmax(row: Array, mask: Any, infinity: Any) -> int:
    # Two reductions vectorise; one loop that tracks the index does not.
    best = type(mask)(-mask)
    for c in range(len(row)):
        best = max(best, _key(row[c], mask, infinity))
    first = last = np.int32(len(row))
    for c in range(len(row)):
        first = min(first, np.int32(c) if _key(row[c], mask, infinity) == best else last)
    return NAN if best > infinity else int(first)


@_compiled
def _row_top_k(row: Array, truth: int, top_k: int, mask: Any, infinity: Any) -> int:
    own, index = _key(row[truth], mask, infinity), np.int32(truth)
    best, ahead = own, np.int32(0)
    for c in range(len(row)):
        key = _key(row[c], mask, infinity)
        ahead = np.int32(ahead + ((key > own) | ((key == own) & (np.int32(c) < index))))
        best = max(best, key)
    return NAN if best > infinity else truth if ahead < top_k else VOID


@_compiled
def count_rows(
    scores: Array, target: Array, limits: Array, ignore: Array, top_k: int, layout: int,
    tally: Array, start: int, stop: int,
) -> None:  # fmt: skip
    """scores: (N, P, C), as a classifier or a channels-last model gives them."""
    classes, mask, infinity = scores.shape[2], limits[0], limits[1]
    truth, guess = np.empty(BLOCK, np.int64), np.empty(BLOCK, np.int64)
    for block in range(start, stop):
        n, low, high = _locate(block, target.shape[1])
        _read_labels(target[n, low:high], ignore, classes, True, truth)
        for j in range(high - low):
            if truth[j] < 0:
                guess[j] = VOID
            elif layout == TOTALS:
                guess[j] = _row_top_k(scores[n, low + j], truth[j], top_k, mask, infinity)
            else:
                guess[j] = _row_argmax(scores[n, low + j], mask, infinity)
        _add_pairs(truth, guess, high - low, classes, layout, tally[n % len(tally)])


@_compiled
def _read_binary(values: Array, ignore: Array, codes: Array) -> None:
    for j in range(len(values)):
        value = values[j]
        positive = (value > 0) & (2 * value > 1)
        codes[j] = positive if (value >= 0) & (value <= 1) else BAD
    for ignored in ignore:
        for j in range(len(values)):
            codes[j] = VOID if values[j] == ignored else codes[j]


@_compiled
def count_binary_scores(
    scores: Array, target: Array, limits: Array, cuts: Array, ignore: Array,
    tally: Array, start: int, stop: int,
) -> None:  # fmt: skip
    """scores and target: (N, L, P). `cuts` (reading, L) and the unit range are given as keys."""
    channels = scores.shape[1]
    mask, infinity, unit_low, unit_high = limits[0], limits[1], limits[2], limits[3]
    truth = np.empty(BLOCK, np.int32)
    for block in range(start, stop):
        n, low, high = _locate(block, target.shape[2])
        row = tally[n % len(tally)]
        for c in range(channels):
            _read_binary(target[n, c, low:high], ignore, truth)
            plane, cut0, cut1 = scores[n, c, low:high], cuts[0, c], cuts[1, c]
            # Two counts share a word, 16 bits each: a block is too short to overflow them.
            seen = above0 = above1 = faults = outside = np.int32(0)
            for j in range(high - low):
                key, code = _key(plane[j], mask, infinity), truth[j]
                counted = (code >= 0) & (key <= infinity)
                one = np.int32((1 << 16 if code == 1 else 1) if counted else 0)
                seen = np.int32(seen + one)
                above0 = np.int32(above0 + (one if key > cut0 else 0))
                above1 = np.int32(above1 + (one if key > cut1 else 0))
                outside = np.int32(outside + (counted & ((key < unit_low) | (key > unit_high))))
                fault = 1 << 16 if code == BAD else (code >= 0) & (key > infinity)
                faults = np.int32(faults + fault)
            row[BAD_TARGETS] += faults >> 16
            row[NAN_SCORES] += faults & 0xFFFF
            row[OUTSIDE_UNIT] += outside
            for reading in range(2):
                above = above1 if reading else above0
                for side in range(2):
                    cell = FLAGS + ((reading * channels + c) * 2 + side) * 3
                    row[cell] += ((seen - above) >> (16 * side)) & 0xFFFF
                    row[cell + 1] += (above >> (16 * side)) & 0xFFFF


@_compiled
def count_binary_labels(
    preds: Array, target: Array, ignore: Array, tally: Array, start: int, stop: int
) -> None:
    """preds and target: (N, L, P)."""
    channels = preds.shape[1]
    truth, guess = np.empty(BLOCK, np.int32), np.empty(BLOCK, np.int64)
    for block in range(start, stop):
        n, low, high = _locate(block, target.shape[2])
        row = tally[n % len(tally)]
        for c in range(channels):
            _read_binary(target[n, c, low:high], ignore, truth)
            _read_labels(preds[n, c, low:high], ignore, 2, False, guess)
            for side in range(2):
                for column, code in enumerate((0, 1, VOID, BAD)):
                    found = 0
                    for j in range(high - low):
                        found += (truth[j] == side) & (guess[j] == code)
                    if code == BAD:
                        row[BAD_PREDS] += found
                    else:
                        row[FLAGS + (c * 2 + side) * 3 + column] += found
                        row[FLAGS + ((channels + c) * 2 + side) * 3 + column] += found
            for j in range(high - low):
                row[BAD_TARGETS] += truth[j] == BAD

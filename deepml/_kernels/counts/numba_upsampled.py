"""The compiled loops that count upsampled scores, without ever holding them at full size.

They take the arguments of the other loops, but for `preds`, which is a `Small`. An image is a
volume of one slice. A block is a band: some neighbouring rows of the mask, which all mix the same
two rows of the small scores (four in a volume).

numba's disk cache watches only this file, so touch it after changing a part that it imports.
"""

from typing import Any, NamedTuple

import numpy as np

from deepml._batch.tally import NAN
from deepml._kernels import jit
from deepml._kernels.counts.numba_loops import BLOCK, add_binary_scores, add_pairs, read_labels
from deepml._kernels.jit import Array

# The most rows, and slices, of one band.
BAND = 8
# With fewer resized scores than this to a small pixel's row, skipping some gains nothing.
_WORTH_SKIPPING = 24


class Axis(NamedTuple):
    """One axis's taps, and where its bands start (along a row, where each `low` tap starts)."""

    low: Array
    high: Array
    share: Array
    starts: Array


class Small(NamedTuple):
    scores: Array  # (N, C, d, h, w). Floats of 16 bits come as their bits,
    halves: Array  # and this has the value of each. Its dtype is that of the arithmetic.
    z: Axis
    y: Axis
    x: Axis
    corners: int  # The small rows that a band mixes.


@jit.bare_part
def _locate(small: Small, block: int) -> tuple[int, int, int, int, int]:
    """Return a block's sample, first slice, number of slices, first row and number of rows."""
    slabs, bands = len(small.z.starts) - 1, len(small.y.starts) - 1
    slab, band = block // bands % slabs, block % bands
    z, y = small.z.starts[slab], small.y.starts[band]
    slices, rows = small.z.starts[slab + 1] - z, small.y.starts[band + 1] - y
    return block // (bands * slabs), z, slices, y, rows


@jit.bare_part
def _value(score: Any, halves: Array) -> Any:
    return halves[score] if isinstance(score, np.uint16) else score


@jit.bare_part
def _read_band(small: Small, n: int, z: int, y: int, band: Array) -> bool:
    """Fill `band` (class, corner, w) with small scores, and tell whether all are finite."""
    scores, halves, finite = small.scores, small.halves, True
    for c in range(band.shape[0]):
        for corner in range(band.shape[1]):
            at_z = small.z.high[z] if corner >= 2 else small.z.low[z]
            at_y = small.y.high[y] if corner % 2 else small.y.low[y]
            for x in range(band.shape[2]):
                value = _value(scores[n, c, at_z, at_y, x], halves)
                band[c, corner, x] = value
                finite &= value - value == 0
    return finite


@jit.bare_part
def _mix(low: Any, high: Any, share: Any) -> Any:
    return (type(share)(1) - share) * low + share * high


@jit.bare_part
def _widen(band: Array, c: int, axis: Axis, first: Any, last: Any, wide: Array) -> None:
    """Resize one class's rows along their length. Unsigned indices need no check of their sign."""
    lows, highs, shares = axis.low, axis.high, axis.share
    for corner in range(0, len(wide), 2):
        for x in range(first, last):
            low, high, share = lows[x], highs[x], shares[x]
            wide[corner, x] = _mix(band[c, corner, low], band[c, corner, high], share)
            wide[corner + 1, x] = _mix(band[c, corner + 1, low], band[c, corner + 1, high], share)


@jit.bare_part
def _score(wide: Array, x: Any, z_share: Any, y_share: Any) -> Any:
    near = _mix(wide[0, x], wide[1, x], y_share)
    return near if len(wide) == 2 else _mix(near, _mix(wide[2, x], wide[3, x], y_share), z_share)


@jit.bare_part
def _find_bars(band: Array, top: Array, winners: Array, bars: Array) -> None:
    """Fill `bars`: a class that is below them at all of a pixel's corners cannot win that pixel.

    The bar is the mean score of the classes that win those corners. Resizing is linear, so a class
    below that mean at each corner is below it in between, and so below one of them.
    """
    classes, corners, width = band.shape
    for corner in range(corners):
        for x in range(width):
            top[corner, x], winners[corner, x] = band[0, corner, x], 0
        for c in range(1, classes):
            for x in range(width):
                score, best = band[c, corner, x], top[corner, x]
                winners[corner, x] = np.int32(c) if score > best else winners[corner, x]
                top[corner, x] = score if score > best else best
        for x in range(width):
            bars[corner, x] = top[corner, x]
    for left in range(width):
        right, mixed = min(left + 1, width - 1), False
        for corner in range(corners):
            for x in (left, right):
                mixed |= winners[corner, x] != winners[0, left]
        for corner in range(corners if mixed else 0):
            for x in (left, right):
                mean = 0.0
                for other in range(corners):
                    mean += band[winners[other, left], corner, x] / (2 * corners)
                    mean += band[winners[other, right], corner, x] / (2 * corners)
                bars[corner, x] = min(bars[corner, x], mean)


@jit.bare_part
def _contested(band: Array, c: int, bars: Array) -> tuple[Any, Any]:
    """Return the range of `low` taps whose pixels this class may win."""
    width = np.int32(band.shape[2])
    first, last = width, np.int32(-1)
    for corner in range(band.shape[1]):
        for x in range(band.shape[2]):
            reaches = band[c, corner, x] >= bars[corner, x]
            first = min(first, np.int32(x) if reaches else width)
            last = max(last, np.int32(x) if reaches else np.int32(-1))
    return max(first - 1, 0), last + 1


@jit.bare_part
def _compete(
    wide: Array, c: int, shares: Any, first: Any, last: Any, at: Any, best: Array, guess: Array
) -> None:
    """Update the running argmax with the class `c`. A NaN takes the lead and keeps it."""
    for x in range(first, last):
        score, lead = _score(wide, x, shares[0], shares[1]), best[at + x]
        wins = (score > lead) | (score != score)
        guess[at + x] = np.int32(c) if wins else guess[at + x]
        best[at + x] = score if wins else lead


@jit.loop
def count_classes(
    small: Small, target: Array, keys: Array, options: Array, tally: Array, start: int, stop: int
) -> None:
    classes, inputs, real = small.scores.shape[1], small.scores.shape[4], small.halves.dtype
    corners, height, width = small.corners, len(small.y.low), len(small.x.low)
    band, wide = np.empty((classes, corners, inputs), real), np.empty((corners, width), real)
    top, bars = np.empty((corners, inputs), real), np.empty((corners, inputs), real)
    winners, size = (
        np.empty((corners, inputs), np.int32),
        min(BAND, len(small.z.low)) * BAND * width,
    )
    best, guess, truth = np.empty(size, real), np.empty(size, np.int32), np.empty(size, np.int32)
    for block in range(start, stop):
        n, z, slices, y, rows = _locate(small, block)
        skips = _read_band(small, n, z, y, band) and classes * width >= _WORTH_SKIPPING * inputs
        if skips:
            _find_bars(band, top, winners, bars)
        for j in range(slices * rows * width):
            best[j], guess[j] = -np.inf, 0
        for c in range(classes):
            left, right = _contested(band, c, bars) if skips else (0, inputs)
            if left < right:
                first, last = small.x.starts[left], small.x.starts[right]
                _widen(band, c, small.x, np.uint64(first), np.uint64(last), wide)
                for row in range(slices * rows):
                    shares = small.z.share[z + row // rows], small.y.share[y + row % rows]
                    at = np.uint64(row * width)
                    _compete(wide, c, shares, np.uint64(first), np.uint64(last), at, best, guess)
        for j in range(slices * rows * width):
            guess[j] = guess[j] if best[j] == best[j] else NAN
        for k in range(slices):
            low, pixels = ((z + k) * height + y) * width, rows * width
            read_labels(target[n, 0, low : low + pixels], options, np.int64(0), truth)
            add_pairs(truth, guess[k * pixels :], pixels, options, tally[n % len(tally)])


@jit.bare_part
def _fill_row(wide: Array, z_share: Any, y_share: Any, row: Array) -> None:
    for x in range(wide.shape[1]):
        row[x] = _score(wide, x, z_share, y_share)


@jit.loop
def count_binary(
    small: Small, target: Array, keys: Array, options: Array, tally: Array, start: int, stop: int
) -> None:
    channels, inputs, real = small.scores.shape[1], small.scores.shape[4], small.halves.dtype
    corners, height, width = small.corners, len(small.y.low), len(small.x.low)
    band, wide = np.empty((channels, corners, inputs), real), np.empty((corners, width), real)
    scores, size = np.empty(BAND * width, real), options[BLOCK]
    bits, truth = scores.view(keys.dtype), np.empty(size, np.int32)
    for block in range(start, stop):
        n, z, slices, y, rows = _locate(small, block)
        _read_band(small, n, z, y, band)
        own, pixels = tally[n % len(tally)], rows * width
        for c in range(channels):
            _widen(band, c, small.x, np.uint64(0), np.uint64(width), wide)
            for k in range(z, z + slices):
                for row in range(rows):
                    _fill_row(wide, small.z.share[k], small.y.share[y + row], scores[row * width :])
                labels = target[n, c, (k * height + y) * width :]
                for low in range(0, pixels, size):
                    high = min(low + size, pixels)
                    add_binary_scores(
                        bits[low:high], labels[low:high], c, keys, options, truth, own
                    )

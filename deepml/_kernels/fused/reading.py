"""Triton functions that read one tile's targets and scores. `tiles` describes the grid.

Every value of a tile has the shape (positions, 1), or (positions, lanes).
"""

import triton
import triton.language as tl

from deepml._batch import tally

# A Triton function can read only globals that are marked as constants.
FLAGS = tl.constexpr(tally.FLAGS)
BAD_TARGETS = tl.constexpr(tally.BAD_TARGETS)
BAD_PREDS = tl.constexpr(tally.BAD_PREDS)
NAN_SCORES = tl.constexpr(tally.NAN_SCORES)
OUTSIDE_UNIT = tl.constexpr(tally.OUTSIDE_UNIT)
VOID, BAD, NAN = tl.constexpr(tally.VOID), tl.constexpr(tally.BAD), tl.constexpr(tally.NAN)
UNIT_LOW, UNIT_HIGH = tl.constexpr(tally.UNIT_LOW), tl.constexpr(tally.UNIT_HIGH)


@triton.jit
def tile_count(
    slabs: tl.tensor, lines: tl.tensor, columns: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    down = (lines - 1) // (TILE.positions // TILE.columns) + 1
    return slabs * down * ((columns - 1) // TILE.columns + 1)


@triton.jit
def locate(tile: tl.tensor, lines: tl.tensor, columns: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Return the tile's (slab, line, column) in 64 bits, and which positions are in the grid."""
    LINES: tl.constexpr = TILE.positions // TILE.columns
    down, across = (lines - 1) // LINES + 1, (columns - 1) // TILE.columns + 1
    position = tl.arange(0, TILE.positions)[:, None]
    line = (tile // across % down).to(tl.int64) * LINES + position // TILE.columns
    column = (tile % across).to(tl.int64) * TILE.columns + position % TILE.columns
    slab = (tile // across // down).to(tl.int64)
    return (slab, line, column), (line < lines) & (column < columns)


@triton.jit
def offset(place: tl.tuple, strides: tl.tuple) -> tl.tensor:
    return place[0] * strides[1] + place[1] * strides[2] + place[2] * strides[3]


@triton.jit
def read_targets(
    pointers: tl.tensor,
    inside: tl.tensor,
    CLASSES: tl.constexpr,
    VOIDS: tl.constexpr,
    SOFT: tl.constexpr,
) -> tl.tensor:
    """Return each target's class, or VOID or BAD. With SOFT, a fraction is 0 or 1."""
    given = tl.load(pointers, inside, other=0)
    if given.dtype.is_floating():
        value = given.to(tl.float32)
        is_whole = (value == tl.floor(value)) & (tl.abs(value) < 2.0**62)
        label = tl.where(is_whole, value, 0).to(tl.int64)
        code = _code(label, CLASSES, VOIDS)
        is_soft = (value >= UNIT_LOW) & (value <= UNIT_HIGH) & SOFT
        code = tl.where(is_whole, code, tl.where(is_soft, (value > 0.5).to(tl.int32), BAD))
    else:
        code = _code(given, CLASSES, VOIDS)
    return tl.where(inside, code, VOID)


@triton.jit
def read_labels(
    pointers: tl.tensor, inside: tl.tensor, CLASSES: tl.constexpr, VOIDS: tl.constexpr
) -> tl.tensor:
    """Return each predicted label, or VOID for an ignored one that is no class, or BAD."""
    given = tl.load(pointers, inside, other=0)
    code = _code(given, CLASSES, ())
    return tl.where(code == BAD, _code(given, CLASSES, VOIDS), code)


@triton.jit
def _code(given: tl.tensor, CLASSES: tl.constexpr, VOIDS: tl.constexpr) -> tl.tensor:
    """Decode labels to classes, VOID or BAD. With CLASSES 0, they are unbounded and 64-bit."""
    label = given.to(tl.int64)
    if CLASSES == 0:
        code = tl.where(label >= 0, label, BAD)
    else:
        code = tl.where((label >= 0) & (label < CLASSES), label.to(tl.int32), BAD)
    for index in tl.static_range(len(VOIDS)):
        code = tl.where(label == VOIDS[index], VOID, code)
    return code


@triton.jit
def find_scores(
    scores_ptr: tl.tensor,
    place: tl.tuple,
    strides: tl.tuple,
    resizing: tl.tuple,
    AXES: tl.constexpr,
) -> tl.tuple:
    """Return what `read_scores` needs: pointers to channel 0, and the taps if AXES are resized.

    `resizing` has the small sizes and the scales of the three axes, and the place of a pixel's
    centre.
    """
    if AXES == 0:
        return (scores_ptr + offset(place, strides),)
    else:
        z, to_z, share_z = _taps(place[0], resizing[0], resizing[3], resizing[6])
        y, to_y, share_y = _taps(place[1], resizing[1], resizing[4], resizing[6])
        x, to_x, share_x = _taps(place[2], resizing[2], resizing[5], resizing[6])
        steps = to_z * strides[1], to_y * strides[2], to_x * strides[3]
        return scores_ptr + offset((z, y, x), strides), steps, (share_z, share_y, share_x)


@triton.jit
def _taps(index: tl.tensor, inputs: tl.tensor, scale: tl.tensor, centre: tl.tensor) -> tl.tuple:
    """Return the near input, the step to the far one, and that one's share, as `taps` does."""
    place = tl.maximum((index.to(tl.float64) + centre) * scale - centre, 0).to(tl.float32)
    near = tl.minimum(place.to(tl.int64), inputs - 1)
    step = ((near < inputs - 1) & (scale != 1)).to(tl.int64)
    return near, step, tl.minimum(place - near.to(tl.float32), 1)


@triton.jit
def read_scores(
    located: tl.tuple, shift: tl.tensor, mask: tl.tensor, AXES: tl.constexpr
) -> tl.tensor:
    """Return float32 scores, `shift` elements past channel 0. Outside the mask they are -inf."""
    pointers = located[0] + shift
    if AXES == 0:
        score = tl.load(pointers, mask, other=float("-inf")).to(tl.float32)
    else:
        steps, shares = located[1], located[2]
        score = _bilinear(pointers, steps, shares, mask)
        if AXES == 3:
            score = _mix(score, _bilinear(pointers + steps[0], steps, shares, mask), shares[0])
        score = tl.where(mask, score, float("-inf"))
    return score


@triton.jit
def _bilinear(pointers: tl.tensor, steps: tl.tuple, shares: tl.tuple, mask: tl.tensor) -> tl.tensor:
    upper = _linear(pointers, steps[2], shares[2], mask)
    return _mix(upper, _linear(pointers + steps[1], steps[2], shares[2], mask), shares[1])


@triton.jit
def _linear(pointers: tl.tensor, step: tl.tensor, share: tl.tensor, mask: tl.tensor) -> tl.tensor:
    near, far = tl.load(pointers, mask, other=0), tl.load(pointers + step, mask, other=0)
    return _mix(near.to(tl.float32), far.to(tl.float32), share)


@triton.jit
def _mix(near: tl.tensor, far: tl.tensor, share: tl.tensor) -> tl.tensor:
    return (1 - share) * near + share * far


@triton.jit
def rows_to_read(truth: tl.tensor, inside: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Skip the rows that are ignored. In planes, such a mask would rule out wide loads."""
    if TILE.lanes > 1:
        inside = truth >= 0
    return inside


@triton.jit
def read_classes(
    located: tl.tuple,
    start: tl.tensor,
    class_stride: tl.tensor,
    wanted: tl.tensor,
    CLASSES: tl.constexpr,
    AXES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return the scores of the classes from `start`, one a lane, and which lanes hold one."""
    label = start + tl.arange(0, TILE.lanes)[None, :]
    if CLASSES % TILE.lanes != 0:
        wanted = wanted & (label < CLASSES)
    # Stepping the pointers from one class to the next would lose the wide loads.
    return read_scores(located, label.to(tl.int64) * class_stride, wanted, AXES), wanted


@triton.jit
def larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def best_of_lanes(best: tl.tensor, start_of_best: tl.tensor, CLASSES: tl.constexpr) -> tl.tuple:
    """Return the best of the lanes' best scores, and its first class or NAN."""
    is_nan = best != best
    top = tl.max(tl.where(is_nan, float("-inf"), best), 1, keep_dims=True)
    label = start_of_best + tl.arange(0, best.shape[1])[None, :]
    label = tl.where(is_nan, NAN, tl.where(best == top, label, CLASSES - 1))
    return top, tl.min(label, 1, keep_dims=True)


@triton.jit
def is_outside_unit(score: tl.tensor) -> tl.tensor:
    return (score < UNIT_LOW) | (score > UNIT_HIGH)

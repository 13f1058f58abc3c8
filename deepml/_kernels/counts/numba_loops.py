"""The compiled loops of the CPU kernel, after two LLVM intrinsics for what numba lacks."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from deepml._batch.tally import (
    BAD,
    BAD_PREDS,
    BAD_TARGETS,
    FLAGS,
    NAN,
    NAN_SCORES,
    OUTSIDE_UNIT,
    TARGET_HIGH,
    TARGET_LOW,
    VOID,
)
from deepml._kernels import jit
from deepml._kernels.jit import Array

WINDOW = 32
_INT32 = ir.IntType(32)


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """Prefetch the memory at an address. Any address is safe."""

    def emit(context: Any, code: Any, signature: Any, arguments: Any) -> None:
        pointer = code.inttoptr(arguments[0], ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        fetch = code.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        code.call(fetch, [pointer, _INT32(0), _INT32(2), _INT32(1)])  # To read, into L2, as data.

    return numba.void(numba.intp), emit


@intrinsic
def _argmax_in_window(_: Any, address: Any, classes: Any, mask: Any, infinity: Any) -> Any:
    """Return the argmax of the scores at `address`, or NAN, from one load of WINDOW scores."""
    lane = ir.IntType(mask.bitwidth)
    vector = ir.VectorType(lane, WINDOW)

    def emit(context: Any, code: Any, signature: Any, arguments: Any) -> Any:
        def everywhere(value: Any) -> Any:
            in_first_lane = code.insert_element(vector(None), value, _INT32(0))
            return code.shuffle_vector(
                in_first_lane, vector(None), ir.VectorType(_INT32, WINDOW)(0)
            )

        address, classes, mask, infinity = arguments
        bits = code.load(code.inttoptr(address, vector.as_pointer()), align=1)
        # The keys of the other loops.
        magnitudes = code.and_(bits, everywhere(mask))
        negative = code.icmp_signed("<=", bits, everywhere(code.or_(infinity, code.not_(mask))))
        keys = code.select(negative, code.sub(vector(None), magnitudes), magnitudes)
        in_row = code.icmp_signed("<", vector(list(range(WINDOW))), everywhere(classes))
        keys = code.select(in_row, keys, everywhere(code.neg(mask)))

        name, kind = f"llvm.vector.reduce.smax.v{WINDOW}{lane}", ir.FunctionType(lane, [vector])
        best = code.call(cgutils.get_or_insert_function(code.module, kind, name), [keys])
        winners = code.bitcast(code.icmp_signed("==", keys, everywhere(best)), _INT32)
        first = code.cttz(winners, ir.IntType(1)(0))
        return code.select(code.icmp_signed(">", best, infinity), _INT32(NAN), first)

    return numba.int32(numba.intp, mask, mask, mask), emit


# The compiled loops of the CPU kernel.
#
# Scores arrive as the signed integers that share their bits. One ordering then serves float16,
# bfloat16, float32 and float64, and the loops vectorise without fast-math. numba widens all integer
# arithmetic to 64 bits; the casts back keep the vector lanes narrow.
#
# Nothing here checks bounds. A label becomes an index only after `read_labels` has vetted it.
#
# All `count_*` functions take the same arguments, and add the blocks `start` to `stop` to `tally`:
#     preds, target  (N, channels, P); but `count_*rows` take preds as (N, P, classes)
#     keys           the places named below, then binary cuts as (interpretation, channel)
#     options        the places named below, then the ignored labels
#     tally          (1 or N, cells)
#
# numba's disk cache watches only this file, so touch it after changing what it imports.


MAGNITUDE, INFINITY, UNIT_LOW, UNIT_HIGH, CUTS = range(5)
BLOCK, CLASSES, LAYOUT, TOP_K, IGNORED = range(5)
MATRIX, MARGINS, TOTALS = range(3)

# `add_binary_scores` packs two counts of a block into 32 bits.
MAX_BLOCK = 8192
_CACHE_LINE, _AHEAD = 64, 2048  # In bytes.


@jit.bare_part
def _key(bits: Any, mask: Any, infinity: Any) -> Any:
    """Return an integer that sorts as the float does, with -0 equal to 0 and NaN above infinity."""
    narrow = type(bits)
    magnitude = narrow(bits & mask)
    # As integers, the negative numbers are just those up to minus infinity.
    return narrow(-magnitude) if bits <= narrow(infinity | ~mask) else magnitude


@jit.bare_part
def _locate(block: int, pixels: int, size: int) -> tuple[int, int, int]:
    blocks = (pixels + size - 1) // size
    low = block % blocks * size
    return block // blocks, low, low + size if low + size < pixels else pixels


@jit.bare_part
def _read_usual_labels(values: Array, options: Array, first_void: int, codes: Array) -> bool:
    """Decode labels in one 32-bit pass. Return False if they need `read_labels`' general path."""
    classes, ignored = options[CLASSES], options[IGNORED] if len(options) > IGNORED else BAD
    is_void = len(options) > IGNORED and (ignored < 0 or ignored >= first_void)
    void, code = np.int32(ignored if is_void else BAD), np.int32(VOID if is_void else BAD)
    # Shifted like this, the numbers that fit 32 bits have none of the higher bits set.
    bits = ignored + 2**31
    if len(options) > IGNORED + 1 or bits >> 32 or classes >> 31:
        return False
    for j in range(len(values)):
        if isinstance(values[j], (np.float32, np.float64)):
            return False
        bits |= np.int64(values[j]) + 2**31
        label = np.int32(values[j])
        label_or_bad = label if np.uint32(label) < np.uint32(classes) else np.int32(BAD)
        codes[j] = code if label == void else label_or_bad
    return bool(bits >> 32 == 0)


@jit.bare_part
def read_labels(values: Array, options: Array, first_void: int, codes: Array) -> None:
    """Decode labels into `codes`. An ignored one is VOID if negative or at least `first_void`."""
    if _read_usual_labels(values, options, first_void, codes):
        return
    classes = options[CLASSES]
    for j in range(len(values)):
        value = values[j]
        valid = (value >= 0) & (value < classes)
        label = np.int64(value) if valid else 0
        codes[j] = label if valid & (label == value) else BAD
    for at in range(IGNORED, len(options)):
        ignored = options[at]
        if ignored < 0 or ignored >= first_void:
            for j in range(len(values)):
                codes[j] = VOID if values[j] == ignored else codes[j]


@jit.bare_part
def _note_end(ends: Array, runs: Any, at: int) -> Any:
    is_end = ends[np.uint64(at)]
    ends[runs] = at
    return np.uint32(runs + is_end)


@jit.bare_part
def _following(values: Array) -> tuple[Any, int]:
    """Return the address just after the values, and their stride, for prefetching."""
    return np.intp(values.ctypes.data) + len(values) * values.strides[0], values.strides[0]


@jit.bare_part
def _add_runs(cells: Array, ends: Array, tally: Array, coming: Any) -> None:
    """Add cells to the tally run by run, since repeated additions to one cell would stall."""
    last, following = len(cells) - 1, cells[1:]
    for j in range(last):
        ends[j] = cells[j] != following[j]
    runs = np.uint32(0)
    for first in range(0, last - 7, 8):
        if coming is not None:  # Memory would idle during this pass.
            _prefetch(coming[0][0] + first * coming[0][1])
            _prefetch(coming[1][0] + first * coming[1][1])
        for j in range(8):
            runs = _note_end(ends, runs, first + j)
    for j in range(last - last % 8, last):
        runs = _note_end(ends, runs, j)
    ends[runs], before = last, -1
    for run in range(np.int64(runs) + 1):
        end = ends[run]
        tally[np.uint32(cells[np.uint32(end)])] += end - before
        before = end


@jit.bare_part
def add_pairs(
    truth: Array, guess: Array, size: int, options: Array, tally: Array, coming: Any = None
) -> None:
    """Tally pairs of codes, overwriting both arrays. `coming` has the addresses to prefetch."""
    classes, layout = np.int32(options[CLASSES]), options[LAYOUT]
    if layout == MATRIX:
        width = np.int32(classes + 1)
        for j in range(size):
            row, column = truth[j], guess[j]
            cell = np.int32(FLAGS + np.int32(row * width) + (classes if column == VOID else column))
            cell = np.int32(BAD_PREDS if column == BAD else NAN_SCORES) if column < VOID else cell
            guess[j] = np.int32(BAD_TARGETS if row == BAD else OUTSIDE_UNIT) if row < 0 else cell
        _add_runs(guess[:size], truth, tally, coming)
        tally[OUTSIDE_UNIT] = 0  # Void went to this flag, which a matrix has no use for.
        return
    right = counted = bad_targets = bad_preds = nan_scores = 0
    for j in range(size):
        valid = truth[j] >= 0
        right += valid & (guess[j] == truth[j])
        counted += valid & (guess[j] >= VOID)
        bad_targets += truth[j] == BAD
        bad_preds += valid & (guess[j] == BAD)
        nan_scores += valid & (guess[j] == NAN)
    tally[BAD_TARGETS] += bad_targets
    tally[BAD_PREDS] += bad_preds
    tally[NAN_SCORES] += nan_scores
    if layout == TOTALS:
        for at in range(FLAGS, FLAGS + 4, 2):
            tally[at] += counted - right
            tally[at + 1] += right
        return
    for j in range(size):
        if truth[j] >= 0 and guess[j] >= VOID:
            tally[FLAGS + truth[j]] += guess[j] == truth[j]
            tally[FLAGS + 2 * classes + truth[j]] += 1
            tally[FLAGS + classes + guess[j]] += guess[j] != VOID


@jit.loop
def count_labels(
    preds: Array, target: Array, keys: Array, options: Array, tally: Array, start: int, stop: int
) -> None:
    """Count predicted labels. The dtype of `keys` is one that holds every label."""
    size, classes = options[BLOCK], options[CLASSES]
    truth, guess = np.empty(size, keys.dtype), np.empty(size, keys.dtype)
    for block in range(start, stop):
        n, low, high = _locate(block, target.shape[2], size)
        labels, guessed = target[n, 0, low:high], preds[n, 0, low:high]
        read_labels(labels, options, np.int64(0), truth)
        read_labels(guessed, options, classes, guess)
        coming = _following(labels), _following(guessed)
        add_pairs(truth, guess, high - low, options, tally[n % len(tally)], coming)


@jit.loop
def count_planes(
    preds: Array, target: Array, keys: Array, options: Array, tally: Array, start: int, stop: int
) -> None:
    """Count scores that lie plane by plane, vectorised over pixels, four classes at a time."""
    size, last, mask, infinity = options[BLOCK], preds.shape[1] - 1, keys[MAGNITUDE], keys[INFINITY]
    truth, guess = np.empty(size, np.int32), np.empty(size, np.int32)
    best = np.empty(size, preds.dtype)
    for block in range(start, stop):
        n, low, high = _locate(block, target.shape[2], size)
        read_labels(target[n, 0, low:high], options, 0, truth)
        for j in range(high - low):
            best[j], guess[j] = -mask, 0
        for c in range(0, last + 1, 4):
            c0, c1, c2, c3 = np.int32(c), np.int32(c + 1), np.int32(c + 2), np.int32(c + 3)
            plane0 = preds[n, c, low:high]
            plane1 = preds[n, c1 if c1 < last else last, low:high]
            plane2 = preds[n, c2 if c2 < last else last, low:high]
            plane3 = preds[n, c3 if c3 < last else last, low:high]
            for j in range(high - low):
                key0, key1 = _key(plane0[j], mask, infinity), _key(plane1[j], mask, infinity)
                key2, key3 = _key(plane2[j], mask, infinity), _key(plane3[j], mask, infinity)
                top = max(max(max(key0, key1), max(key2, key3)), best[j])
                place = c2 if key2 == top else c3
                place = c1 if key1 == top else place
                place = c0 if key0 == top else place
                guess[j] = max(guess[j], np.int32(0) if best[j] == top else place)
                best[j] = top
        for j in range(high - low):
            guess[j] = NAN if best[j] > infinity else guess[j]
        add_pairs(truth, guess, high - low, options, tally[n % len(tally)])


@jit.loop
def count_short_rows(
    preds: Array, target: Array, keys: Array, options: Array, tally: Array, start: int, stop: int
) -> None:
    """Count contiguous scores that lie in rows of at most WINDOW classes."""
    size, (_, pixels, classes) = options[BLOCK], preds.shape
    mask, infinity = keys[MAGNITUDE], keys[INFINITY]
    truth, guess = np.empty(size, np.int32), np.empty(size, np.int32)
    for block in range(start, stop):
        n, low, high = _locate(block, pixels, size)
        read_labels(target[n, 0, low:high], options, 0, truth)
        for j in range(high - low):
            first = (n * pixels + low + j) * classes
            address = np.intp(preds.ctypes.data) + first * preds.itemsize
            _prefetch(address + _AHEAD)
            _prefetch(address + _AHEAD + _CACHE_LINE)
            if first + WINDOW <= preds.size:
                guess[j] = _argmax_in_window(address, classes, mask, infinity)
            else:
                guess[j] = _argmax_of_row(preds[n, low + j], mask, infinity)
        add_pairs(truth, guess, high - low, options, tally[n % len(tally)])


@jit.loop
def count_planes_top_k(
    preds: Array, target: Array, keys: Array, options: Array, tally: Array, start: int, stop: int
) -> None:
    size, top_k, mask, infinity = options[BLOCK], options[TOP_K], keys[MAGNITUDE], keys[INFINITY]
    truth, ahead = np.empty(size, np.int32), np.empty(size, np.int32)
    best, own = np.empty(size, preds.dtype), np.empty(size, preds.dtype)
    for block in range(start, stop):
        n, low, high = _locate(block, target.shape[2], size)
        read_labels(target[n, 0, low:high], options, 0, truth)
        for j in range(high - low):
            best[j] = own[j] = _key(preds[n, max(truth[j], 0), low + j], mask, infinity)
            ahead[j] = 0
        for c in range(preds.shape[1]):
            plane = preds[n, c, low:high]
            for j in range(high - low):
                key = _key(plane[j], mask, infinity)
                ahead[j] += (key > own[j]) | ((key == own[j]) & (np.int32(c) < truth[j]))
                best[j] = max(key, best[j])
        for j in range(high - low):
            ahead[j] = NAN if best[j] > infinity else truth[j] if ahead[j] < top_k else VOID
        add_pairs(truth, ahead, high - low, options, tally[n % len(tally)])


@jit.bare_part
def _argmax_of_row(row: Array, mask: Any, infinity: Any) -> int:
    # Two reductions vectorise; one loop that tracks the index does not.
    best = type(mask)(-mask)
    for c in range(len(row)):
        best = max(best, _key(row[c], mask, infinity))
    if best > infinity:
        return NAN
    bits = type(mask)(-best | ~mask) if best < 0 else best
    compared = mask if best == 0 else type(mask)(-1)
    first = last = np.int32(len(row))
    for c in range(len(row)):
        first = min(first, np.int32(c) if type(mask)(row[c] & compared) == bits else last)
    return int(first)


@jit.bare_part
def _top_k_of_row(row: Array, truth: int, top_k: int, mask: Any, infinity: Any) -> int:
    own = best = _key(row[truth], mask, infinity)
    ahead = np.int32(0)
    for c in range(len(row)):
        key = _key(row[c], mask, infinity)
        ahead, best = np.int32(ahead + np.int32(key > own)), max(best, key)
    if ahead < top_k:  # Only then can the ties with lower classes matter.
        for c in range(truth):
            ahead = np.int32(ahead + np.int32(_key(row[c], mask, infinity) == own))
    return NAN if best > infinity else truth if ahead < top_k else VOID


@jit.loop
def count_rows(
    preds: Array, target: Array, keys: Array, options: Array, tally: Array, start: int, stop: int
) -> None:
    size, top_k, mask, infinity = options[BLOCK], options[TOP_K], keys[MAGNITUDE], keys[INFINITY]
    truth, guess = np.empty(size, np.int32), np.empty(size, np.int32)
    for block in range(start, stop):
        n, low, high = _locate(block, target.shape[2], size)
        read_labels(target[n, 0, low:high], options, 0, truth)
        for j in range(high - low):
            if truth[j] < 0:
                guess[j] = VOID
            elif options[LAYOUT] == TOTALS:
                guess[j] = _top_k_of_row(preds[n, low + j], truth[j], top_k, mask, infinity)
            else:
                guess[j] = _argmax_of_row(preds[n, low + j], mask, infinity)
        add_pairs(truth, guess, high - low, options, tally[n % len(tally)])


@jit.bare_part
def _read_binary(values: Array, options: Array, codes: Array) -> None:
    for j in range(len(values)):
        value = values[j]
        positive = (value > 0) & (2 * value > 1)
        if isinstance(value, (np.float32, np.float64)):
            valid = (value >= TARGET_LOW) & (value <= TARGET_HIGH)
        else:
            valid = (value >= 0) & (value <= 1)
        codes[j] = positive if valid else BAD
    for at in range(IGNORED, len(options)):
        ignored = options[at]
        for j in range(len(values)):
            codes[j] = VOID if values[j] == ignored else codes[j]


@jit.bare_part
def add_binary_scores(
    plane: Array, labels: Array, c: int, keys: Array, options: Array, truth: Array, row: Array
) -> None:
    """Tally at most MAX_BLOCK binary scores of the channel `c`. Overwrites `truth`."""
    channels, mask, infinity = (len(keys) - CUTS) // 2, keys[MAGNITUDE], keys[INFINITY]
    unit_low, unit_high = keys[UNIT_LOW], keys[UNIT_HIGH]
    cut0, cut1 = keys[CUTS + c], keys[CUTS + channels + c]
    _read_binary(labels, options, truth)
    # The low half of a word counts targets of 0, and the high half targets of 1.
    seen = above0 = above1 = faults = outside = np.int32(0)
    for j in range(len(plane)):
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
    for logits in range(2):
        above = above1 if logits else above0
        for side in range(2):
            cell = FLAGS + ((logits * channels + c) * 2 + side) * 3
            row[cell] += ((seen - above) >> (16 * side)) & 0xFFFF
            row[cell + 1] += (above >> (16 * side)) & 0xFFFF


@jit.loop
def count_binary_scores(
    preds: Array, target: Array, keys: Array, options: Array, tally: Array, start: int, stop: int
) -> None:
    truth = np.empty(options[BLOCK], np.int32)
    for block in range(start, stop):
        n, low, high = _locate(block, target.shape[2], options[BLOCK])
        row = tally[n % len(tally)]
        for c in range(preds.shape[1]):
            plane, labels = preds[n, c, low:high], target[n, c, low:high]
            add_binary_scores(plane, labels, c, keys, options, truth, row)


@jit.loop
def count_binary_labels(
    preds: Array, target: Array, keys: Array, options: Array, tally: Array, start: int, stop: int
) -> None:
    size, channels = options[BLOCK], preds.shape[1]
    truth, guess = np.empty(size, np.int32), np.empty(size, np.int32)
    for block in range(start, stop):
        n, low, high = _locate(block, target.shape[2], size)
        row = tally[n % len(tally)]
        for c in range(channels):
            _read_binary(target[n, c, low:high], options, truth)
            read_labels(preds[n, c, low:high], options, 2, guess)
            for side in range(2):
                for column, code in enumerate((0, 1, VOID, BAD)):
                    count = np.int32(0)
                    for j in range(high - low):
                        count = np.int32(count + ((truth[j] == side) & (guess[j] == code)))
                    if code == BAD:
                        row[BAD_PREDS] += count
                    else:
                        row[FLAGS + (c * 2 + side) * 3 + column] += count
                        row[FLAGS + ((channels + c) * 2 + side) * 3 + column] += count
            for j in range(high - low):
                row[BAD_TARGETS] += truth[j] == BAD

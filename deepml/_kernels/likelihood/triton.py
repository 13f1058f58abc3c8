"""The fused GPU kernels for log loss and calibration: one pass of online softmax.

Each program of the first kernel writes a row of sums: the flags, further counts, and then floats.
The second kernel adds those rows to the state in a fixed order, so that runs repeat to the bit.
"""

from collections.abc import Hashable

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepml._batch import tally
from deepml._batch.tensors import Batch
from deepml._kernels import likelihood
from deepml._kernels import rows as scored
from deepml._kernels.fused import reading, tiles
from deepml._kernels.fused.kernel import Kernel
from deepml._kernels.fused.reading import BAD, BAD_TARGETS, FLAGS, NAN_SCORES, OUTSIDE_UNIT

_SCRATCH_BYTES = 2**19
_COMPARISONS_A_TILE = 2**12  # Of entries with bins.
_SUMMED_COLUMNS = 16
# What float32 may lose of one entry's loss or confidence, and of a sum.
_ENTRY_ROUNDING, _SUM_ROUNDING = 1e-6, 1e-5

_EPSILON = tl.constexpr(torch.finfo(torch.float32).eps)
# Infinite logits are ordinary scores of this size. A lane starts from less than any of them.
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max / 2)
_BELOW_ALL = tl.constexpr(-3e38)

_ANY_VALUE = "rows_ptr", "slabs", "lines"


@triton.jit
def _softmax(
    ptrs: tl.tuple,
    class_stride: tl.tensor,
    wanted: tl.tensor,
    CLASSES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return the lowest score, the best, its class, and the others' sum of exp(x - best).

    That sum leaves out the best's own 1, which would round away a confident model's loss.
    """
    best = tl.full([TILE.positions, TILE.lanes], _BELOW_ALL, tl.float32)
    lowest = tl.full(best.shape, _LARGEST, tl.float32)
    start_of_best, rest = tl.zeros(best.shape, tl.int32), tl.zeros(best.shape, tl.float32)
    WHOLE: tl.constexpr = CLASSES // TILE.lanes * TILE.lanes
    for start in tl.range(0, WHOLE, TILE.lanes, loop_unroll_factor=TILE.unroll):
        score = _finite(reading.read_classes(ptrs, start, class_stride, wanted, WHOLE, 0, TILE)[0])
        lowest = tl.minimum(lowest, score)
        best, start_of_best, rest = _softmax_step(best, start_of_best, rest, score, start)
    if WHOLE < CLASSES:  # Only this last step pays for lanes that hold no class.
        last, is_class = reading.read_classes(ptrs, WHOLE, class_stride, wanted, CLASSES, 0, TILE)
        lowest = tl.minimum(lowest, tl.where(is_class, last, _LARGEST))
        last = tl.where(is_class, _finite(last), float("-inf"))
        best, start_of_best, rest = _softmax_step(best, start_of_best, rest, last, WHOLE)

    top, guess = reading.best_of_lanes(best, start_of_best, CLASSES)
    lane = tl.arange(0, TILE.lanes)[None, :]
    is_top = lane == tl.min(tl.where(best == top, lane, TILE.lanes), 1, keep_dims=True)
    rest = tl.sum(tl.where(is_top, rest, (rest + 1) * _exp(best - top)), 1, keep_dims=True)
    return tl.min(lowest, 1, keep_dims=True), top, guess, rest


@triton.jit
def _softmax_step(
    best: tl.tensor, start_of_best: tl.tensor, rest: tl.tensor, score: tl.tensor, start: tl.tensor
) -> tl.tuple:
    """Take one more score into each lane, with one exponential. A NaN makes the rest NaN."""
    ratio, is_better = _exp(-tl.abs(score - best)), score > best
    rest = tl.fma(rest, tl.where(is_better, ratio, 1.0), ratio)
    return reading.larger(best, score), tl.where(is_better, start, start_of_best), rest


@triton.jit
def _exp(value: tl.tensor) -> tl.tensor:
    """Return exp by exp2. `tl.exp` takes three more instructions, for results below 1e-38."""
    return tl.exp2(value * 1.4426950408889634)


@triton.jit
def _finite(score: tl.tensor) -> tl.tensor:
    below = tl.minimum(score, _LARGEST, propagate_nan=tl.PropagateNan.ALL)
    return reading.larger(below, -_LARGEST)


@triton.jit
def _log1p(value: tl.tensor) -> tl.tensor:
    """Return log(1 + value). The second factor undoes the rounding of the sum."""
    total = 1 + value
    return tl.where(total == 1, value, tl.log(total) * (value / (total - 1)))


@triton.jit(do_not_specialize=_ANY_VALUE)
def sum_tiles(
    scores_ptr: tl.tensor, target_ptr: tl.tensor, rows_ptr: tl.tensor,
    slabs: tl.tensor, lines: tl.tensor, columns: tl.tensor, score_strides: tl.tuple,
    target_strides: tl.tuple,
    CLASSES: tl.constexpr, VOIDS: tl.constexpr, FROM_LOGITS: tl.constexpr, INFINITY: tl.constexpr,
    BINS: tl.constexpr, PADDED_BINS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Write this program's row of sums: for calibration if it has BINS, and else for log loss.

    CLASSES is 1 for a binary task. INFINITY is the logit that an infinite one stands for in a loss.
    """
    group = tl.program_id(0).to(tl.int64)
    scores_ptr += group * score_strides[0]
    target_ptr += group * target_strides[0]
    entries = tl.zeros([TILE.positions, 1], tl.int32)
    bad_targets, nans, outside = (
        tl.zeros_like(entries),
        tl.zeros_like(entries),
        tl.zeros_like(entries),
    )
    if BINS > 0:
        as_chances, as_logits = _empty_bins(PADDED_BINS), _empty_bins(PADDED_BINS)
    else:
        as_chances, as_logits = (
            tl.zeros(entries.shape, tl.float64),
            tl.zeros(entries.shape, tl.float64),
        )

    tile = tl.program_id(1)
    while tile < reading.tile_count(slabs, lines, columns, TILE):
        # 1. Read the entries.
        place, inside = reading.locate(tile, lines, columns, TILE)
        targets = target_ptr + reading.offset(place, target_strides)
        ptrs = reading.find_scores(scores_ptr, place, score_strides, None, 0)
        if CLASSES == 1:
            truth = reading.read_targets(targets, inside, 2, VOIDS, True)
            top = reading.read_scores(ptrs, 0, inside, 0)
            lowest, is_nan, is_right = top, top != top, truth == 1
            rest = _exp(-top)
        else:
            truth = reading.read_targets(targets, inside, CLASSES, VOIDS, False)
            wanted = reading.rows_to_read(truth, inside, TILE)
            lowest, top, guess, rest = _softmax(ptrs, score_strides[4], wanted, CLASSES, TILE)
            is_nan, is_right = rest != rest, guess == truth

        # 2. Count the flags.
        counted = truth >= 0
        is_outside = reading.is_outside_unit(lowest) | reading.is_outside_unit(top)
        entries += counted.to(tl.int32)
        bad_targets += (truth == BAD).to(tl.int32)
        nans += (counted & is_nan).to(tl.int32)
        outside += (counted & ~is_nan & is_outside).to(tl.int32)

        # 3. Sum the entries, read as probabilities and as logits.
        if BINS > 0:
            counted = counted & ~is_nan
            if FROM_LOGITS is None or not FROM_LOGITS:
                as_chances = _binned(as_chances, top, is_right, counted, BINS)
            if FROM_LOGITS is None or FROM_LOGITS:
                chance = tl.div_rn(tl.full(rest.shape, 1, tl.float32), 1 + rest)
                as_logits = _binned(as_logits, chance, is_right, counted, BINS)
        else:
            if CLASSES == 1:
                of_chance, of_logit = _binary_losses(top, is_right)
            else:
                shift = tl.maximum(truth, 0).to(tl.int64) * score_strides[4]
                own = reading.read_scores(ptrs, shift, counted, 0)
                of_chance, of_logit = _losses(own, top, rest, INFINITY)
            as_chances += tl.where(counted, of_chance, 0).to(tl.float64)
            as_logits += tl.where(counted, of_logit, 0).to(tl.float64)
        tile += tl.num_programs(1)

    # 4. Write the row.
    WIDTH: tl.constexpr = FLAGS + (6 * BINS if BINS > 0 else 3)
    rows_ptr += (group * tl.num_programs(1) + tl.program_id(1)) * WIDTH
    flag = tl.arange(0, FLAGS)
    flags = tl.where(flag == BAD_TARGETS, tl.sum(bad_targets), 0)
    flags += tl.where(flag == NAN_SCORES, tl.sum(nans), 0)
    flags += tl.where(flag == OUTSIDE_UNIT, tl.sum(outside), 0)
    tl.store(rows_ptr + flag, flags.to(tl.float64))
    rows_ptr += FLAGS
    if BINS > 0:
        if FROM_LOGITS is not None:
            as_chances = as_logits if FROM_LOGITS else as_chances
            as_logits = as_chances
        _write_bins(rows_ptr, as_chances, 0, BINS)
        _write_bins(rows_ptr, as_logits, 1, BINS)
    else:
        tl.store(rows_ptr, tl.sum(entries).to(tl.float64))
        tl.store(rows_ptr + 1, tl.sum(as_chances))
        tl.store(rows_ptr + 2, tl.sum(as_logits))


@triton.jit
def _clipped(chance: tl.tensor) -> tl.tensor:
    below = tl.minimum(chance, 1 - _EPSILON, propagate_nan=tl.PropagateNan.ALL)
    return reading.larger(below, _EPSILON)


@triton.jit
def _binary_losses(score: tl.tensor, is_true: tl.tensor) -> tl.tuple:
    chance, logit = _clipped(score), tl.where(is_true, score, -score)
    of_chance = -tl.where(is_true, tl.log(chance), _log1p(-chance))
    return of_chance, reading.larger(-logit, 0.0) + _log1p(_exp(-tl.abs(logit)))


@triton.jit
def _losses(own: tl.tensor, top: tl.tensor, rest: tl.tensor, INFINITY: tl.constexpr) -> tl.tuple:
    huge = tl.full(own.shape, INFINITY, tl.float64)
    wide_top = tl.where(top >= _LARGEST, huge, top.to(tl.float64))
    gap = wide_top - tl.where(own >= _LARGEST, huge, own.to(tl.float64))
    return -tl.log(_clipped(own)), gap + _log1p(rest)


@triton.jit
def _empty_bins(PADDED_BINS: tl.constexpr) -> tl.tuple:
    """Return each bin's wrong entries, its right ones, and their summed confidence."""
    counts = tl.zeros([PADDED_BINS], tl.int32)
    return counts, counts, tl.zeros([PADDED_BINS], tl.float64)


@triton.jit
def _binned(
    sums: tl.tuple,
    confidence: tl.tensor,
    is_right: tl.tensor,
    counted: tl.tensor,
    BINS: tl.constexpr,
) -> tl.tuple:
    """Return the sums with these entries added. A bin holds its upper edge."""
    index = tl.arange(0, sums[0].shape[0])[None, :]
    low = (index.to(tl.float64) / BINS).to(tl.float32)
    high = ((index + 1).to(tl.float64) / BINS).to(tl.float32)
    confidence = tl.minimum(tl.maximum(confidence, 0.0), 1.0)
    is_in = counted & ((confidence > low) | (index == 0)) & (confidence <= high)
    return (
        sums[0] + tl.sum((is_in & ~is_right).to(tl.int32), 0),
        sums[1] + tl.sum((is_in & is_right).to(tl.int32), 0),
        sums[2] + tl.sum(tl.where(is_in, confidence, 0.0), 0).to(tl.float64),
    )


@triton.jit
def _write_bins(
    row_ptr: tl.tensor, sums: tl.tuple, LOGITS: tl.constexpr, BINS: tl.constexpr
) -> None:
    index = tl.arange(0, sums[0].shape[0])
    cell = LOGITS * BINS + index
    tl.store(row_ptr + 2 * cell, sums[0].to(tl.float64), index < BINS)
    tl.store(row_ptr + 2 * cell + 1, sums[1].to(tl.float64), index < BINS)
    tl.store(row_ptr + 4 * BINS + cell, sums[2], index < BINS)


@triton.jit(do_not_specialize=("rows_ptr", "counts_ptr", "sums_ptr", "rows"))
def add_rows(
    rows_ptr: tl.tensor, counts_ptr: tl.tensor, sums_ptr: tl.tensor, rows: tl.tensor,
    COUNTS: tl.constexpr, SUMS: tl.constexpr, LABELS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Add each group's rows to the state. A group is one of several LABELS, or else a sample."""
    WIDTH: tl.constexpr = FLAGS + COUNTS + SUMS
    group, column = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS),
    )
    rows_ptr += group * rows * WIDTH
    totals, row = tl.zeros([ROWS, COLUMNS], tl.float64), tl.arange(0, ROWS)[:, None]
    first = tl.program_id(0) * 0
    while first < rows:
        mask = (first + row < rows) & (column < WIDTH)[None, :]
        totals += tl.load(rows_ptr + (first + row) * WIDTH + column[None, :], mask, other=0)
        first += ROWS
    total = tl.sum(totals, 0)

    if LABELS > 1:
        cell = tl.where(
            column < FLAGS, column, FLAGS + _of_label(column - FLAGS, group, COUNTS, LABELS)
        )
        place = _of_label(column - FLAGS - COUNTS, group, SUMS, LABELS)
    else:
        cell, place = group * (FLAGS + COUNTS) + column, group * SUMS + column - FLAGS - COUNTS
    is_count = column < FLAGS + COUNTS
    tl.atomic_add(counts_ptr + cell, total.to(tl.int64), is_count, sem="relaxed")
    tl.atomic_add(sums_ptr + place, total, ~is_count & (column < WIDTH), sem="relaxed")


@triton.jit
def _of_label(
    index: tl.tensor, label: tl.tensor, SIZE: tl.constexpr, LABELS: tl.constexpr
) -> tl.tensor:
    """Turn an index into (interpretation, cell) into one into (interpretation, label, cell)."""
    return (index // (SIZE // 2) * LABELS + label) * (SIZE // 2) + index % (SIZE // 2)


class Launcher:
    """Adds a batch to the two states of a log loss or a calibration, or to each sample's."""

    def __init__(self, batch: Batch, grid: tiles.Grid, bins: int, by_sample: bool) -> None:
        plan, preds = batch.plan, batch.raw_preds
        classes, labels = 1 if plan.binary else plan.classes, plan.target_shape[1] if bins else 1
        counts, sums = (4 * bins, 2 * bins) if bins else (1, 2)
        width, padded_bins = tally.FLAGS + counts + sums, tiles.power_of_2(max(1, bins))
        tile = tiles.for_classes(grid, classes)
        tile = tiles.narrowed(grid, tile, min(512, _COMPARISONS_A_TILE // padded_bins))
        programs = tiles.programs(
            grid, tile, preds.device, grid.groups, _SCRATCH_BYTES // (8 * width)
        )
        self._first = Kernel(
            sum_tiles,
            (grid.groups, programs),
            grid[1:],
            CLASSES=classes,
            VOIDS=plan.settings.ignore,
            FROM_LOGITS=plan.settings.from_logits if bins else None,
            INFINITY=torch.finfo(likelihood.working_dtype(classes, preds)).max / 2,
            BINS=bins,
            PADDED_BINS=padded_bins,
            TILE=tile,
        )
        groups = grid.groups if by_sample or labels > 1 else 1
        rows = grid.groups * programs // groups
        self._second = Kernel(
            add_rows,
            (groups, triton.cdiv(width, _SUMMED_COLUMNS)),
            (rows,),
            COUNTS=counts,
            SUMS=sums,
            LABELS=labels,
            ROWS=4 if rows <= 4 else 256,
            COLUMNS=_SUMMED_COLUMNS,
        )
        self._scratch, self._bins, self._by_sample = groups * rows * width, bins, by_sample
        self._sizes = tally.FLAGS + labels * counts, labels * sums
        self.name = f"{self._first.name} for {preds.dtype} and {batch.raw_target.dtype}"

    def compile(self, batch: Batch) -> Hashable:
        device, wide = batch.raw_preds.device, torch.float64
        first = self._first.compile(device, batch.raw_preds, batch.raw_target, wide)
        return first, self._second.compile(device, wide, torch.int64, wide), self._by_sample

    def __call__(self, preds: Tensor, target: Tensor, counts: Tensor, sums: Tensor) -> None:
        rows = sums.new_empty(self._scratch)
        self._first(preds, target, rows)
        self._second(rows, counts, sums)

    def trial(self, batch: Batch) -> list[Tensor]:
        rows, zeros = batch.plan.preds_shape[0] if self._by_sample else 1, batch.raw_preds.new_zeros
        counts = zeros(rows, self._sizes[0], dtype=torch.int64)
        sums = zeros(rows, self._sizes[1], dtype=torch.float64)
        self(batch.raw_preds, batch.raw_target, counts, sums)
        return [counts, sums]

    def agrees(self, batch: Batch, result: list[Tensor]) -> bool:
        counts, sums = result
        if self._bins:
            return _calibration_agrees(batch, self._bins, counts[0], sums[0])
        flags, expected = likelihood.portable_by_sample(batch, "log")
        expected = expected if self._by_sample else expected.sum(0, keepdim=True)
        entries = expected[:, 2:]
        slack = _SUM_ROUNDING * expected[:, :2].abs() + _ENTRY_ROUNDING * entries
        are_close = (sums - expected[:, :2]).abs() <= slack
        are_close |= sums.isclose(expected[:, :2], equal_nan=True)
        same_flags = counts[:, : tally.FLAGS].sum(0).equal(flags)
        return (
            same_flags and counts[:, tally.FLAGS :].equal(entries.long()) and bool(are_close.all())
        )


def _calibration_agrees(batch: Batch, bins: int, counts: Tensor, sums: Tensor) -> bool:
    expected_counts, expected_sums = likelihood.count_bins(batch, bins)
    if not counts[: tally.FLAGS].equal(expected_counts[: tally.FLAGS]):
        return False
    # An entry that changes its bin leaves one cell and enters another.
    moved = int((counts - expected_counts).abs().sum())
    near = _entries_near_an_edge(batch, bins) if moved else 0
    entries = expected_counts[tally.FLAGS :].view(-1, 2).sum(1)
    slack = _SUM_ROUNDING * expected_sums.flatten() + _ENTRY_ROUNDING * entries + near
    return moved <= 4 * near and bool(((sums - expected_sums.flatten()).abs() <= slack).all())


def _entries_near_an_edge(batch: Batch, bins: int) -> int:
    """Count the logits whose bin the rounding of their softmax could change."""
    near = 0
    for _, pieces in batch.strips(scored.pixels_per_strip(batch)):
        for piece in pieces:
            place = bins * likelihood.binned(batch.plan, scored.read_rows(piece)[1], bins, True)[2]
            is_inner = (place > 0.5) & (place < bins - 0.5)
            near += int((is_inner & ((place - place.round()).abs() < _ENTRY_ROUNDING * bins)).sum())
    return near

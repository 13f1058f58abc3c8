"""The fused GPU kernels for counts: one read of the scores fills the tally.

Each program sums what it can over its tiles, and then adds to the tally atomically. Integers may be
added in any order, so the result is always the same.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from deepml._batch import tally
from deepml._batch.tensors import Batch
from deepml._batch.upsampled import UpsampledBatch
from deepml._kernels import decode
from deepml._kernels.counts import portable, strips
from deepml._kernels.fused import reading, tiles
from deepml._kernels.fused.kernel import Kernel
from deepml._kernels.fused.reading import (
    BAD,
    BAD_PREDS,
    BAD_TARGETS,
    FLAGS,
    NAN,
    NAN_SCORES,
    OUTSIDE_UNIT,
    VOID,
)

# A program keeps a histogram of its own if the tally has fewer cells than this.
_MOST_BINS = 512
# Resized scores may differ by this share of the largest one, from the order of their roundings.
_ROUNDING = 2**-20

# A binary entry's code is a sum of these bits, or _FAULT plus its flag, or _UNCOUNTED.
_AS_PROBABILITY, _AS_LOGIT, _TRUE, _OUTSIDE, _VOID_PREDICTED = (
    tl.constexpr(2**n) for n in range(5)
)
_FAULT, _UNCOUNTED, _CODES = tl.constexpr(24), tl.constexpr(31), tl.constexpr(32)

_ANY_VALUE = "cells_ptr totals_ptr wants_cells wants_totals group_stride slabs lines".split()  # noqa: SIM905


@triton.jit(do_not_specialize=_ANY_VALUE)
def count_classes(
    scores_ptr: tl.tensor, target_ptr: tl.tensor, cells_ptr: tl.tensor, totals_ptr: tl.tensor,
    wants_cells: tl.tensor, wants_totals: tl.tensor, group_stride: tl.tensor,
    slabs: tl.tensor, lines: tl.tensor, columns: tl.tensor, score_strides: tl.tuple,
    target_strides: tl.tuple, resizing: tl.tuple,
    CLASSES: tl.constexpr, VOIDS: tl.constexpr, LAYOUT: tl.constexpr, TOP_K: tl.constexpr,
    BINS: tl.constexpr, AXES: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Add a multiclass batch to a tally in LAYOUT, to one in the layout "totals", or to both."""
    group = tl.program_id(0).to(tl.int64)
    scores_ptr += group * score_strides[0]
    target_ptr += group * target_strides[0]
    cells_ptr += group * group_stride
    right, wrong = tl.zeros([TILE.positions, 1], tl.int32), tl.zeros([TILE.positions, 1], tl.int32)
    bad_targets, bad_preds = tl.zeros_like(right), tl.zeros_like(right)
    if BINS > 0:
        histogram = tl.zeros([BINS], tl.int32)

    tile = tl.program_id(1)
    while tile < reading.tile_count(slabs, lines, columns, TILE):  # The interpreter needs `while`.
        # 1. Read the targets, and find the predictions.
        place, inside = reading.locate(tile, lines, columns, TILE)
        targets = target_ptr + reading.offset(place, target_strides)
        truth = reading.read_targets(targets, inside, CLASSES, VOIDS, False)
        located = reading.find_scores(scores_ptr, place, score_strides, resizing, AXES)
        if scores_ptr.dtype.element_ty.is_floating():
            wanted = reading.rows_to_read(truth, inside, TILE)
            guess = _predict(located, score_strides[4], wanted, truth, CLASSES, TOP_K, AXES, TILE)
        else:
            guess = reading.read_labels(located[0], inside, CLASSES, VOIDS)

        # 2. Count the outcomes.
        counted = (truth >= 0) & (guess >= VOID)
        is_hit = counted & (guess == truth)
        right += is_hit.to(tl.int32)
        wrong += (counted & ~is_hit).to(tl.int32)
        bad_targets += (truth == BAD).to(tl.int32)
        bad_preds += ((truth >= 0) & (guess < VOID)).to(tl.int32)

        # 3. Count each entry in its cells.
        if LAYOUT == "matrix":
            cell = truth * (CLASSES + 1) + tl.where(guess == VOID, CLASSES, guess)
            if BINS > 0:
                histogram += tl.histogram(tl.ravel(tl.where(counted, cell, BINS - 1)), BINS)
            else:
                _add_runs(cells_ptr + FLAGS, cell, counted, is_hit)
        if LAYOUT == "margins":
            _add_runs(cells_ptr + FLAGS, truth, is_hit, is_hit)
            _add_runs(cells_ptr + FLAGS + CLASSES, guess, counted & (guess >= 0), is_hit)
            _add_runs(cells_ptr + FLAGS + 2 * CLASSES, truth, counted, is_hit)
        tile += tl.num_programs(1)

    # 4. Add what this program has summed.
    if BINS > 0:
        index = tl.arange(0, BINS)
        _add(cells_ptr + FLAGS + index, histogram, index < BINS - 1)
    flag = NAN_SCORES if scores_ptr.dtype.element_ty.is_floating() else BAD_PREDS
    at = tl.arange(0, 2 * FLAGS)
    totals = tl.where(
        at == BAD_TARGETS, tl.sum(bad_targets), tl.where(at == flag, tl.sum(bad_preds), 0)
    )
    totals = tl.where(at < FLAGS, totals, tl.where(at % 2 == 0, tl.sum(wrong), tl.sum(right)))
    _add(cells_ptr + at, totals, (at < FLAGS) & (wants_cells != 0))
    _add(totals_ptr + group * group_stride + at, totals, wants_totals != 0)


@triton.jit
def _predict(
    located: tl.tuple, class_stride: tl.tensor, wanted: tl.tensor, truth: tl.tensor,
    CLASSES: tl.constexpr, TOP_K: tl.constexpr, AXES: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the first best class, or NAN. With TOP_K, the truth if it is that good, else VOID."""
    best = tl.full([TILE.positions, TILE.lanes], float("-inf"), tl.float32)
    start_of_best, ahead = tl.zeros(best.shape, tl.int32), tl.zeros(best.shape, tl.int32)
    if TOP_K > 1:
        shift = tl.maximum(truth, 0).to(tl.int64) * class_stride
        own = reading.read_scores(located, shift, wanted, AXES)
    for start in tl.range(0, CLASSES, TILE.lanes, loop_unroll_factor=TILE.unroll):
        score, _ = reading.read_classes(located, start, class_stride, wanted, CLASSES, AXES, TILE)
        if TOP_K > 1:
            is_earlier = start + tl.arange(0, TILE.lanes)[None, :] < truth
            ahead += ((score > own) | ((score == own) & is_earlier)).to(tl.int32)
        else:
            start_of_best = tl.where(score > best, start, start_of_best)
        best = reading.larger(best, score)
    _, guess = reading.best_of_lanes(best, start_of_best, CLASSES)
    if TOP_K > 1:
        is_among_best = tl.sum(ahead, 1, keep_dims=True) < TOP_K
        guess = tl.where(guess == NAN, NAN, tl.where(is_among_best, tl.maximum(truth, 0), VOID))
    return guess


@triton.jit
def _add(pointers: tl.tensor, counts: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_add(pointers, counts.to(tl.int64), mask & (counts > 0), sem="relaxed")


@triton.jit
def _add_runs(cells_ptr: tl.tensor, cell: tl.tensor, counted: tl.tensor, is_hit: tl.tensor) -> None:
    """Add 1 to each counted entry's cell.

    Neighbours mostly share a cell, where their atomic adds would queue up. So each run of them adds
    one cell at once, that of a hit if it has any, and the other entries add for themselves.
    """
    RUN: tl.constexpr = 32 if cell.shape[0] > 32 else cell.shape[0]
    runs = tl.reshape(tl.where(counted, cell, -1), [cell.shape[0] // RUN, RUN])
    preferred = tl.where(tl.reshape(is_hit, runs.shape), runs + 2**30, runs)
    common = tl.maximum(tl.max(preferred, 1, keep_dims=True), 0) % 2**30
    _add(cells_ptr + common, tl.sum((runs == common).to(tl.int32), 1, keep_dims=True), True)
    _add(cells_ptr + runs, tl.full(runs.shape, 1, tl.int32), (runs >= 0) & (runs != common))


@triton.jit(do_not_specialize=_ANY_VALUE)
def count_binary(
    scores_ptr: tl.tensor, target_ptr: tl.tensor, cells_ptr: tl.tensor, totals_ptr: tl.tensor,
    wants_cells: tl.tensor, wants_totals: tl.tensor, cuts: tl.tensor, group_stride: tl.tensor,
    slabs: tl.tensor, lines: tl.tensor, columns: tl.tensor, score_strides: tl.tuple,
    target_strides: tl.tuple, resizing: tl.tuple,
    CHANNELS: tl.constexpr, VOIDS: tl.constexpr, CUTS_BY_LABEL: tl.constexpr,
    AXES: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Add a binary or multilabel batch to its tally, to one in the layout "totals", or to both.

    A program takes one channel a lane. `cuts` holds the cut for probabilities and that for logits,
    or points to those of each label.
    """
    BLOCKS: tl.constexpr = (CHANNELS - 1) // TILE.lanes + 1
    group, first = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * TILE.lanes
    lane = tl.arange(0, TILE.lanes)[None, :]
    channel = (first + lane).to(tl.int64)
    scores_ptr += group * score_strides[0]
    target_ptr += group * target_strides[0]
    if CUTS_BY_LABEL:
        probability_cut = tl.load(cuts + channel, channel < CHANNELS)
        logit_cut = tl.load(cuts + CHANNELS + channel, channel < CHANNELS)
    else:
        probability_cut, logit_cut = cuts[0], cuts[1]
    histogram = tl.zeros([TILE.lanes * _CODES], tl.int32)

    # 1. Count each channel's codes.
    tile = tl.program_id(1)
    while tile < reading.tile_count(slabs, lines, columns, TILE):
        place, inside = reading.locate(tile, lines, columns, TILE)
        if CHANNELS % TILE.lanes != 0:
            inside = inside & (channel < CHANNELS)
        targets = target_ptr + reading.offset(place, target_strides) + channel * target_strides[4]
        truth = reading.read_targets(targets, inside, 2, VOIDS, True)
        located = reading.find_scores(scores_ptr, place, score_strides, resizing, AXES)
        if scores_ptr.dtype.element_ty.is_floating():
            score = reading.read_scores(located, channel * score_strides[4], inside, AXES)
            code = truth * _TRUE + tl.where(score > probability_cut, _AS_PROBABILITY, 0)
            code += tl.where(score > logit_cut, _AS_LOGIT, 0)
            code += tl.where(reading.is_outside_unit(score), _OUTSIDE, 0)
            code = tl.where(score != score, _FAULT + NAN_SCORES, code)
        else:
            guess = reading.read_labels(located[0] + channel * score_strides[4], inside, 2, VOIDS)
            code = tl.where(guess == VOID, _VOID_PREDICTED, guess * (_AS_PROBABILITY + _AS_LOGIT))
            code = tl.where(guess == BAD, _FAULT + BAD_PREDS, truth * _TRUE + code)
        code = tl.where(truth >= 0, code, tl.where(truth == BAD, _FAULT + BAD_TARGETS, _UNCOUNTED))
        bins = tl.reshape(lane * _CODES + code, [TILE.positions * TILE.lanes], can_reorder=True)
        histogram += tl.histogram(bins, TILE.lanes * _CODES)
        tile += tl.num_programs(1)

    # 2. Add each code's count to the cells that it stands for.
    cells_ptr += group * group_stride
    totals_ptr += group * group_stride
    index = tl.arange(0, TILE.lanes * _CODES)
    label, key = first + index // _CODES, index % _CODES
    is_counted, side = key < _FAULT, key // _TRUE % 2
    flag = tl.where(is_counted, OUTSIDE_UNIT, key - _FAULT)
    is_flagged = tl.where(is_counted, (key & _OUTSIDE) != 0, key != _UNCOUNTED)
    _add(cells_ptr + flag, histogram, is_flagged & (wants_cells != 0))
    _add(totals_ptr + flag, histogram, is_flagged & (wants_totals != 0))
    for logits in tl.static_range(2):
        predicted = tl.where((key & _VOID_PREDICTED) != 0, 2, (key >> logits) % 2)
        cell = ((logits * CHANNELS + label) * 2 + side) * 3 + predicted
        _add(cells_ptr + FLAGS + cell, histogram, is_counted & (wants_cells != 0))
        outcome = 2 * logits + (predicted == side).to(tl.int32)
        _add(totals_ptr + FLAGS + outcome, histogram, is_counted & (wants_totals != 0))


class Launcher:
    """Adds a batch to `out`, in the plan's form, and to `totals`. Either may be None."""

    def __init__(self, batch: Batch | UpsampledBatch, grid: tiles.Grid) -> None:
        plan, preds = batch.plan, batch.raw_preds
        settings, channels = plan.settings, plan.preds_shape[1]
        self._plan, self._has_cells = plan, plan.form.layout != "totals"
        self._cuts: tuple[Any, ...] | None = ()  # None if they are looked up for each launch.
        constants: dict[str, Any]
        if plan.binary:
            function, tile = count_binary, tiles.for_channels(grid, channels)
            groups = grid.groups * triton.cdiv(channels, tile.lanes)
            by_label = len(settings.thresholds) > 1
            constants = {"CHANNELS": channels, "VOIDS": settings.ignore, "CUTS_BY_LABEL": by_label}
            cuts = np.array(decode.listed_cuts(settings), np.float32)[:, 0]
            self._cuts = None if by_label else (tuple(cuts.tolist()),)
        else:
            function, tile, groups = count_classes, tiles.for_classes(grid, channels), grid.groups
            if isinstance(batch, UpsampledBatch):
                tile = tiles.narrowed(grid, tile, tiles.TILE_SCORES // 4 // tile.lanes or 1)
            # A histogram could count an entry once for each thread that holds it.
            has_histogram = plan.form.size < _MOST_BINS and tile.positions >= tiles.THREADS
            bins = max(32, tiles.power_of_2(plan.form.size + 1))
            constants = {
                "CLASSES": plan.classes,
                "VOIDS": settings.ignore,
                "LAYOUT": plan.form.layout,
                "TOP_K": min(settings.top_k, channels),
                "BINS": bins if has_histogram and plan.form.layout == "matrix" else 0,
            }
        group_stride = tally.FLAGS + plan.form.size if settings.per_image else 0
        is_resized = isinstance(batch, UpsampledBatch)
        self._kernel = Kernel(
            function,
            (groups, tiles.programs(grid, tile, preds.device, groups)),
            (group_stride, *grid[1:], _resizing(batch)),
            **constants,
            AXES=preds.ndim - 2 if is_resized else 0,
            TILE=tile,
        )
        self.name = f"{self._kernel.name} for {preds.dtype} and {batch.raw_target.dtype}"

    def _cuts_on(self, device: torch.device) -> tuple[Any, ...]:
        if self._cuts is None:
            return (decode.cuts(self._plan.settings, torch.float32, device),)
        return self._cuts

    def compile(self, batch: Batch | UpsampledBatch) -> Hashable:
        preds, target = batch[1:3]
        outputs = torch.int64, torch.int64, 0, 0
        return self._kernel.compile(
            preds.device, preds, target, *outputs, *self._cuts_on(preds.device)
        )

    def __call__(
        self, preds: Tensor, target: Tensor, out: Tensor | None, totals: Tensor | None = None
    ) -> None:
        if not self._has_cells and totals is None:
            out, totals = None, out
        # A pointer that is not wanted still has to be one, or Triton would compile again.
        pointers = totals if out is None else out, out if totals is None else totals
        wanted = int(out is not None), int(totals is not None)
        self._kernel(preds, target, *pointers, *wanted, *self._cuts_on(preds.device))

    def trial(self, batch: Batch | UpsampledBatch) -> list[Tensor]:
        out = tally.zeros(self._plan.form, self._rows(), batch.raw_preds.device)
        if self._plan.settings.per_image or not self._has_cells:
            self(*batch[1:3], out)
            return [out]
        totals = tally.zeros(tally.TOTALS, (), out.device)
        self(*batch[1:3], out, totals)
        return [out, totals]

    def agrees(self, batch: Batch | UpsampledBatch, result: list[Tensor]) -> bool:
        out, *totals = result
        if totals and not totals[0].equal(self._plan.form.to_totals(out)):
            return False
        expected = torch.zeros_like(out)
        if isinstance(batch, Batch):
            portable.count(batch, decode.array(expected))
            return out.equal(expected)
        strips.count(batch, decode.array(expected), portable.count)
        # An entry that changes sides leaves at most three cells, and enters as many.
        moved = int((out - expected).abs().sum())
        return not moved or moved <= 6 * _entries_near_a_tie(batch)

    def _rows(self) -> tuple[int, ...]:
        return self._plan.preds_shape[:1] if self._plan.settings.per_image else ()


def _resizing(batch: Batch | UpsampledBatch) -> tuple[Any, ...] | None:
    if isinstance(batch, Batch):
        return None
    small, large = ((1, *tensor.shape[2:])[-3:] for tensor in batch[1:3])
    pairs = zip(small, large, strict=True)
    scales = (strips.resize_scale(*pair, batch.align_corners, torch.float32) for pair in pairs)
    return *small, *scales, 0.0 if batch.align_corners else 0.5


def _entries_near_a_tie(batch: UpsampledBatch) -> int:
    """Count the entries whose outcome the rounding of resized scores could change."""
    settings, near_ties = batch.plan.settings, []
    slack = _ROUNDING * batch.raw_preds.nan_to_num(0, 0, 0).abs().max().float()

    def count_strip(strip: Batch, out: Tensor) -> None:
        scores = strip.preds
        if batch.plan.binary:
            cuts = decode.cuts(settings, scores.dtype, scores.device)
            gaps = [(scores - cut).abs() for cut in (*cuts, tally.UNIT_LOW, tally.UNIT_HIGH)]
            gap = torch.stack(gaps).amin(0)
        else:
            best = scores.topk(min(settings.top_k + 1, scores.shape[1]), 1).values
            gap = best[:, -2] - best[:, -1]
        near_ties.append((~(gap > slack)).sum())

    strips.count(batch, batch.raw_preds, count_strip)  # It writes to no `out`.
    return int(sum(near_ties))

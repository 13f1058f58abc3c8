"""The fused Triton kernel, for multiclass and binary scores against integer targets.

Each program reads one block of pixels, and sums what it can before it adds to the tally.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepml._batch import tally as layout
from deepml._batch.devices import moved
from deepml._batch.shapes import Plan
from deepml._batch.tensors import Batch
from deepml._kernels import decode
from deepml._kernels.counts import portable

_BLOCK = 1024
_SCORES = torch.float16, torch.bfloat16, torch.float32
_TARGETS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64

# A Triton function can read only globals that are marked as constants.
_FLAGS = tl.constexpr(layout.FLAGS)
_BAD_TARGETS = tl.constexpr(layout.BAD_TARGETS)
_NAN_SCORES = tl.constexpr(layout.NAN_SCORES)
_OUTSIDE_UNIT = tl.constexpr(layout.OUTSIDE_UNIT)
_UNIT_LOW = tl.constexpr(layout.UNIT_LOW)
_UNIT_HIGH = tl.constexpr(layout.UNIT_HIGH)
_NOWHERE = tl.constexpr(2**31 - 1)
_ROUNDS = tl.constexpr(16)


@triton.jit
def _add(cell: tl.tensor, marks: tl.tensor) -> None:
    found = tl.sum(marks.to(tl.int32))
    tl.atomic_add(cell, found.to(tl.int64), mask=found > 0, sem="relaxed")


@triton.jit
def _add_each(row: tl.tensor, cells: tl.tensor) -> None:
    """A block of a real mask touches few cells, so they are taken one after the other.

    Noise touches many, with few pixels each. After some rounds, the rest add for themselves.
    """
    lowest, rounds = tl.min(cells), 0
    while (lowest < _NOWHERE) & (rounds < _ROUNDS):
        _add(row + lowest, cells == lowest)
        cells = tl.where(cells == lowest, _NOWHERE, cells)
        lowest, rounds = tl.min(cells), rounds + 1
    left = cells < _NOWHERE
    tl.atomic_add(row + tl.where(left, cells, 0), left.to(tl.int64), mask=left, sem="relaxed")


@triton.jit
def count_block(
    preds: tl.tensor, preds_n: tl.tensor, preds_c: tl.tensor, preds_p: tl.tensor,
    target: tl.tensor, target_n: tl.tensor, target_c: tl.tensor, target_p: tl.tensor,
    cuts: tl.tensor, ignore: tl.tensor, tally: tl.tensor, tally_n: tl.tensor, pixels: tl.tensor,
    CHANNELS: tl.constexpr, LAYOUT: tl.constexpr, IGNORED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The arguments that end in _n, _c and _p are strides."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(pixels, BLOCK)
    at = program % blocks * BLOCK + tl.arange(0, BLOCK)
    sample, channel = program // blocks, program * 0
    if LAYOUT == "binary":
        sample, channel = sample // CHANNELS, sample % CHANNELS
    inside, row = at < pixels, tally + sample * tally_n
    plane = preds + sample * preds_n + channel * preds_c + at * preds_p
    labels = target + sample * target_n + channel * target_c + at * target_p

    truth = tl.load(labels, inside, other=0).to(tl.int64)
    kept = inside
    for index in tl.static_range(IGNORED):
        kept = kept & (truth != tl.load(ignore + index))
    valid = kept & (truth >= 0) & (truth < (2 if LAYOUT == "binary" else CHANNELS))
    best = tl.load(plane, inside, other=0).to(tl.float32)
    is_nan, guess = best != best, tl.zeros([BLOCK], tl.int32)
    if LAYOUT != "binary":
        for label in range(1, CHANNELS):
            plane += preds_c
            score = tl.load(plane, inside, other=0).to(tl.float32)
            is_nan = is_nan | (score != score)
            guess = tl.where(score > best, label, guess)
            best = tl.where(score > best, score, best)

    _add(row + _BAD_TARGETS, kept & ~valid)
    _add(row + _NAN_SCORES, valid & is_nan)
    counted = valid & ~is_nan
    if LAYOUT == "matrix":
        cells = _FLAGS + truth.to(tl.int32) * (CHANNELS + 1) + guess
        _add_each(row, tl.where(counted, cells, _NOWHERE))
    elif LAYOUT == "totals":
        for reading in tl.static_range(2):
            _add(row + _FLAGS + 2 * reading, counted & (guess != truth))
            _add(row + _FLAGS + 2 * reading + 1, counted & (guess == truth))
    else:
        _add(row + _OUTSIDE_UNIT, counted & ((best < _UNIT_LOW) | (best > _UNIT_HIGH)))
        for reading in tl.static_range(2):
            above = best > tl.load(cuts + reading * CHANNELS + channel)
            for side in tl.static_range(2):
                cell = row + _FLAGS + ((reading * CHANNELS + channel) * 2 + side) * 3
                _add(cell, counted & (truth == side) & ~above)
                _add(cell + 1, counted & (truth == side) & above)


def count(batch: Batch) -> Tensor:
    plan, preds, target = batch.plan, batch.preds, batch.target
    per_image, kind = plan.settings.per_image, plan.form.layout
    fits = preds.dtype in _SCORES and target.dtype in _TARGETS
    if not fits or kind == "margins" or plan.settings.top_k > 1:
        return portable.count(batch)
    if preds.shape[2] == 1 and not per_image:
        preds, target = preds.transpose(0, 2), target.transpose(0, 2)
    samples, channels, pixels = preds.shape
    tally = target.new_zeros(
        samples if per_image else 1, layout.FLAGS + plan.form.size, dtype=torch.int64
    )
    programs = samples * target.shape[1] * triton.cdiv(pixels, _BLOCK)
    with torch.cuda.device_of(preds):
        count_block[(programs,)](
            preds, *preds.stride(), target, *target.stride(), *_limits(plan, preds.device),
            tally, tally.stride(0) if per_image else 0, pixels,
            channels, kind, len(plan.settings.ignore), _BLOCK,
        )  # fmt: skip
    return tally if per_image else tally[0]


@functools.lru_cache(maxsize=64)
def _limits(plan: Plan, device: torch.device) -> tuple[Tensor, Tensor]:
    """The cuts and the ignored labels. The 0 keeps the pointer valid when there are none."""
    cuts = decode.cuts(plan.settings, torch.float32, device).expand(2, plan.preds_shape[1])
    ignore = moved(torch.tensor([*plan.settings.ignore, 0], device="cpu"), device)
    return cuts.contiguous(), ignore

"""How far predicted probabilities are from the targets, without a softmax of the whole batch."""

import itertools
from typing import Literal

import torch
from torch import Tensor

from deepml._batch.devices import on_host, wide_float
from deepml._batch.shapes import Plan
from deepml._batch.tally import FLAGS, UNIT_HIGH
from deepml._batch.tensors import Batch
from deepml._kernels import decode, fused
from deepml._kernels.choice import suits_numba
from deepml._kernels.fused import tiles
from deepml._kernels.histograms import add_to_cells
from deepml._kernels.rows import (
    Entries,
    flags_of_scores,
    pixels_per_strip,
    read_rows,
    top_probability,
)

ScoringRule = Literal["log", "brier"]

# The fused kernel compares each entry with every bin, so more bins leave too few programs.
_MOST_FUSED_BINS = 64


def by_sample(batch: Batch, rule: ScoringRule) -> tuple[Tensor, Tensor]:
    """Return the flags, and (N, 3): the loss as probabilities and as logits, and the entries."""
    if rule == "log" and (launch := fused_launch(batch, by_sample=True)):
        samples, zeros = batch.plan.preds_shape[0], batch.raw_preds.new_zeros
        counts = zeros(samples, FLAGS + 1, dtype=torch.int64)
        sums = zeros(samples, 2, dtype=torch.float64)
        launch(counts, sums)
        return counts[:, :FLAGS].sum(0), torch.cat([sums, counts[:, FLAGS:]], 1)
    return portable_by_sample(batch, rule)


def fused_launch(batch: Batch, bins: int = 0, by_sample: bool = False) -> fused.Launch | None:
    """Return a call that adds to the two states of a log loss or, with bins, of a calibration."""
    if batch.plan.scores and bins <= _MOST_FUSED_BINS and fused.is_chosen(batch.raw_preds.device):
        return fused.launch_for(_launcher, batch, bins, by_sample)
    return None


def _launcher(batch: Batch, bins: int, by_sample: bool) -> fused.Launcher | None:
    from deepml._kernels.likelihood.triton import Launcher

    is_multilabel = batch.plan.target_shape[1] > 1
    if bins and is_multilabel:
        grid = tiles.grid_of(batch, "channel")
    else:
        grid = tiles.grid_of(batch, "sample" if by_sample else None, is_multilabel)
    return grid and Launcher(batch, grid, bins, by_sample)


# Each sample's log loss or Brier score, in torch operations and a CPU loop for long rows.


# A CPU works in pieces that stay in its cache, and another device in a few large ones.
_PIECE = 2**20
_PIECES_ON_A_DEVICE = 32
# Above this many classes, exponentials are summed in float32, which is twice as fast.
_MANY_CLASSES = 1024


def portable_by_sample(batch: Batch, rule: ScoringRule) -> tuple[Tensor, Tensor]:
    """Compute what `by_sample` returns, without a fused GPU kernel."""
    preds, channels = batch.raw_preds, batch.plan.preds_shape[1]
    flags = preds.new_zeros(FLAGS, dtype=torch.int64)
    sums = preds.new_zeros(batch.plan.preds_shape[0], 3, dtype=wide_float(preds.device))
    if not preds.numel():
        return flags, sums
    fused = rule == "log" and _suits_loop(batch)
    if on_host(preds):
        scores = preds.numel() if fused else _PIECE
    else:
        scores = max(2 * _PIECE, preds.numel() // _PIECES_ON_A_DEVICE)
    score = _binary if batch.plan.binary else _multiclass_by_numba if fused else _multiclass
    for samples, pieces in batch.strips(max(1, scores // channels)):
        for piece in pieces:
            target = decode.targets(piece.target, piece.plan)
            low, high, *losses = score(piece.preds, target, rule)
            flags += flags_of_scores(piece.plan, target, low, high)
            terms = torch.stack([*losses, torch.ones_like(losses[0])], 1)
            sums[samples] += terms.where(target[:, None] >= 0, 0).sum((2, 3))
    return flags, sums


def _suits_loop(batch: Batch) -> bool:
    preds = batch.preds
    return (
        not batch.plan.binary
        and preds.shape[1] > _MANY_CLASSES
        and preds.stride(1) == 1
        and preds.dtype in (torch.float32, torch.bfloat16)
        and suits_numba(preds)
    )


def _multiclass_by_numba(scores: Tensor, target: Tensor, rule: ScoringRule) -> tuple[Tensor, ...]:
    from deepml._kernels.likelihood import numba

    low, high, total = numba.exponentials(scores)
    own = scores.gather(1, target.clamp(min=0)).double()
    largest = torch.finfo(torch.float32).max / 2
    as_logits = high.clamp(-largest, largest) - own.clamp(max=largest) + total.log()
    return low.float(), high.float(), _surprise(own, torch.float32), as_logits


def _binary(scores: Tensor, target: Tensor, rule: ScoringRule) -> tuple[Tensor, ...]:
    scores = decode.widen(scores)
    wide, positive = scores.to(wide_float(scores.device)), target == 1
    chance, logit = wide.where(positive, 1 - wide), wide.where(positive, -wide)
    if rule == "brier":
        return scores, scores, (1 - chance.clamp(0, 1)).square(), (-logit).sigmoid().square()
    from_logit = (-logit).clamp(min=0) + (-logit.abs()).exp().log1p()
    return scores, scores, _surprise(chance, scores.dtype), from_logit


def _multiclass(scores: Tensor, target: Tensor, rule: ScoringRule) -> tuple[Tensor, ...]:
    """Return each entry's lowest and highest score, and its loss under both interpretations."""
    wide, classes = wide_float(scores.device), scores.shape[1]
    given = torch.float64 if scores.dtype == torch.float64 else torch.float32
    work = scores.to(working_dtype(classes, scores), copy=True)
    own, high = work.gather(1, target.clamp(min=0)).to(wide), work.amax(1, keepdim=True)
    # The lowest scores only help to tell logits, which the highest have often done.
    are_logits = on_host(high) and bool((high > UNIT_HIGH).all())
    low = high if are_logits else work.amin(1, keepdim=True)
    if rule == "log":
        as_chances = _surprise(own, given)
    else:
        as_chances = _brier(own.clamp(0, 1), work.clamp(0, 1).square_().sum(1, True), classes)

    top, largest = high, torch.finfo(work.dtype).max / 2
    if not on_host(high) or high.isinf().any():  # Infinite logits are ordinary scores.
        top, own = high.clamp(-largest, largest), own.clamp(max=largest)
        work.clamp_(-largest, largest)
    total = work.sub_(top).exp_().sum(1, keepdim=True).to(wide)
    as_logits = top.to(wide) - own + total.log()
    if rule == "brier":
        squares = work.square_().sum(1, keepdim=True) / total.square()
        as_logits = _brier((-as_logits).exp(), squares, classes)
    return low, high, as_chances, as_logits


def working_dtype(classes: int, scores: Tensor) -> torch.dtype:
    """Return the dtype in which the exponentials of so many classes are summed."""
    is_narrow = classes > _MANY_CLASSES and scores.dtype != torch.float64
    return torch.float32 if is_narrow else wide_float(scores.device)


def _surprise(chance: Tensor, given: torch.dtype) -> Tensor:
    """Return -log(p), with p clipped by its dtype's epsilon, as in scikit-learn."""
    epsilon = torch.finfo(given).eps
    return -chance.clamp(epsilon, 1 - epsilon).log()


def _brier(own: Tensor, squares: Tensor, classes: int) -> Tensor:
    """Return the Brier score, halved for two classes so that it equals the binary one."""
    distance = (squares - 2 * own + 1).clamp(min=0)
    return distance / 2 if classes == 2 else distance


def count_bins(batch: Batch, bins: int, weights: Tensor | None = None) -> list[Tensor]:
    """Return the flags and the counts (interpretation, label, bin, wrong | right) as one tally.

    Each bin's summed confidence follows in a second tensor. The flags are never weighted.
    """
    plan, zeros = batch.plan, batch.raw_preds.new_zeros
    labels, stated = plan.target_shape[1], plan.settings.from_logits
    size, wide = labels * bins, wide_float(batch.raw_preds.device)
    are_logits = (False, True) if stated is None else (stated,)
    dtype = torch.int64 if weights is None else wide
    # One more cell takes the entries that do not count.
    outcomes = zeros(len(are_logits), size + 1, 2, dtype=dtype)
    sums, flags = zeros(len(are_logits), size + 1, dtype=wide), zeros(FLAGS, dtype=dtype)
    for samples, pieces in batch.strips(pixels_per_strip(batch)):
        for piece in pieces:
            piece_flags, rows = read_rows(piece, None if weights is None else weights[samples])
            flags += piece_flags
            for part, (at, logits) in itertools.product(rows.pieces(), enumerate(are_logits)):
                cells, right, confidence = binned(plan, part, bins, logits)
                add_to_cells(outcomes[at].view(-1), 2 * cells + right.long(), part.weights)
                amounts = confidence if part.weights is None else confidence * part.weights
                add_to_cells(sums[at], cells, amounts)
    tally = torch.cat([flags, outcomes[0, :size].flatten(), outcomes[-1, :size].flatten()])
    return [tally, sums[:, :size].expand(2, size).reshape(2, labels, bins)]


def binned(plan: Plan, rows: Entries, bins: int, logits: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return each entry's (label, bin) as one number, whether it came true, and its confidence."""
    size, device = plan.target_shape[1] * bins, rows.scores.device
    wide = wide_float(device)
    if plan.binary:
        right = rows.target == 1
        confidence = rows.scores.to(wide).sigmoid() if logits else rows.scores
    else:
        top, predicted = rows.scores.max(1, keepdim=True)
        right = predicted == rows.target
        confidence = top_probability(rows.scores) if logits else top
    # Edges take the scores' precision, so that a float32 0.2 lies on the edge at 3/15.
    edges = (torch.arange(1, bins, dtype=wide, device=device) / bins).to(confidence)
    cells = torch.bucketize(confidence.contiguous(), edges)
    cells = (cells + torch.arange(0, size, bins, device=device)).where(rows.target >= 0, size)
    return cells, right, confidence.to(wide).clamp(0, 1)

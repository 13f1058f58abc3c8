"""Raw scores as rows, for the metrics that need more of a score than its side of a threshold."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch.devices import on_host, wide_float
from deepml._batch.shapes import Plan
from deepml._batch.tally import BAD, UNIT_HIGH, UNIT_LOW, VOID
from deepml._batch.tensors import Batch
from deepml._kernels import decode

# Rows go through float64 in pieces that stay in a CPU's cache.
_PIECE = 2**17
_PIECE_ON_A_DEVICE = 2**25


class Entries(NamedTuple):
    """One row for each sample or pixel. Entries that are void or flagged have a negative target."""

    scores: Tensor  # (M, C), float32 or float64
    target: Tensor  # (M, 1) classes, or (M, C) of 0 and 1
    weights: Tensor | None = None  # (M, 1)

    def positive(self) -> Tensor:
        """Mark (M, C) the entries that are positives of each class."""
        if self.target.shape == self.scores.shape:
            return self.target == 1
        return self.target == torch.arange(self.scores.shape[1], device=self.target.device)

    def pieces(self) -> Iterator["Entries"]:
        step = max(1, _PIECE // self.scores.shape[1]) if on_host(self.scores) else 2**62
        return map(Entries, *(part.split(step) for part in self if part is not None))


def pixels_per_strip(batch: Batch) -> int:
    """Return how many pixels to read as rows at once."""
    scores = 4 * _PIECE if on_host(batch.raw_preds) else _PIECE_ON_A_DEVICE
    return max(1, scores // batch.plan.preds_shape[1])


def read_rows(batch: Batch, weights: Tensor | None = None) -> tuple[Tensor, Entries]:
    """Return the flags, and rows that may share the batch's memory. `weights` are by sample."""
    plan = batch.plan
    target, scores = decode.targets(batch.target, plan), decode.widen(batch.preds)
    low, high = (scores, scores) if plan.binary else (scores.amin(1, True), scores.amax(1, True))
    flags = flags_of_scores(plan, target, low, high)
    target = target.masked_fill_(high.isnan(), VOID).to(torch.int8 if plan.binary else torch.int32)
    scores, target = (part.transpose(1, 2).flatten(0, 1) for part in (scores, target))
    if weights is not None:
        weights = weights.repeat_interleave(plan.preds_shape[2])[:, None]
    return flags, Entries(scores, target, weights)


def flags_of_scores(plan: Plan, target: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Count the flags, from each entry's target code and its lowest and highest score."""
    codes, lowest, highest = (decode.array(part) for part in (target, low, high))
    counted = codes >= 0
    bad_preds = (highest != 0) & (highest != 1) if not plan.scores else counted & False
    outside = (lowest < UNIT_LOW) | (highest > UNIT_HIGH)
    marks = [codes == BAD, counted & bad_preds, counted & (highest != highest), counted & outside]
    if on_host(target):
        return torch.from_numpy(np.array([np.count_nonzero(mark) for mark in marks], np.int64))
    return torch.stack([decode.count_true(mark.flatten()) for mark in marks])


def log_odds(logits: Tensor) -> Tensor:
    """Return log(p / (1 - p)) of the softmax of logits (M, C), with no p that rounds to 1."""
    wide = wide_float(logits.device)
    largest = torch.finfo(wide).max / 8
    logits = logits.to(wide, copy=True).clamp_(-2 * largest, 2 * largest)
    top, at = logits.max(1, keepdim=True)
    others = logits.scatter(1, at, -torch.inf)
    second = others.amax(1, keepdim=True)
    terms = others.sub_(second).exp_()
    if wide == torch.float64:
        # On this grid the sum is exact, so equal rows tie whatever the order of the additions.
        grid = float(2 ** logits.shape[1].bit_length())
        terms.add_(grid).sub_(grid)
    rest = terms.sum(1, keepdim=True)
    against = terms.neg_().add_(rest).mul_((second - top).exp()).add_(1).log_()
    odds = logits.sub_(top).sub_(against).scatter_(1, at, top - second - rest.log())
    return odds.clamp_(-largest, largest)


def top_probability(logits: Tensor) -> Tensor:
    """Return the largest entry of the softmax. Infinite logits are ordinary scores."""
    wide = wide_float(logits.device)
    largest = torch.finfo(wide).max / 4
    return logits.to(wide).clamp(-largest, largest).softmax(1).amax(1, keepdim=True)

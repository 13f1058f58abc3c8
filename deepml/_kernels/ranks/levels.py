"""A ranking as score levels, from sorted scores or from a histogram, and the areas under it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch.devices import on_host, wide_float


class Levels(NamedTuple):
    """For each class (a row) and each level that may hold positives (a column)."""

    positives: Tensor  # at this level
    negatives: Tensor  # at this level
    tp: Tensor  # positives at this level or above
    fp: Tensor  # negatives at this level or above
    all_negatives: Tensor  # one for each class

    def mean(self, values: Tensor) -> Tensor:
        """Over each class's positives."""
        weighted = (self.positives * values).where(self.positives > 0, 0)
        return weighted.sum(1) / self.positives.sum(1)


def _sort(scores: Tensor) -> Tensor:
    if not on_host(scores):
        return scores.sort(1).values
    # NumPy sorts with vector instructions and keeps no indices, which is many times faster.
    scores = scores.contiguous()
    np.ndarray.sort(scores.numpy(), axis=1)
    return scores


def of_scores(scores: Tensor, positive: Tensor, negative: Tensor) -> Levels:
    """One level for each positive of (C, M) scores. No shape depends on values off the CPU."""
    entries = scores.shape[1]
    all_positives, all_negatives = positive.sum(1, keepdim=True), negative.sum(1, keepdim=True)
    # Entries of the other kind sink to the bottom, and the clamps below take them out again.
    positives = _sort(scores.where(positive, -torch.inf))
    negatives = _sort(scores.where(negative, -torch.inf))
    if on_host(scores):
        positives = positives[:, entries - int(all_positives.max()) :].contiguous()
    width = positives.shape[1]
    real = torch.arange(width, 0, -1, device=scores.device) <= all_positives
    tp = (width - torch.searchsorted(positives, positives)).minimum(all_positives)
    fp = (entries - torch.searchsorted(negatives, positives)).minimum(all_negatives)
    tied = fp - (entries - torch.searchsorted(negatives, positives, right=True))
    return _levels(real, tied, tp, fp, all_negatives)


def of_weighted_scores(scores: Tensor, positives: Tensor, negatives: Tensor) -> Levels:
    """One level for each of (C, M) scores, from its weight as a positive and as a negative."""
    falling, order = scores.neg().nan_to_num_(0, torch.inf, -torch.inf).sort(1)
    positives, negatives = positives.gather(1, order), negatives.gather(1, order)
    tp, fp = (torch.nn.functional.pad(part.cumsum(1), (1, 0)) for part in (positives, negatives))
    first, end = (torch.searchsorted(falling, falling, right=right) for right in (False, True))
    tied = fp.gather(1, end) - fp.gather(1, first)
    return Levels(positives, tied, tp.gather(1, end), fp.gather(1, end), fp[:, -1:])


def of_histogram(negatives: Tensor, positives: Tensor) -> Levels:
    """From (C, bins) counts in rising order of score."""
    negatives, positives = negatives.flip(1), positives.flip(1)
    fp = negatives.cumsum(1)
    return _levels(positives, negatives, positives.cumsum(1), fp, fp[:, -1:])


def _levels(*counts: Tensor) -> Levels:
    return Levels(*(count.to(wide_float(count.device)) for count in counts))


def average_precision(levels: Levels) -> Tensor:
    return levels.mean(levels.tp / (levels.tp + levels.fp))


def average_precision_bounds(levels: Levels, lightest: float) -> tuple[Tensor, Tensor]:
    """Over all orders and ties inside each level.

    At best, its positives tie with each other ahead of its negatives. At worst they follow them
    one by one. Precision is concave along that run, so the mean of its two ends is a lower bound.
    `lightest` is the least that one positive can weigh.
    """
    tp, fp = levels.tp, levels.fp
    first = tp - levels.positives + lightest
    low = ((first / (first + fp)).nan_to_num(1) + tp / (tp + fp)) / 2
    return levels.mean(low), levels.mean(tp / (tp + fp - levels.negatives))


def roc_area(levels: Levels, credit_for_ties: float = 0.5) -> Tensor:
    below = levels.all_negatives - levels.fp + credit_for_ties * levels.negatives
    return levels.mean(below / levels.all_negatives)


def is_specific(fp: Tensor, negatives: Tensor, specificity: float) -> Tensor:
    # A specificity that equals the wanted one may have been rounded below it.
    slack = 8 * torch.finfo(fp.dtype).eps
    return fp <= (1 - specificity + slack) * negatives


def sensitivity(levels: Levels, specificity: float) -> Tensor:
    allowed = is_specific(levels.fp, levels.all_negatives, specificity)
    found = torch.nn.functional.pad(levels.tp.where(allowed, 0), (1, 0)).amax(1)
    shares = (found / levels.positives.sum(1)).clamp(max=1)
    return shares.where(levels.all_negatives[:, 0] > 0, torch.nan)

"""Areas and curves of ranked scores."""

import math
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch.devices import on_host, wide_float

# A ranking as score levels, from sorted scores or from a histogram, and the areas under it.


class Levels(NamedTuple):
    """A ranking's counts, with a row for each class and a column for each level of score."""

    positives: Tensor  # at this level
    negatives: Tensor  # at this level
    tp: Tensor  # positives at this level or above
    fp: Tensor  # negatives at this level or above
    all_negatives: Tensor  # one for each class

    def mean(self, values: Tensor) -> Tensor:
        """Average the levels' values over each class's positives."""
        weighted = (self.positives * values).where(self.positives > 0, 0)
        return weighted.sum(1) / self.positives.sum(1)


def _sort(scores: Tensor) -> Tensor:
    if not on_host(scores):
        return scores.sort(1).values
    # NumPy sorts with vector instructions and keeps no indices, which is many times faster.
    scores = scores.contiguous()
    np.ndarray.sort(scores.numpy(), axis=1)
    return scores


def levels_of_scores(scores: Tensor, positive: Tensor, negative: Tensor) -> Levels:
    """Make a level for each positive of scores (C, M). Off the CPU, no shape depends on values."""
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


def levels_of_weighted_scores(scores: Tensor, positives: Tensor, negatives: Tensor) -> Levels:
    """Make a level for each score (C, M), given its weights as a positive and as a negative."""
    falling, order = scores.neg().nan_to_num_(0, torch.inf, -torch.inf).sort(1)
    positives, negatives = positives.gather(1, order), negatives.gather(1, order)
    tp, fp = (torch.nn.functional.pad(part.cumsum(1), (1, 0)) for part in (positives, negatives))
    first, end = (torch.searchsorted(falling, falling, right=right) for right in (False, True))
    tied = fp.gather(1, end) - fp.gather(1, first)
    return Levels(positives, tied, tp.gather(1, end), fp.gather(1, end), fp[:, -1:])


def levels_of_histogram(negatives: Tensor, positives: Tensor) -> Levels:
    """Make the levels from counts (C, bins) in rising order of score."""
    negatives, positives = negatives.flip(1), positives.flip(1)
    fp = negatives.cumsum(1)
    return _levels(positives, negatives, positives.cumsum(1), fp, fp[:, -1:])


def _levels(*counts: Tensor) -> Levels:
    return Levels(*(count.to(wide_float(count.device)) for count in counts))


def average_precision(levels: Levels) -> Tensor:
    return levels.mean(levels.tp / (levels.tp + levels.fp))


def average_precision_bounds(levels: Levels, lightest: float) -> tuple[Tensor, Tensor]:
    """Bound the average precision over all orders and ties inside each level.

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
    best_tp = torch.nn.functional.pad(levels.tp.where(allowed, 0), (1, 0)).amax(1)
    shares = (best_tp / levels.positives.sum(1)).clamp(max=1)
    return shares.where(levels.all_negatives[:, 0] > 0, torch.nan)


# Thresholds: the bins of a bounded ranking, and the points of a curve.


# Bins are equally wide in log-odds between minus and plus this. A stored format.
_REACH = 18.0
# Probabilities take the part within this. The rest is for those that stray a little past 0 or 1.
_UNIT_REACH = 16.0


Scale = Literal["probabilities", "logits", "raw"]


class Points(NamedTuple):
    """One class's counts above each falling threshold. The first point predicts nothing."""

    tp: Tensor
    fp: Tensor
    thresholds: Tensor


def bin_of(odds: Tensor, bins: int) -> Tensor:
    """Return each score's bin, which holds its upper edge: a positive lies above its threshold."""
    places = (odds + _REACH).mul_(bins).div_(2 * _REACH).ceil_().sub_(1)
    return places.clamp_(0, bins - 1).nan_to_num_().int()


def points_of_scores(scores: Tensor, positive: Tensor, weights: Tensor, scale: Scale) -> Points:
    """Return the points of one class's curve. An entry that does not count has a weight of 0."""
    scores, positive, weights = (part[weights > 0] for part in (scores, positive, weights))
    distinct, level = scores.unique(return_inverse=True)
    sides = (weights.double() * marks for marks in (positive, ~positive))
    counts = (level.bincount(side, minlength=len(distinct)) for side in sides)
    if scale == "raw":
        return _accumulate(*counts, cuts=_raw_cuts(distinct), first=math.inf)
    return _accumulate(*counts, cuts=_cuts_as_probabilities(distinct, scale == "logits"), first=1)


def _midway(below: Tensor, distinct: Tensor) -> Tensor:
    cuts = below.double() / 2 + distinct.double() / 2
    # A kernel rounds the cut to the scores' dtype, which must not carry it up onto the score.
    return cuts.where(cuts.to(distinct.dtype) < distinct, below)


def _raw_cuts(distinct: Tensor) -> Tensor:
    finite = distinct.nan_to_num()
    lowest = (finite[:1] - 2 * finite[:1].abs().clamp(min=1)).nan_to_num()
    return _midway(torch.cat([lowest, finite[:-1]]), distinct).where(
        distinct > -math.inf, -math.inf
    )


def _cuts_as_probabilities(distinct: Tensor, logits: bool) -> Tensor:
    below = torch.cat([distinct[:1] - 2 if logits else distinct[:1].clamp(max=0), distinct[:-1]])
    cuts = _midway(below, distinct)
    cuts = cuts.sigmoid() if logits else cuts.clamp(0, 1)
    applied = (cuts.logit() if logits else cuts).to(distinct.dtype)
    return cuts.where((below <= applied) & (applied < distinct), -math.inf)


def odds_of_probabilities(scores: Tensor) -> Tensor:
    inside = scores.clamp(0, 1)
    beyond = scores - inside
    # Real predictions reach 1.00001, and clamping them would tie all the surest ones.
    stray = beyond.abs().mul_(math.exp(_UNIT_REACH)).log1p_().div_(5).copysign_(beyond)
    return inside.logit().clamp_(-_UNIT_REACH, _UNIT_REACH).add_(stray)


def lower_edges(bins: int, logits: bool, raw: bool) -> Tensor:
    """Return the bins' lower edges as thresholds, or -inf where none takes in the whole bin."""
    edges = torch.arange(bins, dtype=torch.float64, device="cpu") * (2 * _REACH) / bins - _REACH
    cuts = edges if logits else edges.sigmoid()
    # Rounded down to float32, a cut has the same float32 scores above it as the edge has.
    near = cuts.float()
    cuts = near.where(near <= cuts, near.nextafter(near - 1)).double()
    reach = _REACH if logits else _UNIT_REACH
    return (cuts.sigmoid() if logits and not raw else cuts).where(edges.abs() < reach, -math.inf)


def points_of_histogram(counts: Tensor, cuts: Tensor, raw: bool) -> Points:
    negatives, positives = counts
    used = negatives + positives > 0
    return _accumulate(
        positives[used], negatives[used], cuts=cuts[used], first=math.inf if raw else 1
    )


def _accumulate(*counts: Tensor, cuts: Tensor, first: float) -> Points:
    tp, fp = (torch.cat([cuts.new_zeros(1), count.flip(0).cumsum(0)]) for count in counts)
    return Points(tp, fp, torch.cat([cuts.new_full((1,), first), cuts.flip(0)]))

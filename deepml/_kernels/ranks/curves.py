"""Thresholds: the bins of a bounded ranking, and the points of a curve."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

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
    """A bin holds its upper edge, because a positive lies strictly above its threshold."""
    places = (odds + _REACH).mul_(bins).div_(2 * _REACH).ceil_().sub_(1)
    return places.clamp_(0, bins - 1).nan_to_num_().int()


def points_of_scores(scores: Tensor, positive: Tensor, weights: Tensor, scale: Scale) -> Points:
    """Of one class. An entry that does not count has a weight of 0."""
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
    """As thresholds, with -inf where none can take in the whole bin."""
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

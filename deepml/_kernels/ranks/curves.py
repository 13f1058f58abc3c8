"""Thresholds: the bins of a bounded ranking, and the points of a curve."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Bins are equally wide in log-odds between minus and plus this. A stored format.
_REACH = 18.0
# Probabilities take the part within this. The rest is for those that stray a little past 0 or 1.
_UNIT_REACH = 16.0


class Points(NamedTuple):
    """One class's counts above each falling threshold. The first point predicts nothing."""

    tp: Tensor
    fp: Tensor
    thresholds: Tensor


def bin_of(odds: Tensor, bins: int) -> Tensor:
    """A bin holds its upper edge, because a positive lies strictly above its threshold."""
    places = (odds + _REACH).mul_(bins).div_(2 * _REACH).ceil_().sub_(1)
    return places.clamp_(0, bins - 1).nan_to_num_().int()


def points_of_scores(scores: Tensor, positive: Tensor, logits: bool) -> Points:
    distinct, level = scores.unique(return_inverse=True)
    below = torch.cat([distinct[:1] - 2 if logits else distinct[:1].clamp(max=0), distinct[:-1]])
    cuts = (below.double() + distinct) / 2
    # A kernel rounds the cut to the scores' dtype, which must not carry it up onto the score.
    cuts = cuts.where(cuts.to(scores.dtype) < distinct, below)
    cuts = cuts.sigmoid() if logits else cuts.clamp(0, 1)
    applied = (cuts.logit() if logits else cuts).to(scores.dtype)
    cuts = cuts.where((below <= applied) & (applied < distinct), -math.inf)
    counts = (level[marks].bincount(minlength=len(distinct)) for marks in (positive, ~positive))
    return _accumulate(*counts, cuts=cuts)


def odds_of_probabilities(scores: Tensor) -> Tensor:
    inside = scores.clamp(0, 1)
    beyond = scores - inside
    # Real predictions reach 1.00001, and clamping them would tie all the surest ones.
    stray = beyond.abs().mul_(math.exp(_UNIT_REACH)).log1p_().div_(5).copysign_(beyond)
    return inside.logit().clamp_(-_UNIT_REACH, _UNIT_REACH).add_(stray)


def lower_edges(bins: int, logits: bool) -> Tensor:
    """As thresholds, with -inf where none can take in the whole bin."""
    edges = torch.arange(bins, dtype=torch.float64, device="cpu") * (2 * _REACH) / bins - _REACH
    cuts = edges if logits else edges.sigmoid()
    # Rounded down to float32, a cut has the same float32 scores above it as the edge has.
    near = cuts.float()
    cuts = near.where(near <= cuts, near.nextafter(near - 1)).double()
    reach = _REACH if logits else _UNIT_REACH
    return (cuts.sigmoid() if logits else cuts).where(edges.abs() < reach, -math.inf)


def points_of_histogram(counts: Tensor, cuts: Tensor) -> Points:
    negatives, positives = counts
    used = negatives + positives > 0
    return _accumulate(positives[used], negatives[used], cuts=cuts[used])


def _accumulate(*counts: Tensor, cuts: Tensor) -> Points:
    tp, fp = (torch.cat([cuts.new_zeros(1), count.flip(0).cumsum(0)]) for count in counts)
    return Points(tp, fp, torch.cat([cuts.new_ones(1), cuts.flip(0)]))

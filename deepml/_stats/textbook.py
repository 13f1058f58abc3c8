"""The published intervals that `method=` asks for in place of ours."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from deepml._stats.intervals import (
    NOT_SMOOTH,
    ROUNDING,
    Ends,
    Estimate,
    Method,
    Requested,
    quantile,
)
from deepml._stats.resampling import Array, Resampling, Scorer, jackknife


@np.errstate(all="ignore")
def bca(estimates: Sequence[Estimate], scorer: Scorer, resampling: Resampling) -> list[Requested]:
    """Return the bias-corrected and accelerated bootstrap (Efron 1987) of each score."""
    from scipy.special import ndtr, ndtri

    value = np.array([each.value for each in estimates])
    draws = np.concatenate([scorer(weights) for weights in resampling.redrawn()])
    slack = ROUNDING * abs(value)
    below = (draws < value - slack).sum(0) + (draws <= value + slack).sum(0)
    bias = ndtri(below / (2 * (~np.isnan(draws)).sum(0)))
    takes_dense = any(each.traits.kind in NOT_SMOOTH for each in estimates)
    left_out: Any = (lambda weights: scorer(weights.dense())) if takes_dense else scorer
    acceleration = np.nan_to_num([each.skew for each in jackknife(left_out, value, resampling)]) / 6

    def ends(at: int, tail: float) -> Ends:
        z = bias[at] + ndtri([tail, 1 - tail])
        low, high = np.nanquantile(draws[:, at], ndtr(bias[at] + z / (1 - acceleration[at] * z)))
        return low, high

    usable = np.isfinite(bias) & (abs(draws - value) > slack).any(0) & np.isfinite(value)
    return [
        Requested(Method.BCA, partial(ends, at)) if is_usable else Requested(Method.NO_BCA)
        for at, is_usable in enumerate(usable)
    ]


def delong(placements: tuple[Array, Array] | None) -> Requested:
    """Return the normal interval of an AUROC, with the variance of DeLong et al. (1988)."""
    if placements is None:
        return Requested(Method.NO_DELONG)
    if not (error := delong_error(*placements)) > ROUNDING:
        return Requested(Method.TOO_FEW if math.isnan(error) else Method.NO_VARIANCE)
    area = placements[0].mean()
    return Requested(
        Method.DELONG, lambda tail: (area - quantile(tail) * error, area + quantile(tail) * error)
    )


def delong_error(positives: Array, negatives: Array) -> float:
    """Return an AUROC's standard error from each side's placements.

    A sample's placement is the share of the other side that it is rightly ranked against. The
    differences of two models' placements give the error of the difference of their areas.
    """
    if min(len(positives), len(negatives)) < 2:
        return math.nan
    return math.sqrt(sum(side.var(ddof=1) / len(side) for side in (positives, negatives)))


def conservative(
    estimate: Estimate, runs: Sequence[Array | None], weight: Array | None, resampling: Resampling
) -> Requested | None:
    """Return Gaffke's bound on a mean over cases. `runs` has the (N, C) that each run averages.

    On zeros and ones that bound is Clopper and Pearson's, so an exact interval stays.
    """
    if estimate.method in (Method.EXACT, Method.NO_VALUE):
        return None
    bounds = estimate.traits.lowest, estimate.traits.highest
    cases = [each for each in runs if each is not None]
    if len(cases) < len(runs) or not math.isfinite(bounds[1] - bounds[0]):
        return Requested(Method.NO_GAFFKE)
    weight = np.ones(len(resampling.unit_of_sample)) if weight is None else weight
    low, high = np.mean([_gaffke(each, weight, bounds, resampling) for each in cases], 0)
    return Requested(Method.GAFFKE, lambda t: (np.quantile(low, t), np.quantile(high, 1 - t)))


def _gaffke(cases: Array, weight: Array, bounds: Ends, resampling: Resampling) -> Array:
    """Draw (low | high, R) means under Dirichlet weights, with one more unit that lies on a bound.

    That unit is as heavy as the heaviest.
    """
    scored = ~np.isnan(cases)
    by_unit = np.zeros((2, resampling.units, cases.shape[1]))
    for sums, part in zip(by_unit, (np.where(scored, cases, 0), scored), strict=True):
        np.add.at(sums, resampling.unit_of_sample, part * weight[:, None])
    totals, sizes = by_unit[..., by_unit[1].any(0)]
    if not sizes.size:
        return np.full((2, 1), np.nan)
    means = []
    for weights in resampling.reweighed():
        seen, unseen = weights[:, 1:], weights[:, :1] * sizes.max(0)
        total, size = seen @ totals, seen @ sizes + unseen
        means.append([((total + unseen * bound) / size).mean(1) for bound in bounds])
    return np.concatenate(means, 1)

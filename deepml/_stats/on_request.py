"""The intervals that `method=` asks for in place of ours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deepml._stats.intervals import ROUGH, ROUNDING, Chosen, Estimate, Method
from deepml._stats.resampling import Array, Resampling, Scorer
from deepml._stats.spread import jackknife


@np.errstate(all="ignore")
def bca(found: Estimate, scorer: Scorer, resampling: Resampling) -> Estimate:
    """The bias-corrected and accelerated bootstrap (Efron 1987)."""
    from scipy.special import ndtr, ndtri

    value, slack = found.value, ROUNDING * abs(found.value)
    draws = np.concatenate([scorer(weights) for weights in resampling.redrawn()])
    below = (draws < value - slack).sum(0) + (draws <= value + slack).sum(0)
    bias = ndtri(below / (2 * (~np.isnan(draws)).sum(0)))
    rough = np.isin(found.traits.kind, ROUGH).any()  # Those take no `LeftOut`.
    left_out: Any = (lambda weights: scorer(weights.dense())) if rough else scorer
    acceleration = np.nan_to_num(jackknife(left_out, value, resampling).skew) / 6
    usable = np.isfinite(bias) & (abs(draws - value) > slack).any(0)

    def ends(tail: float) -> Array:
        z = bias + ndtri([[tail], [1 - tail]])
        shares, each = ndtr(bias + z / (1 - acceleration * z)), np.full(z.shape, np.nan)
        for at in np.flatnonzero(usable):
            each[:, at] = np.nanquantile(draws[:, at], shares[:, at])
        return each

    return _by(found, np.where(usable, Method.BCA, Method.NO_BCA), ends)


def conservative(
    found: Estimate,
    cases: Sequence[Sequence[Array]],
    sample_weight: Array | None,
    resampling: Resampling,
) -> Estimate:
    """Gaffke's bound for each score that has `cases`: for each run, the (N, C) that it averages.

    On zeros and ones that bound is Clopper and Pearson's, so an exact interval stays.
    """
    exact, traits = found.method() == Method.EXACT, found.traits
    bounded = np.isfinite(traits.highest - traits.lowest) & [bool(each) for each in cases]
    weight = np.ones(len(resampling.unit_of_sample)) if sample_weight is None else sample_weight
    draws = {}
    for at in np.flatnonzero(bounded & ~exact & np.isfinite(found.value)).tolist():
        bounds = traits.lowest[at], traits.highest[at]
        draws[at] = np.mean([_gaffke(run, weight, bounds, resampling) for run in cases[at]], 0)

    def ends(tail: float) -> Array:
        each = np.where(exact, found.interval(1 - 2 * tail), np.nan)
        for at, (low, high) in draws.items():
            each[:, at] = np.quantile(low, tail), np.quantile(high, 1 - tail)
        return each

    methods = np.select([exact, bounded], [Method.EXACT, Method.GAFFKE], Method.NO_GAFFKE)
    return _by(found, methods, ends)


def _gaffke(
    cases: Array, weight: Array, bounds: tuple[float, float], resampling: Resampling
) -> Array:
    """(low | high, R): means under Dirichlet weights, with one more unit that lies on a bound.

    That unit is as heavy as the heaviest.
    """
    scored = ~np.isnan(cases)
    by_unit = np.zeros((2, resampling.units, cases.shape[1]))
    for sums, part in zip(by_unit, (np.where(scored, cases, 0), scored), strict=True):
        np.add.at(sums, resampling.unit_of_sample, part * weight[:, None])
    totals, sizes = by_unit[..., by_unit[1].any(0)]
    if not sizes.size:
        return np.full((2, 1), np.nan)
    found = []
    for weights in resampling.reweighed():
        seen, unseen = weights[:, 1:], weights[:, :1] * sizes.max(0)
        total, size = seen @ totals, seen @ sizes + unseen
        found.append([((total + unseen * bound) / size).mean(1) for bound in bounds])
    return np.concatenate(found, 1)


def _by(found: Estimate, methods: Array, ends: Any) -> Estimate:
    methods = np.where(np.isfinite(found.value), methods, Method.NO_VALUE)
    return found._replace(chosen=Chosen(methods, ends))

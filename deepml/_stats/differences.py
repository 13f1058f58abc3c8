"""Whether two scores differ. Each scorer here gives one score, and a difference is b minus a."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from deepml._stats.intervals import ROUNDING, Estimate, Seeds, Traits, measure
from deepml._stats.resampling import Array, LeftOut, Resampling, Scorer
from deepml._stats.seeds import averaged, measure_runs, without_exactness

_SMALLEST_P = 1e-12


class Difference(NamedTuple):
    """The interval leaves out 0 just when the p-value is below 1 - level."""

    value: float
    low: float
    high: float
    p_value: float


def significant(p_value: float, level: float) -> bool:
    return p_value < _alpha(level)


def _alpha(level: float) -> float:
    return round(1 - level, 15)  # 1 - 0.95 is a little above 0.05.


@np.errstate(invalid="ignore")
def permutation_p(joined: Scorer, differs: Array, resampling: Resampling) -> float:
    """The share of swaps, within units, that part the two models at least as far as they are.

    `joined` takes 2N weights: for a's results, then for b's. `differs` (N,) marks at least the
    samples on which those are not the same.
    """

    def both(swapped: Array) -> tuple[Array, Array]:
        as_a = np.concatenate([~swapped, swapped], 1)
        return joined(as_a.astype(np.float64))[:, 0], joined((~as_a).astype(np.float64))[:, 0]

    (a,), (b,) = both(np.zeros((1, len(differs)), bool))
    if not math.isfinite(b - a):
        return math.nan
    swaps, exhaustive = resampling.swapped(differs)
    gaps = np.concatenate([abs(np.subtract(*both(swapped))) for swapped in swaps])
    as_far = (gaps >= abs(b - a) - ROUNDING * max(abs(a), abs(b))).sum()
    observed = 0 if exhaustive else 1
    return float((as_far + observed) / ((~np.isnan(gaps)).sum() + observed))


def sign_p(gains: int, losses: int) -> float:
    """McNemar's exact test: the permutation test of a proportion, at any size."""
    from scipy.stats import binom

    return min(1.0, 2 * float(binom.cdf(min(gains, losses), gains + losses, 0.5)))


def paired(
    a: Scorer, b: Scorer, traits: Traits, resampling: Resampling, level: float, p_value: float
) -> Difference:
    """The difference of two models on the same samples, given its permutation test."""
    found = _measure_gap(a, b, traits, resampling)
    return _agreeing(float(found.value[0]), *_ends(found, level), p_value, level, found.traits)


def paired_runs(
    a: Sequence[Scorer],
    b: Sequence[Scorer],
    differs: Array,
    traits: Traits,
    resampling: Resampling,
    level: float,
) -> Difference:
    """The difference of two means over training runs, all on the same samples.

    `differs` (N,) marks the samples on which the runs are not all the same.
    """
    found = _measure_gap(averaged(a), averaged(b), traits, resampling)
    sides = [measure_runs(runs, traits, resampling).seeds for runs in (a, b) if len(runs) > 1]
    variance = sum(side.error**2 for side in sides)
    if np.all(variance > 0):
        freedom = variance**2 / sum(side.error**4 / side.freedom for side in sides)
        found = found._replace(seeds=Seeds(np.sqrt(variance), freedom))
    # No number of seeds says more than the units that differ could, if all of them agreed.
    differing = len(np.unique(resampling.unit_of_sample[differs]))
    floor = 2.0 ** (1 - min(differing, float(found.traits.support[0])))
    p_value = max(_inverted(lambda level: _ends(found, level)), min(floor, 1.0))
    return _agreeing(float(found.value[0]), *_ends(found, level), p_value, level, found.traits)


@np.errstate(invalid="ignore")
def unpaired(a: Estimate, b: Estimate, level: float) -> Difference:
    """The difference on independent samples, from each side's own interval (Zou and Donner)."""
    value = float(b.value[0] - a.value[0])

    def ends(level: float) -> tuple[float, float]:
        (a_down, a_up), (b_down, b_up) = (x.interval(level)[:, 0] - x.value for x in (a, b))
        return value - math.hypot(b_down, a_up), value + math.hypot(b_up, a_down)

    return Difference(value, *ends(level), _inverted(ends))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction for asking several questions. A NaN is no question."""
    given = np.array(p_values, np.float64)
    order = given.argsort()[: (~np.isnan(given)).sum()]
    given[order] = np.maximum.accumulate(given[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return given.tolist()


def _measure_gap(a: Scorer, b: Scorer, traits: Traits, resampling: Resampling) -> Estimate:
    def gap(weights: Array | LeftOut) -> Array:
        first, second = a(weights), b(weights)
        rounding = abs(second - first) < ROUNDING * abs(first)
        return np.where(rounding, 0, second - first)

    span = traits.highest - traits.lowest
    return measure(gap, without_exactness(traits)._replace(lowest=-span, highest=span), resampling)


def _ends(found: Estimate, level: float) -> tuple[float, float]:
    low, high = found.interval(level)[:, 0].tolist()
    return low, high


def _inverted(ends: Callable[[float], tuple[float, float]]) -> float:
    """The p-value that a family of intervals implies: 1 minus the level at which one reaches 0."""
    from scipy.optimize import brentq

    def clearance(log_p: float) -> float:
        low, high = ends(1 - math.exp(log_p))
        return max(low, -high)

    least = math.log(_SMALLEST_P)
    if math.isnan(clearance(0)):
        return math.nan
    if clearance(0) <= 0:
        return 1.0
    return _SMALLEST_P if clearance(least) > 0 else math.exp(brentq(clearance, least, 0))


def _agreeing(
    value: float, low: float, high: float, p_value: float, level: float, traits: Traits
) -> Difference:
    """Where the interval and the test disagree about 0, the test is the one to trust.

    The end that faces 0 then moves to where a normal estimate with that p-value would have it.
    """
    from scipy.special import ndtri

    if math.isnan(low + p_value) or significant(p_value, level) == (low > 0 or high < 0):
        return Difference(value, low, high, p_value)
    reach = ndtri(_alpha(level) / 2) / min(ndtri(p_value / 2), -ROUNDING)
    end = float(np.clip(value * (1 - reach), traits.lowest[0], traits.highest[0]))
    return Difference(value, *((end, high) if value > 0 else (low, end)), p_value)

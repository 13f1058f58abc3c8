"""Whether two scores differ. Each scorer here gives one score, and a difference is b minus a."""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from deepml._stats.intervals import ROUNDING, Estimate, Kind, Method, Seeds, Traits, measure
from deepml._stats.resampling import Array, LeftOut, Resampling, Scorer
from deepml._stats.seeds import averaged, measure_runs, without_exactness

_SMALLEST_P = 1e-12
# A p-value that rests on no more swaps than this is too coarse to be multiplied by Holm's method.
_FEW_AS_FAR = 10


class Procedure(enum.Enum):
    NONE = enum.auto()
    SAME = enum.auto()
    MCNEMAR = enum.auto()
    ALL_SWAPS = enum.auto()
    RANDOM_SWAPS = enum.auto()
    SEEDS = enum.auto()
    UNPAIRED = enum.auto()


class Difference(NamedTuple):
    """The interval leaves out 0 only if the p-value is below 1 - level."""

    value: float
    low: float
    high: float
    p_value: float
    test: Procedure = Procedure.NONE
    swaps: int = 0  # The random ones that were tried.
    method: Method | None = None  # Of the interval, unless the test has its own.
    widened: bool = False  # Whether the interval was made to hold 0, for the sake of the test.


UNTESTED = Difference(math.nan, math.nan, math.nan, math.nan)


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


def paired_shares(gains: int, losses: int, samples: int, level: float) -> Difference:
    """McNemar's exact test, with the adjusted Wald interval of Bonett and Price (2012)."""
    from scipy.special import bdtr, ndtri

    value, (gained, lost) = (gains - losses) / samples, np.add([gains, losses], 1) / (samples + 2)
    error = math.sqrt((gained + lost - (gained - lost) ** 2) / (samples + 2))

    low, high = (gained - lost + error * ndtri([(1 - level) / 2, (1 + level) / 2])).tolist()
    p_value = min(1.0, 2 * float(bdtr(min(gains, losses), gains + losses, 0.5)))
    ends = max(min(low, value), -1.0), min(max(high, value), 1.0)
    return _widened(Difference(value, *ends, p_value, Procedure.MCNEMAR), level, 1)


def paired(
    a: Scorer, b: Scorer, traits: Traits, resampling: Resampling, level: float, p_value: float
) -> Difference:
    """The difference of two models on the same samples, given its permutation test."""
    return _of_gap(_measure_gap(a, b, traits, resampling), p_value, level)


def swap_test(
    joined: Scorer, differs: Array, resampling: Resampling, level: float, tests: int
) -> tuple[float, int]:
    """The p-value, and the number of random swaps, which is 0 if all swaps were tried.

    As one of many `tests`, a small p-value gets enough swaps to reach a fifth of Holm's limit.
    """
    p_value, enough = permutation_p(joined, differs, resampling), round(5 * tests / _alpha(level))
    if resampling.swapped(differs)[1]:
        return p_value, 0
    if tests > 1 and enough > resampling.resamples and p_value * resampling.resamples < _FEW_AS_FAR:
        return swap_test(
            joined, differs, dataclasses.replace(resampling, resamples=enough), level, 1
        )
    return p_value, resampling.resamples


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
    if len(sides) == 1:  # The single run is one draw from seeds that vary as the other side's do.
        error = np.hypot(sides[0].error, sides[0].of_one_run().error)
        found = found._replace(seeds=sides[0]._replace(error=error))
    elif np.all(variance > 0):
        freedom = variance**2 / sum(side.error**4 / side.freedom for side in sides)
        found = found._replace(seeds=Seeds(np.sqrt(variance), freedom))
    # No number of seeds says more than the units that differ could, if all of them agreed.
    differing = len(np.unique(resampling.unit_of_sample[differs]))
    floor = 2.0 ** (1 - min(differing, float(found.traits.support[0])))
    p_value = max(_inverted(lambda level: _ends(found, level)), min(floor, 1.0))
    return _of_gap(found, p_value, level)._replace(test=Procedure.SEEDS)


@np.errstate(invalid="ignore")
def unpaired(a: Estimate, b: Estimate, level: float) -> Difference:
    """The difference on independent samples, from each side's own interval (Zou and Donner)."""
    value = float(b.value[0] - a.value[0])
    a, b = _with_seeds_of(b, a), _with_seeds_of(a, b)

    def ends(level: float) -> tuple[float, float]:
        (a_down, a_up), (b_down, b_up) = (x.interval(level)[:, 0] - x.value for x in (a, b))
        return value - math.hypot(b_down, a_up), value + math.hypot(b_up, a_down)

    return Difference(value, *ends(level), _inverted(ends), Procedure.UNPAIRED)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction for asking several questions. A NaN is no question."""
    given = np.array(p_values, np.float64)
    order = given.argsort()[: (~np.isnan(given)).sum()]
    given[order] = np.maximum.accumulate(given[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return given.tolist()


def _with_seeds_of(lender: Estimate, found: Estimate) -> Estimate:
    lends = math.isinf(found.seeds.freedom) and math.isfinite(lender.seeds.freedom)
    return found._replace(seeds=lender.seeds.of_one_run()) if lends else found


def _measure_gap(a: Scorer, b: Scorer, traits: Traits, resampling: Resampling) -> Estimate:
    def gap(weights: Array | LeftOut) -> Array:
        first, second = a(weights), b(weights)
        rounding = abs(second - first) < ROUNDING * abs(first)
        return np.where(rounding, 0, second - first)

    span = traits.highest - traits.lowest
    # Noise adds to both sides' gaps, so their difference has no known direction.
    traits = traits._replace(kind=np.where(traits.kind == Kind.GAPS, Kind.KINKED, traits.kind))
    traits = without_exactness(traits)._replace(lowest=-span, highest=span)
    return measure(gap, traits._replace(wald_error=np.nan, optimism=np.nan), resampling)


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


def _of_gap(gap: Estimate, p_value: float, level: float) -> Difference:
    found = Difference(float(gap.value[0]), *_ends(gap, level), p_value)
    return _widened(found, level, gap.traits.highest[0])._replace(method=Method(gap.method()[0]))


def _widened(found: Difference, level: float, span: float) -> Difference:
    """An interval claims no difference that its test does not.

    The end that faces 0 moves out to where a normal estimate with that p-value would have it.
    """
    from scipy.special import ndtri

    value, low, high, p_value = found[:4]
    if not (p_value >= _alpha(level) and (low > 0 or high < 0)):
        return found
    reach = ndtri(_alpha(level) / 2) / min(ndtri(p_value / 2), -ROUNDING)
    end = float(np.clip(value * (1 - reach), -span, span))
    return found._replace(low=min(low, end), high=max(high, end), widened=True)

"""Tests of whether two scores differ. Each scorer gives one score, and a difference is b - a."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from deepml._stats.intervals import (
    ROUNDING,
    Ends,
    Estimate,
    Kind,
    Method,
    Seeds,
    Traits,
    averaged,
    estimate,
    estimate_runs,
    quantile,
)
from deepml._stats.resampling import Array, LeftOut, Resampling, Scorer
from deepml._stats.textbook import delong_error

SMALLEST_SHOWN = 0.001
_SMALLEST_P = 1e-12
# A p-value based on fewer extreme swaps than this is too coarse for Holm's correction.
_FEW_AS_FAR = 10


class Procedure(enum.Enum):
    """The test that a p-value comes from."""

    NONE = enum.auto()
    SAME = enum.auto()
    MCNEMAR = enum.auto()
    ALL_SWAPS = enum.auto()
    RANDOM_SWAPS = enum.auto()
    DELONG = enum.auto()
    SEEDS = enum.auto()
    UNPAIRED = enum.auto()


class Difference(NamedTuple):
    """A tested difference. Its interval leaves out 0 only if the p-value is below 1 - level."""

    value: float
    low: float
    high: float
    p_value: float
    test: Procedure = Procedure.NONE
    swaps: int = 0  # The number of random swaps that were tried.
    method: Method | None = None  # The interval's method, unless the test brings its own.
    widened: bool = False  # Whether the interval was widened to hold 0, to agree with the test.
    is_bound: bool = False  # Whether the p-value is the least that its swaps can give.


class Swaps(NamedTuple):
    """The outcome of a permutation test."""

    p_value: float
    drawn: int  # The random swaps, or 0 if all swaps were tried.
    as_far: int = 0  # The swaps whose difference was at least as large as the observed one.

    def is_coarse(self, wanted: int) -> bool:
        """Tell whether the p-value is so near its floor that `wanted` swaps would do better."""
        return 0 < self.drawn < wanted and self.p_value * self.drawn < _FEW_AS_FAR


IDENTICAL = Difference(0.0, 0.0, 0.0, 1.0, Procedure.SAME)
UNTESTED = Difference(math.nan, math.nan, math.nan, math.nan)


def significant(p_value: float, level: float) -> bool:
    return p_value < _alpha(level)


def _alpha(level: float) -> float:
    return round(1 - level, 15)  # 1 - 0.95 is a little above 0.05.


@np.errstate(invalid="ignore")
def permutation_test(joined: Scorer, differs: Array, resampling: Resampling) -> list[Swaps]:
    """Find, for each of K scores, the share of swaps with at least the observed difference.

    `joined` takes 2N weights: for a's results, then for b's. `differs` (N,) marks at least the
    samples on which those are not the same. The models trade places within units.
    """

    def both(swapped: Array) -> tuple[Array, Array]:
        as_a = np.concatenate([~swapped, swapped], 1)
        return joined(as_a.astype(np.float64)), joined((~as_a).astype(np.float64))

    (a,), (b,) = both(np.zeros((1, len(differs)), bool))
    if not np.isfinite(b - a).any():
        return [Swaps(math.nan, 0)] * len(a)
    swaps, exhaustive = resampling.swapped(differs)
    gaps = np.concatenate([abs(np.subtract(*both(swapped))) for swapped in swaps])
    as_far = (gaps >= abs(b - a) - ROUNDING * np.maximum(abs(a), abs(b))).sum(0)
    observed, drawn = (0, 0) if exhaustive else (1, resampling.resamples)
    p_values = (as_far + observed) / ((~np.isnan(gaps)).sum(0) + observed)
    p_values[~np.isfinite(b - a)] = math.nan
    return list(map(Swaps, p_values.tolist(), [drawn] * len(a), as_far.tolist()))


def swaps_for(tests: int, level: float, shown: bool) -> list[int]:
    """List the growing numbers of swaps for refining a small p-value, one of `tests` in all.

    The first lets it reach a fifth of the limit of significance after its correction. If it is
    `shown`, the second lets it get below 0.001.
    """
    to_decide = [round(5 * tests / _alpha(level))] if tests > 1 else []
    return [*to_decide, round(tests / SMALLEST_SHOWN)] if shown else to_decide


def paired_areas(a: tuple[Array, Array], b: tuple[Array, Array], level: float) -> Difference:
    """Run the test of DeLong et al. (1988) on two models' placements of the same samples."""
    from scipy.special import ndtr

    gaps = b[0] - a[0], b[1] - a[1]
    value, error = float(gaps[0].mean()) if len(gaps[0]) else math.nan, delong_error(*gaps)
    if not error > ROUNDING:
        return UNTESTED._replace(value=value)
    half = float(quantile((1 - level) / 2)) * error
    ends = max(value - half, -1.0), min(value + half, 1.0)
    return Difference(value, *ends, 2 * float(ndtr(-abs(value) / error)), Procedure.DELONG)


def paired_shares(gains: int, losses: int, samples: int, level: float) -> Difference:
    """Run McNemar's exact test, with the adjusted Wald interval of Bonett and Price (2012)."""
    from scipy.special import bdtr, ndtri

    value, (gained, lost) = (gains - losses) / samples, np.add([gains, losses], 1) / (samples + 2)
    error = math.sqrt((gained + lost - (gained - lost) ** 2) / (samples + 2))

    low, high = (gained - lost + error * ndtri([(1 - level) / 2, (1 + level) / 2])).tolist()
    p_value = min(1.0, 2 * float(bdtr(min(gains, losses), gains + losses, 0.5)))
    ends = max(min(low, value), -1.0), min(max(high, value), 1.0)
    return _widened(Difference(value, *ends, p_value, Procedure.MCNEMAR), level, 1)


def paired(
    a: Scorer, b: Scorer, traits: Traits, resampling: Resampling, level: float, test: Swaps
) -> Difference:
    """Estimate the difference of two models on the same samples, given its permutation test."""
    result = _of_gap(_estimate_gap(a, b, traits, resampling), test.p_value, level)
    procedure = Procedure.RANDOM_SWAPS if test.drawn else Procedure.ALL_SWAPS
    is_bound = test.drawn > 0 and test.as_far == 0 and test.p_value > 0
    return result._replace(test=procedure, swaps=test.drawn, is_bound=is_bound)


def paired_runs(
    a: Sequence[Scorer],
    b: Sequence[Scorer],
    differs: Array,
    traits: Traits,
    resampling: Resampling,
    level: float,
) -> Difference:
    """Test the difference of two means over training runs, all on the same samples.

    `differs` (N,) marks the samples on which the runs are not all the same.
    """
    result = _estimate_gap(averaged(a), averaged(b), traits, resampling)
    sides = [estimate_runs(runs, traits, resampling).seeds for runs in (a, b) if len(runs) > 1]
    variance = sum(side.error**2 for side in sides)
    if len(sides) == 1:  # The single run is one draw from seeds that vary as the other side's do.
        error = np.hypot(sides[0].error, sides[0].of_one_run().error)
        result = result._replace(seeds=sides[0]._replace(error=error))
    elif variance > 0:
        freedom = variance**2 / sum(side.error**4 / side.freedom for side in sides)
        result = result._replace(seeds=Seeds(np.sqrt(variance), freedom))
    # However many seeds, the p-value is no smaller than a sign test of the differing units.
    differing = len(np.unique(resampling.unit_of_sample[differs]))
    floor = 2.0 ** (1 - min(differing, float(result.traits.units)))
    p_value = max(_inverted(result.interval), min(floor, 1.0))
    return _of_gap(result, p_value, level)._replace(test=Procedure.SEEDS)


@np.errstate(invalid="ignore")
def unpaired(a: Estimate, b: Estimate, level: float) -> Difference:
    """Test a difference on independent samples, from each side's interval (Zou and Donner)."""
    value = float(b.value - a.value)
    a, b = _with_seeds_of(b, a), _with_seeds_of(a, b)

    def ends(level: float) -> Ends:
        (a_down, a_up), (b_down, b_up) = (np.subtract(x.interval(level), x.value) for x in (a, b))
        return value - math.hypot(b_down, a_up), value + math.hypot(b_up, a_down)

    return Difference(value, *ends(level), _inverted(ends), Procedure.UNPAIRED)


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct p-values for their number, by Holm's method. NaN does not count."""
    given = np.array(p_values, np.float64)
    order = given.argsort()[: (~np.isnan(given)).sum()]
    given[order] = np.maximum.accumulate(given[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return given.tolist()


def _with_seeds_of(lender: Estimate, result: Estimate) -> Estimate:
    lends = math.isinf(result.seeds.freedom) and math.isfinite(lender.seeds.freedom)
    return result._replace(seeds=lender.seeds.of_one_run()) if lends else result


def _estimate_gap(a: Scorer, b: Scorer, traits: Traits, resampling: Resampling) -> Estimate:
    def gap(weights: Array | LeftOut) -> Array:
        first, second = a(weights), b(weights)
        rounding = abs(second - first) < ROUNDING * abs(first)
        return np.where(rounding, 0, second - first)

    span = traits.highest - traits.lowest
    # Noise adds to both sides' gaps, so their difference has no known direction.
    kind = Kind.KINKED if traits.kind is Kind.GAPS else traits.combined().kind
    return estimate(gap, [Traits(kind, -span, span, traits.units, traits.freedom)], resampling)[0]


def _inverted(ends: Callable[[float], Ends]) -> float:
    """Return the p-value that intervals imply: 1 minus the level at which one reaches 0."""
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
    result = Difference(float(gap.value), *gap.interval(level), p_value)
    return _widened(result, level, gap.traits.highest)._replace(method=gap.method)


def _widened(result: Difference, level: float, span: float) -> Difference:
    """Widen an interval to hold 0 if its test finds no difference.

    The end that faces 0 moves out to where a normal estimate with that p-value would have it.
    """
    from scipy.special import ndtri

    value, low, high, p_value = result[:4]
    if not (p_value >= _alpha(level) and (low > 0 or high < 0)):
        return result
    reach = ndtri(_alpha(level) / 2) / min(ndtri(p_value / 2), -ROUNDING)
    end = float(np.clip(value * (1 - reach), -span, span))
    return result._replace(low=min(low, end), high=max(high, end), widened=True)

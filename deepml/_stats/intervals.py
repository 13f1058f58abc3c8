"""Our intervals, which keep their level on small samples. benchmarks/coverage.py checks that.

`estimate` measures a score's spread. `Estimate.method` then picks the method from the score's
`Traits`, and `Estimate.interval` applies it.
"""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from deepml._stats.resampling import (
    Array,
    LeftOut,
    Resampling,
    Scorer,
    Spread,
    bootstrap,
    jackknife,
)

Ends = tuple[float, float]
NO_ENDS = math.nan, math.nan

# An error below this share of the score is rounding.
ROUNDING = 1e-12
# A small sample seldom shows its own outliers, so a unit is taken to be at least this skewed
# towards the side on which the score has more room. Skew adds at most this share to one side.
_ASSUMED_SKEW = 3.0
_MOST_LEAN = 0.5
# Caps a side, in half widths. On the log scale, a few unlike units would make it enormous.
_MOST_BEND = 5
# At a kink, bias grows as the noise does. A redrawn sample has only root 2 times the noise, so the
# bootstrap sees 0.4 of the bias on average, and less where the bias is largest.
_BIAS_AT_A_KINK = 4.0
# Gaps far from 0 lie on no kink. That is trusted beyond this many units, and where the
# bias is less than this share of the score. If all gaps are truly 0, that share is about 0.4.
FEW_FOR_GAPS, _ALL_NOISE = 300, 0.25


class Kind(enum.Enum):
    """The sort of score, which decides how its interval is made."""

    PROPORTION = enum.auto()  # Of independent samples that are each right or wrong.
    MEAN_OF_PROPORTIONS = enum.auto()  # Of disjoint samples, as in balanced accuracy.
    COUNTED = enum.auto()  # Any other smooth score of single predictions: F1, AUROC.
    MEASURED = enum.auto()  # A smooth score of amounts that may have outliers: IoU, RMSE.
    STEPPED = enum.auto()  # Jumps as a threshold moves: the sensitivity at a specificity.
    KINKED = enum.auto()  # Takes minima: the worst tenth.
    GAPS = enum.auto()  # Sums absolute gaps, which noise makes larger: a calibration error.


NOT_SMOOTH = Kind.STEPPED, Kind.KINKED, Kind.GAPS
WITH_OUTLIERS = Kind.MEASURED, Kind.KINKED, Kind.GAPS
_BY_FORMULA = Kind.PROPORTION, Kind.MEAN_OF_PROPORTIONS


class Method(enum.Enum):
    """How an interval came about, or why there is none."""

    EXACT = enum.auto()
    ADJUSTED_WALD = enum.auto()
    JACKKNIFE = enum.auto()
    BOOTSTRAP = enum.auto()
    UNSEEN = enum.auto()
    BCA = enum.auto()
    GAFFKE = enum.auto()
    DELONG = enum.auto()
    NO_VALUE = enum.auto()
    TOO_FEW = enum.auto()
    NO_SPREAD = enum.auto()
    NO_BCA = enum.auto()
    NO_GAFFKE = enum.auto()
    NO_DELONG = enum.auto()
    NO_VARIANCE = enum.auto()


class Wald(NamedTuple):
    """The adjusted Wald interval of a mean of independent proportions (Price and Bonett 2004)."""

    shift: float  # The interval's middle, minus the score.
    error: float

    @classmethod
    def of(cls, shares: Array, trials: Array) -> "Wald":
        """Add two successes and two failures, spread evenly over the proportions.

        That is too little for very many of them, so the error is no less than the unbiased one.
        """
        added = 2 / len(shares)
        adjusted = (shares * trials + added) / (trials + 2 * added)
        variance = max(
            (adjusted * (1 - adjusted) / (trials + 2 * added)).sum(),
            (shares * (1 - shares) / (trials - 1).clip(min=1)).sum(),
        )
        return cls((adjusted - shares).mean(), np.sqrt(variance) / len(shares))

    def ends(self, value: float, tail: float) -> Ends:
        middle, half = value + self.shift, quantile(tail) * self.error
        return min(middle - half, value), max(middle + half, value)


class Traits(NamedTuple):
    """The properties of a score that select and adjust its interval, known before resampling."""

    kind: Kind
    lowest: float = -math.inf
    highest: float = math.inf
    units: float = math.inf  # How many units it depends on. A class in five images has five.
    freedom: float = math.inf  # A limit to the degrees of freedom, if few units weigh the most.
    trials: float | None = None  # The effective sample size of a weighted proportion.
    wald: Wald | None = None  # Set for a mean of proportions.
    optimism: float | None = None  # The known bias of a score v, divided by v (1 - v).

    def combined(self) -> "Traits":
        """Return the traits of a mean or a difference of such scores, which is no proportion."""
        kind = Kind.COUNTED if self.kind in _BY_FORMULA else self.kind
        return self._replace(kind=kind, trials=None)


class Seeds(NamedTuple):
    """The standard error that training seeds add to a mean over several runs."""

    error: float = 0.0
    freedom: float = math.inf

    def of_one_run(self) -> "Seeds":
        return Seeds(self.error * math.sqrt(self.freedom + 1), self.freedom)


class Requested(NamedTuple):
    """An interval by a method that the user asked for."""

    method: Method
    ends: Callable[[float], Ends] = lambda tail: NO_ENDS  # Takes the probability in each tail.


class Estimate(NamedTuple):
    """A score with all that its interval needs, at any level. Its floats are NumPy's."""

    value: float
    spread: Spread
    traits: Traits
    seeds: Seeds = Seeds()
    requested: Requested | None = None

    @property
    def method(self) -> Method:
        traits, error = self.traits, self.spread.error
        if not math.isfinite(self.value):
            return Method.NO_VALUE
        if self.requested:
            return self.requested.method
        if traits.kind is Kind.PROPORTION and traits.units >= 1:
            return Method.EXACT
        if traits.kind is Kind.MEAN_OF_PROPORTIONS:
            return Method.ADJUSTED_WALD
        if traits.units <= 1 or not math.isfinite(error):
            return Method.TOO_FEW
        if error <= ROUNDING * abs(self.value):  # All units score alike.
            if math.isfinite(traits.highest - traits.lowest):
                return Method.UNSEEN
            if self.seeds.error == 0:
                return Method.NO_SPREAD
        return Method.BOOTSTRAP if traits.kind in NOT_SMOOTH else Method.JACKKNIFE

    @np.errstate(all="ignore")
    def interval(self, level: float) -> Ends:
        tail, value, traits = (1 - level) / 2, self.value, self.traits
        low, high = self.requested.ends(tail) if self.requested else self._own_interval(tail)
        if self.seeds.error and (half := quantile(tail, self.seeds.freedom) * self.seeds.error):
            low, high = value - np.hypot(low - value, half), value + np.hypot(high - value, half)
        low, high = (float(min(max(end, traits.lowest), traits.highest)) for end in (low, high))
        return low, high

    def _own_interval(self, tail: float) -> Ends:
        method, value, traits = self.method, self.value, self.traits
        if method is Method.EXACT:
            ends = _clopper_pearson(round(value * traits.units), traits.units, tail)
        elif method is Method.ADJUSTED_WALD and traits.wald:
            ends = traits.wald.ends(value, tail)
        elif method is Method.UNSEEN:
            ends = self._unseen(tail)
        elif method in (Method.JACKKNIFE, Method.BOOTSTRAP):
            ends = self._student(tail)
        else:
            return NO_ENDS
        # The jackknife underestimates the error if a few heavy samples happen to be right, or
        # a small class has no mistake. So the interval also covers the closed-form ones.
        if traits.trials is not None:
            ends = _holding(ends, _clopper_pearson(value * traits.trials, traits.trials, tail))
        return _holding(ends, traits.wald.ends(value, tail)) if traits.wald else ends

    def _unseen(self, tail: float) -> Ends:
        """Return ends that allow for a share of the population that the sample has missed."""
        value, share = self.value, 1 - tail ** (1 / self.traits.units)
        bounds = self.traits.lowest, self.traits.highest
        low, high = (value + share * (b - value) if math.isfinite(b) else math.nan for b in bounds)
        return low, high

    def _student(self, tail: float) -> Ends:
        """Return Student's interval, adjusted for the score's bounds, skew and bias."""
        value, spread, traits = self.value, self.spread, self.traits
        half = quantile(tail, max(min(traits.freedom, spread.freedom), 1)) * spread.error
        below, above = value - traits.lowest, traits.highest - value
        down, up = _toward_bound(half, below, above), _toward_bound(half, above, below)
        if traits.kind in WITH_OUTLIERS:
            down = np.maximum(down, half * _lean(-spread.skew, below, above, traits.units, tail))
            up = np.maximum(up, half * _lean(spread.skew, above, below, traits.units, tail))
        if traits.kind is Kind.GAPS:  # Noise only ever adds to gaps, so both ends come down.
            up = max(up - max(spread.bias, 0), 0)
        bias = self._bias()
        ends = value - down - max(bias, 0), value + up - min(bias, 0)
        if below == 0 or above == 0:  # At a bound, the sample says nothing of the mistakes.
            low, high = self._unseen(tail)
            return np.fmin(ends[0], low), np.fmax(ends[1], high)
        return ends

    def _bias(self) -> float:
        """Return the bias that the interval allows for."""
        value, (error, bias, _, _), traits = self.value, self.spread, self.traits
        if traits.optimism is not None:
            return traits.optimism * value * (1 - value)
        if traits.kind is Kind.COUNTED:  # A bias far within the error is mostly noise.
            return bias - min(max(bias, -error / 8), error / 8)
        if traits.kind is Kind.KINKED:
            return bias * _BIAS_AT_A_KINK
        if traits.kind is Kind.GAPS:
            at_kinks = min(max(FEW_FOR_GAPS / traits.units, bias / value / _ALL_NOISE), 1)
            return bias * (1 + (_BIAS_AT_A_KINK - 1) * at_kinks)
        return bias


def _holding(ends: Ends, other: Ends) -> Ends:
    return min(ends[0], other[0]), max(ends[1], other[1])


def _toward_bound(half: float, room: float, other_room: float) -> float:
    """Return the length of one side of an interval that is symmetric on an unbounded scale.

    That is the logit for two bounds, the logarithm for one, and the score's own scale for none.
    `room` is the distance to this side's bound.
    """
    slope = 1 / room + 1 / other_room
    if not 0 < slope < math.inf:
        return half
    length = 1 / (slope / np.expm1(min(half * slope, 700)) + 1 / room)
    return min(length, _MOST_BEND * half) if math.isinf(room + other_room) else length


def _lean(skew: float, room: float, other_room: float, units: float, tail: float) -> float:
    """Return the least length of one side, in half widths, given the skew toward that side."""
    more_room = (1 / other_room - 1 / room) / (1 / other_room + 1 / room)
    if more_room == -1:  # A score with one bound shrinks with its error, so that side may be short.
        return 0
    assumed = 0 if math.isnan(more_room) else _ASSUMED_SKEW * more_room / math.sqrt(units)
    # The first term of the Cornish-Fisher expansion of Student's statistic.
    z = max(quantile(tail), ROUNDING)
    return 1 + min(max(max(skew, assumed) * (2 * z**2 + 1) / (6 * z), 0), _MOST_LEAN)


def _clopper_pearson(right: float, trials: float, tail: float) -> Ends:
    from scipy.special import betaincinv

    wrong = trials - right
    low = 0 if right <= 0 else betaincinv(right, wrong + 1, tail)
    return low, 1 if wrong <= 0 else 1 - betaincinv(wrong, right + 1, tail)


@functools.lru_cache(maxsize=64)
def quantile(tail: float, freedom: float = math.inf) -> float:
    """Return the upper quantile of Student's distribution, by default the normal one."""
    from scipy.special import stdtrit

    return -stdtrit(min(freedom, 1e9), tail)


@np.errstate(invalid="ignore")  # A score may be infinite.
def estimate(scorer: Scorer, traits: Sequence[Traits], resampling: Resampling) -> list[Estimate]:
    """Compute K scores, and measure each one's spread by the jackknife or the bootstrap."""
    values, units = scorer(resampling.as_given())[0], resampling.units
    spreads, estimates = {}, []
    for at, (value, own) in enumerate(zip(values, traits, strict=True)):
        spread = Spread()
        if units > 1 and math.isfinite(value) and own.kind not in _BY_FORMULA:
            measure = bootstrap if own.kind in NOT_SMOOTH else jackknife
            if measure not in spreads:
                spreads[measure] = measure(scorer, values, resampling)
            spread = spreads[measure][at]
        lowest, highest = min(own.lowest, value), max(own.highest, value)
        if lowest < own.lowest - ROUNDING or highest > own.highest + ROUNDING:
            lowest, highest = -math.inf, math.inf  # A user's metric has stated wrong bounds.
        own = own._replace(lowest=lowest, highest=highest, units=min(own.units, units))
        estimates.append(Estimate(value, spread, own))
    return estimates


def averaged(runs: Sequence[Scorer]) -> Scorer:
    return (lambda weights: np.mean([run(weights) for run in runs], 0)) if runs[1:] else runs[0]


def estimate_runs(runs: Sequence[Scorer], traits: Traits, resampling: Resampling) -> Estimate:
    """Estimate the mean score of training runs, covering both the test sample and the seeds.

    Runs differ on a test set partly by that set's luck, which the samples' error holds already.
    Only the rest of their variance is laid to the seeds.
    """
    count = len(runs)

    def mean_and_deviations(weights: Array | LeftOut) -> Array:
        each = np.array([run(weights) for run in runs])
        return np.concatenate([each.mean(0), *(each - each.mean(0))], 1)

    mean, *each = estimate(mean_and_deviations, [traits.combined()] * (count + 1), resampling)
    excess = sum(run.value**2 - np.nan_to_num(run.spread.error) ** 2 for run in each)
    return mean._replace(seeds=Seeds(np.sqrt(max(excess, 0) / (count - 1) / count), count - 1))

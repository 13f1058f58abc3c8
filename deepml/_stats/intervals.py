"""Intervals that keep their level on small samples. benchmarks/coverage.py checks that."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from deepml._stats.resampling import Array, Resampling, Scorer
from deepml._stats.spread import Spread, bootstrap, jackknife

# An error below this share of the score is rounding.
ROUNDING = 1e-12
# A small sample seldom shows its own outliers, so a unit is taken to be at least this skewed
# towards the side on which the score has more room. Skew adds at most this share to one side.
_ASSUMED_SKEW = 3.0
_MOST_LEAN = 0.5
# On the log scale, two or three unlike units would put an end at millions of times the score.
_MOST_BEND = 5
# At a kink, bias grows as the noise does. A redrawn sample has only root 2 times the noise, so the
# bootstrap sees 0.4 of the bias on average, and less where the bias is largest.
_BIAS_AT_A_KINK = 4.0
# Gaps that are clear of 0 lie on no kink. That can be trusted beyond so many units, and where the
# bias is less than this share of the score. If all gaps are truly 0, that share is about 0.4.
FEW_FOR_GAPS, _ALL_NOISE = 300, 0.25


class Kind(enum.IntEnum):
    PROPORTION = enum.auto()  # of independent samples that are each right or wrong
    COUNTED = enum.auto()  # any other smooth score of single predictions: F1, AUROC
    MEASURED = enum.auto()  # a smooth score of amounts that may have outliers: IoU, RMSE
    STEPPED = enum.auto()  # jumps as a cut moves: the sensitivity at a specificity
    KINKED = enum.auto()  # takes minima: the worst tenth
    GAPS = enum.auto()  # sums absolute gaps, which noise makes larger: a calibration error
    PROPORTIONS = enum.auto()  # the mean of several, each of other samples: balanced accuracy


ROUGH = (Kind.STEPPED, Kind.KINKED, Kind.GAPS)
BY_FORMULA = (Kind.PROPORTION, Kind.PROPORTIONS)
_WITH_OUTLIERS = (Kind.MEASURED, Kind.KINKED, Kind.GAPS)


class Method(enum.IntEnum):
    """How an interval came about, or why there is none."""

    EXACT = enum.auto()
    ADJUSTED_WALD = enum.auto()
    JACKKNIFE = enum.auto()
    BOOTSTRAP = enum.auto()
    UNSEEN = enum.auto()
    NO_VALUE = enum.auto()
    TOO_FEW = enum.auto()
    NO_SPREAD = enum.auto()
    BCA = enum.auto()
    NO_BCA = enum.auto()
    GAFFKE = enum.auto()
    NO_GAFFKE = enum.auto()


class Traits(NamedTuple):
    """What is known of K scores beforehand. Each field is (K,), or one value for all."""

    kind: Any
    lowest: Any = -np.inf
    highest: Any = np.inf
    support: Any = np.inf  # the units that the score rests on, if those are not all
    freedom: Any = np.inf  # a limit to the degrees of freedom, from the same knowledge
    trials: Any = np.nan  # of a weighted proportion: as many equal samples as it is worth
    # Of a mean of proportions: what `adjusted_wald` gives.
    wald_shift: Any = np.nan
    wald_error: Any = np.nan
    # Of a score v that runs high on few units: the bias to allow for, over v (1 - v).
    optimism: Any = np.nan

    def for_each(self, scores: int) -> "Traits":
        return Traits(*(np.broadcast_to(field, scores) for field in self))


class Seeds(NamedTuple):
    """What training again would add to the error of a mean over several runs."""

    error: Any = 0.0
    freedom: Any = np.inf

    def of_one_run(self) -> "Seeds":
        return Seeds(self.error * np.sqrt(self.freedom + 1), self.freedom)


class Chosen(NamedTuple):
    """Intervals by a method that was asked for."""

    method: Array
    ends: Callable[[float], Array]  # From the share in each tail to (low | high, K).


class Estimate(NamedTuple):
    """K scores with all that their intervals need, at any level."""

    value: Array
    spread: Spread
    traits: Traits
    seeds: Seeds = Seeds()
    chosen: Chosen | None = None

    def method(self) -> Array:
        if self.chosen is not None:
            return self.chosen.method
        value, error, traits = self.value, self.spread.error, self.traits
        flat = error <= ROUNDING * abs(value)
        cases = {
            Method.NO_VALUE: ~np.isfinite(value),
            Method.EXACT: (traits.kind == Kind.PROPORTION) & (traits.support >= 1),
            Method.ADJUSTED_WALD: traits.kind == Kind.PROPORTIONS,
            Method.TOO_FEW: (traits.support <= 1) | ~np.isfinite(error),
            Method.UNSEEN: flat & np.isfinite(traits.highest - traits.lowest),
            Method.NO_SPREAD: flat & (self.seeds.error == 0),
            Method.BOOTSTRAP: np.isin(traits.kind, ROUGH),
        }
        return np.select(list(cases.values()), list(cases), Method.JACKKNIFE)

    @np.errstate(all="ignore")
    def interval(self, level: float) -> Array:
        """(low | high, K)."""
        tail, traits = (1 - level) / 2, self.traits
        ends = self._ours(tail) if self.chosen is None else self.chosen.ends(tail)
        by_seeds = _quantile(tail, self.seeds.freedom) * self.seeds.error
        down, up = np.hypot(ends - self.value, by_seeds)
        ends = np.where(by_seeds == 0, ends, [self.value - down, self.value + up])
        return np.clip(ends, traits.lowest, traits.highest)

    def _ours(self, tail: float) -> Array:
        method, traits, wald = self.method(), self.traits, self._wald(tail)
        ends = np.select(
            [
                method == Method.EXACT,
                method == Method.ADJUSTED_WALD,
                method == Method.UNSEEN,
                (method == Method.JACKKNIFE) | (method == Method.BOOTSTRAP),
            ],
            [self._exact(tail), wald, self._unseen(tail), self._student(tail)],
            np.nan,
        )
        # A few heavy samples that happen to be right hide their noise from the jackknife, and so
        # does a small class without a mistake.
        weighted = _clopper_pearson(self.value * traits.trials, traits.trials, tail)
        for least in (weighted, wald):
            ends = np.where([least[0] < ends[0], least[1] > ends[1]], least, ends)
        return ends

    def _wald(self, tail: float) -> Array:
        middle = self.value + self.traits.wald_shift
        half = _quantile(tail, np.inf) * self.traits.wald_error
        return np.array(
            [np.minimum(middle - half, self.value), np.maximum(middle + half, self.value)]
        )

    def _exact(self, tail: float) -> Array:
        trials = self.traits.support
        return _clopper_pearson(np.round(self.value * trials), trials, tail)

    def _unseen(self, tail: float) -> Array:
        """All units score alike, but a share of the population may score anything, unseen."""
        share = 1 - tail ** (1 / self.traits.support)
        bounds = np.array([self.traits.lowest, self.traits.highest])
        return self.value + share * np.where(np.isinf(bounds), np.nan, bounds - self.value)

    def _student(self, tail: float) -> Array:
        value, spread, traits = self.value, self.spread, self.traits
        freedom = np.fmin(spread.freedom, traits.freedom).clip(min=1)
        half = _quantile(tail, freedom) * spread.error
        down, up = _bent(half, value - traits.lowest, traits.highest - value)
        leaning = np.maximum([down, up], half * self._lean(tail))
        down, up = np.where(np.isin(traits.kind, _WITH_OUTLIERS), leaning, [down, up])

        bias = self._bias()
        # Noise only ever adds to gaps, so both ends come down.
        up = np.where(traits.kind == Kind.GAPS, (up - spread.bias.clip(min=0)).clip(min=0), up)
        low, high = value - down - bias.clip(min=0), value + up - bias.clip(max=0)
        # On a bound, the sample shows nothing of the mistakes that the model does make.
        on_bound = (value == traits.lowest) | (value == traits.highest)
        unseen = np.where(on_bound, self._unseen(tail), np.nan)
        return np.array([np.fmin(low, unseen[0]), np.fmax(high, unseen[1])])

    def _bias(self) -> Array:
        """What an interval allows for."""
        bias, error, kind = self.spread.bias, self.spread.error, self.traits.kind
        # A bias within a fraction of the error costs no coverage, and is mostly noise.
        slight = np.clip(bias, -error / 8, error / 8)
        at_kinks = np.fmax(FEW_FOR_GAPS / self.traits.support, bias / self.value / _ALL_NOISE)
        faded = 1 + (_BIAS_AT_A_KINK - 1) * at_kinks.clip(max=1)
        known = self.traits.optimism * self.value * (1 - self.value)
        return np.select(
            [~np.isnan(known), kind == Kind.COUNTED, kind == Kind.KINKED, kind == Kind.GAPS],
            [known, bias - slight, bias * _BIAS_AT_A_KINK, bias * faded],
            bias,
        )

    def _lean(self, tail: float) -> Array:
        """(down | up, K): each side's least length, in units of the plain half width."""
        value, traits = self.value, self.traits
        near_low, near_high = 1 / (value - traits.lowest), 1 / (traits.highest - value)
        room_above = np.nan_to_num((near_low - near_high) / (near_low + near_high))
        assumed = _ASSUMED_SKEW * room_above / np.sqrt(traits.support)
        sides = np.array([[-1], [1]])
        skew = np.maximum(sides * self.spread.skew, sides * assumed)
        # The first term of the Cornish-Fisher expansion of Student's statistic.
        z = np.maximum(_quantile(tail, np.inf), ROUNDING)
        lean = 1 + np.clip(skew * (2 * z**2 + 1) / (6 * z), 0, _MOST_LEAN)
        # A score with one bound shrinks with its error, so the side of that bound may be short.
        return np.where(sides * room_above == -1, 0, lean)


def adjusted_wald(shares: Array, trials: Array) -> tuple[float, float]:
    """For the mean of independent proportions: the shift of its interval's middle, and its error.

    Two successes and two failures are dealt over them (Price and Bonett 2004). That is too little
    for very many, so the error is no less than the unbiased one.
    """
    added = 2 / len(shares)
    adjusted = (shares * trials + added) / (trials + 2 * added)
    variance = max(
        (adjusted * (1 - adjusted) / (trials + 2 * added)).sum(),
        (shares * (1 - shares) / (trials - 1).clip(min=1)).sum(),
    )
    return (adjusted - shares).mean(), np.sqrt(variance) / len(shares)


def _clopper_pearson(right: Array, trials: Array, tail: float) -> Array:
    from scipy.special import betaincinv

    wrong = trials - right
    low = np.where(right <= 0, 0, betaincinv(right, wrong + 1, tail))
    return np.array([low, np.where(wrong <= 0, 1, 1 - betaincinv(wrong, right + 1, tail))])


def _quantile(tail: float, freedom: Any) -> Array:
    from scipy.special import stdtrit

    return -stdtrit(np.minimum(freedom, 1e9), tail)


def _bent(half: Array, below: Array, above: Array) -> Array:
    """(down | up, K) of an interval that is even on a scale which puts the bounds at infinity.

    That is the logit for two bounds, the logarithm for one, and the score's own scale for none.
    `below` and `above` are the distances to the bounds.
    """
    slope = 1 / below + 1 / above
    grown = np.expm1(np.minimum(half * slope, 700))
    bent = 1 / (slope / grown + 1 / np.array([below, above]))
    bent = np.where(np.isinf(below + above), np.minimum(bent, _MOST_BEND * half), bent)
    return np.where((slope > 0) & (slope < np.inf), bent, half)


@np.errstate(invalid="ignore")  # A score may be infinite.
def measure(scorer: Scorer, traits: Traits, resampling: Resampling) -> Estimate:
    """Score the samples as given, and again as often as the kinds of these scores need."""
    value = scorer(resampling.as_given())[0]
    traits = traits.for_each(len(value))
    outside = (value < traits.lowest - ROUNDING) | (value > traits.highest + ROUNDING)
    traits = traits._replace(
        lowest=np.where(outside, -np.inf, np.fmin(traits.lowest, value)),
        highest=np.where(outside, np.inf, np.fmax(traits.highest, value)),
        support=np.minimum(traits.support, resampling.units),
    )
    spread = Spread.unknown(len(value))
    rough = np.isin(traits.kind, ROUGH)
    for way, wanted in (
        (bootstrap, rough),
        (jackknife, ~rough & ~np.isin(traits.kind, BY_FORMULA)),
    ):
        if resampling.units > 1 and (wanted & np.isfinite(value)).any():
            spread = Spread(*np.where(wanted, way(scorer, value, resampling), spread))
    return Estimate(value, spread, traits)

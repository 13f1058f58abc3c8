"""Scoring a test set again, with units left out, redrawn or swapped, to see how a score varies."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class LeftOut(NamedTuple):
    """Rows of weights that are 1, but for a 0 at each (`row`, `sample`). `row` is ascending."""

    rows: int
    samples: int
    row: Array
    sample: Array

    def dense(self) -> Array:
        weights = np.ones((self.rows, self.samples))
        weights[self.row, self.sample] = 0
        return weights

    def split(self, step: int) -> Iterator["LeftOut"]:
        for first in range(0, self.rows, step):
            at = slice(*self.row.searchsorted([first, first + step]))
            rows = min(step, self.rows - first)
            yield LeftOut(rows, self.samples, self.row[at] - first, self.sample[at])


# Maps R rows of sample weights, float64 (R, N) or `LeftOut`, to K scores under each: (R, K).
Scorer = Callable[[Array | LeftOut], Array]

# Weights are made this many at a time, and in at most this many rows, which bounds the memory.
_WEIGHTS_AT_ONCE = 2**22
_ROWS_AT_ONCE = 128
# Fewer resamples cannot measure a spread, so `resamples` is raised to this.
_FEWEST_RESAMPLES = 20
# With up to this many differing units, all their swaps are tried.
_ALWAYS_EXACT = 13


@dataclasses.dataclass(frozen=True)
class Resampling:
    """Makes resampling weights. A unit is what was sampled independently: a sample or a group."""

    unit_of_sample: Array  # (N,) integers from 0, without gaps
    resamples: int = 2000
    seed: int = 0

    @property
    def units(self) -> int:
        return int(self.unit_of_sample.max(initial=-1)) + 1

    @property
    def draws(self) -> int:
        return max(self.resamples, _FEWEST_RESAMPLES)

    def as_given(self) -> Array:
        return np.ones((1, len(self.unit_of_sample)))

    def left_out(self) -> Iterator[LeftOut]:
        """Yield the jackknife's weights. More units than `resamples` go into random blocks."""
        blocks = min(self.units, self.draws)
        block_of_unit = np.random.default_rng(self.seed).permutation(self.units) % blocks
        block_of_sample = block_of_unit[self.unit_of_sample]
        order = block_of_sample.argsort(kind="stable")
        return LeftOut(blocks, len(order), block_of_sample[order], order).split(_ROWS_AT_ONCE)

    def redrawn(self) -> Iterator[Array]:
        """Yield the bootstrap's weights: as many units as there are, drawn with replacement."""
        generator, units = np.random.default_rng(self.seed), self.units
        for rows in self._chunks(self.draws):
            draws = generator.integers(units, size=(len(rows), units))
            times = np.array([np.bincount(row, minlength=units) for row in draws], np.float64)
            yield times.take(self.unit_of_sample, 1)

    def reweighed(self) -> Iterator[Array]:
        """Yield unscaled Dirichlet weights (R, 1 + units), the first for an unseen unit."""
        generator = np.random.default_rng(self.seed)
        for rows in self._chunks(self.draws):
            yield generator.standard_exponential((len(rows), 1 + self.units))

    def swapped(self, differs: Array) -> tuple[Iterator[Array], bool]:
        """Return masks (R, N) of where two models trade places, and whether that is all swaps.

        Only units with a sample that `differs` are swapped. A swap and its opposite mirror each
        other, so the full list leaves the last such unit in place.
        """
        moving = np.unique(self.unit_of_sample[differs])
        place = np.full(self.units, len(moving))
        place[moving] = np.arange(len(moving))
        place = place[self.unit_of_sample]
        if len(moving) <= max(_ALWAYS_EXACT, self.resamples.bit_length()):
            patterns = self._chunks(2 ** max(len(moving) - 1, 0))
            return (rows[:, None] >> place & 1 == 1 for rows in patterns), True
        generator = np.random.default_rng(self.seed)
        coins = (
            generator.integers(2, size=(len(rows), len(moving) + 1), dtype=bool)
            for rows in self._chunks(self.resamples)
        )
        return (tossed.take(place, 1) for tossed in coins), False

    def _chunks(self, rows: int) -> Iterator[Array]:
        step = min(_ROWS_AT_ONCE, max(1, _WEIGHTS_AT_ONCE // max(1, len(self.unit_of_sample))))
        for start in range(0, rows, step):
            yield np.arange(start, min(start + step, rows))


class Spread(NamedTuple):
    """How a score would vary between test sets. NaN if leaving out a unit makes it undefined."""

    error: float = math.nan  # The standard error.
    bias: float = math.nan
    skew: float = math.nan  # Of the score, and not of one unit.
    freedom: float = math.nan  # How well the error is known, as Student's degrees of freedom.


@np.errstate(all="ignore")
def jackknife(scorer: Scorer, value: Array, resampling: Resampling) -> list[Spread]:
    """Measure the spread of each of K scores by leaving out one unit at a time."""
    runs = (value - scorer(weights) for weights in resampling.left_out())
    count, mean, squares, cubes, fourths = _moments(runs)
    skew = cubes / squares**1.5
    # Satterthwaite's rule: an error that a few units dominate is poorly known. What the skew
    # explains is taken off, since an interval leans with the skew already.
    unsteadiness = fourths / squares**2 - 1 / count - skew**2
    freedom = np.fmin(count - 1, 2 / unsteadiness.clip(min=0))
    error = np.sqrt(squares * (count - 1) / count)
    return list(map(Spread, error, (1 - count) * mean, skew, freedom))


@np.errstate(all="ignore")
def bootstrap(scorer: Scorer, value: Array, resampling: Resampling) -> list[Spread]:
    """Measure the spread of K scores by redrawing. The jackknife misses steps and kinks."""
    runs = (scorer(weights) - value for weights in resampling.redrawn())
    count, mean, squares, cubes, _ = _moments(runs, skip_nan=True)
    units = resampling.units
    error = np.sqrt(squares / (count - 1) * units / (units - 1))
    skew = cubes * np.sqrt(count) / squares**1.5
    return list(map(Spread, error, mean, skew, np.fmin(count, units) - 1))


def _moments(runs: Iterator[Array], skip_nan: bool = False) -> tuple[Array, ...]:
    """Return the count, the mean, and the sums of the 2nd to 4th powers about the mean."""
    sums = np.zeros((5, 1))
    for run in runs:
        kept = ~np.isnan(run) if skip_nan else np.ones(run.shape, bool)
        run = np.where(kept, run, 0)
        square = run * run
        sums = sums + [part.sum(0) for part in (kept, run, square, square * run, square * square)]
    count, first, second, third, fourth = sums
    mean = first / count
    return (
        count,
        mean,
        (second - count * mean**2).clip(min=0),
        third - 3 * mean * second + 2 * count * mean**3,
        fourth - 4 * mean * third + 6 * mean**2 * second - 3 * count * mean**4,
    )

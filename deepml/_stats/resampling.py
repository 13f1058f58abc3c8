"""The weights under which a test set is scored again: units left out, redrawn or swapped."""

import dataclasses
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


# From R rows of one weight a sample, float64 (R, N) or `LeftOut`, to K scores under each: (R, K).
Scorer = Callable[[Array | LeftOut], Array]

# Weights are made this many at a time, and in at most this many rows, which bounds the memory.
_WEIGHTS_AT_ONCE = 2**22
_ROWS_AT_ONCE = 128
# A spread cannot be told from fewer, whatever `resamples` says.
_FEWEST_RESAMPLES = 20
# With up to this many differing units, all their swaps are tried.
_ALWAYS_EXACT = 13


@dataclasses.dataclass(frozen=True)
class Resampling:
    """A unit is what was sampled independently: one sample, or one group of them."""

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
        """The jackknife. More units than `resamples` are dealt into that many random blocks."""
        blocks = min(self.units, self.draws)
        block_of_unit = np.random.default_rng(self.seed).permutation(self.units) % blocks
        block_of_sample = block_of_unit[self.unit_of_sample]
        order = block_of_sample.argsort(kind="stable")
        return LeftOut(blocks, len(order), block_of_sample[order], order).split(_ROWS_AT_ONCE)

    def redrawn(self) -> Iterator[Array]:
        """The bootstrap: as many units as there are, drawn with replacement."""
        generator, units = np.random.default_rng(self.seed), self.units
        for rows in self._runs(self.draws):
            draws = generator.integers(units, size=(len(rows), units))
            times = np.array([np.bincount(row, minlength=units) for row in draws], np.float64)
            yield times.take(self.unit_of_sample, 1)

    def reweighed(self) -> Iterator[Array]:
        """(R, 1 + units): Dirichlet weights, unscaled, for an unseen unit and those seen."""
        generator = np.random.default_rng(self.seed)
        for rows in self._runs(self.draws):
            yield generator.standard_exponential((len(rows), 1 + self.units))

    def swapped(self, differs: Array) -> tuple[Iterator[Array], bool]:
        """Masks (R, N) of the samples in which two models trade places, and whether that is all.

        Only units with a sample that `differs` are swapped. A swap and its opposite mirror each
        other, so the full list leaves the last such unit in place.
        """
        moving = np.unique(self.unit_of_sample[differs])
        place = np.full(self.units, len(moving))
        place[moving] = np.arange(len(moving))
        place = place[self.unit_of_sample]
        if len(moving) <= max(_ALWAYS_EXACT, self.resamples.bit_length()):
            patterns = self._runs(2 ** max(len(moving) - 1, 0))
            return (rows[:, None] >> place & 1 == 1 for rows in patterns), True
        generator = np.random.default_rng(self.seed)
        coins = (
            generator.integers(2, size=(len(rows), len(moving) + 1), dtype=bool)
            for rows in self._runs(self.resamples)
        )
        return (tossed.take(place, 1) for tossed in coins), False

    def _runs(self, rows: int) -> Iterator[Array]:
        step = min(_ROWS_AT_ONCE, max(1, _WEIGHTS_AT_ONCE // max(1, len(self.unit_of_sample))))
        for start in range(0, rows, step):
            yield np.arange(start, min(start + step, rows))

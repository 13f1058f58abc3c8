"""How a score would vary from one test set to the next, measured by scoring this one again."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from deepml._stats.resampling import Array, Resampling, Scorer


class Spread(NamedTuple):
    """Each field is (K,). The error is NaN if the score does not outlive the loss of one unit."""

    error: Array  # the standard error
    bias: Array
    skew: Array  # of the score, not of one unit
    freedom: Array  # how well the error itself is known, as Student's degrees of freedom

    @classmethod
    def unknown(cls, scores: int) -> "Spread":
        return cls(*np.full((4, scores), np.nan))


@np.errstate(all="ignore")
def jackknife(scorer: Scorer, value: Array, resampling: Resampling) -> Spread:
    runs = (value - scorer(weights) for weights in resampling.left_out())
    count, mean, squares, cubes, fourths = _moments(runs)
    skew = cubes / squares**1.5
    # Satterthwaite's rule: an error that a few units dominate is poorly known. What the skew
    # explains is taken off, since an interval leans with the skew already.
    unsteadiness = fourths / squares**2 - 1 / count - skew**2
    freedom = np.fmin(count - 1, 2 / unsteadiness.clip(min=0))
    error = np.sqrt(squares * (count - 1) / count)
    return Spread(error, (1 - count) * mean, skew, freedom)


@np.errstate(all="ignore")
def bootstrap(scorer: Scorer, value: Array, resampling: Resampling) -> Spread:
    """For scores with steps or kinks, which leaving out one unit at a time does not feel."""
    runs = (scorer(weights) - value for weights in resampling.redrawn())
    count, mean, squares, cubes, _ = _moments(runs, skip_nan=True)
    units = resampling.units
    error = np.sqrt(squares / (count - 1) * units / (units - 1))
    skew = cubes * np.sqrt(count) / squares**1.5
    return Spread(error, mean, skew, np.fmin(count, units) - 1)


def _moments(runs: Iterator[Array], skip_nan: bool = False) -> tuple[Array, ...]:
    """The count, the mean, and the sums of the 2nd to 4th powers about it. No run is kept."""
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

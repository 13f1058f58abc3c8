"""The mean score of several training runs on one test set."""

from collections.abc import Sequence

import numpy as np

from deepml._stats.intervals import BY_FORMULA, Estimate, Kind, Seeds, Traits, measure
from deepml._stats.resampling import Array, LeftOut, Resampling, Scorer
from deepml._stats.spread import Spread


def averaged(runs: Sequence[Scorer]) -> Scorer:
    return lambda weights: np.mean([run(weights) for run in runs], 0)


def measure_runs(runs: Sequence[Scorer], traits: Traits, resampling: Resampling) -> Estimate:
    """An estimate that covers both the test sample and the seeds.

    Runs differ on a test set partly by that set's luck, which the samples' error holds already.
    Only the rest of their variance is laid to the seeds.
    """
    count = len(runs)
    if count == 1:
        return measure(runs[0], traits, resampling)

    def mean_and_deviations(weights: Array | LeftOut) -> Array:
        each = np.array([run(weights) for run in runs])
        return np.concatenate([each.mean(0), *(each - each.mean(0))], 1)

    scores = runs[0](resampling.as_given()).shape[1]
    traits = without_exactness(traits).for_each(scores)
    found = measure(
        mean_and_deviations, Traits(*(np.tile(t, count + 1) for t in traits)), resampling
    )
    deviations, luck = (
        x[scores:].reshape(count, scores) for x in (found.value, found.spread.error)
    )
    variance = (deviations**2 - np.nan_to_num(luck) ** 2).sum(0).clip(min=0) / (count - 1)
    return Estimate(
        found.value[:scores],
        Spread(*(field[:scores] for field in found.spread)),
        Traits(*(field[:scores] for field in found.traits)),
        Seeds(np.sqrt(variance / count), count - 1),
    )


def without_exactness(traits: Traits) -> Traits:
    """Neither a mean nor a difference of proportions is one."""
    kind = np.where(np.isin(traits.kind, BY_FORMULA), Kind.COUNTED, traits.kind)
    return traits._replace(kind=kind, trials=np.nan)

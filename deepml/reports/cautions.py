"""Where an interval may not hold its level, in sentences that do not depend on the page."""

from collections.abc import Iterable, Sequence

import numpy as np

from deepml._stats.intervals import FEW_FOR_GAPS, Estimate, Kind, Method
from deepml._stats.resampling import Array
from deepml.reports.snapshot import SAMPLE_WEIGHT, Snapshot
from deepml.reports.words import listed

_FEW_UNITS, _FEW_CASES, _FEW_IN_A_CLASS, _FEW_WEIGHTED = 30, 100, 5, 1000
# Cochran's rule: a mean needs 25 times as many cases as the square of their skew.
_MOST_SKEW = 0.2
_APPROXIMATE = Method.ADJUSTED_WALD, Method.JACKKNIFE, Method.BOOTSTRAP, Method.UNSEEN, Method.BCA
_WAY_OUT = 'Only method="conservative" allows for unseen failures, in a bounded mean over cases.'


def of(
    snapshot: Snapshot,
    sample: str,
    class_sizes: Sequence[tuple[str, int]],
    estimates: Iterable[Estimate],
) -> list[str]:
    """`sample` is what a sample is called, and `class_sizes` counts those of each named class."""
    parts = [
        [each.method(), each.traits.kind, each.traits.support, each.traits.trials, each.spread.skew]
        for each in estimates
    ]
    method, kind, support, trials, skew = np.concatenate(parts, 1)
    found, names = [], snapshot.names
    if names.pooled:
        found.append(
            "Reports were pooled. Folds share training data, which makes their intervals too "
            "narrow."
        )
    loose = np.isin(method, _APPROXIMATE)
    if Method.GAFFKE in method or not (loose | (method == Method.EXACT)).any():
        return found
    unit = sample if names.groups is None else "group"
    units = len(names.distinct_groups or names.ids)
    measured = loose & (kind == Kind.MEASURED)
    counted = loose & ~np.isin(kind, (Kind.MEASURED, Kind.KINKED, Kind.GAPS))
    unseen = _unseen(units, unit, support[measured], support[counted])
    if not unseen and (abs(skew[measured]) > _MOST_SKEW).any():
        unseen = [f"A few {unit}s lie far from the rest, so an interval may be too narrow."]
    found += unseen
    if unseen and measured.any():
        found.append(_WAY_OUT)
    rare = [name for name, size in class_sizes if 0 < size < _FEW_IN_A_CLASS]
    if rare and len(class_sizes) > 1:
        named = rare if len(rare) <= 6 else [*rare[:5], f"{len(rare) - 5:,} more"]
        found.append(
            f"Means over classes are less sure than they look, for the {len(rare)} of the classes "
            f"with under {_FEW_IN_A_CLASS} {sample}s: {listed(named)}."
        )
    if (loose & (kind == Kind.GAPS) & (support < FEW_FOR_GAPS)).any():
        found.append(
            f"On under {FEW_FOR_GAPS} {unit}s, a calibration error and its interval run high."
        )
    if (counted & np.isnan(trials)).any() and _has_heavy_samples(snapshot):
        found.append(
            f"Weights are unequal. If few heavy {sample}s are wrong, an interval of precision, F1, "
            "AP or the like is too narrow."
        )
    return found


def _unseen(units: int, unit: str, measured: Array, counted: Array) -> list[str]:
    """The arrays hold the units that each score of amounts, or of single predictions, rests on."""

    def share(count: float) -> str:
        """What one sample in 20 of that size would miss altogether."""
        return f"a failure as common as {1 - 0.05 ** (1 / count):.0%} can go unseen"

    found = []
    if 1 < units < (_FEW_CASES if measured.size else _FEW_UNITS):
        found.append(f"With {units} {unit}s, {share(units)}, so an interval may be too narrow.")
    few = np.r_[measured[measured < _FEW_CASES], counted[counted < _FEW_UNITS]]
    if (fewest := few[few > 1].min(initial=units)) < (units / 2 if found else units):
        found.append(f"Some scores rest on only {fewest:.0f} {unit}s, where {share(fewest)}.")
    return found


def _has_heavy_samples(snapshot: Snapshot) -> bool:
    if SAMPLE_WEIGHT not in snapshot.scores.rows:
        return False
    weights = snapshot.scores.rows[SAMPLE_WEIGHT].numpy()
    weights = weights[weights > 0] / weights.max()
    return weights.min() < 1 / 2 and weights.sum() ** 2 / (weights**2).sum() < _FEW_WEIGHTED

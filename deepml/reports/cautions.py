"""Where an interval may not hold its level, in sentences that do not depend on the page."""

from collections.abc import Iterable, Sequence

import numpy as np

from deepml._stats.intervals import Estimate, Kind, Method, Traits
from deepml.reports.snapshot import SAMPLE_WEIGHT, Snapshot

_FEW_UNITS, _FEW_CASES, _FEW_IN_A_CLASS, _FEW_WEIGHTED = 30, 100, 5, 1000
# Cochran's rule, that a mean needs 25 times as many cases as their squared skew.
_MOST_SKEW = 0.2
_APPROXIMATE = Method.JACKKNIFE, Method.BOOTSTRAP, Method.UNSEEN, Method.BCA
_WAY_OUT = 'method="conservative" allows for unseen failures in a bounded mean over cases.'


def of(
    snapshot: Snapshot, sample: str, class_sizes: Sequence[int], estimates: Iterable[Estimate]
) -> list[str]:
    """`sample` is what a sample is called, and `class_sizes` counts those of each class."""
    found, estimates = list[str](), list(estimates)
    if snapshot.spoiled:
        return found
    if snapshot.names.pooled:
        found.append(
            "Reports were pooled. If they are folds, they share training data, and intervals and "
            "p-values are too small."
        )
    unit = sample if snapshot.names.groups is None else "group"
    units = len(snapshot.names.distinct_groups or snapshot.names.ids)
    parts = [np.array([e.method(), e.spread.skew, *e.traits[:6]], float) for e in estimates]
    method, skew, *fields = np.concatenate(parts, 1)
    traits, loose = Traits(*fields), np.isin(method, _APPROXIMATE)
    if Method.GAFFKE in method or not (loose | (method == Method.EXACT)).any():
        return found
    measured, counted = (
        loose & (traits.kind == Kind.MEASURED),
        loose & (traits.kind != Kind.MEASURED),
    )
    small = _unseen(
        units,
        unit,
        traits.support[measured],
        traits.support[counted & (traits.kind != Kind.KINKED)],
    )
    if not small and (abs(skew[measured]) > _MOST_SKEW).any():
        small = [f"A few {unit}s lie far from the rest, so an interval may be too narrow."]
    found += small
    if small and measured.any():
        found.append(_WAY_OUT)
    if (rare := sum(0 < size < _FEW_IN_A_CLASS for size in class_sizes)) and len(class_sizes) > 1:
        found.append(
            f"Means over classes are less sure than they look, for the {rare} of the classes with "
            f"under {_FEW_IN_A_CLASS} {sample}s."
        )
    if _heavy(snapshot) and (counted & np.isnan(traits.trials)).any():
        found.append(
            f"The weights are unequal. If few heavy {sample}s are wrong, an interval of precision, "
            "F1, AP or the like is too narrow."
        )
    return found


def _unseen(units: int, unit: str, measured: np.ndarray, counted: np.ndarray) -> list[str]:
    """The arrays hold the units that each score of amounts, or of single predictions, rests on."""

    def share(count: float) -> str:
        return f"a failure as common as {1 - 0.05 ** (1 / count):.0%} can go unseen"

    found = []
    if 1 < units < (_FEW_CASES if measured.size else _FEW_UNITS):
        found.append(
            f"With {units} {unit}s, {share(units)}, and an interval that is not exact is then too "
            "narrow."
        )
    few = np.r_[measured[measured < _FEW_CASES], counted[counted < _FEW_UNITS]]
    if (fewest := few.min(initial=units)) < (units / 2 if found else units):
        found.append(f"Some scores rest on only {fewest:.0f} {unit}s, where {share(fewest)}.")
    return found


def _heavy(snapshot: Snapshot) -> bool:
    if SAMPLE_WEIGHT not in snapshot.scores.rows:
        return False
    weights = snapshot.scores.rows[SAMPLE_WEIGHT].numpy()
    weights = weights[weights > 0] / weights.max()
    return weights.min() < 1 / 2 and weights.sum() ** 2 / (weights**2).sum() < _FEW_WEIGHTED

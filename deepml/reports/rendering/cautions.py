"""Where an interval may not hold its level, in sentences that do not depend on the page."""

import math
from collections.abc import Sequence

from deepml._stats.intervals import FEW_FOR_GAPS, WITH_OUTLIERS, Estimate, Kind, Method
from deepml.reports.rendering.formats import listed
from deepml.reports.store.snapshot import SAMPLE_WEIGHT, Estimates, Snapshot

_FEW_UNITS, _FEW_CASES, _FEW_IN_A_CLASS, _FEW_WEIGHTED = 30, 100, 5, 1000
# Cochran's rule: a mean needs 25 times as many cases as the square of their skew.
_MOST_SKEW = 0.2
_WAY_OUT = 'Only method="conservative" allows for unseen failures, in a bounded mean over cases.'
_APPROXIMATE = (
    *(Method.ADJUSTED_WALD, Method.JACKKNIFE, Method.BOOTSTRAP),
    *(Method.UNSEEN, Method.BCA, Method.DELONG),
)


def cautions(
    snapshot: Snapshot, estimates: Estimates, class_sizes: Sequence[int], in_table: bool = False
) -> list[str]:
    """List the reasons to doubt these intervals. `class_sizes` counts each class's samples."""
    every = [each for by_label in estimates.values() for each in by_label.values()]
    approximate = [each for each in every if each.method in _APPROXIMATE]
    methods, said = {each.method for each in every}, []
    if snapshot.names.pooled:
        said.append(
            "Reports were pooled. Folds share training data, which makes their intervals too "
            "narrow."
        )
    if Method.GAFFKE in methods or not (approximate or Method.EXACT in methods):
        return said
    if unseen := _unseen_failures(snapshot, approximate):
        said += unseen
        taken = [_may_be_conservative(snapshot, estimates, key) for key in estimates]
        if all(taken) if in_table else any(taken):  # A table refuses what a report leaves blank.
            said.append(_WAY_OUT)
    sample, sizes = snapshot.sample_name, zip(snapshot.classes, class_sizes, strict=False)
    rare = [name for name, size in sizes if 0 < size < _FEW_IN_A_CLASS]
    if rare and len(class_sizes) > 1:
        named = rare if len(rare) <= 6 else [*rare[:5], f"{len(rare) - 5:,} more"]
        said.append(
            f"Means over classes are less sure than they look, for the {len(rare)} of the classes "
            f"with under {_FEW_IN_A_CLASS} {sample}s: {listed(named)}."
        )
    traits = [each.traits for each in approximate]
    if any(each.kind is Kind.GAPS and each.units < FEW_FOR_GAPS for each in traits):
        said.append(
            f"On under {FEW_FOR_GAPS} {snapshot.unit_name}s, a calibration error and its interval "
            "run high."
        )
    is_exposed = any(each.kind not in WITH_OUTLIERS and each.trials is None for each in traits)
    if is_exposed and _has_heavy_samples(snapshot):
        said.append(
            f"Weights are unequal. If few heavy {sample}s are wrong, an interval of precision, F1, "
            "AP or the like is too narrow."
        )
    return said


def _unseen_failures(snapshot: Snapshot, approximate: Sequence[Estimate]) -> list[str]:
    """Say if the sample is too small, or too skewed, to show how the model can fail."""

    def share(count: float) -> str:  # The share of cases that one test set in 20 misses entirely.
        return f"a failure as common as {1 - 0.05 ** (1 / count):.0%} can go unseen"

    unit, units = snapshot.unit_name, len(snapshot.names.distinct_groups or snapshot.names.ids)
    measured = [each for each in approximate if each.traits.kind is Kind.MEASURED]
    counted = [each for each in approximate if each.traits.kind not in WITH_OUTLIERS]
    few = [each.traits.units for each in measured if 1 < each.traits.units < _FEW_CASES]
    few += [each.traits.units for each in counted if 1 < each.traits.units < _FEW_UNITS]
    said = []
    if 1 < units < (_FEW_CASES if measured else _FEW_UNITS):
        said.append(f"With {units} {unit}s, {share(units)}, so an interval may be too narrow.")
    if (fewest := min(few, default=units)) < (units / 2 if said else units):
        said.append(f"Some scores rest on only {fewest:.0f} {unit}s, where {share(fewest)}.")
    if not said and any(abs(each.spread.skew) > _MOST_SKEW for each in measured):
        said.append(f"A few {unit}s lie far from the rest, so an interval may be too narrow.")
    return said


def _may_be_conservative(snapshot: Snapshot, estimates: Estimates, key: str) -> bool:
    label, (_, _, traits, *_) = next(iter(estimates[key].items()))
    is_bounded = math.isfinite(traits.highest - traits.lowest)
    return is_bounded and snapshot.scores[key].averaged_cases(label) is not None


def _has_heavy_samples(snapshot: Snapshot) -> bool:
    if SAMPLE_WEIGHT not in snapshot.scores.rows:
        return False
    weights = snapshot.scores.rows[SAMPLE_WEIGHT].numpy()
    weights = weights[weights > 0] / weights.max()
    return weights.min() < 1 / 2 and weights.sum() ** 2 / (weights**2).sum() < _FEW_WEIGHTED

"""One model's reports, one a training seed, and what they must share with another model's."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch.arguments import one_of
from deepml._engine.names import Id, Names, places
from deepml._per_sample.base import Label
from deepml._readers.text import few_quoted
from deepml._stats.intervals import Estimate, averaged
from deepml._stats.resampling import Array, Scorer
from deepml.reports.any_metrics import target_marks
from deepml.reports.rendering.contents import class_sizes
from deepml.reports.report import Report
from deepml.reports.store import members
from deepml.reports.store.snapshot import SAMPLE_WEIGHT, IntervalOptions, Snapshot, estimate_key

Reports = Report | Sequence[Report]

# Two models that share this fraction of their samples are compared on the shared ones.
_MOSTLY = 0.9


class Run(NamedTuple):
    """A report with its samples as they were when it was given."""

    report: Report
    snapshot: Snapshot
    targets: Tensor

    @classmethod
    def of(cls, report: Report) -> "Run":
        snapshot = report._snapshot()
        return cls(report, snapshot, report._targets(snapshot))

    @property
    def options(self) -> dict[str, Any]:
        return self.report._options() | {"sample_weights": self.report._weighted}


class Runs:
    """One model's runs, one for each training seed."""

    def __init__(self, reports: Reports, name: str) -> None:
        listed: list[Any] = list(reports) if isinstance(reports, list | tuple) else [reports]
        if not listed:
            raise ValueError(f"Cannot compare {name}, which is an empty list. Give its reports.")
        for report in listed:
            if not isinstance(report, Report):
                raise ValueError(f"Cannot compare {name}: a {type(report).__name__} is no report.")
        self._runs = first, *others = [Run.of(report) for report in listed]
        self.name, self.label = name, first.report._label
        for other in others:
            _check_options(first, other, same_cuts=False)
            if reason := _other_samples(first, other, ("one", "another")):
                raise ValueError(
                    f"The list for {name} is read as one model's seeds on one test set. {reason} "
                    "Pool folds with merge_state."
                )

    @property
    def snapshots(self) -> list[Snapshot]:
        return [run.snapshot for run in self._runs]

    @property
    def snapshot(self) -> Snapshot:
        """The first run's snapshot. All runs have the same samples, classes and keys."""
        return self._runs[0].snapshot

    @property
    def names(self) -> Names:
        return self.snapshot.names

    def higher_is_better(self, key: str) -> bool | None:
        return self.snapshot.scores.scorings[key].higher_is_better

    def class_sizes(self) -> list[int]:
        return class_sizes(self.snapshot, self._runs[0].report._class_counts(self.snapshot))

    def check_alike(self, other: "Runs", keys: Sequence[str], same_cuts: bool) -> None:
        """Raise unless the keys mean the same in all reports."""
        metrics, settled = self._runs[0].report._metrics, self._runs[0].report._settled
        has_cut = any(key not in metrics or members.threshold_of(metrics[key]) for key in keys)
        _check_options(self._runs[0], other._runs[0], same_cuts and has_cut)
        for runs, key in itertools.product((self, other), keys):
            for report, snapshot, _ in runs._runs:
                one_of(f"A score of {runs.name}", key, tuple(snapshot.scores.scorings))
                if (key in metrics) != (key in report._metrics):
                    raise ValueError(f"{key!r} is one report's own score, and another's metric.")
                if key in metrics and (
                    unlike := members.unlike(metrics[key], report._metrics[key], settled)
                ):
                    raise ValueError(f"The reports differ in the metric {key!r}: {unlike}.")

    def other_samples(self, other: "Runs") -> str | None:
        """Say why the two models cannot be paired, if they cannot."""
        return _other_samples(self._runs[0], other._runs[0], (self.name, other.name))

    def paired_with(self, other: "Runs") -> tuple["Runs", "Runs"] | None:
        """Return both models on their shared samples, if those are nearly all of either's."""
        shared, both = set(self.names.ids) & set(other.names.ids), (self, other)
        if len(shared) < _MOSTLY * max(len(runs.names.ids) for runs in both):
            return None
        a, b = (runs._subset(list(shared)) for runs in both)
        if (a, b) != both and a.names.groups != b.names.groups:
            return None
        return None if a.other_samples(b) else (a, b)

    def overlap(self, other: "Runs") -> int:
        """Count the shared samples. Without ids, positions count only if the targets agree."""
        shared, both = list(set(self.names.ids) & set(other.names.ids)), (self, other)
        if any(runs.names.ids == list(range(len(runs.names.ids))) for runs in both):
            a, b = (runs._runs[0].targets[places(runs.names, shared)] for runs in both)
            return 0 if _differing(a, b) else len(shared)
        return len(shared)

    def differs_in_groups(self, other: "Runs") -> bool:
        return self.names.ids == other.names.ids and self.names.groups != other.names.groups

    def _subset(self, ids: list[Id]) -> "Runs":
        if len(ids) == len(self.names.ids):
            return self
        part, chosen = copy.copy(self), places(self.names, ids)
        part._runs = [
            Run(report, snapshot.subset(ids), targets[chosen])
            for report, snapshot, targets in self._runs
        ]
        return part

    def scorers(self, key: str, label: Label) -> list[Scorer]:
        return [each.scorer(each.scores[key], [label]) for each in self.snapshots]

    def estimate(self, key: str, label: Label, options: IntervalOptions) -> Estimate:
        return estimate_key(self.snapshots, key, [label], options)[label]

    def has_value(self, key: str, label: Label) -> bool:
        as_given = np.ones((1, len(self.names.ids)))
        return not np.isnan(averaged(self.scorers(key, label))(as_given)).all()

    def cases(self, key: str, label: Label) -> Array:
        """Average each case's score over the runs. Empty unless the score is a mean of cases."""
        if any(each.has_nan or not each.scores[key].by_case for each in self.snapshots):
            return np.zeros(0)
        cases = [each.scores[key].each(label) for each in self.snapshots]
        return torch.stack(cases).nanmean(0).numpy()

    def sample_scores(self, key: str, label: Label) -> Array:
        """Return the scores (N,) that tell which samples got worse."""
        key = self._runs[0].report._key_of_regressions(key)
        return np.mean([each.sample_scores(key, label) for each in self.snapshots], 0)


def _check_options(a: Run, b: Run, same_cuts: bool) -> None:
    # A biomarker has only an AUROC, in a MetricReport, and is compared with a classifier.
    pair = {a.report._kind, b.report._kind}
    if len(pair) > 1 and pair != {"metric", "classification"}:
        kinds = [type(run.report).__name__ for run in (a, b)]
        raise ValueError(f"Cannot compare a {kinds[0]} with a {kinds[1]}.")
    # Each model may have its own kind of output.
    free, others = ["from_logits", "box_format", *([] if same_cuts else ["threshold"])], b.options
    for name, value in a.options.items():
        if name not in free and repr(value) != repr(others.get(name, value)):  # NaN equals NaN.
            raise ValueError(
                f"The reports differ in {name}: {value} and {others[name]}.{_odd_classes(a, b)}"
            )


def _odd_classes(a: Run, b: Run) -> str:
    ours, theirs = (set(each.options.get("class_names") or ()) for each in (a, b))
    return f" Only one has {few_quoted(sorted(ours ^ theirs))}." if ours != theirs else ""


def _differing(a: Tensor, b: Tensor) -> list[int]:
    """Return the rows in which two reports' targets differ, ignoring parts that are NaN."""
    if a.is_floating_point() != b.is_floating_point():  # Only one side is a MetricReport's.
        a, b = (x if x.is_floating_point() else target_marks(x) for x in (a, b))
    same = a.isclose(b, 1e-6, 0) | a.isnan() | b.isnan() if a.is_floating_point() else a == b
    return (~same).any(1).nonzero()[:, 0].tolist()


def _other_samples(left: Run, right: Run, sides: tuple[str, str]) -> str | None:
    a, b = left.snapshot, right.snapshot
    ids = a.names.ids
    if ids != b.names.ids:
        for side, own, other in zip(sides, (ids, b.names.ids), (b.names.ids, ids), strict=True):
            shared = set(other)
            if extra := [each for each in own if each not in shared]:
                return (
                    f"The reports differ in ids: {len(extra)} are only in {side}, such as "
                    f"{extra[:3]}."
                )
    if differing := _differing(left.targets, right.targets):
        return (
            f"The reports differ in the targets of {len(differing)} samples, such as "
            f"{[ids[row] for row in differing[:3]]}. Without ids, both need the same order."
        )
    if a.names.groups != b.names.groups:  # An unpaired test of the same samples is wrong too.
        raise ValueError("The reports differ in their groups. Give both the same ones.")
    if left.options["sample_weights"] and not torch.allclose(
        a.scores.rows[SAMPLE_WEIGHT], b.scores.rows[SAMPLE_WEIGHT], 1e-6, 0
    ):
        return "The reports differ in their sample weights. Give both the same ones."
    return None

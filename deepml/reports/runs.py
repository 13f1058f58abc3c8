"""One model's reports, one a training seed, and what they must share with another model's."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepml._batch.arguments import one_of
from deepml._engine.names import Id, Names, places
from deepml._readers.text import few_quoted
from deepml._stats.intervals import Estimate, Traits
from deepml._stats.resampling import Array, Scorer
from deepml._stats.seeds import averaged, measure_runs
from deepml.reports import members
from deepml.reports.contents import Labelling
from deepml.reports.methods import Model
from deepml.reports.report import Examined, Report, examined
from deepml.reports.snapshot import SAMPLE_WEIGHT, Asked, Snapshot, by_method

Reports = Report | Sequence[Report]

# Rows that share this much of their samples are compared on those.
_MOSTLY = 0.9


class Runs:
    def __init__(self, reports: Reports, name: str) -> None:
        listed: list[Any] = list(reports) if isinstance(reports, list | tuple) else [reports]
        if not listed:
            raise ValueError(f"Cannot compare {name}, which is an empty list. Give its reports.")
        for report in listed:
            if not isinstance(report, Report):
                raise ValueError(f"Cannot compare {name}: a {type(report).__name__} is no report.")
        self._reports = first, *others = [examined(report) for report in listed]
        self.name, self.sample = name, first.sample
        self.label, self.higher_is_better = first.label, first.higher_is_better
        for other in others:
            _check_options(first, other, same_cuts=False)
            if reason := _other_samples(first, other, ("one", "another")):
                raise ValueError(
                    f"The list for {name} is read as one model's seeds on one test set. {reason} "
                    "Pool folds with merge_state."
                )

    @property
    def snapshots(self) -> list[Snapshot]:
        return [report.snapshot for report in self._reports]

    @property
    def names(self) -> Names:
        return self._reports[0].snapshot.names

    def labelling(self) -> Labelling:
        return self._reports[0].labelling(self.snapshots[0])

    def described(self, keys: Iterable[str]) -> Model:
        wordings = {key: self._reports[0].wording(key) for key in keys}
        return Model(self.snapshots[0], self.sample, wordings, len(self._reports))

    def check_alike(self, other: "Runs", keys: Sequence[str], same_cuts: bool) -> None:
        """Raise unless the keys mean the same in all reports."""
        first = self._reports[0]
        _check_options(first, other._reports[0], same_cuts)
        for runs, key in itertools.product((self, other), keys):
            for report in runs._reports:
                one_of(f"A score of {runs.name}", key, tuple(report.snapshot.scores.scorings))
                if key in first.metrics and (
                    unlike := members.unlike(first.metrics[key], report.metrics[key], first.settled)
                ):
                    raise ValueError(f"The reports differ in the metric {key!r}: {unlike}.")

    def other_samples(self, other: "Runs") -> str | None:
        """Why the two cannot be paired, if they cannot."""
        return _other_samples(self._reports[0], other._reports[0], (self.name, other.name))

    def paired_with(self, other: "Runs") -> tuple["Runs", "Runs"] | None:
        """Both on their shared samples, if those are nearly all of either's."""
        shared, both = set(self.names.ids) & set(other.names.ids), (self, other)
        if len(shared) < _MOSTLY * max(len(runs.names.ids) for runs in both):
            return None
        a, b = (runs._subset(list(shared)) for runs in both)
        if (a, b) != both and a.names.groups != b.names.groups:
            return None
        return None if a.other_samples(b) else (a, b)

    def overlap(self, other: "Runs") -> int:
        """Count the samples that both have. Mere positions name the same only if targets agree."""
        shared, both = list(set(self.names.ids) & set(other.names.ids)), (self, other)
        if any(runs.names.ids == list(range(len(runs.names.ids))) for runs in both):
            a, b = (runs._reports[0].targets[places(runs.names, shared)] for runs in both)
            return 0 if _differing(a, b) else len(shared)
        return len(shared)

    def differs_in_groups(self, other: "Runs") -> bool:
        return self.names.ids == other.names.ids and self.names.groups != other.names.groups

    def _subset(self, ids: list[Id]) -> "Runs":
        if len(ids) == len(self.names.ids):
            return self
        part, chosen = copy.copy(self), places(self.names, ids)
        part._reports = [
            report._replace(snapshot=report.snapshot.subset(ids), targets=report.targets[chosen])
            for report in self._reports
        ]
        return part

    def scorers(self, key: str, label: int | None) -> list[Scorer]:
        return [each.scorer(each.scores[key], label) for each in self.snapshots]

    def traits(self, key: str, label: int | None, *others: "Runs") -> Traits:
        """Of these runs and the others' together: the most that any of them rests on."""
        snapshots = [snapshot for runs in (self, *others) for snapshot in runs.snapshots]
        return max((each.traits(key, label) for each in snapshots), key=lambda t: t.support[0])

    def estimate(self, key: str, label: int | None, asked: Asked) -> Estimate:
        resampling, scorers = self.snapshots[0].resampling(asked), self.scorers(key, label)
        found = measure_runs(scorers, self.traits(key, label), resampling)
        return by_method(found, averaged(scorers), self.snapshots, key, [label], asked)

    def has_value(self, key: str, label: int | None) -> bool:
        as_given = np.ones((1, len(self.names.ids)))
        return not np.isnan(averaged(self.scorers(key, label))(as_given)).all()

    def cases(self, key: str, label: int | None) -> Array:
        """Each case's score, averaged over the runs. Empty unless the score is a mean of them."""
        if any(each.spoiled or not each.scores[key].by_case for each in self.snapshots):
            return np.zeros(0)
        return (
            torch.stack([each.scores[key].each(label) for each in self.snapshots])
            .nanmean(0)
            .numpy()
        )

    def fares(self, key: str, label: int | None) -> Array:
        """(N,): the scores that tell which samples got worse."""
        key = self._reports[0].key_of_regressions(key)
        return np.mean([snapshot.each(key, label) for snapshot in self.snapshots], 0)


def _check_options(a: Examined, b: Examined, same_cuts: bool) -> None:
    if a.kind != b.kind:
        raise ValueError(f"Cannot compare a {a.name} with a {b.name}.")
    # Each model may have its own kind of output.
    free = ["from_logits", "box_format", *([] if same_cuts else ["threshold"])]
    for name, value in a.options.items():
        if name not in free and repr(value) != repr(b.options[name]):  # As text, NaN equals NaN.
            raise ValueError(
                f"The reports differ in {name}: {value} and {b.options[name]}.{_odd_classes(a, b)}"
            )


def _odd_classes(a: Examined, b: Examined) -> str:
    ours, theirs = (set(each.options.get("class_names") or ()) for each in (a, b))
    return f" Only one has {few_quoted(sorted(ours ^ theirs))}." if ours != theirs else ""


def _differing(a: Tensor, b: Tensor) -> list[int]:
    """Return the rows in which two reports' targets differ. NaN is a part that is not known."""
    same = a.isclose(b, 1e-6, 0) | a.isnan() | b.isnan() if a.is_floating_point() else a == b
    return (~same).any(1).nonzero()[:, 0].tolist()


def _other_samples(left: Examined, right: Examined, sides: tuple[str, str]) -> str | None:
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
    if a.names.groups != b.names.groups:  # The samples are the same, so unpaired is wrong too.
        raise ValueError("The reports differ in their groups. Give both the same ones.")
    if left.options["sample_weights"] and not torch.allclose(
        a.scores.rows[SAMPLE_WEIGHT], b.scores.rows[SAMPLE_WEIGHT], 1e-6, 0
    ):
        return "The reports differ in their sample weights. Give both the same ones."
    return None

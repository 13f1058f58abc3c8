"""What a report says, as plain values."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._per_sample.base import Score
from deepml._stats.intervals import Estimate, Method
from deepml._stats.resampling import Array
from deepml.reports import cautions, words
from deepml.reports.snapshot import Asked, Interval, Snapshot

NamedColumns = dict[str, Array]


class Labelling(NamedTuple):
    """What a kind of report adds to its scores."""

    sample: str  # What a sample is called.
    classes: Sequence[str]
    counts: Mapping[str, Tensor]  # The table's columns of counts, each (classes,).
    conventions: list[str]  # Lines of the note, each with one fact.

    def unit(self, snapshot: Snapshot) -> str:
        return self.sample if snapshot.names.groups is None else "group"

    def cautions(self, snapshot: Snapshot, estimates: Iterable[Estimate]) -> list[str]:
        sizes = self.counts.get(f"{self.sample}s", torch.ones(0)).tolist()
        return cautions.of(
            snapshot, self.sample, [*zip(self.classes, sizes, strict=False)], estimates
        )


def summarised(snapshot: Snapshot, labelling: Labelling, asked: Asked) -> dict[str, Any]:
    columns: dict[str, Sequence[Any]] = {"class": labelling.classes}
    summary, estimates, notes = {}, {}, list(labelling.conventions)
    for key in snapshot.scores.scorings:
        found = estimates[key] = snapshot.estimate_all(key, len(labelling.classes), asked)
        ends = np.vstack([found.value, found.interval(asked.level)])
        summary[key] = Interval(*ends[:, 0].tolist())._asdict()
        if snapshot.has_classes(key):
            columns |= zip((key, f"{key}_low", f"{key}_high"), ends[:, 1:].tolist(), strict=True)
        score = snapshot.scores[key]
        if score.by_case and snapshot.scores.scorings[key].by_class:
            summary[key] |= _spread_of(score, None, snapshot)
            labels = range(len(labelling.classes)) if snapshot.has_classes(key) else ()
            for each in [_spread_of(score, label, snapshot) for label in labels]:
                for name, value in each.items():
                    columns[f"{key}_{name}"] = [*columns.get(f"{key}_{name}", ()), value]
        if (one_sided := score.one_sided()) is not None:
            columns[f"{key}_one_sided"] = one_sided.sum(0).tolist()
            summary[key]["one_sided"] = int(one_sided.sum())
    notes += _one_sided_in_words({key: snapshot.scores[key] for key in summary})
    notes += _intervals_in_words(snapshot, labelling.sample, estimates)
    columns |= {key: count.long().tolist() for key, count in labelling.counts.items()}
    rows = zip(*columns.values(), strict=True)
    return {
        "classes": [dict(zip(columns, row, strict=True)) for row in rows],
        "summary": summary,
        "convention": words.note(labelling.cautions(snapshot, estimates.values()), notes),
        "samples": len(snapshot.names.ids),
        "level": asked.level,
        "methods": {
            key: words.name_of(Method(found.method()[0]), snapshot.names.pooled)
            for key, found in estimates.items()
        },
    }


def by_case(
    snapshot: Snapshot,
    classes: Sequence[str],
    keys: Sequence[str],
    counts: Sequence[Mapping[str, Tensor]],
) -> NamedColumns:
    """A row for each sample and class. `counts` has each class's columns, each (N,)."""
    each = {name: column.repeat(len(classes)) for name, column in _named(snapshot).items()}
    each["class"] = np.tile(np.array(classes, object), len(snapshot.names.ids))
    for name in counts[0]:
        each[name] = torch.stack([of[name] for of in counts], 1).long().numpy().ravel()
    for key in keys:
        score = snapshot.scores[key]
        if snapshot.has_classes(key):
            each[key] = np.stack([score.each(label) for label in range(len(classes))], 1).ravel()
        else:
            each[key] = score.each(None).numpy().repeat(len(classes))
    return each


def by_sample(snapshot: Snapshot, keys: Sequence[str], more: NamedColumns) -> NamedColumns:
    return _named(snapshot) | more | {key: snapshot.each(key, None) for key in keys}


def _named(snapshot: Snapshot) -> NamedColumns:
    ids, groups = snapshot.names.trusted().ids, snapshot.names.groups
    return {"id": np.array(ids, object), "group": np.full(len(ids), groups, object)}


def _spread_of(score: Score, label: int | None, snapshot: Snapshot) -> dict[str, float]:
    return spread(np.zeros(0) if snapshot.spoiled else score.each(label).numpy())


@np.errstate(invalid="ignore")
def spread(values: Array) -> dict[str, float]:
    """Of the cases themselves, each counted once."""
    values = values[~np.isnan(values)]
    q1 = median = q3 = math.nan
    if len(values):
        # Next to an infinite score, interpolating gives NaN.
        found, above = (np.percentile(values, [25, 50, 75], method=m) for m in ("linear", "higher"))
        q1, median, q3 = np.where(np.isnan(found), above, found).tolist()
    sd = values.std(ddof=1).item() if len(values) > 1 else math.nan
    return {"sd": sd, "median": median, "q1": q1, "q3": q3}


def _one_sided_in_words(scores: Mapping[str, Score]) -> list[str]:
    keys: dict[tuple[int, bool], list[str]] = {}
    for key, score in scores.items():
        if (marks := score.one_sided()) is not None and marks.any():
            left_out = all(score.each(at)[each].isnan().all() for at, each in enumerate(marks.T))
            keys.setdefault((int(marks.sum()), left_out), []).append(key)
    return [
        f"In {words.counted(count, 'case')} a class is in one mask only, which "
        f"{'is left out of' if left_out else 'counts as a miss in'} {words.listed(named)}."
        for (count, left_out), named in keys.items()
    ]


def _intervals_in_words(
    snapshot: Snapshot, sample: str, estimates: Mapping[str, Estimate]
) -> list[str]:
    if snapshot.spoiled:
        return ["The model gave NaN scores, so there are no values."]
    names, each = snapshot.names, {key: [found] for key, found in estimates.items()}
    if names.groups is None:
        return words.intervals(each, sample, names.pooled)
    return words.intervals(each, "group", names.pooled, len(names.distinct_groups))

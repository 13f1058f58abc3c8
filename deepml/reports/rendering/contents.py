"""A report's contents as plain values, from which every format is written."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepml._per_sample.base import Label
from deepml._stats.resampling import Array
from deepml.reports.rendering import methods
from deepml.reports.rendering.cautions import cautions
from deepml.reports.rendering.formats import counted, listed
from deepml.reports.store.snapshot import Estimates, IntervalOptions, Snapshot, estimate_key

NamedColumns = dict[str, Array]


def summarised(
    snapshot: Snapshot,
    options: IntervalOptions,
    class_counts: Mapping[str, Tensor],
    conventions: Sequence[str],
) -> dict[str, Any]:
    """Return what `to_dict` gives: every key's values, overall and by class, and the note."""
    keys, names = snapshot.scores.scorings, snapshot.names
    estimates = {key: estimate_key([snapshot], key, snapshot.labels(key), options) for key in keys}
    summary: dict[str, Any] = {}
    classes: list[dict[str, Any]] = [{"class": name} for name in snapshot.classes]
    for key in keys:
        for label, each in estimates[key].items():
            low, high = each.interval(options.level)
            about = {"low": low, "high": high} | _about_cases(snapshot, key, label)
            if label is None:
                summary[key] = {"value": float(each.value)} | about
            else:
                classes[label][key] = float(each.value)
                classes[label] |= {f"{key}_{name}": value for name, value in about.items()}
        if (one_sided := snapshot.scores[key].one_sided()) is not None:
            summary[key]["one_sided"] = int(one_sided.sum())
            for row, count in zip(classes, one_sided.sum(0).tolist(), strict=True):
                row[f"{key}_one_sided"] = count
    for name, counts in class_counts.items():
        for row, count in zip(classes, counts.long().tolist(), strict=True):
            row[name] = count
    printed = {key: estimates[key] for key in methods.printed(keys, len(classes))}
    facts = [*conventions, *_one_sided_in_words(snapshot), *_intervals_in_words(snapshot, printed)]
    doubts = cautions(snapshot, printed, class_sizes(snapshot, class_counts))
    return {
        "classes": classes,
        "summary": summary,
        "convention": methods.note(doubts, facts),
        "samples": len(names.ids),
        "level": options.level,
        "methods": {
            key: methods.name_of(estimates[key][None].method, names.pooled) for key in keys
        },
    }


def class_sizes(snapshot: Snapshot, class_counts: Mapping[str, Tensor]) -> list[int]:
    """Return each class's number of samples, if the report counts those."""
    return class_counts.get(f"{snapshot.sample_name}s", torch.ones(0)).tolist()


def by_case(
    snapshot: Snapshot, keys: Sequence[str], counts: Sequence[Mapping[str, Tensor]]
) -> NamedColumns:
    """Return a row for each sample and class. `counts` has each class's columns, each (N,)."""
    classes = snapshot.classes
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
    return _named(snapshot) | more | {key: snapshot.sample_scores(key, None) for key in keys}


def _named(snapshot: Snapshot) -> NamedColumns:
    ids, groups = snapshot.names.trusted().ids, snapshot.names.groups
    return {"id": np.array(ids, object), "group": np.full(len(ids), groups, object)}


def _about_cases(snapshot: Snapshot, key: str, label: Label) -> dict[str, float]:
    score = snapshot.scores[key]
    if not (score.by_case and snapshot.scores.scorings[key].by_class):
        return {}
    return sd_and_quartiles(np.zeros(0) if snapshot.has_nan else score.each(label).numpy())


@np.errstate(invalid="ignore")
def sd_and_quartiles(values: Array) -> dict[str, float]:
    """Return the unweighted standard deviation and quartiles of the cases' scores."""
    values = values[~np.isnan(values)]
    q1 = median = q3 = math.nan
    if len(values):
        # Next to an infinite score, interpolating gives NaN.
        linear, above = (
            np.percentile(values, [25, 50, 75], method=m) for m in ("linear", "higher")
        )
        q1, median, q3 = np.where(np.isnan(linear), above, linear).tolist()
    sd = values.std(ddof=1).item() if len(values) > 1 else math.nan
    return {"sd": sd, "median": median, "q1": q1, "q3": q3}


def _one_sided_in_words(snapshot: Snapshot) -> list[str]:
    keys: dict[tuple[int, bool], list[str]] = {}
    for key in snapshot.scores.scorings:
        score = snapshot.scores[key]
        if (marks := score.one_sided()) is not None and marks.any():
            left_out = all(score.each(at)[each].isnan().all() for at, each in enumerate(marks.T))
            keys.setdefault((int(marks.sum()), left_out), []).append(key)
    return [
        f"In {counted(count, 'case')} a class is in one mask only, which "
        f"{'is left out of' if left_out else 'counts as a miss in'} {listed(named)}."
        for (count, left_out), named in keys.items()
    ]


def _intervals_in_words(snapshot: Snapshot, estimates: Estimates) -> list[str]:
    if snapshot.has_nan:
        return ["The model gave NaN scores, so there are no values."]
    pooled, groups = snapshot.names.pooled, len(snapshot.names.distinct_groups)
    return methods.intervals_briefly([estimates], snapshot.unit_name, pooled, groups)

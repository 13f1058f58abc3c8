"""What a report says, as plain values and in words."""

import math
from collections.abc import Sequence
from typing import Any

from deepml._batch.options import Settings
from deepml._engine.averaging import Averaging
from deepml.reports.bootstrap import Interval, Resampling
from deepml.reports.snapshot import Snapshot

_FEW = 30


def of(
    snapshot: Snapshot, resampling: Resampling, row_names: Sequence[str], words: str
) -> dict[str, Any]:
    (given,), resampled = snapshot.scores(), list(snapshot.scores(resampling))
    columns: dict[str, Sequence[Any]] = {"class": row_names}
    for key, value in given.by_class.items():
        ends = resampling.interval(value[0], [scores.by_class[key] for scores in resampled])
        columns |= zip((key, f"{key}_low", f"{key}_high"), ends.tolist(), strict=True)
    columns |= {key: count.long().tolist() for key, count in snapshot.samples.support().items()}
    summary = {}
    for key, value in given.overall.items():
        ends = resampling.interval(value[0], [scores.overall[key] for scores in resampled])
        summary[key] = Interval(*ends.tolist())._asdict()
    rows = zip(*columns.values(), strict=True)
    return {
        "classes": [dict(zip(columns, row, strict=True)) for row in rows],
        "summary": summary,
        "convention": words,
        "samples": len(snapshot.names.ids),
        "level": resampling.level,
    }


def in_words(
    snapshot: Snapshot,
    resampling: Resampling,
    settings: Settings,
    averaging: Averaging,
    unit: str,
    convention: str,
) -> str:
    absent, groups = averaging.absent, snapshot.names.groups
    words = [f"Counts are pooled over {len(snapshot.names.ids):,} {unit}s."]
    if settings.task != "multiclass":
        cuts = f"{settings.thresholds[0]:g}" if len(settings.thresholds) == 1 else "its own cut"
        words.append(f"A label is positive at a probability above {cuts}.")
    if settings.task != "binary":
        fate = "is left out of the mean" if math.isnan(absent) else f"scores {absent:g}"
        words.append(f"A class in neither targets nor predictions {fate}.")
    if averaging.skips_background:
        words.append("Class 0 is not averaged.")
    if settings.ignore:
        words.append(f"Targets of {', '.join(map(str, settings.ignore))} are ignored.")
    units = len(set(groups or snapshot.names.ids))
    drawn = f"{units:,} groups" if groups else f"{unit}s"
    words += [
        convention,
        f"Intervals are percentiles of {resampling.resamples:,} resamples of the {drawn}.",
    ]
    support = snapshot.samples.support()[f"{unit}s"]
    if units < _FEW:
        words.append(f"With fewer than {_FEW} to draw from, they are too narrow.")
    elif rare := int(((support > 0) & (support < _FEW)).sum()):
        words.append(
            f"They are unreliable for the {rare} of the classes with under {_FEW} "
            f"{unit}s, and for means over many such classes."
        )
    if snapshot.spoiled:
        words.append("The model gave NaN scores, so there are no values.")
    return " ".join(word for word in words if word)

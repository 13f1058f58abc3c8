"""The page of one report: its classes, then its summary."""

import math
from collections.abc import Callable, Collection
from typing import Any

from deepml.reports.rendering import formats, methods
from deepml.reports.rendering.formats import Page, number, span, title

Contents = dict[str, Any]

_ONLY_IN_THE_CSV = "low", "high", "sd", "median", "q1", "q3"


def page(
    contents: Contents,
    with_intervals: Collection[str] = (),
    heading: Callable[[str], str] | None = None,
) -> Page:
    """Lay out a report. A `heading` rewrites the keys and the other titles.

    Each class's interval is shown for the first score that has any, and for `with_intervals`.
    """
    interval, note = f"{contents['level'] * 100:g}% interval", contents["convention"]
    scores, named = contents["summary"], heading or str
    summary = [[named("score"), named("value"), interval]] + [
        [named(key), number(scores[key]["value"]), span(scores[key]["low"], scores[key]["high"])]
        for key in methods.printed(scores, len(contents["classes"]))
    ]
    if not contents["classes"]:
        return Page([summary], note)
    rows, count = _class_rows(contents), len(contents["classes"])
    classes = rows[:count]
    by_class = [key for key in scores if key in rows[0]]
    if with_value := [row for row in classes if _has_any([row], by_class)]:
        rows = with_value + rows[count:]
        if left_out := count - len(with_value):
            verb = (
                "class has no value, and is" if left_out == 1 else "classes have no value, and are"
            )
            note += f"\n{left_out:,} {verb} not shown."
    extras = {f"{key}_{name}" for key in scores for name in _ONLY_IN_THE_CSV}
    _, *keys = (key for key in rows[0] if key not in extras)
    first = next((key for key in keys if _has_any(classes, [f"{key}_low"])), keys[0])
    columns = []
    for key in dict.fromkeys(["class", first, *keys]):
        columns.append([(heading or title)(key), *(_cell(row[key]) for row in rows)])
        if key in by_class and key in (first, *with_intervals):
            ends = (span(row[f"{key}_low"], row[f"{key}_high"]) for row in rows)
            columns.append([interval, *ends])
    return Page([list(zip(*columns, strict=True)), summary], note)


def to_csv(contents: Contents) -> str:
    """Write a row for each class, or without classes one for each score."""
    scores = [{"score": key} | ends for key, ends in contents["summary"].items()]
    return formats.to_csv(
        formats.columns_of(_class_rows(contents) if contents["classes"] else scores)
    )


def _class_rows(contents: Contents) -> list[dict[str, Any]]:
    """Return the classes' rows, and below several of them their mean."""
    rows = contents["classes"]
    if len(rows) == 1:
        return rows
    mean: dict[str, Any] = dict.fromkeys(rows[0], "") | {"class": "mean"}
    for key in mean.keys() & contents["summary"].keys():
        for name, value in contents["summary"][key].items():
            mean[key if name == "value" else f"{key}_{name}"] = "" if name == "one_sided" else value
    return [*rows, mean]


def _has_any(rows: list[dict[str, Any]], keys: list[str]) -> bool:
    return any(not math.isnan(row.get(key, math.nan)) for row in rows for key in keys)


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,}" if isinstance(value, int) else number(value)

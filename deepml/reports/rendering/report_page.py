"""The page of one report: its classes, then its summary."""

import math
from typing import Any

from deepml.reports.rendering import formats
from deepml.reports.rendering.formats import Page
from deepml.reports.rendering.numbers import number, span, title

Contents = dict[str, Any]

_ONLY_IN_THE_CSV = "low", "high", "sd", "median", "q1", "q3"


def page(contents: Contents) -> Page:
    """Only the first score that has intervals shows each class's. The CSV and dict have all."""
    interval = f"{contents['level'] * 100:g}% interval"
    summary = [["score", "value", interval]] + [
        [key, number(ends["value"]), span(ends["low"], ends["high"])]
        for key, ends in contents["summary"].items()
    ]
    if not contents["classes"]:
        return Page([summary], contents["convention"])
    rows = _class_rows(contents)
    extras = {f"{key}_{name}" for key in contents["summary"] for name in _ONLY_IN_THE_CSV}
    keys = [key for key in rows[0] if key not in extras]
    ends = {key: [row.get(f"{key}_low", math.nan) for row in contents["classes"]] for key in keys}
    first = next((key for key in keys if not all(map(math.isnan, ends[key]))), keys[1])
    keys = ["class", first, f"{first}_low", *(key for key in keys[1:] if key != first)]
    header = [interval if at == 2 else title(key) for at, key in enumerate(keys)]
    classes = [header, *([_cell(row, key, at == 2) for at, key in enumerate(keys)] for row in rows)]
    return Page([classes, summary], contents["convention"])


def to_csv(contents: Contents) -> str:
    """Without classes, a row for each score."""
    scores = [{"score": key} | ends for key, ends in contents["summary"].items()]
    return formats.to_csv(
        formats.columns_of(_class_rows(contents) if contents["classes"] else scores)
    )


def _class_rows(contents: Contents) -> list[dict[str, Any]]:
    """The classes, and below several of them their mean."""
    rows = contents["classes"]
    if len(rows) == 1:
        return rows
    mean: dict[str, Any] = dict.fromkeys(rows[0], "") | {"class": "mean"}
    for key in mean.keys() & contents["summary"].keys():
        for name, value in contents["summary"][key].items():
            mean[key if name == "value" else f"{key}_{name}"] = "" if name == "one_sided" else value
    return [*rows, mean]


def _cell(row: dict[str, Any], key: str, is_interval: bool) -> str:
    value = row[key]
    if is_interval:
        return span(value, row[key.removesuffix("low") + "high"])
    if isinstance(value, str):
        return value
    return f"{value:,}" if isinstance(value, int) else number(value)

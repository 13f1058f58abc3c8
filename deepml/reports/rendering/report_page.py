"""The page of one report: its classes, then its summary."""

from typing import Any

from deepml.reports.rendering import formats
from deepml.reports.rendering.formats import Page
from deepml.reports.rendering.numbers import number, span, title

Contents = dict[str, Any]


def page(contents: Contents) -> Page:
    """Only the first score shows its interval for each class. The CSV and the dict have all."""
    rows, interval = _class_rows(contents), f"{contents['level'] * 100:g}% interval"
    keys = [key for key in rows[0] if not key.endswith(("_low", "_high"))]
    keys.insert(2, f"{keys[1]}_low")
    header = [interval if key.endswith("_low") else title(key) for key in keys]
    classes = [header, *([_cell(row, key) for key in keys] for row in rows)]
    summary = [
        [key, number(ends["value"]), span(ends["low"], ends["high"])]
        for key, ends in contents["summary"].items()
    ]
    return Page([classes, [["score", "value", interval], *summary]], contents["convention"])


def to_csv(contents: Contents) -> str:
    rows = _class_rows(contents)
    return formats.to_csv(list(rows[0]), rows)


def _class_rows(contents: Contents) -> list[dict[str, Any]]:
    """The classes, and below several of them their mean."""
    rows = contents["classes"]
    if len(rows) == 1:
        return rows
    mean: dict[str, Any] = dict.fromkeys(rows[0], "") | {"class": "mean"}
    for key in mean.keys() & contents["summary"].keys():
        ends = key, f"{key}_low", f"{key}_high"
        mean |= dict(zip(ends, contents["summary"][key].values(), strict=True))
    return [*rows, mean]


def _cell(row: dict[str, Any], key: str) -> str:
    value = row[key]
    if key.endswith("_low"):
        return span(value, row[key.removesuffix("low") + "high"])
    if isinstance(value, str):
        return value
    return f"{value:,}" if isinstance(value, int) else number(value)

"""The page of a table of several models."""

import math
from typing import Any

from deepml.plotting import Panel
from deepml.reports.rendering.formats import Cell, Marked, Page
from deepml.reports.rendering.numbers import is_tiny, number, p_value, span, title

Contents = dict[str, Any]


def page(contents: Contents, percent: bool, digits: int | None) -> Page:
    columns, tested = contents["scores"], contents["baseline"] is not None
    header: list[Cell] = ["model"]
    for key, column in columns.items():
        header.append(heading(key, column, percent))
        if tested:
            header.append("p")
    lines: dict[str, list[Cell]] = {}
    for row in contents["rows"]:
        in_percent = percent and columns[row["key"]]["share"]
        line = lines.setdefault(row["model"], [row["model"]])
        line.append(_cell(row, in_percent, digits))
        if tested:
            line.append("" if row["model"] == contents["baseline"] else p_value(row["p_value"]))
    return Page([[header, *lines.values()]], contents["convention"])


def heading(key: str, column: dict[str, Any], percent: bool) -> str:
    arrow = {True: " ↑", False: " ↓", None: ""}[column["higher_is_better"]]
    return title(key) + (" (%)" if percent and column["share"] else "") + arrow


def _cell(row: dict[str, Any], in_percent: bool, digits: int | None) -> Cell:
    value, low, high = (row[end] * (100 if in_percent else 1) for end in ("value", "low", "high"))
    if digits is None and (in_percent or not is_tiny(value, low, high)):
        digits = 1 if in_percent else 3
    shown = number(value, digits)
    ends = "" if math.isnan(value) else " " + span(low, high, digits, missing="[n/a]")
    return Marked(shown, ends) if row["best"] else shown + ends


def panels(contents: Contents, percent: bool) -> list[Panel]:
    """For a forest plot: the differences from the baseline, or without one the scores."""
    baseline, found = contents["baseline"], []
    ends = (
        ("value", "low", "high")
        if baseline is None
        else ("difference", "difference_low", "difference_high")
    )
    for key, column in contents["scores"].items():
        rows = [row for row in contents["rows"] if row["key"] == key and row["model"] != baseline]
        scale = 100 if percent and column["share"] else 1
        what = "Score" if baseline is None else f"Difference from {baseline}"
        found.append(
            Panel(
                heading(key, column, percent),
                f"{what}, {contents['level'] * 100:g}% interval",
                [row["model"] for row in rows],
                [[row[end] * scale for end in ends] for row in rows],
                None if baseline is None else [p_value(row["p_value"]) for row in rows],
            )
        )
    return found

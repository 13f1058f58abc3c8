"""The page of a table of several models."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from deepml._batch.arguments import one_of
from deepml.plotting import Panel
from deepml.reports.rendering.formats import Cell, Marked, Page
from deepml.reports.rendering.numbers import is_tiny, number, p_value, span, title

Contents = dict[str, Any]
Row = dict[str, Any]
CellKind = Literal["interval", "sd", "median"]

_TIED = "†"
_SHOWN = {
    "interval": ("value", "low", "high"),
    "sd": ("value", "sd"),
    "median": ("median", "q1", "q3"),
}


@dataclasses.dataclass(frozen=True)
class Style:
    percent: bool
    digits: int | None
    cell: CellKind

    def __post_init__(self) -> None:
        one_of("cell", self.cell, tuple(_SHOWN))
        if self.digits is not None and not (
            hasattr(self.digits, "__index__") and 0 <= self.digits <= 17
        ):
            raise ValueError(f"digits must be an integer from 0 to 17, got {self.digits!r}.")


def page(contents: Contents, style: Style, width: float = math.inf) -> Page:
    """Classes that do not fit into `width` letters go on in further blocks."""
    models = list(dict.fromkeys(row["model"] for row in contents["rows"]))
    columns = []
    for name, share, rows in _columns(contents, style.percent):
        cells = [[name, *(_cell(row, style.percent and share, style) for row in rows)]]
        if contents["baseline"] is not None:
            cells.append(["p", *(_p_value(row, contents["baseline"]) for row in rows)])
        columns.append(cells)
    names: list[Cell] = ["model", *models]
    needed = max(sum(map(_width, cells)) for cells in columns)
    room = (width - _width(names)) // needed if "class" in contents["rows"][0] else math.inf
    blocks = math.ceil(len(columns) / max(room, 1)) if room < len(columns) else 1
    step = math.ceil(len(columns) / blocks)
    grids = [
        list(zip(names, *itertools.chain(*columns[at : at + step]), strict=True))
        for at in range(0, len(columns), step)
    ]
    return Page(grids, contents["convention"])


def _columns(contents: Contents, percent: bool) -> Iterator[tuple[str, bool, list[Row]]]:
    """Each one's heading, whether its score is a share, and its rows."""
    each = len(contents["rows"]) // len({row["model"] for row in contents["rows"]})
    for at in range(each):
        rows = contents["rows"][at::each]
        key, score = rows[0]["key"], contents["scores"][rows[0]["key"]]
        arrow = {True: " ↑", False: " ↓", None: ""}[score["higher_is_better"]]
        unit = " (%)" if percent and score["share"] else ""
        yield rows[0].get("class", title(key)) + unit + arrow, score["share"], rows


def _width(cells: Sequence[Cell]) -> int:
    return 2 + max(len(cell if isinstance(cell, str) else "*" + "".join(cell)) for cell in cells)


def _p_value(row: Row, baseline: str) -> str:
    return "" if row["model"] == baseline else p_value(row["p_value"])


def _cell(row: Row, in_percent: bool, style: Style) -> Cell:
    value, *others = (row[name] * (100 if in_percent else 1) for name in _SHOWN[style.cell])
    digits = style.digits
    if digits is None and (in_percent or not is_tiny(value, *others)):
        digits = 1 if in_percent else 3
    shown = number(value, digits)
    if math.isnan(value):
        rest = ""
    elif style.cell == "sd":
        rest = f" ± {number(others[0], digits)}"
    else:
        rest = " " + span(others[0], others[1], digits, missing="[n/a]")
    if row["best"]:
        return Marked(shown, rest)
    return (_TIED if row["tied"] else "") + shown + rest


def panels(contents: Contents, percent: bool) -> list[Panel]:
    """For a forest plot: the differences from the baseline, or without one the scores."""
    baseline, found = contents["baseline"], []
    ends = (
        ("value", "low", "high")
        if baseline is None
        else ("difference", "difference_low", "difference_high")
    )
    for name, share, rows in _columns(contents, percent):
        rows = [row for row in rows if row["model"] != baseline]
        scale, level = 100 if percent and share else 1, f"{contents['level'] * 100:g}% interval"
        score = title(contents["rows"][0]["key"]) if "class" in contents["rows"][0] else "Score"
        found.append(
            Panel(
                name,
                f"{score}, {level}"
                if baseline is None
                else f"Difference from {baseline}\n{level}, not corrected",
                [row["model"] for row in rows],
                [[row[end] * scale for end in ends] for row in rows],
                None if baseline is None else [p_value(row["p_value"]) for row in rows],
            )
        )
    return found

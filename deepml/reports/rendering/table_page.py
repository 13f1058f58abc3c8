"""The page of a table of several models."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from deepml._batch.arguments import one_of
from deepml.plotting import Panel
from deepml.reports.rendering import latex
from deepml.reports.rendering.formats import (
    Cell,
    Cells,
    Marked,
    Page,
    is_tiny,
    number,
    p_value,
    span,
    title,
)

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


class _Entry(NamedTuple):
    """One model's result in one column."""

    value: Cell
    interval: str
    p_value: str | None  # None in a table without a baseline.

    def in_a_row(self) -> list[Cell]:
        value, rest = self.value, f" {self.interval}".rstrip()
        joined = Marked(value.bold, rest) if isinstance(value, Marked) else value + rest
        return [joined, *([] if self.p_value is None else [self.p_value])]

    def stacked(self) -> list[Cell]:
        p = self.p_value and f"p {'' if self.p_value[0] == '<' else '= '}{self.p_value}"
        return [self.value, self.interval, (p or "").replace("<", "< ")]


def page(contents: Contents, style: Style, width: float = math.inf) -> Page:
    """Lay out a row for each model. Columns beyond `width` characters go in further blocks."""
    models = _models(contents)
    columns = [
        _side_by_side(name, [_entry(row, contents, style) for row in rows])
        for name, _, rows in _columns(contents, style.percent)
    ]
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


def layouts(contents: Contents, style: Style, means: Sequence[Row] = ()) -> list[Page]:
    """Lay a table out in one grid, in each way that might fit on paper, the most usual first.

    `means` has each model's score over all classes, which follows the classes where those are rows.
    """
    models, first = _models(contents), contents["rows"][0]
    names, columns = [], []
    for name, _, rows in _columns(contents, style.percent, latex.heading):
        names.append(name)
        columns.append([_entry(row, contents, style) for row in rows])
    by_model = list(zip(*columns, strict=True))
    grids = [lay("Model", models, names, columns) for lay in (_wide, _stacked)]
    corner = "Score"
    if "class" in first:
        corner = latex.heading(first["key"]) + _unit_and_arrow(contents, first, style.percent)
        names = [row["class"] for row in contents["rows"][: len(names)]] + ["Mean"] * bool(means)
        for at, mean in enumerate(means):
            entry = _entry(mean, contents, style)
            by_model[at] += (entry._replace(p_value=entry.p_value and ""),)
        grids = grids[:1]
    grids += [lay(corner, names, models, by_model) for lay in (_wide, _stacked)]
    return [Page([grid], contents["convention"]) for grid in grids]


def _wide(corner: str, rows: list[str], names: list[str], columns: Sequence[Any]) -> Cells:
    cells = itertools.chain(*map(_side_by_side, names, columns))
    return list(zip([corner, *rows], *(each for each in cells if any(each[1:])), strict=True))


def _stacked(corner: str, rows: list[str], names: list[str], columns: Sequence[Any]) -> Cells:
    """Put each interval and p-value below its value."""
    grid: list[Sequence[Cell]] = [[corner, *names]]
    for name, *entries in zip(rows, *columns, strict=True):
        grid += filter(any, zip([name, "", ""], *(each.stacked() for each in entries), strict=True))
    return grid


def _side_by_side(name: str, entries: Sequence[_Entry]) -> list[list[Cell]]:
    """Return a column of values with their intervals, and one of p-values if there are any."""
    columns = zip(*(entry.in_a_row() for entry in entries), strict=True)
    return [[heading, *cells] for heading, cells in zip((name, "p"), columns, strict=False)]


def _models(contents: Contents) -> list[str]:
    return list(dict.fromkeys(row["model"] for row in contents["rows"]))


def _columns(
    contents: Contents, percent: bool, heading: Callable[[str], str] = title
) -> Iterator[tuple[str, bool, list[Row]]]:
    """Yield each column's heading, whether its score is a share, and its rows."""
    each = len(contents["rows"]) // len(_models(contents))
    for at in range(each):
        first, *_ = rows = contents["rows"][at::each]
        name = first.get("class", heading(first["key"])) + _unit_and_arrow(contents, first, percent)
        yield name, contents["scores"][first["key"]]["share"], rows


def _unit_and_arrow(contents: Contents, row: Row, percent: bool) -> str:
    score = contents["scores"][row["key"]]
    arrow = {True: " ↑", False: " ↓", None: ""}[score["higher_is_better"]]
    return (" (%)" if percent and score["share"] else "") + arrow


def _width(cells: Sequence[Cell]) -> int:
    return 2 + max(len(cell if isinstance(cell, str) else "*" + "".join(cell)) for cell in cells)


def _entry(row: Row, contents: Contents, style: Style) -> _Entry:
    in_percent = style.percent and contents["scores"][row["key"]]["share"]
    value, *others = (row[name] * (100 if in_percent else 1) for name in _SHOWN[style.cell])
    digits = style.digits
    if digits is None and (in_percent or not is_tiny(value, *others)):
        digits = 1 if in_percent else 3
    shown = number(value, digits)
    if math.isnan(value):
        interval = ""
    elif style.cell == "sd":
        interval = f"± {number(others[0], digits)}"
    else:
        interval = span(others[0], others[1], digits, missing="[n/a]")
    baseline = contents["baseline"]
    p = None if baseline is None else "" if row["model"] == baseline else p_value(row["p_value"])
    marked = Marked(shown, "") if row["best"] else _TIED * row["tied"] + shown
    return _Entry(marked, interval, p)


def panels(contents: Contents, percent: bool) -> list[Panel]:
    """Return a forest plot's panels: differences from the baseline, or without one the scores."""
    baseline, panels = contents["baseline"], []
    ends = (
        ("value", "low", "high")
        if baseline is None
        else ("difference", "difference_low", "difference_high")
    )
    for name, share, rows in _columns(contents, percent):
        rows = [row for row in rows if row["model"] != baseline]
        scale, level = 100 if percent and share else 1, f"{contents['level'] * 100:g}% interval"
        score = title(contents["rows"][0]["key"]) if "class" in contents["rows"][0] else "Score"
        panels.append(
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
    return panels

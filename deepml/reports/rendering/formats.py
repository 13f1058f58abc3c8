"""Writes numbers, and pages of tables, as text, Markdown, HTML or CSV."""

import csv
import functools
import html
import io
import math
import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from deepml._stats.differences import SMALLEST_SHOWN
from deepml._stats.resampling import Array

Writer = TypeVar("Writer", bound=Callable[..., str])

_NOTE_WIDTH = 100
_TITLES = {"iou": "IoU", "dice": "Dice", "f1": "F1", "mae": "MAE", "rmse": "RMSE", "r2": "R2"}


class Marked(NamedTuple):
    """A cell that starts in bold. Plain text has no bold, and puts a star there."""

    bold: str
    rest: str


Cell = str | Marked
Cells = Sequence[Sequence[Cell]]  # The first row is the header, and the first column holds names.


class Page(NamedTuple):
    grids: Sequence[Cells]
    note: str  # Its line breaks are kept.


def to_text(page: Page) -> str:
    grids = (aligned(_written(grid, str, "*{}")) for grid in page.grids)
    blocks = ["\n".join("  ".join(row).rstrip() for row in grid) for grid in grids]
    lines = (wrapped(line, subsequent_indent="  ") for line in page.note.splitlines())
    return "\n\n".join([*blocks, "\n".join(lines)])


def to_markdown(page: Page) -> str:
    blocks = []
    for grid in page.grids:
        header, *rows = aligned(_written(grid, _for_markdown, "**{}**"))
        rule = ["-" * (len(cell) - 1) + (":" if at else "-") for at, cell in enumerate(header)]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
    note = "\n".join(f"- {_for_markdown(line)}" for line in page.note.splitlines())
    return "\n\n".join([*blocks, note]) + "\n"


def to_html(page: Page) -> str:
    def line(row: list[str], tag: str) -> str:
        sides = ["left", *["right"] * (len(row) - 1)]
        cells = (
            f'<{tag} style="text-align:{side};padding:2px 10px">{cell}</{tag}>'
            for side, cell in zip(sides, row, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    tables = (
        f'<table style="margin-bottom:1em;white-space:nowrap"><thead>{line(header, "th")}</thead>'
        f"<tbody>{''.join(line(row, 'td') for row in rows)}</tbody></table>"
        for header, *rows in (_written(grid, html.escape, "<b>{}</b>") for grid in page.grids)
    )
    lines = "<br/>".join(map(html.escape, page.note.splitlines()))
    note = f'<p style="max-width:60em">{lines}</p>'
    # The classes keep a notebook's MathJax from reading $ in a name as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(tables)}{note}</div>'


def to_csv(columns: Mapping[str, Array]) -> str:
    """Write columns as CSV. Each distinct value is formatted once: a million rows hold few."""
    fields = []
    for column in columns.values():
        if column.dtype == object:
            fields.append(list(map(functools.lru_cache(None, typed=True)(_field), column)))
        else:
            values, places = np.unique(column, return_inverse=True)
            fields.append(np.array(list(map(_field, values.tolist())), object)[places].tolist())
    lines = [map(_field, columns), *zip(*fields, strict=True)]
    return "\n".join(map(",".join, lines)) + "\n"


def columns_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
    return {name: np.array([row.get(name) for row in rows], object) for name in rows[0]}


def returned(method: Writer) -> Writer:
    """Make a `to_*` method refuse a path, which users of pandas may pass out of habit."""

    @functools.wraps(method)
    def checked(self: Any, *path: Any, **options: Any) -> str:
        if path:
            name = method.__name__
            raise TypeError(
                f"{name} returns the text, and takes its options by name. To write a file: "
                f'Path({str(path[0])!r}).write_text(x.{name}(), "utf-8").'
            )
        return method(self, **options)

    return cast(Writer, checked)


def visible(name: str) -> str:
    """Spell out the line breaks and terminal codes in a name, so that they have no effect."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda m: repr(m[0])[1:-1], name)


def wrapped(line: str, **options: Any) -> str:
    return textwrap.fill(
        line, _NOTE_WIDTH, break_long_words=False, break_on_hyphens=False, **options
    )


def _written(grid: Cells, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    def write(cell: Cell) -> str:
        if isinstance(cell, Marked):
            return bold.format(write(cell.bold)) + write(cell.rest)
        return escape(visible(cell))

    return [[write(cell) for cell in row] for row in grid]


def _width(cell: str) -> int:
    if cell.isascii():
        return len(cell)
    spacing = [letter for letter in cell if unicodedata.category(letter) not in ("Mn", "Me", "Cf")]
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in spacing)


def aligned(grid: list[list[str]]) -> list[list[str]]:
    widths = [max(3, *map(_width, column)) for column in zip(*grid, strict=True)]
    gaps = [[" " * (w - _width(c)) for w, c in zip(widths, row, strict=True)] for row in grid]
    return [
        [row[0] + gap[0], *map(str.__add__, gap[1:], row[1:])]
        for row, gap in zip(grid, gaps, strict=True)
    ]


def _for_markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|~$]|:(?=\S)|(?<=www)\.|@", r"\\\g<0>", text)
    return html.escape(escaped, quote=False)


def _field(value: Any) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerow([_inert(value)])
    return text.getvalue()[:-1]


def _inert(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula. NaN is empty."""
    if isinstance(value, str):
        return "'" + value if re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    return "" if value is None or math.isnan(value) else value


def title(key: str) -> str:
    return _TITLES.get(key, key)


def number(value: float, digits: int | None = None) -> str:
    return "n/a" if math.isnan(value) else format(value, form(digits, value))


def span(low: float, high: float, digits: int | None = None, missing: str = "n/a") -> str:
    shown = form(digits, low, high)
    return missing if math.isnan(low) else f"[{low:{shown}}, {high:{shown}}]"


def form(digits: int | None, *values: float) -> str:
    """Choose a format: `digits` decimals, by default four, or an exponent for tiny numbers."""
    if digits is None and is_tiny(*values):
        return ".2e"
    return f".{4 if digits is None else digits}f"


def is_tiny(*values: float) -> bool:
    return 0 < max(map(abs, values)) < 1e-3


def p_value(value: float) -> str:
    return f"<{SMALLEST_SHOWN}" if value < SMALLEST_SHOWN else number(value, 3)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Iterable[str]) -> str:
    *others, last = map(visible, names)
    return f"{', '.join(others)} and {last}" if others else last

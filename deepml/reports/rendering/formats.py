"""A page of tables and a note, written in each format. Nothing here knows what the cells mean."""

import csv
import functools
import html
import io
import math
import re
import textwrap
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from deepml._stats.resampling import Array

Writer = TypeVar("Writer", bound=Callable[..., str])

_NOTE_WIDTH = 100
_LATEX = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",  # \textquotedbl would need a font package.
        "`": r"\textasciigrave{}",
        "†": r"$\dagger$",
        "±": r"$\pm$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
        **{mark: "\\" + mark for mark in "&%$#_{}"},
        # These would join the line break before them, or a dash beside them.
        **{mark: "{" + mark + "}" for mark in "[*-"},
    }
)


class Marked(NamedTuple):
    """A cell that starts in bold. Plain text has no bold, and puts a star there."""

    bold: str
    rest: str


Cell = str | Marked
Cells = Sequence[Sequence[Cell]]  # The first row is the header, and the first column holds names.


class Page(NamedTuple):
    grids: Sequence[Cells]
    note: str  # Its lines stay lines.


def to_text(page: Page) -> str:
    grids = (_aligned(_written(grid, str, "*{}")) for grid in page.grids)
    blocks = ["\n".join("  ".join(row).rstrip() for row in grid) for grid in grids]
    lines = (_wrapped(line, subsequent_indent="  ") for line in page.note.splitlines())
    return "\n\n".join([*blocks, "\n".join(lines)])


def to_markdown(page: Page) -> str:
    blocks = []
    for grid in page.grids:
        header, *rows = _aligned(_written(grid, _for_markdown, "**{}**"))
        rule = ["-" * (len(cell) - 1) + (":" if at else "-") for at, cell in enumerate(header)]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
    note = "\n".join(f"- {_for_markdown(line)}" for line in page.note.splitlines())
    return "\n\n".join([*blocks, note]) + "\n"


def to_latex(page: Page) -> str:
    blocks = []
    for grid in page.grids:
        cells = _aligned(_written(grid, _for_latex, r"\textbf{{{}}}"))
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        begin = r"\begin{tabular}{l" + "r" * (len(cells[0]) - 1) + "}"
        lines = [
            begin,
            r"\hline",
            header,
            r"\hline",
            *rows,
            r"\hline",
            r"\end{tabular}",
            r"\medskip",
        ]
        blocks.append("\n".join(lines))
    note = "\n".join(_wrapped(_for_latex(line)) for line in page.note.splitlines())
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
    """Each distinct value is written once, because a million rows hold few of them."""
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
    """pandas' methods of these names take a path, and ours do not."""

    @functools.wraps(method)
    def wrapped(self: Any, *path: Any, **options: Any) -> str:
        if path:
            name = method.__name__
            raise TypeError(
                f"{name} returns the text, and takes its options by name. To write a file: "
                f'Path({str(path[0])!r}).write_text(x.{name}(), "utf-8").'
            )
        return method(self, **options)

    return cast(Writer, wrapped)


def visible(name: str) -> str:
    """A line break or a terminal's escape code in a name is shown, not obeyed."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda m: repr(m[0])[1:-1], name)


def _wrapped(line: str, **options: Any) -> str:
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


def _aligned(grid: list[list[str]]) -> list[list[str]]:
    widths = [max(3, *map(_width, column)) for column in zip(*grid, strict=True)]
    gaps = [[" " * (w - _width(c)) for w, c in zip(widths, row, strict=True)] for row in grid]
    return [
        [row[0] + gap[0], *map(str.__add__, gap[1:], row[1:])]
        for row, gap in zip(grid, gaps, strict=True)
    ]


def _for_markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|~$]|:(?=\S)|(?<=www)\.|@", r"\\\g<0>", text)
    return html.escape(escaped, quote=False)


def _for_latex(text: str) -> str:
    return text.translate(_LATEX)


def _field(value: Any) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerow([_inert(value)])
    return text.getvalue()[:-1]


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str):
        return "'" + value if re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    return "" if value is None or math.isnan(value) else value

"""A report's contents as text, Markdown, LaTeX, HTML or CSV. Class names stay text in each."""

import csv
import html
import io
import math
import re
import textwrap
import unicodedata
from typing import Any

Contents = dict[str, Any]
Table = list[list[str]]

TITLES = {"iou": "IoU", "dice": "Dice", "f1": "F1"}
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\textquotedbl{}",
    "`": r"\textasciigrave{}",
    **{mark: "\\" + mark for mark in "&%$#_{}"},
    # These would join the line break before them, or a dash beside them.
    **{mark: "{" + mark + "}" for mark in "[*-"},
}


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


def _number(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{value:.4f}"


def _span(low: float, high: float) -> str:
    return "n/a" if math.isnan(low) else f"[{low:.4f}, {high:.4f}]"


def _cell(row: dict[str, Any], key: str) -> str:
    value = row[key]
    if key.endswith("_low"):
        return _span(value, row[key.removesuffix("low") + "high"])
    if isinstance(value, str):
        # A line break or a terminal's escape code in a name is shown, not obeyed.
        return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda m: repr(m[0])[1:-1], value)
    return f"{value:,}" if isinstance(value, int) else _number(value)


def _tables(contents: Contents) -> list[Table]:
    """Only the first score shows its interval here. The CSV and the dict have all."""
    rows, interval = _class_rows(contents), f"{contents['level'] * 100:g}% interval"
    keys = [key for key in rows[0] if not key.endswith(("_low", "_high"))]
    keys.insert(2, f"{keys[1]}_low")
    header = [interval if key.endswith("_low") else TITLES.get(key, key) for key in keys]
    summary = [
        [key, _number(ends["value"]), _span(ends["low"], ends["high"])]
        for key, ends in contents["summary"].items()
    ]
    return [
        [header, *([_cell(row, key) for key in keys] for row in rows)],
        [["score", "value", interval], *summary],
    ]


def _width(cell: str) -> int:
    spacing = [letter for letter in cell if unicodedata.category(letter) not in ("Mn", "Me", "Cf")]
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in spacing)


def _aligned(table: Table) -> Table:
    widths = [max(3, *map(_width, column)) for column in zip(*table, strict=True)]
    gaps = [[" " * (w - _width(c)) for w, c in zip(widths, row, strict=True)] for row in table]
    return [
        [row[0] + gap[0], *map(str.__add__, gap[1:], row[1:])]
        for row, gap in zip(table, gaps, strict=True)
    ]


def to_text(contents: Contents) -> str:
    blocks = ["\n".join("  ".join(row).rstrip() for row in _aligned(t)) for t in _tables(contents)]
    return "\n\n".join([*blocks, textwrap.fill(contents["convention"], 88)])


def _markdown(cell: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|~$]|:(?=\S)|(?<=www)\.|@", r"\\\g<0>", cell)
    return html.escape(escaped, quote=False)


def to_markdown(contents: Contents) -> str:
    blocks = []
    for table in _tables(contents):
        header, *rows = _aligned([list(map(_markdown, row)) for row in table])
        rule = ["-" * (len(cell) - 1) + (":" if at else "-") for at, cell in enumerate(header)]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
    return "\n\n".join([*blocks, _markdown(contents["convention"])]) + "\n"


def to_latex(contents: Contents) -> str:
    escapes, blocks = str.maketrans(_LATEX), []
    for table in _tables(contents):
        escaped = _aligned([[cell.translate(escapes) for cell in row] for row in table])
        header, *rows = (" & ".join(row) + r" \\" for row in escaped)
        begin = r"\begin{tabular}{l" + "r" * (len(table[0]) - 1) + "}"
        lines = [begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        blocks.append("\n".join(lines))
    return (
        "\n\n".join([*blocks, textwrap.fill(contents["convention"].translate(escapes), 88)]) + "\n"
    )


def to_html(contents: Contents) -> str:
    def line(row: list[str], tag: str) -> str:
        sides = ["left", *["right"] * (len(row) - 1)]
        cells = (
            f'<{tag} style="text-align:{side};padding:2px 10px">{html.escape(cell)}</{tag}>'
            for side, cell in zip(sides, row, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    tables = (
        f'<table style="margin-bottom:1em;white-space:nowrap"><thead>{line(header, "th")}</thead>'
        f"<tbody>{''.join(line(row, 'td') for row in rows)}</tbody></table>"
        for header, *rows in _tables(contents)
    )
    note = f'<p style="max-width:48em">{html.escape(contents["convention"])}</p>'
    # The classes keep a notebook's MathJax from reading $ in a name as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(tables)}{note}</div>'


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str):
        return "'" + value if re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    return "" if math.isnan(value) else value


def to_csv(contents: Contents) -> str:
    rows, text = _class_rows(contents), io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([list(rows[0]), *(map(_inert, row.values()) for row in rows)])
    return text.getvalue()

"""One table, or one for each subgroup as blocks of rows, in each format."""

import collections
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from deepml._command.output import page, writing
from deepml._extras import with_version
from deepml.reports.comparing.tables import LINE, Table, layouts_of
from deepml.reports.rendering import formats, latex, table_page
from deepml.reports.rendering.formats import Cell, Page


def written(
    tables: Mapping[str, Table],
    by: str | None,
    format: str,
    style: table_page.Style,
    settings: dict[str, str],
) -> str:
    """Write the tables of all subgroups in a format. Without `by`, there is one table."""
    settings = settings | {"version": with_version("deepml")}
    blocks = {value: table.to_dict() for value, table in tables.items()}
    rows = [
        ({"subgroup": value} if by else {}) | row
        for value, contents in blocks.items()
        for row in contents["rows"]
    ]
    if format == "csv":
        return formats.to_csv(formats.columns_of(rows))
    note = _note(blocks, by)
    if format == "json":
        first = next(iter(blocks.values()))
        baseline = next(filter(None, (each["baseline"] for each in blocks.values())), None)
        whole = {"rows": rows, "convention": note, "baseline": baseline, "settings": settings}
        return writing.to_json(first | whole)
    note = f"{note}\n{page.in_words(settings)}"
    sizes = [max(row["samples"] for row in contents["rows"]) for contents in blocks.values()]
    titles = [by and f"{by}: {value} (n = {n:,})" for value, n in zip(blocks, sizes, strict=True)]
    if format == "latex":
        layouts = zip(*map(layouts_of, tables.values()), strict=True)
        return latex.write(*(_joined(pages, titles, note) for pages in layouts))
    width = LINE if format == "text" else math.inf
    pages = [table_page.page(contents, style, width) for contents in blocks.values()]
    return getattr(formats, f"to_{format}")(_joined(pages, titles, note))


def methods(tables: Mapping[str, Table], by: str | None, has_labels: Sequence[bool]) -> str:
    """Write each table's paragraph. `has_labels` marks the runs that use no threshold."""
    text = "\n\n".join(
        formats.visible(f"{by}: {value}. " if by else "") + table.methods_text()
        for value, table in tables.items()
    )
    given = (
        "the predicted labels were given" if all(has_labels) else r"\g<0>, unless labels were given"
    )
    cut = r"a (?:score|probability) counts as positive above 0\.5\b"
    return re.sub(cut, given, text) if any(has_labels) else text


def _joined(pages: Sequence[Page], titles: Sequence[str | None], note: str) -> Page:
    """Put the grids that have one header below each other, each after its title."""
    by_header: dict[tuple[Cell, ...], list[Any]] = collections.defaultdict(list)
    for each, title in zip(pages, titles, strict=True):
        for header, *lines in each.grids:
            by_header[tuple(header)] += (
                [[title, *[""] * len(header[1:])], *lines] if title else lines
            )
    return Page([[header, *lines] for header, lines in by_header.items()], note)


def _note(blocks: Mapping[str, Any], by: str | None) -> str:
    """Join the blocks' notes. A line that holds only for some blocks names them."""
    values = collections.defaultdict(list)
    for value, contents in blocks.items():
        for line in contents["convention"].splitlines():
            values[line].append(formats.visible(value))
    lines = [
        line
        if len(some) == len(blocks)
        else f"{line} ({formats.visible(str(by))}: {', '.join(some)})"
        for line, some in values.items()
    ]
    lines.sort(key=lambda line: not line.startswith("Caution:"))
    return "\n".join([*lines, "Each block has its own marks and tests."] if by else lines)

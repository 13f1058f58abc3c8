"""One table, or one for each subgroup as blocks of rows, in each format."""

import collections
import math
from collections.abc import Mapping
from typing import Any

from deepml._command.output import page, writing
from deepml._extras import with_version
from deepml.reports.rendering import formats, table_page
from deepml.reports.rendering.formats import Cell, Page
from deepml.reports.tables import LINE, Table


def written(
    tables: Mapping[str, Table], by: str | None, format: str, cell: Any, settings: dict[str, str]
) -> str:
    """Without `by`, there is one table."""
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
    style = table_page.Style(False, None, cell)
    by_header: dict[tuple[Cell, ...], list[Any]] = collections.defaultdict(list)
    for value, contents in blocks.items():
        width = LINE if format in ("text", "latex") else math.inf
        for header, *lines in table_page.page(contents, style, width).grids:
            title = f"{by}: {value} (n = {max(row['samples'] for row in contents['rows']):,})"
            by_header[tuple(header)] += [[title, *[""] * len(header[1:])], *lines] if by else lines
    grids = [[header, *lines] for header, lines in by_header.items()]
    return getattr(formats, f"to_{format}")(Page(grids, f"{note}\n{page.in_words(settings)}"))


def _note(blocks: Mapping[str, Any], by: str | None) -> str:
    """Each line once. One that does not hold for all blocks names those for which it does."""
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

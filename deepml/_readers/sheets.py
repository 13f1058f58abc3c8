"""The columns of a CSV, as people and spreadsheets save it."""

import csv
import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from deepml._readers.masks import Array
from deepml._readers.text import MOST_BYTES, few_listed, opened
from deepml._warnings import warn

_PIECE = 512  # Rows. Few enough that the cells of other columns never pile up.
_FIRST_ROW = "The first row must name the columns, so remove any title above it."
_MISSING = re.compile(r"[#<-]?(n/?a|nan|null)>?", re.IGNORECASE)


class Sheet(NamedTuple):
    """The columns of a CSV, under the names by which they were asked for."""

    path: Path
    header: list[str]
    rows: Array  # Each row's number, as a spreadsheet shows it.
    texts: dict[str | int, list[str]]
    numbers: dict[str | int, Array]

    def filled(self, name: str | int) -> list[str]:
        """Return a column's cells. Refuse an empty one, and among numbers one such as NA."""
        distinct = set(cells := self.texts[name])
        missing = set(filter(_MISSING.fullmatch, distinct))
        others = distinct - missing
        if not (missing and others and all(math.isfinite(as_number(cell)) for cell in others)):
            missing = distinct & {""}
        if missing:
            at = min(map(cells.index, missing))
            raise _missing(self.path, self.rows[at], name, cells[at])
        return cells

    def ids(self, name: str | int) -> list[str]:
        if len(set(cells := self.filled(name))) < len(cells):
            first: dict[str, int] = {}
            for row, cell in zip(self.rows.tolist(), cells, strict=True):
                if first.setdefault(cell, row) != row:
                    raise ValueError(
                        f"{self.path}, row {row}: the id {cell!r} is also in row {first[cell]}. "
                        "Give each sample one row, with an id of its own."
                    )
        return cells


def read(path: Path, texts: Sequence[str | int], numbers: Sequence[str] = ()) -> Sheet:
    """Read columns, given by name or index, as text or as numbers. Empty rows are skipped."""
    with opened(path, "CSV") as file:
        pieces = _pieces(path, file, {folded(n) for n in (*texts, *numbers) if type(n) is str})
        first = next(pieces)
        header = first[1][0]
        places = {name: _place(path, header, name) for name in (*texts, *numbers)}
        words: dict[str | int, list[str]] = {name: [] for name in texts}
        values: dict[str | int, list[Array]] = {name: [] for name in numbers}
        numbering = []
        for piece in itertools.chain([first], pieces):
            rows, cells = _tidied(path, header, *piece)
            numbering.append(rows)
            for name, column in words.items():
                column += _plain([each[places[name]] for each in cells])
            for name, parts in values.items():
                parts.append(_numbers(path, name, rows, [each[places[name]] for each in cells]))
    if not any(map(len, numbering)):
        raise ValueError(f"{path} has no row below its header.")
    joined = {name: np.concatenate(parts) for name, parts in values.items()}
    return Sheet(path, header, np.concatenate(numbering), words, joined)


def header_of(path: Path) -> list[str]:
    """Return the columns' names, without reading the whole file."""
    with opened(path, "CSV") as file:
        return next(_pieces(path, file, set()))[1][0]


def folded(name: str) -> str:
    """Normalise a column's name: without case, spaces and underscores."""
    return re.sub(r"[\s_]", "", _plain([name])[0]).casefold()


def in_order(labels: Iterable[str]) -> list[str]:
    """Sort labels: whole numbers by their size, and then the others."""
    return sorted(labels, key=lambda label: (len(label) if label.isdecimal() else math.inf, label))


def warn_of_spellings(labels: Iterable[str], kind: str) -> None:
    first: dict[str, str] = {}
    for label in sorted(labels):
        bare = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (other := first.setdefault(bare, label)) != label:
            warn(
                f"{other!r} and {label!r} count as different {kind}. If they are one, spell it so."
            )
            return


def _plain(cells: list[str]) -> list[str]:
    """Strip the cells and compose their accents, which macOS stores apart from the letter."""
    if not "".join(cells).isascii():
        cells = [unicodedata.normalize("NFC", cell) for cell in cells]
    return list(map(str.strip, cells))


def _pieces(path: Path, file: TextIO, names: set[str]) -> Iterator[tuple[Array, list[list[str]]]]:
    """Yield the numbers and the cells of some rows at a time, from the header on."""
    lines = enumerate(file, 1)
    start, first = next((x for x in lines if x[1].replace('""', "").strip(",; \t\r\n")), (1, ""))
    head = [first, *itertools.islice(file, _PIECE)]  # A quoted name may span lines.
    csv.field_size_limit(MOST_BYTES)
    try:
        headers = {d: next(csv.reader(head, delimiter=d, skipinitialspace=True)) for d in "\t;,"}
    except csv.Error as error:
        raise ValueError(f"{path}, row {start}: {error}. Save it as CSV in UTF-8.") from None
    # The delimiter is the one that gives the names asked for, and otherwise the most columns.
    delimiter = max(
        headers, key=lambda d: (len(names.intersection(map(folded, headers[d]))), len(headers[d]))
    )
    if len(headers[delimiter]) < 2:
        raise ValueError(
            f"{path} starts with {first.strip()[:60]!r}, and not with columns that commas, "
            f"semicolons or tabs part. {_FIRST_ROW}"
        )
    rest = itertools.chain(head, file)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    for row in itertools.count(start, _PIECE):
        piece: list[list[str]] = []
        try:
            piece.extend(itertools.islice(reader, _PIECE))
        except csv.Error as error:
            raise ValueError(
                f"{path}, row {row + len(piece)}: {error}. Check its quotes."
            ) from None
        if not piece:
            return
        yield np.arange(row, row + len(piece)), piece


def _tidied(
    path: Path, header: list[str], rows: Array, piece: list[list[str]]
) -> tuple[Array, list[list[str]]]:
    """Pad the rows to the header's width, and drop empty rows and repeats of the header."""
    width = len(header)
    is_even = set(map(len, piece)) == {width} and header not in piece
    if is_even and all(cells[0].strip() for cells in piece):
        return rows, piece
    kept = [at for at, cells in enumerate(piece) if cells != header and "".join(cells).strip()]
    for at in kept:
        if "".join(piece[at][width:]).strip():
            raise ValueError(
                f"{path}, row {rows[at]}: {len(piece[at])} cells stand under {width} names. Write "
                "decimals with a point, and put quotes around a cell that holds the delimiter."
            )
    return rows[kept], [piece[at] + [""] * (width - len(piece[at])) for at in kept]


def _place(path: Path, header: list[str], name: str | int) -> int:
    if isinstance(name, int):
        return name
    matches = [at for at, each in enumerate(header) if each == name]
    matches = matches or [at for at, each in enumerate(header) if folded(each) == folded(name)]
    if len(matches) > 1:
        raise ValueError(f"{path} has {len(matches)} columns named {name!r}. Rename all but one.")
    if not matches:
        there = few_listed([repr(each.strip()) for each in header if each.strip()], 40)
        raise ValueError(f"{path} has no column {name!r}, only {there}. {_FIRST_ROW}")
    return matches[0]


def _numbers(path: Path, name: str | int, rows: Array, cells: list[str]) -> Array:
    try:
        values = np.array(list(map(float, cells)))
    except ValueError:
        values = np.array(list(map(as_number, cells)))
    if not np.isfinite(values).all():
        at = int(np.isfinite(values).argmin())
        if not cells[at].strip():
            raise _missing(path, rows[at], name, "")
        fix = "Write decimals with a point, and no comma" if "," in cells[at] else "Correct it"
        raise ValueError(
            f"{path}, row {rows[at]}: {name!r} is {cells[at]!r}, and no finite number. {fix}."
        )
    return values


def as_number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _missing(path: Path, row: int, name: str | int, cell: str) -> ValueError:
    column = f"column {name + 1}" if isinstance(name, int) else repr(name)
    fault = f"is {cell!r}, which among numbers is a missing value" if cell else "is empty"
    return ValueError(f"{path}, row {row}: {column} {fault}. Fill it in, or remove the row.")

"""Writes tables as LaTeX that needs no package, and fits the page of the `article` class."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from deepml.reports.rendering.formats import Cell, Cells, Marked, Page, aligned, visible, wrapped

# All lengths are in points.
_PAGE_WIDTH, _PAGE_HEIGHT, _INDENT = 345, 530, 15
_PADDING, _TIGHT_PADDING = 6, 3
_NARROWEST_TEXT = 55
# Each size's command, its letters' width against the normal size, and its line's height.
_SIZES: tuple[list[tuple[str, float, float]], ...] = (
    [("", 1.0, 12), (r"\small", 0.93, 11), (r"\footnotesize", 0.85, 9.5)],
    [(r"\scriptsize", 0.81, 8)],
    [(r"\tiny", 0.72, 6)],
)
# Computer Modern at 10 pt, rounded up.
_WIDTHS = {
    letter: width
    for width, letters in {
        2.8: ".,:;'![]il|",
        3.4: " -fj",
        4.0: "()rst",
        5.0: "0123456789/*acegoz†↑↓",
        5.6: "_bdhknpquvxy",
        7.9: "ABCDEFGHIJKLNOPQRSTUVXYZ+<>=±&w",
        8.4: "%#m",
    }.items()
    for letter in letters
}
_WIDEST, _BOLD = 10.3, 1.16

_GREEK = {
    letter: unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
}
_MATH = {"†": "dagger", "±": "pm", "↑": "uparrow", "↓": "downarrow", "≥": "geq", "≤": "leq"}
_MATH |= {k: name.lower() if k.islower() else name.title() for k, name in _GREEK.items()}
_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",  # \textquotedbl would need a font package.
        "`": r"\textasciigrave{}",
        **{mark: f"$\\{name}$" for mark, name in _MATH.items()},
        **{mark: "\\" + mark for mark in "&%$#_{}"},
        # These would join the line break before them, or a dash beside them.
        **{mark: "{" + mark + "}" for mark in "[*-"},
    }
)
_IN_CAPITALS = "ap assd auc auroc ece f1 hd hd95 mae mcc mse npv nsd ppl ppv pq r2 rmse rq sq"
_WORDS = {word: word.upper() for word in _IN_CAPITALS.split()}
_WORDS |= {"iou": "IoU", "dice": "Dice", "brier": "Brier", "map": "mAP", "mar": "mAR"}


def heading(key: str) -> str:
    """Turn a key such as `iou_by_image` into "IoU by image". Other text stays as it is."""
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", key):
        return key
    first, *rest = key.split("_")
    return " ".join([_WORDS.get(first, first.capitalize()), *(_WORDS.get(w, w) for w in rest)])


def write(*layouts: Page) -> str:
    """Write the first of these layouts that fits in a readable size, with its note as comments."""
    options = list(_options(layouts))
    narrow = [each for each in options if all(table.fits_width for table in each)] or options[-1:]
    chosen = next(
        (each for each in narrow if all(t.height <= _PAGE_HEIGHT for t in each)), narrow[0]
    )
    lines = (wrapped(_escaped(line).replace("{-}", "-")) for line in layouts[0].note.splitlines())
    comments = "".join(f"% {line}\n" for line in "\n".join(lines).splitlines())
    return "\n\n\\medskip\n".join(table.source() for table in chosen) + "\n" + comments


class _Tabular(NamedTuple):
    grid: Cells
    size: str
    scale: float
    widths: list[float]  # Of the columns. Longer text is wrapped.
    height: float

    @classmethod
    def of(cls, grid: Cells, size: str, scale: float, line: float, wraps: bool) -> "_Tabular":
        cells = [[_width(cell) * scale for cell in row] for row in grid]
        widths = [max(column) for column in zip(*cells, strict=True)]
        room = _PAGE_WIDTH - 2 * _TIGHT_PADDING * len(widths)
        if wraps and sum(widths) > room:  # Headings wrap first, and then the names.
            for at in range(1, len(widths)):
                numbers = max(row[at] for row in cells[1:])
                widths[at] = min(widths[at], max(numbers, _NARROWEST_TEXT))
            widths[0] = min(widths[0], max(room - sum(widths[1:]), _NARROWEST_TEXT))
        lines = sum(max(map(_lines, row, widths)) for row in cells)
        return cls(grid, size, scale, widths, lines * line)

    @property
    def fits_width(self) -> bool:
        return self._whole_width(_TIGHT_PADDING) <= _PAGE_WIDTH + 1e-6

    def source(self) -> str:
        rows = [
            [self._cell(cell, at, is_header=not row) for at, cell in enumerate(cells)]
            for row, cells in enumerate(self.grid)
        ]
        header, *body = (" & ".join(row) + r" \\" for row in aligned(rows))
        begin = r"\begin{tabular}{l" + "r" * (len(self.widths) - 1) + "}"
        text = "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"])
        if not self.size and self._whole_width(_PADDING) + _INDENT <= _PAGE_WIDTH:
            return text
        padding = min(_PADDING, int((_PAGE_WIDTH - sum(self.widths) + 1e-6) / len(self.widths) / 2))
        style = rf"\noindent{self.size}\setlength{{\tabcolsep}}{{{max(padding, 1)}pt}}"
        return f"{{{style}%\n{text}}}"

    def _whole_width(self, padding: float) -> float:
        return sum(self.widths) + 2 * padding * len(self.widths)

    def _cell(self, cell: Cell, column: int, is_header: bool) -> str:
        if isinstance(cell, Marked):
            return rf"\textbf{{{_escaped(cell.bold)}}}{_escaped(cell.rest)}"
        width = self.widths[column]
        if _width(cell) * self.scale <= width:
            return _escaped(cell)
        words = [
            _escaped(word)
            if _width(word) * self.scale <= width
            else r"\allowbreak{}".join(map(_escaped, _pieces(word, width / self.scale)))
            for word in visible(cell).split(" ")
        ]
        side = r"\raggedleft" if column else r"\raggedright"
        box = rf"\parbox[{'b' if is_header else 't'}]{{{width:.1f}pt}}"
        return rf"{box}{{{side}\strut {' '.join(words)}\strut}}"


def _options(layouts: tuple[Page, ...]) -> Iterator[list[_Tabular]]:
    for sizes, page, wraps in itertools.product(_SIZES, layouts, (False, True)):
        for size in sizes:
            yield [_Tabular.of(grid, *size, wraps) for grid in page.grids]


def _escaped(text: str) -> str:
    return visible(text).translate(_ESCAPES)


def _width(cell: Cell) -> float:
    if isinstance(cell, Marked):
        return _width(cell.bold) * _BOLD + _width(cell.rest)
    return sum(_WIDTHS.get(letter, _WIDEST) for letter in visible(cell))


def _lines(text: float, column: float) -> int:
    """Estimate how many lines a text takes in a column. Wrapping wastes about a quarter."""
    return 1 if text <= column else math.ceil(text / column / 0.75)


def _pieces(word: str, width: float) -> Iterator[str]:
    """Split a word after its punctuation, and into letters where a piece is still too wide."""
    for piece in re.findall(r"[^\W_]*[\W_]|[^\W_]+", word):
        yield from [piece] if _width(piece) <= width else list(piece)

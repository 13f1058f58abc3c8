"""The paper's table: several models, several scores, and tests against a baseline."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from deepml import plotting
from deepml._batch.arguments import as_list, one_of
from deepml.reports.comparing import notes
from deepml.reports.comparing.results import Column, ModelGrid, TableResults
from deepml.reports.comparing.runs import Reports, Runs
from deepml.reports.rendering import formats, latex, table_page
from deepml.reports.rendering.formats import Page
from deepml.reports.rendering.table_page import CellKind, Style
from deepml.reports.store.snapshot import IntervalMethod, IntervalOptions

# The width of a terminal, in characters.
LINE = 100


def table(
    models: Mapping[str, Reports],
    keys: str | Sequence[str],
    *,
    baseline: str | None = None,
    of_class: int | str | None = None,
    percent: bool = False,
    digits: int | None = None,
    level: float = 0.95,
    resamples: int = 2000,
    seed: int = 0,
    by_class: bool = False,
    cell: CellKind = "interval",
    method: IntervalMethod = "auto",
) -> "Table":
    """Tabulate a row for each model and a column for each key, with intervals and the best marked.

    A dagger marks each row that a test cannot tell from the best. Print the result, or use its
    `to_latex`, `to_markdown`, `to_html`, `to_csv`, `to_dict`, `plot` and `methods_text`. Those take
    `percent`, `digits`, `cell`, `level`, `resamples`, `seed` and `method` too.

    Args:
        models: For each name a report, or a list with one for each training seed.
        baseline: The model that all others are tested against, with Holm's correction. Two rows are
            paired if they share at least 90% of their samples.
        percent: Show the scores that lie within -1 to 1 as percentages.
        digits: The decimals shown: by default 3, and 1 for a percentage. Scores below 0.001 then
            get an exponent.
        by_class: A column for each class of one key. A class that no model has a score for is left
            out.
        cell: "interval", or for means over cases "sd" (mean ± SD) or "median" (with quartiles).
            Marks and tests are of the means all the same.
        method: Of the intervals, as in a report's `interval`. Only "delong" sets the tests too.

    >>> import torch
    >>> from deepml.reports import ClassificationReport
    >>> old, new, target = ClassificationReport(), ClassificationReport(), torch.ones(40).long()
    >>> old.update(torch.arange(40) >= 10, target)
    >>> new.update(torch.arange(40) != 20, target)
    >>> found = table({"old": old, "new": new}, ["accuracy"], baseline="old", percent=True)
    >>> print(found.to_text().split("\\n\\n")[0])
    model      accuracy (%) ↑      p
    old     75.0 [58.8, 87.3]
    new    *97.5 [86.8, 99.9]  0.012
    """
    if not hasattr(models, "items") or not models:
        raise ValueError("models must be a dict with a name for each report or list of reports.")
    keys = list(dict.fromkeys(as_list(keys)))
    if not keys:
        raise ValueError("keys is empty. Name the scores to show, such as ['iou'].")
    if baseline is not None:
        one_of("baseline", baseline, tuple(models))
    rows = {str(name): Runs(reports, repr(name)) for name, reports in models.items()}
    if len(rows) < len(models):
        raise ValueError(f"Two models' names look alike: {list(models)}.")
    first = next(iter(rows.values()))
    for runs in rows.values():
        first.check_alike(runs, keys, same_cuts=False)
    columns = [Column(key, first.label(of_class)) for key in keys]
    if by_class:
        if len(keys) > 1 or of_class is not None:
            raise ValueError("by_class=True takes one key, and no of_class. Make a table for each.")
        first.snapshot.traits(keys[0], 0)
        classes = enumerate(first.snapshot.classes)
        columns = [Column(keys[0], label, name) for label, name in classes]
        columns = [c for c in columns if any(r.has_value(*c[:2]) for r in rows.values())] or columns
    for column in columns:
        first.snapshot.traits(column.key, column.label)
    style, chosen = Style(percent, digits, cell), IntervalOptions(level, resamples, seed, method)
    grid = ModelGrid(rows, columns, None if baseline is None else str(baseline))
    grid.check(cell, method)
    return Table(grid, style, chosen)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """The result of `table`. Later updates of the reports do not change it."""

    _grid: ModelGrid
    _style: Style
    _options: IntervalOptions
    _known: dict[IntervalOptions, TableResults] = dataclasses.field(default_factory=dict)

    def to_dict(self, **options: Any) -> dict[str, Any]:
        """Return unrounded "rows" (one for each model and column), "scores" and "convention"."""
        return self._contents(options)[0]

    @formats.returned
    def to_text(self, **options: Any) -> str:
        """Return the text that `print` shows. A star marks the best."""
        return formats.to_text(self._page(options, LINE))

    @formats.returned
    def to_markdown(self, **options: Any) -> str:
        """Return the table in Markdown."""
        return formats.to_markdown(self._page(options))

    @formats.returned
    def to_latex(self, **options: Any) -> str:
        """Return one `tabular` that fits a page and needs no package. The note is a comment."""
        return latex.write(*layouts_of(self, **options))

    @formats.returned
    def to_html(self, **options: Any) -> str:
        """Return the HTML that a notebook shows."""
        return formats.to_html(self._page(options))

    @formats.returned
    def to_csv(self, **options: Any) -> str:
        """Return the rows of `to_dict` as CSV."""
        rows = self._contents(options)[0]["rows"]
        return formats.to_csv(formats.columns_of(rows))

    def methods_text(self, **options: Any) -> str:
        """Write a paragraph for a paper: the scores, intervals, tests and their correction."""
        results, style = self._results(options)
        return notes.paragraph(results, style.cell)

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Draw a forest plot, with a panel for each column. Returns (figure, axes).

        It shows each model's difference from the baseline, or without one its score.
        """
        contents, style = self._contents(options)
        return plotting.forest(table_page.panels(contents, style.percent), ax)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()

    def _page(self, options: dict[str, Any], width: float = math.inf) -> Page:
        return table_page.page(*self._contents(options), width)

    def _contents(self, options: dict[str, Any]) -> tuple[dict[str, Any], Style]:
        results, style = self._results(options)
        return results.contents(notes.note(results, style.cell)), style

    def _results(self, options: dict[str, Any]) -> tuple[TableResults, Style]:
        styled = {name: options.pop(name) for name in vars(self._style) if name in options}
        style = dataclasses.replace(self._style, **styled)
        chosen = dataclasses.replace(self._options, **options)
        self._grid.check(style.cell, chosen.method)
        if chosen not in self._known:
            self._known[chosen] = TableResults(self._grid, chosen)
        return self._known[chosen], style


def layouts_of(table: Table, **options: Any) -> list[Page]:
    """Lay the table out in each way that might fit on paper."""
    means = table._results(dict(options))[0].means()
    return table_page.layouts(*table._contents(options), means)

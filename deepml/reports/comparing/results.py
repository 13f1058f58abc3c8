"""What a table says: each model's scores, who is best, and the tests between them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from deepml._per_sample.base import Label
from deepml._stats import differences
from deepml._stats.differences import Difference, Procedure, holm, significant, swaps_for
from deepml._stats.intervals import Estimate
from deepml._warnings import warn
from deepml.reports.comparing.comparison import paired
from deepml.reports.comparing.runs import Runs
from deepml.reports.rendering.contents import sd_and_quartiles
from deepml.reports.rendering.formats import counted, listed
from deepml.reports.rendering.methods import grouped
from deepml.reports.store.snapshot import REFUSED, IntervalMethod, IntervalOptions, refusal

_OF_A_TEST = "difference", "difference_low", "difference_high", "p_uncorrected"


class Column(NamedTuple):
    key: str
    label: Label
    name: str | None = None  # The class's name, in a table by class.


class ModelGrid:
    """The models, the columns, and which models can be paired."""

    def __init__(
        self, rows: Mapping[str, Runs], columns: Sequence[Column], baseline: str | None
    ) -> None:
        self.rows, self.columns, self.baseline = rows, columns, baseline
        self.first = next(iter(rows.values()))
        self.sample_name = self.first.snapshot.sample_name
        self.rivals = [name for name in rows if baseline not in (None, name)]
        self._pairs: dict[tuple[str, str], tuple[Runs, Runs] | None] = {}
        for name in self.rivals:
            self.pair(str(baseline), name)

    def pair(self, a: str, b: str) -> tuple[Runs, Runs] | None:
        if (b, a) in self._pairs and a != b:
            pair = self._pairs[b, a]
            return pair and (pair[1], pair[0])
        if (a, b) not in self._pairs:
            self._pairs[a, b] = self.rows[a].paired_with(self.rows[b])
            if self._pairs[a, b] and (caution := self.caution(a, b)):
                warn(f"{caution} Score all models on the same {self.sample_name}s.")
        return self._pairs[a, b]

    def caution(self, a: str, b: str) -> str | None:
        """Return a caution if two models share some of their samples, but not all."""
        pair, names = self.pair(a, b), listed(sorted([a, b]))
        if pair == (self.rows[a], self.rows[b]):
            return None
        count = self.rows[a].overlap(self.rows[b])
        shared = counted(count, self.sample_name)
        if pair:
            return f"{names} are paired on the {shared} that both have."
        return (
            f"{names} share {shared}, but differ in others, in targets or in weights. Their test "
            "takes them to be independent, so do not rely on it."
            if count
            else None
        )

    def check(self, cell: str, method: IntervalMethod) -> None:
        """Raise if a column does not support this kind of cell or this interval method."""
        for key, label, _ in self.columns:
            if cell != "interval" and not self.first.snapshot.scores[key].by_case:
                raise ValueError(
                    f"cell={cell!r} needs a mean over cases, such as Dice by image. {key!r} is "
                    'none. Use cell="interval" for it.'
                )
            for runs in self.rows.values() if method in ("conservative", "delong") else ():
                trial = runs.estimate(key, label, IntervalOptions(resamples=1, method=method))
                if trial.method in REFUSED:
                    raise refusal(trial.method, key)


class TableResults:
    """The estimates, tests and marks of a grid."""

    def __init__(self, grid: ModelGrid, options: IntervalOptions) -> None:
        self.grid, self.options = grid, options
        self.estimates = {
            (name, column): runs.estimate(column.key, column.label, options)
            for name, runs in grid.rows.items()
            for column in grid.columns
        }
        self.tests: dict[tuple[str, str, Column], Difference] = {}
        swaps = swaps_for(len(grid.rivals) * len(grid.columns), options.level, shown=True)
        for name in grid.rivals:
            for columns in grouped((column.key, column) for column in grid.columns).values():
                self._test(str(grid.baseline), name, columns, swaps)
        self.against_baseline = {(b, column): test for (_, b, column), test in self.tests.items()}
        corrected = holm([test.p_value for test in self.against_baseline.values()])
        self.p_values = dict(zip(self.against_baseline, corrected, strict=True))
        self.best = {column: self._best(column) for column in grid.columns}
        self.tied = self._tied()

    def _test(self, a: str, b: str, columns: Sequence[Column], swaps: Sequence[int]) -> None:
        """Test two models in some columns of one key."""
        key, labels = columns[0].key, [column.label for column in columns]
        if pair := self.grid.pair(a, b):
            results = paired(*pair, key, labels, self.options, swaps)
        else:
            ours, rows = dataclasses.replace(self.options, method="auto"), self.grid.rows
            results = [
                differences.unpaired(
                    rows[a].estimate(key, label, ours),
                    rows[b].estimate(key, label, ours),
                    ours.level,
                )
                for label in labels
            ]
        self.tests |= zip(((a, b, column) for column in columns), results, strict=True)

    def _best(self, column: Column) -> list[str]:
        higher_is_better = self.grid.first.higher_is_better(column.key)
        values = {name: self.estimates[name, column].value for name in self.grid.rows}
        values = {name: value for name, value in values.items() if not math.isnan(value)}
        if higher_is_better is None or len(values) < 2:
            return []
        best = max(values.values()) if higher_is_better else min(values.values())
        return [name for name in values if math.isclose(values[name], best, rel_tol=1e-12)]

    def _tied(self) -> set[tuple[str, Column]]:
        """Find the cells that a test cannot tell from the best of their column.

        A test that involves the baseline is the one whose p-value is shown. The others are
        corrected together with those, or without a baseline within their column.
        """
        grid, level = self.grid, self.options.level
        p_values, others = {}, {}
        for column, best in self.best.items():
            rest = [name for name in grid.rows if best and name not in best]
            for name in rest:
                if grid.baseline in (name, *best):
                    rival = best[0] if name == grid.baseline else name
                    p_values[name, column] = self.p_values[rival, column]
                # No test fits models with different groups. That raises only against a baseline.
                elif not grid.rows[best[0]].differs_in_groups(grid.rows[name]):
                    others[name, column] = best[0]
        shown = [test.p_value for test in self.against_baseline.values()]
        by_column = grouped((column, (name, column)) for name, column in others)
        for family in [list(others)] if shown else by_column.values():
            swaps = swaps_for(len(family) + len(shown), level, shown=False)
            batches = grouped(((others[b, column], b, column.key), column) for b, column in family)
            for (a, b, _), columns in batches.items():
                self._test(a, b, columns, swaps)
            own = [self.tests[others[b, column], b, column].p_value for b, column in family]
            p_values |= zip(family, holm(own + shown), strict=False)
        return {cell for cell, p in p_values.items() if p >= 0 and not significant(p, level)}

    def by_model(self) -> dict[str, dict[str, dict[Label, Estimate]]]:
        """Return the estimates by model, key and label."""
        models: dict[str, dict[str, dict[Label, Estimate]]] = {}
        for (name, (key, label, _)), each in self.estimates.items():
            models.setdefault(name, {}).setdefault(key, {})[label] = each
        return models

    def contents(self, note: str) -> dict[str, Any]:
        grid, scores = self.grid, {}
        for column in grid.columns:
            traits = self.estimates[next(iter(grid.rows)), column].traits
            scores[column.key] = {
                "higher_is_better": grid.first.higher_is_better(column.key),
                "share": bool(traits.lowest >= -1 and traits.highest <= 1),
            }
        return {
            "rows": [self._row(*cell, each) for cell, each in self.estimates.items()],
            "scores": scores,
            "convention": note,
            "baseline": grid.baseline,
            "level": self.options.level,
        }

    def means(self) -> list[dict[str, Any]]:
        """Return a row for each model's score over all classes, in a table by class."""
        if (column := self.grid.columns[0]).name is None:
            return []
        return [
            self._row(name, Column(column.key, None), runs.estimate(column.key, None, self.options))
            for name, runs in self.grid.rows.items()
        ]

    def _row(self, name: str, column: Column, estimate: Estimate) -> dict[str, Any]:
        grid, (low, high) = self.grid, estimate.interval(self.options.level)
        runs, tested = grid.rows[name], self.against_baseline.get((name, column))
        row: dict[str, Any] = {"model": name, "key": column.key}
        if column.name is not None:
            row["class"] = column.name
        row |= {"value": float(estimate.value), "low": low, "high": high}
        row |= {"best": name in self.best.get(column, ()), "runs": len(runs.snapshots)}
        row["samples"] = len(runs.names.ids)
        row["paired"] = tested and tested.test is not Procedure.UNPAIRED
        row |= zip(_OF_A_TEST, tested or differences.UNTESTED, strict=False)
        row["p_value"] = self.p_values.get((name, column), math.nan)
        row["tied"] = (name, column) in self.tied
        if any(grid.first.snapshot.scores[each.key].by_case for each in grid.columns):
            row |= sd_and_quartiles(runs.cases(column.key, column.label))
        return row

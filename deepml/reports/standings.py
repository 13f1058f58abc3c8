"""What a table says: each model's scores, who is best, and the tests between them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from deepml._stats import differences
from deepml._stats.differences import Difference, Procedure
from deepml._warnings import warn
from deepml.reports import contents, words
from deepml.reports.comparison import paired
from deepml.reports.runs import Runs
from deepml.reports.snapshot import Asked, Way, with_an_interval

_OF_A_TEST = "difference", "difference_low", "difference_high", "p_uncorrected"


class Column(NamedTuple):
    key: str
    label: int | None
    name: str | None = None  # Of its class, in a table by class.


class Field:
    """The models, the columns, and which models can be paired."""

    def __init__(
        self, rows: Mapping[str, Runs], columns: Sequence[Column], baseline: str | None
    ) -> None:
        self.rows, self.columns, self.baseline = rows, columns, baseline
        self.first = next(iter(rows.values()))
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
                warn(f"{caution} Score all models on the same {self.first.sample}s.")
        return self._pairs[a, b]

    def caution(self, a: str, b: str) -> str | None:
        """Say so if two models share some of their samples, but not all."""
        pair, names = self.pair(a, b), words.listed(sorted([a, b]))
        if pair == (self.rows[a], self.rows[b]):
            return None
        count = self.rows[a].overlap(self.rows[b])
        shared = words.counted(count, self.first.sample)
        if pair:
            return f"{names} are paired on the {shared} that both have."
        return (
            f"{names} share {shared}, but differ in others, in targets or in weights. Their test "
            "takes them to be independent, so do not rely on it."
            if count
            else None
        )

    def check(self, cell: str, method: Way) -> None:
        for key, label, _ in self.columns:
            if cell != "interval" and not self.first.snapshots[0].scores[key].by_case:
                raise ValueError(
                    f"cell={cell!r} needs a mean over cases, such as Dice by image. {key!r} is "
                    'none. Use cell="interval" for it.'
                )
            for runs in self.rows.values() if method == "conservative" else ():
                with_an_interval(runs.estimate(key, label, Asked(resamples=1, method=method)), key)


class Standings:
    def __init__(self, field: Field, asked: Asked) -> None:
        self.field, self.asked = field, asked
        self.estimates = {
            (name, column): runs.estimate(column.key, column.label, asked)
            for name, runs in field.rows.items()
            for column in field.columns
        }
        self.tests: dict[tuple[str, str, Column], Difference] = {}
        questions = [(name, column) for name in field.rivals for column in field.columns]
        self.against_baseline = {
            (name, column): self._test(str(field.baseline), name, column, len(questions))
            for name, column in questions
        }
        corrected = differences.holm([found.p_value for found in self.against_baseline.values()])
        self.p_values = dict(zip(questions, corrected, strict=True))
        self.best = {column: self._best(column) for column in field.columns}
        self.tied = {column: self._tied(column) for column in field.columns}

    def _test(self, a: str, b: str, column: Column, among: int) -> Difference:
        if pair := self.field.pair(a, b):
            found = paired(*pair, column.key, column.label, self.asked, among)
        else:
            ours = dataclasses.replace(self.asked, method="auto")
            left, right = (self.field.rows[name].estimate(*column[:2], ours) for name in (a, b))
            found = differences.unpaired(left, right, ours.level)
        self.tests[a, b, column] = found
        return found

    def _best(self, column: Column) -> list[str]:
        higher_is_better = self.field.first.higher_is_better(column.key)
        values = {name: self.estimates[name, column].value.item() for name in self.field.rows}
        values = {name: value for name, value in values.items() if not math.isnan(value)}
        if higher_is_better is None or len(values) < 2:
            return []
        best = max(values.values()) if higher_is_better else min(values.values())
        return [name for name in values if math.isclose(values[name], best, rel_tol=1e-12)]

    def _tied(self, column: Column) -> list[str]:
        """The best is picked after the fact, so its tests are corrected within the column."""
        if not (best := self.best[column]):
            return []
        others = [name for name in self.field.rows if name not in best]
        p_values = [self._p_value(best[0], name, column, len(others)) for name in others]
        corrected = zip(others, differences.holm(p_values), strict=True)
        level = self.asked.level
        return [name for name, p in corrected if p >= 0 and not differences.significant(p, level)]

    def _p_value(self, a: str, b: str, column: Column, among: int) -> float:
        if known := self.tests.get((a, b, column)) or self.tests.get((b, a, column)):
            return known.p_value
        if self.field.rows[a].differs_in_groups(self.field.rows[b]):
            return math.nan  # No test is right. Only a baseline, which asks for one, is refused.
        return self._test(a, b, column, among).p_value

    def contents(self, note: str) -> dict[str, Any]:
        field, scores = self.field, {}
        for column in field.columns:
            traits = self.estimates[next(iter(field.rows)), column].traits
            scores[column.key] = {
                "higher_is_better": field.first.higher_is_better(column.key),
                "share": bool(traits.lowest[0] >= -1 and traits.highest[0] <= 1),
            }
        return {
            "rows": [self._row(name, column) for name, column in self.estimates],
            "scores": scores,
            "convention": note,
            "baseline": field.baseline,
            "level": self.asked.level,
        }

    def _row(self, name: str, column: Column) -> dict[str, Any]:
        field, found = self.field, self.estimates[name, column]
        runs, tested = field.rows[name], self.against_baseline.get((name, column))
        row: dict[str, Any] = {"model": name, "key": column.key}
        if column.name is not None:
            row["class"] = column.name
        low, high = found.interval(self.asked.level)[:, 0].tolist()
        row |= {"value": found.value.item(), "low": low, "high": high}
        row |= {"best": name in self.best[column], "runs": len(runs.snapshots)}
        row |= {
            "samples": len(runs.names.ids),
            "paired": tested and tested.test != Procedure.UNPAIRED,
        }
        row |= zip(_OF_A_TEST, tested or differences.UNTESTED, strict=False)
        row["p_value"] = self.p_values.get((name, column), math.nan)
        row["tied"] = name in self.tied[column]
        if any(field.first.snapshots[0].scores[each.key].by_case for each in field.columns):
            row |= contents.spread(runs.cases(column.key, column.label))
        return row

"""The paper's table: several models, several scores, and tests against a baseline."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from deepml import plotting
from deepml._batch.arguments import as_list, one_of
from deepml._stats import differences
from deepml._stats.intervals import Estimate
from deepml.reports import words
from deepml.reports.comparison import paired
from deepml.reports.rendering import formats, table_page
from deepml.reports.rendering.formats import Page
from deepml.reports.runs import Reports, Runs
from deepml.reports.snapshot import Asked

_UNTESTED = dict.fromkeys(
    ("difference", "difference_low", "difference_high", "p_uncorrected", "p_value"), math.nan
)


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
) -> "Table":
    """A row for each model and a column for each key, with intervals and the best marked.

    Print the result, or use its `to_latex`, `to_markdown`, `to_html`, `to_csv`, `to_dict` and
    `plot`. Those take `percent`, `digits`, `level`, `resamples` and `seed` too.

    Args:
        models: For each name a report, or a list with one for each training seed.
        baseline: The model that all others are tested against, with Holm's correction. Rows on the
            baseline's samples are paired with it, and other rows are not.
        percent: Show the scores that lie within -1 to 1 as percentages.
        digits: The decimals shown: by default 3, and 1 for a percentage. Scores below 0.001 then
            get an exponent.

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
    for key in keys:
        first.traits(key, first.label(of_class))
    named = None if baseline is None else str(baseline)
    style, asked = _Style(percent, digits), Asked(level, resamples, seed)
    return Table(rows, keys, named, of_class, style, asked)


@dataclasses.dataclass(frozen=True)
class _Style:
    percent: bool
    digits: int | None

    def __post_init__(self) -> None:
        if self.digits is not None and not (
            hasattr(self.digits, "__index__") and 0 <= self.digits <= 17
        ):
            raise ValueError(f"digits must be an integer from 0 to 17, got {self.digits!r}.")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """What `table` returns. It holds the reports as they were then."""

    _rows: Mapping[str, Runs]
    _keys: Sequence[str]
    _baseline: str | None
    _of_class: int | str | None
    _style: _Style
    _asked: Asked
    _known: dict[Asked, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def to_dict(self, **options: Any) -> dict[str, Any]:
        """Plain values, unrounded: "rows" (one a model and key), "scores" and "convention"."""
        return copy.deepcopy(self._contents(options)[0])

    @formats.returned
    def to_text(self, **options: Any) -> str:
        """What `print` shows. A star marks the best."""
        return formats.to_text(self._page(options))

    @formats.returned
    def to_markdown(self, **options: Any) -> str:
        """The table in Markdown."""
        return formats.to_markdown(self._page(options))

    @formats.returned
    def to_latex(self, **options: Any) -> str:
        """A `tabular` environment, and the text for its caption."""
        return formats.to_latex(self._page(options))

    @formats.returned
    def to_html(self, **options: Any) -> str:
        """What a notebook shows."""
        return formats.to_html(self._page(options))

    @formats.returned
    def to_csv(self, **options: Any) -> str:
        """The rows of `to_dict`."""
        rows = self._contents(options)[0]["rows"]
        return formats.to_csv(formats.columns_of(rows))

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """A forest plot, with a panel for each key. Returns (figure, axes).

        It shows each model's difference from the baseline, or without one its score.
        """
        contents, style = self._contents(options)
        return plotting.forest(table_page.panels(contents, style.percent), ax)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()

    def _page(self, options: dict[str, Any]) -> Page:
        contents, style = self._contents(options)
        return table_page.page(contents, style.percent, style.digits)

    def _contents(self, options: dict[str, Any]) -> tuple[dict[str, Any], _Style]:
        styled = {name: options.pop(name) for name in ("percent", "digits") if name in options}
        style, asked = (
            dataclasses.replace(self._style, **styled),
            dataclasses.replace(self._asked, **options),
        )
        if asked not in self._known:
            self._known[asked] = self._worked_out(asked)
        return self._known[asked], style

    def _worked_out(self, asked: Asked) -> dict[str, Any]:
        first = next(iter(self._rows.values()))
        label = first.label(self._of_class)
        estimates = {
            key: {name: runs.estimate(key, label, asked) for name, runs in self._rows.items()}
            for key in self._keys
        }
        pairing = self._pairing()
        rows = [
            self._row(name, key, estimates[key], pairing.get(name), asked)
            for name in self._rows
            for key in self._keys
        ]
        for row, p_value in zip(
            rows, differences.holm([r["p_uncorrected"] for r in rows]), strict=True
        ):
            row["p_value"] = p_value
        scores = {}
        for key, found in estimates.items():
            traits = next(iter(found.values())).traits
            is_share = bool(traits.lowest[0] >= -1 and traits.highest[0] <= 1)
            scores[key] = {"higher_is_better": first.higher_is_better(key), "share": is_share}
            _mark_best([row for row in rows if row["key"] == key], first.higher_is_better(key))
        convention = " ".join(self._in_words(estimates, rows, pairing, asked))
        settings = {"baseline": self._baseline, "level": asked.level}
        return {"rows": rows, "scores": scores, "convention": convention} | settings

    def _pairing(self) -> dict[str, bool]:
        """For each row that is tested, whether it has the baseline's samples."""
        if self._baseline is None:
            return {}
        base = self._rows[self._baseline]
        others = (item for item in self._rows.items() if item[0] != self._baseline)
        return {name: base.other_samples(runs) is None for name, runs in others}

    def _row(
        self,
        name: str,
        key: str,
        estimates: Mapping[str, Estimate],
        is_paired: bool | None,
        asked: Asked,
    ) -> dict[str, Any]:
        runs, found = self._rows[name], estimates[name]
        low, high = found.interval(asked.level)[:, 0].tolist()
        row = {"model": name, "key": key, "value": found.value.item(), "low": low, "high": high}
        row |= {"best": False, "runs": len(runs.snapshots), "samples": len(runs.names.ids)}
        row |= {"paired": is_paired} | _UNTESTED
        if self._baseline is None or is_paired is None:
            return row
        if is_paired:
            label = runs.label(self._of_class)
            tested = paired(self._rows[self._baseline], runs, key, label, asked)
        else:
            tested = differences.unpaired(estimates[self._baseline], found, asked.level)
        return row | dict(zip(_UNTESTED, tested, strict=False))

    def _in_words(
        self,
        estimates: Mapping[str, Mapping[str, Estimate]],
        rows: Sequence[dict[str, Any]],
        pairing: Mapping[str, bool],
        asked: Asked,
    ) -> list[str]:
        first = next(iter(self._rows.values()))
        scope = (
            "" if self._of_class is None else f" for class {formats.visible(str(self._of_class))}"
        )
        found = [f"Scores{scope} with {asked.level * 100:g}% intervals."]
        if any(row["best"] for row in rows):
            found.append("The best of each column is marked.")
        grouped = any(runs.names.groups is not None for runs in self._rows.values())
        unit = "group" if grouped else first.sample
        found += words.methods({key: list(each.values()) for key, each in estimates.items()}, unit)
        seeded = {name: len(r.snapshots) for name, r in self._rows.items() if len(r.snapshots) > 1}
        if seeded:
            means = words.listed(f"{name} is the mean of {count}" for name, count in seeded.items())
            found.append(f"{means} training seeds, which intervals and tests cover too.")
        if pairing:
            tests = sum(not math.isnan(row["p_value"]) for row in rows)
            found.append(
                f"Each p-value is two-sided, against {formats.visible(str(self._baseline))}, and "
                f"Holm-corrected for the table's {words.counted(tests, 'test')}."
            )
        if any(pairing.values()):
            found.append(f"Models on the same {unit}s are compared {unit} by {unit}.")
        if unpaired := [name for name, is_paired in pairing.items() if not is_paired]:
            found.append(
                f"The comparison is unpaired for {words.listed(unpaired)}, whose {first.sample}s "
                "are not the baseline's, and takes the two sets to be independent."
            )
        return found


def _mark_best(rows: list[dict[str, Any]], higher_is_better: bool | None) -> None:
    values = [row["value"] for row in rows if not math.isnan(row["value"])]
    if higher_is_better is not None and len(values) > 1:
        best = max(values) if higher_is_better else min(values)
        for row in rows:
            row["best"] = math.isclose(row["value"], best, rel_tol=1e-12)

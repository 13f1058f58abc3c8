"""What all reports tell: intervals, the samples behind a number, and pages."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from deepml import plotting
from deepml._batch.arguments import one_of, positive_int
from deepml._engine.names import Id
from deepml._per_sample.wording import Wording, words_of
from deepml.reports import contents, methods
from deepml.reports.ledger import Ledger
from deepml.reports.members import Metrics
from deepml.reports.rendering import formats, numbers, report_page
from deepml.reports.snapshot import Asked, Interval, Snapshot, Way, with_an_interval


class Report(Ledger):
    """A ledger, and the questions that can be asked of it."""

    _unit = "sample"  # What a sample is called.
    _main_key: str
    _case_keys: Sequence[str] = ()  # Those of its own scores that `cases` lists.

    @abstractmethod
    def _labelling(self, snapshot: Snapshot) -> contents.Labelling: ...

    def _case_counts(self, snapshot: Snapshot, label: int) -> Mapping[str, Tensor]:
        return {}

    @abstractmethod
    def _targets(self, snapshot: Snapshot) -> Tensor:
        """(N, K): what two reports on one data set have in common."""

    def _class_numbers(self) -> Sequence[int]:
        return range(len(self._row_names))

    def _higher_is_better(self, key: str) -> bool | None:
        return self._metrics[key].higher_is_better if key in self._metrics else True

    def _wording(self, key: str) -> Wording:
        return words_of(self._metrics[key])

    def _key_of_regressions(self, key: str) -> str:
        return key

    def _label(self, of_class: int | str | None) -> int | None:
        """The row of a class, given by its name or its number."""
        if of_class is None:
            return None
        if not self._row_names:
            raise ValueError(
                "of_class needs a metric with a value for each class, and here is none."
            )
        if isinstance(of_class, str):
            one_of("of_class", of_class, self._row_names)
            if self._row_names.count(of_class) > 1:
                raise ValueError(f"Several classes are named {of_class!r}. Give its number.")
            return self._row_names.index(of_class)
        numbers = self._class_numbers()
        if of_class not in numbers:
            low, high = min(numbers), max(numbers)
            has_gaps = high - low >= len(numbers)
            allowed = f"one of {sorted(numbers)}" if has_gaps else f"from {low} to {high}"
            raise ValueError(f"of_class must be {allowed}, got {of_class}.")
        return numbers.index(int(of_class))

    def interval(
        self,
        key: str,
        *,
        of_class: int | str | None = None,
        level: float = 0.95,
        resamples: int = 2000,
        seed: int = 0,
        method: Way = "auto",
    ) -> Interval:
        """(value, low, high) of a key of `compute`, or of one class's score.

        The ends are NaN where no interval can be trusted. The printed report gives the reason.

        Args:
            resamples: How often the samples are scored again at most, if the method needs that.
            method: "auto" is ours. "bca" is the textbook's BCa bootstrap. "conservative" allows for
                failures that the sample does not hold, and takes only a share or a bounded mean
                over cases.
        """
        asked = Asked(level, resamples, seed, method)
        found = with_an_interval(self._snapshot().estimate(key, self._label(of_class), asked), key)
        return Interval(*found.value.tolist(), *found.interval(level)[:, 0].tolist())

    def worst(
        self, count: int = 10, of_class: int | str | None = None, *, key: str | None = None
    ) -> list[tuple[Id, float]]:
        """(id, score) of the samples that fare worst by a key, overall or for one class.

        For AUROC and AP, a sample's score is the share of the other side that it is rightly ranked
        against.
        """
        snapshot, key = self._snapshot(), self._main_key if key is None else key
        scores = snapshot.each(key, self._label(of_class))
        rising = -scores if self._higher_is_better(key) is False else scores
        rows = rising.argsort(kind="stable")[: positive_int("count", count)]
        scores = abs(scores) if snapshot.scores[key].counts_mistakes else scores
        ids = snapshot.names.trusted().ids
        return [(ids[row], scores[row].item()) for row in rows[~np.isnan(scores[rows])]]

    def cases(self) -> list[dict[str, Any]]:
        """For each sample and class: `id`, `group`, `class`, the counts, and the sample's scores.

        A score with no value a class is repeated in all of a sample's rows. One that a single
        sample cannot have, such as AUROC, is left out.
        """
        columns = self._by_case()
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def _by_case(self) -> contents.NamedColumns:
        snapshot = self._snapshot()
        if not self._row_names:
            return self._by_sample()
        counts = [self._case_counts(snapshot, label) for label in range(len(self._row_names))]
        return contents.by_case(
            snapshot, self._row_names, self._keys_of(snapshot, self._case_keys), counts
        )

    def _by_sample(self) -> contents.NamedColumns:
        snapshot = self._snapshot()
        return contents.by_sample(snapshot, self._keys_of(snapshot, self._case_keys), {})

    def _keys_of(self, snapshot: Snapshot, own: Sequence[str]) -> list[str]:
        return [key for key in (*own, *self._metrics) if snapshot.scores[key].of_one_sample]

    def to_dict(
        self, *, level: float = 0.95, resamples: int = 2000, seed: int = 0, method: Way = "auto"
    ) -> dict[str, Any]:
        """Plain values: "classes", "summary", "methods", "convention", "samples" and "level".

        The options are those of `interval`. A score that `method` does not take has no interval.
        """
        snapshot = self._snapshot()
        return contents.summarised(
            snapshot, self._labelling(snapshot), Asked(level, resamples, seed, method)
        )

    def methods_text(self, **options: Any) -> str:
        """A paragraph for a paper: what each score means, and how its interval came about.

        It takes the options of `to_dict`. For only some of the keys, ask a `table` of them.
        """
        snapshot, asked = self._snapshot(), Asked(**options)
        keys, classes = snapshot.scores.scorings, len(self._row_names)
        models = {
            "": methods.Model(snapshot, self._unit, {key: self._wording(key) for key in keys})
        }
        estimates = {key: [snapshot.estimate_all(key, classes, asked)] for key in keys}
        return methods.paragraph(
            methods.scores(models, with_means=True) + methods.intervals(models, estimates, asked)
        )

    # Output

    @formats.returned
    def to_text(self, **options: Any) -> str:
        """What `print` shows. This and the other formats take the options of `to_dict`."""
        return formats.to_text(report_page.page(self.to_dict(**options)))

    @formats.returned
    def to_markdown(self, **options: Any) -> str:
        """The tables in Markdown."""
        return formats.to_markdown(report_page.page(self.to_dict(**options)))

    @formats.returned
    def to_latex(self, **options: Any) -> str:
        """Two `tabular` environments and the convention."""
        return formats.to_latex(report_page.page(self.to_dict(**options)))

    @formats.returned
    def to_html(self, **options: Any) -> str:
        """What a notebook shows."""
        return formats.to_html(report_page.page(self.to_dict(**options)))

    @formats.returned
    def to_csv(self, *, per: Literal["class", "case", "sample"] = "class", **options: Any) -> str:
        """Unrounded: the per-class table with its intervals, `cases`, or one row a sample."""
        one_of("per", per, ("class", "case", "sample"))
        if per == "class":
            return report_page.to_csv(self.to_dict(**options))
        return formats.to_csv(self._by_case() if per == "case" else self._by_sample())

    def __str__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()

    def plot_classes(self, key: str | None = None, ax: Any = None, **options: Any) -> Any:
        """Draw a bar and its interval for each class. Returns (figure, axes)."""
        snapshot, key, asked = self._snapshot(), key or self._main_key, Asked(**options)
        one_of("key", key, tuple(filter(snapshot.has_classes, snapshot.scores.scorings)))
        found = snapshot.estimate_all(key, len(self._row_names), asked)
        ends = np.vstack([found.value, found.interval(asked.level)]).T[1:]
        label = f"{numbers.title(key)}, with {asked.level * 100:g}% intervals"
        bounds = found.traits.lowest[-1], found.traits.highest[-1]
        return plotting.bars(self._row_names, ends, label, bounds, ax)


class Examined(NamedTuple):
    """What a comparison needs of a report."""

    snapshot: Snapshot
    name: str  # of its class
    kind: str
    sample: str
    options: dict[str, Any]
    metrics: Metrics
    settled: Sequence[str]
    targets: Tensor
    label: Callable[[int | str | None], int | None]
    higher_is_better: Callable[[str], bool | None]
    key_of_regressions: Callable[[str], str]
    labelling: Callable[[Snapshot], contents.Labelling]
    wording: Callable[[str], Wording]


def examined(report: Report) -> Examined:
    snapshot = report._snapshot()
    return Examined(
        snapshot,
        type(report).__name__,
        report._kind,
        report._unit,
        report._options() | {"sample_weights": report._weighted},
        report._metrics,
        report._settled,
        report._targets(snapshot),
        report._label,
        report._higher_is_better,
        report._key_of_regressions,
        report._labelling,
        report._wording,
    )

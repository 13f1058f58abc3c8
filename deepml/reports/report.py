"""The base of all reports: intervals, the worst samples, and the output formats."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from torch import Tensor

from deepml import plotting
from deepml._batch.arguments import one_of, positive_int
from deepml._engine.names import Id
from deepml.reports.rendering import contents, formats, latex, methods, report_page
from deepml.reports.store import SampleStore
from deepml.reports.store.snapshot import (
    REFUSED,
    Interval,
    IntervalMethod,
    IntervalOptions,
    Snapshot,
    estimate_key,
    refusal,
)


class Report(SampleStore):
    """Answers questions on the stored samples. `store.snapshot.estimate` makes its intervals."""

    _main_key: str
    _case_keys: Sequence[str] = ()  # Those of its own scores that `cases` lists.

    @abstractmethod
    def _conventions(self, snapshot: Snapshot) -> list[str]:
        """Return the lines of the printed note that say how the scores are defined."""

    def _class_counts(self, snapshot: Snapshot) -> Mapping[str, Tensor]:
        """Return the columns of counts (classes,) that are printed beside the scores."""
        return {}

    def _case_counts(self, snapshot: Snapshot, label: int) -> Mapping[str, Tensor]:
        """Return one class's columns of counts (N,) for `cases`."""
        return {}

    @abstractmethod
    def _targets(self, snapshot: Snapshot) -> Tensor:
        """Summarise each sample's target (N, K), to tell whether two reports share their data."""

    def _class_numbers(self) -> Sequence[int]:
        return range(len(self._row_names))

    def _key_of_regressions(self, key: str) -> str:
        return key

    def _label(self, of_class: int | str | None) -> int | None:
        """Return the row of a class that is given by its name or its number."""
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
        method: IntervalMethod = "auto",
    ) -> Interval:
        """Return (value, low, high) for a key of `compute`, or for one class's score.

        The ends are NaN where no interval can be trusted. The printed report gives the reason.

        Args:
            resamples: How often the samples are scored again at most, if the method needs that.
            method: "auto" is ours. "bca" is the textbook's BCa bootstrap. "conservative" allows for
                failures that the sample does not hold, and takes only a share or a bounded mean
                over cases. "delong" is DeLong's, for an AUROC on samples without groups or weights.
        """
        options, label = IntervalOptions(level, resamples, seed, method), self._label(of_class)
        result = estimate_key([self._snapshot()], key, [label], options)[label]
        if result.method in REFUSED:
            raise refusal(result.method, key)
        return Interval(float(result.value), *result.interval(level))

    def worst(
        self, count: int = 10, of_class: int | str | None = None, *, key: str | None = None
    ) -> list[tuple[Id, float]]:
        """List (id, score) of the samples that score worst by a key, overall or for one class.

        For AUROC and AP, a sample's score is the share of the other side that it is rightly ranked
        against.
        """
        snapshot, key = self._snapshot(), self._main_key if key is None else key
        scores = snapshot.sample_scores(key, self._label(of_class))
        rising = -scores if snapshot.scores.scorings[key].higher_is_better is False else scores
        rows = rising.argsort(kind="stable")[: positive_int("count", count)]
        scores = abs(scores) if snapshot.scores[key].counts_mistakes else scores
        ids = snapshot.names.trusted().ids
        return [(ids[row], scores[row].item()) for row in rows[~np.isnan(scores[rows])]]

    def cases(self) -> list[dict[str, Any]]:
        """List a row for each sample and class: `id`, `group`, `class`, counts and scores.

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
        return contents.by_case(snapshot, self._keys_of(snapshot, self._case_keys), counts)

    def _by_sample(self) -> contents.NamedColumns:
        snapshot = self._snapshot()
        return contents.by_sample(snapshot, self._keys_of(snapshot, self._case_keys), {})

    def _keys_of(self, snapshot: Snapshot, own: Sequence[str]) -> list[str]:
        return [key for key in (*own, *self._metrics) if snapshot.scores[key].of_one_sample]

    def to_dict(
        self,
        *,
        level: float = 0.95,
        resamples: int = 2000,
        seed: int = 0,
        method: IntervalMethod = "auto",
    ) -> dict[str, Any]:
        """Return a dict: "classes", "summary", "methods", "convention", "samples" and "level".

        The options are those of `interval`. A score that `method` does not take has no interval.
        """
        snapshot, options = self._snapshot(), IntervalOptions(level, resamples, seed, method)
        counts, conventions = self._class_counts(snapshot), self._conventions(snapshot)
        return contents.summarised(snapshot, options, counts, conventions)

    def methods_text(self, **options: Any) -> str:
        """Write a paragraph for a paper: what each score means, and how its interval is made.

        It takes the options of `to_dict`. For only some of the keys, ask a `table` of them.
        """
        snapshot, chosen = self._snapshot(), IntervalOptions(**options)
        keys = methods.printed(snapshot.scores.scorings, len(snapshot.classes))
        estimates = {
            key: estimate_key([snapshot], key, snapshot.labels(key), chosen) for key in keys
        }
        models = {"": [snapshot]}
        said = methods.scores(models, keys, with_means=True)
        return methods.paragraph(said + methods.intervals(models, [estimates], chosen))

    # Output

    @formats.returned
    def to_text(self, **options: Any) -> str:
        """Return the text that `print` shows. All formats take the options of `to_dict`."""
        return formats.to_text(report_page.page(self.to_dict(**options)))

    @formats.returned
    def to_markdown(self, **options: Any) -> str:
        """Return the tables in Markdown."""
        return formats.to_markdown(report_page.page(self.to_dict(**options)))

    @formats.returned
    def to_latex(self, **options: Any) -> str:
        """Return two `tabular` environments, and the convention as comments."""
        return latex.write(report_page.page(self.to_dict(**options), heading=latex.heading))

    @formats.returned
    def to_html(self, **options: Any) -> str:
        """Return the HTML that a notebook shows."""
        return formats.to_html(report_page.page(self.to_dict(**options)))

    @formats.returned
    def to_csv(self, *, per: Literal["class", "case", "sample"] = "class", **options: Any) -> str:
        """Return unrounded CSV: the classes with their intervals, `cases`, or a row a sample."""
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
        snapshot, key, chosen = self._snapshot(), key or self._main_key, IntervalOptions(**options)
        one_of("key", key, tuple(filter(snapshot.has_classes, snapshot.scores.scorings)))
        _, *classes = estimate_key([snapshot], key, snapshot.labels(key), chosen).values()
        ends = np.array([(each.value, *each.interval(chosen.level)) for each in classes])
        label = f"{formats.title(key)}, with {chosen.level * 100:g}% intervals"
        bounds = classes[-1].traits.lowest, classes[-1].traits.highest
        return plotting.bars(self._row_names, ends, label, bounds, ax)

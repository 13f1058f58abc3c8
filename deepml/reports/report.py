"""What both reports share: a row for each sample, and all that is read from those rows."""

import os
from abc import abstractmethod
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from deepml import plotting
from deepml._batch.arguments import one_of, positive_int
from deepml._batch.devices import wide_float, without_autocast
from deepml._batch.options import Settings, parse_class_names
from deepml._batch.tally import FLAGS, NAN_SCORES, OUTSIDE_UNIT, Vote
from deepml._engine.averaging import Averaging, counts_of
from deepml._engine.counting import CountingMetric
from deepml._engine.metric import built_in
from deepml._engine.source import Source
from deepml._engine.state import State
from deepml.reports import contents, names, storage
from deepml.reports.bootstrap import Interval, Resampling
from deepml.reports.names import Id
from deepml.reports.rendering import formats, numbers, report_page
from deepml.reports.snapshot import Samples, Snapshot, pick

R = TypeVar("R", bound="Report")


class Report(CountingMetric):
    """The states are the pooled tally, the names of the samples, and then a subclass's rows."""

    _kind: str
    _unit: str  # What a sample is called.
    _main_key: str

    # Asks the Trainer for the samples' places in the data set.
    _names_samples = True

    def __init__(
        self, settings: Settings, averaging: Averaging, class_names: Any, **kwargs: Any
    ) -> None:
        super().__init__(settings, **kwargs)
        self._averaging = averaging
        self.class_names = parse_class_names(class_names, settings)
        self._row_names = self.class_names[1:] if settings.task == "binary" else self.class_names
        self._declare("names", 0, dtype=torch.uint8, stays_on_host=True)
        self._seen = names.Seen()

    @abstractmethod
    def _rows(self, source: Source) -> State:
        """The pooled tally, then the rows."""

    @abstractmethod
    def _samples(self, rows: State, logits: Vote) -> Samples: ...

    @abstractmethod
    def _check_rows(self, rows: State) -> None:
        """Raise if no batch could have given these."""

    @abstractmethod
    def _convention(self) -> str: ...

    def _options(self) -> dict[str, Any]:
        """The constructor's arguments. A stored format."""
        settings = self._settings
        return {
            "num_classes": settings.classes,
            "is_multiclass": settings.task == "multiclass",
            "threshold": list(settings.thresholds),
            "from_logits": settings.from_logits,
            "ignore_index": list(settings.ignore),
            "include_background": not self._averaging.skips_background,
            "absent": self._averaging.absent,
            "class_names": list(self.class_names),
        }

    @built_in
    def update(
        self,
        preds: Any,
        target: Any,
        ids: Any = None,
        groups: Any = None,
        *,
        sample_weight: Any = None,
    ) -> None:
        """Add a batch. If it is refused, the report stays as it was.

        Args:
            ids: A unique integer, string or path for each sample. By default, its position.
            groups: For each sample, the patient, video or the like that it belongs to. Intervals
                then resample whole groups.
        """
        self._add(self._source(preds, target, ids, groups, sample_weight=sample_weight))

    def _source(
        self,
        preds: Any,
        target: Any,
        ids: Any = None,
        groups: Any = None,
        *,
        sample_weight: Any = None,
    ) -> Source:
        return self._source_with(preds, target, ids=ids, groups=groups, sample_weight=sample_weight)

    def _measure(self, source: Source) -> State:
        tally, *rows = self._rows(source)
        text = self._seen.encode(source.info, len(rows[0]), self.__dict__["names"])
        return tally, text, *rows

    def _value(self, state: State, logits: Vote) -> dict[str, Tensor]:
        device = state[0].device
        with without_autocast(device):
            scores = self._samples(state[2:], logits).as_given(wide_float(device))
        return {key: value[0] for key, value in scores.overall.items()}

    def _checked(self, state: State) -> tuple[State, Vote]:
        """The rows come in the order of their ids. Two processes may have given the same id."""
        state, logits = super()._checked(state)
        rows = names.decode(state[1]).rows
        return [*state[:2], *(part[rows] for part in state[2:])], logits

    def _snapshot(self) -> Snapshot:
        with self._reading() as (state, logits):
            samples = self._samples([part.cpu() for part in state[2:]], logits)
            return Snapshot(samples, names.decode(state[1]), bool(state[0][NAN_SCORES]))

    def _label(self, of_class: int | str | None) -> int | None:
        """The row of a class, given by its name or its number."""
        if of_class is None:
            return None
        if isinstance(of_class, str):
            one_of("of_class", of_class, self._row_names)
            if self._row_names.count(of_class) > 1:
                raise ValueError(f"Several classes are named {of_class!r}. Give its number.")
            return self._row_names.index(of_class)
        numbers = range(1, 2) if self._settings.task == "binary" else range(len(self._row_names))
        if of_class not in numbers:
            raise ValueError(
                f"of_class must be from {numbers[0]} to {numbers[-1]}, got {of_class}."
            )
        return int(of_class) - numbers[0]

    def interval(
        self,
        key: str,
        *,
        of_class: int | str | None = None,
        level: float = 0.95,
        resamples: int = 2000,
        seed: int = 0,
    ) -> Interval:
        """(value, low, high) of a key of `compute`, or of one class's score, by the bootstrap."""
        snapshot, label = self._snapshot(), self._label(of_class)
        resampling = Resampling(level, resamples, seed)
        value = pick(next(snapshot.scores()), key, label)[0]
        resampled = [pick(scores, key, label) for scores in snapshot.scores(resampling)]
        return Interval(*resampling.interval(value, resampled).tolist())

    def worst(self, count: int = 10, of_class: int | str | None = None) -> list[tuple[Id, float]]:
        """(id, score) of the samples that score lowest, overall or for one class."""
        snapshot = self._snapshot()
        scores = snapshot.samples.each(self._main_key, self._label(of_class)).tolist()
        scored = [pair for pair in zip(snapshot.names.ids, scores, strict=True) if pair[1] >= 0]
        return sorted(scored, key=lambda pair: pair[1])[: positive_int("count", count)]

    def to_dict(
        self, *, level: float = 0.95, resamples: int = 2000, seed: int = 0
    ) -> dict[str, Any]:
        """Plain values: "classes" (a row each), "summary", "convention", "samples" and "level"."""
        snapshot, resampling = self._snapshot(), Resampling(level, resamples, seed)
        words = contents.in_words(
            snapshot, resampling, self._settings, self._averaging, self._unit, self._convention()
        )
        return contents.of(snapshot, resampling, self._row_names, words)

    def to_text(self, **options: Any) -> str:
        """What `print` shows. This and the other formats take the options of `to_dict`."""
        return formats.to_text(report_page.page(self.to_dict(**options)))

    def to_markdown(self, **options: Any) -> str:
        """The tables in Markdown."""
        return formats.to_markdown(report_page.page(self.to_dict(**options)))

    def to_latex(self, **options: Any) -> str:
        """Two `tabular` environments and the convention."""
        return formats.to_latex(report_page.page(self.to_dict(**options)))

    def to_html(self, **options: Any) -> str:
        """What a notebook shows."""
        return formats.to_html(report_page.page(self.to_dict(**options)))

    def to_csv(self, **options: Any) -> str:
        """The per-class table with all its intervals, unrounded."""
        return report_page.to_csv(self.to_dict(**options))

    def __str__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()

    def plot_classes(self, key: str | None = None, ax: Any = None, **options: Any) -> Any:
        """Draw a bar and its interval for each class. Returns (figure, axes)."""
        found, key = self.to_dict(**options), key or self._main_key
        rows = found["classes"]
        one_of("key", key, [name for name in rows[0] if f"{name}_low" in rows[0]])
        ends = [(row[key], row[f"{key}_low"], row[f"{key}_high"]) for row in rows]
        label = f"{numbers.title(key)}, with {found['level'] * 100:g}% intervals"
        return plotting.bars(self._row_names, ends, label, ax)

    def plot_confusion(self, ax: Any = None) -> Any:
        """Draw the confusion matrix as shares of each target class. Returns (figure, axes)."""
        with self._reading() as (state, logits):
            matrix = self._matrix(state[0], logits).cpu().double()
        shares = matrix / matrix.sum(-1, keepdim=True).clamp(min=1)
        return plotting.confusion_matrix(shares[..., :-1].numpy(), self.class_names, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to one file, which replaces an older one only when it is complete."""
        with self._all_processes():
            state = dict(zip(self._slots, self._state(), strict=True))
        names.decode(state["names"])
        storage.write(Path(path), self._kind, self._options(), state)

    @classmethod
    def load(cls: type[R], path: str | os.PathLike[str]) -> R:
        """Read a saved report. It is whole already, so it does not sync between processes."""
        with storage.opened(Path(path), cls._kind) as saved:
            options = saved.header["options"]
            # The names are in the file, so they limit what its number of classes can cost.
            storage.require(len(options["class_names"]) >= options["num_classes"], "names lack")
            report = cls(**options, sync_on_compute=False)
            report._commit(report._read(saved))
        return report

    def _read(self, saved: storage.Saved) -> State:
        (tally_name, tally), _, *empty_rows = (
            (name, slot.empty) for name, slot in self._slots.items()
        )
        samples, (letters,) = saved.shape(empty_rows[0][0])[0], saved.shape("names")
        storage.require(letters <= names.most_letters(samples), "the names are too long")
        text = saved.read("names", (letters,), torch.uint8)
        names.check(text, samples)
        tally = saved.read(tally_name, tuple(tally.shape), tally.dtype)
        rows = [saved.read(name, (samples, *e.shape[1:]), e.dtype) for name, e in empty_rows]
        storage.require((tally >= 0).all(), "a count is negative")
        self._check_rows(rows)
        if not tally[:OUTSIDE_UNIT].any():  # Entries with a fault are in the rows alone.
            for logits in (False, True):
                pooled = counts_of(self._form, tally[FLAGS:], logits)
                summed = self._samples(rows, logits).pooled()
                storage.require(all(map(torch.equal, pooled, summed)), "the counts disagree")
        return tally, text, *rows

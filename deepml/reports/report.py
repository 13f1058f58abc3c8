"""What all reports share: rows for each sample, and all that is read from those rows."""

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from deepml import plotting
from deepml._batch.arguments import one_of, positive_int
from deepml._batch.devices import moved, wide_float, without_autocast
from deepml._batch.tally import FLAGS, NAN_SCORES, OUTSIDE_UNIT, Vote
from deepml._engine import faults, names
from deepml._engine import metric as ours
from deepml._engine.flagged import FlaggedMetric
from deepml._engine.metric import built_in
from deepml._engine.names import Id
from deepml._engine.source import Source
from deepml._engine.state import State
from deepml._per_sample.base import Frame, Rows, Scoring
from deepml._warnings import already_told
from deepml.reports import contents, members, storage
from deepml.reports.members import Metrics
from deepml.reports.rendering import formats, numbers, report_page
from deepml.reports.snapshot import SAMPLE_WEIGHT, Asked, Interval, ScoresByKey, Snapshot

R = TypeVar("R", bound="Report")


class Report(FlaggedMetric):
    """The states are a tally, the names of the samples, and then the rows.

    A subclass declares the tally, and then calls `_keep`.
    """

    _kind: str
    _unit: str  # What a sample is called.
    _main_key: str
    _case_keys: Sequence[str]  # Those of its own scores that `cases` lists.
    _columns: Sequence[str]  # Its other names in tables, which no metric may take.
    _row_names: Sequence[str]

    _names_samples = True
    _metrics: Metrics = {}  # noqa: RUF012  It is only ever replaced.

    @abstractmethod
    def _options(self) -> dict[str, Any]:
        """The constructor's arguments, but for the metrics and the weights. A stored format."""

    @abstractmethod
    def _frame(self, key: str) -> Frame: ...

    @abstractmethod
    def _own_scorings(self) -> dict[str, Scoring]:
        """The first one's rows are the report's own."""

    @abstractmethod
    def _tally_of_batch(self, source: Source) -> Tensor: ...

    @abstractmethod
    def _tally_of_rows(self, flags: Tensor, rows: Mapping[str, Tensor]) -> Tensor: ...

    @abstractmethod
    def _labelling(self, snapshot: Snapshot) -> contents.Labelling: ...

    @abstractmethod
    def _case_counts(self, snapshot: Snapshot, label: int) -> Mapping[str, Tensor]: ...

    @abstractmethod
    def _targets(self, snapshot: Snapshot) -> Tensor:
        """(N, K): what two reports on one data set have in common."""

    def _more_rows(self) -> list[Rows]:
        """Those that no score needs."""
        return []

    def _class_numbers(self) -> range:
        return range(len(self._row_names))

    def _check_tally(self, tally: Tensor, rows: Mapping[str, Tensor]) -> None:
        """Raise unless the rows add up to it."""

    # The state

    def _keep(self, metrics: Metrics | None) -> None:
        taken = ["id", "group", "class", *self._columns, *self._own_scorings()]
        self._metrics = members.checked(metrics, taken)
        for key, metric in self._metrics.items():
            if ours.is_weighted(metric) and not self._weighted:
                raise ValueError(
                    f"Metric {key!r} takes weights, but the report does not. Give the report "
                    "sample_weights=True, which weighs all its scores."
                )
        self._declare("names", 0, dtype=torch.uint8, stays_on_host=True)
        for rows in self._layout()[1]:
            for name, empty in rows.empty.items():
                self._declare(name, *empty.shape, dtype=empty.dtype)
        if self._weighted:
            self._declare(SAMPLE_WEIGHT, 0, dtype=torch.float64)
        self._seen = names.Seen()

    def _layout(self) -> tuple[dict[str, Scoring], list[Rows]]:
        """How each key is scored, and the rows that this takes."""
        if "_made_layout" not in vars(self):
            scorings = self._own_scorings()
            for key, metric in self._metrics.items():
                scorings[key] = members.scoring(metric, self._frame(key))
            vars(self)["_made_layout"] = (
                scorings,
                members.distinct_rows(scorings, self._more_rows()),
            )
        return vars(self)["_made_layout"]

    def __getstate__(self) -> dict[str, Any]:
        """The layout holds closures, and is made again from the options."""
        return {
            name: held for name, held in super().__getstate__().items() if name != "_made_layout"
        }

    @built_in
    def update(
        self,
        preds: Any,
        target: Any,
        ids: Any = None,
        groups: Any = None,
        *,
        spacing: Any = None,
        sample_weight: Any = None,
    ) -> None:
        """Add a batch. If it is refused, the report stays as it was.

        Args:
            ids: A unique integer, string or path for each sample. By default, its position.
            groups: For each sample, the patient, video or the like that it belongs to. Intervals
                and tests then treat each group as one unit.
            spacing: Each sample's voxel size, for the surface and lesion metrics.
            sample_weight: A finite weight of 0 or more for each sample. Needs a report that was
                made with `sample_weights=True`.
        """
        self._add(
            self._source(preds, target, ids, groups, spacing=spacing, sample_weight=sample_weight)
        )

    def _source(
        self,
        preds: Any,
        target: Any,
        ids: Any = None,
        groups: Any = None,
        *,
        spacing: Any = None,
        sample_weight: Any = None,
    ) -> Source:
        return self._source_with(
            preds, target, ids=ids, groups=groups, spacing=spacing, sample_weight=sample_weight
        )

    def _measure(self, source: Source) -> State:
        measured = [rows.measure(source) for rows in self._layout()[1]]
        tally = self._tally_of_batch(source)
        flags = [tally[:FLAGS], *(each[0][:FLAGS].to(tally.dtype) for each in measured)]
        tally = torch.cat([torch.stack(flags).amax(0), tally[FLAGS:]])
        rows = [part for _, *parts in measured for part in parts]
        text = self._seen.encode(source.info, len(rows[0]), self.__dict__["names"])
        return tally, text, *rows, *([source.weights().clone()] if self._weighted else [])

    def _by_name(self, state: State) -> dict[str, Tensor]:
        return dict(zip(list(self._slots)[2:], state[2:], strict=True))

    def _value(self, state: State, logits: Vote) -> dict[str, Tensor]:
        device, scorings = state[0].device, self._layout()[0]
        state = [_widened(part, wide_float(device)) for part in state]
        scores = ScoresByKey(scorings, self._by_name(state), logits)
        once = state[2].new_ones(1, len(state[2]), dtype=wide_float(device))
        found = {}
        with without_autocast(device):
            for key, scoring in scorings.items():
                overall, by_class = scores.under(key, once)
                value = (
                    by_class[0].squeeze(0)
                    if scoring.vector and by_class is not None
                    else overall[0]
                )
                found[key] = moved(value, device)
        return found

    def _checked(self, state: State) -> tuple[State, Vote]:
        checked = super()._checked(state)
        if self._from_logits is not False and state[0][OUTSIDE_UNIT]:
            for key, scoring in self._layout()[0].items():
                if scoring.rows.from_logits is False:
                    faults.warn_of_logits(f"Metric {key!r}")
        return checked

    def _stream_value(self, state: State) -> Any:
        """Two processes may have given the same id."""
        return super()._stream_value(_in_order(state, names.decode(state[1])))

    def _snapshot(self) -> Snapshot:
        with self._reading() as (state, logits):
            named = names.decode(state[1])
            state = _in_order([_widened(part.cpu()) for part in state], named)
        scores = ScoresByKey(self._layout()[0], self._by_name(state), logits)
        return Snapshot(scores, named, bool(state[0][NAN_SCORES]))

    def _higher_is_better(self, key: str) -> bool | None:
        return self._metrics[key].higher_is_better if key in self._metrics else True

    def _key_of_regressions(self, key: str) -> str:
        return key

    def _label(self, of_class: int | str | None) -> int | None:
        """The row of a class, given by its name or its number."""
        if of_class is None:
            return None
        if isinstance(of_class, str):
            one_of("of_class", of_class, self._row_names)
            if self._row_names.count(of_class) > 1:
                raise ValueError(f"Several classes are named {of_class!r}. Give its number.")
            return self._row_names.index(of_class)
        numbers = self._class_numbers()
        if of_class not in numbers:
            raise ValueError(
                f"of_class must be from {numbers[0]} to {numbers[-1]}, got {of_class}."
            )
        return int(of_class) - numbers[0]

    # Questions

    def interval(
        self,
        key: str,
        *,
        of_class: int | str | None = None,
        level: float = 0.95,
        resamples: int = 2000,
        seed: int = 0,
    ) -> Interval:
        """(value, low, high) of a key of `compute`, or of one class's score.

        The ends are NaN where no interval can be trusted. The printed report gives the reason.

        Args:
            resamples: How often the samples are scored again at most, if the method needs that.
        """
        asked = Asked(level, resamples, seed)
        found = self._snapshot().estimate(key, self._label(of_class), asked)
        return Interval(*found.value.tolist(), *found.interval(level)[:, 0].tolist())

    def worst(
        self, count: int = 10, of_class: int | str | None = None, *, key: str | None = None
    ) -> list[tuple[Id, float]]:
        """(id, score) of the samples that fare worst by a key, overall or for one class."""
        snapshot, key = self._snapshot(), self._main_key if key is None else key
        scores = snapshot.each(key, self._label(of_class))
        rising = -scores if self._higher_is_better(key) is False else scores
        rows = rising.argsort(kind="stable")[: positive_int("count", count)]
        return [
            (snapshot.names.ids[row], scores[row].item()) for row in rows[~np.isnan(scores[rows])]
        ]

    def cases(self) -> list[dict[str, Any]]:
        """For each sample and class: `id`, `group`, `class`, the counts, and the sample's scores.

        A score with no value a class is repeated in all of a sample's rows. One that a single
        sample cannot have, such as AUROC, is left out.
        """
        columns = self._by_case()
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def _by_case(self) -> contents.Columns:
        snapshot = self._snapshot()
        counts = [self._case_counts(snapshot, label) for label in range(len(self._row_names))]
        return contents.by_case(
            snapshot, self._row_names, self._keys_of(snapshot, self._case_keys), counts
        )

    def _by_sample(self) -> contents.Columns:
        snapshot = self._snapshot()
        return contents.by_sample(snapshot, self._keys_of(snapshot, self._case_keys), {})

    def _keys_of(self, snapshot: Snapshot, own: Sequence[str]) -> list[str]:
        return [key for key in (*own, *self._metrics) if snapshot.scores[key].of_one_sample]

    def to_dict(
        self, *, level: float = 0.95, resamples: int = 2000, seed: int = 0
    ) -> dict[str, Any]:
        """Plain values: "classes", "summary", "methods", "convention", "samples" and "level"."""
        snapshot = self._snapshot()
        return contents.summarised(
            snapshot, self._labelling(snapshot), Asked(level, resamples, seed)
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

    # Other reports from this one

    def subset(self: R, ids: Any) -> R:
        """A new report on these samples alone, such as those of one site."""
        tally, named, rows = self._whole_state()
        chosen = names.places(named, ids)
        groups = None if named.groups is None else [named.groups[row] for row in chosen]
        part = {name: held[chosen] for name, held in rows.items()}
        text = names.encode([named.ids[row] for row in chosen], groups)
        flags, own = tally[:FLAGS].clone(), self._layout()[1][0]
        # Older reports have not marked the images that had NaN scores.
        if (spoiled := own.spoiled([rows[name] for name in own.empty])).any():
            flags[NAN_SCORES] *= spoiled[chosen].any()
        return self._holding(self._tally_of_rows(flags, part), text, part)

    def _whole_state(self) -> tuple[Tensor, names.Names, dict[str, Tensor]]:
        with self._all_processes():
            state = [_widened(part.cpu()) for part in self._state()]
        named = names.decode(state[1])
        return state[0], named, self._by_name(_in_order(state, named))

    def _holding(self: R, tally: Tensor, text: Tensor, rows: Mapping[str, Tensor]) -> R:
        report = self._made(self._options(), self._metrics, self._weighted)
        report._commit([tally, text, *rows.values()])
        return report

    @classmethod
    def _made(cls: type[R], options: Mapping[str, Any], metrics: Metrics, weighted: bool) -> R:
        """It is whole already, so it does not sync. A subclass may not know the newer options."""
        newer: dict[str, Any] = {"metrics": metrics, "sample_weights": weighted}
        used = {name: value for name, value in newer.items() if value}
        with already_told():
            return cls(**options, **used, sync_on_compute=False)

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Pool another report into this one, such as another fold. Their ids must differ."""
        if isinstance(incoming_state, Report):
            own, theirs = self._row_names, incoming_state._row_names
            if own != theirs and sorted(own) == sorted(theirs):
                raise ValueError(
                    "Cannot merge: the reports have the same names in another order, so their "
                    "numbers mean different things. Number them alike in every fold."
                )
        other = getattr(incoming_state, "metric_state", incoming_state)
        if isinstance(other, dict) and other.keys() == self.metric_state.keys():
            names.refuse_clashes(self.__dict__["names"], other["names"])
        super().merge_state(incoming_state)

    def _scores_like(self, other: Metric) -> bool:
        theirs = other._metrics if isinstance(other, Report) else {}
        shared = theirs.keys() & self._metrics.keys()
        return not any(members.unlike(self._metrics[key], theirs[key]) for key in shared)

    # Files

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to one file, which replaces an older one only when it is complete."""
        with self._all_processes():
            state = dict(zip(self._slots, self._state(), strict=True))
        names.decode(state["names"])
        metrics = {key: members.described(metric) for key, metric in self._metrics.items()}
        header = {"options": self._options(), "metrics": metrics, "weighted": self._weighted}
        storage.write(Path(path), self._kind, header, state)

    @classmethod
    def load(cls: type[R], path: str | os.PathLike[str], metrics: Metrics | None = None) -> R:
        """Read a saved report. It is whole already, so it does not sync between processes.

        Args:
            metrics: The metrics of your own classes, under their keys. A file holds no code.
        """
        given = members.checked(metrics, ())
        with storage.opened(Path(path), cls._kind) as saved, already_told():
            options, weighted = saved.header["options"], saved.header["weighted"]
            rebuilt = members.rebuilt(saved.header["metrics"])
            # If our own class refuses the options, the file is at fault, and no subclass.
            base: Any = next(kind for kind in cls.__mro__ if "_kind" in vars(kind))
            base._made(options, rebuilt, weighted)
            with storage.unblamed():
                report = cls._made(
                    options, members.loaded(saved.header["metrics"], rebuilt, given), weighted
                )
                if given and (lacking := [name for name in report._slots if name not in saved]):
                    raise ValueError(f"{path} lacks {lacking}, which the given metrics need.")
            report._commit(report._read(saved))
        return report

    def _read(self, saved: storage.Saved) -> State:
        (tally_name, tally), _, *empty = ((name, slot.empty) for name, slot in self._slots.items())
        samples, (letters,) = saved.shape(empty[0][0])[0], saved.shape("names")
        storage.require(letters <= names.most_letters(samples), "the names are too long")
        text = saved.read("names", (letters,), torch.uint8)
        names.check(text, samples)
        tally = saved.read(tally_name, tuple(tally.shape), tally.dtype)
        rows = {name: saved.read(name, (samples, *e.shape[1:]), e.dtype) for name, e in empty}
        for kept in self._layout()[1]:
            storage.require(
                kept.possible([rows[name] for name in kept.empty]), "a row is impossible"
            )
        storage.require((tally >= 0).all(), "a count is negative")
        if not saved.has_digests and not tally[:OUTSIDE_UNIT].any():
            self._check_tally(tally, rows)  # Entries with a fault would be in the rows alone.
        return tally, text, *rows.values()


class Examined(NamedTuple):
    """What a comparison needs of a report."""

    snapshot: Snapshot
    name: str  # of its class
    kind: str
    sample: str
    options: dict[str, Any]
    metrics: Metrics
    targets: Tensor
    label: Callable[[int | str | None], int | None]
    higher_is_better: Callable[[str], bool | None]
    key_of_regressions: Callable[[str], str]


def examined(report: Report) -> Examined:
    snapshot = report._snapshot()
    options = report._options() | {"sample_weights": report._weighted}
    described = type(report).__name__, report._kind, report._unit, options, report._metrics
    lookups = report._label, report._higher_is_better, report._key_of_regressions
    return Examined(snapshot, *described, report._targets(snapshot), *lookups)


def _in_order(state: State, named: names.Names) -> State:
    """Of the ids, so that no result depends on the order of arrival."""
    if named.rows is None:
        return state
    return [*state[:2], *(part[named.rows] for part in state[2:])]


def _widened(part: Tensor, wide: torch.dtype = torch.float64) -> Tensor:
    """MPS keeps its terms in float32. ScoresByKey stay as they came, since they are only ranked."""
    return part.to(wide) if part.is_floating_point() and part.ndim != 2 else part

"""Keeps a report's rows for each sample, and merges, subsets, saves and loads them."""

import functools
import os
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torchmetrics import Metric

from deepml._batch.devices import moved, on_host, wide_float, without_autocast
from deepml._batch.samples import weights_of
from deepml._batch.tally import FLAGS, NAN_SCORES, OUTSIDE_UNIT, IsLogits
from deepml._engine import arguments, faults, names
from deepml._engine.collectives import Route
from deepml._engine.metric import StreamingMetric, add_together, states_of
from deepml._engine.overrides import built_in
from deepml._engine.source import AnySource, Listed, Source
from deepml._engine.states import State
from deepml._per_sample.base import PER_SAMPLE, ReportContext, Rows, Scoring, taken
from deepml._warnings import remaking
from deepml.reports.store import files, members
from deepml.reports.store.members import Metrics
from deepml.reports.store.snapshot import SAMPLE_WEIGHT, ScoresByKey, Snapshot

R = TypeVar("R", bound="SampleStore")


class SampleStore(StreamingMetric):
    """A metric that keeps rows for each sample. Its states are a tally, the ids, and those rows.

    A subclass declares the tally, which may be the flags alone, and then calls `_keep`.
    """

    _kind: str
    _sample_name = "sample"
    _columns: Sequence[str] = ("samples",)  # Column names that no metric may take as its key.
    _row_names: Sequence[str]
    _sample_info, _names_samples = ("ids", "groups", "spacing", "sample_weight"), True
    _metrics: Metrics = {}  # noqa: RUF012  It is only ever replaced.
    # Options of its metrics that it has checked against its own, so comparisons skip them.
    _settled: Sequence[str] = "num_classes", "is_multiclass", "num_outputs", "ignore_index"

    @abstractmethod
    def _options(self) -> dict[str, Any]:
        """Return the constructor's arguments as a file stores them, less metrics and weights."""

    def _context(self, key: str) -> ReportContext:
        return ReportContext(type(self).__name__, key)

    def _own_scorings(self) -> dict[str, Scoring]:
        """Return the scorings that the report always has. The first defines its main rows."""
        return {}

    def _more_rows(self) -> list[Rows]:
        """Return the rows that are kept although no score needs them."""
        return []

    def _cells_of_batch(self, source: Source) -> Tensor | None:
        """Return what a batch adds to the tally after its flags."""
        return None

    def _tally_of_rows(self, flags: Tensor, rows: Mapping[str, Tensor]) -> Tensor:
        return flags

    def _keep(self, metrics: Metrics | None) -> None:
        used = ["id", "group", "class", *self._columns, *self._own_scorings()]
        self._metrics = members.checked(metrics, used)
        for key, metric in self._metrics.items():
            if metric._weighted and not self._weighted:
                raise ValueError(
                    f"Metric {key!r} takes weights, but the report does not. Give the report "
                    "sample_weights=True, which weighs all its scores."
                )
        self._declare("names", 0, dtype=torch.uint8, stays_on_host=True)
        for rows in self._layout()[1]:
            if self._weighted and rows.takes_records:
                raise ValueError("COCO's rules have no sample weights.")
            for name, empty in rows.empty.items():
                self._declare(name, *empty.shape, dtype=empty.dtype)
        if self._weighted:
            self._declare(SAMPLE_WEIGHT, 0, dtype=torch.float64)
        self._seen = names.Seen()

    def _scorings(self) -> dict[str, Scoring]:
        given = {
            key: members.scoring_of(each, self._context(key)) for key, each in self._metrics.items()
        }
        return self._own_scorings() | given

    def _layout(self) -> tuple[dict[str, Scoring], list[Rows]]:
        """Return how each key is scored, and the distinct rows that this takes."""
        if "_made_layout" not in vars(self):
            scorings = self._scorings()
            rows = members.distinct_rows(scorings, self._more_rows())
            vars(self)["_made_layout"] = scorings, rows
        return vars(self)["_made_layout"]

    def _constructed(self, given: dict[str, Any], attributes: Collection[str]) -> None:
        """Record the constructor's arguments, with stock metrics in their converted form."""
        kept = {"metrics": self._metrics} if self._metrics else {}
        super()._constructed(given | kept, attributes)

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
        info = {"ids": ids, "groups": groups, "spacing": spacing, "sample_weight": sample_weight}
        self._feed(preds, target, info)

    def _measure(self, source: Source) -> State:
        measured = [rows.measure(source) for rows in self._layout()[1]]
        return self._state_of(source, measured, [self._cells_of_batch(source)])

    def _measure_list(self, source: Listed) -> State:
        measured = [rows.measure_list(source) for rows in self._layout()[1]]
        has_cells = len(self._tally) > FLAGS
        return self._state_of(
            source, measured, source.each(self._cells_of_batch) if has_cells else []
        )

    def _state_of(self, source: AnySource, measured: list[State], cells: list[Any]) -> State:
        rows = [part for _, *parts in measured for part in parts]
        samples, device = len(rows[0]), measured[0][0].device
        weights = weights_of(source.info, samples, device) if self._weighted else None
        flags = torch.stack([each[0][:FLAGS].long() for each in measured]).amax(0)
        if self._metrics and on_host(flags) and flags[OUTSIDE_UNIT]:
            self._refuse_outside_unit()
        tally = faults.with_weights(flags, weights)
        if len(self._tally) > FLAGS:
            tally = torch.cat([tally, functools.reduce(torch.add, cells)])
        text = self._seen.encode(source.info, samples, self.__dict__["names"])
        return tally, text, *rows, *([] if weights is None else [weights.clone()])

    def _by_name(self, state: State) -> dict[str, Tensor]:
        return dict(zip(list(self._specs)[2:], state[2:], strict=True))

    def _in_order(self, state: State, named: names.Names) -> State:
        """Sort the rows by sample id, so that results do not depend on their order of arrival."""
        if named.rows is None:
            return state
        return [*state[:2], *taken(self._by_name(state), named.rows).values()]

    def _value(self, state: State, logits: IsLogits) -> dict[str, Tensor]:
        device, scorings = state[0].device, self._layout()[0]
        state = [widened(part, wide_float(device)) for part in state]
        scores = ScoresByKey(scorings, self._by_name(state), logits)
        once = state[2].new_ones(1, len(state[2]), dtype=wide_float(device))
        values = {}
        with without_autocast(device):
            for key, scoring in scorings.items():
                value, by_class = scores[key].under(once)
                if scoring.vector and scoring.by_class and by_class is not None:
                    value = by_class.squeeze(1)
                values[key] = moved(value[0], device)
        return values

    def _judge_outside_unit(self, state: State) -> None:
        # A CPU has refused such batches already, unless an earlier release stored them.
        if not on_host(state[0]):
            self._refuse_outside_unit()
        has_threshold = arguments.was_given(self, "threshold")
        if self._from_logits is False:
            faults.on_scores_outside_unit(type(self).__name__, False, has_threshold)
        else:
            for key, metric in self._metrics.items():
                if metric._from_logits is False:
                    has_own = arguments.was_given(metric, "threshold")
                    faults.on_scores_outside_unit(f"Metric {key!r}", False, has_own)

    def _refuse_outside_unit(self) -> None:
        """Raise if a member needs probabilities, and was told that these scores are such."""
        for key, metric in self._metrics.items():
            stated = self._from_logits if metric._from_logits is None else metric._from_logits
            settings = vars(metric).get("_settings")
            if stated is False and settings and settings.needs_probabilities:
                faults.on_scores_outside_unit(f"Metric {key!r}", True, False)

    def _stream_value(self, state: State) -> Any:
        """Compute the value in the order of the ids, and refuse an id that two processes gave."""
        return super()._stream_value(self._in_order(state, names.decode(state[1])))

    def _batch_value(self, state: State, route: Route | None) -> Any:
        """Compute a batch's value. Only detections need sorting, as their ties go by image id."""
        if any(rows.takes_records for rows in self._layout()[1]):
            state = self._in_order(state, names.decode(state[1]))
        return super()._batch_value(state, route)

    def _snapshot(self) -> Snapshot:
        state, logits = self._checked_total()
        named = names.decode(state[1])
        state = self._in_order([widened(part.cpu()) for part in state], named)
        scores = ScoresByKey(self._layout()[0], self._by_name(state), logits)
        return Snapshot(
            scores, named, bool(state[0][NAN_SCORES]), self._sample_name, self._row_names
        )

    # Other reports from this one

    def subset(self: R, ids: Any) -> R:
        """Return a new report on these samples alone, such as those of one site.

        A subset of multiclass masks has no confusion matrix.
        """
        tally, named, rows = self._whole_state()
        chosen = names.places(named.trusted(), ids)
        groups = None if named.groups is None else [named.groups[row] for row in chosen]
        part = taken(rows, chosen)
        text = names.encode([named.ids[row] for row in chosen], groups, named.pooled)
        flags, own = tally[:FLAGS].clone(), self._layout()[1][0]
        # Older reports have not marked the images that had NaN scores.
        if (had_nan := own.had_nan([rows[name] for name in own.empty])).any():
            flags[NAN_SCORES] *= had_nan[chosen].any()
        return self._holding(self._tally_of_rows(flags, part), text, part)

    def _whole_state(self) -> tuple[Tensor, names.Names, dict[str, Tensor]]:
        with self._all_processes():
            state = [widened(part.cpu()) for part in self._state()]
        named = names.decode(state[1])
        return state[0], named, self._by_name(self._in_order(state, named))

    def _holding(self: R, tally: Tensor, text: Tensor, rows: Mapping[str, Tensor]) -> R:
        report = self._made(self._options(), self._metrics, self._weighted)
        add_together([(report, [tally, text, *rows.values()])])
        return report

    @classmethod
    def _made(cls: type[R], options: Mapping[str, Any], metrics: Metrics, weighted: bool) -> R:
        """Make an empty report that does not sync, to receive an already complete state."""
        # A DetectionReport takes neither metrics nor weights.
        given: Any = {"metrics": metrics, "sample_weights": weighted} if metrics or weighted else {}
        with remaking():
            return cls(**options, **given, sync_on_compute=False)

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Pool another report into this one, such as another fold. Their ids must differ."""
        if isinstance(incoming_state, SampleStore):
            own, theirs = self._row_names, incoming_state._row_names
            if own != theirs and sorted(own) == sorted(theirs):
                raise ValueError(
                    "Cannot merge: the reports have the same names in another order, so their "
                    "numbers mean different things. Number them alike in every fold."
                )
        other = states_of(incoming_state)
        sides = []
        if isinstance(other, dict) and other.keys() >= self._specs.keys():
            sides = [list(self.__dict__["names"]), list(other["names"])]
            names.refuse_clashes(*sides)
        super().merge_state(incoming_state)
        if all(any(map(len, chunks)) for chunks in sides):
            mark_pooled(self)

    def _scores_like(self, other: Metric) -> bool:
        theirs = other._metrics if isinstance(other, SampleStore) else {}
        shared = theirs.keys() & self._metrics.keys()
        return not any(
            members.unlike(self._metrics[key], theirs[key], self._settled) for key in shared
        )

    # Files

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to one file, which replaces an older one only when it is complete."""
        with self._all_processes():
            state = dict(zip(self._specs, self._state(), strict=True))
        names.decode(state["names"])
        metrics = {key: members.described(metric) for key, metric in self._metrics.items()}
        header = {"options": self._options(), "metrics": metrics, "weighted": self._weighted}
        files.write(Path(path), self._kind, header, state)

    @classmethod
    def load(cls: type[R], path: str | os.PathLike[str], metrics: Metrics | None = None) -> R:
        """Read a saved report. It is complete already, so it does not sync between processes.

        Args:
            metrics: The metrics of your own classes, under their keys. A file holds no code.
        """
        given = members.checked(metrics, ())
        with files.opened(Path(path), cls._kind) as saved, remaking():
            options, weighted, kept = (saved.header[k] for k in ("options", "weighted", "metrics"))
            rebuilt = members.rebuilt(kept)
            with files.unblamed():
                metrics = members.loaded(kept, rebuilt, given, cls._settled)
            if not given:  # If our own class refuses the options, the file is at fault.
                base: Any = next(kind for kind in cls.__mro__ if "_kind" in vars(kind))
                base._made(options, metrics, weighted)
            with files.unblamed():
                report = cls._made(options, metrics, weighted)
                if given and (lacking := [name for name in report._specs if name not in saved]):
                    raise ValueError(f"{path} lacks {lacking}, which the given metrics need.")
            add_together([(report, report._read(saved))])
        return report

    def _read(self, saved: files.Saved) -> State:
        (tally_name, tally), _, *empty = ((name, slot.empty) for name, slot in self._specs.items())
        samples, (letters,) = saved.shape(empty[0][0])[0], saved.shape("names")
        files.require(letters <= names.most_letters(samples), "the names are too long")
        text = saved.read("names", (letters,), torch.uint8)
        names.check(text, samples)
        tally = saved.read(tally_name, tuple(tally.shape), tally.dtype)
        rows: dict[str, Tensor] = {}
        for name, like in empty:
            counts = rows.get(name + PER_SAMPLE)
            files.require(counts is None or (counts >= 0).all(), "a count is negative")
            length = samples if counts is None else int(counts.sum())
            rows[name] = saved.read(name, (length, *like.shape[1:]), like.dtype)
        for kept in self._layout()[1]:
            kept.check_indices([rows[name] for name in kept.empty])
        return tally, text, *rows.values()


def mark_pooled(report: SampleStore) -> None:
    """Record that the samples come from several sets of predictions, which may be folds."""
    chunks = vars(report)["names"]
    vars(report)["names"] = [*chunks, names.pooled_mark(chunks)]


def widened(part: Tensor, wide: torch.dtype = torch.float64) -> Tensor:
    """Widen floats, which MPS keeps in float32. 2D ones are scores to rank, and stay as is."""
    return part.to(wide) if part.is_floating_point() and part.ndim != 2 else part

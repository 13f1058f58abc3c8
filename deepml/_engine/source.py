"""One batch as the user gave it, counted at most once for each way of reading it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from deepml._batch.arguments import as_list
from deepml._batch.devices import moved
from deepml._batch.listed import LISTS, as_batch, is_listed, items_of
from deepml._batch.options import Settings
from deepml._batch.samples import NO_INFO, SampleInfo, weights_of
from deepml._batch.shapes import Plan, covers, make_plan
from deepml._batch.tensors import Batch, as_tensor, canonical
from deepml._batch.upsampled import (
    Upsampled,
    UpsampledBatch,
    resized,
    resized_dtype,
    resized_shape,
)
from deepml._engine.faults import refuse_bad_values, with_weights
from deepml._kernels import counts
from deepml._kernels.counts import Tallies
from deepml._kernels.rows import Entries, read_rows, room

T = TypeVar("T")


class Source:
    """`given` are the scores at the size that they came in, and `preds` those that are meant."""

    __slots__ = ("_counted", "given", "info", "memo", "suspects", "target")

    def __init__(self, preds: Any, target: Any, info: SampleInfo = NO_INFO) -> None:
        self.given = preds = as_tensor(preds, "preds")
        self.target = target = as_tensor(target, "target")
        if not (preds.is_cpu and target.is_cpu):
            device = target.device if preds.is_cpu else preds.device
            self.given = moved(preds, device)
            self.target = moved(target, device)
        self.info = info
        self.memo: dict[Any, Any] = {}  # What metrics have worked out and may share.
        self.suspects: list[Batch] = []  # Those readings that may be slips, as they were given.
        self._counted: dict[tuple[Settings, bool], tuple[Plan, Tallies]] = {}  # True if weighted.

    @property
    def preds(self) -> Tensor:
        return self.given

    def weights(self) -> Tensor:
        return weights_of(self.info, len(self.given), self.given.device)

    def _plan(self, settings: Settings) -> Plan:
        preds, target = self.given, self.target
        plan = make_plan(settings, preds.shape, preds.dtype, target.shape, target.dtype)
        if plan.suspect:
            self.suspects.append(Batch(plan, preds, target))
        return plan

    def batch(self, settings: Settings) -> Batch:
        return canonical(self._plan(settings), self.preds, self.target)

    def rows(self, settings: Settings, weights: Tensor | None = None) -> tuple[Tensor, Entries]:
        """The flags, and the scores as rows."""
        return _checked_rows(self.batch(settings), weights)

    def rows_in_pieces(
        self, settings: Settings, weights: Tensor | None
    ) -> Iterator[tuple[Tensor, Entries]]:
        batch = self.batch(settings)
        for samples, pieces in batch.strips(room(batch)):
            for piece in pieces:
                yield _checked_rows(piece, None if weights is None else weights[samples])

    def count(self, settings: Settings, weights: Tensor | None = None) -> Tallies:
        """The tally in the form that the settings store. `weights` are this source's own."""
        key = settings, weights is not None
        if (found := self._counted.get(key)) is None:
            found = self._counted[key] = self._first_count(self._plan(settings), weights)
        plan, tally = found
        if settings.classes is None and plan.form.layout != "totals":
            return plan.form.to_totals(tally[0]), None
        return tally

    def _first_count(self, wanted: Plan, weights: Tensor | None) -> tuple[Plan, Tallies]:
        for (_, weighted), (plan, tally) in self._counted.items():
            if weighted == (weights is not None) and covers(plan, wanted):
                return plan, tally
        batch = canonical(wanted, self.given, self.target)
        tally = self._count(batch, weights)
        if weights is not None:
            tally = with_weights(tally[0], weights), tally[1]
        refuse_bad_values(batch, tally[0])
        return wanted, tally

    def _count(self, batch: Batch, weights: Tensor | None) -> Tallies:
        return counts.count(batch) if weights is None else counts.count_weighted(batch, weights)


class _UpsampledSource(Source):
    """It counts the small scores, and resizes them only if a metric asks for `preds`."""

    def __init__(self, preds: Upsampled, target: Any, info: SampleInfo) -> None:
        super().__init__(preds.logits, target, info)
        self._align_corners = preds.align_corners
        self._shape = torch.Size(resized_shape(self.given, self.target))

    @functools.cached_property
    def preds(self) -> Tensor:
        return resized(Upsampled(self.given, self._align_corners), self.target)

    def _plan(self, settings: Settings) -> Plan:
        dtype, target = resized_dtype(self.given), self.target
        plan = make_plan(settings, self._shape, dtype, target.shape, target.dtype)
        if plan.suspect:
            self.suspects.append(Batch(plan, self.given, target))
        return plan

    def _count(self, batch: Batch, weights: Tensor | None) -> Tallies:
        plan, logits, target = batch
        if not len(logits):
            return super()._count(batch, weights)
        target = target.reshape(*plan.target_shape[:2], *self._shape[2:])
        small = UpsampledBatch(plan, logits, target, self._align_corners)
        return counts.count_upsampled(small, weights)


class Listed:
    """A batch with one item a sample. Metrics of objects read the items, and others the `parts`."""

    def __init__(self, preds: Any, target: Any, info: SampleInfo) -> None:
        self.given, self.target, self.info = items_of(preds, target), list(target), info
        self.memo: dict[Any, Any] = {}
        self.suspects: list[Batch] = []
        self._parts: dict[int, Source] = {}

    def each(self, measure: Callable[[Source], T]) -> list[T]:
        """Of each sample, as a batch of its own."""
        found = []
        for at in range(len(self.given)):
            try:
                found.append(measure(self._parts.get(at) or self._part(at)))
            except ValueError as error:
                raise ValueError(f"{self.name_of(at)}: {error}") from error.__cause__
        return found

    def _part(self, at: int) -> Source:
        preds, target = as_batch(self.given[at], "preds"), as_batch(self.target[at], "target")
        part = self._parts[at] = _dense(preds, target, self.info[at : at + 1])
        part.suspects = self.suspects
        return part

    def name_of(self, at: int) -> str:
        ids = self.info.ids
        return f"Sample {at} of the batch" + ("" if ids is None else f" (id {as_list(ids)[at]!r})")


AnySource = Source | Listed


def source_of(preds: Any, target: Any, info: SampleInfo = NO_INFO) -> AnySource:
    if isinstance(target, LISTS) and is_listed(preds, target):
        return Listed(preds, target, info)
    return (_UpsampledSource if isinstance(preds, Upsampled) else Source)(preds, target, info)


def _dense(preds: Any, target: Any, info: SampleInfo) -> Source:
    source = source_of(preds, target, info)
    assert isinstance(source, Source)
    return source


def _checked_rows(batch: Batch, weights: Tensor | None) -> tuple[Tensor, Entries]:
    flags, rows = read_rows(batch, weights)
    refuse_bad_values(batch, flags)
    return with_weights(flags, weights), rows

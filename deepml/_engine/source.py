"""Wraps a batch as the user gave it, so that metrics with like options share one count."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from deepml._batch.arguments import as_list
from deepml._batch.devices import moved
from deepml._batch.options import Settings
from deepml._batch.records import LISTS, as_batch, is_listed, items_of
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
from deepml._kernels import counts, fused
from deepml._kernels.counts import AnyBatch, Tallies
from deepml._kernels.rows import Entries, pixels_per_strip, read_rows

T = TypeVar("T")


class Source:
    """A batch of tensors. `preds` differs from `given` only if an `Upsampled` is resized."""

    __slots__ = ("_counted", "given", "info", "memo", "target", "to_check")

    def __init__(self, preds: Any, target: Any, info: SampleInfo = NO_INFO) -> None:
        self.given = preds = as_tensor(preds, "preds")
        self.target = target = as_tensor(target, "target")
        if not (preds.is_cpu and target.is_cpu):
            device = target.device if preds.is_cpu else preds.device
            self.given = moved(preds, device)
            self.target = moved(target, device)
        self.info = info
        self.memo: dict[Any, Any] = {}  # What metrics have worked out and may share.
        self.to_check: list[Batch] = []  # For the input checks, as they were given.
        self._counted: list[tuple[Plan, bool, Tallies]] = []  # True if weighted.

    @property
    def preds(self) -> Tensor:
        return self.given

    def weights(self) -> Tensor:
        return weights_of(self.info, len(self.given), self.given.device)

    def _plan(self, settings: Settings) -> Plan:
        preds, target = self.given, self.target
        plan = make_plan(settings, preds.shape, preds.dtype, target.shape, target.dtype)
        if plan.needs_checks:
            self.to_check.append(Batch(plan, preds, target))
        return plan

    def batch(self, settings: Settings) -> Batch:
        return canonical(self._plan(settings), self.preds, self.target)

    def _to_count(self, plan: Plan) -> AnyBatch:
        return canonical(plan, self.given, self.target)

    def rows(self, settings: Settings, weights: Tensor | None = None) -> tuple[Tensor, Entries]:
        """Return the flags, and the scores with one row for each entry."""
        return _checked_rows(self.batch(settings), weights)

    def rows_in_pieces(
        self, settings: Settings, weights: Tensor | None
    ) -> Iterator[tuple[Tensor, Entries]]:
        batch = self.batch(settings)
        for samples, pieces in batch.strips(pixels_per_strip(batch)):
            for piece in pieces:
                yield _checked_rows(piece, None if weights is None else weights[samples])

    def count(
        self, settings: Settings, weights: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the tally in the form that the settings store, and each image's if they ask.

        `weights` are this source's own. A count that another metric has made is used again.
        """
        wanted, is_weighted = self._plan(settings), weights is not None
        for plan, was_weighted, tallies in self._counted:  # noqa: B007
            if was_weighted == is_weighted and covers(plan, wanted):
                break
        else:
            plan, batch = wanted, self._to_count(wanted)
            tallies = counts.count(batch, weights)
            if is_weighted:
                tallies = tallies._replace(pooled=with_weights(tallies.pooled, weights))
            refuse_bad_values(batch, tallies.pooled)
            self._counted.append((plan, is_weighted, tallies))
        pooled, images, totals = tallies
        if settings.classes is None and plan.form.layout != "totals":
            return plan.form.to_totals(pooled) if totals is None else totals, None
        return pooled, images

    def fused_count(self, settings: Settings) -> fused.Launch | None:
        """Return a call that adds the batch straight to a tally, if a fused kernel can."""
        if not fused.is_chosen(self.given.device):
            return None
        return counts.direct_launch(self._to_count(self._plan(settings)))


class _UpsampledSource(Source):
    """A source that counts from the small scores, and resizes them only for `preds`."""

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
        if plan.needs_checks:
            self.to_check.append(Batch(plan, self.given, target))
        return plan

    def _to_count(self, plan: Plan) -> AnyBatch:
        _, logits, target = batch = super()._to_count(plan)[:3]
        if not len(logits):
            return Batch(*batch)
        target = target.reshape(*plan.target_shape[:2], *self._shape[2:])
        return UpsampledBatch(plan, logits, target, self._align_corners)


class Listed:
    """A batch that is a list of samples. Detection reads the items, and others use `each`."""

    def __init__(self, preds: Any, target: Any, info: SampleInfo) -> None:
        self.given, self.target, self.info = items_of(preds, target), list(target), info
        self.memo: dict[Any, Any] = {}
        self.to_check: list[Batch] = []
        self._parts: dict[int, Source] = {}

    def each(self, measure: Callable[[Source], T]) -> list[T]:
        """Call `measure` on each sample as a batch of its own. Errors name the sample."""
        results = []
        for at in range(len(self.given)):
            try:
                results.append(measure(self._parts.get(at) or self._part(at)))
            except ValueError as error:
                raise ValueError(f"{self.name_of(at)}: {error}") from error.__cause__
        return results

    def _part(self, at: int) -> Source:
        preds, target = as_batch(self.given[at], "preds"), as_batch(self.target[at], "target")
        part = self._parts[at] = _dense(preds, target, self.info[at : at + 1])
        part.to_check = self.to_check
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

"""One batch as the user gave it, counted at most once for each way of reading it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from deepml._batch.devices import moved, wide_float
from deepml._batch.options import Settings
from deepml._batch.samples import SampleInfo
from deepml._batch.shapes import Plan, covers, make_plan
from deepml._batch.tensors import Batch, as_tensor, canonical
from deepml._engine.faults import refuse_bad_values, with_weights
from deepml._kernels import counts
from deepml._kernels.counts import Counted
from deepml._kernels.rows import Rows, read_rows, room

_NO_INFO = SampleInfo()


class Source:
    __slots__ = ("_counted", "info", "memo", "preds", "suspects", "target")

    def __init__(self, preds: Any, target: Any, info: SampleInfo = _NO_INFO) -> None:
        self.preds = preds = as_tensor(preds, "preds")
        self.target = target = as_tensor(target, "target")
        if not (preds.is_cpu and target.is_cpu):
            device = target.device if preds.is_cpu else preds.device
            self.preds = moved(preds, device)
            self.target = moved(target, device)
        self.info = info
        self.memo: dict[Any, Any] = {}  # What metrics have worked out and may share.
        self.suspects: list[Batch] = []  # Those readings that may be slips, as they were given.
        self._counted: tuple[list[tuple[Plan, Counted]], ...] = [], []  # Plain, and weighted.

    def weights(self) -> Tensor:
        """(N,) on the batch's device, and 1 if none were given."""
        device, given = self.preds.device, self.info.sample_weight
        if given is None:
            return self.preds.new_ones(len(self.preds), dtype=wide_float(device))
        if len(given) != len(self.preds):
            raise ValueError(f"Got {len(given)} weights for preds of {len(self.preds)} samples.")
        return moved(given, device).to(wide_float(device))

    def _plan(self, settings: Settings) -> Plan:
        preds, target = self.preds, self.target
        plan = make_plan(settings, preds.shape, preds.dtype, target.shape, target.dtype)
        if plan.suspect:
            self.suspects.append(Batch(plan, preds, target))
        return plan

    def batch(self, settings: Settings) -> Batch:
        return canonical(self._plan(settings), self.preds, self.target)

    def rows(self, settings: Settings, weights: Tensor | None = None) -> tuple[Tensor, Rows]:
        """The flags, and the scores as rows."""
        return _checked_rows(self.batch(settings), weights)

    def rows_in_pieces(
        self, settings: Settings, weights: Tensor | None
    ) -> Iterator[tuple[Tensor, Rows]]:
        batch = self.batch(settings)
        for samples, pieces in batch.strips(room(batch)):
            for piece in pieces:
                yield _checked_rows(piece, None if weights is None else weights[samples])

    def count(self, settings: Settings, weights: Tensor | None = None) -> Counted:
        """The tally in the form that the settings store. `weights` are this source's own."""
        wanted, counted = self._plan(settings), self._counted[weights is not None]
        for plan, tally in counted:  # noqa: B007
            if covers(plan, wanted):
                break
        else:
            plan, batch = wanted, canonical(wanted, self.preds, self.target)
            tally = counts.count(batch) if weights is None else _weighted(batch, weights)
            refuse_bad_values(batch, tally[0])
            counted.append((plan, tally))
        if settings.classes is None and plan.form.layout != "totals":
            return plan.form.to_totals(tally[0]), None
        return tally


def _weighted(batch: Batch, weights: Tensor) -> Counted:
    pooled, images = counts.count_weighted(batch, weights)
    return with_weights(pooled, weights), images


def _checked_rows(batch: Batch, weights: Tensor | None) -> tuple[Tensor, Rows]:
    flags, rows = read_rows(batch, weights)
    refuse_bad_values(batch, flags)
    return with_weights(flags, weights), rows

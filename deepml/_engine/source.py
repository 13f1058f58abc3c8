"""One batch as the user gave it, counted at most once for each way of reading it."""

from contextvars import ContextVar
from typing import Any

from deepml._batch.devices import moved
from deepml._batch.options import Settings
from deepml._batch.samples import SampleInfo
from deepml._batch.shapes import Plan, covers, make_plan
from deepml._batch.tensors import Batch, as_tensor, canonical
from deepml._engine.faults import refuse_bad_values
from deepml._kernels import counts
from deepml._kernels.counts import Counted

_UNLABELLED = SampleInfo()

# The Trainer's places in the data set, on their way through a user's own `update`.
POSITIONS: ContextVar[list[int] | None] = ContextVar("positions", default=None)


class Source:
    __slots__ = ("_counted", "labels", "preds", "suspects", "target")

    def __init__(self, preds: Any, target: Any, labels: SampleInfo = _UNLABELLED) -> None:
        self.preds = preds = as_tensor(preds, "preds")
        self.target = target = as_tensor(target, "target")
        if not (preds.is_cpu and target.is_cpu):
            device = target.device if preds.is_cpu else preds.device
            self.preds = moved(preds, device)
            self.target = moved(target, device)
        self.labels = labels
        self.suspects: list[Batch] = []  # Those readings that may be slips, as they were given.
        self._counted: list[tuple[Plan, Counted]] = []

    def _plan(self, settings: Settings) -> Plan:
        preds, target = self.preds, self.target
        plan = make_plan(settings, preds.shape, preds.dtype, target.shape, target.dtype)
        if plan.suspect:
            self.suspects.append(Batch(plan, preds, target))
        return plan

    def batch(self, settings: Settings) -> Batch:
        return canonical(self._plan(settings), self.preds, self.target)

    def count(self, settings: Settings) -> Counted:
        """The tally in the form that the settings store."""
        wanted = self._plan(settings)
        for plan, tally in self._counted:  # noqa: B007
            if covers(plan, wanted):
                break
        else:
            plan, batch = wanted, canonical(wanted, self.preds, self.target)
            tally = counts.count(batch)
            refuse_bad_values(batch, tally[0])
            self._counted.append((plan, tally))
        if settings.classes is None and plan.form.layout != "totals":
            return plan.form.to_totals(tally[0]), None
        return tally

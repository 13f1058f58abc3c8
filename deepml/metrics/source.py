"""One batch as the user gave it, counted at most once for each way of reading it."""

from typing import Any, NamedTuple

from deepml._devices import moved
from deepml.metrics import kernels
from deepml.metrics.faults import refuse_bad_values
from deepml.metrics.inputs import Batch, Plan, as_tensor, canonical, covers, make_plan
from deepml.metrics.kernels import Tally
from deepml.metrics.settings import Settings


class Labels(NamedTuple):
    """What is known about the samples of a batch, beyond their values."""

    ids: Any = None
    groups: Any = None
    positions: list[int] | None = None


_UNLABELLED = Labels()


class Source:
    __slots__ = ("_counted", "labels", "preds", "target")

    def __init__(self, preds: Any, target: Any, labels: Labels = _UNLABELLED) -> None:
        self.preds = preds = as_tensor(preds, "preds")
        self.target = target = as_tensor(target, "target")
        if not (preds.is_cpu and target.is_cpu):
            device = target.device if preds.is_cpu else preds.device
            self.preds = moved(preds, device)
            self.target = moved(target, device)
        self.labels = labels
        self._counted: list[tuple[Plan, Tally]] = []

    def batch(self, settings: Settings) -> Batch:
        preds, target = self.preds, self.target
        plan = make_plan(settings, preds.shape, preds.dtype, target.shape, target.dtype)
        return canonical(plan, preds, target)

    def count(self, settings: Settings) -> Tally:
        """The tally in the form that the settings store."""
        preds, target = self.preds, self.target
        wanted = make_plan(settings, preds.shape, preds.dtype, target.shape, target.dtype)
        for plan, tally in self._counted:  # noqa: B007
            if covers(plan, wanted):
                break
        else:
            plan, batch = wanted, canonical(wanted, preds, target)
            tally = kernels.count(batch)
            refuse_bad_values(batch, tally[0])
            self._counted.append((plan, tally))
        if settings.classes is None and plan.form.layout != "totals":
            return plan.form.to_totals(tally[0]), None
        return tally

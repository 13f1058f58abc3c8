"""One batch as the user gave it, counted at most once for each way of reading it."""

from typing import Any, NamedTuple

from torch import Tensor

from deepml.metrics import kernels
from deepml.metrics.inputs import Batch, Plan, as_tensor, canonical, covers, make_plan
from deepml.metrics.kernels import Tally, decode
from deepml.metrics.settings import Settings
from deepml.metrics.tally import BAD, BAD_PREDS, BAD_TARGETS, read_flags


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
            self.preds = preds.to(device, non_blocking=True)
            self.target = target.to(device, non_blocking=True)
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


def refuse_bad_values(batch: Batch, tally: Tensor) -> None:
    """Only a CPU can look without waiting. Elsewhere the flags stay for `compute` to find."""
    if not decode.on_host(tally):
        return
    flags = read_flags(tally)
    if flags[BAD_TARGETS]:
        raise ValueError(_bad_targets(batch))
    if flags[BAD_PREDS]:
        raise ValueError(_bad_preds(batch))


def _expected(plan: Plan) -> str:
    if plan.binary:
        return "0 or 1"
    return f"whole labels from 0 to {plan.classes - 1}" if plan.classes else "whole labels from 0"


def _offenders(values: Tensor, offends: Tensor) -> list[float]:
    first = values.cpu().double()[offends][:10_000].tolist()
    shown = [int(value) if value.is_integer() else float(f"{value:.6g}") for value in first]
    return list({repr(value): value for value in shown}.values())[:5]


def _bad_targets(batch: Batch) -> str:
    plan = batch.plan
    if plan.one_hot:
        return (
            "target has a row with no class or with several, where one-hot or mixup rows were "
            "expected. For independent labels, use is_multiclass=False. To leave entries out, "
            "pass labels and ignore_index."
        )
    found = _offenders(batch.target, decode.targets(batch.target, plan) == BAD)
    if not isinstance(found[0], int):
        fix = "Fill in missing labels, and resize masks with nearest-neighbour interpolation."
    else:
        void = 255 if 255 in found else found[0]
        fix = f"If {void} marks entries to leave out, pass ignore_index={void}."
        if void == 255 and plan.classes == 2:
            fix += " If this is a 0/255 mask, divide it by 255."
        else:
            fix += " Otherwise check num_classes, and that labels start at 0."
    return f"target holds {', '.join(map(str, found))}, but expected {_expected(plan)}. {fix}"


def _bad_preds(batch: Batch) -> str:
    plan = batch.plan
    counted = decode.targets(batch.target, plan) >= 0
    found = _offenders(batch.preds, counted & (decode.predicted_labels(batch.preds, plan) == BAD))
    return (
        f"Integer preds hold {', '.join(map(str, found))}, but expected {_expected(plan)}. "
        "Check num_classes, pass scores as floats, and divide a 0/255 mask by 255."
    )

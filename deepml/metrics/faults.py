"""What the flags of a tally lead to: an error, a warning, or a value of NaN."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from deepml._devices import on_host
from deepml.metrics.inputs import Batch, Plan
from deepml.metrics.kernels import decode
from deepml.metrics.tally import BAD, BAD_PREDS, BAD_TARGETS, NAN_SCORES, OUTSIDE_UNIT, read_flags

LABELS_OUT_OF_RANGE = (
    "{} targets and {} predicted labels that are out of range. Check num_classes, set ignore_index "
    "for a void label such as 255, or divide a 0/255 mask. On the CPU, update names the values."
)


def finished(value: Any, tally: Tensor) -> Any:
    """The value as float32, and NaN if the tally has flagged a fault."""
    if isinstance(value, dict):
        return {key: finished(item, tally) for key, item in value.items()}
    if not on_host(tally):
        # Without a look at the flags, a matrix of counts cannot turn into floats.
        mark = math.nan if value.is_floating_point() else -1
        value = value.masked_fill(tally[:OUTSIDE_UNIT].any(), mark)
    elif any(read_flags(tally)[:OUTSIDE_UNIT]):
        value = torch.full_like(value, math.nan, dtype=torch.float32)
    return value.float() if value.is_floating_point() else value


def report(flags: list[int], name: str, bad_values: str, from_logits: bool | None) -> None:
    """`bad_values` is a message with places for the numbers of bad targets and predictions."""
    if flags[BAD_TARGETS] or flags[BAD_PREDS]:
        raise ValueError(f"{name} was given {bad_values.format(*flags)}")
    if flags[NAN_SCORES]:
        message = f"{name} saw {flags[NAN_SCORES]} NaN scores, so it is NaN until reset()."
        warnings.warn(message, stacklevel=2)
    if flags[OUTSIDE_UNIT] and from_logits is False:
        message = f"{name} has from_logits=False, but saw scores outside [0, 1]. Logits?"
        warnings.warn(message, stacklevel=2)


def refuse_bad_values(batch: Batch, tally: Tensor) -> None:
    """Only a CPU can look without waiting. Elsewhere the flags stay for `compute` to find."""
    if not on_host(tally):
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

"""What the flags of a tally lead to: an error, a warning, or a value of NaN."""

import math
from typing import Any

import torch
from torch import Tensor

from deepml._batch.devices import on_host
from deepml._batch.tally import BAD_PREDS, BAD_TARGETS, NAN_SCORES, OUTSIDE_UNIT, read_flags
from deepml._batch.tensors import Batch
from deepml._batch.upsampled import UpsampledBatch
from deepml._engine import advice
from deepml._warnings import warn

LABELS_OUT_OF_RANGE = (
    "{} targets and {} predicted labels that are out of range. Check num_classes, set ignore_index "
    "for a void label such as 255, or turn a 0/255 mask or -1/+1 labels into 0/1. On the CPU, "
    "update names the values."
)
TARGETS_NOT_FINITE = "{} NaN or infinite targets. Name such values in ignore_index."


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


def with_weights(flags: Tensor, weights: Tensor | None) -> Tensor:
    """The flags of a weighted state. They count entries, and turn NaN if a weight is bad."""
    return flags if weights is None else flags + 0 * weights.sum()


def check_weights(total: float, name: str) -> None:
    if math.isnan(total):
        raise ValueError(
            f"{name} was given a sample_weight that is negative, NaN or infinite. On the CPU, "
            "update names the value."
        )


def report(flags: list[float], name: str, bad_values: str) -> None:
    """`bad_values` is a message with places for the numbers of bad targets and predictions."""
    check_weights(flags[BAD_TARGETS], name)
    if flags[BAD_TARGETS] or flags[BAD_PREDS]:
        raise ValueError(f"{name} was given {bad_values.format(*map(int, flags))}")
    if flags[NAN_SCORES]:
        message = f"{name} saw {int(flags[NAN_SCORES])} NaN scores, so it is NaN until reset()."
        warn(message)


def on_scores_outside_unit(name: str, needs_probabilities: bool, has_threshold: bool) -> None:
    """Judge a metric that has `from_logits=False`, and has seen scores outside [0, 1]."""
    if needs_probabilities:
        raise ValueError(
            f"{name} needs probabilities and has from_logits=False, but got scores outside [0, 1]. "
            "Divide percentages by 100, or pass from_logits=True for logits."
        )
    if not has_threshold:
        warn(
            f"{name} has from_logits=False, but saw scores outside [0, 1]. Logits? Scores on a "
            "scale of their own need a threshold on that scale, if they are to be cut."
        )


def refuse_bad_values(batch: Batch | UpsampledBatch, tally: Tensor) -> None:
    """Only a CPU can look without waiting. Elsewhere the flags stay for `compute` to find."""
    if not on_host(tally):
        return
    flags = tally.numpy()
    if flags[BAD_TARGETS]:
        raise ValueError(advice.on_targets(Batch(*batch[:3])))
    if flags[BAD_PREDS]:
        raise ValueError(advice.on_preds(Batch(*batch[:3])))
    settings = batch.plan.settings
    if settings.from_logits is False and settings.needs_probabilities and flags[OUTSIDE_UNIT]:
        on_scores_outside_unit("This metric", needs_probabilities=True, has_threshold=False)


def flag_numbers(flags: Tensor, preds: Tensor, target: Tensor, counted: Tensor | None) -> None:
    """Fill in a regression's flags."""
    flags[BAD_TARGETS], flags[NAN_SCORES] = count_bad_numbers(preds, target, counted)


def count_bad_numbers(preds: Tensor, target: Tensor, counted: Tensor | None) -> list[Tensor]:
    """Targets that are not finite, which a CPU refuses at once, and NaN predictions."""
    # 0 times infinity is NaN. This takes two operations, and `isfinite` takes four.
    found = [(0 * target).isnan(), preds.isnan()]
    found = found if counted is None else [marks & counted for marks in found]
    totals = [marks.sum() for marks in found]
    if on_host(target) and totals[0]:
        first = target[found[0]][0].item()
        raise ValueError(
            f"target holds {first}, but expected finite numbers. If that marks missing values, "
            f"pass ignore_index=float('{first}')."
        )
    return totals

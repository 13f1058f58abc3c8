"""What a tally's flags lead to: an error that names the likeliest fix, a warning, or NaN."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepml._batch.devices import on_host
from deepml._batch.shapes import Plan
from deepml._batch.tally import BAD, BAD_PREDS, BAD_TARGETS, NAN_SCORES, OUTSIDE_UNIT, read_flags
from deepml._batch.tensors import Batch
from deepml._batch.upsampled import UpsampledBatch
from deepml._kernels import decode
from deepml._warnings import warn

LABELS_OUT_OF_RANGE = (
    "{} targets and {} predicted labels that are out of range. Check num_classes, set ignore_index "
    "for a void label such as 255, or turn a 0/255 mask or -1/+1 labels into 0/1. On the CPU, "
    "update names the values."
)
TARGETS_NOT_FINITE = "{} NaN or infinite targets. Name such values in ignore_index."


def finished(value: Any, tally: Tensor) -> Any:
    """Return the value as float32, or NaN if the tally has flagged a fault."""
    if isinstance(value, dict):
        return {key: finished(item, tally) for key, item in value.items()}
    if not on_host(tally):
        # Turning counts into NaN would need a look at the flags, so they become -1.
        mark = math.nan if value.is_floating_point() else -1
        value = value.masked_fill(tally[:OUTSIDE_UNIT].any(), mark)
    elif any(read_flags(tally)[:OUTSIDE_UNIT]):
        value = torch.full_like(value, math.nan, dtype=torch.float32)
    return value.float() if value.is_floating_point() else value


def with_weights(flags: Tensor, weights: Tensor | None) -> Tensor:
    """Return the flags of a weighted state, which turn NaN if a weight is not finite."""
    return flags if weights is None else flags + 0 * weights.sum()


def check_weights(total: float, name: str) -> None:
    if math.isnan(total):
        raise ValueError(
            f"{name} was given a sample_weight that is negative, NaN or infinite. On the CPU, "
            "update names the value."
        )


def report(flags: list[float], name: str, bad_values: str) -> None:
    """Raise or warn of the flagged faults. `bad_values` is a message to fill with the flags."""
    check_weights(flags[BAD_TARGETS], name)
    if flags[BAD_TARGETS] or flags[BAD_PREDS]:
        raise ValueError(f"{name} was given {bad_values.format(*map(int, flags))}")
    if flags[NAN_SCORES]:
        message = f"{name} saw {int(flags[NAN_SCORES])} NaN scores, so it is NaN until reset()."
        warn(message)


def on_scores_outside_unit(name: str, needs_probabilities: bool, has_threshold: bool) -> None:
    """Raise or warn for a metric with `from_logits=False` that saw scores outside [0, 1]."""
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
    """Raise if a CPU tally has flagged bad values. On other devices, `compute` raises later."""
    if not on_host(tally):
        return
    flags = tally.numpy()
    if flags[BAD_TARGETS]:
        raise ValueError(on_targets(Batch(*batch[:3])))
    if flags[BAD_PREDS]:
        raise ValueError(on_preds(Batch(*batch[:3])))
    settings = batch.plan.settings
    if settings.from_logits is False and settings.needs_probabilities and flags[OUTSIDE_UNIT]:
        on_scores_outside_unit("This metric", needs_probabilities=True, has_threshold=False)


def flag_numbers(flags: Tensor, preds: Tensor, target: Tensor, counted: Tensor | None) -> None:
    """Fill in a regression's flags."""
    flags[BAD_TARGETS], flags[NAN_SCORES] = count_bad_numbers(preds, target, counted)


def count_bad_numbers(preds: Tensor, target: Tensor, counted: Tensor | None) -> list[Tensor]:
    """Count the non-finite targets and the NaN predictions. On a CPU, bad targets raise."""
    # 0 times infinity is NaN. This takes two operations, and `isfinite` takes four.
    bad = [(0 * target).isnan(), preds.isnan()]
    bad = bad if counted is None else [marks & counted for marks in bad]
    totals = [marks.sum() for marks in bad]
    if on_host(target) and totals[0]:
        first = target[bad[0]][0].item()
        raise ValueError(
            f"target holds {first}, but expected finite numbers. If that marks missing values, "
            f"pass ignore_index=float('{first}')."
        )
    return totals


_USUAL_VOIDS = 255, -100, -1, 65535
_SIGNS = "If the labels are -1 and +1, convert them: ({0} > 0).long()."


def on_targets(batch: Batch) -> str:
    plan = batch.plan
    if plan.one_hot:
        return (
            "target has a row with no class or with several, where one-hot or mixup rows were "
            "expected. For independent labels, use is_multiclass=False. To leave entries out, "
            "pass labels and ignore_index. The order of the arguments is (preds, target)."
        )
    values = batch.target.cpu().double()
    wrong = values[decode.targets(batch.target, plan) == BAD]
    if (wrong != wrong.trunc()).any() or wrong.isinf().any():
        fix = _for_fractions(wrong, plan)
    elif _are_signs(values, plan):
        fix = _SIGNS.format("target")
    else:
        fix = _for_labels([int(label) for label in wrong.unique().tolist()], plan)
    return f"target holds {_some_of(wrong)}, but expected {_expected(plan)}. {fix}"


def on_preds(batch: Batch) -> str:
    plan, values = batch.plan, batch.preds.cpu().double()
    counted = decode.targets(batch.target, plan) >= 0
    wrong = values[counted & (decode.predicted_labels(batch.preds, plan) == BAD)]
    fix = (
        "Check num_classes, pass scores and ratings as floats (preds.float()), and divide a 0/255 "
        "mask by 255."
    )
    if _are_signs(values, plan):
        fix = _SIGNS.format("preds")
    return f"Integer preds hold {_some_of(wrong)}, but expected {_expected(plan)}. {fix}"


def _expected(plan: Plan) -> str:
    if plan.binary:
        return "0 or 1"
    return f"whole labels from 0 to {plan.classes - 1}" if plan.classes else "whole labels from 0"


def _some_of(values: Tensor) -> str:
    """List a few distinct values, with enough digits to tell 1.0000002 from 1."""
    first = values[:10_000].tolist()
    shown = (str(int(value) if value.is_integer() else np.float32(value)) for value in first)
    return ", ".join(list(dict.fromkeys(shown))[:5])


def _are_signs(values: Tensor, plan: Plan) -> bool:
    return plan.classes in (0, 2) and bool((values.abs() == 1).all())


def _for_fractions(wrong: Tensor, plan: Plan) -> str:
    if not plan.binary and ((wrong * 255).frac() - 0.5).abs().min() > 0.499 and wrong.max() < 1:
        return "The mask looks divided by 255, as by ToTensor. Load it without scaling."
    if plan.binary and not plan.scores:
        return "The arguments look swapped: their order is (preds, target)."
    return (
        "Fill in missing labels, and resize masks with nearest-neighbour interpolation. The order "
        "of the arguments is (preds, target)."
    )


def _for_labels(labels: list[int], plan: Plan) -> str:
    """Suggest a fix for labels out of range. `ignore_index` is advised only for a likely void."""
    voids = [label for label in labels if label in _USUAL_VOIDS or label < 0]
    classes, fixes = [label for label in labels if label not in voids], []
    if classes and plan.settings.task == "multilabel":
        fixes.append("If each entry has one class, use is_multiclass=True.")
    elif classes:
        fixes.append(
            f"Check num_classes: these labels need {max(classes) + 1}, or to be renumbered from 0."
        )
    if 255 in voids and plan.classes == 2:
        fixes.append("If this is a 0/255 mask, divide it by 255.")
    if voids:
        named = voids[0] if len(voids) == 1 else voids[:5]
        fixes.append(f"If {named} marks entries to leave out, pass ignore_index={named}.")
    else:
        fixes.append("Name a label in ignore_index only if its entries are not to be scored.")
    return " ".join(fixes)

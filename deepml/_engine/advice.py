"""The messages for labels that are out of range: what was found, and its likeliest fix."""

import numpy as np
from torch import Tensor

from deepml._batch.shapes import Plan
from deepml._batch.tally import BAD
from deepml._batch.tensors import Batch
from deepml._kernels import decode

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
    """With enough digits to tell 1.0000002 from 1."""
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
    """Ignoring a real class would drop it from the score, so that is advised only for a void."""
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

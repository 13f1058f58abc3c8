"""Decides from shapes, dtypes and settings how a batch is read, or raises with a fix."""

import functools
import math
from typing import Any, NamedTuple

import torch

from deepml._batch.options import NO_THRESHOLD, Settings
from deepml._batch.tally import FLAGS, TOTALS, Form

Shape = tuple[int, ...]


class Plan(NamedTuple):
    """How one batch is read. Both shapes are (samples, channels, pixels)."""

    settings: Settings
    form: Form
    preds_shape: Shape
    target_shape: Shape
    binary: bool
    scores: bool
    one_hot: bool
    classes: int  # Labels lie below it. 0 if nothing bounds them.
    tally_size: int = 0  # With the flags.
    needs_checks: bool = False  # Whether any input check applies to these shapes and dtypes.


@functools.lru_cache(maxsize=512)
def make_plan(
    settings: Settings,
    preds: Shape,
    preds_dtype: torch.dtype,
    target: Shape,
    target_dtype: torch.dtype,
) -> Plan:
    plan = _plan(settings, tuple(preds), preds_dtype, tuple(target), target_dtype)
    usual = plan.scores and not target_dtype.is_floating_point and 0 not in settings.thresholds
    usual &= not (plan.binary and settings.from_logits is None)
    is_odd = not usual or settings.needs_chances or (settings.per_image and len(preds) == 2)
    return plan._replace(needs_checks=is_odd and 0 not in preds, tally_size=FLAGS + plan.form.size)


def _plan(
    settings: Settings,
    preds: Shape,
    preds_dtype: torch.dtype,
    target: Shape,
    target_dtype: torch.dtype,
) -> Plan:
    if preds_dtype.is_complex or target_dtype.is_complex:
        raise ValueError(f"Expected real numbers, got {preds_dtype} and {target_dtype}.")
    scores = preds_dtype.is_floating_point
    if 0 in preds and 0 in target and preds[0] == target[0]:
        return _plan_empty(settings, preds[0])
    task = settings.task or _infer_task(preds, target, preds_dtype)
    if task != "multiclass":
        return _plan_binary(settings, preds, target, scores)
    if scores and settings.thresholds != (0.5,):
        raise ValueError(f"The shapes are those of classes; {_got(preds, target)}. {NO_THRESHOLD}")
    if not scores and settings.needs_scores:
        raise ValueError(
            f"This metric needs float scores of shape (N, C, ...), got {preds_dtype} preds of "
            f"shape {preds}. Pass the model's output without an argmax, and ratings as "
            "preds.float()."
        )
    return (_plan_scores if scores else _plan_labels)(settings, preds, target)


def _without_channel(shape: Shape) -> Shape:
    return shape[:1] + shape[2:]


def same_entries(first: Shape, second: Shape) -> bool:
    """Tell whether the shapes differ by at most a channel dimension of 1."""
    short, long = sorted((first, second), key=len)
    return short == long or (long[1:2] == (1,) and _without_channel(long) == short)


def has_channels(shape: Shape) -> bool:
    """Tell whether dimension 1 looks like several channels. (N, H, W) is taken for masks."""
    return len(shape) not in (1, 3) and shape[1] > 1


def _got(preds: Shape, target: Shape) -> str:
    return f"got preds of shape {preds} and target of shape {target}"


def _infer_task(preds: Shape, target: Shape, preds_dtype: torch.dtype) -> str:
    if not same_entries(preds, target):
        return "multiclass" if max(preds[1:2] + target[1:2], default=1) > 1 else "binary"
    if not preds_dtype.is_floating_point:
        return "binary" if preds_dtype == torch.bool else "multiclass"
    if preds == target and has_channels(preds):
        raise ValueError(
            f"Float preds and a target of the same shape {preds} are ambiguous. Pass "
            "is_multiclass=True if target holds one-hot or mixup rows, or is_multiclass=False "
            "if each entry is its own yes or no."
        )
    return "binary"


def _plan_empty(settings: Settings, samples: int) -> Plan:
    classes, binary = settings.classes or 1, settings.task != "multiclass"
    target = (samples, classes if binary else 1, 0)
    return Plan(
        settings, settings.form, (samples, classes, 0), target, binary, True, False, classes
    )


def _plan_binary(settings: Settings, preds: Shape, target: Shape, scores: bool) -> Plan:
    channels = settings.classes or 1
    if channels > 1 and (preds != target or preds[1:2] != (channels,)):
        raise ValueError(
            f"A multilabel task with {channels} labels needs preds and target of one shape, "
            f"(N, {channels}, ...); {_got(preds, target)}. If each entry has exactly one class, "
            "use is_multiclass=True."
        )
    if scores and channels == 1 and _two_columns(settings, preds, target):
        raise ValueError(
            f"A binary task takes one score for each entry, but preds of shape {preds} has two "
            "columns. Use num_classes=2, or pass the positive class's probability, preds[:, 1]. "
            "If dimension 1 is spatial, add a channel: preds[:, None]."
        )
    if not same_entries(preds, target):
        raise ValueError(
            "A binary task needs preds and target of one shape, (N, ...) or (N, 1, ...); "
            f"{_got(preds, target)}. For scores of C classes, set num_classes=C."
        )
    shape = (preds[0], channels, math.prod(preds[1:]) // channels)
    return Plan(settings, Form("binary", channels), shape, shape, True, scores, False, 2)


def _two_columns(settings: Settings, preds: Shape, target: Shape) -> bool:
    if preds[1:2] != (2,):
        return False
    if preds != target:
        return same_entries(_without_channel(preds), target)
    rows_are_images = settings.per_image and len(preds) == 2
    return settings.task == "binary" and has_channels(preds) and not rows_are_images


def _plan_scores(settings: Settings, preds: Shape, target: Shape) -> Plan:
    classes = settings.classes or max((*preds[1:2], 2))
    if preds[1:2] != (classes,):
        raise ValueError(
            f"Multiclass scores need the shape (N, {settings.classes or 'C'}, ...), with the "
            f"classes in dimension 1; {_got(preds, target)}. Check num_classes (1 for a single "
            "channel), move the class dimension, or pass labels as integers: preds.long()."
        )
    entries = _without_channel(preds)
    if target not in (entries, (preds[0], 1, *preds[2:]), preds):
        raise ValueError(
            f"target must hold labels of shape {entries} or one-hot rows of shape {preds}; "
            f"{_got(preds, target)}. Classes go in dimension 1, and other sizes must match."
        )
    samples, pixels = preds[0], math.prod(preds[2:])
    shapes = (samples, classes, pixels), (samples, 1, pixels)
    return Plan(settings, settings.form, *shapes, False, True, target == preds, classes)


def _plan_labels(settings: Settings, preds: Shape, target: Shape) -> Plan:
    classes = settings.classes or 0
    if len(preds) >= 4 and preds[1] == settings.classes:
        raise ValueError(
            f"Integer preds of shape {preds} are ambiguous with {classes} classes. If they are "
            "one-hot, pass preds.argmax(1). If they are a volume of labels, add a channel: "
            "preds[:, None]."
        )
    one_hot = not same_entries(preds, target)
    if one_hot:
        width = target[1] if len(target) > 1 else 0
        fits = preds in (_without_channel(target), (target[0], 1, *target[2:]))
        if not fits or width < 2 or classes not in (0, width):
            raise ValueError(
                f"Integer preds are labels and need a target of their shape; {_got(preds, target)}"
                ". Pass scores as floats, and one-hot preds as preds.argmax(1)."
            )
        classes = width
    shape = (preds[0], 1, math.prod(preds[1:]))
    return Plan(settings, settings.form, shape, shape, False, False, one_hot, classes)


@functools.lru_cache(maxsize=512)
def covers(counted: Plan, wanted: Plan) -> bool:
    """Tell whether the tally of one plan holds all that another wants from the same tensors."""
    if wanted.settings.per_image and not counted.settings.per_image:
        return False
    if wanted.settings.form != TOTALS and wanted.form != counted.form:
        return False
    return _decoding(counted) == _decoding(wanted)


def _decoding(plan: Plan) -> tuple[Any, ...]:
    settings = plan.settings
    cuts = (settings.thresholds, settings.from_logits) if plan.binary else None
    return plan.binary, plan.one_hot, settings.ignore, settings.top_k, cuts


def check_outputs(preds: Shape, target: Shape, outputs: int) -> None:
    """Raise unless a regression's preds and target have one shape, with this many outputs."""
    if not same_entries(preds, target) or (outputs > 1 and preds[1:2] != (outputs,)):
        expected = f"(N, {outputs}, ...)" if outputs > 1 else "(N, ...) or (N, 1, ...)"
        raise ValueError(
            f"With num_outputs={outputs}, preds and target need one shape, {expected}; got "
            f"{preds} and {target}. Nothing is broadcast."
        )

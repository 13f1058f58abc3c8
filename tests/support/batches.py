"""Awkward batches, and their tally by a plain loop over the entries."""

import math

import numpy as np
import torch
from hypothesis import strategies as st

from deepml._batch import tally
from deepml._batch.options import parse_settings
from deepml._engine.source import Source
from deepml._kernels import decode

SCORES = [-math.inf, -3, -0.002, -0.0, 0.0, 0.25, 0.5, 0.75, 1, 1.0005, 1.002, 2, math.inf]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16]


def relaid(tensor, how):
    if how == "classes last" and tensor.ndim > 2:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if how == "spaced":
        return torch.from_numpy(np.zeros((*tensor.shape, 2))).to(tensor.dtype)[..., 1].copy_(tensor)
    return tensor


@st.composite
def batches(draw, floats=FLOATS, integers=INTEGERS):
    """A canonical batch with ties, infinities, NaN, odd sizes and strides, and wild labels."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))

    def pick(options):
        return options[rng.integers(len(options))]

    task = pick(["binary", "multilabel", "multiclass", "multiclass", "any", "top k"])
    channels = (
        1
        if task == "binary"
        else pick([2, 3, 5, 21, 32, 33, 70, 300][: 3 + 5 * (task != "multilabel")])
    )
    is_binary = task in ("binary", "multilabel")
    size = pick([(), (), (1,), (7,), (5, 13), (3, 1, 11), (130,), (1100,)][: 8 - (channels > 40)])
    samples = pick([1, 3, 4]) if size else pick([1, 2, 50])
    classes, scores = 2 if is_binary else channels, task == "top k" or rng.random() < 0.7
    settings = parse_settings(
        None if task in ("any", "top k") else channels,
        not is_binary,
        list(rng.choice([0, 0.25, 0.5, 0.7, 1], channels)) if is_binary else 0.5,
        pick([None, True, False]),
        pick([None, 255, 0, -100, (1, 100, -1)]),
        infers_classes=True,
    )._replace(
        top_k=pick([2, 3, 400]) if task == "top k" else 1,
        per_image=task not in ("any", "top k") and rng.random() < 0.3,
    )

    def labels(dtypes):
        values = rng.integers(classes, size=(samples, channels if is_binary else 1, *size))
        values = np.sort(values, -1) if rng.random() < 0.5 else values
        wild = [*settings.ignore, *pick([[0], [-1, -2, classes, 255, 2**31, 2**32, -(2**63)]])]
        odd = rng.random(values.shape) < 0.15
        tensor = torch.from_numpy(np.where(odd, rng.choice(wild, values.shape), values))
        tensor = tensor.to(pick(dtypes))
        if tensor.is_floating_point() and rng.random() < 0.5:
            tensor.view(-1)[::7] = pick(
                [0.25, 0.5, 0.75, 1.0005, -0.0005, 1.002, math.nan, math.inf]
            )
        return tensor

    target = labels([*integers, *integers, torch.bool, *floats])
    if scores:
        values = SCORES + [math.nan, -math.nan] * (rng.random() < 0.3)
        shape = (samples, channels, *size)
        preds = np.where(
            rng.random(shape) < pick([0.02, 1]), rng.choice(values, shape), rng.random(shape)
        )
        preds = torch.from_numpy(preds).to(pick(floats))
    else:
        preds = labels([*integers, torch.bool])
    layouts = ["as it is", "classes last", "spaced"]
    return Source(relaid(preds, pick(layouts)), relaid(target, pick(layouts))).batch(settings)


def _target_code(value, plan):
    if value in plan.settings.ignore:
        return "void"
    if plan.binary:
        return int(value > 0.5) if np.float32(-0.001) <= value <= np.float32(1.001) else "bad"
    return int(value) if 0 <= value < (plan.classes or 2**62) and value == int(value) else "bad"


def _guesses(values, truth, channel, plan, dtype):
    """One for each reading."""
    settings, value = plan.settings, values[0]
    if not plan.scores:
        if 0 <= value < (plan.classes or math.inf):
            return [int(value)] * 2
        return ["void" if value in settings.ignore else "bad"] * 2
    if any(map(math.isnan, values)):
        return ["nan"] * 2
    if not plan.binary:
        ranking = sorted(range(len(values)), key=lambda label: -values[label])
        return [truth if truth in ranking[: settings.top_k] else ranking[0]] * 2
    chance = np.float64(settings.thresholds[channel % len(settings.thresholds)])
    with np.errstate(divide="ignore"):
        cuts = [dtype(chance), dtype(np.log(chance / (1 - chance)))]
    readings = (0, 1) if settings.from_logits is None else (settings.from_logits,) * 2
    return [int(value > cuts[reading]) for reading in readings]


def counted_by_hand(batch):
    plan, (layout, classes) = batch.plan, batch.plan.form
    dtype = np.float64 if batch.preds.dtype == torch.float64 else np.float32
    rows = np.zeros((len(batch.preds), 4 + plan.form.size), np.int64)
    preds, target = batch.preds.transpose(1, 2).tolist(), batch.target.transpose(1, 2).tolist()
    for n, pixel, channel in np.ndindex(len(rows), *batch.target.shape[:0:-1]):
        flags, cells = rows[n, :4], rows[n, 4:]
        values = preds[n][pixel][channel : channel + 1] if plan.binary else preds[n][pixel]
        truth = _target_code(target[n][pixel][channel], plan)
        if truth in ("void", "bad"):
            flags[0] += truth == "bad"
            continue
        guess, _ = guesses = _guesses(values, truth, channel, plan, dtype)
        if guess in ("bad", "nan"):
            flags[1 + (guess == "nan")] += 1
        elif layout == "binary":
            flags[3] += plan.scores and not dtype(-0.001) <= values[0] <= dtype(1.001)
            for reading, one in enumerate(guesses):
                cells.reshape(2, classes, 2, 3)[
                    reading, channel, truth, -1 if one == "void" else one
                ] += 1
        elif layout == "matrix":
            cells.reshape(classes, -1)[truth, -1 if guess == "void" else guess] += 1
        elif layout == "totals":
            cells.reshape(2, 2)[:, int(guess == truth)] += 1
        else:
            cells[truth] += guess == truth
            cells[2 * classes + truth] += 1
            if guess != "void":
                cells[classes + guess] += 1
    return torch.from_numpy(rows if plan.settings.per_image else rows.sum(0))


def counted_by(kernel, batch):
    plan = batch.plan
    out = tally.zeros(
        plan.form, plan.preds_shape[: plan.settings.per_image], batch.raw_preds.device
    )
    kernel(batch, decode.array(out))
    return out

"""Converts a user's preds and target to the tensors that kernels take."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch.devices import SCRATCH_ON_A_DEVICE, on_host, wide_float
from deepml._batch.shapes import Plan, check_outputs

_PIECE = 2**18


class Batch(NamedTuple):
    """A batch and its plan. The tensors keep their shapes, so kernels take the cheapest view."""

    plan: Plan
    raw_preds: Tensor
    raw_target: Tensor

    @property
    def preds(self) -> Tensor:
        return self.raw_preds.reshape(self.plan.preds_shape)

    @property
    def target(self) -> Tensor:
        return self.raw_target.reshape(self.plan.target_shape)

    def samples(self, start: int, stop: int) -> "Batch":
        return self._holding(self.preds[start:stop], self.target[start:stop])

    def strips(self, room: int) -> Iterator[tuple[slice, list["Batch"]]]:
        """Yield slices of the samples, each with its pieces of at most `room` pixels."""
        samples, _, pixels = self.plan.preds_shape
        if samples * pixels <= room:
            yield slice(None), [self]
            return
        width = math.ceil(pixels / math.ceil(pixels / room))
        tensors, step = (self.preds, self.target), room // width
        for rows in (slice(first, first + step) for first in range(0, samples, step)):
            pieces = zip(*(part[rows].split(width, 2) for part in tensors), strict=True)
            yield rows, [self._holding(*piece) for piece in pieces]

    def _holding(self, preds: Tensor, target: Tensor) -> "Batch":
        plan = self.plan._replace(preds_shape=preds.shape, target_shape=target.shape)
        return Batch(plan, preds, target)


def as_tensor(value: Any, name: str) -> Tensor:
    """Convert a value to a plain, dense, detached tensor with a batch dimension."""
    if type(value) is not Tensor:
        value = _unwrapped(value, name) if isinstance(value, Tensor) else _convert(value, name)
    if value.requires_grad:
        value = value.detach()
    if value.layout is not torch.strided:
        value = value.to_dense()
    return value if value.ndim else value[None]


def _unwrapped(value: Any, name: str) -> Tensor:
    """Return a subclass's plain tensor. Those of torch.distributed hold no memory themselves."""
    if hasattr(value, "full_tensor"):
        raise ValueError(
            f"{name} is a DTensor. Pass its full_tensor(), or its to_local() if the processes "
            "hold different samples."
        )
    return (value.trigger_wait() if hasattr(value, "trigger_wait") else value).as_subclass(Tensor)


def _convert(value: Any, name: str) -> Tensor:
    if np.ma.is_masked(value):
        raise ValueError(
            f"{name} is a masked array, whose mask would be lost. Fill the target's masked entries "
            "with a value, and pass that as ignore_index."
        )
    text = None
    try:
        if isinstance(value, list | tuple) and value and all(type(x) is Tensor for x in value):
            return torch.stack(list(value))  # NumPy takes no gradient, bfloat16 or device.
        array = np.asarray(value)
        if array.dtype.kind in "OSTU":
            text = next((item for item in array.flat if isinstance(item, str | bytes)), None)
        if text is None:
            # torch takes no negative strides, foreign byte order or read-only memory.
            fits = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
            array = array if fits else array.copy()
            return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["A", "W"]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{name} must be a tensor or an array of numbers, got {type(value).__name__}. "
            "If a model returns several outputs, pass the one to be scored."
        ) from error
    raise ValueError(
        f"{name} holds strings, such as {str(text)!r}. Number the classes from 0, as with "
        "[class_names.index(label) for label in labels]."
    )


def canonical(plan: Plan, preds: Tensor, target: Tensor) -> Batch:
    if plan.one_hot:
        target = _labels_of_rows(target, plan.settings.ignore)
    return Batch(plan, preds, target)


def _labels_of_rows(rows: Tensor, ignore: tuple[int, ...]) -> Tensor:
    """Turn one-hot rows (N, C, ...) into labels (N, 1, P). A bad row gets an invalid label."""
    rows, no_label = rows.reshape(*rows.shape[:2], -1), min((0, *ignore)) - 1
    samples, classes, pixels = rows.shape
    fits_16_bits = max(classes, -no_label, *ignore) < 2**15
    labels = rows.new_empty(samples, 1, pixels, dtype=torch.int16 if fits_16_bits else torch.int64)
    # A CPU widens the rows in pieces that stay in its cache.
    room = max(1, (_PIECE if on_host(rows) else SCRATCH_ON_A_DEVICE // 8) // classes)
    step = max(1, room // pixels)
    for first, start in itertools.product(range(0, samples, step), range(0, pixels, room)):
        at = slice(first, first + step), slice(None), slice(start, start + room)
        piece = rows[at] if rows.dtype in (torch.int64, torch.float64) else rows[at].float()
        top, argmax = piece.max(1, keepdim=True)
        # An argmax would turn an empty or multi-hot row into a class that nobody meant.
        argmax.masked_fill_(~(top > 0) | ((piece == 1).sum(1, keepdim=True) > 1), no_label)
        for label in set(ignore) - {0, 1}:
            argmax.masked_fill_(top == label, label)
        labels[at] = argmax
    return labels


def by_output(preds: Tensor, target: Tensor, outputs: int) -> tuple[Tensor, ...]:
    """Reshape a regression's preds and target to (outputs, entries), in sample order."""
    if preds.is_complex() or target.is_complex():
        raise ValueError(f"Expected real numbers, got {preds.dtype} and {target.dtype}.")
    if not len(preds) and not len(target):
        return (preds.reshape(outputs, 0),) * 2
    check_outputs(tuple(preds.shape), tuple(target.shape), outputs)
    if outputs == 1:
        return preds.reshape(1, -1), target.reshape(1, -1)
    return tuple(part.transpose(0, 1).flatten(1) for part in (preds, target))


def not_missing(target: Tensor, missing: Sequence[float]) -> Tensor | None:
    """Mark the entries of a regression's target that count, or return None if all do."""
    if not missing:
        return None
    # A float target holds the stated value as its dtype rounds it; an integer must not wrap.
    values = target if target.is_floating_point() else target.to(wide_float(target.device))
    kept = (~values.isnan() if math.isnan(value) else values != value for value in missing)
    return functools.reduce(torch.logical_and, kept)

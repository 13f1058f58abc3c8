"""The criterion: the target that it needs, what its mean divides by, and what it ignores."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from deepml._batch.devices import on_host
from deepml._batch.losses import Weight, class_weight, option, takes_classes
from deepml._batch.shapes import same_entries
from deepml._engine import arguments
from deepml._engine.collectives import gather_objects
from deepml._engine.metric import StreamingMetric
from deepml._warnings import warn
from deepml.training.output import Output

Criterion = Callable[[Any, Any], Tensor]

_BROADCASTING = {
    nn.MSELoss: functional.mse_loss,
    nn.L1Loss: functional.l1_loss,
    nn.SmoothL1Loss: functional.smooth_l1_loss,
    nn.HuberLoss: functional.huber_loss,
}


class Loss:
    def __init__(self, criterion: Criterion) -> None:
        if isinstance(criterion, type) or not callable(criterion):
            raise TypeError(f"criterion must be like nn.CrossEntropyLoss(), got {criterion!r}.")
        self.criterion = criterion
        function = criterion.func if isinstance(criterion, functools.partial) else criterion
        self._takes_classes = takes_classes(criterion)
        self._from_torch = getattr(function, "__module__", "").startswith("torch.nn.")
        self._broadcasts = type(function) in _BROADCASTING or function in _BROADCASTING.values()
        self._reshapes: bool | None = True if self._from_torch else None
        self._first_call = True
        self.is_sum = option(self.criterion, "reduction", None) == "sum"

    def __call__(self, preds: Any, target: Any, samples: int) -> tuple[Tensor, Weight]:
        """Return the batch's loss, and its weight in the epoch's. With a weight of 0 it is 0."""
        if not (isinstance(preds, Tensor) and isinstance(target, Tensor)):
            if self._from_torch:
                raise TypeError(
                    f"The criterion needs two tensors, got {type(preds).__name__} preds and a "
                    f"{type(target).__name__} target. Pick them with the Trainer's predict=."
                )
            return self._scalar(preds, target), samples
        if not self._takes_classes:
            target = self._target(preds, target)
            if self._from_torch and target.is_floating_point():
                preds = _as_floats(preds, preds)
            return self._scalar(preds, target), samples

        if self._from_torch:
            _refuse_one_class(preds, target)
        target = self._class_target(preds, target)
        weight = class_weight(self.criterion, target)
        if (not isinstance(weight, Tensor) or on_host(weight)) and weight:
            return self._scalar(preds, target), weight
        # Both the loss and its gradient would be 0/0.
        counts = torch.as_tensor(weight > 0, device=preds.device)
        if option(self.criterion, "weight", None) is not None:
            preds = preds.where(counts, preds.detach())
        return self._scalar(preds, target).where(counts, 0), weight

    def _scalar(self, preds: Any, target: Any) -> Tensor:
        # A criterion of the user's may call cross-entropy inside.
        watched = self._first_call and not self._from_torch and _has_one_channel(preds)
        with _NoOneClass() if watched else contextlib.nullcontext():
            loss = self.criterion(preds, target)
        self._first_call = False
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f'The criterion must give one number (reduction="mean"), got {got}.')
        return loss.reshape(()) if loss.ndim else loss

    def _class_target(self, preds: Tensor, target: Tensor) -> Tensor:
        if target.shape == preds.shape:
            return _as_floats(target, preds)
        if target.ndim == preds.ndim and target.shape[1:2] == (1,):
            target = target.squeeze(1)
        if target.is_floating_point() and on_host(target) and (target != target.trunc()).any():
            raise ValueError(
                "The loss needs whole class labels, but target holds fractions or NaN."
            )
        return target.long()

    def _target(self, preds: Tensor, target: Tensor) -> Tensor:
        shapes = tuple(preds.shape), tuple(target.shape)
        if isinstance(self.criterion, nn.MultiLabelMarginLoss):
            return target.long()
        if same_entries(*shapes) or preds.numel() == target.numel() == 1:
            target = _as_floats(target, preds)
            if self._reshapes is None and shapes[0] != shapes[1]:
                # A user's criterion may line up the shapes itself, and our help would undo that.
                tried = (
                    self._lines_up(preds, each) for each in (target, target.reshape(shapes[0]))
                )
                self._reshapes = not next(tried) and next(tried)
            return target.reshape(shapes[0]) if self._reshapes else target
        if self._broadcasts:
            raise ValueError(
                f"The loss would broadcast preds of shape {shapes[0]} against a target of shape "
                f"{shapes[1]}. Give them one shape."
            )
        return target if target.is_floating_point() else target.long()

    def _lines_up(self, preds: Tensor, target: Tensor) -> bool:
        try:
            with torch.no_grad(), _NoBroadcast(preds.numel()):
                self.criterion(preds, target)
        except Exception:  # If it is about anything but shapes, the real call raises it again.
            return False
        return True


class _NoBroadcast(TorchFunctionMode):
    """Raises when two tensors of `entries` entries meet in different shapes."""

    def __init__(self, entries: int) -> None:
        super().__init__()
        self._entries = entries

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Tensor) and arg.ndim]
        if len({arg.shape for arg in tensors if arg.numel() == self._entries}) > 1:
            raise ValueError("The shapes differ.")
        return func(*args, **(kwargs or {}))


class _NoOneClass(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.cross_entropy, functional.nll_loss):
            preds, target = args[:2]
            if not (preds.ndim == 1 and _is_distribution(target)):  # One sample, unbatched.
                _refuse_one_class(preds, target)
        return func(*args, **(kwargs or {}))


def _has_one_channel(preds: Any) -> bool:
    return isinstance(preds, Tensor) and (preds.ndim == 1 or preds.shape[1:2] == (1,))


def _is_distribution(target: Tensor) -> bool:
    return target.numel() > 1 and bool(target.sum() == 1 or (target % 1).any())


def _refuse_one_class(preds: Tensor, target: Tensor) -> None:
    # A contrastive loss has one class when an epoch's last batch has one sample.
    lone_pair = preds.shape == (1, 1) and not target.any()
    if _has_one_channel(preds) and target.ndim and not lone_pair:
        raise ValueError(
            f"Cross-entropy needs a score for each class, but preds of shape {tuple(preds.shape)} "
            "hold one a sample or pixel, so nothing would be learned. Use nn.BCEWithLogitsLoss(), "
            "or give the model two outputs."
        )


def _as_floats(target: Tensor, preds: Tensor) -> Tensor:
    # Under mixed precision preds are narrow, and a target must not be rounded to them.
    return target.to(torch.promote_types(preds.dtype, torch.float32))


class PaddingCheck:
    def __init__(self, criterion: object, metrics: dict[str, nn.Module]) -> None:
        label = self._label = option(criterion, "ignore_index", None)
        self._counting = [
            (key, is_ours)
            for key, metric in (metrics.items() if isinstance(label, int) and label >= 0 else ())
            for is_ours in _without_ignore_index(metric)
        ]

    def look(self, first: Output | None) -> None:
        """Check a phase's first batch. All processes call this, even one without a batch."""
        if not self._counting:
            return
        preds = first.preds if first and first.loss is None else None
        shape: Sequence[int] = getattr(getattr(preds, "logits", preds), "shape", ())
        if any(gather_objects(len(shape) > 1 and self._label < max(shape[1], 2))):
            key, is_ours = max(self._counting, key=lambda metric: metric[1])
            message = (
                f"The criterion ignores targets of {self._label}, but the metric {key!r} would "
                f"score them. Give it ignore_index={self._label}"
            )
            if is_ours:
                raise ValueError(f"{message}, or ignore_index=() to count them on purpose.")
            warn(f"{message}, unless they should count.")
        self._counting = []


def _without_ignore_index(metric: nn.Module) -> Iterator[bool]:
    """Yield, for each metric within that lacks an `ignore_index`, whether it is ours."""
    if isinstance(metric, StreamingMetric) and "ignore_index" in arguments.defaults(type(metric)):
        if metric._arguments.get("ignore_index") is None:
            yield not arguments.our_base(type(metric)).__module__.startswith("deepml._convert")
    elif isinstance(metric, Metric) and getattr(metric, "ignore_index", 0) is None:
        yield False
    else:
        for child in (*metric.children(), *vars(metric).get("_metrics", {}).values()):
            yield from _without_ignore_index(child)

"""An exponential moving average of a model's weights."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


class _Tensors(nn.Module):
    """Stands for the model before AveragedModel, since many a model cannot be deep-copied."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.tensors = tensors

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return iter(self.tensors)


class Average:
    """Of the parameters and BatchNorm's statistics. Without a decay, it does nothing.

    It is used by putting it into the model for a while, so that a compiled model, a hook and a
    `predict` that holds the model itself all see it.
    """

    def __init__(self, decay: Any) -> None:
        if decay is not None and not (isinstance(decay, numbers.Real) and 0 <= float(decay) < 1):
            raise ValueError(f"ema_decay must be from 0 to below 1, such as 0.999, got {decay!r}.")
        self.decay = decay
        self._averaged: AveragedModel | None = None
        self._model: nn.Module | None = None
        self._places: list[tuple[nn.Module, str]] = []
        self._left_as: list[Tensor] | None = None

    @property
    def exists(self) -> bool:
        return self._averaged is not None

    def forget(self) -> None:
        self._averaged = self._left_as = None

    def update(self, model: nn.Module) -> None:
        if self.decay is None:
            return
        if self._averaged is None or model is not self._model:
            self._averaged, self._model, self._places = None, model, list(_places(model))
        # In 16 bits, a thousandth of a step would be rounded away.
        wide = _Tensors([t.to(torch.promote_types(t.dtype, torch.float32)) for t in self._live()])
        if self._averaged is None:
            rule = get_ema_multi_avg_fn(float(self.decay))
            self._averaged = AveragedModel(wide, multi_avg_fn=rule, use_buffers=True)
        self._averaged.update_parameters(wide)

    def tensors(self) -> list[Tensor]:
        return list(self._averaged.module.buffers()) if self._averaged else []

    @contextlib.contextmanager
    def in_model(self) -> Iterator[None]:
        self._forget_if_replaced()
        trained = [tensor.clone() for tensor in self._live()] if self.exists else []
        try:
            self._put(self.tensors())
            yield
        finally:
            self._put(trained)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Weights that change outside of this, as by loading best.pt, replace the average."""
        self._forget_if_replaced()
        self._left_as = None
        try:
            yield
        finally:
            self._left_as = self._sample() if self.exists else None

    def _forget_if_replaced(self) -> None:
        if self._left_as is None or self._model is None:
            return
        same_layers = self._places == list(_places(self._model))
        if not (same_layers and all(map(torch.equal, self._left_as, self._sample()))):
            self.forget()

    def _sample(self) -> list[Tensor]:
        """Enough of each parameter to tell that other weights were loaded."""
        owned = (getattr(module, name) for module, name in self._places)
        flat = (tensor.detach().flatten() for tensor in owned if isinstance(tensor, nn.Parameter))
        return [values[:: len(values) // 64 + 1].to("cpu", copy=True) for values in flat]

    def _live(self) -> list[Tensor]:
        return [getattr(module, name).detach() for module, name in self._places]

    def _put(self, tensors: list[Tensor]) -> None:
        for live, tensor in zip(self._live(), tensors, strict=False):
            live.copy_(tensor)


def _places(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    seen = set()
    for module in model.modules():
        statistics = [item for item in module.named_buffers(recurse=False) if "running" in item[0]]
        for name, tensor in [*module.named_parameters(recurse=False), *statistics]:
            if tensor in seen or nn.parameter.is_lazy(tensor) or not _can_be_averaged(tensor):
                continue
            seen.add(tensor)
            yield module, name


def _can_be_averaged(tensor: Tensor) -> bool:
    """The mean of two infinities, as in a mask, would come out as NaN."""
    return (tensor.is_floating_point() or tensor.is_complex()) and not tensor.isinf().any()

"""An exponential moving average of a model's weights."""

import collections
import contextlib
import numbers
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from deepml.training.modes import in_train_mode

# By module, name and shape, so that a layer that is pruned or replaced counts as a new one.
ModelTensors = dict[tuple[nn.Module, str, torch.Size], Tensor]


class MovingAverage:
    """Averages the parameters and BatchNorm's statistics. Without a decay, it does nothing.

    It is used by putting it into the model for a while, so that a compiled model, a hook and a
    `predict` that holds the model itself all see it.
    """

    def __init__(self, decay: Any) -> None:
        if decay is not None and not (isinstance(decay, numbers.Real) and 0 <= float(decay) < 1):
            raise ValueError(f"ema_decay must be from 0 to below 1, such as 0.999, got {decay!r}.")
        self.decay = decay
        self.means: ModelTensors = {}
        self._left_as: ModelTensors = {}
        self._updates: dict[Any, int] = {}

    def forget(self) -> None:
        self.means, self._left_as, self._updates = {}, {}, {}

    def update(self, model: nn.Module) -> None:
        """Move each mean toward its tensor. The first update copies, and the decay warms up."""
        if self.decay is None:
            return
        means, updates, by_decay = {}, {}, collections.defaultdict(list)
        for key, tensor in _weights(model).items():
            wide, count = _wide(tensor), self._updates.get(key, 0)
            means[key], updates[key] = (
                self.means[key].to(wide) if count else wide.clone(),
                count + 1,
            )
            if count:
                decay = min(float(self.decay), (1 + count) / (10 + count))
                by_decay[decay].append((means[key], wide))
        for decay, pairs in by_decay.items():
            get_ema_multi_avg_fn(decay)(*map(list, zip(*pairs, strict=True)), None)
        self.means, self._updates = means, updates

    def updates(self, model: nn.Module) -> dict[int, int]:
        """Return how often each tensor has been averaged, by its position in the model."""
        return {index: self._updates.get(key, 0) for index, key in enumerate(_weights(model))}

    def load(self, model: nn.Module, updates: dict[int, int]) -> None:
        """Start the means from the model's weights. A tensor without a count skips the warm-up."""
        for index, (key, tensor) in enumerate(_weights(model).items()):
            if self.decay is not None and (count := updates.get(index, sys.maxsize // 2)):
                self.means[key], self._updates[key] = _wide(tensor).clone(), count

    @contextlib.contextmanager
    def in_model(self, model: nn.Module) -> Iterator[None]:
        self._forget_if_replaced(model)
        trained: ModelTensors = {}
        try:
            if self.means:
                with in_train_mode(model), torch.no_grad():
                    for key, live in _weights(model).items():
                        trained[key], mean = live.clone(), self.means.get(key, live).to(live.device)
                        # The mean of two infinities, as in a mask, comes out as NaN.
                        live.copy_(mean.where(mean.isfinite(), live))
            yield
        finally:
            if trained:
                with in_train_mode(model), torch.no_grad():
                    for key, live in _weights(model).items():
                        live.copy_(trained.get(key, live))

    @contextlib.contextmanager
    def training(self, model: nn.Module) -> Iterator[None]:
        """Wrap a call of `fit`. Weights that are loaded between calls replace the average."""
        self._forget_if_replaced(model)
        self._left_as = {}
        try:
            yield
        finally:
            self._left_as = _sample(model) if self.means else {}

    def _forget_if_replaced(self, model: nn.Module) -> None:
        if old := self._left_as:
            new = _sample(model)
            if list(old) != list(new) or not all(map(torch.equal, old.values(), new.values())):
                self.forget()


def _wide(tensor: Tensor) -> Tensor:
    # In 16 bits, a thousandth of a step would be rounded away.
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def _sample(model: nn.Module) -> ModelTensors:
    """Copy enough of each parameter to tell later that other weights were loaded."""
    with in_train_mode(model):
        return {
            key: tensor.detach().flatten()[:: tensor.numel() // 64 + 1].to("cpu", copy=True)
            for key, tensor in _weights(model).items()
            if isinstance(tensor, nn.Parameter)
        }


def _weights(model: nn.Module) -> ModelTensors:
    keys = {}  # By tensor, since layers may share one.
    for module in model.modules():
        statistics = [item for item in module.named_buffers(recurse=False) if "running" in item[0]]
        for name, tensor in [*module.named_parameters(recurse=False), *statistics]:
            has_mean = tensor.is_floating_point() or tensor.is_complex()
            if has_mean and not nn.parameter.is_lazy(tensor):
                keys[tensor] = module, name, tensor.shape
    return {key: tensor for tensor, key in keys.items()}

"""An exponential moving average of a model's weights."""

import contextlib
import numbers
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from deepml.training.modes import awake

# By module, name and shape, so that a layer that is pruned or replaced counts as a new one.
ModelTensors = dict[tuple[nn.Module, str, torch.Size], Tensor]


class MovingAverage:
    """Of the parameters and BatchNorm's statistics. Without a decay, it does nothing.

    It is used by putting it into the model for a while, so that a compiled model, a hook and a
    `predict` that holds the model itself all see it.
    """

    def __init__(self, decay: Any) -> None:
        if decay is not None and not (isinstance(decay, numbers.Real) and 0 <= float(decay) < 1):
            raise ValueError(f"ema_decay must be from 0 to below 1, such as 0.999, got {decay!r}.")
        self.decay = decay
        self.means: ModelTensors = {}
        self._left_as: ModelTensors = {}

    def forget(self) -> None:
        self.means, self._left_as = {}, {}

    def update(self, model: nn.Module, skipped: Container[int] = ()) -> None:
        """A tensor's first update is a copy. `skipped` is what `not_yet_averaged` gave."""
        if self.decay is None:
            return
        means, earlier, now = {}, [], []
        for index, (key, tensor) in enumerate(_weights(model).items()):
            # In 16 bits, a thousandth of a step would be rounded away.
            wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
            if key in self.means:
                means[key] = self.means[key].to(wide)
                earlier.append(means[key])
                now.append(wide)
            elif index not in skipped:
                means[key] = wide.clone()
        if now:
            get_ema_multi_avg_fn(float(self.decay))(earlier, now, None)
        self.means = means

    def not_yet_averaged(self, model: nn.Module) -> list[int]:
        return [index for index, key in enumerate(_weights(model)) if key not in self.means]

    @contextlib.contextmanager
    def in_model(self, model: nn.Module) -> Iterator[None]:
        self._forget_if_replaced(model)
        trained: ModelTensors = {}
        try:
            if self.means:
                with awake(model), torch.no_grad():
                    for key, live in _weights(model).items():
                        trained[key], mean = live.clone(), self.means.get(key, live).to(live.device)
                        # The mean of two infinities, as in a mask, comes out as NaN.
                        live.copy_(mean.where(mean.isfinite(), live))
            yield
        finally:
            if trained:
                with awake(model), torch.no_grad():
                    for key, live in _weights(model).items():
                        live.copy_(trained.get(key, live))

    @contextlib.contextmanager
    def training(self, model: nn.Module) -> Iterator[None]:
        """Weights that change outside of this, as by loading best.pt, replace the average."""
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


def _sample(model: nn.Module) -> ModelTensors:
    """Enough of each parameter to tell that other weights were loaded."""
    with awake(model):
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

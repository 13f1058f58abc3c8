"""From a loader's batch to its checked predictions, loss and logs."""

import contextlib
import copy
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from deepml._batch.devices import moved
from deepml._batch.losses import Weight
from deepml._batch.samples import SampleInfo, count_samples
from deepml._batch.tensors import as_tensor
from deepml._batch.upsampled import resized
from deepml.training.loss import Loss
from deepml.training.modes import put_back
from deepml.training.output import Output
from deepml.training.sharding import length

Predict = Callable[[Any, Any], tuple[Any, Any] | Output]


class Step(NamedTuple):
    """A checked `Output`, with its loss and that loss's weight."""

    output: Output
    samples: int
    info: SampleInfo
    loss: Tensor | None
    weight: Weight
    is_sum: bool  # Whether the loss is a sum, and so is not divided by its weight yet.
    logs: dict[str, Tensor]


class Forward(nn.Module):
    """Turns a batch into a `Step`.

    DDP wraps this and not the model, so `predict` gets the model as the user knows it, and a
    criterion's own parameters stay in step too.
    """

    def __init__(
        self,
        model: nn.Module,
        predict: Predict,
        loss: Loss | None,
        device: torch.device,
        narrow: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.model, self.criterion = model, loss.criterion if loss else None
        self._predict, self._loss, self._device, self._narrow = predict, loss, device, narrow

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        with put_back(self), torch.no_grad():
            self.eval()
            yield

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        if self._narrow is None:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self._narrow)

    def forward(self, batch: Any, drawn: int | None = None) -> Step:
        """Predict and check a batch. `drawn` is how many samples the loader took for it."""
        with self.precision():
            output = self._output(batch)
            inputs = self._inputs(batch)
            return self.step(output, count_samples(output.preds, output.target, inputs, drawn))

    def preds(self, batch: Any, drawn: int | None, listed: bool | None) -> Tensor | list[Any]:
        """Return the predictions alone, with a row or an item for each sample."""
        batch = _with_target(batch, drawn, listed) if self._predict is predict_pair else batch
        with self.precision():
            output = self._output(batch)
        preds = resized(output.preds, output.target)
        if isinstance(preds, Tensor | np.ndarray) and preds.ndim:
            return preds if isinstance(preds, Tensor) else as_tensor(preds, "preds")
        samples = count_samples(preds, None, self._inputs(batch), drawn)
        if isinstance(preds, list | tuple) and len(preds) == samples and not _are_outputs(preds):
            return list(preds)
        raise TypeError(
            f"Predictions need a row or a list item for each sample, got a {type(preds).__name__}. "
            "Of several outputs, pick one: predict=lambda model, batch: (preds, None)."
        )

    def _output(self, batch: Any) -> Output:
        output = self._predict(self.model, to_device(batch, self._device))
        if isinstance(output, tuple | list) and len(output) == 2:
            return Output(*output)
        if not isinstance(output, Output):
            raise TypeError(
                "predict must return (preds, target) or a deepml.Output, got "
                f"{type(output).__name__}."
            )
        return output

    def _inputs(self, batch: Any) -> Any:
        """Return the model's inputs. With a user's own `predict`, they may be any field."""
        if self._predict is predict_pair:
            return batch[0]
        return dict(enumerate(batch)) if isinstance(batch, list | tuple) else batch

    def step(self, output: Output, samples: int) -> Step:
        info = SampleInfo.of(
            samples,
            ids=output.ids,
            groups=output.groups,
            spacing=output.spacing,
            sample_weight=output.sample_weight,
        )
        loss, is_sum = None, False
        weight: Weight = samples
        if output.loss is not None:
            loss = _number("loss", output.loss)
        elif self._loss:
            preds = resized(output.preds, output.target)
            (loss, weight), is_sum = self._loss(preds, output.target, samples), self._loss.is_sum
        if output.loss_weight is not None:
            weight = _loss_weight(output.loss_weight)
        return Step(output, samples, info, loss, weight, is_sum, _logs(output.logs))


def _are_outputs(preds: list[Any] | tuple[Any, ...]) -> bool:
    """Tell whether a tuple holds a model's several outputs, and not one item a sample."""
    return isinstance(preds, tuple) and all(
        isinstance(each, Tensor) and each.shape[:1] == (len(preds),) for each in preds
    )


def _number(name: str, value: Any) -> Tensor:
    if isinstance(value, numbers.Real):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"Output's {name} must be one number for the whole batch, got {got}.")
    return value.reshape(())


def _loss_weight(given: Any) -> float:
    # Reading it makes a GPU wait, but a weight of 0 has to be known before the backward pass.
    weight = float(_number("loss_weight", given).detach())
    if not 0 <= weight < math.inf:
        raise ValueError(f"Output's loss_weight must be finite and 0 or more, got {weight}.")
    return weight


def _logs(given: Any) -> dict[str, Tensor]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise TypeError(f"Output's logs must be a dict of names and numbers, got {given!r}.")
    return {key: _number(f"logs[{key!r}]", value).detach() for key, value in given.items()}


def to_device(value: Any, device: torch.device, widen: bool = False) -> Any:
    """Move whatever has a `to` method, inside any lists, tuples, dicts and dataclasses."""
    if isinstance(value, Tensor):
        is_narrow = widen and value.dtype in (torch.bfloat16, torch.float16)
        return moved(value, device).float() if is_narrow else moved(value, device)
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, dict) else {}
        mapping.update({key: to_device(item, device, widen) for key, item in value.items()})
        return mapping
    if isinstance(value, list | tuple):
        items = [to_device(item, device, widen) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            item = to_device(getattr(value, field.name), device, widen)
            object.__setattr__(value, field.name, item)
    return value


def predict_pair(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    is_sequence = isinstance(batch, list | tuple)
    if not is_sequence or len(batch) != 2:
        form = type(batch).__name__ + (f" of {len(batch)}" if is_sequence else "")
        raise TypeError(
            f"Expected a batch of (inputs, target), got a {form}. For other batches, give the "
            "Trainer predict=lambda model, batch: (preds, target)."
        )
    return model(batch[0]), batch[1]


def _with_target(batch: Any, drawn: int | None, listed: bool | None) -> Any:
    """Give a batch of inputs alone the target None. They may be a list of `drawn` samples."""
    if not isinstance(batch, list | tuple):
        return batch, None
    if listed is None:
        listed = len(batch) == drawn and (drawn > 2 or length(batch[0]) not in (drawn, None))
    if listed:
        return batch, None
    return (batch[0], None) if len(batch) == 1 else batch

"""A loader's batch: moving it, and running the model on it."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from deepml._batch.devices import moved
from deepml.training.output import Output
from deepml.training.sharding import length

Predict = Callable[[Any, Any], tuple[Any, Any] | Output]


def to_device(value: Any, device: torch.device) -> Any:
    """Move whatever has a `to` method, inside any lists, tuples, dicts and dataclasses."""
    if isinstance(value, Tensor):
        return moved(value, device)
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, dict) else {}
        mapping.update({key: to_device(item, device) for key, item in value.items()})
        return mapping
    if isinstance(value, list | tuple):
        items = [to_device(item, device) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, to_device(getattr(value, field.name), device))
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


def with_target(batch: Any, drawn: int | None, listed: bool | None) -> Any:
    """A batch of inputs alone gets the target None. They may be a list of `drawn` samples."""
    if not isinstance(batch, list | tuple):
        return batch, None
    if listed is None:
        listed = len(batch) == drawn and (drawn > 2 or length(batch[0]) not in (drawn, None))
    if listed:
        return batch, None
    return (batch[0], None) if len(batch) == 1 else batch

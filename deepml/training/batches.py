"""A loader's batch: moving it, running the model on it, and cutting off its padding."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Predict = Callable[[Any, Any], tuple[Any, Any]]


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to whatever has a `to` method, inside any lists, tuples and dicts."""
    if isinstance(value, Tensor) or hasattr(value, "to"):
        return change(value)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, dict) else {}
        changed.update({key: map_tensors(change, item) for key, item in value.items()})
        return changed
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


def to_device(batch: Any, device: torch.device) -> Any:
    def move(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.to(device, non_blocking=device.type == "cuda")
        return part.to(device)

    return map_tensors(move, batch)


def first_rows(value: Any, real: int, size: int) -> Any:
    """The part of a batch of `size` that belongs to its first `real` samples."""
    if isinstance(value, Mapping):
        return {key: first_rows(item, real, size) for key, item in value.items()}
    if isinstance(value, Tensor):
        if not value.ndim or len(value) % size:
            raise ValueError(
                f"To leave out a shard's padding, preds and target need the batch's {size} samples "
                f"in dimension 0, got the shape {tuple(value.shape)}."
            )
        return value[: len(value) // size * real]
    if isinstance(value, list | tuple):
        items = [first_rows(item, real, size) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


def predict_pair(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        form = type(batch).__name__ + (
            f" of {len(batch)}" if isinstance(batch, list | tuple) else ""
        )
        raise TypeError(
            f"Expected a batch of (inputs, target), got a {form}. For other batches, give the "
            "Trainer predict=lambda model, batch: (preds, target)."
        )
    return model(batch[0]), batch[1]

"""Batches that are lists with one item a sample: masks of unlike sizes, or records of objects."""

from collections.abc import Mapping
from typing import Any

from deepml._batch.tensors import as_tensor
from deepml._batch.upsampled import Upsampled

LISTS = list, tuple


def is_listed(preds: Any, target: Any) -> bool:
    """Lists of numbers or of equal rows are tensors, as NumPy reads them."""
    if not (isinstance(target, LISTS) and isinstance(preds, (*LISTS, Upsampled))):
        return False
    return isinstance(preds, Upsampled) or _holds_samples(preds) or _holds_samples(target)


def _holds_samples(items: Any) -> bool:
    if not items:
        return False
    if isinstance(items[0], Mapping | Upsampled) or getattr(items[0], "ndim", 0) > 1:
        return True
    return bool(_shape(items[0])) and len(set(map(_shape, items))) > 1


def _shape(item: Any) -> tuple[int, ...]:
    if isinstance(item, LISTS):
        return len(item), *(_shape(item[0]) if item else ())
    return tuple(getattr(item, "shape", ()))


def items_of(preds: Any, target: Any) -> list[Any]:
    """The predictions, one for each target."""
    if isinstance(preds, Upsampled):
        preds = [Upsampled(one[None], preds.align_corners) for one in preds.logits]
    if len(preds) != len(target):
        raise ValueError(
            f"A list has one item a sample, but preds has {len(preds)} and target {len(target)}."
        )
    return list(preds)


def as_batch(item: Any, name: str) -> Any:
    """One sample with a batch dimension, which an `Upsampled` has already."""
    return item if isinstance(item, Upsampled) else as_tensor(item, name)[None]

"""Detects whether a user's `collate_fn` reorders a batch's samples, or keeps them as a list."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

# One field of the samples, such as the label, with a mark for each sample.
Marks = list[Any]


class Watched:
    """Wraps a `collate_fn` to return (batch, whether it is reordered, whether it is a list)."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> tuple[Any, bool, bool]:
        if not isinstance(samples, list):  # A data set's __getitems__ may give anything.
            return self._collate(samples), False, False
        # Read first, because a collate_fn may change its samples.
        marks = [[_mark(field) for field in _fields(sample)] for sample in samples]
        before = [list(column) for column in zip(*marks, strict=False)]
        batch = self._collate(samples)
        listed = isinstance(batch, list | tuple) and [*map(id, batch)] == [*map(id, samples)]
        return batch, _reordered(before, list(_columns(batch, len(marks)))), listed


def _reordered(before: list[Marks], after: list[Marks]) -> bool:
    """Tell whether rows changed places, by the most distinctive field that was kept."""
    verdicts = [
        (len(set(old)), old == new)
        for old in before
        for new in after
        if sorted(map(repr, old)) == sorted(map(repr, new))
    ]
    return bool(verdicts) and not max(verdicts)[1]


def _items(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return list(value) if isinstance(value, list | tuple) else None


def _fields(sample: Any) -> list[Any]:
    return _items(sample) or [sample]


def _columns(batch: Any, rows: int) -> Iterator[Marks]:
    for field in [batch, *_fields(batch)]:
        is_array = isinstance(field, Tensor | np.ndarray) and field.ndim > 0
        if (is_array or isinstance(field, list | tuple)) and len(field) == rows:
            yield [_mark(row) for row in field]


def _mark(value: Any) -> Any:
    """Identify a value by its text or first number, which stacking and padding preserve."""
    if isinstance(value, Tensor | np.ndarray):
        readable = 0 not in value.shape and not getattr(value, "is_nested", False)
        return _mark(value[(0,) * value.ndim].item()) if readable else None
    if isinstance(value, numbers.Real):
        return f"{float(value):.5g}"  # As text, NaN equals itself and float32 equals float64.
    if isinstance(value, str):
        return value
    items = _items(value)
    return _mark(items[0]) if items else None

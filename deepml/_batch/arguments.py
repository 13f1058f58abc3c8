"""Checks of single arguments."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

# What to use in place of torchmetrics' arguments. Each is formatted with the given value.
_INSTEAD = {
    "task": (
        'leave it out. num_classes gives the task: 1, the default, is "binary", and more are '
        '"multiclass", or "multilabel" with is_multiclass=False. Mind that task= makes '
        'average="micro" the default of most torchmetrics classes, while ours is "macro"'
    ),
    "num_labels": "write num_classes={0}, is_multiclass=False",
    "top_k": "write TopKAccuracy(k={0}) for an accuracy, and leave out a top_k of 1",
    "thresholds": (
        "leave it out for the exact value, or write bins=16_384 and from_logits=True or False to "
        "bound the memory. A single cut is threshold="
    ),
    "validate_args": "leave it out. The checks are part of the counting",
    "multidim_average": "leave it out, or write per_image=True for a mean over samples",
}


def refuse_stock_arguments(metric: str, given: Mapping[str, Any]) -> None:
    fixes = [
        f"For {name}, {fix.format(given[name])}." for name, fix in _INSTEAD.items() if name in given
    ]
    if fixes:
        raise ValueError(
            f"{metric} got arguments of torchmetrics' classes. {' '.join(fixes)} Or keep the "
            "torchmetrics metric, and pass it to deepml.convert."
        )


def positive_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}.")
    return operator.index(value)


def positive_float(name: str, value: Any) -> float:
    if not hasattr(value, "__float__") or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}.")
    return float(value)


def at_least_zero(name: str, value: Any) -> float:
    if not hasattr(value, "__float__") or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number of 0 or more, got {value!r}.")
    return float(value)


def one_of(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def as_list(value: Any) -> list[Any]:
    """Convert one value, or several in any container, to a list of Python values."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        return [value]
    return [item.item() if isinstance(item, Tensor | np.generic) else item for item in value]


def number(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise ValueError(f"{name} must be a number or NaN, got {value!r}.")
    return float(value)


def shares(name: str, value: Any) -> tuple[float, ...]:
    """Check one or more numbers in (0, 1], and return them in ascending order."""
    values = as_list(value)
    if not values or not all(hasattr(each, "__float__") and 0 < each <= 1 for each in values):
        raise ValueError(f"{name} must be one or more numbers above 0 and up to 1, got {value!r}.")
    return tuple(sorted(set(map(float, values))))

"""Labels that are given by their classes' names."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_MOST_NAMES_SHOWN = 20


def as_names(labels: Any) -> NDArray[Any] | None:
    """None unless they hold strings."""
    if not (isinstance(labels, Tensor) or np.ma.is_masked(labels)):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # `as_tensor` tells why.
            array = np.asarray(labels)
            if array.dtype.kind in "OTU" and any(isinstance(item, str) for item in array.flat):
                return array
    return None


def numbered(labels: Any, side: str, class_names: Sequence[str], voids: Sequence[int]) -> Any:
    """Names become their classes' numbers. Anything else stays as it is."""
    if (names := as_names(labels)) is None:
        return labels
    numbers = {str(void): void for void in voids} | {n: at for at, n in enumerate(class_names)}
    given = list(map(str, names.flat))
    for name in dict.fromkeys(given):
        if name not in numbers:
            known = ", ".join(map(repr, class_names[:_MOST_NAMES_SHOWN]))
            more = ", ..." if len(class_names) > _MOST_NAMES_SHOWN else ""
            raise ValueError(
                f"{side} holds the label {name!r}, but the class_names are {known}{more}. Give "
                "the report the name of every class, spelled as in the labels."
            )
        if class_names.count(name) > 1:
            raise ValueError(f"Several classes are named {name!r}. Give {side} as numbers.")
    return np.array([numbers[name] for name in given]).reshape(names.shape)

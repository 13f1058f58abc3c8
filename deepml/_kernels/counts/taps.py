"""Linear resizing along one axis: which two inputs each output mixes, by `F.interpolate`'s rule."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray


class Taps(NamedTuple):
    """An output is `(1 - share) * inputs[low] + share * inputs[high]`."""

    low: NDArray[np.int64]
    high: NDArray[np.int64]
    share: NDArray[Any]


def taps(inputs: int, outputs: int, align_corners: bool, dtype: torch.dtype) -> Taps:
    """It rounds where torch does, because the place of a far pixel has few digits to spare."""
    real, index = np.float64 if dtype == torch.float64 else np.float32, np.arange(outputs)
    if inputs == outputs:
        return Taps(index, index, np.zeros(outputs, real))
    if align_corners:
        place = float(real((inputs - 1) / max(1, outputs - 1))) * index
    else:
        place = np.maximum(float(real(inputs / outputs)) * (index + 0.5) - 0.5, 0)
    place = place.astype(real)
    low = np.minimum(place.astype(np.int64), inputs - 1)
    return Taps(low, np.minimum(low + 1, inputs - 1), np.minimum(place - low, 1).astype(real))

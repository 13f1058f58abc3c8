"""Linear resizing along one axis: which two inputs each output mixes, by `F.interpolate`'s rule."""

from typing import NamedTuple

import torch
from torch import Tensor

_CPU = torch.device("cpu")


class Taps(NamedTuple):
    """An output is `(1 - share) * inputs[low] + share * inputs[high]`."""

    low: Tensor
    high: Tensor
    share: Tensor


def scale(inputs: int, outputs: int, align_corners: bool, dtype: torch.dtype) -> float:
    """Return the inputs an output, rounded where torch rounds: a far pixel has few spare digits."""
    exact = (inputs - 1) / max(1, outputs - 1) if align_corners else inputs / outputs
    return torch.tensor(exact, dtype=dtype, device="cpu").item()


def taps(
    inputs: int, outputs: int, align_corners: bool, dtype: torch.dtype, device: torch.device = _CPU
) -> Taps:
    """Return the taps of each output, with shares in float32 or float64."""
    index = torch.arange(outputs, device=device)
    if inputs == outputs:
        return Taps(index, index, torch.zeros_like(index, dtype=dtype))
    step, centre = scale(inputs, outputs, align_corners, dtype), 0 if align_corners else 0.5
    place = (step * (index.double() + centre) - centre).clamp(min=0).to(dtype)
    low = place.long().clamp(max=inputs - 1)
    return Taps(low, (low + 1).clamp(max=inputs - 1), (place - low).clamp(max=1))

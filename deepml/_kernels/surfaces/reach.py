"""A bound on the distances of one plane's elements, which rules out most of the other surface."""

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks.words import highest_bit, lowest_bit
from deepml._kernels.surfaces.envelopes import square

_TRIED_FOR_REACH = 256

Span = tuple[int, int]  # The first and the last place.


@jit.part
def extent(at: Array, wanted: Array, first: int, row: int, plane: int) -> tuple[Span, Span]:
    """Along y and x, of the wanted elements in the plane that starts at the word `first`."""
    y_low = y_high = at[first] % plane // row
    x_low, x_high, index = 64 * row, 0, first
    while index < len(at) and at[index] // plane == at[first] // plane:
        if wanted[index]:
            y_high, x_word = divmod(at[index] % plane, row)
            x_low = min(x_low, 64 * x_word + lowest_bit(wanted[index]))
            x_high = max(x_high, 64 * x_word + highest_bit(wanted[index]))
        index += 1
    return (y_low, y_high), (x_low, x_high)


@jit.part
def reach_of(
    at: Array,
    bits: Array,
    z: int,
    ys: Span,
    xs: Span,
    row: int,
    plane: int,
    spacing: tuple[float, float, float],
) -> float:
    """A squared distance within which every place of a box has an element of this surface."""
    reach = np.inf
    for index in range(0, len(at), 1 + len(at) // _TRIED_FOR_REACH):
        own_z, within = divmod(at[index], plane)
        y, x_word = divmod(within, row)
        x = 64 * x_word + lowest_bit(bits[index])
        squared = square(own_z - z, spacing[0]) + square(max(y - ys[0], ys[1] - y), spacing[1])
        reach = min(reach, squared + square(max(x - xs[0], xs[1] - x), spacing[2]))
    return reach * 1.000001  # So that rounding cannot rule out that very element.


@jit.part
def gap(place: int, span: Span) -> int:
    return max(0, span[0] - place, place - span[1])

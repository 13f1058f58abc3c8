"""The lower envelope of parabolas along an axis, as rows of (place, height) in ascending order.

A parabola is the squared distance to a point that lies `height` (squared) off the axis at `place`.
"""

from deepml._kernels import jit
from deepml._kernels.jit import Array


@jit.part
def square(steps: float, spacing: float) -> float:
    length = steps * spacing
    return length * length


@jit.part
def append(envelope: Array, start: int, end: int, place: int, height: float, spacing: float) -> int:
    """Append a parabola (place, height), dropping those that it hides. Returns the new end."""
    while end - start >= 2:
        before, after = envelope[end - 1, 0] - envelope[end - 2, 0], place - envelope[end - 1, 0]
        rise, next_rise = envelope[end - 1, 1] - envelope[end - 2, 1], height - envelope[end - 1, 1]
        bend = spacing * spacing * before * after * (before + after)
        if next_rise * before + bend > rise * after:
            break
        end -= 1
    envelope[end, 0], envelope[end, 1] = place, height
    return end + 1


@jit.part
def lowest(envelope: Array, cursor: int, end: int, at: int, spacing: float) -> tuple[int, float]:
    """The parabola from `cursor` on that is lowest at a place, and its value there."""
    best = value = envelope[cursor, 1] + square(envelope[cursor, 0] - at, spacing)
    # With a `break`, numba would count references to the array in every call.
    while value <= best and cursor < end:
        best, cursor = value, cursor + 1
        ahead = min(cursor, end - 1)
        value = envelope[ahead, 1] + square(envelope[ahead, 0] - at, spacing)
    return cursor - 1, best

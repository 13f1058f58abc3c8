"""Which values of several label maps lie on each other, and on how many pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Speckle has a run for each pixel, so pieces bound the memory.
_PIXELS_AT_ONCE = 2**20


def overlaps(maps: Sequence[Array]) -> tuple[list[Array], Array]:
    """Each combination that occurs: its value in each map, and its pixels. Maps have one shape."""
    if all(each.flags.f_contiguous for each in maps):
        maps = [each.T for each in maps]
    flat = [each.reshape(-1) for each in maps]
    pieces = [
        _of_runs([each[start : start + _PIXELS_AT_ONCE] for each in flat])
        for start in range(0, max(1, len(flat[0])), _PIXELS_AT_ONCE)
    ]
    values, pixels = zip(*pieces, strict=True)
    return pooled([np.concatenate(parts) for parts in zip(*values, strict=True)], np.hstack(pixels))


def _of_runs(maps: list[Array]) -> tuple[list[Array], Array]:
    """Only the places where some map changes are sorted, and they are few."""
    starts = _run_starts(maps)
    return pooled([each[starts] for each in maps], np.diff(starts, append=len(maps[0])))


def _run_starts(maps: Sequence[Array]) -> Array:
    changes = np.zeros(len(maps[0]), bool)
    changes[:1] = True
    for each in maps:
        changes[1:] |= each[1:] != each[:-1]
    return np.flatnonzero(changes)


def pooled(values: Sequence[Array], pixels: Array) -> tuple[list[Array], Array]:
    """Each combination once, in ascending order."""
    order = np.lexsort(values[::-1])
    values = [each[order] for each in values]
    starts = _run_starts(values)
    return [each[starts] for each in values], np.add.reduceat(pixels[order], starts)


def sizes(values: Array, pixels: Array) -> tuple[Array, Array]:
    """For each combination: its value's place among the map's values, and that value's pixels."""
    place = np.unique(values, return_inverse=True)[1]
    return place, np.bincount(place, pixels)[place]

"""A percentile of the Hausdorff distance between one large surface and each of many small ones.

Few of the large surface's elements lie near its percentile. So they are gathered once into cubes,
and a cube is opened only if the distance of its centre leaves open on which side it lies.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deepml._kernels.jit import Array
from deepml._kernels.masks import ONE, Grid, Mask
from deepml._kernels.surfaces import ROUNDING, Directed, search
from deepml._kernels.surfaces.elements import Surface, mixed_corners

_SIDES = 4, 16


class _Cubes(NamedTuple):
    """A place is `64 * word + bit`. The smallest cubes are the elements themselves."""

    places: Array
    weights: Array
    radius: float = 0.0
    # Cube n holds the smaller ones `inner[bounds[n] : bounds[n + 1]]`.
    inner: Array = np.arange(0)
    bounds: Array = np.arange(0)

    @classmethod
    def of(cls, surface: Surface) -> "_Cubes":
        marks = np.unpackbits(surface.bits.view(np.uint8), bitorder="little").view(bool)
        found = np.flatnonzero(marks)
        places = 64 * surface.at[found >> 6] + (found & 63)
        return cls(places, surface.areas[surface.codes[: len(places)]])

    def gathered(self, side: int, grid: Grid) -> "_Cubes":
        centres, rest = np.zeros_like(self.places), self.places
        for step in (64 * grid.plane, 64 * grid.row, 1):
            along, rest = np.divmod(rest, step)
            centres += step * np.minimum(along // side * side + side // 2, along.max())
        inner = centres.argsort(kind="stable")
        centres = centres[inner]
        starts = np.flatnonzero(np.diff(centres, prepend=-1))
        weights = np.add.reduceat(self.weights[inner], starts)
        radius = side / 2 * math.hypot(*grid.spacing)
        return _Cubes(centres[starts], weights, radius, inner, np.append(starts, len(inner)))

    def opened(self, chosen: Array) -> Array:
        starts, counts = self.bounds[chosen], self.bounds[chosen + 1] - self.bounds[chosen]
        offsets = (starts - counts.cumsum() + counts).repeat(counts)
        return self.inner[offsets + np.arange(len(offsets))]


def hausdorff(large: Mask, small: Sequence[Mask], grid: Grid, share: float) -> list[float]:
    """By the convention "deepmind"."""
    surface, others = mixed_corners(large, grid), [mixed_corners(mask, grid) for mask in small]
    levels = [_Cubes.of(surface)]
    for side in _SIDES:
        levels.append(levels[-1].gathered(side, grid))
    elements = list(map(_Cubes.of, others))
    back = _distances(np.concatenate([each.places for each in elements]), surface, grid)
    backs = np.split(back, np.cumsum([len(each.places) for each in elements[:-1]], dtype=int))
    return [
        max(_reaching(levels, other, grid, share), Directed.of(own, weights).first_reaching(share))
        for other, own, (_, weights, *_) in zip(others, backs, elements, strict=True)
    ]


def _reaching(levels: list[_Cubes], other: Surface, grid: Grid, share: float) -> float:
    chosen = np.arange(len(levels[-1].places))
    wanted = share * (1 - ROUNDING) * levels[-1].weights.sum()
    for cubes in reversed(levels):
        distances, weights = _distances(cubes.places[chosen], other, grid), cubes.weights[chosen]
        found = Directed.of(distances, weights).at_weight(wanted)
        if cubes.radius:
            # An element may be a radius off its centre, and the percentile a radius off this one.
            nearer, further = (sign * (distances - found) > 2 * cubes.radius for sign in (-1, 1))
            wanted -= weights[nearer].sum()
            chosen = cubes.opened(chosen[~(nearer | further)])
    return found


def _distances(places: Array, other: Surface, grid: Grid) -> Array:
    order = places.argsort()
    at, bits = places[order] >> 6, ONE << (places[order] & 63).astype(np.uint64)
    points = Surface(at, bits, np.zeros_like(at), np.zeros(1, np.uint8), np.ones(1))
    ascending, unused, distances = np.empty((3, len(places)))
    search.measure_far(points, bits, other, grid, ascending, unused)
    distances[order] = ascending
    return distances

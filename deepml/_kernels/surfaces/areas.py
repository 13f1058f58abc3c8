"""The marching-cubes area of the surface within a cube of 2x2x2 voxels.

Bit `4 z + 2 y + x` of a cube's code says whether its voxel (z, y, x) is in the mask. The voxels'
centres are the cube's corners, and the surface cuts each edge whose ends differ at its midpoint.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from deepml._kernels.jit import Array

Point = tuple[float, ...]

_CORNERS = list(itertools.product((0, 1), repeat=3))
_MOST_TRIANGLES = 4
# Each face's corners, in order around it.
_FACES = [
    [(*pair[:axis], side, *pair[axis:]) for pair in ((0, 0), (0, 1), (1, 1), (1, 0))]
    for axis in range(3)
    for side in (0, 1)
]


@functools.lru_cache(maxsize=64)
def areas(spacing: tuple[float, ...]) -> Array:
    """The area for each of the 256 codes."""
    z, y, x = spacing
    return np.linalg.norm(_normals() * (y * x, z * x, z * y), axis=-1).sum(-1)


@functools.cache
def _normals() -> Array:
    """(code, triangle, axis), each as long as its triangle is large in the unit cube."""
    normals = np.zeros((256, _MOST_TRIANGLES, 3))
    for code in range(1, 255):
        inside = {corner for bit, corner in enumerate(_CORNERS) if code >> bit & 1}
        minority = inside if len(inside) <= 4 else set(_CORNERS) - inside
        found = [normal for loop in _loops(minority) for normal in _largest_triangulation(loop)]
        normals[code, : len(found)] = found
    return normals


def _loops(cut_off: set[tuple[int, ...]]) -> Iterator[tuple[Point, ...]]:
    """The closed lines along which the surface meets the cube's faces."""
    cuts = [cut for face in _FACES for cut in _cuts(face, cut_off)]
    while cuts:
        loop = list(cuts.pop())
        while loop[-1] != loop[0]:
            cut = next(cut for cut in cuts if loop[-1] in cut)
            cuts.remove(cut)
            loop.append(cut[0] if cut[1] == loop[-1] else cut[1])
        yield tuple(loop[1:])


def _cuts(face: list[tuple[int, ...]], cut_off: set[tuple[int, ...]]) -> list[tuple[Point, Point]]:
    """A line across the face around each stretch of corners that are cut off."""
    start = next((place for place, corner in enumerate(face) if corner not in cut_off), 0)
    walk = face[start:] + face[: start + 1]
    crossings = [
        tuple((a + b) / 2 for a, b in zip(*edge, strict=True))
        for edge in itertools.pairwise(walk)
        if (edge[0] in cut_off) != (edge[1] in cut_off)
    ]
    return list(zip(crossings[::2], crossings[1::2], strict=True))


def _largest_triangulation(loop: tuple[Point, ...]) -> list[Point]:
    """Its triangles' normals. Some triangle joins the loop's two ends, and leaves two loops."""
    if len(loop) < 3:
        return []
    choices = (
        [
            _normal(loop[0], loop[apex], loop[-1]),
            *_largest_triangulation(loop[: apex + 1]),
            *_largest_triangulation(loop[apex:]),
        ]
        for apex in range(1, len(loop) - 1)
    )
    return max(choices, key=lambda normals: sum(math.hypot(*normal) for normal in normals))


def _normal(a: Point, b: Point, c: Point) -> Point:
    u, v = [b[i] - a[i] for i in range(3)], [c[i] - a[i] for i in range(3)]
    return tuple((u[i] * v[j] - u[j] * v[i]) / 2 for i, j in ((1, 2), (2, 0), (0, 1)))

"""The two definitions of a mask's surface. Outside the image is background for both."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks import ALL, LAST, NONE, ONE, Grid, Mask, count_bits, lowest_bit

_END = 2**62


class Surface(NamedTuple):
    """A surface's elements, laid out as a `Mask` is. An element weighs `areas[its code]`."""

    at: Array
    bits: Array
    firsts: Array  # For each word, where its elements start among the codes.
    codes: Array
    areas: Array


def mixed_corners(mask: Mask, grid: Grid) -> Surface:
    """Find the corners with voxels of both kinds around them. A voxel stands for its first one."""
    steps = np.array([grid.plane + grid.y_step, grid.plane, grid.y_step, 0])
    # Eight times the words is the worst case. So much memory is slow to get, and seldom needed.
    for room in (3 * len(mask.at) // 2 + 256, 8 * len(mask.at)):
        at, firsts = np.empty((2, room), np.int64)
        bits, codes = np.empty(room, np.uint64), np.empty(64 * room, np.uint8)
        if (count := _find_corners(*mask, steps, at, bits, firsts, codes)) >= 0:
            break
    return Surface(at[:count], bits[:count], firsts[:count], codes, cube_areas(grid.spacing))


def outer_voxels(mask: Mask, grid: Grid) -> Surface:
    """Find the mask's voxels that share a face with the background."""
    steps = np.array([-grid.plane, -grid.y_step, grid.y_step, grid.plane])
    at, bits = np.empty_like(mask.at), np.empty_like(mask.bits)
    count = _find_outer(*mask, steps, at, bits)
    # All weigh 1, so every word can have the same codes.
    codes = np.zeros(count, np.int64), np.zeros(64, np.uint8)
    return Surface(at[:count], bits[:count], *codes, np.ones(1))


@jit.part
def place_in(word: np.uint64, pending: np.uint64) -> int:
    """Count the elements of a word that come before the lowest one of `pending`."""
    return count_bits(word & ~pending & (pending - ONE))


@jit.loop
def _find_corners(
    mask_at: Array,
    mask_bits: Array,
    steps: Array,
    at: Array,
    bits: Array,
    firsts: Array,
    codes: Array,
) -> int:
    """Fill in the mixed corners, and return their number of words, or -1 if they lack room.

    Four rows of voxels meet at a row of corners, so four cursors walk the mask together.
    """
    cube = np.zeros(8, np.uint64)  # The mask at the 8 voxels around each of a word's corners.
    cursors, carries = np.zeros(4, np.int64), np.zeros(4, np.uint64)
    count, elements, word = 0, 0, mask_at[0]
    while word < _END:
        some, every, following = NONE, ALL, _END
        for row in range(4):
            cursor, after = cursors[row], NONE
            if cursor < len(mask_at) and mask_at[cursor] + steps[row] == word:
                after = mask_bits[cursor]
                cursors[row] = cursor = cursor + 1
            if cursor < len(mask_at):
                following = min(following, mask_at[cursor] + steps[row])
            before = after << ONE | carries[row]
            carries[row] = after >> LAST
            if carries[row]:
                following = word + 1
            cube[2 * row], cube[2 * row + 1] = before, after
            some |= before | after
            every &= before & after
        mixed = some & ~every
        if mixed:
            if count == len(at):
                return -1
            at[count], bits[count], firsts[count] = word, mixed, elements
            count += 1
        while mixed:
            bit, code = np.uint64(lowest_bit(mixed)), NONE
            for voxel in range(8):
                code |= (cube[voxel] >> bit & ONE) << np.uint64(voxel)
            codes[elements] = code
            elements += 1
            mixed &= mixed - ONE
        word = following
    return count


@jit.loop
def _find_outer(mask_at: Array, mask_bits: Array, steps: Array, at: Array, bits: Array) -> int:
    """Fill in the outer voxels, with a cursor for each of the four rows beside a word's own."""
    cursors = np.zeros(4, np.int64)
    count, last = 0, len(mask_at) - 1
    for index in range(len(mask_at)):
        word, own = mask_at[index], mask_bits[index]
        left, right = own << ONE, own >> ONE
        if index > 0 and mask_at[index - 1] == word - 1:
            left |= mask_bits[index - 1] >> LAST
        if index < last and mask_at[index + 1] == word + 1:
            right |= mask_bits[index + 1] << LAST
        inner = own & left & right
        for row in range(4):
            cursor = cursors[row]
            while cursor < last and mask_at[cursor] < word + steps[row]:
                cursor += 1
            cursors[row] = cursor
            inner &= mask_bits[cursor] if mask_at[cursor] == word + steps[row] else NONE
        at[count], bits[count] = word, own & ~inner
        count += own != inner
    return count


# The marching-cubes area of the surface within a cube of 2x2x2 voxels.
#
# Bit `4 z + 2 y + x` of a cube's code says whether its voxel (z, y, x) is in the mask. The voxels'
# centres are the cube's corners, and the surface cuts each edge whose ends differ at its midpoint.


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
def cube_areas(spacing: tuple[float, ...]) -> Array:
    """Return the surface area for each of the 256 codes."""
    z, y, x = spacing
    return np.linalg.norm(_normals() * (y * x, z * x, z * y), axis=-1).sum(-1)


@functools.cache
def _normals() -> Array:
    """Return the normals (code, triangle, axis), each as long as its triangle's area."""
    normals = np.zeros((256, _MOST_TRIANGLES, 3))
    for code in range(1, 255):
        inside = {corner for bit, corner in enumerate(_CORNERS) if code >> bit & 1}
        minority = inside if len(inside) <= 4 else set(_CORNERS) - inside
        of_code = [normal for loop in _loops(minority) for normal in _largest_triangulation(loop)]
        normals[code, : len(of_code)] = of_code
    return normals


def _loops(cut_off: set[tuple[int, ...]]) -> Iterator[tuple[Point, ...]]:
    """Yield the closed lines along which the surface meets the cube's faces."""
    cuts = [cut for face in _FACES for cut in _cuts(face, cut_off)]
    while cuts:
        loop = list(cuts.pop())
        while loop[-1] != loop[0]:
            cut = next(cut for cut in cuts if loop[-1] in cut)
            cuts.remove(cut)
            loop.append(cut[0] if cut[1] == loop[-1] else cut[1])
        yield tuple(loop[1:])


def _cuts(face: list[tuple[int, ...]], cut_off: set[tuple[int, ...]]) -> list[tuple[Point, Point]]:
    """List a line across the face around each stretch of corners that are cut off."""
    start = next((place for place, corner in enumerate(face) if corner not in cut_off), 0)
    walk = face[start:] + face[: start + 1]
    crossings = [
        tuple((a + b) / 2 for a, b in zip(*edge, strict=True))
        for edge in itertools.pairwise(walk)
        if (edge[0] in cut_off) != (edge[1] in cut_off)
    ]
    return list(zip(crossings[::2], crossings[1::2], strict=True))


def _largest_triangulation(loop: tuple[Point, ...]) -> list[Point]:
    """Return the triangles' normals for the triangulation of a loop that has the most area."""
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

"""The two definitions of a mask's surface. Outside the image is background for both."""

from typing import NamedTuple

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks.grid import Grid
from deepml._kernels.masks.mask import Mask
from deepml._kernels.masks.words import ALL, LAST, NONE, ONE, count_bits, lowest_bit
from deepml._kernels.surfaces.areas import areas

_END = 2**62


class Surface(NamedTuple):
    """Its elements, laid out as a `Mask` is. An element weighs `areas[its code]`."""

    at: Array
    bits: Array
    firsts: Array  # For each word, where its elements start among the codes.
    codes: Array
    areas: Array


def mixed_corners(mask: Mask, grid: Grid) -> Surface:
    """The corners that have voxels of both kinds around them. A voxel stands for its first one."""
    steps = np.array([grid.plane + grid.y_step, grid.plane, grid.y_step, 0])
    # Eight times the words is the worst case. So much memory is slow to get, and seldom needed.
    for room in (3 * len(mask.at) // 2 + 256, 8 * len(mask.at)):
        at, firsts = np.empty((2, room), np.int64)
        bits, codes = np.empty(room, np.uint64), np.empty(64 * room, np.uint8)
        if (count := _find_corners(*mask, steps, at, bits, firsts, codes)) >= 0:
            break
    return Surface(at[:count], bits[:count], firsts[:count], codes, areas(grid.spacing))


def outer_voxels(mask: Mask, grid: Grid) -> Surface:
    """The mask's voxels that share a face with the background."""
    steps = np.array([-grid.plane, -grid.y_step, grid.y_step, grid.plane])
    at, bits = np.empty_like(mask.at), np.empty_like(mask.bits)
    count = _find_outer(*mask, steps, at, bits)
    # All weigh 1, so every word can have the same codes.
    codes = np.zeros(count, np.int64), np.zeros(64, np.uint8)
    return Surface(at[:count], bits[:count], *codes, np.ones(1))


@jit.part
def place_in(word: np.uint64, pending: np.uint64) -> int:
    """How many of a word's elements come before the lowest one of `pending`."""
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
    """The number of words, or -1 if they lack room.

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
    """A cursor follows each of the four rows that lie beside a word's own."""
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

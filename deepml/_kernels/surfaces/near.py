"""Finds the other surface close to an element, by trying offsets from the shortest up.

One try serves the 64 elements of a word. A fair prediction leaves few elements unanswered.
"""

import functools
from typing import NamedTuple

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks.grid import MARGIN, Grid
from deepml._kernels.masks.words import LAST, ONE, count_bits
from deepml._kernels.surfaces.elements import Surface, place_in

_MOST_OFFSETS = 400
# A surface that is this much larger than the other, as noise is, must lie mostly far from it.
_LOPSIDED = 8


class Near(NamedTuple):
    distances: Array  # Each offset's length.
    weights: Array  # That of all elements which it answered.
    left: Array  # For each of the surface's words, the bits of the unanswered elements.
    left_count: int


def search(surface: Surface, other: Surface, grid: Grid) -> Near:
    offsets, lengths, reach = _offsets(grid)
    if len(surface.at) > _LOPSIDED * len(other.at):
        offsets = offsets[:1]
    weights, left = np.zeros(len(offsets)), surface.bits.copy()
    count = _probe(*surface, other.at, other.bits, offsets, reach, weights, left)
    return Near(lengths, weights, left, count)


@functools.lru_cache(maxsize=64)
def _offsets(grid: Grid) -> tuple[Array, Array, int]:
    """The shortest offsets in bits, their lengths, and how many words away they can read."""
    steps = np.arange(-MARGIN, MARGIN + 1)
    moves = np.stack(np.meshgrid(steps, steps if grid.y_step else [0], steps)).reshape(3, -1).T
    # Adding the squares by size makes a length the same to the bit in any order of the axes.
    lengths = np.sqrt(np.sort(np.square(moves * grid.spacing)).sum(1))
    order = lengths.argsort(kind="stable")[:_MOST_OFFSETS]
    # Beyond this, an offset that the margin has no room for could be the shorter.
    limit = (MARGIN + 1) * min(grid.spacing if grid.y_step else grid.spacing[::2])
    order = order[lengths[order] <= limit]
    offsets = moves[order] @ (64 * grid.plane, 64 * grid.y_step, 1)
    return offsets, lengths[order], int(abs(offsets).max()) // 64 + 2


@jit.loop
def _probe(
    at: Array,
    bits: Array,
    firsts: Array,
    codes: Array,
    areas: Array,
    other_at: Array,
    other_bits: Array,
    offsets: Array,
    reach: int,
    weights: Array,
    left: Array,
) -> int:
    # Only words from `low` to `high` can find anything. For them, spell out the other surface.
    low, high = max(at[0], other_at[0] - reach), min(at[-1], other_at[-1] + reach)
    origin = low - reach
    dense = np.zeros(max(0, high + reach + 1 - origin), np.uint64)
    for index in range(len(other_at)):
        if 0 <= other_at[index] - origin < len(dense):
            dense[other_at[index] - origin] = other_bits[index]

    count = 0
    for index in range(len(at)):
        pending = bits[index]
        for tried in range(len(offsets) if low <= at[index] <= high else 0):
            word = np.uint64(at[index] - origin + (offsets[tried] >> 6))
            shift = np.uint64(offsets[tried] & 63)
            # Two shifts, because one by 64 is undefined.
            hits = pending & (dense[word] >> shift | dense[word + ONE] << ONE << (LAST - shift))
            if hits:
                pending ^= hits
                while hits:
                    weights[tried] += areas[codes[firsts[index] + place_in(bits[index], hits)]]
                    hits &= hits - ONE
                if not pending:
                    break
        left[index] = pending
        count += count_bits(pending)
    return count

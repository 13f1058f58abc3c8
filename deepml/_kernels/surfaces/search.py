"""Finds the other surface close to an element, by trying offsets from the shortest up.

One try serves the 64 elements of a word. A fair prediction leaves few elements unanswered.
"""

import functools
from typing import NamedTuple

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks import LAST, MARGIN, ONE, Grid, count_bits, highest_bit, lowest_bit
from deepml._kernels.surfaces.elements import Surface, place_in

_MOST_OFFSETS = 400
# A surface that is this much larger than the other, as noise is, must lie mostly far from it.
_LOPSIDED = 8


class Near(NamedTuple):
    distances: Array  # Each offset's length.
    weights: Array  # For each offset, the weight of the elements that it answered.
    left: Array  # For each of the surface's words, the bits of the unanswered elements.
    left_count: int


def search_near(surface: Surface, other: Surface, grid: Grid) -> Near:
    offsets, lengths, reach = _offsets(grid)
    if len(surface.at) > _LOPSIDED * len(other.at):
        offsets = offsets[:1]
    weights, left = np.zeros(len(offsets)), surface.bits.copy()
    count = _probe(*surface, other.at, other.bits, offsets, reach, weights, left)
    return Near(lengths, weights, left, count)


@functools.lru_cache(maxsize=64)
def _offsets(grid: Grid) -> tuple[Array, Array, int]:
    """Return the shortest offsets in bits, their lengths, and how many words away they read."""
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


# An exact distance transform, worked out only where there are elements to be measured.
#
# A squared distance is a sum over the axes, so it can be minimised one axis at a time:
#
# 1. For a plane z: the nearest element in each *column* (y, x) of the other surface.
# 2. For a row y of that plane: the nearest column in each *sheet* x.
# 3. For an element x of that row: the nearest sheet.
#
# In steps 2 and 3, each candidate's squared distance is a parabola along the axis. Their lower
# envelope is built once and then walked (Maurer et al. 2003). Empty columns and sheets are free,
# and those too far away to be the nearest for any element of the plane cost little.


def measure_far(
    surface: Surface, wanted: Array, other: Surface, grid: Grid, distances: Array, weights: Array
) -> None:
    """Fill `distances` and `weights` for the elements whose bits are in `wanted`."""
    layout = grid.row, grid.plane, grid.spacing
    _transform(*surface, wanted, other.at, other.bits, *layout, distances, weights)


@jit.loop
def _transform(
    at: Array,
    bits: Array,
    firsts: Array,
    codes: Array,
    areas: Array,
    wanted: Array,
    other_at: Array,
    other_bits: Array,
    row: int,
    plane: int,
    spacing: tuple[float, float, float],
    distances: Array,
    weights: Array,
) -> None:
    element_z, column_y, column_starts, sheet_x, sheet_starts = _sort_into_columns(
        other_at, other_bits, row, plane
    )
    z_spacing, y_spacing, x_spacing = spacing
    columns, sheets = len(column_y), len(sheet_x)
    # Envelopes: one along y for each sheet, at its columns' places, and one along x.
    along_y, along_x = np.empty((columns, 2)), np.empty((sheets, 2))
    y_ends = np.zeros(sheets, np.int64)
    # Elements come in ascending order, so the nearest candidate only ever moves on.
    z_cursors, y_cursors = column_starts[:columns].copy(), np.zeros(sheets, np.int64)
    count = x_cursor = x_end = 0
    known_plane = known_row = -1
    for index in range(len(at)):
        pending = wanted[index]
        if not pending:
            continue
        z, within = divmod(at[index], plane)
        y, x_word = divmod(within, row)
        if z != known_plane:
            known_plane, known_row = z, -1
            ys, xs = _extent(at, wanted, index, row, plane)
            reach = _distance_bound(other_at, other_bits, z, ys, xs, row, plane, spacing)
            for sheet in range(sheets):
                y_cursors[sheet] = start = end = sheet_starts[sheet]
                sheet_slack = reach - _square(_gap(sheet_x[sheet], xs), x_spacing)
                for column in range(start, sheet_starts[sheet + 1] if sheet_slack >= 0 else 0):
                    slack = sheet_slack - _square(_gap(column_y[column], ys), y_spacing)
                    if slack < 0:
                        continue
                    cursor, last = z_cursors[column], column_starts[column + 1] - 1
                    while cursor < last and element_z[cursor + 1] - z <= z - element_z[cursor]:
                        cursor += 1
                    z_cursors[column] = cursor
                    squared = _square(element_z[cursor] - z, z_spacing)
                    if squared <= slack:
                        end = _append_parabola(
                            along_y, start, end, column_y[column], squared, y_spacing
                        )
                y_ends[sheet] = end
        if y != known_row:
            known_row, x_cursor, x_end = y, 0, 0
            for sheet in range(sheets):
                if y_cursors[sheet] == y_ends[sheet]:
                    continue
                y_cursors[sheet], squared = _lowest_parabola(
                    along_y, y_cursors[sheet], y_ends[sheet], y, y_spacing
                )
                x_end = _append_parabola(
                    along_x, np.int64(0), x_end, sheet_x[sheet], squared, x_spacing
                )
        while pending:
            x = 64 * x_word + lowest_bit(pending)
            x_cursor, squared = _lowest_parabola(along_x, x_cursor, x_end, x, x_spacing)
            distances[count] = np.sqrt(squared)
            weights[count] = areas[codes[firsts[index] + place_in(bits[index], pending)]]
            count += 1
            pending &= pending - ONE


# A surface as *columns*, the elements of one y and x, and *sheets*, the columns of one x.


class _Columns(NamedTuple):
    """A surface's elements in the order of x, y and z. Each `starts` has its end as well."""

    element_z: Array
    column_y: Array
    column_starts: Array  # Among the elements.
    sheet_x: Array
    sheet_starts: Array  # Among the columns.


@jit.part
def _sort_into_columns(at: Array, bits: Array, row: int, plane: int) -> _Columns:
    """Sort a surface into columns: its words by y, and then their elements by x."""
    y_slots, x_slots = np.zeros(plane // row + 1, np.int64), np.zeros(64 * row + 1, np.int64)
    for index in range(len(at)):
        y, x_word = divmod(at[index] % plane, row)
        y_slots[y + 1] += 1
        pending = bits[index]
        while pending:
            x_slots[64 * x_word + lowest_bit(pending) + 1] += 1
            pending &= pending - ONE
    for y in range(1, len(y_slots)):
        y_slots[y] += y_slots[y - 1]
    for x in range(1, len(x_slots)):
        x_slots[x] += x_slots[x - 1]

    by_y = np.zeros(len(at), np.int64)
    for index in range(len(at)):
        y = at[index] % plane // row
        by_y[y_slots[y]] = index
        y_slots[y] += 1
    size = x_slots[-1]
    element_z, element_y = np.empty(size, np.int32), np.empty(size, np.int32)
    for word in by_y:
        z, within = divmod(at[word], plane)
        y, x_word = divmod(within, row)
        pending = bits[word]
        while pending:
            x = 64 * x_word + lowest_bit(pending)
            element_z[x_slots[x]], element_y[x_slots[x]] = z, y
            x_slots[x] += 1
            pending &= pending - ONE

    room = min(size, 64 * plane) + 1
    column_y, column_starts = np.empty(room, np.int32), np.zeros(room, np.int64)
    sheet_x, sheet_starts = np.empty(len(x_slots), np.int32), np.zeros(len(x_slots), np.int64)
    columns = sheets = start = 0
    for x in range(64 * row):
        if x_slots[x] > start:
            sheet_x[sheets], sheet_starts[sheets] = x, columns
            sheets += 1
        for element in range(start, x_slots[x]):
            if element == start or element_y[element] != element_y[element - 1]:
                column_y[columns], column_starts[columns] = element_y[element], element
                columns += 1
        start = x_slots[x]
    column_starts[columns], sheet_starts[sheets] = size, columns
    return _Columns(element_z, column_y[:columns], column_starts, sheet_x[:sheets], sheet_starts)


# The lower envelope of parabolas along an axis, as rows of (place, height) in ascending order.
#
# A parabola is the squared distance to a point `height` (squared) off the axis at `place`.


@jit.part
def _square(steps: float, spacing: float) -> float:
    length = steps * spacing
    return length * length


@jit.part
def _append_parabola(
    envelope: Array, start: int, end: int, place: int, height: float, spacing: float
) -> int:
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
def _lowest_parabola(
    envelope: Array, cursor: int, end: int, at: int, spacing: float
) -> tuple[int, float]:
    """Return the parabola from `cursor` on that is lowest at a place, and its value there."""
    best = value = envelope[cursor, 1] + _square(envelope[cursor, 0] - at, spacing)
    # With a `break`, numba would count references to the array in every call.
    while value <= best and cursor < end:
        best, cursor = value, cursor + 1
        ahead = min(cursor, end - 1)
        value = envelope[ahead, 1] + _square(envelope[ahead, 0] - at, spacing)
    return cursor - 1, best


# A bound on the distances of one plane's elements, which rules out most of the other surface.


_TRIED_FOR_REACH = 256

_Span = tuple[int, int]  # The first and the last place.


@jit.part
def _extent(at: Array, wanted: Array, first: int, row: int, plane: int) -> tuple[_Span, _Span]:
    """Return the y and x range of the wanted elements in the plane that starts at word `first`."""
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
def _distance_bound(
    at: Array,
    bits: Array,
    z: int,
    ys: _Span,
    xs: _Span,
    row: int,
    plane: int,
    spacing: tuple[float, float, float],
) -> float:
    """Bound the squared distance from any place in a box to this surface."""
    reach = np.inf
    for index in range(0, len(at), 1 + len(at) // _TRIED_FOR_REACH):
        own_z, within = divmod(at[index], plane)
        y, x_word = divmod(within, row)
        x = 64 * x_word + lowest_bit(bits[index])
        squared = _square(own_z - z, spacing[0]) + _square(max(y - ys[0], ys[1] - y), spacing[1])
        reach = min(reach, squared + _square(max(x - xs[0], xs[1] - x), spacing[2]))
    return reach * 1.000001  # So that rounding cannot rule out that very element.


@jit.part
def _gap(place: int, span: _Span) -> int:
    return max(0, span[0] - place, place - span[1])

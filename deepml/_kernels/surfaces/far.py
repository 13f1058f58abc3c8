"""An exact distance transform, worked out only where there are elements to be measured.

A squared distance is a sum over the axes, so it can be minimised one axis at a time:

1. For a plane z: the nearest element in each *column* (y, x) of the other surface.
2. For a row y of that plane: the nearest column in each *sheet* x.
3. For an element x of that row: the nearest sheet.

In steps 2 and 3, each candidate's squared distance is a parabola along the axis. Their lower
envelope is built once and then walked (Maurer et al. 2003). Empty columns and sheets cost nothing,
and those too far away to be the nearest for any element of the plane cost little.
"""

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks.grid import Grid
from deepml._kernels.masks.words import ONE, lowest_bit
from deepml._kernels.surfaces.columns import sort_into_columns
from deepml._kernels.surfaces.elements import Surface, place_in
from deepml._kernels.surfaces.envelopes import append, lowest, square
from deepml._kernels.surfaces.reach import extent, gap, reach_of


def measure(
    surface: Surface, wanted: Array, other: Surface, grid: Grid, distances: Array, weights: Array
) -> None:
    """Fill the last two for the elements whose bits are in `wanted`."""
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
    element_z, column_y, column_starts, sheet_x, sheet_starts = sort_into_columns(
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
            ys, xs = extent(at, wanted, index, row, plane)
            reach = reach_of(other_at, other_bits, z, ys, xs, row, plane, spacing)
            for sheet in range(sheets):
                y_cursors[sheet] = start = end = sheet_starts[sheet]
                sheet_slack = reach - square(gap(sheet_x[sheet], xs), x_spacing)
                for column in range(start, sheet_starts[sheet + 1] if sheet_slack >= 0 else 0):
                    slack = sheet_slack - square(gap(column_y[column], ys), y_spacing)
                    if slack < 0:
                        continue
                    cursor, last = z_cursors[column], column_starts[column + 1] - 1
                    while cursor < last and element_z[cursor + 1] - z <= z - element_z[cursor]:
                        cursor += 1
                    z_cursors[column] = cursor
                    squared = square(element_z[cursor] - z, z_spacing)
                    if squared <= slack:
                        end = append(along_y, start, end, column_y[column], squared, y_spacing)
                y_ends[sheet] = end
        if y != known_row:
            known_row, x_cursor, x_end = y, 0, 0
            for sheet in range(sheets):
                if y_cursors[sheet] == y_ends[sheet]:
                    continue
                y_cursors[sheet], squared = lowest(
                    along_y, y_cursors[sheet], y_ends[sheet], y, y_spacing
                )
                x_end = append(along_x, np.int64(0), x_end, sheet_x[sheet], squared, x_spacing)
        while pending:
            x = 64 * x_word + lowest_bit(pending)
            x_cursor, squared = lowest(along_x, x_cursor, x_end, x, x_spacing)
            distances[count] = np.sqrt(squared)
            weights[count] = areas[codes[firsts[index] + place_in(bits[index], pending)]]
            count += 1
            pending &= pending - ONE

"""A surface as *columns*, the elements of one y and x, and *sheets*, the columns of one x."""

from typing import NamedTuple

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks.words import ONE, lowest_bit


class Columns(NamedTuple):
    """A surface's elements in the order of x, y and z. Each `starts` has its end as well."""

    element_z: Array
    column_y: Array
    column_starts: Array  # Among the elements.
    sheet_x: Array
    sheet_starts: Array  # Among the columns.


@jit.part
def sort_into_columns(at: Array, bits: Array, row: int, plane: int) -> Columns:
    """Two counting sorts: of the words by y, and then of their elements by x."""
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
    return Columns(element_z, column_y[:columns], column_starts, sheet_x[:sheets], sheet_starts)

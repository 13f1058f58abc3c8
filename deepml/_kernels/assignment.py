"""The best one-to-one matching of sparse pairs, by shortest augmenting paths."""

import heapq

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array


def best_matching(rows: Array, columns: Array, iou: Array) -> Array:
    """Return the IoUs of the matching with the most pairs, and among those the most IoU."""
    alone = (np.bincount(rows)[rows] == 1) & (np.bincount(columns)[columns] == 1)
    if alone.all():
        return iou
    rows, columns = (np.unique(each[~alone], return_inverse=True)[1] for each in (rows, columns))
    # Each row gets a column of its own for staying unmatched, at a cost that no IoU makes up for.
    spare = np.arange(rows.max() + 1)
    rows, columns = np.append(rows, spare), np.append(columns, columns.max() + 1 + spare)
    costs = np.append(-iou[~alone], np.full(len(spare), len(spare)))
    order, chosen = rows.argsort(kind="stable"), np.full(len(spare), -1)
    ends = np.append(0, np.bincount(rows).cumsum())
    _assign(ends, rows[order], columns[order], costs[order], columns.max() + 1, chosen)
    gains = -costs[order][chosen]
    return np.append(iou[alone], gains[gains > 0])


@jit.loop
def _assign(
    ends: Array, rows: Array, columns: Array, costs: Array, width: int, chosen: Array
) -> None:
    """Assign each row a column, by shortest augmenting paths that visit only nearby pairs."""
    price, distance = np.zeros(width), np.zeros(width)
    holder, via = np.full(width, -1), np.full(width, -1)
    seen_by, settled_by = np.full(width, -1), np.full(width, -1)
    settled = np.empty(width, np.int64)
    for root in range(len(chosen)):
        heap, row, offset, count = [(np.inf, -1)], root, 0.0, 0
        while row >= 0:
            for pair in range(ends[row], ends[row + 1]):
                column = columns[pair]
                length = offset + costs[pair] - price[column]
                is_shorter = seen_by[column] != root or length < distance[column]
                if is_shorter and settled_by[column] != root:
                    distance[column], via[column], seen_by[column] = length, pair, root
                    heapq.heappush(heap, (length, column))
            reach, column = heapq.heappop(heap)
            while settled_by[column] == root:
                reach, column = heapq.heappop(heap)
            settled_by[column], settled[count], count = root, column, count + 1
            row = holder[column]
            if row >= 0:
                offset = reach - costs[chosen[row]] + price[column]
        for each in settled[:count]:
            price[each] += distance[each] - reach
        while row != root:
            row = rows[via[column]]
            holder[column], before, chosen[row] = row, chosen[row], via[column]
            column = columns[before]

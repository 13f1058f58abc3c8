"""Weighted sums over samples. Leaving a few samples out costs only as much as those few."""

import functools
import math

import torch
from torch import Tensor

from deepml._stats.resampling import LeftOut

# Float (R, N), one weight a sample in each row, or rows of ones with a few zeros.
Weights = Tensor | LeftOut

_ROUNDING = 1e-12


class Sums:
    """Sums float values (N, ...) to (R, ...)."""

    def __init__(self, values: Tensor, sample_weight: Tensor | None) -> None:
        self._shape = values.shape[1:]
        self._values = values.reshape(len(values), math.prod(self._shape))
        if sample_weight is not None:
            weight = sample_weight[:, None]
            self._values = (self._values * weight).where(weight > 0, 0)

    @functools.cached_property
    def _total(self) -> Tensor:
        return self._values.sum(0)

    def under(self, weights: Weights) -> Tensor:
        if isinstance(weights, Tensor):
            sums = weights @ self._values
        else:
            left = self._values.new_zeros(weights.rows, self._values.shape[1])
            left.index_add_(0, torch.from_numpy(weights.row), self._values[weights.sample])
            sums = _rest(self._total, left)
        return sums.reshape(len(sums), *self._shape)


class Histogram:
    """Counts int64 cells (N, K) to (R, size). Cells equal to `size` are dropped.

    An entry counts as 1, or as its `amount`.
    """

    def __init__(
        self, cells: Tensor, size: int, sample_weight: Tensor | None, amount: Tensor | None = None
    ) -> None:
        self._cells, self.size = cells, size
        if sample_weight is not None:
            amount = sample_weight[:, None] * (1 if amount is None else amount)
        self._amount = None if amount is None else amount.expand_as(cells)

    @functools.cached_property
    def _total(self) -> Tensor:
        return self._counts(self._cells.new_ones(1, len(self._cells), dtype=torch.float64))

    def _counts(self, weights: Tensor) -> Tensor:
        counts = weights.new_zeros(len(weights), self.size + 1)
        for at, cells in enumerate(self._cells.unbind(1)):
            amount = weights if self._amount is None else weights * self._amount[:, at]
            counts.scatter_add_(1, cells.expand_as(weights), amount)
        return counts

    def under(self, weights: Weights) -> Tensor:
        if isinstance(weights, Tensor):
            return self._counts(weights)[:, :-1]
        rows, cells = torch.from_numpy(weights.row)[:, None], self._cells[weights.sample]
        if self._amount is None:  # Whole numbers, so nothing is rounded.
            rest = self._total.expand(weights.rows, -1).clone()
            return rest.index_put_((rows, cells), rest.new_full((), -1), accumulate=True)[:, :-1]
        left = self._total.new_zeros(weights.rows, self.size + 1)
        left.index_put_((rows, cells), self._amount[weights.sample], accumulate=True)
        return _rest(self._total, left)[:, :-1]


def _rest(total: Tensor, left_out: Tensor) -> Tensor:
    """Subtract, and round to exactly 0 where all of a class's samples are left out."""
    rest = total - left_out
    return rest.masked_fill_(rest.abs() <= _ROUNDING * total.abs(), 0)

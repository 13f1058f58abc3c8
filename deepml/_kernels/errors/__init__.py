"""Computes the sums that regression metrics keep, from inputs of shape (outputs, entries)."""

import enum
from collections.abc import Iterator

import torch
from torch import Tensor

from deepml._batch.devices import on_host, wide_float
from deepml._kernels.choice import suits_numba

# The loop is called once for each output.
_SHORTEST_ROW = 2**14
# A CPU widens a batch in pieces that stay in its cache.
_PIECE = 2**18


class ErrorSums(enum.Enum):
    """Which of the fused loop's six sums a metric wants, as a slice.

    The moments are the entries, a pivot near the targets, their mean minus it, their squared
    deviations, and the squared errors. The pivot keeps the mean's low digits when the targets are
    far from zero.
    """

    MOMENTS = range(5)
    SQUARED = range(4, 5)
    ABSOLUTE = range(5, 6)


def sum_pieces(preds: Tensor, target: Tensor, weights: Tensor | None, wanted: ErrorSums) -> Tensor:
    """Return the sums (pieces, wanted, outputs). `weights` are floats, or bools as a mask."""
    suits_loop = (
        preds.shape[1] >= _SHORTEST_ROW
        and (weights is None or weights.dtype == torch.bool)
        and all(_is_contiguous_float(part) for part in (preds, target))
    )
    if suits_loop and suits_numba(preds):
        from deepml._kernels.errors import numba

        return numba.sum_pieces(preds, target, weights)[:, wanted.value]
    return _portable_sums(preds, target, weights, wanted)


def _is_contiguous_float(values: Tensor) -> bool:
    return values.stride(1) == 1 and values.dtype in (torch.float32, torch.float64)


# The sums of errors in torch operations, for any device.


def _portable_sums(
    preds: Tensor, target: Tensor, weights: Tensor | None, wanted: ErrorSums
) -> Tensor:
    is_plain = weights is None and wanted is not ErrorSums.MOMENTS and target.is_floating_point()
    if is_plain and not on_host(preds):
        # An accelerator widens the target as it subtracts, without a copy.
        return _sums(preds.to(wide_float(preds.device), copy=True), target, None, wanted)[None]
    return torch.stack([_sums(*piece, wanted) for piece in _pieces(preds, target, weights)])


def merge_moments(moments: Tensor) -> Tensor:
    """Merge the moments of several parts, from (parts, 5, outputs) to (5, outputs)."""
    entries, pivots, means, deviations, errors = moments.unbind(1)
    pivot = pivots.gather(0, entries.argmax(0, keepdim=True))[0]
    means = (pivots - pivot + means).where(entries > 0, 0)
    total = entries.sum(0)
    mean = (entries * means).sum(0) / total.where(total > 0, 1)
    deviations = (deviations + entries * (means - mean).square()).sum(0)
    return torch.stack([total, pivot, mean, deviations, errors.sum(0)])


def _pieces(
    preds: Tensor, target: Tensor, weights: Tensor | None
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Yield wide copies piece by piece, with 0 for the entries that do not count."""
    outputs, entries = preds.shape
    step = max(1, min(entries, _PIECE // outputs) if on_host(preds) else entries)
    wide = preds.new_empty(2, outputs, min(step, entries), dtype=wide_float(preds.device)).unbind()
    shares = [None] * (entries // step + 1) if weights is None else weights.split(step, 1)
    for guess, truth, share in zip(preds.split(step, 1), target.split(step, 1), shares):  # noqa: B905
        if guess.shape != wide[0].shape:
            wide = tuple(buffer[:, : guess.shape[1]] for buffer in wide)
        guess, truth = wide[0].copy_(guess), wide[1].copy_(truth)
        if share is not None:
            guess, truth = guess.where(share.bool(), 0), truth.where(share.bool(), 0)
        yield guess, truth, share


def _sums(preds: Tensor, target: Tensor, weights: Tensor | None, wanted: ErrorSums) -> Tensor:
    errors = preds.sub_(target)
    if wanted is ErrorSums.ABSOLUTE:
        return _weighed(errors.abs_(), weights).sum(1)[None]
    squared_errors = _squares(errors, weights)
    if wanted is ErrorSums.SQUARED:
        return squared_errors[None]
    if not target.shape[1]:
        return target.new_zeros(5, len(target))
    if weights is None:
        entries, pivot = torch.full_like(squared_errors, target.shape[1]), target[:, :1].clone()
    else:
        weights = weights.to(target.dtype)
        entries, pivot = weights.sum(1), target.gather(1, weights.argmax(1, keepdim=True))
    total = _weighed(target.sub_(pivot), weights).sum(1)
    mean = total / entries.where(entries > 0, 1)
    # The pivot is one of the targets, so this difference cannot cancel as raw squares would.
    deviations = _squares(target, weights) - total * mean
    return torch.stack([entries, pivot[:, 0], mean, deviations, squared_errors])


def _weighed(values: Tensor, weights: Tensor | None) -> Tensor:
    return values if weights is None or weights.dtype == torch.bool else values * weights


def _squares(values: Tensor, weights: Tensor | None) -> Tensor:
    """Sum the weighted squares of each row."""
    if len(values) == 1 and values.dtype == torch.float64:
        return values[0].dot(_weighed(values, weights)[0])[None]
    return (values * _weighed(values, weights)).sum(1)

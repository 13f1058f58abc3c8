"""(outputs, entries) predictions and targets -> the sums that regression metrics keep."""

import torch
from torch import Tensor

from deepml._kernels.choice import suits_numba
from deepml._kernels.errors import portable
from deepml._kernels.errors.portable import ErrorSums

# The loop is called once for each output.
_SHORTEST_ROW = 2**14


def sum_pieces(preds: Tensor, target: Tensor, weights: Tensor | None, wanted: ErrorSums) -> Tensor:
    """(pieces, the wanted sums, outputs). `weights` are floats, or bools that mark what counts."""
    suits_loop = (
        preds.shape[1] >= _SHORTEST_ROW
        and (weights is None or weights.dtype == torch.bool)
        and all(_is_plain(part) for part in (preds, target))
    )
    if suits_loop and suits_numba(preds):
        from deepml._kernels.errors import numba

        return numba.sum_pieces(preds, target, weights)[:, wanted.value]
    return portable.sum_pieces(preds, target, weights, wanted)


def _is_plain(values: Tensor) -> bool:
    return values.stride(1) == 1 and values.dtype in (torch.float32, torch.float64)

"""The fused CPU loop of the regression metrics: all their sums, in float64, from one read."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepml._kernels import jit, threads
from deepml._kernels.jit import Array

_PIECE = 2**17


@jit.part
def _difference(first: Any, second: Any, kept: bool) -> float:
    return np.float64(first) - np.float64(second) if kept else 0.0


@jit.loop
def _sum_piece(preds: Array, target: Array, counted: Array | None, sums: Array) -> None:
    pivot = target[0 if counted is None else counted.argmax()]
    entries = total = squares = squared_errors = absolute_errors = 0.0
    for j in range(len(target)):
        kept = True if counted is None else counted[j]
        error, offset = _difference(preds[j], target[j], kept), _difference(target[j], pivot, kept)
        entries += kept
        total += offset
        squares += offset * offset
        squared_errors += error * error
        absolute_errors += abs(error)
    if entries:
        sums[0], sums[1], sums[2] = entries, pivot, total / entries
        sums[3], sums[4], sums[5] = squares - total * sums[2], squared_errors, absolute_errors


def sum_pieces(preds: Tensor, target: Tensor, counted: Tensor | None) -> Tensor:
    """Return sums (pieces, 6, outputs): those of `R2Score`, and then the absolute errors."""
    outputs, entries = preds.shape
    arrays = [None if part is None else part.numpy() for part in (preds, target, counted)]
    sums = np.zeros((-(-entries // _PIECE), outputs, 6))
    pieces = iter(list(np.ndindex(sums.shape[:2])))

    def work() -> None:
        for piece, output in pieces:
            at = output, slice(piece * _PIECE, (piece + 1) * _PIECE)
            _sum_piece(
                *(None if each is None else each[at] for each in arrays), sums[piece, output]
            )

    threads.share(work, min(len(sums) * outputs, torch.get_num_threads()))
    return torch.from_numpy(sums).transpose(1, 2)

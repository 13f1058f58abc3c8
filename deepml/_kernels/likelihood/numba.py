"""The fused CPU loop for long rows of logits: each row is read from memory once.

Scores arrive as the integers that share their bits, since numba has no bfloat16.
"""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepml._kernels import jit, threads
from deepml._kernels.jit import Array

_MAGNITUDE = np.int32(2**31 - 1)
_LARGEST = np.float32(np.finfo(np.float32).max / 2)
_LOG2_E = np.float32(math.log2(math.e))
# Taylor's series of 2^x, highest power first. For |x| <= 1/2 it is as exact as float32.
_SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(7, -1, -1))
# Terms are summed in float32 for this long, and those sums in float64.
_SHORT_SUM = 1024
_ROWS_AT_ONCE = 8


@jit.part
def _float_bits(bits: Any) -> Any:
    """Widen a float's bits to a float32's. A bfloat16 is the upper half of one."""
    return np.int32(np.int32(bits) << 16) if isinstance(bits, np.int16) else np.int32(bits)


@jit.part
def _in_order(bits: Any) -> Any:
    """Map a float's bits to an integer that sorts as the float does, or back again."""
    return np.int32(bits ^ _MAGNITUDE) if bits < 0 else bits


@jit.part
def _exp(value: Any) -> Any:
    """Return exp of a value up to 0. The library's exp would keep the loop from vectorising."""
    power = max(value * _LOG2_E, np.float32(-126))
    whole, result = np.rint(power), np.float32(0)
    for factor in _SERIES:
        result = result * (power - whole) + factor
    return result * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@jit.loop
def _read_rows(rows: Array, out: Array) -> None:
    for at in range(len(rows)):
        row = np.ascontiguousarray(rows[at])  # It is so already, but the compiler has to know.
        low, high = _MAGNITUDE, np.int32(-_MAGNITUDE - 1)
        for j in range(len(row)):
            key = _in_order(_float_bits(row[j]))
            low, high = min(low, key), max(high, key)
        lowest = np.int32(_in_order(low)).view(np.float32)
        highest = np.int32(_in_order(high)).view(np.float32)
        top, total = min(max(highest, -_LARGEST), _LARGEST), 0.0
        for start in range(0, len(row), _SHORT_SUM):
            block, part = row[start : start + _SHORT_SUM], np.float32(0)
            for j in range(len(block)):
                score = np.int32(_float_bits(block[j])).view(np.float32)
                part += _exp(min(max(score, -_LARGEST), _LARGEST) - top)
            total += np.float64(part)
        # A NaN sorts to the end that its sign says.
        out[at, 0], out[at, 1] = lowest, np.nan if np.isnan(lowest) else highest
        out[at, 2] = total


def exponentials(scores: Tensor) -> tuple[Tensor, ...]:
    """Return the min, max and sum of exp(x - max) of scores (N, C, P) with adjacent classes."""
    bits = scores.view(torch.int32 if scores.dtype == torch.float32 else torch.int16)
    rows = bits.transpose(1, 2).numpy()
    out = into = np.empty((*rows.shape[:2], 3))
    if rows.shape[1] == 1:  # Whole samples are read as one long sequence.
        rows, into = rows.swapaxes(0, 1), out.swapaxes(0, 1)
    starts = list(itertools.product(range(len(rows)), range(0, rows.shape[1], _ROWS_AT_ONCE)))
    pieces = iter(starts)

    def work() -> None:
        for n, start in pieces:
            at = n, slice(start, start + _ROWS_AT_ONCE)
            _read_rows(rows[at], into[at])

    threads.share(work, min(len(starts), torch.get_num_threads()))
    return torch.from_numpy(out).transpose(1, 2).split(1, 1)

"""Where in a tally each pair of codes is counted. The portable kernel keeps these on its device."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deepml._batch.devices import moved
from deepml._batch.options import Settings
from deepml._batch.tally import (
    BAD,
    BAD_PREDS,
    BAD_TARGETS,
    FLAGS,
    NAN,
    NAN_SCORES,
    OUTSIDE_UNIT,
    UNIT_HIGH,
    UNIT_LOW,
    VOID,
    Form,
)
from deepml._kernels import decode

Array = NDArray[Any]

# Two cuts, both ends of the unit interval and infinity divide binary scores. NaN comes last.
BUCKETS = 6
WRONG, RIGHT = FLAGS, FLAGS + 1
_NOWHERE = -1


class Routes(NamedTuple):
    """Turns a histogram into a tally: each bin of `sources` adds to its cell in `destinations`."""

    bins: int
    size: int
    sources: Tensor
    destinations: Tensor

    def tally(self, histogram: Tensor) -> Tensor:
        """(rows, bins) -> (rows, size)"""
        counts = histogram.index_select(1, self.sources)
        tally = counts.new_zeros(len(counts), self.size)
        return tally.scatter_add_(1, self.destinations.expand_as(counts), counts)


def _routes(form: Form, device: torch.device, *cells: Array) -> Routes:
    """Each of `cells` names one cell for each bin, or nowhere."""
    stacked = np.stack(np.broadcast_arrays(*cells)).reshape(len(cells), -1)
    used = stacked != _NOWHERE
    sources, destinations = (_placed(part, device) for part in (used.nonzero()[1], stacked[used]))
    return Routes(stacked.shape[1], FLAGS + form.size, sources, destinations)


def _placed(table: Array, device: torch.device) -> Tensor:
    return moved(torch.from_numpy(np.ascontiguousarray(table)), device)


def _unless_faulty(target: Array, predicted: Array, cells: Array) -> Array:
    faults = [target == BAD, target == VOID, predicted == BAD, predicted == NAN]
    return np.select(faults, [BAD_TARGETS, _NOWHERE, BAD_PREDS, NAN_SCORES], cells)


@functools.lru_cache(maxsize=32)
def pair_routes(classes: int, device: torch.device) -> Routes:
    """For the bins (target - BAD, predicted - NAN)."""
    target, predicted = np.arange(BAD, classes)[:, None], np.arange(NAN, classes)
    cells = FLAGS + target * (classes + 1) + np.where(predicted == VOID, classes, predicted)
    return _routes(Form("matrix", classes), device, _unless_faulty(target, predicted, cells))


@functools.lru_cache(maxsize=32)
def label_routes(channels: int, device: torch.device) -> Routes:
    """For the bins (channel, target - BAD, predicted - NAN) of a binary task."""
    predicted = np.arange(NAN, NAN + BUCKETS)
    return _binary_routes(channels, predicted, predicted, np.array(False), device)


@functools.lru_cache(maxsize=32)
def score_routes(
    settings: Settings, channels: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Routes]:
    """The edges, (1 or channels, 5), and the routes of the bins (channel, target - BAD, bucket)."""
    real = np.float64 if dtype == torch.float64 else np.float32
    cuts, low, high = np.array(decode.listed_cuts(settings), real), real(UNIT_LOW), real(UNIT_HIGH)
    limits = np.array([np.nextafter(low, real(-1)), high, np.inf], real)
    edges = np.sort(np.hstack([cuts.T, np.tile(limits, (cuts.shape[1], 1))]))
    # All scores in a bucket are read as its upper edge is.
    scores = np.pad(edges, [(0, 0), (0, 1)], constant_values=np.nan)[:, None]
    first, second = (np.where(np.isnan(scores), NAN, scores > cut[:, None, None]) for cut in cuts)
    outside = (scores < low) | (scores > high)
    return _placed(edges, device), _binary_routes(channels, first, second, outside, device)


def _binary_routes(
    channels: int, first: Array, second: Array, outside: Array, device: torch.device
) -> Routes:
    """`first` and `second` are each bucket's predicted code in the two readings."""
    form, target = Form("binary", channels), np.arange(BAD, 2)[:, None]
    starts = np.arange(FLAGS, FLAGS + form.size, 3).reshape(2, channels, 2)[..., target % 2]
    columns = [np.where(predicted == VOID, 2, predicted) for predicted in (first, second)]
    counted = (target >= 0) & (first >= VOID)
    return _routes(
        form,
        device,
        _unless_faulty(target, first, starts[0] + columns[0]),
        np.where(counted, starts[1] + columns[1], _NOWHERE),
        np.where(counted & outside, OUTSIDE_UNIT, _NOWHERE),
    )


@functools.lru_cache(maxsize=32)
def outcome_cells(size: int, device: torch.device) -> Tensor:
    """Indexed by two codes, where 0 is any class and a right prediction, and VOID a wrong one.

    It gives a flag, WRONG, RIGHT, or `size` for an entry that counts nowhere.
    """
    target, outcome = np.array([0, BAD, VOID])[:, None], np.array([0, NAN, BAD, VOID])
    cells = _unless_faulty(target, outcome, np.where(outcome == 0, RIGHT, WRONG))
    return _placed(np.where(cells == _NOWHERE, size, cells), device)


@functools.lru_cache(maxsize=32)
def margin_cells(classes: int, device: torch.device) -> tuple[Tensor, ...]:
    """For hits, predictions and targets: each class's cell. VOID indexes one past the tally."""
    size = FLAGS + 3 * classes
    cells = np.arange(FLAGS, size).reshape(3, classes)
    return _placed(np.pad(cells, [(0, 0), (0, 1)], constant_values=size), device).unbind()

"""The calibration error from the gap between confidence and outcome in each bin."""

import dataclasses
import functools

import torch
from torch import Tensor

from deepml._batch.devices import wide_float
from deepml._batch.options import Settings
from deepml._batch.tally import FLAGS
from deepml._engine.faults import refuse_bad_values
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels.likelihood.calibration import binned
from deepml._kernels.rows import pixels_per_strip, read_rows
from deepml._per_sample.base import Values
from deepml._per_sample.sums import Histogram, Sums, Weights
from deepml._per_sample.terms import Summed


def gap_terms(
    source: Source,
    settings: Settings,
    bins: int,
) -> State:
    """Return the flags, and (N, readings, terms, labels) for `of_gaps` or `SparseGaps`."""
    batch, wide = source.batch(settings), wide_float(source.preds.device)
    samples, labels = batch.plan.preds_shape[0], batch.plan.target_shape[1]
    flags = source.preds.new_zeros(FLAGS, dtype=torch.int64)
    terms = flags.new_zeros(samples, 2, bins + 1 if settings.per_image else 3, labels, dtype=wide)
    for rows_at, pieces in batch.strips(pixels_per_strip(batch)) if source.preds.numel() else ():
        for piece in pieces:
            found, rows = read_rows(piece)
            refuse_bad_values(piece, found)
            flags += found
            shape = piece.plan.preds_shape[0], -1, labels
            counted = (rows.target >= 0).reshape(shape)
            for reading in (0, 1):
                sorted_in = binned(piece.plan, rows, bins, bool(reading))
                cells, right, confidence = (part.reshape(shape) for part in sorted_in)
                gaps, into = (
                    (confidence - right.to(wide)).where(counted, 0),
                    terms[rows_at, reading],
                )
                if settings.per_image:
                    into.scatter_add_(1, cells % bins, gaps)
                    into[:, -1] += counted.sum(1)
                else:
                    into += torch.cat([cells % bins, gaps, counted], 1)
    return flags, terms


def of_gaps(sums: Tensor) -> Values:
    """From (R, bins + 1, labels): each bin's confidence minus its outcomes, then the entries."""
    return Values((sums[:, :-1].abs().sum(1) / sums[:, -1]).nanmean(1), None)


@dataclasses.dataclass(frozen=True, eq=False)
class SparseGaps(Summed):
    """A sample has one entry a label, so its terms are that one's bin, its gap, and 1 or 0."""

    bins: int = 0

    @functools.cached_property
    def _histogram(self) -> Histogram:
        bins, gaps, _ = self.samples.terms.unbind(1)
        labels = bins.shape[1]
        cells = bins.long() * labels + torch.arange(labels, device=bins.device)
        size = self.bins * labels
        return Histogram(cells.clamp(0, size), size, self.samples.sample_weight, gaps)

    @functools.cached_property
    def _sums(self) -> Sums:
        return Sums(self.samples.terms[:, 2:], self.samples.sample_weight)

    @functools.cached_property
    def _each(self) -> Values:
        return self.formula(self.samples.terms[:, 1:])

    def under(self, weights: Weights) -> Values:
        gaps = self._histogram.under(weights).unflatten(1, (self.bins, -1))
        return self.formula(torch.cat([gaps, self._sums.under(weights)], 1))

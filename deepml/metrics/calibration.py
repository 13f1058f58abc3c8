"""The calibration error: how far stated confidences are from observed frequencies."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from deepml import plotting
from deepml._batch.arguments import positive_int
from deepml._batch.devices import wide_float
from deepml._batch.options import IgnoreIndex, Settings, parse_settings
from deepml._batch.tally import FLAGS, IsLogits, as_interpreted
from deepml._engine.faults import finished, refuse_bad_values, with_weights
from deepml._engine.metric import StreamingMetric
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels import fused, likelihood
from deepml._kernels.likelihood import binned
from deepml._kernels.rows import pixels_per_strip, read_rows
from deepml._per_sample.base import ReportContext, Scoring, Values
from deepml._per_sample.sums import Histogram, Sums, Weights
from deepml._per_sample.terms import Summed, TermRows, entries
from deepml._stats.intervals import Kind

__all__ = ["CalibrationError"]


class CalibrationError(StreamingMetric):
    """Expected calibration error: the mean gap between confidence and outcome, over equal bins.

    Multiclass scores (N, C, ...) against labels (N, ...) are judged by their top class. Binary
    scores against 0/1 targets are judged by the positive class, and multilabel ones label by label.

    Args:
        bins: The number of bins from 0 to 1, each with its upper edge. `ConfusionMetric` describes
            the other arguments.

    >>> CalibrationError()(torch.tensor([0.9, 0.9, 0.9, 0.9]), torch.tensor([1, 1, 1, 0]))
    tensor(0.1500)
    """

    _description = "the expected calibration error over {0._bins} bins of equal width"
    higher_is_better = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        bins: int = 15,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(sample_weights=sample_weights, **kwargs)
        settings = parse_settings(
            num_classes, is_multiclass, 0.5, from_logits, ignore_index, needs_scores=True
        )._replace(needs_chances=True)
        self._settings, self._from_logits = settings, settings.from_logits
        self.num_classes = int(num_classes)
        self._bins = bins = positive_int("bins", bins)
        self._labels = labels = 1 if settings.task == "multiclass" else self.num_classes
        # Counts by (interpretation, label, bin, wrong | right), and the bins' summed confidences.
        self._declare(f"outcomes{bins}_{settings.spelled()}", FLAGS + 4 * labels * bins)
        self._declare("confidences", 2, labels, bins, dtype=torch.float64)

    def _fused_launch(self, source: Source) -> fused.Launch | None:
        if self._weighted:
            return None
        return likelihood.fused_launch(source.batch(self._settings), self._bins)

    def _measure(self, source: Source) -> State:
        batch, weights = source.batch(self._settings), self._weights(source)
        if weights is None and (launch := likelihood.fused_launch(batch, self._bins)):
            launch(*(state := self._zeros(batch.raw_preds.device)))
        else:
            state = likelihood.count_bins(batch, self._bins, weights)
        refuse_bad_values(batch, state[0])
        return with_weights(state[0], weights), state[1]

    def _by_bin(self, state: State, logits: IsLogits) -> tuple[Tensor, Tensor, Tensor]:
        """Return the entries, the correct ones and the summed confidence, each (labels, bins)."""
        outcomes = as_interpreted(logits, *state[0][FLAGS:].view(2, self._labels, self._bins, 2))
        return outcomes.sum(-1), outcomes[..., 1], as_interpreted(logits, *state[1])

    def _value(self, state: State, logits: IsLogits) -> Tensor:
        entries, right, confidence = self._by_bin(state, logits)
        return ((confidence - right).abs().sum(1) / entries.sum(1)).nanmean()

    def _scoring(self, context: ReportContext) -> Scoring:
        settings, bins = context.agreed(self._settings), self._bins
        read = functools.partial(gap_terms, settings=settings, bins=bins)
        shape = 2, bins + 1 if context.masks else 3, self._labels
        rows = TermRows(
            context.named(f"gap{bins}_terms", settings.spelled()),
            shape,
            read,
            self._from_logits,
            adds_up=context.masks,
        )
        kind: Any = Summed if context.masks else functools.partial(SparseGaps, bins=bins)
        return Scoring(
            rows,
            functools.partial(kind, formula=of_gaps, size=entries, kind=Kind.GAPS, bounds=(0, 1)),
        )

    def plot_reliability(self, ax: Any = None) -> Any:
        """Draw how often each confidence came true, all labels pooled. Returns (figure, axes)."""
        state, logits = self._checked_total()
        sums = [part.sum(0).cpu().numpy() for part in self._by_bin(state, logits)]
        error = finished(self._value(state, logits), state[0]).item()
        return plotting.reliability(*sums, error=error, ax=ax)


def gap_terms(source: Source, settings: Settings, bins: int) -> State:
    """Return the flags, and (N, interpretations, terms, labels) for `of_gaps` or `SparseGaps`."""
    batch, wide = source.batch(settings), wide_float(source.preds.device)
    samples, labels = batch.plan.preds_shape[0], batch.plan.target_shape[1]
    flags = source.preds.new_zeros(FLAGS, dtype=torch.int64)
    terms = flags.new_zeros(samples, 2, bins + 1 if settings.per_image else 3, labels, dtype=wide)
    for rows_at, pieces in batch.strips(pixels_per_strip(batch)) if source.preds.numel() else ():
        for piece in pieces:
            piece_flags, rows = read_rows(piece)
            refuse_bad_values(piece, piece_flags)
            flags += piece_flags
            shape = piece.plan.preds_shape[0], -1, labels
            counted = (rows.target >= 0).reshape(shape)
            for logits in (0, 1):
                sorted_in = binned(piece.plan, rows, bins, bool(logits))
                cells, right, confidence = (part.reshape(shape) for part in sorted_in)
                gaps = (confidence - right.to(wide)).where(counted, 0)
                into = terms[rows_at, logits]
                if settings.per_image:
                    into.scatter_add_(1, cells % bins, gaps)
                    into[:, -1] += counted.sum(1)
                else:
                    into += torch.cat([cells % bins, gaps, counted], 1)
    return flags, terms


def of_gaps(sums: Tensor) -> Values:
    """Compute the error from sums (R, bins + 1, labels): each bin's gap, then the entries."""
    return Values((sums[:, :-1].abs().sum(1) / sums[:, -1]).nanmean(1), None)


@dataclasses.dataclass(frozen=True, eq=False)
class SparseGaps(Summed):
    """The calibration error of single predictions, whose terms are a bin, a gap and a count."""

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

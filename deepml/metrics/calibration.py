"""Whether stated confidences come true."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from deepml import plotting
from deepml._batch.arguments import positive_int
from deepml._batch.devices import wide_float
from deepml._batch.options import IgnoreIndex, parse_settings
from deepml._batch.tally import FLAGS, Vote, by_vote
from deepml._engine.faults import finished
from deepml._engine.source import Source
from deepml._engine.state import State
from deepml._kernels.histograms import add_to_cells
from deepml._kernels.rows import Entries, top_probability
from deepml._per_sample.base import Frame, Scoring
from deepml._per_sample.calibration import SparseGaps, gap_terms, of_gaps
from deepml._per_sample.reportable import Reportable
from deepml._per_sample.terms import Summed, TermRows, entries
from deepml._stats.intervals import Kind

__all__ = ["CalibrationError"]


class CalibrationError(Reportable):
    """Expected calibration error: the mean gap between confidence and outcome, over equal bins.

    Multiclass scores (N, C, ...) against labels (N, ...) are judged by their top class. Binary
    scores against 0/1 targets are judged by the positive class, and multilabel ones label by label.

    Args:
        bins: The number of bins from 0 to 1, each with its upper edge. `ConfusionMetric` describes
            the other arguments.

    >>> CalibrationError()(torch.tensor([0.9, 0.9, 0.9, 0.9]), torch.tensor([1, 1, 1, 0]))
    tensor(0.1500)
    """

    _called = "the expected calibration error over {0._bins} bins of equal width"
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
        # (reading, label, bin, wrong | right), and the confidences summed by (reading, label, bin).
        self._declare(f"outcomes{bins}_{settings.spelled()}", FLAGS + 4 * labels * bins)
        self._declare("confidences", 2, labels, bins, dtype=torch.float64)

    def _measure(self, source: Source) -> State:
        size = self._labels * self._bins
        readings = (False, True) if self._from_logits is None else (self._from_logits,)
        zeros = source.preds.new_zeros
        weights, wide = self._weights(source), wide_float(source.preds.device)
        counts = torch.int64 if weights is None else wide
        # One more cell takes the entries that do not count.
        outcomes = zeros(len(readings), size + 1, 2, dtype=counts)
        sums, flags = zeros(len(readings), size + 1, dtype=wide), zeros(FLAGS, dtype=counts)
        for found, rows in source.rows_in_pieces(self._settings, weights):
            flags += found
            for piece, (at, logits) in itertools.product(rows.pieces(), enumerate(readings)):
                cells, right, confidence = self._binned(piece, logits)
                add_to_cells(outcomes[at].view(-1), 2 * cells + right.long(), piece.weights)
                amounts = confidence if piece.weights is None else confidence * piece.weights
                add_to_cells(sums[at], cells, amounts)
        tally = torch.cat([flags, outcomes[0, :size].flatten(), outcomes[-1, :size].flatten()])
        return tally, sums[:, :size].expand(2, size).reshape(2, self._labels, self._bins)

    def _binned(self, rows: Entries, logits: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Each entry's (label, bin) as one number, whether it came true, and its confidence."""
        bins, size, device = self._bins, self._labels * self._bins, rows.scores.device
        wide = wide_float(device)
        if self._settings.task == "multiclass":
            top, predicted = rows.scores.max(1, keepdim=True)
            right = predicted == rows.target
            confidence = top_probability(rows.scores) if logits else top
        else:
            right = rows.target == 1
            confidence = rows.scores.to(wide).sigmoid() if logits else rows.scores
        # Edges take the scores' precision, so that a float32 0.2 lies on the edge at 3/15.
        edges = (torch.arange(1, bins, dtype=wide, device=device) / bins).to(confidence)
        cells = torch.bucketize(confidence.contiguous(), edges)
        cells = (cells + torch.arange(0, size, bins, device=device)).where(rows.target >= 0, size)
        return cells, right, confidence.to(wide).clamp(0, 1)

    def _by_bin(self, state: State, logits: Vote) -> tuple[Tensor, Tensor, Tensor]:
        """The entries, the right ones and the summed confidence: each (labels, bins)."""
        outcomes = by_vote(logits, *state[0][FLAGS:].view(2, self._labels, self._bins, 2))
        return outcomes.sum(-1), outcomes[..., 1], by_vote(logits, *state[1])

    def _value(self, state: State, logits: Vote) -> Tensor:
        entries, right, confidence = self._by_bin(state, logits)
        return ((confidence - right).abs().sum(1) / entries.sum(1)).nanmean()

    def _scoring(self, frame: Frame) -> Scoring:
        settings, bins = frame.agreed(self._settings), self._bins
        read = functools.partial(gap_terms, settings=settings, bins=bins, binned=self._binned)
        shape = 2, bins + 1 if frame.masks else 3, self._labels
        rows = TermRows(
            frame.named(f"gap{bins}_terms", settings.spelled()),
            shape,
            read,
            self._from_logits,
            adds_up=frame.masks,
        )
        kind: Any = Summed if frame.masks else functools.partial(SparseGaps, bins=bins)
        return Scoring(
            rows,
            functools.partial(kind, formula=of_gaps, size=entries, kind=Kind.GAPS, bounds=(0, 1)),
        )

    def plot_reliability(self, ax: Any = None) -> Any:
        """Draw how often each confidence came true, all labels pooled. Returns (figure, axes)."""
        with self._reading() as (state, logits):
            sums = [part.sum(0).cpu().numpy() for part in self._by_bin(state, logits)]
            error = finished(self._value(state, logits), state[0]).item()
        return plotting.reliability(*sums, error=error, ax=ax)

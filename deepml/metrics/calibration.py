"""Whether stated confidences come true."""

from typing import Any

import torch
from torch import Tensor

from deepml import plotting
from deepml.metrics.base import State, StreamingMetric
from deepml.metrics.faults import finished
from deepml.metrics.kernels import decode
from deepml.metrics.scores import Rows, read_rows, top_probability
from deepml.metrics.settings import IgnoreIndex, parse_settings, positive_int
from deepml.metrics.source import Source
from deepml.metrics.tally import FLAGS, Vote, by_vote, check_state_size, wide_float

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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        settings = parse_settings(
            num_classes, is_multiclass, 0.5, from_logits, ignore_index, needs_scores=True
        )
        self._settings, self._from_logits = settings, settings.from_logits
        self.num_classes = int(num_classes)
        self._bins = bins = positive_int("bins", bins)
        self._labels = labels = 1 if settings.task == "multiclass" else self.num_classes
        check_state_size(6 * labels * bins, f"A histogram of {bins:,} bins", "Use fewer bins.")
        # (reading, label, bin, wrong | right), and the confidences summed by (reading, label, bin).
        self._declare(f"outcomes{bins}_{settings.spelled()}", FLAGS + 4 * labels * bins)
        self._declare("confidences", 2, labels, bins, dtype=torch.float64)

    def _measure(self, source: Source) -> State:
        flags, rows = read_rows(source.batch(self._settings))
        outcomes, confidences = [], []
        for logits in (False, True) if self._from_logits is None else (self._from_logits,):
            parts = [self._binned(piece, logits) for piece in rows.pieces()]
            outcomes.append(torch.stack([part[0] for part in parts]).sum(0))
            confidences.append(torch.stack([part[1] for part in parts]).sum(0))
        summed = torch.stack([confidences[0], confidences[-1]]).view(2, self._labels, self._bins)
        return torch.cat([flags, outcomes[0], outcomes[-1]]), summed

    def _binned(self, rows: Rows, logits: bool) -> tuple[Tensor, Tensor]:
        bins, size, device = self._bins, self._labels * self._bins, rows.scores.device
        if self._settings.task == "multiclass":
            top, predicted = rows.scores.max(1, keepdim=True)
            right = predicted == rows.target
            confidence = top_probability(rows.scores) if logits else top
        else:
            right = rows.target == 1
            confidence = rows.scores.to(wide_float(device)).sigmoid() if logits else rows.scores
        # Edges take the scores' precision, so that a float32 0.2 lies on the edge at 3/15.
        edges = (torch.arange(1, bins, dtype=wide_float(device), device=device) / bins).to(
            confidence
        )
        cells = torch.bucketize(confidence.contiguous(), edges)
        cells = (cells + torch.arange(0, size, bins, device=device)).where(rows.target >= 0, size)
        weights = confidence.to(wide_float(device)).clamp(0, 1).flatten()
        summed = weights.new_zeros(size + 1).scatter_add_(0, cells.flatten(), weights)
        return decode.histogram((2 * cells + right).clamp_(max=2 * size), 2 * size), summed[:size]

    def _by_bin(self, state: State, logits: Vote) -> tuple[Tensor, Tensor, Tensor]:
        """The entries, the right ones and the summed confidence: each (labels, bins)."""
        outcomes = by_vote(logits, *state[0][FLAGS:].view(2, self._labels, self._bins, 2))
        return outcomes.sum(-1), outcomes[..., 1], by_vote(logits, *state[1])

    def _value(self, state: State, logits: Vote) -> Tensor:
        entries, right, confidence = self._by_bin(state, logits)
        return ((confidence - right).abs().sum(1) / entries.sum(1)).nanmean()

    def plot_reliability(self, ax: Any = None) -> Any:
        """Draw how often each confidence came true, all labels pooled. Returns (figure, axes)."""
        with self._reading() as (state, logits):
            sums = [part.sum(0).cpu().numpy() for part in self._by_bin(state, logits)]
            error = finished(self._value(state, logits), state[0]).item()
        return plotting.reliability(*sums, error=error, ax=ax)

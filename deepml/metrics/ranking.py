"""Metrics of the order of scores: exact from all of them, or bounded from a histogram."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepml import plotting
from deepml._batch.arguments import positive_int
from deepml._batch.devices import wide_float
from deepml._batch.options import IgnoreIndex, parse_settings
from deepml._batch.tally import FLAGS, NAN_SCORES, Vote, by_vote
from deepml._engine.averaging import Average, Averaging
from deepml._engine.faults import finished
from deepml._engine.flagged import FlaggedMetric
from deepml._engine.source import Source
from deepml._engine.state import State
from deepml._kernels import decode
from deepml._kernels.ranks import curves, levels
from deepml._kernels.ranks.levels import Levels
from deepml._kernels.rows import Rows, log_odds
from deepml._warnings import warn

__all__ = ["AUROC", "MeanAveragePrecision"]

# Classes are sorted in groups of about this many scores, which bounds the memory of `compute`.
_SCORES_AT_ONCE = 2**20

_OUT_OF_REACH = (
    "No probability can hold the best cut: {}. If the scores are neither logits nor "
    "probabilities, rescale them."
)


class PrecisionRecallCurve(NamedTuple):
    precision: Tensor
    recall: Tensor
    thresholds: Tensor


class RocCurve(NamedTuple):
    fpr: Tensor
    tpr: Tensor
    thresholds: Tensor


def _in_the_last_bin(points: curves.Points, bins: int) -> bool:
    cuts = points.thresholds[1:]
    return len(cuts) == 1 and bool(cuts[0] == curves.lower_edges(bins, logits=True)[-1])


class _RankingMetric(FlaggedMetric):
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    plot_legend_name = "Class"

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        bins: int | None = None,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        average: Average = "macro",
        include_background: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        settings = parse_settings(
            num_classes, is_multiclass, 0.5, from_logits, ignore_index, needs_scores=True
        )
        self._settings, self._from_logits = settings, settings.from_logits
        self._averaging = Averaging.parse(settings, average, include_background)
        self._multiclass = settings.task == "multiclass"
        self.num_classes = classes = int(num_classes)
        self._bins = 0 if bins is None else positive_int("bins", bins)
        if not self._bins:
            self._declare(f"flags_{settings.spelled()}", FLAGS)
            self._declare("scores", 0, classes, dtype=torch.float64)
            self._declare("targets", 0, 1 if self._multiclass else classes, dtype=torch.int32)
        elif from_logits is None:
            raise ValueError(
                "bins needs from_logits=True or False, because each score is binned as it arrives."
            )
        else:
            name = f"histogram{self._bins}_{settings.spelled()}"
            self._declare(name, FLAGS + classes * 2 * self._bins)

    @abstractmethod
    def _area(self, ranked: Levels) -> Tensor: ...

    @abstractmethod
    def _area_bounds(self, ranked: Levels) -> tuple[Tensor, Tensor]: ...

    def _measure(self, source: Source) -> State:
        if not self._bins:
            flags, rows = source.rows(self._settings)
            return flags, rows.scores.clone(), rows.target
        # One more cell takes the entries that do not count.
        tally = source.preds.new_zeros(len(self._tally) + 1, dtype=torch.int64)
        for flags, rows in source.rows_in_pieces(self._settings):
            tally[:FLAGS] += flags
            decode.add_histogram(tally[FLAGS:], torch.cat(list(map(self._cells, rows.pieces()))))
        return (tally[:-1],)

    def _cells(self, rows: Rows) -> Tensor:
        """Each score's place in the histogram, which is (class, negative | positive, bin)."""
        bins, device = self._bins, rows.scores.device
        odds = rows.scores.to(wide_float(device))
        if not self._from_logits:
            odds = curves.odds_of_probabilities(odds)
        elif self._multiclass:
            odds = log_odds(odds)
        cells = curves.bin_of(odds, bins)
        starts = torch.arange(self.num_classes, dtype=torch.int32, device=device) * (2 * bins)
        cells = cells.add_(rows.positive().int(), alpha=bins).add_(starts)
        return cells.masked_fill_(rows.target < 0, self.num_classes * 2 * bins)

    def _rows(self, state: State, logits: Vote) -> Rows:
        rows = Rows(*state[1:])
        if not self._multiclass or logits is False:
            return rows
        odds = torch.cat([log_odds(piece.scores) for piece in rows.pieces()])
        return Rows(by_vote(logits, rows.scores, odds), rows.target)

    def _histogram(self, state: State) -> Tensor:
        return state[0][FLAGS:].view(self.num_classes, 2, self._bins)

    def _ranked(self, state: State, logits: Vote) -> Iterator[Levels]:
        micro, averaged = self._averaging.average == "micro", self._averaging.only_averaged
        if self._bins:
            counts = self._histogram(state)
            counts = averaged(counts.movedim(0, -1), 0).sum(-1)[None] if micro else counts
            yield levels.of_histogram(*counts.unbind(1))
            return
        rows = self._rows(state, logits)
        positive = rows.positive()
        columns = [rows.scores, positive, ~positive & (rows.target >= 0)]
        if micro:
            columns[1:] = [averaged(marks, False) for marks in columns[1:]]
            columns = [column.reshape(-1, 1) for column in columns]
        step = max(1, _SCORES_AT_ONCE // max(1, len(columns[0])))
        for group in zip(*(column.T.split(step) for column in columns), strict=True):
            yield levels.of_scores(*(part.contiguous() for part in group))

    def _averaged(self, ranked: Iterator[Levels], area: Callable[[Levels], Tensor]) -> Tensor:
        areas, support = torch.cat([torch.stack([area(g), g.positives.sum(1)]) for g in ranked], 1)
        return self._averaging.mean(areas, support)

    def _value(self, state: State, logits: Vote) -> Tensor:
        return self._averaged(self._ranked(state, logits), self._area)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """A (low, high) that is certain to hold the exact value, in the shape of `compute()`."""
        with self._reading() as (state, logits):
            if self._bins:
                (ranked,) = self._ranked(state, logits)
                support = ranked.positives.sum(1)
                ends = [self._averaging.mean(end, support) for end in self._area_bounds(ranked)]
            else:
                ends = [self._value(state, logits)] * 2
            low, high = (finished(end, state[0]) for end in ends)
        # One step outward covers the rounding to float32.
        return low.nextafter(torch.zeros_like(low)), high.nextafter(torch.ones_like(high))

    def _points(self) -> list[curves.Points]:
        with self._reading() as (state, logits):
            state = [part.cpu() for part in state]
        if self._bins:
            cuts = curves.lower_edges(self._bins, bool(logits))
            points = [curves.points_of_histogram(counts, cuts) for counts in self._histogram(state)]
        else:
            rows = self._rows(state, logits)
            counted = (rows.target >= 0).expand_as(rows.scores)
            columns = zip(rows.scores.T, rows.positive().T, counted.T, strict=True)
            points = [
                curves.points_of_scores(s[kept], p[kept], bool(logits)) for s, p, kept in columns
            ]
        if state[0][NAN_SCORES]:
            return [curves.Points(*(part * math.nan for part in one)) for one in points]
        return points

    def best_threshold(self) -> Tensor:
        """The probability above which F1 is highest: float64, one for each class.

        Pass it as `threshold` to a binary or multilabel metric. It lies midway between two
        neighbouring scores, or on a bin's edge. A class with no positives gets 1.
        """
        best, losses, points = [], [], self._points()
        for tp, fp, thresholds in points:
            f1 = (2 * tp / (tp + fp + tp[-1])).nan_to_num(0)
            # No threshold reaches a point marked by -inf: a probability of 0, or a cut at logit 40.
            reachable = f1.masked_fill(thresholds < 0, -1)
            best.append(thresholds[reachable.argmax()])
            losses.append((f1.max().item() - reachable.max().item(), f1.max().item()))
        loss, unreached = max(losses)
        if loss > 0:
            warn(_OUT_OF_REACH.format(f"F1 is {unreached - loss:.4g} and not {unreached:.4g}"))
        elif self._bins > 2 and all(_in_the_last_bin(each, self._bins) for each in points):
            warn(_OUT_OF_REACH.format("all scores share the last bin"))
        return torch.stack(best).squeeze(0)

    def _one_or_each(self, each: list[Any]) -> Any:
        return each if self.num_classes > 1 else each[0]


class MeanAveragePrecision(_RankingMetric):
    """The precision at each positive, averaged over the positives and then over the classes.

    Takes scores (N, C, ...) against labels (N, ...), or binary or multilabel scores against 0/1
    targets of their shape. This is no detection metric. A class with no positives is left out.

    Args:
        bins: None keeps every score and is exact. A number keeps a histogram of that many bins
            for each class, and needs `from_logits`; `bounds()` then brackets the exact value.
            `ConfusionMetric` describes the other arguments.

    >>> metric = MeanAveragePrecision()
    >>> metric(torch.tensor([0.9, 0.6, 0.2]), torch.tensor([1, 0, 1]))
    tensor(0.8333)
    >>> metric.best_threshold()
    tensor(0.1000, dtype=torch.float64)
    """

    def _area(self, ranked: Levels) -> Tensor:
        return levels.average_precision(ranked)

    def _area_bounds(self, ranked: Levels) -> tuple[Tensor, Tensor]:
        return levels.average_precision_bounds(ranked)

    def _curves(self) -> list[PrecisionRecallCurve]:
        return [
            PrecisionRecallCurve((tp / (tp + fp)).where(tp + fp != 0, 1), tp / tp[-1], thresholds)
            for tp, fp, thresholds in self._points()
        ]

    def curve(self) -> PrecisionRecallCurve | list[PrecisionRecallCurve]:
        """(precision, recall, thresholds), by falling probability. A list for several classes."""
        return self._one_or_each(self._curves())

    def plot_curve(self, ax: Any = None) -> Any:
        """Draw precision against recall for each class. Returns (figure, axes)."""
        lines = [(curve.recall.numpy(), curve.precision.numpy()) for curve in self._curves()]
        return plotting.curves(lines, "Recall", "Precision", ax, steps=True)


class AUROC(_RankingMetric):
    """The chance that a positive outscores a negative, a tie counting half. One class against all.

    Takes scores (N, C, ...) against labels (N, ...), or binary or multilabel scores against 0/1
    targets of their shape. A class with no positives or no negatives is left out.
    `MeanAveragePrecision` describes the arguments.

    >>> AUROC()(torch.tensor([0.9, 0.6, 0.2]), torch.tensor([1, 0, 1]))
    tensor(0.5000)
    """

    def _area(self, ranked: Levels) -> Tensor:
        return levels.roc_area(ranked)

    def _area_bounds(self, ranked: Levels) -> tuple[Tensor, Tensor]:
        return levels.roc_area(ranked, 0), levels.roc_area(ranked, 1)

    def _curves(self) -> list[RocCurve]:
        return [RocCurve(fp / fp[-1], tp / tp[-1], cuts) for tp, fp, cuts in self._points()]

    def curve(self) -> RocCurve | list[RocCurve]:
        """(fpr, tpr, thresholds), by falling probability. A list for several classes."""
        return self._one_or_each(self._curves())

    def plot_curve(self, ax: Any = None) -> Any:
        """Draw the ROC curve of each class. Returns (figure, axes)."""
        lines = [(curve.fpr.numpy(), curve.tpr.numpy()) for curve in self._curves()]
        return plotting.curves(lines, "False positive rate", "True positive rate", ax, steps=False)

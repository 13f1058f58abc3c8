"""Metrics of the order of scores: exact from all of them, or bounded from a histogram."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepml import plotting
from deepml._batch.arguments import number, positive_int
from deepml._batch.devices import wide_float
from deepml._batch.options import IgnoreIndex, parse_settings
from deepml._batch.tally import FLAGS, NAN_SCORES, OUTSIDE_UNIT, IsLogits, as_interpreted
from deepml._engine.averaging import Average, Averaging
from deepml._engine.faults import finished
from deepml._engine.metric import StreamingMetric
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels import ranks
from deepml._kernels.histograms import add_to_cells
from deepml._kernels.ranks import Levels
from deepml._kernels.rows import Entries, log_odds
from deepml._per_sample import wording
from deepml._per_sample.base import ReportContext, Scoring, mean_rules
from deepml._per_sample.ranks import Ranked, ScoreRows
from deepml._per_sample.wording import Wording
from deepml._stats.intervals import Kind
from deepml._warnings import warn

__all__ = ["AUROC", "MeanAveragePrecision", "SensitivityAtSpecificity"]

# Classes are sorted in groups of about this many scores, which bounds the memory of `compute`.
_SCORES_AT_ONCE = 2**20

_OUT_OF_REACH = (
    "No probability can hold the best cut: {}. If the scores are neither logits nor "
    "probabilities, use best_threshold(raw=True), without bins."
)


class PrecisionRecallCurve(NamedTuple):
    precision: Tensor
    recall: Tensor
    thresholds: Tensor


class RocCurve(NamedTuple):
    fpr: Tensor
    tpr: Tensor
    thresholds: Tensor


class OperatingPoint(NamedTuple):
    threshold: Tensor
    sensitivity: Tensor
    specificity: Tensor


def _in_the_last_bin(points: ranks.Points, bins: int, raw: bool) -> bool:
    cuts = points.thresholds[1:]
    return len(cuts) == 1 and bool(cuts[0] == ranks.lower_edges(bins, True, raw)[-1])


class _RankingMetric(StreamingMetric):
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    plot_legend_name = "Class"

    # These select the method of its interval.
    _kind, _of_roc = Kind.COUNTED, True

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
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(sample_weights=sample_weights, **kwargs)
        settings = parse_settings(
            num_classes, is_multiclass, 0.5, from_logits, ignore_index, needs_scores=True
        )
        self._settings = settings._replace(binned=bool(bins))
        self._from_logits = settings.from_logits
        self._averaging = Averaging.parse(settings, average, include_background)
        self._multiclass = settings.task == "multiclass"
        self.num_classes = classes = int(num_classes)
        self._bins = 0 if bins is None else positive_int("bins", bins)
        if not self._bins:
            self._declare(f"flags_{settings.spelled()}", FLAGS)
            self._declare("scores", 0, classes, dtype=torch.float64)
            self._declare("targets", 0, 1 if self._multiclass else classes, dtype=torch.int32)
            if sample_weights:
                self._declare("weights", 0, 1, dtype=torch.float64)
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
        weights = self._weights(source)
        if not self._bins:
            flags, rows = source.rows(self._settings, weights)
            return [flags, rows.scores.clone(), *(part for part in rows[1:] if part is not None)]
        # One more cell takes the entries that do not count.
        dtype = torch.int64 if weights is None else weights.dtype
        tally = source.preds.new_zeros(len(self._tally) + 1, dtype=dtype)
        for flags, rows in source.rows_in_pieces(self._settings, weights):
            tally[:FLAGS] += flags
            cells = torch.cat([self._cells(piece) for piece in rows.pieces()])
            add_to_cells(tally[FLAGS:], cells, rows.weights)
        return (tally[:-1],)

    def _order(self, scores: Tensor, logits: bool) -> Tensor:
        """Turn scores (M, C) into what is ranked: bins, or values comparable across samples."""
        if self._bins:
            scores = scores.to(wide_float(scores.device))
        if logits and self._multiclass:
            scores = log_odds(scores)
        if not self._bins:
            return scores
        return ranks.bin_of(scores if logits else ranks.odds_of_probabilities(scores), self._bins)

    def _scoring(self, context: ReportContext) -> Scoring:
        rules = mean_rules(self._averaging, self.num_classes)
        score = functools.partial(
            Ranked, area=self._area, rules=rules, kind=self._kind, of_roc=self._of_roc
        )
        rows = ScoreRows(context, self._settings, self._order)
        return Scoring(rows, score, self._averaging.average is None)

    def _in_words(self) -> Wording:
        text = wording.by_default(self)
        if self._bins:
            text = text.plus(f"scores are rounded into {self._bins:,} bins, within which they tie")
        if self.num_classes == 1 or self._averaging.average == "micro":
            return text
        lacking = "positives or without negatives" if self._of_roc else "positives"
        return text._replace(
            of_the_mean=(*text.of_the_mean, f"a class without {lacking} is left out")
        )

    def _cells(self, rows: Entries) -> Tensor:
        """Return each score's index in the histogram (class, negative | positive, bin)."""
        bins, device = self._bins, rows.scores.device
        cells = self._order(rows.scores, bool(self._from_logits))
        starts = torch.arange(self.num_classes, dtype=torch.int32, device=device) * (2 * bins)
        cells = cells.add_(rows.positive().int(), alpha=bins).add_(starts)
        return cells.masked_fill_(rows.target < 0, self.num_classes * 2 * bins)

    def _rows(self, state: State, logits: IsLogits) -> Entries:
        rows = Entries(*state[1:])
        if not self._multiclass or logits is False:
            return rows
        odds = torch.cat([log_odds(piece.scores) for piece in rows.pieces()])
        return rows._replace(scores=as_interpreted(logits, rows.scores, odds))

    def _histogram(self, state: State, pooled: bool) -> Tensor:
        counts = state[0][FLAGS:].view(self.num_classes, 2, self._bins)
        if pooled:
            return self._averaging.only_averaged(counts.movedim(0, -1), 0).sum(-1)[None]
        return counts

    def _ranked(self, state: State, logits: IsLogits) -> Iterator[Levels]:
        micro, averaged = self._averaging.average == "micro", self._averaging.only_averaged
        if self._bins:
            yield ranks.levels_of_histogram(*self._histogram(state, micro).unbind(1))
            return
        rows = self._rows(state, logits)
        positive = rows.positive()
        columns = [rows.scores, positive, ~positive & (rows.target >= 0)]
        if rows.weights is not None:
            columns[1:] = [marks * rows.weights for marks in columns[1:]]
        rank = ranks.levels_of_scores if rows.weights is None else ranks.levels_of_weighted_scores
        if micro:
            columns[1:] = [averaged(marks, 0) for marks in columns[1:]]
            columns = [column.reshape(-1, 1) for column in columns]
        step = max(1, _SCORES_AT_ONCE // max(1, len(columns[0])))
        for group in zip(*(column.T.split(step) for column in columns), strict=True):
            yield rank(*(part.contiguous() for part in group))

    def _averaged(self, ranked: Iterator[Levels], area: Callable[[Levels], Tensor]) -> Tensor:
        areas, support = torch.cat([torch.stack([area(g), g.positives.sum(1)]) for g in ranked], 1)
        return self._averaging.mean(areas, support)

    def _value(self, state: State, logits: IsLogits) -> Tensor:
        return self._averaged(self._ranked(state, logits), self._area)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """Return (low, high), certain to hold the exact value, in the shape of `compute()`."""
        state, logits = self._checked_total()
        if self._bins:
            (ranked,) = self._ranked(state, logits)
            support = ranked.positives.sum(1)
            ends = [self._averaging.mean(end, support) for end in self._area_bounds(ranked)]
        else:
            ends = [self._value(state, logits)] * 2
        low, high = (finished(end, state[0]) for end in ends)
        # One step outward covers the rounding to float32.
        return low.nextafter(torch.zeros_like(low)), high.nextafter(torch.ones_like(high))

    def _points(self, raw: bool, pooled: bool = False) -> list[ranks.Points]:
        state, logits = self._checked_total()
        state = [part.cpu() for part in state]
        raw = raw or (self._from_logits is False and bool(state[0][OUTSIDE_UNIT]))
        if raw and logits and self._multiclass:
            warn(
                "Multiclass logits are ranked by their log-odds against the other classes, so the "
                "raw cuts are on that scale. is_multiclass=False ranks the scores as they are."
            )
        if self._bins:
            cuts = ranks.lower_edges(self._bins, bool(logits), raw)
            histogram = self._histogram(state, pooled)
            points = [ranks.points_of_histogram(counts, cuts, raw) for counts in histogram]
        else:
            rows = self._rows(state, logits)
            weights = torch.ones_like(rows.target[:, :1]) if rows.weights is None else rows.weights
            weights = (weights * (rows.target >= 0)).expand_as(rows.scores)
            parts = [rows.scores, rows.positive(), weights]
            if pooled:
                parts[2] = self._averaging.only_averaged(weights, 0)
            columns = [part.reshape(1, -1) if pooled else part.T for part in parts]
            scale: ranks.Scale = "raw" if raw else "logits" if logits else "probabilities"
            points = list(map(functools.partial(ranks.points_of_scores, scale=scale), *columns))
        if state[0][NAN_SCORES]:
            return [ranks.Points(*(part * math.nan for part in one)) for one in points]
        return points

    def best_threshold(self, *, raw: bool = False) -> Tensor:
        """Return the probability above which F1 is highest: float64, one for each class.

        Pass it as `threshold` to a binary or multilabel metric. It lies midway between two
        neighbouring scores, or on a bin's edge. A class with no positives gets 1.

        Args:
            raw: Give the cut on the scores' own scale, for use as `scores > cut`. A class with no
                positives then gets infinity.
        """
        best, losses, points = [], [], self._points(raw)
        for tp, fp, thresholds in points:
            f1 = (2 * tp / (tp + fp + tp[-1])).nan_to_num(0)
            # No threshold reaches a point marked by -inf: a probability of 0, or a cut at logit 40.
            reachable = f1.masked_fill(thresholds.isneginf(), -1)
            best.append(thresholds[reachable.argmax()])
            losses.append((f1.max().item() - reachable.max().item(), f1.max().item()))
        loss, unreached = max(losses)
        if loss > 0:
            warn(_OUT_OF_REACH.format(f"F1 is {unreached - loss:.4g} and not {unreached:.4g}"))
        elif self._bins > 2 and all(_in_the_last_bin(each, self._bins, raw) for each in points):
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
            for each class, and needs `from_logits`; `bounds()` then brackets the exact value. Bins
            are equally wide in log-odds from -18 to 18, and scores beyond share the end bins.
            `ConfusionMetric` describes the other arguments.

    >>> metric = MeanAveragePrecision()
    >>> metric(torch.tensor([0.9, 0.6, 0.2]), torch.tensor([1, 0, 1]))
    tensor(0.8333)
    >>> metric.best_threshold()
    tensor(0.1000, dtype=torch.float64)
    """

    _description = "average precision, without interpolation"
    _of_roc = False

    def _area(self, ranked: Levels) -> Tensor:
        return ranks.average_precision(ranked)

    def _area_bounds(self, ranked: Levels) -> tuple[Tensor, Tensor]:
        return ranks.average_precision_bounds(ranked, lightest=0 if self._weighted else 1)

    def _curves(self, raw: bool = False) -> list[PrecisionRecallCurve]:
        return [
            PrecisionRecallCurve((tp / (tp + fp)).where(tp + fp != 0, 1), tp / tp[-1], thresholds)
            for tp, fp, thresholds in self._points(raw)
        ]

    def curve(self, *, raw: bool = False) -> PrecisionRecallCurve | list[PrecisionRecallCurve]:
        """Return (precision, recall, thresholds) by falling probability, or a list by class.

        With `raw`, the thresholds are on the scores' own scale.
        """
        return self._one_or_each(self._curves(raw))

    def plot_curve(self, ax: Any = None) -> Any:
        """Draw precision against recall for each class. Returns (figure, axes)."""
        lines = [(curve.recall.numpy(), curve.precision.numpy()) for curve in self._curves()]
        return plotting.curves(lines, "Recall", "Precision", ax, steps=True)


class _RocMetric(_RankingMetric):
    def _curves(self, raw: bool = False) -> list[RocCurve]:
        return [RocCurve(fp / fp[-1], tp / tp[-1], cuts) for tp, fp, cuts in self._points(raw)]

    def curve(self, *, raw: bool = False) -> RocCurve | list[RocCurve]:
        """Return (fpr, tpr, thresholds) by falling probability, or a list by class.

        With `raw`, the thresholds are on the scores' own scale.
        """
        return self._one_or_each(self._curves(raw))

    def plot_curve(self, ax: Any = None) -> Any:
        """Draw the ROC curve of each class. Returns (figure, axes)."""
        lines = [(curve.fpr.numpy(), curve.tpr.numpy()) for curve in self._curves()]
        return plotting.curves(lines, "False positive rate", "True positive rate", ax, steps=False)


class AUROC(_RocMetric):
    """The chance that a positive outscores a negative, a tie counting half. One class against all.

    Takes scores (N, C, ...) against labels (N, ...), or binary or multilabel scores against 0/1
    targets of their shape. A class with no positives or no negatives is left out.
    `MeanAveragePrecision` describes the arguments.

    >>> AUROC()(torch.tensor([0.9, 0.6, 0.2]), torch.tensor([1, 0, 1]))
    tensor(0.5000)
    """

    _description = "the area under the ROC curve, in which a tie counts half"

    def _area(self, ranked: Levels) -> Tensor:
        return ranks.roc_area(ranked)

    def _area_bounds(self, ranked: Levels) -> tuple[Tensor, Tensor]:
        return ranks.roc_area(ranked, 0), ranks.roc_area(ranked, 1)


class SensitivityAtSpecificity(_RocMetric):
    """The highest sensitivity of any cut whose specificity is at least `specificity`.

    The cut is chosen on the data that is scored, and `operating_point` gives it. Takes what `AUROC`
    takes. With `bins`, only their edges are cuts. A class with no positives or no negatives is left
    out.

    >>> scores, target = torch.tensor([0.9, 0.8, 0.6, 0.4, 0.2]), torch.tensor([1, 0, 1, 0, 1])
    >>> SensitivityAtSpecificity(specificity=0.5)(scores, target)
    tensor(0.6667)
    """

    _description = "the highest sensitivity at a specificity of at least {0.specificity:g}"
    _kind, _read_on_use = Kind.STEPPED, ("specificity",)

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        specificity: float,
        **kwargs: Any,
    ) -> None:
        self.specificity = number("specificity", specificity)
        if not 0 <= self.specificity <= 1:
            raise ValueError(f"specificity must lie in [0, 1], such as 0.9, got {specificity!r}.")
        super().__init__(num_classes, is_multiclass, **kwargs)

    def _area(self, ranked: Levels) -> Tensor:
        return ranks.sensitivity(ranked, self.specificity)

    def _area_bounds(self, ranked: Levels) -> tuple[Tensor, Tensor]:
        # At best, a bin's positives come before all its negatives.
        return self._area(ranked), self._area(ranked._replace(fp=ranked.fp - ranked.negatives))

    def operating_point(self, *, raw: bool = False) -> OperatingPoint:
        """Return (threshold, sensitivity, specificity) of the scored cut, for each class.

        Of equally sensitive cuts it is the most specific. `average="micro"` has one cut for all
        classes. A class with no positives or no negatives gets NaN. `best_threshold` describes the
        threshold and `raw`.

        >>> metric = SensitivityAtSpecificity(specificity=0.5)
        >>> metric.update(torch.tensor([0.75, 0.5, 0.25]), torch.tensor([1, 0, 0]))
        >>> metric.operating_point().threshold
        tensor(0.6250, dtype=torch.float64)
        """
        points = []
        for tp, fp, cuts in self._points(raw, pooled=self._averaging.average == "micro"):
            at = tp.where(ranks.is_specific(fp, fp[-1], self.specificity), 0).argmax()
            point = torch.stack([cuts[at], tp[at] / tp[-1], 1 - fp[at] / fp[-1]])
            points.append(point.masked_fill(point.isnan().any(), math.nan))
        cuts, sensitivity, specificity = torch.stack(points, 1).squeeze(1)
        if not raw and cuts.isneginf().any():
            warn(
                "No probability can hold the cut, so its threshold is NaN. Use "
                "operating_point(raw=True), without bins."
            )
            cuts = cuts.masked_fill(cuts.isneginf(), math.nan)
        return OperatingPoint(cuts, sensitivity.float(), specificity.float())

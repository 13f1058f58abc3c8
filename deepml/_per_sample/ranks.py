"""Ranking scores such as AUROC. Each class is sorted once, and resamples only reweight it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from deepml._batch.options import Settings
from deepml._batch.tally import IsLogits
from deepml._engine.averaging import Averaging
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels import rows as scored
from deepml._kernels.ranks import Levels
from deepml._per_sample.base import (
    Label,
    ReportContext,
    Rows,
    Samples,
    Score,
    Values,
    no_rows,
    units_of_a_mean,
)
from deepml._per_sample.sums import Histogram, Weights
from deepml._stats.intervals import Kind, Traits
from deepml._stats.resampling import Array

# Resamples are scored about this many cells at a time, which stay in a CPU's cache.
_CELLS_AT_ONCE = 2**19
_OF_PIXELS = (
    "It ranks pixels, so a report would have to keep and resample every pixel's score. Use it "
    "beside the report, in a MetricSet."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Ranking(Samples):
    """The scores to rank, and masks of the positives and negatives. Each is (N, C) on the CPU."""

    scores: Tensor
    positive: Tensor
    negative: Tensor


class ScoreRows(Rows):
    def __init__(
        self, context: ReportContext, settings: Settings, order: Callable[[Tensor, bool], Tensor]
    ) -> None:
        """Define the rows. `order(scores, is_logits)` gives the values (N, C) to rank."""
        self._settings, self._order = context.agreed(settings), order
        if context.masks and not context.is_open:
            raise ValueError(_OF_PIXELS)
        self.from_logits, classes = settings.from_logits, settings.classes or 1
        self._labels = labels = 1 if settings.task == "multiclass" else classes
        self.empty = {
            context.named("scores", settings.spelled()): no_rows(classes, dtype=torch.float64),
            context.named("targets", settings.spelled()): no_rows(labels, dtype=torch.int32),
        }

    def identity(self) -> Hashable:
        return super().identity(), self._order

    def measure(self, source: Source) -> State:
        flags, rows = source.rows(self._settings)
        if len(rows.scores) != len(source.given):
            raise ValueError(f"A ranking metric got several entries a sample. {_OF_PIXELS}")
        target = rows.target.int().reshape(len(rows.scores), self._labels)
        return flags, rows.scores.clone(), target

    def samples(self, rows: State, logits: IsLogits, sample_weight: Tensor | None) -> Ranking:
        entries = scored.Entries(*(part.cpu() for part in rows))
        positive = entries.positive()
        order = torch.cat([self._order(piece.scores, bool(logits)) for piece in entries.pieces()])
        weight = None if sample_weight is None else sample_weight.cpu().double()
        order = order if order.is_floating_point() else order.double()
        return Ranking(weight, order, positive, ~positive & (entries.target >= 0))


Sides = tuple[Tensor, ...]  # scores, positive, negative


class _Ladder:
    """One class's entries (N, K), each placed among the distinct scores of its positives."""

    def __init__(self, sides: Sides, sample_weight: Tensor | None, of_roc: bool) -> None:
        scores, positive, negative = sides
        falling = scores.neg().contiguous()
        steps = torch.from_numpy(np.unique(falling[positive].numpy()))
        above = torch.searchsorted(steps, falling)
        tied = torch.cat([steps, steps.new_full((1,), math.nan)])[above] == falling
        count = len(steps)
        if of_roc:
            # Merge the steps that have no negative on or between them.
            starts = torch.zeros(count + 1, dtype=torch.int64, device="cpu")
            for places in ([0, count], above[negative], above[negative & tied] + 1):
                starts[places] = 1
            merged = starts.cumsum(0) - 1
            above, count = merged[above], int(merged[-1])
        self._steps = count = max(1, count)
        # Positives on each step; negatives on it; negatives just above it, or below all steps.
        cells = above + count * torch.where(positive, 0, 2 - tied.long())
        self._cells = cells.where(positive | negative, 3 * count + 1)
        self._histogram = Histogram(self._cells, 3 * count + 1, sample_weight)

    def levels(self, weights: Weights) -> Levels:
        counts = self._histogram.under(weights).split([self._steps] * 3 + [1], 1)
        positives, tied, above, below = counts
        fp = (tied + above).cumsum_(1)
        return Levels(positives, tied, positives.cumsum(1), fp, fp[:, -1:] + below)

    def areas(self, weights: Weights, area: Callable[[Levels], Tensor]) -> Tensor:
        """Return the area and the number of positives under each row of weights, as (2, R)."""
        rows = max(2, _CELLS_AT_ONCE // self._histogram.size)  # One row would use one thread.
        runs = map(self.levels, weights.split(rows))
        return torch.cat([torch.stack([area(run), run.tp[:, -1]]) for run in runs], 1)

    def placements(self) -> Tensor:
        """Return the share of the other side that each entry (N, K) is rightly ranked against."""
        positives, tied, tp, fp, negatives = (
            part[0]
            for part in self.levels(self._cells.new_ones(1, len(self._cells), dtype=torch.float64))
        )
        beaten = 1 - (fp - tied / 2) / negatives
        ahead = torch.cat([tp - positives / 2, tp - positives, tp[-1:]]) / tp[-1]
        return torch.cat([beaten, ahead, tp.new_full((1,), math.nan)])[self._cells]


@dataclasses.dataclass(frozen=True, eq=False)
class Ranked(Score):
    samples: Ranking
    area: Callable[[Levels], Tensor]
    rules: Averaging
    kind: Kind = Kind.COUNTED
    # Whether it is read off the ROC curve, so that the rarer side limits its degrees of freedom.
    of_roc: bool = True

    @property
    def of_one_sample(self) -> bool:
        return False

    @functools.cached_property
    def _sides(self) -> list[Sides]:
        samples = self.samples
        if self.rules.average == "micro":
            marks = samples.positive, samples.negative
            return [(samples.scores, *(self.rules.only_averaged(mark, False) for mark in marks))]
        parts = samples.scores, samples.positive, samples.negative
        return list(zip(*(part.split(1, 1) for part in parts), strict=True))

    @functools.cached_property
    def _ladders(self) -> dict[int, _Ladder]:
        return {}

    def _ladder(self, label: int) -> _Ladder:
        if label not in self._ladders:
            self._ladders[label] = _Ladder(
                self._sides[label], self.samples.sample_weight, self.of_roc
            )
        return self._ladders[label]

    def under(self, weights: Weights) -> Values:
        weights = weights.cpu().double() if isinstance(weights, Tensor) else weights
        each = [self._ladder(at).areas(weights, self.area) for at in range(len(self._sides))]
        areas, positives = torch.stack(each, 2)
        overall = self.rules.mean(areas, positives)
        return Values(overall, None if self.rules.average == "micro" else areas)

    def one_under(self, weights: Weights, label: int | None) -> Tensor:
        if label is None:
            return self.under(weights).overall
        return self._ladder(label).areas(weights, self.area)[0]

    def traits(self, unit_of_sample: Array) -> dict[Label, Traits]:
        weight = self.samples.sample_weight

        def units(marks: Tensor) -> int:
            marked = marks.any(1) if weight is None else marks.any(1) & (weight > 0)
            return int(np.count_nonzero(np.bincount(unit_of_sample[marked.numpy()])))

        def resting_on(count: float) -> Traits:
            return Traits(self.kind, 0, 1, count, count - 1 if self.of_roc else math.inf)

        counts = np.array([min(units(yes), units(no)) for _, yes, no in self._sides])
        if self.rules.average == "micro":
            return {None: resting_on(counts[0])}
        averaged = self.rules.only_averaged(torch.from_numpy(counts), 0).numpy()
        present = averaged[averaged > 0] if averaged.any() else averaged
        whole = units_of_a_mean(present) if self.rules.average == "macro" else present.sum()
        return {None: resting_on(whole), **dict(enumerate(map(resting_on, counts)))}

    def each(self, label: int | None) -> Tensor:
        labels = range(len(self._sides)) if label is None else [label]
        return torch.cat([self._ladder(at).placements() for at in labels], 1).nanmean(1)

    def placements(self, label: int | None) -> tuple[Array, Array] | None:
        is_one_curve = label is not None or self.samples.scores.shape[1] == 1
        if not (self.of_roc and self.kind is Kind.COUNTED and is_one_curve):
            return None
        each, (_, positive, negative) = self.each(label), self._sides[label or 0]
        return each[positive[:, 0]].numpy(), each[negative[:, 0]].numpy()

    def evidence(self, label: int | None) -> Tensor:
        return self.samples.scores if label is None else self.samples.scores[:, label]

    def beside(self, other: "Ranked") -> tuple["Ranked", "Ranked"]:
        """Replace the scores by their ranks, which two models have on one scale."""
        return self.of_ranks(), other.of_ranks()

    def of_ranks(self) -> "Ranked":
        from scipy.stats import rankdata

        ranks = []
        for scores, positive, negative in self._sides:
            counted, ranked = (positive | negative).numpy(), np.zeros(scores.shape)
            ranked[counted] = rankdata(scores.numpy()[counted])
            ranks.append(torch.from_numpy(ranked))
        samples = dataclasses.replace(self.samples, scores=torch.cat(ranks, 1))
        return dataclasses.replace(self, samples=samples)

"""Metrics that are one formula on all classes at once."""

import functools
import math
from abc import abstractmethod
from typing import Any, Literal

import torch
from torch import Tensor

from deepml._batch.arguments import number, one_of
from deepml._batch.devices import wide_float, without_autocast
from deepml._batch.options import (
    IgnoreIndex,
    Threshold,
    parse_settings,
)
from deepml._batch.samples import in_range
from deepml._batch.tally import FLAGS, Form, IsLogits
from deepml._engine.counting import CountingMetric
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._per_sample import wording
from deepml._per_sample.base import ReportContext, Scoring, Values
from deepml._per_sample.counts import WholeMatrix, count_rows
from deepml._per_sample.terms import Summed, TermRows, cost_terms, entries
from deepml._per_sample.wording import Wording
from deepml._stats.intervals import Kind


class _WholeMatrixMetric(CountingMetric):
    """A formula on all classes at once. A multilabel task gives the mean over its labels."""

    # A mistake costs this power of the distance between labels. Above 0, that needs the matrix.
    _power = 0
    _is_mean_recall = False

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        zero_division: float = 0.0,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        settings = settings._replace(dense=self._power > 0)
        super().__init__(settings, sample_weights=sample_weights, **kwargs)
        self._zero_division = number("zero_division", zero_division)

    @abstractmethod
    def _score(self, hits: Tensor, predicted: Tensor, targets: Tensor, total: Tensor) -> Tensor: ...

    def _value(self, state: State, logits: IsLogits) -> Tensor:
        return self._of_cells(self._form, self._wide(state[0][None, FLAGS:]), logits)[0]

    def _wide(self, cells: Tensor) -> Tensor:
        return (in_range(cells) if self._weighted else cells).to(wide_float(cells.device))

    def _of_cells(self, form: Form, cells: Tensor, logits: IsLogits = False) -> Tensor:
        """Compute the score (R,) from a tally's cells (R, cells)."""
        hits, predicted, targets = form.margins(cells, logits)
        total = targets.sum(-1, keepdim=True)
        scores = self._score(hits, predicted, targets, total)
        scores = scores.masked_fill(scores.isnan(), self._zero_division)
        scores = scores.masked_fill(total[..., 0] == 0, math.nan)
        return scores.nanmean(1) if form.layout == "binary" else scores

    def _scoring(self, context: ReportContext) -> Scoring:
        bounds = self.plot_lower_bound or 0, 1
        score = functools.partial(
            WholeMatrix, formula=self._of_cells, bounds=bounds, is_mean_recall=self._is_mean_recall
        )
        return Scoring(count_rows(context, self._settings), score)


def _covariance(hits: Tensor, predicted: Tensor, targets: Tensor, total: Tensor) -> Tensor:
    """Compute the covariance as tp tn - fp fn, which stays accurate if one class dominates."""
    fp, fn = predicted - hits, targets - hits
    return (hits * (total - targets - fp) - fp * fn).sum(-1)


class BalancedAccuracy(_WholeMatrixMetric):
    """The mean recall of the classes in the targets. Binary tasks count both of their classes.

    Takes scores (N, C, ...) or labels (N, ...). `ConfusionMetric` describes the arguments.

    >>> BalancedAccuracy()(torch.tensor([0, 0, 0, 0]), torch.tensor([0, 0, 0, 1]))
    tensor(0.5000)
    """

    _description = "the mean recall of the classes in the targets"
    _is_mean_recall = True

    def _score(self, hits: Tensor, predicted: Tensor, targets: Tensor, total: Tensor) -> Tensor:
        return (hits / targets).nanmean(-1)


class MatthewsCorrCoef(_WholeMatrixMetric):
    """The correlation of predictions and targets, from -1 to 1, over all classes at once.

    Takes scores (N, C, ...) or labels (N, ...). `ConfusionMetric` describes the arguments.

    >>> MatthewsCorrCoef()(torch.tensor([1, 0, 0, 0]), torch.tensor([1, 1, 0, 0]))
    tensor(0.5774)
    """

    _description = "Matthews' correlation coefficient"
    plot_lower_bound = -1.0

    def _score(self, hits: Tensor, predicted: Tensor, targets: Tensor, total: Tensor) -> Tensor:
        # Predictions of a void label are one more predicted class.
        columns = torch.cat([predicted, total - predicted.sum(-1, keepdim=True)], -1)
        spread = [(margin * (total - margin)).sum(-1).sqrt() for margin in (columns, targets)]
        scores = _covariance(hits, predicted, targets, total) / (spread[0] * spread[1])
        # Sums of weights round, which would leave a constant prediction some spread.
        is_constant = columns.amax(-1) >= total[..., 0] * (1 - 1e-15)
        return scores.masked_fill(is_constant, math.nan)


class CohenKappa(_WholeMatrixMetric):
    """Agreement beyond what chance gives: 1 is perfect and 0 is chance.

    Takes scores (N, C, ...) or labels (N, ...).

    Args:
        weights: For classes that are grades, a mistake costs the distance between the two labels
            ("linear") or its square ("quadratic"). With None, all mistakes cost the same.
            `ConfusionMetric` describes the other arguments.

    >>> CohenKappa()(torch.tensor([1, 0, 0, 0]), torch.tensor([1, 1, 0, 0]))
    tensor(0.5000)
    >>> CohenKappa(3, weights="quadratic")(torch.tensor([0, 1, 1]), torch.tensor([0, 1, 2]))
    tensor(0.6667)
    """

    _description = "Cohen's kappa"
    plot_lower_bound = -1.0

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        zero_division: float = 0.0,
        weights: Literal["linear", "quadratic"] | None = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        one_of("weights", weights, (None, "linear", "quadratic"))
        # Between the two sides of a binary task there is only one distance.
        if weights and is_multiclass is not False and num_classes != 1:
            self._power = 1 if weights == "linear" else 2
        super().__init__(
            num_classes,
            is_multiclass,
            threshold=threshold,
            from_logits=from_logits,
            ignore_index=ignore_index,
            zero_division=zero_division,
            sample_weights=sample_weights,
            **kwargs,
        )

    def _in_words(self) -> Wording:
        weights = "", ", with linear weights", ", with quadratic weights"
        return wording.by_default(self).plus(meaning=weights[self._power])

    def _score(self, hits: Tensor, predicted: Tensor, targets: Tensor, total: Tensor) -> Tensor:
        by_chance = (targets * (total - predicted)).sum(-1)
        return _covariance(hits, predicted, targets, total) / by_chance

    def _costs(self, like: Tensor) -> Tensor:
        """Return each mistake's cost (C, C + 1). Predicting the void label costs the most."""
        classes = self._form.classes
        labels = torch.arange(classes + 1, dtype=like.dtype, device=like.device)
        distances = (labels[:-1, None] - labels).abs()
        distances[:, -1] = classes - 1
        return distances**self._power

    def _of_costs(self, cost: Tensor, predicted: Tensor, targets: Tensor) -> Tensor:
        """Compute kappa from the summed cost of the mistakes (...) and the margins (..., C)."""
        total = targets.sum(-1)
        columns = torch.cat([predicted, (total - predicted.sum(-1)).clamp(min=0)[..., None]], -1)
        with without_autocast(cost.device):
            by_chance = (targets @ self._costs(cost) * columns).sum(-1) / total
        scores = 1 - cost / by_chance
        scores = scores.masked_fill(scores.isnan(), self._zero_division)
        return scores.masked_fill(total == 0, math.nan)

    def _value(self, state: State, logits: IsLogits) -> Tensor:
        if not self._power:
            return super()._value(state, logits)
        matrix = self._wide(self._matrix(state[0], logits))
        cost = (matrix * self._costs(matrix)).sum()
        return self._of_costs(cost, matrix.sum(0)[:-1], matrix.sum(1))

    def _scoring(self, context: ReportContext) -> Scoring:
        if not self._power:
            return super()._scoring(context)
        settings = context.agreed(self._settings)

        def read(source: Source) -> State:
            like = source.preds.new_zeros((), dtype=wide_float(source.preds.device))
            return cost_terms(source, settings, self._costs(like))

        def formula(sums: Tensor) -> Values:
            return Values(self._of_costs(sums[:, 0].sum(1), sums[:, 1], sums[:, 2]), None)

        rows = TermRows(
            context.named(f"cost{self._power}_terms", settings.spelled()),
            (1, 3, self._form.classes),
            read,
        )
        return Scoring(
            rows,
            functools.partial(
                Summed, formula=formula, size=entries, kind=Kind.COUNTED, bounds=(-1, 1)
            ),
        )

"""Classification metrics from confusion counts."""

import functools
import math
from abc import abstractmethod
from typing import Any, Literal

import torch
from torch import Tensor

from deepml import plotting
from deepml._batch.arguments import number, one_of, positive_float, positive_int
from deepml._batch.devices import on_host, wide_float, without_autocast
from deepml._batch.options import (
    ClassNames,
    IgnoreIndex,
    Threshold,
    parse_class_names,
    parse_settings,
    spell,
)
from deepml._batch.samples import in_range
from deepml._batch.tally import FLAGS, Form, Vote
from deepml._engine import averaging
from deepml._engine.averaging import Counts
from deepml._engine.counting import CountingMetric
from deepml._engine.metric import built_in
from deepml._engine.source import Source
from deepml._engine.state import State
from deepml._per_sample import mistakes
from deepml._per_sample.base import Frame, Scoring, Values
from deepml._per_sample.count_scores import ShareRight, WholeMatrix
from deepml._per_sample.counts import count_rows
from deepml._per_sample.reportable import Reportable
from deepml._per_sample.terms import Summed, TermRows, entries
from deepml._stats.intervals import Kind
from deepml.metrics.confusion import ConfusionMetric

__all__ = [
    "Accuracy",
    "BalancedAccuracy",
    "BinaryAccuracy",
    "CohenKappa",
    "ConfusionMatrix",
    "F1Score",
    "FBetaScore",
    "MatthewsCorrCoef",
    "Precision",
    "Recall",
    "Specificity",
    "TopKAccuracy",
]


class _ShareCorrect(CountingMetric, Reportable):
    def _scoring(self, frame: Frame) -> Scoring:
        return Scoring(count_rows(frame, self._settings), ShareRight)

    def _value(self, state: State, logits: Vote) -> Tensor:
        tally = state[0]
        if self._form.layout == "totals" and on_host(tally):
            # For a small batch, six tensor operations would cost more than the counting did.
            wrong, right = tally.tolist()[FLAGS + 2 * logits :][:2]
            share = right / (wrong + right) if wrong + right else math.nan
            return torch.scalar_tensor(share, dtype=torch.float32, device=tally.device)
        right, total = self._form.correct_and_total(tally[FLAGS:], logits)
        return right.to(wide_float(tally.device)) / total


class Accuracy(_ShareCorrect):
    """The share of entries that are right.

    Without `num_classes`, the shapes give the task: scores (N, C, ...) or labels (N, ...) against
    labels (N, ...) are multiclass, and scores (N, ...) or (N, 1, ...) against 0/1 are binary.
    `ConfusionMetric` describes the arguments.

    >>> Accuracy()(torch.tensor([[2.0, 1.0, 0.0], [0.0, 1.0, 2.0]]), torch.tensor([0, 1]))
    tensor(0.5000)
    """

    def __init__(
        self,
        num_classes: int | None = None,
        is_multiclass: bool | None = None,
        *,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        settings = parse_settings(
            num_classes, is_multiclass, threshold, from_logits, ignore_index, infers_classes=True
        )
        super().__init__(settings, sample_weights=sample_weights, **kwargs)


class BinaryAccuracy(_ShareCorrect):
    """Accuracy of scores or 0/1 labels against 0/1 targets, each (N, ...) or (N, 1, ...).

    `threshold` is a probability, also when the scores are logits.

    >>> BinaryAccuracy(threshold=0.7)(torch.tensor([0.6, 0.9]), torch.tensor([1, 1]))
    tensor(0.5000)
    """

    def __init__(
        self,
        threshold: float = 0.5,
        *,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            parse_settings(1, False, threshold, from_logits, ignore_index),
            sample_weights=sample_weights,
            **kwargs,
        )


class TopKAccuracy(_ShareCorrect):
    """The share of targets (N, ...) among the `k` best classes of scores (N, C, ...).

    Of equal scores, the lower class ranks first.

    >>> TopKAccuracy(k=2)(torch.tensor([[3.0, 2.0, 1.0], [3.0, 2.0, 1.0]]), torch.tensor([1, 2]))
    tensor(0.5000)
    """

    def __init__(
        self,
        k: int = 5,
        *,
        ignore_index: IgnoreIndex = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        settings = parse_settings(
            None, True, ignore_index=ignore_index, infers_classes=True, needs_scores=True
        )
        super().__init__(
            settings._replace(top_k=positive_int("k", k)), sample_weights=sample_weights, **kwargs
        )

    def _scoring(self, frame: Frame) -> Scoring:
        read = functools.partial(mistakes.top_k_terms, settings=frame.agreed(self._settings))
        kind = Kind.MEASURED if frame.masks else Kind.PROPORTION
        score = functools.partial(
            Summed, formula=mistakes.share_right, size=entries, kind=kind, bounds=(0, 1)
        )
        return Scoring(TermRows(f"top{self._settings.top_k}_terms", (1, 2, 1), read), score)


class Precision(ConfusionMetric):
    """tp / (tp + fp), for scores (N, C, ...) or labels (N, ...). See `ConfusionMetric`.

    >>> Precision()(torch.tensor([1, 1, 0, 0]), torch.tensor([1, 0, 1, 1]))
    tensor(0.5000)
    """

    @built_in
    def score(self, counts: Counts) -> Tensor:
        return averaging.precision(counts)


class Recall(ConfusionMetric):
    """tp / (tp + fn), for scores (N, C, ...) or labels (N, ...). See `ConfusionMetric`.

    >>> Recall()(torch.tensor([1, 1, 0, 0]), torch.tensor([1, 0, 1, 1]))
    tensor(0.3333)
    """

    @built_in
    def score(self, counts: Counts) -> Tensor:
        return averaging.recall(counts)


class Specificity(ConfusionMetric):
    """tn / (tn + fp), for scores (N, C, ...) or labels (N, ...). See `ConfusionMetric`.

    >>> Specificity()(torch.tensor([1, 0, 0, 0]), torch.tensor([0, 0, 0, 0]))
    tensor(0.7500)
    """

    @built_in
    def score(self, counts: Counts) -> Tensor:
        return counts.tn / (counts.tn + counts.fp)


class F1Score(ConfusionMetric):
    """2 tp / (2 tp + fp + fn), for scores (N, C, ...) or labels (N, ...). See `ConfusionMetric`.

    >>> F1Score(3, average=None)(torch.tensor([0, 1, 1]), torch.tensor([0, 1, 2]))
    tensor([1.0000, 0.6667, 0.0000])
    """

    @built_in
    def score(self, counts: Counts) -> Tensor:
        return averaging.f_beta(counts)


class FBetaScore(ConfusionMetric):
    """The F-score in which recall weighs `beta` times as much as precision.

    Takes scores (N, C, ...) or labels (N, ...), and the options of `ConfusionMetric`.

    >>> FBetaScore(beta=0.5)(torch.tensor([1, 0]), torch.tensor([1, 1]))
    tensor(0.8333)
    """

    _read_on_use = ("beta",)

    def __init__(
        self, num_classes: int = 1, is_multiclass: bool | None = None, *, beta: float, **kwargs: Any
    ) -> None:
        self.beta = positive_float("beta", beta)
        super().__init__(num_classes, is_multiclass, **kwargs)

    @built_in
    def score(self, counts: Counts) -> Tensor:
        return averaging.f_beta(counts, self.beta)

    def _formula_name(self) -> str:
        return super()._formula_name() + spell(self.beta)


class _WholeMatrixMetric(CountingMetric, Reportable):
    """A formula on all classes at once. A multilabel task gives the mean over its labels."""

    # Above 0, a mistake costs this power of the distance between labels, which takes the matrix.
    _power = 0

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

    def _value(self, state: State, logits: Vote) -> Tensor:
        return self._of_cells(self._form, self._wide(state[0][None, FLAGS:]), logits)[0]

    def _wide(self, cells: Tensor) -> Tensor:
        return (in_range(cells) if self._weighted else cells).to(wide_float(cells.device))

    def _of_cells(self, form: Form, cells: Tensor, logits: Vote = False) -> Tensor:
        """(R, cells) -> (R,)"""
        hits, predicted, targets = form.margins(cells, logits)
        total = targets.sum(-1, keepdim=True)
        scores = self._score(hits, predicted, targets, total)
        scores = scores.masked_fill(scores.isnan(), self._zero_division)
        scores = scores.masked_fill(total[..., 0] == 0, math.nan)
        return scores.nanmean(1) if form.layout == "binary" else scores

    def _scoring(self, frame: Frame) -> Scoring:
        bounds = self.plot_lower_bound or 0, 1
        score = functools.partial(WholeMatrix, formula=self._of_cells, bounds=bounds)
        return Scoring(count_rows(frame, self._settings), score)


def _covariance(hits: Tensor, predicted: Tensor, targets: Tensor, total: Tensor) -> Tensor:
    """As tp tn - fp fn, which does not cancel when one class holds nearly all of 10^12 pixels."""
    fp, fn = predicted - hits, targets - hits
    return (hits * (total - targets - fp) - fp * fn).sum(-1)


class BalancedAccuracy(_WholeMatrixMetric):
    """The mean recall of the classes in the targets. Binary tasks count both of their classes.

    Takes scores (N, C, ...) or labels (N, ...). `ConfusionMetric` describes the arguments.

    >>> BalancedAccuracy()(torch.tensor([0, 0, 0, 0]), torch.tensor([0, 0, 0, 1]))
    tensor(0.5000)
    """

    def _score(self, hits: Tensor, predicted: Tensor, targets: Tensor, total: Tensor) -> Tensor:
        return (hits / targets).nanmean(-1)


class MatthewsCorrCoef(_WholeMatrixMetric):
    """The correlation of predictions and targets, from -1 to 1, over all classes at once.

    Takes scores (N, C, ...) or labels (N, ...). `ConfusionMetric` describes the arguments.

    >>> MatthewsCorrCoef()(torch.tensor([1, 0, 0, 0]), torch.tensor([1, 1, 0, 0]))
    tensor(0.5774)
    """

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

    def _score(self, hits: Tensor, predicted: Tensor, targets: Tensor, total: Tensor) -> Tensor:
        by_chance = (targets * (total - predicted)).sum(-1)
        return _covariance(hits, predicted, targets, total) / by_chance

    def _costs(self, like: Tensor) -> Tensor:
        """(C, C + 1). Predicting the void is as wrong as a prediction can be."""
        classes = self._form.classes
        labels = torch.arange(classes + 1, dtype=like.dtype, device=like.device)
        distances = (labels[:-1, None] - labels).abs()
        distances[:, -1] = classes - 1
        return distances**self._power

    def _of_costs(self, cost: Tensor, predicted: Tensor, targets: Tensor) -> Tensor:
        """From the summed cost of the mistakes (...), and the margins (..., C)."""
        total = targets.sum(-1)
        columns = torch.cat([predicted, (total - predicted.sum(-1)).clamp(min=0)[..., None]], -1)
        with without_autocast(cost.device):
            by_chance = (targets @ self._costs(cost) * columns).sum(-1) / total
        scores = 1 - cost / by_chance
        scores = scores.masked_fill(scores.isnan(), self._zero_division)
        return scores.masked_fill(total == 0, math.nan)

    def _value(self, state: State, logits: Vote) -> Tensor:
        if not self._power:
            return super()._value(state, logits)
        matrix = self._wide(self._matrix(state[0], logits))
        cost = (matrix * self._costs(matrix)).sum()
        return self._of_costs(cost, matrix.sum(0)[:-1], matrix.sum(1))

    def _scoring(self, frame: Frame) -> Scoring:
        if not self._power:
            return super()._scoring(frame)
        settings = frame.agreed(self._settings)

        def read(source: Source) -> State:
            like = source.preds.new_zeros((), dtype=wide_float(source.preds.device))
            return mistakes.cost_terms(source, settings, self._costs(like))

        def formula(sums: Tensor) -> Values:
            return Values(self._of_costs(sums[:, 0].sum(1), sums[:, 1], sums[:, 2]), None)

        rows = TermRows(f"cost{self._power}_terms", (1, 3, self._form.classes), read)
        kind = Kind.MEASURED if frame.masks else Kind.COUNTED
        return Scoring(
            rows,
            functools.partial(Summed, formula=formula, size=entries, kind=kind, bounds=(-1, 1)),
        )


class ConfusionMatrix(CountingMetric):
    """Counts with targets in rows and predictions in columns, for up to 5,792 classes.

    Takes scores (N, C, ...) or labels (N, ...). Gives (C, C) for a multiclass task, (2, 2) for a
    binary one and (C, 2, 2) for a multilabel one.

    Args:
        normalize: None keeps the counts. "true" divides by the targets of each class, "pred" by
            its predictions and "all" by the total. An empty row or column stays 0.
        class_names: The labels of `plot`: a list, or a mapping from label to name.
            `ConfusionMetric` describes the other arguments.

    >>> ConfusionMatrix(2)(torch.tensor([0, 1, 1]), torch.tensor([0, 0, 1]))
    tensor([[1, 1],
            [0, 1]])
    """

    higher_is_better = None
    _read_on_use = ("class_names",)

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        normalize: Literal["true", "pred", "all"] | None = None,
        class_names: ClassNames = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        one_of("normalize", normalize, (None, "true", "pred", "all"))
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        super().__init__(settings._replace(dense=True), sample_weights=sample_weights, **kwargs)
        self._normalize = normalize
        self.class_names = parse_class_names(class_names, settings)

    def _value(self, state: State, logits: Vote) -> Tensor:
        matrix = self._matrix(state[0], logits)
        if self._normalize is None:
            return matrix[..., :-1].clone()
        dims = {"true": (-1,), "pred": (-2,), "all": (-2, -1)}[self._normalize]
        totals = matrix.sum(dims, keepdim=True)
        shares = matrix.to(wide_float(matrix.device)) / totals.where(totals > 0, 1)
        return shares[..., :-1].masked_fill(matrix.sum() == 0, math.nan)

    def plot(self, val: Tensor | None = None, ax: Any = None) -> Any:
        """Draw `val`, by default `compute()`, as a heat map. Returns (figure, axes)."""
        matrix = (self.compute() if val is None else val).cpu().numpy()
        return plotting.confusion_matrix(matrix, self.class_names, ax)

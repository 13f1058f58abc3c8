"""Classification metrics from confusion counts."""

import functools
import math
from typing import Any, Literal

import torch
from torch import Tensor

from deepml import plotting
from deepml._batch.arguments import one_of, positive_float, positive_int
from deepml._batch.devices import on_host, wide_float
from deepml._batch.options import (
    ClassNames,
    IgnoreIndex,
    Threshold,
    parse_class_names,
    parse_settings,
    spell,
)
from deepml._batch.tally import FLAGS, IsLogits
from deepml._engine import averaging
from deepml._engine.averaging import Counts
from deepml._engine.counting import CountingMetric
from deepml._engine.overrides import built_in
from deepml._engine.states import State
from deepml._per_sample import wording
from deepml._per_sample.base import ReportContext, Scoring
from deepml._per_sample.counts import (
    F_SCORE,
    NPV,
    PRECISION,
    RECALL,
    SPECIFICITY,
    ShareRight,
    count_rows,
)
from deepml._per_sample.terms import Summed, TermRows, entries, right_terms, share_right
from deepml._stats.intervals import Kind
from deepml.metrics.agreement import BalancedAccuracy, CohenKappa, MatthewsCorrCoef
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
    "NegativePredictiveValue",
    "Precision",
    "Recall",
    "Specificity",
    "TopKAccuracy",
]


class _ShareCorrect(CountingMetric):
    def _scoring(self, context: ReportContext) -> Scoring:
        settings = context.agreed(self._settings)
        if settings.classes and not settings.needs_scores:
            return Scoring(count_rows(context, self._settings), ShareRight)
        name = context.named(f"top{settings.top_k}_terms", settings.spelled())
        read = functools.partial(right_terms, settings=settings)
        shape = 1 if settings.task == "multiclass" else 2, 2, 1
        score = functools.partial(
            Summed, formula=share_right, size=entries, kind=Kind.PROPORTION, bounds=(0, 1)
        )
        return Scoring(TermRows(name, shape, read, settings.from_logits), score)

    def _value(self, state: State, logits: IsLogits) -> Tensor:
        tally = state[0]
        if on_host(tally):
            # For a small batch, six tensor operations would cost more than the counting did.
            totals = tally if self._form.layout == "totals" else self._form.to_totals(tally)
            wrong, right = totals.tolist()[FLAGS + 2 * logits :][:2]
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

    _description = "the share of predictions that are right"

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

    _description = "the share of predictions that are right"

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

    _description = "the share of targets among the {0._settings.top_k} best classes"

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


class Precision(ConfusionMetric):
    """tp / (tp + fp), for scores (N, C, ...) or labels (N, ...). See `ConfusionMetric`.

    >>> Precision()(torch.tensor([1, 1, 0, 0]), torch.tensor([1, 0, 1, 1]))
    tensor(0.5000)
    """

    _description = wording.PRECISION
    _ratio = PRECISION

    @built_in
    def score(self, counts: Counts) -> Tensor:
        return averaging.precision(counts)


class Recall(ConfusionMetric):
    """tp / (tp + fn), for scores (N, C, ...) or labels (N, ...). See `ConfusionMetric`.

    >>> Recall()(torch.tensor([1, 1, 0, 0]), torch.tensor([1, 0, 1, 1]))
    tensor(0.3333)
    """

    _description = wording.RECALL
    _ratio = RECALL

    @built_in
    def score(self, counts: Counts) -> Tensor:
        return averaging.recall(counts)


class Specificity(ConfusionMetric):
    """tn / (tn + fp), for scores (N, C, ...) or labels (N, ...). See `ConfusionMetric`.

    >>> Specificity()(torch.tensor([1, 0, 0, 0]), torch.tensor([0, 0, 0, 0]))
    tensor(0.7500)
    """

    _description = "specificity, TN / (TN + FP)"
    _ratio = SPECIFICITY

    @built_in
    def score(self, counts: Counts) -> Tensor:
        return counts.tn / (counts.tn + counts.fp)


class NegativePredictiveValue(ConfusionMetric):
    """tn / (tn + fn), for scores (N, C, ...) or labels (N, ...). See `ConfusionMetric`.

    >>> NegativePredictiveValue()(torch.tensor([1, 0, 0, 0, 0]), torch.tensor([1, 1, 0, 0, 0]))
    tensor(0.7500)
    """

    _description = "the negative predictive value, TN / (TN + FN)"
    _ratio = NPV

    @built_in
    def score(self, counts: Counts) -> Tensor:
        return counts.tn / (counts.tn + counts.fn)


class F1Score(ConfusionMetric):
    """2 tp / (2 tp + fp + fn), for scores (N, C, ...) or labels (N, ...). See `ConfusionMetric`.

    >>> F1Score(3, average=None)(torch.tensor([0, 1, 1]), torch.tensor([0, 1, 2]))
    tensor([1.0000, 0.6667, 0.0000])
    """

    _description = "the F1 score"
    _ratio = F_SCORE

    @built_in
    def score(self, counts: Counts) -> Tensor:
        return averaging.f_beta(counts)


class FBetaScore(ConfusionMetric):
    """The F-score in which recall weighs `beta` times as much as precision.

    Takes scores (N, C, ...) or labels (N, ...), and the options of `ConfusionMetric`.

    >>> FBetaScore(beta=0.5)(torch.tensor([1, 0]), torch.tensor([1, 1]))
    tensor(0.8333)
    """

    _description = "the F-score with beta = {0.beta:g}"
    _ratio = F_SCORE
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

    def _value(self, state: State, logits: IsLogits) -> Tensor:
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

"""Regression metrics, summed in float64."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from deepml._batch.arguments import one_of, positive_int
from deepml._batch.devices import on_host
from deepml._batch.options import parse_missing, spelled_missing
from deepml._batch.shapes import has_channels
from deepml._batch.tally import FLAGS, IsLogits
from deepml._batch.tensors import by_output, not_missing
from deepml._engine import faults
from deepml._engine.metric import StreamingMetric
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels import errors
from deepml._kernels.decode import count_true
from deepml._kernels.errors import ErrorSums, merge_moments
from deepml._per_sample import errors as by_sample
from deepml._per_sample import wording
from deepml._per_sample.base import ReportContext, Score, Scoring
from deepml._per_sample.terms import TermRows
from deepml._per_sample.wording import Wording

__all__ = ["MeanAbsoluteError", "MeanSquaredError", "R2Score", "RootMeanSquaredError"]


class _RegressionMetric(StreamingMetric):
    """The states are the flags with each output's count (then its weight), and its sums."""

    higher_is_better = False
    plot_legend_name = "Output"

    _bad_values = faults.TARGETS_NOT_FINITE
    _sums_name: str
    _sums: ErrorSums

    def __init__(
        self,
        num_outputs: int = 1,
        *,
        ignore_index: float | Sequence[float] | None = None,
        average: Literal["macro", "none"] | None = "macro",
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(sample_weights=sample_weights, **kwargs)
        average = None if average == "none" else average
        one_of("average", average, ("macro", None))
        self._missing, self._average = parse_missing(ignore_index), average
        self.num_outputs = outputs = positive_int("num_outputs", num_outputs)
        name = spelled_missing(self._missing)
        counts = 2 * outputs if sample_weights else outputs
        self._declare(f"entries_outputs{outputs}{name}", FLAGS + counts)
        shape = len(self._sums.value), outputs
        merge = self._merge if self._sums is ErrorSums.MOMENTS else None
        self._declare(self._sums_name, *shape, dtype=torch.float64, merge=merge)

    @staticmethod
    def _merge(sums: Tensor) -> Tensor:
        return sums[0] if len(sums) == 1 else sums.sum(0)

    @abstractmethod
    def _scores(self, sums: Tensor, entries: Tensor, weight: Tensor) -> Tensor: ...

    def _by_output(self, preds: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        return by_output(preds, target, self.num_outputs)

    def _measure(self, source: Source) -> State:
        preds, target = self._by_output(source.preds, source.target)
        counted, weights = not_missing(target, self._missing), self._weights(source)
        (outputs, length), device, each = preds.shape, preds.device, counted
        if weights is not None:
            each = weights.repeat_interleave(length // max(1, len(weights))).expand_as(preds)
            each = each if counted is None else each.where(counted, 0)
        sums = self._merge(errors.sum_pieces(preds, target, each, self._sums))

        bad_targets = nan_scores = zero = preds.new_zeros(1, dtype=torch.int64)
        # Without weights every fault shows in the sums, so a CPU looks for faults only then.
        if weights is not None or not on_host(sums) or not math.isfinite(sums.sum()):
            bad_targets, nan_scores = faults.count_bad_numbers(preds, target, counted)
        entries = (
            torch.full((outputs,), length, device=device)
            if counted is None
            else count_true(counted)
        )
        tally = torch.hstack([bad_targets, zero, nan_scores, zero, entries])
        if weights is None or each is None:
            return tally, sums
        return torch.cat([faults.with_weights(tally, weights), each.sum(1)]), sums

    def _value(self, state: State, logits: IsLogits) -> Tensor:
        counts = state[0][FLAGS:].view(-1, self.num_outputs)
        entries, weight = counts[0], counts[-1]
        scores = self._scores(state[1], entries, weight)
        if self._average is None:
            return scores.squeeze(0)
        return scores.where(weight > 0, 0).sum() / (weight > 0).sum()

    def _by_sample(self, source: Source) -> State:
        preds, target = self._by_output(source.preds, source.target)
        counted = not_missing(target, self._missing)
        flags = target.new_zeros(FLAGS, dtype=torch.int64)
        faults.flag_numbers(flags, preds, target, counted)
        return flags, by_sample.terms_of(preds, target, counted, len(source.preds))[:, None]

    @abstractmethod
    def _score_of_terms(self) -> Callable[..., Score]: ...

    def _in_words(self) -> Wording:
        missing = ", ".join(f"{value:g}" for value in self._missing)
        return Wording(
            wording.meaning_of(self),
            (f"targets of {missing} are ignored",) if missing else (),
            ("the outputs weigh the same",) if self.num_outputs > 1 else (),
        )

    def _scoring(self, context: ReportContext) -> Scoring:
        context.check_outputs(self.num_outputs, self._missing)
        name = context.named("error_terms", f"{self.num_outputs}{spelled_missing(self._missing)}")
        rows = TermRows(name, (1, 5, self.num_outputs), self._by_sample, adds_up=False)
        return Scoring(rows, self._score_of_terms(), self._average is None)


class MeanSquaredError(_RegressionMetric):
    """The mean of (preds - target)², for two tensors of one shape (N, ...).

    Args:
        num_outputs: Above 1, inputs are (N, num_outputs, ...) and each output is scored apart.
        ignore_index: One or several target values that mark missing entries; NaN may be one.
        average: "macro" for the mean over outputs, or None for one value an output.
        sample_weights: Whether `update` takes a `sample_weight`, one for each sample.

    >>> depth = torch.tensor([2.0, 2.0, 0.0])
    >>> MeanSquaredError(ignore_index=0)(torch.tensor([1.0, 5.0, 9.0]), depth)
    tensor(5.)
    """

    _description = "the mean squared error, in the square of the target's unit"
    plot_lower_bound = 0.0
    _sums_name = "squared_errors"
    _sums = ErrorSums.SQUARED

    def _scores(self, sums: Tensor, entries: Tensor, weight: Tensor) -> Tensor:
        return sums[0] / weight

    def _score_of_terms(self) -> Callable[..., Score]:
        return by_sample.mean_error(by_sample.SQUARED)


class RootMeanSquaredError(MeanSquaredError):
    """The root of each output's `MeanSquaredError`, for two tensors of one shape (N, ...).

    >>> RootMeanSquaredError()(torch.tensor([1.0, 7.0]), torch.tensor([0.0, 0.0]))
    tensor(5.)
    """

    _description = "the root mean squared error, in the target's unit"

    def _scores(self, sums: Tensor, entries: Tensor, weight: Tensor) -> Tensor:
        return (sums[0] / weight).sqrt()

    def _score_of_terms(self) -> Callable[..., Score]:
        return by_sample.mean_error(by_sample.SQUARED, power=0.5)


class MeanAbsoluteError(_RegressionMetric):
    """The mean of abs(preds - target), for two tensors of one shape (N, ...).

    `MeanSquaredError` describes the arguments.

    >>> MeanAbsoluteError(2, average=None)(torch.tensor([[1.0, 5.0]]), torch.tensor([[2.0, 2.0]]))
    tensor([1., 3.])
    """

    _description = "the mean absolute error, in the target's unit"
    plot_lower_bound = 0.0
    _sums_name = "absolute_errors"
    _sums = ErrorSums.ABSOLUTE

    def _scores(self, sums: Tensor, entries: Tensor, weight: Tensor) -> Tensor:
        return sums[0] / weight

    def _score_of_terms(self) -> Callable[..., Score]:
        return by_sample.mean_error(by_sample.ABSOLUTE)


class R2Score(_RegressionMetric):
    """1 - squared errors / squared deviations of the target, for two tensors of one shape (N, ...).

    A constant target gives 1 if it is matched exactly and 0 otherwise, and one entry gives NaN, as
    in scikit-learn. `MeanSquaredError` describes the arguments.

    >>> R2Score()(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([1.0, 2.0, 3.0]))
    tensor(0.5000)
    """

    _description = "the coefficient of determination"
    higher_is_better = True
    plot_upper_bound = 1.0
    _sums_name = "moments"
    _sums = ErrorSums.MOMENTS

    def _by_output(self, preds: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        shape = tuple(preds.shape)
        if self.num_outputs == 1 and shape == target.shape and len(preds) and has_channels(shape):
            raise ValueError(
                f"Inputs of shape {shape} are ambiguous. Pass num_outputs={shape[1]} to score each "
                "output against its own mean, or flatten them to score all against one."
            )
        return super()._by_output(preds, target)

    @staticmethod
    def _merge(sums: Tensor) -> Tensor:
        return merge_moments(sums)

    def _scores(self, sums: Tensor, entries: Tensor, weight: Tensor) -> Tensor:
        deviations, squared = sums[3:]
        scores = torch.where(deviations > 0, 1 - squared / deviations, squared == 0)
        return scores.masked_fill((entries < 2) | (weight == 0), math.nan)

    def _score_of_terms(self) -> Callable[..., Score]:
        return by_sample.explained

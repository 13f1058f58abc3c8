"""Regression metrics, summed in float64."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from deepml._batch.arguments import as_list, one_of, positive_int
from deepml._batch.devices import on_host, wide_float
from deepml._batch.options import spell
from deepml._batch.shapes import has_channels, same_entries
from deepml._batch.tally import BAD_TARGETS, FLAGS, NAN_SCORES, Vote
from deepml._engine.flagged import FlaggedMetric
from deepml._engine.source import Source
from deepml._engine.state import State
from deepml._kernels.choice import active_kernel
from deepml._kernels.decode import count_true

__all__ = ["MeanAbsoluteError", "MeanSquaredError", "R2Score", "RootMeanSquaredError"]

# A CPU widens a batch in pieces that stay in its cache.
_PIECE = 2**18
_WORTH_COMPILING = 2**14


class _RegressionMetric(FlaggedMetric):
    """The states are the flags with each output's count, and each output's sums."""

    higher_is_better = False
    plot_legend_name = "Output"

    _bad_values = "{} NaN or infinite targets. Name such values in ignore_index."
    _sums_name: str
    _sums_rows: range  # Which of the fused loop's sums these are.

    def __init__(
        self,
        num_outputs: int = 1,
        *,
        ignore_index: float | Sequence[float] | None = None,
        average: Literal["macro"] | None = "macro",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        one_of("average", average, ("macro", None))
        missing = [] if ignore_index is None else as_list(ignore_index)
        if not all(type(value) in (int, float) for value in missing):
            raise ValueError(f"ignore_index must be a number or several, got {ignore_index!r}.")
        self._missing = [float(text) for text in sorted({repr(value + 0.0) for value in missing})]
        self._average = average
        self.num_outputs = outputs = positive_int("num_outputs", num_outputs)
        name = "".join(f"_ignore{spell(value)}" for value in self._missing)
        self._declare(f"entries_outputs{outputs}{name}", FLAGS + outputs)
        self._declare(
            self._sums_name, len(self._sums_rows), outputs, dtype=torch.float64, merge=self._merge
        )

    @staticmethod
    def _merge(sums: Tensor) -> Tensor:
        return sums.sum(0)

    @abstractmethod
    def _sums(self, preds: Tensor, target: Tensor, counted: Tensor | None) -> Tensor:
        """(rows, outputs) from wide (outputs, entries) copies, which may be overwritten."""

    @abstractmethod
    def _scores(self, sums: Tensor, entries: Tensor) -> Tensor: ...

    def _measure(self, source: Source) -> State:
        preds, target = self._by_output(source.preds, source.target)
        counted = self._counted(target)
        tally = target.new_zeros(FLAGS + self.num_outputs, dtype=torch.int64)
        sums = self._merge(self._sum_pieces(preds, target, counted))
        tally[FLAGS:] = preds.shape[1] if counted is None else count_true(counted)
        # Every fault shows in the sums, so a CPU looks for faults only then.
        if not on_host(sums) or not math.isfinite(sums.sum()):
            faults = [~target.isfinite(), preds.isnan()]
            faults = faults if counted is None else [fault & counted for fault in faults]
            tally[BAD_TARGETS], tally[NAN_SCORES] = (fault.sum() for fault in faults)
            if on_host(tally) and tally[BAD_TARGETS]:
                found = target[faults[0]][0].item()
                raise ValueError(
                    f"target holds {found}, but expected finite numbers. If that marks missing "
                    f"values, pass ignore_index=float('{found}')."
                )
        return tally, sums

    def _sum_pieces(self, preds: Tensor, target: Tensor, counted: Tensor | None) -> Tensor:
        suits_loop = preds.shape[1] >= _WORTH_COMPILING and all(
            part.stride(1) == 1 and part.dtype in (torch.float32, torch.float64)
            for part in (preds, target)
        )
        if suits_loop and on_host(preds) and active_kernel() == "numba":
            from deepml._kernels.errors import numba as cpu_errors

            return cpu_errors.sum_pieces(preds, target, counted)[:, self._sums_rows]
        return torch.stack([self._sums(*piece) for piece in _pieces(preds, target, counted)])

    def _by_output(self, preds: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        outputs, shapes = self.num_outputs, (tuple(preds.shape), tuple(target.shape))
        if preds.is_complex() or target.is_complex():
            raise ValueError(f"Expected real numbers, got {preds.dtype} and {target.dtype}.")
        if not len(preds) and not len(target):
            return (preds.reshape(outputs, 0),) * 2
        if not same_entries(*shapes) or (outputs > 1 and shapes[0][1:2] != (outputs,)):
            expected = f"(N, {outputs}, ...)" if outputs > 1 else "(N, ...) or (N, 1, ...)"
            raise ValueError(
                f"With num_outputs={outputs}, preds and target need one shape, {expected}; got "
                f"{shapes[0]} and {shapes[1]}. Nothing is broadcast."
            )
        if outputs == 1:
            return preds.reshape(1, -1), target.reshape(1, -1)
        return tuple(part.transpose(0, 1).flatten(1) for part in (preds, target))

    def _counted(self, target: Tensor) -> Tensor | None:
        if not self._missing:
            return None
        counted = None
        # A float target holds the stated value as its dtype rounds it; an integer must not wrap.
        values = target if target.is_floating_point() else target.to(wide_float(target.device))
        for missing in self._missing:
            kept = ~values.isnan() if math.isnan(missing) else values != missing
            counted = kept if counted is None else counted & kept
        return counted

    def _value(self, state: State, logits: Vote) -> Tensor:
        scores = self._scores(state[1], state[0][FLAGS:])
        if self._average is None:
            return scores.squeeze(0)
        seen = state[0][FLAGS:] > 0
        return scores.where(seen, 0).sum() / seen.sum()


def _pieces(preds: Tensor, target: Tensor, counted: Tensor | None) -> Iterator[tuple[Any, ...]]:
    outputs, entries = preds.shape
    step = max(1, min(entries, _PIECE // outputs) if on_host(preds) else entries)
    wide = preds.new_empty(2, outputs, min(step, entries), dtype=wide_float(preds.device)).unbind()
    marks = [None] * (entries // step + 1) if counted is None else counted.split(step, 1)
    for guess, truth, kept in zip(preds.split(step, 1), target.split(step, 1), marks):  # noqa: B905
        if guess.shape != wide[0].shape:
            wide = tuple(buffer[:, : guess.shape[1]] for buffer in wide)
        guess, truth = wide[0].copy_(guess), wide[1].copy_(truth)
        if kept is not None:
            guess, truth = guess.where(kept, 0), truth.where(kept, 0)
        yield guess, truth, kept


def _squares(values: Tensor) -> Tensor:
    """Sums the squares of each row."""
    if len(values) == 1 and values.dtype == torch.float64:
        return values[0].dot(values[0])[None]
    return values.square().sum(1)


class MeanSquaredError(_RegressionMetric):
    """The mean of (preds - target)², for two tensors of one shape (N, ...).

    Args:
        num_outputs: Above 1, inputs are (N, num_outputs, ...) and each output is scored apart.
        ignore_index: One or several target values that mark missing entries; NaN may be one.
        average: "macro" for the mean over outputs, or None for one value an output.

    >>> depth = torch.tensor([2.0, 2.0, 0.0])
    >>> MeanSquaredError(ignore_index=0)(torch.tensor([1.0, 5.0, 9.0]), depth)
    tensor(5.)
    """

    plot_lower_bound = 0.0
    _sums_name = "squared_errors"
    _sums_rows = range(4, 5)

    def _sums(self, preds: Tensor, target: Tensor, counted: Tensor | None) -> Tensor:
        return _squares(preds.sub_(target))[None]

    def _scores(self, sums: Tensor, entries: Tensor) -> Tensor:
        return sums[0] / entries


class RootMeanSquaredError(MeanSquaredError):
    """The root of each output's `MeanSquaredError`, for two tensors of one shape (N, ...).

    >>> RootMeanSquaredError()(torch.tensor([1.0, 7.0]), torch.tensor([0.0, 0.0]))
    tensor(5.)
    """

    def _scores(self, sums: Tensor, entries: Tensor) -> Tensor:
        return (sums[0] / entries).sqrt()


class MeanAbsoluteError(_RegressionMetric):
    """The mean of |preds - target|, for two tensors of one shape (N, ...).

    `MeanSquaredError` describes the arguments.

    >>> MeanAbsoluteError(2, average=None)(torch.tensor([[1.0, 5.0]]), torch.tensor([[2.0, 2.0]]))
    tensor([1., 3.])
    """

    plot_lower_bound = 0.0
    _sums_name = "absolute_errors"
    _sums_rows = range(5, 6)

    def _sums(self, preds: Tensor, target: Tensor, counted: Tensor | None) -> Tensor:
        return preds.sub_(target).abs_().sum(1)[None]

    def _scores(self, sums: Tensor, entries: Tensor) -> Tensor:
        return sums[0] / entries


class R2Score(_RegressionMetric):
    """1 - squared errors / squared deviations of the target, for two tensors of one shape (N, ...).

    A constant target gives 1 if it is matched exactly and 0 otherwise, and one entry gives NaN, as
    in scikit-learn. `MeanSquaredError` describes the arguments.

    >>> R2Score()(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([1.0, 2.0, 3.0]))
    tensor(0.5000)
    """

    higher_is_better = True
    plot_upper_bound = 1.0
    # The entries, a pivot near the targets, their mean minus it, their squared deviations, and the
    # squared errors. The pivot keeps the mean's low digits when the targets are far from zero.
    _sums_name = "moments"
    _sums_rows = range(5)

    def _by_output(self, preds: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        shape = tuple(preds.shape)
        if self.num_outputs == 1 and shape == target.shape and len(preds) and has_channels(shape):
            raise ValueError(
                f"Inputs of shape {shape} are ambiguous. Pass num_outputs={shape[1]} to score each "
                "output against its own mean, or flatten them to score all against one."
            )
        return super()._by_output(preds, target)

    def _sums(self, preds: Tensor, target: Tensor, counted: Tensor | None) -> Tensor:
        if not target.shape[1]:
            return target.new_zeros(5, len(target))
        errors = _squares(preds.sub_(target))
        if counted is None:
            entries, pivot = torch.full_like(errors, target.shape[1]), target[:, :1].clone()
            target.sub_(pivot)
        else:
            entries = count_true(counted).to(errors.dtype)
            pivot = target.gather(1, counted.max(1, keepdim=True).indices)
            target.sub_(pivot).mul_(counted)
        total = target.sum(1)
        mean = total / entries.clamp(min=1)
        # The pivot is one of the targets, so this difference cannot cancel as raw squares would.
        deviations = _squares(target) - total * mean
        return torch.stack([entries, pivot[:, 0], mean, deviations, errors])

    @staticmethod
    def _merge(sums: Tensor) -> Tensor:
        entries, pivots, means, deviations, errors = sums.unbind(1)
        pivot = pivots.gather(0, entries.argmax(0, keepdim=True))[0]
        means = (pivots - pivot + means).where(entries > 0, 0)
        total = entries.sum(0)
        mean = (entries * means).sum(0) / total.clamp(min=1)
        deviations = (deviations + entries * (means - mean).square()).sum(0)
        return torch.stack([total, pivot, mean, deviations, errors.sum(0)])

    def _scores(self, sums: Tensor, entries: Tensor) -> Tensor:
        deviations, errors = sums[3:]
        scores = torch.where(deviations > 0, 1 - errors / deviations, errors == 0)
        return scores.masked_fill(entries < 2, math.nan)

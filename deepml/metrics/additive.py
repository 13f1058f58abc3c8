"""The base of a metric that is a formula on sums."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from deepml._batch.devices import moved, on_host, wide_float, without_autocast
from deepml._batch.options import parse_missing, spelled_missing
from deepml._batch.shapes import same_entries
from deepml._batch.tally import BAD_TARGETS, FLAGS, NAN_SCORES, IsLogits
from deepml._batch.tensors import not_missing
from deepml._engine.averaging import Averaging
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._per_sample.base import ReportContext, Values
from deepml._per_sample.terms import SumMetric

_PLAIN = bool, int, float, str, tuple, list, Tensor, type(None)


class AdditiveMetric(SumMetric):
    """The base of a metric that is a formula on sums. Name the `terms`; give `measure` and `score`.

    It is exact under any batching, syncs between processes, and gets error bars in a report.

    Args:
        ignore_index: One or several target values whose entries' terms are dropped; NaN may be one.
            Each term must then have the target's shape.
        sample_weights: Whether `update` takes a `sample_weight`, which multiplies a sample's terms.
        kwargs: The keyword arguments of `torchmetrics.Metric`.

    >>> class Bias(AdditiveMetric):
    ...     terms = ("difference", "entries")
    ...
    ...     def measure(self, preds, target):
    ...         return preds - target, torch.ones_like(preds)
    ...
    ...     def score(self, difference, entries):
    ...         return difference / entries
    >>> Bias()(torch.tensor([3.0, 1.0]), torch.tensor([1.0, 2.0]))
    tensor(0.5000)
    """

    terms: Sequence[str] = ()

    _bad_values = "{} samples with NaN or infinite targets, which `measure` does not leave out."

    _void_values: Sequence[float] = ()

    def __init__(
        self,
        *,
        ignore_index: float | Sequence[float] | None = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(sample_weights=sample_weights, **kwargs)
        if isinstance(self.terms, str) or not self.terms:
            raise TypeError(
                f"{type(self).__name__}.terms must name what `measure` gives, as a tuple such as "
                f'("error", "entries"); got {self.terms!r}.'
            )
        name = "_".join(["sums", type(self).__name__.lower(), *self.terms]).replace(".", "_")
        self._void_values = parse_missing(ignore_index)
        self._declare("samples", FLAGS + 1)
        self._declare(
            name + spelled_missing(self._void_values), len(self.terms), dtype=torch.float64
        )
        self._keep_apart()

    @abstractmethod
    def measure(self, preds: Tensor, target: Tensor) -> Tensor | Sequence[Tensor]:
        """Return an (N, ...) tensor for each term. All its entries are summed, in float64.

        Half-precision inputs arrive as float32, and integers as int64.
        """

    @abstractmethod
    def score(self, *sums: Tensor) -> Tensor:
        """Compute the value from each term's sum, elementwise: a report passes many at once."""

    def _by_sample(self, source: Source) -> tuple[Tensor, Tensor]:
        preds, target = (_widened(part) for part in (source.preds, source.target))
        if len(preds) != len(target):
            raise ValueError(
                f"preds and target need the same samples, got the shapes {tuple(preds.shape)} and "
                f"{tuple(target.shape)}."
            )
        flags, wide = preds.new_zeros(FLAGS, dtype=torch.int64), wide_float(preds.device)
        if not len(preds):
            return flags, preds.new_zeros(0, 1, len(self.terms), 1, dtype=wide)
        if self._would_broadcast(preds, target):
            target = target.reshape(preds.shape)
        terms = [moved(term, preds.device) for term in self._terms(preds, target)]
        if (counted := not_missing(target, self._void_values)) is not None:
            terms = [_where_counted(term, counted) for term in terms]
            target = target.where(counted, torch.zeros_like(target))
        sums = torch.stack([_rows(term).sum(1, dtype=wide) for term in terms], 1)
        # `measure` may leave out missing values, so one is a fault only if it shows in the sums.
        not_finite = ~sums.isfinite().all(1)
        if not on_host(sums) or not_finite.any():
            flags[BAD_TARGETS] = (not_finite & ~_rows(target).isfinite().all(1)).sum()
            flags[NAN_SCORES] = (not_finite[:, None] & _rows(preds).isnan()).sum()
            if on_host(flags) and flags[BAD_TARGETS]:
                raise ValueError(
                    f"The batch has {self._bad_values.format(int(flags[BAD_TARGETS]))}"
                )
        return flags, sums[:, None, :, None]

    def _terms(self, preds: Tensor, target: Tensor) -> list[Tensor]:
        with torch.no_grad(), without_autocast(preds.device):
            measured = self.measure(preds, target)
        terms = [measured] if isinstance(measured, Tensor) else list(measured)
        shapes = [tuple(term.shape) if isinstance(term, Tensor) else () for term in terms]
        if [shape[:1] for shape in shapes] != [(len(preds),)] * len(self.terms):
            raise ValueError(
                f"measure must give a tensor of shape ({len(preds)}, ...) for each of the terms "
                f"{tuple(self.terms)}, got the shapes {shapes}. Leave the summing to the metric."
            )
        return terms

    def _would_broadcast(self, preds: Tensor, target: Tensor) -> bool:
        """Tell whether `measure` would pair each of (N, 1) preds with each of (N,) targets."""
        if preds.shape == target.shape or not same_entries(preds.shape, target.shape):
            return False
        return any(term.numel() > preds[:2].numel() for term in self._terms(preds[:2], target[:2]))

    def _measure(self, source: Source) -> State:
        (flags, sums), weights = super()._measure(source), self._weights(source)
        samples = (
            flags.new_full((1,), len(source.given)) if weights is None else weights.sum(0, True)
        )
        return torch.cat([flags, samples]), sums.flatten()

    def _value(self, state: State, logits: IsLogits) -> Tensor:
        value = self.score(*state[1].unbind())
        if not isinstance(value, Tensor) or value.ndim:
            got = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"score must give one number as a tensor, got {got}.")
        return value.to(state[1].dtype).where(state[0][FLAGS] > 0, math.nan)

    def _rows_for(self, context: ReportContext) -> tuple[str, tuple[int, int, int]]:
        if self._void_values:
            context.check_void(self._void_values)
        elif context.void:
            self._checker.warn_once(
                f"The report ignores targets of {list(context.void)}, but {type(self).__name__} "
                "gets them all. Give it the same ignore_index, unless its `measure` leaves them "
                "out."
            )
        # A user's terms may depend on anything, so no other key may share them.
        digest = hashlib.sha256(context.key.encode(errors="replace")).hexdigest()[:16]
        return f"own_terms_{digest}", (1, len(self.terms), 1)

    def _of_sums(self, sums: Tensor, rules: Averaging) -> Values:
        values = self.score(*sums[..., 0].unbind(1))
        if not isinstance(values, Tensor) or values.shape != sums.shape[:1]:
            raise ValueError(
                f"{type(self).__name__}.score must work entry by entry, because a report passes it "
                "the sums of many resamples at once."
            )
        return Values(values.detach().to(sums.dtype), None)

    def _sample_sizes(self, terms: Tensor) -> Tensor:
        return (terms != 0).any(1)

    def _scores_like(self, other: Metric) -> bool:
        return _own_parameters(self) == _own_parameters(other)


def _where_counted(term: Tensor, counted: Tensor) -> Tensor:
    if not same_entries(term.shape, counted.shape):
        raise ValueError(
            f"With ignore_index, measure must give terms of the target's shape "
            f"{tuple(counted.shape)}, got {tuple(term.shape)}."
        )
    return term.masked_fill(~counted.view_as(term), 0)


def _rows(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1)


def _widened(values: Tensor) -> Tensor:
    """Widen a narrow dtype, in which a difference would wrap or a square overflow."""
    if values.is_floating_point():
        return values.float() if values.element_size() < 4 else values
    return values if values.dtype == torch.bool or values.is_complex() else values.long()


def _own_parameters(metric: Metric) -> dict[str, str]:
    """Return the public numbers, strings and tensors that a subclass holds, as text."""
    held = vars(metric) | dict(metric.named_buffers()) | dict(metric.named_parameters())
    stock = {*metric.metric_state, "training", "process_group", "dist_sync_fn"}
    stock |= {"compute_on_cpu", "compute_with_cache", "dist_sync_on_step", "sync_on_compute"}
    return {
        name: repr(value.tolist() if isinstance(value, Tensor) else value)
        for name, value in held.items()
        if isinstance(value, _PLAIN) and name not in stock and not name.startswith("_")
    }

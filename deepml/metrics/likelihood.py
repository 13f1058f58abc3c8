"""Metrics of the probability that a model gives to what was true."""

from typing import Any

import torch
from torch import Tensor

from deepml._batch.options import IgnoreIndex, parse_settings
from deepml._batch.tally import FLAGS
from deepml._engine import faults
from deepml._engine.averaging import Averaging
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels import fused, likelihood
from deepml._per_sample.base import ReportContext, Values
from deepml._per_sample.terms import SumMetric

__all__ = ["BrierScore", "LogLoss", "Perplexity"]


class _MeanLoss(SumMetric):
    """A mean loss. Its states are the flags with a count, and the loss in both interpretations."""

    higher_is_better = False
    plot_lower_bound = 0.0

    _rule: likelihood.ScoringRule

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(sample_weights=sample_weights, **kwargs)
        settings = parse_settings(
            num_classes, is_multiclass, 0.5, from_logits, ignore_index, needs_scores=True
        )._replace(needs_chances=True)
        self._settings, self._from_logits = settings, settings.from_logits
        self.num_classes = int(num_classes)
        self._declare(f"entries_{settings.spelled()}", FLAGS + 1)
        self._declare(f"{self._rule}_losses", 2, dtype=torch.float64)

    def _rows_for(self, context: ReportContext) -> tuple[str, tuple[int, int, int]]:
        context.agreed(self._settings)
        return f"{self._rule}_loss_terms_{self._settings.spelled()}", (2, 2, 1)

    def _fused_launch(self, source: Source) -> fused.Launch | None:
        if self._weighted or self._rule != "log":
            return None
        return likelihood.fused_launch(source.batch(self._settings))

    def _measure(self, source: Source) -> State:
        if not (fused.is_chosen(source.given.device) and (launch := self._fused_launch(source))):
            return super()._measure(source)
        if (key := (_MeanLoss, self._settings)) not in source.memo:
            launch(*(state := self._zeros(source.given.device)))
            faults.refuse_bad_values(source.batch(self._settings), state[0])
            source.memo[key] = state
        return source.memo[key]

    def _by_sample(self, source: Source) -> tuple[Tensor, Tensor]:
        """Return the flags, and each sample's summed loss and number of entries."""
        if (key := (self._rule, self._settings)) not in source.memo:
            batch = source.batch(self._settings)
            flags, sums = likelihood.by_sample(batch, self._rule)
            faults.refuse_bad_values(batch, flags)
            source.memo[key] = flags, _terms(sums[:, :2], sums[:, 2:])
        return source.memo[key]

    def _of_sums(self, sums: Tensor, rules: Averaging) -> Values:
        return Values(sums[:, 0, 0] / sums[:, 1, 0], None)

    def _as_state(self, flags: Tensor, sums: Tensor) -> State:
        return torch.cat([flags, sums[0, 1].to(flags.dtype)]), sums[:, 0, 0]

    def _sums_of(self, state: State) -> Tensor:
        return _terms(state[1], state[0][FLAGS:].to(state[1].dtype))


def _terms(losses: Tensor, entries: Tensor) -> Tensor:
    return torch.stack([losses, entries.expand_as(losses)], -1)[..., None]


class LogLoss(_MeanLoss):
    """The mean negative log-likelihood of the targets, in nats: the cross-entropy.

    Takes scores (N, C, ...) against labels (N, ...), or binary or multilabel scores against 0/1
    targets of their shape. Log-probabilities are logits too. A soft target counts as its likeliest
    class. As in scikit-learn, a probability is kept its dtype's epsilon away from 0 and 1. Logits
    are never clipped. `ConfusionMetric` describes the arguments.

    >>> LogLoss(2)(torch.tensor([[0.5, 0.5], [0.0, 1.0]]), torch.tensor([0, 1]))
    tensor(0.3466)
    """

    _description = "the mean negative log-likelihood, in nats"
    _rule = "log"


class Perplexity(_MeanLoss):
    """The exponential of `LogLoss`: among how many tokens a model hesitates, in effect.

    Pass a language model's (N, T, V) logits as `logits.transpose(1, 2)`. They are not copied.

    >>> logits, tokens = torch.full((1, 3, 50), -2.0), torch.tensor([[7, 8, -100]])
    >>> Perplexity(50, ignore_index=-100)(logits.transpose(1, 2), tokens)
    tensor(50.)
    """

    _description = "the exponential of the mean negative log-likelihood"
    plot_lower_bound = 1.0

    _rule = "log"

    def _of_sums(self, sums: Tensor, rules: Averaging) -> Values:
        return Values(super()._of_sums(sums, rules).overall.exp(), None)


class BrierScore(_MeanLoss):
    """The mean squared gap between the probabilities and what came true.

    It is summed over the classes of a multiclass task, and so reaches 2. Two classes score as a
    binary task, from 0 to 1. Takes what `LogLoss` takes.

    >>> BrierScore()(torch.tensor([0.9, 0.3]), torch.tensor([1, 0]))
    tensor(0.0500)
    """

    _description = "the Brier score"
    _rule = "brier"

    def _score_bounds(self) -> tuple[float, float]:
        return 0, 2 if self._settings.task == "multiclass" and self.num_classes > 2 else 1

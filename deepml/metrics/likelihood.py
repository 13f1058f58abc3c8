"""Metrics of the probability that a model gives to what was true."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from deepml._batch.options import IgnoreIndex, parse_settings
from deepml._batch.samples import weighted_sum
from deepml._batch.tally import FLAGS, Vote, by_vote
from deepml._engine import faults
from deepml._engine.source import Source
from deepml._engine.state import State
from deepml._kernels import likelihood
from deepml._per_sample.base import Frame, Scoring, Values
from deepml._per_sample.reportable import Reportable
from deepml._per_sample.terms import Summed, TermRows, entries

__all__ = ["BrierScore", "LogLoss", "Perplexity"]


class _MeanLoss(Reportable):
    """The states are the flags with the entries, and their summed loss under both readings."""

    higher_is_better = False
    plot_lower_bound = 0.0

    _rule: likelihood.Rule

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

    def _by_sample(self, source: Source) -> tuple[Tensor, Tensor]:
        """The flags, and (N, 3): the loss read as probabilities and as logits, and the entries."""
        key = self._rule, self._settings
        if key not in source.memo:
            batch = source.batch(self._settings)
            found = likelihood.by_sample(batch, self._rule)
            faults.refuse_bad_values(batch, found[0])
            source.memo[key] = found
        return source.memo[key]

    def _measure(self, source: Source) -> State:
        (flags, sums), weights = self._by_sample(source), self._weights(source)
        if weights is None:
            return torch.cat([flags, sums[:, 2:].long().sum(0)]), sums[:, :2].sum(0)
        totals = weighted_sum(sums, weights)
        return torch.cat([faults.with_weights(flags, weights), totals[2:]]), totals[:2]

    def _of_mean(self, mean_loss: Tensor) -> Tensor:
        return mean_loss

    def _value(self, state: State, logits: Vote) -> Tensor:
        return self._of_mean(by_vote(logits, *state[1]) / state[0][FLAGS])

    def _scoring(self, frame: Frame) -> Scoring:
        frame.agreed(self._settings)

        def read(source: Source) -> State:
            flags, sums = self._by_sample(source)
            return flags, torch.stack([sums[:, :2], sums[:, 2:].expand(-1, 2)], 2)[..., None]

        def formula(sums: Tensor) -> Values:
            return Values(self._of_mean(sums[:, 0, 0] / sums[:, 1, 0]), None)

        rows = TermRows(
            f"{self._rule}_loss_terms_{self._settings.spelled()}",
            (2, 2, 1),
            read,
            self._from_logits,
        )
        # A Brier score reaches 1, or 2 with more than two classes.
        highest = (
            math.inf
            if self._rule == "log"
            else 2
            if self._settings.task == "multiclass" and self.num_classes > 2
            else 1
        )
        bounds = self.plot_lower_bound or 0, highest
        return Scoring(
            rows, functools.partial(Summed, formula=formula, size=entries, bounds=bounds)
        )


class LogLoss(_MeanLoss):
    """The mean negative log-likelihood of the targets, in nats: the cross-entropy.

    Takes scores (N, C, ...) against labels (N, ...), or binary or multilabel scores against 0/1
    targets of their shape. Log-probabilities are logits too. `ConfusionMetric` describes the
    arguments.

    >>> LogLoss(2)(torch.tensor([[0.5, 0.5], [0.0, 1.0]]), torch.tensor([0, 1]))
    tensor(0.3466)
    """

    _rule = "log"


class Perplexity(_MeanLoss):
    """The exponential of `LogLoss`: among how many tokens a model hesitates, in effect.

    Pass a language model's (N, T, V) logits as `logits.transpose(1, 2)`. They are not copied.

    >>> logits, tokens = torch.full((1, 3, 50), -2.0), torch.tensor([[7, 8, -100]])
    >>> Perplexity(50, ignore_index=-100)(logits.transpose(1, 2), tokens)
    tensor(50.)
    """

    plot_lower_bound = 1.0

    _rule = "log"

    def _of_mean(self, mean_loss: Tensor) -> Tensor:
        return mean_loss.exp()


class BrierScore(_MeanLoss):
    """The mean squared gap between the probabilities and what came true.

    It is summed over the classes of a multiclass task, and so reaches 2. Two classes score as a
    binary task, from 0 to 1. Takes what `LogLoss` takes.

    >>> BrierScore()(torch.tensor([0.9, 0.3]), torch.tensor([1, 0]))
    tensor(0.0500)
    """

    _rule = "brier"

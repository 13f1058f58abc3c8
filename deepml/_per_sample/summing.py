"""The base of the metrics that are a formula on sums over samples."""

import functools
import math
from abc import abstractmethod

from torch import Tensor

from deepml._batch.devices import moved, wide_float
from deepml._batch.samples import weighted_sum
from deepml._batch.tally import IsLogits, as_interpreted
from deepml._engine import faults
from deepml._engine.averaging import Averaging
from deepml._engine.metric import StreamingMetric
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._per_sample.base import ReportContext, Score, Scoring, Values, mean_rules
from deepml._per_sample.terms import Summed, TermRows, Terms, entries


class SumMetric(StreamingMetric):
    """A subclass gives each sample's terms, and the formula. Its state and its error bars follow.

    The states are the flags and the sums, unless `_as_state` and `_sums_of` keep another layout.
    """

    _averaging = Averaging("micro")  # One value, and none by class.
    _adds_up = True  # Whether the terms of a volume's slices add up to those of the volume.
    _of_masks = False

    @abstractmethod
    def _rows_for(self, context: ReportContext) -> tuple[str, tuple[int, int, int]]:
        """Return the name of its rows in a report, and the shape of one sample's."""

    @abstractmethod
    def _by_sample(self, source: Source) -> tuple[Tensor, Tensor]:
        """Return the flags, and the terms (N, 1 or 2, terms, classes) as `TermRows` has them."""

    @abstractmethod
    def _of_sums(self, sums: Tensor, rules: Averaging) -> Values:
        """Compute the score from sums of shape (resamples, terms, classes)."""

    def _sample_sizes(self, terms: Tensor) -> Tensor:
        """Return how much of each class's denominator each sample holds, as (N, classes)."""
        return entries(terms)

    def _as_state(self, flags: Tensor, sums: Tensor) -> State:
        return flags, sums

    def _sums_of(self, state: State) -> Tensor:
        return state[1]

    def _summable(self, terms: Tensor) -> Tensor:
        return terms

    def _measure(self, source: Source) -> State:
        weights, (flags, terms) = self._weights(source), self._by_sample(source)
        terms = self._summable(terms)
        sums = terms.sum(0) if weights is None else weighted_sum(terms, weights.to(terms.device))
        return self._as_state(faults.with_weights(flags, weights), moved(sums, flags.device))

    def _value(self, state: State, logits: IsLogits) -> Tensor:
        sums = self._sums_of(state).to(wide_float(state[0].device))
        return self._of_sums(as_interpreted(logits, sums[:1], sums[-1:]), self._averaging).overall[
            0
        ]

    def _score_bounds(self) -> tuple[float, float]:
        low, high = self.plot_lower_bound, self.plot_upper_bound
        return -math.inf if low is None else low, math.inf if high is None else high

    def _in_report(self, samples: Terms, rules: Averaging) -> Score:
        formula = functools.partial(self._of_sums, rules=rules)
        return Summed(
            samples, formula, self._sample_sizes, bounds=self._score_bounds(), rules=rules
        )

    def _scoring(self, context: ReportContext) -> Scoring:
        name, shape = self._rows_for(context)
        if self._of_masks and not context.masks:
            raise ValueError("It scores masks. Put it into a SegmentationReport.")

        def read(source: Source) -> State:
            flags, terms = self._by_sample(source)
            return flags, moved(terms.to(wide_float(terms.device)), flags.device)

        rows = TermRows(name, shape, read, self._from_logits, self._adds_up)
        score = functools.partial(self._in_report, rules=mean_rules(self._averaging, shape[2]))
        return Scoring(rows, score, self._averaging.average is None)

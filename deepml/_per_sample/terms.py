"""Scores that are a formula on sums of a few numbers for each sample, its terms."""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from deepml._batch.devices import moved, wide_float
from deepml._batch.options import Settings
from deepml._batch.samples import weighted_sum
from deepml._batch.tally import IsLogits, as_interpreted
from deepml._engine import faults
from deepml._engine.averaging import Averaging
from deepml._engine.faults import refuse_bad_values
from deepml._engine.metric import StreamingMetric
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels import decode
from deepml._per_sample.base import (
    Bounds,
    Contributions,
    Label,
    ReportContext,
    Rows,
    Samples,
    Score,
    Scoring,
    Values,
    mean_rules,
    no_rows,
    traits_of_a_share,
)
from deepml._per_sample.sums import Sums, Weights
from deepml._stats.intervals import Kind, Traits
from deepml._stats.resampling import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Terms(Samples):
    terms: Tensor  # (N, terms, C)


class TermRows(Rows):
    """Rows of terms. `read` gives a batch's flags, and its terms (N, 1 or 2, terms, C).

    Two sets of terms are those of the scores as probabilities, and as logits.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, int, int],
        read: Callable[[Source], State],
        from_logits: bool | None = None,
        adds_up: bool = True,
    ) -> None:
        self.empty = {name: no_rows(*shape, dtype=torch.float64)}
        self._read, self.from_logits, self.adds_up = read, from_logits, adds_up

    def measure(self, source: Source) -> State:
        return self._read(source)

    def samples(self, rows: State, logits: IsLogits, sample_weight: Tensor | None) -> Terms:
        return Terms(sample_weight, as_interpreted(logits, rows[0][:, 0], rows[0][:, -1]))


@dataclasses.dataclass(frozen=True, eq=False)
class Summed(Score):
    """A formula on the sums of the samples' terms."""

    samples: Terms
    formula: Callable[[Tensor], Values]  # of sums (R, terms, C)
    # From (N, terms, C) to (N, C): how much of its score's denominator each sample holds.
    size: Callable[[Tensor], Tensor]
    kind: Kind = Kind.MEASURED
    bounds: Bounds = (-math.inf, math.inf)
    rules: Averaging = dataclasses.field(default=Averaging("micro"))  # "micro": no class values

    @property
    def ties_by_luck(self) -> bool:
        return self.kind == Kind.PROPORTION and bool((self.size(self.samples.terms) <= 1).all())

    @functools.cached_property
    def _sums(self) -> Sums:
        return Sums(self.samples.terms, self.samples.sample_weight)

    @functools.cached_property
    def _each(self) -> Values:
        return self.formula(self.samples.terms)

    def under(self, weights: Weights) -> Values:
        return self.formula(self._sums.under(weights))

    def traits(self, unit_of_sample: Array) -> dict[Label, Traits]:
        sizes, weight = self.size(self.samples.terms), self.samples.sample_weight
        kind = self.kind
        if kind in (Kind.PROPORTION, Kind.COUNTED) and (sizes.sum(1) > 1).any():
            kind = Kind.MEASURED  # A sample has several entries.
        if kind == Kind.PROPORTION:
            return {None: traits_of_a_share(sizes, unit_of_sample, weight)}
        return Contributions.of(sizes).traits(kind, self.bounds, unit_of_sample, weight, self.rules)

    def each(self, label: int | None) -> Tensor:
        overall, by_class = self._each
        return overall if label is None or by_class is None else by_class[:, label]

    def evidence(self, label: int | None) -> Tensor:
        return self.samples.terms if label is None else self.samples.terms[..., label]


def entries(terms: Tensor) -> Tensor:
    """Return the samples' sizes, where the last term counts their entries."""
    return terms[:, -1]


def right_terms(source: Source, settings: Settings) -> State:
    """Return the flags, and each sample's entries that are right and that are counted."""
    flags, target, predicted = _decoded(source, settings)
    counted = (target >= 0).expand(1 if settings.task == "multiclass" else 2, -1, -1)
    marks = torch.stack([counted & (predicted == target), counted], 2)
    return flags, marks.sum(3, dtype=wide_float(target.device)).transpose(0, 1)[..., None]


def share_right(sums: Tensor) -> Values:
    return Values(sums[:, 0, 0] / sums[:, 1, 0], None)


def cost_terms(source: Source, settings: Settings, costs: Tensor) -> State:
    """Return the flags, and (N, 1, cost | predicted | targets, C), with costs by target.

    `costs` is (C, C + 1), with a last column for a prediction of the void.
    """
    flags, target, predicted = _decoded(source, settings)
    classes, counted = len(costs), (target >= 0).to(costs.dtype)
    target, predicted = target.clamp(min=0), predicted[0].where(predicted[0] >= 0, classes)
    parts = (target, costs[target, predicted] * counted), (predicted, counted), (target, counted)
    sums = [costs.new_zeros(len(target), classes + 1).scatter_add_(1, *part) for part in parts]
    return flags, torch.stack(sums, 1)[:, None, :, :-1]


def _decoded(source: Source, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """Return the flags, and the codes of the targets (N, P) and the predictions (1 or 2, N, P)."""
    batch = source.batch(settings)
    target = decode.targets(batch.target, batch.plan)
    predicted = decode.predictions(batch, target) if target.numel() else target[None]
    flags = decode.flags(batch, target, predicted[0]).sum(0)
    refuse_bad_values(batch, flags)
    return flags, target.flatten(1), predicted.flatten(2)


class SumMetric(StreamingMetric):
    """A metric defined by each sample's terms, and a formula on their sums.

    The states are the flags and the sums, unless `_as_state` and `_sums_of` keep another layout.
    """

    _averaging = Averaging("micro")  # One value, and none for each class.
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
        sums = as_interpreted(logits, sums[:1], sums[-1:])
        return self._of_sums(sums, self._averaging).overall[0]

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

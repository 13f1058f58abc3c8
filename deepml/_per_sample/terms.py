"""Scores that are a formula on sums of a few numbers for each sample, its terms."""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from deepml._batch.devices import wide_float
from deepml._batch.options import Settings
from deepml._batch.tally import IsLogits, as_interpreted
from deepml._engine.averaging import Averaging
from deepml._engine.faults import refuse_bad_values
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels import decode
from deepml._per_sample.base import (
    Bounds,
    Contributions,
    Label,
    Rows,
    Samples,
    Score,
    Values,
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
    rules: Averaging = dataclasses.field(default=Averaging("micro"))  # "micro": none by class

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
            kind = Kind.MEASURED  # These are no single predictions.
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

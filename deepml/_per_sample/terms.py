"""Scores from a few numbers for each sample: a formula on their sums, or a mean over cases."""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from deepml._batch.tally import Vote, by_vote
from deepml._engine.averaging import Averaging
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._per_sample import support
from deepml._per_sample.base import Basis, Rows, Samples, Score, Values, no_rows
from deepml._per_sample.sums import Sums, Weights
from deepml._per_sample.support import Bounds, Shares
from deepml._stats.intervals import Kind
from deepml._stats.resampling import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Terms(Samples):
    terms: Tensor  # (N, terms, C)


class TermRows(Rows):
    """`read` gives a batch's flags and its wide (N, 1 or 2 readings, terms, C)."""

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

    def samples(self, rows: State, logits: Vote, sample_weight: Tensor | None) -> Terms:
        return Terms(sample_weight, by_vote(logits, rows[0][:, 0], rows[0][:, -1]))


@dataclasses.dataclass(frozen=True, eq=False)
class Summed(Score):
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

    def basis(self, unit_of_sample: Array) -> Basis:
        sizes, weight = self.size(self.samples.terms), self.samples.sample_weight
        kind = self.kind
        if kind in (Kind.PROPORTION, Kind.COUNTED) and (sizes.sum(1) > 1).any():
            kind = Kind.MEASURED  # These are no single predictions.
        if kind == Kind.PROPORTION:
            return support.of_a_share(sizes, unit_of_sample, weight)
        return support.basis_of(
            kind, self.bounds, Shares.of(sizes), unit_of_sample, weight, self.rules
        )

    def each(self, label: int | None) -> Tensor:
        overall, by_class = self._each
        return overall if label is None or by_class is None else by_class[:, label]

    def evidence(self, label: int | None) -> Tensor:
        return self.samples.terms if label is None else self.samples.terms[..., label]


def entries(terms: Tensor) -> Tensor:
    """The size of a sample whose last term counts its entries."""
    return terms[:, -1]

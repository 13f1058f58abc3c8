"""Scores from confusion counts."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from deepml._batch.tally import Form
from deepml._engine.averaging import Averaging, Counts, Formula
from deepml._per_sample import support
from deepml._per_sample.base import Basis, Score, Values, values_of
from deepml._per_sample.counts import Counted, Images, Predictions
from deepml._per_sample.sums import Sums, Weights, sums_for_a_mean
from deepml._per_sample.support import Bounds, Shares
from deepml._stats.intervals import Kind, Traits
from deepml._stats.resampling import Array

_TARGETS = True, False, True, False


@dataclasses.dataclass(frozen=True, eq=False)
class _OfCounts(Score):
    samples: Counted

    @property
    def _kind(self) -> Kind:
        return Kind.MEASURED if isinstance(self.samples, Images) else Kind.COUNTED

    @property
    def ties_by_luck(self) -> bool:
        return isinstance(self.samples, Predictions)

    def _countable(self, unit_of_sample: Array) -> bool:
        """Whether a share of entries is a share of independent samples."""
        single = isinstance(self.samples, Predictions)
        return single and support.independent(unit_of_sample, self.samples.sample_weight)

    def _share_right(self) -> Tensor:
        right, counted = self.samples.right_and_counted().unbind(1)
        return right / counted

    def evidence(self, label: int | None) -> Tensor:
        samples = self.samples
        if label is not None:
            return torch.stack(samples.each(label), 1)
        if isinstance(samples, Predictions):
            return samples.predicted.where(samples.counted, 0)
        return torch.stack(samples.each(None), 1)


@dataclasses.dataclass(frozen=True, eq=False)
class ShareRight(_OfCounts):
    @functools.cached_property
    def _sums(self) -> Sums:
        return Sums(self.samples.right_and_counted(), self.samples.sample_weight)

    def under(self, weights: Weights) -> Values:
        right, counted = self._sums.under(weights).unbind(1)
        return Values(right / counted, None)

    def basis(self, unit_of_sample: Array) -> Basis:
        counted = self.samples.right_and_counted()[:, 1:]
        single = isinstance(self.samples, Predictions) and bool((counted <= 1).all())
        exact = single and self._countable(unit_of_sample)
        kind, rules = Kind.PROPORTION if exact else self._kind, Averaging("micro")
        shares, weight = Shares.of(counted), self.samples.sample_weight
        found = support.basis_of(kind, (0, 1), shares, unit_of_sample, weight, rules)
        return support.weighted_share(found, counted, weight) if single and not exact else found

    def each(self, label: int | None) -> Tensor:
        return self._share_right()

    def evidence(self, label: int | None) -> Tensor:
        return self.samples.right_and_counted()


@dataclasses.dataclass(frozen=True, eq=False)
class WholeMatrix(_OfCounts):
    """A formula on all classes at once, from cells (R, ...) to (R,)."""

    formula: Callable[[Form, Tensor], Tensor]
    bounds: Bounds

    @property
    def of_one_sample(self) -> bool:
        return isinstance(self.samples, Images)

    def under(self, weights: Weights) -> Values:
        return Values(self.formula(self.samples.form, self.samples.cells(weights)), None)

    def basis(self, unit_of_sample: Array) -> Basis:
        samples, shares = self.samples, self.samples.shares(_TARGETS)
        if samples.form.layout == "binary":  # The negatives are a class too.
            no = samples.shares([not outcome for outcome in _TARGETS])
            sides = zip(shares[:3], (no.sample, no.label + no.classes, no.size), strict=True)
            sample, label, size = (np.concatenate(side) for side in sides)
            shares = Shares(sample, label, size, 2 * no.classes)
        found = support.basis_of(
            self._kind,
            self.bounds,
            shares,
            unit_of_sample,
            samples.sample_weight,
            Averaging("macro"),
        )
        return Basis(found.overall, None)

    def each(self, label: int | None) -> Tensor:
        if isinstance(self.samples, Images):
            return self.formula(self.samples.form, self.samples.each_cells())
        return self._share_right()


@dataclasses.dataclass(frozen=True, eq=False)
class Pooled(_OfCounts):
    """A formula on each class's counts over all samples."""

    formula: Formula
    rules: Averaging
    blank: float | None = None
    stated: tuple[float | None, float | None] = (None, None)  # The bounds that its class gives.

    @functools.cached_property
    def _shape(self) -> "Shape":
        shape = Shape.of(self.formula, self.samples.form.classes)
        low, high = (b if a is None else a for a, b in zip(self.stated, shape.bounds, strict=True))
        return dataclasses.replace(shape, bounds=(low, high))

    def under(self, weights: Weights) -> Values:
        return values_of(self.rules, self.formula, self.samples.counts(weights), self.blank)

    def basis(self, unit_of_sample: Array) -> Basis:
        samples, rules, shape = self.samples, self.rules, self._shape
        weight, multiclass = samples.sample_weight, samples.form.layout != "binary"
        shares = samples.shares(shape.outcomes)
        overall, by_class = support.basis_of(
            self._kind, shape.bounds, shares, unit_of_sample, weight, rules
        )
        if isinstance(samples, Predictions) and multiclass and shape.outcomes[3]:
            overall = by_class = Traits(self._kind, *shape.bounds)  # It rests on nearly all units.
        if not (shape.is_proportion and isinstance(samples, Predictions)):
            return Basis(overall, None if rules.average == "micro" else by_class)

        def trials(sample_weight: Tensor | None) -> Tensor:
            once = torch.from_numpy(np.ones((1, len(unit_of_sample))))
            weighed = dataclasses.replace(samples, sample_weight=sample_weight)
            counts = torch.cat(weighed.counts(once))
            # An absent class's score is not measured.
            measured = math.isnan(rules.absent) | (counts[:3].sum(0) > 0)
            return counts[list(shape.outcomes)].sum(0) * measured

        if self._countable(unit_of_sample):
            by_class = Traits(Kind.PROPORTION, 0, 1, trials(None).numpy())
            overall = by_class if samples.form.classes == 1 else overall
        elif weight is not None and support.unequal(weight) and shape.of_targets:
            equal = (trials(weight) ** 2 / trials(weight**2)).numpy()  # Kish's count
            by_class = by_class and by_class._replace(trials=equal)
            overall = overall._replace(trials=equal) if samples.form.classes == 1 else overall
        return Basis(overall, None if rules.average == "micro" else by_class)

    def each(self, label: int | None) -> Tensor:
        samples = self.samples
        if isinstance(samples, Predictions) and label is None:
            if samples.form.classes == 1:
                label = 0
            elif samples.form.layout != "binary":
                right, counted = samples.right_and_counted().unbind(1)
                wrong, others = counted - right, counted * (samples.form.classes - 2) + right
                together = Counts(*(part[:, None] for part in (right, wrong, wrong, others)))
                return self.formula(together)[:, 0]
        if label is None:
            return self.rules.value(self.formula, samples.each(None), self.blank)
        return self._of_each_class[:, label] if self._is_dense else self._of_one_class(label)

    @property
    def _is_dense(self) -> bool:
        return isinstance(self.samples, Images) or self.samples.form.layout == "binary"

    @functools.cached_property
    def _of_each_class(self) -> Tensor:
        return self.formula(self.samples.each(None))

    def _of_one_class(self, label: int) -> Tensor:
        return self.formula(Counts(*(count[:, None] for count in self.samples.each(label))))[:, 0]


@dataclasses.dataclass(frozen=True, eq=False)
class PerImage(Pooled):
    """The formula on each image, averaged over images and then over classes."""

    by_case = True

    @functools.cached_property
    def _cases(self) -> Tensor:
        return self.rules.scores(self.formula, self.rules.units(self.samples.each(None)))

    @functools.cached_property
    def _sums(self) -> Sums:
        return sums_for_a_mean(self._cases, self.samples.sample_weight)

    def under(self, weights: Weights) -> Values:
        total, cases = self._sums.under(weights).unbind(1)
        scores, counts = total / cases, self.samples.counts(weights)
        return values_of(self.rules, self.formula, counts, self.blank, scores)

    def basis(self, unit_of_sample: Array) -> Basis:
        shares, weight = Shares.of(~self._cases.isnan()), self.samples.sample_weight
        rules = Averaging("micro") if self.rules.average == "micro" else self.rules
        bounds = self._shape.bounds
        return support.basis_of(Kind.MEASURED, bounds, shares, unit_of_sample, weight, rules)

    def each(self, label: int | None) -> Tensor:
        if label is not None:
            return self._cases[:, label]
        counts = self.rules.units(self.samples.each(None))
        return self.rules.mean(self._cases, counts.tp + counts.fn)


@dataclasses.dataclass(frozen=True)
class Shape:
    """What a formula shows of itself on made-up counts, so that a user's needs no description."""

    outcomes: tuple[bool, ...]  # Which of tp, fp, fn and tn give a score all by themselves.
    bounds: Bounds
    is_proportion: bool  # of those outcomes

    @property
    def of_targets(self) -> bool:
        """Whether the target alone puts a sample among those outcomes, unlike for a precision.

        Weights often follow the target, and then tell a precision's hits from its misses.
        """
        return self.outcomes[:2] == self.outcomes[2:]

    @classmethod
    def of(cls, formula: Formula, classes: int) -> "Shape":
        def scores(counts: Array) -> Array:
            each = torch.from_numpy(counts)[..., None].expand(-1, -1, classes)
            return formula(Counts(*each.contiguous())).numpy()

        alone = scores(np.eye(4))
        counts = np.random.default_rng(0).lognormal(5, 3, (4, 64)).round() + 1
        found, scored = scores(counts), ~np.isnan(alone)
        low, high = found.min(), found.max()
        bounds = 0 if low >= 0 else -1 if low >= -1 else -math.inf, 1 if high <= 1 else math.inf
        if not scored.any():
            return cls(_TARGETS, bounds, False)
        as_share = (counts.T @ (alone == 1)) / (counts.T @ scored)
        return cls(
            tuple(bool(row.any()) for row in scored), bounds, np.allclose(found, as_share, 1e-9, 0)
        )

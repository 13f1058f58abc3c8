"""Scores from confusion counts."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch.tally import Form
from deepml._engine.averaging import Averaging, Counts, Formula
from deepml._per_sample import support
from deepml._per_sample.base import Basis, Score, Values, values_of
from deepml._per_sample.case_means import CaseMean
from deepml._per_sample.counts import Counted, Images
from deepml._per_sample.sums import Sums, Weights
from deepml._per_sample.support import Bounds, Shares
from deepml._stats.intervals import Kind, Traits
from deepml._stats.resampling import Array

_TARGETS = True, False, True, False
# A sample has one true class and one predicted class, so it is in one such share only.
_DISJOINT = _TARGETS, (True, True, False, False)


class Rule(NamedTuple):
    """A formula on each class's counts, with all that turns it into one value."""

    formula: Formula
    averaging: Averaging
    blank: float | None = None
    stated: tuple[float | None, float | None] = None, None  # The bounds that its class gives.

    def values(self, counts: Counts, scores: Tensor | None = None) -> Values:
        return values_of(self.averaging, self.formula, counts, self.blank, scores)

    def cases(self, samples: Counted) -> Tensor:
        return self.averaging.scores(self.formula, self.averaging.units(samples.each(None)))

    def probed(self, classes: int) -> tuple[tuple[bool, ...], Bounds, bool]:
        """What made-up counts show of the formula, so that a user's needs no description.

        That is which of tp, fp, fn and tn give a score all by themselves, its bounds, and whether
        it is a proportion of those outcomes.
        """

        def scores(counts: Array) -> Array:
            each = torch.from_numpy(counts)[..., None].expand(-1, -1, classes)
            return self.formula(Counts(*each.contiguous())).numpy()

        alone = scores(np.eye(4))
        counts = np.random.default_rng(0).lognormal(5, 3, (4, 64)).round() + 1
        found, scored, (low, high) = scores(counts), ~np.isnan(alone), self.stated
        if low is None:
            low = 0 if found.min() >= 0 else -1 if found.min() >= -1 else -math.inf
        if high is None:
            high = 1 if found.max() <= 1 else math.inf
        if not scored.any():
            return _TARGETS, (low, high), False
        is_share = np.allclose(found, (counts.T @ (alone == 1)) / (counts.T @ scored), 1e-9, 0)
        return tuple(bool(row.any()) for row in scored), (low, high), is_share


def _once(samples: Counted) -> Tensor:
    return torch.from_numpy(np.ones((1, len(samples))))


def _is_multilabel(samples: Counted) -> bool:
    return samples.form.layout == "binary" and samples.form.classes > 1


@dataclasses.dataclass(frozen=True, eq=False)
class _OfCounts(Score):
    samples: Counted

    @property
    def _kind(self) -> Kind:
        return Kind.COUNTED if self.samples.single else Kind.MEASURED

    @property
    def ties_by_luck(self) -> bool:
        return self.samples.single

    def _share_right(self) -> Tensor:
        right, counted = self.samples.right_and_counted().unbind(1)
        return right / counted

    def evidence(self, label: int | None) -> Tensor:
        return self.samples.evidence(label)


@dataclasses.dataclass(frozen=True, eq=False)
class ShareRight(_OfCounts):
    @functools.cached_property
    def _sums(self) -> Sums:
        return Sums(self.samples.right_and_counted(), self.samples.sample_weight)

    def under(self, weights: Weights) -> Values:
        right, counted = self._sums.under(weights).unbind(1)
        return Values(right / counted, None)

    def basis(self, unit_of_sample: Array) -> Basis:
        counted, weight = self.samples.right_and_counted()[:, 1:], self.samples.sample_weight
        if self.samples.single and (counted <= 1).all():
            return support.of_a_share(counted, unit_of_sample, weight)
        shares, rules = Shares.of(counted), Averaging("micro")
        return support.basis_of(self._kind, (0, 1), shares, unit_of_sample, weight, rules)

    def each(self, label: int | None) -> Tensor:
        return self._share_right()

    def evidence(self, label: int | None) -> Tensor:
        return self.samples.right_and_counted()


@dataclasses.dataclass(frozen=True, eq=False)
class WholeMatrix(_OfCounts):
    """A formula on all classes at once, from cells (R, ...) to (R,)."""

    formula: Callable[[Form, Tensor], Tensor]
    bounds: Bounds
    is_mean_recall: bool = False

    @property
    def of_one_sample(self) -> bool:
        return not self.samples.single

    def under(self, weights: Weights) -> Values:
        return Values(self.formula(self.samples.form, self.samples.cells(weights)), None)

    def basis(self, unit_of_sample: Array) -> Basis:
        samples, shares = self.samples, self.samples.shares(_TARGETS)
        if samples.form.layout == "binary":  # The negatives are a class too.
            no = samples.shares([not outcome for outcome in _TARGETS])
            sides = zip(shares[:3], (no.sample, no.label + no.classes, no.size), strict=True)
            sample, label, size = (np.concatenate(side) for side in sides)
            shares = Shares(sample, label, size, 2 * no.classes)
        weight, rules = samples.sample_weight, Averaging("macro")
        found = support.basis_of(self._kind, self.bounds, shares, unit_of_sample, weight, rules)
        if not (self.is_mean_recall and samples.single):
            return Basis(found.overall, None)
        hits, _, targets = samples.form.margins(samples.cells(_once(samples)), False)
        _, trials = shares.units(np.arange(len(samples)), weight)  # Kish's count
        recalls = (hits / targets)[0].numpy()
        if samples.form.layout == "binary":  # In the order of the shares: all positives first.
            recalls = recalls[:, ::-1].T.ravel()
        alone = not _is_multilabel(samples) and support.independent(unit_of_sample, weight)
        return Basis(support.of_mean_share(found.overall, recalls, trials, alone), None)

    def each(self, label: int | None) -> Tensor:
        if isinstance(self.samples, Images):
            return self.formula(self.samples.form, self.samples.each_cells())
        return self._share_right()


@dataclasses.dataclass(frozen=True, eq=False)
class Pooled(_OfCounts):
    """A rule on each class's counts over all samples."""

    rule: Rule

    def under(self, weights: Weights) -> Values:
        return self.rule.values(self.samples.counts(weights))

    def basis(self, unit_of_sample: Array) -> Basis:
        samples, rules, weight = self.samples, self.rule.averaging, self.samples.sample_weight
        outcomes, bounds, is_proportion = self.rule.probed(samples.form.classes)
        shares = samples.shares(outcomes)
        overall, by_class = support.basis_of(
            self._kind, bounds, shares, unit_of_sample, weight, rules
        )
        if samples.single and samples.form.layout != "binary" and outcomes[3]:
            overall = by_class = Traits(self._kind, *bounds)  # It rests on nearly all units.
        if is_proportion and samples.single:
            overall, by_class = self._as_shares(overall, by_class, outcomes, unit_of_sample)
        return Basis(overall, None if rules.average == "micro" else by_class)

    def _as_shares(
        self,
        overall: Traits,
        by_class: Traits | None,
        outcomes: tuple[bool, ...],
        unit_of_sample: Array,
    ) -> Basis:
        samples, rules, weight = self.samples, self.rule.averaging, self.samples.sample_weight
        alone, trials = support.independent(unit_of_sample, weight), self._trials(outcomes, None)
        if alone:
            by_class = Traits(Kind.PROPORTION, 0, 1, trials)
            overall = by_class if samples.form.classes == 1 else overall
        elif weight is not None and support.unequal(weight):
            # Weights often follow the target, and then tell a precision's hits from its misses.
            if outcomes[:2] != outcomes[2:]:
                return Basis(overall, by_class)
            with np.errstate(invalid="ignore"):  # Kish's count
                trials = self._trials(outcomes, weight) ** 2 / self._trials(outcomes, weight**2)
            by_class = by_class and by_class._replace(trials=trials)
            overall = overall._replace(trials=trials) if samples.form.classes == 1 else overall
        if samples.form.classes > 1 and rules.average == "macro" and outcomes in _DISJOINT:
            each = rules.scores(self.rule.formula, samples.counts(_once(samples)))
            shares = rules.only_averaged(each, math.nan)[0].numpy()
            # A class that is on neither side is not measured, whatever `absent` gives it.
            if self._trials((True, True, True, False), None)[~np.isnan(shares)].all():
                alone = alone and not _is_multilabel(samples)
                overall = support.of_mean_share(overall, shares, trials, alone)
        return Basis(overall, by_class)

    def _trials(self, outcomes: tuple[bool, ...], sample_weight: Tensor | None) -> Array:
        """For each class, what its proportion is of."""
        weighed = dataclasses.replace(self.samples, sample_weight=sample_weight)
        counts = torch.cat(weighed.counts(_once(weighed)))
        # An absent class's score is not measured.
        measured = math.isnan(self.rule.averaging.absent) | (counts[:3].sum(0) > 0)
        return (counts[list(outcomes)].sum(0) * measured).numpy()

    def each(self, label: int | None) -> Tensor:
        samples, formula = self.samples, self.rule.formula
        if samples.single and samples.form.layout != "binary":
            if label is not None:  # All classes at once would take N x C.
                return formula(Counts(*(count[:, None] for count in samples.each(label))))[:, 0]
            right, counted = samples.right_and_counted().unbind(1)
            wrong, others = counted - right, counted * (samples.form.classes - 2) + right
            return formula(Counts(*(part[:, None] for part in (right, wrong, wrong, others))))[:, 0]
        if label is None and not (samples.single and samples.form.classes == 1):
            return self.rule.values(samples.each(None)).overall
        return self._of_each_class[:, label or 0]

    @functools.cached_property
    def _of_each_class(self) -> Tensor:
        return self.rule.formula(self.samples.each(None))


@dataclasses.dataclass(frozen=True, eq=False)
class PerImage(CaseMean):
    """The pooled counts weigh the classes, and give the value where all are absent."""

    samples: Counted
    rule: Rule = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, samples: Counted, rule: Rule) -> "PerImage":
        return cls(samples, rule.cases, rule.averaging, (0, 1), rule=rule)

    def under(self, weights: Weights) -> Values:
        return self.rule.values(self.samples.counts(weights), self.class_means(weights))

    def basis(self, unit_of_sample: Array) -> Basis:
        _, bounds, _ = self.rule.probed(self.samples.form.classes)
        return CaseMean(self.samples, lambda _: self.cases, self.rules, bounds).basis(
            unit_of_sample
        )

    def each(self, label: int | None) -> Tensor:
        if label is not None:
            return self.cases[:, label]
        counts = self.rules.units(self.samples.each(None))
        return self.rules.mean(self.cases, counts.tp + counts.fn)

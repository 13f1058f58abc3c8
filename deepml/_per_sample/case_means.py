"""A mean over cases, and then over classes. A case is one class in one sample."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deepml._batch.tally import Form
from deepml._engine.averaging import Averaging, Counts, Formula
from deepml._per_sample.base import Bounds, Contributions, Label, Score, Values
from deepml._per_sample.counts import Counted, CountFormula, Images
from deepml._per_sample.sums import Sums, Weights
from deepml._stats.intervals import Kind, Traits
from deepml._stats.resampling import Array


@dataclasses.dataclass(frozen=True, eq=False)
class CaseMean(Score):
    read: Callable[[Any], Tensor]  # From the samples to (N, C) scores, NaN where left out.
    rules: Averaging
    bounds: Bounds
    # Marks (N, C) where a class is in one mask only, if the score treats those cases apart.
    read_one_sided: Callable[[Any], Tensor] | None = None
    by_case = True

    @functools.cached_property
    def cases(self) -> Tensor:
        return self.read(self.samples)

    @functools.cached_property
    def _sums(self) -> Sums:
        return Sums(summable(self.cases), self.samples.sample_weight)

    def class_means(self, weights: Weights) -> Tensor:
        total, cases = self._sums.under(weights).unbind(1)
        return total / cases

    def under(self, weights: Weights) -> Values:
        means = self.class_means(weights)
        return Values(
            self.rules.mean(means, None), None if self.rules.average == "micro" else means
        )

    def _bounds(self) -> Bounds:
        return self.bounds

    def traits(self, unit_of_sample: Array) -> dict[Label, Traits]:
        cases, weight = Contributions.of(~self.cases.isnan()), self.samples.sample_weight
        return cases.traits(Kind.MEASURED, self._bounds(), unit_of_sample, weight, self.rules)

    def each(self, label: int | None) -> Tensor:
        return self.rules.mean(self.cases, None) if label is None else self.cases[:, label]

    def evidence(self, label: int | None) -> Tensor:
        return self.cases if label is None else self.cases[:, label]

    def averaged_cases(self, label: int | None) -> Tensor | None:
        if not self.by_case or (label is None and self.rules.average == "weighted"):
            return None
        if label is None and self.rules.average != "micro":
            return self.rules.only_averaged(self.cases, math.nan)
        return self.cases[:, [label or 0]]

    def one_sided(self) -> Tensor | None:
        return self.read_one_sided and self.read_one_sided(self.samples)


def summable(cases: Tensor) -> Tensor:
    """Turn scores (..., C) into (..., 2, C): the score or 0, and whether there is one."""
    scored = ~cases.isnan()
    return torch.stack([cases.where(scored, 0), scored.to(cases.dtype)], -2)


def where_in_target(formula: Formula, counts: Counts) -> Tensor:
    return formula(counts).where(counts.tp + counts.fn > 0, math.nan)


def image_means(formula: Formula, rules: Averaging, images: Images) -> Tensor:
    """Average each image's scores over the classes in its target, to (N, 1)."""
    counts = images.each(None)
    means = rules.only_averaged(where_in_target(formula, counts), math.nan).nanmean(1, True)
    if images.form != Form("binary", 1):
        return means
    tp, fp, fn, tn = counts
    counted = images.right_and_counted()[:, 1:] > 0
    return means.where(tp + fn > 0, (fp == 0).to(tn.dtype).where(counted, math.nan))


@dataclasses.dataclass(frozen=True, eq=False)
class WorstDecile(CaseMean):
    """The mean of the lowest tenth of the samples' scores, rounded up to whole samples."""

    by_case = False

    @functools.cached_property
    def _sorted(self) -> tuple[Tensor, Tensor]:
        return self.cases[:, 0].sort()

    def under(self, weights: Weights) -> Values:
        assert isinstance(weights, Tensor)  # A score with kinks is never jackknifed.
        (means, order), given = self._sorted, self.samples.sample_weight
        weights = weights[:, order] * ~means.isnan()
        wanted = (weights.sum(1, keepdim=True) / 10).ceil()
        if given is not None:
            images = (weights * (given[order] > 0)).sum(1, keepdim=True)
            weights = weights * given[order]
            total = weights.sum(1, keepdim=True)
            # Whole weights stand for repeated images. Fractional ones are only relative.
            whole = (given == given.round()).all()
            wanted = torch.where(whole, (total / 10).ceil(), total * (images / 10).ceil() / images)
        taken = (wanted - weights.cumsum(1) + weights).clamp_(min=0).minimum(weights)
        return Values((taken @ means.nan_to_num()) / wanted[:, 0], None)

    def traits(self, unit_of_sample: Array) -> dict[Label, Traits]:
        traits = super().traits(unit_of_sample)[None]
        worst = math.ceil(traits.units / 10)
        return {None: traits._replace(kind=Kind.KINKED, units=worst, freedom=worst)}


@dataclasses.dataclass(frozen=True, eq=False)
class PerImage(CaseMean):
    """A formula on each image's counts. The pooled counts weigh the classes."""

    samples: Counted
    rule: CountFormula = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, samples: Counted, rule: CountFormula) -> "PerImage":
        return cls(samples, rule.cases, rule.averaging, (0, 1), rule=rule)

    def _bounds(self) -> Bounds:
        return self.rule.ratio().bounds

    def under(self, weights: Weights) -> Values:
        return self.rule.values(self.samples.counts(weights), self.class_means(weights))

    def each(self, label: int | None) -> Tensor:
        if label is not None:
            return self.cases[:, label]
        counts = self.rules.units(self.samples.each(None))
        return self.rules.mean(self.cases, counts.tp + counts.fn)

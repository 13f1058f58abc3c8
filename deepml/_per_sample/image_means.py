"""Scores of each image's mean over the classes in its target."""

import dataclasses
import functools
import math

import numpy as np
import torch
from torch import Tensor

from deepml._batch.tally import Form
from deepml._engine.averaging import Averaging, Counts, Formula
from deepml._per_sample import support
from deepml._per_sample.base import Basis, Score, Values
from deepml._per_sample.counts import Images
from deepml._per_sample.sums import Sums, Weights, sums_for_a_mean
from deepml._per_sample.support import Shares
from deepml._stats.intervals import Kind
from deepml._stats.resampling import Array


def where_in_target(formula: Formula, counts: Counts) -> Tensor:
    return formula(counts).where(counts.tp + counts.fn > 0, math.nan)


@dataclasses.dataclass(frozen=True, eq=False)
class MeanOfImages(Score):
    samples: Images
    formula: Formula
    rules: Averaging

    @functools.cached_property
    def _means(self) -> Tensor:
        counts = self.samples.each(None)
        scores = where_in_target(self.formula, counts)
        means = self.rules.only_averaged(scores, math.nan).nanmean(1)
        if self.samples.form != Form("binary", 1):
            return means
        tp, fp, fn, tn = (count[:, 0] for count in counts)
        counted = self.samples.right_and_counted()[:, 1] > 0
        return means.where(tp + fn > 0, (fp == 0).to(tn.dtype).where(counted, math.nan))

    @functools.cached_property
    def _sums(self) -> Sums:
        return sums_for_a_mean(self._means, self.samples.sample_weight)

    def under(self, weights: Weights) -> Values:
        total, images = self._sums.under(weights).unbind(1)
        return Values(total / images, None)

    def basis(self, unit_of_sample: Array) -> Basis:
        shares, weight = Shares.of(~self._means.isnan()[:, None]), self.samples.sample_weight
        rules = Averaging("micro")
        return support.basis_of(Kind.MEASURED, (0, 1), shares, unit_of_sample, weight, rules)

    def each(self, label: int | None) -> Tensor:
        return self._means

    def evidence(self, label: int | None) -> Tensor:
        return self._means


@dataclasses.dataclass(frozen=True, eq=False)
class WorstDecile(MeanOfImages):
    """The mean of the lowest tenth, rounded up to whole images."""

    @functools.cached_property
    def _sorted(self) -> tuple[Tensor, Tensor]:
        return self._means.sort()

    def under(self, weights: Weights) -> Values:
        assert isinstance(weights, Tensor)  # A score with kinks is never jackknifed.
        (means, order), given = self._sorted, self.samples.sample_weight
        weights = weights[:, order] * ~means.isnan()
        wanted = (weights.sum(1, keepdim=True) / 10).ceil()
        if given is not None:
            images = (weights * (given[order] > 0)).sum(1, keepdim=True)
            weights = weights * given[order]
            total = weights.sum(1, keepdim=True)
            # Whole weights stand for repeated images. Others have no scale of their own.
            whole = (given == given.round()).all()
            wanted = torch.where(whole, (total / 10).ceil(), total * (images / 10).ceil() / images)
        taken = (wanted - weights.cumsum(1) + weights).clamp_(min=0).minimum(weights)
        return Values((taken @ means.nan_to_num()) / wanted[:, 0], None)

    def basis(self, unit_of_sample: Array) -> Basis:
        traits = super().basis(unit_of_sample).overall
        worst = np.ceil(traits.support / 10)
        return Basis(traits._replace(kind=Kind.KINKED, support=worst, freedom=worst), None)

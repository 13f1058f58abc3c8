"""Regression scores, from each sample's errors and the moments of its target."""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from deepml._batch.devices import wide_float
from deepml._engine.averaging import Averaging
from deepml._per_sample.base import Score, Values
from deepml._per_sample.sums import Sums
from deepml._per_sample.terms import Summed, Terms, entries

# The indices of the terms that are kept for each sample and output. A stored format.
ABSOLUTE, SQUARED, TARGET_MEAN, TARGET_DEVIATIONS, ENTRIES = range(5)

_MACRO = Averaging("macro")
_ROUNDING = 1e-13


def terms_of(preds: Tensor, target: Tensor, counted: Tensor | None, samples: int) -> Tensor:
    """Compute the terms (N, terms, outputs) from inputs (outputs, entries) in sample order."""
    shape, wide = (len(preds), samples, preds.shape[1] // max(1, samples)), wide_float(preds.device)
    counted = torch.ones_like(target, dtype=torch.bool) if counted is None else counted
    preds, target, counted = (
        x.reshape(shape).transpose(0, 1) for x in (preds.to(wide), target.to(wide), counted)
    )
    errors, entries = (preds - target).where(counted, 0), counted.sum(2, dtype=target.dtype)
    # Shifted by one of its own values, a constant target has deviations of exactly 0.
    pivot = target.where(counted, 0)
    pivot = pivot.gather(2, counted.max(2, True).indices) if pivot.shape[2] else pivot.sum(2, True)
    shifted = (target - pivot).where(counted, 0)
    mean = shifted.sum(2, True) / entries.clamp(min=1)[..., None]
    deviations = (shifted - mean).where(counted, 0).square().sum(2)
    sums = errors.abs().sum(2), errors.square().sum(2)
    return torch.stack([*sums, (pivot + mean)[..., 0], deviations, entries], 1)


def _averaged(scores: Tensor, entries: Tensor) -> Values:
    """Average the scores over the outputs that have entries."""
    seen = entries > 0
    return Values(scores.where(seen, 0).sum(-1) / seen.sum(-1), scores)


def mean_error(term: int, power: float = 1) -> Callable[..., Score]:
    def formula(sums: Tensor) -> Values:
        return _averaged((sums[:, term] / sums[:, ENTRIES]) ** power, sums[:, ENTRIES])

    return functools.partial(
        Summed, formula=formula, size=entries, bounds=(0, math.inf), rules=_MACRO
    )


def explained(samples: Terms) -> Score:
    return _Explained(samples, _explained_share, entries, bounds=(-math.inf, 1), rules=_MACRO)


def _explained_share(sums: Tensor) -> Values:
    """Compute R2 from sums in which the target's moments are taken about one common point."""
    _, errors, first, second, entries = sums.unbind(1)
    deviations = second - first.square() / entries
    scores = torch.where(deviations > _ROUNDING * second, 1 - errors / deviations, errors == 0)
    return _averaged(scores.where((entries > 0) & ~errors.isnan(), math.nan), entries)


@dataclasses.dataclass(frozen=True, eq=False)
class _Explained(Summed):
    @functools.cached_property
    def _sums(self) -> Sums:
        terms, weight = self.samples.terms.clone(), self.samples.sample_weight
        entries = terms[:, ENTRIES]
        counted = entries > 0 if weight is None else entries * weight[:, None] > 0
        means = terms[:, TARGET_MEAN].where(counted, math.nan)
        pivot = means.gather(0, counted.max(0, True).indices) if len(means) else 0
        offsets = (means - pivot).where(counted, 0)
        terms[:, TARGET_MEAN] = entries * offsets
        terms[:, TARGET_DEVIATIONS] += entries * offsets.square()
        terms[:, SQUARED] = terms[:, SQUARED].where(entries.sum(0) > 1, math.nan)
        return Sums(terms, weight)

    @functools.cached_property
    def _each(self) -> Values:
        terms = self.samples.terms.clone()
        terms[:, TARGET_MEAN] = 0
        terms[:, ENTRIES] *= terms[:, ENTRIES] > 1
        return self.formula(terms)

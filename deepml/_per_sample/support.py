"""How many independent units a score rests on. A class in five images has five, however large."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from deepml._engine.averaging import Averaging
from deepml._per_sample.base import Basis
from deepml._stats.intervals import Kind, Traits, adjusted_wald
from deepml._stats.resampling import Array

Bounds = tuple[float, float]


class Shares(NamedTuple):
    """How much samples weigh in the scores of classes. Pairs that are not listed weigh nothing."""

    sample: Array
    label: Array
    size: Array
    classes: int

    @classmethod
    def of(cls, sizes: Tensor) -> "Shares":
        """From (N, C)."""
        sample, label = np.nonzero(sizes.numpy())
        return cls(sample, label, sizes.numpy()[sample, label].astype(float), sizes.shape[1])

    def units(self, unit_of_sample: Array, sample_weight: Tensor | None) -> tuple[Array, Array]:
        """For each class: its units, and Kish's count of as many equal ones."""
        from scipy.sparse import csc_array

        size = (
            self.size if sample_weight is None else self.size * sample_weight.numpy()[self.sample]
        )
        shape = unit_of_sample.max(initial=0) + 1, self.classes
        by_unit = csc_array((size, (unit_of_sample[self.sample], self.label)), shape)
        squares = (by_unit * by_unit).sum(0)
        return (by_unit != 0).sum(0), by_unit.sum(0) ** 2 / np.where(squares > 0, squares, 1)

    def together(self, kept: Array) -> "Shares":
        """As one class, made of those that are `kept`."""
        return Shares(self.sample, np.zeros_like(self.label), self.size * kept[self.label], 1)


def basis_of(
    kind: Kind,
    bounds: Bounds,
    shares: Shares,
    unit_of_sample: Array,
    sample_weight: Tensor | None,
    rules: Averaging,
) -> Basis:
    def traits(units: Array, equal_units: Array) -> Traits:
        # Where a few large units outweigh the rest, the error is known from little more than them.
        return Traits(kind, *bounds, units, np.sqrt(units * equal_units) - 1)

    averaged = ~np.isin(np.arange(shares.classes), rules.left_out)
    units, equal_units = shares.units(unit_of_sample, sample_weight)
    pooled = shares.together(averaged).units(unit_of_sample, sample_weight)
    if rules.average == "macro" and (present := averaged & (units > 0)).any():
        most = of_a_mean(units[present])
        pooled = np.minimum(pooled[0], most), np.minimum(pooled[1], most)
    return Basis(traits(*pooled), None if rules.average == "micro" else traits(units, equal_units))


def of_a_share(counted: Tensor, unit_of_sample: Array, sample_weight: Tensor | None) -> Basis:
    """For the share that is right of the samples that (N, 1) marks."""
    kind = Kind.PROPORTION if independent(unit_of_sample, sample_weight) else Kind.COUNTED
    shares = Shares.of(counted)
    found = basis_of(kind, (0, 1), shares, unit_of_sample, sample_weight, Averaging("micro"))
    if not unequal(sample_weight):
        return found
    _, trials = shares.units(np.arange(len(counted)), sample_weight)  # Kish's count
    return Basis(found.overall._replace(trials=np.where(trials > 0, trials, np.nan)), None)


def of_mean_share(traits: Traits, shares: Array, trials: Array, alone: bool) -> Traits:
    """For the mean of the `shares` that are not NaN. `alone`: no two trials share a unit."""
    shares, trials = (part[~np.isnan(shares)] for part in (shares, np.nan_to_num(trials)))
    if not trials.any() or not ((shares >= 0) & (shares <= 1)).all():
        return traits
    shift, error = adjusted_wald(shares, trials)
    kind = Kind.PROPORTIONS if alone else traits.kind
    return traits._replace(kind=kind, wald_shift=shift, wald_error=error)


def of_a_mean(units: Array) -> float:
    """A mean over classes moves as if every class were as small as the smallest."""
    return len(units) * units.min()


def independent(unit_of_sample: Array, sample_weight: Tensor | None) -> bool:
    """Whether each sample is a unit of its own, and all count the same."""
    alone = unit_of_sample.max(initial=-1) + 1 == len(unit_of_sample)
    return alone and not unequal(sample_weight)


def unequal(sample_weight: Tensor | None) -> bool:
    return sample_weight is not None and bool((sample_weight != sample_weight[:1]).any())

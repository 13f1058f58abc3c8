"""Distances between the surfaces of two masks, and their scores.

`elements` finds a mask's surface. From each element, `search` looks for the other surface close by,
and measures the few that are left by a distance transform.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks import Grid, Mask
from deepml._kernels.masks.packing import Sample
from deepml._kernels.surfaces import elements, search
from deepml._kernels.surfaces.elements import Surface
from deepml._kernels.threads import run_tasks

# The distances from one surface's elements to another surface, and what can be asked of them.


_MOST_BUCKETS = 4096
# A sum of areas that falls short of a level by no more than its own rounding has reached it.
ROUNDING = 1e-12


class Directed(NamedTuple):
    """The distances from one surface to another, in any order. Equal ones may share an entry."""

    distances: Array
    weights: Array  # Areas or counts, above 0.
    weight: float  # The total.
    weighted_sum: float
    largest: float

    @classmethod
    def of(cls, distances: Array, weights: Array) -> "Directed":
        return cls(distances, weights, *_totals(distances, weights))

    def joined(self, other: "Directed") -> "Directed":
        distances = np.concatenate([self.distances, other.distances])
        return self.of(distances, np.concatenate([self.weights, other.weights]))

    def weight_within(self, tolerance: float) -> float:
        return self.weight if tolerance >= self.largest else _within(*self[:2], tolerance)

    def first_reaching(self, share: float) -> float:
        """Return the least distance within which that share of the weight lies."""
        return self.at_weight(share * (1 - ROUNDING) * self.weight)

    def interpolated(self, share: float) -> float:
        """Return NumPy's default quantile, for weights that count the elements."""
        fraction, rank = math.modf(share * (self.weight - 1))
        low = self.at_weight(rank + 1)
        return low + fraction * (self.at_weight(rank + 2) - low) if fraction else low

    def at_weight(self, level: float) -> float:
        return _select(self.distances, self.weights, self.largest, level)


@jit.loop
def _totals(distances: Array, weights: Array) -> tuple[float, float, float]:
    weight = weighted_sum = largest = 0.0
    for index in range(len(distances)):
        weight += weights[index]
        weighted_sum += weights[index] * distances[index]
        largest = max(largest, distances[index])
    return weight, weighted_sum, largest


@jit.loop
def _within(distances: Array, weights: Array, tolerance: float) -> float:
    weight = 0.0
    for index in range(len(distances)):
        weight += weights[index] * (distances[index] <= tolerance)
    return weight


@jit.loop
def _select(distances: Array, weights: Array, largest: float, level: float) -> float:
    """Find the distance at a cumulative weight, by narrowing buckets and without a sort."""
    last = min(len(distances), _MOST_BUCKETS)
    totals, least, most = np.empty(last + 1), np.empty(last + 1), np.empty(last + 1)
    low, high = 0.0, largest
    while low < high:
        for bucket in range(last + 1):
            totals[bucket], least[bucket], most[bucket] = 0.0, high, low
        for index in range(len(distances)):
            distance = distances[index]
            if low <= distance <= high:
                bucket = int((distance - low) / (high - low) * last)
                totals[bucket] += weights[index]
                least[bucket] = min(least[bucket], distance)
                most[bucket] = max(most[bucket], distance)
        for bucket in range(last + 1):
            if totals[bucket] and (totals[bucket] >= level or most[bucket] == high):
                low, high = least[bucket], most[bucket]
                break
            level -= totals[bucket]
    return high


# Pairs of masks -> the distances from each one's surface to the other's, and their scores.


_WORDS_FOR_A_THREAD = 1000


class Distances(NamedTuple):
    """Both directions between two surfaces. No score depends on which is which."""

    there: Directed
    back: Directed

    def hausdorff(self, percentile: float, convention: str) -> float:
        share = percentile / 100
        if share == 1:
            return max(side.largest for side in self)
        if convention == "medpy":
            return self.there.joined(self.back).interpolated(share)
        if convention == "monai":
            return max(side.interpolated(share) for side in self)
        return max(side.first_reaching(share) for side in self)

    def average(self, pooled: bool) -> float:
        if pooled:
            return sum(side.weighted_sum for side in self) / sum(side.weight for side in self)
        return sum(side.weighted_sum / side.weight for side in self) / 2

    def share_within(self, tolerance: float) -> float:
        within = sum(side.weight_within(tolerance) for side in self)
        return within / sum(side.weight for side in self)


def sample_distances(sample: Sample, corners: bool) -> dict[int, Distances]:
    """Measure the surface distances of each class that is in both masks, and cache them."""
    if (key := ("distances", corners)) not in sample.memo:
        pairs = {n: (a, b) for n, (a, b) in sample.pairs.items() if not (a.empty or b.empty)}
        distances = pair_distances(list(pairs.values()), sample.grid, corners)
        sample.memo[key] = dict(zip(pairs, distances, strict=True))
    return sample.memo[key]


def pair_distances(
    pairs: Sequence[tuple[Mask, Mask]], grid: Grid, corners: bool
) -> list[Distances]:
    """Measure pairs of nonempty masks, between their mixed `corners` or else outer voxels."""
    masks = [mask for pair in pairs for mask in pair]
    costs = [len(mask.at) / _WORDS_FOR_A_THREAD for mask in masks]
    find = elements.mixed_corners if corners else elements.outer_voxels
    surfaces = run_tasks(find, [(mask, grid) for mask in masks], costs)
    # A surface's partner is its neighbour in the list: 0 and 1, 2 and 3, and so on.
    tasks = [(surface, surfaces[place ^ 1], grid) for place, surface in enumerate(surfaces)]
    directed = run_tasks(_directed, tasks, costs)
    return list(map(Distances, directed[::2], directed[1::2]))


def _directed(surface: Surface, other: Surface, grid: Grid) -> Directed:
    close = search.search_near(surface, other, grid)
    (used,) = close.weights.nonzero()
    distances, weights = np.empty((2, len(used) + close.left_count))
    distances[: len(used)], weights[: len(used)] = close.distances[used], close.weights[used]
    if close.left_count:
        search.measure_far(
            surface, close.left, other, grid, distances[len(used) :], weights[len(used) :]
        )
    return Directed.of(distances, weights)

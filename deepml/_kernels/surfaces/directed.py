"""The distances from one surface's elements to another surface, and what can be asked of them."""

import math
from typing import NamedTuple

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array

_MOST_BUCKETS = 4096
# A sum of areas that falls short of a level by no more than its own rounding has reached it.
ROUNDING = 1e-12


class Directed(NamedTuple):
    """They are in no order, and elements at the same distance may share an entry."""

    distances: Array
    weights: Array  # Areas or counts, above 0.
    weight: float  # Of all.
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
        """The least distance within which that share of the weight lies."""
        return self.at_weight(share * (1 - ROUNDING) * self.weight)

    def interpolated(self, share: float) -> float:
        """NumPy's default quantile, for weights that count the elements."""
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
    """Needs no sort: it narrows the range to one of its buckets, until one distance is left."""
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

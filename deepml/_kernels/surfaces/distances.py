"""Pairs of masks -> the distances from each one's surface to the other's, and their scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deepml._kernels.masks.grid import Grid
from deepml._kernels.masks.mask import Mask
from deepml._kernels.masks.reading import Sample
from deepml._kernels.surfaces import elements, far, near
from deepml._kernels.surfaces.directed import Directed
from deepml._kernels.surfaces.elements import Surface
from deepml._kernels.tasks import each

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


def of_sample(sample: Sample, corners: bool) -> dict[int, Distances]:
    """For each class that is in both masks."""
    if (key := ("distances", corners)) not in sample.memo:
        pairs = {n: (a, b) for n, (a, b) in sample.pairs.items() if not (a.empty or b.empty)}
        found = between(list(pairs.values()), sample.grid, corners)
        sample.memo[key] = dict(zip(pairs, found, strict=True))
    return sample.memo[key]


def between(pairs: Sequence[tuple[Mask, Mask]], grid: Grid, corners: bool) -> list[Distances]:
    """No mask may be empty. A surface is the mixed `corners`, or else the outer voxels."""
    masks = [mask for pair in pairs for mask in pair]
    costs = [len(mask.at) / _WORDS_FOR_A_THREAD for mask in masks]
    find = elements.mixed_corners if corners else elements.outer_voxels
    surfaces = each(find, [(mask, grid) for mask in masks], costs)
    # A surface's partner is its neighbour in the list: 0 and 1, 2 and 3, and so on.
    tasks = [(surface, surfaces[place ^ 1], grid) for place, surface in enumerate(surfaces)]
    found = each(_directed, tasks, costs)
    return list(map(Distances, found[::2], found[1::2]))


def _directed(surface: Surface, other: Surface, grid: Grid) -> Directed:
    close = near.search(surface, other, grid)
    (used,) = close.weights.nonzero()
    distances, weights = np.empty((2, len(used) + close.left_count))
    distances[: len(used)], weights[: len(used)] = close.distances[used], close.weights[used]
    if close.left_count:
        far.measure(surface, close.left, other, grid, distances[len(used) :], weights[len(used) :])
    return Directed.of(distances, weights)

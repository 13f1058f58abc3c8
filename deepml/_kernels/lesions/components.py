"""Connected components, found on the graph of a mask's runs, which is far smaller than an image."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks.grid import Grid
from deepml._kernels.masks.mask import Mask, merged
from deepml._kernels.masks.words import ALL, ONE, lowest_bit


class Runs(NamedTuple):
    """Stretches of voxels within a word, in ascending order. A place is `64 * word + bit`."""

    starts: Array
    stops: Array

    @classmethod
    def of(cls, mask: Mask) -> "Runs":
        firsts = Mask(mask.at, mask.bits & ~(mask.bits << ONE))
        runs = cls(*np.empty((2, firsts.size), np.int64))
        _find_runs(*mask, *runs)
        return runs

    @property
    def lengths(self) -> Array:
        return self.stops - self.starts

    def meeting(self, other: "Runs") -> tuple[Array, Array]:
        """All pairs of one of these runs and one of the other's that share a voxel."""
        # The other's runs may overlap by 2 voxels, as widened ones do, which adds 2 pairs a run.
        own, others = np.empty((2, 3 * len(self.starts) + len(other.starts)), np.int64)
        count = _find_meetings(*self, *other, own, others)
        return own[:count], others[:count]


class Components(NamedTuple):
    runs: Runs
    of_run: Array  # Each run's component, below `number`.
    number: int

    @classmethod
    def of(cls, mask: Mask, grid: Grid) -> "Components":
        """Voxels are connected if they share a face, an edge or a corner."""
        runs, y, z = Runs.of(mask), grid.y_step, grid.plane
        # An edge of the graph goes both ways, so a run looks only at its own row and later ones.
        links = [
            runs.meeting(Runs(runs.starts + 64 * step - 1, runs.stops + 64 * step + 1))
            for step in {y, z - y, z, z + y} - {0}
        ]
        (split,) = (runs.stops[:-1] == runs.starts[1:]).nonzero()
        first, second = map(np.concatenate, zip(*links, (split, split + 1), strict=True))
        graph = coo_array((np.ones(len(first)), (first, second)), (len(runs.starts),) * 2)
        number, of_run = csgraph.connected_components(graph, directed=False)
        return cls(runs, of_run.astype(np.int64), number)

    def sizes(self) -> Array:
        return np.bincount(self.of_run, self.runs.lengths, self.number)

    def masks(self, groups: Iterable[Array]) -> Iterator[Mask]:
        """The union of each group of components."""
        starts, lengths = self.runs.starts, self.runs.lengths
        bits = ALL >> (64 - lengths).astype(np.uint64) << (starts % 64).astype(np.uint64)
        order = self.of_run.argsort(kind="stable")
        bounds = np.append(0, np.bincount(self.of_run).cumsum())
        for group in groups:
            chosen = np.concatenate([order[bounds[part] : bounds[part + 1]] for part in group])
            yield merged(starts[chosen] // 64, bits[chosen])

    def overlaps(self, other: "Components") -> tuple[Array, Array, Array]:
        """The pairs of components that overlap, in ascending order, and their shared voxels."""
        own, others = self.runs.meeting(other.runs)
        starts = np.maximum(self.runs.starts[own], other.runs.starts[others])
        stops = np.minimum(self.runs.stops[own], other.runs.stops[others])
        keys = self.of_run[own] * other.number + other.of_run[others]
        pairs, of_meeting = np.unique(keys, return_inverse=True)
        return pairs // other.number, pairs % other.number, np.bincount(of_meeting, stops - starts)


@jit.loop
def _find_runs(at: Array, bits: Array, starts: Array, stops: Array) -> None:
    count = 0
    for index, word in enumerate(bits):
        firsts, lasts = word & ~(word << ONE), word & ~(word >> ONE)
        while firsts:
            starts[count] = 64 * at[index] + lowest_bit(firsts)
            stops[count] = 64 * at[index] + lowest_bit(lasts) + 1
            firsts, lasts = firsts & (firsts - ONE), lasts & (lasts - ONE)
            count += 1


@jit.loop
def _find_meetings(
    starts: Array, stops: Array, other_starts: Array, other_stops: Array, owns: Array, others: Array
) -> int:
    count = first = 0
    for own in range(len(starts)):
        while first < len(other_starts) and other_stops[first] <= starts[own]:
            first += 1
        other = first
        while other < len(other_starts) and other_starts[other] < stops[own]:
            owns[count], others[count] = own, other
            count, other = count + 1, other + 1
    return count

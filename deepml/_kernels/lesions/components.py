"""Connected components, found by joining a mask's runs, which are far fewer than its voxels."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks.grid import Grid
from deepml._kernels.masks.mask import Mask, merged
from deepml._kernels.masks.words import ALL, ONE, lowest_bit


class Components(NamedTuple):
    """A run is a stretch of voxels within a word. Runs ascend, and a place is `64 * word + bit`."""

    starts: Array
    lengths: Array  # uint8
    of_run: Array  # Each run's component, below `number`.
    number: int

    @classmethod
    def of(cls, mask: Mask, grid: Grid) -> "Components":
        """Voxels are connected if they share a face, an edge or a corner."""
        starts, lengths = _runs(mask)
        y, z, of_run = grid.y_step, grid.plane, np.arange(len(starts))
        # Touching goes both ways, so a run looks only at its own row and later ones.
        steps = 64 * np.array(sorted({0, y, z - y, z, z + y}))
        return cls(starts, lengths, of_run, _join(starts, lengths, steps, of_run))

    def restricted_to(self, mask: Mask) -> "Components":
        """A part of these components' voxels, under the same numbers."""
        starts, lengths = _runs(mask)
        around = self.starts.searchsorted(starts, "right") - 1
        return Components(starts, lengths, self.of_run[around], self.number)

    def sizes(self) -> Array:
        return np.bincount(self.of_run, self.lengths, self.number)

    def masks(self, groups: Iterable[Array]) -> Iterator[Mask]:
        """The union of each group of components."""
        order = self.of_run.argsort(kind="stable")
        bounds = np.append(0, np.bincount(self.of_run).cumsum())
        for group in groups:
            chosen = np.concatenate([order[bounds[part] : bounds[part + 1]] for part in group])
            starts, lengths = self.starts[chosen], self.lengths[chosen].astype(np.uint64)
            yield merged(starts // 64, ALL >> 64 - lengths << (starts % 64).astype(np.uint64))

    def overlaps(self, other: "Components") -> tuple[Array, Array, Array]:
        """The pairs of components that overlap, in ascending order, and their shared voxels."""
        no_room = np.empty((2, 0), np.int64)
        found = np.empty((2, _meet(*self[:3], *other, *no_room)), np.int64)
        _meet(*self[:3], *other, *found)
        pairs, of_meeting = np.unique(found[0], return_inverse=True)
        return pairs // other.number, pairs % other.number, np.bincount(of_meeting, found[1])


def _runs(mask: Mask) -> tuple[Array, Array]:
    count = Mask(mask.at, mask.bits & ~(mask.bits << ONE)).size
    starts, lengths = np.empty(count, np.int64), np.empty(count, np.uint8)
    _find_runs(*mask, starts, lengths)
    return starts, lengths


@jit.loop
def _find_runs(at: Array, bits: Array, starts: Array, lengths: Array) -> None:
    count = 0
    for index, word in enumerate(bits):
        firsts, lasts = word & ~(word << ONE), word & ~(word >> ONE)
        while firsts:
            starts[count] = 64 * at[index] + lowest_bit(firsts)
            lengths[count] = lowest_bit(lasts) + 1 - lowest_bit(firsts)
            firsts, lasts = firsts & (firsts - ONE), lasts & (lasts - ONE)
            count += 1


@jit.loop
def _join(starts: Array, lengths: Array, steps: Array, parents: Array) -> int:
    """Union-find, in which a root is its component's first run. Leaves the components' numbers."""
    for step in steps:
        first = 0
        for own in range(len(starts)):
            low, high = starts[own] + step, starts[own] + lengths[own] + step
            while first < len(starts) and starts[first] + lengths[first] < low:
                first += 1
            other = first
            while other < len(starts) and starts[other] <= high:
                a, b = _root(parents, own), _root(parents, other)
                parents[max(a, b)] = min(a, b)
                other += 1
    count = 0
    for own, parent in enumerate(parents):
        parents[own] = count if parent == own else parents[parent]
        count += parent == own
    return count


@jit.part
def _root(parents: Array, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


@jit.loop
def _meet(
    starts: Array,
    lengths: Array,
    of_run: Array,
    other_starts: Array,
    other_lengths: Array,
    other_of_run: Array,
    other_number: int,
    pairs: Array,
    voxels: Array,
) -> int:
    """Counts the stretches in which one pair of components meets, and lists them if it has room."""
    count = own = other = 0
    last = -1
    while own < len(starts) and other < len(other_starts):
        stop, other_stop = starts[own] + lengths[own], other_starts[other] + other_lengths[other]
        shared = min(stop, other_stop) - max(starts[own], other_starts[other])
        if shared > 0:
            pair = of_run[own] * other_number + other_of_run[other]
            if len(pairs) and pair == last:
                voxels[count - 1] += shared
            elif len(pairs):
                pairs[count], voxels[count] = pair, shared
            count, last = count + (pair != last), pair
        own, other = own + (stop <= other_stop), other + (other_stop <= stop)
    return count

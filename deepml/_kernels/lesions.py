"""Scores that count each connected part of a mask for itself."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks import ALL, LAST, ONE, Grid, Mask, lowest_bit, merged, nonzero, union
from deepml._kernels.masks.packing import Sample
from deepml._kernels.surfaces import ROUNDING, Directed, pair_distances, search
from deepml._kernels.surfaces.elements import Surface, mixed_corners

# Connected components, found by joining a mask's runs, which are far fewer than its voxels.


class Components(NamedTuple):
    """Connected components, as runs of voxels within a word, by their start `64 * word + bit`."""

    starts: Array
    lengths: Array  # uint8
    of_run: Array  # Each run's component, below `number`.
    number: int

    @classmethod
    def of(cls, mask: Mask, grid: Grid) -> "Components":
        """Find a mask's components. Voxels are connected if they share a face, edge or corner."""
        starts, lengths = _runs(mask)
        y, z, of_run = grid.y_step, grid.plane, np.arange(len(starts))
        # Touching goes both ways, so a run looks only at its own row and later ones.
        steps = 64 * np.array(sorted({0, y, z - y, z, z + y}))
        return cls(starts, lengths, of_run, _join(starts, lengths, steps, of_run))

    def restricted_to(self, mask: Mask) -> "Components":
        """Restrict the components to a mask that lies within them, keeping their numbers."""
        starts, lengths = _runs(mask)
        around = self.starts.searchsorted(starts, "right") - 1
        return Components(starts, lengths, self.of_run[around], self.number)

    def sizes(self) -> Array:
        return np.bincount(self.of_run, self.lengths, self.number)

    def masks(self, groups: Iterable[Array]) -> Iterator[Mask]:
        """Yield the mask of each group of components."""
        order = self.of_run.argsort(kind="stable")
        bounds = np.append(0, np.bincount(self.of_run).cumsum())
        for group in groups:
            chosen = np.concatenate([order[bounds[part] : bounds[part + 1]] for part in group])
            starts, lengths = self.starts[chosen], self.lengths[chosen].astype(np.uint64)
            yield merged(starts // 64, ALL >> 64 - lengths << (starts % 64).astype(np.uint64))

    def overlaps(self, other: "Components") -> tuple[Array, Array, Array]:
        """Return the overlapping pairs of components, in ascending order, and their voxels."""
        no_room = np.empty((2, 0), np.int64)
        meetings = np.empty((2, _meet(*self[:3], *other, *no_room)), np.int64)
        _meet(*self[:3], *other, *meetings)
        pairs, of_meeting = np.unique(meetings[0], return_inverse=True)
        return pairs // other.number, pairs % other.number, np.bincount(of_meeting, meetings[1])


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
    """Join touching runs by union-find. Leave their components in `parents`, and count those."""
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
    """Count the stretches where two components overlap, and list them if there is room."""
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


# Grows a mask by the 18-neighbourhood: the voxels that share a face or an edge.


def dilate(mask: Mask, grid: Grid, times: int) -> Mask:
    """Dilate a mask `times` times. In 2D, a step adds the 8 pixels around a pixel."""
    y, z = grid.y_step, grid.plane
    for _ in range(min(times, sum(grid.shape))):
        at, bits = mask
        wide = union(
            Mask(at, bits | bits << ONE | bits >> ONE),
            nonzero(at + 1, bits >> LAST),
            nonzero(at - 1, bits << LAST),
        )
        # A neighbour differs along at most two axes, so one across both y and z keeps its x.
        beside = (wide.moved(step) for step in {0, y, -y, z, -z})
        diagonal = (mask.moved(step) for step in ({z + y, z - y, y - z, -y - z} if y else ()))
        mask = _inside(union(*beside, *diagonal), grid)
    return mask


def _inside(mask: Mask, grid: Grid) -> Mask:
    depth, height, width = grid.shape
    z, within = np.divmod(mask.at, grid.plane)
    y, x_word = np.divmod(within, grid.row)
    voxels = (width - 64 * np.arange(grid.row)).clip(0, 64)
    of_word = np.array([int(ALL) >> (64 - count) for count in voxels.tolist()], np.uint64)
    return nonzero(mask.at, mask.bits * ((z >= 0) & (z < depth) & (y < height)) & of_word[x_word])


# Two rules for which predicted components belong to which true lesion.


class Lesions(NamedTuple):
    """One region's lesions by the rule of BraTS 2023. One is detected if a component reaches it."""

    predicted: Components
    true: Components
    detected: Array  # The numbers of the lesions that are kept and detected.
    serving: list[Array]  # For each of those, the predicted components.
    dice: Array  # For each of those.
    dropped: int  # For being too small.
    missed: int
    false_alarms: int

    def hd95(self, grid: Grid) -> list[float]:
        """Return the detected lesions' HD95, in any order. A shared prediction is read once."""
        served = collections.defaultdict(list)
        for components, truth in zip(
            self.serving, self.true.masks(self.detected[:, None]), strict=True
        ):
            served[components.tobytes()].append(truth)
        predictions = self.predicted.masks(np.frombuffer(key, np.int64) for key in served)
        distances = []
        for prediction, truths in zip(predictions, served.values(), strict=True):
            if len(truths) > 1:
                distances += hausdorff(prediction, truths, grid, 0.95)
            else:
                (both,) = pair_distances([(prediction, truths[0])], grid, corners=True)
                distances.append(both.hausdorff(95, "deepmind"))
        return distances


def sample_lesions(sample: Sample, dilation: int, min_volume: float) -> dict[int, Lesions]:
    """Match the lesions of each class that is in either mask, and cache the result."""
    if (key := ("lesions", dilation, min_volume)) not in sample.memo:
        sample.memo[key] = {
            label: match_by_dilation(*pair, sample.grid, dilation, min_volume)
            for label, pair in sample.pairs.items()
        }
    return sample.memo[key]


def match_by_dilation(
    prediction: Mask, truth: Mask, grid: Grid, dilation: int, min_volume: float
) -> Lesions:
    predicted = Components.of(prediction, grid)
    dilated = Components.of(dilate(truth, grid, dilation), grid)
    true = dilated.restricted_to(truth)
    true_sizes = true.sizes()
    kept = true_sizes * math.prod(sorted(grid.spacing)) > min_volume

    lesions, components, _ = dilated.overlaps(predicted)
    predicted_sizes = np.bincount(lesions, predicted.sizes()[components], true.number)
    hit, _, voxels = true.overlaps(predicted)
    shared = np.bincount(hit, voxels, true.number)
    (detected,) = (kept & (predicted_sizes > 0)).nonzero()
    bounds = zip(lesions.searchsorted(detected), lesions.searchsorted(detected + 1), strict=True)
    return Lesions(
        predicted,
        true,
        detected,
        serving=[components[start:stop] for start, stop in bounds],
        dice=2 * shared[detected] / (predicted_sizes + true_sizes)[detected],
        dropped=int((~kept).sum()),
        missed=int(kept.sum()) - len(detected),
        false_alarms=predicted.number - len(np.unique(components)),
    )


def match_one_to_one(
    prediction: Mask, truth: Mask, grid: Grid, least_iou: float
) -> tuple[int, int, int]:
    """Count the matches, false alarms and misses, when the best IoU is matched first."""
    predicted, true = Components.of(prediction, grid), Components.of(truth, grid)
    guesses, lesions, shared = predicted.overlaps(true)
    iou = shared / (predicted.sizes()[guesses] + true.sizes()[lesions] - shared)
    guesses, lesions, shared, iou = (
        part[iou >= least_iou] for part in (guesses, lesions, shared, iou)
    )
    # Below an IoU of 0.5, pairs can compete. Ties go by what a flip of the image doesn't change.
    rivals = np.bincount(guesses)[guesses] + np.bincount(lesions)[lesions]
    order = np.lexsort((true.sizes()[lesions], -shared, rivals, -iou))
    used_guesses, used_lesions = set(), set()
    for guess, lesion in zip(guesses[order].tolist(), lesions[order].tolist(), strict=True):
        if guess not in used_guesses and lesion not in used_lesions:
            used_guesses.add(guess)
            used_lesions.add(lesion)
    matches = len(used_lesions)
    return matches, predicted.number - matches, true.number - matches


# What follows finds a percentile of the Hausdorff distance between one large surface and each of
# many small ones. Few of the large surface's elements lie near that percentile. So they are
# gathered once into cubes of these sides, and a cube is opened only if its centre is not decisive.
_SIDES = 4, 16


class _Cubes(NamedTuple):
    """A surface's elements, gathered into cubes. A place is `64 * word + bit`."""

    places: Array
    weights: Array
    radius: float = 0.0
    # Cube n holds the smaller ones `inner[bounds[n] : bounds[n + 1]]`.
    inner: Array = np.arange(0)
    bounds: Array = np.arange(0)

    @classmethod
    def of(cls, surface: Surface) -> "_Cubes":
        marks = np.unpackbits(surface.bits.view(np.uint8), bitorder="little").view(bool)
        set_bits = np.flatnonzero(marks)
        places = 64 * surface.at[set_bits >> 6] + (set_bits & 63)
        return cls(places, surface.areas[surface.codes[: len(places)]])

    def gathered(self, side: int, grid: Grid) -> "_Cubes":
        centres, rest = np.zeros_like(self.places), self.places
        for step in (64 * grid.plane, 64 * grid.row, 1):
            along, rest = np.divmod(rest, step)
            centres += step * np.minimum(along // side * side + side // 2, along.max())
        inner = centres.argsort(kind="stable")
        centres = centres[inner]
        starts = np.flatnonzero(np.diff(centres, prepend=-1))
        weights = np.add.reduceat(self.weights[inner], starts)
        radius = side / 2 * math.hypot(*grid.spacing)
        return _Cubes(centres[starts], weights, radius, inner, np.append(starts, len(inner)))

    def opened(self, chosen: Array) -> Array:
        starts, counts = self.bounds[chosen], self.bounds[chosen + 1] - self.bounds[chosen]
        offsets = (starts - counts.cumsum() + counts).repeat(counts)
        return self.inner[offsets + np.arange(len(offsets))]


def hausdorff(large: Mask, small: Sequence[Mask], grid: Grid, share: float) -> list[float]:
    """Return the Hausdorff percentile between `large` and each of `small`, as DeepMind has it."""
    surface, others = mixed_corners(large, grid), [mixed_corners(mask, grid) for mask in small]
    levels = [_Cubes.of(surface)]
    for side in _SIDES:
        levels.append(levels[-1].gathered(side, grid))
    elements = list(map(_Cubes.of, others))
    back = _distances(np.concatenate([each.places for each in elements]), surface, grid)
    backs = np.split(back, np.cumsum([len(each.places) for each in elements[:-1]], dtype=int))
    return [
        max(_reaching(levels, other, grid, share), Directed.of(own, weights).first_reaching(share))
        for other, own, (_, weights, *_) in zip(others, backs, elements, strict=True)
    ]


def _reaching(levels: list[_Cubes], other: Surface, grid: Grid, share: float) -> float:
    chosen = np.arange(len(levels[-1].places))
    wanted = share * (1 - ROUNDING) * levels[-1].weights.sum()
    for cubes in reversed(levels):
        distances, weights = _distances(cubes.places[chosen], other, grid), cubes.weights[chosen]
        estimate = Directed.of(distances, weights).at_weight(wanted)
        if cubes.radius:
            # An element may be a radius off its centre, and the percentile a radius off this one.
            nearer, further = (sign * (distances - estimate) > 2 * cubes.radius for sign in (-1, 1))
            wanted -= weights[nearer].sum()
            chosen = cubes.opened(chosen[~(nearer | further)])
    return estimate


def _distances(places: Array, other: Surface, grid: Grid) -> Array:
    order = places.argsort()
    at, bits = places[order] >> 6, ONE << (places[order] & 63).astype(np.uint64)
    points = Surface(at, bits, np.zeros_like(at), np.zeros(1, np.uint8), np.ones(1))
    ascending, unused, distances = np.empty((3, len(places)))
    search.measure_far(points, bits, other, grid, ascending, unused)
    distances[order] = ascending
    return distances

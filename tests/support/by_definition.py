"""Surface and lesion scores by brute force on dense arrays, and awkward masks to try them on."""

import itertools
import math

import numpy as np
from scipy import ndimage, spatial

from deepml._kernels.surfaces.elements import cube_areas

CONVENTIONS = "deepmind", "monai", "medpy"


def elements(mask, spacing, convention):
    """The surface's points in mm, and their weights."""
    if convention != "deepmind":
        points = np.argwhere(mask & ~ndimage.binary_erosion(mask))
        return points * spacing, np.ones(len(points))
    cubes = np.lib.stride_tricks.sliding_window_view(np.pad(mask, 1), (2,) * mask.ndim)
    cubes = cubes.reshape(*cubes.shape[: mask.ndim], -1)
    mixed = cubes.any(-1) & ~cubes.all(-1)
    if mask.ndim == 3:  # The table has tests of its own.
        weights = cube_areas(tuple(spacing))[cubes[mixed] @ 2 ** np.arange(8)]
    else:
        a, b, c, d = cubes[mixed].T
        lengths = {"across": spacing[1], "down": spacing[0], "corner": math.hypot(*spacing) / 2}
        weights = np.select(
            [(a == b) & (c == d), (a == c) & (b == d), (a == d) & (b == c)],
            [lengths["across"], lengths["down"], 2 * lengths["corner"]],
            lengths["corner"],
        )
    return np.argwhere(mixed) * spacing, weights


class Surfaces:
    def __init__(self, prediction, truth, spacing, convention="deepmind"):
        self.convention = convention
        sides = [elements(np.asarray(mask), spacing, convention) for mask in (prediction, truth)]
        points, self.weights = zip(*sides, strict=True)
        all_pairs = spatial.distance.cdist(*points)
        self.distances = all_pairs.min(1), all_pairs.min(0)

    def hausdorff(self, percentile=100):
        if self.convention == "medpy":
            return np.percentile(np.concatenate(self.distances), percentile)
        if self.convention == "monai":
            return max(np.percentile(side, percentile) for side in self.distances)
        found = []
        for distances, weights in zip(self.distances, self.weights, strict=True):
            order = distances.argsort()
            reached = weights[order].cumsum() / weights.sum() >= percentile / 100 - 1e-11
            found.append(distances[order][reached][0])
        return max(found)

    def average(self, pooled=True):
        if pooled:
            return np.average(np.concatenate(self.distances), weights=np.concatenate(self.weights))
        sides = zip(self.distances, self.weights, strict=True)
        return np.mean([np.average(distances, weights=weights) for distances, weights in sides])

    def dice(self, tolerance):
        within = np.concatenate(self.distances) <= tolerance
        return np.average(within, weights=np.concatenate(self.weights))


def components(mask):
    labels, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return [labels == label for label in range(1, count + 1)]


def lesion_wise(prediction, truth, spacing, dilation, min_volume):
    """Dice and HD95."""
    grown, guesses = truth, components(prediction)
    for _ in range(dilation):
        grown = ndimage.binary_dilation(grown, ndimage.generate_binary_structure(truth.ndim, 2))
    scores = [(0, 374) for guess in guesses if not (guess & grown).any()]
    for part in components(grown):
        lesion, serving = truth & part, [guess for guess in guesses if (guess & part).any()]
        if lesion.sum() * math.prod(spacing) <= min_volume:
            continue
        if not serving:
            scores.append((0, 374))
            continue
        guess = np.any(serving, 0)
        dice = 2 * (guess & lesion).sum() / (guess.sum() + lesion.sum())
        scores.append((dice, Surfaces(guess, lesion, spacing).hausdorff(95)))
    return tuple(np.mean(scores, 0)) if scores else (1, 0)


def lesion_counts(prediction, truth, least_iou):
    """Every (matches, false alarms, misses) that some order among equal IoUs gives."""
    guesses, lesions = components(prediction), components(truth)
    ious = {
        (i, j): (guess & lesion).sum() / (guess | lesion).sum()
        for (i, guess), (j, lesion) in itertools.product(enumerate(guesses), enumerate(lesions))
    }

    def matches(pairs):
        if not pairs:
            return {0}
        top = max(map(ious.get, pairs))
        best = [pair for pair in pairs if ious[pair] == top]
        rests = [[(k, m) for k, m in pairs if k != i and m != j] for i, j in best]
        alone = [rest for rest in rests if len(rest) == len(pairs) - 1]
        return {1 + count for rest in alone[:1] or rests for count in matches(rest)}

    counts = matches([pair for pair, iou in ious.items() if iou >= least_iou])
    return {(count, len(guesses) - count, len(lesions) - count) for count in counts}


# Rows end before, at and after a word's 64 bits, and some distances exceed any that is probed.
SHAPES = [
    *[(1, 1), (1, 9), (7, 1), (9, 8), (2, 200), (300, 2), (3, 63), (3, 64), (4, 65), (40, 54)],
    *[(1, 1, 1), (1, 6, 7), (6, 1, 7), (6, 7, 1), (1, 1, 70), (5, 6, 7), (2, 3, 128), (2, 2, 53)],
    *[(60, 2, 3), (3, 60, 2), (14, 13, 15)],
]
KINDS = "voxel", "corner", "full", "box", "hollow", "checkerboard", "noise", "specks", "blobs"


def awkward_mask(random, shape, kind=None):
    """Never empty."""
    kind, mask = kind or random.choice(KINDS), np.zeros(shape, bool)
    anywhere = tuple(random.integers(shape))
    if kind == "corner":
        mask[tuple(-random.integers(2, size=len(shape)))] = True
    elif kind == "full":
        mask[:] = True
    elif kind == "box":
        mask[
            tuple(
                slice(at, random.integers(at, n) + 1) for at, n in zip(anywhere, shape, strict=True)
            )
        ] = True
    elif kind == "hollow":
        mask = ~awkward_mask(random, shape, "box")
    elif kind == "checkerboard":
        mask = np.indices(shape).sum(0) % 2 == random.integers(2)
    elif kind in ("noise", "specks"):
        mask = random.random(shape) < (0.5 if kind == "noise" else 0.02)
    elif kind == "blobs":
        field = ndimage.gaussian_filter(random.normal(size=shape), 1.5)
        mask = field > np.quantile(field, 0.8)
    mask[anywhere] |= not mask.any()
    return mask


def any_spacing(random, dimensions):
    return tuple(np.exp(random.uniform(-1.5, 1.5, dimensions) * random.integers(2)).tolist())

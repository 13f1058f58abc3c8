"""Which values of several label maps lie on each other, and on how many pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Speckle has a run for each pixel, so pieces bound the memory.
_PIXELS_AT_ONCE = 2**20


def count_overlaps(maps: Sequence[Array]) -> tuple[list[Array], Array]:
    """Return each combination of values in maps of one shape, and its number of pixels."""
    if all(each.flags.f_contiguous for each in maps):
        maps = [each.T for each in maps]
    flat = [each.reshape(-1) for each in maps]
    pieces = [
        _of_runs([each[start : start + _PIXELS_AT_ONCE] for each in flat])
        for start in range(0, max(1, len(flat[0])), _PIXELS_AT_ONCE)
    ]
    values, pixels = zip(*pieces, strict=True)
    return _pool([np.concatenate(parts) for parts in zip(*values, strict=True)], np.hstack(pixels))


def _of_runs(maps: list[Array]) -> tuple[list[Array], Array]:
    """Count the combinations run by run, so that only the few starts of runs are sorted."""
    starts = _run_starts(maps)
    return _pool([each[starts] for each in maps], np.diff(starts, append=len(maps[0])))


def _run_starts(maps: Sequence[Array]) -> Array:
    changes = np.zeros(len(maps[0]), bool)
    changes[:1] = True
    for each in maps:
        changes[1:] |= each[1:] != each[:-1]
    return np.flatnonzero(changes)


def _pool(values: Sequence[Array], pixels: Array) -> tuple[list[Array], Array]:
    """Sum the pixels of equal combinations, and sort those in ascending order."""
    order = np.lexsort(values[::-1])
    values = [each[order] for each in values]
    starts = _run_starts(values)
    return [each[starts] for each in values], np.add.reduceat(pixels[order], starts)


def object_sizes(values: Array, pixels: Array) -> tuple[Array, Array]:
    """Return, for each combination, its object's index in the map and that object's size."""
    place = np.unique(values, return_inverse=True)[1]
    return place, np.bincount(place, pixels)[place]


# The matches between the objects of two label maps, from their overlaps.


def match_instances(values: list[Array], pixels: Array, thresholds: tuple[float, ...]) -> Array:
    """Return each threshold's matches and summed IoU, then the predicted and true objects."""
    from deepml._kernels import assignment

    predicted, true = values
    (rows, own), (columns, other) = object_sizes(predicted, pixels), object_sizes(true, pixels)
    iou = pixels / (own + other - pixels) * (predicted > 0) * (true > 0)
    matches = []
    for threshold in thresholds:
        # In float32, as in StarDist. An IoU of 3/5 then also reaches arange's 0.6000000000000001.
        near = iou.astype(np.float32) >= np.float32(threshold)
        matches.append(assignment.best_matching(rows[near], columns[near], iou[near]))
    objects = [len(np.unique(side[side > 0])) for side in (predicted, true)]
    return np.array([*map(len, matches), *map(np.sum, matches), *objects], np.float64)


def match_panoptic(values: list[Array], pixels: Array, classes: Array, things: int) -> Array:
    """Match segments, and return (matches | false alarms | misses | the matches' IoU, class).

    `values` are the predicted class and instance, and then the true ones. The first `things` of
    the `classes` have instances.
    """
    void, order = len(classes), classes.argsort()
    segments = []
    for label, instance in (values[:2], values[2:]):
        place = order[classes[order].searchsorted(label).clip(max=void - 1)]
        place = np.where(classes[place] == label, place, void)
        number = np.unique(np.where(place < things, instance, 0), return_inverse=True)[1]
        segments.append(number * (void + 1) + place)
    crowds = segments[1][(place < things) & (instance == -1)]
    (predicted, true), pixels = _pool(segments, pixels)
    label, true_label, crowd = predicted % (void + 1), true % (void + 1), np.isin(true, crowds)
    (rows, own), (columns, other) = object_sizes(predicted, pixels), object_sizes(true, pixels)

    on_void = np.bincount(rows, pixels * (true_label == void))[rows]
    same = (label == true_label) & (label < void)
    iou = pixels / (own + other - pixels - on_void).clip(min=1)
    match = same & ~crowd & (iou > 0.5)
    dropped = on_void + np.bincount(rows, pixels * (same & crowd))[rows] > own / 2
    false = ~np.isin(rows, rows[match]) & ~dropped
    missed = ~np.isin(columns, columns[match]) & ~crowd
    counted = (
        label[match],
        np.unique(predicted[false]) % (void + 1),
        np.unique(true[missed]) % (void + 1),
    )
    terms = [np.bincount(each, minlength=void + 1) for each in counted]
    return np.array([*terms, np.bincount(label[match], iou[match], void + 1)], np.float64)[:, :void]

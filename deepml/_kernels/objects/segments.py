"""The matches between the objects of two label maps, from their overlaps."""

import numpy as np

from deepml._kernels.objects.overlaps import Array, pooled, sizes


def of_instances(values: list[Array], pixels: Array, thresholds: tuple[float, ...]) -> Array:
    """The matches at each threshold, their sums of IoU, and the predicted and the true objects."""
    from deepml._kernels.objects import assignment

    predicted, true = values
    (rows, own), (columns, other) = sizes(predicted, pixels), sizes(true, pixels)
    iou = pixels / (own + other - pixels) * (predicted > 0) * (true > 0)
    matches = []
    for threshold in thresholds:
        # In float32, as in StarDist. An IoU of 3/5 then also reaches arange's 0.6000000000000001.
        near = iou.astype(np.float32) >= np.float32(threshold)
        matches.append(assignment.best(rows[near], columns[near], iou[near]))
    objects = [len(np.unique(side[side > 0])) for side in (predicted, true)]
    return np.array([*map(len, matches), *map(np.sum, matches), *objects], np.float64)


def of_panoptic(values: list[Array], pixels: Array, classes: Array, things: int) -> Array:
    """(matches | false alarms | misses | the matches' IoU, class).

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
    (found, true), pixels = pooled(segments, pixels)
    label, true_label, crowd = found % (void + 1), true % (void + 1), np.isin(true, crowds)
    (rows, own), (columns, other) = sizes(found, pixels), sizes(true, pixels)

    on_void = np.bincount(rows, pixels * (true_label == void))[rows]
    same = (label == true_label) & (label < void)
    iou = pixels / (own + other - pixels - on_void).clip(min=1)
    match = same & ~crowd & (iou > 0.5)
    dropped = on_void + np.bincount(rows, pixels * (same & crowd))[rows] > own / 2
    false = ~np.isin(rows, rows[match]) & ~dropped
    missed = ~np.isin(columns, columns[match]) & ~crowd
    counted = (
        label[match],
        np.unique(found[false]) % (void + 1),
        np.unique(true[missed]) % (void + 1),
    )
    terms = [np.bincount(each, minlength=void + 1) for each in counted]
    return np.array([*terms, np.bincount(label[match], iou[match], void + 1)], np.float64)[:, :void]

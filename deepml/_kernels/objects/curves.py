"""One class's average precision under many rows of whole weights for the images.

The rows are the innermost axis, so that each step is a few vector instructions.
"""

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.objects.marks import IGNORED, MATCHED


@jit.loop
def average_precision(
    image: Array,
    marks: Array,
    outcome_of: Array,
    outcomes: Array,
    size: int,
    weights: Array,
    objects: Array,
    out: Array,
) -> None:
    """Adds each threshold's sum over the 101 points of recall to `out` (rows,).

    Detections come by falling score. `weights` is (images, rows), and `objects` (rows,).
    """
    steps, rows = outcomes.shape[1], len(out)
    # The weight of the detections up to here: those in the range of sizes, what their matches
    # add to or take from that, and the hits.
    inside, more, hits = np.zeros(rows), np.zeros((steps, rows)), np.zeros((steps, rows))
    envelope = np.zeros((steps, rows))
    # Sum them all, and then take them off from the right, which is where the envelope starts.
    for turn in range(2 * len(marks)):
        at, sign = (turn, 1.0) if turn < len(marks) else (2 * len(marks) - 1 - turn, -1.0)
        own, is_inside = image[at], marks[at] >> size & 1
        if marks[at] & MATCHED:
            for step in range(steps):
                outcome = outcomes[outcome_of[at], step] >> size
                if outcome & 1 and sign < 0:
                    _read(
                        inside, more[step], hits[step], weights[own], objects, envelope[step], out
                    )
                if outcome & 1:
                    for row in range(rows):
                        hits[step, row] += sign * weights[own, row]
                if outcome & 1 if not is_inside else outcome >> IGNORED & 1:
                    change = -sign if is_inside else sign
                    for row in range(rows):
                        more[step, row] += change * weights[own, row]
        if is_inside:
            for row in range(rows):
                inside[row] += sign * weights[own, row]
    for step in range(steps):
        for row in range(rows):
            out[row] += envelope[step, row]  # The point at a recall of 0.


@jit.part
def _read(
    inside: Array,
    more: Array,
    hits: Array,
    weight: Array,
    objects: Array,
    envelope: Array,
    out: Array,
) -> None:
    """A hit gives its envelope to the points of recall that it is the first to reach."""
    for row in range(len(out)):
        precision = hits[row] / max(inside[row] + more[row], 1.0)
        envelope[row] = max(envelope[row], precision)
        points = _reached(hits[row] / objects[row])
        out[row] += envelope[row] * (points - _reached((hits[row] - weight[row]) / objects[row]))


@jit.part
def _reached(recall: float) -> float:
    """The last point of `linspace(0, 1, 101)` up to it. Some lie a bit above their hundredth."""
    nearest = np.floor(recall * 100 + 0.5)
    return nearest - 1 if nearest * 0.01 > recall else nearest

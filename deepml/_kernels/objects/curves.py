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
    rows, count = len(out), 0
    for mark in marks:
        count += mark & MATCHED > 0
    # Only matches differ between thresholds. The others in the range of sizes are always false.
    matches, false = np.empty(count, np.int64), np.zeros((count + 1, rows), np.int32)
    count = 0
    for at in range(len(marks)):
        if marks[at] & MATCHED:
            matches[count], count = at, count + 1
            for row in range(rows):
                false[count, row] = false[count - 1, row]
        elif marks[at] >> size & 1:
            own = np.uint64(image[at])
            for row in range(rows):
                false[count, row] += weights[own, row]

    precision, points = np.empty((count, rows)), np.zeros((count + 1, rows))
    hits, more_false, envelope = np.empty((3, rows))
    for step in range(outcomes.shape[1]):
        hits[:], more_false[:], envelope[:], hit = 0, 0, 0, 0
        for match in range(count):
            at = matches[match]
            outcome, own = outcomes[outcome_of[at], step] >> size, np.uint64(image[at])
            if outcome & 1:
                for row in range(rows):
                    hits[row] += weights[own, row]
                for row in range(rows):
                    counted = hits[row] + false[match, row] + more_false[row]
                    precision[hit, row] = hits[row] / (counted if counted else 1.0)
                for row in range(rows):
                    points[hit + 1, row] = _reached(hits[row] / objects[row])
                hit += 1
            elif marks[at] >> size & 1 and not outcome >> IGNORED & 1:
                for row in range(rows):
                    more_false[row] += weights[own, row]
        # A hit gives the envelope from the right to the points that it is the first to reach.
        for h in range(hit - 1, -1, -1):
            for row in range(rows):
                best = precision[h, row] if precision[h, row] > envelope[row] else envelope[row]
                out[row] += best * (points[h + 1, row] - points[h, row])
                envelope[row] = best
        for row in range(rows):
            out[row] += envelope[row]  # The point at a recall of 0.


@jit.part
def _reached(recall: float) -> float:
    """The last point of `linspace(0, 1, 101)` up to it. Some lie a bit above their hundredth."""
    nearest = np.rint(recall * 100)
    return nearest - 1 if nearest * 0.01 > recall else nearest

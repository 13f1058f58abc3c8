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
    rows, steps = len(out), outcomes.shape[1]
    # The weight up to here of the unmatched detections, and at each threshold of the hits and of
    # the other false ones.
    unmatched, hits = np.zeros(rows, np.int32), np.zeros((steps, rows), np.int32)
    false = np.zeros((steps, rows), np.int32)
    envelope, points = np.zeros((steps, rows)), np.zeros((steps, rows))
    # Precision rises along a run of hits, so only the run's last hit can lift the envelope.
    breaks, read_at = 0, np.full(steps, -1)

    # Sum them all, and then take them off from the right, which is where the envelope starts.
    for sign in (1, -1):
        for at in range(len(marks)) if sign > 0 else range(len(marks) - 1, -1, -1):
            own, is_inside = np.uint64(image[at]), marks[at] >> size & 1
            if is_inside and not marks[at] & MATCHED:
                breaks += 1
                for row in range(rows):
                    unmatched[row] += np.int32(sign * weights[own, row])
            for step in range(steps if marks[at] & MATCHED else 0):
                outcome = outcomes[outcome_of[at], step] >> size
                if outcome & 1 and sign < 0 and read_at[step] != breaks:
                    read_at[step] = breaks
                    for row in range(rows):
                        found, best = hits[step, row], envelope[step, row]
                        reached = _reached(found / objects[row])
                        out[row] += best * (points[step, row] - reached)
                        precision = found / np.int32(
                            max(found + false[step, row] + unmatched[row], 1)
                        )
                        envelope[step, row] = precision if precision > best else best
                        points[step, row] = reached
                if outcome & 1:
                    for row in range(rows):
                        hits[step, row] += np.int32(sign * weights[own, row])
                elif is_inside and not outcome >> IGNORED & 1:
                    read_at[step] = -1
                    for row in range(rows):
                        false[step, row] += np.int32(sign * weights[own, row])
    for step in range(steps):
        for row in range(rows):
            out[row] += envelope[step, row] * (points[step, row] + 1)


@jit.part
def _reached(recall: float) -> float:
    """The last point of `linspace(0, 1, 101)` up to it. Some lie a bit above their hundredth."""
    nearest = np.rint(recall * 100)
    return nearest - 1 if nearest * 0.01 > recall else nearest

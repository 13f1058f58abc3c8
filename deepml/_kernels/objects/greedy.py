"""COCO's matching: by falling score, for each image, class, threshold and range of sizes."""

from typing import NamedTuple

import numpy as np

from deepml._batch.records import Objects
from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.objects import ious, marks
from deepml._kernels.objects.marks import IGNORED


class Matches(NamedTuple):
    kept: Array  # The detections under the cap: image by image, class by class, the best first.
    marks: Array
    outcomes: Array  # (those that have matched, thresholds)
    object_marks: Array  # Of all objects, crowds too.
    most_objects: int  # of one class in one image


def match(found: Objects, true: Objects, thresholds: Array, cap: int) -> Matches:
    group, true_group = (side.image * marks.MOST_CLASSES + side.labels for side in (found, true))
    # A NaN score comes first, so that the cap does not hide it.
    order = np.lexsort([np.fmax(-found.scores, -np.inf), group])
    rank = _ranks(group[order])
    kept, rank = order[rank < cap], rank[rank < cap]

    objects = true_group.argsort(kind="stable")
    first, stop = (true_group[objects].searchsorted(group[kept], s) for s in ("left", "right"))
    ends = np.append(0, (stop - first).cumsum())
    places = np.arange(ends[-1]) + (first - ends[:-1]).repeat(stop - first)
    pairs = ious.Pairs(kept.repeat(stop - first), objects[places])
    iou, area, true_area = ious.measure(found, true, pairs)

    sizes = marks.size_bits(np.where(np.isnan(true.area), true_area, true.area)) * ~true.crowd
    outcomes = np.zeros((len(kept), len(thresholds)), np.uint8)
    matched = np.zeros(len(kept), np.bool_)
    # As in pycocotools, a threshold of 1 forgives rounding.
    least = thresholds.clip(max=1 - 1e-10)
    _greedy(ends, pairs.object, iou, sizes, true.crowd, least, outcomes, matched)

    bits = (rank < 1) * marks.BEST_1 | (rank < 10) * marks.BEST_10 | marks.KEPT
    bits |= matched * marks.MATCHED | marks.size_bits(area[kept])
    return Matches(
        kept,
        (found.labels[kept] << marks.LABEL | bits).astype(np.int32),
        outcomes[matched],
        (true.labels << marks.LABEL | sizes).astype(np.int32),
        _ranks(true_group[objects][~true.crowd[objects]]).max(initial=-1) + 1,
    )


def _ranks(groups: Array) -> Array:
    """Each item's place in its group. Groups ascend."""
    return np.arange(len(groups)) - groups.searchsorted(groups)


@jit.loop
def _greedy(
    ends: Array,
    objects: Array,
    iou: Array,
    sizes: Array,
    crowd: Array,
    thresholds: Array,
    outcomes: Array,
    matched: Array,
) -> None:
    """Thresholds ascend. `ends` says which pairs are each detection's."""
    taken = np.zeros((len(sizes), len(thresholds)), np.uint8)  # A bit for each range of sizes.
    near = np.empty(len(sizes), np.int64)
    for detection in range(len(matched)):
        count = 0
        for pair in range(ends[detection], ends[detection + 1]):
            if iou[pair] >= thresholds[0]:
                near[count], count = pair, count + 1
        if not count:
            continue
        for step, threshold in enumerate(thresholds):
            for size in range(IGNORED):
                best, best_counts, best_iou = -1, 0, threshold
                for pair in near[:count]:
                    other = objects[pair]
                    if iou[pair] < threshold or taken[other, step] >> size & 1:
                        continue
                    # An object that counts beats any that is ignored. The later one wins a tie.
                    counts = sizes[other] >> size & 1
                    if counts > best_counts or (counts == best_counts and iou[pair] >= best_iou):
                        best, best_counts, best_iou = other, counts, iou[pair]
                if best >= 0:
                    matched[detection] = True
                    outcomes[detection, step] |= 1 << (size if best_counts else IGNORED + size)
                    if not crowd[best]:
                        taken[best, step] |= 1 << size

"""Two rules for which predicted components belong to which true lesion."""

import collections
import math
from typing import NamedTuple

import numpy as np

from deepml._kernels.jit import Array
from deepml._kernels.lesions.components import Components
from deepml._kernels.lesions.dilation import dilate
from deepml._kernels.masks.grid import Grid
from deepml._kernels.masks.mask import Mask
from deepml._kernels.masks.reading import Sample
from deepml._kernels.surfaces import one_to_many
from deepml._kernels.surfaces.distances import between


class Lesions(NamedTuple):
    """One region under the rule of BraTS 2023. A lesion is found if any component serves it."""

    predicted: Components
    true: Components
    found: Array  # The numbers of the lesions that are kept and found.
    serving: list[Array]  # For each of those, the predicted components.
    dice: Array  # For each of those.
    dropped: int  # For being too small.
    missed: int
    false_alarms: int

    def hd95(self, grid: Grid) -> list[float]:
        """In no order. One huge component may serve all lesions, and is then read only once."""
        served = collections.defaultdict(list)
        for components, truth in zip(
            self.serving, self.true.masks(self.found[:, None]), strict=True
        ):
            served[components.tobytes()].append(truth)
        predictions = self.predicted.masks(np.frombuffer(key, np.int64) for key in served)
        found = []
        for prediction, truths in zip(predictions, served.values(), strict=True):
            if len(truths) > 1:
                found += one_to_many.hausdorff(prediction, truths, grid, 0.95)
            else:
                (both,) = between([(prediction, truths[0])], grid, corners=True)
                found.append(both.hausdorff(95, "deepmind"))
        return found


def of_sample(sample: Sample, dilation: int, min_volume: float) -> dict[int, Lesions]:
    """For each class that is in either mask."""
    if (key := ("lesions", dilation, min_volume)) not in sample.memo:
        sample.memo[key] = {
            label: by_dilation(*pair, sample.grid, dilation, min_volume)
            for label, pair in sample.pairs.items()
        }
    return sample.memo[key]


def by_dilation(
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
    (found,) = (kept & (predicted_sizes > 0)).nonzero()
    bounds = zip(lesions.searchsorted(found), lesions.searchsorted(found + 1), strict=True)
    return Lesions(
        predicted,
        true,
        found,
        serving=[components[start:stop] for start, stop in bounds],
        dice=2 * shared[found] / (predicted_sizes + true_sizes)[found],
        dropped=int((~kept).sum()),
        missed=int(kept.sum()) - len(found),
        false_alarms=predicted.number - len(np.unique(components)),
    )


def one_to_one(prediction: Mask, truth: Mask, grid: Grid, least_iou: float) -> tuple[int, int, int]:
    """The numbers of matches, false alarms and misses, when the best IoU is matched first."""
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

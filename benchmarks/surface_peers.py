"""HD, HD95, ASSD and surface Dice of two boolean arrays, by the packages that set the conventions.

Each finds its distances once for all four scores, which is the best that its user can do.
"""

import warnings

import numpy as np
import surface_distance
import torch
from monai.metrics.utils import get_edge_surface_distance


def by_surface_distance(prediction, truth, spacing, tolerance):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        found = surface_distance.compute_surface_distances(truth, prediction, spacing)
    areas = found["surfel_areas_gt"].sum(), found["surfel_areas_pred"].sum()
    return (
        surface_distance.compute_robust_hausdorff(found, 100),
        surface_distance.compute_robust_hausdorff(found, 95),
        np.average(surface_distance.compute_average_surface_distance(found), weights=areas),
        surface_distance.compute_surface_dice_at_tolerance(found, tolerance),
    )


def by_monai(prediction, truth, spacing, tolerance):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        masks = torch.from_numpy(prediction), torch.from_numpy(truth)
        _, sides, _ = get_edge_surface_distance(*masks, spacing=spacing, symmetric=True)
    both = torch.cat(sides)
    hd95 = max(side.quantile(0.95) for side in sides)
    return tuple(map(float, (both.max(), hd95, both.mean(), (both <= tolerance).float().mean())))


PEERS = {"deepmind": by_surface_distance, "monai": by_monai}

"""Against the packages that set the conventions. `nox -s peers` installs them."""

import numpy as np
import pytest
import surface_distance
import torch
from by_definition import SHAPES, any_spacing, awkward_mask
from medpy.metric import binary as medpy
from monai import metrics as monai

from deepml import metrics as m

pytestmark = [
    pytest.mark.parametrize("shape", [*SHAPES, (90, 110), (30, 40, 70)], ids=str),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]

# With a round share, a sum of areas can reach it exactly, and then the peer's rounding decides.
PERCENTILES = 12.345, 50.001, 95.001, 100
TOLERANCES = 0, 1, 3


def cases(shape):
    random = np.random.default_rng(shape)
    for _ in range(12):
        yield (
            awkward_mask(random, shape),
            awkward_mask(random, shape),
            any_spacing(random, len(shape)),
        )


def ours(preds, target, **options):
    """The percentiles, ASSD, MASD, and the surface Dice at each tolerance."""
    metrics = [m.HausdorffDistance(percentile=share, **options) for share in PERCENTILES]
    metrics += [m.AverageSurfaceDistance(pooled=pooled, **options) for pooled in (True, False)]
    metrics += [m.SurfaceDice(tolerance=tolerance, **options) for tolerance in TOLERANCES]
    return [metric(preds[None, None], target[None, None]).item() for metric in metrics]


def test_surface_distance(shape):
    peer = surface_distance
    for preds, target, spacing in cases(shape):
        found = peer.compute_surface_distances(target, preds, spacing)
        means = peer.compute_average_surface_distance(found)
        areas = found["surfel_areas_gt"].sum(), found["surfel_areas_pred"].sum()
        expected = [peer.compute_robust_hausdorff(found, share) for share in PERCENTILES]
        expected += [np.average(means, weights=areas), np.mean(means)]
        expected += [peer.compute_surface_dice_at_tolerance(found, limit) for limit in TOLERANCES]
        np.testing.assert_allclose(ours(preds, target, spacing=spacing), expected, rtol=1e-6)


def test_monai(shape):
    for preds, target, spacing in cases(shape):
        batch = [torch.from_numpy(mask)[None, None] for mask in (preds, target)]
        options = {"include_background": True, "spacing": spacing}
        mean = monai.compute_average_surface_distance
        expected = [
            monai.compute_hausdorff_distance(*batch, percentile=share, **options)
            for share in PERCENTILES
        ]
        expected += [mean(*batch, symmetric=True, **options)]
        expected += [(mean(*batch, **options) + mean(*batch[::-1], **options)) / 2]
        expected += [monai.compute_surface_dice(*batch, [limit], **options) for limit in TOLERANCES]
        got = ours(preds, target, spacing=spacing, convention="monai")
        np.testing.assert_allclose(got, torch.cat(expected).ravel(), rtol=1e-4, atol=1e-4)


def test_medpy(shape):
    for preds, target, spacing in cases(shape):
        masd = (medpy.asd(preds, target, spacing) + medpy.asd(target, preds, spacing)) / 2
        expected = [score(preds, target, spacing) for score in (medpy.hd95, medpy.hd, medpy.assd)]
        options = {"spacing": spacing, "convention": "medpy"}
        hd95 = m.HausdorffDistance(percentile=95, **options)(preds[None, None], target[None, None])
        got = [hd95, *ours(preds, target, **options)[3:6]]
        np.testing.assert_allclose(got, [*expected, masd], rtol=1e-6)

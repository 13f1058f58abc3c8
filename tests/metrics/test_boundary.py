import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from registry import VOID, band, boundary_iou
from scipy import ndimage

from deepml.metrics import BoundaryIoU


def blobs(rng, *shape):
    return ndimage.gaussian_filter(rng.normal(size=shape), 4, axes=(-2, -1)) * 30


@given(
    seed=st.integers(0, 2**32 - 1),
    size=st.sampled_from([(1, 9), (40, 61), (90, 120)]),
    ratio=st.sampled_from([0.001, 0.02, 0.05, 0.9]),
)
def test_against_scipy_erosion(seed, size, ratio):
    rng, depth = np.random.default_rng(seed), max(1, round(ratio * np.hypot(*size)))
    truth = blobs(rng, 2, 3, *size)
    preds = truth + blobs(rng, 2, 3, *size) / 2
    target = np.where(blobs(rng, 2, *size) > 3, VOID, truth.argmax(1))
    with np.errstate(invalid="ignore"):
        wanted = boundary_iou(preds, target, 3, depth)
    for given_preds in (preds, preds.argmax(1)):
        got = BoundaryIoU(3, ratio=ratio, ignore_index=VOID)(given_preds, target)
        assert got == pytest.approx(wanted, nan_ok=True)

    preds[0, 0, 0, 0] = truth[0, 1, 0, 0] = 5
    a, b = (np.array([[band(c > 0, depth) for c in n] for n in x]) for x in (preds, truth))
    with np.errstate(invalid="ignore"):
        wanted = (a & b).sum((0, 2, 3)) / (a | b).sum((0, 2, 3))
    got = BoundaryIoU(3, False, ratio=ratio, average=None)(preds, truth > 0)
    np.testing.assert_allclose(got, wanted, rtol=1e-6)
    assert BoundaryIoU(ratio=ratio)(preds[:, :1], truth[:, 0] > 0) == pytest.approx(wanted[0])


@pytest.mark.parametrize(
    ("classes", "preds", "target"),
    [(3, (1, 3, 4, 4, 4), (1, 4, 4, 4)), (3, (1, 3, 4), (1, 4)), (1, (1, 4, 4, 4), (1, 4, 4, 4))],
)
def test_only_2d_masks(classes, preds, target):
    with pytest.raises(ValueError, match="2D masks"):
        BoundaryIoU(classes).update(torch.zeros(preds), torch.zeros(target).long())

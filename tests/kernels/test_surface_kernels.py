"""The kernels for surfaces and lesions, on NumPy arrays."""

import itertools
import math

import by_definition
import numpy as np
import pytest
from by_definition import CONVENTIONS, KINDS, SHAPES, any_spacing, awkward_mask
from scipy import ndimage

from deepml._kernels import surfaces
from deepml._kernels.lesions import dilate, match_by_dilation, match_one_to_one
from deepml._kernels.masks import EMPTY, Grid, packing
from deepml._kernels.surfaces.elements import cube_areas

PERCENTILES = 0, 10, 50, 95, 99.9, 100
TOLERANCES = 0, 1, 2.5, 20


def packed(*masks, spacing=(1, 1, 1)):
    grid = Grid.of(masks[-1], spacing)
    found = packing.pack([packing.Image(mask, False, np.int64) for mask in masks], grid)
    return *(classes.get(1, EMPTY) for classes in found), grid


def unpacked(mask, grid):
    words = np.zeros(grid.shape[0] * grid.plane, np.uint64)
    words[mask.at] = mask.bits
    bits = np.unpackbits(words.view(np.uint8), bitorder="little").astype(bool)
    image = bits.reshape(grid.shape[0], -1, 64 * grid.row)[:, : grid.shape[1], : grid.shape[2]]
    assert image.sum() == bits.sum()
    return (image if grid.y_step else image[:, 0]).transpose(np.argsort(grid.axes))


def measured(prediction, truth, spacing, convention):
    """The distances, then the shares."""
    *pair, grid = packed(prediction, truth, spacing=spacing)
    (both,) = surfaces.pair_distances([pair], grid, convention == "deepmind")
    lengths = [both.hausdorff(percentile, convention) for percentile in PERCENTILES]
    lengths += [both.average(pooled) for pooled in (True, False)]
    return np.array(lengths), [both.share_within(tolerance) for tolerance in TOLERANCES]


def assert_as_defined(*case):
    expected = by_definition.Surfaces(*case)
    lengths, shares = measured(*case)
    wanted = [*map(expected.hausdorff, PERCENTILES), *map(expected.average, (True, False))]
    np.testing.assert_allclose(lengths, wanted, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(shares, list(map(expected.dice, TOLERANCES)), rtol=1e-9)


def test_areas_of_cubes_worked_by_hand():
    z, y, x = spacing = 2.0, 3.0, 5.0
    table = cube_areas(spacing)
    corner = math.hypot(z * y, z * x, y * x) / 8
    assert table[[0, 255]].tolist() == [0, 0]
    assert table[[0b1, 0b11111110, 0b10000001]] == pytest.approx([corner, corner, 2 * corner])
    assert table[[0b1111, 0b00110011, 0b01010101]] == pytest.approx([y * x, z * x, z * y])
    assert table[0b11] == pytest.approx(x * math.hypot(z, y) / 2)
    assert table[0b01101001] == pytest.approx(4 * corner)
    assert table[0b00010111] == pytest.approx(6 * corner)  # A hexagon.


def test_areas_have_the_symmetries_of_the_cube():
    spacing, values = np.array([0.7, 1.3, 2.9]), 2 ** np.arange(8)
    cubes = (np.arange(256)[:, None] & values > 0).reshape(256, 2, 2, 2)
    for axes, flipped in itertools.product(itertools.permutations(range(3)), [(), 1, 2, 3]):
        turned = np.flip(cubes, flipped).transpose(0, *np.add(axes, 1)).reshape(256, 8) @ values
        assert cube_areas(tuple(spacing[list(axes)]))[turned] == pytest.approx(
            cube_areas(tuple(spacing))
        )


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64])
@pytest.mark.parametrize("with_zero", [False, True])
def test_packing_finds_every_label(dtype, with_zero, monkeypatch):
    monkeypatch.setattr(packing, "_VOXELS_A_TASK", 500)
    monkeypatch.setattr(packing, "_WORDS_A_CALL", 100)
    random = np.random.default_rng(0)
    for shape in SHAPES:
        image = random.choice([0, 0, 0, 1, 2, 255, 300, -1], shape).astype(dtype).T
        grid = Grid.of(image, (1, 1, 1))
        (masks,) = packing.pack([packing.Image(image, with_zero, np.int64)], grid)
        assert set(masks) == set(image.ravel().tolist()) - (set() if with_zero else {0})
        for label, mask in masks.items():
            assert (np.diff(mask.at) > 0).all()
            assert np.array_equal(unpacked(mask, grid), image == label)


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_distances_equal_brute_force(shape, convention):
    random = np.random.default_rng([*shape, len(convention)])
    for kind in KINDS:
        masks = awkward_mask(random, shape, kind), awkward_mask(random, shape)
        assert_as_defined(*masks, any_spacing(random, len(shape)), convention)


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("shape", [(150, 140), (24, 26, 70)], ids=str)
def test_many_far_elements_equal_brute_force(shape, convention):
    random = np.random.default_rng(0)
    truth = awkward_mask(random, shape, "specks") & awkward_mask(random, shape, "blobs")
    truth &= np.indices(shape)[-1] < 30
    for spacing in ((1.0,) * len(shape), (2.5, 0.6, 0.9)[: len(shape)]):
        assert_as_defined(awkward_mask(random, shape, "noise"), truth, spacing, convention)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_flips_axis_orders_strides_and_scale_change_nothing(convention):
    random = np.random.default_rng(1)
    for shape in SHAPES:
        masks = [awkward_mask(random, shape) for _ in range(2)]
        spacing = np.array(any_spacing(random, len(shape)))
        lengths, shares = measured(*masks, spacing, convention)
        axes, flipped = random.permutation(len(shape)), random.integers(len(shape))
        views = [np.flip(mask, flipped).transpose(axes) for mask in masks]
        copies = [view.copy() for view in views]
        spaced = [np.repeat(view, 2, -1)[..., ::2] for view in views]
        for turned in (views, copies, spaced, (views[0], copies[1]), copies[::-1]):
            again = measured(*turned, spacing[axes], convention)
            np.testing.assert_allclose(np.concatenate(again), [*lengths, *shares], rtol=1e-12)
        scaled, _ = measured(*masks, 3.7 * spacing, convention)
        np.testing.assert_allclose(scaled, 3.7 * lengths, rtol=1e-12)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_dilation_equals_scipys(shape):
    random, element = np.random.default_rng(shape), ndimage.generate_binary_structure(len(shape), 2)
    for kind, times in itertools.product(("voxel", "corner", "specks"), (1, 3, 12)):
        image = awkward_mask(random, shape, kind)
        mask, grid = packed(image)
        expected = ndimage.binary_dilation(image, element, times)
        assert np.array_equal(unpacked(dilate(mask, grid, times), grid), expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_lesions_equal_brute_force(shape):
    random = np.random.default_rng(shape)
    for kinds in itertools.product(("specks", "blobs", "box", None), repeat=2):
        images = [awkward_mask(random, shape, kind or "voxel") & bool(kind) for kind in kinds]
        spacing, rule = any_spacing(random, len(shape)), (random.integers(4), random.integers(3))
        *masks, grid = packed(*images, spacing=spacing)

        lesions = match_by_dilation(*masks, grid, *rule)
        rows = [(0, 374)] * (lesions.missed + lesions.false_alarms)
        rows += zip(lesions.dice, lesions.hd95(grid), strict=True)
        expected = by_definition.lesion_wise(*images, spacing, *rule)
        assert np.mean(rows or [(1, 0)], 0) == pytest.approx(expected)

        least_iou = random.choice([0.01, 0.1, 0.5])
        counts = match_one_to_one(*masks, grid, least_iou)
        assert counts in by_definition.lesion_counts(*images, least_iou)

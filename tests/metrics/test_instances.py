"""Numbered objects, panoptic maps and volumes, beyond the registry's laws."""

from functools import partial

import numpy as np
import objects
import pytest
import torch
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from deepml._kernels import assignment, segments
from deepml.metrics import InstanceMatching, MetricSet, PanopticQuality, VolumeError
from deepml.reports import MetricReport, SegmentationReport


def row(*values):
    return torch.tensor([[values]])


@pytest.mark.parametrize("score", ["f1", "precision", "recall", "accuracy", "pq"])
@pytest.mark.parametrize("depth", [(), (3,)])
def test_each_score_at_low_and_high_thresholds(score, depth):
    batch, thresholds = objects.cells(8, np.random.default_rng(1), depth), [0.05, 0.25, 0.5, 1]
    counts = [[objects.matches(*pair, t) for pair in zip(*batch, strict=True)] for t in thresholds]
    pooled = [objects.matching_score(sum(each), score) for each in counts]
    by_image = [[objects.matching_score(one, score) for one in each] for each in counts]
    for per_image, wanted in ((False, pooled), (True, by_image)):
        metric = InstanceMatching(iou_threshold=thresholds, score=score, per_image=per_image)
        assert metric(*batch) == pytest.approx(np.nanmean(wanted))


@pytest.mark.parametrize("seed", range(30))
def test_the_assignment_has_the_most_pairs_and_then_the_most_iou(seed):
    rng = np.random.default_rng(seed)
    iou = rng.integers(1, 9, (30, 25)) / 8 * (rng.random((30, 25)) < rng.choice([0.04, 0.1, 0.5]))
    wanted = iou[linear_sum_assignment((iou > 0) * (iou + 100), maximize=True)]
    found = assignment.best_matching(*iou.nonzero(), iou[iou > 0])
    assert (len(found), found.sum()) == (np.count_nonzero(wanted), wanted.sum())


def test_overlaps_go_on_from_piece_to_piece(monkeypatch):
    monkeypatch.setattr(segments, "_PIXELS_AT_ONCE", 7)
    maps = np.random.default_rng(0).integers(-1, 2, (2, 9, 5)).repeat(3, 2)
    wanted, counts = np.unique(maps.reshape(2, -1), axis=1, return_counts=True)
    values, pixels = segments.count_overlaps(list(maps))
    assert np.array_equal([*values, pixels], [*wanted, counts])


def test_a_threshold_from_arange_is_reached_by_its_fraction():
    threshold = np.arange(0.5, 1, 0.05)[2]
    assert threshold > 3 / 5
    assert InstanceMatching(iou_threshold=threshold)(row(1, 1, 1, 0, 0), row(2, 2, 2, 2, 2)) == 1


def test_components_touch_at_corners():
    masks = np.random.default_rng(0).random((2, 3, 4, 9, 9)) < 0.08
    masks[0] |= masks[1]
    numbered = [[ndimage.label(one, np.ones((3, 3, 3)))[0] for one in side] for side in masks]
    counts = sum(objects.matches(*pair, 0.5) for pair in zip(*numbered, strict=True))
    found = InstanceMatching(components=True)(masks[0][:, None], masks[1] * 255)
    assert found == pytest.approx(objects.matching_score(counts))
    diagonal = torch.eye(4)[None]
    assert InstanceMatching(components=True, score="pq")(
        diagonal, diagonal.cumsum(2).clamp(max=1).tril(1)
    ) == pytest.approx(4 / 7)


def test_weights_repeat_images():
    preds, target = torch.cat([row(1, 0), row(0, 1)]), torch.cat([row(1, 0), row(1, 0)])
    for per_image in (False, True):
        metric = InstanceMatching(per_image=per_image, sample_weights=True)
        assert metric(preds, target, sample_weight=[3, 1]) == 0.75


@pytest.mark.parametrize(
    ("metric", "preds", "target", "message"),
    [
        (InstanceMatching, row(0.7), row(1), "preds holds 0.7"),
        (InstanceMatching, row(np.nan), row(1), "preds holds nan"),
        (InstanceMatching, row(True), row(1), "components=True"),
        (InstanceMatching, row(1), row(-1), "target holds -1"),
        (InstanceMatching, row(1, 2), row(1), "of one shape"),
        (InstanceMatching, row(1)[0], row(1)[0], r"preds\[None\]"),
        (lambda: InstanceMatching(components=True), row(0.7), row(1), "preds > 0.5"),
        (lambda: PanopticQuality([1], []), *[torch.ones(1, 2, 3, 3)] * 2, "torch.stack"),
        (lambda: PanopticQuality([1], [1]), None, None, "Class 1 is in both"),
        (lambda: PanopticQuality(["car"], []), None, None, "class numbers"),
        (lambda: InstanceMatching(iou_threshold=0), None, None, "iou_threshold"),
    ],
)
def test_refusals(metric, preds, target, message):
    with pytest.raises(ValueError, match=message):
        metric().update(preds, target)


@pytest.mark.parametrize("white", [1.0, 255])
def test_a_binary_mask_with_several_parts_is_warned_of(white):
    mask, metric = row(white, 0, white), InstanceMatching()
    assert metric(row(white, white, 0), row(white, white, 0)) == 1
    with pytest.warns(UserWarning, match="several parts.*components=True") as caught:
        metric.update(mask, mask)
    assert len(caught) == 1
    numbered = torch.cat([row(1, 0, 2), mask])
    assert InstanceMatching()(numbered, numbered) == 1


@pytest.mark.parametrize("is_panoptic", [False, True])
def test_a_missing_batch_axis_is_warned_of(is_panoptic):
    rng = np.random.default_rng(0)
    whole = rng.integers(1, 9, (4, 6, 6)).repeat(4, 0)
    if is_panoptic:
        whole = np.stack([whole[:, 0] % 2, whole[:, 0]], -1)
    make = partial(PanopticQuality, [0, 1], []) if is_panoptic else InstanceMatching
    with pytest.warns(UserWarning, match="batch axis looks missing"):
        make().update(whole, whole)
    for clean in (whole[None], rng.permutation(whole), list(whole)):
        assert make()(clean, clean) == 1


def test_panoptic_maps_with_the_instance_first_are_warned_of():
    right = row([0, 0], *([1 + at % 2, at] for at in range(1, 9)))
    with pytest.warns(UserWarning, match="Most objects of the target are void"):
        PanopticQuality([1, 2], []).update(right.flip(-1), right.flip(-1))
    assert PanopticQuality([1], [])(right, right) == 1


def test_panoptic_void_and_crowds_by_hand():
    car, crowd, void = [1, 1], [1, -1], [0, 0]
    pq = PanopticQuality([1], [])
    assert pq(row(car, car, car), row(car, void, void)) == 1
    assert pq(row(car, void, void), row(car, car, car)) == 0
    assert pq(row(car, car, car), row(crowd, void, [1, 2])) == 0  # A miss, and no false alarm.
    assert pq(row(car, car), row(crowd, crowd)).isnan()
    assert pq.compute() == pytest.approx(1 / (1 + (1 + 2) / 2))
    by_class = PanopticQuality([1], [2], average=None)
    assert by_class(row(car, car), row(void, [2, 0]))[0] == 0  # Half on void is not enough.


def test_things_and_stuff_by_hand():
    car, sky, road = [1, 1], [2, 0], [3, 0]
    batch = row(car, car, car, sky, sky, road), row(car, car, sky, sky, sky, road)
    parts = {part: PanopticQuality([1], [2, 3], average=part) for part in ("things", "stuff")}
    wanted = pytest.approx({"things": 2 / 3, "stuff": (2 / 3 + 1) / 2})
    assert MetricSet(parts)(*batch) == wanted
    report = MetricReport(parts)
    assert report(*batch) == wanted
    assert "over the things alone" in report.methods_text()
    with pytest.raises(ValueError, match="average='stuff' needs a class"):
        PanopticQuality([1], [], average="stuff")


def test_only_panoptic_quality_needs_a_report_without_classes():
    masks = row(1, 0, 1), row(1, 0, 0)
    report = SegmentationReport(metrics={"found": InstanceMatching(components=True)})
    assert report(*masks)["found"] == pytest.approx(2 / 3)
    with pytest.raises(ValueError, match="MetricReport"):
        SegmentationReport(2, metrics={"pq": PanopticQuality([1], [0])})


def test_volumes_by_hand():
    preds, target = torch.zeros(2, 3, 2, 2, 1, dtype=torch.int64)
    preds[0], target[0, 0], preds[1, 0, 0] = 1, 1, 1  # 4 for 2 voxels, 1 for none, and none at all.
    assert VolumeError(spacing=(1, 2, 5))(preds, target) == 15
    assert VolumeError(relative=True)(preds, target) == 1
    assert VolumeError(relative=True)(preds[1:], target[1:]).isnan()
    report = MetricReport({"off": VolumeError()})
    report.update(preds, target, spacing=[[1, 1, 1], [2, 2, 2], [1, 1, 1]])
    assert report.worst() == [(1, 8), (0, 2)]
    assert "miss" not in str(report).replace("missing", "").replace("missed", "")

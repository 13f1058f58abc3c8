"""A detector's intervals, tests and worst images."""

import math

import numpy as np
import objects
import pytest
import torch
from project import STORED
from registry import fed

from benchmarks import detectors
from deepml.metrics import DetectionAP
from deepml.reports import DetectionReport, MetricReport, SegmentationReport, compare, table

BOX, FAR = [0, 0, 10, 10], [50, 50, 60, 60]


def record(*boxes, label=0, score=0.9):
    return {"boxes": list(boxes), "labels": [label] * len(boxes), "scores": [score] * len(boxes)}


def report_of(preds, target, **options):
    return fed(DetectionReport(5, box_format="xywh", **options), (preds, target))


def test_weights_repeat_and_drop_images():
    rng = np.random.default_rng(3)
    preds, target = objects.detections(8, rng)
    for each in preds:  # A repeated image ties with itself, which is harmless only without others.
        each["scores"] = rng.random(len(each["scores"]))
    scores = report_of(preds, target)._snapshot().scores
    times = rng.integers(3, size=(33, 8))
    for row in (0, 32):
        drawn = np.arange(8).repeat(times[row])
        wanted = objects.coco([preds[at] for at in drawn], [target[at] for at in drawn])
        del wanted["classes"]
        found = {key: scores[key].under(torch.from_numpy(times)).overall[row] for key in wanted}
        assert found == pytest.approx(wanted, abs=1e-12, nan_ok=True)


def test_the_worst_images_have_the_most_misses_and_false_alarms(tmp_path):
    crowd = record(BOX, FAR) | {"iscrowd": [0, 1]}
    images = {
        "right at 0.5": (record([0, 0, 10, 5]), record(BOX)),
        "on a crowd": (record(BOX, FAR, FAR), crowd),
        "missed": (record(), record(BOX)),
        "other class": (record(BOX, label=1), record(BOX)),
        "four times": (record(BOX, BOX, BOX, BOX), record(BOX)),
    }
    report = DetectionReport(2, class_names={0: "cat", 1: "dog"})
    report.update(*zip(*images.values(), strict=True), ids=list(images))
    report.save(tmp_path / "report.npz")
    report = DetectionReport.load(tmp_path / "report.npz")
    assert report.worst(4) == [
        ("four times", 3),
        ("other class", 2),
        ("missed", 1),
        ("on a crowd", 0),
    ]
    assert report.worst(1, "dog") == [("other class", 1)]
    counts = {"objects": 1, "misses": 0, "false_alarms": 3}
    assert report.cases()[0] == {"id": "four times", "group": None, "class": "cat"} | counts
    assert '"other class","",1,1,1' in report.to_csv(per="sample")
    assert "under 5 images: cat." in report.subset(["missed", "four times"]).to_dict()["convention"]
    assert [row["objects"] for row in report.to_dict()["classes"]] == [5, 0]


def test_the_test_of_five_images_swaps_ranks_and_not_scores():
    """Each image has a class, so that mAP is a mean over images. 2 of 32 swaps are as far apart."""
    target = [record(BOX, label=label) for label in range(5)]
    late = [record(FAR, BOX, label=label, score=-40.0) for label in range(5)]
    result = compare(report_of(late, target), report_of(target, target), "map")
    assert (result.difference, result.p_value, result.regressions) == (0.5, 2 / 32, [])


def test_another_scale_of_scores_or_format_of_boxes_is_the_same_model():
    preds, target = objects.detections(12, np.random.default_rng(0))
    for each in preds:
        each["boxes"] = each["boxes"].round()
    corners = [
        [x | {"boxes": x["boxes"] + np.pad(x["boxes"][:, :2], [(0, 0), (2, 0)])} for x in side]
        for side in ([x | {"scores": x["scores"] * 9 - 4} for x in preds], target)
    ]
    result = compare(report_of(preds, target), fed(DetectionReport(5), corners), "map")
    assert (result.difference, result.low, result.high, result.p_value) == (0, 0, 0, 1)
    with pytest.raises(ValueError, match="differ in the targets"):
        compare(report_of(preds, target), report_of(preds, target[::-1]), "map")


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
@pytest.mark.parametrize("in_any_report", [False, True])
def test_reports_against_other_objects_are_not_compared(iou_type, in_any_report):
    def scored(x, y):
        masks = np.zeros((1, 70, 70), bool)
        masks[0, y : y + 10, x : x + 10] = True
        each = record([x, y, x + 10, y + 10]) | {"masks": masks}
        report = DetectionReport(1, iou_type=iou_type)
        if in_any_report:
            report = MetricReport({"map": DetectionAP(1, iou_type=iou_type)})
        return fed(report, ([each], [each], ["a"]))

    with pytest.raises(ValueError, match="differ in the targets"):
        compare(scored(3, 5), scored(5, 3), "map")
    assert "share 1 " in str(table({"a": scored(3, 5), "b": scored(5, 3)}, "map", baseline="a"))


def test_a_report_of_an_earlier_release_is_compared_by_its_kinds_of_objects():
    old = DetectionReport.load(STORED / "detection_report_2.npz")
    new = DetectionReport(**old._options())
    dog = record(BOX, label=old.class_names.index("dog"))
    new.update([dog, dog], [dog, dog], ids=["a", "b"])
    assert compare(old, new, "map").difference == pytest.approx(1 - 0.7 * 51 / 101)


def test_a_pair_of_formats_is_stored_and_sizes_need_pixels(tmp_path):
    report = DetectionReport(1, box_format=("xyxy", "cxcywh"))
    report.update([record([0, 0, 0.5, 0.5])], [record([0.25, 0.25, 0.5, 0.5])])
    report.save(tmp_path / "report.npz")
    found = DetectionReport.load(tmp_path / "report.npz").to_dict()
    assert found["summary"]["map"]["value"] == 1
    assert math.isnan(found["summary"]["mar_small"]["value"])
    assert "by size need pixels" in found["convention"]


def test_a_subset_without_the_nan_score_has_a_value():
    report = report_of([record(BOX), record(BOX, score=math.nan)], [record(BOX)] * 2)
    assert report.subset([0]).compute()["map"] == 1
    with pytest.warns(UserWarning, match="NaN scores"):
        assert math.isnan(report.subset([1]).interval("map").value)


@pytest.mark.parametrize(
    ("name", "change"), [("marks", 5 << 8), ("marks", -128), ("objects", -256)]
)
def test_a_file_with_impossible_rows_is_refused(name, change, tmp_path):
    report = report_of([record(BOX)], [record(BOX)])
    key = next(key for key in report.metric_state if key.startswith(name) and "per" not in key)
    getattr(report, key)[0] += change
    report.save(tmp_path / "report.npz")
    with pytest.raises(ValueError, match="damaged"):
        DetectionReport.load(tmp_path / "report.npz")


def test_where_detections_have_no_place():
    with pytest.raises(ValueError, match="MetricReport"):
        SegmentationReport(2, metrics={"map": DetectionAP(2)})
    with pytest.raises(ValueError, match="no sample weights"):
        MetricReport({"map": DetectionAP(2)}, sample_weights=True)


def test_the_interval_reaches_down_for_thin_classes():
    """The population is of one class, whose AP does not change when it is split into ten."""
    rng, held = np.random.default_rng(0), 0
    truth = report_of(*detectors.simulate(3000, 1, rng)).compute()["map"]
    for _ in range(10):
        batch = detectors.simulate(20, 1, rng)
        for pair in zip(*batch, strict=True):
            label = rng.integers(10)
            for each in pair:
                each["labels"] = each["labels"] + label
        _, low, high = fed(DetectionReport(10, box_format="xywh"), batch).interval("map")
        held += low <= truth <= high
    assert held == 10


@pytest.mark.parametrize(("ids", "wanted"), [([1, 2], 1), ([2, 1], 1 / 2)])
def test_equal_scores_go_by_id_in_a_batchs_own_value_too(ids, wanted):
    box, report = record([0, 0, 9, 9]), DetectionReport(1)
    assert report([box, box], [box, record()], ids=ids)["map"] == wanted
    assert report.compute()["map"] == wanted

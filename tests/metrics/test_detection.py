"""COCO's rules one by one, and records as users bring them."""

import math

import numpy as np
import objects
import pytest
import torch
from registry import fed

from deepml.metrics import DetectionAP

BOX, FAR = [0, 0, 10, 10], [50, 50, 60, 60]


def true(*boxes, **more):
    return {"boxes": list(boxes), "labels": [0] * len(boxes)} | more


def found(*boxes, **more):
    return true(*boxes, scores=np.linspace(0.9, 0.1, len(boxes))) | more


@pytest.mark.filterwarnings("ignore:An image has")
@pytest.mark.parametrize(
    ("masks", "thresholds", "cap"),
    [(False, None, 100), (False, [0.1, 0.5, 1], 2), (True, [0.25, 0.75], 11)],
)
def test_the_twelve_numbers(masks, thresholds, cap):
    batch = objects.detections(15, np.random.default_rng(cap), masks)
    options = {"iou_type": "segm"} if masks else {"box_format": "xywh"}
    metric = DetectionAP(5, iou_thresholds=thresholds, max_detections=cap, **options)
    wanted = objects.coco(*batch, thresholds, cap)
    del wanted["classes"]
    assert fed(metric, batch).summary() == pytest.approx(wanted, abs=1e-12, nan_ok=True)


def test_the_points_of_recall_are_numpys():
    """linspace has 0.7000000000000001, which a recall of 7 in 10 does not reach."""
    boxes = [[20 * at, 0, 20 * at + 10, 10] for at in range(10)]
    assert DetectionAP(1)([found(*boxes[:7])], [true(*boxes)]) == pytest.approx(70 / 101)
    assert DetectionAP(1)([found(*boxes[:5])], [true(*boxes)]) == pytest.approx(51 / 101)


def test_equal_scores_go_by_id_or_else_by_position():
    batch = [found(FAR), found(BOX)], [true(), true(BOX)]
    assert DetectionAP(1)(*batch) == 0.5
    assert DetectionAP(1)(*batch, ids=[10, 9]) == 1
    assert DetectionAP(1)(*batch, ids=["10", "9"]) == 0.5


def test_float64_scores_stay_apart():
    preds = [found(FAR, scores=torch.tensor([0.5])), found(BOX, scores=[0.5 + 1e-12])]
    metric = fed(DetectionAP(1), (preds[:1], [true()]), (preds[1:], [true(BOX)]))
    assert metric.compute() == 1


def test_an_id_counts_once():
    metric = fed(DetectionAP(1), ([found(BOX)], [true(BOX)], ["a"]))
    with pytest.raises(ValueError, match="Duplicate id 'a'"):
        metric.update([found(FAR)], [true(BOX)], ["a"])
    with pytest.raises(ValueError, match="Duplicate id 'a'"):
        metric.merge_state(metric.clone())
    assert metric.compute() == 1


@pytest.mark.parametrize(
    ("box_format", "guess", "truth"),
    [
        ("xyxy", [2, 4, 12, 12], [2, 4, 12, 14]),
        ("xywh", [2, 4, 10, 8], [2, 4, 10, 10]),
        ("cxcywh", [7, 8, 10, 8], [7, 9, 10, 10]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.bfloat16, torch.int64])
def test_each_format_and_dtype(box_format, guess, truth, dtype):
    preds = [found(guess, boxes=torch.tensor([guess]).to(dtype)), found(FAR, labels=[1])]
    target = [true(truth, labels=np.zeros((1, 1), "u1")), true()]
    assert DetectionAP(2, box_format=box_format)(preds, target) == pytest.approx(0.7)


def test_a_centred_box_of_odd_width():
    """0 to 3 on 0 to 2 has an IoU of 2/3, which passes four thresholds."""
    metric = DetectionAP(1, box_format="cxcywh")
    assert metric([found([1.5, 1, 3, 2])], [true([1, 1, 2, 2])]) == pytest.approx(0.4)


def test_a_box_matches_itself_at_a_threshold_of_1():
    box = [0.7, 0, 0.1, 1]  # 0.7 + 0.1 - 0.7 is below 0.1.
    assert DetectionAP(1, box_format="xywh", iou_thresholds=1)([found(box)], [true(box)]) == 1


@pytest.mark.parametrize("shape", [(0,), (0, 4), (1, 0), (0, 1, 5, 5)])
@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_empty_tensors_of_any_shape(shape, iou_type):
    nothing = dict.fromkeys(["boxes", "masks", "labels", "scores", "iscrowd"], torch.zeros(shape))
    one = found(BOX, masks=np.ones((1, 3, 3)))
    metric = DetectionAP(1, iou_type=iou_type)
    assert metric([nothing], [nothing]).isnan()
    assert metric([nothing], [one]) == 0
    assert metric([one, one], [nothing, one]) == 0.5
    assert metric.compute() == pytest.approx(0.5 * 51 / 101)


def test_masks_as_a_mask_rcnn_and_a_png_give_them():
    truth = np.zeros((1, 9, 10), "u1")
    truth[0, :5] = 255
    chances = torch.from_numpy(truth)[:, None] / 300
    metric = DetectionAP(1, iou_type="segm")
    assert metric([found(BOX, masks=chances > 0.5)], [true(BOX, masks=truth)]) == 1
    with pytest.raises(ValueError, match=r"preds\['masks'\] holds scores.*masks > 0.5"):
        metric([found(BOX, masks=chances)], [true(BOX, masks=truth)])
    with pytest.raises(ValueError, match=r"are \(10, 9\), and the target's \(9, 10\)"):
        metric([found(BOX, masks=truth.transpose(0, 2, 1))], [true(BOX, masks=truth)])
    with pytest.raises(ValueError, match="Decode RLE"):
        metric([found(BOX, masks=[{"size": [9, 10], "counts": "x"}])], [true(BOX, masks=truth)])


@pytest.mark.parametrize(
    ("guess", "truth", "message"),
    [
        (found(BOX, labels=[2]), true(), r"preds\['labels'\] holds 2.*from 0 to 1"),
        (found(), true(BOX, labels=[-1]), r"target\['labels'\] holds -1"),
        (found(BOX, labels=[0.5]), true(), "holds 0.5"),
        (found(BOX, labels=["cat"]), true(), r"preds\['labels'\] must be .* numbers"),
        (found([5, 5, 3, 9]), true(), r"preds\['boxes'\] .*negative side. Check box_format"),
        (found(), true([0, 0, math.inf, 1]), r"target\['boxes'\] .*must be finite"),
        (found([0, 0, math.nan, 1]), true(), "must be finite"),
        (true(BOX), true(), r"preds\['scores'\] is missing"),
        (found(BOX, scores=[0.1, 0.2]), true(), r"preds\['scores'\] has the shape \(2,\)"),
        (found([*BOX, 0.9]), true(), r"shape \(1, 5\). Give it \(1, 4\)"),
        (found(BOX, FAR, boxes=np.ones((4, 2))), true(), r"shape \(4, 2\)"),
        (found(), true(BOX, iscrowd=[]), r"target\['iscrowd'\] has the shape"),
        (found(), true(BOX, area=[-1]), r"target\['area'\] holds -1"),
        (found(), {"masks": [], "labels": []}, 'pass iou_type="segm"'),
    ],
)
def test_a_bad_record_names_its_image_and_key(guess, truth, message):
    metric = DetectionAP(2)
    with pytest.raises(ValueError, match=rf"Sample 1 of the batch \(id 'b'\): .*{message}"):
        metric.update([found(FAR), guess], [true(BOX), truth], ids=["a", "b"])
    assert metric([found(BOX)], [true(BOX)], ids=["a"]) == metric.compute() == 1


@pytest.mark.parametrize("preds", [found(BOX), torch.zeros(1, 6), [torch.zeros(1, 6)], None])
def test_what_is_no_list_of_dicts_is_refused(preds):
    with pytest.raises(ValueError, match="preds must be a list with one dict an image"):
        DetectionAP(1).update(preds, [true(BOX)])


@pytest.mark.parametrize(
    "options",
    [
        {"iou_type": "keypoints"},
        {"box_format": "yxyx"},
        {"box_format": ["xyxy"] * 3},
        {"iou_thresholds": [50]},
        {"iou_thresholds": []},
        {"max_detections": [1, 10, 100]},
        {"average": "micro"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DetectionAP(2, **options)


def test_a_nan_score_gives_nan_even_beyond_the_cap():
    metric = DetectionAP(1, max_detections=1)
    assert metric([found(BOX, FAR, scores=[0.9, math.nan])], [true(BOX)]).isnan()
    with pytest.warns(UserWarning, match="1 NaN scores"):
        assert all(map(math.isnan, metric.summary().values()))


def test_two_slips_are_warned_of_once():
    metric = DetectionAP(1, max_detections=1)
    metric.update([found(BOX)], [true(BOX, FAR, iscrowd=[0, 1], difficult=[0, 1])])
    for batch, message in (
        (([found(BOX)], [true(BOX, difficult=torch.ones(1))]), '"difficult".*"iscrowd"'),
        (([found(BOX)], [true(BOX, FAR)]), "2 objects of one class.*--max-detections"),
    ):
        with pytest.warns(UserWarning, match=message):
            metric.update(*batch)
        metric.update(*batch)


def test_a_format_for_each_side():
    batch = [found([20, 40, 30, 48])], [true([20, 40, 10, 10])]
    with pytest.raises(ValueError, match=r'box_format=\("xyxy", "xywh"\)'):
        DetectionAP(1).update(*batch)
    assert DetectionAP(1, box_format=("xyxy", "xywh")).clone()(*batch) == pytest.approx(0.7)
    twice = DetectionAP(1, box_format=["xyxy"] * 2)
    assert twice.metric_state.keys() == DetectionAP(1).metric_state.keys()


def test_boxes_in_the_unit_square_on_one_side():
    unit = [0.1, 0.1, 0.5, 1.02]
    with pytest.raises(ValueError, match=r"preds lie in \[0, 1\]"):
        DetectionAP(1).update([found(unit)], [true(BOX)])
    with pytest.raises(ValueError, match=r"target lie in \[0, 1\]"):
        DetectionAP(1).update([found(BOX)], [true(unit)])
    assert DetectionAP(1)([found(BOX)], [true([0, 0, 1, 1])]) == 0


def test_boxes_in_the_unit_square_have_sizes_only_by_their_area():
    images = zip(*objects.detections(30, np.random.default_rng(0)), strict=True)
    sides = [pair for pair in images if pair[1]["boxes"][:, 2:].prod(1).any()]
    preds, target = zip(*sides, strict=True)
    for each in target:
        each["area"] = each["boxes"][:, 2:].prod(1)
    kept = [{key: each[key][each["area"] > 0] for key in each} for each in target]
    wanted = objects.coco(preds, kept)
    del wanted["classes"]
    batch = [[each | {"boxes": each["boxes"] / 256} for each in side] for side in (preds, kept)]
    assert fed(DetectionAP(5, box_format="xywh"), batch).summary() == pytest.approx(wanted)
    for each in batch[1]:
        del each["area"]
    wanted |= {key: math.nan for key in wanted if key.endswith(("small", "medium", "large"))}
    with pytest.warns(UserWarning, match="by size need pixels"):
        summary = fed(DetectionAP(5, box_format="xywh"), batch).summary()
    assert summary == pytest.approx(wanted, nan_ok=True)


def test_the_state_takes_under_12_bytes_a_detection():
    rng, metric = np.random.default_rng(0), DetectionAP(80, box_format="xywh")
    boxes, labels = (
        rng.uniform(10, 300, (16, 100, 4)).astype("f4"),
        rng.integers(80, size=(16, 100)),
    )
    preds = [
        {"boxes": own, "labels": label, "scores": torch.rand(100)}
        for own, label in zip(boxes, labels, strict=True)
    ]
    metric.update(preds, [{key: each[key][:15] for key in each} for each in preds])
    held = (part for state in metric.metric_state.values() for part in state)
    assert sum(part.nbytes for part in held) < 12 * 1600

"""Against pycocotools, StarDist and panopticapi. `nox -s peers` installs them."""

import numpy as np
import objects
import pytest
from stardist import matching as stardist

from benchmarks import object_peers
from deepml import metrics as m

pytestmark = [
    pytest.mark.parametrize("seed", range(12)),
    pytest.mark.filterwarnings("ignore:An image has"),
]


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_detections(seed, iou_type):
    preds, target = objects.detections(12, np.random.default_rng(seed), iou_type == "segm")
    thresholds, cap = [None, [0.1, 0.25, 0.5, 1.0]][seed % 2], [100, 100, 11][seed % 3]
    peer = object_peers.pycocotools(
        *object_peers.as_coco(preds, target, 5), iou_type, thresholds, cap
    )
    wanted = dict(
        zip(object_peers.COCO_KEYS, np.where(peer.stats < 0, np.nan, peer.stats), strict=True)
    )
    precision = peer.eval["precision"][..., 0, -1]
    wanted["map"] = precision[precision >= 0].mean()  # Its own first number needs a cap of 100.
    metric = m.DetectionAP(
        5, iou_type=iou_type, box_format="xywh", iou_thresholds=thresholds, max_detections=cap
    )
    metric.update(preds[::-1], target[::-1], range(12)[::-1])
    assert metric.summary() == pytest.approx(wanted, abs=1e-12, nan_ok=True)
    if seed < 6:
        oracle = objects.coco(preds, target, thresholds, cap)
        assert {key: oracle[key] for key in wanted} == pytest.approx(wanted, abs=1e-12, nan_ok=True)


@pytest.mark.parametrize("threshold", [0.05, 0.2, 1 / 3, 0.5, 0.6, 1.0])
def test_cells(seed, threshold):
    preds, target = objects.cells(6, np.random.default_rng(seed), [(), (3,)][seed % 2])
    peer = stardist.matching_dataset(target, preds, threshold, show_progress=False)._asdict()
    counts = sum(objects.matches(*pair, threshold) for pair in zip(preds, target, strict=True))
    assert list(counts[:3]) == [peer["tp"], peer["fp"], peer["fn"]]
    for score in ["f1", "precision", "recall", "accuracy", *["pq"] * (threshold >= 0.5)]:
        found = m.InstanceMatching(iou_threshold=threshold, score=score)(preds, target)
        assert found == pytest.approx(peer.get(score, peer["panoptic_quality"]), abs=1e-6)


def test_panoptic_maps(seed, tmp_path):
    batch, classes = (
        objects.panoptic(5, np.random.default_rng(seed)),
        (objects.THINGS, objects.STUFFS),
    )
    scored = object_peers.panopticapi(*batch, *classes, tmp_path)
    peer, parts = scored(), {"things": scored(isthing=True), "stuff": scored(isthing=False)}
    for score in ("pq", "sq", "rq"):
        for average, part in parts.items():
            metric = m.PanopticQuality(*classes, score=score, average=average)
            assert metric(*batch) == pytest.approx(part[score])
        assert m.PanopticQuality(*classes, score=score)(*batch) == pytest.approx(peer[score])
        assert np.nanmean(objects.panoptic_quality(*batch, score)) == pytest.approx(peer[score])

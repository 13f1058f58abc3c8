"""The official evaluators of objects, called on the inputs that ours take."""

import contextlib
import io

import numpy as np

COCO_KEYS = ["map", "map_50", "map_75", "map_small", "map_medium", "map_large"]
COCO_KEYS += ["mar_1", "mar_10", "mar_100", "mar_small", "mar_medium", "mar_large"]
NAMES = {"labels": "category_id", "scores": "score", "iscrowd": "iscrowd", "area": "area"}


def quietly():
    return contextlib.redirect_stdout(io.StringIO())


def listed(records):
    """As COCO's annotations. Boxes are x, y, w, h."""
    found = []
    for image, record in enumerate(records):
        if "masks" in record:
            from pycocotools import mask

            masks = np.asarray(record["masks"], np.uint8)
            own = [{"segmentation": mask.encode(np.asfortranarray(one))} for one in masks]
            areas = masks.sum((1, 2)).tolist()
        else:
            own = [{"bbox": box} for box in record["boxes"].tolist()]
            areas = [each["bbox"][2] * each["bbox"][3] for each in own]
        columns = {"area": areas, "iscrowd": [0] * len(own), "image_id": [image] * len(own)}
        columns |= {name: record[key].tolist() for key, name in NAMES.items() if key in record}
        for name, column in columns.items():
            for each, value in zip(own, column, strict=True):
                each[name] = value
        found += own
    return found


def as_truth(target, classes):
    return {
        "info": {},
        "images": [{"id": at, "height": 1000, "width": 1000} for at in range(len(target))],
        "categories": [{"id": label, "name": str(label)} for label in range(classes)],
        "annotations": [each | {"id": at} for at, each in enumerate(listed(target), 1)],
    }


def as_coco(preds, target, classes):
    return as_truth(target, classes), listed(preds)


def pycocotools(truth, results, iou_type="bbox", thresholds=None, cap=100):
    """The finished evaluator."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with quietly():
        known = COCO()
        known.dataset = truth
        known.createIndex()
        evaluator = COCOeval(known, known.loadRes(results), iou_type)
        evaluator.params.maxDets = [1, 10, cap]
        if thresholds is not None:
            evaluator.params.iouThrs = np.array(thresholds)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator


def write_panoptic(image, things, stuffs, path, is_target):
    """Saves a map (H, W, 2) as COCO does, and gives its annotation."""
    from PIL import Image

    label, ids, info = image[..., 0], np.zeros(image.shape[:2], int), []
    instance = np.where(np.isin(label, things), image[..., 1], 0)
    for own, number in sorted({*zip(label.flat, instance.flat, strict=True)}):
        if own in (*things, *stuffs):
            ids[mask := (label == own) & (instance == number)] = len(info) + 1
            crowd = int(is_target and number == -1)
            info.append(
                {"id": len(info) + 1, "category_id": own, "iscrowd": crowd, "area": mask.sum()}
            )
    path.parent.mkdir(exist_ok=True)
    Image.fromarray((ids[..., None] >> [0, 8, 16] & 255).astype(np.uint8)).save(path)
    return {"image_id": path.stem, "file_name": path.name, "segments_info": info}


def panopticapi(preds, target, things, stuffs, folder):
    """Writes the files, and gives a function that scores them."""
    from panopticapi.evaluation import pq_compute_single_core

    categories = {label: {"isthing": label in things} for label in (*things, *stuffs)}
    pairs = [
        (
            write_panoptic(true, things, stuffs, folder / f"true/{at}.png", True),
            write_panoptic(guess, things, stuffs, folder / f"guess/{at}.png", False),
        )
        for at, (guess, true) in enumerate(zip(preds, target, strict=True))
    ]

    def score(isthing=None):
        with quietly():
            found = pq_compute_single_core(0, pairs, folder / "true", folder / "guess", categories)
        return found.pq_average(categories, isthing)[0]

    return score

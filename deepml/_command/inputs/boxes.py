"""A detector's results and the annotations, as COCO's JSON."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from deepml._batch.arguments import positive_int
from deepml._batch.records import BoxFormat, as_xywh
from deepml._command.output import page, pictures
from deepml._command.output.page import Study
from deepml._readers import coco
from deepml._readers.coco import Coco, Record
from deepml._readers.masks import Array
from deepml._readers.text import few_listed
from deepml._warnings import remaking, warn
from deepml.metrics import DetectionAP
from deepml.reports import DetectionReport
from deepml.reports.rendering.formats import counted

_BATCH = 256
_MOST_DRAWN = 100
_FAIR_AP = 0.1  # At an IoU of 0.5. Chance stays far below it.


def study(
    results: Path, annotations: Path, box_format: BoxFormat | None, max_detections: int | None
) -> Study:
    cap = 100 if max_detections is None else positive_int("--max-detections", max_detections)
    box_format = box_format or "xywh"
    data = coco.read(results, annotations, box_format)
    options: dict[str, Any] = {"box_format": (box_format, "xywh"), "max_detections": cap}
    report = DetectionReport(len(data.classes), class_names=data.classes, **options)
    _feed(report, data)
    contents = report.to_dict()
    _warn_of_alternatives(data, box_format, contents["summary"]["map_50"]["value"])
    crowds = np.concatenate([each["iscrowd"] != 0 for each in data.target])
    if 2 * crowds.sum() > len(crowds):
        warn(
            f'{crowds.mean():.0%} of the objects have "iscrowd": 1, so they and the detections on '
            "them are ignored. CVAT marks painted masks so. For single objects, set it to 0."
        )
    scope = f"{counted(len(data.images), 'image')}, by the rules of COCO."
    if without := sum(not len(each["labels"]) for each in data.preds):
        scope += f" Without a detection, so that their objects are missed: {without:,}."
    if data.has_id_0:
        scope += " An annotation has the id 0, which pycocotools never matches, so it may differ."
    settings = {
        "unit": "pixels",
        "match": f"of boxes, at an IoU from 0.5 to 0.95, at most {cap:,} for each image and class",
        "crowds": "ignored, with the detections on them",
        "empty_cases": "a class without objects is left out; on an empty image all boxes are false",
    }
    about = "Ranked by misses and false alarms at IoU 0.5. Crowds are dashed, and low scores faint."
    return Study(
        report,
        contents,
        scope,
        settings,
        {"map": "mAP", "map_50": "mAP at an IoU of 0.5"},
        lambda: [page.worst_cases(about, _figures(data, report, box_format))],
        lambda: report.to_csv(per="sample"),
    )


def _feed(metric: Any, data: Coco) -> None:
    ids = list(data.images)
    for start in range(0, len(ids), _BATCH):
        batch = slice(start, start + _BATCH)
        metric.update(data.preds[batch], data.target[batch], ids[batch])


class _Alternative(NamedTuple):
    data: Coco
    box_format: BoxFormat
    advice: str
    gain: float = 2  # Warn if it scores this many times as high as the data as given.


def _warn_of_alternatives(data: Coco, box_format: BoxFormat, map_50: float) -> None:
    """Warn if the results score far better when they are read in another way."""
    for other in _alternatives(data, box_format):
        if not other.gain * map_50 < 1:
            continue
        options: dict[str, Any] = {"iou_thresholds": 0.5, "sync_on_compute": False}
        metric = DetectionAP(len(data.classes), box_format=(other.box_format, "xywh"), **options)
        try:
            with remaking():  # The report has given the warnings.
                _feed(metric, other.data)
        except ValueError:  # The boxes cannot have that format.
            continue
        if (value := metric.compute().item()) > max(_FAIR_AP, other.gain * map_50):
            return warn(f"map_50 is {map_50:.3f}, but could be {value:.3f}. {other.advice}")


def _alternatives(data: Coco, box_format: BoxFormat) -> Iterator[_Alternative]:
    for other in get_args(BoxFormat):
        if other != box_format:
            yield _Alternative(data, other, f"The boxes fit better with --box-format {other}.")
    by_id = dict(zip(map(str, data.images), data.preds, strict=True))
    nothing = {key: column[:0] for key, column in data.preds[0].items()}
    by_stem = [by_id.get(str(coco.stem_of(image)), nothing) for image in data.images.values()]
    advice = 'Each "image_id" fits better as a file\'s stem. Give each result its "file_name".'
    yield _Alternative(data._replace(preds=by_stem), box_format, advice)
    preds, target = (
        [each | {"labels": 0 * each["labels"]} for each in side]
        for side in (data.preds, data.target)
    )
    advice = 'The boxes match, but under other categories. Check the results\' "category_id".'
    # Any model gains by merging the classes: up to fourfold if half of its labels are right.
    yield _Alternative(data._replace(preds=preds, target=target), box_format, advice, gain=5)


def _figures(data: Coco, report: DetectionReport, box_format: BoxFormat) -> Iterator[str]:
    for name, _ in report.worst(page.WORST_CASES):
        rows, lines = report.subset([name]).cases(), []
        for key, title in ("misses", "Misses"), ("false_alarms", "False alarms"):
            most = sorted((row for row in rows if row[key]), key=lambda row: -row[key])
            each = few_listed([f"{row['class']} {row[key]:,}" for row in most], 5)
            lines.append(f"{title}: {each or 'none'}")
        image, at = data.images[name], list(data.images).index(name)
        predicted = data.preds[at] | {"boxes": as_xywh(data.preds[at]["boxes"], box_format)}
        sides = {"truth": data.target[at], "prediction": predicted}
        boxes = np.concatenate([side["boxes"] for side in sides.values()])
        size = (boxes[:, :2] + boxes[:, 2:]).max(0, initial=1)
        views = {title: _drawn(side, size) for title, side in sides.items()}
        labels = np.union1d(*(side["labels"] for side in sides.values())).tolist()
        keys = page.legend((data.classes[label], pictures.colour_of(label)) for label in labels)
        title = f"{image.get('file_name', 'image')} (id {name})"
        yield page.figure(title, lines, views, 1, keys)


def _drawn(record: Record, size: Array) -> str:
    scores = record.get("scores")
    order = (
        np.arange(len(record["labels"])) if scores is None else (-scores).argsort()[:_MOST_DRAWN]
    )
    boxes = []
    for rank, at in enumerate(order):
        x, y, width, height = record["boxes"][at]
        style = f"color:{pictures.colour_of(int(record['labels'][at]))}"
        if scores is not None:
            style += f";opacity:{1 - 0.7 * rank / len(order):.2f}"
        elif record["iscrowd"][at]:
            style += ";stroke-dasharray:4"
        boxes.append(
            f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" style="{style}"/>'
        )
    return f'<svg viewBox="0 0 {size[0]:g} {size[1]:g}">{"".join(boxes)}</svg>'

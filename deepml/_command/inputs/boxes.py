"""A detector's results and the annotations, as COCO's JSON."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from deepml._command.output import page, pictures
from deepml._command.output.page import Study
from deepml._readers import coco
from deepml._readers.coco import Coco, Record
from deepml._readers.masks import Array, few
from deepml.reports import DetectionReport
from deepml.reports.words import counted

_BATCH = 256
_MOST_DRAWN = 100


def study(results: Path, annotations: Path) -> Study:
    found = coco.read(results, annotations)
    report = DetectionReport(len(found.classes), class_names=found.classes, box_format="xywh")
    ids = list(found.images)
    for start in range(0, len(ids), _BATCH):
        batch = slice(start, start + _BATCH)
        report.update(found.preds[batch], found.target[batch], ids[batch])
    scope = f"{counted(len(ids), 'image')}, by the rules of COCO."
    if without := sum(not len(each["labels"]) for each in found.preds):
        scope += f" Without a detection, so that their objects are missed: {without:,}."
    settings = {
        "unit": "pixels",
        "match": "of boxes, at an IoU from 0.5 to 0.95, with at most 100 for each image and class",
        "crowds": "ignored, with the detections on them",
        "empty_cases": "a class without objects is left out; on an empty image all boxes are false",
    }
    about = "Ranked by misses and false alarms at IoU 0.5. Crowds are dashed, and low scores faint."
    return Study(
        report,
        report.to_dict(),
        scope,
        settings,
        {"map": "mAP", "map_50": "mAP at an IoU of 0.5"},
        lambda: [page.worst_cases(about, _figures(found, report))],
        lambda: report.to_csv(per="sample"),
    )


def _figures(found: Coco, report: DetectionReport) -> Iterator[str]:
    for name, _ in report.worst(page.WORST_CASES):
        rows, lines = report.subset([name]).cases(), []
        for key, title in ("misses", "Misses"), ("false_alarms", "False alarms"):
            most = sorted((row for row in rows if row[key]), key=lambda row: -row[key])
            each = few([f"{row['class']} {row[key]:,}" for row in most], 5)
            lines.append(f"{title}: {each or 'none'}")
        image, at = found.images[name], list(found.images).index(name)
        sides = {"truth": found.target[at], "prediction": found.preds[at]}
        boxes = np.concatenate([side["boxes"] for side in sides.values()])
        size = (boxes[:, :2] + boxes[:, 2:]).max(0, initial=1)
        views = {title: _drawn(side, size) for title, side in sides.items()}
        labels = np.union1d(*(side["labels"] for side in sides.values())).tolist()
        keys = page.legend((found.classes[label], pictures.colour_of(label)) for label in labels)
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

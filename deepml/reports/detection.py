"""The report on a detector. Its rows are each image's matched detections."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepml._batch.arguments import positive_int
from deepml._batch.options import ClassNames, Settings, parse_class_names
from deepml._batch.records import BoxFormats, IouType, check_lists, parse_box_format
from deepml._batch.tally import FLAGS
from deepml._engine.source import AnySource
from deepml._per_sample.base import Scoring
from deepml._per_sample.detections import (
    COCO_THRESHOLDS,
    NO_SIZES,
    SUMMARY,
    DetectionScore,
    fingerprints,
)
from deepml._per_sample.wording import Wording
from deepml.metrics import DetectionAP
from deepml.reports.rendering import contents
from deepml.reports.rendering.formats import counted
from deepml.reports.report import Report
from deepml.reports.store import members
from deepml.reports.store.snapshot import Snapshot

_BY_CLASS = "map", "map_50", "map_75", "mar_100"


class DetectionReport(Report):
    """COCO's 12 numbers and each class's AP, with intervals. Print it for the table.

    `DetectionAP` describes the records and the arguments. `worst` gives the images with the most
    misses and false alarms at an IoU of 0.5, and their number. Every detection counts there, so a
    long tail of low scores does too.

    >>> report = DetectionReport(2, class_names=["cat", "dog"])
    >>> cat = {"boxes": [[0, 0, 10, 10]], "labels": [0], "scores": [0.9]}
    >>> report.update([cat, cat], [cat, cat | {"labels": [1]}], ids=["right", "wrong"])
    >>> report.compute()["map"]
    tensor(0.5000)
    >>> report.worst(1)
    [('wrong', 2.0)]
    """

    _kind, _sample_name, _main_key = "detection", "image", "map"

    def __init__(
        self,
        num_classes: int,
        *,
        class_names: ClassNames = None,
        iou_type: IouType = "bbox",
        box_format: BoxFormats = "xyxy",
        max_detections: int = 100,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        box_format = parse_box_format(box_format)
        self._of_the_metric: dict[str, Any] = {"iou_type": iou_type, "box_format": box_format}
        self._of_the_metric["max_detections"] = positive_int("max_detections", max_detections)
        self.num_classes = positive_int("num_classes", num_classes)
        self._metric()  # Check the options before making a name for each class.
        names = parse_class_names(class_names, Settings("multiclass", self.num_classes))
        self.class_names = self._row_names = names
        self._declare("flags", FLAGS)
        self._keep(None)

    def _options(self) -> dict[str, Any]:
        own = {"num_classes": self.num_classes, "class_names": list(self.class_names)}
        return own | self._of_the_metric

    def _metric(self) -> DetectionAP:
        return DetectionAP(self.num_classes, **self._of_the_metric)

    def _own_scorings(self) -> dict[str, Scoring]:
        whole = members.scoring_of(self._metric(), self._context("map"))

        def describe(key: str) -> Wording:
            return whole.describe()._replace(meaning=SUMMARY[key].in_words(COCO_THRESHOLDS))

        return {
            key: Scoring(
                whole.rows,
                functools.partial(whole.score, cut=cut),
                by_class=key in _BY_CLASS,
                describe=functools.partial(describe, key),
            )
            for key, cut in SUMMARY.items()
        }

    def _source(self, preds: Any, target: Any, info: dict[str, Any]) -> AnySource:
        check_lists(preds, target)
        return super()._source(preds, target, info)

    def _targets(self, snapshot: Snapshot) -> Tensor:
        return fingerprints(snapshot.scores.rows)

    def _case_counts(self, snapshot: Snapshot, label: int) -> Mapping[str, Tensor]:
        tables = _tables(snapshot).items()
        return {name: torch.from_numpy(table[[label]].toarray()[0]) for name, table in tables}

    def _by_sample(self) -> contents.NamedColumns:
        snapshot = self._snapshot()
        counts = {name: table.sum(0).astype(np.int64) for name, table in _tables(snapshot).items()}
        return contents.by_sample(snapshot, (), counts)

    def _class_counts(self, snapshot: Snapshot) -> Mapping[str, Tensor]:
        objects = _tables(snapshot)["objects"]
        counts = {"objects": objects.sum(1), "images": (objects > 0).sum(1)}
        return {name: torch.from_numpy(count) for name, count in counts.items()}

    def _conventions(self, snapshot: Snapshot) -> list[str]:
        options = self._of_the_metric
        return [
            f"{'Boxes' if options['iou_type'] == 'bbox' else 'Masks'} of "
            f"{counted(len(snapshot.names.ids), 'image')} are scored by COCO's rules, with at most "
            f"{options['max_detections']:,} detections for each image and class.",
            "A class without objects leaves the mean.",
            *([NO_SIZES] if _map(snapshot).samples.lacks_sizes() else []),
        ]


def _map(snapshot: Snapshot) -> DetectionScore:
    score = snapshot.scores["map"]
    assert isinstance(score, DetectionScore)
    return score


def _tables(snapshot: Snapshot) -> dict[str, Any]:
    """Return the counts as sparse (classes, images)."""
    score = _map(snapshot)
    misses, false_alarms = score.mistakes
    return {"objects": score.objects, "misses": misses, "false_alarms": false_alarms}

"""The score of a detector, by COCO's rules."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric

from deepml._batch.arguments import one_of, positive_int, shares
from deepml._batch.records import BoxFormats, IouType, check_lists, parse_box_format
from deepml._batch.tally import FLAGS, NAN_SCORES, IsLogits
from deepml._engine import names
from deepml._engine.metric import StreamingMetric, states_of
from deepml._engine.overrides import built_in
from deepml._engine.source import AnySource, Listed, Source
from deepml._engine.states import State
from deepml._extras import require_early
from deepml._kernels.marks import MOST_CLASSES
from deepml._per_sample import wording
from deepml._per_sample.base import ReportContext, Scoring, Values, taken
from deepml._per_sample.detections import (
    COCO_THRESHOLDS,
    NO_SIZES,
    SUMMARY,
    Cut,
    DetectionRows,
    Detections,
    DetectionScore,
    Rules,
)
from deepml._per_sample.wording import Wording

__all__ = ["DetectionAP"]


class DetectionAP(StreamingMetric):
    """COCO's mean average precision of boxes or masks, equal to that of pycocotools.

    Takes two lists with one dict an image. `preds` hold "boxes" (K, 4) or "masks" (K, H, W),
    "scores" and "labels". `target` holds "boxes" or "masks", "labels", and perhaps "iscrowd" and
    "area". It needs the extra `fast`, and works on the host.

    Args:
        num_classes: Labels run from 0 to `num_classes - 1`. A class without objects is NaN, and
            leaves the mean.
        iou_type: "bbox" for boxes, or "segm" for masks.
        box_format: "xyxy", "xywh" or "cxcywh", in pixels. A pair is for preds and target.
        iou_thresholds: Those to average over. None is COCO's ten, from 0.5 to 0.95.
        max_detections: How many of an image's best detections count in each class.
        average: "macro", or None for one value a class.

    >>> preds = [{"boxes": [[0, 0, 10, 8]], "scores": [0.9], "labels": [1]}]
    >>> target = [{"boxes": [[0, 0, 10, 10]], "labels": [1]}]
    >>> ap = DetectionAP(2)
    >>> ap(preds, target)  # An IoU of 0.8 passes seven thresholds.
    tensor(0.7000)
    >>> ap.summary()["map_50"]
    1.0
    """

    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    plot_legend_name = "Class"

    _sample_info, _names_samples, _works_on_host = ("ids",), True, True

    def __init__(
        self,
        num_classes: int,
        *,
        iou_type: IouType = "bbox",
        box_format: BoxFormats = "xyxy",
        iou_thresholds: float | Sequence[float] | None = None,
        max_detections: int = 100,
        average: Literal["macro", "none"] | None = "macro",
        **kwargs: Any,
    ) -> None:
        require_early("numba", "Scoring detections belongs to the extra `fast`, and")
        super().__init__(**kwargs)
        if self._weighted:
            raise ValueError("COCO's rules have no sample weights.")
        self.num_classes = positive_int("num_classes", num_classes)
        if self.num_classes > MOST_CLASSES:
            raise ValueError(f"num_classes must be at most {MOST_CLASSES:,}, got {num_classes:,}.")
        one_of("iou_type", iou_type, ("bbox", "segm"))
        box_format = parse_box_format(box_format)
        average = None if average == "none" else average
        one_of("average", average, ("macro", None))
        given = COCO_THRESHOLDS if iou_thresholds is None else iou_thresholds
        thresholds = shares("iou_thresholds", given)
        cap = positive_int("max_detections", max_detections)
        self._rules = Rules(self.num_classes, iou_type, box_format, thresholds, cap)
        self._by_class, self._seen = average is None, names.Seen()
        self._declare("flags", FLAGS)
        self._declare("names", 0, dtype=torch.uint8, stays_on_host=True)
        for name, empty in self._rows().empty.items():
            self._declare(name, *empty.shape, dtype=empty.dtype, stays_on_host=True)

    def _rows(self) -> DetectionRows:
        return DetectionRows(self._rules, self._checker.warn_once)

    @built_in
    def update(self, preds: Any, target: Any, ids: Any = None) -> None:  # type: ignore[override]
        """Add a batch. If it is refused, the state stays as it was.

        Args:
            ids: A unique integer, string or path for each image. Equal scores in two images go by
                these, as in pycocotools, or else by the images' positions.
        """
        self._feed(preds, target, {"ids": ids})

    def _source(self, preds: Any, target: Any, info: dict[str, Any]) -> AnySource:
        check_lists(preds, target)
        return super()._source(preds, target, info)

    def _measure(self, source: Source) -> State:
        return self._named(source, self._rows().measure(source))

    def _measure_list(self, source: Listed) -> State:
        return self._named(source, self._rows().measure_list(source))

    def _named(self, source: AnySource, measured: State) -> State:
        text = self._seen.encode(source.info, len(source.given), self.__dict__["names"])
        return measured[0], text, *measured[1:]

    def _detections(self, state: State) -> Detections:
        rows, order = self._rows(), names.decode(state[1]).rows
        kept = dict(zip(rows.empty, state[2:], strict=True))
        return rows.samples(
            [*(kept if order is None else taken(kept, order)).values()], False, None
        )

    def _values(self, detections: Detections, cut: Cut) -> Values:
        once = torch.ones(1, len(detections.counts), device="cpu", dtype=torch.float64)
        return DetectionScore(detections, self._rules.thresholds, cut).under(once)

    def _value(self, state: State, logits: IsLogits) -> Tensor:
        overall, by_class = self._values(self._detections(state), Cut())
        value = by_class if self._by_class and by_class is not None else overall
        return value[0].float().to(state[0].device)

    def summary(self) -> dict[str, float]:
        """Return COCO's 12 numbers over all processes, from "map" and "map_50" to "mar_large".

        One is NaN if no object has its size, or if `iou_thresholds` lacks its threshold. "mar_100"
        is the recall at `max_detections`.
        """
        state, _ = self._checked_total()
        if state[0][NAN_SCORES]:
            return dict.fromkeys(SUMMARY, math.nan)
        detections = self._detections(state)
        if detections.lacks_sizes():
            self._checker.warn_once(NO_SIZES)
        return {key: self._values(detections, cut).overall.item() for key, cut in SUMMARY.items()}

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the images of a metric with the same options. Their ids must differ."""
        other = states_of(incoming_state)
        if isinstance(other, dict) and "names" in other:
            names.refuse_clashes(self.__dict__["names"], other["names"])
        super().merge_state(incoming_state)

    def _in_words(self) -> Wording:
        _, iou_type, _, thresholds, cap = self._rules
        return Wording(
            Cut().in_words(thresholds),
            (
                f"{'boxes' if iou_type == 'bbox' else 'masks'} are matched by the rules of COCO "
                "(Lin et al. 2014), as in pycocotools",
                f"at most {cap:,} detections count for each image and class",
            ),
            (wording.EQUAL, "a class without objects is left out"),
        )

    def _scoring(self, context: ReportContext) -> Scoring:
        if not context.is_open:
            raise ValueError("It scores detections. Put it into a MetricReport.")
        score = functools.partial(DetectionScore, thresholds=self._rules.thresholds, cut=Cut())
        return Scoring(self._rows(), score, self._by_class, labels=tuple(range(self.num_classes)))

"""Loads paired mask files, and feeds them to a report."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from deepml._readers import input_checks, loading
from deepml._readers.input_checks import FileChecker
from deepml._readers.loading import Loaded, Loader, Misfit, Placement, read_ahead
from deepml._readers.pairing import Pair, Pairing
from deepml.metrics import (
    AverageSurfaceDistance,
    DiceCoefficient,
    HausdorffDistance,
    InstanceMatching,
    LesionF1,
    LesionWise,
    Precision,
    Recall,
    SurfaceDice,
    VolumeError,
)
from deepml.metrics.lesions import LesionPrecision, LesionRecall
from deepml.reports.any_metrics import MetricReport
from deepml.reports.folders import joining
from deepml.reports.folders.protocols import Protocol
from deepml.reports.segmentation import SegmentationReport
from deepml.reports.store import mark_pooled

_Options = dict[str, Any]
_OF_OBJECTS: Any = "f1", "precision", "recall", "accuracy", "pq"
_POOR_IOU = 0.5  # The mean IoU that remains if half of the classes are misnumbered.


class Scored(NamedTuple):
    report: Any
    placements: dict[str, Placement]  # By id. Objects have none.


class Job(NamedTuple):
    paired: Pairing
    protocol: Protocol
    loaders: list[Loader]  # By `Pair.of_class`.
    workers: int

    def loaded(self, pairs: Sequence[Pair], title: str) -> Iterator[Loaded]:
        """Yield the loaded pairs. After a misfit, only look for more, and raise for all."""

        def load(pair: Pair) -> Loaded | Misfit:
            return self.loaders[pair.of_class].load(pair)

        misfits, unit = [], "file" if self.paired.classes else "case"
        for loaded in read_ahead(load, pairs, self.workers, title, unit):
            if isinstance(loaded, Misfit):
                misfits.append(loaded)
            elif not misfits:
                yield loaded
        if misfits:
            raise loading.misfit_error(misfits)

    def run(self) -> Scored:
        scored = self._of_objects() if self.protocol.instances else self._of_classes()
        if self.paired.pooled:
            mark_pooled(scored.report)
        return scored

    def _of_objects(self) -> Scored:
        least: _Options = {"iou_threshold": self.protocol.match_iou}
        metrics = {key: InstanceMatching(**least, score=key) for key in _OF_OBJECTS}
        report, checker = MetricReport(metrics, sync_on_compute=False), FileChecker({})
        for loaded in self.loaded(self.paired.pairs, "Scoring"):
            checker.check(loaded._replace(segments={}))
            report.update(loaded.pred, loaded.truth, *_id_and_group(loaded.pair))
        return Scored(report, {})

    def _of_classes(self) -> Scored:
        decoders = [loader.decoder for loader in self.loaders]
        report = _empty_report(self.protocol, decoders[0].void)
        parts = [report] if len(decoders) == 1 else list(self._empty_parts())
        checker = FileChecker({n: v for each in decoders for n, v in each.value_of.items()})
        placements = {}
        for loaded in self.loaded(self.paired.pairs, "Scoring"):
            checker.check(loaded)
            pair, placement = loaded.pair, loaded.placement
            placements[pair.id] = placement
            first, other = next(iter(placements.items()))
            if self.loaders[0].measures and other.unit != placement.unit:
                raise ValueError(
                    f"{first} is measured in {other.unit}, and {pair.id} in {placement.unit}. "
                    "Save all truths with a voxel size, or pass --spacing."
                )
            parts[pair.of_class].update(
                loaded.pred[None],
                loaded.truth[None],
                *_id_and_group(pair),
                spacing=[placement.spacing],
            )
        if len(parts) > 1:
            joining.fill(report, parts)
        if "volume_error" in self.protocol.metrics:
            scales = [each.voxel()[0] / math.prod(each.spacing) for each in placements.values()]
            report, unscaled = _empty_report(self.protocol, decoders[0].void), report
            joining.fill_with_scaled_volumes(report, unscaled, scales)
        if not self.paired.classes and report.compute()["iou"] <= _POOR_IOU:
            input_checks.check_numbering(self.paired.pairs, self.loaders[0])
        return Scored(report, placements)

    def _empty_parts(self) -> Iterator[SegmentationReport]:
        tolerances = itertools.cycle(self.protocol.tolerance or [0.0])
        for loader, tolerance in zip(self.loaders, tolerances, strict=False):
            rules = self.protocol._replace(labels=loader.decoder.labels, tolerance=(tolerance,))
            yield _empty_report(rules, loader.decoder.void)


def _id_and_group(pair: Pair) -> tuple[list[str], list[str] | None]:
    return [pair.id], None if pair.group is None else [pair.group]


def _empty_report(rules: Protocol, void: tuple[int, ...]) -> SegmentationReport:
    labels = rules.labels
    task: _Options = {
        "num_classes": len(labels.names),
        "is_multiclass": not labels.regions,
        "ignore_index": void,
    }
    overlap: _Options = task | {"include_background": labels.averages_background}
    shape: _Options = task | {"include_background": not labels.has_background}
    full, no_distance = (1.0, 0.0) if rules.both_empty_is_perfect else (math.nan, math.nan)
    distance: _Options = shape | {"absent": no_distance, "missed": rules.missed_distance}
    lesions: _Options = shape | {"dilation": rules.dilation, "min_volume": rules.min_volume}
    matching: _Options = shape | {"match_iou": rules.match_iou}
    makers = {
        "case_dice": lambda: DiceCoefficient(**overlap, per_image=True, absent=full),
        "precision": lambda: Precision(**overlap, per_image=True, absent=full),
        "recall": lambda: Recall(**overlap, per_image=True, absent=full),
        "hd": lambda: HausdorffDistance(**distance),
        "hd95": lambda: HausdorffDistance(**distance, percentile=95),
        "assd": lambda: AverageSurfaceDistance(**distance),
        "nsd": lambda: SurfaceDice(**shape, tolerance=rules.tolerance or (), absent=full),
        "lesion_dice": lambda: LesionWise(**lesions, score="dice"),
        "lesion_hd95": lambda: LesionWise(**lesions, score="hd95"),
        "lesion_f1": lambda: LesionF1(**matching),
        "lesion_precision": lambda: LesionPrecision(**matching),
        "lesion_recall": lambda: LesionRecall(**matching),
        "volume_error": lambda: VolumeError(**shape),
    }
    return SegmentationReport(
        **overlap,
        class_names=labels.names,
        absent=rules.absent,
        metrics={key: makers[key]() for key in rules.metrics},
        sync_on_compute=False,  # Every process that calls this has read all the files.
    )

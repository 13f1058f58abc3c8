"""Options -> a job, and a job -> its report."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from deepml._batch.arguments import as_list, at_least_zero, one_of, positive_int
from deepml._batch.options import IgnoreIndex, parse_settings
from deepml._readers import files, loading, numbering, pairing, survey
from deepml._readers.ahead import ahead
from deepml._readers.decoding import Decoder
from deepml._readers.geometry import GivenSpacing
from deepml._readers.labels import Labels, counted, from_file
from deepml._readers.loading import Loaded, Loader, Misfit
from deepml._readers.pairing import Missing, Pair, Pairing
from deepml._warnings import warn
from deepml.metrics import (
    AverageSurfaceDistance,
    DiceCoefficient,
    HausdorffDistance,
    LesionF1,
    LesionWise,
    SurfaceDice,
)
from deepml.reports.folders import joining
from deepml.reports.folders.protocols import PROTOCOLS, Protocol
from deepml.reports.segmentation import SegmentationReport

PathLike = str | os.PathLike[str]
_Options = dict[str, Any]

METRICS = "case_dice", "hd", "hd95", "assd", "nsd", "lesion_dice", "lesion_hd95", "lesion_f1"
_WITHOUT_DISTANCES = "case_dice", "lesion_f1"
_MOST_WORKERS_BY_DEFAULT = 4
_POOR_IOU = 0.5  # What is left where half of the classes have other numbers.


def score_folders(
    preds: PathLike | Sequence[PathLike],
    truth: PathLike,
    *,
    protocol: str | None = None,
    labels: PathLike | None = None,
    classes: int | None = None,
    ignore: IgnoreIndex = None,
    metrics: str | Sequence[str] | None = None,
    tolerance: float | Sequence[float] | None = None,
    id_pattern: str | None = None,
    group_pattern: str | None = None,
    missing: Literal["skip", "empty"] | None = None,
    workers: int | None = None,
    spacing: str | Sequence[float] | None = None,
    geometry: Literal["ignore"] | None = None,
    class_files: bool = False,
) -> SegmentationReport:
    """Score a folder of predicted masks against a folder of true ones, as `deepml score` does.

    The report always has `case_dice`. Any format but .npy needs the extra `folders`. Without
    `protocol`, `labels` or `classes`, the classes are the labels that occur.

    Args:
        preds: A folder, or several whose cases are pooled, such as one for each fold.
        protocol: A benchmark, whose rules set the labels, the pairing and the metrics: "voc",
            "cityscapes", "ade20k", "kits23", "brats2023", "brats2023-men" or "brats2023-met".
        labels: The path of a dataset.json, as nnU-Net has it.
        classes: The labels are those from 0 below this number. 1 is a binary task.
        ignore: One or several values of the truth whose voxels are left out.
        metrics: Any of "hd", "hd95", "assd", "nsd", "lesion_dice", "lesion_hd95" and "lesion_f1".
        tolerance: Of "nsd", in mm: one number, or one for each class.
        id_pattern: A regular expression that finds a case's id in a file's name. Without it, files
            pair by their relative paths, less the suffix.
        group_pattern: One that finds the patient or video in an id, or else in the truth's path.
        missing: "skip" leaves out a truth that has no prediction, and "empty" scores it as a miss.
            Otherwise it is an error. The same goes for a class file that either side lacks.
        workers: How many threads read ahead.
        spacing: The voxel's size in mm, as (x, y) or (x, y, z), in place of the headers'. x runs
            along a picture's row. "header" takes a TIFF's own calibration.
        geometry: "ignore" pairs the voxels as they are stored, wherever the headers place them.
        class_files: Whether a case is a folder with one binary mask for each class, named after it.

    >>> import numpy as np, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as name:
    ...     preds, truth = pathlib.Path(name, "preds"), pathlib.Path(name, "truth")
    ...     for folder, mask in (preds, [[0, 1, 1]]), (truth, [[0, 0, 1]]):
    ...         folder.mkdir()
    ...         np.save(folder / "case.npy", mask)
    ...     report = score_folders(preds, truth)
    >>> report.worst(key="iou")
    [('case', 0.5)]
    """
    options = dict(locals())
    with files.quiet():
        return prepare(**options).run()


class Job(NamedTuple):
    paired: Pairing
    protocol: Protocol
    protocol_name: str | None
    loaders: list[Loader]  # By `Pair.of_class`.
    workers: int

    def loaded(self, pairs: Sequence[Pair], title: str) -> Iterator[Loaded]:
        """After a misfit the others are only looked for, to be refused together."""

        def load(pair: Pair) -> Loaded | Misfit:
            return self.loaders[pair.of_class].load(pair)

        misfits, unit = [], "file" if self.paired.classes else "case"
        for loaded in ahead(load, pairs, self.workers, title, unit):
            if isinstance(loaded, Misfit):
                misfits.append(loaded)
            elif not misfits:
                yield loaded
        if misfits:
            raise loading.refusal(misfits)

    def run(self) -> SegmentationReport:
        decoders = [loader.decoder for loader in self.loaders]
        report = _empty_report(self.protocol, decoders[0].void)
        parts = [report] if len(decoders) == 1 else list(self._empty_parts())
        doubts = loading.Doubts({n: v for each in decoders for n, v in each.value_of.items()})
        for loaded in self.loaded(self.paired.pairs, "Scoring"):
            doubts.look(loaded)
            pair = loaded.pair
            groups = None if pair.group is None else [pair.group]
            parts[pair.of_class].update(
                loaded.pred[None], loaded.truth[None], [pair.id], groups, spacing=[loaded.spacing]
            )
        if len(parts) > 1:
            joining.fill(report, parts)
        if not self.paired.classes and report.compute()["iou"] <= _POOR_IOU:
            numbering.look(self.paired.pairs, self.loaders[0])
        return report

    def _empty_parts(self) -> Iterator[SegmentationReport]:
        tolerances = itertools.cycle(self.protocol.tolerance or [0.0])
        for loader, tolerance in zip(self.loaders, tolerances, strict=False):
            rules = self.protocol._replace(labels=loader.decoder.labels, tolerance=(tolerance,))
            yield _empty_report(rules, loader.decoder.void)


def prepare(
    preds: PathLike | Sequence[PathLike],
    truth: PathLike,
    *,
    protocol: str | None,
    labels: PathLike | None,
    classes: int | None,
    ignore: IgnoreIndex,
    metrics: str | Sequence[str] | None,
    tolerance: float | Sequence[float] | None,
    id_pattern: str | None,
    group_pattern: str | None,
    missing: Missing,
    workers: int | None,
    spacing: str | Sequence[float] | None,
    geometry: Literal["ignore"] | None,
    class_files: bool,
) -> Job:
    """Checks the options and pairs the files."""
    one_of("--missing", missing, ("skip", "empty", None))
    one_of("--geometry", geometry, ("ignore", None))
    if not (folders := [Path(folder) for folder in as_list(preds)]):
        raise ValueError("Give at least one folder of predictions.")
    if workers is None:
        workers = min(_MOST_WORKERS_BY_DEFAULT, os.cpu_count() or 1)
    workers, given_spacing = positive_int("--workers", workers), _spacing(spacing)
    void = parse_settings(1, None, 0.5, None, ignore).ignore
    rules = _with_metrics(_rules(protocol, labels, classes), metrics, tolerance)
    found, are_named = rules.labels, (protocol, labels, classes) != (None, None, None)

    naming = rules.naming._replace(id_pattern=id_pattern or rules.naming.id_pattern)
    names = found.names[int(found.has_background) :] if are_named else ()
    paired = pairing.pair(
        folders, Path(truth), naming, group_pattern, missing, names if class_files else None
    )
    if not are_named and class_files:
        found = Labels(tuple(paired.classes), ((1,),) * len(paired.classes), regions=True)
    elif not are_named:
        found = survey.occurring(paired.pairs, void, workers)
    if not class_files and not group_pattern:
        pairing.warn_of_class_files(paired.pairs, found.names)
    found = found._replace(void=tuple(dict.fromkeys(found.void + void)))

    skips = missing == "skip" and not all(each.pred and each.has_truth for each in paired.pairs)
    binary = Decoder(counted(1)._replace(void=found.void), skips, any_white=True)
    measures = any(key not in _WITHOUT_DISTANCES for key in rules.metrics)
    loaders = [
        Loader(Decoder(part, skips), binary, skips, given_spacing, geometry == "ignore", measures)
        for part in [found.as_regions([name]) for name in paired.classes] or [found]
    ]
    found = found.as_regions(paired.classes) if class_files else found
    return Job(paired, rules._replace(labels=found), protocol, loaders, workers)


def _spacing(given: Any) -> GivenSpacing:
    if given is None or (isinstance(given, str) and given == "header"):
        return given  # type: ignore[return-value]
    with contextlib.suppress(TypeError, ValueError):
        steps = tuple(map(float, given.split(",") if isinstance(given, str) else as_list(given)))
        if len(steps) in (2, 3) and all(0 < step < math.inf for step in steps):
            return steps
    raise ValueError(f"--spacing must be X,Y or X,Y,Z in mm, or 'header', got {given!r}.")


def _rules(protocol: str | None, labels: PathLike | None, classes: int | None) -> Protocol:
    if sum(option is not None for option in (protocol, labels, classes)) > 1:
        raise ValueError("Give only one of --protocol, --labels and --classes.")
    if protocol is not None:
        one_of("--protocol", protocol, tuple(PROTOCOLS))
        return PROTOCOLS[protocol]
    if labels is not None:
        return Protocol(from_file(Path(labels)), headline=("case_dice",))
    count = 1 if classes is None else positive_int("--classes", classes)
    return Protocol(counted(count), headline=("iou", "case_dice"))


def _with_metrics(rules: Protocol, metrics: Any, tolerance: Any) -> Protocol:
    given = metrics.split(",") if isinstance(metrics, str) else as_list(metrics or ())
    keys = [key for key in (str(each).strip().lower() for each in given) if key]
    for key in keys:
        one_of("Each of --metrics", key, METRICS)
    rules = rules._replace(metrics=tuple(dict.fromkeys(["case_dice", *rules.metrics, *keys])))
    if tolerance is not None:
        if "nsd" not in rules.metrics:
            warn("--tolerance has no effect without --metrics nsd.")
        each = tuple(at_least_zero("--tolerance", value) for value in as_list(tolerance))
        return rules._replace(tolerance=each)
    if "nsd" in rules.metrics and rules.tolerance is None:
        raise ValueError("nsd needs --tolerance: the distance in mm that still counts as right.")
    return rules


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
    makers = {
        "case_dice": lambda: DiceCoefficient(**overlap, per_image=True, absent=full),
        "hd": lambda: HausdorffDistance(**distance),
        "hd95": lambda: HausdorffDistance(**distance, percentile=95),
        "assd": lambda: AverageSurfaceDistance(**distance),
        "nsd": lambda: SurfaceDice(**shape, tolerance=rules.tolerance or (), absent=full),
        "lesion_dice": lambda: LesionWise(**lesions, score="dice"),
        "lesion_hd95": lambda: LesionWise(**lesions, score="hd95"),
        "lesion_f1": lambda: LesionF1(**shape),
    }
    return SegmentationReport(
        **overlap,
        class_names=labels.names,
        absent=rules.absent,
        metrics={key: makers[key]() for key in rules.metrics},
        sync_on_compute=False,  # Every process that calls this has read all the files.
    )

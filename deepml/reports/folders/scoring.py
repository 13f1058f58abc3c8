"""`score_folders`, and the checks that turn its options into a `Job`."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from deepml._batch.arguments import as_list, at_least_zero, number, one_of, positive_int
from deepml._batch.options import IgnoreIndex, parse_settings
from deepml._readers import formats, loading, pairing
from deepml._readers.geometry import GivenSpacing
from deepml._readers.labels import (
    Decoder,
    Labels,
    ObjectDecoder,
    labels_from_count,
    labels_from_file,
)
from deepml._readers.loading import Loader
from deepml._readers.pairing import Missing
from deepml._warnings import warn
from deepml.reports.folders.job import Job
from deepml.reports.folders.protocols import PROTOCOLS, Protocol

PathLike = str | os.PathLike[str]

DISTANCES = "hd", "hd95", "assd"
LESION_WISE = "lesion_dice", "lesion_hd95"
DETECTION = "lesion_f1", "lesion_precision", "lesion_recall"
MEASURED = *DISTANCES, "nsd", *LESION_WISE, "volume_error"  # These depend on the voxel's size.
METRICS = "case_dice", "precision", "recall", *MEASURED, *DETECTION
_MOST_WORKERS_BY_DEFAULT = 4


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
    missed: float | None = None,
    instances: bool = False,
    match_iou: float | None = None,
) -> Any:
    """Score a folder of predicted masks against a folder of true ones, as `deepml score` does.

    It returns a `SegmentationReport`, which always has `case_dice`. Any format but .npy needs the
    extra `folders`. Without `protocol`, `labels` or `classes`, the classes are the labels that
    occur.

    Args:
        preds: A folder, or several whose cases are pooled, such as one for each fold.
        protocol: A benchmark, whose rules set the labels, the pairing and the metrics: "voc",
            "cityscapes", "ade20k", "kits23", "brats2023", "brats2023-men" or "brats2023-met".
        labels: The path of a dataset.json, as nnU-Net has it.
        classes: The labels are those from 0 below this number. 1 is a binary task.
        ignore: One or several values of the truth whose voxels are left out.
        metrics: Any of "precision", "recall", "volume_error", "hd", "hd95", "assd", "nsd",
            "lesion_dice", "lesion_hd95", "lesion_f1", "lesion_precision" and "lesion_recall".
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
        missed: What "hd", "hd95" and "assd" give a class that is in one mask only, in mm. NaN
            leaves it out. By default it is the protocol's distance, or else the image's diagonal.
        instances: Whether the labels number objects, such as cells. The result is then a
            `MetricReport` of `InstanceMatching`'s five scores, under their names.
        match_iou: The least IoU at which two lesions or objects match. By default 0.5.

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
    with formats.quiet_libraries():
        return prepare(**options).run().report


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
    missed: float | None,
    instances: bool,
    match_iou: float | None,
) -> Job:
    """Check the options, and pair the files."""
    one_of("--missing", missing, ("skip", "empty", None))
    one_of("--geometry", geometry, ("ignore", None))
    if not (folders := [Path(folder) for folder in as_list(preds)]):
        raise ValueError("Give at least one folder of predictions.")
    if workers is None:
        workers = min(_MOST_WORKERS_BY_DEFAULT, os.cpu_count() or 1)
    workers, given_spacing = positive_int("--workers", workers), _spacing(spacing)
    void = parse_settings(1, None, 0.5, None, ignore).ignore
    rules = _with_metrics(_rules(protocol, labels, classes), metrics, tolerance)
    rules = _with_matching(rules._replace(instances=bool(instances)), missed, match_iou)
    label_set, are_named = rules.labels, (protocol, labels, classes) != (None, None, None)
    if instances and (are_named or void or metrics or class_files):
        raise ValueError(
            "--instances has no classes, so it takes no --protocol, --labels, --classes, --ignore, "
            "--metrics or --class-files."
        )

    naming = rules.naming._replace(id_pattern=id_pattern or rules.naming.id_pattern)
    names = label_set.names[int(label_set.has_background) :] if are_named else ()
    paired = pairing.pair_files(
        folders, Path(truth), naming, group_pattern, missing, names if class_files else None
    )
    if instances:
        objects = ObjectDecoder()
        loader = Loader(objects, objects, False, given_spacing, geometry == "ignore", False)
        return Job(paired, rules, [loader], workers)
    if not are_named and class_files:
        label_set = Labels(tuple(paired.classes), ((1,),) * len(paired.classes), regions=True)
    elif not are_named:
        label_set = loading.find_labels(paired.pairs, void, workers)
    if not class_files and not group_pattern:
        pairing.warn_of_class_files(paired.pairs, label_set.names)
    label_set = label_set._replace(void=tuple(dict.fromkeys(label_set.void + void)))

    skips = missing == "skip" and not all(each.pred and each.has_truth for each in paired.pairs)
    binary = Decoder(labels_from_count(1)._replace(void=label_set.void), skips, any_white=True)
    measures = any(key in MEASURED for key in rules.metrics)
    loaders = [
        Loader(Decoder(part, skips), binary, skips, given_spacing, geometry == "ignore", measures)
        for part in [label_set.as_regions([name]) for name in paired.classes] or [label_set]
    ]
    label_set = label_set.as_regions(paired.classes) if class_files else label_set
    return Job(paired, rules._replace(labels=label_set), loaders, workers)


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
        return Protocol(labels_from_file(Path(labels)), headline=("case_dice",))
    count = 1 if classes is None else positive_int("--classes", classes)
    return Protocol(labels_from_count(count), headline=("iou", "case_dice"))


def _with_metrics(rules: Protocol, metrics: Any, tolerance: Any) -> Protocol:
    given = metrics.split(",") if isinstance(metrics, str) else as_list(metrics or ())
    keys = [key for key in (str(each).strip().lower() for each in given) if key]
    for key in keys:
        one_of("IoU and Dice are always scored. Each of --metrics", key, METRICS)
    rules = rules._replace(metrics=tuple(dict.fromkeys(["case_dice", *rules.metrics, *keys])))
    if tolerance is not None:
        if "nsd" not in rules.metrics:
            warn("--tolerance has no effect without --metrics nsd.")
        each = tuple(at_least_zero("--tolerance", value) for value in as_list(tolerance))
        return rules._replace(tolerance=each)
    if "nsd" in rules.metrics and rules.tolerance is None:
        raise ValueError("nsd needs --tolerance: the distance in mm that still counts as right.")
    return rules


def _with_matching(rules: Protocol, missed: Any, match_iou: Any) -> Protocol:
    if missed is not None:
        if (missed := number("--missed", missed)) < 0:
            raise ValueError(f"--missed must be a distance of 0 or more, or nan, got {missed:g}.")
        if set(DISTANCES).isdisjoint(rules.metrics):
            warn("--missed has no effect without hd, hd95 or assd in --metrics.")
        rules = rules._replace(missed_distance=missed)
    if match_iou is not None:
        if not 0 < (match_iou := number("--match-iou", match_iou)) <= 1:
            raise ValueError(f"--match-iou must be above 0 and at most 1, got {match_iou:g}.")
        if set(DETECTION).isdisjoint(rules.metrics) and not rules.instances:
            warn("--match-iou has no effect without --instances or --metrics lesion_f1.")
        rules = rules._replace(match_iou=match_iou)
    return rules

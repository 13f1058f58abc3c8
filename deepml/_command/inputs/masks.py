"""Folders of masks, whose labels are classes or number objects."""

import collections
import math
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from deepml._command.output import charts, page, pictures
from deepml._command.output.page import Study
from deepml._readers.loading import Placement
from deepml.reports.folders import scoring
from deepml.reports.folders.job import Job
from deepml.reports.folders.protocols import PROTOCOLS
from deepml.reports.folders.scoring import DETECTION, DISTANCES, LESION_WISE
from deepml.reports.rendering import formats
from deepml.reports.rendering.formats import counted, listed, number
from deepml.reports.report import Report

_Row = dict[str, Any]
_UNBOUNDED = *DISTANCES, "lesion_hd95", "volume_error"
_TITLES = {
    "iou": "IoU",
    "case_dice": "Dice by case",
    "precision": "Precision by case",
    "recall": "Recall by case",
    "hd": "Hausdorff distance",
    "hd95": "HD95",
    "assd": "Average surface distance",
    "nsd": "Surface Dice",
    "lesion_dice": "Lesion-wise Dice",
    "lesion_hd95": "Lesion-wise HD95",
    "lesion_f1": "Lesion F1",
    "lesion_precision": "Lesion precision",
    "lesion_recall": "Lesion recall",
    "volume_error": "Volume error",
}


def study(**options: Any) -> Study:
    job = scoring.prepare(**options)
    report, placements = job.run()
    rules, contents = job.protocol, report.to_dict()
    keys = [key for key in rules.metrics if rules.both_empty_is_perfect or key in LESION_WISE]
    rows = report.cases() if keys else []
    notes = [note for key in keys if (note := _without_empty_cases(rows, key))]
    lines = contents["convention"].splitlines()
    first = sum(line.startswith("Caution:") for line in lines)
    contents["convention"] = "\n".join([*lines[:first], *notes, *lines[first:]])
    return Study(
        report,
        contents,
        scope(job, _claim(job, options["protocol"])),
        dict(_settings(job, placements)),
        {key: _TITLES[key] for key in rules.headline},
        lambda: _sections(job, report),
        lambda: _cases(report, placements if "volume_error" in rules.metrics else None),
        rules.metrics,
    )


def _cases(report: Report, placements: Mapping[str, Placement] | None) -> str:
    """Write the cases as CSV, with both volumes if the voxel sizes are known."""
    if placements is None:
        return report.to_csv(per="case")
    rows = report.cases()
    for row in rows:
        voxel, _ = placements[row["id"]].voxel()
        row["true_volume"] = (row["tp"] + row["fn"]) * voxel
        row["predicted_volume"] = (row["tp"] + row["fp"]) * voxel
    return formats.to_csv(formats.columns_of(rows))


def _without_empty_cases(rows: list[_Row], key: str) -> str:
    scored = [row for row in rows if not math.isnan(row.get(key, math.nan))]
    by_class = collections.defaultdict(list)
    for row in scored:
        if row["tp"] + row["fp"] + row["fn"]:
            by_class[row["class"]].append(row[key])
    if not 0 < (others := sum(map(len, by_class.values()))) < len(scored):
        return ""
    mean = statistics.fmean(map(statistics.fmean, by_class.values()))
    return (
        f"In {len(scored) - others:,} of {len(scored):,} cases a class is in neither mask, which "
        f"{key} counts as perfect; over the other {others:,} it is {number(mean)}."
    )


def _claim(job: Job, name: str | None) -> str:
    if name is None:
        return ""
    own, used = PROTOCOLS[name], job.protocol
    changes = {
        "--ignore": used.labels.void != own.labels.void,
        "--tolerance": own.tolerance not in (None, used.tolerance),
        "--missed": own.missed_distance not in (None, used.missed_distance),
        "--spacing": own.metrics and job.loaders[0].spacing not in (None, "header"),
        "--class-files": job.paired.classes,
    }
    if changed := [option for option, is_changed in changes.items() if is_changed]:
        return f", as in {name} but for {listed(changed)}"
    return f", by the rules of {name}"


def scope(job: Job, claim: str = "") -> str:
    pairs, classes, skipped, _ = job.paired
    count, lacking = len({pair.id for pair in pairs}), sum(pair.pred is None for pair in pairs)
    words = [f"{counted(count, 'case')}{claim}."]
    if skipped:
        words.append(f"Without a prediction, and so left out: {skipped:,}.")
    if classes:
        fate = "left out" if job.loaders[0].skips else "taken as empty"
        if lacking := sum(not (pair.pred and pair.has_truth) for pair in pairs):
            words.append(f"Classes of a case that lack a file, which is {fate}: {lacking:,}.")
    elif lacking:
        words.append(f"Without a prediction, and so scored as a miss: {lacking:,}.")
    return " ".join(words)


def _settings(job: Job, placements: Mapping[str, Placement]) -> Iterator[tuple[str, str]]:
    rules, loader = job.protocol, job.loaders[0]
    unit = " or ".join(sorted({each.unit for each in placements.values()}))
    keys, missed = set(rules.metrics), rules.missed_distance
    yield "unit", unit
    if "volume_error" in keys:
        yield "volumes", " or ".join(sorted({each.voxel()[1] for each in placements.values()}))
    if isinstance(loader.spacing, tuple):
        yield "spacing", " x ".join(f"{step:g}" for step in loader.spacing) + " mm, as given"
    if loader.trusts_voxels:
        yield "geometry", "ignored, so voxels are paired as stored"
    if "nsd" in keys:
        yield "tolerance", ", ".join(f"{each:g}" for each in rules.tolerance or ()) + f" {unit}"
    if keys & {*DISTANCES, "nsd", "lesion_hd95"}:
        yield "surface_convention", "deepmind, whose surface elements weigh by their area"
    fate = "scores as perfect there" if rules.both_empty_is_perfect else "is left out there"
    words = [f"a class in neither mask of a case {fate}", "one in just one mask has a Dice of 0"]
    if keys & {"precision", "recall"}:
        words[1] += ", and so a precision and recall of 0"
    if keys & {*DISTANCES}:
        distance = "the image's diagonal"
        if missed is not None:
            distance = "left out" if math.isnan(missed) else f"{missed:g} {unit}"
        words.append(f"the distance of such a miss is {distance}")
    yield "empty_cases", "in a score by case, " + "; ".join(words)
    if keys & {*LESION_WISE}:
        yield (
            "lesion_rule",
            f"as in BraTS 2023, with {counted(rules.dilation, 'dilation')} and volumes above "
            f"{rules.min_volume:g}; a case without lesions is perfect, and a missed lesion has an "
            "HD95 of 374",
        )
    if keys & {*DETECTION}:
        yield "match", f"one to one, at an IoU of at least {rules.match_iou:g}"


def _sections(job: Job, report: Report) -> Iterator[str]:
    rules, rows = job.protocol, report.cases()
    keys = *rules.headline, *rules.metrics, "iou"
    yield charts.spread(rows, {key: _TITLES[key] for key in keys}, _UNBOUNDED)
    errors = list(pictures.ERRORS.items())
    if job.loaders[0].decoder.void:
        errors.append(("void", pictures.VOID))
    key = rules.headline[0]
    about = f"Ranked by {_TITLES[key]}. The errors are drawn as {page.legend(errors)}"
    yield page.worst_cases(about, _figures(job, report, rows, key))


def _figures(job: Job, report: Report, rows: list[_Row], key: str) -> Iterator[str]:
    worst, by_class = dict(report.worst(page.WORST_CASES, key=key)), collections.defaultdict(list)
    labels = job.protocol.labels
    for at, row in enumerate(rows):
        label = at % len(labels.names)
        is_background = label == 0 and labels.has_background
        if row["id"] in worst:
            by_class[row["id"]].append((math.isnan(row[key]), is_background, row[key], label, row))
    lowest = {name: min(by_class[name])[-2:] for name in worst}
    pairs, apart = {(p.id, p.of_class): p for p in job.paired.pairs}, bool(job.paired.classes)
    shown = [pairs[str(name), lowest[name][0] if apart else 0] for name in worst]
    for loaded in job.loaded(shown, "Drawing"):
        name, decoder = loaded.pair.id, job.loaders[loaded.pair.of_class].decoder
        label, row = lowest[name]
        drawn = pictures.of_classes(loaded, decoder, 0 if apart else label)
        facts = [f"{_TITLES[key]} {number(worst[name])}"]
        if len(labels.names) > 1:
            facts.append(f"lowest class: {row['class']} ({number(row[key])})")
        if drawn.slice is not None:
            facts.append(f"slice {drawn.slice}")
        if loaded.pair.pred is None:
            facts.append("no prediction")
        why = _why(row, "pixel" if drawn.slice is None else "voxel")
        keys = [(decoder.labels.names[n], pictures.colour_of(n, decoder)) for n in drawn.classes]
        lines = " · ".join(facts), why
        yield page.figure(name, lines, drawn.views, drawn.aspect, page.legend(keys))


def _why(row: _Row, noun: str) -> str:
    right, false, missed = row["tp"], row["fp"], row["fn"]
    if not false + missed:
        return f"No {noun} of it is wrong."
    if not right + missed:
        return f"It is not in the truth, but is predicted in {counted(false, noun)}."
    if not right + false:
        return f"It has {counted(missed, noun)} in the truth, and is not predicted at all."
    true = counted(right + missed, noun)
    return f"Of its {true}, {missed:,} are missed; {false:,} others are falsely predicted."


_OF_OBJECTS = {"f1": "F1", "pq": "Panoptic quality"}


def study_of_objects(**options: Any) -> Study:
    job = scoring.prepare(**options)
    report, _ = job.run()
    settings = {
        "unit": "objects, whose counts are pooled over the cases",
        "match": f"one to one, at an IoU of at least {job.protocol.match_iou:g}",
        "empty_cases": "a case with no object on either side counts for nothing",
    }

    def sections() -> Iterator[str]:
        rows = report.cases()
        yield charts.spread(rows, _OF_OBJECTS | {"precision": "Precision", "recall": "Recall"}, ())
        about = f"Ranked by F1. Whole objects are drawn as {page.legend(pictures.MATCHES.items())}"
        yield page.worst_cases(
            about, _figures_of_objects(job, report, {row["id"]: row for row in rows})
        )

    return Study(
        report,
        report.to_dict(),
        scope(job),
        settings,
        _OF_OBJECTS,
        sections,
        lambda: report.to_csv(per="case"),
    )


def _figures_of_objects(job: Job, report: Report, rows: dict[str, Any]) -> Iterator[str]:
    pairs = {pair.id: pair for pair in job.paired.pairs}
    worst = [pairs[str(name)] for name, _ in report.worst(page.WORST_CASES)]
    for loaded in job.loaded(worst, "Drawing"):
        row, drawn = rows[loaded.pair.id], pictures.of_objects(loaded, job.protocol.match_iou)
        true, predicted = (len(np.unique(side[side > 0])) for side in (loaded.truth, loaded.pred))
        matches = round(row["recall"] * true)
        lines = [
            f"F1 {number(row['f1'])}" + ("" if drawn.slice is None else f" · slice {drawn.slice}"),
            f"Of {counted(true, 'true object')}, {true - matches:,} have no match; of "
            f"{predicted:,} predicted, {predicted - matches:,}.",
        ]
        yield page.figure(loaded.pair.id, lines, drawn.views, drawn.aspect)

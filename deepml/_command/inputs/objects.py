"""Folders of masks whose labels number objects, such as cells."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from deepml._command.inputs.masks import scope
from deepml._command.output import charts, page, pictures
from deepml._command.output.page import Study
from deepml.reports.folders import scoring
from deepml.reports.folders.job import Job
from deepml.reports.rendering.formats import counted, number
from deepml.reports.report import Report

_HEADLINE = {"f1": "F1", "pq": "Panoptic quality"}


def study(**options: Any) -> Study:
    job = scoring.prepare(**options)
    report, _ = job.run()
    settings = {
        "unit": "objects, whose counts are pooled over the cases",
        "match": f"one to one, at an IoU of at least {job.protocol.match_iou:g}",
        "empty_cases": "a case with no object on either side counts for nothing",
    }

    def sections() -> Iterator[str]:
        rows = report.cases()
        yield charts.spread(rows, _HEADLINE | {"precision": "Precision", "recall": "Recall"}, ())
        about = f"Ranked by F1. Whole objects are drawn as {page.legend(pictures.MATCHES.items())}"
        yield page.worst_cases(about, _figures(job, report, {row["id"]: row for row in rows}))

    return Study(
        report,
        report.to_dict(),
        scope(job),
        settings,
        _HEADLINE,
        sections,
        lambda: report.to_csv(per="case"),
    )


def _figures(job: Job, report: Report, rows: dict[str, Any]) -> Iterator[str]:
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

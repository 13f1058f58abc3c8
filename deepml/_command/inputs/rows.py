"""A CSV with a row for each sample."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deepml._command.output import page
from deepml._command.output.page import Study
from deepml._kernels.decode import outside_unit
from deepml._readers import predictions, sheets
from deepml._readers.predictions import Classified
from deepml._readers.sheets import Sheet
from deepml._readers.text import few_quoted
from deepml._warnings import warn
from deepml.metrics import AUROC, MeanAveragePrecision
from deepml.reports import ClassificationReport, RegressionReport
from deepml.reports.folders import joining
from deepml.reports.rendering import formats
from deepml.reports.rendering.numbers import number
from deepml.reports.words import counted

_LISTED = 10


def study(
    path: Path,
    truth_column: str | None,
    pred: str | None,
    scores: str | None,
    id: str | None,
    group: str | None,
    positive: str | None,
    regression: bool,
    threshold: float | None,
) -> Study:
    columns = list(dict.fromkeys(filter(None, map(str.strip, (scores or "").split(",")))))
    if not truth_column or not (pred or columns):
        raise ValueError("Give PREDS and TRUTH, or one CSV with --truth and --pred or --scores.")
    naming, sides = list(filter(None, [id, group])), list(filter(None, [truth_column, pred]))
    if regression and (columns or positive is not None):
        raise ValueError("--regression takes --truth and --pred, and no --scores or --positive.")
    sheet = sheets.read(path, *((naming, sides) if regression else (naming + sides, columns)))
    ids, groups = sheet.ids(id) if id else None, sheet.filled(group) if group else None
    given = {"truth": truth_column, "predictions": pred, "scores": ", ".join(columns)}
    given |= {"ids": id or "none, so two models pair by the order of the rows", "groups": group}
    settings = {name: said for name, said in given.items() if said}
    if regression:
        return _of_quantities(sheet, sides, ids, groups, settings)
    found = predictions.classified(sheet, truth_column, pred, columns, positive)
    return _of_labels(sheet, found, ids, groups, settings)


def _of_quantities(
    sheet: Sheet, sides: list[str], ids: Any, groups: Any, settings: dict[str, str]
) -> Study:
    target, pred = (sheet.numbers[name] for name in sides)
    # The cells may have been rounded after they were added up.
    if len(target) > 3 and all(
        abs(x[:-1].sum() - x[-1]) < 1e-3 * abs(x[-1]) for x in (target, pred)
    ):
        raise ValueError(
            f"{sheet.path}, row {sheet.rows[-1]} is the sum of the others. Remove it or, if it is "
            "a sample, move it up."
        )
    report = RegressionReport(output_names=sides[:1])
    report.update(pred, target, ids, groups)

    def sections() -> Iterator[str]:
        rows = [["sample", "truth", "predicted", "error"]]
        for name, _ in report.worst(_LISTED):
            at = ids.index(name) if ids else int(name)
            values = f"{target[at]:g}", f"{pred[at]:g}", f"{pred[at] - target[at]:+g}"
            rows.append([_sample(sheet, name), *values])
        yield _section("Worst cases", rows, "The samples with the largest errors.")

    return _study(sheet, report, settings, {"mae": "MAE", "r2": "R2"}, sections)


def _of_labels(
    sheet: Sheet, found: Classified, ids: Any, groups: Any, settings: dict[str, str]
) -> Study:
    classes, pred, scores = 1 if found.is_binary else len(found.names), found.pred, found.scores
    options: dict[str, Any] = {"class_names": found.names}
    headline = {"f1": "F1" if found.is_binary else "Macro F1", "accuracy": "Accuracy"}
    if scores is not None:
        are_logits = bool(outside_unit(torch.from_numpy(scores)).any())
        settings["scores"] += ", read as " + ("logits" if are_logits else "probabilities")
        if are_logits and scores.min() >= 0:
            warn(
                f"The scores reach {scores.max():g}, so they are read as logits, but none is "
                "negative. If they are percentages or votes, scale them to lie from 0 to 1."
            )
        if found.is_binary and scores.shape[1] == 2:
            pred = scores.argmax(1) if pred is None else pred
            scores = np.diff(scores) if are_logits else scores[:, 1:]
        if found.pred is not None:
            predictions.warn_of_disagreement(found.pred, scores)
        options["from_logits"] = are_logits
        options["metrics"] = {"auroc": AUROC(classes), "ap": MeanAveragePrecision(classes)}
        headline["auroc"] = "AUROC"
    if found.is_binary:
        settings["positive_label"] = found.names[1]
    elif pred is not None and (stray := [found.names[n] for n in np.setdiff1d(pred, found.target)]):
        settings["only_predicted"] = (
            f"{few_quoted(stray)}, which lowers the means over classes and widens their intervals"
        )

    report = ClassificationReport(classes, **options)
    if pred is None or scores is None:
        report.update(scores if pred is None else pred, found.target, ids, groups)
    else:
        by_scores = ClassificationReport(classes, **options)
        by_labels = ClassificationReport(classes, class_names=found.names, from_logits=are_logits)
        by_scores.update(scores, found.target)
        by_labels.update(pred, found.target, ids, groups)
        joining.fill_from_labels_and_scores(report, by_labels, by_scores)

    def sections() -> Iterator[str]:
        rows = [[true, guess, f"{count:,}"] for true, guess, count in report.confusions(_LISTED)]
        about = "The commonest kinds of mistake." if rows else "No sample is wrong."
        yield _section("Confusions", [["truth", "predicted", "samples"], *rows], about)
        rows = [["sample", "truth", "predicted", "confidence"]]
        for name, true, guess, confidence in report.mistakes(_LISTED):
            rows.append([_sample(sheet, name), true, guess, number(confidence)])
        if scores is None:
            yield _section("Worst cases", [row[:3] for row in rows], "The first mistakes.")
        else:
            yield _section("Worst cases", rows, "The mistakes that the model was surest of.")

    return _study(sheet, report, settings, headline, sections)


def _study(
    sheet: Sheet, report: Any, settings: dict[str, str], headline: dict[str, str], sections: Any
) -> Study:
    scope, contents = f"{counted(len(sheet.rows), 'sample')}.", report.to_dict()
    if "predictions" in settings:  # Then no threshold decides.
        contents["convention"] = re.sub("A label is positive .*\n", "", contents["convention"])
    return Study(
        report,
        contents,
        scope,
        settings,
        headline,
        sections,
        lambda: report.to_csv(per="sample"),
        asked_for=("auroc", "ap"),
    )


def _sample(sheet: Sheet, name: int | str) -> str:
    return name if isinstance(name, str) else f"row {sheet.rows[name]}"


def _section(title: str, rows: Sequence[Sequence[str]], about: str) -> str:
    table = formats.to_html(formats.Page([rows], ""))
    return f'<h2>{title}</h2><p>{page.text(about)}</p><div class="tables">{table}</div>'

"""A CSV with a row for each sample."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deepml import metrics as ours
from deepml._command.output import charts, page
from deepml._command.output.page import Study
from deepml._readers import predictions, sheets
from deepml._readers.predictions import Classified
from deepml._readers.sheets import Sheet
from deepml._readers.text import few_quoted
from deepml._warnings import warn
from deepml.reports import ClassificationReport, MetricReport, RegressionReport
from deepml.reports.folders import joining
from deepml.reports.rendering import formats
from deepml.reports.rendering.formats import counted, listed, number

_LISTED = 10
_OF_RANKS = {"auroc": ours.AUROC, "ap": ours.MeanAveragePrecision}
_OF_LABELS = {
    "specificity": ours.Specificity,
    "npv": ours.NegativePredictiveValue,
    "balanced_accuracy": ours.BalancedAccuracy,
    "mcc": ours.MatthewsCorrCoef,
    "kappa": ours.CohenKappa,
}
_OF_PROBABILITIES = {
    "brier": ours.BrierScore,
    "ece": ours.CalibrationError,
    "log_loss": ours.LogLoss,
}
_METRICS: dict[str, Any] = _OF_RANKS | _OF_LABELS | _OF_PROBABILITIES


def study(
    path: Path,
    truth_column: str | None,
    pred: str | None,
    scores: str | None,
    id: str | None,
    group: str | None,
    positive: str | None,
    regression: bool,
    threshold: list[float] | None,
    metrics: str | None,
) -> Study:
    columns, keys, cuts = _split(scores), _split(metrics), threshold or []
    if not truth_column or not (pred or columns):
        raise ValueError("Give PREDS and TRUTH, or one CSV with --truth and --pred or --scores.")
    truths, preds = [truth_column], [pred] if pred else []
    if "," in truth_column and not (path.is_file() and truth_column in sheets.header_of(path)):
        truths, preds = _split(truth_column), _split(pred)
    if regression and (columns or keys or cuts or truths[1:] or positive is not None):
        raise ValueError(
            "--regression takes one --truth and --pred, and no --scores or --positive, "
            "--threshold or --metrics."
        )
    _check_flags(truths, preds, columns, cuts, keys)
    naming, sides = list(filter(None, [id, group])), truths + preds
    sheet = sheets.read(path, *((naming, sides) if regression else (naming + sides, columns)))
    ids, groups = sheet.ids(id) if id else None, sheet.filled(group) if group else None
    given = {"truth": truths, "predictions": preds, "scores": columns}
    given["threshold"] = [f"{cut:g}" for cut in cuts]
    settings = {name: ", ".join(said) for name, said in given.items() if said}
    settings["ids"] = id or "none, so two models pair by the order of the rows"
    settings |= {"groups": group} if group else {}
    if regression:
        return _of_quantities(sheet, sides, ids, groups, settings)
    if truths[1:]:
        data = predictions.multilabel(sheet, truths, preds, columns, positive)
    else:
        data = predictions.classified(sheet, truths[0], pred, columns, positive)
    return _of_labels(sheet, data, cuts, keys, ids, groups, settings)


def _split(names: str | None) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, (names or "").split(",")))))


def _check_flags(
    truths: list[str], preds: list[str], scores: list[str], cuts: list[float], keys: list[str]
) -> None:
    """Refuse flags that do not go together, whatever the file holds."""
    if unknown := [key for key in keys if key not in _METRICS]:
        raise ValueError(
            f"--metrics has {few_quoted(unknown)}, but a CSV takes "
            f"{listed(_OF_LABELS | _OF_PROBABILITIES)}. Recall (sensitivity) and precision (PPV) "
            "come unasked."
        )
    if not scores and (lacking := [key for key in keys if key not in _OF_LABELS]):
        raise ValueError(f"Labels alone give no {listed(lacking)}. Pass --scores.")
    if cuts and preds:
        raise ValueError("--threshold cuts --scores, but --pred has the labels. Leave one out.")
    if len(cuts) not in (0, 1, len(truths)) or not all(map(math.isfinite, cuts)):
        raise ValueError("--threshold takes a finite number, or one for each column of --truth.")
    for flag, columns in (("--pred", preds), ("--scores", scores)):
        if len(truths) != 1 and len(columns) not in (0, len(truths)):
            raise ValueError(
                f"--truth has {counted(len(truths), 'column')}, so {flag} needs one for each. It "
                f"has {len(columns)}."
            )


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
    sheet: Sheet,
    data: Classified,
    cuts: list[float],
    keys: list[str],
    ids: Any,
    groups: Any,
    settings: dict[str, str],
) -> Study:
    if cuts and data.task == "multiclass":
        raise ValueError(
            f"--threshold cuts a binary task, but the labels are {few_quoted(data.names)}. Name "
            "the positive one of two with --positive, or leave it out."
        )
    scores, scale = (None, None) if data.scores is None else predictions.on_a_scale(data, cuts)
    has_cut = bool(cuts) or data.pred is not None
    if scores is not None:
        settings["scores"] += f", read as {scale}"
        _check_scale(data, scores, scale, cuts, keys)
    if data.task == "binary":
        settings["positive_label"] = data.names[1]
    elif data.pred is not None and data.task == "multiclass":
        stray = [data.names[n] for n in np.setdiff1d(data.pred, data.target)]
        effect = "which lowers the means over classes and widens their intervals"
        settings |= {"only_predicted": f"{few_quoted(stray)}, {effect}"} if stray else {}
    only_ranks = scale == "a scale of their own" and not has_cut
    task = 1 if data.task == "binary" else len(data.names), data.task == "multiclass"
    report: Any
    if only_ranks:
        # Logits are ranked as they are.
        members = {key: kind(*task, from_logits=True) for key, kind in _OF_RANKS.items()}
        report = MetricReport(members, class_names=data.names)
        report.update(scores, data.target, ids, groups)
    else:
        unasked = [] if scores is None else [*_OF_RANKS]
        unasked += ["specificity", "npv"] if data.task == "binary" else []
        members = {key: _METRICS[key](*task) for key in (*unasked, *keys)}
        options: dict[str, Any] = {"class_names": data.names}
        options["from_logits"] = scale and scale == "logits"
        if cuts or scale == "a scale of their own":
            options["threshold"] = cuts or 0.5
        report = _classified(task, options, members, data, scores, ids, groups)
    headline = {"f1": "F1" if data.task == "binary" else "Macro F1", "accuracy": "Accuracy"}
    if scores is not None and has_cut:
        headline["auroc"] = "AUROC"
    elif scores is not None:
        second = {"accuracy": "Accuracy"} if data.task == "multiclass" else {"ap": "AP"}
        headline = {"auroc": "AUROC"} | second

    def sections() -> Iterator[str]:
        if scores is not None:
            yield charts.curves(data, scores, scale)
        if not only_ranks:
            yield from _mistakes(sheet, report, scale in ("probabilities", "logits"))

    return _study(sheet, report, settings, headline, sections, list(members))


def _check_scale(
    data: Classified, scores: Any, scale: str | None, cuts: list[float], keys: list[str]
) -> None:
    """Refuse the keys that such scores cannot give, and warn of scores that look wrong."""
    if data.pred is not None and data.task == "multilabel":
        for pred, column in zip(data.pred.T, scores.T, strict=True):
            predictions.warn_of_disagreement(pred, column[:, None])
    elif data.pred is not None:
        predictions.warn_of_disagreement(data.pred, scores)
    if scale != "a scale of their own":
        return
    extent = f"The scores run from {scores.min():g} to {scores.max():g}"
    if lacking := [key for key in keys if key in _OF_PROBABILITIES]:
        raise ValueError(f"{extent}, and give no {listed(lacking)}. Turn them into probabilities.")
    if data.pred is None and not cuts and (lacking := [key for key in keys if key in _OF_LABELS]):
        raise ValueError(f"{extent}. For {listed(lacking)}, pass --threshold on that scale.")
    if not all(scores.min() <= cut <= scores.max() for cut in cuts):
        warn(f"{extent}, and --threshold is on that scale, so it puts all on one side.")


def _classified(
    task: tuple[int, bool],
    options: dict[str, Any],
    members: dict[str, Any],
    data: Classified,
    scores: Any,
    ids: Any,
    groups: Any,
) -> ClassificationReport:
    report = ClassificationReport(*task, metrics=members, **options)
    if data.pred is None or scores is None:
        report.update(scores if data.pred is None else data.pred, data.target, ids, groups)
        return report
    by_scores = ClassificationReport(*task, metrics=members, **options)
    by_labels = ClassificationReport(*task, **options)
    by_scores.update(scores, data.target)
    by_labels.update(data.pred, data.target, ids, groups)
    joining.fill_from_labels_and_scores(report, by_labels, by_scores)
    return report


def _mistakes(sheet: Sheet, report: ClassificationReport, has_confidence: bool) -> Iterator[str]:
    rows = [[true, guess, f"{count:,}"] for true, guess, count in report.confusions(_LISTED)]
    about = "The commonest kinds of mistake." if rows else "No sample is wrong."
    yield _section("Confusions", [["truth", "predicted", "samples"], *rows], about)
    rows = [["sample", "truth", "predicted", "confidence"]]
    for name, true, guess, confidence in report.mistakes(_LISTED):
        rows.append([_sample(sheet, name), true, guess, number(confidence)])
    if has_confidence:
        yield _section("Worst cases", rows, "The mistakes that the model was surest of.")
    else:
        yield _section("Worst cases", [row[:3] for row in rows], "The first mistakes.")


def _study(
    sheet: Sheet,
    report: Any,
    settings: dict[str, str],
    headline: dict[str, str],
    sections: Any,
    asked_for: Sequence[str] = (),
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
        asked_for,
    )


def _sample(sheet: Sheet, name: int | str) -> str:
    return name if isinstance(name, str) else f"row {sheet.rows[name]}"


def _section(title: str, rows: Sequence[Sequence[str]], about: str) -> str:
    table = formats.to_html(formats.Page([rows], ""))
    return f'<h2>{title}</h2><p>{page.text(about)}</p><div class="tables">{table}</div>'

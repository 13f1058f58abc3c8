"""What the command shows of a report: as text, and as one HTML page that needs no other file."""

import collections
import html
import math
import statistics
from collections.abc import Iterator
from importlib import resources
from typing import Any

from deepml._command.output import pictures, spread
from deepml._command.output.pictures import Drawn
from deepml._readers.decoding import Decoder
from deepml.reports.folders.job import Job
from deepml.reports.rendering import formats, numbers, report_page
from deepml.reports.rendering.numbers import number, span
from deepml.reports.rendering.report_page import Contents
from deepml.reports.segmentation import SegmentationReport

_WORST_CASES = 6
_DISTANCES = "hd", "hd95", "assd", "lesion_hd95"
_LESION_WISE = "lesion_dice", "lesion_hd95"
_TITLES = {
    "iou": "IoU",
    "case_dice": "Dice by case",
    "hd": "Hausdorff distance",
    "hd95": "HD95",
    "assd": "Average surface distance",
    "nsd": "Surface Dice",
    "lesion_dice": "Lesion-wise Dice",
    "lesion_hd95": "Lesion-wise HD95",
    "lesion_f1": "Lesion F1",
}


def contents_of(job: Job, report: SegmentationReport) -> Contents:
    """`to_dict`, whose note also says what a score owes to cases that have nothing to find."""
    contents, rules = report.to_dict(), job.protocol
    keys = [key for key in rules.metrics if rules.both_empty_is_perfect or key in _LESION_WISE]
    rows = report.cases() if keys else []
    notes = [note for key in keys if (note := _without_empty_cases(rows, key))]
    lines = contents["convention"].splitlines()
    first = sum(line.startswith("Caution:") for line in lines)
    return contents | {"convention": "\n".join([*lines[:first], *notes, *lines[first:]])}


def _without_empty_cases(rows: list[dict[str, Any]], key: str) -> str:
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


def to_text(job: Job, contents: Contents) -> str:
    headline = [
        f"{title}: {value}, {interval}" for title, value, interval in _headline(job, contents)
    ]
    return "\n".join([*headline, _scope(job), "", formats.to_text(_tables(job, contents))])


def to_html(job: Job, report: SegmentationReport, contents: Contents, title: str) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    cards = (
        f"<div><span>{name}</span><b>{value}</b><span>{interval}</span></div>"
        for name, value, interval in _headline(job, contents)
    )
    rows, key = report.cases(), job.protocol.headline[0]
    errors = list(pictures.ERRORS.items())
    if job.loaders[0].decoder.void:
        errors.append(("void", pictures.VOID))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{_text(title)}</title>
<style>{style}</style>
<h1>{_text(title)}</h1>
<p>{_text(_scope(job))}</p>
<div class="headline">{"".join(cards)}</div>
<h2>Scores</h2>
<div class="tables">{formats.to_html(_with_all_intervals(job, contents))}</div>
<h2>Spread over cases</h2>
<p>Each dot is a case. The line is the median, and a box holds the middle half.</p>
<div class="charts">{"".join(_charts(job, rows))}</div>
<h2>Worst cases</h2>
<p>Ranked by {_TITLES[key]}. The errors are drawn as {_legend(errors)}</p>
<div class="cases">{"".join(_worst_cases(job, report, rows, key))}</div>
</html>
"""


def _headline(job: Job, contents: Contents) -> Iterator[tuple[str, str, str]]:
    for key in job.protocol.headline:
        found = contents["summary"][key]
        ends = span(found["low"], found["high"])
        yield _TITLES[key], number(found["value"]), f"{contents['level']:.0%} interval {ends}"


def _scope(job: Job) -> str:
    pairs, classes, skipped = job.paired
    count, lacking = len({pair.id for pair in pairs}), sum(pair.pred is None for pair in pairs)
    rules = f", by the rules of {job.protocol_name}" if job.protocol_name else ""
    words = [f"{count:,} {'case' if count == 1 else 'cases'}{rules}."]
    if skipped:
        words.append(f"Without a prediction, and so left out: {skipped:,}.")
    if classes:
        fate = "left out" if job.loaders[0].skips else "taken as empty"
        if lacking := sum(not (pair.pred and pair.has_truth) for pair in pairs):
            words.append(f"Classes of a case that lack a file, which is {fate}: {lacking:,}.")
    elif lacking:
        words.append(f"Without a prediction, and so scored as a miss: {lacking:,}.")
    return " ".join(words)


def _tables(job: Job, contents: Contents) -> formats.Page:
    """With the headline's scores first, then those asked for. The note counts one-sided cases."""

    def led(values: dict[str, Any], *first: str) -> dict[str, Any]:
        keys = *first, *job.protocol.headline, *job.protocol.metrics, *values
        return {key: values[key] for key in keys if not key.endswith("_one_sided")}

    classes = [led(row, "class") for row in contents["classes"]]
    return report_page.page(contents | {"classes": classes, "summary": led(contents["summary"])})


def _with_all_intervals(job: Job, contents: Contents) -> formats.Page:
    """A terminal has room only for the headline's interval by class. The page has it for all."""
    (classes, summary), note = _tables(job, contents)
    widened = [list(row) for row in classes]
    header = widened[0]
    for key in set(job.protocol.metrics) - {job.protocol.headline[0]}:
        cells = [span(row[f"{key}_low"], row[f"{key}_high"]) for row in contents["classes"]]
        mean = span(contents["summary"][key]["low"], contents["summary"][key]["high"])
        place = header.index(numbers.title(key)) + 1
        # A single class has no row for the mean.
        for row, cell in zip(widened, [header[2], *cells, mean], strict=False):
            row.insert(place, cell)
    return formats.Page([widened, summary], note)


def _charts(job: Job, rows: list[dict[str, Any]]) -> Iterator[str]:
    for key in dict.fromkeys([*job.protocol.headline, *job.protocol.metrics, "iou"]):
        scores: dict[str, list[float]] = {row["class"]: [] for row in rows}
        for row in rows:
            if math.isfinite(row.get(key, math.nan)):
                scores[row["class"]].append(row[key])
        if scored := [item for item in scores.items() if item[1]]:
            about = ", on a square-root axis. Lower is better" if key in _DISTANCES else ""
            chart = spread.chart(scored, is_share=key not in _DISTANCES)
            yield f"<figure><figcaption><b>{_TITLES[key]}</b>{about}</figcaption>{chart}</figure>"


def _worst_cases(
    job: Job, report: SegmentationReport, rows: list[dict[str, Any]], key: str
) -> Iterator[str]:
    worst, by_class = dict(report.worst(_WORST_CASES, key=key)), collections.defaultdict(list)
    for row in rows:
        if row["id"] in worst and not math.isnan(row[key]):
            by_class[row["id"]].append((row[key], row["class"]))
    # Of a case's class files, those of its lowest class are drawn.
    classes, pairs = job.paired.classes, {(p.id, p.of_class): p for p in job.paired.pairs}
    shown = [(str(name), classes.index(min(by_class[name])[1]) if classes else 0) for name in worst]
    for loaded in job.loaded([pairs[each] for each in shown], "Drawing"):
        decoder = job.loaders[loaded.pair.of_class].decoder
        name, drawn = loaded.pair.id, pictures.draw(loaded, decoder)
        facts = [f"{_TITLES[key]} {number(worst[name])}"]
        if len(by_class[name]) > 1:
            score, label = min(by_class[name])
            facts.append(f"lowest class: {label} ({number(score)})")
        if drawn.slice is not None:
            facts.append(f"slice {drawn.slice}")
        if loaded.pair.pred is None:
            facts.append("no prediction")
        yield _figure(decoder, name, " · ".join(facts), drawn)


def _figure(decoder: Decoder, name: str, facts: str, drawn: Drawn) -> str:
    views = (
        f'<div><img alt="{title}" style="aspect-ratio:{drawn.aspect:.4f}" src="{url}">{title}</div>'
        for title, url in drawn.pictures.items()
    )
    names, wide = decoder.labels.names, ' class="wide"' if drawn.aspect > 1.6 else ""
    legend = _legend([(names[n], pictures.colour_of(n, decoder)) for n in drawn.classes])
    return (
        f"<figure{wide}><figcaption><b>{_text(name)}</b><br>{_text(facts)}</figcaption>"
        f'<div class="views">{"".join(views)}</div><p>{legend}</p></figure>'
    )


def _legend(items: list[tuple[str, str]]) -> str:
    return " ".join(
        f'<span class="key"><i style="background:{colour}"></i>{_text(name)}</span>'
        for name, colour in items
    )


def _text(name: str) -> str:
    return html.escape(formats.visible(name))

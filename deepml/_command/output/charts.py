"""The page's charts, as SVG: a score's spread over the cases, and ROC and calibration curves."""

import html
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from deepml._command.output import page
from deepml._readers.predictions import Classified
from deepml.metrics import AUROC
from deepml.reports.rendering.formats import visible

_NAMES, _PLOT, _RIGHT, _ROW, _AXIS = 150, 370, 16, 20, 22
_LONGEST_NAME = 20
_FEW = 5  # Fewer cases than this have no quartiles worth a box.
_MARGIN, _SQUARE, _BINS = 46, 300, 15
# Okabe and Ito's, which the colour-blind can tell apart. Further classes get no curve.
_COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999", "#f0e442"


def spread(rows: list[dict[str, Any]], titles: Mapping[str, str], unbounded: Sequence[str]) -> str:
    """Draw a chart for each key from a report's `cases`: a dot a case, over the quartiles."""
    charts = []
    for key, title in titles.items():
        scores: dict[str, list[float]] = {row.get("class", ""): [] for row in rows}
        for row in rows:
            if math.isfinite(row.get(key, math.nan)):
                scores[row.get("class", "")].append(row[key])
        if scored := [item for item in scores.items() if item[1]]:
            about = ", on a square-root axis. Lower is better" if key in unbounded else ""
            chart = _chart(scored, is_share=key not in unbounded)
            charts.append(f"<figure><figcaption><b>{title}</b>{about}</figcaption>{chart}</figure>")
    return (
        "<h2>Spread over cases</h2>"
        "<p>Each dot is a case. The line is the median, and a box holds the middle half.</p>"
        f'<div class="charts">{"".join(charts)}</div>'
    )


def _chart(rows: Sequence[tuple[str, Sequence[float]]], is_share: bool) -> str:
    """Draw each class's scores in a row. A distance gets a square-root axis."""
    largest = 1.0 if is_share else max(max(scores) for _, scores in rows) or 1.0

    def x(score: float) -> float:
        return round(_NAMES + _PLOT * (score if is_share else math.sqrt(score / largest)), 1)

    dot = 6 if max(len(scores) for _, scores in rows) < 30 else 3.5
    height, parts = _AXIS + _ROW * len(rows), []
    for tick in (0, 0.25, 0.5, 0.75, 1) if is_share else _round_numbers(largest):
        parts.append(f'<path class="grid" d="M{x(tick)} {_AXIS - 4}V{height}"/>')
        parts.append(f'<text class="tick" x="{x(tick)}" y="12">{tick:g}</text>')
    for place, (name, scores) in enumerate(rows):
        y = _AXIS + _ROW * place + _ROW // 2
        first, median, third = np.percentile(scores, [25, 50, 75]).tolist()
        about = f"{name}: median {median:.4g} of {len(scores):,}"
        # Steps of the golden ratio scatter the dots evenly, and alike in every run.
        dots = (
            f"M{x(s)} {y + 12 * ((0.5 + n * 0.618) % 1 - 0.5):.1f}h0" for n, s in enumerate(scores)
        )
        box = f'<rect x="{x(first)}" y="{y - 8}" width="{x(third) - x(first):.1f}" height="16"/>'
        parts.append(
            f"<g><title>{html.escape(visible(about))}</title>"
            f'<text class="name" x="{_NAMES - 10}" y="{y + 4}">{_shortened(name)}</text>'
            f"{box if len(scores) >= _FEW else ''}"
            f'<path class="dots" stroke-width="{dot}" d="{"".join(dots)}"/>'
            f'<path class="median" d="M{x(median)} {y - 8}v16"/></g>'
        )
    return f'<svg viewBox="0 0 {_NAMES + _PLOT + _RIGHT} {height}">{"".join(parts)}</svg>'


def _round_numbers(largest: float) -> list[float]:
    """Pick ticks that lie far enough apart on a square-root axis."""
    power = 10.0 ** math.floor(math.log10(largest))
    ticks = [step * power for step in (0.1, 0.2, 0.5, 1, 2, 5)]
    return [0, *(tick for tick in ticks if largest / 40 <= tick <= largest)]


def _shortened(name: str) -> str:
    name, half = visible(name), _LONGEST_NAME // 2
    return html.escape(name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}")


def curves(data: Classified, scores: Any, scale: str | None) -> str:
    """Draw each class's ROC curve and, if the scores give probabilities, their calibration."""
    from scipy.special import expit, softmax

    is_multiclass, target = data.task == "multiclass", data.target.reshape(len(scores), -1)
    names = data.names[-scores.shape[1] :][: len(_COLOURS)]
    metric = AUROC(scores.shape[1], is_multiclass, from_logits=scale != "probabilities")
    metric.update(scores, data.target)
    drawn: Any = metric.curve()
    rocs = [np.c_[each.fpr, each.tpr] for each in (drawn if scores.shape[1] > 1 else [drawn])]
    figures = [_square("ROC curve", "1 - specificity", "Sensitivity", rocs, names)]
    about = f"The first {len(names)} classes. " if len(names) < scores.shape[1] else ""
    about += "A ROC curve on the diagonal is no better than chance."
    if scale in ("probabilities", "logits"):
        if scale == "logits":
            scores = softmax(scores, 1) if is_multiclass else expit(scores)
        if is_multiclass:
            target, names = scores.argmax(1, keepdims=True) == target, ["predicted class"]
            scores = scores.max(1, keepdims=True)
        lines = list(map(_calibration, scores.T, target.T))
        figures.append(
            _square("Calibration", "Predicted probability", "Observed share", lines, names, True)
        )
        about += f" Calibration is shown in {_BINS} bins of equal width, and is perfect on it."
    return f'<h2>Curves</h2><p>{about}</p><div class="curves">{"".join(figures)}</div>'


def _calibration(chances: Any, outcomes: Any) -> Any:
    """Return the mean probability and the mean outcome (bins, 2) of each bin that is not empty."""
    bins = np.ceil(chances * _BINS).astype(int).clip(min=1)
    return np.array(
        [(chances[bins == at].mean(), outcomes[bins == at].mean()) for at in np.unique(bins)]
    )


def _square(
    title: str, x: str, y: str, lines: Sequence[Any], names: Sequence[str], dotted: bool = False
) -> str:
    """Draw lines of points (M, 2) in the unit square, as many as have a name."""
    left, top, bottom = _MARGIN, 8, 8 + _SQUARE
    parts = [f'<path class="grid" d="M{left} {bottom}l{_SQUARE} -{_SQUARE}"/>']
    for tick in (0, 0.25, 0.5, 0.75, 1):
        across, up = left + _SQUARE * tick, bottom - _SQUARE * tick
        parts.append(
            f'<path class="grid" d="M{across} {top}V{bottom}M{left} {up}h{_SQUARE}"/>'
            f'<text class="tick" x="{across}" y="{bottom + 15}">{tick:g}</text>'
            f'<text class="tick" x="{left - 16}" y="{up + 4}">{tick:g}</text>'
        )
    parts.append(
        f'<text class="tick" x="{left + _SQUARE / 2}" y="{bottom + 32}">{x}</text>'
        f'<text class="tick" transform="translate(10 {top + _SQUARE / 2}) rotate(-90)">{y}</text>'
    )
    for line, _, colour in zip(lines, names, _COLOURS, strict=False):
        pixels = (line[~np.isnan(line).any(1)] * [_SQUARE, -_SQUARE] + [left, bottom]).round()
        points = list(dict.fromkeys(f"{across:g},{up:g}" for across, up in pixels.tolist()))
        dots = "".join(f"M{point}h0" for point in points)
        parts.append(f'<polyline stroke="{colour}" points="{" ".join(points)}"/>')
        parts.append(f'<path class="points" stroke="{colour}" d="{dots}"/>' * dotted)
    chart = f'<svg viewBox="0 0 {left + _SQUARE + 12} {bottom + 38}">{"".join(parts)}</svg>'
    legend = page.legend(zip(names, _COLOURS, strict=False)) if names[1:] else ""
    return f"<figure><figcaption><b>{title}</b></figcaption>{chart}<p>{legend}</p></figure>"

"""A score's spread over the cases, as SVG: for each class a dot a case, over its quartiles."""

import html
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from deepml.reports.rendering.formats import visible

_NAMES, _PLOT, _RIGHT, _ROW, _AXIS = 150, 370, 16, 20, 22
_LONGEST_NAME = 20
_FEW = 5  # Fewer cases than this have no quartiles worth a box.


def section(rows: list[dict[str, Any]], titles: Mapping[str, str], unbounded: Sequence[str]) -> str:
    """A chart for each key, from a report's `cases`."""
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
    """`rows` has each class's name and scores. A distance gets a square-root axis."""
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
    """Those that lie far enough apart on a square-root axis."""
    power = 10.0 ** math.floor(math.log10(largest))
    ticks = [step * power for step in (0.1, 0.2, 0.5, 1, 2, 5)]
    return [0, *(tick for tick in ticks if largest / 40 <= tick <= largest)]


def _shortened(name: str) -> str:
    name, half = visible(name), _LONGEST_NAME // 2
    return html.escape(name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}")

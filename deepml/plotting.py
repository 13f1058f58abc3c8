"""Drawing, from plain arrays. Every function returns (figure, axes). None is public."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepml._extras import require

Array = NDArray[Any]
Lines = dict[tuple[str, str], Sequence[float]]  # By phase, and by part of the metric.

_BLUE, _ORANGE, _GREY = "#2a6fb0", "#d9731a", "#777777"
_MAX_NAMED_CLASSES = 200
_MAX_NAMED_LINES = 10
_MAX_NAME_LENGTH = 24
# Class names are users' text: a pair of $ in one must not start a formula.
_AS_TEXT = {"parse_math": False, "usetex": False}


def _panels(count: int, size: tuple[float, float], ax: Any, columns: int = 3) -> tuple[Any, Any]:
    pyplot = require("matplotlib.pyplot", "Plotting")
    if ax is not None:
        axes = list(np.ravel(ax))
        if len(axes) < count:
            raise ValueError(f"This plot has {count} panels, but ax holds {len(axes)}.")
        return axes[0].figure, axes
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    figure = pyplot.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _shortened(names: Sequence[str]) -> list[str]:
    """Cut the middle out of long names, and number those that then look alike."""
    half = _MAX_NAME_LENGTH // 2
    short = [n if len(n) <= _MAX_NAME_LENGTH else f"{n[:half]}…{n[1 - half :]}" for n in names]
    times = Counter(short)
    return [s if times[s] == 1 or s == names[at] else f"{s} ({at})" for at, s in enumerate(short)]


def _plain(ax: Any) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    ax.grid(alpha=0.25)


def history(
    scores: Mapping[str, Sequence[float]],
    ax: Any,
    keys: Iterable[str] | None,
    best: int | None,
    phases: Sequence[str],
) -> tuple[Any, Any]:
    """Plot a history. `phases` are the keys' prefixes: "train", "val" and "val_<name>"."""
    if not scores:
        raise ValueError("The history is empty. Call fit first.")
    panels = _history_panels(
        {key: scores[key] for key in _history_keys(scores, keys, phases)}, phases
    )
    figure, axes = _panels(len(panels), (3.6, 2.7), ax, columns=4 if len(panels) == 4 else 3)
    for panel, (name, lines) in zip(axes, panels.items(), strict=False):
        legend = _history_lines(panel, lines, phases)
        if best is not None:
            height = panel.get_xaxis_transform()
            mark = panel.vlines(best, 0, 1, _GREY, ":", transform=height, linewidth=1)
            legend |= {"best epoch": mark} if panel is axes[0] else {}
        panel.set_title(name, **_AS_TEXT)
        panel.set_xlabel("epoch")
        panel.locator_params(axis="x", integer=True, min_n_ticks=1)
        if legend:
            crowded = {"ncols": 3, "fontsize": 7} if len(legend) > 4 else {}
            box = panel.legend(legend.values(), legend.keys(), edgecolor="none", **crowded)
            for text in box.get_texts():
                text.set(**_AS_TEXT)
        _plain(panel)
    return figure, axes


def _history_keys(
    scores: Mapping[str, Sequence[float]], wanted: Iterable[str] | None, phases: Sequence[str]
) -> list[str]:
    if wanted is None:  # A constant learning rate is not worth a panel.
        return [key for key, values in scores.items() if key != "lr" or len(set(values)) > 1]
    chosen = []
    for name in [wanted] if isinstance(wanted, str) else wanted:
        starts = f"{name}/", *(f"{phase}_{name}/" for phase in phases)
        if not (matches := [key for key in scores if f"{key}/".startswith(starts)]):
            known = ", ".join(dict.fromkeys(key.partition("/")[0] for key in scores))
            raise ValueError(f"The history has no {name!r}. Choose from: {known}.")
        chosen += matches
    if not chosen:
        raise ValueError("keys is empty. Leave it out to draw every score.")
    return chosen


def _history_panels(
    scores: Mapping[str, Sequence[float]], phases: Sequence[str]
) -> dict[str, Lines]:
    """Sort keys into panels: one for a metric's classes, and one for each score of a report."""
    names = {}
    for key in scores:
        phase = max((each for each in phases if key.startswith(f"{each}_")), key=len, default="")
        names[key] = phase, key.removeprefix(f"{phase}_")
    siblings = Counter(name.rpartition("/")[0] for name in {name for _, name in names.values()})
    panels: dict[str, Lines] = {}
    for key, (phase, name) in names.items():
        metric, _, part = name.rpartition("/")
        if not (metric and (part.isdigit() or siblings[metric] > _MAX_NAMED_LINES)):
            metric, part = name, ""
        panels.setdefault(metric, {})[phase, part] = scores[key]
    return panels


def _history_lines(panel: Any, lines: Lines, phases: Sequence[str]) -> dict[str, Any]:
    """Draw a panel's lines, and return the legend's entries."""
    parts = list(dict.fromkeys(part for _, part in lines))
    two_phases = len({phase for phase, _ in lines}) > 1
    colours = {"train": _BLUE, "val": _ORANGE} | {
        phase: f"C{at}" for at, phase in enumerate(phases[2:], 1)
    }
    legend: dict[str, Any] = {}
    for (phase, part), values in lines.items():
        colour, label = colours.get(phase, _GREY), phase
        style: dict[str, Any] = {"marker": "." if len(values) <= 30 else None}
        if len(parts) > _MAX_NAMED_LINES:
            style = {"alpha": 0.3, "linewidth": 0.7, "marker": "." if len(values) == 1 else None}
        elif len(parts) > 1:
            colour, label = f"C{parts.index(part)}", f"{phase} {part}"
            if two_phases and phase == "train":
                style, label = style | {"linestyle": "--", "alpha": 0.5, "marker": None}, "train"
            elif phase in phases[3:]:  # The colour is the part's, so a marker tells the set.
                style |= {"marker": "xs^v+d"[phases.index(phase) % 6], "markersize": 4}
        else:
            label = f"{phase} {part}".strip()
        (line,) = panel.plot(range(1, len(values) + 1), values, color=colour, label=label, **style)
        legend.setdefault(label, line)
    legend.pop("", None)
    return legend


def confusion_matrix(matrix: Array, names: Sequence[str], ax: Any) -> tuple[Any, Any]:
    """Draw one (C, C) matrix, or (C, 2, 2) with a panel for each label."""
    names = _shortened(names)
    if matrix.ndim == 3:
        figure, axes = _panels(len(matrix), (2.4, 2.2), ax, max(4, math.isqrt(len(matrix))))
        for panel, cells, name in zip(axes, matrix, names, strict=False):
            _heat_map(panel, cells, ("no", "yes"))
            panel.set_title(name, fontsize=9, **_AS_TEXT)
        return figure, axes
    side = max(4.5, 2.5 + min(len(names) * 0.45, 7), 2.5 + min(len(names), 200) * 0.115)
    figure, (ax, *_) = _panels(1, (side + 0.8, side), ax)
    figure.colorbar(_heat_map(ax, matrix, names), ax=ax, shrink=0.7)
    return figure, ax


def _heat_map(ax: Any, matrix: Array, names: Sequence[str]) -> Any:
    classes, counts = len(names), matrix.dtype.kind in "iu"
    # A root scale keeps the confusions visible beside a heavy diagonal.
    norm = require("matplotlib.colors", "Plotting").PowerNorm(0.5, vmin=0)
    image = ax.imshow(matrix, cmap="Blues", norm=norm, interpolation="nearest")
    ticks = range(0, classes, math.ceil(classes / _MAX_NAMED_CLASSES))
    labels = [names[tick] for tick in ticks]
    style = {"fontsize": 9 if classes <= 40 else 7, **_AS_TEXT}
    ax.set_xticks(
        ticks, labels, rotation=90 if max(map(len, labels)) * classes > 30 else 0, **style
    )
    ax.set_yticks(ticks, labels, **style)
    ax.set(xlabel="Predicted", ylabel="Target")
    if classes <= 20:
        for (row, column), value in np.ndenumerate(matrix):
            colour = "white" if norm(value) > 0.6 else "black"
            text = _short(value) if counts else f"{value:.2f}"
            size = 8 if classes <= 14 else 6
            ax.text(column, row, text, ha="center", va="center", color=colour, fontsize=size)
    return image


def _short(count: int) -> str:
    for unit, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= 10 * scale:
            return f"{count / scale:.0f}{unit}"
    return str(count)


def curves(
    lines: Sequence[tuple[Array, Array]], across: str, up: str, ax: Any, steps: bool
) -> tuple[Any, Any]:
    figure, (ax, *_) = _panels(1, (5, 4.5), ax)
    for label, (x, y) in enumerate(lines):
        few = {"label": f"class {label}"} if len(lines) <= 10 else {"color": _BLUE, "alpha": 0.3}
        ax.plot(x, y, drawstyle="steps-pre" if steps else "default", linewidth=1.3, **few)
    ax.set(xlabel=across, ylabel=up, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if 1 < len(lines) <= 10:
        ax.legend(frameon=False, fontsize=8)
    _plain(ax)
    return figure, ax


def reliability(*sums: Array, error: float, ax: Any) -> tuple[Any, Any]:
    """Draw a reliability diagram from each bin's entries, correct ones and summed confidence."""
    entries, right, confidence = sums
    figure, (ax, *_) = _panels(1, (5, 4.5), ax)
    bins, used = len(entries), entries > 0
    shares = entries / max(1, entries.sum())
    ax.bar(
        (np.arange(bins) + 0.5) / bins, shares, 0.9 / bins, color="#cfcfcf", label="share of data"
    )
    ax.plot([0, 1], [0, 1], "--", color=_GREY, linewidth=1, label="calibrated")
    points = confidence[used] / entries[used], right[used] / entries[used]
    ax.plot(*points, "o-", color=_BLUE, label="observed")
    ax.set(xlabel="Confidence", ylabel="Frequency", xlim=(0, 1.02), ylim=(0, 1.02))
    ax.set_title(f"Expected calibration error {error:.4f}")
    ax.legend(frameon=False, loc="upper left")
    _plain(ax)
    return figure, ax


def bars(
    names: Sequence[str], intervals: Array, label: str, bounds: tuple[float, float], ax: Any
) -> tuple[Any, Any]:
    """Draw a bar and its interval for each row of (value, low, high)."""
    figure, (ax, *_) = _panels(1, (6.5, 1.2 + 0.24 * min(len(names), 1000)), ax)
    values, low, high = np.transpose(intervals)
    places = np.arange(len(names))
    ax.barh(places, values, 0.7, color="#8fb8de")
    ax.hlines(places, low, high, color="black", linewidth=1.4)
    for place in places[np.isnan(values)]:
        ax.annotate(
            "no score",
            (0, place),
            (4, 0),
            textcoords="offset points",
            color=_GREY,
            fontsize=8,
            style="italic",
            va="center",
        )
    ax.plot(values, places, "|", color=_BLUE, markersize=11, markeredgewidth=2, clip_on=False)
    ax.set_yticks(places, _shortened(names), fontsize=9, **_AS_TEXT)
    ax.set_xlim(*(bound if math.isfinite(bound) else None for bound in bounds))
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.set_xlabel(label, **_AS_TEXT)
    _plain(ax)
    ax.grid(False, axis="y")
    return figure, ax


class Panel(NamedTuple):
    """One panel of a forest plot. With p-values, the rows are differences."""

    title: str
    label: str
    names: Sequence[str]
    intervals: Sequence[Sequence[float]]  # rows of (value, low, high)
    p_values: Sequence[str] | None


def forest(panels: Sequence[Panel], ax: Any) -> tuple[Any, Any]:
    names = _shortened(panels[0].names)
    figure, axes = _panels(len(panels), (4.6, 1.2 + 0.32 * len(names)), ax)
    if ax is None:
        figure.get_layout_engine().set(wspace=0.1)
    places = np.arange(len(names))
    for panel, drawn in zip(panels, axes, strict=False):
        values, low, high = np.reshape(panel.intervals, (-1, 3)).T
        drawn.hlines(places, low, high, color=_BLUE, linewidth=1.6)
        drawn.plot(values, places, "s", color=_BLUE, markersize=5)
        drawn.set_yticks(places, names, **_AS_TEXT)
        drawn.set_ylim(len(names) - 0.4, -0.6)
        drawn.locator_params(axis="x", nbins=4)
        drawn.set_title(panel.title, **_AS_TEXT)
        drawn.set_xlabel(panel.label, fontsize=9, **_AS_TEXT)
        if panel.p_values is not None:
            drawn.axvline(0, color=_GREY, linewidth=1)
            at = {"xycoords": ("axes fraction", "data"), "va": "center", "fontsize": 9}
            drawn.annotate("Holm-\ncorrected", (1.02, 1), xycoords="axes fraction", fontsize=9)
            for place, text in enumerate(panel.p_values):
                drawn.annotate(
                    f"p {text.replace('<', '< ')}" if "<" in text else f"p = {text}",
                    (1.02, place),
                    **at,
                )
        _plain(drawn)
        drawn.grid(False, axis="y")
    return figure, axes

"""How intervals came about, and why some are missing, for the note below a table."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from deepml._stats.intervals import Estimate, Method
from deepml.reports.rendering.formats import visible

_FEW_UNITS = 30
_FEW_IN_A_CLASS = 5

METHODS = {
    Method.EXACT: "exact (Clopper-Pearson)",
    Method.JACKKNIFE: "jackknife with Student's t",
    Method.BOOTSTRAP: "bootstrap with Student's t",
    Method.UNSEEN: "a bound on what the sample may have missed",
    Method.NO_VALUE: "none: the score has no finite value",
    Method.TOO_FEW: "none: the score rests on too few units",
    Method.NO_SPREAD: "none: all units score alike, and the score has no bounds",
}

_SENTENCES = {
    Method.EXACT: "Plain proportions in {keys} have exact Clopper-Pearson intervals.",
    Method.JACKKNIFE: (
        "{Intervals} come from a jackknife over the {unit}s, with Student's t on a scale that "
        "keeps within each score's range."
    ),
    Method.BOOTSTRAP: "For {keys}, a bootstrap of the {unit}s gives the error and the bias.",
    Method.UNSEEN: (
        "Where all {unit}s score alike, the interval allows for the share of unlike ones that a "
        "sample of this size can miss."
    ),
    Method.TOO_FEW: "An interval is missing in {keys} where too few {unit}s bear on the score.",
    Method.NO_SPREAD: (
        "An interval is missing in {keys} where all {unit}s score alike, since nothing bounds what "
        "others might score."
    ),
}


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Iterable[str]) -> str:
    *others, last = map(visible, names)
    return f"{', '.join(others)} and {last}" if others else last


def methods(estimates: Mapping[str, Sequence[Estimate]], unit: str) -> list[str]:
    """`unit` is what one independent unit is called."""
    used = {key: np.concatenate([each.method() for each in estimates[key]]) for key in estimates}
    keys = {method: [key for key in used if method in used[key]] for method in _SENTENCES}
    subject = "Other intervals" if keys[Method.EXACT] else "Intervals"
    return [
        sentence.format(keys=listed(keys[method]), unit=unit, Intervals=subject)
        for method, sentence in _SENTENCES.items()
        if keys[method]
    ]


def cautions(units: int, unit: str, by_class: Sequence[int], sample: str) -> list[str]:
    """`by_class` counts the samples of each class."""
    if 1 < units < _FEW_UNITS:
        return [
            f"With under {_FEW_UNITS} {unit}s, a rare kind of failure may be missing from them "
            "all, and then an interval that is not exact is too narrow."
        ]
    rare = sum(0 < count < _FEW_IN_A_CLASS for count in by_class)
    if rare and len(by_class) > 1:
        return [
            f"Means over classes are less sure than they look, for the {rare} of the classes with "
            f"under {_FEW_IN_A_CLASS} {sample}s."
        ]
    return []

"""How intervals came about, and why some are missing, for the note below a table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from deepml._stats.intervals import Estimate, Method
from deepml._stats.resampling import Array
from deepml.reports.rendering.formats import visible

Estimates = Mapping[str, Sequence[Estimate]]

METHODS = {
    Method.EXACT: "exact (Clopper-Pearson)",
    Method.ADJUSTED_WALD: "adjusted Wald (Price-Bonett)",
    Method.JACKKNIFE: "jackknife with Student's t",
    Method.BOOTSTRAP: "bootstrap with Student's t",
    Method.UNSEEN: "a bound on what the sample may have missed",
    Method.BCA: "BCa bootstrap",
    Method.GAFFKE: "Gaffke's bound",
    Method.NO_VALUE: "none: the score has no finite value",
    Method.TOO_FEW: "none: the score rests on too few units",
    Method.NO_SPREAD: "none: all units score alike, and the score has no bounds",
    Method.NO_BCA: "none: the redrawn scores do not lie on both sides of the score",
    Method.NO_GAFFKE: "none: the score is no share, and no bounded mean over cases",
}

MISSING = {
    Method.NO_VALUE: "where the score has no finite value",
    Method.TOO_FEW: "where too few {unit}s bear on the score",
    Method.NO_SPREAD: "where all {unit}s score alike, since nothing bounds what others might score",
    Method.NO_BCA: "where the redrawn scores do not lie on both sides of the score",
    Method.NO_GAFFKE: "where the score is no share, and no bounded mean over cases",
}


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Iterable[str]) -> str:
    *others, last = map(visible, names)
    return f"{', '.join(others)} and {last}" if others else last


def grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    """The second parts, by the first."""
    found: dict[Any, list[Any]] = {}
    for shared, each in pairs:
        found.setdefault(shared, []).append(each)
    return found


def keys_by_method(estimates: Estimates) -> dict[Method, list[str]]:
    """Of the methods that were used, the commonest first."""
    used = {key: np.concatenate([_methods(each) for each in estimates[key]]) for key in estimates}
    keys = {method: [key for key in used if method in used[key]] for method in METHODS}
    return {m: keys[m] for m in sorted(keys, key=lambda m: -len(keys[m])) if keys[m]}


def _methods(found: Estimate) -> Array:
    """The first score is the mean over classes. A class that is left out needs no excuse."""
    return np.r_[found.method()[:1], found.method()[1:][~np.isnan(found.value[1:])]]


def name_of(method: Method, pooled: bool) -> str:
    """Nothing is exact on the folds of a cross-validation."""
    return "Clopper-Pearson" if pooled and method == Method.EXACT else METHODS[method]


def intervals(estimates: Estimates, unit: str, pooled: bool, count: int = 0) -> list[str]:
    """`unit` is what one independent unit is called. Their `count` is said if it is given."""
    keys, parts = keys_by_method(estimates), list[str]()
    for method in (method for method in keys if method not in MISSING):
        if not parts:
            scope = ""
        elif method == Method.UNSEEN:
            scope = ", where all score alike"
        else:
            scope = (
                " for plain shares" if method == Method.EXACT else f" for {listed(keys[method])}"
            )
        parts.append(name_of(method, pooled) + scope)
    units = counted(count, unit) if count else f"{unit}s"
    found = [f"Intervals, over {units}: {'; '.join(parts) or 'none'}."]
    return found + missing(keys, unit)


def missing(keys: Mapping[Method, Sequence[str]], unit: str) -> list[str]:
    return [
        f"An interval is missing in {listed(keys[method])} {reason.format(unit=unit)}."
        for method, reason in MISSING.items()
        if method in keys
    ]


def note(cautions: Iterable[str], facts: Iterable[str]) -> str:
    """One fact a line, and the cautions first."""
    return "\n".join([*(f"Caution: {caution}" for caution in cautions), *facts])

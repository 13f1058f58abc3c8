"""How numbers and the names of scores are shown."""

import math

_TITLES = {"iou": "IoU", "dice": "Dice", "f1": "F1", "mae": "MAE", "rmse": "RMSE", "r2": "R2"}


def title(key: str) -> str:
    return _TITLES.get(key, key)


def number(value: float, digits: int | None = None) -> str:
    return "n/a" if math.isnan(value) else format(value, form(digits, value))


def span(low: float, high: float, digits: int | None = None, missing: str = "n/a") -> str:
    shown = form(digits, low, high)
    return missing if math.isnan(low) else f"[{low:{shown}}, {high:{shown}}]"


def form(digits: int | None, *values: float) -> str:
    """Without `digits`, four decimals, unless those would hide the numbers, as of tiny errors."""
    if digits is None and is_tiny(*values):
        return ".2e"
    return f".{4 if digits is None else digits}f"


def is_tiny(*values: float) -> bool:
    return 0 < max(map(abs, values)) < 1e-3


def p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else number(value, 3)

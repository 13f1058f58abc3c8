"""How numbers and the names of scores are shown."""

import math

_TITLES = {"iou": "IoU", "dice": "Dice", "f1": "F1", "mae": "MAE", "rmse": "RMSE", "r2": "R2"}


def title(key: str) -> str:
    return _TITLES.get(key, key)


def number(value: float, digits: int = 4) -> str:
    return "n/a" if math.isnan(value) else f"{value:.{digits}f}"


def span(low: float, high: float, digits: int = 4, missing: str = "n/a") -> str:
    return missing if math.isnan(low) else f"[{low:.{digits}f}, {high:.{digits}f}]"


def p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else number(value, 3)

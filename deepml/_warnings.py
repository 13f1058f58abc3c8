"""Warnings about input that has a valid reading, but looks like a slip."""

import inspect
import warnings

_LIBRARIES = "deepml", "torch", "torchmetrics", "contextlib"


class DeepmlWarning(UserWarning):
    pass


def warn(message: str) -> None:
    """Names the user's own line, however deep in the libraries the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DeepmlWarning, level)

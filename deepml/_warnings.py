"""Warnings about input that has a valid reading, but looks like a slip."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

_LIBRARIES = "deepml", "torch", "torchmetrics", "contextlib"
_SILENT = ContextVar("silent", default=False)


class DeepmlWarning(UserWarning):
    pass


@contextlib.contextmanager
def already_told() -> Iterator[None]:
    """For making again what the user has made, and was warned of, before."""
    token = _SILENT.set(True)
    try:
        yield
    finally:
        _SILENT.reset(token)


def warn(message: str) -> None:
    """Names the user's own line, however deep in the libraries the cause was found."""
    if _SILENT.get():
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DeepmlWarning, level)

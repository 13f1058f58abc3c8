"""Warnings about input that is valid, but looks like a mistake."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

_LIBRARIES = "deepml", "torch", "torchmetrics", "contextlib"
_REMAKING = ContextVar("remaking", default=False)


class DeepmlWarning(UserWarning):
    pass


@contextlib.contextmanager
def remaking() -> Iterator[None]:
    """Skip warnings and early checks, while rebuilding what the user has made before."""
    token = _REMAKING.set(True)
    try:
        yield
    finally:
        _REMAKING.reset(token)


def is_remaking() -> bool:
    return _REMAKING.get()


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the libraries the cause was found."""
    if _REMAKING.get():
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DeepmlWarning, level)

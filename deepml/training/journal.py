"""Where an epoch's scores go: the history, the loggers and the screen."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

from deepml.tracking import Logger

History = dict[str, list[float]]


def epochs_in(history: History) -> int:
    return len(history.get("train_loss", ()))


def flattened(by_phase: dict[str, dict[str, float]]) -> dict[str, float]:
    flat: dict[str, float] = {}
    for phase, scores in by_phase.items():
        own = {f"{phase}_{key}": score for key, score in scores.items()}
        if twice := own.keys() & flat.keys():
            raise ValueError(f"Two validation sets give the key {min(twice)!r}. Rename one.")
        flat |= own
    return flat


def record(history: History, scores: dict[str, float]) -> None:
    """NaN stands for the epochs in which a key was not scored, so that all lists line up."""
    unscored = [math.nan] * epochs_in(history)
    history.update(
        {key: [*history.get(key, unscored), scores.get(key, math.nan)] for key in history | scores}
    )


def as_loggers(given: Any) -> list[Logger]:
    if given is None:
        return []
    is_list = isinstance(given, list | tuple) and not isinstance(given, Logger)
    loggers = list(given) if is_list else [given]
    if not all(isinstance(logger, Logger) for logger in loggers):
        raise TypeError("logger needs the methods log(scores, epoch) and flush().")
    return loggers


def log(logger: Logger, scores: dict[str, float], epoch: int) -> None:
    logger.log(dict(scores), epoch)
    logger.flush()


def do_all(actions: Iterable[Callable[[], object]]) -> None:
    """In order, and each even if one before it has raised. The error follows at the end."""
    with contextlib.ExitStack() as stack:
        for action in reversed(list(actions)):
            stack.callback(action)

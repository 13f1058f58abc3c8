"""Where an epoch's scores go: the history, the loggers, and the choice of the best epoch."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from deepml._engine.members import Members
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
    """Append an epoch. NaN fills in where a key was not scored, so that all lists line up."""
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
    """Run each action in order, even if one before it has raised. Then raise that error."""
    with contextlib.ExitStack() as stack:
        for action in reversed(list(actions)):
            stack.callback(action)


@dataclasses.dataclass
class Monitor:
    """Tracks the best epoch by one key of the history. Checkpoints store its fields."""

    key: str
    higher_is_better: bool
    value: float | None = None
    epoch: int | None = None
    epochs_without_gain: int = 0

    def observe(self, scores: Mapping[str, float], epoch: int) -> float:
        if self.key not in scores:
            raise _unknown(self.key, [key for key in scores if key != "lr"])
        score = scores[self.key]
        self.epochs_without_gain += 1
        sign = 1 if self.higher_is_better else -1
        if not math.isnan(score) and (self.value is None or sign * score > sign * self.value):
            self.value, self.epoch, self.epochs_without_gain = score, epoch, 0
        return score


def find_monitor(key: str | None, phases: Mapping[str, Members]) -> Monitor:
    """Find a key's direction among the metrics of "train" and of each validation set."""
    keys = [f"{phase}_loss" for phase in phases]
    if key is None or key in keys:
        return Monitor(key or keys[min(1, len(keys) - 1)], higher_is_better=False)
    owner = None
    for phase, metrics in phases.items():
        for name, metric in metrics.given.items():
            known = metrics.known_keys(name)
            own = [f"{phase}_{each}" for each in ([name] if known is None else known)]
            keys += own
            # The parts of another library's value are known only after the first epoch.
            if key in own or (known is None and key.startswith(f"{own[0]}/")):
                owner = name, metric
    if owner is None:
        raise _unknown(key, keys)
    higher_is_better = getattr(owner[1], "higher_is_better", None)
    if higher_is_better is None:
        raise ValueError(
            f"To monitor {key!r}, the Trainer has to know its direction. Set higher_is_better to "
            f"True or False on the class of the metric {owner[0]!r}."
        )
    return Monitor(key, bool(higher_is_better))


def _unknown(key: str, keys: list[str]) -> ValueError:
    return ValueError(
        f"monitor={key!r} is no loss or metric of this run. Choose from: {', '.join(keys)}. "
        "A key of Output's logs cannot be monitored, since its direction is unknown."
    )

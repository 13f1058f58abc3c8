"""The history key that decides the best epoch, and when to stop."""

import dataclasses
import math
from collections.abc import Mapping

from deepml._engine.members import Members


@dataclasses.dataclass
class Monitor:
    """Its fields are stored in checkpoints."""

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
    """`phases` holds the metrics of "train", and then of each validation set."""
    keys = [f"{phase}_loss" for phase in phases]
    if key is None or key in keys:
        return Monitor(key or keys[min(1, len(keys) - 1)], higher_is_better=False)
    found = None
    for phase, metrics in phases.items():
        for name, metric in metrics.given.items():
            known = metrics.known_keys(name)
            own = [f"{phase}_{each}" for each in ([name] if known is None else known)]
            keys += own
            # The parts of another library's value are known only after the first epoch.
            if key in own or (known is None and key.startswith(f"{own[0]}/")):
                found = name, metric
    if found is None:
        raise _unknown(key, keys)
    higher_is_better = getattr(found[1], "higher_is_better", None)
    if higher_is_better is None:
        raise ValueError(
            f"To monitor {key!r}, the Trainer has to know its direction. Set higher_is_better to "
            f"True or False on the class of the metric {found[0]!r}."
        )
    return Monitor(key, bool(higher_is_better))


def _unknown(key: str, keys: list[str]) -> ValueError:
    return ValueError(
        f"monitor={key!r} is no loss or metric of this run. Choose from: {', '.join(keys)}. "
        "A key of Output's logs cannot be monitored, since its direction is unknown."
    )

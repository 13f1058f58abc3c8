"""The user's own code between steps and between epochs."""

import contextlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

from deepml._warnings import warn
from deepml.training.checkpoints import check_storable


class Callbacks:
    def __init__(self, given: Any, trainer: Any) -> None:
        self._trainer = trainer
        self._after_step, self._after_epoch = [], {}
        self._stateful: dict[str, Any] = {}
        self.stopping: list[str] = []
        self._warned: set[str] = set()
        kinds: Counter[str] = Counter()
        for index, callback in enumerate(given if isinstance(given, Iterable) else [given]):
            step, epoch = (getattr(callback, hook, None) for hook in ("after_step", "after_epoch"))
            if isinstance(callback, type) or not (step or epoch or callable(callback)):
                raise TypeError(
                    "A callback is a function of (trainer, scores), or an instance with "
                    f"after_step(trainer) or after_epoch(trainer, scores). Got {callback!r}."
                )
            if step:
                self._after_step.append(step)
            if epoch or not step:
                name = getattr(callback, "__name__", type(callback).__name__)
                self._after_epoch[f"callbacks[{index}] ({name})"] = epoch or callback
            if hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict"):
                # Saved by class, so that other callbacks may be added or removed before resuming.
                kind = type(callback).__name__
                kinds[kind] += 1
                self._stateful[f"{kind} {kinds[kind]}"] = callback

    @property
    def watch_steps(self) -> bool:
        return bool(self._after_step)

    def after_step(self) -> None:
        for hook in self._after_step:
            hook(self._trainer)

    def after_epoch(self, scores: dict[str, float]) -> None:
        for name, hook in self._after_epoch.items():
            result = hook(self._trainer, dict(scores))
            is_boolean = isinstance(result, bool) or "bool" in str(getattr(result, "dtype", ""))
            if not (result is None or is_boolean or name in self._warned):
                self._warned.add(name)
                warn(
                    f"The result of {name} is no boolean, but of type {type(result).__name__}. "
                    "Any true result stops the run. Return None to go on, or True to stop."
                )
            if result:
                self.stopping.append(name)

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self._stateful.items()}

    def check_storable(self) -> None:
        for name, callback in self._stateful.items():
            state = None
            with contextlib.suppress(Exception):  # It may have no state until an epoch has ended.
                state = callback.state_dict()
            check_storable(f"the callback {name}", state)

    def load_state_dict(self, states: dict[str, Any]) -> None:
        new, gone = self._stateful.keys() - states.keys(), states.keys() - self._stateful.keys()
        if new and gone:
            warn(
                f"The checkpoint has the state of the callbacks {sorted(gone)}, not of "
                f"{sorted(new)}, which start afresh. A callback is known by its class's name."
            )
        for name, callback in self._stateful.items():
            if name in states:
                callback.load_state_dict(states[name])

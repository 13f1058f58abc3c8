"""All that is needed to open the metrics that users pickled with an earlier release.

A pickle names its classes by module, and holds each metric's attributes as they then were.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_MOVED = {
    "deepml.metrics.averaging": {
        "Averaging": "deepml._engine.averaging.Averaging",
        "Counts": "deepml._engine.averaging.Counts",
    },
    "deepml.metrics.base": {"_UnlikeAnyOther": "builtins.dict"},
    "deepml.metrics.metric_set": {"_BatchMean": "deepml._engine.batch_mean.BatchMean"},
    "deepml.metrics.settings": {"Settings": "deepml._batch.options.Settings"},
    "deepml.metrics.tally": {"Form": "deepml._batch.tally.Form"},
}
_GONE = "averaging", "base", "settings", "tally"


def _find(path: str) -> Any:
    """By name, because this module lies below all that it points to."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def moved_from(module: str) -> Any:
    """A module's `__getattr__`, which finds the classes that it used to hold."""

    def find(name: str) -> Any:
        if name not in _MOVED[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _find(_MOVED[module][name])

    return find


def stand_in_for_gone_modules() -> None:
    for name in (f"deepml.metrics.{gone}" for gone in _GONE):
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = moved_from(name)

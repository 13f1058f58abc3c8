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
    "deepml.metrics.base": {"_UnlikeAnyOther": "deepml._released.KeptApart"},
    "deepml.metrics.metric_set": {"_BatchMean": "deepml._engine.batch_mean.BatchMean"},
    "deepml.metrics.settings": {"Settings": "deepml._batch.options.Settings"},
    "deepml.metrics.tally": {"Form": "deepml._batch.tally.Form"},
    "deepml.reports.bootstrap": {"Interval": "deepml.reports.snapshot.Interval"},
    "deepml.reports.names": {"Seen": "deepml._engine.names.Seen"},
}
_GONE = (
    "metrics.averaging",
    "metrics.base",
    "metrics.settings",
    "metrics.tally",
    "reports.bootstrap",
    "reports.names",
)


class KeptApart(dict[str, Any]):
    """The `_defaults` of a metric that stayed out of compute groups."""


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
    for name in (f"deepml.{gone}" for gone in _GONE):
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = moved_from(name)


def metric_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    if "_slots" in attributes:
        return attributes
    slot, new = _find("deepml._engine.state.Slot"), dict(attributes)
    growing, merges = new.pop("_growing"), new.pop("_merges")
    new["_slots"] = {
        name: slot(empty, name in growing, merges.get(name), stays_on_host=name == "names")
        for name, empty in new.pop("_empty").items()
    }
    new["_defaults"] = dict(new["_defaults"])
    return new | {"_weighted": False, "_watch": _find("deepml._engine.slips.Watch")()}


def mask_metric_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """By default, channel 0 of a multilabel task was measured but left out of the mean."""
    _, named = attributes["_arguments"] or ((), ["include_background"])
    if attributes["_settings"].task != "multilabel" or "include_background" in named:
        return attributes
    return attributes | {"_averaging": attributes["_averaging"]._replace(skips_background=False)}


def set_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    if "_given" not in attributes:
        return attributes
    members = _find("deepml._engine.members.Members")(attributes["_given"])
    for place, held in enumerate(attributes["_modules"]["members"]):
        members[place] = held  # A plain module's sums are in here.
    new = {k: v for k, v in attributes.items() if k not in ("_given", "_first_keys", "_places")}
    return new | {"_modules": attributes["_modules"] | {"members": members}}

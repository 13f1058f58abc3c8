"""Opens the metrics that were pickled before version 4, by turning them into that form.

Such a pickle holds all of a metric's attributes as they then were, and names their private classes.
"""

import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

_MOVED = {
    "deepml.metrics.averaging": {
        "Averaging": "deepml._engine.averaging.Averaging",
        "Counts": "deepml._engine.averaging.Counts",
    },
    "deepml._convert.averages": {
        "StockAveraging": "deepml._convert.counterparts.StockAveraging",
        "OverTargets": "deepml._convert.counterparts.OverTargets",
    },
    "deepml.metrics.base": {"_UnlikeAnyOther": "builtins.dict"},
    "deepml.metrics.metric_set": {"_BatchMean": "torch.nn.Module"},
    "deepml._engine.batch_mean": {"BatchMean": "torch.nn.Module"},
    "deepml.metrics.settings": {"Settings": "deepml._batch.options.Settings"},
    "deepml.metrics.tally": {"Form": "deepml._batch.tally.Form"},
    "deepml.reports.bootstrap": {"Interval": "deepml.reports.store.snapshot.Interval"},
    "deepml.reports.snapshot": {"Interval": "deepml.reports.store.snapshot.Interval"},
    "deepml.reports.comparison": {"Comparison": "deepml.reports.comparing.comparison.Comparison"},
    "deepml.reports.names": {"Seen": "deepml._engine.names.Seen"},
    "deepml._engine.slips": {"Watch": "types.SimpleNamespace"},
    "deepml._engine.state": {"Slot": "deepml._engine.states.StateSpec"},
}
_STILL_THERE = "deepml.metrics.metric_set"

# Attributes that no metric has any more.
_GONE = "_arguments", "_empty", "_growing", "_merges", "_outside_before", "_slots", "_watch"
# Arguments that were kept as they are, under their own name or with an underscore before it.
_KEPT = (
    *("beta", "class_names", "components", "convention", "match_iou", "metrics", "missed"),
    *("normalize", "num_outputs", "output_names", "percentile", "pooled", "ratio", "relative"),
    *("score", "spacing", "specificity", "top_k", "per_image", "zero_division", "average"),
)


def moved_from(module: str) -> Any:
    """Return a module's `__getattr__`, which finds the classes that it used to hold."""

    def find(name: str) -> Any:
        if name not in _MOVED[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        # By name, because this module lies below all that it points to.
        home, _, new_name = _MOVED[module][name].rpartition(".")
        return getattr(importlib.import_module(home), new_name)

    return find


def stand_in_for_gone_modules() -> None:
    for name in _MOVED.keys() - {_STILL_THERE}:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = moved_from(name)


def upgraded_metric(old: dict[str, Any], defaults: Mapping[str, Any], is_ours: bool) -> Any:
    """Return the pickle in today's form. `defaults` are those of our nearest constructor."""
    given = old.get("_arguments")
    if given is not None and is_ours:
        arguments = dict(zip(defaults, given[0], strict=False)) | given[1]
    else:
        recovered = _arguments_from(old, given[1] if given else None)
        arguments = {k: v for k, v in recovered.items() if k in defaults and v != defaults[k]}
    if getattr(old.get("_settings"), "task", None) == "multiclass":
        arguments = accepted(arguments)
    if old.get("_weighted"):
        arguments["sample_weights"] = True
    names = list(old.get("_slots") or old["_empty"])
    attributes = {k: v for k, v in old.items() if k not in (*_GONE, *names)}
    for table in ("_defaults", "_reductions"):
        attributes[table] = {k: v for k, v in old[table].items() if k not in names}
    if not is_ours:
        attributes["_subclass_arguments"] = given
    return {
        "arguments": arguments,
        "states": {name: old[name] for name in names},
        "warned": getattr(old.get("_watch"), "_warned", ()),
        "attributes": attributes,
    }


def accepted(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Drop a stored metric's arguments that had no effect, and are now refused."""
    is_multiclass = arguments.get("is_multiclass")
    if is_multiclass is None:
        is_multiclass = (arguments.get("num_classes") or 1) > 1
    return {k: v for k, v in arguments.items() if not (k == "threshold" and is_multiclass)}


def _arguments_from(old: dict[str, Any], named: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return every constructor argument that the attributes may stand for."""
    options = {name: old[key] for name in _KEPT for key in (name, f"_{name}") if key in old}
    if settings := old.get("_settings"):
        is_open = settings.task is None
        options |= {
            "num_classes": settings.classes,
            "is_multiclass": None if is_open else settings.task == "multiclass",
            "threshold": settings.thresholds if settings.thresholds[1:] else settings.thresholds[0],
            "from_logits": settings.from_logits,
            "ignore_index": settings.ignore or None,
            "k": settings.top_k,
            "per_image": settings.per_image,
        }
    if rules := old.get("_averaging"):
        options |= {name: getattr(rules, name) for name in ("average", "absent", "zero_division")}
        options["include_background"] = not rules.skips_background
        # Of multilabel masks, version 2 by default measured channel 0 but left it out of the mean.
        is_default = named is not None and "include_background" not in named
        if "_spacing" in old and not rules.multiclass and is_default and "_relative" not in old:
            del options["include_background"]
    if "_missing" in old or "_void_values" in old:
        options["ignore_index"] = old.get("_missing") or old.get("_void_values") or None
    if "_rule" in old and "_spacing" in old:
        options["dilation"], options["min_volume"] = old["_rule"]
    if "_tolerances" in old:
        options["tolerance"] = list(old["_tolerances"].values())
    if "_things" in old:
        classes, things = old["_classes"], old["_things"]
        options |= {"things": classes[:things], "stuffs": classes[things:]}
    if "_by_class" in old and "_rules" in old:
        names = "num_classes", "iou_type", "box_format", "iou_thresholds", "max_detections"
        options |= dict(zip(names, old["_rules"], strict=True))
        options["average"] = None if old["_by_class"] else "macro"
    if "_of_the_metric" in old:
        options |= {"num_classes": old["num_classes"], **old["_of_the_metric"]}
    return options | {
        "bins": old.get("_bins") or None,
        "class_names": options.get("class_names") or None,
        "iou_threshold": old.get("_thresholds"),
        "weights": {1: "linear", 2: "quadratic"}.get(old.get("_power", 0)),
    }


def upgraded_set(old: dict[str, Any]) -> dict[str, Any]:
    modules = dict(old["_modules"])
    members = modules.pop("members")
    attributes = {k: v for k, v in old.items() if k not in ("_given", "_first_keys", "_places")}
    return {
        "metrics": vars(members).get("given", old.get("_given")),
        "sums": [vars(member).get("sums") for member in members],
        "attributes": attributes | {"_modules": modules},
    }

"""The metrics in a report: which it takes, what it keeps for them, and how a file names them."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torchmetrics import Metric

import deepml.metrics
from deepml import _old_pickles
from deepml._convert.counterparts import BY_NAME, counterpart
from deepml._engine import arguments
from deepml._engine.members import is_all_ours
from deepml._per_sample.base import ReportContext, Rows, Scoring
from deepml._per_sample.wording import words_of
from deepml.metrics.lesions import LesionPrecision, LesionRecall

Metrics = Mapping[str, Any]
Reportable = Any  # A metric of ours that has `_scoring`.
Description = dict[str, Any]

# Each model may have its own operating point, and its own kind of output.
_FREE_TO_DIFFER = "threshold", "from_logits", "box_format"
_ENDINGS = "_low", "_high", "_sd", "_median", "_q1", "_q3", "_one_sided"
# By their names in a file, which have a prefix since both libraries have a BinaryAccuracy.
_CONVERTED = {f"torchmetrics.{name}": kind for name, kind in BY_NAME.items()}
_OF_THE_SHELL = {"LesionPrecision": LesionPrecision, "LesionRecall": LesionRecall}


def checked(metrics: Metrics | None, taken: Collection[str]) -> dict[str, Reportable]:
    """Return the metrics in the form that a report takes. No name may be among those `taken`."""
    if metrics is not None and not hasattr(metrics, "items"):
        raise TypeError(
            f"metrics must be a dict of names and metrics, got {type(metrics).__name__}."
        )
    given = {} if metrics is None else dict(metrics.items())
    for key in given:
        if not isinstance(key, str):
            raise TypeError(f"A metric's name must be a string, got {key!r}.")
    columns = {*taken, *(name + ending for name in (*taken, *given) for ending in _ENDINGS)}
    for key, metric in given.items():
        if key in columns:
            raise ValueError(
                f"The report has a score or column named {key!r}. Choose another name."
            )
        given[key] = _reportable(key, metric)
    return given


def _reportable(key: str, metric: Any) -> Reportable:
    """Convert a stock metric, or refuse one that has no rows. Only its options are read."""
    kind = "a class and no instance" if isinstance(metric, type) else f"a {type(metric).__name__}"
    reason = ""
    if isinstance(metric, Metric) and type(metric).__module__.startswith("torchmetrics."):
        try:
            metric = counterpart(metric)
        except ValueError as error:
            reason = f" {error}"
    if not (is_all_ours(metric) and hasattr(metric, "_scoring")):
        raise ValueError(
            f"Metric {key!r} cannot go into a report, being {kind}.{reason} A report takes the "
            "deepml metrics that give a score, and those that deepml.convert covers. For one of "
            "your own, subclass ConfusionMetric or AdditiveMetric, and leave update and compute "
            "as they are."
        )
    return metric


def scoring_of(metric: Reportable, context: ReportContext) -> Scoring:
    """Return all that a report needs to know of a metric."""
    try:
        scoring = metric._scoring(context)
    except ValueError as error:
        raise ValueError(f"Metric {context.key!r} cannot go into this report. {error}") from None
    describe = functools.partial(words_of, metric)
    return scoring._replace(describe=describe, higher_is_better=metric.higher_is_better)


def distinct_rows(scorings: Mapping[str, Scoring], more: list[Rows]) -> list[Rows]:
    rows = [each.rows for each in scorings.values()]
    by_names: dict[tuple[str, ...], Rows] = {}
    for each in (rows[0], *more, *rows[1:]):
        by_names.setdefault(tuple(each.empty), each)
    return list(by_names.values())


def described(metric: Reportable) -> Description:
    """Describe a metric as a file stores it. "options" is None if JSON cannot hold them."""
    kind, given = type(metric), metric._subclass_arguments
    if arguments.is_ours(kind):
        given = arguments.for_json((), metric._arguments)
    options = given and dict(zip(arguments.defaults(kind), given[0], strict=False)) | given[1]
    name = next((name for name, each in _CONVERTED.items() if each is kind), kind.__name__)
    built_in = options is not None and _built_in(name) is kind
    adopted = None if built_in else vars(metric).get("adopted_threshold")
    description = {"class": name, "built_in": built_in, "options": options}
    return description | {"adopted": adopted} if adopted else description


def _built_in(name: str) -> Any:
    return _CONVERTED.get(name) or _OF_THE_SHELL.get(name) or vars(deepml.metrics).get(name)


def threshold_of(metric: Reportable) -> list[float] | None:
    """Return the metric's thresholds, or None if it takes none."""
    if "threshold" not in arguments.defaults(arguments.our_base(type(metric))):
        return None
    return None if metric._settings.task == "multiclass" else list(metric._settings.thresholds)


def with_threshold(metric: Reportable, threshold: Any, is_raw: bool) -> Reportable:
    """Return a copy that cuts at this threshold, unless the metric takes none or was given one.

    `is_raw` says that the report has `from_logits=False`.
    """
    if threshold_of(metric) is None or arguments.was_given(metric, "threshold"):
        return metric
    changes = {"threshold": threshold}
    if is_raw and metric._from_logits is None:
        changes["from_logits"] = False
    if metric._settings.classes is None and len(threshold) > 1:
        changes |= {"num_classes": len(threshold), "is_multiclass": False}
    copy = arguments.remade(metric, **changes)
    vars(copy)["adopted_threshold"] = [threshold, is_raw]
    return copy


def rebuilt(saved: Mapping[str, Description]) -> dict[str, Reportable]:
    """Construct the built-in metrics that a file describes."""
    built_in = {key: each for key, each in saved.items() if each["built_in"]}
    kinds = {key: _built_in(each["class"]) for key, each in built_in.items()}
    if not all(hasattr(kind, "_scoring") for kind in kinds.values()):
        raise ValueError(f"{saved} names something that is no metric.")
    made = {}
    for key, each in built_in.items():
        is_ours, options = each["class"] not in _CONVERTED, each["options"]
        made[key] = kinds[key](**(_old_pickles.accepted(options) if is_ours else options))
    return made


def loaded(
    saved: Mapping[str, Description], built_in: Metrics, given: Metrics, settled: Sequence[str]
) -> Metrics:
    """Return a file's metrics in their order, and after them any new ones."""
    for key, description in saved.items():
        if key not in given and key not in built_in:
            raise ValueError(
                f"The report holds {key!r}, of your own class {description['class']}. Pass "
                f"metrics={{{key!r}: {description['class']}(...)}}, with the options that it had."
            )
        if key in given and (reason := _difference(description, given[key], settled)):
            raise ValueError(f"The saved metric {key!r} and the given one differ: {reason}.")
    metrics = {**built_in, **given}
    for key in saved.keys() & given.keys():
        if key in built_in and (threshold := threshold_of(built_in[key])) not in (None, [0.5]):
            metrics[key] = with_threshold(
                given[key], threshold, built_in[key]._from_logits is False
            )
        elif "adopted" in saved[key]:
            metrics[key] = with_threshold(given[key], *saved[key]["adopted"])
    return {key: metrics[key] for key in (*saved, *given)}


def unlike(first: Reportable, second: Reportable, settled: Sequence[str]) -> str | None:
    """Say what keeps two metrics from giving the same score, if anything."""
    reason = _difference(described(first), second, settled)
    return reason or (None if first._scores_like(second) else "their own parameters")


def _difference(first: Description, metric: Reportable, settled: Sequence[str]) -> str | None:
    second, defaults = described(metric), arguments.defaults(type(metric))
    if first["class"] != second["class"]:
        return f"{first['class']} and {second['class']}"
    if first["options"] is None or second["options"] is None:
        return None
    options, others = (defaults | each["options"] for each in (first, second))
    for each in (options, others):
        if each.get("average") == "none":
            each["average"] = None
        if each.get("include_background", True) is None:
            each["include_background"] = metric._settings.task == "multilabel"
    for name in sorted(options.keys() & others.keys() - {*_FREE_TO_DIFFER, *settled}):
        values = options[name], others[name]
        if values[0] != values[1] and repr(values[0]) != repr(values[1]):  # As text, NaN is NaN.
            return f"{name}={values[0]} and {name}={values[1]}"
    return None

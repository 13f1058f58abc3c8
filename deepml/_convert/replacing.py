"""Finding the stock metrics in a container, and putting their counterparts in their places."""

import collections
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, MetricCollection
from torchmetrics.aggregation import BaseAggregator
from torchmetrics.metric import CompositionalMetric
from torchmetrics.wrappers import ClasswiseWrapper, Running
from torchmetrics.wrappers.abstract import WrapperMetric

from deepml._convert.counterparts import counterpart
from deepml._engine import stock
from deepml._engine.metric import StreamingMetric
from deepml._warnings import warn

T = TypeVar("T")

_CONTAINERS = nn.Module, dict, list, tuple
_WRAPPERS = WrapperMetric, CompositionalMetric


class _Place(NamedTuple):
    """`holder[key]` is an object that may hold metrics. `owner` is the nearest module around it."""

    holder: Any
    key: Any
    item: Any
    owner: nn.Module | None
    path: str
    obstacle: str | None  # What forbids a change here.


def convert(metrics: T, *, strict: bool = False) -> T:
    """Replace torchmetrics' metrics by ours, which give the same values in the same shapes.

    It covers accuracy, precision, recall, F1, F-beta, specificity, Jaccard, kappa, MCC, the
    confusion matrix, and exact AUROC and average precision. All else stays as it is: other
    classes, subclasses, options that we cannot match, and a metric that has seen data or is
    persistent.

    Args:
        metrics: A metric, or any object that holds some: a dict, a list, a `MetricCollection`, a
            module or a callback. Such an object is changed in place and returned.
        strict: Raise a ValueError, and change nothing, if there is no metric or one would stay.
            Aggregators such as `MeanMetric` may stay.

    >>> import torch
    >>> from torchmetrics import F1Score
    >>> f1 = convert(F1Score(task="multiclass", num_classes=3))
    >>> f1(torch.tensor([0, 1, 1, 1]), torch.tensor([0, 1, 1, 2]))
    tensor(0.7500)
    """
    if not _may_hold_metrics(metrics):
        kind = "a class; call it" if isinstance(metrics, type) else type(metrics).__name__
        raise TypeError(f"convert takes a metric, or an object that holds some, got {kind}.")
    root = [metrics]
    places = list(_places(_Place(root, 0, metrics, None, "", None)))
    if not any(isinstance(place.item, Metric) for place in places):
        message = (
            f"convert found no metric in this {type(metrics).__name__}. Call it where the metrics "
            "are made, such as at the end of __init__ or setup."
        )
        if strict:
            raise ValueError(message)
        warn(message)
    # By id, because == makes a new metric of two.
    places_of: dict[int, list[_Place]] = {}
    for place in places:
        if isinstance(place.item, Metric) and not isinstance(
            place.item, (StreamingMetric, BaseAggregator, *_WRAPPERS)
        ):
            places_of.setdefault(id(place.item), []).append(place)
    new, staying = {}, []
    for key, own in places_of.items():
        try:
            new[key] = _replacement(own)
        except ValueError as error:
            staying.append(f"{own[0].path} ({type(own[0].item).__name__}): {error}".lstrip())
    if strict and staying:
        raise ValueError("\n  ".join(["These metrics cannot be converted:", *staying]))

    for place in places:
        if id(place.item) in new:
            place.holder[place.key] = new[id(place.item)]
            if isinstance(place.owner, ClasswiseWrapper):
                place.owner.metric = place.owner.metric  # So that it shows the new states.
    for place in places:
        if isinstance(place.item, MetricCollection):
            stock.split_compute_groups(place.item)
    return root[0]


# Pickles name it by its public path, which would hide its example from doctest.
convert.__module__, __test__ = "deepml", {"convert": convert}


def _may_hold_metrics(item: Any) -> bool:
    is_code = inspect.isclass(item) or inspect.ismodule(item) or inspect.isroutine(item)
    has_attributes = isinstance(getattr(item, "__dict__", None), dict) and not is_code
    is_data = isinstance(item, Tensor | Dataset | DataLoader)
    return isinstance(item, _CONTAINERS) or (has_attributes and not is_data)


def _places(root: _Place) -> Iterator[_Place]:
    """Yield this place, and all within it that may hold metrics."""
    waiting, seen = collections.deque([root]), set()
    while waiting:
        yield (place := waiting.popleft())
        item, obstacle = place.item, place.obstacle
        if (id(item), obstacle) in seen or isinstance(item, StreamingMetric):
            continue
        seen.add((id(item), obstacle))
        if isinstance(item, Running) or (
            isinstance(item, Metric) and not isinstance(item, _WRAPPERS)
        ):
            obstacle = f"It is part of a {type(item).__name__}, which may read its states."
        owner = item if isinstance(item, nn.Module) else place.owner
        holder = item if isinstance(item, dict | list | tuple) else vars(item)
        for key, inner in holder.items() if isinstance(holder, dict) else enumerate(holder):
            # Such an object is mostly the holder's owner, as a LightningModule's `_trainer` is.
            is_private = str(key).startswith("_") and not isinstance(inner, _CONTAINERS)
            if _may_hold_metrics(inner) and not is_private:
                path = place.path if key == "_modules" else f"{place.path}.{key}".lstrip(".")
                waiting.append(_Place(holder, key, inner, owner, path, obstacle))


def _replacement(places: list[_Place]) -> Metric:
    """Return the counterpart of the metric in these places, or raise why it has to stay."""
    metric = places[0].item
    new = counterpart(metric, **stock.sync_options(metric))
    stock.check_replaceable(metric)
    for place in places:
        if place.obstacle or isinstance(place.holder, tuple):
            raise ValueError(place.obstacle or "It stands in a tuple, which cannot change.")
        if isinstance(place.owner, ClasswiseWrapper):
            # A collection may now feed it through another's state, and would not clear its cache.
            new.compute_with_cache = False
    # Its options stay readable, and a collection has noted its prefix on it.
    known = {*vars(new), *metric.metric_state, "update", "compute"}
    vars(new).update({name: value for name, value in vars(metric).items() if name not in known})
    return new.train(metric.training).to(metric.device)

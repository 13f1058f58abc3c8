"""Finding the stock metrics in a container, and putting their counterparts in their places."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.metric import CompositionalMetric
from torchmetrics.wrappers import ClasswiseWrapper, Running
from torchmetrics.wrappers.abstract import WrapperMetric

from deepml._convert.counterparts import counterpart
from deepml._engine import stock
from deepml._engine.metric import StreamingMetric

T = TypeVar("T")

_CONTAINERS = nn.Module, dict, list, tuple
_WRAPPERS = WrapperMetric, CompositionalMetric


class _Place(NamedTuple):
    """`holder[key]` is a module or a container. `owner` is the nearest module around it."""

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
        metrics: A metric, or a dict, list, `MetricCollection` or other module that holds some. A
            container is changed in place and returned.
        strict: Raise a ValueError that names each metric that would stay, and change nothing.

    >>> import torch
    >>> from torchmetrics import F1Score
    >>> f1 = convert(F1Score(task="multiclass", num_classes=3))
    >>> f1(torch.tensor([0, 1, 1, 1]), torch.tensor([0, 1, 1, 2]))
    tensor(0.7500)
    """
    if not isinstance(metrics, _CONTAINERS):
        kind = "a class; call it" if isinstance(metrics, type) else type(metrics).__name__
        raise TypeError(f"convert takes a metric, or a dict or module that holds some, got {kind}.")
    root = [metrics]
    places = list(_places(_Place(root, 0, metrics, None, "", None), set()))
    # By id, because == makes a new metric of two.
    places_of: dict[int, list[_Place]] = {}
    for place in places:
        if isinstance(place.item, Metric) and not isinstance(
            place.item, (StreamingMetric, *_WRAPPERS)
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


def _places(place: _Place, seen: set[tuple[int, str | None]]) -> Iterator[_Place]:
    """This one and all within it. A module's plain lists and dicts may hold metrics too."""
    yield place
    item, owner, obstacle = place.item, place.owner, place.obstacle
    if (id(item), obstacle) in seen or isinstance(item, StreamingMetric):
        return
    seen.add((id(item), obstacle))
    if isinstance(item, Running) or (isinstance(item, Metric) and not isinstance(item, _WRAPPERS)):
        obstacle = f"It is part of a {type(item).__name__}, which may read its states."
    owner, holder = (item, vars(item)) if isinstance(item, nn.Module) else (owner, item)
    for key, inner in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(inner, _CONTAINERS):
            path = place.path if key == "_modules" else f"{place.path}.{key}".lstrip(".")
            yield from _places(_Place(holder, key, inner, owner, path, obstacle), seen)


def _replacement(places: list[_Place]) -> Metric:
    """For the metric that stands in all these places."""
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

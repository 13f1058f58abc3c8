"""Helpers for any torchmetrics metric, ours or not, that need its private attributes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers.abstract import WrapperMetric

from deepml._engine import collectives
from deepml._engine.arguments import SYNC_OPTIONS
from deepml._engine.metric import StreamingMetric


def grows(module: nn.Module) -> bool:
    """Tell whether the state grows with the data, here or in a wrapped metric."""
    states = (state for metric in _metrics(module) for state in metric._defaults.values())
    return any(isinstance(state, list) for state in states)


@contextlib.contextmanager
def computing(module: nn.Module, *, sync: bool) -> Iterator[None]:
    """Make `compute` of any metric local, or else safe for a process that saw no data."""
    before = [(metric, metric._to_sync, metric.dist_sync_fn) for metric in _metrics(module)]
    for metric, to_sync, gather in before:
        metric._to_sync, metric._computed = to_sync and sync, None
        if not isinstance(metric, StreamingMetric):
            metric.dist_sync_fn = gather or collectives.gather_any_shapes
    try:
        yield
    finally:
        for metric, to_sync, gather in before:
            metric._to_sync, metric.dist_sync_fn = to_sync, gather
            if not sync:
                metric._computed = None


def sync_options(metric: Metric) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in SYNC_OPTIONS}


def check_replaceable(metric: Metric) -> None:
    """Raise ValueError if a new metric with the same options would lose data or hooks."""
    states = metric.metric_state.values()
    counts = [state for state in states if not isinstance(state, list)]
    # A state may have been loaded, or filled by a collection.
    if metric.update_called or any(
        state if isinstance(state, list) else not state.is_meta and state.any() for state in states
    ):
        raise ValueError("It has seen data. Convert it first, or after reset().")
    if any(metric._persistent.values()):
        raise ValueError("It is persistent, so checkpoints hold its states.")
    if any(state.dtype != torch.int64 for state in counts):
        raise ValueError("set_dtype has changed its counts.")
    if metric._forward_hooks or metric._forward_pre_hooks:
        raise ValueError("It has hooks.")


def split_compute_groups(collection: MetricCollection) -> None:
    """Split a collection's compute groups, so that only states of equal names are shared."""
    groups: dict[Any, list[str]] = {}
    for number, keys in collection._groups.items():
        for key in keys:
            groups.setdefault((number, *collection._modules[key]._defaults), []).append(key)
    collection._groups = dict(enumerate(groups.values()))
    if isinstance(collection._enable_compute_groups, list):
        collection._enable_compute_groups = [list(keys) for keys in groups.values()]


def _metrics(module: nn.Module) -> list[Metric]:
    """List the metrics within a module, without wrappers, which leave the syncing to those."""
    metrics = (part for part in module.modules() if isinstance(part, Metric))
    return [metric for metric in metrics if not isinstance(metric, WrapperMetric)]

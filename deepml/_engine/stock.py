"""Asking any torchmetrics metric, ours or not, for what its public methods do not offer."""

import contextlib
from collections.abc import Iterator

from torch import nn
from torchmetrics import Metric
from torchmetrics.wrappers.abstract import WrapperMetric

from deepml._engine import collectives
from deepml._engine.adapter import SlotMetric


def grows(module: nn.Module) -> bool:
    """Whether the state grows with the data, here or in a wrapped metric."""
    states = (state for metric in _metrics(module) for state in metric._defaults.values())
    return any(isinstance(state, list) for state in states)


@contextlib.contextmanager
def computing(module: nn.Module, *, sync: bool) -> Iterator[None]:
    """Make `compute` of any metric local, or else safe for a process that saw no data."""
    before = [(metric, metric._to_sync, metric.dist_sync_fn) for metric in _metrics(module)]
    for metric, to_sync, gather in before:
        metric._to_sync, metric._computed = to_sync and sync, None
        if not isinstance(metric, SlotMetric):
            metric.dist_sync_fn = gather or collectives.gather_any_shapes
    try:
        yield
    finally:
        for metric, to_sync, gather in before:
            metric._to_sync, metric.dist_sync_fn = to_sync, gather
            if not sync:
                metric._computed = None


def _metrics(module: nn.Module) -> list[Metric]:
    """Wrappers leave the syncing to the metrics inside them."""
    found = (part for part in module.modules() if isinstance(part, Metric))
    return [metric for metric in found if not isinstance(metric, WrapperMetric)]

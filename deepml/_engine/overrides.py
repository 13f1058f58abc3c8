"""Tells our methods from a user's overrides, and wraps those as torchmetrics would."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from deepml._batch.devices import on_host

F = TypeVar("F", bound=Callable[..., Any])


def built_in(method: F) -> F:
    """Mark a method of ours."""
    vars(method)["is_built_in"] = True
    return method


def is_built_in(method: Any) -> bool:
    return getattr(method, "is_built_in", False)


def wrap(kind: Any) -> None:
    """Wrap the `update` and `compute` of a new class, where they are a user's."""
    if not is_built_in(kind.compute):
        kind.compute = synced(kind.compute)
    if not is_built_in(kind.update):
        kind.update = _counted_once(kind.update)
        if is_built_in(kind.forward):  # That `update` may take more than preds and target.
            kind.forward = kind._stock_forward


def synced(compute: F) -> F:
    """Wrap a `compute` so that it sees the states of all processes."""

    @functools.wraps(compute)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(wrapped)(self, *args, **kwargs)
        # On a GPU, a graph may have replayed an update since the value was cached.
        caches = type(self).compute is wrapped and (on_host(self._tally) or not self._can_replay)
        if caches and self._computed is not None:
            return self._computed
        with self._all_processes():
            value = compute(self, *args, **kwargs)
            if not is_built_in(wrapped):  # A user's value may be a view of a buffer.
                value = tree_map_only(torch.Tensor, torch.Tensor.clone, value)
        if caches and self.compute_with_cache:
            self._computed = value
        return value

    return wrapped  # type: ignore[return-value]


def _counted_once(update: Callable[..., None]) -> Callable[..., None]:
    """Wrap an `update` so that it counts as one, however often it calls ours."""

    @functools.wraps(update)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(wrapped)(self, *args, **kwargs)
        self._computed, count = None, self._update_count
        with torch.set_grad_enabled(self._enable_grad):
            update(self, *args, **kwargs)
        self._update_count = count + 1
        if self.compute_on_cpu:
            self._move_list_states_to_cpu()

    return wrapped

"""What `torch.compile` traces in the place of an update. Importing it imports the compiler.

It reads nothing that a batch or a `reset` changes, so neither recompiles the step.
"""

from typing import Any

import torch
from torch import Tensor

from deepml._batch.devices import on_host
from deepml._batch.upsampled import Upsampled
from deepml._engine import compiled
from deepml._engine.arguments import is_ours


def feed(owner: Any, preds: Any, target: Any, info: dict[str, Any], scored: bool) -> Any:
    """Put a metric's or a set's `_feed` into the graph, as one operation."""
    metrics, has_others = owner._graph_members()
    given = {"preds": preds, "target": target}
    given.update({name: part for name, part in info.items() if part is not None})
    align_corners = None
    if isinstance(preds, Upsampled):
        given["preds"], align_corners = preds.logits, preds.align_corners
    tensors = [part.detach() for part in given.values() if isinstance(part, Tensor)]
    all_ours = not has_others
    likes = [_value_like(metric._handle.key) for metric in metrics] if scored and all_ours else []
    if len(tensors) < len(given) or (scored and not (likes and all(likes))):
        return torch.compiler.disable(owner._feed)(preds, target, info, scored)

    device, token = tensors[1 if tensors[0].is_cpu else 0].device, owner._handle.token
    values = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in likes]
    arguments = values, tensors, " ".join(given), align_corners
    can_replay = all_ours and all(_fits_a_cuda_graph(metric) for metric in metrics)
    buffers = [getattr(each, name) for each in metrics if can_replay for name in each._specs]
    if (
        buffers
        and all(part.device == device for part in [token, *tensors, *buffers])
        and not on_host(token)
    ):
        compiled.count(token, buffers, *arguments)
    else:
        compiled.update(owner._handle.order, token, *arguments)
    for metric, value in zip(metrics[: len(values)], values, strict=True):
        object.__setattr__(metric, "_forward_cache", value)
    return values


def _fits_a_cuda_graph(metric: Any) -> bool:
    """Tell whether an update can be captured. A user's formula might wait for the device."""
    return is_ours(type(metric)) and metric._can_replay and not metric.dist_sync_on_step


@torch.compiler.assume_constant_result
def _value_like(key: str) -> Any:
    """Return the shape and dtype of such a metric's value, or None if that is no tensor."""
    metric: Any = next(each for each in compiled.HANDLES.values() if each.key == key).owner()
    value = metric._value(metric._zeros(metric.device), False)
    if not isinstance(value, Tensor):
        return None
    return tuple(value.shape), torch.float32 if value.is_floating_point() else value.dtype

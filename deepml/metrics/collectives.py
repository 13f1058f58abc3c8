"""Combining one tensor from each process."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors


def total(part: Tensor, gather: Callable[..., Any], group: Any) -> Tensor:
    if gather is not gather_all_tensors:
        return torch.stack(gathered(part, gather, group)).sum(0)
    summed = part.to(_wire(part, group), copy=True)
    dist.all_reduce(summed, group=group)
    return summed.to(part.device)


def gathered(part: Tensor, gather: Callable[..., Any], group: Any) -> list[Tensor]:
    sent = part.to(_wire(part, group)) if gather is gather_all_tensors else part
    return [received.to(part.device) for received in gather(sent, group=group)]


def _wire(part: Tensor, group: Any) -> torch.device:
    """NCCL moves only CUDA tensors, and the state of a process without data is on the CPU."""
    if part.is_cpu and dist.get_backend(group) == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return part.device


def gather_objects(own: Any, group: Any = None) -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return [own]
    everyone = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group)
    return everyone


def gather_any_shapes(part: Tensor, group: Any = None) -> list[Tensor]:
    """For stock metrics, whose gather aborts if an empty list state has another dtype or rank."""
    parts = gather_objects(part.cpu().clone(), group)
    return [received.to(part.device) for received in [p for p in parts if p.numel()] or parts]

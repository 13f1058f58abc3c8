"""Combining one tensor from each process."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from deepml._batch.devices import moved

_CPU = torch.device("cpu")


class Route(NamedTuple):
    """How a metric reaches the other processes. `home` is the device that it lives on."""

    gather: Callable[..., Any]
    group: Any
    home: torch.device

    def total(self, part: Tensor) -> Tensor:
        if self.gather is not gather_all_tensors:
            return torch.stack(self.gathered(part)).sum(0)
        summed = part.to(wire(self.group, self.home), copy=True)
        dist.all_reduce(summed, group=self.group)
        return moved(summed, part.device)

    def gathered(self, part: Tensor) -> list[Tensor]:
        is_stock = self.gather is gather_all_tensors
        sent = moved(part, wire(self.group, self.home)) if is_stock else part
        return [moved(received, part.device) for received in self.gather(sent, group=self.group)]


def wire(group: Any, home: torch.device) -> torch.device:
    """Choose the device on which this process sends. `home` is where its metric lives.

    The kind of device follows from the group alone. A process without data has its state on the
    CPU, and still has to use the same backend as the others.
    """
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    if home.type in kinds:
        return home
    if bound := getattr(group or dist.group.WORLD, "bound_device_id", None):
        return bound
    # Unless the script has chosen a device, the current one is the first on every process.
    devices = torch.get_device_module(kinds[0])
    local = int(os.environ.get("LOCAL_RANK", 0)) % devices.device_count()
    return torch.device(kinds[0], devices.current_device() or local)


def gather_objects(own: Any, group: Any = None, home: torch.device = _CPU) -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return [own]
    everyone, device = [None] * dist.get_world_size(group), wire(group, home)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        dist.all_gather_object(everyone, own, group)
    return everyone


def gather_any_shapes(part: Tensor, group: Any = None) -> list[Tensor]:
    """Gather for stock metrics, whose own gather aborts on an empty state of another dtype."""
    parts = gather_objects(part.cpu().clone(), group, part.device)
    return [moved(received, part.device) for received in [p for p in parts if p.numel()] or parts]

"""One named part of a metric's state: how it starts, merges, moves and syncs."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepml._batch.devices import moved, wide_float
from deepml._engine import collectives

# One tensor for each part, in the order of their declaration.
State = Sequence[Tensor]
Merge = Callable[[Tensor], Tensor]
# What a metric holds for a part: its buffer, or a list of tensors if the part grows.
Held = Any

# Held while state is read or changed, which takes microseconds. Batches are measured outside it.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


class StateSpec(NamedTuple):
    """Describes one part. Batches are summed, unless it grows by rows or `merge` reduces them."""

    empty: Tensor
    grows: bool
    merge: Merge | None = None
    stays_on_host: bool = False

    def checked(self, name: str, value: Tensor) -> Tensor:
        """Return the value if it has the buffer's shape. Nothing is broadcast into a state."""
        if value.shape != self.empty.shape:
            raise ValueError(f"{name} needs the shape {self.empty.shape}, got {value.shape}.")
        return value

    def moved_to(self, held: Held, device: torch.device) -> Held:
        """Return the part on that device. What was on the meta device starts empty."""
        if self.grows:
            rows = (part for part in held if device.type == "meta" or not part.is_meta)
            return [self._placed(part, device) for part in rows]
        return held if held.device == device else self.allocate(device, held)

    def zeros(self, device: torch.device) -> Tensor:
        device = torch.device("cpu") if self.stays_on_host else device
        dtype = wide_float(device) if self.empty.dtype == torch.float64 else self.empty.dtype
        return torch.zeros(self.empty.shape, dtype=dtype, device=device)

    def allocate(self, device: torch.device, values: Tensor | None = None) -> Tensor:
        """Return a new buffer, which may also be changed outside of inference mode."""
        with torch.inference_mode(False):
            buffer = self.zeros(device)
        if values is not None and not values.is_meta:
            buffer.copy_(moved(values, device))
        if buffer.is_cuda:  # Or else torch.compile keeps the update out of its CUDA graphs.
            torch._dynamo.mark_static_address(buffer, guard=False)
        return buffer

    def copied(self, held: Held, device: torch.device) -> Tensor:
        """Return the part as one tensor that shares no memory with the metric."""
        if not self.grows:
            return held.clone()
        return torch.cat(held) if held else self.zeros(device)

    def merged(self, parts: Sequence[Tensor]) -> Tensor:
        if self.grows:
            return torch.cat(list(parts))
        stacked = torch.stack(list(parts))
        return self.merge(stacked) if self.merge else stacked.sum(0)

    def synced(self, part: Tensor, route: collectives.Route) -> Tensor:
        """Return all processes' parts as one."""
        if self.grows:
            # Every process has to send the same dtype, also one that saw no data.
            part = part.to(self.zeros(part.device).dtype)
        return self.merged(route.gathered(part)) if self.grows or self.merge else route.total(part)

    def _placed(self, part: Tensor, device: torch.device) -> Tensor:
        return part.cpu() if self.stays_on_host else moved(part, device)

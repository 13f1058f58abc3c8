"""One named part of a metric's state: how it starts, merges, moves and syncs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepml._batch.devices import moved
from deepml._engine import collectives

# One tensor for each slot, in the order of their declaration.
State = Sequence[Tensor]
Merge = Callable[[Tensor], Tensor]
# What a metric holds for a slot: a tensor, or a list of them if the slot grows.
Held = Any


class Slot(NamedTuple):
    """Parts are summed, unless the slot grows by rows or `merge` reduces a stack of them."""

    empty: Tensor
    grows: bool
    merge: Merge | None = None
    stays_on_host: bool = False

    def start(self, device: torch.device) -> Held:
        return [] if self.grows else self._placed(self.empty, device)

    def joined(self, held: Held, device: torch.device) -> Tensor:
        if not isinstance(held, list):
            return held
        return torch.cat(held) if held else self._placed(self.empty, device)

    def merged(self, parts: Sequence[Tensor]) -> Tensor:
        if self.grows:
            return torch.cat(list(parts))
        stacked = torch.stack(list(parts))
        return self.merge(stacked) if self.merge else stacked.sum(0)

    def moved_to(self, held: Held, device: torch.device) -> Held:
        """What was on the meta device has no values, and starts anew."""
        if not self.grows:
            return self._placed(self.empty if held.is_meta else held, device)
        rows = (part for part in held if device.type == "meta" or not part.is_meta)
        return [self._placed(part, device) for part in rows]

    def synced(self, part: Tensor, route: collectives.Route) -> Tensor:
        """All processes' parts as one."""
        if self.grows:
            # Every process has to send the same dtype, also one that saw no data.
            part = part.to(self._placed(self.empty, part.device).dtype)
        return self.merged(route.gathered(part)) if self.grows or self.merge else route.total(part)

    def _placed(self, part: Tensor, device: torch.device) -> Tensor:
        return part.cpu() if self.stays_on_host else moved(part, device)

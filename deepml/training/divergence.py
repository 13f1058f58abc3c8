"""Ending a run whose weights are no longer numbers, before they replace a good checkpoint."""

import torch
from torch import Tensor, nn

from deepml._engine.collectives import gather_objects


class FiniteWeights:
    """A mask or a placeholder that has never been finite is left alone."""

    def __init__(self) -> None:
        self._were_finite: set[str] = set()

    def look(self, module: nn.Module) -> list[str]:
        """The names of the tensors that have gone bad."""
        bad = []
        for name, tensor in module.state_dict(keep_vars=True).items():
            if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
                continue
            if nn.parameter.is_lazy(tensor) or _is_finite(tensor):
                self._were_finite.add(name)
            elif name in self._were_finite or (tensor.requires_grad and tensor.isnan().any()):
                bad.append(name)
        return bad

    def check(self, module: nn.Module, epoch: int) -> None:
        """Raises on every process if the weights of any have gone bad."""
        if bad := [name for names in gather_objects(self.look(module)) for name in names]:
            raise FloatingPointError(
                f"In epoch {epoch}, {bad[0]} became NaN or infinite. That epoch was not recorded "
                "or saved. Look for NaN in the data or the loss, or lower the learning rate; "
                "resume=True then goes on from the last checkpoint."
            )


def _is_finite(tensor: Tensor) -> bool:
    unreadable = tensor.layout != torch.strided or tensor.element_size() == 1  # Sparse, or 8-bit.
    return unreadable or bool(tensor.isfinite().all())

"""Terms that take more of each entry than its class's counts keep."""

import torch
from torch import Tensor

from deepml._batch.devices import wide_float
from deepml._batch.options import Settings
from deepml._engine.faults import refuse_bad_values
from deepml._engine.source import Source
from deepml._engine.state import State
from deepml._kernels import decode
from deepml._per_sample.base import Values


def top_k_terms(source: Source, settings: Settings) -> State:
    """The flags, and (N, 1, right | counted, 1)."""
    flags, target, predicted = _decoded(source, settings)
    marks = torch.stack([(target >= 0) & (predicted == target), target >= 0], 1)
    return flags, marks.sum(2, dtype=wide_float(target.device))[:, None, :, None]


def share_right(sums: Tensor) -> Values:
    return Values(sums[:, 0, 0] / sums[:, 1, 0], None)


def cost_terms(source: Source, settings: Settings, costs: Tensor) -> State:
    """The flags, and (N, 1, cost | predicted | targets, C). A cost goes to its target's class.

    `costs` is (C, C + 1), with a last column for a prediction of the void.
    """
    flags, target, predicted = _decoded(source, settings)
    classes, counted = len(costs), (target >= 0).to(costs.dtype)
    target, predicted = target.clamp(min=0), predicted.where(predicted >= 0, classes)
    parts = (target, costs[target, predicted] * counted), (predicted, counted), (target, counted)
    sums = [costs.new_zeros(len(target), classes + 1).scatter_add_(1, *part) for part in parts]
    return flags, torch.stack(sums, 1)[:, None, :, :-1]


def _decoded(source: Source, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """The flags, and the (N, P) codes of a multiclass task's targets and predictions."""
    batch = source.batch(settings)
    target = decode.targets(batch.target, batch.plan)
    predicted = decode.predictions(batch, target)[0] if target.numel() else target
    flags = decode.flags(batch, target, predicted).sum(0)
    refuse_bad_values(batch, flags)
    return flags, target[:, 0], predicted[:, 0]

"""Terms that take more of each entry than its class's counts keep."""

import torch
from torch import Tensor

from deepml._batch.devices import wide_float
from deepml._batch.options import Settings
from deepml._engine.faults import refuse_bad_values
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels import decode
from deepml._per_sample.base import Values


def right_terms(source: Source, settings: Settings) -> State:
    """The flags, and (N, readings, right | counted, 1). Only a threshold has two readings."""
    flags, target, predicted = _decoded(source, settings)
    counted = (target >= 0).expand(1 if settings.task == "multiclass" else 2, -1, -1)
    marks = torch.stack([counted & (predicted == target), counted], 2)
    return flags, marks.sum(3, dtype=wide_float(target.device)).transpose(0, 1)[..., None]


def share_right(sums: Tensor) -> Values:
    return Values(sums[:, 0, 0] / sums[:, 1, 0], None)


def cost_terms(source: Source, settings: Settings, costs: Tensor) -> State:
    """The flags, and (N, 1, cost | predicted | targets, C). A cost goes to its target's class.

    `costs` is (C, C + 1), with a last column for a prediction of the void.
    """
    flags, target, predicted = _decoded(source, settings)
    classes, counted = len(costs), (target >= 0).to(costs.dtype)
    target, predicted = target.clamp(min=0), predicted[0].where(predicted[0] >= 0, classes)
    parts = (target, costs[target, predicted] * counted), (predicted, counted), (target, counted)
    sums = [costs.new_zeros(len(target), classes + 1).scatter_add_(1, *part) for part in parts]
    return flags, torch.stack(sums, 1)[:, None, :, :-1]


def _decoded(source: Source, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """The flags, and the codes of the targets (N, P) and of the predictions (readings, N, P)."""
    batch = source.batch(settings)
    target = decode.targets(batch.target, batch.plan)
    predicted = decode.predictions(batch, target) if target.numel() else target[None]
    flags = decode.flags(batch, target, predicted[0]).sum(0)
    refuse_bad_values(batch, flags)
    return flags, target.flatten(1), predicted.flatten(2)

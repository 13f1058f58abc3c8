"""The tally of a batch whose samples have weights, entry by entry.

It is for samples with fewer entries than a tally has cells. Larger ones are counted by the fast
kernels, each on its own, and then weighed.
"""

import torch
from torch import Tensor

from deepml._batch.tally import VOID
from deepml._batch.tensors import Batch
from deepml._kernels import decode


def count(batch: Batch, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The flags, which count entries, and the cells."""
    plan, (layout, classes) = batch.plan, batch.plan.form
    target = decode.targets(batch.target, plan)
    predicted = decode.predictions(batch, target).long()
    flags = decode.flags(batch, target, predicted[0]).sum(0)
    counted, void = (target >= 0) & (predicted >= VOID), predicted == VOID
    readings = torch.arange(2, device=target.device).view(2, 1, 1, 1)

    if layout == "matrix":
        cells = target * (classes + 1) + predicted.masked_fill(void, classes)
    elif layout == "totals":
        cells = 2 * readings + (predicted == target).long()
    elif layout == "binary":
        channels = torch.arange(classes, device=target.device).view(-1, 1)
        rows = (readings * classes + channels) * 2 + target
        cells = 3 * rows + predicted.masked_fill(void, 2)
    else:
        cells = torch.stack([target, classes + predicted[0], 2 * classes + target])
        counted = counted & torch.stack([predicted[0] == target, ~void[0], counted[0]])

    # One more cell takes the entries that do not count.
    totals = weights.new_zeros(plan.form.size + 1)
    cells = cells.where(counted, plan.form.size)
    totals.scatter_add_(0, cells.flatten(), weights.view(-1, 1, 1).expand_as(cells).flatten())
    return flags, totals[:-1]

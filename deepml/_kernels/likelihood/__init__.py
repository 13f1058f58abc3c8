"""How far predicted probabilities are from the targets, without a softmax of the whole batch."""

import torch
from torch import Tensor

from deepml._batch.tally import FLAGS
from deepml._batch.tensors import Batch
from deepml._kernels import fused
from deepml._kernels.fused import tiles
from deepml._kernels.likelihood import losses
from deepml._kernels.likelihood.losses import ScoringRule

# The fused kernel compares each entry with every bin.
_MOST_FUSED_BINS = 1024


def by_sample(batch: Batch, rule: ScoringRule) -> tuple[Tensor, Tensor]:
    """Return the flags, and (N, 3): the loss as probabilities and as logits, and the entries."""
    if rule == "log" and (launch := fused_launch(batch, by_sample=True)):
        samples, zeros = batch.plan.preds_shape[0], batch.raw_preds.new_zeros
        counts = zeros(samples, FLAGS + 1, dtype=torch.int64)
        sums = zeros(samples, 2, dtype=torch.float64)
        launch(counts, sums)
        return counts[:, :FLAGS].sum(0), torch.cat([sums, counts[:, FLAGS:]], 1)
    return losses.by_sample(batch, rule)


def fused_launch(batch: Batch, bins: int = 0, by_sample: bool = False) -> fused.Launch | None:
    """Return a call that adds to the two states of a log loss or, with bins, of a calibration."""
    if batch.plan.scores and bins <= _MOST_FUSED_BINS and fused.is_chosen(batch.raw_preds.device):
        return fused.launch_for(_launcher, batch, bins, by_sample)
    return None


def _launcher(batch: Batch, bins: int, by_sample: bool) -> fused.Launcher | None:
    from deepml._kernels.likelihood.triton import Launcher

    is_multilabel = batch.plan.target_shape[1] > 1
    if bins and is_multilabel:
        grid = tiles.grid_of(batch, "channel")
    else:
        grid = tiles.grid_of(batch, "sample" if by_sample else None, is_multilabel)
    return grid and Launcher(batch, grid, bins, by_sample)

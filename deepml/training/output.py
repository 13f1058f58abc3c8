"""What `predict` gives the Trainer for one batch."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Output:
    """A batch's predictions and target, with its loss and what is known about its samples.

    Samples are counted by `preds` if that is a tensor, or else by the inputs. So a target may be a
    list with one item an image. Target tensors that all have the batch's length are several
    outputs. If a batch fits both ways, its `DataLoader` decides. Without one, a list of inputs
    is one item a sample, and a tuple is several inputs.

    Args:
        preds: What the metrics and the criterion get, (N, ...), or an `Upsampled`.
        target: Likewise.
        loss: The batch's mean loss. It takes the criterion's place.
        loss_weight: What that mean divided by, such as the tokens that are no padding. By default
            the samples. It weighs the batch in the epoch's loss, in `logs`, and in accumulation.
        logs: Numbers, whose means over an epoch become `train_<key>` and `val_<key>`.
        ids: A unique integer, string or path for each sample, by which reports name it.
        groups: Each sample's patient, video or the like.
        spacing: Each sample's voxel size, for the metrics of surfaces.
        sample_weight: Each sample's weight in the metrics built for weights, but not in the loss.

    >>> import torch
    >>> from deepml import Trainer
    >>> def predict(model, batch):
    ...     preds = model(batch["x"])
    ...     error = preds - batch["y"]
    ...     return Output(preds, batch["y"], loss=error.abs().mean(), logs={"bias": error.mean()})
    >>> batches = [{"x": torch.tensor([1.0, 2.0]), "y": torch.tensor([4.0, 1.0])}]
    >>> Trainer(torch.nn.Identity(), None, predict=predict, progress=False).evaluate(batches)
    {'loss': 2.0, 'bias': -1.0}
    """

    preds: Any
    target: Any
    _: dataclasses.KW_ONLY
    loss: Tensor | None = None
    loss_weight: Tensor | float | None = None
    logs: Mapping[str, Tensor | float] | None = None
    ids: Any = None
    groups: Any = None
    spacing: Any = None
    sample_weight: Any = None

"""What the mean of a loss divides by, so that batches can be weighed into the data set's loss."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from deepml._batch.devices import on_host, wide_float

Weight = Tensor | float


def option(criterion: Any, name: str, default: Any) -> Any:
    if isinstance(criterion, functools.partial):
        return criterion.keywords.get(name, default)
    return getattr(criterion, name, default)


def takes_classes(criterion: Any) -> bool:
    function = criterion.func if isinstance(criterion, functools.partial) else criterion
    return isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss) or (
        function is functional.cross_entropy or function is functional.nll_loss
    )


def class_weight(criterion: Any, target: Tensor) -> Weight:
    """Return what a criterion on classes divides by: the summed weights of its counted targets."""
    if target.is_floating_point():
        return target.numel() // target.shape[1]
    target = target.long()
    counted = target != option(criterion, "ignore_index", -100)
    if (weights := option(criterion, "weight", None)) is not None:
        return (weights[target * counted] * counted).sum(dtype=wide_float(target.device))
    return int(counted.count_nonzero()) if on_host(target) else counted.sum()

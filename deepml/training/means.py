"""The means of the loss and of `logs` over an epoch."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from deepml._batch.devices import on_host, wide_float
from deepml._batch.losses import Weight
from deepml.training.forward import Step

# For each key, the weighted total and the weight.
Parts = dict[str, tuple[float, float]]


class Means:
    """The sums stay on the device until they are asked for."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Any, Weight]] = {}

    def add(self, step: Step) -> None:
        if step.loss is not None:
            self._add("loss", step.loss, step.weight, step.is_sum)
        for key, value in step.logs.items():
            self._add(key, value, step.samples if step.output.loss_weight is None else step.weight)

    def _add(self, key: str, value: Tensor, weight: Weight, is_sum: bool = False) -> None:
        total, seen = self._sums.get(key, (0.0, 0))
        if isinstance(weight, Tensor) or weight:  # A mean of nothing is NaN.
            wide = value.item() if on_host(value) else value.detach().to(wide_float(value.device))
            total = total + (wide if is_sum else wide * weight)
        self._sums[key] = total, seen + weight

    def parts(self) -> Parts:
        return {key: (float(total), float(seen)) for key, (total, seen) in self._sums.items()}


def pooled(processes: Iterable[Parts]) -> dict[str, float]:
    sums: Parts = {}
    for parts in processes:
        for key, (total, weight) in parts.items():
            earlier = sums.get(key, (0.0, 0.0))
            sums[key] = earlier[0] + total, earlier[1] + weight
    return {key: total / weight if weight else math.nan for key, (total, weight) in sums.items()}

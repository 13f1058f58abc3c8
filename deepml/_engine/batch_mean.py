"""A plain module as a metric, and any metric's value as named scalars."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deepml._batch import losses
from deepml._batch.devices import wide_float
from deepml._batch.samples import count_samples
from deepml._engine.collectives import gather_objects
from deepml._engine.states import LOCK


def scalars(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and not value.ndim:
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from scalars(f"{name}/{key}" if name else str(key), item)
    elif isinstance(value, list | tuple):
        yield from scalars(name, dict(enumerate(value)))
    elif value is not None:
        value = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, float))
        if value.numel() == 1:
            yield name, value.reshape(())
        elif value.ndim == 1:
            yield from scalars(name, value.unbind())


class BatchMean(nn.Module):
    """A plain module's batch values, weighted by samples, or a loss by what it divides by."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.reset()

    def reset(self) -> None:
        self.sums: dict[str, tuple[Tensor, losses.Weight]] = {}

    def update(self, preds: Any, target: Any, **info: Any) -> None:
        self(preds, target, **info)

    def forward(self, preds: Any, target: Any, **info: Any) -> Any:
        if losses.takes_classes(self.module) and not target.is_floating_point():
            target = target.long()
        values = dict(scalars("", self.module(preds, target, **info)))
        if not values:
            raise ValueError("Its forward must return a scalar, a vector or a dict of them.")
        weight: losses.Weight = count_samples(preds, target)
        reduction = losses.option(self.module, "reduction", None)
        if "sample_weight" in info:
            weight = info["sample_weight"].sum()
        elif losses.takes_classes(self.module) and reduction != "none":
            weight = losses.class_weight(self.module, target)
        with LOCK:
            sums = dict(self.sums)
            for name, value in values.items():
                total, seen = sums.get(name, (0, 0))
                value = value.detach().to(wide_float(value.device))
                value = value if reduction == "sum" else value * weight
                # The mean of a batch that is all void is 0/0.
                counted = torch.where(value.new_ones(()) * weight > 0, value, 0)
                sums[name] = total + counted, seen + weight
            self.sums = sums
        return values.get("", values)

    def _own(self) -> dict[str, tuple[float, float]]:
        return {name: (total.item(), float(seen)) for name, (total, seen) in self.sums.items()}

    def compute(self) -> Any:
        return self._mean(gather_objects(self._own()))

    def local_mean(self) -> Any:
        return self._mean([self._own()])

    @staticmethod
    def _mean(parts: list[dict[str, tuple[float, float]]]) -> Any:
        means = {}
        for name in dict.fromkeys(name for part in parts for name in part):
            totals, seen = zip(*(part[name] for part in parts if name in part), strict=True)
            means[name] = torch.tensor(sum(totals) / (sum(seen) or torch.nan), dtype=torch.float32)
        return means.get("", means or torch.tensor(torch.nan, dtype=torch.float32))

"""Resampling samples or whole groups. A resample is one weight for each sample."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch.arguments import positive_int
from deepml.reports.names import Names, sort_key

# Resamples are drawn this many weights at a time, which bounds the memory.
_WEIGHTS_AT_ONCE = 2**22


class Interval(NamedTuple):
    value: float
    low: float
    high: float


class Resampling(NamedTuple):
    level: float
    resamples: int
    seed: int

    def weights(self, names: Names) -> Iterator[Tensor]:
        """(some resamples, N) at a time. Nothing if there are no two units to choose from."""
        if not 0 < self.level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, got {self.level!r}.")
        resamples = positive_int("resamples", self.resamples)
        groups = names.groups or names.ids
        places = {group: place for place, group in enumerate(sorted(set(groups), key=sort_key))}
        units, unit_of_sample = len(places), np.array([places[group] for group in groups])
        if units < 2:
            return
        generator = np.random.default_rng(self.seed)
        step = max(1, min(256, _WEIGHTS_AT_ONCE // len(groups)))
        for start in range(0, resamples, step):
            draws = generator.integers(units, size=(min(step, resamples - start), units))
            weights = np.array([np.bincount(row, minlength=units) for row in draws], np.float64)
            yield torch.from_numpy(weights[:, unit_of_sample] if names.groups else weights)

    def interval(self, value: Tensor, resampled: list[Tensor]) -> Tensor:
        """(value | low | high, ...), by percentiles. A resample without a score is skipped."""
        tail = (1 - self.level) / 2
        draws = torch.cat([*resampled, torch.full_like(value, torch.nan)[None]]).numpy()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # All NaN gives NaN, as it should.
            ends = np.nanquantile(draws, [tail, 1 - tail], axis=0)
        return torch.cat([value[None], torch.from_numpy(ends)])

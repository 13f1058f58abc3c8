"""A report's rows at one moment, and the scores that are read from them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from deepml._batch.arguments import one_of
from deepml._engine.averaging import Counts
from deepml.reports.bootstrap import Resampling
from deepml.reports.names import Names


class Scores(NamedTuple):
    """By key: (resamples,) in `overall`, and (resamples, classes) in `by_class`."""

    overall: dict[str, Tensor]
    by_class: dict[str, Tensor]


class Samples(ABC):
    """A report's rows under one reading of its scores."""

    targets: Tensor  # (N, ...): what two reports on one data set have in common

    @abstractmethod
    def scores(self, weights: Tensor) -> Scores:
        """Every score, with each sample counted as often as (resamples, N) `weights` say."""

    @abstractmethod
    def each(self, key: str, label: int | None) -> Tensor:
        """(N,): each sample's own score, overall or for one class. NaN if it has none."""

    @abstractmethod
    def support(self) -> dict[str, Tensor]:
        """The table's columns of counts, each (classes,)."""

    @abstractmethod
    def pooled(self) -> Counts:
        """Each (classes,)."""

    def as_given(self, dtype: torch.dtype = torch.float64) -> Scores:
        return self.scores(self.targets.new_ones(1, len(self.targets), dtype=dtype))


class Snapshot(NamedTuple):
    """A report over all processes, on the CPU, in the order of its ids."""

    samples: Samples
    names: Names
    spoiled: bool  # by a NaN score

    def scores(self, resampling: Resampling | None = None) -> Iterator[Scores]:
        """The scores as given, or else one item for each run of resamples."""
        if resampling is None:
            found = iter([self.samples.as_given()])
        else:
            found = map(self.samples.scores, resampling.weights(self.names))
        if self.spoiled:
            found = (Scores(*({k: v * math.nan for k, v in d.items()} for d in s)) for s in found)
        return found


def pick(scores: Scores, key: str, label: int | None) -> Tensor:
    if label is None:
        one_of("The score", key, tuple(scores.overall))
        return scores.overall[key]
    one_of("A class's score", key, tuple(scores.by_class))
    return scores.by_class[key][:, label].clone()  # A view would keep all classes alive.

"""A report's rows at one moment, and the scores that are read from them."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch.arguments import one_of, positive_int
from deepml._batch.samples import in_range
from deepml._batch.tally import Vote
from deepml._engine.names import Names
from deepml._per_sample.base import Rows, Samples, Score, Scoring, Values
from deepml._per_sample.sums import Weights
from deepml._stats.intervals import Estimate, Traits, measure
from deepml._stats.resampling import Array, LeftOut, Resampling, Scorer

SAMPLE_WEIGHT = "sample_weight"


class Interval(NamedTuple):
    value: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Asked:
    """The options of an interval or a test."""

    level: float = 0.95
    resamples: int = 2000
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, got {self.level!r}.")
        object.__setattr__(self, "resamples", positive_int("resamples", self.resamples))


class ScoresByKey:
    """Each key's score of some rows, made when it is first needed."""

    def __init__(
        self, scorings: Mapping[str, Scoring], rows: Mapping[str, Tensor], logits: Vote
    ) -> None:
        self.scorings, self.rows, self._logits = scorings, rows, logits
        self._weights = in_range(rows[SAMPLE_WEIGHT]) if SAMPLE_WEIGHT in rows else None
        self._samples: dict[Hashable, Samples] = {}
        self._scores: dict[str, Score] = {}

    def __getitem__(self, key: str) -> Score:
        if key not in self._scores:
            one_of("The score", key, tuple(self.scorings))
            self._scores[key] = self.scorings[key].score(self.samples(self.scorings[key].rows))
        return self._scores[key]

    def samples(self, rows: Rows) -> Any:
        if rows.reading() not in self._samples:
            logits = self._logits if rows.from_logits is None else rows.from_logits
            kept = [self.rows[name] for name in rows.empty]
            self._samples[rows.reading()] = rows.samples(kept, logits, self._weights)
        return self._samples[rows.reading()]

    def under(self, key: str, weights: Weights) -> Values:
        values = self[key].under(weights)
        return values if self.scorings[key].by_class else values._replace(by_class=None)


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """A report over all processes, on the CPU, in the order of its ids."""

    scores: ScoresByKey
    names: Names
    spoiled: bool  # by a NaN score
    _traits: dict[str, tuple[Traits, Traits | None]] = dataclasses.field(default_factory=dict)

    def resampling(self, asked: Asked) -> Resampling:
        return Resampling(self.names.unit_of_sample, asked.resamples, asked.seed)

    def has_classes(self, key: str) -> bool:
        return self._basis(key)[1] is not None

    def traits(self, key: str, label: int | None) -> Traits:
        overall, by_class = self._basis(key)
        if label is None:
            return overall.for_each(1)
        if by_class is None:
            one_of("A class's score", key, tuple(filter(self.has_classes, self.scores.scorings)))
        assert by_class is not None
        return Traits(*(np.ravel(part)[[label if np.size(part) > 1 else 0]] for part in by_class))

    def scorer(self, score: Score, label: int | None) -> Scorer:
        return lambda weights: self._finished(score.one_under(_taken(weights), label)[:, None])

    def estimate(self, key: str, label: int | None, asked: Asked) -> Estimate:
        scorer = self.scorer(self.scores[key], label)
        return measure(scorer, self.traits(key, label), self.resampling(asked))

    def estimate_all(self, key: str, classes: int, asked: Asked) -> Estimate:
        """The score over all classes, and after it each class's, from one pass."""
        overall, by_class = self._basis(key)
        if by_class is None:
            return self.estimate(key, None, asked)

        def scorer(weights: Array | LeftOut) -> Array:
            values: Any = self.scores[key].under(_taken(weights))
            return self._finished(torch.column_stack(values))

        parts = zip(overall.for_each(1), by_class.for_each(classes), strict=True)
        return measure(scorer, Traits(*map(np.concatenate, parts)), self.resampling(asked))

    def each(self, key: str, label: int | None) -> Array:
        """(N,): how each sample fares."""
        self.traits(key, label)
        stand_in = self.scores.scorings[key].ranked_by if label is None else None
        return self.scores[stand_in or key].each(label).numpy()

    def _basis(self, key: str) -> tuple[Traits, Traits | None]:
        if key not in self._traits:
            overall, by_class = self.scores[key].basis(self.names.unit_of_sample)
            self._traits[key] = overall, by_class if self.scores.scorings[key].by_class else None
        return self._traits[key]

    def _finished(self, scores: Tensor) -> Array:
        return scores.numpy() * math.nan if self.spoiled else scores.numpy()


def _taken(weights: Array | LeftOut) -> Weights:
    return weights if isinstance(weights, LeftOut) else torch.from_numpy(weights)

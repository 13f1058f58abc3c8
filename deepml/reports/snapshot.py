"""A report's rows at one moment, and the scores that are read from them."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from deepml._batch.arguments import one_of, positive_int
from deepml._batch.samples import in_range
from deepml._batch.tally import Vote
from deepml._engine.names import Id, Names, places
from deepml._per_sample.base import Rows, Samples, Score, Scoring, Values, taken
from deepml._per_sample.sums import Weights
from deepml._stats import on_request
from deepml._stats.intervals import Estimate, Kind, Method, Traits, measure
from deepml._stats.resampling import Array, LeftOut, Resampling, Scorer

SAMPLE_WEIGHT = "sample_weight"
Way = Literal["auto", "bca", "conservative"]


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
    method: Way = "auto"

    def __post_init__(self) -> None:
        one_of("method", self.method, get_args(Way))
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

    def of_samples(self, chosen: Sequence[int]) -> "ScoresByKey":
        return ScoresByKey(self.scorings, taken(self.rows, chosen), self._logits)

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

    def subset(self, ids: Sequence[Id]) -> "Snapshot":
        chosen, groups = places(self.names, ids), self.names.groups
        ids, groups = (
            [self.names.ids[at] for at in chosen],
            groups and [groups[at] for at in chosen],
        )
        names = dataclasses.replace(self.names, ids=ids, groups=groups, rows=None)
        return Snapshot(self.scores.of_samples(chosen), names, self.spoiled)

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
        return lambda weights: self._finished(score.one_under(_as_weights(weights), label)[:, None])

    def estimate(self, key: str, label: int | None, asked: Asked) -> Estimate:
        scorer = self.scorer(self.scores[key], label)
        found = measure(scorer, self.traits(key, label), self.resampling(asked))
        return by_method(found, scorer, [self], key, [label], asked)

    def estimate_all(self, key: str, classes: int, asked: Asked) -> Estimate:
        """The score over all classes, and after it each class's, from one pass."""
        overall, by_class = self._basis(key)
        if by_class is None:
            return self.estimate(key, None, asked)

        def scorer(weights: Array | LeftOut) -> Array:
            values: Any = self.scores[key].under(_as_weights(weights))
            return self._finished(torch.column_stack(values))

        parts = zip(overall.for_each(1), by_class.for_each(classes), strict=True)
        found = measure(scorer, Traits(*map(np.concatenate, parts)), self.resampling(asked))
        return by_method(found, scorer, [self], key, [None, *range(classes)], asked)

    def averaged_cases(self, key: str, label: int | None) -> Array | None:
        """(N, C) of a mean over cases. A share is one too, of zeros and ones."""
        score = self.scores[key]
        if (cases := score.averaged_cases(label)) is not None:
            return cases.numpy()
        overall, by_class = self._ungrouped_basis(key)
        traits = overall if label is None or by_class is None else by_class
        is_share = np.all(traits.kind == Kind.PROPORTION)
        return score.each(label).numpy()[:, None] if is_share else None

    def _ungrouped_basis(self, key: str) -> tuple[Traits, Traits | None]:
        if self.names.groups is None:
            return self._basis(key)
        return self.scores[key].basis(np.arange(len(self.names.ids)))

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


def by_method(
    found: Estimate,
    scorer: Scorer,
    runs: Sequence[Snapshot],
    key: str,
    labels: Sequence[int | None],
    asked: Asked,
) -> Estimate:
    """Our estimate of the mean over some runs, with the intervals that were asked for."""
    resampling = runs[0].resampling(asked)
    if asked.method == "auto" or not resampling.units:
        return found
    if asked.method == "bca":
        return on_request.bca(found, scorer, resampling)
    cases: list[Any] = [[run.averaged_cases(key, label) for run in runs] for label in labels]
    weight = runs[0].scores[key].samples.sample_weight
    return on_request.conservative(
        found,
        [[] if any(run is None for run in each) else each for each in cases],
        None if weight is None else weight.numpy(),
        resampling,
    )


def with_an_interval(found: Estimate, key: str) -> Estimate:
    """A page leaves such an interval out, but one that is asked for by name is refused."""
    if Method.NO_GAFFKE in found.method():
        raise ValueError(
            f'method="conservative" needs an unweighted share, or a mean over cases with two '
            f'bounds, such as Dice by image. {key!r} is neither. Use "auto" or "bca" for it.'
        )
    return found


def _as_weights(weights: Array | LeftOut) -> Weights:
    return weights if isinstance(weights, LeftOut) else torch.from_numpy(weights)

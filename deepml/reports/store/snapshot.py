"""A report's rows at one moment, and the scores and intervals that follow from them."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from deepml._batch.arguments import one_of, positive_int
from deepml._batch.samples import in_range
from deepml._batch.tally import IsLogits
from deepml._engine.names import Id, Names, places
from deepml._per_sample.base import Label, Rows, Samples, Score, Scoring, independent, taken
from deepml._stats import intervals, textbook
from deepml._stats.intervals import Estimate, Kind, Method, Traits
from deepml._stats.resampling import Array, LeftOut, Resampling, Scorer

SAMPLE_WEIGHT = "sample_weight"
IntervalMethod = Literal["auto", "bca", "conservative", "delong"]

REFUSED = {
    Method.NO_GAFFKE: (
        'method="conservative" needs an unweighted share, or a mean over cases with two bounds, '
        'such as Dice by image. {key!r} is neither. Use "auto" or "bca" for it.'
    ),
    Method.NO_DELONG: (
        'method="delong" needs the AUROC of a binary task or of one class, from a single seed, on '
        'samples without groups or weights. {key!r} is not that. Use "auto" for it.'
    ),
}


class Interval(NamedTuple):
    value: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class IntervalOptions:
    """The options of an interval or a test."""

    level: float = 0.95
    resamples: int = 2000
    seed: int = 0
    method: IntervalMethod = "auto"

    def __post_init__(self) -> None:
        one_of("method", self.method, get_args(IntervalMethod))
        if not 0 < self.level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, got {self.level!r}.")
        object.__setattr__(self, "resamples", positive_int("resamples", self.resamples))


class ScoresByKey:
    """Each key's `Score` on some rows, made when it is first needed."""

    def __init__(
        self, scorings: Mapping[str, Scoring], rows: Mapping[str, Tensor], logits: IsLogits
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
        if (identity := rows.identity()) not in self._samples:
            logits = self._logits if rows.from_logits is None else rows.from_logits
            kept = [self.rows[name] for name in rows.empty]
            self._samples[identity] = rows.samples(kept, logits, self._weights)
        return self._samples[identity]

    def of_samples(self, chosen: Sequence[int]) -> "ScoresByKey":
        return ScoresByKey(self.scorings, taken(self.rows, chosen), self._logits)


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """A report over all processes, on the CPU, in the order of its ids."""

    scores: ScoresByKey
    names: Names
    has_nan: bool  # Whether the model gave a NaN score, which makes every value NaN.
    sample_name: str = "sample"
    classes: Sequence[str] = ()
    _traits: dict[str, dict[Label, Traits]] = dataclasses.field(default_factory=dict)

    @property
    def unit_name(self) -> str:
        return self.sample_name if self.names.groups is None else "group"

    def resampling(self, options: IntervalOptions) -> Resampling:
        return Resampling(self.names.unit_of_sample, options.resamples, options.seed)

    def subset(self, ids: Sequence[Id]) -> "Snapshot":
        chosen, names = places(self.names, ids), self.names
        groups = names.groups and [names.groups[at] for at in chosen]
        ids = [names.ids[at] for at in chosen]
        names = dataclasses.replace(names, ids=ids, groups=groups, rows=None)
        scores = self.scores.of_samples(chosen)
        return Snapshot(scores, names, self.has_nan, self.sample_name, self.classes)

    def labels(self, key: str) -> list[Label]:
        """List the labels of a key: None for the overall score, then each class that has one."""
        return list(self._all_traits(key))

    def has_classes(self, key: str) -> bool:
        return len(self._all_traits(key)) > 1

    def traits(self, key: str, label: Label) -> Traits:
        """Return a score's traits, or raise if it has no value for a single class."""
        if label not in self._all_traits(key):
            one_of("A class's score", key, tuple(filter(self.has_classes, self.scores.scorings)))
        return self._all_traits(key)[label]

    def _all_traits(self, key: str) -> dict[Label, Traits]:
        if key not in self._traits:
            traits = self.scores[key].traits(self.names.unit_of_sample)
            by_class = self.scores.scorings[key].by_class
            self._traits[key] = traits if by_class else {None: traits[None]}
        return self._traits[key]

    def scorer(self, score: Score, labels: Sequence[Label]) -> Scorer:
        """Return the function from weights (R, N) to these labels' scores (R, K)."""
        columns = [0 if label is None else label + 1 for label in labels]

        def under(weights: Array | LeftOut) -> Array:
            given = weights if isinstance(weights, LeftOut) else torch.from_numpy(weights)
            if len(labels) == 1:
                values = score.one_under(given, labels[0])[:, None].numpy()
            else:
                overall_and_by_class: Any = score.under(given)
                values = torch.column_stack(overall_and_by_class).numpy()[:, columns]
            return values * math.nan if self.has_nan else values

        return under

    def sample_scores(self, key: str, label: Label) -> Array:
        """Score each sample (N,), by this key or by the one that stands in for it."""
        self.traits(key, label)
        stand_in = self.scores.scorings[key].ranked_by if label is None else None
        return self.scores[stand_in or key].each(label).numpy()

    def averaged_cases(self, key: str, label: Label) -> Array | None:
        """Return the cases (N, C) of a mean over cases. A proportion's are zeros and ones."""
        score = self.scores[key]
        if (cases := score.averaged_cases(label)) is not None:
            return cases.numpy()
        traits = self.traits(key, label)
        if self.names.groups is not None:
            traits = score.traits(np.arange(len(self.names.ids)))[label]
        return score.each(label).numpy()[:, None] if traits.kind is Kind.PROPORTION else None

    def placements(self, key: str, label: Label) -> tuple[Array, Array] | None:
        """Return what DeLong's method needs of an AUROC, or None if it does not apply."""
        score = self.scores[key]
        is_plain = independent(self.names.unit_of_sample, score.samples.sample_weight)
        return score.placements(label) if is_plain else None


Estimates = Mapping[str, Mapping[Label, Estimate]]


def estimate_key(
    runs: Sequence[Snapshot], key: str, labels: Sequence[Label], options: IntervalOptions
) -> dict[Label, Estimate]:
    """Estimate a key for each label, in one pass. Several runs give their mean, for one label."""
    resampling = runs[0].resampling(options)
    traits = [shared_traits(runs, key, label) for label in labels]
    scorers = [run.scorer(run.scores[key], labels) for run in runs]
    if len(runs) == 1:
        estimates = intervals.estimate(scorers[0], traits, resampling)
    else:
        estimates = [intervals.estimate_runs(scorers, traits[0], resampling)]
    own = dict(zip(labels, estimates, strict=True))
    if options.method == "auto" or not resampling.units:
        return own

    requested: Sequence[intervals.Requested | None]
    if options.method == "bca":
        requested = textbook.bca(estimates, intervals.averaged(scorers), resampling)
    elif options.method == "delong":
        requested = [
            textbook.delong(None if runs[1:] else runs[0].placements(key, label))
            for label in labels
        ]
    else:
        given = runs[0].scores[key].samples.sample_weight
        weight = None if given is None else given.numpy()
        requested = [
            textbook.conservative(
                each, [run.averaged_cases(key, label) for run in runs], weight, resampling
            )
            for label, each in own.items()
        ]
    return {
        label: own[label]._replace(requested=each)
        for label, each in zip(labels, requested, strict=True)
    }


def shared_traits(runs: Sequence[Snapshot], key: str, label: Label) -> Traits:
    """Return the traits of the run whose score rests on the most units."""
    return max((run.traits(key, label) for run in runs), key=lambda traits: traits.units)


def refusal(method: Method, key: str) -> ValueError:
    """Make the error for a score that the requested method does not support."""
    return ValueError(REFUSED[method].format(key=key))

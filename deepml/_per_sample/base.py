"""What a family of metrics gives a report, so that its scores get error bars.

A metric's `_scoring(context)` returns a `Scoring`, which names a `Rows` and a `Score`. `Rows`
measures what a report keeps of each sample, and turns all that was kept into `Samples`. A `Score`
is the metric's formula on those, under any sample weights, and its `Traits` select the method of
the interval. Metrics whose rows have the same names share them.

In shapes, N counts samples, C classes, and R resamples. A unit is what was sampled independently: a
sample, or a group of them.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from deepml._batch.options import Settings
from deepml._batch.tally import FLAGS, IsLogits
from deepml._engine.averaging import Averaging, Counts, Formula
from deepml._engine.source import Listed, Source
from deepml._engine.states import State
from deepml._per_sample.sums import Weights
from deepml._per_sample.wording import Wording
from deepml._stats.intervals import Kind, Traits, Wald
from deepml._stats.resampling import Array

PER_SAMPLE = "_per_sample"
Bounds = tuple[float, float]
Label = int | None  # A class's index, or None for the score over all classes.
S = TypeVar("S", bound="Samples")
T = TypeVar("T", bound="Score")


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """All samples' rows of one kind. Each tensor field has the samples in its first dimension."""

    sample_weight: Tensor | None

    def joined(self: S, other: S) -> S:
        """Return these samples, followed by the other's."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        rows = {name: part for name, part in fields.items() if isinstance(part, Tensor)}
        both = {name: torch.cat([part, getattr(other, name)]) for name, part in rows.items()}
        return dataclasses.replace(self, **both)


class Rows(ABC):
    """What a report keeps of each sample, and how it reads that from a batch."""

    # An empty tensor (0, ...) for each state, by name. Names are stored, and spell every option
    # that the rows depend on. The first state has one row a sample, and at least two dimensions. A
    # later one may have any number, if an earlier one named `name + PER_SAMPLE` counts them.
    empty: dict[str, Tensor]
    from_logits: bool | None = None
    # Whether the rows of a volume's slices add up to those of the volume.
    adds_up = False
    takes_records = False

    @abstractmethod
    def measure(self, source: Source) -> State:
        """Return a tensor that starts with the `FLAGS` fault counts, then each state's rows."""

    def measure_list(self, source: Listed) -> State:
        """Measure a list of samples one by one."""
        flags, *rows = zip(*source.each(self.measure), strict=True)
        return torch.stack([each[:FLAGS] for each in flags]).sum(0), *map(torch.cat, rows)

    @abstractmethod
    def samples(self, rows: State, logits: IsLogits, sample_weight: Tensor | None) -> Samples: ...

    def identity(self) -> Hashable:
        """Return a key that is equal for rows which give the same samples."""
        return *self.empty, self.from_logits

    def had_nan(self, rows: State) -> Tensor:
        """Mark the samples (N,) that are known to have had a NaN score."""
        return rows[0][..., None].isnan().flatten(1).any(1)

    def check_indices(self, rows: State) -> None:  # noqa: B027
        """Raise if rows from a file would send a compiled loop out of bounds."""


class Values(NamedTuple):
    overall: Tensor  # (R,)
    by_class: Tensor | None  # (R, C)


@dataclasses.dataclass(frozen=True, eq=False)
class Score(ABC):
    """One metric's formula on the samples."""

    samples: Samples

    by_case = False  # Whether it is a mean of the samples' own scores.
    counts_mistakes = False  # Whether `each` is minus a number of mistakes.

    @property
    def of_one_sample(self) -> bool:
        """Whether `each` gives the score itself of a single sample, and not a stand-in for it."""
        return True

    @property
    def ties_by_luck(self) -> bool:
        """Whether samples have so few outcomes that two models may agree on all by chance."""
        return False

    @abstractmethod
    def under(self, weights: Weights) -> Values:
        """Compute the score under each row of weights, which says how often each sample counts.

        The weights are (R, N), or for the jackknife a `LeftOut`, and do not yet include
        `samples.sample_weight`. `Sums` handles both. N is 0 when a report is constructed.
        """

    @abstractmethod
    def traits(self, unit_of_sample: Array) -> dict[Label, Traits]:
        """Return the traits of the overall score, under None, and of each class that has one."""

    @abstractmethod
    def each(self, label: int | None) -> Tensor:
        """Score each sample (N,) on its own, to rank them. One that takes no part gets NaN."""

    @abstractmethod
    def evidence(self, label: int | None) -> Tensor:
        """Return all that the score reads of each sample (N, ...), to tell where models differ."""

    def one_under(self, weights: Weights, label: int | None) -> Tensor:
        overall, by_class = self.under(weights)
        # Clone, since a view of one class would keep all classes in memory.
        return overall if label is None or by_class is None else by_class[:, label].clone()

    def averaged_cases(self, label: int | None) -> Tensor | None:
        """Return the case scores (N, C), if the score averages them by column and then overall."""
        return None

    def placements(self, label: int | None) -> tuple[Array, Array] | None:
        """Return DeLong's placement values of the positives and the negatives, for an AUROC."""
        return None

    def beside(self: T, other: T) -> tuple[T, T]:
        """Put two models' scores on one scale, so that a permutation test can swap samples."""
        return self, other

    def one_sided(self) -> Tensor | None:
        """Mark (N, C) where a class is in one mask only, if the score treats those cases apart."""
        return None


class Scoring(NamedTuple):
    """How a report computes and describes one of its keys."""

    rows: Rows
    score: Callable[..., Score]  # Called with what `rows.samples` returns.
    vector: bool = False  # Whether `compute` gives each class's value and not their mean.
    by_class: bool = True  # False hides the classes' values.
    ranked_by: str | None = None  # Another key, by which to rank samples over all classes.
    labels: tuple[int, ...] = ()  # The classes' numbers, if the metric has its own.
    describe: Callable[[], Wording] = lambda: Wording("")
    higher_is_better: bool | None = True


class ReportContext(NamedTuple):
    """The task and void that a report sets for its metrics. A `MetricReport` leaves them open."""

    report: str
    key: str
    settings: Settings | None = None  # Set by a report on classes.
    outputs: int = 0  # Set by a regression report, as is `missing`.
    missing: tuple[float, ...] = ()

    @property
    def is_open(self) -> bool:
        return self.settings is None and not self.outputs

    @property
    def masks(self) -> bool:
        """Whether a sample may have many entries, as a mask has pixels."""
        return self.settings.per_image if self.settings else self.is_open

    @property
    def void(self) -> tuple[float, ...]:
        return self.settings.ignore if self.settings else self.missing

    def named(self, rows: str, options: str) -> str:
        """Return a state's name, with the options appended unless the report fixes them."""
        return f"{rows}_{options}" if self.is_open else rows

    def check_outputs(self, outputs: int, missing: Sequence[float]) -> None:
        if self.settings is not None:
            raise ValueError("It scores real values. Put it into a RegressionReport.")
        if self.outputs not in (0, outputs):
            raise ValueError(f"It has num_outputs={outputs}, but the report has {self.outputs}.")
        self.check_void(missing)

    def check_void(self, void: Sequence[float]) -> None:
        own, given = (sorted(repr(value + 0.0) for value in each) for each in (self.void, void))
        if own != given and not self.is_open:  # As text, NaN equals NaN.
            raise ValueError(
                f"It has ignore_index={list(void) or None}, but the report has "
                f"{list(self.void) or None}. Give both the same."
            )

    def agreed(self, settings: Settings) -> Settings:
        """Check a metric's settings against the report's, and fill in what it leaves open."""
        own = self.settings
        if self.is_open:
            return settings._replace(per_image=True)
        if own is None:
            raise ValueError(f"It scores classes, and a {self.report} has none.")
        task, classes = settings.task or own.task, settings.classes or own.classes
        task = "binary" if (task, classes) == ("multilabel", 1) else task
        if (task, classes) != (own.task, own.classes):
            raise ValueError(
                f"It is {task} with num_classes={classes}, but the report is {own.task} with "
                f"num_classes={own.classes}. Give both the same num_classes and is_multiclass."
            )
        self.check_void(settings.ignore)
        return settings._replace(task=task, classes=classes, per_image=own.per_image)


def mean_rules(rules: Averaging, classes: int | None) -> Averaging:
    """Average over classes even for a metric that does not, since a report needs one value."""
    return rules if classes == 1 else rules._replace(average=rules.average or "macro")


def values_of(
    rules: Averaging,
    formula: Formula,
    counts: Counts,
    blank: float | None,
    scores: Tensor | None = None,
) -> Values:
    """Apply a formula to counts, overall and by class. `blank` is for all classes absent."""
    scores = rules.scores(formula, rules.units(counts)) if scores is None else scores
    overall = rules.value(formula, counts, blank, scores)
    by_class = overall[..., None] if scores.shape[-1] == 1 else scores
    return Values(overall, None if rules.average == "micro" else by_class)


def no_rows(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(0, *shape, dtype=dtype, device="cpu")


def taken(rows: Mapping[str, Tensor], samples: Any) -> dict[str, Tensor]:
    """Select the rows of these samples, in that order."""
    selected = {}
    for name, part in rows.items():
        if (counts := rows.get(name + PER_SAMPLE)) is None:
            selected[name] = part[samples]
        else:
            starts, counts = (counts.cumsum(0) - counts)[samples], counts[samples]
            offsets = (starts - counts.cumsum(0) + counts).repeat_interleave(counts)
            selected[name] = part[offsets + torch.arange(len(offsets), device=part.device)]
    return selected


class Contributions(NamedTuple):
    """How much each sample weighs in each class's score. Pairs that are not listed weigh nothing.

    From that follows how many independent units a score rests on.
    """

    sample: Array
    label: Array
    size: Array
    classes: int

    @classmethod
    def of(cls, sizes: Tensor) -> "Contributions":
        """Build the contributions from the nonzero entries of `sizes` (N, C)."""
        sample, label = np.nonzero(sizes.numpy())
        return cls(sample, label, sizes.numpy()[sample, label].astype(float), sizes.shape[1])

    def units(self, unit_of_sample: Array, sample_weight: Tensor | None) -> tuple[Array, Array]:
        """Return each class's number of units, and Kish's effective sample size."""
        from scipy.sparse import csc_array

        size = (
            self.size if sample_weight is None else self.size * sample_weight.numpy()[self.sample]
        )
        shape = unit_of_sample.max(initial=0) + 1, self.classes
        by_unit = csc_array((size, (unit_of_sample[self.sample], self.label)), shape)
        squares = (by_unit * by_unit).sum(0)
        return (by_unit != 0).sum(0), by_unit.sum(0) ** 2 / np.where(squares > 0, squares, 1)

    def traits(
        self,
        kind: Kind,
        bounds: Bounds,
        unit_of_sample: Array,
        sample_weight: Tensor | None,
        rules: Averaging,
    ) -> dict[Label, Traits]:
        """Return the traits of a score of this kind, overall and for each class."""
        averaged = ~np.isin(np.arange(self.classes), rules.left_out)
        units, equal_units = self.units(unit_of_sample, sample_weight)
        pooled = Contributions(self.sample, 0 * self.label, self.size * averaged[self.label], 1)
        most = math.inf
        if rules.average == "macro" and (present := averaged & (units > 0)).any():
            most = units_of_a_mean(units[present])
        overall = np.minimum(pooled.units(unit_of_sample, sample_weight), most)
        units, equal_units = np.column_stack([overall, [units, equal_units]])
        # If a few large units outweigh the rest, the error has few degrees of freedom.
        each = zip(units.tolist(), (np.sqrt(units * equal_units) - 1).tolist(), strict=True)
        labels = None, *range(0 if rules.average == "micro" else self.classes)
        return {at: Traits(kind, *bounds, *own) for at, own in zip(labels, each, strict=False)}


def units_of_a_mean(units: Array) -> float:
    """Return the effective units of a mean over classes: as if all were as rare as the rarest."""
    return len(units) * units.min()


def traits_of_a_share(counted: Tensor, unit_of_sample: Array, weight: Tensor | None) -> Traits:
    """Return the traits of a proportion among the samples that `counted` (N, 1) marks."""
    kind = Kind.PROPORTION if independent(unit_of_sample, weight) else Kind.COUNTED
    counts = Contributions.of(counted)
    traits = counts.traits(kind, (0, 1), unit_of_sample, weight, Averaging("micro"))[None]
    if not unequal(weight):
        return traits
    _, (trials,) = counts.units(np.arange(len(counted)), weight)
    return traits._replace(trials=trials or None)


def as_mean_of_shares(traits: Traits, shares: Array, trials: Array, are_apart: bool) -> Traits:
    """Return the traits of a mean of proportions, which `are_apart` if they share no unit."""
    shares, trials = (part[~np.isnan(shares)] for part in (shares, np.nan_to_num(trials)))
    if not trials.any() or not ((shares >= 0) & (shares <= 1)).all():
        return traits
    kind = Kind.MEAN_OF_PROPORTIONS if are_apart else traits.kind
    return traits._replace(kind=kind, wald=Wald.of(shares, trials))


def independent(unit_of_sample: Array, sample_weight: Tensor | None) -> bool:
    """Tell whether each sample is a unit of its own, and all count the same."""
    alone = unit_of_sample.max(initial=-1) + 1 == len(unit_of_sample)
    return alone and not unequal(sample_weight)


def unequal(sample_weight: Tensor | None) -> bool:
    return sample_weight is not None and bool((sample_weight != sample_weight[:1]).any())

"""The three steps from a batch to an error bar.

`Rows` says what is kept of each sample. `Samples` holds all that was kept, read as logits or as
probabilities. A `Score` is one metric's formula on them. Metrics that read a batch alike name the
same rows, so a report keeps those once.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from deepml._batch.options import Settings
from deepml._batch.tally import FLAGS, Vote
from deepml._engine.averaging import Averaging, Counts, Formula
from deepml._engine.source import Listed, Source
from deepml._engine.states import State
from deepml._per_sample.sums import Weights
from deepml._stats.intervals import Traits
from deepml._stats.resampling import Array

PER_SAMPLE = "_per_sample"
S = TypeVar("S", bound="Samples")
T = TypeVar("T", bound="Score")


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """Every field that is a tensor has its rows sample by sample."""

    sample_weight: Tensor | None

    def joined(self: S, other: S) -> S:
        """These samples, then the other's."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        rows = {name: part for name, part in fields.items() if isinstance(part, Tensor)}
        both = {name: torch.cat([part, getattr(other, name)]) for name, part in rows.items()}
        return dataclasses.replace(self, **both)


class Rows(ABC):
    # A tensor of no samples for each state. The names spell every option that the rows depend on,
    # and are a stored format. The first has one row a sample. Another has any number, if an earlier
    # one counts them under its name with `PER_SAMPLE` added.
    empty: dict[str, Tensor]
    from_logits: bool | None = None
    # Whether the rows of a volume's slices add up to those of the volume.
    adds_up = False
    takes_records = False

    @abstractmethod
    def measure(self, source: Source) -> State:
        """A tensor that starts with the batch's flags, then the rows for each name."""

    def measure_list(self, source: Listed) -> State:
        """What the samples give one by one."""
        flags, *rows = zip(*source.each(self.measure), strict=True)
        return torch.stack([each[:FLAGS] for each in flags]).sum(0), *map(torch.cat, rows)

    @abstractmethod
    def samples(self, rows: State, logits: Vote, sample_weight: Tensor | None) -> Samples: ...

    def reading(self) -> Hashable:
        """Rows that are equal in this give the same samples."""
        return *self.empty, self.from_logits

    def spoiled(self, rows: State) -> Tensor:
        """(N,): the samples that are known to have had a NaN score."""
        return rows[0].isnan().flatten(1).any(1)

    def possible(self, rows: State) -> bool:
        """Whether some batch could have given these."""
        return True


class Values(NamedTuple):
    overall: Tensor  # (R,)
    by_class: Tensor | None  # (R, C)


class Basis(NamedTuple):
    """What intervals need to know of a score, overall and for each class."""

    overall: Traits
    by_class: Traits | None


@dataclasses.dataclass(frozen=True, eq=False)
class Score(ABC):
    """A `label` is a class's place, or None for the score over all classes."""

    samples: Samples

    by_case = False  # Whether it is a mean of the samples' own scores.
    counts_mistakes = False  # Whether `each` is minus a number of mistakes.

    @property
    def of_one_sample(self) -> bool:
        """Whether `each` gives this very score, and not just a sample's part in it."""
        return True

    @property
    def ties_by_luck(self) -> bool:
        """Whether it reads so little of a sample that two models may well agree on all."""
        return False

    @abstractmethod
    def under(self, weights: Weights) -> Values:
        """With each sample counted as often as each row of weights says."""

    @abstractmethod
    def basis(self, unit_of_sample: Array) -> Basis: ...

    @abstractmethod
    def each(self, label: int | None) -> Tensor:
        """(N,): how each sample fares, in the score's direction. NaN where it takes no part."""

    @abstractmethod
    def evidence(self, label: int | None) -> Tensor:
        """(N, ...): all that the score reads of each sample."""

    def one_under(self, weights: Weights, label: int | None) -> Tensor:
        overall, by_class = self.under(weights)
        # A view of one class would keep all classes alive.
        return overall if label is None or by_class is None else by_class[:, label].clone()

    def averaged_cases(self, label: int | None) -> Tensor | None:
        """(N, C), if the score is the mean of those columns' means. NaN takes no part."""
        return None

    def beside(self: T, other: T) -> tuple[T, T]:
        """Two models' scores, in a form in which their samples may trade places."""
        return self, other

    def one_sided(self) -> Tensor | None:
        """(N, C): where a class is in one mask only, if the score treats those cases apart."""
        return None


class Scoring(NamedTuple):
    """How a report scores one key."""

    rows: Rows
    score: Callable[..., Score]  # of the samples
    vector: bool = False  # Whether `compute` gives each class's value and not their mean.
    by_class: bool = True  # False hides the classes' values.
    ranked_by: str | None = None  # The key that stands in for one sample's score over all classes.
    labels: tuple[int, ...] = ()  # The classes' numbers, if the metric has its own.


class Frame(NamedTuple):
    """What a report asks of the metrics in it. A report without scores of its own asks nothing."""

    report: str
    key: str
    settings: Settings | None = None  # Of a report on classes.
    outputs: int = 0  # Of a regression, as are the missing values.
    missing: tuple[float, ...] = ()

    @property
    def is_open(self) -> bool:
        return self.settings is None and not self.outputs

    @property
    def masks(self) -> bool:
        """Whether a sample may have many entries."""
        return self.settings.per_image if self.settings else self.is_open

    @property
    def void(self) -> tuple[float, ...]:
        return self.settings.ignore if self.settings else self.missing

    def named(self, rows: str, options: str) -> str:
        """Where the report does not settle the options, the name of some rows has to spell them."""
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
        """A metric's settings, with what it leaves open taken from the report's."""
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
    """A report needs one value also of a metric that gives a value a class."""
    return rules if classes == 1 else rules._replace(average=rules.average or "macro")


def values_of(
    rules: Averaging,
    formula: Formula,
    counts: Counts,
    blank: float | None,
    scores: Tensor | None = None,
) -> Values:
    """The only class of a binary task has the metric's own value."""
    scores = rules.scores(formula, rules.units(counts)) if scores is None else scores
    overall = rules.value(formula, counts, blank, scores)
    by_class = overall[..., None] if scores.shape[-1] == 1 else scores
    return Values(overall, None if rules.average == "micro" else by_class)


def no_rows(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(0, *shape, dtype=dtype, device="cpu")


def taken(rows: Mapping[str, Tensor], samples: Any) -> dict[str, Tensor]:
    """The rows of these samples, in that order."""
    found = {}
    for name, part in rows.items():
        if (counts := rows.get(name + PER_SAMPLE)) is None:
            found[name] = part[samples]
        else:
            starts, counts = (counts.cumsum(0) - counts)[samples], counts[samples]
            offsets = (starts - counts.cumsum(0) + counts).repeat_interleave(counts)
            found[name] = part[offsets + torch.arange(len(offsets), device=part.device)]
    return found

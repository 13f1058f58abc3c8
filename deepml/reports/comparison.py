"""Whether one model beats another on the same samples."""

import dataclasses
import math

import numpy as np

from deepml._engine.names import Id
from deepml._per_sample.base import Score
from deepml._stats import differences
from deepml._stats.differences import Difference, Procedure
from deepml._stats.intervals import Kind, Method
from deepml.reports import methods
from deepml.reports.rendering import numbers
from deepml.reports.rendering.formats import visible
from deepml.reports.runs import Reports, Runs
from deepml.reports.snapshot import Asked


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`regressions` has (id, change in its score) of each sample that got worse, largest first.

    A sample's score is the one that `worst` ranks it by. For a `ClassificationReport`'s own keys,
    it is whether the sample is right.
    """

    key: str
    difference: float
    low: float
    high: float
    p_value: float
    level: float
    regressions: list[tuple[Id, float]] = dataclasses.field(repr=False)
    higher_is_better: bool | None = dataclasses.field(default=True, repr=False)
    # No field, so that the fields stay the result.
    _methods: dataclasses.InitVar[str] = ""

    def __post_init__(self, _methods: str) -> None:
        object.__setattr__(self, "_methods", _methods)

    def methods_text(self) -> str:
        """A paragraph for a paper: what the score means, and how the models were compared."""
        return vars(self).get("_methods", "")

    def __str__(self) -> str:
        if not differences.significant(self.p_value, self.level):
            verdict = "undecided"
        elif self.low <= 0 <= self.high:
            verdict = "the interval holds 0, so undecided"
        elif self.higher_is_better is None:
            verdict = "b is higher" if self.difference > 0 else "a is higher"
        else:
            verdict = (
                "b is better" if (self.difference > 0) == self.higher_is_better else "a is better"
            )
        shown = numbers.form(None, self.difference, self.low, self.high)
        ends = "n/a" if math.isnan(self.low) else f"[{self.low:+{shown}}, {self.high:+{shown}}]"
        return (
            f"{self.key}: b - a = {self.difference:+{shown}}, {self.level * 100:g}% interval "
            f"{ends}, p = {self.p_value:.2g}: {verdict}"
        )


def compare(
    a: Reports,
    b: Reports,
    key: str,
    *,
    of_class: int | str | None = None,
    level: float = 0.95,
    resamples: int = 2000,
    seed: int = 0,
) -> Comparison:
    """Score `key` of b minus that of a, by a paired permutation test.

    The result has `difference`, `low`, `high`, the two-sided `p_value`, and `regressions`, and
    `methods_text()` describes the test. Either side may be a list of reports, one a training seed.
    Their mean is then compared, and the interval and the p-value cover the seeds too. A single
    report on the other side is taken to vary with its seed as much as those do.

    >>> import torch
    >>> from deepml.reports import ClassificationReport
    >>> a, b, target = ClassificationReport(), ClassificationReport(), torch.ones(40).long()
    >>> a.update(torch.arange(40) >= 10, target)
    >>> b.update(torch.arange(40) != 20, target)
    >>> result = compare(a, b, "accuracy")
    >>> round(result.difference, 3), round(result.p_value, 4), result.regressions
    (0.225, 0.0117, [(20, -1.0)])
    """
    asked, first, second = Asked(level, resamples, seed), Runs(a, "a"), Runs(b, "b")
    first.check_alike(second, [key], same_cuts=True)
    if reason := first.other_samples(second):
        raise ValueError(reason)
    label, higher_is_better = first.label(of_class), first.higher_is_better(key)
    found = paired(first, second, key, label, asked)
    with np.errstate(invalid="ignore"):
        changes = second.fares(key, label) - first.fares(key, label)
    gains = -changes if higher_is_better is False else changes
    rows = gains.argsort(kind="stable")[: (gains < 0).sum()]
    worse = [(first.names.ids[row], changes[row].item()) for row in rows]
    models = {
        "the first model": first.described([key]),
        "the second model": second.described([key]),
    }
    said = methods.scores(models, with_means=label is None)
    if label is not None:
        said.append(f"The score is that of class {visible(first.labelling().classes[label])}.")
    said += methods.seeds(models, tested=True) + methods.tests(models, [found], asked)
    said += methods.differences(models, [found], asked)
    return Comparison(key, *found[:4], level, worse, higher_is_better, methods.paragraph(said))


def paired(
    a: Runs, b: Runs, key: str, label: int | None, asked: Asked, tests: int = 1
) -> Difference:
    """`tests` counts those that will be corrected together."""
    traits, resampling = a.traits(key, label, b), a.snapshots[0].resampling(asked)
    scorers = a.scorers(key, label), b.scorers(key, label)
    if len(a.snapshots) > 1 or len(b.snapshots) > 1:
        one, *others = (each.scores[key] for each in (*a.snapshots, *b.snapshots))
        differs = np.any([_differs(*one.beside(other), label) for other in others], 0)
        return differences.paired_runs(*scorers, differs, traits, resampling, asked.level)

    (first,), (second,) = a.snapshots, b.snapshots
    if first.spoiled or second.spoiled:
        return differences.UNTESTED
    left, right = first.scores[key].beside(second.scores[key])
    differs = _differs(left, right, label)
    if not differs.any() and _is_one_model(a, b, key, label, asked):
        return Difference(0.0, 0.0, 0.0, 1.0, Procedure.SAME)
    if traits.kind == Kind.PROPORTION and (changes := _changes(left, right, label)):
        return differences.paired_shares(*changes, asked.level)
    joined = dataclasses.replace(left, samples=left.samples.joined(right.samples))
    p_value, swaps = differences.swap_test(
        first.scorer(joined, label), differs, resampling, asked.level, tests
    )
    found = differences.paired(
        scorers[0][0], scorers[1][0], traits, resampling, asked.level, p_value
    )
    return found._replace(
        test=Procedure.RANDOM_SWAPS if swaps else Procedure.ALL_SWAPS, swaps=swaps
    )


def _differs(a: Score, b: Score, label: int | None) -> np.ndarray:
    first, second = a.evidence(label), b.evidence(label)
    unlike = (first != second) & ~(first.isnan() & second.isnan())
    return (unlike.flatten(1).any(1) if unlike.ndim > 1 else unlike).numpy()


def _changes(a: Score, b: Score, label: int | None) -> tuple[int, int, int] | None:
    """Gains, losses and samples, if both shares are of the same. Two precisions seldom are."""
    before, after = a.each(label), b.each(label)
    if before.isnan().all() or not before.isnan().equal(after.isnan()):
        return None
    if (weight := a.samples.sample_weight) is not None and not weight.any():
        return None
    return int((after > before).sum()), int((after < before).sum()), int((~before.isnan()).sum())


def _is_one_model(a: Runs, b: Runs, key: str, label: int | None, asked: Asked) -> bool:
    """Whether agreeing on every sample cannot be luck.

    It can where neither model makes a mistake, and where all that is known is right or wrong.
    """
    (first,), (second,) = a.snapshots, b.snapshots
    found = first.estimate(key, label, dataclasses.replace(asked, method="auto"))
    if found.method() not in (Method.EXACT, Method.JACKKNIFE, Method.BOOTSTRAP):
        return False
    if found.value in (found.traits.lowest, found.traits.highest):
        return False
    if not first.scores[key].ties_by_luck:
        return True
    ours, theirs = (side.scores.rows.get("confidences") for side in (first, second))
    return ours is not None and theirs is not None and ours.equal(theirs)

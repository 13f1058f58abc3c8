"""Whether one model beats another on the same samples."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from deepml._batch.arguments import one_of
from deepml._engine.names import Id
from deepml._per_sample.base import Label, Score
from deepml._stats import differences
from deepml._stats.differences import SMALLEST_SHOWN, Difference
from deepml._stats.intervals import Kind, Method
from deepml._stats.resampling import Array
from deepml.reports.comparing.runs import Reports, Runs
from deepml.reports.rendering import formats, methods
from deepml.reports.store.snapshot import IntervalOptions, refusal, shared_traits


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A test's result. `regressions` lists (id, change) of samples that got worse, worst first.

    A sample's score is the one that `worst` ranks it by. For a `ClassificationReport`'s own keys,
    it is whether the sample is right. Ids are None if a report cannot tell its samples apart.
    """

    key: str
    difference: float
    low: float
    high: float
    p_value: float
    level: float
    regressions: list[tuple[Id | None, float]] = dataclasses.field(repr=False)
    higher_is_better: bool | None = dataclasses.field(default=True, repr=False)
    # An InitVar, so that the dataclass's fields hold only the result.
    _methods: dataclasses.InitVar[str] = ""
    _is_bound: dataclasses.InitVar[bool] = False

    def __post_init__(self, _methods: str, _is_bound: bool) -> None:
        vars(self).update(_methods=_methods, _is_bound=_is_bound)

    def methods_text(self) -> str:
        """Write a paragraph for a paper: what the score means, and how it was tested."""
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
        shown = formats.form(None, self.difference, self.low, self.high)
        ends = "n/a" if math.isnan(self.low) else f"[{self.low:+{shown}}, {self.high:+{shown}}]"
        p = f"p = {self.p_value:.2g}"
        if vars(self).get("_is_bound"):
            step = 10 ** math.floor(math.log10(self.p_value))
            p = f"p < {max((self.p_value // step + 1) * step, SMALLEST_SHOWN):.1g}"
        return (
            f"{self.key}: b - a = {self.difference:+{shown}}, {self.level * 100:g}% interval "
            f"{ends}, {p}: {verdict}"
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
    method: Literal["auto", "delong"] = "auto",
) -> Comparison:
    """Test the difference in `key`, b minus a, by a paired permutation test.

    The result has `difference`, `low`, `high`, the two-sided `p_value`, and `regressions`, and
    `methods_text()` describes the test. Either side may be a list of reports, one a training seed.
    Their mean is then compared, and the interval and the p-value cover the seeds too. A single
    report on the other side is taken to vary with its seed as much as those do.

    Args:
        method: "delong" is DeLong's test of two AUROCs, on samples without groups or weights.

    >>> import torch
    >>> from deepml.reports import ClassificationReport
    >>> a, b, target = ClassificationReport(), ClassificationReport(), torch.ones(40).long()
    >>> a.update(torch.arange(40) >= 10, target)
    >>> b.update(torch.arange(40) != 20, target)
    >>> result = compare(a, b, "accuracy")
    >>> round(result.difference, 3), round(result.p_value, 4), result.regressions
    (0.225, 0.0117, [(20, -1.0)])
    """
    one_of("method", method, ("auto", "delong"))
    options = IntervalOptions(level, resamples, seed, method)
    first, second = Runs(a, "a"), Runs(b, "b")
    first.check_alike(second, [key], same_cuts=True)
    if reason := first.other_samples(second):
        raise ValueError(reason)
    label, higher_is_better = first.label(of_class), first.higher_is_better(key)
    (result,) = paired(first, second, key, [label], options)
    with np.errstate(invalid="ignore"):
        changes = second.sample_scores(key, label) - first.sample_scores(key, label)
    gains = -changes if higher_is_better is False else changes
    rows = gains.argsort(kind="stable")[: (gains < 0).sum()]
    ids: Sequence[Id | None] = first.names.ids
    if first.names.misplaced or second.names.misplaced:
        ids = [None] * len(ids)
    worse = [(ids[row], changes[row].item()) for row in rows]
    models = {"the first model": first.snapshots, "the second model": second.snapshots}
    said = methods.scores(models, [key], with_means=label is None)
    if label is not None:
        said.append(f"The score is that of class {formats.visible(first.snapshot.classes[label])}.")
    said += methods.seeds(models, tested=True) + methods.tests(models, [result], options)
    text = methods.paragraph(said + methods.differences(models, [result], options))
    return Comparison(key, *result[:4], level, worse, higher_is_better, text, result.is_bound)


def paired(
    a: Runs,
    b: Runs,
    key: str,
    labels: Sequence[Label],
    options: IntervalOptions,
    swaps: Sequence[int] = (),
) -> list[Difference]:
    """Test two models on the same samples, for each label.

    A permutation test whose p-value lies near its floor is run again with more `swaps`.
    """
    snapshots, resampling = [*a.snapshots, *b.snapshots], a.snapshot.resampling(options)
    traits = {label: shared_traits(snapshots, key, label) for label in labels}
    if options.method == "delong":
        return [_delong(a, b, key, label, options.level) for label in labels]
    pairs = [a.snapshot.scores[key].beside(other.scores[key]) for other in snapshots[1:]]
    differs = {label: np.any([_differs(*pair, label) for pair in pairs], 0) for label in labels}
    scorers = {label: (a.scorers(key, label), b.scorers(key, label)) for label in labels}
    if len(snapshots) > 2:
        return [
            differences.paired_runs(
                *scorers[at], differs[at], traits[at], resampling, options.level
            )
            for at in labels
        ]
    if a.snapshot.has_nan or b.snapshot.has_nan:
        return [differences.UNTESTED] * len(labels)

    ((left, right),), results = pairs, {}
    for label in labels:
        if not differs[label].any() and _is_one_model(a, b, key, label, options):
            results[label] = differences.IDENTICAL
        elif traits[label].kind is Kind.PROPORTION and (changes := _changes(left, right, label)):
            results[label] = differences.paired_shares(*changes, options.level)
    if len(results) == len(labels):
        return list(results.values())
    joined = dataclasses.replace(left, samples=left.samples.joined(right.samples))

    def test(labels: list[Label], resamples: int) -> dict[Label, differences.Swaps]:
        moving = np.any([differs[label] for label in labels], 0)
        drawing = dataclasses.replace(resampling, resamples=resamples)
        outcomes = differences.permutation_test(a.snapshot.scorer(joined, labels), moving, drawing)
        return dict(zip(labels, outcomes, strict=True))

    tests = {at: test([at], options.resamples)[at] for at in labels if at not in results}
    for more in swaps:
        if coarse := [label for label in tests if tests[label].is_coarse(more)]:
            tests |= test(coarse, more)
    for label, outcome in tests.items():
        (first,), (second,) = scorers[label]
        results[label] = differences.paired(
            first, second, traits[label], resampling, options.level, outcome
        )
    return [results[label] for label in labels]


def _delong(a: Runs, b: Runs, key: str, label: Label, level: float) -> Difference:
    first, second = a.snapshot.placements(key, label), b.snapshot.placements(key, label)
    if first is None or second is None or a.snapshots[1:] or b.snapshots[1:]:
        raise refusal(Method.NO_DELONG, key)
    if a.snapshot.has_nan or b.snapshot.has_nan:
        return differences.UNTESTED
    if all(map(len, first)) and all(map(np.array_equal, first, second)):
        return differences.IDENTICAL
    return differences.paired_areas(first, second, level)


def _differs(a: Score, b: Score, label: int | None) -> Array:
    """Mark the samples (N,) on which two models' results are not the same."""
    first, second = a.evidence(label), b.evidence(label)
    unlike = (first != second) & ~(first.isnan() & second.isnan())
    return (unlike.flatten(1).any(1) if unlike.ndim > 1 else unlike).numpy()


def _changes(a: Score, b: Score, label: int | None) -> tuple[int, int, int] | None:
    """Count the gains, losses and samples, if both proportions are of the same samples."""
    before, after = a.each(label), b.each(label)
    if before.isnan().all() or not before.isnan().equal(after.isnan()):
        return None
    if (weight := a.samples.sample_weight) is not None and not weight.any():
        return None
    return int((after > before).sum()), int((after < before).sum()), int((~before.isnan()).sum())


def _is_one_model(a: Runs, b: Runs, key: str, label: Label, options: IntervalOptions) -> bool:
    """Tell whether two models that agree on every sample can be taken to be the same.

    They may agree by chance if neither makes a mistake, or if samples are only right or wrong.
    """
    own = a.estimate(key, label, dataclasses.replace(options, method="auto"))
    if own.method not in (Method.EXACT, Method.JACKKNIFE, Method.BOOTSTRAP):
        return False
    if own.value in (own.traits.lowest, own.traits.highest):
        return False
    if not a.snapshot.scores[key].ties_by_luck:
        return True
    ours, theirs = (runs.snapshot.scores.rows.get("confidences") for runs in (a, b))
    return ours is not None and theirs is not None and ours.equal(theirs)

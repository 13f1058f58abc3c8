"""Scores from each sample's confusion counts: of an image's pixels, or of a single prediction."""

import dataclasses
import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch.devices import on_host, wide_float
from deepml._batch.options import Settings
from deepml._batch.tally import FLAGS, NAN, VOID, Form, IsLogits, as_interpreted, unmarked
from deepml._engine.averaging import Averaging, Counts, Formula, counts_of
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels import decode
from deepml._per_sample.base import (
    Bounds,
    Contributions,
    Label,
    ReportContext,
    Rows,
    Samples,
    Score,
    Values,
    as_mean_of_shares,
    independent,
    no_rows,
    traits_of_a_share,
    unequal,
    values_of,
)
from deepml._per_sample.sums import Histogram, Sums, Weights
from deepml._stats.intervals import Kind, Traits
from deepml._stats.resampling import Array

Outcomes = tuple[str, ...]  # Some of the names in `Counts`, in its order.


class Ratio(NamedTuple):
    """The properties of a formula on counts that decide how its interval is made."""

    denominator: Outcomes
    is_share: bool = True  # Whether it is a proportion: some of the outcomes over all of them.
    bounds: Bounds = (0, 1)

    @classmethod
    def probed(cls, formula: Formula, classes: int) -> "Ratio":
        """Infer the properties of a user's formula by evaluating it on random counts."""

        def scores(counts: Array) -> Array:
            each = torch.from_numpy(counts)[..., None].expand(-1, -1, classes)
            return formula(Counts(*each.contiguous())).numpy()

        counts = np.random.default_rng(0).lognormal(5, 3, (4, 64)).round() + 1
        values, alone = scores(counts), scores(np.eye(4))
        lowest = 0 if values.min() >= 0 else -1 if values.min() >= -1 else -math.inf
        bounds, scored = (lowest, 1 if values.max() <= 1 else math.inf), ~np.isnan(alone)
        if not scored.any():
            return cls(RECALL.denominator, False, bounds)
        is_share = np.allclose(values, (counts.T @ (alone == 1)) / (counts.T @ scored), 1e-9, 0)
        return cls(tuple(itertools.compress(Counts._fields, scored.sum(1))), is_share, bounds)


PRECISION, RECALL = Ratio(("tp", "fp")), Ratio(("tp", "fn"))
SPECIFICITY, NPV, ACCURACY = Ratio(("fp", "tn")), Ratio(("fn", "tn")), Ratio(Counts._fields)
IOU, F_SCORE = Ratio(("tp", "fp", "fn")), Ratio(("tp", "fp", "fn"), is_share=False)


class CountFormula(NamedTuple):
    """A formula on each class's counts, and the rules for averaging it over the classes."""

    formula: Formula
    stated: Ratio | Callable[[], Ratio]  # A user's is probed only when an interval is needed.
    averaging: Averaging
    all_absent_value: float | None = None

    def ratio(self) -> Ratio:
        return self.stated if isinstance(self.stated, Ratio) else self.stated()

    def values(self, counts: Counts, scores: Tensor | None = None) -> Values:
        return values_of(self.averaging, self.formula, counts, self.all_absent_value, scores)

    def cases(self, samples: "Counted") -> Tensor:
        return self.averaging.scores(self.formula, self.averaging.units(samples.each(None)))


@dataclasses.dataclass(frozen=True, eq=False)
class Counted(Samples):
    """Samples whose entries are each a true or false positive or negative."""

    form: Form  # "margins" or "binary"

    single: ClassVar[bool]  # Whether a sample is a single prediction, and not an image.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def cells(self, weights: Weights) -> Tensor:
        """Sum the samples to a tally's cells (R, cells), alike for both interpretations."""

    @abstractmethod
    def each(self, label: int | None) -> Counts:
        """Return each sample's counts: (N,) for one class, or (N, C) for all."""

    @abstractmethod
    def right_and_counted(self) -> Tensor:
        """Count each sample's correct entries and its non-void entries, as (N, 2)."""

    @abstractmethod
    def contributions(self, outcomes: Outcomes) -> Contributions:
        """Count each sample's entries that have any of these outcomes, class by class."""

    def counts(self, weights: Weights) -> Counts:
        return counts_of(self.form, self.cells(weights), False)

    def evidence(self, label: int | None) -> Tensor:
        return torch.stack(self.each(label), 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Images(Counted):
    rows: Tensor  # Float (N, cells). If binary, only the interpretation that applies.
    single = False

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def _sums(self) -> Sums:
        return Sums(self.rows, self.sample_weight)

    @functools.cached_property
    def _each(self) -> Counts:
        return counts_of(self.form, self.each_cells(), False)

    def each_cells(self) -> Tensor:
        return _in_both_halves(self.form, self.rows)

    def cells(self, weights: Weights) -> Tensor:
        return _in_both_halves(self.form, self._sums.under(weights))

    def each(self, label: int | None) -> Counts:
        return self._each if label is None else Counts(*(part[:, label] for part in self._each))

    def right_and_counted(self) -> Tensor:
        return torch.stack(self.form.correct_and_total(self.each_cells(), False), 1)

    def contributions(self, outcomes: Outcomes) -> Contributions:
        return _contributions(self._each, outcomes)


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions(Counted):
    """One prediction a sample, as int64 (N, 1), or (N, C) for C labels. Void is negative."""

    target: Tensor
    predicted: Tensor
    single = True

    def __len__(self) -> int:
        return len(self.target)

    def evidence(self, label: int | None) -> Tensor:
        return self.predicted.where(self.counted, 0) if label is None else super().evidence(label)

    @functools.cached_property
    def counted(self) -> Tensor:
        return self.target >= 0

    @functools.cached_property
    def right(self) -> Tensor:
        return self.counted & (self.target == self.predicted)

    @functools.cached_property
    def _histogram(self) -> Histogram:
        target, predicted, classes = self.target, self.predicted, self.form.classes
        if self.form.layout == "binary":
            size, label = 6 * classes, torch.arange(classes, device=target.device)
            cells = (6 * label + 3 * target + predicted.where(predicted >= 0, 2)).where(
                self.counted, size
            )
        else:
            size = 3 * classes
            hit = target.where(self.right, size)
            guess = (classes + predicted).where(self.counted & (predicted >= 0), size)
            cells = torch.cat([hit, guess, (2 * classes + target).where(self.counted, size)], 1)
        return Histogram(cells, size, self.sample_weight)

    def cells(self, weights: Weights) -> Tensor:
        return _in_both_halves(self.form, self._histogram.under(weights))

    def matrix(self, weights: Weights) -> Tensor:
        """Return the confusion matrix (R, C, C + 1) of a multiclass task, as a tally holds it."""
        classes = self.form.classes
        size = classes * (classes + 1)
        cells = self.target * (classes + 1) + self.predicted.where(self.predicted >= 0, classes)
        counts = Histogram(cells.where(self.counted, size), size, self.sample_weight).under(weights)
        return counts.unflatten(1, (classes, classes + 1))

    def each(self, label: int | None) -> Counts:
        target, predicted, counted = self.target, self.predicted, self.counted
        if self.form.layout == "binary":
            if label is not None:
                target, predicted, counted = (x[:, [label]] for x in (target, predicted, counted))
            true, guessed, rejected = target == 1, predicted == 1, predicted == 0
        else:
            labels = (
                torch.arange(self.form.classes, device=target.device) if label is None else label
            )
            true, guessed = target == labels, predicted == labels
            rejected = ~guessed
        false = counted & ~true
        marks = true & guessed, false & guessed, true & ~guessed, false & rejected
        wide = wide_float(target.device)
        return Counts(*((mark if label is None else mark[:, 0]).to(wide) for mark in marks))

    def right_and_counted(self) -> Tensor:
        sums = torch.stack([self.right.sum(1), self.counted.sum(1)], 1)
        return sums.to(wide_float(sums.device))

    def contributions(self, outcomes: Outcomes) -> Contributions:
        if self.form.layout == "binary":
            return _contributions(self.each(None), outcomes)
        # A sample is a true negative of nearly all classes. Listing those would take N x C.
        tp, fp, fn = (name in outcomes for name in ("tp", "fp", "fn"))
        wrong = self.counted & ~self.right
        marks = torch.cat([self.right & tp | wrong & fn, wrong & fp & (self.predicted >= 0)], 1)
        label = torch.cat([self.target, self.predicted], 1)[marks].numpy()
        return Contributions(
            marks.nonzero()[:, 0].numpy(), label, np.ones(len(label)), self.form.classes
        )


def _in_both_halves(form: Form, cells: Tensor) -> Tensor:
    return cells.repeat(1, 2) if form.layout == "binary" else cells


def _contributions(counts: Counts, outcomes: Outcomes) -> Contributions:
    chosen = (getattr(counts, name) for name in outcomes)
    return Contributions.of(sum(chosen, torch.zeros_like(counts.tp)))


def _form(settings: Settings) -> Form:
    assert settings.classes
    return Form("margins" if settings.task == "multiclass" else "binary", settings.classes)


class ImageRows(Rows):
    adds_up = True

    def __init__(self, settings: Settings, suffix: str = "", weighted: bool = False) -> None:
        """Define the rows. With `weighted`, `measure` also counts the weighted pooled tally."""
        self._settings, self._form, self._weighted = settings, _form(settings), weighted
        self.from_logits = settings.from_logits
        self.empty = {"image_counts" + suffix: no_rows(self._form.size, dtype=torch.int64)}

    def measure(self, source: Source) -> State:
        pooled, images = source.count(self._settings, source.weights() if self._weighted else None)
        assert images is not None
        return pooled, images

    def samples(self, rows: State, logits: IsLogits, sample_weight: Tensor | None) -> Counted:
        cells = unmarked(rows[0])
        if self._form.layout == "binary":
            cells = as_interpreted(logits, *cells.chunk(2, 1))
        return Images(sample_weight, self._form, cells.to(wide_float(cells.device)))

    def had_nan(self, rows: State) -> Tensor:
        return rows[0][:, 0] < 0


class _RowsOfAnySize(ImageRows):
    """Image rows that become `Predictions`, with exact intervals, if each has only one entry."""

    def samples(self, rows: State, logits: IsLogits, sample_weight: Tensor | None) -> Counted:
        images = super().samples(rows, logits, sample_weight)
        tp, fp, fn, tn = images.each(None)
        if not (on_host(tp) and (tp + fp + fn + tn <= 1).all()):
            return images
        true, guessed = tp + fn, tp + fp
        sides = (true, fp + tn), (guessed, tn)
        if self._form.layout == "binary":
            # Predicting the void label for a positive still counts as a miss.
            codes = [yes.where(yes + no + fn > 0, VOID) for yes, no in sides]
        else:
            codes = [yes.argmax(1, True).where(yes.sum(1, True) > 0, VOID) for yes, _ in sides]
        return Predictions(sample_weight, self._form, *(code.long() for code in codes))


class PredictionRows(Rows):
    """For each sample and label: the target, and the prediction as probability and as logit."""

    def __init__(self, settings: Settings, suffix: str = "") -> None:
        self._settings, self._form = settings, _form(settings)
        self.from_logits = settings.from_logits
        self._labels = 1 if settings.task == "multiclass" else self._form.classes
        self.empty = {"classes" + suffix: no_rows(self._labels, 3, dtype=torch.int32)}

    def measure(self, source: Source) -> State:
        batch = source.batch(self._settings)
        flags = source.count(self._settings)[0][:FLAGS]
        if not batch.plan.preds_shape[0]:
            return flags, flags.new_zeros(0, self._labels, 3, dtype=torch.int32)
        if batch.plan.preds_shape[2] != 1:
            raise ValueError(
                "ClassificationReport takes one prediction a sample, got preds of shape "
                f"{tuple(source.preds.shape)}. Flatten them, or use SegmentationReport for masks."
            )
        target = decode.targets(batch.target, batch.plan)
        predicted = decode.predictions(batch, target)
        return flags, torch.cat([target, predicted[0], predicted[-1]], 2).int()

    def samples(self, rows: State, logits: IsLogits, sample_weight: Tensor | None) -> Predictions:
        target, *predicted = rows[0].long().unbind(2)
        return Predictions(sample_weight, self._form, target, as_interpreted(logits, *predicted))

    def had_nan(self, rows: State) -> Tensor:
        return ((rows[0][..., 0] >= 0) & (rows[0][..., 1] == NAN)).any(1)


def count_rows(context: ReportContext, settings: Settings) -> Rows:
    """Return the report's own rows, or new ones if the metric has another threshold."""
    settings, own = context.agreed(settings), context.settings
    if own is None:
        return _RowsOfAnySize(settings._replace(dense=False), f"_{settings.spelled()}")
    kind = ImageRows if context.masks else PredictionRows
    same_scale = settings.from_logits in (None, own.from_logits)
    if settings.task == "multiclass" or (same_scale and settings.thresholds == own.thresholds):
        return kind(own)
    if settings.from_logits is None:
        settings = settings._replace(from_logits=own.from_logits)
    return kind(settings, f"_{settings.spelled()}")


def _once(samples: Counted) -> Tensor:
    return torch.from_numpy(np.ones((1, len(samples))))


def _is_multilabel(samples: Counted) -> bool:
    return samples.form.layout == "binary" and samples.form.classes > 1


@dataclasses.dataclass(frozen=True, eq=False)
class _OfCounts(Score):
    samples: Counted

    @property
    def _kind(self) -> Kind:
        return Kind.COUNTED if self.samples.single else Kind.MEASURED

    @property
    def ties_by_luck(self) -> bool:
        return self.samples.single

    def _share_right(self) -> Tensor:
        right, counted = self.samples.right_and_counted().unbind(1)
        return right / counted

    def evidence(self, label: int | None) -> Tensor:
        return self.samples.evidence(label)


@dataclasses.dataclass(frozen=True, eq=False)
class ShareRight(_OfCounts):
    """The share of all entries that are right."""

    @functools.cached_property
    def _sums(self) -> Sums:
        return Sums(self.samples.right_and_counted(), self.samples.sample_weight)

    def under(self, weights: Weights) -> Values:
        right, counted = self._sums.under(weights).unbind(1)
        return Values(right / counted, None)

    def traits(self, unit_of_sample: Array) -> dict[Label, Traits]:
        counted, weight = self.samples.right_and_counted()[:, 1:], self.samples.sample_weight
        if self.samples.single and (counted <= 1).all():
            return {None: traits_of_a_share(counted, unit_of_sample, weight)}
        pooled = Averaging("micro")
        return Contributions.of(counted).traits(self._kind, (0, 1), unit_of_sample, weight, pooled)

    def each(self, label: int | None) -> Tensor:
        return self._share_right()

    def evidence(self, label: int | None) -> Tensor:
        return self.samples.right_and_counted()


@dataclasses.dataclass(frozen=True, eq=False)
class WholeMatrix(_OfCounts):
    """A formula on all classes at once, from cells (R, ...) to (R,)."""

    formula: Callable[[Form, Tensor], Tensor]
    bounds: Bounds
    is_mean_recall: bool = False

    @property
    def of_one_sample(self) -> bool:
        return not self.samples.single

    def under(self, weights: Weights) -> Values:
        return Values(self.formula(self.samples.form, self.samples.cells(weights)), None)

    def traits(self, unit_of_sample: Array) -> dict[Label, Traits]:
        samples, weight = self.samples, self.samples.sample_weight
        targets = samples.contributions(RECALL.denominator)
        if samples.form.layout == "binary":  # The negatives are a class too.
            no = samples.contributions(SPECIFICITY.denominator)
            sides = zip(targets[:3], (no.sample, no.label + no.classes, no.size), strict=True)
            sample, label, size = map(np.concatenate, sides)
            targets = Contributions(sample, label, size, 2 * no.classes)
        macro = Averaging("macro")
        traits = targets.traits(self._kind, self.bounds, unit_of_sample, weight, macro)[None]
        if not (self.is_mean_recall and samples.single):
            return {None: traits}
        hits, _, totals = samples.form.margins(samples.cells(_once(samples)), False)
        _, trials = targets.units(np.arange(len(samples)), weight)
        recalls = (hits / totals)[0].numpy()
        if samples.form.layout == "binary":  # All positives come first, as above.
            recalls = recalls[:, ::-1].T.ravel()
        are_apart = not _is_multilabel(samples) and independent(unit_of_sample, weight)
        return {None: as_mean_of_shares(traits, recalls, trials, are_apart)}

    def each(self, label: int | None) -> Tensor:
        if isinstance(self.samples, Images):
            return self.formula(self.samples.form, self.samples.each_cells())
        return self._share_right()


@dataclasses.dataclass(frozen=True, eq=False)
class Pooled(_OfCounts):
    """A formula on each class's counts, summed over all samples."""

    rule: CountFormula

    def under(self, weights: Weights) -> Values:
        return self.rule.values(self.samples.counts(weights))

    def traits(self, unit_of_sample: Array) -> dict[Label, Traits]:
        samples, (outcomes, is_share, bounds) = self.samples, self.rule.ratio()
        traits = samples.contributions(outcomes).traits(
            self._kind, bounds, unit_of_sample, samples.sample_weight, self.rule.averaging
        )
        if samples.single and samples.form.layout != "binary" and "tn" in outcomes:
            traits = dict.fromkeys(traits, Traits(self._kind, *bounds))  # Nearly all units count.
        if is_share and samples.single:
            return self._as_shares(traits, outcomes, unit_of_sample)
        return traits

    def _as_shares(
        self, traits: dict[Label, Traits], outcomes: Outcomes, unit_of_sample: Array
    ) -> dict[Label, Traits]:
        """Refine the traits for a score that is, in each class, a proportion of predictions."""
        samples, rules, weight = self.samples, self.rule.averaging, self.samples.sample_weight
        is_exact, trials = independent(unit_of_sample, weight), self._trials(outcomes, None)
        if is_weighted := weight is not None and unequal(weight):
            # Weights often depend on the target, so a precision's hits and misses weigh unequally.
            if outcomes not in (RECALL.denominator, SPECIFICITY.denominator, ACCURACY.denominator):
                return traits
            with np.errstate(invalid="ignore"):  # Kish's effective sample size
                trials = self._trials(outcomes, weight) ** 2 / self._trials(outcomes, weight**2)
        for label in traits if samples.form.classes == 1 else traits.keys() - {None}:
            count = trials[label or 0]
            if is_exact:
                traits[label] = Traits(Kind.PROPORTION, 0, 1, count)
            elif is_weighted and not math.isnan(count):
                traits[label] = traits[label]._replace(trials=count)
        # A sample has one true class and one predicted class, so it is in one such share only.
        is_disjoint = outcomes in (RECALL.denominator, PRECISION.denominator)
        if samples.form.classes > 1 and rules.average == "macro" and is_disjoint:
            each = rules.scores(self.rule.formula, samples.counts(_once(samples)))
            shares = rules.only_averaged(each, math.nan)[0].numpy()
            # A class in neither targets nor predictions is not measured, whatever `absent` is.
            if self._trials(IOU.denominator, None)[~np.isnan(shares)].all():
                are_apart = is_exact and not _is_multilabel(samples)
                traits[None] = as_mean_of_shares(traits[None], shares, trials, are_apart)
        return traits

    def _trials(self, outcomes: Outcomes, sample_weight: Tensor | None) -> Array:
        """Return the denominator of each class's share, or 0 where `absent` sets its score."""
        weighed = dataclasses.replace(self.samples, sample_weight=sample_weight)
        counts = weighed.counts(_once(weighed))
        measured = math.isnan(self.rule.averaging.absent) | (counts.tp + counts.fp + counts.fn > 0)
        return (sum(getattr(counts, name) for name in outcomes) * measured)[0].numpy()

    def each(self, label: int | None) -> Tensor:
        samples, formula = self.samples, self.rule.formula
        if samples.single and samples.form.layout != "binary":
            if label is not None:  # All classes at once would take N x C.
                return formula(Counts(*(count[:, None] for count in samples.each(label))))[:, 0]
            right, counted = samples.right_and_counted().unbind(1)
            wrong, others = counted - right, counted * (samples.form.classes - 2) + right
            return formula(Counts(*(part[:, None] for part in (right, wrong, wrong, others))))[:, 0]
        if label is None and not (samples.single and samples.form.classes == 1):
            return self.rule.values(samples.each(None)).overall
        return self._of_each_class[:, label or 0]

    @functools.cached_property
    def _of_each_class(self) -> Tensor:
        return self.rule.formula(self.samples.each(None))

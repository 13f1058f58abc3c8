"""Confusion counts for each sample: of an image's pixels, or of a single prediction."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from deepml._batch.devices import on_host, wide_float
from deepml._batch.options import Settings
from deepml._batch.tally import FLAGS, NAN, NAN_MARK, VOID, Form, Vote, by_vote, unmarked
from deepml._engine.averaging import Counts, counts_of
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels import decode
from deepml._per_sample.base import Frame, Rows, Samples, no_rows
from deepml._per_sample.sums import Histogram, Sums, Weights
from deepml._per_sample.support import Shares


@dataclasses.dataclass(frozen=True, eq=False)
class Counted(Samples):
    form: Form  # "margins" or "binary"

    single: ClassVar[bool]  # Whether a sample is one prediction, and no image.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def cells(self, weights: Weights) -> Tensor:
        """(R, cells) in the form. A binary one holds the same counts under both readings."""

    @abstractmethod
    def each(self, label: int | None) -> Counts:
        """Each (N,) for one class, or (N, C) for all."""

    @abstractmethod
    def right_and_counted(self) -> Tensor:
        """(N, 2): each sample's entries."""

    @abstractmethod
    def shares(self, outcomes: Sequence[bool]) -> Shares:
        """The entries with any of the chosen outcomes, in the order of `Counts`."""

    def counts(self, weights: Weights) -> Counts:
        return counts_of(self.form, self.cells(weights), False)

    def evidence(self, label: int | None) -> Tensor:
        return torch.stack(self.each(label), 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Images(Counted):
    rows: Tensor  # (N, cells), wide. Of a binary form, one reading's half.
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
        return _under_both_readings(self.form, self.rows)

    def cells(self, weights: Weights) -> Tensor:
        return _under_both_readings(self.form, self._sums.under(weights))

    def each(self, label: int | None) -> Counts:
        return self._each if label is None else Counts(*(part[:, label] for part in self._each))

    def right_and_counted(self) -> Tensor:
        return torch.stack(self.form.correct_and_total(self.each_cells(), False), 1)

    def shares(self, outcomes: Sequence[bool]) -> Shares:
        return _dense_shares(self._each, outcomes)


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions(Counted):
    """Codes are int64 (N, 1) for one class a sample, and (N, C) for C labels. Void is negative."""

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
        return _under_both_readings(self.form, self._histogram.under(weights))

    def matrix(self, weights: Weights) -> Tensor:
        """(R, C, C + 1) of a multiclass task, as a tally holds it."""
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

    def shares(self, outcomes: Sequence[bool]) -> Shares:
        if self.form.layout == "binary":
            return _dense_shares(self.each(None), outcomes)
        # A sample is a true negative of nearly all classes. Listing those would take N x C.
        tp, fp, fn, _ = outcomes
        wrong = self.counted & ~self.right
        marks = torch.cat([self.right & tp | wrong & fn, wrong & fp & (self.predicted >= 0)], 1)
        label = torch.cat([self.target, self.predicted], 1)[marks].numpy()
        return Shares(marks.nonzero()[:, 0].numpy(), label, np.ones(len(label)), self.form.classes)


def _under_both_readings(form: Form, cells: Tensor) -> Tensor:
    return cells.repeat(1, 2) if form.layout == "binary" else cells


def _dense_shares(counts: Counts, outcomes: Sequence[bool]) -> Shares:
    chosen = (count for count, wanted in zip(counts, outcomes, strict=True) if wanted)
    return Shares.of(sum(chosen, torch.zeros_like(counts.tp)))


def _form(settings: Settings) -> Form:
    assert settings.classes
    return Form("margins" if settings.task == "multiclass" else "binary", settings.classes)


class ImageRows(Rows):
    adds_up = True

    def __init__(self, settings: Settings, suffix: str = "", weighted: bool = False) -> None:
        """With `weighted`, the same pass leaves the source with the weighted pooled tally."""
        self._settings, self._form, self._weighted = settings, _form(settings), weighted
        self.from_logits = settings.from_logits
        self.empty = {"image_counts" + suffix: no_rows(self._form.size, dtype=torch.int64)}

    def measure(self, source: Source) -> State:
        pooled, images = source.count(self._settings, source.weights() if self._weighted else None)
        assert images is not None
        return pooled, images

    def samples(self, rows: State, logits: Vote, sample_weight: Tensor | None) -> Counted:
        cells = unmarked(rows[0])
        if self._form.layout == "binary":
            cells = by_vote(logits, *cells.chunk(2, 1))
        return Images(sample_weight, self._form, cells.to(wide_float(cells.device)))

    def spoiled(self, rows: State) -> Tensor:
        return rows[0][:, 0] < 0

    def possible(self, rows: State) -> bool:
        cells = unmarked(rows[0])
        checks = [rows[0][:, 1:] >= 0, rows[0] < NAN_MARK]
        for logits in (False, True):
            hits, predicted, targets = self._form.margins(cells, logits)
            checks += [hits <= predicted, hits <= targets, predicted.sum(-1) <= targets.sum(-1)]
        return all(check.all() for check in checks)


class _RowsOfAnySize(ImageRows):
    """Only the samples show whether they are single predictions, which have exact intervals."""

    def samples(self, rows: State, logits: Vote, sample_weight: Tensor | None) -> Counted:
        images = super().samples(rows, logits, sample_weight)
        tp, fp, fn, tn = images.each(None)
        if not (on_host(tp) and (tp + fp + fn + tn <= 1).all()):
            return images
        true, guessed = tp + fn, tp + fp
        sides = (true, fp + tn), (guessed, tn)
        if self._form.layout == "binary":
            # A prediction of the void on a positive is a miss all the same.
            codes = [yes.where(yes + no + fn > 0, VOID) for yes, no in sides]
        else:
            codes = [yes.argmax(1, True).where(yes.sum(1, True) > 0, VOID) for yes, _ in sides]
        return Predictions(sample_weight, self._form, *(code.long() for code in codes))


class PredictionRows(Rows):
    """For each sample and label: the target, and what is predicted under each reading."""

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

    def samples(self, rows: State, logits: Vote, sample_weight: Tensor | None) -> Predictions:
        target, *readings = rows[0].long().unbind(2)
        return Predictions(sample_weight, self._form, target, by_vote(logits, *readings))

    def spoiled(self, rows: State) -> Tensor:
        return ((rows[0][..., 0] >= 0) & (rows[0][..., 1] == NAN)).any(1)

    def possible(self, rows: State) -> bool:
        codes = self._form.classes if self._settings.task == "multiclass" else 2
        return bool(((rows[0] >= NAN) & (rows[0] < codes)).all())


def count_rows(frame: Frame, settings: Settings) -> Rows:
    """The report's own rows, unless a metric cuts the scores elsewhere."""
    settings, own = frame.agreed(settings), frame.settings
    if own is None:
        return _RowsOfAnySize(settings._replace(dense=False), f"_{settings.spelled()}")
    kind = ImageRows if frame.masks else PredictionRows
    same_reading = settings.from_logits in (None, own.from_logits)
    if settings.task == "multiclass" or (same_reading and settings.thresholds == own.thresholds):
        return kind(own)
    if settings.from_logits is None:
        settings = settings._replace(from_logits=own.from_logits)
    return kind(settings, f"_{settings.spelled()}")

"""Counts for each class, and the rules that turn a formula on them into one number."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from deepml._batch.arguments import number, one_of
from deepml._batch.devices import on_host, wide_float
from deepml._batch.options import Settings
from deepml._batch.tally import Form, IsLogits, linear

Average = Literal["macro", "micro", "weighted", "none"] | None


class Counts(NamedTuple):
    """True and false positives and negatives: float64 tensors with the classes last.

    Further dimensions, such as images, may come first, so write a formula entry by entry.

    >>> counts = Counts(*torch.tensor([[3.0, 1.0], [1.0, 0.0], [0.0, 1.0], [1.0, 3.0]]))
    >>> counts.tp / (counts.tp + counts.fp)
    tensor([0.7500, 1.0000])
    """

    tp: Tensor
    fp: Tensor
    fn: Tensor
    tn: Tensor


Formula = Callable[[Counts], Tensor]


def counts_of(form: Form, cells: Tensor, logits: IsLogits) -> Counts:
    wide = wide_float(cells.device)
    if cells.dtype == wide:
        return exact_counts(form, cells, logits)
    return Counts(*linear(_stacked_counts, cells, form, logits, wide).unbind())


def _stacked_counts(cells: Tensor, form: Form, logits: IsLogits, wide: torch.dtype) -> Tensor:
    return torch.stack(exact_counts(form, cells, logits)).to(wide)


def exact_counts(form: Form, cells: Tensor, logits: IsLogits) -> Counts:
    """Return each class's counts in the dtype of a tally's cells."""
    hits, predicted, targets = form.margins(cells, logits)
    if form.layout == "binary":
        tp, tn = hits[..., 1], hits[..., 0]
        return Counts(tp, predicted[..., 1] - tp, targets[..., 1] - tp, tn)
    fp = predicted - hits
    return Counts(hits, fp, targets - hits, targets.sum(-1, keepdim=True) - targets - fp)


def iou(counts: Counts) -> Tensor:
    return counts.tp / (counts.tp + counts.fp + counts.fn)


def f_beta(counts: Counts, beta: float = 1.0) -> Tensor:
    hits = (1 + beta**2) * counts.tp
    return hits / (hits + (counts.fn if beta == 1 else beta**2 * counts.fn) + counts.fp)


def precision(counts: Counts) -> Tensor:
    return counts.tp / (counts.tp + counts.fp)


def recall(counts: Counts) -> Tensor:
    return counts.tp / (counts.tp + counts.fn)


class Averaging(NamedTuple):
    """The rules for averaging over classes, which come last. A NaN score is left out."""

    average: Average
    ignored: tuple[int, ...] = ()
    skips_background: bool = False
    absent: float = math.nan
    zero_division: float = 0.0
    multiclass: bool = False

    @classmethod
    def parse(
        cls,
        settings: Settings,
        average: Average,
        include_background: bool | None,
        absent: float = math.nan,
        zero_division: float = 0.0,
    ) -> "Averaging":
        average = None if average == "none" else average
        one_of("average", average, ("macro", "micro", "weighted", None))
        one_of("include_background", include_background, (True, False, None))
        if include_background is None:  # Only classes that exclude each other have a background.
            include_background = settings.task == "multilabel"
        # In other tasks, `ignore_index` names a target's value and not a channel.
        classes = range(settings.classes or 0) if settings.task == "multiclass" else ()
        return cls(
            average,
            tuple(label for label in settings.ignore if label in classes),
            not include_background and settings.task != "binary",
            number("absent", absent),
            number("zero_division", zero_division),
            settings.task == "multiclass",
        )

    @property
    def left_out(self) -> tuple[int, ...]:
        """The classes that are left out of every average."""
        return (*self.ignored, 0) if self.skips_background else self.ignored

    def without_ignored(self, values: Tensor, other: float) -> Tensor:
        return _fill_classes(values, self.ignored, other)

    def only_averaged(self, values: Tensor, other: float) -> Tensor:
        return _fill_classes(values, self.left_out, other)

    def units(self, counts: Counts) -> Counts:
        """Return the counts that the formula takes: each class's, or for "micro" their sum."""
        if self.average != "micro":
            return counts
        return Counts(*(self.only_averaged(count, 0).sum(-1, keepdim=True) for count in counts))

    def scores(self, formula: Formula, units: Counts) -> Tensor:
        scores = formula(units)
        if scores.shape != units.tp.shape:
            raise ValueError(
                f"score must give a value for each class, in the counts' shape "
                f"{tuple(units.tp.shape)}; got {tuple(scores.shape)}. Leave averaging to `average`."
            )
        scores = scores.nan_to_num(self.zero_division, math.inf, -math.inf)
        scores = scores.masked_fill((units.tp + units.fp).add_(units.fn).logical_not(), self.absent)
        if not math.isnan(self.absent):
            scores = scores.masked_fill(_nothing_counted(units), math.nan)
        return scores if self.average == "micro" else self.without_ignored(scores, math.nan)

    def mean(self, scores: Tensor, support: Tensor | None) -> Tensor:
        if self.average in (None, "micro"):
            return scores.squeeze(-1)
        scores = self.only_averaged(scores, math.nan)
        if self.average == "macro" or support is None:
            return scores.nanmean(-1)
        weights = support.masked_fill(scores.isnan(), 0)
        total = weights.sum(-1)
        return torch.where(total > 0, (scores * weights).nansum(-1) / total, scores.nanmean(-1))

    def value(
        self, formula: Formula, counts: Counts, blank: float | None, scores: Tensor | None = None
    ) -> Tensor:
        """Compute the averaged score. `blank`, if given, is its value with every class absent."""
        units = self.units(counts)
        scores = self.scores(formula, units) if scores is None else scores
        value = self.mean(scores, units.tp + units.fn if self.average == "weighted" else None)
        # If each entry has a class in the average, all are absent only when nothing was counted.
        none_left_out = self.multiclass and not self.left_out
        if self.average is None or not math.isnan(self.absent) or none_left_out:
            return value
        if on_host(value) and not math.isnan(value.sum()):
            return value
        together = self._replace(average="micro").units(counts)
        fallback = formula(together)
        if blank is not None:
            fallback = torch.full_like(fallback, blank)
        fallback = fallback.masked_fill(fallback.isnan(), self.zero_division)
        all_absent = (together.tp + together.fp + together.fn == 0) & ~_nothing_counted(together)
        return torch.where(all_absent[..., 0], fallback[..., 0], value)


def _nothing_counted(counts: Counts) -> Tensor:
    return counts.tp + counts.fp + counts.fn + counts.tn == 0


def _fill_classes(values: Tensor, classes: tuple[int, ...], fill: float) -> Tensor:
    for label in classes:
        values = values.masked_fill(
            torch.arange(values.shape[-1], device=values.device) == label, fill
        )
    return values

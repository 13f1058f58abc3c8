"""The report on masks. Its rows are each image's counts for each class."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deepml._batch.options import IgnoreIndex, Threshold, parse_settings
from deepml._batch.tally import Form, Vote
from deepml._engine import averaging
from deepml._engine.averaging import Averaging, Counts, counts_of
from deepml._engine.source import Source
from deepml._engine.state import State
from deepml.reports.report import Report
from deepml.reports.snapshot import Samples, Scores
from deepml.reports.storage import require

_FORMULAS: dict[str, averaging.Formula] = {"iou": averaging.iou, "dice": averaging.f_beta}


class SegmentationReport(Report):
    """IoU, Dice and their kin for each class and image, with intervals. Print it for the table.

    Takes what `IoU` takes: scores (N, C, ...) or labels (N, ...) against labels (N, ...).
    `class_names` has one name for each class, and `ConfusionMetric` describes the other arguments.

    >>> report = SegmentationReport(2, class_names=["road", "car"])
    >>> preds, target = torch.tensor([[0, 1], [0, 0]]), torch.tensor([[0, 1], [0, 1]])
    >>> report.update(preds, target, ids=["a.png", "b.png"])
    >>> report.compute()["iou"]
    tensor(0.5833)
    >>> report.worst(1)
    [('b.png', 0.25)]
    """

    _kind, _unit, _main_key = "segmentation", "image", "iou"

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        class_names: Sequence[str] | None = None,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        include_background: bool = True,
        absent: float = math.nan,
        **kwargs: Any,
    ) -> None:
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        rules = Averaging.parse(settings, "macro", include_background, absent)
        super().__init__(settings._replace(per_image=True), rules, class_names, **kwargs)
        self._declare("image_counts", 0, self._form.of_one_image.size)

    def _rows(self, source: Source) -> State:
        pooled, images = source.count(self._settings)
        assert images is not None
        return pooled, images

    def _samples(self, rows: State, logits: Vote) -> Samples:
        return _Images(self._form.of_one_image, rows[0], logits, self._averaging)

    def _check_rows(self, rows: State) -> None:
        form, (cells,) = self._form.of_one_image, rows
        require(((cells >= 0) & (cells < 2**53)).all(), "a count is out of range")
        for logits in (False, True):
            hits, predicted, targets = form.margins(cells, logits)
            require(((hits <= predicted) & (hits <= targets)).all(), "there are too many hits")
            require((predicted.sum(-1) <= targets.sum(-1)).all(), "there are too many predictions")

    def _convention(self) -> str:
        if self._settings.task == "binary":
            by_image = "An image with an empty target scores 1, or 0 after a false alarm."
        else:
            by_image = (
                "The by_image and by_class scores count a class only where the target has it."
            )
        return (
            f"{by_image} A class is missed where none of its pixels is found, and hallucinated "
            "where it is predicted but not in the target."
        )


class _Images(Samples):
    def __init__(self, form: Form, cells: Tensor, logits: Vote, rules: Averaging) -> None:
        self._rules = rules
        self._counts = counts = counts_of(form, cells, logits)
        self.targets = form.margins(cells, logits)[2].flatten(1)
        right, total = form.correct_and_total(cells, logits)
        self._pixels = torch.stack([right, total], 1).to(counts.tp.dtype)
        self._present = counts.tp + counts.fn > 0
        self._cells, self._means = {}, {}
        for key, formula in _FORMULAS.items():
            self._cells[key] = formula(counts).where(self._present, math.nan)
            self._means[key] = rules.only_averaged(self._cells[key], math.nan).nanmean(1)
            if form == Form("binary", 1):
                blank = (counts.fp[:, 0] == 0).to(counts.fp.dtype).where(total > 0, math.nan)
                self._means[key] = self._means[key].where(self._present[:, 0], blank)
        self._summands = torch.cat(
            [*counts, self._present, *(cells.nan_to_num() for cells in self._cells.values())], 1
        )

    def scores(self, weights: Tensor) -> Scores:
        rules = self._rules
        sums = (weights @ self._summands).split(self._present.shape[1], 1)
        counts, present = Counts(*sums[:4]), sums[4]
        right, total = (weights @ self._pixels).unbind(1)
        support = counts.tp + counts.fn
        by_class = {key: rules.scores(formula, counts) for key, formula in _FORMULAS.items()}
        overall = {key: rules.value(_FORMULAS[key], counts, 1.0, by_class[key]) for key in by_class}
        overall["pixel_accuracy"] = right / total
        overall["class_accuracy"] = rules.mean(averaging.recall(counts), support)
        weighted = rules._replace(average="weighted")
        overall["frequency_weighted_iou"] = weighted.value(averaging.iou, counts, 1.0)
        for (key, means), summed in zip(self._means.items(), sums[5:], strict=True):
            scored = (~means.isnan()).to(weights.dtype)
            overall[f"{key}_by_image"] = (weights @ means.nan_to_num()) / (weights @ scored)
            overall[f"{key}_by_class"] = rules.mean(summed / present, support)
        overall["iou_worst_decile"] = _worst_decile(self._means["iou"], weights)
        return Scores(overall, by_class)

    def each(self, key: str, label: int | None) -> Tensor:
        if key == "pixel_accuracy":
            return self._pixels[:, 0] / self._pixels[:, 1]
        key = "dice" if key.startswith("dice") else "iou"
        if label is None:
            return self._means[key]
        return _FORMULAS[key](Counts(*(count[:, label] for count in self._counts)))

    def pooled(self) -> Counts:
        return Counts(*(count.sum(0) for count in self._counts))

    def support(self) -> dict[str, Tensor]:
        tp, fp, fn, _ = self._counts
        columns = {
            "pixels": tp + fn,
            "images": self._present,
            "missed": self._present & (tp == 0),
            "hallucinated": self._rules.without_ignored(~self._present & (fp > 0), False),
        }
        return {key: column.sum(0) for key, column in columns.items()}


def _worst_decile(scores: Tensor, weights: Tensor) -> Tensor:
    """The mean of the lowest tenth of the scores, rounded up to whole images."""
    scores, order = scores.sort()
    weights = weights[:, order] * ~scores.isnan()
    wanted = (weights.sum(1, keepdim=True) / 10).ceil()
    taken = (wanted - weights.cumsum(1) + weights).clamp_(min=0).minimum(weights)
    return (taken @ scores.nan_to_num()) / wanted[:, 0]

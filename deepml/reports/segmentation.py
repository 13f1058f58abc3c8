"""The report on masks. Its rows are each image's counts for each class."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deepml._batch.options import ClassNames, IgnoreIndex, Threshold, parse_settings
from deepml._batch.tally import FLAGS, OUTSIDE_UNIT, IsLogits, unmarked
from deepml._engine import averaging, names
from deepml._engine.averaging import Averaging, counts_of
from deepml._engine.counting import NoMatrixError
from deepml._per_sample import wording
from deepml._per_sample.base import Scoring
from deepml._per_sample.case_means import (
    CaseMean,
    PerImage,
    WorstDecile,
    image_means,
    where_in_target,
)
from deepml._per_sample.counts import (
    F_SCORE,
    IOU,
    RECALL,
    CountFormula,
    ImageRows,
    Images,
    Pooled,
    Ratio,
    ShareRight,
)
from deepml.reports.counting import CountingReport, each_once
from deepml.reports.store.members import Metrics
from deepml.reports.store.snapshot import SAMPLE_WEIGHT, Snapshot

_FORMULAS: dict[str, tuple[str, averaging.Formula, Ratio]] = {
    "iou": ("the intersection over union", averaging.iou, IOU),
    "dice": ("the Dice coefficient", averaging.f_beta, F_SCORE),
}
_OF_IMAGES = {"by_image": CaseMean, "worst_decile": WorstDecile}
_BINARY_IMAGE = "an empty target scores 1, or 0 after a false alarm"
_IN_TARGET = "a class counts only in the images whose target has it"
_MEANS = {
    "by_image": ", averaged over each image's classes and then over the images",
    "by_class": ", averaged over each class's images and then over the classes",
    "worst_decile": ", averaged over each image's classes and then over the worst tenth of images",
}


class SegmentationReport(CountingReport):
    """IoU, Dice and their kin for each class and image, with intervals. Print it for the table.

    Takes what `IoU` takes: scores (N, C, ...) or labels (N, ...) against labels (N, ...).
    `class_names` has one name for each class, and `ConfusionMetric` describes the other arguments.

    Args:
        metrics: More scores by name, such as `{"hd95": HausdorffDistance(4, percentile=95)}`, with
            the report's task and void.
        sample_weights: Whether `update` takes a `sample_weight`, which weighs every score.

    >>> report = SegmentationReport(2, class_names=["road", "car"])
    >>> preds, target = torch.tensor([[0, 1], [0, 0]]), torch.tensor([[0, 1], [0, 1]])
    >>> report.update(preds, target, ids=["a.png", "b.png"])
    >>> report.compute()["iou"]
    tensor(0.5833)
    >>> report.worst(1)
    [('b.png', 0.25)]
    """

    _kind, _sample_name, _main_key = "segmentation", "image", "iou"
    _case_keys = "iou", "dice", "pixel_accuracy"
    _columns = "tp", "fp", "fn", "tn", "pixels", "images", "missed", "hallucinated"

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        class_names: ClassNames = None,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        include_background: bool = True,
        absent: float = math.nan,
        metrics: Metrics | None = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        rules = Averaging.parse(settings, "macro", include_background, absent)
        super().__init__(
            settings._replace(per_image=True),
            rules,
            class_names,
            metrics,
            sample_weights=sample_weights,
            **kwargs,
        )

    def by_group(self) -> "SegmentationReport":
        """Return a new report with one case for each group, which sums its images' counts.

        Slices thus become patients, each named by its group. Surface and lesion metrics need the
        whole volume, and are refused.
        """
        for key, scoring in self._layout()[0].items():
            if not scoring.rows.adds_up:
                raise ValueError(
                    f"A volume's {key!r} is not a sum over its slices. Pass whole volumes to "
                    "update, or leave that metric out of the report."
                )
        tally, named, rows = self._whole_state()
        if named.groups is None and named.ids:
            raise ValueError("The report has no groups. Pass them to update, or in an Output.")
        group, count = torch.from_numpy(named.unit_of_sample), len(named.distinct_groups)
        summed = {
            name: part.new_zeros(count, *part.shape[1:]).index_add_(0, group, part)
            for name, part in rows.items()
        }
        if self._weighted:
            weights = summed[SAMPLE_WEIGHT].index_copy_(0, group, rows[SAMPLE_WEIGHT])
            if not weights[group].equal(rows[SAMPLE_WEIGHT]):
                raise ValueError("A group becomes one case, so its images need one sample_weight.")
        return self._holding(tally, names.encode(named.distinct_groups, None, named.pooled), summed)

    def _own_scorings(self) -> dict[str, Scoring]:
        settings, rules = self._settings, self._averaging
        rows = ImageRows(settings, weighted=self._weighted)
        unfilled = rules._replace(absent=math.nan, zero_division=math.nan)

        def pooled(key: str, rules: Averaging) -> Scoring:
            name, formula, ratio = _FORMULAS[key]
            score = partial(Pooled, rule=CountFormula(formula, ratio, rules, 1.0))
            describe = partial(wording.of_counts, name, settings, rules)
            return Scoring(rows, score, ranked_by=f"{key}_by_image", describe=describe)

        def over_cases(key: str, mean: str) -> Scoring:
            name, formula, ratio = _FORMULAS[key]
            if mean == "by_class":
                rule = CountFormula(partial(where_in_target, formula), ratio, unfilled)
                score: Any = partial(PerImage.of, rule=rule)
            else:
                kind, read = _OF_IMAGES[mean], partial(image_means, formula, rules)
                score = partial(kind, read=read, rules=Averaging("micro"), bounds=(0, 1))
            counts = (
                _BINARY_IMAGE if settings.task == "binary" and mean != "by_class" else _IN_TARGET
            )
            return pooled(key, rules)._replace(
                score=score,
                by_class=False,
                describe=lambda: wording.of(name + _MEANS[mean], settings, rules).plus(counts),
            )

        weighted = pooled("iou", rules._replace(average="weighted"))
        right = partial(wording.of, "the share of pixels that are right", settings)
        return {
            **{key: pooled(key, rules) for key in _FORMULAS},
            "pixel_accuracy": Scoring(rows, ShareRight, describe=right),
            "class_accuracy": Scoring(
                rows,
                partial(Pooled, rule=CountFormula(averaging.recall, RECALL, unfilled)),
                by_class=False,
                ranked_by="iou_by_image",
                describe=partial(wording.of, "recall" + wording.POOLED, settings, rules),
            ),
            "frequency_weighted_iou": weighted._replace(by_class=False),
            **{
                f"{key}_{mean}": over_cases(key, mean)
                for key in _FORMULAS
                for mean in ("by_image", "by_class")
            },
            "iou_worst_decile": over_cases("iou", "worst_decile"),
        }

    def _matrix_of(self, samples: Images, once: Tensor) -> Tensor:
        """Build a matrix with all misses in the last column, as their predictions are not kept."""
        tp, _, fn, _ = samples.counts(once)
        return torch.cat([tp.diag_embed(), fn[..., None]], 2)

    def _matrix(self, tally: Tensor, logits: IsLogits) -> Tensor:
        matrix = super()._matrix(tally, logits)
        if self._form.layout == "matrix" and tally.is_cpu and not tally[:OUTSIDE_UNIT].any():
            rows = self._by_name([part.cpu() for part in self._state()])
            if not self._same_margins(tally, rows):
                raise NoMatrixError(
                    "A subset has no confusion matrix, because a report keeps only each image's "
                    "counts for each class. Score those images in a report of their own."
                )
        return matrix

    def _same_margins(self, tally: Tensor, rows: Mapping[str, Tensor]) -> bool:
        """Tell whether a matrix has the images' counts. That of a subset lacks false positives."""
        images: Any = self._layout()[1][0].samples(
            [rows["image_counts"]], False, rows.get(SAMPLE_WEIGHT)
        )
        pooled, summed = (
            counts_of(self._form, tally[None, FLAGS:], False),
            images.counts(each_once(rows)),
        )
        return torch.allclose(torch.cat(pooled), torch.cat(summed), 1e-4 * self._weighted, 0)

    def _targets(self, snapshot: Snapshot) -> Tensor:
        cells = unmarked(snapshot.scores.rows["image_counts"])
        return self._form.of_one_image.margins(cells, False)[2].flatten(1)

    def _class_counts(self, snapshot: Snapshot) -> Mapping[str, Tensor]:
        tp, fp, fn, _ = self._counted(snapshot).each(None)
        present = tp + fn > 0
        columns = {
            "pixels": tp + fn,
            "images": present,
            "missed": present & (tp == 0),
            "hallucinated": self._averaging.without_ignored(~present & (fp > 0), False),
        }
        return {key: column.sum(0) for key, column in columns.items()}

    def _conventions(self, snapshot: Snapshot) -> list[str]:
        empty = [f"In the by_image scores {_BINARY_IMAGE}."]
        if self._settings.task != "binary":
            empty = [f"In the by_image and by_class scores {_IN_TARGET}."]
        return [
            *super()._conventions(snapshot),
            *empty,
            "A class is missed where no pixel of it is found, and hallucinated where the target "
            "lacks it.",
        ]

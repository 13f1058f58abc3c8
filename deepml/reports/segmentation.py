"""The report on masks. Its rows are each image's counts for each class."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from deepml._batch.options import ClassNames, IgnoreIndex, Threshold, parse_settings
from deepml._batch.tally import OUTSIDE_UNIT, Vote, unmarked
from deepml._engine import averaging, names
from deepml._engine.averaging import Averaging
from deepml._engine.counting import NoMatrixError
from deepml._per_sample import wording
from deepml._per_sample.base import Scoring
from deepml._per_sample.case_means import CaseMean, WorstDecile, image_means, where_in_target
from deepml._per_sample.count_scores import PerImage, Pooled, Rule, ShareRight
from deepml._per_sample.counts import ImageRows, Images
from deepml._per_sample.wording import Wording
from deepml.reports.contents import Labelling
from deepml.reports.counting import CountingReport
from deepml.reports.members import Metrics
from deepml.reports.snapshot import SAMPLE_WEIGHT, Snapshot

_FORMULAS: dict[str, averaging.Formula] = {"iou": averaging.iou, "dice": averaging.f_beta}
_NAMES = {"iou": "the intersection over union", "dice": "the Dice coefficient"}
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

    _kind, _unit, _main_key = "segmentation", "image", "iou"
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
        """A new report with one case for each group, which has the sum of its images' counts.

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
        rows, rules = ImageRows(self._settings, weighted=self._weighted), self._averaging
        unfilled = rules._replace(absent=math.nan, zero_division=math.nan)

        weighted = rules._replace(average="weighted")

        def overall(ranked_by: str, score: Any, **options: Any) -> Scoring:
            made = functools.partial(score, **options)
            return Scoring(rows, made, by_class=False, ranked_by=f"{ranked_by}_by_image")

        def by_image(key: str, score: Any) -> Scoring:
            read = functools.partial(image_means, _FORMULAS[key], rules)
            return overall(key, score, read=read, rules=Averaging("micro"), bounds=(0, 1))

        scorings = {
            key: overall(key, Pooled, rule=Rule(formula, rules, 1.0))._replace(by_class=True)
            for key, formula in _FORMULAS.items()
        }
        scorings["pixel_accuracy"] = Scoring(rows, ShareRight)
        scorings["class_accuracy"] = overall("iou", Pooled, rule=Rule(averaging.recall, unfilled))
        scorings["frequency_weighted_iou"] = overall(
            "iou", Pooled, rule=Rule(averaging.iou, weighted, 1.0)
        )
        for key, formula in _FORMULAS.items():
            scorings[f"{key}_by_image"] = by_image(key, CaseMean)
            present = Rule(functools.partial(where_in_target, formula), unfilled)
            scorings[f"{key}_by_class"] = overall(key, PerImage.of, rule=present)
        return scorings | {"iou_worst_decile": by_image("iou", WorstDecile)}

    def _wording(self, key: str) -> Wording:
        if key in self._metrics:
            return super()._wording(key)
        settings, rules = self._settings, self._averaging
        if key in _NAMES:
            return wording.of_counts(_NAMES[key], settings, rules)
        if key == "frequency_weighted_iou":
            return wording.of_counts(_NAMES["iou"], settings, rules._replace(average="weighted"))
        if key == "pixel_accuracy":
            return wording.of("the share of pixels that are right", settings)
        if key == "class_accuracy":
            return wording.of("recall" + wording.POOLED, settings, rules)
        name, _, mean = key.partition("_")
        found = wording.of(_NAMES[name] + _MEANS[mean], settings, rules)
        if settings.task == "binary" and mean != "by_class":
            return found.plus("an empty target scores 1, or 0 after a false alarm")
        return found.plus("a class counts only in the images whose target has it")

    def _matrix_of(self, samples: Images, once: Tensor) -> Tensor:
        """An image's counts do not say which class a pixel was taken for, so none is named."""
        tp, _, fn, _ = samples.counts(once)
        return torch.cat([tp.diag_embed(), fn[..., None]], 2)

    def _matrix(self, tally: Tensor, logits: Vote) -> Tensor:
        matrix = super()._matrix(tally, logits)
        if self._form.layout == "matrix" and tally.is_cpu and not tally[:OUTSIDE_UNIT].any():
            rows = self._by_name([part.cpu() for part in self._state()])
            if not self._same_margins(tally, rows):
                raise NoMatrixError(
                    "A subset has no confusion matrix, because a report keeps only each image's "
                    "counts for each class. Score those images in a report of their own."
                )
        return matrix

    def _targets(self, snapshot: Snapshot) -> Tensor:
        cells = unmarked(snapshot.scores.rows["image_counts"])
        return self._form.of_one_image.margins(cells, False)[2].flatten(1)

    def _labelling(self, snapshot: Snapshot) -> Labelling:
        tp, fp, fn, _ = self._counted(snapshot).each(None)
        present = tp + fn > 0
        columns = {
            "pixels": tp + fn,
            "images": present,
            "missed": present & (tp == 0),
            "hallucinated": self._averaging.without_ignored(~present & (fp > 0), False),
        }
        words = self._conventions(snapshot)
        if self._settings.task == "binary":
            words.append("In the by_image scores an empty target has 1, or 0 after a false alarm.")
        else:
            words.append(
                "The by_image and by_class scores count a class only where the target has it."
            )
        words.append(
            "A class is missed where no pixel of it is found, and hallucinated where the target "
            "lacks it."
        )
        counts = {key: column.sum(0) for key, column in columns.items()}
        return Labelling(self._unit, self._row_names, counts, words)

"""Scores in which each lesion counts the same, whatever its size."""

import math
import operator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from deepml._batch.arguments import at_least_zero, one_of, positive_float
from deepml._batch.options import IgnoreIndex, Threshold, parse_settings
from deepml._batch.samples import Spacing
from deepml._engine.averaging import Average, Averaging, Counts, f_beta, precision, recall
from deepml._per_sample import wording
from deepml._per_sample.base import Values
from deepml._per_sample.by_mask import MaskMetric, MeanOfCases
from deepml._per_sample.wording import Wording

if TYPE_CHECKING:
    from deepml._kernels.masks.packing import Sample

__all__ = ["LesionF1", "LesionWise"]

# What BraTS gives a region without lesions, and a lesion that is missed or false.
_BEST = {"dice": 1.0, "hd95": 0.0}
_WORST = {"dice": 0.0, "hd95": 374.0}


class LesionWise(MeanOfCases):
    """The mean Dice or HD95 over lesions, by the rule of BraTS 2023.

    Parts of the truth whose dilations touch are one lesion. It is scored against all predicted
    components that reach into its dilation. A lesion that none reaches, and a component that
    reaches no lesion, score a Dice of 0 and an HD95 of 374.

    Args:
        score: "dice" or "hd95".
        dilation: How many times the truth is dilated, with the 18-neighbourhood.
        min_volume: Lesions of at most this volume, in the units of `spacing`, are left out, along
            with the components that reach them.
        absent: What a class scores that is in neither mask. None is the rule's Dice of 1 and HD95
            of 0. `HausdorffDistance` describes the shapes and the other arguments.

    >>> import torch
    >>> target = torch.zeros(1, 32, 32, dtype=torch.int64)
    >>> target[:, :10, :10] = 1
    >>> preds = target.clone()
    >>> preds[:, 30, 30] = 1  # One false pixel costs as much as a whole lesion.
    >>> LesionWise()(preds, target), LesionWise(score="hd95")(preds, target)
    (tensor(0.5000), tensor(187.))
    """

    _description = "the lesion-wise {0._score} of BraTS 2023"
    plot_upper_bound: float | None = 1.0

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        score: Literal["dice", "hd95"] = "dice",
        dilation: int = 3,
        min_volume: float = 50,
        spacing: Spacing = 1.0,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        average: Literal["macro"] | None = "macro",
        include_background: bool | None = None,
        absent: float | None = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        one_of("score", score, ("dice", "hd95"))
        if isinstance(dilation, bool) or not hasattr(dilation, "__index__") or dilation < 0:
            raise ValueError(f"dilation must be an integer of 0 or more, got {dilation!r}.")
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        absent = _BEST[score] if absent is None else absent
        averaging = Averaging.parse(settings, average, include_background, absent)
        super().__init__(settings, averaging, spacing, sample_weights=sample_weights, **kwargs)
        self._score = score
        self._rule = operator.index(dilation), at_least_zero("min_volume", min_volume)
        self._declare_terms(f"lesion_{score}", *self._rule)
        if score == "hd95":  # torchmetrics refuses to set these attributes in the usual way.
            self.__dict__.update(higher_is_better=False, plot_upper_bound=None)

    def _in_words(self) -> Wording:
        return (
            super()
            ._in_words()
            .plus(
                f"the truth is dilated {self._rule[0]} times to find its lesions",
                f"lesions with a volume of at most {self._rule[1]:g} are left out",
                f"a missed or false lesion scores {_WORST[self._score]:g}",
                wording.IN_SPACING,
            )
        )

    def _warn_of_mistakes(self, samples: list["Sample"]) -> None:
        from deepml._kernels.lesions import sample_lesions

        matched = [each for s in samples for each in sample_lesions(s, *self._rule).values()]
        if any(each.dropped < each.true.number for each in matched):
            self._checker.clear("all dropped")
        elif any(each.dropped for each in matched):
            self._checker.warn_once(
                f"All true lesions so far were dropped, being no larger than min_volume="
                f"{self._rule[1]:g}, so missing them costs nothing. Lower min_volume, or check "
                "the spacing.",
                "all dropped",
            )

    def _scores(self, sample: "Sample") -> dict[int, float]:
        from deepml._kernels.lesions import sample_lesions

        scores = {}
        for label, lesions in sample_lesions(sample, *self._rule).items():
            by_lesion = lesions.dice if self._score == "dice" else lesions.hd95(sample.grid)
            wrong = lesions.missed + lesions.false_alarms
            total = math.fsum(by_lesion) + wrong * _WORST[self._score]
            count = len(by_lesion) + wrong
            scores[label] = total / count if count else _BEST[self._score]
        return scores


class LesionF1(MaskMetric):
    """The F1 score of detection: 2 matches / (2 matches + false alarms + misses).

    A lesion is a connected component, in which voxels that share only a corner are connected too.
    Predicted and true lesions are matched one to one, the best IoU first. The counts are pooled
    over the samples.

    Args:
        match_iou: The least IoU of a match.
        average: "macro", "micro", "weighted" (by true lesions), or None for one value a class.
        absent: What a class scores that has no lesion on either side. NaN leaves it out.
            `HausdorffDistance` describes the shapes and the other arguments.

    >>> import torch
    >>> target = torch.tensor([[[1, 1, 0, 0, 1, 1]]])
    >>> LesionF1()(torch.tensor([[[1, 0, 0, 0, 0, 0]]]), target)
    tensor(0.6667)
    """

    _description = (
        "the F1 score of lesions matched one to one at an IoU of {0._match_iou:g} or more"
    )
    plot_upper_bound = 1.0

    _blank_terms: ClassVar = {"matches": 0, "false alarms": 0, "misses": 0, "scored": 0}
    _of_counts: Any = staticmethod(f_beta)

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        match_iou: float = 0.5,
        spacing: Spacing = 1.0,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        average: Average = "macro",
        include_background: bool | None = None,
        absent: float = math.nan,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        averaging = Averaging.parse(settings, average, include_background, absent)
        super().__init__(settings, averaging, spacing, sample_weights=sample_weights, **kwargs)
        self._match_iou = positive_float("match_iou", match_iou)
        if self._match_iou > 1:
            raise ValueError(f"match_iou must be at most 1, got {match_iou!r}.")
        self._declare_terms("lesion_f1", self._match_iou)

    def _in_words(self) -> Wording:
        return wording.of_counts(wording.meaning_of(self), self._settings, self._averaging)

    def _terms(self, sample: "Sample") -> NDArray[np.float64]:
        from deepml._kernels.lesions import match_one_to_one

        terms = np.zeros((4, self.num_classes))
        for label, pair in sample.pairs.items():
            terms[:3, label] = match_one_to_one(*pair, sample.grid, self._match_iou)
        terms[3] = 1
        terms[3, sample.unscored] = 0
        return terms

    def _of_sums(self, sums: Tensor, rules: Averaging) -> Values:
        # F1 ignores tn, so that slot counts the scored samples, to tell absent from uncounted.
        counts = rules.units(Counts(*sums.unbind(1)))
        scores = rules.scores(self._of_counts, counts)
        overall = rules.mean(scores, counts.tp + counts.fn)
        return Values(overall, None if rules.average == "micro" else scores)

    def _sample_sizes(self, terms: Tensor) -> Tensor:
        matches, false_alarms, misses, _ = terms.unbind(1)
        return 2 * matches + false_alarms + misses


# These two serve `deepml score`. They are not public, but saved reports name them.


class LesionPrecision(LesionF1):
    """The share of the predicted lesions that match."""

    _description = "the share of predicted lesions that match at an IoU of {0._match_iou:g} or more"
    _of_counts = staticmethod(precision)

    def _sample_sizes(self, terms: Tensor) -> Tensor:
        return terms[:, 0] + terms[:, 1]


class LesionRecall(LesionF1):
    """The share of the true lesions that match."""

    _description = (
        "the share of true lesions that are matched at an IoU of {0._match_iou:g} or more"
    )
    _of_counts = staticmethod(recall)

    def _sample_sizes(self, terms: Tensor) -> Tensor:
        return terms[:, 0] + terms[:, 2]

"""Segmentation metrics, for masks of any number of spatial dimensions."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from deepml._batch.arguments import positive_float
from deepml._batch.options import IgnoreIndex, Threshold, parse_settings, spell
from deepml._batch.tally import FLAGS
from deepml._engine import averaging, input_checks
from deepml._engine.averaging import Average, Averaging, Counts
from deepml._engine.faults import refuse_bad_values
from deepml._engine.overrides import built_in
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels.counts import portable
from deepml._per_sample.base import ReportContext, Values, values_of
from deepml._per_sample.counts import F_SCORE, IOU
from deepml._per_sample.terms import SumMetric
from deepml.metrics.classification import Accuracy
from deepml.metrics.confusion import ConfusionMetric

__all__ = ["BoundaryIoU", "DiceCoefficient", "IoU", "PixelAccuracy"]


class IoU(ConfusionMetric):
    """Intersection over union, or the Jaccard index: tp / (tp + fp + fn).

    Takes scores (N, C, H, W) or labels (N, H, W) against labels (N, H, W), and volumes alike.
    `ConfusionMetric` describes the arguments.

    >>> IoU(3, ignore_index=255)(torch.tensor([[0, 1, 1, 2]]), torch.tensor([[0, 0, 1, 255]]))
    tensor(0.5000)
    """

    _description = "the intersection over union"
    _ratio = IOU
    _all_absent_value = 1.0

    @built_in
    def score(self, counts: Counts) -> Tensor:
        return averaging.iou(counts)


class DiceCoefficient(ConfusionMetric):
    """The F1 score of masks: 2 tp / (2 tp + fp + fn).

    Takes scores (N, C, H, W) or labels (N, H, W) against labels (N, H, W), and volumes alike.
    `ConfusionMetric` describes the arguments.

    >>> DiceCoefficient()(torch.tensor([[[[3.0, 2.0, -1.0]]]]), torch.tensor([[[1, 0, 0]]]))
    tensor(0.6667)
    """

    _description = "the Dice coefficient"
    _ratio = F_SCORE
    _all_absent_value = 1.0

    @built_in
    def score(self, counts: Counts) -> Tensor:
        return averaging.f_beta(counts)


class PixelAccuracy(Accuracy):
    """The share of pixels that are right: `Accuracy`, by the name that it has for masks.

    Takes scores (N, C, H, W) or labels (N, H, W) against labels (N, H, W), and volumes alike.

    >>> PixelAccuracy()(torch.tensor([[[0, 1], [2, 2]]]), torch.tensor([[[0, 1], [2, 0]]]))
    tensor(0.7500)
    """

    _description = "the share of pixels that are right"


class BoundaryIoU(SumMetric):
    """IoU of the bands along the inside of each class's outline (Cheng et al. 2021).

    Takes scores (N, C, H, W) or labels (N, H, W) against labels (N, H, W). A band is a mask minus
    d erosions by a 3x3 square, with nothing beyond the image's edge. A pixel whose target is void
    belongs to no class in either mask, so both have an outline around it. A wide void therefore
    counts in the model's favour.

    Args:
        ratio: d as a share of the image's diagonal; d is rounded, and at least one pixel.
            `ConfusionMetric` describes the other arguments.

    >>> target = torch.zeros(1, 8, 8, dtype=torch.int64)
    >>> target[:, 1:5, 1:5] = 1
    >>> BoundaryIoU()(target.roll(1, 2), target)
    tensor(0.3333)
    """

    _description = "Boundary IoU (Cheng et al. 2021), in a band of {0._ratio:g} of the diagonal"
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    plot_legend_name = "Class"
    _of_masks = True

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        ratio: float = 0.02,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        average: Average = "macro",
        include_background: bool = True,
        absent: float = math.nan,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(sample_weights=sample_weights, **kwargs)
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        input_checks.check_threshold(settings)
        self._settings, self._from_logits = settings, settings.from_logits
        self._averaging = Averaging.parse(settings, average, include_background, absent)
        self._ratio = positive_float("ratio", ratio)
        self.num_classes = int(num_classes)
        name = f"bands_{settings.spelled()}"
        if self._ratio != 0.02:
            name += f"_ratio{spell(self._ratio)}"
        self._declare(name, FLAGS + 8 * self.num_classes)

    def _by_sample(self, source: Source) -> tuple[Tensor, Tensor]:
        """Return the flags, and (N, interpretation, shared | predicted | true | counted, class)."""
        batch = source.batch(self._settings)
        plan, shape = batch.plan, tuple(source.preds.shape)
        if 0 in shape:
            zeros = functools.partial(source.preds.new_zeros, dtype=torch.int64)
            return zeros(FLAGS), zeros(shape[0], 2, 4, self.num_classes)
        if (
            len(shape) not in (3, 4)
            or shape[-2:] != source.target.shape[-2:]
            or (plan.preds_shape[2] != shape[-2] * shape[-1])
        ):
            raise ValueError(
                "BoundaryIoU takes 2D masks, as scores (N, C, H, W) or labels (N, H, W); got preds "
                f"of shape {shape}. Score a volume slice by slice."
            )
        # A band as deep as the image's shorter side is the whole mask already.
        depth = max(1, round(min(self._ratio * math.hypot(*shape[-2:]), *shape[-2:])))
        flags, cells = portable.count_boundaries(batch, shape[-2:], depth)
        refuse_bad_values(batch, flags)
        return flags, cells

    def _rows_for(self, context: ReportContext) -> tuple[str, tuple[int, int, int]]:
        name = f"band_terms_{context.agreed(self._settings).spelled()}_ratio{spell(self._ratio)}"
        return name, (2, 4, self.num_classes)

    def _of_sums(self, sums: Tensor, rules: Averaging) -> Values:
        shared, predicted, true, counted = sums.unbind(1)
        fp, fn = predicted - shared, true - shared
        return values_of(rules, averaging.iou, Counts(shared, fp, fn, counted - true - fp), 1.0)

    def _sample_sizes(self, terms: Tensor) -> Tensor:
        return terms[:, 1] + terms[:, 2] - terms[:, 0]

    def _as_state(self, flags: Tensor, sums: Tensor) -> State:
        return (torch.cat([flags, sums.flatten()]),)

    def _sums_of(self, state: State) -> Tensor:
        return state[0][FLAGS:].view(2, 4, -1)

"""The error in a mask's volume."""

import math
from typing import TYPE_CHECKING, Any, Literal

from deepml._batch.arguments import one_of
from deepml._batch.options import IgnoreIndex, Threshold, parse_settings
from deepml._batch.samples import Spacing
from deepml._engine.averaging import Averaging
from deepml._per_sample.by_mask import MeanOfCases
from deepml._per_sample.wording import Wording

if TYPE_CHECKING:
    from deepml._kernels.masks.packing import Sample

__all__ = ["VolumeError"]


class VolumeError(MeanOfCases):
    """The mean gap between the predicted and the true volume, over the cases and then classes.

    It is in the cube of the spacing's unit, or for 2D masks in its square. A class that is in
    neither mask is left out.

    Args:
        relative: Whether to divide by the true volume. A case with an empty truth is then left
            out. `HausdorffDistance` describes the shapes and the other arguments.

    >>> import torch
    >>> target = torch.ones(1, 2, 2, 2, dtype=torch.int64)
    >>> VolumeError(spacing=(5.0, 1.0, 1.0))(target.tril(), target)
    tensor(10.)
    """

    _description = "the absolute error of the volume"
    higher_is_better = False

    _of_outlines = False

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        relative: bool = False,
        spacing: Spacing = 1.0,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        average: Literal["macro"] | None = "macro",
        include_background: bool | None = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        one_of("relative", relative, (False, True))
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        averaging = Averaging.parse(settings, average, include_background)
        super().__init__(settings, averaging, spacing, sample_weights=sample_weights, **kwargs)
        self._relative = bool(relative)
        self._declare_terms("volume_error", self._relative)

    def _in_words(self) -> Wording:
        relative = "the error is divided by the true volume, and left out where that is 0"
        unit = "volumes are in the cube of the spacing's unit, or in mL if from files that give mm"
        return super()._in_words().plus(relative if self._relative else unit)

    def _scores(self, sample: "Sample") -> dict[int, float]:
        scores, voxel = {}, math.prod(sample.grid.spacing)
        for label, (prediction, truth) in sample.pairs.items():
            off = abs(prediction.size - truth.size)
            scores[label] = off / (truth.size or math.nan) if self._relative else off * voxel
        return scores

"""How far a predicted surface lies from the true one, in 2D and 3D."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from deepml._batch.arguments import as_list, at_least_zero, number, one_of
from deepml._batch.options import IgnoreIndex, Threshold, parse_settings
from deepml._batch.samples import Spacing
from deepml._engine.averaging import Averaging
from deepml._per_sample import wording
from deepml._per_sample.by_mask import MeanOfCases
from deepml._per_sample.wording import Wording
from deepml._warnings import warn

if TYPE_CHECKING:
    from deepml._kernels.masks.packing import Sample
    from deepml._kernels.surfaces import Distances

__all__ = ["AverageSurfaceDistance", "HausdorffDistance", "SurfaceDice"]

Convention = Literal["deepmind", "monai", "medpy"]

_CONVENTIONS = {"deepmind": "Nikolov et al. (2021)", "monai": "MONAI", "medpy": "MedPy"}


class _SurfaceMetric(MeanOfCases):
    def _declare_for(self, convention: Convention, missed: float | None, *formula: Any) -> None:
        one_of("convention", convention, ("deepmind", "monai", "medpy"))
        if missed is not None and (missed := number("missed", missed)) < 0:
            raise ValueError(f"missed must be a distance of 0 or more, or NaN, got {missed}.")
        self._convention, self._missed = convention, missed
        self._declare_terms(*formula, convention, missed)

    @abstractmethod
    def _of_distances(self, both: "Distances", label: int) -> float: ...

    def _in_words(self) -> Wording:
        missed = (
            "scores the image's diagonal" if self._missed is None else wording.fate(self._missed)
        )
        return (
            super()
            ._in_words()
            .plus(
                f"a class in just one of the two masks {missed}",
                f"surfaces and distances follow {_CONVENTIONS[self._convention]}",
                wording.IN_SPACING,
            )
        )

    def _scores(self, sample: "Sample") -> dict[int, float]:
        from deepml._kernels import surfaces

        both = surfaces.sample_distances(sample, corners=self._convention == "deepmind")
        missed = sample.grid.diagonal if self._missed is None else self._missed
        return {n: self._of_distances(both[n], n) if n in both else missed for n in sample.pairs}


class HausdorffDistance(_SurfaceMetric):
    """The largest distance from one surface to the other, or a percentile of those distances.

    Takes scores (N, C, ...) or labels (N, ...) against labels (N, ...), with two or three spatial
    axes. Each sample and class is scored; samples are averaged, and then classes. It needs the
    extra `fast`, and works on the host.

    Args:
        percentile: 95 gives HD95.
        convention: Whose definition of a surface and of a percentile: "deepmind" (as in KiTS and
            BraTS), "monai" or "medpy".
        spacing: A voxel's size along each of the array's axes, or one number for all. A `spacing`
            in `update`, which has one such row a sample, takes its place.
        missed: What a class scores that is in one mask only. None is the image's diagonal, and NaN
            leaves it out.
        from_logits: With None, a binary or multilabel task's probabilities are measured twice, in
            case a later batch shows them to be logits. False spares that.
        average: "macro", or None for one value a class.
        include_background: None leaves class 0 of a multiclass task unmeasured, and so NaN, and
            averages every channel of a multilabel task. False leaves out channel 0 there too.
        absent: What a class scores that is in neither mask. NaN leaves it out. `ConfusionMetric`
            describes the other arguments.

    >>> import torch
    >>> target = torch.zeros(1, 8, 8, dtype=torch.int64)
    >>> target[:, 1:5, 1:5] = 1
    >>> HausdorffDistance(spacing=(2.0, 0.5))(target.roll(3, 2), target)
    tensor(1.5000)
    """

    _description = "the Hausdorff distance at percentile {0._percentile:g}"
    higher_is_better = False

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        percentile: float = 100,
        convention: Convention = "deepmind",
        spacing: Spacing = 1.0,
        missed: float | None = None,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        average: Literal["macro"] | None = "macro",
        include_background: bool | None = None,
        absent: float = math.nan,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        averaging = Averaging.parse(settings, average, include_background, absent)
        super().__init__(settings, averaging, spacing, sample_weights=sample_weights, **kwargs)
        self._percentile = at_least_zero("percentile", percentile)
        if self._percentile > 100:
            raise ValueError(f"percentile must be at most 100, got {percentile!r}.")
        if 0.5 < self._percentile < 1:
            warn(f"percentile={percentile} is almost the least distance. For HD95, pass 95.")
        self._declare_for(convention, missed, "hausdorff", self._percentile)

    def _of_distances(self, both: "Distances", label: int) -> float:
        return both.hausdorff(self._percentile, self._convention)


class AverageSurfaceDistance(_SurfaceMetric):
    """The mean distance from either surface to the other.

    Args:
        pooled: True takes the mean over both surfaces together (ASSD), and False the mean of the
            two directions' means (MASD). `HausdorffDistance` describes the shapes and the other
            arguments.

    >>> import torch
    >>> target = torch.zeros(1, 8, 8, dtype=torch.int64)
    >>> target[:, 1:3, 1:3] = 1
    >>> AverageSurfaceDistance(convention="monai")(target.roll(1, 2), target)
    tensor(0.5000)
    """

    _description = "the average surface distance"
    higher_is_better = False

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        pooled: bool = True,
        convention: Convention = "deepmind",
        spacing: Spacing = 1.0,
        missed: float | None = None,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        average: Literal["macro"] | None = "macro",
        include_background: bool | None = None,
        absent: float = math.nan,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        averaging = Averaging.parse(settings, average, include_background, absent)
        super().__init__(settings, averaging, spacing, sample_weights=sample_weights, **kwargs)
        one_of("pooled", pooled, (True, False))
        self._pooled = bool(pooled)
        self._declare_for(convention, missed, "average_distance", self._pooled)

    def _in_words(self) -> Wording:
        how = "both surfaces are pooled" if self._pooled else "the two directions are averaged"
        return super()._in_words().plus(how)

    def _of_distances(self, both: "Distances", label: int) -> float:
        return both.average(self._pooled)


class SurfaceDice(_SurfaceMetric):
    """The share of both surfaces that lies within a tolerance of the other, also called NSD.

    A class that is in one mask only scores 0.

    Args:
        tolerance: The largest distance that still counts, in the units of `spacing`. One number,
            or one for each class, where an unmeasured background may go without.
            `HausdorffDistance` describes the shapes and the other arguments.

    >>> import torch
    >>> target = torch.zeros(1, 8, 8, dtype=torch.int64)
    >>> target[:, 1:3, 1:3] = 1
    >>> SurfaceDice(tolerance=1, convention="monai")(target.roll(2, 2), target)
    tensor(0.5000)
    """

    _description = "the surface Dice"
    plot_upper_bound = 1.0

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        tolerance: float | Sequence[float] | Tensor,
        convention: Convention = "deepmind",
        spacing: Spacing = 1.0,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        average: Literal["macro"] | None = "macro",
        include_background: bool | None = None,
        absent: float = math.nan,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        averaging = Averaging.parse(settings, average, include_background, absent)
        super().__init__(settings, averaging, spacing, sample_weights=sample_weights, **kwargs)
        if isinstance(tolerance, Mapping):
            raise ValueError("tolerance must be a list in the order of the classes, got a mapping.")
        given = [at_least_zero("tolerance", value) for value in as_list(tolerance)]
        first = int(settings.task == "multiclass" and averaging.skips_background)
        measured = range(first, self.num_classes)
        if len(given) not in (1, len(measured), self.num_classes):
            raise ValueError(
                f"tolerance must be one number, or one for each of the {self.num_classes} classes; "
                f"got {len(given)}."
            )
        given = given * len(measured) if len(given) == 1 else given[-len(measured) :]
        self._tolerances = dict(zip(measured, given, strict=True))
        self._declare_for(convention, 0.0, "surface_dice", given)

    def _in_words(self) -> Wording:
        each = [f"{tolerance:g}" for tolerance in self._tolerances.values()]
        tolerance = each[0] if len(set(each)) == 1 else f"by class {', '.join(each)}"
        return super()._in_words().plus(f"the tolerance is {tolerance}")

    def _of_distances(self, both: "Distances", label: int) -> float:
        return both.share_within(self._tolerances[label])

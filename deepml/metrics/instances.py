"""Scores of label maps in which each object has a number of its own."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from deepml._batch.arguments import as_list, one_of, shares
from deepml._batch.options import digest
from deepml._batch.tally import FLAGS
from deepml._engine.averaging import Averaging
from deepml._engine.source import Source
from deepml._extras import require_early
from deepml._kernels import segments
from deepml._kernels.segments import Array, count_overlaps
from deepml._per_sample import wording
from deepml._per_sample.base import ReportContext, Score, Scoring, Values
from deepml._per_sample.case_means import CaseMean, summable
from deepml._per_sample.terms import SumMetric, Terms
from deepml._per_sample.wording import Wording
from deepml._readers.labels import WHITES

__all__ = ["InstanceMatching", "PanopticQuality"]

_FEWEST_SLICES = 8  # Fewer samples may resemble their neighbours by chance.


class _OfLabelMaps(SumMetric):
    """The base of the metrics on label maps. A subclass gives one pair's terms, on the CPU."""

    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    _adds_up, _of_masks, _works_on_host = False, True, True
    _name: str  # The state's name, which spells every option that the terms depend on.
    _shape: tuple[int, int]
    _components = False

    @abstractmethod
    def _check_shape(self, shape: tuple[int, ...]) -> None: ...

    @abstractmethod
    def _terms(self, preds: Array, target: Array) -> Array: ...

    def _rows_for(self, context: ReportContext) -> tuple[str, tuple[int, int, int]]:
        context.check_void(())
        return self._name, (1, *self._shape)

    def _by_sample(self, source: Source) -> tuple[Tensor, Tensor]:
        if self._name not in source.memo:
            terms = [self._terms(*pair) for pair in self._maps(source)]
            source.memo[self._name] = np.array(terms, np.float64).reshape(-1, 1, *self._shape)
        flags = source.target.new_zeros(FLAGS, dtype=torch.int64)
        return flags, torch.from_numpy(source.memo[self._name])

    def _maps(self, source: Source) -> Iterator[tuple[Array, Array]]:
        preds, target = source.preds, source.target
        if preds.ndim != target.ndim:  # One side has a channel dimension.
            preds, target = (x[:, 0] if x.shape[1:2] == (1,) else x for x in (preds, target))
        if len(preds) or len(target):
            if preds.shape != target.shape:
                raise ValueError(
                    f"preds {tuple(preds.shape)} and target {tuple(target.shape)} must be label "
                    "maps of one shape."
                )
            self._check_shape(tuple(preds.shape))
        # NumPy has no bfloat16.
        sides = ((x.float() if x.dtype == torch.bfloat16 else x).cpu() for x in (preds, target))
        predicted, true = (side.numpy() for side in sides)
        is_named = source.info.ids is not None or source.info.positions is not None
        # Binary slices of a scan are alike, and yet are often scored one by one.
        if true.ndim == 3 and len(true) >= _FEWEST_SLICES and not (is_named or self._components):
            self._check_batch_axis(true)
        return zip(predicted, true, strict=True)

    def _check_batch_axis(self, target: Array) -> None:
        """Warn if each sample is far more like the next one than like a distant one."""
        if "batch axis" not in self._checker.warned:
            near, far = (
                np.count_nonzero(target != np.roll(target, n, 0)) for n in (1, len(target) // 2)
            )
            if 2 * near < far:
                self._checker.warn_once(
                    f"The batch axis looks missing: the target {target.shape} is read as "
                    f"{len(target)} samples, but its objects run on from one to the next. Pass "
                    "preds[None] and target[None]. If they are samples, pass lists of them.",
                    "batch axis",
                )
            self._checker.clear("batch axis")


def _parts(mask: Array) -> Array:
    """Number a mask's connected parts."""
    from scipy import ndimage

    return ndimage.label(mask != 0, np.ones([3] * mask.ndim))[0]


def _check_whole(side: str, values: Array, fix: str, lowest: float = -np.inf) -> None:
    bad = values < lowest
    if values.dtype.kind == "f":
        bad |= ~np.isfinite(values) | (values != np.floor(values))
    if bad.any():
        raise ValueError(f"{side} holds {values[bad][0]:g}, which is no label. {fix}")


class InstanceMatching(_OfLabelMaps):
    """How well numbered objects, such as cells, match one to one. It equals `stardist.matching`.

    Takes two label maps (N, H, W) or (N, D, H, W), in which 0 is the background and each other
    value an object. The numbers of the two sides need not agree. The matching has the most pairs
    that reach the threshold, and then the most IoU. Where neither side has an object, the score is
    NaN. It needs the extra `fast`, and works on the host.

    Args:
        iou_threshold: The least IoU of a match. The scores at several thresholds are averaged.
        score: "f1", "precision", "recall", "accuracy" (matches / (matches + false alarms +
            misses), Cellpose's AP) or "pq" (F1 times the matches' mean IoU).
        per_image: Whether to average the images' own scores, and not pool their counts.
        components: Whether the maps are binary masks, whose connected parts are the objects.
            Pixels that share only a corner are connected too.

    >>> target = torch.tensor([[[1, 1, 0, 2, 2]]])
    >>> InstanceMatching()(torch.tensor([[[7, 7, 0, 0, 0]]]), target)
    tensor(0.6667)
    """

    _description = "the {0._score} of objects matched one to one"

    def __init__(
        self,
        *,
        iou_threshold: float | Sequence[float] = 0.5,
        score: Literal["f1", "precision", "recall", "accuracy", "pq"] = "f1",
        per_image: bool = False,
        components: bool = False,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        require_early("numba", "InstanceMatching belongs to the extra `fast`, and")
        super().__init__(sample_weights=sample_weights, **kwargs)
        one_of("score", score, ("f1", "precision", "recall", "accuracy", "pq"))
        one_of("per_image", per_image, (False, True))
        one_of("components", components, (False, True))
        self._thresholds = shares("iou_threshold", iou_threshold)
        self._score, self._per_image, self._components = score, bool(per_image), bool(components)
        self._name = f"matches_{digest(self._thresholds, self._components)}"
        self._shape = 2 * len(self._thresholds) + 2, 1
        self._declare("flags", FLAGS)
        name, shape = (f"{score}_{self._name}", (2, 1)) if per_image else (self._name, self._shape)
        self._declare(name, 1, *shape, dtype=torch.float64)

    def _in_words(self) -> Wording:
        thresholds = ", ".join(f"{each:g}" for each in self._thresholds)
        rules = [f"a match needs an IoU of at least {thresholds}"]
        if len(self._thresholds) > 1:
            rules.append("the scores at those thresholds are averaged")
        if self._components:
            rules.append("an object is a fully connected part of the mask")
        if self._per_image:
            rules.append("any {sample} without an object on either side is left out")
        how = wording.BY_CASE if self._per_image else wording.POOLED
        return Wording(wording.meaning_of(self) + how, tuple(rules))

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) < 3:
            raise ValueError(
                f"preds and target must be label maps (N, H, W) or (N, D, H, W), got {shape}. If "
                "this is one image, add the batch axis: preds[None]."
            )

    def _terms(self, preds: Array, target: Array) -> Array:
        maps, fix = [preds, target], "Number the objects from 1, or cut scores: preds > 0.5."
        if self._components:
            for side, each in zip(("preds", "target"), maps, strict=True):
                _check_whole(side, each, fix, 0)
            maps = [_parts(each) for each in maps]
        elif np.bool_ in (preds.dtype, target.dtype):
            raise ValueError(
                "A mask of True and False numbers no objects. To match its connected parts, pass "
                "components=True. If it is one object, pass mask.long()."
            )
        values, pixels = count_overlaps(maps)
        for side, each, whole in zip(("preds", "target"), values, maps, strict=True):
            _check_whole(side, each, fix, 0)
            if not self._components and side not in self._checker.warned:
                self._check_numbering(side, set(each.tolist()) - {0}, whole)
        return segments.match_instances(values, pixels, self._thresholds)

    def _check_numbering(self, side: str, numbers: set[float], labels: Array) -> None:
        """Warn of a binary mask with several parts, until this side has shown numbered objects."""
        if len(numbers) > 1:
            self._checker.clear(side)
        elif numbers & {*WHITES} and _parts(labels).max() > 1:
            self._checker.warn_once(
                f"A mask of 0 and {max(numbers):g} counts as one object, but has several parts. "
                "If the masks are binary, number their parts, or pass components=True. In the "
                "shell, use --metrics lesion_f1.",
                "binary",
            )
            self._checker.clear(side)

    def _scores(self, terms: Tensor) -> Tensor:
        """Compute the score (..., 1) from terms (..., terms, 1), averaged over the thresholds."""
        steps = len(self._thresholds)
        matches, iou, predicted, true = terms.split([steps, steps, 1, 1], -2)
        scores = {
            "f1": 2 * matches / (predicted + true),
            "precision": matches / predicted,
            "recall": matches / true,
            "accuracy": matches / (predicted + true - matches),
            "pq": 2 * iou / (predicted + true),
        }[self._score]
        return scores.nan_to_num(0).where(predicted + true > 0, torch.nan).mean(-2)

    def _summable(self, terms: Tensor) -> Tensor:
        return summable(self._scores(terms)) if self._per_image else terms

    def _of_sums(self, sums: Tensor, rules: Averaging) -> Values:
        scores = sums[:, 0] / sums[:, 1] if self._per_image else self._scores(sums)
        return Values(scores[:, 0], None)

    def _sample_sizes(self, terms: Tensor) -> Tensor:
        return terms[:, -2] + terms[:, -1]

    def _in_report(self, samples: Terms, rules: Averaging) -> Score:
        if self._per_image:
            return CaseMean(samples, lambda each: self._scores(each.terms), rules, (0, 1))
        return super()._in_report(samples, rules)


class PanopticQuality(_OfLabelMaps):
    """Panoptic quality (Kirillov et al. 2019). It equals panopticapi's.

    Takes two maps (N, H, W, 2) or (N, D, H, W, 2), with each pixel's class and instance. Any class
    outside `things` and `stuffs` is void. In the target, a thing's instance -1 is a crowd. A class
    with no segment on either side is NaN, and leaves the mean. It works on the host.
    (N, P, 2) is read as N clouds of P points, so keep the batch axis of a single image.

    Args:
        things: The classes whose instances are told apart.
        stuffs: The classes that have one segment an image, whatever their instances.
        score: "pq", or one of its factors: "sq" (the matches' mean IoU) and "rq" (their F1).
        average: "macro" for the mean of all classes, "things" or "stuff" for the mean of those, or
            None for one value a class: the sorted things, then the sorted stuffs.

    >>> target = torch.tensor([[[[1, 1], [1, 1], [1, 1], [5, 0]]]])
    >>> preds = torch.tensor([[[[1, 9], [1, 9], [5, 0], [5, 0]]]])
    >>> PanopticQuality([1], [5], average=None)(preds, target)
    tensor([0.6667, 0.0000])
    """

    _description = (
        "the {0._score} of panoptic quality (Kirillov et al. 2019){0._scope}, "
        "by panopticapi's rules"
    )
    plot_legend_name = "Class"

    def __init__(
        self,
        things: Collection[int],
        stuffs: Collection[int],
        *,
        score: Literal["pq", "sq", "rq"] = "pq",
        average: Literal["macro", "things", "stuff", "none"] | None = "macro",
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(sample_weights=sample_weights, **kwargs)
        one_of("score", score, ("pq", "sq", "rq"))
        average = None if average == "none" else average
        one_of("average", average, ("macro", "things", "stuff", None))
        things, stuffs = set(as_list(things)), set(as_list(stuffs))
        if not things | stuffs or not all(type(label) is int for label in things | stuffs):
            raise ValueError(f"things and stuffs must hold class numbers, got {things | stuffs}.")
        if things & stuffs:
            raise ValueError(f"Class {min(things & stuffs)} is in both things and stuffs.")
        self._classes, self._things = (*sorted(things), *sorted(stuffs)), len(things)
        averaged = {"things": things, "stuff": stuffs}.get(str(average), things | stuffs)
        if not averaged:
            raise ValueError(f"average={average!r} needs a class of that kind, but there is none.")
        left_out = tuple(at for at, label in enumerate(self._classes) if label not in averaged)
        self._score, self._averaging = score, Averaging("macro" if average else None, left_out)
        self._scope = f" over the {average} alone" if left_out else ""
        self._name = f"segments_{digest(self._classes, self._things)}"
        self._shape = 4, len(self._classes)
        self._declare("flags", FLAGS)
        self._declare(self._name, 1, *self._shape, dtype=torch.float64)

    def _scoring(self, context: ReportContext) -> Scoring:
        if not context.is_open:
            raise ValueError("It has classes of its own. Put it into a MetricReport.")
        return super()._scoring(context)._replace(labels=self._classes)

    def _in_words(self) -> Wording:
        rules = wording.EQUAL, "a class with no segment on either side is left out"
        return Wording(wording.meaning_of(self) + wording.POOLED, (), rules)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) < 3 or shape[-1] != 2:
            raise ValueError(
                f"preds and target must be (N, H, W, 2), got {shape}. Make them with "
                "torch.stack([classes, instances], -1)."
            )

    def _terms(self, preds: Array, target: Array) -> Array:
        values, pixels = count_overlaps(
            [side[..., at] for side in (preds, target) for at in (0, 1)]
        )
        for side, each in zip(("preds", "preds", "target", "target"), values, strict=True):
            _check_whole(side, each, "Give each pixel's class and instance.")
        # Check whether class and instance are swapped, by the values that would then be void.
        void, swapped = (set(each.tolist()) - {*self._classes} for each in values[2:])
        if len(void) > 2 > len(swapped) and 2 * len(void) > len(set(values[2].tolist())):
            self._checker.warn_once(
                "Most objects of the target are void: their first number is in neither things "
                "nor stuffs. The class comes before the instance, so CoNIC's and MONAI's maps "
                "need .flip(-1)."
            )
        return segments.match_panoptic(values, pixels, np.array(self._classes), self._things)

    def _of_sums(self, sums: Tensor, rules: Averaging) -> Values:
        matches, _, _, iou = sums.unbind(1)
        size = self._sample_sizes(sums)
        scores = {"pq": iou / size, "sq": iou / matches, "rq": matches / size}[self._score]
        scores = scores.nan_to_num(0).where(size > 0, torch.nan)
        return Values(rules.mean(scores, None), scores)

    def _sample_sizes(self, terms: Tensor) -> Tensor:
        return terms[:, 0] + (terms[:, 1] + terms[:, 2]) / 2

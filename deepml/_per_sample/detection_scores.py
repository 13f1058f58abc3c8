"""COCO's average precision and recall, as functions of one whole weight an image."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._engine.averaging import Averaging
from deepml._kernels import marks
from deepml._per_sample import support
from deepml._per_sample.base import Basis, Score, Values
from deepml._per_sample.detections import Detections, images_of
from deepml._per_sample.sums import Weights
from deepml._stats.intervals import Kind
from deepml._stats.resampling import Array

COCO_THRESHOLDS = tuple(np.linspace(0.5, 0.95, 10).tolist())


class Cut(NamedTuple):
    """Which of COCO's numbers."""

    recall: bool = False
    size: int = marks.ALL
    rank: int = marks.KEPT
    threshold: float | None = None  # None for the mean over all.

    def in_words(self, thresholds: Sequence[float]) -> str:
        each = [f"{at:g}" for at in (thresholds if self.threshold is None else [self.threshold])]
        at = (
            f"at an IoU of {each[0]}"
            if len(each) == 1
            else f"averaged over IoUs of {', '.join(each)}"
        )
        if np.array_equal(thresholds, COCO_THRESHOLDS) and len(each) > 1:
            at = "averaged over IoUs from 0.5 to 0.95 in steps of 0.05"
        sizes = {marks.SMALL: "up to 32²", marks.MEDIUM: "32² to 96²", marks.LARGE: "at least 96²"}
        ranks = {marks.BEST_1: "best detection", marks.BEST_10: "10 best detections"}
        parts = ["recall" if self.recall else "average precision (at 101 recalls)", at]
        if self.size in sizes:
            parts.append(f"for objects of {sizes[self.size]} pixels")
        if self.rank in ranks:
            parts.append(f"with the {ranks[self.rank]} of each image and class")
        return ", ".join(parts)


SUMMARY = {
    "map": Cut(),
    "map_50": Cut(threshold=0.5),
    "map_75": Cut(threshold=0.75),
    "map_small": Cut(size=marks.SMALL),
    "map_medium": Cut(size=marks.MEDIUM),
    "map_large": Cut(size=marks.LARGE),
    "mar_1": Cut(True, rank=marks.BEST_1),
    "mar_10": Cut(True, rank=marks.BEST_10),
    "mar_100": Cut(True),
    "mar_small": Cut(True, marks.SMALL),
    "mar_medium": Cut(True, marks.MEDIUM),
    "mar_large": Cut(True, marks.LARGE),
}


@dataclasses.dataclass(frozen=True, eq=False)
class DetectionScore(Score):
    """`each` is minus an image's misses and false alarms, at the lowest of the thresholds."""

    samples: Detections
    thresholds: tuple[float, ...]
    cut: Cut

    counts_mistakes = True

    @property
    def of_one_sample(self) -> bool:
        return False

    @functools.cached_property
    def _outcomes(self) -> Array:
        wanted = self.thresholds if self.cut.threshold is None else self.cut.threshold
        # A threshold may have come as float32.
        steps = np.isclose(self.thresholds, wanted, 0, 1e-6)
        return np.ascontiguousarray(self.samples.outcomes.numpy()[:, steps])

    def _table(self, image: Array, own: Array, amounts: Array) -> Any:
        """Sparse (classes, images): the sums of the amounts, by their images and marks."""
        from scipy.sparse import csr_array

        shape = self.samples.classes, len(self.samples.counts)
        return csr_array((amounts.astype(np.float64), (own >> marks.LABEL, image)), shape)

    @functools.cached_property
    def objects(self) -> Any:
        own = self.samples.objects.numpy()
        return self._table(images_of(self.samples.object_counts), own, own >> self.cut.size & 1)

    def _of_matches(self, amounts: Array) -> Any:
        own = self.samples.marks.numpy()
        own = own[own & marks.MATCHED > 0]
        image = images_of(self.samples.outcome_counts)
        return self._table(image, own, amounts * (own & self.cut.rank > 0))

    @functools.cached_property
    def _hits(self) -> Any:
        """Over all thresholds."""
        return self._of_matches((self._outcomes >> self.cut.size & 1).sum(1))

    @functools.cached_property
    def mistakes(self) -> tuple[Any, Any]:
        """The tables of misses and of false alarms."""
        own, outcome = self.samples.marks.numpy(), self._outcomes[:, :1].sum(1) >> self.cut.size
        false = (own >> self.cut.size & 1) * (own & self.cut.rank > 0)
        false[own & marks.MATCHED > 0] *= outcome & (1 | 1 << marks.IGNORED) == 0
        misses = self.objects - self._of_matches(outcome & 1)
        return misses, self._table(images_of(self.samples.counts), own, false)

    def under(self, weights: Weights) -> Values:
        given = weights.cpu().numpy() if isinstance(weights, Tensor) else weights.dense()
        by_class = torch.from_numpy(self._by_class(given.T.astype(np.int32, "C")).T)
        return Values(by_class.nanmean(1), by_class)

    @np.errstate(invalid="ignore")
    def _by_class(self, weights: Array) -> Array:
        """(classes, rows), of weights (images, rows)."""
        from deepml._kernels import coco

        objects, steps = self.objects @ weights, self._outcomes.shape[1]
        if self.cut.recall:
            return self._hits @ weights / (objects * steps)
        _, ends, *ranked = self.samples.ranking
        sums = np.zeros_like(objects)
        for label in np.flatnonzero(objects.any(1)):
            own = (part[ends[label] : ends[label + 1]] for part in ranked)
            coco.average_precision(
                *own, self._outcomes, self.cut.size, weights, objects[label], sums[label]
            )
        return np.where(objects > 0, sums / (101 * steps), np.nan)

    def basis(self, unit_of_sample: Array) -> Basis:
        cells = self.objects.tocoo()
        shares = support.Shares(cells.col, cells.row, cells.data, self.samples.classes)
        rules = Averaging("macro")
        overall, by_class = support.basis_of(
            Kind.COUNTED, (0, 1), shares, unit_of_sample, None, rules
        )
        assert by_class is not None
        if self.cut.recall or not by_class.support.any():
            return Basis(overall, by_class)
        # The envelope lifts AP where a class has few images, and the jackknife sees little of that.
        optimism = 1 / (by_class.support + 1)
        mean = optimism[by_class.support > 0].mean()
        return Basis(overall._replace(optimism=mean), by_class._replace(optimism=optimism))

    def each(self, label: int | None) -> Tensor:
        tables = (table if label is None else table[[label]] for table in self.mistakes)
        return 0 - torch.from_numpy(np.sum([table.sum(0) for table in tables], 0))

    def evidence(self, label: int | None) -> Tensor:
        """A digest of each image's detections."""
        samples, random = self.samples, np.random.default_rng(0)
        own = samples.marks.numpy()
        keys = random.integers(2**63, size=2 + self._outcomes.shape[1])
        digests = samples.scores.numpy()[:, 0].astype(np.int64) * keys[0] + own * keys[1]
        digests[own & marks.MATCHED > 0] += self._outcomes @ keys[2:]
        digests *= digests >> 32
        if label is not None:
            digests *= own >> marks.LABEL == label
        found = np.zeros(len(samples.counts), np.int64)
        np.add.at(found, images_of(samples.counts), digests)
        return torch.from_numpy(found)

    def beside(self, other: "DetectionScore") -> tuple["DetectionScore", "DetectionScore"]:
        a, b = (dataclasses.replace(x, samples=x.samples.by_rank()) for x in (self, other))
        return a, b

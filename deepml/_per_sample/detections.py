"""What is kept of a detector's images, and COCO's average precision and recall of that."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch import records
from deepml._batch.arguments import as_list
from deepml._batch.options import digest
from deepml._batch.records import BoxFormats, IouType, Objects
from deepml._batch.tally import FLAGS, NAN_SCORES, IsLogits
from deepml._engine.averaging import Averaging
from deepml._engine.source import Listed, Source
from deepml._engine.states import State
from deepml._kernels import marks
from deepml._per_sample.base import (
    PER_SAMPLE,
    Contributions,
    Label,
    Rows,
    Samples,
    Score,
    Values,
    no_rows,
)
from deepml._per_sample.sums import Weights
from deepml._stats.intervals import Kind, Traits
from deepml._stats.resampling import Array

NO_SIZES = 'The scores by size need pixels, but the boxes lie in [0, 1] and have no "area".'


class Rules(NamedTuple):
    classes: int
    iou_type: IouType
    box_format: BoxFormats
    thresholds: tuple[float, ...]  # In ascending order.
    cap: int

    def spelled(self) -> str:
        return f"{self.iou_type}_{digest(*self)}"


class ByScore(NamedTuple):
    """The detections of all images: class by class, and by falling score."""

    order: Array
    ends: Array  # (classes + 1,)
    image: Array
    marks: Array
    outcome_of: Array  # Each matched detection's row in the outcomes.


@dataclasses.dataclass(frozen=True, eq=False)
class Detections(Samples):
    """All images' objects and detections. A `counts` field gives each image's number of rows."""

    classes: int
    object_counts: Tensor
    objects: Tensor
    counts: Tensor
    scores: Tensor
    marks: Tensor
    outcome_counts: Tensor
    outcomes: Tensor

    @functools.cached_property
    def ranking(self) -> ByScore:
        """The detections sorted by class and score. Ties stay in the order of the images."""
        own, falling = self.marks.numpy(), -self.scores.numpy()[:, 0]
        labels = (own >> marks.LABEL).astype(np.min_scalar_type(self.classes))
        order = labels.argsort(kind="stable")
        ends = np.append(0, np.bincount(labels, minlength=self.classes).cumsum())
        for start, stop in itertools.pairwise(ends):
            part = order[start:stop]
            part[:] = part[_stable_order(falling[part])]
        outcome_of = (own & marks.MATCHED > 0).cumsum() - 1
        return ByScore(order, ends, images_of(self.counts)[order], own[order], outcome_of[order])

    def lacks_sizes(self) -> bool:
        """Tell whether there are objects, but none is small, medium or large."""
        sizes = sum(1 << size for size in (marks.SMALL, marks.MEDIUM, marks.LARGE))
        return len(self.objects) > 0 and not (self.objects & sizes).any()

    def by_rank(self) -> "Detections":
        """Replace the scores by their ranks within each class, so that models share one scale."""
        order, ends, *_ = self.ranking
        scores = np.empty((len(order), 1))
        scores[order, 0] = ends[:-1].repeat(np.diff(ends)) - np.arange(len(order))
        return dataclasses.replace(self, scores=torch.from_numpy(scores))


def _stable_order(values: Array) -> Array:
    """Argsort stably by two vectorised sorts, which is faster than NumPy's stable sort."""
    order = values.argsort()
    rank = np.append(0, values[order[1:]] != values[order[:-1]]).cumsum()[: len(order)]
    return np.sort(rank << 32 | order) & 2**32 - 1


def images_of(counts: Tensor) -> Array:
    return np.arange(len(counts)).repeat(counts.numpy())


class DetectionRows(Rows):
    takes_records = True

    def __init__(self, rules: Rules, warn_once: Callable[[str, str], None]) -> None:
        self._rules, self._warn_once = rules, warn_once

    @functools.cached_property
    def empty(self) -> dict[str, Tensor]:  # type: ignore[override]
        rules = self._rules
        name, counts = rules.spelled(), no_rows(dtype=torch.int64)
        return {
            f"target_marks_{name}": no_rows(1, dtype=torch.float64),
            f"objects_{name}{PER_SAMPLE}": counts,
            f"objects_{name}": no_rows(dtype=torch.int32),
            f"scores_{name}{PER_SAMPLE}": counts,
            f"scores_{name}": no_rows(1, dtype=torch.float64),  # Narrower ones stay so.
            f"marks_{name}{PER_SAMPLE}": counts,
            f"marks_{name}": no_rows(dtype=torch.int32),
            f"outcomes_{name}{PER_SAMPLE}": counts,
            f"outcomes_{name}": no_rows(len(rules.thresholds), dtype=torch.uint8),
        }

    def measure(self, source: Source) -> State:
        """Measure an empty batch, whose two empty lists arrive here as tensors."""
        if len(source.given) or len(source.target):
            records.check_lists(source.given, source.target)
        rows = [part.float() if part.is_floating_point() else part for part in self.empty.values()]
        return torch.zeros(FLAGS, dtype=torch.int64, device="cpu"), *rows

    def measure_list(self, source: Listed) -> State:
        if self._rules not in source.memo:
            source.memo[self._rules] = self._matched(source)
        return source.memo[self._rules]

    def _matched(self, source: Listed) -> State:
        from deepml._kernels import coco

        rules, (preds, true) = self._rules, self._read(source)
        # As in pycocotools, a threshold of 1 forgives rounding.
        least = np.minimum(rules.thresholds, 1 - 1e-10)
        matches = coco.match(preds, true, rules.classes, least, rules.cap)
        kept, own, outcomes, objects, places = matches
        self._check_target(source.target, true)

        per_image = functools.partial(np.bincount, minlength=len(source.given))
        image, counts = preds.image[kept], ~true.crowd
        # Negative, unlike in earlier releases, whose sums left out the places.
        sums = -per_image(true.image, np.sqrt(objects + 1) * (places + 1))
        flags = np.zeros(FLAGS, np.int64)
        flags[NAN_SCORES] = np.count_nonzero(np.isnan(preds.scores))
        state = (
            *(flags, sums[:, None].astype(np.float64)),
            *(per_image(true.image[counts]), objects[counts]),
            *(per_image(image), preds.scores[kept].reshape(-1, 1), per_image(image), own),
            *(per_image(image[own & marks.MATCHED > 0]), outcomes),
        )
        return list(map(torch.from_numpy, state))

    def _read(self, source: Listed) -> tuple[Objects, Objects]:
        records.check_lists(source.given, source.target)
        preds = records.Reader(source.given, "preds", source.name_of)
        classes, iou_type, box_format, *_ = self._rules
        formats = as_list(box_format)
        detected = preds.objects(classes, iou_type, formats[0])
        target = records.Reader(source.target, "target", source.name_of)
        true = target.objects(classes, iou_type, formats[-1])
        if iou_type == "bbox":
            return records.with_box_areas(detected, true)
        for at, (own, other) in enumerate(zip(detected.masks, true.masks, strict=True)):
            if len(own) and len(other) and own.shape[1:] != other.shape[1:]:
                sizes = f"are {own.shape[1:]}, and the target's {other.shape[1:]}"
                raise preds.error(at, "masks", f"{sizes}. Resize the predicted ones.")
        return detected, true

    def _check_target(self, given: list[Any], true: Objects) -> None:
        most_objects = np.bincount(true.image).max(initial=0)
        if most_objects > self._rules.cap:
            groups = (true.image * self._rules.classes + true.labels)[~true.crowd]
            most_objects = np.unique(groups, return_counts=True)[1].max(initial=0)
        if most_objects > self._rules.cap:
            self._warn_once(
                f"An image has {most_objects} objects of one class, but only its best "
                f"{self._rules.cap} detections count. Raise max_detections, or in the shell "
                "--max-detections.",
                "cap",
            )
        stated = (as_list(record["difficult"]) for record in given if "difficult" in record)
        if sum(each in (1, "1") for each in itertools.chain(*stated)) > true.crowd.sum():
            self._warn_once(
                'Objects that are marked "difficult" count like any other, as in pycocotools. To '
                'ignore them, as VOC does, give the same marks as "iscrowd".',
                "difficult",
            )

    def samples(self, rows: State, logits: IsLogits, sample_weight: Tensor | None) -> Detections:
        _, object_counts, objects, _, scores, counts, *rest = (part.cpu() for part in rows)
        return Detections(None, self._rules.classes, object_counts, objects, counts, scores, *rest)

    def had_nan(self, rows: State) -> Tensor:
        images = images_of(rows[3])[rows[4][:, 0].isnan().numpy()]
        return torch.from_numpy(np.bincount(images, minlength=len(rows[0])) > 0)

    def check_indices(self, rows: State) -> None:
        _, _, objects, score_counts, _, counts, own, outcome_counts, _ = rows
        labels = torch.cat([objects, own]) >> marks.LABEL
        matched = images_of(counts)[own.numpy() & marks.MATCHED > 0]
        if not (
            bool(((labels >= 0) & (labels < self._rules.classes)).all())
            and score_counts.equal(counts)
            and np.array_equal(matched, images_of(outcome_counts))
        ):
            raise ValueError("The detections contradict each other.")


def fingerprints(rows: Mapping[str, Tensor]) -> Tensor:
    """Digest each image's objects to (N, 2): their kinds, and their places or NaN if unknown."""
    first = next(name for name in rows if name.startswith("target_marks_"))
    sums, name = rows[first], first.replace("target_marks", "objects")
    images = images_of(rows[name + PER_SAMPLE])
    kinds = np.bincount(images, np.sqrt(rows[name].numpy() + 1), len(sums))
    return torch.column_stack([torch.from_numpy(kinds).double(), sums.where(sums < 0, np.nan)])


COCO_THRESHOLDS = tuple(np.linspace(0.5, 0.95, 10).tolist())


class Cut(NamedTuple):
    """One of COCO's 12 numbers: precision or recall, for a size, a cap and a threshold."""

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
    """COCO's AP or AR. `each` is minus an image's mistakes at the lowest IoU threshold."""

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
        """Sum the amounts into a sparse table (classes, images)."""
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
        """The matches (classes, images), summed over all thresholds."""
        return self._of_matches((self._outcomes >> self.cut.size & 1).sum(1))

    @functools.cached_property
    def mistakes(self) -> tuple[Any, Any]:
        """The misses and the false alarms, each as a sparse table (classes, images)."""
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
        """Compute each class's score (classes, R) under the weights (images, R)."""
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

    def traits(self, unit_of_sample: Array) -> dict[Label, Traits]:
        cells = self.objects.tocoo()
        objects = Contributions(cells.col, cells.row, cells.data, self.samples.classes)
        traits = objects.traits(Kind.COUNTED, (0, 1), unit_of_sample, None, Averaging("macro"))
        units = np.array([each.units for each in traits.values()])[1:]
        if self.cut.recall or not units.any():
            return traits
        # The precision envelope biases AP upward on few images, which the jackknife misses.
        optimism = 1 / (units + 1)
        pairs = zip(traits, (optimism[units > 0].mean(), *optimism), strict=True)
        return {label: traits[label]._replace(optimism=own) for label, own in pairs}

    def each(self, label: int | None) -> Tensor:
        tables = (table if label is None else table[[label]] for table in self.mistakes)
        return 0 - torch.from_numpy(np.sum([table.sum(0) for table in tables], 0))

    def evidence(self, label: int | None) -> Tensor:
        """Digest each image's detections into one number."""
        samples, random = self.samples, np.random.default_rng(0)
        own = samples.marks.numpy()
        keys = random.integers(2**63, size=2 + self._outcomes.shape[1])
        digests = samples.scores.numpy()[:, 0].astype(np.int64) * keys[0] + own * keys[1]
        digests[own & marks.MATCHED > 0] += self._outcomes @ keys[2:]
        digests *= digests >> 32
        if label is not None:
            digests *= own >> marks.LABEL == label
        by_image = np.zeros(len(samples.counts), np.int64)
        np.add.at(by_image, images_of(samples.counts), digests)
        return torch.from_numpy(by_image)

    def beside(self, other: "DetectionScore") -> tuple["DetectionScore", "DetectionScore"]:
        a, b = (dataclasses.replace(x, samples=x.samples.by_rank()) for x in (self, other))
        return a, b

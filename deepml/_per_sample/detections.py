"""What is kept of a detector's images."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch import records
from deepml._batch.arguments import as_list
from deepml._batch.options import digest
from deepml._batch.records import BoxFormats, IouType, Objects
from deepml._batch.tally import FLAGS, NAN_SCORES, Vote
from deepml._engine.source import Listed, Source
from deepml._engine.states import State
from deepml._kernels import marks
from deepml._per_sample.base import PER_SAMPLE, Rows, Samples, no_rows
from deepml._stats.resampling import Array

NO_SIZES = 'The scores by size need pixels, but the boxes lie in [0, 1] and have no "area".'


class Rules(NamedTuple):
    classes: int
    iou_type: IouType
    box_format: BoxFormats
    thresholds: tuple[float, ...]  # They ascend.
    cap: int

    def spelled(self) -> str:
        return f"{self.iou_type}_{digest(*self)}"


class ByScore(NamedTuple):
    """The detections of all images: class by class, and by falling score."""

    order: Array
    ends: Array  # (classes + 1,)
    image: Array
    marks: Array
    outcome_of: Array  # Its row among the outcomes, if it has matched.


@dataclasses.dataclass(frozen=True, eq=False)
class Detections(Samples):
    """Each image has any number of rows in a field, which the one before it counts."""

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
        """Equal scores stay in the order of the images."""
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
        """Whether there are objects, but none is small, medium or large."""
        sizes = sum(1 << size for size in (marks.SMALL, marks.MEDIUM, marks.LARGE))
        return len(self.objects) > 0 and not (self.objects & sizes).any()

    def by_rank(self) -> "Detections":
        """With places in their class for scores, which two models have on one scale."""
        order, ends, *_ = self.ranking
        scores = np.empty((len(order), 1))
        scores[order, 0] = ends[:-1].repeat(np.diff(ends)) - np.arange(len(order))
        return dataclasses.replace(self, scores=torch.from_numpy(scores))


def _stable_order(values: Array) -> Array:
    """Two vectorised sorts take a fraction of the time of NumPy's stable one."""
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
        """Two empty lists are read as tensors."""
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

        rules, (found, true) = self._rules, self._read(source)
        # As in pycocotools, a threshold of 1 forgives rounding.
        least = np.minimum(rules.thresholds, 1 - 1e-10)
        matches = coco.match(found, true, rules.classes, least, rules.cap)
        kept, own, outcomes, objects, places = matches
        self._check_target(source.target, true)

        per_image = functools.partial(np.bincount, minlength=len(source.given))
        image, counts = found.image[kept], ~true.crowd
        # Negative, unlike in earlier releases, whose sums left out the places.
        sums = -per_image(true.image, np.sqrt(objects + 1) * (places + 1))
        flags = np.zeros(FLAGS, np.int64)
        flags[NAN_SCORES] = np.count_nonzero(np.isnan(found.scores))
        state = (
            *(flags, sums[:, None].astype(np.float64)),
            *(per_image(true.image[counts]), objects[counts]),
            *(per_image(image), found.scores[kept].reshape(-1, 1), per_image(image), own),
            *(per_image(image[own & marks.MATCHED > 0]), outcomes),
        )
        return list(map(torch.from_numpy, state))

    def _read(self, source: Listed) -> tuple[Objects, Objects]:
        records.check_lists(source.given, source.target)
        preds = records.Reader(source.given, "preds", source.name_of)
        classes, iou_type, box_format, *_ = self._rules
        formats = as_list(box_format)
        found = preds.objects(classes, iou_type, formats[0])
        target = records.Reader(source.target, "target", source.name_of)
        true = target.objects(classes, iou_type, formats[-1])
        if iou_type == "bbox":
            return records.with_box_areas(found, true)
        for at, (own, other) in enumerate(zip(found.masks, true.masks, strict=True)):
            if len(own) and len(other) and own.shape[1:] != other.shape[1:]:
                sizes = f"are {own.shape[1:]}, and the target's {other.shape[1:]}"
                raise preds.error(at, "masks", f"{sizes}. Resize the predicted ones.")
        return found, true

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

    def samples(self, rows: State, logits: Vote, sample_weight: Tensor | None) -> Detections:
        _, object_counts, objects, _, scores, counts, *rest = (part.cpu() for part in rows)
        return Detections(None, self._rules.classes, object_counts, objects, counts, scores, *rest)

    def spoiled(self, rows: State) -> Tensor:
        images = images_of(rows[3])[rows[4][:, 0].isnan().numpy()]
        return torch.from_numpy(np.bincount(images, minlength=len(rows[0])) > 0)

    def possible(self, rows: State) -> bool:
        _, _, objects, score_counts, _, counts, own, outcome_counts, _ = rows
        labels = torch.cat([objects, own]) >> marks.LABEL
        matched = images_of(counts)[own.numpy() & marks.MATCHED > 0]
        return (
            bool(((labels >= 0) & (labels < self._rules.classes)).all())
            and score_counts.equal(counts)
            and np.array_equal(matched, images_of(outcome_counts))
        )


def fingerprints(rows: Mapping[str, Tensor]) -> Tensor:
    """Return (N, 2): a sum of each image's kinds of objects, and one of their places or NaN."""
    first = next(name for name in rows if name.startswith("target_marks_"))
    sums, name = rows[first], first.replace("target_marks", "objects")
    images = images_of(rows[name + PER_SAMPLE])
    kinds = np.bincount(images, np.sqrt(rows[name].numpy() + 1), len(sums))
    return torch.column_stack([torch.from_numpy(kinds).double(), sums.where(sums < 0, np.nan)])

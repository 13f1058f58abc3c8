"""Batches that are lists, one item a sample: masks of unlike sizes, or records of objects."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deepml._batch.arguments import as_list, one_of
from deepml._batch.tensors import as_tensor
from deepml._batch.upsampled import Upsampled

LISTS = list, tuple


def is_listed(preds: Any, target: Any) -> bool:
    """Tell whether a batch is a list of samples. Lists of numbers or equal rows are tensors."""
    if not (isinstance(target, LISTS) and isinstance(preds, (*LISTS, Upsampled))):
        return False
    return isinstance(preds, Upsampled) or _holds_samples(preds) or _holds_samples(target)


def _holds_samples(items: Any) -> bool:
    if not items:
        return False
    if isinstance(items[0], Mapping | Upsampled) or getattr(items[0], "ndim", 0) > 1:
        return True
    return bool(_shape(items[0])) and len(set(map(_shape, items))) > 1


def _shape(item: Any) -> tuple[int, ...]:
    if isinstance(item, LISTS):
        return len(item), *(_shape(item[0]) if item else ())
    return tuple(getattr(item, "shape", ()))


def items_of(preds: Any, target: Any) -> list[Any]:
    """Return the predictions as a list, with one item for each target."""
    if isinstance(preds, Upsampled):
        preds = [Upsampled(one[None], preds.align_corners) for one in preds.logits]
    if len(preds) != len(target):
        raise ValueError(
            f"A list has one item a sample, but preds has {len(preds)} and target {len(target)}."
        )
    return list(preds)


def as_batch(item: Any, name: str) -> Any:
    """Give one sample a batch dimension, which an `Upsampled` has already."""
    return item if isinstance(item, Upsampled) else as_tensor(item, name)[None]


Array = NDArray[Any]
IouType = Literal["bbox", "segm"]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
BoxFormats = BoxFormat | tuple[BoxFormat, BoxFormat]  # For both sides, or for preds and target.

# A box in [0, 1] may reach over the image's edge, and no image is only a few pixels wide.
_MOST_IN_UNIT, _FEWEST_PIXELS = 1.5, 8


class Objects(NamedTuple):
    """The predicted or the true objects of a batch, ordered by image."""

    image: Array
    labels: Array
    boxes: Array  # float64 (objects, x | y | w | h), or empty
    masks: list[Array]  # For each image (objects, H, W), whose nonzero pixels count; or none
    scores: Array
    crowd: Array
    area: Array  # In pixels. NaN for a mask whose own area counts, and for a box without a scale.


def parse_box_format(given: Any) -> BoxFormats:
    """Return one name if both sides share it, so that the states' names have one spelling."""
    names = as_list(given)
    if len(names) not in (1, 2):
        raise ValueError(f"box_format must be one name, or two for preds and target, got {given}.")
    for name in names:
        one_of("box_format", name, get_args(BoxFormat))
    return names[0] if names[0] == names[-1] else (names[0], names[1])


def as_xywh(given: Array, box_format: BoxFormat) -> Array:
    boxes = given.astype(np.float64)
    x, y, width, height = boxes.T
    for start, length in ((x, width), (y, height)):
        if box_format == "xyxy":
            length -= start
        elif box_format == "cxcywh":
            start -= length / 2
    return boxes


def with_box_areas(preds: Objects, true: Objects) -> tuple[Objects, Objects]:
    """Return both sides with their boxes' areas in pixels. Raise if only one lies in [0, 1]."""
    own, other = (side.boxes[:, 2] * side.boxes[:, 3] for side in (preds, true))
    tops = [side.boxes.max(initial=0) for side in (preds, true)]
    for name, side, top in zip(("preds", "target"), (preds, true), tops, strict=True):
        # Whole numbers, such as [0, 0, 1, 1], are a placeholder in pixels.
        if top <= _MOST_IN_UNIT and max(tops) > _FEWEST_PIXELS and (side.boxes % 1).any():
            raise ValueError(
                f"The boxes of {name} lie in [0, 1], and those of the other side reach "
                f"{max(tops):g}. Multiply them by the image's width and height."
            )
    if 0 < (tops[1] or tops[0]) <= _MOST_IN_UNIT and tops[0] <= _FEWEST_PIXELS:
        # Only the stated areas tell how many pixels an image has.
        area = np.where(true.area > 1, true.area, np.nan)
        pixels = np.full(1 + max(side.image.max(initial=0) for side in (preds, true)), np.nan)
        np.fmax.at(pixels, true.image, area / np.where(other > 0, other, np.nan))
        own = own * pixels[preds.image]
    else:
        area = np.where(np.isnan(true.area), other, true.area)
    return preds._replace(area=own), true._replace(area=area)


def check_lists(preds: Any, target: Any) -> None:
    for side, records in (("preds", preds), ("target", target)):
        if not isinstance(records, LISTS) or not all(isinstance(x, Mapping) for x in records):
            got = f"a {type(records).__name__}"
            if isinstance(records, LISTS):
                got += " of other things"
            raise ValueError(
                f"{side} must be a list with one dict an image, such as "
                f'[{{"boxes": ..., "labels": ...}}], got {got}.'
            )


class Reader:
    """Reads the records of preds or target. Checks run on the whole batch, and name the image."""

    def __init__(self, records: Sequence[Any], side: str, name_of: Callable[[int], str]) -> None:
        self._records, self._side, self._name_of = records, side, name_of
        labels = [x if x.ndim == 1 else x.reshape(-1) for x in self._parts("labels")]
        self._counts = list(map(Tensor.numel, labels))
        self._image = np.arange(len(records)).repeat(self._counts)
        self._labels = _joined(labels)

    def objects(self, classes: int, iou_type: IouType, box_format: BoxFormat) -> Objects:
        labels, is_target = self._labels, self._side == "target"
        self._refuse(
            ~((labels >= 0) & (labels < classes) & (labels == np.floor(labels))),
            "labels",
            labels,
            f"Labels are whole numbers from 0 to {classes - 1}. Renumber them, or raise "
            "num_classes: a class without objects leaves the mean.",
        )
        nothing = np.empty((0, 4))
        return Objects(
            self._image,
            labels.astype(np.int64),
            self._boxes(box_format) if iou_type == "bbox" else nothing,
            self._masks() if iou_type == "segm" else [],
            nothing if is_target else self._scores(),
            self._column("iscrowd", 0.0) != 0 if is_target else nothing,
            self._areas() if is_target else nothing,
        )

    def error(self, image: int, key: str, problem: str) -> ValueError:
        return ValueError(f"{self._name_of(image)}: {self._side}[{key!r}] {problem}")

    def _refuse(self, bad: Array, key: str, values: Array, fix: str) -> None:
        if bad.any():
            first = bad.argmax()
            raise self.error(self._image[first], key, f"holds {values[first].tolist()}. {fix}")

    def _parts(self, key: str, default: float | None = None) -> list[Tensor]:
        parts = [record.get(key) for record in self._records]
        return [
            part if type(part) is Tensor else self._converted(at, key, part, default)
            for at, part in enumerate(parts)
        ]

    def _converted(self, image: int, key: str, part: Any, default: float | None) -> Tensor:
        if part is None and default is None:
            raise self.error(image, key, _missing(key, self._records[image]))
        try:
            return as_tensor([default] * self._counts[image] if part is None else part, key)
        except ValueError as error:
            fix = " Decode RLE and polygons first." if key == "masks" else ""
            raise self.error(
                image, key, f"must be a tensor or an array of numbers.{fix}"
            ) from error

    def _column(self, key: str, default: float | None = None, *row: int) -> Array:
        """Join one key of all records into an array. `row` is the shape of one object's part."""
        if default is not None and not any(key in record for record in self._records):
            return np.full(len(self._image), default)
        parts = self._parts(key, default)
        for at, count in enumerate(self._counts):
            if (shape := parts[at].shape) != (wanted := (count, *row)):
                if shape.numel() != math.prod(wanted) or (count and row and shape[-1:] != row):
                    raise self._misshapen(at, key, parts[at], str(wanted))
                parts[at] = parts[at].reshape(wanted)
        return _joined(parts).reshape(-1, *row)

    def _scores(self) -> Array:
        scores = self._column("scores")
        return scores if scores.dtype.kind == "f" else scores.astype(np.float64)

    def _misshapen(self, image: int, key: str, part: Tensor, wanted: str) -> ValueError:
        return self.error(
            image,
            key,
            f"has the shape {tuple(part.shape)}. Give it {wanted}, with a row for each label.",
        )

    def _areas(self) -> Array:
        areas = self._column("area", np.nan).astype(np.float64)
        self._refuse(areas < 0, "area", areas, "Give areas in pixels, or leave the key out.")
        return areas

    def _boxes(self, box_format: BoxFormat) -> Array:
        given = self._column("boxes", None, 4)
        if not np.isfinite(given).all():
            self._refuse(~np.isfinite(given).min(1), "boxes", given, "Boxes must be finite.")
        boxes = as_xywh(given, box_format)
        self._refuse(
            np.minimum(boxes[:, 2], boxes[:, 3]) < 0,
            "boxes",
            given,
            f'Read as "{box_format}", it has a negative side. Check box_format for each side: '
            'torchvision\'s preds against COCO\'s target need box_format=("xyxy", "xywh").',
        )
        return boxes

    def _masks(self) -> list[Array]:
        arrays = []
        for at, (masks, count) in enumerate(zip(self._parts("masks"), self._counts, strict=True)):
            masks = as_tensor(masks, "masks")
            if not count and not masks.numel():
                masks = masks.reshape(0, 0, 0)
            masks = masks[:, 0] if masks.ndim == 4 and masks.shape[1] == 1 else masks
            if masks.ndim != 3 or len(masks) != count:
                raise self._misshapen(at, "masks", masks, f"({count}, H, W)")
            if masks.is_floating_point() and (masks != masks.trunc().abs()).any():
                raise self.error(at, "masks", "holds scores. Cut them first, as with masks > 0.5.")
            arrays.append((masks if masks.element_size() == 1 else masks.bool()).cpu().numpy())
        return arrays


def _missing(key: str, record: Mapping[Any, Any]) -> str:
    other = {"boxes": ("masks", "segm"), "masks": ("boxes", "bbox")}.get(key)
    if other and other[0] in record:
        return f'is missing. To score its {other[0]}, pass iou_type="{other[1]}".'
    fix = "Give each detection's confidence" if key == "scores" else "Add it, empty if need be"
    return f"is missing, beside {list(record)}. {fix}."


def _joined(parts: list[Tensor]) -> Array:
    """Concatenate tensors into one NumPy array, with half precision widened to float32."""
    if len({(part.dtype, part.is_cpu) for part in parts}) > 1:
        # An empty part may have any dtype, and promotion would round integers.
        parts = [part for part in parts if part.numel()] or parts[:1]
        alike = len({part.dtype for part in parts}) == 1
        parts = [part.cpu() if alike else part.cpu().double() for part in parts]
    whole = torch.cat(parts)
    is_narrow = whole.is_floating_point() and whole.element_size() < 4
    return (whole.float() if is_narrow else whole).numpy(force=True)

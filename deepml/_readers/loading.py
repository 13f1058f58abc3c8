"""Loads a pair of files into the arrays that a report takes."""

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from deepml._readers import formats, geometry, labels
from deepml._readers.geometry import GeometryError, GivenSpacing
from deepml._readers.labels import (
    WHITES,
    Decoder,
    Labels,
    LabelValues,
    label_sets,
    soft_values_message,
)
from deepml._readers.masks import MOST_LABELS, Array, MaskFile, blaming
from deepml._readers.pairing import Pair
from deepml._warnings import warn

_ZERO_IS_WHITE = (
    "is a TIFF whose zero is white, and programs disagree on what that means. Its stored values "
    "are the labels here, where Pillow and ITK invert them. To be sure, save it with zero as black."
)
_WHITE_IS_ONE = (
    "has a palette of black and white, which are read as 0 and 1. If its white is the void 255, "
    "save it in grey, without a palette."
)


class Placement(NamedTuple):
    """The spacing and orientation of a loaded mask's axes."""

    spacing: tuple[float, ...]
    unit: str  # "mm" or "pixels"
    stored_axes: tuple[int, ...]  # Where each is in the truth's file.
    directions: Array | None  # A row for each, as `geometry.directions` has it.

    def voxel(self) -> tuple[float, str]:
        """Return a voxel's volume, or a pixel's area, and its unit."""
        size = math.prod(self.spacing)
        if self.unit == "pixels":
            return size, "pixels"
        return (size / 1000, "mL") if len(self.spacing) == 3 else (size, "square mm")


class Opened(NamedTuple):
    """A pair's masks, aligned to one shape but not yet decoded."""

    masks: dict[str, MaskFile]  # The "truth", and the "pred" if there is one.
    placement: Placement
    doubts: dict[str, str]  # A warning for each kind.


class Loaded(NamedTuple):
    pair: Pair
    pred: Array  # (channel, ...)
    truth: Array
    placement: Placement
    doubts: dict[str, str]
    palettes: dict[str, tuple[Path, Array]]  # By side, where its indices may be the labels.
    segments: dict[Path, Mapping[int, str]]  # Where they are named, but read by their values.


class Misfit(NamedTuple):
    """A prediction that does not lie on its truth's grid."""

    fault: str
    fix: str


class Loader(NamedTuple):
    """Loads pairs of masks: for all classes at once or, with class files, for one."""

    decoder: Decoder
    of_class_files: Decoder
    skips: bool  # Whether a class that lacks a file is void. Otherwise it is empty.
    spacing: GivenSpacing
    trusts_voxels: bool
    measures: bool  # Whether a score depends on the voxel's size.

    def load(self, pair: Pair) -> Loaded | Misfit:
        if isinstance(opened := self.opened(pair), Misfit):
            return opened
        classes, palettes, segments = {}, {}, {}
        for side, mask in opened.masks.items():
            path = getattr(pair, side)
            decoder = self.of_class_files if path in pair.class_files else self.decoder
            with blaming(path):
                classes[side] = decoder.decode(mask, side == "truth")
            if path in pair.class_files:
                continue
            if mask.has_palette and len(mask.numbers) == 1 and not self.decoder.has_colours:
                palettes[side] = path, mask.colours
            if not self.decoder.by_name(mask):
                segments[path] = mask.segments
        truth = classes["truth"]
        if self.skips and not (pair.pred and pair.has_truth):
            truth = np.full_like(truth, self.decoder.void[0])
        elif not pair.has_truth:
            truth = np.zeros_like(truth)
        pred = classes["pred"] if pair.pred else self.decoder.empty(truth)
        return Loaded(pair, pred, truth, opened.placement, opened.doubts, palettes, segments)

    def opened(self, pair: Pair) -> Opened | Misfit:
        truth = formats.read_mask(pair.truth)
        with blaming(pair.truth):
            codes = geometry.squeezed(truth.codes)
            spacing = geometry.voxel_size(truth, self.spacing)
        # No score depends on the order of the axes, and all are quickest in that of the memory.
        axes = np.argsort([-abs(stride) for stride in codes.strides], kind="stable")
        masks = {"truth": truth._replace(codes=codes.transpose(axes))}
        fit = geometry.Aligned(codes)
        if pair.pred:
            pred = formats.read_mask(pair.pred)
            with blaming(pair.pred):
                try:
                    fit = geometry.aligned(pred, truth, self.trusts_voxels)
                except GeometryError as error:
                    return Misfit(f"{pair.pred} {error.fault}", error.fix)
            masks["pred"] = pred._replace(codes=fit.codes.transpose(axes))
        doubts = dict(self._doubts(pair, masks))
        if fit.doubt:
            doubts[fit.doubt] = f"{pair.pred} and {pair.truth} {fit.doubt}"
        if self.measures and (doubt := geometry.doubt_of_size(truth, fit.transform, self.spacing)):
            doubts["voxel size"] = f"{pair.truth} {doubt}"
        directions = geometry.directions(truth, fit.transform)
        placement = Placement(
            tuple(spacing[axis] for axis in axes),
            "mm" if truth.spacing or self.spacing else "pixels",
            tuple(axes.tolist()),
            None if directions is None else directions[axes],
        )
        return Opened(masks, placement, doubts)

    def _doubts(self, pair: Pair, masks: dict[str, MaskFile]) -> Iterator[tuple[str, str]]:
        for side, mask in masks.items():
            if mask.zero_is_white:
                yield "polarity", f"{getattr(pair, side)} {_ZERO_IS_WHITE}"
        if masks["truth"].may_be_binary and 255 in self.decoder.labels.void:
            yield "white", f"{pair.truth} {_WHITE_IS_ONE}"


def misfit_error(misfits: list[Misfit]) -> ValueError:
    faults, fixes = (dict.fromkeys(part) for part in zip(*misfits, strict=True))
    if len(faults) == 1:
        return ValueError(" ".join([*faults, *fixes]))
    heading = f"{len(faults):,} predictions do not lie on their truths' grids. For each:"
    return ValueError("\n  ".join([" ".join([heading, *fixes]), *faults]))


# Reads ahead on a few threads. The decoders release the GIL.


Item = TypeVar("Item")
Result = TypeVar("Result")


def read_ahead(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int, title: str, unit: str
) -> Iterator[Result]:
    """Yield `work` of each item in order, with a bar. At most `workers` + 1 results wait."""
    pool = ThreadPoolExecutor(workers, thread_name_prefix="deepml-reader")
    try:
        waiting = collections.deque(pool.submit(work, item) for item in items[: workers + 1])
        with tqdm(total=len(items), desc=title, unit=unit, leave=False, disable=None) as bar:
            for place in range(workers + 1, len(items) + workers + 1):
                result = waiting.popleft().result()
                waiting.extend(pool.submit(work, item) for item in items[place : place + 1])
                yield result
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)


# Where no option names the classes, they are the labels that occur. That takes one more pass.


# More labels than this beside a binary truth are the greys of a probability map.
_MOST_STRAY_LABELS = 8


def find_labels(pairs: list[Pair], void: LabelValues, workers: int) -> Labels:
    paths = [path for pair in pairs for path in (pair.truth, pair.pred) if path]
    candidates = list(read_ahead(_label_sets, paths, workers, "Finding the labels", "file"))
    # A grey palette may hold the labels or only show them. The other files tell which.
    certain = frozenset(void).union(*(first for first, *others in candidates if not others))
    held = {
        path: next((label_set for label_set in sets if label_set <= certain), sets[0]) - set(void)
        for path, sets in zip(paths, candidates, strict=True)
    }
    values = set().union(*held.values())
    if values <= {0, *WHITES} and all(len(label_set - {0}) < 2 for label_set in held.values()):
        return labels.labels_from_values([1])

    fullest = max(held, key=lambda path: len(held[path]))
    true_values = set().union(*(held[pair.truth] for pair in pairs))
    if len(true_values - {0}) < 2 and len(held[fullest]) > _MOST_STRAY_LABELS:
        raise ValueError(f"{fullest} {soft_values_message(sorted(held[fullest]))}")
    if len(values) > MOST_LABELS:
        raise ValueError(
            f"The files hold {len(values):,} different values, and the limit is {MOST_LABELS:,}. "
            f"Check that they are masks, starting with {fullest}."
        )
    if 255 in values and len(values) > 2:
        warn(
            f"255 is scored as one of {len(values)} classes. If it marks void, pass --ignore 255. "
            "If it is the white of smoothed masks, apply a threshold to them."
        )
    return labels.labels_from_values(values)


def _label_sets(path: Path) -> list[frozenset[int]]:
    mask = formats.read_mask(path)
    with blaming(path):
        return label_sets(mask)

"""A pair of files -> the arrays that a report takes."""

import collections
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deepml._readers import files, geometry
from deepml._readers.decoding import Decoder
from deepml._readers.geometry import GeometryError, GivenSpacing
from deepml._readers.masks import COLOUR, Array, MaskFile, blaming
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


class Opened(NamedTuple):
    """The masks have one shape."""

    masks: dict[str, MaskFile]  # The "truth", and the "pred" if there is one.
    spacing: tuple[float, ...]
    doubts: dict[str, str]  # A warning for each kind.


class Loaded(NamedTuple):
    pair: Pair
    pred: Array  # (channel, ...)
    truth: Array
    spacing: tuple[float, ...]
    doubts: dict[str, str]
    palettes: dict[str, tuple[Path, Array]]  # By side, where its indices may be the labels.
    segments: dict[Path, Mapping[int, str]]  # Where they are named, but read by their values.


class Misfit(NamedTuple):
    """A prediction that does not lie on its truth's grid."""

    fault: str
    fix: str


class Loader(NamedTuple):
    """For all classes at once or, with class files, for one."""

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
        return Loaded(pair, pred, truth, opened.spacing, opened.doubts, palettes, segments)

    def opened(self, pair: Pair) -> Opened | Misfit:
        truth = files.read(pair.truth)
        with blaming(pair.truth):
            codes = geometry.squeezed(truth.codes)
            spacing = geometry.voxel_size(truth, self.spacing)
        # No score depends on the order of the axes, and all are quickest in that of the memory.
        axes = np.argsort([-abs(stride) for stride in codes.strides], kind="stable")
        masks, fit = (
            {"truth": truth._replace(codes=codes.transpose(axes))},
            geometry.Aligned(codes),
        )
        if pair.pred:
            pred = files.read(pair.pred)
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
        return Opened(masks, tuple(spacing[axis] for axis in axes), doubts)

    def _doubts(self, pair: Pair, masks: dict[str, MaskFile]) -> Iterator[tuple[str, str]]:
        for side, mask in masks.items():
            if mask.zero_is_white:
                yield "polarity", f"{getattr(pair, side)} {_ZERO_IS_WHITE}"
        if masks["truth"].may_be_binary and 255 in self.decoder.labels.void:
            yield "white", f"{pair.truth} {_WHITE_IS_ONE}"


def refusal(misfits: list[Misfit]) -> ValueError:
    faults, fixes = (dict.fromkeys(part) for part in zip(*misfits, strict=True))
    if len(faults) == 1:
        return ValueError(" ".join([*faults, *fixes]))
    heading = f"{len(faults):,} predictions do not lie on their truths' grids. For each:"
    return ValueError("\n  ".join([" ".join([heading, *fixes]), *faults]))


class Doubts:
    """Warns, once each, of what was read one way but may have been meant another."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self._first_palettes: dict[str, tuple[Path, Array]] = {}
        self._first_values = {name: ("--labels", value) for name, value in values.items()}
        self._told: set[str] = set()

    def look(self, loaded: Loaded) -> None:
        for kind, doubt in loaded.doubts.items():
            self._warn_once(kind, doubt)
        for path, segments in loaded.segments.items():
            self._compare_segments(path, segments)
        for side, (path, colours) in loaded.palettes.items():
            first = self._first_palettes.setdefault(side, (path, colours))
            self._compare_palettes(*first, path, colours)
        if len(loaded.palettes) == 2:
            # Each side may have colours of its own. But Pillow's GIFs drop the unused ones.
            truth, pred = loaded.palettes["truth"], loaded.palettes["pred"]
            fewer, more = sorted(({COLOUR, *truth[1]}, {COLOUR, *pred[1]}), key=len)
            if fewer <= more:
                self._compare_palettes(*truth, *pred)

    def _warn_once(self, kind: str, doubt: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            warn(doubt)

    def _compare_segments(self, path: Path, segments: Mapping[int, str]) -> None:
        uses = collections.Counter(segments.values())
        for value, name in segments.items():
            source, first = self._first_values.setdefault(name.casefold(), (str(path), value))
            if first != value and uses[name] == 1:
                raise ValueError(
                    f"{path} gives the segment {name!r} the value {value}, but {source} gives it "
                    f"{first}. To read the segments by name, list them all in a file for --labels."
                )

    def _compare_palettes(self, a: Path, a_colours: Array, b: Path, b_colours: Array) -> None:
        if "palettes" not in self._told and _has_moved(a_colours, b_colours):
            self._warn_once(
                "palettes",
                f"{a} and {b} keep one colour at different places in their palettes, and the "
                "places are read as the labels. If the colours are the classes, give them in a "
                'file for --labels, as in "road": "#804080".',
            )


def _has_moved(first: Array, second: Array) -> bool:
    """Black also pads a palette, so it does not count."""
    shared = (set(first.tolist()) & set(second.tolist())) - {COLOUR}
    return bool(shared - set(first[first == second].tolist()))

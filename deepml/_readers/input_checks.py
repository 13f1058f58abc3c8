"""Checks that span several files, and warnings that are given once for all of them."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deepml._readers.labels import Decoder
from deepml._readers.loading import Loaded, Loader, Opened
from deepml._readers.masks import COLOUR, Array, RunLengths, spelled
from deepml._readers.pairing import Pair
from deepml._readers.text import few_listed
from deepml._warnings import warn


class FileChecker:
    """Warns, once for each kind, of files that may have been meant in another way."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self._first_palettes: dict[str, tuple[Path, Array]] = {}
        self._first_values = {name: ("--labels", value) for name, value in values.items()}
        self._told: set[str] = set()

    def check(self, loaded: Loaded) -> None:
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
    """Tell whether a colour has another index in the other palette. Black may be padding."""
    shared = (set(first.tolist()) & set(second.tolist())) - {COLOUR}
    return bool(shared - set(first[first == second].tolist()))


# Finds out whether the two sides draw the same shapes, but give them different labels.


_SAME_SHAPE = 0.75  # COCO's IoU for a strict match. A shape can have only one.
_MOST_SAMPLES = 16


class _Overlaps(NamedTuple):
    voxels: Array  # The overlap of each true and predicted label, outside the truth's void.
    true: Array
    pred: Array


def check_numbering(pairs: Sequence[Pair], loader: Loader) -> None:
    """Warn if at least half of the matching shapes have another label. Reads files again."""
    pairs, decoder = [pair for pair in pairs if pair.pred], loader.decoder
    read = map(loader.opened, pairs[:: len(pairs) // _MOST_SAMPLES + 1])
    tables = [_overlaps(opened, decoder) for opened in read if isinstance(opened, Opened)]
    sides = {n for each in tables for n in each.true}, {n for each in tables for n in each.pred}
    is_binary = any(0 in labels and len(labels) == 2 for labels in sides)
    matches = [
        (true, pred)
        for table in tables
        for true, pred in _matches(*table) or (_foregrounds(*table) if is_binary else [])
        if pred not in decoder.labels.void
    ]
    unlike = [match for match in matches if not decoder.are_alike(*match)]
    is_one_miss = len(unlike) == 1 and 0 in unlike[0]
    if unlike and 2 * len(unlike) >= len(matches) and not is_one_miss:
        examples = [f"{spelled(pred)} for {spelled(true)}" for true, pred in dict.fromkeys(unlike)]
        warn(
            "The shapes on the two sides agree, but their labels differ (the predictions have "
            f"{few_listed(examples, 3)}). Save them in the truth's numbering. If the labels number "
            "objects, such as cells, pass --instances."
        )


def _overlaps(opened: Opened, decoder: Decoder) -> _Overlaps:
    starts = np.union1d(*(RunLengths(mask.codes).starts for mask in opened.masks.values()))
    labels, places = [], []
    for side, mask in opened.masks.items():
        present, place = np.unique(mask.codes.flat[starts], return_inverse=True)
        labels.append(np.array(decoder.labels_of(mask, present, side == "truth")))
        places.append(place)
    voxels = np.zeros([len(each) for each in labels])
    np.add.at(voxels, tuple(places), np.diff(starts, append=opened.masks["truth"].codes.size))
    counts = np.isin(labels[0], list(decoder.labels.known - set(decoder.labels.void)))
    return _Overlaps(voxels[counts], labels[0][counts], labels[1])


def _matches(voxels: Array, true: Array, pred: Array) -> list[tuple[int, int]]:
    """List the (true, predicted) labels of each shape on both sides, but for a background of 0."""
    if min(voxels.shape) < 2:  # A side with one label draws no shape.
        return []
    rows, columns = np.nonzero(
        voxels > _SAME_SHAPE * (voxels.sum(1, keepdims=True) + voxels.sum(0) - voxels)
    )
    return [pair for pair in zip(true[rows], pred[columns], strict=True) if any(pair)]


def _foregrounds(voxels: Array, true: Array, pred: Array) -> list[tuple[int, int]]:
    """List the label pairs if the foregrounds agree as a whole, however each is divided."""
    shared = voxels * np.outer(true != 0, pred != 0)
    union = voxels.sum() - voxels[np.ix_(true == 0, pred == 0)].sum()
    if 0 not in true or 0 not in pred or shared.sum() <= _SAME_SHAPE * union:
        return []
    rows, columns = np.nonzero(shared)
    return list(zip(true[rows], pred[columns], strict=True))

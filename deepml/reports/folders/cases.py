"""A pair of files -> the arrays that a report takes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from deepml._warnings import warn
from deepml.reports.folders import alignment, readers
from deepml.reports.folders.decoding import Decoder
from deepml.reports.folders.masks import COLOUR, Array, Mask, blaming
from deepml.reports.folders.pairing import Pair


class Case(NamedTuple):
    pair: Pair
    pred: Array  # (channel, ...)
    truth: Array
    spacing: tuple[float, ...]
    guessed_axes: bool
    palettes: dict[str, tuple[Path, Array]]  # By side, where its indices may be the labels.


def load(decoder: Decoder, pair: Pair) -> Case:
    stored = readers.read(pair.truth)
    with blaming(pair.truth):
        truth = alignment.squeezed(stored)
        # No score depends on the order of the axes, and all are quickest in that of the memory.
        axes = np.argsort([-abs(stride) for stride in truth.codes.strides], kind="stable")
        true_classes = decoder.decode(truth._replace(codes=truth.codes.transpose(axes)), True)
    spacing = tuple(truth.spacing[axis] if truth.spacing else 1.0 for axis in axes)
    if pair.pred is None:
        return Case(pair, decoder.empty(true_classes), true_classes, spacing, False, {})

    pred = readers.read(pair.pred)
    with blaming(pair.pred):
        codes = alignment.aligned(pred, stored).transpose(axes)
        classes = decoder.decode(pred._replace(codes=codes), False)
    sides = {"truth": (pair.truth, truth), "pred": (pair.pred, pred)}
    palettes = {
        side: (path, mask.colours)
        for side, (path, mask) in sides.items()
        if _is_read_by_index(mask) and not decoder.has_colours
    }
    return Case(pair, classes, true_classes, spacing, alignment.is_guessed(pred, stored), palettes)


def _is_read_by_index(mask: Mask) -> bool:
    return mask.has_palette and len(mask.numbers) == 1


class Doubts:
    """Warns, once each, of what was read one way but may have been meant another."""

    def __init__(self) -> None:
        self._first_palettes: dict[str, tuple[Path, Array]] = {}
        self._of_axes = self._of_palettes = False

    def look(self, case: Case) -> None:
        if case.guessed_axes and not self._of_axes:
            self._of_axes = True
            warn(
                f"Only one of {case.pair.pred} and {case.pair.truth} names its axes, and they fit "
                "in either order. They are paired as stored: (x, y, z) for NIfTI, and (z, y, x) "
                "for NRRD and MHA. To be sure, save both in one format."
            )
        for side, (path, colours) in case.palettes.items():
            first = self._first_palettes.setdefault(side, (path, colours))
            self._compare_palettes(*first, path, colours)
        if len(case.palettes) == 2:
            # Each side may have colours of its own. But Pillow's GIFs drop the unused ones.
            truth, pred = case.palettes["truth"], case.palettes["pred"]
            fewer, more = sorted(({COLOUR, *truth[1]}, {COLOUR, *pred[1]}), key=len)
            if fewer <= more:
                self._compare_palettes(*truth, *pred)

    def _compare_palettes(self, a: Path, a_colours: Array, b: Path, b_colours: Array) -> None:
        if not self._of_palettes and _has_moved(a_colours, b_colours):
            self._of_palettes = True
            warn(
                f"{a} and {b} keep one colour at different places in their palettes, and the "
                "places are read as the labels. If the colours are the classes, give them in a "
                'file for --labels, as in "road": "#804080".'
            )


def _has_moved(first: Array, second: Array) -> bool:
    """Black also pads a palette, so it does not count."""
    shared = (set(first.tolist()) & set(second.tolist())) - {COLOUR}
    return bool(shared - set(first[first == second].tolist()))

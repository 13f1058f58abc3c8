"""A case as three pictures: truth, prediction and errors. A volume shows its worst slice."""

import base64
import colorsys
import io
import math
from typing import NamedTuple

import numpy as np

from deepml._extras import require
from deepml._kernels.segments import count_overlaps, object_sizes
from deepml._readers.labels import Decoder
from deepml._readers.loading import Loaded, Placement
from deepml._readers.masks import Array

BACKGROUND, VOID = "#14171c", "#8a9099"
ERRORS = {
    "right": "#3a414d",
    "missed": "#4db2ff",
    "false alarm": "#ffa630",
    "other class": "#f0509b",
}
MATCHES = dict(
    zip(("matched", "missed", "false alarm", "both at once"), ERRORS.values(), strict=True)
)

_SHADES = 41  # The number of colours for objects.
_LONGEST_SIDE = 512
_MARGIN = 24


class Drawn(NamedTuple):
    views: dict[str, str]  # HTML for each title.
    aspect: float  # Width over height, in mm.
    slice: int | None
    classes: list[int]  # The classes that are visible.


class Plane(NamedTuple):
    """A picture or one slice, upright."""

    layers: list[Array]  # Each (channel, row, column).
    aspect: float
    slice: int | None
    sides: str  # The letters for the left and the right edge, if the header tells.

    def drawn(self, pictures: dict[str, tuple[Array, list[str]]], classes: list[int]) -> Drawn:
        """Encode the pictures as HTML. Each is an array of indices, and their list of colours."""
        marks = "".join(f"<i>{letter}</i>" for letter in self.sides)
        views = {
            title: f'<span>{marks}</span><img alt="{title}" '
            f'style="aspect-ratio:{self.aspect:.4f}" src="{_png(*picture)}">'
            for title, picture in pictures.items()
        }
        return Drawn(views, self.aspect, self.slice, classes)


def colour_of(label: int, decoder: Decoder | None = None) -> str:
    if label == 0 and decoder and decoder.labels.has_background:
        return BACKGROUND
    # Steps of the golden angle keep the hues of neighbouring labels far apart.
    hue, lightness = (0.47 + 0.381966 * label) % 1, (0.55, 0.72, 0.42)[label % 3]
    return (
        "#" + bytes(round(255 * part) for part in colorsys.hls_to_rgb(hue, lightness, 0.62)).hex()
    )


def of_classes(loaded: Loaded, decoder: Decoder, label: int) -> Drawn:
    """Draw a case of class masks. A volume shows the slice where this class is worst."""
    pred, truth = loaded.pred, loaded.truth
    guessed, true = (
        each[label] == 1 if decoder.labels.regions else each[0] == label for each in (pred, truth)
    )
    guessed &= ~_is_void(truth, decoder)
    plane = _plane([pred, truth], guessed != true, guessed | true, loaded.placement)
    pred, truth = plane.layers
    colours = [VOID, BACKGROUND, *(colour_of(n, decoder) for n in range(len(decoder.labels.names)))]
    true, guessed = _classes(truth, decoder), _classes(pred, decoder)
    pictures = {
        "truth": (true + 2, colours),
        "prediction": (guessed + 2, colours),
        "errors": (_errors(pred, truth, decoder) + 2, [VOID, BACKGROUND, *ERRORS.values()]),
    }
    return plane.drawn(pictures, [int(n) for n in np.union1d(true, guessed) if n >= 0])


def of_objects(loaded: Loaded, least_iou: float) -> Drawn:
    """Draw a case of numbered objects. Those that overlap by `least_iou` show as matched."""
    sides = [loaded.pred, loaded.truth]
    values, pixels = count_overlaps(sides)
    (_, predicted), (_, true) = (object_sizes(each, pixels) for each in values)
    fit = (pixels / (predicted + true - pixels) >= least_iou) & np.all(values, 0)
    false, missed = (
        (side > 0) & ~np.isin(side, each[fit]) for side, each in zip(sides, values, strict=True)
    )
    subject = (loaded.pred[0] > 0) | (loaded.truth[0] > 0)
    plane = _plane([*sides, false, missed], (false | missed)[0], subject, loaded.placement)
    pred, truth, false, missed = (layer[0].astype(np.int64) for layer in plane.layers)
    shades = [BACKGROUND, *map(colour_of, range(_SHADES))]
    pictures = {
        "truth": ((truth % _SHADES + 1) * (truth > 0), shades),
        "prediction": ((pred % _SHADES + 1) * (pred > 0), shades),
        "errors": ((pred + truth > 0) + missed + 2 * false, [BACKGROUND, *MATCHES.values()]),
    }
    return plane.drawn(pictures, [])


def _plane(layers: list[Array], wrong: Array, subject: Array, placement: Placement) -> Plane:
    """Pick a volume's slice with the most wrong voxels, and crop it around the subject."""
    spacing, directions, place = placement.spacing, placement.directions, None
    axes, sides = np.argsort(placement.stored_axes).tolist(), ""
    layers = [*layers, subject[None]]
    if len(axes) == 3:
        upward = np.zeros(3) if directions is None else abs(directions[:, 2])
        across = max(axes, key=lambda axis: (round(spacing[axis] / max(spacing), 2), upward[axis]))
        axes.remove(across)  # The one along which the scan was sliced.
        place = int(np.lexsort([-each.sum(tuple(axes)) for each in (subject, wrong)])[0])
        layers = [each.take(place, across + 1) for each in layers]
    if directions is not None:
        # As radiologists have it: the patient's right or front on the left, the head or front up.
        along = abs(directions).argmax(1)
        axes.sort(key=lambda axis: -along[axis])
        sides = ("RL", "AP", "SI")[along[axes[1]]]
    layers = [each.swapaxes(1, 2) if axes[0] > axes[1] else each for each in layers]
    if directions is not None:
        flips = tuple(at for at, axis in enumerate(axes, 1) if directions[axis, along[axis]] > 0)
        layers = [np.flip(each, flips) for each in layers]
    *layers, subject = layers
    if place is not None and subject.any():
        layers = [each[_window(subject[0])] for each in layers]
    _, height, width = layers[0].shape
    step = math.ceil(max(height, width) / _LONGEST_SIDE)
    aspect = width * spacing[axes[1]] / (height * spacing[axes[0]])
    return Plane([each[:, ::step, ::step] for each in layers], aspect, place, sides)


def _window(subject: Array) -> tuple[slice, ...]:
    """Return a square crop around the subject, since an organ is a small part of a scan."""
    places = np.argwhere(subject)
    side = np.ptp(places, axis=0).max() + 1 + 2 * _MARGIN
    corner = (places.min(0) + places.max(0) + 1 - side) // 2
    top, left = np.maximum(0, np.minimum(corner, np.array(subject.shape) - side))
    return np.s_[:, top : top + side, left : left + side]


def _is_void(channels: Array, decoder: Decoder) -> Array:
    return np.isin(channels[0], decoder.void[:1])


def _classes(channels: Array, decoder: Decoder) -> Array:
    """Return each pixel's class, -1 for background or -2 for void. Later regions lie on top."""
    if decoder.labels.regions:
        shown = ((channels == 1) * np.arange(1, len(channels) + 1)[:, None, None]).max(0) - 1
    else:
        shown = channels[0].astype(np.int64)
        shown[(shown == 0) & decoder.labels.has_background] = -1
    return np.where(_is_void(channels, decoder), -2, shown)


def _errors(pred: Array, truth: Array, decoder: Decoder) -> Array:
    """Return each pixel's index in `ERRORS`, -1 for background or -2 for void."""
    true, guessed = _classes(truth, decoder), _classes(pred, decoder)
    if decoder.labels.regions:
        missed, false = (truth > pred).any(0), (pred > truth).any(0)
    else:
        missed, false = (true != guessed) & (true >= 0), (true != guessed) & (guessed >= 0)
    wrong = missed + 2 * false
    return np.where((true == -2) | (wrong == 0), np.minimum(true, 0), wrong)


def _png(places: Array, colours: list[str]) -> str:
    pillow = require(
        "PIL.Image", "Drawing the worst cases, as part of the extra `folders`,", "pillow"
    )
    palette = np.frombuffer(bytes.fromhex("".join(colours).replace("#", "")), np.uint8)
    file = io.BytesIO()
    pillow.fromarray(palette.reshape(-1, 3)[places]).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

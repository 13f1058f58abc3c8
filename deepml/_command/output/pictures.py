"""A case as three pictures: truth, prediction and errors. A volume shows its worst slice."""

import base64
import colorsys
import io
import math
from typing import NamedTuple

import numpy as np

from deepml._extras import require
from deepml._readers.decoding import Decoder
from deepml._readers.loading import Loaded
from deepml._readers.masks import Array

BACKGROUND, VOID = "#14171c", "#8a9099"
ERRORS = {
    "right": "#3a414d",
    "missed": "#4db2ff",
    "false alarm": "#ffa630",
    "other class": "#f0509b",
}

_LONGEST_SIDE = 512
_MARGIN = 8


class Drawn(NamedTuple):
    pictures: dict[str, str]  # A data URL for each title.
    aspect: float  # Width over height, in mm.
    slice: int | None
    classes: list[int]  # Those that are seen.


def colour_of(label: int, decoder: Decoder) -> str:
    if label == 0 and decoder.labels.has_background:
        return BACKGROUND
    # Steps of the golden angle keep the hues of neighbouring labels far apart.
    hue, lightness = (0.47 + 0.381966 * label) % 1, (0.55, 0.72, 0.42)[label % 3]
    return (
        "#" + bytes(round(255 * part) for part in colorsys.hls_to_rgb(hue, lightness, 0.62)).hex()
    )


def draw(loaded: Loaded, decoder: Decoder) -> Drawn:
    pred, truth, spacing, place = loaded.pred, loaded.truth, list(loaded.spacing), None
    if len(spacing) == 3:
        axis = int(np.round(spacing, 2).argmax())  # The one along which the scan was sliced.
        pred, truth = np.moveaxis(pred, axis + 1, 0), np.moveaxis(truth, axis + 1, 0)
        place = max(range(len(truth)), key=lambda at: _badness(pred[at], truth[at], decoder))
        pred, truth = _cropped(pred[place], truth[place])
        del spacing[axis]
    _, height, width = truth.shape
    step = math.ceil(max(height, width) / _LONGEST_SIDE)
    pred, truth = pred[:, ::step, ::step], truth[:, ::step, ::step]

    colours = [VOID, BACKGROUND, *(colour_of(n, decoder) for n in range(len(decoder.labels.names)))]
    true, guessed = _classes(truth, decoder), _classes(pred, decoder)
    pictures = {
        "truth": _png(true + 2, colours),
        "prediction": _png(guessed + 2, colours),
        "errors": _png(_errors(pred, truth, decoder) + 2, [VOID, BACKGROUND, *ERRORS.values()]),
    }
    seen = [int(label) for label in np.union1d(true, guessed) if label >= 0]
    return Drawn(pictures, width * spacing[1] / (height * spacing[0]), place, seen)


def _is_void(channels: Array, decoder: Decoder) -> Array:
    return np.isin(channels[0], decoder.void[:1])


def _badness(pred: Array, truth: Array, decoder: Decoder) -> tuple[int, int]:
    wrong = (pred != truth).any(0) & ~_is_void(truth, decoder)
    return int(np.count_nonzero(wrong)), int(np.count_nonzero(truth))


def _cropped(pred: Array, truth: Array) -> tuple[Array, Array]:
    """To a square around what is not background, since an organ is a small part of a scan."""
    places = np.argwhere(pred.any(0) | truth.any(0))
    if not len(places):
        return pred, truth
    side = np.ptp(places, axis=0).max() + 1 + 2 * _MARGIN
    corner = (places.min(0) + places.max(0) + 1 - side) // 2
    top, left = np.maximum(0, np.minimum(corner, np.array(truth.shape[1:]) - side))
    window = np.s_[:, top : top + side, left : left + side]
    return pred[window], truth[window]


def _classes(channels: Array, decoder: Decoder) -> Array:
    """-1 for background and -2 for void. A later region covers an earlier one."""
    if decoder.labels.regions:
        shown = ((channels == 1) * np.arange(1, len(channels) + 1)[:, None, None]).max(0) - 1
    else:
        shown = channels[0].astype(np.int64)
        shown[(shown == 0) & decoder.labels.has_background] = -1
    return np.where(_is_void(channels, decoder), -2, shown)


def _errors(pred: Array, truth: Array, decoder: Decoder) -> Array:
    """As `_classes`, with places in `ERRORS`."""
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

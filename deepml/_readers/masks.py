"""What a file holds, whatever its format: a small code for each voxel, and what each code means."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepml._extras import require

Array = NDArray[Any]

MOST_VOXELS = 10**9
MOST_LABELS = 4096
MOST_OBJECTS = 10**7
# As a label, the colour 0xRRGGBB is this much larger, so that no number is taken for it.
COLOUR = 2**60

# Less than 1/255, so that a mask which was divided by 255 does not round to nothing.
_ROUNDING = 1e-3
_GREY = 0x010101
_BYTES = np.arange(256)
_UNITS = {
    1e-7: "å angstrom",
    1e-6: "nm nanometer nanometre",
    # The sign for micro as a Greek letter, as ImageJ escapes it, and as a byte of Latin-1.
    1e-3: "um micron micrometer micrometre \u03bcm \\u00b5m \udcb5m",
    1.0: "mm millimeter millimetre",
    10.0: "cm centimeter centimetre",
    25.4: "in inch inche",
    1000.0: "m meter metre",
}


class MaskError(ValueError):
    """A fault in a mask file. The message is written to follow the file's name."""


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except MaskError as error:
        raise ValueError(f"{path} {error}") from error.__cause__


class MaskFile(NamedTuple):
    codes: Array
    numbers: list[Array]  # Each code's label: one table for each way to read it, likeliest first.
    colours: Array
    has_palette: bool = False
    spacing: tuple[float, ...] | None = None  # In mm, along each axis of the codes.
    # Affines from voxel indices to mm rightward, forward and upward. They need not agree.
    transforms: Mapping[str, Array] = {}
    has_x_last: bool = False  # As ITK's arrays have it. nibabel's have it first.
    calibration: tuple[float, ...] = ()  # A TIFF's (z, y, x) in mm, which counts only on request.
    segments: Mapping[int, str] = {}  # The names that the file gives its labels.
    zero_is_white: bool = False
    may_be_binary: bool = False  # Whether a palette's black and white may mean 0 and 1, or 255.


def in_mm(unit: object, otherwise: float) -> float:
    name = str(unit).casefold().removesuffix("s")
    return next((mm for mm, names in _UNITS.items() if name in names.split()), otherwise)


def library(module: str, path: Path, package: str | None = None) -> Any:
    return require(module, f"Reading {path.name}, as part of the extra `folders`,", package)


def spelled(label: int) -> str:
    return f"#{label - COLOUR:06x}" if label >= COLOUR else str(label)


def spelled_size(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def too_many_axes(shape: Sequence[int]) -> str:
    fix = "Save one label for each voxel, such as the argmax"
    if sum(side > 1 for side in shape) <= 3:
        fix = "A header takes the first three for x, y and z, so drop the axis of length 1"
    return f"has the size {spelled_size(shape)}, but a mask has two or three axes. {fix}."


def too_many_values(count: int, most: int) -> MaskError:
    objects = " If it numbers objects, pass --instances." if most < MOST_OBJECTS else ""
    return MaskError(
        f"holds {count:,} different values, and the limit is {most:,}. If it is an image and no "
        f"mask, move it out of the folder.{objects}"
    )


def check_size(shape: Sequence[int]) -> None:
    if math.prod(map(int, shape)) > MOST_VOXELS:
        raise MaskError(
            f"claims a size of {spelled_size(shape)}, and the limit is {MOST_VOXELS:,} voxels. If "
            "its header is right, cut it into parts."
        )


def of_numbers(array: Array, slope: float = 1.0, intercept: float = 0.0) -> MaskFile:
    """Make a mask from an array of numbers. A voxel's label is slope * value + intercept."""
    if array.dtype.kind not in "biuf" or array.ndim < 2 or not array.size:
        raise MaskError(
            f"holds {array.dtype} of shape {array.shape}. Save a 2D or 3D array of labels."
        )
    scaled = (slope, intercept) != (1, 0)
    if not scaled and _fits_a_byte(array):
        codes, labels = array.astype(np.uint8, copy=False), _BYTES
    else:
        # nibabel stretches floats over an integer type's range, which moves each by half a step.
        slack = max(_ROUNDING, abs(slope) / 2 + 1e-5) if abs(slope) < 0.25 else _ROUNDING
        codes, values = _coded(array)
        labels = _whole(values.astype(np.float64) * slope + intercept, slack)
    greys = np.where((labels >= 0) & (labels < 256), labels * _GREY + COLOUR, labels)
    return MaskFile(codes, [labels], greys)


def of_palette(indices: Array, palette: Array, is_gif: bool = False) -> MaskFile:
    """Make a mask from palette indices. In a grey palette, the greys may be the labels too."""
    colours = np.zeros(256, np.int64)
    colours[: len(palette)] = _packed(palette[:256])
    numbers, may_be_binary = [_BYTES], False
    if (colours == colours % 256 * _GREY).all():
        used = RunLengths(indices).present()
        if len(set(colours[used])) == len(used):
            may_be_binary = (
                not is_gif and used[-1] == 1 and colours[:2].tolist() == [0, 255 * _GREY]
            )
            numbers.insert(1 if may_be_binary else 0, colours % 256)
    codes = indices.astype(np.uint8, copy=False)
    return MaskFile(codes, numbers, colours + COLOUR, has_palette=True, may_be_binary=may_be_binary)


def of_channels(array: Array) -> MaskFile:
    """Make a mask from an array whose last axis is grey or RGB, with or without alpha."""
    if array.shape[-1] in (2, 4):
        array, alpha = array[..., :-1], array[..., -1]
        if (alpha != (np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1)).any():
            raise MaskError(
                f"is partly transparent, or has {array.shape[-1] + 1} layers. Save one label for "
                "each voxel, without alpha, or one file for each layer, which --class-files takes."
            )
    if all(np.array_equal(array[..., 0], other) for other in np.moveaxis(array, -1, 0)[1:]):
        return of_numbers(array[..., 0])
    if array.shape[-1] != 3 or not _fits_a_byte(array):
        raise MaskError(
            f"has {array.shape[-1]} channels of {array.dtype}. Save one label for each voxel, "
            "such as the argmax."
        )
    codes, colours = _coded(_packed(array))
    return MaskFile(codes, [], colours.astype(np.int64) + COLOUR)


def _fits_a_byte(array: Array) -> bool:
    if array.dtype in (np.bool_, np.uint8):
        return True
    return bool(array.dtype.kind != "f" and array.min() >= 0 and array.max() < 256)


def _packed(rgb: Array) -> Array:
    red, green, blue = (channel.astype(np.int32) for channel in np.moveaxis(rgb, -1, 0))
    return red << 16 | green << 8 | blue


def _coded(array: Array) -> tuple[Array, Array]:
    """Return a small code for each voxel, and the distinct values that the codes index."""
    is_turned = array.flags.f_contiguous
    runs = RunLengths(array.T if is_turned else array)
    values = np.unique(runs.heads)
    if len(values) > MOST_OBJECTS:
        _whole(values, _ROUNDING)
        raise too_many_values(len(values), MOST_OBJECTS)
    codes = runs.filled(values.searchsorted(runs.heads).astype(np.min_scalar_type(len(values) - 1)))
    return codes.T if is_turned else codes, values


def _whole(values: Array, slack: float) -> Array:
    if (wild := values[~(np.abs(values.astype(np.float64)) < 2**53)]).size:
        raise MaskError(f"holds {wild[0]:g}, which is no label. Replace it by a label or the void.")
    errors = np.abs(values - values.round())
    if errors.max() > slack:
        raise MaskError(
            f"holds soft values, such as {values[errors.argmax()]:.4g}. Save whole labels: take "
            "the argmax or a threshold of scores, and resize masks by the nearest neighbour."
        )
    return values.round().astype(np.int64)


class RunLengths:
    """A run-length encoding of a mask, so that work is done once for each run."""

    def __init__(self, array: Array) -> None:
        flat, changes = array.ravel(), np.empty(array.size, bool)
        changes[0] = True
        np.not_equal(flat[1:], flat[:-1], out=changes[1:])
        self.starts, self._shape = np.flatnonzero(changes), array.shape
        self.heads = flat.take(self.starts)

    def present(self) -> Array:
        """Return the codes that occur."""
        return np.flatnonzero(np.bincount(self.heads))

    def filled(self, heads: Array) -> Array:
        """Return the full array, with a new value for each run."""
        lengths = np.diff(self.starts, append=math.prod(self._shape))
        return heads.repeat(lengths).reshape(self._shape)

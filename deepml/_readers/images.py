"""The readers of PNG, BMP, GIF and TIFF."""

import contextlib
import json
import math
import threading
from pathlib import Path
from typing import Any

import numpy as np

from deepml._readers import masks
from deepml._readers.masks import MaskError, MaskFile, in_mm, library

JPEG_SUFFIXES = ".jpg", ".jpeg"
JPEG_FAULT = (
    "is a JPEG, whose compression changes the labels. Save the masks again from their source, as "
    "PNG."
)

_PILLOWS_LIMIT = threading.Lock()
_BMP_DEPTH = 28  # The byte that holds the bits per pixel.
# Deflate packs at most 1,032 bytes into one, each of at most 8 pixels. GIF and BMP pack less.
_MOST_PIXELS_A_BYTE = 1032 * 8


def picture(path: Path) -> MaskFile:
    pillow = library("PIL.Image", path, "pillow")

    def opened() -> Any:
        """Pillow's own limit is lower than ours, and than the mask of a whole slide."""
        with _PILLOWS_LIMIT:
            limit, pillow.MAX_IMAGE_PIXELS = pillow.MAX_IMAGE_PIXELS, None
            try:
                return pillow.open(path, formats=["PNG", "BMP", "GIF", "JPEG"])
            finally:
                pillow.MAX_IMAGE_PIXELS = limit

    with opened() as image:
        if image.format in ("JPEG", "MPO"):
            raise MaskError(JPEG_FAULT)
        masks.check_size(image.size)
        if math.prod(image.size) > _MOST_PIXELS_A_BYTE * path.stat().st_size:
            raise EOFError(f"it is too short for {masks.spelled_size(image.size)} pixels")
        image.verify()  # Decoding skips a PNG's checksums.
    with opened() as image:
        if getattr(image, "is_animated", False):
            raise MaskError("has several frames. Save a volume as TIFF, NIfTI or .npy.")
        if image.mode == "P":
            indices, palette = np.asarray(image), np.reshape(image.getpalette(), (-1, 3))
            return masks.of_palette(indices, palette, image.format == "GIF")
        is_plain = image.mode != "1" and not image.info.keys() & {"transparency", "interlace"}
        if image.format == "PNG" and is_plain:
            # It takes half of Pillow's time, and keeps all 16 bits of a colour.
            array = library("imagecodecs", path).png_decode(path.read_bytes())
        elif (image.format, image.mode) == ("BMP", "1") and path.read_bytes()[_BMP_DEPTH] > 1:
            # Pillow takes any BMP with a palette of black and white to have one bit a pixel.
            array = library("imagecodecs", path).bmp_decode(path.read_bytes())
        else:
            array = np.asarray(image)
    return masks.of_channels(array) if array.ndim == 3 else masks.of_numbers(array)


def tiff(path: Path) -> MaskFile:
    with library("tifffile", path).TiffFile(path) as file:
        # Each page points to the next. Where that chain is cut, tifffile gives the pages before.
        file.filehandle.seek(file.pages.next_page_offset)
        if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
            raise EOFError("it ends too soon")
        first, *others = parts = _parts(file)
        if any(part.shape != first.shape for part in others):
            raise MaskError("holds images of several sizes. Save one mask in each file.")
        page, axes = first.keyframe, f"Z{first.axes}" if others else first.axes
        if getattr(page.compression, "name", "") in ("JPEG", "OJPEG"):
            raise MaskError(JPEG_FAULT)
        masks.check_size((len(parts), *first.shape) if others else first.shape)
        array = np.stack([part.asarray() for part in parts]) if others else first.asarray()
        if page.photometric.name == "PALETTE" and array.dtype == np.uint8:
            mask = masks.of_palette(array, page.colormap.T >> 8)
        # tifffile itself writes a volume of three or four slices as planes of colour.
        elif "S" in axes and (axes.endswith("S") or not file.is_shaped):
            mask = masks.of_channels(np.moveaxis(array, axes.index("S"), -1))
        else:
            mask = masks.of_numbers(array)
        return mask._replace(
            calibration=_calibration(file, path),
            zero_is_white=page.photometric.name == "MINISWHITE",
        )


def _parts(file: Any) -> list[Any]:
    """Series or pages, less overviews and masks of no data. Each slice may be its own series."""

    def is_image(page: Any) -> bool:
        return not (page.keyframe.is_reduced or page.keyframe.is_mask)

    series = [each for each in file.series if is_image(each)] or file.series
    if series[0].kind == "generic":  # Then tifffile has put together all pages that look alike.
        return [page for each in series for page in each.pages if is_image(page)] or series
    return series


def _calibration(file: Any, path: Path) -> tuple[float, ...]:
    """By nnU-Net's JSON, OME or ImageJ. It is NaN along an axis for which they say nothing."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # It may be any JSON.
        return tuple(map(float, json.loads(path.with_suffix(".json").read_bytes())["spacing"]))
    steps = []
    with contextlib.suppress(SyntaxError, ValueError, LookupError, TypeError, ArithmeticError):
        if file.is_ome:
            image = library("tifffile", path).xml2dict(file.ome_metadata)["OME"]["Image"]
            said = (image[0] if isinstance(image, list) else image)["Pixels"]
            for key in ("PhysicalSizeZ", "PhysicalSizeY", "PhysicalSizeX"):
                mm = in_mm(said.get(f"{key}Unit", "um"), math.nan)
                steps.append(float(said.get(key, math.nan)) * mm)
        elif said := file.imagej_metadata:
            x, y = file.pages.first.resolution
            for key, step in ("zunit", said.get("spacing", 1)), ("yunit", 1 / y), ("unit", 1 / x):
                steps.append(float(step) * in_mm(said.get(key, said["unit"]), math.nan))
        return tuple(steps) if np.isfinite(steps).any() else ()
    return ()

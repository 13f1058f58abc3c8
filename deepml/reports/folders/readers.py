"""A reader for each format, chosen by the suffix. Each checks the header's size before the data."""

import gzip
import os
import re
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from deepml._extras import require
from deepml.reports.folders import masks
from deepml.reports.folders.masks import Array, Mask, MaskError

JPEG_SUFFIXES = ".jpg", ".jpeg"
JPEG_FAULT = (
    "is a JPEG, whose compression changes the labels. Save the masks again from their source, as "
    "PNG."
)

_MM = {"meter": 1000.0, "micron": 0.001}
_PILLOWS_LIMIT = threading.Lock()
_BMP_DEPTH = 28  # The byte that holds the bits per pixel.
_PIECE, _CACHED = 2**24, 2**19
# The header of an MHA or an NRRD that holds its data itself, as one compressed stream.
_BEFORE_COMPRESSED_DATA = re.compile(
    rb"(?:[^\r\n]+\r?\n)+?(?:CompressedData = True\r?\n(?:[^\r\n]+\r?\n)*?ElementDataFile = LOCAL"
    rb"|encoding: gz(?:ip)?\r?\n(?:(?!data ?file)[^\r\n]+\r?\n)*)\r?\n"
)
# Or else the header's line that names a compressed file beside it.
_COMPRESSED_FILE = re.compile(rb"^(?:ElementDataFile =|data ?file:) *(.+\.(?:zraw|gz))\r?$", re.M)


def read(path: Path) -> Mask:
    with masks.blaming(path):
        try:
            return _READERS[suffix_of(path.name)](path)
        except (MaskError, ImportError, MemoryError):
            raise
        except Exception as error:  # Each library has many kinds of its own.
            lines = str(error).removesuffix("Reason: Success").strip().splitlines()  # ITK's ending.
            cause = lines[-1].rstrip(".") if lines else type(error).__name__
            raise MaskError(
                f"is damaged or cannot be read ({cause}). Copy or export it again."
            ) from error


def suffix_of(name: str) -> str:
    """In lower case, and empty if no mask has it."""
    return next(filter(name.lower().endswith, (*_READERS, *JPEG_SUFFIXES)), "")


def _library(module: str, package: str, path: Path) -> Any:
    return require(module, f"Reading {path.name}, as part of the extra `folders`,", package)


def _picture(path: Path) -> Mask:
    pillow = _library("PIL.Image", "pillow", path)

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
        image.verify()  # Decoding skips a PNG's checksums.
    with opened() as image:
        if getattr(image, "is_animated", False):
            raise MaskError("has several frames. Save a volume as TIFF, NIfTI or .npy.")
        if image.mode == "P":
            return masks.of_palette(np.asarray(image), np.reshape(image.getpalette(), (-1, 3)))
        is_plain = image.mode != "1" and not image.info.keys() & {"transparency", "interlace"}
        if image.format == "PNG" and is_plain:
            # It takes half of Pillow's time, and keeps all 16 bits of a colour.
            array = _library("imagecodecs", "imagecodecs", path).png_decode(path.read_bytes())
        elif (image.format, image.mode) == ("BMP", "1") and path.read_bytes()[_BMP_DEPTH] > 1:
            # Pillow takes any BMP with a palette of black and white to have one bit a pixel.
            array = _library("imagecodecs", "imagecodecs", path).bmp_decode(path.read_bytes())
        else:
            array = np.asarray(image)
    return masks.of_channels(array) if array.ndim == 3 else masks.of_numbers(array)


def _tiff(path: Path) -> Mask:
    with _library("tifffile", "tifffile", path).TiffFile(path) as file:
        # Each page points to the next. Where that chain is cut, tifffile gives the pages before.
        file.filehandle.seek(file.pages.next_page_offset)
        if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
            raise EOFError("it ends too soon")
        # A stack that was written slice by slice has a series for each.
        first, *others = file.series
        if any(series.shape != first.shape for series in others):
            raise MaskError("holds images of several sizes. Save one mask in each file.")
        page, axes = first.keyframe, "Z" * bool(others) + first.axes
        if getattr(page.compression, "name", "") in ("JPEG", "OJPEG"):
            raise MaskError(JPEG_FAULT)
        masks.check_size((len(file.series), *first.shape) if others else first.shape)
        array = np.stack([each.asarray() for each in file.series]) if others else first.asarray()
        if page.photometric.name == "PALETTE" and array.dtype == np.uint8:
            return masks.of_palette(array, page.colormap.T >> 8)
        # tifffile itself writes a volume of three or four slices as planes of colour.
        if "S" in axes and (axes.endswith("S") or not file.is_shaped):
            return masks.of_channels(np.moveaxis(array, axes.index("S"), -1))
    return masks.of_numbers(array)


def _nifti(path: Path) -> Mask:
    nibabel = _library("nibabel", "nibabel", path)
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        start, kinds = file.read(540), (nibabel.Nifti1Image, nibabel.Nifti2Image)
        kind = next((each for each in kinds if each.header_class.may_contain_header(start)), None)
        if kind is None:
            raise ValueError("it has no NIfTI header")
        file.seek(0)
        image = kind.from_stream(file)
        masks.check_size(image.shape)
        array = _voxels(file, image.dataobj)
        file.read(_PIECE)  # gzip compares its checksum only at the end.
    mask = masks.of_numbers(array, float(image.dataobj.slope), float(image.dataobj.inter))
    header = image.header
    unit = nibabel.nifti1.unit_codes.label.get(int(header["xyzt_units"]) % 8)
    mm = _MM.get(unit, 1.0)
    affine = np.diag([mm, mm, mm, 1]) @ image.affine
    placed = header["sform_code"] or header["qform_code"]
    spacing = [float(step) * mm for step in header.get_zooms()]
    return _in_space(mask, spacing, affine if placed else None)


def _voxels(file: Any, proxy: Any) -> Array:
    """In pieces that stay in the cache. nibabel's one large read takes gzip twice as long."""
    array = np.empty(proxy.shape, proxy.dtype, order="F")
    data = array.ravel("K").view(np.uint8)
    file.seek(proxy.offset)
    pieces = np.split(data, range(_CACHED, len(data), _CACHED))
    if any(file.readinto(piece) < len(piece) for piece in pieces):
        raise EOFError("it ends too soon")
    return array


def _by_itk(path: Path) -> Mask:
    itk = _library("SimpleITK", "SimpleITK", path)
    reader = itk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO("MetaImageIO" if suffix_of(path.name) in (".mha", ".mhd") else "NrrdImageIO")
    reader.ReadImageInformation()
    channels = reader.GetNumberOfComponents()
    masks.check_size((*reader.GetSize(), channels) if channels > 1 else reader.GetSize())
    _check_compressed_data(path)
    image = reader.Execute()
    array, axes = itk.GetArrayFromImage(image), image.GetDimension()
    array = array[(0,) * (axes - 3)] if set(image.GetSize()[3:]) == {1} else array
    mask = masks.of_channels(array) if channels > 1 else masks.of_numbers(array)

    # ITK's array has the axes in reverse, and its first two directions are leftward and backward.
    affine, kept = np.eye(4), min(axes, 3)
    steps = np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing()
    affine[:kept, :kept], affine[:kept, 3] = steps[:kept, :kept][:, ::-1], image.GetOrigin()[:kept]
    mask = mask._replace(has_x_last=True)
    return _in_space(mask, image.GetSpacing()[:kept][::-1], np.diag([-1, -1, 1, 1]) @ affine)


def _check_compressed_data(path: Path) -> None:
    """ITK takes a broken stream as far as it goes, and never compares its checksum."""
    with path.open("rb") as file:
        start = file.read(_PIECE)
    if header := _BEFORE_COMPRESSED_DATA.match(start):
        _check_stream(path, header.end())
    elif suffix_of(path.name) in (".mhd", ".nhdr") and (name := _COMPRESSED_FILE.search(start)):
        beside = path.parent / os.fsdecode(name[1])
        if beside.is_file():  # The name may also be a pattern for many files.
            _check_stream(beside, 0)


def _check_stream(path: Path, offset: int) -> None:
    with path.open("rb") as file:
        file.seek(offset)
        stream = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)  # Either zlib or gzip.
        while not stream.eof and (piece := file.read(2**14)):  # This unpacks to 16 MB at most.
            stream.decompress(piece)
        if not stream.eof:
            raise EOFError("it ends too soon")


def _in_space(mask: Mask, spacing: Any, affine: Array | None) -> Mask:
    """With exactly three axes, as the affine has."""
    shape = mask.codes.shape
    if max(shape[3:], default=1) > 1:
        raise MaskError(too_many_axes(shape))
    if affine is not None and not (np.isfinite(affine).all() and np.linalg.det(affine)):
        affine = None
    codes = mask.codes.reshape((*shape, 1)[:3])
    return mask._replace(codes=codes, spacing=(*spacing, 1.0)[:3], affine=affine)


def too_many_axes(shape: tuple[int, ...]) -> str:
    return (
        f"has the size {masks.spelled_size(shape)}, but a mask has two or three axes. Save one "
        "label for each voxel, such as the argmax."
    )


def _npy(path: Path) -> Mask:
    mapped = np.lib.format.open_memmap(path, "r")
    masks.check_size(mapped.shape)
    return masks.of_numbers(np.array(mapped))


_READERS: dict[str, Callable[[Path], Mask]] = {
    **dict.fromkeys((".png", ".bmp", ".gif"), _picture),
    **dict.fromkeys((".tif", ".tiff"), _tiff),
    **dict.fromkeys((".nii", ".nii.gz"), _nifti),
    **dict.fromkeys((".nrrd", ".nhdr", ".mha", ".mhd"), _by_itk),
    ".npy": _npy,
}
SUFFIXES = tuple(_READERS)

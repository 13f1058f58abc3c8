"""The readers of each format of mask files, starting with PNG, BMP, GIF and TIFF."""

import contextlib
import gzip
import json
import logging
import math
import sys
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deepml._readers import masks
from deepml._readers.masks import Array, MaskError, MaskFile, in_mm, library

JPEG_SUFFIXES = ".jpg", ".jpeg"
JPEG_FAULT = (
    "is a JPEG, whose compression changes the labels. Save the masks again from their source, as "
    "PNG."
)

_PILLOWS_LIMIT = threading.Lock()
_BMP_DEPTH = 28  # The byte that holds the bits per pixel.
# Deflate packs at most 1,032 bytes into one, each of at most 8 pixels. GIF and BMP pack less.
_MOST_PIXELS_A_BYTE = 1032 * 8


def _read_picture(path: Path) -> MaskFile:
    pillow = library("PIL.Image", path, "pillow")

    def opened() -> Any:
        """Open the image without Pillow's size limit, which is too low for a whole slide."""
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


def _read_tiff(path: Path) -> MaskFile:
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
    """List a TIFF's series or pages, without overviews and transparency masks."""

    def is_image(page: Any) -> bool:
        return not (page.keyframe.is_reduced or page.keyframe.is_mask)

    series = [each for each in file.series if is_image(each)] or file.series
    if series[0].kind == "generic":  # Then tifffile has put together all pages that look alike.
        return [page for each in series for page in each.pages if is_image(page)] or series
    return series


def _calibration(file: Any, path: Path) -> tuple[float, ...]:
    """Read a TIFF's voxel size from nnU-Net's JSON, OME or ImageJ. Unknown axes are NaN."""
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


# The readers of formats whose header places the voxels in space: NIfTI, NRRD and MHA.


_GZIP = b"\x1f\x8b"
_CACHED = 2**20  # In voxels. One large read takes gzip twice as long as such pieces.
_LONGEST_LINE = 2**24


def _read_nifti(path: Path) -> MaskFile:
    nibabel = library("nibabel", path)
    with path.open("rb") as raw:
        file: Any = gzip.open(raw) if raw.peek(2).startswith(_GZIP) else raw  # noqa: SIM115
        start, kinds = file.read(540), (nibabel.Nifti1Image, nibabel.Nifti2Image)
        kind = next((each for each in kinds if each.header_class.may_contain_header(start)), None)
        if kind is None:
            raise ValueError("it has no NIfTI header")
        file.seek(0)
        image = kind.from_stream(file)
        header, proxy = image.header, image.dataobj
        masks.check_size(image.shape)
        flat = np.empty(math.prod(map(int, image.shape)), proxy.dtype)
        unscaled = type(proxy)(file, (flat.shape, proxy.dtype, proxy.offset), mmap=False)
        for at in range(0, len(flat), _CACHED):
            flat[at : at + _CACHED] = unscaled[at : at + _CACHED]
        file.read(_CACHED)  # gzip compares its checksum only at the end.
    array = flat.reshape(image.shape, order="F")
    mask = masks.of_numbers(array, float(proxy.slope), float(proxy.inter))

    transforms, zooms = {}, [*map(float, header.get_zooms()), 1.0][:3]
    with contextlib.suppress(ValueError), np.errstate(all="ignore"):  # A qform may be no rotation.
        if header["sform_code"]:
            sform = transforms["sform"] = header.get_sform()
            # What ITK makes of it, and writes into a prediction.
            transforms["pixdim"] = sform * [*zooms / np.linalg.norm(sform[:3, :3], axis=0), 1]
        if header["qform_code"]:
            transforms["qform"] = header.get_qform()
    mm = in_mm(nibabel.nifti1.unit_codes.label.get(int(header["xyzt_units"]) % 8), 1.0)
    scaled = {name: np.diag([mm, mm, mm, 1]) @ each for name, each in transforms.items()}
    return _in_space(mask, [step * mm for step in zooms], scaled)


def _read_nrrd(path: Path) -> MaskFile:
    reader = _itk_reader(path, "NrrdImageIO")
    said, end = _fields(path, ":", last="")
    if (encoding := said.get("encoding", "").lower()) in ("bz2", "bzip2"):
        raise MaskError("is compressed with bzip2, which ITK cannot unpack. Save it with gzip.")
    segments = {
        int(said.get(key.removesuffix("name") + "labelvalue", "=1")[1:]): name[1:]
        for key, name in said.items()
        if key.startswith("segment") and key.endswith("_name")  # 3D Slicer's, after ":=".
    }
    layers = reader.GetNumberOfComponents()
    if layers > 1 and (segments or "list" in said.get("kinds", "").lower()):
        raise MaskError(
            f"keeps its segments in {layers} layers, as 3D Slicer does where they overlap. Export "
            "one label map, or one file for each segment, which --class-files takes."
        )
    if encoding in ("gz", "gzip"):
        data = (path.parent / said["datafile"], 0) if "datafile" in said else (path, end)
        _check_stream(*data, lines=int(said.get("lineskip", 0)))
    units = said.get("spaceunits", said.get("units", "")).replace('"', " ").split()
    return _by_itk(path, reader, units)._replace(segments=segments)


def _read_meta_image(path: Path) -> MaskFile:
    reader = _itk_reader(path, "MetaImageIO")
    said, end = _fields(path, "=", last="elementdatafile")
    if said.get("compresseddata", "").startswith(("T", "t", "1")):
        name, stated = said["elementdatafile"], int(said.get("compresseddatasize", 0))
        is_local = name.lower() == "local"
        if is_local and not stated:  # ITK would return uninitialised memory.
            raise MaskError("states no CompressedDataSize, which ITK needs. Save it uncompressed.")
        voxel = library("SimpleITK", path).Image(1, 1, reader.GetPixelID())
        values = math.prod(reader.GetSize()) * reader.GetNumberOfComponents()
        data = (path, end) if is_local else (path.parent / name, 0)
        _check_stream(*data, packed=stated, unpacked=values * voxel.GetSizeOfPixelComponent())
    return _by_itk(path, reader, said.get("distanceunits", "").split())


def _itk_reader(path: Path, kind: str) -> Any:
    reader = library("SimpleITK", path).ImageFileReader()
    reader.GlobalWarningDisplayOff()
    reader.SetFileName(str(path))
    reader.SetImageIO(kind)
    reader.ReadImageInformation()
    channels = reader.GetNumberOfComponents()
    masks.check_size((*reader.GetSize(), channels) if channels > 1 else reader.GetSize())
    return reader


def _fields(path: Path, separator: str, last: str) -> tuple[dict[str, str], int]:
    """Parse a header's fields, which ITK does not all expose, and find where it ends."""
    fields: dict[str, str] = {}
    with path.open("rb") as file:
        while last not in fields and (line := file.readline(_LONGEST_LINE)):
            key, _, value = line.decode("utf-8", "surrogateescape").partition(separator)
            fields["".join(key.lower().split())] = value.strip()
        return fields, file.tell()


def _check_stream(
    path: Path, offset: int, lines: int = 0, packed: int = 0, unpacked: int = 0
) -> None:
    """Raise if compressed data is cut short, which ITK accepts. A size of 0 is not checked."""
    if not path.is_file():  # The name may also be a pattern for many files.
        return
    with path.open("rb") as file:
        file.seek(offset)
        for _ in range(lines):
            file.readline(_LONGEST_LINE)
        stream = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)  # Either zlib or gzip.
        while not stream.eof and (piece := file.read(2**14)):  # This unpacks to 16 MB at most.
            unpacked -= len(stream.decompress(piece))
        taken = file.tell() - len(stream.unused_data) - offset
    if not stream.eof or unpacked > 0 or 0 < packed < taken:
        raise EOFError("it ends too soon")


def _by_itk(path: Path, reader: Any, units: Sequence[str]) -> MaskFile:
    image = reader.Execute()
    array, axes = library("SimpleITK", path).GetArrayFromImage(image), image.GetDimension()
    if set(image.GetSize()[3:]) - {1}:
        raise MaskError(masks.too_many_axes(image.GetSize()))
    array = array[None] if axes == 2 else array[(0,) * (axes - 3)]
    has_channels = image.GetNumberOfComponentsPerPixel() > 1
    mask = masks.of_channels(array) if has_channels else masks.of_numbers(array)

    affine, kept = np.eye(4), min(axes, 3)
    steps = np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing()
    affine[:kept, :kept], affine[:kept, 3] = steps[:kept, :kept], image.GetOrigin()[:kept]
    # ITK's array has the axes in reverse, and its first two directions are leftward and backward.
    affine = np.diag([-1, -1, 1, 1]) @ affine[:, [2, 1, 0, 3]]
    mm = np.resize([in_mm(unit, 1.0) for unit in units] or 1.0, 3)
    scaled = np.diag([*mm, 1]) @ affine
    # ITK knows no units, so a prediction that it wrote has its truth's bare numbers.
    transforms = {"sform": scaled, "qform": scaled, "bare": affine}
    spacing = (mm * (*image.GetSpacing(), 1.0)[:3]).tolist()[::-1]
    return _in_space(mask._replace(has_x_last=True), spacing, transforms)


def _in_space(mask: MaskFile, spacing: Sequence[float], transforms: dict[str, Array]) -> MaskFile:
    """Give a mask exactly three axes, its spacing, and those transforms that are usable."""
    shape = mask.codes.shape
    if max(shape[3:], default=1) > 1:
        raise MaskError(masks.too_many_axes(shape))
    usable = {
        name: t for name, t in transforms.items() if np.isfinite(t).all() and np.linalg.det(t)
    }
    codes = mask.codes.reshape((*shape, 1)[:3])
    return mask._replace(codes=codes, spacing=tuple(spacing), transforms=usable)


# Chooses a file's reader. Each reader checks the size in the header before it reads the data.


# NumPy parses the header with `ast`, which in Python 3.11 fails if two threads use it at once.
_NPY_HEADER = threading.Lock()


def _read_npy(path: Path) -> MaskFile:
    with _NPY_HEADER:
        mapped = np.lib.format.open_memmap(path, "r")
    masks.check_size(mapped.shape)
    return masks.of_numbers(np.array(mapped))


# Each reader's suffixes, and how its files start. The start counts more than the name.
_FORMATS: dict[Callable[[Path], MaskFile], tuple[tuple[str, ...], tuple[bytes, ...]]] = {
    _read_picture: ((".png", ".bmp", ".gif"), (b"\x89PNG", b"BM", b"GIF8", b"\xff\xd8\xff")),
    _read_tiff: ((".tif", ".tiff"), (b"II*", b"II+", b"MM\0")),
    _read_nifti: ((".nii", ".nii.gz"), (_GZIP, b"\x5c\x01\0\0", b"\x1c\x02\0\0")),
    _read_nrrd: ((".nrrd", ".nhdr"), (b"NRRD",)),
    _read_meta_image: ((".mha", ".mhd"), (b"ObjectType",)),
    _read_npy: ((".npy",), (b"\x93NUMPY",)),
}
_BY_SUFFIX = {suffix: reader for reader, (suffixes, _) in _FORMATS.items() for suffix in suffixes}
SUFFIXES = tuple(_BY_SUFFIX)


def read_mask(path: Path) -> MaskFile:
    with masks.blaming(path):
        try:
            with path.open("rb") as file:
                start = file.read(16)
            fitting = (each for each, (_, starts) in _FORMATS.items() if start.startswith(starts))
            return next(fitting, _BY_SUFFIX[suffix_of(path.name)])(path)
        except (MaskError, ImportError, MemoryError):
            raise
        except Exception as error:  # Each library raises its own kinds.
            lines = str(error).removesuffix("Reason: Success").strip().splitlines()  # ITK's ending.
            cause = lines[-1].rstrip(".") if lines else type(error).__name__
            raise MaskError(
                f"is damaged or cannot be read ({cause}). Copy or export it again."
            ) from error


def suffix_of(name: str) -> str:
    """Return a mask file's suffix in lower case, or "" if it is no known format."""
    return next(filter(name.lower().endswith, (*SUFFIXES, *JPEG_SUFFIXES)), "")


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence the image libraries in all threads, since their warnings name no file."""

    def drop(_: logging.LogRecord) -> bool:
        return False

    itk = sys.modules.get("SimpleITK")
    itk_warned = not itk or itk.ProcessObject.GetGlobalWarningDisplay()
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.filterwarnings("ignore", module="PIL|nibabel|tifffile|imagecodecs")
        for logger in map(logging.getLogger, ("nibabel.global", "tifffile", "imagecodecs")):
            logger.addFilter(drop)
            undo.callback(logger.removeFilter, drop)
        try:
            yield
        finally:
            if itk := sys.modules.get("SimpleITK"):  # Its reader has turned its warnings off.
                itk.ProcessObject.SetGlobalWarningDisplay(itk_warned)

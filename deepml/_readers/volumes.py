"""The readers of formats whose header places the voxels in space: NIfTI, NRRD and MHA."""

import contextlib
import gzip
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deepml._readers import masks
from deepml._readers.masks import Array, MaskError, MaskFile, in_mm, library

GZIP = b"\x1f\x8b"
_CACHED = 2**20  # In voxels. One large read takes gzip twice as long as such pieces.
_LONGEST_LINE = 2**24


def nifti(path: Path) -> MaskFile:
    nibabel = library("nibabel", path)
    with path.open("rb") as raw:
        file: Any = gzip.open(raw) if raw.peek(2).startswith(GZIP) else raw  # noqa: SIM115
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


def nrrd(path: Path) -> MaskFile:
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


def meta_image(path: Path) -> MaskFile:
    reader = _itk_reader(path, "MetaImageIO")
    said, end = _fields(path, "=", last="elementdatafile")
    if said.get("compresseddata", "").startswith(("T", "t", "1")):
        name, stated = said["elementdatafile"], int(said.get("compresseddatasize", 0))
        is_local = name.lower() == "local"
        if is_local and not stated:  # ITK would give stray memory.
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
    """A header's fields, and where it ends. ITK tells neither the units nor how data is packed."""
    fields: dict[str, str] = {}
    with path.open("rb") as file:
        while last not in fields and (line := file.readline(_LONGEST_LINE)):
            key, _, value = line.decode("utf-8", "surrogateescape").partition(separator)
            fields["".join(key.lower().split())] = value.strip()
        return fields, file.tell()


def _check_stream(
    path: Path, offset: int, lines: int = 0, packed: int = 0, unpacked: int = 0
) -> None:
    """ITK takes a broken stream as far as it goes. A size of 0 is not checked."""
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
    """With exactly three axes, as a transform has."""
    shape = mask.codes.shape
    if max(shape[3:], default=1) > 1:
        raise MaskError(masks.too_many_axes(shape))
    usable = {
        name: t for name, t in transforms.items() if np.isfinite(t).all() and np.linalg.det(t)
    }
    codes = mask.codes.reshape((*shape, 1)[:3])
    return mask._replace(codes=codes, spacing=tuple(spacing), transforms=usable)

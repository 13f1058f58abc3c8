"""Chooses a file's reader. Each reader checks the size in the header before it reads the data."""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from deepml._readers import images, masks, volumes
from deepml._readers.images import JPEG_SUFFIXES
from deepml._readers.masks import MaskError, MaskFile

# NumPy parses the header with `ast`, which in Python 3.11 fails if two threads use it at once.
_NPY_HEADER = threading.Lock()


def _npy(path: Path) -> MaskFile:
    with _NPY_HEADER:
        mapped = np.lib.format.open_memmap(path, "r")
    masks.check_size(mapped.shape)
    return masks.of_numbers(np.array(mapped))


# Each reader's suffixes, and how its files start. The start counts more than the name.
_FORMATS: dict[Callable[[Path], MaskFile], tuple[tuple[str, ...], tuple[bytes, ...]]] = {
    images.picture: ((".png", ".bmp", ".gif"), (b"\x89PNG", b"BM", b"GIF8", b"\xff\xd8\xff")),
    images.tiff: ((".tif", ".tiff"), (b"II*", b"II+", b"MM\0")),
    volumes.nifti: ((".nii", ".nii.gz"), (volumes.GZIP, b"\x5c\x01\0\0", b"\x1c\x02\0\0")),
    volumes.nrrd: ((".nrrd", ".nhdr"), (b"NRRD",)),
    volumes.meta_image: ((".mha", ".mhd"), (b"ObjectType",)),
    _npy: ((".npy",), (b"\x93NUMPY",)),
}
_BY_SUFFIX = {suffix: reader for reader, (suffixes, _) in _FORMATS.items() for suffix in suffixes}
SUFFIXES = tuple(_BY_SUFFIX)


def read(path: Path) -> MaskFile:
    with masks.blaming(path):
        try:
            with path.open("rb") as file:
                start = file.read(16)
            fitting = (each for each, (_, starts) in _FORMATS.items() if start.startswith(starts))
            return next(fitting, _BY_SUFFIX[suffix_of(path.name)])(path)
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
    return next(filter(name.lower().endswith, (*SUFFIXES, *JPEG_SUFFIXES)), "")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hushes the libraries, whose remarks name no file. This holds for all threads."""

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

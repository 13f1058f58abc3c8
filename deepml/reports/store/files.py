"""A saved report: an .npz of plain arrays, one of them a JSON header."""

import contextlib
import hashlib
import json
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepml._files import check_version, replacing

_FORMAT, _VERSION = "deepml report", 2
_MAX_HEADER_BYTES = 2**27


def write(path: Path, kind: str, described: dict[str, Any], state: dict[str, Tensor]) -> None:
    """Write a report. `described` has its "options", "metrics", and whether it is "weighted"."""
    arrays: dict[str, Any] = {name: part.cpu().numpy() for name, part in state.items()}
    digests = {name: _digest(array) for name, array in arrays.items()}
    digests["header"] = _digest(_described(described))
    header = {"format": _FORMAT, "version": _VERSION, "kind": kind, **described, "digests": digests}
    with replacing(path) as file:
        np.savez_compressed(file, header=np.array(json.dumps(header)), **arrays)


def _described(header: dict[str, Any]) -> Any:
    return np.array(json.dumps([header[name] for name in ("options", "metrics", "weighted")]))


def _digest(array: Any) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:16]


class Saved:
    """An open file. An array's shape can be checked before any of it is unpacked."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        shape, dtype = self._declared("header")
        require(math.prod(shape) * dtype.itemsize <= _MAX_HEADER_BYTES, "the header is too long")
        self.header = json.loads(self._array("header").item())
        require(self.header["format"] == _FORMAT, "it has another format")
        self._has_digests = self.header["version"] != 1
        if not self._has_digests:
            self.header |= {"metrics": {}, "weighted": False}

    def __contains__(self, name: str) -> bool:
        return f"{name}.npy" in self._archive.namelist()

    def check_header(self) -> None:
        self._check_digest("header", _described(self.header))
        options = self.header["options"]
        # The names take space in the file, so they bound the number of classes it can claim.
        require(
            len(options.get("class_names") or ()) >= options.get("num_classes", 0), "names lack"
        )

    def _check_digest(self, name: str, array: Any) -> None:
        if self._has_digests:
            require(_digest(array) == self.header["digests"][name], f"{name} was altered")

    def shape(self, name: str) -> tuple[int, ...]:
        return self._declared(name)[0]

    def read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        declared, stored_as = self._declared(name)
        require(declared == shape, f"{name} has the shape {declared}, not {shape}")
        wanted = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
        require(np.can_cast(stored_as, wanted), f"{name} holds {stored_as}")
        array = self._array(name)
        self._check_digest(name, array)
        return torch.from_numpy(array.astype(wanted, order="C", copy=False))

    def _declared(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        with self._archive.open(f"{name}.npy") as member:
            np.lib.format.read_magic(member)
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            size = member.tell() + math.prod(shape) * dtype.itemsize
        require(size == self._archive.getinfo(f"{name}.npy").file_size, f"{name} is cut short")
        return shape, dtype

    def _array(self, name: str) -> Any:
        with self._archive.open(f"{name}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)


@contextlib.contextmanager
def opened(path: Path, kind: str) -> Iterator[Saved]:
    """Open a report of this kind. An error inside the block is reported as damage to the file."""
    with path.open("rb") as file:
        with blaming(path):
            saved = Saved(zipfile.ZipFile(file))
            version, saved_kind = saved.header["version"], saved.header["kind"]
        if version != 1:
            check_version(path, version, _VERSION)
        if saved_kind != kind:
            raise ValueError(f"{path} holds a {saved_kind} report, not a {kind} report.")
        with blaming(path):
            saved.check_header()
            yield saved


def kind_of(path: Path) -> str:
    with path.open("rb") as file, blaming(path):
        return Saved(zipfile.ZipFile(file)).header["kind"]


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


class _CallersError(Exception):
    pass


@contextlib.contextmanager
def unblamed() -> Iterator[None]:
    """Let errors pass through `opened` as they are, because the caller's arguments cause them."""
    try:
        yield
    except Exception as error:
        raise _CallersError(error) from None


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except _CallersError as error:
        raise error.args[0] from error.args[0].__cause__
    except Exception as error:
        raise ValueError(f"{path} is damaged or is not a deepml report.") from error

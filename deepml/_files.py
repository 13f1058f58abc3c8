"""What the stored formats share."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from deepml._warnings import warn

if sys.platform != "win32":
    import fcntl

_SECONDS_TO_RETRY = 2.0


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is written in full."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    try:
        _replace(partial, path)
    except OSError as error:
        raise type(error)(
            f"Could not replace {path}: {error}. The new file is whole, and is kept as {partial}."
        ) from error


def _replace(source: Path, target: Path) -> None:
    """Replace a file, retrying while Windows refuses because another program has it open."""
    deadline = time.monotonic() + _SECONDS_TO_RETRY
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.05)
    os.replace(source, target)


def partials(path: Path) -> list[Path]:
    """List the partial files that earlier writers of `path` have left."""
    return list(path.parent.glob(f".{path.name}.*.partial"))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder against other runs. The system releases it if the process is killed."""
    path = folder / ".lock"
    lock = filelock.FileLock(path, timeout=0, is_singleton=True)
    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            # Without flock, filelock sees a rival, or leaves a marker that outlives a killed run.
            if sys.platform != "win32":
                fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock.acquire()
        except filelock.Timeout:
            raise FileExistsError(
                f"{folder} is in use by another run that is still going. Wait for it, stop it, or "
                f"choose another checkpoint_dir. If there is no such run, delete {path}."
            ) from None
        except (OSError, NotImplementedError) as error:
            warn(f"{folder} cannot be locked ({error}). See that no other run uses it meanwhile.")
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with contextlib.suppress(OSError):  # Windows cannot delete an open file.
                path.unlink()
        lock.release()


def check_version(path: Path, saved: object, known: int) -> None:
    if saved != known:
        raise ValueError(
            f"{path} has format version {saved}, and this deepml reads {known}. A newer file needs "
            "a newer deepml."
        )

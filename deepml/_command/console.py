"""What the commands share: standard error, and a quick start."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from typing import Any


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tell(f"deepml: warning: {message}")


def tell(message: str) -> None:
    """On standard error, clear of a progress bar, and without obeying what a file's name holds."""
    from tqdm import tqdm

    shown = (c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)
    tqdm.write("".join(shown), sys.stderr)


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Importing torch makes many objects for good, and searching them for garbage is slow."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def without_native_output() -> Iterator[None]:
    """ITK's reader of MHA writes straight to descriptor 2, and has no switch."""
    with (
        open(os.dup(2), "w", buffering=1, errors="backslashreplace") as kept,
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stderr(kept if sys.stderr is sys.__stderr__ else sys.stderr),
    ):
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 2)

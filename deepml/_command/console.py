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
    """Print to standard error, clear of any progress bar and with control characters escaped."""
    from tqdm import tqdm

    shown = (c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)
    tqdm.write("".join(shown), sys.stderr)


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the garbage collector, which would slow the import of torch."""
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
    """Silence file descriptor 2, to which ITK's reader of MHA writes directly."""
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

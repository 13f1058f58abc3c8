"""How the CPU loops are compiled: without the GIL, and once for all processes."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numpy.typing import NDArray

Array = NDArray[Any]

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

# A loop's machine code also holds the parts and constants of other files.
_PACKAGE = Path(__file__).parents[1]
_SOURCES = sorted([*_PACKAGE.glob("_kernels/**/*.py"), *_PACKAGE.glob("_batch/*.py")])
_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]


def part(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a helper that only compiled code calls. Without a wrapper it compiles faster."""
    return numba.njit(function, no_cpython_wrapper=True, fastmath=False, **_OPTIONS)


def bare_part(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a helper that makes and returns no array, without slow reference counting."""
    return numba.njit(function, no_cpython_wrapper=True, fastmath=False, _nrt=False, **_OPTIONS)


def loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop that Python calls. Its float sums may be reordered, so they vectorise.

    It must return no array: numba runs Python code to hand one over, and Ctrl-C there can crash.
    """
    # numba watches only the loop's own file, but names its cache after the loop.
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return numba.njit(function, cache=True, fastmath={"reassoc"}, **_OPTIONS)
    except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
        return numba.njit(function, fastmath={"reassoc"}, **_OPTIONS)

"""Which kind of kernel runs on a device."""

import os

import torch
from torch import Tensor

from deepml._batch.arguments import one_of
from deepml._batch.devices import on_host
from deepml._extras import require

# Importing numba and compiling a loop take seconds, which fewer scores than this do not win back.
_WORTH_COMPILING = 2**16
# Small batches win it back too, if there are enough of them.
_LONG_STREAM = 64 * _WORTH_COMPILING
_scores_so_far = 0


def active_kernel(device: torch.device | str = "cpu") -> str:
    """Name the kernel that counts batches on a device: "numba", "triton" or "portable".

    A batch of fewer than 65,536 scores goes to the portable kernel, which compiles nothing, until
    the process has counted four million. The environment variable `DEEPML_KERNEL` forces a kernel
    at any size, on the devices that it serves.

    >>> active_kernel("meta")
    'portable'
    """
    return choose(os.environ.get("DEEPML_KERNEL"), torch.device(device), is_large=True)


def is_worth_compiling(scores: int) -> bool:
    """Of a batch that is about to be counted, together with those before it."""
    global _scores_so_far
    _scores_so_far += scores
    return scores >= _WORTH_COMPILING or _scores_so_far >= _LONG_STREAM


def suits_numba(scores: Tensor) -> bool:
    """For sums of floats, whose last digits must not depend on what ran before."""
    forced, is_large = os.environ.get("DEEPML_KERNEL"), scores.numel() >= _WORTH_COMPILING
    return on_host(scores) and choose(forced, scores.device, is_large) == "numba"


def choose(forced: str | None, device: torch.device, is_large: bool) -> str:
    if forced:
        one_of("DEEPML_KERNEL", forced, ("portable", "numba", "triton"))
        require("torch" if forced == "portable" else forced, f"DEEPML_KERNEL={forced}")
    if forced == "triton":
        interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        if device.type == "cuda" or interpreted:
            return "triton"
    if device.type != "cpu" or forced == "portable" or not (is_large or forced == "numba"):
        return "portable"
    try:
        import numba  # noqa: F401
    except ImportError:
        return "portable"
    return "numba"

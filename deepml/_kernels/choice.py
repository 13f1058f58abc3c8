"""Which kind of kernel runs on a device."""

import functools
import os
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from deepml._batch.arguments import one_of
from deepml._batch.devices import on_host
from deepml._extras import require

# Importing numba and compiling a loop take seconds, which fewer scores than this do not win back.
WORTH_COMPILING = 2**16
# Small batches win it back too, if there are enough of them.
_LONG_STREAM = 64 * WORTH_COMPILING
_scores_so_far = 0
# The version that torch 2.8 ships. Earlier ones cannot compile our kernels.
_OLDEST_TRITON = "3.4"
_OLDEST_GPU = 7, 0  # Volta, as for torch's own use of Triton.

# Returns DEEPML_KERNEL as it is stored. `os.environ.get` would take a tenth of a small update.
_environment: Any = os.environ
forced_kernel = functools.partial(_environment._data.get, _environment.encodekey("DEEPML_KERNEL"))


def active_kernel(device: torch.device | str = "cpu") -> str:
    """Name the kernel that counts batches on a device: "numba", "triton" or "portable".

    On a CPU, a batch of fewer than 65,536 scores goes to the portable kernel, which compiles
    nothing, until the process has counted four million. The environment variable `DEEPML_KERNEL`
    forces a kernel at any size, on the devices that it serves.

    >>> active_kernel("meta")
    'portable'
    """
    return choose(forced_kernel(), torch.device(device), is_large=True)


def is_long_stream(scores: int) -> bool:
    """Add a small batch's scores to the total, and tell whether compiling now pays off."""
    global _scores_so_far
    _scores_so_far += scores
    return _scores_so_far >= _LONG_STREAM


def suits_numba(scores: Tensor) -> bool:
    """Tell whether to sum floats with numba. Earlier batches play no part, so digits repeat."""
    forced, is_large = forced_kernel(), scores.numel() >= WORTH_COMPILING
    return on_host(scores) and choose(forced, scores.device, is_large) == "numba"


def choose(forced: str | bytes | None, device: torch.device, is_large: bool) -> str:
    if forced := os.fsdecode(forced or ""):
        one_of("DEEPML_KERNEL", forced, ("portable", "numba", "triton"))
        require("torch" if forced == "portable" else forced, f"DEEPML_KERNEL={forced}")
    is_interpreted = forced == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if forced == "portable" or device.type not in ("cpu", "cuda"):
        return "portable"
    is_gpu = device.type == "cuda" and torch.cuda.is_available()
    if is_gpu and torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return "portable"
    if device.type == "cuda" or is_interpreted:
        return _if_usable("triton")
    return _if_usable("numba") if is_large or forced == "numba" else "portable"


cached_choice = functools.cache(choose)


def _if_usable(kernel: str) -> str:
    try:
        package = require(kernel, "This kernel")
    except ImportError:
        return "portable"
    if kernel == "numba":
        return "portable" if package.config.DISABLE_JIT else kernel
    return "portable" if TorchVersion(package.__version__) < _OLDEST_TRITON else kernel

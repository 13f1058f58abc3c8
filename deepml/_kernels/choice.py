"""Which kind of kernel runs on a device."""

import os

import torch

from deepml._batch.arguments import one_of
from deepml._extras import require


def active_kernel(device: torch.device | str = "cpu") -> str:
    """Name the kernel that counts batches on a device: "numba", "triton" or "portable".

    The environment variable `DEEPML_KERNEL` forces one of them on the devices that it serves.

    >>> active_kernel("meta")
    'portable'
    """
    return choose(os.environ.get("DEEPML_KERNEL"), torch.device(device))


def choose(forced: str | None, device: torch.device) -> str:
    if forced:
        one_of("DEEPML_KERNEL", forced, ("portable", "numba", "triton"))
        require("torch" if forced == "portable" else forced, f"DEEPML_KERNEL={forced}")
    if forced == "triton":
        interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        if device.type == "cuda" or interpreted:
            return "triton"
    if device.type != "cpu" or forced == "portable":
        return "portable"
    try:
        import numba  # noqa: F401
    except ImportError:
        return "portable"
    return "numba"

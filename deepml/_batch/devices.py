"""What differs between a CPU and an accelerator."""

import contextlib
from typing import Any

import torch
from torch import Tensor

# The bytes of one temporary tensor. Each piece of a batch costs launches, so pieces are large.
SCRATCH_ON_A_DEVICE = 2**27


def on_host(tensor: Tensor) -> bool:
    """Tell whether a tensor's values can be read without waiting for a device."""
    return tensor.is_cpu


def is_capturing() -> bool:
    """Tell whether a CUDA graph is recording this thread's launches."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def wide_float(device: torch.device) -> torch.dtype:
    """Return the dtype in which scores are computed: float64, but for MPS, which lacks it."""
    return torch.float32 if device.type == "mps" else torch.float64


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.dtype == torch.float64:
        tensor = tensor.to(wide_float(device))
    if tensor.device != device and is_capturing():
        raise RuntimeError(
            f"A CUDA graph cannot replay this copy from {tensor.device} to {device}. Move the "
            "metric and all of the batch to the GPU before the capture."
        )
    # Only CUDA keeps a temporary alive until an asynchronous copy has read it.
    return tensor.to(device, non_blocking=device.type == "cuda")


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if not torch.amp.is_autocast_available(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)

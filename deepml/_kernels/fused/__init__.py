"""What the fused GPU kernels share: one launcher for each input signature, checked on first use.

Triton is imported only when a launcher is made.
"""

import contextlib
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from deepml._batch.devices import is_capturing
from deepml._batch.options import Settings
from deepml._batch.tensors import Batch
from deepml._batch.upsampled import UpsampledBatch
from deepml._kernels import decode
from deepml._kernels.choice import cached_choice, forced_kernel
from deepml._warnings import warn

# Adds one batch to the tensors that it is called with.
Launch = Callable[..., None]

_FLOATS = torch.float32, torch.float16, torch.bfloat16
_MOST_LAUNCHERS = 1024


class Launcher(Protocol):
    """Runs a kernel on inputs of one signature. It holds no tensor, so dropping it is safe."""

    # The kernel with its constants and dtypes. Triton may compile a few variants of that.
    name: str

    def compile(self, batch: Any) -> Hashable:
        """Compile for inputs like these, and return the id of that variant."""

    def __call__(self, preds: Tensor, target: Tensor, *out: Any) -> None: ...

    def trial(self, batch: Any) -> list[Tensor]:
        """Return the kernel's result for this batch alone."""

    def agrees(self, batch: Any, result: list[Tensor]) -> bool:
        """Tell whether the portable kernel gives that result too."""


# None stands for inputs that are left to the portable kernel.
_launchers: dict[Hashable, Launcher | None] = {}
_passed: set[Hashable] = set()
_failed: set[str] = set()


def is_chosen(device: torch.device) -> bool:
    return cached_choice(forced_kernel(), device, False) == "triton"


def launch_for(
    make: Callable[..., Launcher | None], batch: Batch | UpsampledBatch, *options: Hashable
) -> Launch | None:
    """Return the launch of `make(batch, *options)` for this batch, or None if it has none."""
    plan, preds, target, *resizing = batch
    pointers = preds.data_ptr(), target.data_ptr()
    if 0 in pointers:  # An empty tensor, or a subclass that wraps another.
        return None
    # A compiled kernel assumes the divisible sizes and the alignment that it first saw.
    signature = (
        *(make, plan, preds.device, *options, *resizing),
        *(preds.shape, preds.stride(), preds.dtype, target.shape, target.stride(), target.dtype),
        *(pointers[0] % 16 == 0, pointers[1] % 16 == 0),
    )
    if (launcher := _launchers.get(signature)) is None and signature not in _launchers:
        if is_capturing():
            launcher = _for_a_capture(signature, batch)
        else:
            if len(_launchers) >= _MOST_LAUNCHERS:
                _launchers.pop(next(iter(_launchers)), None)
            launcher = _launchers[signature] = _new_launcher(make, batch, options)
    return launcher and partial(launcher, preds, target)


def _for_a_capture(signature: tuple[Any, ...], batch: Batch | UpsampledBatch) -> Launcher | None:
    """Find a launcher that assumes less alignment: a capture may copy its warm-up's inputs."""
    *rest, preds, target = signature
    for aligned in ((preds, False), (False, target), (False, False)):
        if (*rest, *aligned) in _launchers:
            return _launchers[(*rest, *aligned)]
    if 0 in batch.plan.preds_shape:
        return None
    raise RuntimeError(
        "A CUDA graph cannot capture the first update on inputs of these shapes, strides and "
        "dtypes, which compiles and checks a kernel. Run one such batch before the capture, and "
        "then call reset()."
    )


def _new_launcher(
    make: Callable[..., Launcher | None], batch: Batch | UpsampledBatch, options: tuple[Any, ...]
) -> Launcher | None:
    dtypes = batch.raw_preds.dtype, batch.raw_target.dtype
    is_supported = all(dtype in _FLOATS or not dtype.is_floating_point for dtype in dtypes)
    if 0 in batch.plan.preds_shape or not is_supported:
        return None
    launcher = make(batch, *options)
    if launcher is None or launcher.name in _failed:
        return None
    device = batch.raw_preds.device
    try:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            if (variant := launcher.compile(batch)) in _passed:
                return launcher
        result = launcher.trial(batch)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's errors have no common class.
        return _give_up(launcher, f"failed with {type(error).__name__}: {str(error)[-300:]}")
    if not launcher.agrees(batch, result):
        return _give_up(launcher, "gave another result than the portable one on its first batch")
    _passed.add(variant)
    return launcher


def _give_up(launcher: Launcher, reason: str) -> Any:
    _failed.add(launcher.name)
    warn(
        f"Such batches are counted by the slower portable kernel, because the fused one {reason}. "
        f"Please report that with the output of `deepml check`. The kernel is {launcher.name}."
    )


def place_constants(settings: Settings, device: torch.device) -> None:
    """Copy a threshold for each label to a GPU now. A graph's warm-up must not be the first."""
    if device.type == "cuda" and len(settings.thresholds) > 1:
        for dtype in (torch.float32, torch.float64):
            decode.cuts(settings, dtype, device)

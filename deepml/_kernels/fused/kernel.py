"""A Triton kernel with its grid and its fixed arguments, so that a launch has little to do."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from deepml._kernels.fused.tiles import WARPS, Tile


class Kernel:
    """A kernel with all arguments bound but its leading pointers, which come with each launch."""

    def __init__(
        self, function: Any, grid: tuple[int, int], arguments: tuple[Any, ...], **constants: Any
    ) -> None:
        assert list(constants) == function.arg_names[-len(constants) :]
        self._function, self._grid = function, (*grid, 1)
        self._is_compiled = isinstance(function, triton.JITFunction)  # Or else interpreted.
        values = map(_as_constant, constants.values()) if self._is_compiled else constants.values()
        self._fixed = *arguments, *values
        self.name = f"{function.__name__}{constants}"

    def compile(self, device: torch.device, *pointers: Any) -> Hashable:
        """Compile for pointers like these, or these dtypes, and return the variant's id."""
        if not self._is_compiled:
            self._run: Callable[..., None] = np.errstate(all="ignore")(self._function[self._grid])
            return self.name, *(getattr(pointer, "dtype", pointer) for pointer in pointers)
        # Fused multiply-adds could round two equal classes' resized scores apart.
        compiled = self._function.warmup(
            *pointers, *self._fixed, grid=self._grid, num_warps=WARPS, enable_fp_fusion=False
        )
        self._run = compiled[self._grid]
        if torch.cuda.device_count() > 1:
            self._run = _on_device(self._run, device.index)
        return compiled.hash

    def __call__(self, *pointers: Any) -> None:
        self._run(*pointers, *self._fixed)


def _as_constant(value: Any) -> Any:
    """Wrap a `Tile`'s fields as constants, since Triton does not infer that they are."""
    return Tile(*map(tl.constexpr, vars(value).values())) if isinstance(value, Tile) else value


def _on_device(run: Callable[..., None], index: int) -> Callable[..., None]:
    """Wrap a launch to select its device, since Triton launches on the current one."""

    def launch(*arguments: Any) -> None:
        if torch.cuda.current_device() == index:
            return run(*arguments)
        with torch.cuda.device(index):
            run(*arguments)

    return launch

"""The images of a batch: their size in voxels, and a voxel's size along each axis."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from deepml._batch.arguments import as_list
from deepml._batch.shapes import Plan, Shape

Spacing = float | Sequence[float] | Tensor


def image_size(plan: Plan, preds: Shape, target: Shape, name: str) -> Shape:
    """From the shapes as they were given. In (N, 1, H, W), the 1 is a channel and not a depth."""
    longer = tuple(preds if len(preds) >= len(target) else target)
    has_channels = plan.preds_shape[1] > 1 or (len(longer) > 3 and longer[1] == 1)
    size = longer[2:] if has_channels or len(preds) != len(target) else longer[1:]
    if len(size) not in (2, 3):
        raise ValueError(
            f"{name} takes 2D or 3D images, as scores (N, C, ...) or labels (N, ...); got preds of "
            f"shape {tuple(preds)} and target of shape {tuple(target)}. For a single "
            "image, add the batch dimension: mask[None]."
        )
    return size


def parse_spacing(spacing: Any) -> tuple[float, ...]:
    """One number for all axes, or one for each."""
    steps = as_list(spacing)
    if not all(isinstance(step, int | float) and 0 < step < math.inf for step in steps):
        raise ValueError(f"spacing must hold a positive, finite size for each axis, got {steps}.")
    if len(steps) not in (1, 2, 3):
        raise ValueError(f"spacing must hold one number for each of 2 or 3 axes, got {steps}.")
    return tuple(map(float, steps))


def for_axes(spacing: tuple[float, ...], size: Shape) -> tuple[float, ...]:
    if len(spacing) not in (1, len(size)):
        hint = (
            " For one volume, add the batch axis: preds[None]. If dimension 1 is spatial, add a "
            "channel: preds[:, None]."
        )
        raise ValueError(
            f"spacing has {len(spacing)} numbers, but the images have the {len(size)} axes {size}. "
            f"Give one for each axis, in the array's order.{hint if len(size) == 2 else ''}"
        )
    return spacing * (len(size) // len(spacing))

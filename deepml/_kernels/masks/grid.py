"""Where an image's voxels lie among the words of a mask."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deepml._kernels.jit import Array

# A step of up to this many voxels off the image lands in an empty margin, not in another row.
MARGIN = 10


class Grid(NamedTuple):
    """An image's axes in the order of its memory, called z, y and x. A row runs along x.

    Voxel (z, y, x) is bit `x % 64` of word `z * plane + y * row + x // 64`.

    A 2D image is taken as (z, 1, x) and as its own neighbour along y. Its shapes are thus prisms of
    height 1, whose areas are the outlines' lengths, and one set of kernels serves 2D and 3D.
    """

    axes: tuple[int, ...]  # The image's own numbers for them.
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    row: int
    plane: int
    y_step: int  # In words, as `row` and `plane` are.

    @classmethod
    def of(cls, image: Array, spacing: Sequence[float]) -> "Grid":
        axes = sorted(range(image.ndim), key=lambda a: (image.shape[a] > 1, -abs(image.strides[a])))
        shape, steps = [image.shape[a] for a in axes], [float(spacing[a]) for a in axes]
        # Voxels have one more corner than their number.
        row = -(-(shape[-1] + 1 + MARGIN) // 64)
        if image.ndim == 2:
            return cls(tuple(axes), (shape[0], 1, shape[1]), (steps[0], 1.0, steps[1]), row, row, 0)
        return cls(tuple(axes), tuple(shape), tuple(steps), row, (shape[1] + 1 + MARGIN) * row, row)

    @property
    def diagonal(self) -> float:
        sides = [size * step for size, step in zip(self.shape, self.spacing, strict=True)]
        return math.hypot(*sorted(sides if self.y_step else sides[::2]))

    def flattened(self, image: Array) -> Array:
        """The voxels in this grid's order. It is a view if they lie so already."""
        return np.ascontiguousarray(image.transpose(self.axes)).reshape(-1)

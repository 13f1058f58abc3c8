"""Grows a mask by the 18-neighbourhood: the voxels that share a face or an edge."""

import numpy as np

from deepml._kernels.masks.grid import Grid
from deepml._kernels.masks.mask import Mask, nonzero, union
from deepml._kernels.masks.words import ALL, LAST, ONE


def dilate(mask: Mask, grid: Grid, times: int) -> Mask:
    """In 2D, that is the 8 pixels around a pixel."""
    y, z = grid.y_step, grid.plane
    for _ in range(min(times, sum(grid.shape))):
        at, bits = mask
        wide = union(
            Mask(at, bits | bits << ONE | bits >> ONE),
            nonzero(at + 1, bits >> LAST),
            nonzero(at - 1, bits << LAST),
        )
        # A neighbour differs along at most two axes, so one across both y and z keeps its x.
        beside = (wide.moved(step) for step in {0, y, -y, z, -z})
        diagonal = (mask.moved(step) for step in ({z + y, z - y, y - z, -y - z} if y else ()))
        mask = _inside(union(*beside, *diagonal), grid)
    return mask


def _inside(mask: Mask, grid: Grid) -> Mask:
    depth, height, width = grid.shape
    z, within = np.divmod(mask.at, grid.plane)
    y, x_word = np.divmod(within, grid.row)
    voxels = (width - 64 * np.arange(grid.row)).clip(0, 64)
    of_word = np.array([int(ALL) >> (64 - count) for count in voxels.tolist()], np.uint64)
    return nonzero(mask.at, mask.bits * ((z >= 0) & (z < depth) & (y < height)) & of_word[x_word])

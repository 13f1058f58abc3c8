"""How a batch in any memory layout is cut into the tiles that a GPU's programs read.

Its entries form a grid of (groups, slabs, lines, columns). A program stays within one group, such
as an image that is counted on its own. A tile is a block of `positions` entries from some lines, by
`lanes` classes that are read side by side. Planes of pixels take one lane, and a row of a
vocabulary takes a thousand.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from deepml._batch.tensors import Batch
from deepml._batch.upsampled import UpsampledBatch

WARPS = 4
THREADS = 32 * WARPS
# These follow from the sizes of loads, and have yet to be tuned on a GPU.
TILE_SCORES = 1024
UNROLL = 4
PROGRAMS_A_MULTIPROCESSOR = 32
# With fewer entries than this, large tiles would leave most multiprocessors idle.
_MANY_ENTRIES = 2**17


class _Axis(NamedTuple):
    size: int
    score_stride: int = 0
    target_stride: int = 0


class Grid(NamedTuple):
    """Strides are for (group, slab, line, column, channel)."""

    groups: int
    slabs: int
    lines: int
    columns: int
    score_strides: tuple[int, ...]
    target_strides: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tile:
    positions: int
    columns: int  # Its lines are `positions // columns`.
    lanes: int
    unroll: int  # The loads of a thread that are under way at once.


def grid_of(
    batch: Batch | UpsampledBatch,
    group: Literal["sample", "channel"] | None,
    merges_channels: bool = False,
) -> Grid | None:
    """Return the batch's grid, or None if its strides need more than four axes.

    `merges_channels` makes a multilabel task's labels further entries.
    """
    plan, preds, target = batch[:3]
    (sample, channel, *pixels), of_target = (
        _axes(tensor, shape[1])
        for tensor, shape in ((preds, plan.preds_shape), (target, plan.target_shape))
    )
    if isinstance(batch, UpsampledBatch):
        spatial = map(_Axis, target.shape[2:], preds.stride()[2:], target.stride()[2:])
        outer, *inner = _Axis(*sample, of_target[0][1]), *spatial
        return _grid(outer, inner, _Axis(*channel, of_target[1][1]))
    if plan.one_hot:  # Its labels have been flattened.
        of_target = _axes(target.view(len(target), *(size for size, _ in pixels)), 1)
    pairs = zip((sample, channel, *pixels), of_target, strict=True)
    samples, channels, *axes = (_Axis(*own, stride) for own, (_, stride) in pairs)
    if group != "sample":
        axes.append(samples)
    if merges_channels:
        axes.append(channels)
    axes = _merged(axes)
    outer = {"sample": samples, "channel": channels, None: _Axis(1)}[group]
    if group is None and len(axes) > 3:
        outer = axes.pop(0)
    return _grid(outer, axes, channels) if len(axes) <= 3 else None


def _axes(tensor: Tensor, channels: int) -> list[tuple[int, int]]:
    """Return the size and stride of the samples, the channels, and each further axis above 1."""
    sample, *rest = zip(tensor.shape, tensor.stride(), strict=True)
    channel = rest.pop(0) if channels > 1 else (1, 0)
    return [sample, channel, *(axis for axis in rest if axis[0] > 1)]


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Order the axes as the scores lie in memory, and join those that continue each other."""
    merged: list[_Axis] = []
    for axis in sorted((a for a in axes if a.size > 1), key=lambda a: -a.score_stride):
        if merged and merged[-1][1:] == tuple(axis.size * stride for stride in axis[1:]):
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged


def _grid(outer: _Axis, inner: list[_Axis], channels: _Axis) -> Grid:
    axes = [outer, *[_Axis(1)] * (3 - len(inner)), *inner, channels]
    # A stride that is never used should not cause another compilation.
    sizes, *strides = zip(*(axis if axis.size > 1 else _Axis(1) for axis in axes), strict=True)
    return Grid(*sizes[:4], *strides)


def for_classes(grid: Grid, classes: int) -> Tile:
    """Return the tile for entries that each have scores of so many classes, or one label."""
    if classes > 4 and grid.score_strides[4] == 1:
        lanes = min(TILE_SCORES, max(8, power_of_2(classes) // 4))
    else:
        lanes = 32 if classes > 256 and math.prod(grid[:4]) < _MANY_ENTRIES else 1
    return _tile(grid, lanes, min(UNROLL, math.ceil(classes / lanes)))


def for_channels(grid: Grid, channels: int) -> Tile:
    """Return the tile for a binary or multilabel task. Eight float32 fill a sector of memory."""
    return _tile(grid, min(8, power_of_2(channels)) if grid.score_strides[4] == 1 else 1, 1)


def narrowed(grid: Grid, tile: Tile, positions: int) -> Tile:
    """Return the tile with at most so many positions, for work that needs more registers."""
    return _shaped(grid, min(tile.positions, positions), tile.lanes, tile.unroll)


def _tile(grid: Grid, lanes: int, unroll: int) -> Tile:
    is_small = lanes == 1 and math.prod(grid[:4]) < _MANY_ENTRIES
    return _shaped(grid, THREADS if is_small else max(1, TILE_SCORES // lanes), lanes, unroll)


def _shaped(grid: Grid, positions: int, lanes: int, unroll: int) -> Tile:
    """Pick the tile width that wastes least, from only a few, since each one is compiled."""
    widths = (width for width in (positions, 128, 16, 1) if width <= positions)
    tiles = [Tile(positions, width, lanes, unroll) for width in widths]
    fewest = min(_tiles_a_group(grid, tile) for tile in tiles)
    # Wide tiles read memory best, so they may waste a quarter.
    return next(tile for tile in tiles if _tiles_a_group(grid, tile) <= 1.25 * fewest)


def _tiles_a_group(grid: Grid, tile: Tile) -> int:
    across = math.ceil(grid.columns / tile.columns)
    return grid.slabs * math.ceil(grid.lines * tile.columns / tile.positions) * across


def programs(grid: Grid, tile: Tile, device: torch.device, groups: int, most: int = 2**15) -> int:
    """Return how many programs share each of `groups`. Each takes several tiles in turn."""
    is_gpu = device.type == "cuda"
    multiprocessors = (
        torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1
    )
    most = min(most, PROGRAMS_A_MULTIPROCESSOR * multiprocessors)
    return min(_tiles_a_group(grid, tile), max(1, most // groups))


def power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()

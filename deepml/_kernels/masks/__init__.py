"""Masks as sparse sets of bits, so that work on a class costs by its size and not the image's."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from deepml._kernels import jit
from deepml._kernels.jit import Array

# What compiled code does with a word of 64 bits. Each is a few instructions that numba lacks.


# numba turns a mix of signed and unsigned integers into floats, so constants need the type too.
NONE, ONE, LAST, ALL = np.uint64(0), np.uint64(1), np.uint64(63), ~np.uint64(0)


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """Return the index of the lowest bit that is set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.uint64), emit


@intrinsic
def highest_bit(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(ir.IntType(64)(63), builder.ctlz(args[0], ir.IntType(1)(0)))

    return types.int64(types.uint64), emit


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), emit


@intrinsic
def equal_bits(_: Any, values: Any, start: Any, value: Any) -> Any:
    """Return a word whose bit i is `values[start + i] == value`. All 64 values must exist."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, first, wanted = args
        vector = ir.VectorType(wanted.type, 64)
        data = context.make_array(values)(context, builder, array).data
        loaded = builder.load(
            builder.bitcast(builder.gep(data, [first]), vector.as_pointer()), align=1
        )
        single = builder.insert_element(vector(None), wanted, ir.IntType(32)(0))
        repeated = builder.shuffle_vector(single, single, ir.VectorType(ir.IntType(32), 64)(None))
        return builder.bitcast(builder.icmp_unsigned("==", loaded, repeated), ir.IntType(64))

    return types.uint64(values, types.int64, values.dtype), emit


# Where an image's voxels lie among the words of a mask.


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
        """Flatten an image in this grid's order, without a copy if it lies so already."""
        return np.ascontiguousarray(image.transpose(self.axes)).reshape(-1)


# A set of voxels, and the set operations that we need.


class Mask(NamedTuple):
    """The words of a `Grid` that hold any of the set's voxels."""

    at: Array  # int64, ascending
    bits: Array  # uint64, none of them 0

    @property
    def empty(self) -> bool:
        return not len(self.at)

    @property
    def size(self) -> int:
        return _count(self.bits)

    def equals(self, other: "Mask") -> bool:
        return all(map(np.array_equal, self, other))

    def moved(self, words: int) -> "Mask":
        return Mask(self.at + words, self.bits)

    def without(self, other: "Mask") -> "Mask":
        if self.empty or other.empty:
            return self
        places = other.at.searchsorted(self.at).clip(max=len(other.at) - 1)
        shared = other.at[places] == self.at
        return nonzero(self.at, np.where(shared, self.bits & ~other.bits[places], self.bits))


EMPTY = Mask(np.empty(0, np.int64), np.empty(0, np.uint64))


def nonzero(at: Array, bits: Array) -> Mask:
    kept = bits != 0
    return Mask(at[kept], bits[kept])


def merged(at: Array, bits: Array) -> Mask:
    """Make a mask from words that come in any order and may repeat."""
    order = at.argsort(kind="stable")  # This sort is quick on ascending stretches.
    at = at[order]
    (starts,) = np.diff(at, prepend=at[:1] - 1).nonzero()
    return Mask(at[starts], np.bitwise_or.reduceat(bits[order], starts))


def union(*masks: Mask) -> Mask:
    return merged(*map(np.concatenate, zip(EMPTY, *masks, strict=True)))


@jit.loop
def _count(bits: Array) -> int:
    total = 0
    for word in bits:
        total += count_bits(word)
    return total

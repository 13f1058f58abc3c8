"""A set of voxels, and the set operations that we need."""

from typing import NamedTuple

import numpy as np

from deepml._kernels import jit
from deepml._kernels.jit import Array
from deepml._kernels.masks.words import count_bits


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
    """The mask of words that come in any order and may repeat."""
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

"""The tally: the flat int64 vector that kernels fill and metrics store.

It starts with four flags, which count bad targets, bad predictions, NaN scores, and scores outside
[0, 1]. The cells of one `Form` follow. This is a stored format.

Only the whole stream tells whether scores are probabilities or logits. So what depends on that is
kept under both interpretations, 0 and 1, and `as_interpreted` picks one at the end.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deepml._batch.devices import on_host

BAD_TARGETS, BAD_PREDS, NAN_SCORES, OUTSIDE_UNIT = range(4)
FLAGS = 4

# A score beyond these is no probability. The slack forgives a softmax that rounds past 1.
UNIT_LOW, UNIT_HIGH = -0.001, 1.001
# Soft targets have the same slack, as float32 rounds it, so that all kernels draw one line.
TARGET_LOW, TARGET_HIGH = float(np.float32(UNIT_LOW)), float(np.float32(UNIT_HIGH))

# The codes of entries that are no class.
VOID, BAD, NAN = -1, -2, -3

MAX_MATRIX_CLASSES = 256
_SHORT = 256

# An image that had a NaN score has this much taken off its first cell, also in sums of images.
NAN_MARK = 2**44

Layout = Literal["matrix", "margins", "totals", "binary"]

# Whether the stream holds logits. It stays a tensor where reading it would make the host wait.
IsLogits = bool | Tensor


def as_interpreted(logits: IsLogits, as_probabilities: Tensor, as_logits: Tensor) -> Tensor:
    if isinstance(logits, Tensor):
        return torch.where(logits, as_logits, as_probabilities)
    return as_logits if logits else as_probabilities


def unmarked(cells: Tensor) -> Tensor:
    return cells % NAN_MARK


def read_flags(tally: Tensor) -> list[int]:
    """Return a list that starts with the flags. A short tally is faster to list than to slice."""
    return (tally if tally.numel() <= _SHORT else tally[:FLAGS]).tolist()


class Form(NamedTuple):
    """The layout of a tally's cells.

    matrix:  (target, predicted); one more column holds predictions of a void label
    margins: (hits | predicted | targets, class)
    totals:  (interpretation, wrong | right)
    binary:  (interpretation, channel, target 0 | 1, predicted 0 | 1 | void)

    Methods take cells, without the flags, in the last dimension.
    """

    layout: Layout
    classes: int

    @property
    def size(self) -> int:
        if self.layout == "matrix":
            return self.classes * (self.classes + 1)
        if self.layout == "totals":
            return 4
        return self.classes * (3 if self.layout == "margins" else 12)

    @property
    def of_one_image(self) -> "Form":
        return Form("margins", self.classes) if self.layout == "matrix" else self

    def matrix(self, cells: Tensor, logits: IsLogits) -> Tensor:
        """Return the confusion matrix (..., C, C + 1), or (..., channels, 2, 3) if binary."""
        if self.layout == "matrix":
            return cells.unflatten(-1, (self.classes, self.classes + 1))
        return as_interpreted(logits, *cells.unflatten(-1, (2, self.classes, 2, 3)).unbind(-4))

    def margins(self, cells: Tensor, logits: IsLogits) -> tuple[Tensor, ...]:
        """Return hits, predictions and targets: each (..., C), or (..., channels, 2) if binary."""
        if self.layout == "margins":
            return cells.unflatten(-1, (3, self.classes)).unbind(-2)
        matrix = self.matrix(cells, logits)
        return matrix.diagonal(dim1=-2, dim2=-1), matrix.sum(-2)[..., :-1], matrix.sum(-1)

    def correct_and_total(self, cells: Tensor, logits: IsLogits) -> tuple[Tensor, Tensor]:
        if self.layout == "totals":
            wrong, right = as_interpreted(logits, cells[..., :2], cells[..., 2:]).unbind(-1)
            return right, wrong + right
        if self.layout == "matrix":
            return cells[..., :: self.classes + 2].sum(-1), cells.sum(-1)
        hits, _, targets = self.margins(cells, logits)
        dims = (-2, -1) if self.layout == "binary" else -1
        return hits.sum(dims), targets.sum(dims)

    def to_totals(self, tally: Tensor) -> Tensor:
        """Convert a tally of this form, with its flags, to the form `totals`."""
        return linear(_as_totals, tally, self)


def zeros(form: Form, rows: tuple[int, ...], device: torch.device) -> Tensor:
    """Return an empty tally, or rows of them."""
    return torch.zeros(*rows, FLAGS + form.size, dtype=torch.int64, device=device)


def _as_totals(tally: Tensor, form: Form) -> Tensor:
    cells = []
    for logits in (False, True) if form.layout == "binary" else (False,):
        right, total = form.correct_and_total(tally[..., FLAGS:], logits)
        cells += [total - right, right]
    return torch.cat([tally[..., :FLAGS], torch.stack([*cells[:2], *cells[-2:]], -1)], -1)


def linear(function: Callable[..., Tensor], cells: Tensor, *options: Hashable) -> Tensor:
    """Call a linear `function(cells, *options)` from (rows, cells) to (..., rows, values).

    On one short tally, a CPU spends its time on calls. So the function becomes one product.
    """
    if cells.ndim > 1 or cells.numel() > _SHORT or not on_host(cells) or cells.dtype != torch.int64:
        return function(cells, *options)
    return torch.from_numpy(_matrix_of(function, cells.numel(), *options) @ cells.numpy())


@functools.lru_cache(maxsize=64)
def _matrix_of(function: Callable[..., Tensor], size: int, *options: Hashable) -> NDArray[Any]:
    columns = function(torch.eye(size, dtype=torch.int64, device="cpu"), *options)
    return columns.mT.contiguous().numpy()


TOTALS = Form("totals", 0)

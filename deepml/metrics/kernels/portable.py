"""The counting kernel in torch operations, for any device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from deepml.metrics.inputs import Batch
from deepml.metrics.kernels import decode
from deepml.metrics.tally import FLAGS, VOID, Form

# A CPU works through a batch in pieces that stay in its cache.
_PIECE_SCORES = 2**20
_PIECE_ENTRIES = 2**17


def count(batch: Batch) -> Tensor:
    plan = batch.plan
    per_image = plan.settings.per_image
    rows = plan.preds_shape[0] if per_image else 1
    tally = batch.raw_preds.new_zeros(rows, FLAGS + plan.form.size, dtype=torch.int64)
    for samples, piece in _pieces(batch):
        target = decode.targets(piece.target, plan)
        predicted = decode.predictions(piece, target)
        flags = decode.flags(piece, target, predicted[0])
        if plan.binary:
            cells = binary_cells(target, predicted, per_image)
        else:
            cells = class_cells(target, predicted[0], plan.form, per_image)
        flags = flags if per_image else flags.sum(0, keepdim=True)
        tally[samples if per_image else slice(None)] += torch.cat([flags, cells], 1)
    return tally if per_image else tally[0]


def _pieces(batch: Batch) -> Iterator[tuple[slice, Batch]]:
    if not decode.on_host(batch.raw_preds):
        yield slice(None), batch
        return
    preds, target = batch.preds, batch.target
    samples, channels, pixels = preds.shape
    room = max(1, min(_PIECE_SCORES // channels, _PIECE_ENTRIES // target.shape[1]))
    width = -(-pixels // -(-pixels // room))
    height = room // width
    for first in range(0, samples, height):
        for left in range(0, pixels, width):
            at = slice(first, first + height), slice(None), slice(left, left + width)
            plan = batch.plan._replace(preds_shape=preds[at].shape, target_shape=target[at].shape)
            yield at[0], Batch(plan, preds[at], target[at])


def binary_cells(target: Tensor, predicted: Tensor, per_image: bool) -> Tensor:
    """(N or 1, cells) from (N, L, P) target codes and (2, N, L, P) predicted codes."""
    if not per_image:
        target, predicted = target.transpose(0, 1), predicted.transpose(1, 2)
        target, predicted = target.flatten(1)[None], predicted.flatten(2)[:, None]
    columns = [predicted == code for code in (0, 1, VOID)]
    rows = [target == code for code in (0, 1)]
    cells = [decode.count_true(row & column) for row in rows for column in columns]
    return torch.stack(cells, -1).transpose(0, 1).flatten(1)


def class_cells(target: Tensor, predicted: Tensor, form: Form, per_image: bool) -> Tensor:
    """(N or 1, cells) from (N, 1, P) codes."""
    rows = len(target) if per_image else 1
    target, predicted = target.reshape(rows, -1), predicted.reshape(rows, -1)
    counted = (target >= 0) & (predicted >= VOID)
    if form.layout == "totals":
        right = decode.count_true(counted & (predicted == target))
        return torch.stack([decode.count_true(counted) - right, right] * 2, 1)
    if form.layout == "margins":
        return margins(target.where(counted, VOID), predicted.where(counted, VOID), form.classes)
    column = predicted.where(predicted >= 0, form.classes)
    return _by_row(column.add_(target, alpha=form.classes + 1), counted, form.size)


def margins(target: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Hits, predictions and targets of each class, by row. Negative codes count nowhere."""
    is_target = target >= 0
    parts = [
        _by_row(target, is_target & (predicted == target), classes),
        _by_row(predicted, predicted >= 0, classes),
        _by_row(target, is_target, classes),
    ]
    return torch.cat(parts, 1)


def _by_row(cells: Tensor, counted: Tensor, size: int) -> Tensor:
    rows = len(cells)
    if rows > 1:
        cells = cells + torch.arange(0, rows * size, size, device=cells.device)[:, None]
    return decode.histogram(cells.where(counted, rows * size), rows * size).view(rows, size)

"""The counting kernel in torch operations, for any device.

It takes one histogram of each entry's (target code, predicted code). The faults are codes too, so
the flags and the cells are both read off that small table.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from deepml._batch.devices import on_host
from deepml._batch.tally import BAD, NAN, VOID
from deepml._batch.tensors import Batch
from deepml._kernels import decode

# A CPU works through a batch in pieces that stay in its cache.
_PIECE_SCORES = 2**20
_PIECE_ENTRIES = 2**18
# An argmax is fastest on whole images, and needs no copy of them.
_WHOLE_IMAGE = 2**21


def count(batch: Batch) -> Tensor:
    count_piece = _count_binary if batch.plan.binary else _count_classes
    strips = (_total(map(count_piece, pieces)) for _, pieces in batch.strips(_room(batch)))
    return torch.cat(list(strips)) if batch.plan.settings.per_image else _total(strips)[0]


def _total(tallies: Iterator[Tensor]) -> Tensor:
    return functools.reduce(Tensor.add_, tallies)


def _room(batch: Batch) -> int:
    """The pixels of one piece."""
    plan = batch.plan
    samples, channels, pixels = plan.preds_shape
    if not on_host(batch.raw_preds):
        return samples * pixels
    room = max(1, min(_PIECE_SCORES // channels, _PIECE_ENTRIES // plan.target_shape[1]))
    if plan.binary or plan.settings.top_k > 1:
        return room
    # Each piece fills a whole table, so it should hold as many scores as that has cells.
    return max(room, plan.form.size // channels, pixels if pixels <= _WHOLE_IMAGE else 0)


def _count_classes(batch: Batch) -> Tensor:
    form, rows = batch.plan.form, batch.plan.preds_shape[0] if batch.plan.settings.per_image else 1
    target = decode.targets(batch.target, batch.plan)
    predicted = decode.predictions(batch, target).reshape(rows, -1)
    target = target.reshape(rows, -1)
    if form.layout == "matrix":
        table = _table(target, predicted, form.classes)
        valid = table[:, -BAD:]
        cells = torch.cat([valid[..., -NAN:], valid[..., VOID - NAN, None]], 2).flatten(1)
    else:
        # As a task with one target class, predicted as 1 where the prediction is right.
        table = _table(
            target.clamp(max=0), predicted.where(predicted < VOID, predicted == target), 2
        )
        if form.layout == "totals":
            cells = table[:, -BAD, -NAN:].repeat(1, 2)
        else:
            counted = (target >= 0) & (predicted >= VOID)
            cells = margins(
                target.where(counted, VOID), predicted.where(counted, VOID), form.classes
            )
    return torch.cat([_faults(table), cells.new_zeros(rows, 1), cells], 1)


def _table(target: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """(rows, target - BAD, predicted - NAN)"""
    height, width = classes - BAD, classes - NAN
    cells = torch.add(predicted, target, alpha=width).sub_(NAN + BAD * width)
    return _by_row(cells, height * width).view(-1, height, width)


def _faults(table: Tensor) -> Tensor:
    """The first three flags."""
    predicted = table[:, -BAD:].sum(1)
    return torch.stack([table[:, 0].sum(1), predicted[:, BAD - NAN], predicted[:, 0]], 1)


def _count_binary(batch: Batch) -> Tensor:
    plan = batch.plan
    samples, channels, _ = plan.preds_shape
    rows = samples if plan.settings.per_image else 1
    target = decode.targets(batch.target, plan)
    first, second = (decode.predictions(batch, target).to(torch.int8) - NAN).view(torch.uint8)
    # A byte for (target, predicted from probabilities, predicted from logits, outside the range).
    cells = second.add(first, alpha=5).add_(
        (target.to(torch.int8) - BAD).view(torch.uint8), alpha=25
    )
    cells = cells.mul_(2)
    if plan.scores:
        cells.add_(decode.outside_unit(batch.preds).view(torch.uint8))
    cells = cells.flatten(0, 1) if rows > 1 else cells.transpose(0, 1).flatten(1)
    table = _by_row(cells, 200).view(rows, channels, 4, 5, 5, 2)

    readings = torch.stack([table.sum((4, 5)), table.sum((3, 5))], 1)
    valid = readings[..., -BAD:, :]
    counts = torch.cat([valid[..., -NAN:], valid[..., VOID - NAN, None]], -1).flatten(1)
    outside = table[:, :, -BAD:, ..., 1].flatten(1).sum(1, keepdim=True)
    return torch.cat([_faults(readings[:, 0].sum(1)), outside, counts], 1)


def margins(target: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Hits, predictions and targets of each class, by row. Negative codes count nowhere."""
    hits = target.where(predicted == target, VOID)
    parts = (
        _by_row(codes.clamp(min=VOID) - VOID, classes + 1) for codes in (hits, predicted, target)
    )
    return torch.cat([part[:, 1:] for part in parts], 1)


def _by_row(cells: Tensor, size: int) -> Tensor:
    rows = len(cells)
    if rows > 1:
        cells = cells + torch.arange(0, rows * size, size, device=cells.device)[:, None]
    return decode.histogram(cells, rows * size).view(rows, size)

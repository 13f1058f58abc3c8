"""The counting kernel in torch operations, for any device.

On an accelerator each operation is a launch, so there are few: targets and predictions become
codes, faults included, and one histogram counts them. `tables` holds what the codes mean.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from deepml._batch.devices import SCRATCH_ON_A_DEVICE, on_host
from deepml._batch.shapes import Plan
from deepml._batch.tally import BAD, FLAGS, MAX_MATRIX_CLASSES, NAN, VOID
from deepml._batch.tensors import Batch
from deepml._kernels import decode
from deepml._kernels.counts import clean, tables

# A CPU works through a batch in pieces that stay in its cache.
_PIECE_SCORES = 2**20
_PIECE_ENTRIES = 2**18
# An argmax is fastest on whole images, and needs no copy of them.
_WHOLE_IMAGE = 2**21


def count(batch: Batch) -> Tensor:
    if on_host(batch.raw_preds) and (tally := clean.count(batch)) is not None:
        return tally
    strips = (_total(map(_count_piece, pieces)) for _, pieces in batch.strips(_room(batch)))
    return torch.cat(list(strips)) if batch.plan.settings.per_image else _total(strips)[0]


def _total(tallies: Iterator[Tensor]) -> Tensor:
    return functools.reduce(Tensor.add_, tallies)


def _room(batch: Batch) -> int:
    """The pixels of one piece."""
    plan = batch.plan
    _, channels, pixels = plan.preds_shape
    if not on_host(batch.raw_preds):
        return room_on_a_device(plan)
    room = max(1, min(_PIECE_SCORES // channels, _PIECE_ENTRIES // plan.target_shape[1]))
    if plan.binary or plan.settings.top_k > 1:
        return room
    # Each piece fills a whole table, so it should hold as many scores as that has cells.
    return max(room, plan.form.size // channels, pixels if pixels <= _WHOLE_IMAGE else 0)


def room_on_a_device(plan: Plan) -> int:
    """An entry takes an int64 code, or three for margins. An argmax copies no scores."""
    codes = plan.target_shape[1] * (24 if plan.form.layout == "margins" else 8)
    copied_scores = 4 * plan.preds_shape[1] if plan.settings.top_k > 1 else 0
    return max(1, SCRATCH_ON_A_DEVICE // max(codes, copied_scores))


def _count_piece(batch: Batch) -> Tensor:
    """(rows, tally)"""
    plan = batch.plan
    rows = plan.preds_shape[0] if plan.settings.per_image else 1
    if plan.binary:
        return _count_binary(batch, rows)
    if plan.form.layout == "matrix" and plan.classes <= MAX_MATRIX_CLASSES:
        return _count_pairs(batch, rows)
    return _count_entries(batch, rows)


def _count_pairs(batch: Batch, rows: int) -> Tensor:
    """Takes a histogram of (target code, predicted code)."""
    plan, preds = batch.plan, batch.preds
    width = plan.classes - NAN
    pairs = decode.argmax(preds) if plan.scores else decode.predicted_labels(preds, plan)
    pairs += decode.scaled_targets(batch.target, plan, width, -BAD * width - NAN, torch.int64)
    routes = tables.pair_routes(plan.classes, pairs.device)
    return routes.tally(_by_row(pairs.reshape(rows, -1), routes.bins))


def _count_binary(batch: Batch, rows: int) -> Tensor:
    """Takes a histogram of (channel, target code, the prediction's bucket)."""
    plan, preds = batch.plan, batch.preds
    channels = plan.preds_shape[1]
    if plan.scores:
        preds = decode.widen(preds)
        edges, routes = tables.score_routes(plan.settings, channels, preds.dtype, preds.device)
        pairs = _buckets(preds, edges)
    else:
        routes = tables.label_routes(channels, preds.device)
        pairs = decode.predicted_labels(preds, plan).sub_(NAN)
    width = tables.BUCKETS
    pairs += decode.scaled_targets(batch.target, plan, width, -BAD * width, torch.uint8)
    if channels > 1:
        pairs = pairs + decode.starts(channels, routes.bins // channels, pairs.device)[:, None]
    return routes.tally(_by_row(pairs.reshape(rows, -1), routes.bins))


def _buckets(scores: Tensor, edges: Tensor) -> Tensor:
    """How many of its channel's edges each score exceeds. NaN exceeds them all."""
    if len(edges) == 1 and not on_host(scores):
        return torch.bucketize(scores.contiguous(), edges[0])
    # A CPU searches for scores one by one, while NumPy compares many at once.
    values, bars = (scores.numpy(), edges.numpy()) if on_host(scores) else (scores, edges)
    buckets = torch.full_like(scores, edges.shape[1], dtype=torch.uint8)
    for bar in bars.T:
        buckets -= torch.as_tensor(values <= bar[:, None], device=scores.device).view(torch.uint8)
    return buckets


def _count_entries(batch: Batch, rows: int) -> Tensor:
    """Finds each entry's own cells, where a table of all pairs would be too large."""
    plan = batch.plan
    layout, classes = plan.form
    target = decode.targets(batch.target, plan)
    predicted = decode.predictions(batch, target).reshape(rows, -1)
    target, size = target.reshape(rows, -1), FLAGS + plan.form.size
    outcome = predicted.clamp(max=VOID)
    if layout == "totals":
        outcome.masked_fill_(predicted == target, 0)
    cells = tables.outcome_cells(size, target.device)[target.clamp(max=0), outcome]

    if layout == "matrix":
        own = torch.add(predicted % (classes + 1), target, alpha=classes + 1).add_(FLAGS)
        cells = own.where(cells == tables.WRONG, cells)
    elif layout == "margins":
        left_out = cells != tables.WRONG
        of_hits, of_predictions, of_targets = tables.margin_cells(classes, target.device)
        predicted = predicted.masked_fill(left_out, VOID)
        hits = predicted.masked_fill(predicted != target, VOID)
        parts = of_hits[hits], of_predictions[predicted], cells.where(left_out, of_targets[target])
        cells = torch.cat(parts, 1)

    tally = _by_row(cells, size + 1)[:, :size]
    if layout == "totals":
        tally[:, FLAGS + 2 :] = tally[:, FLAGS : FLAGS + 2]
    return tally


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
        cells = cells + decode.starts(rows, size, cells.device)[:, None]
    return decode.histogram(cells, rows * size).view(rows, size)

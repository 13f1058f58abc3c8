"""The counting kernel in torch operations, for any device.

Targets and predictions become small codes, faults included, and one histogram counts their pairs.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepml._batch.devices import SCRATCH_ON_A_DEVICE, on_host
from deepml._batch.shapes import Plan
from deepml._batch.tally import (
    BAD,
    BAD_PREDS,
    BAD_TARGETS,
    FLAGS,
    MAX_MATRIX_CLASSES,
    NAN,
    NAN_SCORES,
    OUTSIDE_UNIT,
    UNIT_HIGH,
    UNIT_LOW,
    VOID,
)
from deepml._batch.tensors import Batch
from deepml._kernels import decode
from deepml._kernels.counts import numpy_small
from deepml._kernels.histograms import histogram

# A CPU works through a batch in pieces that stay in its cache.
_PIECE_SCORES = 2**20
_PIECE_ENTRIES = 2**18
# An argmax is fastest on whole images, and needs no copy of them.
_WHOLE_IMAGE = 2**21


def count(batch: Batch, out: Any) -> None:
    """Add the batch's tally to `out`, piece by piece."""
    plan = batch.plan
    if isinstance(out, np.ndarray) and numpy_small.count(batch, out):
        return
    if plan.binary and plan.scores:
        count_piece = _count_binary_scores
    elif plan.binary or (plan.form.layout == "matrix" and plan.classes <= MAX_MATRIX_CLASSES):
        count_piece = _count_pairs
    else:
        count_piece = _count_totals if plan.form.layout == "totals" else _count_many_classes
    for samples, pieces in batch.strips(_piece_size(batch)):
        for piece in pieces:
            count_piece(piece, out[samples] if plan.settings.per_image else out[None])


def _piece_size(batch: Batch) -> int:
    """Return the number of pixels that are counted at once."""
    plan = batch.plan
    _, channels, pixels = plan.preds_shape
    if not on_host(batch.raw_preds):
        return piece_size_on_a_device(plan)
    size = max(1, min(_PIECE_SCORES // channels, _PIECE_ENTRIES // plan.target_shape[1]))
    if plan.binary or plan.settings.top_k > 1:
        return size
    # Each piece fills a whole table, so it should hold as many scores as that has cells.
    return max(size, plan.form.size // channels, pixels if pixels <= _WHOLE_IMAGE else 0)


def piece_size_on_a_device(plan: Plan) -> int:
    """Return the most pixels whose int64 codes, or top-k's copy of the scores, fit the scratch."""
    copied_scores = 4 * plan.preds_shape[1] if plan.settings.top_k > 1 else 0
    return max(1, SCRATCH_ON_A_DEVICE // max(8 * plan.target_shape[1], copied_scores))


# Each of these adds a piece to `out`, which has one row, or one for each sample. On a CPU, `out`
# and the small tables are NumPy's, whose operations take less time to start.


def _count_pairs(batch: Batch, out: Any) -> None:
    plan = batch.plan
    if plan.scores:
        predicted, dtype = decode.argmax(batch.preds), torch.int64
    else:
        predicted, dtype = decode.predicted_labels(batch.preds, plan, torch.int32), torch.int32
    counted = _label_pairs(decode.targets(batch.target, plan, dtype), predicted, plan.classes, out)
    # A binary task has the same matrices under both interpretations.
    matrices = out[:, FLAGS:].reshape(len(out), -1, *counted.shape[1:])
    matrices[..., :-1] += counted[:, None, ..., 1:]
    matrices[..., -1] += counted[:, None, ..., 0]


def _count_totals(batch: Batch, out: Any) -> None:
    """Count as if there were one class, which is either hit or missed."""
    target = decode.targets(batch.target, batch.plan)
    predicted = decode.predictions(batch, target)[0]
    is_hit = decode.array(predicted) == decode.array(target)
    outcome = decode.fill(predicted.clamp(max=VOID), is_hit & (decode.array(target) >= 0), 0)
    totals = out[:, FLAGS:].reshape(len(out), 2, 2)
    totals += _label_pairs(target.clamp_(max=0), outcome, 1, out)[:, 0]


def _count_many_classes(batch: Batch, out: Any) -> None:
    """Find each entry's own cells, where a histogram of all pairs would be too large."""
    layout, classes = batch.plan.form
    target = decode.targets(batch.target, batch.plan)
    predicted = decode.predictions(batch, target)[0]
    _label_pairs(target.clamp(max=0), predicted.clamp(max=0), 1, out)  # For the flags.
    target, predicted = (codes.reshape(len(out), -1) for codes in (target, predicted))
    left_out = (decode.array(target) < 0) | (decode.array(predicted) < VOID)
    cells = torch.as_tensor(out, device=target.device)[:, FLAGS:]
    if layout == "margins":
        target, predicted = (decode.fill(codes, left_out, VOID) for codes in (target, predicted))
        cells += margins(target, predicted, classes)
    else:
        own = decode.fill(target * (classes + 1) + predicted % (classes + 1), left_out, 0)
        cells.scatter_add_(1, own, torch.as_tensor(~left_out, device=own.device).long())


def _count_binary_scores(batch: Batch, out: Any) -> None:
    """Code each score in bits: NaN, outside [0, 1], positive as a logit, and as a probability."""
    plan, scores = batch.plan, decode.widen(batch.preds)
    cuts = decode.array(decode.cuts(plan.settings, scores.dtype, scores.device))
    values, is_nan = decode.array(scores), 8
    codes = torch.zeros_like(scores, dtype=torch.int8)
    bits, is_outside = decode.array(codes), (values < UNIT_LOW) | (values > UNIT_HIGH)
    for mark in (values != values, is_outside, values > cuts[1], values > cuts[0]):
        bits += bits
        bits += mark.view(bits.dtype)
    counted = _pairs(
        decode.targets(batch.target, plan, torch.int8), codes, 2, range(is_nan + 1), out
    )
    out[:, NAN_SCORES] += counted[..., is_nan].sum((1, 2))
    by_bits = counted[..., :is_nan].reshape(len(out), -1, 2, 2, 2, 2)
    out[:, OUTSIDE_UNIT] += by_bits[:, :, :, 1].sum((1, 2, 3, 4))
    matrices = out[:, FLAGS:].reshape(len(out), 2, -1, 2, 3)
    matrices[:, 0, ..., :2] += by_bits.sum((3, 4))
    matrices[:, 1, ..., :2] += by_bits.sum((3, 5))


def _label_pairs(target: Tensor, predicted: Tensor, classes: int, out: Any) -> Any:
    """Return (rows, channels, target class, void | predicted class). Faults go to the flags."""
    counted = _pairs(target, predicted, classes, range(NAN, classes), out)
    out[:, NAN_SCORES] += counted[..., 0].sum((1, 2))
    out[:, BAD_PREDS] += counted[..., BAD - NAN].sum((1, 2))
    return counted[..., VOID - NAN :]


def _pairs(target: Tensor, predicted: Tensor, classes: int, codes: range, out: Any) -> Any:
    """Count (N, channels, P) pairs as (rows, channels, target class, predicted code).

    It overwrites `target`. Bad targets go to the flags of `out`, and void ones nowhere.
    """
    channels, size = target.shape[1], (classes - BAD) * len(codes)
    pairs = decode.array(target)
    pairs *= len(codes)
    pairs += decode.array(predicted)
    pairs -= BAD * len(codes) + codes.start
    if (tables := len(out) * channels) > 1:
        starts = torch.arange(0, tables * size, size, dtype=torch.int32, device=target.device)
        pairs = pairs + decode.array(starts).reshape(-1, channels, 1)
    table = decode.array(histogram(torch.as_tensor(pairs, device=target.device), tables * size))
    table = table.reshape(len(out), channels, -1, len(codes))
    out[:, BAD_TARGETS] += table[:, :, 0].sum((1, 2))
    return table[:, :, -BAD:]


def margins(target: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Count the hits, predictions and targets of each class, by row. Negative codes are skipped."""
    hits = decode.fill(target.clone(), decode.array(predicted) != decode.array(target), VOID)
    parts = (
        _by_row(codes.clamp(min=VOID).sub_(VOID), classes + 1)
        for codes in (hits, predicted, target)
    )
    return torch.cat([part[:, 1:] for part in parts], 1)


def _by_row(cells: Tensor, size: int) -> Tensor:
    rows = len(cells)
    if rows > 1:
        cells = cells + torch.arange(0, rows * size, size, device=cells.device)[:, None]
    return histogram(cells, rows * size).view(rows, size)


# The tally of a batch whose samples have weights, entry by entry.
#
# It is for samples with fewer entries than a tally has cells. Larger ones are counted by the fast
# kernels, each on its own, and then weighed.


def count_weighted(batch: Batch, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Count a batch with sample weights. Return the unweighted flags, and the weighted cells."""
    plan, (layout, classes) = batch.plan, batch.plan.form
    target = decode.targets(batch.target, plan)
    predicted = decode.predictions(batch, target).long()
    flags = decode.flags(batch, target, predicted[0]).sum(0)
    counted, void = (target >= 0) & (predicted >= VOID), predicted == VOID
    logits = torch.arange(2, device=target.device).view(2, 1, 1, 1)

    if layout == "matrix":
        cells = target * (classes + 1) + predicted.masked_fill(void, classes)
    elif layout == "totals":
        cells = 2 * logits + (predicted == target).long()
    elif layout == "binary":
        channels = torch.arange(classes, device=target.device).view(-1, 1)
        rows = (logits * classes + channels) * 2 + target
        cells = 3 * rows + predicted.masked_fill(void, 2)
    else:
        cells = torch.stack([target, classes + predicted[0], 2 * classes + target])
        counted = counted & torch.stack([predicted[0] == target, ~void[0], counted[0]])

    # One more cell takes the entries that do not count.
    totals = weights.new_zeros(plan.form.size + 1)
    cells = cells.where(counted, plan.form.size)
    totals.scatter_add_(0, cells.flatten(), weights.view(-1, 1, 1).expand_as(cells).flatten())
    return flags, totals[:-1]


def count_boundaries(batch: Batch, size: tuple[int, ...], depth: int) -> tuple[Tensor, Tensor]:
    """Count the bands along the outlines of 2D masks.

    Return the flags, and (N, as probabilities | as logits, shared | predicted | true | all, class).
    """
    plan = batch.plan
    target = decode.targets(batch.target, plan)
    predicted = decode.predictions(batch, target)
    flags = decode.flags(batch, target, predicted[0]).sum(0)
    counted = target >= 0
    true = _bands(target.unflatten(-1, size), depth).flatten(-2)
    guessed = _bands(predicted.where(counted, VOID).unflatten(-1, size), depth).flatten(-2)
    if plan.binary:
        true, guessed, counted = torch.broadcast_tensors(true == 1, guessed == 1, counted)
        marks = true & guessed, guessed, true, counted
        return flags, torch.stack([decode.count_true(mark) for mark in marks], 2).transpose(0, 1)
    by_class = margins(true[:, 0].long(), guessed[0, :, 0].long(), plan.classes)
    cells = torch.cat([by_class, decode.count_true(counted).expand(-1, plan.classes)], 1)
    return flags, cells.view(-1, 1, 4, plan.classes).expand(-1, 2, -1, -1)


def _bands(codes: Tensor, depth: int) -> Tensor:
    """Keep only the band along each outline: a pixel that survives the erosions becomes VOID.

    It survives if the square around it holds one class only, so all classes erode in one go.
    """
    codes = eroded = codes.int()
    for dim in (-1, -2):
        margin = (0, 0) * (dim == -2) + (depth, depth)
        eroded = torch.nn.functional.pad(eroded, margin, value=VOID)
        covered = 1
        while covered <= 2 * depth:
            # Two uniform runs that touch or overlap, and agree, make one that is twice as long.
            step = min(covered, 2 * depth + 1 - covered)
            length = eroded.shape[dim] - step
            first, second = eroded.narrow(dim, 0, length), eroded.narrow(dim, step, length)
            eroded = first.where(first == second, VOID)
            covered += step
    return codes.where(eroded < 0, VOID)

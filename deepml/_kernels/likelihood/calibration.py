"""Sorting entries into bins of confidence, in torch operations."""

import itertools

import torch
from torch import Tensor

from deepml._batch.devices import wide_float
from deepml._batch.shapes import Plan
from deepml._batch.tally import FLAGS
from deepml._batch.tensors import Batch
from deepml._kernels.histograms import add_to_cells
from deepml._kernels.rows import Entries, pixels_per_strip, read_rows, top_probability


def count(batch: Batch, bins: int, weights: Tensor | None = None) -> list[Tensor]:
    """Return the flags with (reading, label, bin, wrong | right), and the summed confidences.

    Those are (reading, label, bin). With weights, the flags still count entries.
    """
    plan, zeros = batch.plan, batch.raw_preds.new_zeros
    labels, stated = plan.target_shape[1], plan.settings.from_logits
    size, wide = labels * bins, wide_float(batch.raw_preds.device)
    readings = (False, True) if stated is None else (stated,)
    dtype = torch.int64 if weights is None else wide
    # One more cell takes the entries that do not count.
    outcomes = zeros(len(readings), size + 1, 2, dtype=dtype)
    sums, flags = zeros(len(readings), size + 1, dtype=wide), zeros(FLAGS, dtype=dtype)
    for samples, pieces in batch.strips(pixels_per_strip(batch)):
        for piece in pieces:
            found, rows = read_rows(piece, None if weights is None else weights[samples])
            flags += found
            for part, (at, logits) in itertools.product(rows.pieces(), enumerate(readings)):
                cells, right, confidence = binned(plan, part, bins, logits)
                add_to_cells(outcomes[at].view(-1), 2 * cells + right.long(), part.weights)
                amounts = confidence if part.weights is None else confidence * part.weights
                add_to_cells(sums[at], cells, amounts)
    tally = torch.cat([flags, outcomes[0, :size].flatten(), outcomes[-1, :size].flatten()])
    return [tally, sums[:, :size].expand(2, size).reshape(2, labels, bins)]


def binned(plan: Plan, rows: Entries, bins: int, logits: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return each entry's (label, bin) as one number, whether it came true, and its confidence."""
    size, device = plan.target_shape[1] * bins, rows.scores.device
    wide = wide_float(device)
    if plan.binary:
        right = rows.target == 1
        confidence = rows.scores.to(wide).sigmoid() if logits else rows.scores
    else:
        top, predicted = rows.scores.max(1, keepdim=True)
        right = predicted == rows.target
        confidence = top_probability(rows.scores) if logits else top
    # Edges take the scores' precision, so that a float32 0.2 lies on the edge at 3/15.
    edges = (torch.arange(1, bins, dtype=wide, device=device) / bins).to(confidence)
    cells = torch.bucketize(confidence.contiguous(), edges)
    cells = (cells + torch.arange(0, size, bins, device=device)).where(rows.target >= 0, size)
    return cells, right, confidence.to(wide).clamp(0, 1)

"""Counts the bands along the outlines of 2D masks, in torch operations."""

import torch
from torch import Tensor

from deepml._batch.tally import VOID
from deepml._batch.tensors import Batch
from deepml._kernels import decode
from deepml._kernels.counts import portable


def count(batch: Batch, size: tuple[int, ...], depth: int) -> tuple[Tensor, Tensor]:
    """The flags, and (N, reading, shared | predicted | true | counted, class)."""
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
    margins = portable.margins(true[:, 0].long(), guessed[0, :, 0].long(), plan.classes)
    cells = torch.cat([margins, decode.count_true(counted).expand(-1, plan.classes)], 1)
    return flags, cells.view(-1, 1, 4, plan.classes).expand(-1, 2, -1, -1)


def _bands(codes: Tensor, depth: int) -> Tensor:
    """The codes, with VOID where a pixel survives the erosions.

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

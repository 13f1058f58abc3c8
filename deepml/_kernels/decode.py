"""Entry-by-entry readings of a batch, in torch operations that never make the host wait."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch.devices import moved, on_host
from deepml._batch.options import Settings
from deepml._batch.shapes import Plan
from deepml._batch.tally import BAD, NAN, TARGET_HIGH, TARGET_LOW, UNIT_HIGH, UNIT_LOW, VOID
from deepml._batch.tensors import Batch

# Stands for a target that no `ignore_index` can name and no range can hold.
_NO_LABEL = -(2**63)
# Labels that span more than this are compared, not looked up.
_LONGEST_LOOKUP = 2**17


def widen(scores: Tensor) -> Tensor:
    return scores if scores.dtype == torch.float64 else scores.float()


def targets(target: Tensor, plan: Plan) -> Tensor:
    """int64 classes, with VOID for an ignored entry and BAD for one that is no class."""
    return scaled_targets(target, plan, 1, 0, torch.int64)


def scaled_targets(target: Tensor, plan: Plan, step: int, start: int, dtype: torch.dtype) -> Tensor:
    """`start + step * targets(...)`, which costs no more than the codes themselves."""
    if not target.is_floating_point():
        ignore = plan.settings.ignore
        if lookup := _lookup(plan.classes, ignore, step, start, dtype, target.device):
            return lookup.codes_of(target)
    codes = _compared_targets(target, plan)
    return (codes if (step, start) == (1, 0) else codes.mul_(step).add_(start)).to(dtype)


class _Lookup(NamedTuple):
    """The code of each label from `low` to `high`. Negative labels count from the table's end."""

    table: Tensor
    low: int
    high: int

    def codes_of(self, labels: Tensor) -> Tensor:
        places = labels.long().clamp(self.low, self.high)
        # `take` is faster, but MPS lacks it.
        return self.table.take(places) if on_host(places) else self.table[places]


@functools.lru_cache(maxsize=64)
def _lookup(
    classes: int,
    voids: tuple[int, ...],
    step: int,
    start: int,
    dtype: torch.dtype,
    device: torch.device,
) -> _Lookup | None:
    low, high = min((0, *voids)) - 1, max((classes - 1, *voids)) + 1
    if not classes or high - low > _LONGEST_LOOKUP:
        return None
    codes = np.full(high - low + 1, BAD)
    codes[:classes] = np.arange(classes)
    codes[list(voids)] = VOID
    return _Lookup(moved(torch.from_numpy(start + step * codes).to(dtype), device), low, high)


def _compared_targets(target: Tensor, plan: Plan) -> Tensor:
    if target.is_floating_point():
        values = widen(target)
        whole = (values == values.trunc()) & (values.abs() < 2.0**62)
        labels = values.where(whole, 0).long().where(whole, _NO_LABEL)
        soft = (values >= TARGET_LOW) & (values <= TARGET_HIGH) if plan.binary else None
    else:
        labels, soft = target.long(), None
    codes = labels.where(_in_range(labels, plan), BAD)
    if soft is not None:
        codes = torch.where(soft, values > 0.5, codes)
    for label in plan.settings.ignore:
        codes.masked_fill_(labels == label, VOID)
    return codes


def predicted_labels(preds: Tensor, plan: Plan) -> Tensor:
    """Integer preds as int64 classes, with VOID for an ignored label out of range, else BAD."""
    voids = tuple(label for label in plan.settings.ignore if not 0 <= label < plan.classes)
    if lookup := _lookup(plan.classes, voids, 1, 0, torch.int64, preds.device):
        return lookup.codes_of(preds)
    labels = preds.long()
    others = torch.full_like(labels, BAD)
    for label in voids:
        others.masked_fill_(labels == label, VOID)
    return labels.where(_in_range(labels, plan), others)


def _in_range(labels: Tensor, plan: Plan) -> Tensor:
    return (labels >= 0) & (labels < plan.classes) if plan.classes else labels >= 0


def argmax(scores: Tensor) -> Tensor:
    """(N, C, P) -> (N, 1, P): the first best class, or NAN."""
    if scores.element_size() < 2:
        scores = scores.float()
    samples, classes, pixels = scores.shape
    if not on_host(scores) or scores.stride(2) != 1 or pixels < 32:
        best, labels = scores.max(1, keepdim=True)
        return labels.masked_fill_(best.isnan(), NAN)
    # On a CPU, `max` and `argmax` take one pixel at a time. Channels-last max pooling is the same
    # reduction, vectorised over its channels, so runs of pixels stand in for those.
    run = _run_length(pixels)
    grid = scores.unflatten(2, (-1, run)).permute(0, 3, 1, 2)
    pooled = torch.nn.functional.max_pool2d(grid, (classes, 1), return_indices=True)
    best, places = (part.permute(0, 2, 3, 1).reshape(samples, 1, pixels) for part in pooled)
    labels = places.div_(pixels // run, rounding_mode="trunc")
    return labels.masked_fill_(best.isnan(), NAN) if best.amax().isnan() else labels


@functools.lru_cache(maxsize=256)
def _run_length(pixels: int) -> int:
    """A divisor whose running maxima fit the cache, and that leaves work for several threads."""
    return next((run for run in range(min(8192, pixels), 63, -1) if pixels % run == 0), pixels)


def top_k_hits(scores: Tensor, target: Tensor, k: int) -> Tensor:
    """The target itself where it ranks among the first k classes, else VOID or NAN."""
    scores = widen(scores)
    own = scores.gather(1, target.clamp(min=0))
    k = min(k, scores.shape[1])
    earlier = torch.arange(scores.shape[1], device=scores.device)[:, None] < target
    ahead = (scores > own) | ((scores == own) & earlier)
    hits = target.where(ahead.sum(1, keepdim=True, dtype=torch.int32) < k, VOID)
    return hits.masked_fill_(scores.amax(1, keepdim=True).isnan(), NAN)


def predictions(batch: Batch, target: Tensor) -> Tensor:
    """The predicted codes, (readings, N, channels, P). Only binary tasks have two readings."""
    plan, preds = batch.plan, batch.preds
    if not plan.scores:
        labels = predicted_labels(preds, plan)
        return labels.expand(1 + plan.binary, *labels.shape)
    if plan.binary:
        preds = widen(preds)
        above = preds > cuts(plan.settings, preds.dtype, preds.device)[:, None, :, None]
        return above.to(torch.int8).masked_fill_(preds.isnan(), NAN)
    k = plan.settings.top_k
    return (argmax(preds) if k == 1 else top_k_hits(preds, target, k))[None]


@functools.lru_cache(maxsize=64)
def cuts(settings: Settings, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(reading, 1 or channels): a score above its cut is positive."""
    return moved(torch.tensor(listed_cuts(settings), dtype=dtype, device="cpu"), device)


def listed_cuts(settings: Settings) -> list[list[float]]:
    probabilities = list(settings.thresholds)
    logits = [_logit(threshold) for threshold in probabilities]
    return {
        None: [probabilities, logits],
        False: [probabilities, probabilities],
        True: [logits, logits],
    }[settings.from_logits]


def _logit(probability: float) -> float:
    if probability in (0, 1):
        return math.inf if probability else -math.inf
    return math.log(probability / (1 - probability))


def outside_unit(scores: Tensor) -> Tensor:
    scores = widen(scores)
    return (scores < UNIT_LOW) | (scores > UNIT_HIGH)


def flags(batch: Batch, target: Tensor, predicted: Tensor) -> Tensor:
    """(N, FLAGS), from the codes of the targets and of one reading's predictions."""
    counted = target >= 0
    marks = [target == BAD, counted & (predicted == BAD), counted & (predicted == NAN)]
    if batch.plan.binary and batch.plan.scores:
        marks.append(counted & outside_unit(batch.preds))
    totals = [count_true(mark.flatten(1)) for mark in marks]
    return torch.nn.functional.pad(torch.stack(totals, 1), (0, 4 - len(totals)))


def count_true(marks: Tensor) -> Tensor:
    """Sums the last dimension. The narrow accumulator spares a CPU a copy in int64."""
    return marks.sum(-1, dtype=torch.int32 if marks.shape[-1] < 2**31 else None).long()


def histogram(cells: Tensor, size: int) -> Tensor:
    """How often each of 0 .. size - 1 occurs. Cells equal to `size` are dropped.

    It may overwrite `cells`.
    """
    cells = cells.flatten()
    if on_host(cells):
        return torch.bincount(cells, minlength=size + 1)[:size]
    cells = cells.long()
    # Masks send long runs to one cell. Neighbours add to separate copies, so atomics don't queue.
    copies = max(1, min(256, len(cells) // (16 * (size + 1))))
    if copies > 1:
        neighbours = cells[: len(cells) - len(cells) % copies].view(-1, copies)
        neighbours += starts(copies, size + 1, cells.device)
    totals = torch.zeros(copies * (size + 1), dtype=torch.int64, device=cells.device)
    totals.scatter_add_(0, cells, constant(1, cells.device).expand_as(cells))
    return (totals.view(copies, -1).sum(0) if copies > 1 else totals)[:size]


@functools.lru_cache(maxsize=256)
def starts(tables: int, size: int, device: torch.device) -> Tensor:
    """Where each table starts, if they lie end to end."""
    return moved(torch.arange(tables, device="cpu") * size, device)


@functools.cache
def constant(number: int, device: torch.device) -> Tensor:
    """Of shape (1,), to be read only. Making it anew would be a launch."""
    return moved(torch.tensor([number], device="cpu"), device)

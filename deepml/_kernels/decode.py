"""Decodes a batch entry by entry, in torch operations that never make the host wait."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepml._batch.devices import is_capturing, on_host
from deepml._batch.options import Settings
from deepml._batch.shapes import Plan
from deepml._batch.tally import BAD, NAN, TARGET_HIGH, TARGET_LOW, UNIT_HIGH, UNIT_LOW, VOID
from deepml._batch.tensors import Batch

# Stands for a target that no `ignore_index` can name and no range can hold.
_NO_LABEL = -(2**63)

# A captured CUDA graph reads these for as long as it is replayed, so they outlive their cache.
_CAPTURED: dict[int, Tensor] = {}


def widen(scores: Tensor) -> Tensor:
    return scores if scores.dtype == torch.float64 else scores.float()


def array(values: Tensor) -> Any:
    """Return the values in the form that compares fastest, which on a CPU is NumPy's."""
    return values.numpy() if on_host(values) else values


def fill(values: Tensor, marks: Any, value: int) -> Tensor:
    """Set the marked values in place. The marks come from comparing an `array`."""
    if isinstance(marks, Tensor):
        return values.masked_fill_(marks, value)
    np.copyto(values.numpy(), value, where=marks)
    return values


def targets(target: Tensor, plan: Plan, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return the classes, with VOID for an ignored entry and BAD for one that is no class."""
    if not target.is_floating_point():
        return _codes(target, plan.classes, plan.settings.ignore, dtype)
    values = widen(target)
    whole = (values == values.trunc()) & (values.abs() < 2.0**62)
    labels = values.where(whole, 0).long().where(whole, _NO_LABEL)
    codes = _codes(labels, plan.classes, plan.settings.ignore, dtype)
    if not plan.binary:
        return codes
    is_soft = (values >= TARGET_LOW) & (values <= TARGET_HIGH) & ~whole
    return torch.where(is_soft, values > 0.5, codes)


def predicted_labels(preds: Tensor, plan: Plan, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return the classes, with VOID for an ignored label out of range, and BAD for any other."""
    end = plan.classes or math.inf
    voids = [label for label in plan.settings.ignore if not 0 <= label < end]
    return _codes(preds, plan.classes, voids, dtype)


def _codes(labels: Tensor, classes: int, voids: Sequence[int], dtype: torch.dtype) -> Tensor:
    if on_host(labels):
        values = np.asarray(labels.numpy(), np.int64)
        # Read as unsigned, a negative label is large.
        is_bad = values.view(np.uint64) >= np.uint64(classes or 2**63)
        codes = values.astype(f"i{dtype.itemsize}")
        codes[is_bad] = BAD
        for label in voids:
            codes[values == label] = VOID
        return torch.from_numpy(codes)
    labels = labels.long()
    is_class = (labels >= 0) & (labels < classes) if classes else labels >= 0
    result = labels.to(dtype).where(is_class, BAD)
    for label in voids:
        result.masked_fill_(labels == label, VOID)
    return result


def argmax(scores: Tensor) -> Tensor:
    """Return the first best class (N, 1, P) of scores (N, C, P), or NAN."""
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
    """Pick a divisor of the pixels that fits the cache, and leaves work for several threads."""
    return next((run for run in range(min(8192, pixels), 63, -1) if pixels % run == 0), pixels)


def top_k_hits(scores: Tensor, target: Tensor, k: int) -> Tensor:
    """Return the target where it ranks among the first k classes, and otherwise VOID or NAN."""
    scores = widen(scores)
    own = scores.gather(1, target.clamp(min=0))
    k = min(k, scores.shape[1])
    earlier = torch.arange(scores.shape[1], device=scores.device)[:, None] < target
    ahead = (scores > own) | ((scores == own) & earlier)
    hits = target.where(ahead.sum(1, keepdim=True, dtype=torch.int32) < k, VOID)
    return hits.masked_fill_(scores.amax(1, keepdim=True).isnan(), NAN)


def predictions(batch: Batch, target: Tensor) -> Tensor:
    """Return the predicted codes (interpretations, N, channels, P). Only binary tasks have two."""
    plan, preds = batch.plan, batch.preds
    if not plan.scores:
        labels = predicted_labels(preds, plan)
        return labels.expand(1 + plan.binary, *labels.shape)
    if plan.binary:
        preds = widen(preds)
        above = preds > cuts(plan.settings, preds.dtype, preds.device)[:, None]
        return above.to(torch.int8).masked_fill_(preds.isnan(), NAN)
    k = plan.settings.top_k
    return (argmax(preds) if k == 1 else top_k_hits(preds, target, k))[None]


def cuts(settings: Settings, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the cuts (interpretation, 1 or channels, 1), above which a score is positive."""
    if len(settings.thresholds) == 1 and device.type == "cuda":
        # A tensor that is cached during a graph's warm-up would be left in that graph's memory.
        both = [
            torch.full((1, 1), cut, dtype=dtype, device=device) for (cut,) in listed_cuts(settings)
        ]
        return torch.stack(both)
    placed = _placed_cuts(settings.thresholds, settings.from_logits, dtype, device)
    if is_capturing():
        _CAPTURED[id(placed)] = placed
    return placed


@functools.lru_cache(maxsize=64)
def _placed_cuts(
    thresholds: tuple[float, ...],
    from_logits: bool | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    settings = Settings("multilabel", len(thresholds), (), thresholds, from_logits)
    # The copy waits, so that any stream may read the result.
    return torch.tensor(listed_cuts(settings), dtype=dtype, device="cpu")[..., None].to(device)


def listed_cuts(settings: Settings) -> list[list[float]]:
    given = list(settings.thresholds)
    if settings.from_logits is False:
        return [given, given]
    logits = [_logit(threshold) for threshold in given]
    return [logits if settings.from_logits else given, logits]


def _logit(probability: float) -> float:
    if probability in (0, 1):
        return math.inf if probability else -math.inf
    return math.log(probability / (1 - probability))


def outside_unit(scores: Tensor) -> Tensor:
    scores = widen(scores)
    return (scores < UNIT_LOW) | (scores > UNIT_HIGH)


def flags(batch: Batch, target: Tensor, predicted: Tensor) -> Tensor:
    """Count the flags (N, FLAGS), from the targets' codes and one set of predicted codes."""
    counted = target >= 0
    marks = [target == BAD, counted & (predicted == BAD), counted & (predicted == NAN)]
    if batch.plan.binary and batch.plan.scores:
        marks.append(counted & outside_unit(batch.preds))
    totals = [count_true(mark.flatten(1)) for mark in marks]
    return torch.nn.functional.pad(torch.stack(totals, 1), (0, 4 - len(totals)))


def count_true(marks: Tensor) -> Tensor:
    """Sum the last dimension. The narrow accumulator spares a CPU a copy in int64."""
    return marks.sum(-1, dtype=torch.int32 if marks.shape[-1] < 2**31 else None).long()

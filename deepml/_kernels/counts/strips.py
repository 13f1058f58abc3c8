"""Linear resizing along one axis: which two inputs each output mixes, by `F.interpolate`'s rule."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, interpolate

from deepml._batch.devices import SCRATCH_ON_A_DEVICE, moved, on_host
from deepml._batch.tensors import Batch
from deepml._batch.upsampled import UpsampledBatch, resized_dtype

_CPU = torch.device("cpu")


class Taps(NamedTuple):
    """An output is `(1 - share) * inputs[low] + share * inputs[high]`."""

    low: Tensor
    high: Tensor
    share: Tensor


def resize_scale(inputs: int, outputs: int, align_corners: bool, dtype: torch.dtype) -> float:
    """Return the ratio of inputs to outputs, rounded to `dtype` exactly as torch rounds it."""
    exact = (inputs - 1) / max(1, outputs - 1) if align_corners else inputs / outputs
    return torch.tensor(exact, dtype=dtype, device="cpu").item()


def taps(
    inputs: int, outputs: int, align_corners: bool, dtype: torch.dtype, device: torch.device = _CPU
) -> Taps:
    """Return the taps of each output, with shares in float32 or float64."""
    index = torch.arange(outputs, device=device)
    if inputs == outputs:
        return Taps(index, index, torch.zeros_like(index, dtype=dtype))
    step, centre = resize_scale(inputs, outputs, align_corners, dtype), 0 if align_corners else 0.5
    place = (step * (index.double() + centre) - centre).clamp(min=0).to(dtype)
    low = place.long().clamp(max=inputs - 1)
    return Taps(low, (low + 1).clamp(max=inputs - 1), (place - low).clamp(max=1))


# Counts upsampled scores on any device: it resizes a strip at a time, and gives it to a kernel.


# The bytes of a strip's work. Larger strips leave the cache, and smaller ones cost more calls.
_ON_A_CPU = 2**24


class _Span(NamedTuple):
    """Some outputs along one axis, the inputs that they need, and their taps into those."""

    outputs: slice
    inputs: slice
    places: Tensor  # (low | high, outputs)
    shares: Tensor  # Likewise.

    def resize(self, scores: Tensor, dim: int) -> Tensor:
        if dim != -1 and on_host(scores):
            return self._mix_rows(scores, dim)
        if dim == -1:
            shape = *scores.shape[:-1], -1
            low, high = (scores.gather(dim, places.expand(shape)) for places in self.places)
        else:
            low, high = (scores.index_select(dim, places) for places in self.places)
        low_share, high_share = self.shares.view(2, -1, *[1] * (-1 - dim))
        return low.mul_(low_share).addcmul_(high, high_share)

    def _mix_rows(self, scores: Tensor, dim: int) -> Tensor:
        """Interpolate along `dim` with an embedding bag, which a CPU computes in one pass."""
        rows = scores.flatten(dim + 1).flatten(0, -2)
        bags = torch.arange(0, len(rows), scores.shape[dim], device="cpu")[:, None, None]
        bags = bags + self.places.T
        shares = self.shares.T.expand_as(bags).reshape(-1, 2)
        mixed = embedding_bag(bags.reshape(-1, 2), rows, mode="sum", per_sample_weights=shares)
        return mixed.view(*scores.shape[:dim], -1, *scores.shape[dim + 1 :])


def count(batch: UpsampledBatch, out: Any, kernel: Callable[[Batch, Any], None]) -> None:
    plan, logits, target, align_corners = batch
    dtype, (step, *lengths) = resized_dtype(logits), _strip_shape(batch)
    dims = range(2 - logits.ndim, 0)
    axes = [
        _spans(logits.shape[dim], target.shape[dim], length, align_corners, dtype, logits.device)
        for dim, length in zip(dims, lengths, strict=True)
    ]
    # A device resizes these in one pass. Not every one has trilinear resizing.
    whole_images = not on_host(logits) and logits.ndim == 4 and lengths[0] == target.shape[2]

    def count_strip(samples: slice, spans: list[_Span]) -> None:
        truth = target[(samples, slice(None), *(span.outputs for span in spans))].flatten(2)
        if whole_images:
            planes = logits[samples].to(dtype).flatten(0, 1)[:, None]
            scores = interpolate(planes, lengths, mode="bilinear", align_corners=align_corners)
        else:
            scores = logits[(samples, slice(None), *(span.inputs for span in spans))].to(dtype)
            for dim in reversed(dims):
                scores = spans[dim].resize(scores, dim)
        scores = scores.reshape(len(truth), logits.shape[1], -1)
        own = plan._replace(preds_shape=scores.shape, target_shape=truth.shape)
        kernel(Batch(own, scores, truth), out[samples] if plan.settings.per_image else out)

    for first, *spans in itertools.product(range(0, len(logits), step), *axes):
        count_strip(slice(first, first + step), spans)


def _strip_shape(batch: UpsampledBatch) -> list[int]:
    """Choose a strip's size in samples and along each axis of the mask. It has whole rows."""
    plan, logits, target, _ = batch
    shape = [len(target), *target.shape[2:]]
    scores = logits.shape[1] * resized_dtype(logits).itemsize
    allowed = _ON_A_CPU if on_host(logits) else 2 * SCRATCH_ON_A_DEVICE
    # Mixing holds its inputs and two results, or one on a CPU.
    # One slice of a volume has two slices as inputs.
    copies = 3 if len(shape) == 3 else 6
    if on_host(logits) and plan.settings.top_k == 1:
        copies -= 1
    # And for each target, the kernel holds some codes. Floats take more steps to become those.
    codes = target.shape[1] * (48 if target.is_floating_point() else 24)
    room = allowed // (copies * scores + codes)
    lengths = [
        min(size, max(1, room // math.prod(shape[at + 1 :]))) for at, size in enumerate(shape)
    ]
    return [*lengths[:-1], shape[-1]]


def _spans(
    inputs: int,
    outputs: int,
    length: int,
    align_corners: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> list[_Span]:
    low, high, _ = on_the_cpu = taps(inputs, outputs, align_corners, dtype)
    if device.type == "cuda":  # A CUDA graph could not replay a copy from the host.
        placed = taps(inputs, outputs, align_corners, dtype, device)
    else:
        placed = Taps(*(moved(part, device) for part in on_the_cpu))
    places, shares = torch.stack(placed[:2]), torch.stack([1 - placed.share, placed.share])
    spans = []
    for run in (slice(first, first + length) for first in range(0, outputs, length)):
        read = slice(int(low[run][0]), int(high[run][-1]) + 1)
        spans.append(_Span(run, read, places[:, run] - read.start, shares[:, run]))
    return spans

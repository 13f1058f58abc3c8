"""What is known about the samples of a batch, beyond their values."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from deepml._batch.arguments import as_list
from deepml._batch.devices import moved, on_host, wide_float
from deepml._batch.shapes import Plan, Shape
from deepml._batch.tensors import as_tensor
from deepml._warnings import warn

_MOST_DIGITS = 60


class MisplacedPositions(list[Any]):
    """A batch's places in the data set, which may not be in the order of its rows."""


@dataclasses.dataclass(frozen=True, eq=False)
class SampleInfo:
    """The ids, groups and the like of a batch's samples. `positions` index the data set."""

    ids: Any = None
    groups: Any = None
    spacing: Tensor | None = None  # (N, axes)
    sample_weight: Tensor | None = None  # (N,)
    positions: list[int] | None = None

    @classmethod
    def of(
        cls,
        samples: int,
        ids: Any = None,
        groups: Any = None,
        spacing: Any = None,
        sample_weight: Any = None,
        positions: list[int] | None = None,
    ) -> "SampleInfo":
        """Check and convert what a user has given, or a loader has collated."""
        return cls(
            None if ids is None else _names("ids", ids, samples),
            None if groups is None else _names("groups", groups, samples),
            None if spacing is None else _spacing(spacing, samples),
            None if sample_weight is None else _weights(sample_weight, samples),
            positions,
        )

    def __getitem__(self, rows: slice) -> "SampleInfo":
        return SampleInfo(*(None if part is None else part[rows] for part in vars(self).values()))

    def given(self) -> dict[str, Any]:
        """Return the parts that are set, other than `positions`, as keyword arguments."""
        parts = {name: part for name, part in vars(self).items() if part is not None}
        parts.pop("positions", None)
        return parts

    def without_weights(self) -> "SampleInfo":
        return dataclasses.replace(self, sample_weight=None)


NO_INFO = SampleInfo()

# A set's sample info, on its way past wrappers and overrides to the metrics that it is meant for.
_FORWARDED: ContextVar[tuple[list[Any], SampleInfo] | None] = ContextVar("forwarded", default=None)


@contextlib.contextmanager
def forward_sample_info(info: SampleInfo, receivers: list[Any]) -> Iterator[None]:
    token = _FORWARDED.set((receivers, info))
    try:
        yield
    finally:
        _FORWARDED.reset(token)


def forwarded_info(receiver: Any) -> SampleInfo | None:
    forwarded = _FORWARDED.get()
    return forwarded[1] if forwarded and any(receiver is each for each in forwarded[0]) else None


def _names(what: str, given: Any, samples: int) -> Any:
    # A tensor stays where it is until a metric reads it.
    names = given if isinstance(given, Tensor) and given.ndim == 1 else as_list(given)
    if len(names) != samples:
        raise ValueError(f"Got {len(names)} {what} for a batch of {samples} samples.")
    return names


def _spacing(given: Any, samples: int) -> Tensor:
    is_collated = isinstance(given, list | tuple) and all(isinstance(x, Tensor) for x in given)
    if is_collated and given and given[0].ndim == 1:
        # A loader turns each sample's tuple into one tensor an axis.
        if any(len(axis) != samples for axis in given):
            raise ValueError(
                f"spacing as a list of tensors is read as a loader collates tuples: one tensor an "
                f"axis, each with the batch's {samples} samples. If it has one tensor a sample, "
                "pass torch.stack(spacing)."
            )
        spacing = torch.stack(list(given), 1).detach()
        is_square = len(given) == samples and not spacing.is_meta
        if is_square and not (spacing.equal(spacing.T) or (spacing == spacing[0]).all()):
            warn(
                f"spacing is a list of {samples} tensors, for {samples} samples and as many axes. "
                "It is read as a loader collates tuples, with one tensor an axis. To be sure, let "
                "the data set give each sample's spacing as an array."
            )
        return spacing
    spacing = as_tensor(given, "spacing")
    spacing = spacing[None] if spacing.ndim == 1 and samples == 1 else spacing
    if len(spacing) != samples or (samples and spacing.ndim != 2):
        raise ValueError(
            f"spacing needs a row for each of the batch's {samples} samples, got the shape "
            f"{tuple(spacing.shape)}. Give one spacing for all when you make the metric. If this "
            "is one volume, add the batch axis: preds[None]."
        )
    return spacing


def _weights(given: Any, samples: int) -> Tensor:
    """Check the sample weights. Off the CPU, a bad one becomes NaN, for `compute` to find."""
    weights = as_tensor(given, "sample_weight")
    if weights.shape not in ((samples,), (samples, 1)) or weights.is_complex():
        raise ValueError(
            f"sample_weight needs one real number for each of the batch's {samples} samples, got "
            f"the shape {tuple(weights.shape)}. On masks, a weight covers its whole image."
        )
    weights = weights.flatten().to(wide_float(weights.device))
    valid = (weights >= 0) & (weights < math.inf)
    if on_host(weights) and not valid.all():
        raise ValueError(
            f"sample_weight holds {weights[~valid][0].item():g}, but weights must be finite and 0 "
            "or more."
        )
    return weights.where(valid, math.nan)


def count_samples(preds: Any, target: Any, inputs: Any = None, drawn: int | None = None) -> int:
    """Count a batch's samples: the length of `preds`, or else the length that fits best.

    `drawn` is how many samples a loader took for it.
    """
    if _is_array(preds) and (not _is_array(target) or len(target) == len(preds)):
        return len(preds)
    scored, given = [*_lengths(target), *_lengths(preds)], list(_lengths(inputs))
    fits = [n for lengths in scored + (given if _is_array(inputs) else []) for n in lengths]
    # Where all else fits both ways, a list of inputs has one item a sample, and a tuple has not.
    first = next(iter(inputs.values()), None) if isinstance(inputs, Mapping) else inputs
    last = [len(first)] if isinstance(first, list) else []
    for lengths in [[drawn] if drawn else [], *given, *scored, last]:
        fits = [n for n in fits if n in lengths] or fits or lengths
    return fits[0] if fits else 1


def _lengths(part: Any) -> Iterator[list[int]]:
    """Yield, for each array or list within `part`, the numbers of samples that it could hold."""
    if _is_array(part):
        yield [len(part)]
    elif isinstance(part, Mapping):
        for item in sorted(part.values(), key=_is_array, reverse=True):
            yield from _lengths(item)
    elif isinstance(part, list | tuple):
        if not all(map(_is_array, part)) or len({len(item) for item in part}) != 1:
            yield [len(part)]
        else:  # Several outputs or inputs; or, if they have equally many axes, one item a sample.
            alike = len({item.ndim for item in part}) == 1
            yield [len(part[0]), len(part)] if alike else [len(part[0])]


def _is_array(part: Any) -> bool:
    return bool(getattr(part, "ndim", 0))


def weights_of(info: SampleInfo, samples: int, device: torch.device) -> Tensor:
    """Return the sample weights (N,) on a device, or ones if none were given."""
    if (given := info.sample_weight) is None:
        return torch.ones(samples, dtype=wide_float(device), device=device)
    if len(given) != samples:
        raise ValueError(f"Got {len(given)} weights for preds of {samples} samples.")
    return moved(given, device).to(wide_float(device))


def weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """Sum rows (N, ...) under weights. A weight of 0 adds nothing, even to an infinite row."""
    weights = weights.view(-1, *[1] * (rows.ndim - 1))
    return (rows * weights).masked_fill_(weights == 0, 0).sum(0)


def in_range(weights: Tensor) -> Tensor:
    """Rescale extreme weights so that their products stay finite. Their ratios are kept."""
    total = weights.sum()
    return weights / total.where((total > 0) & (total.log10().abs() > _MOST_DIGITS), 1)


Spacing = float | Sequence[float] | Tensor


def image_size(plan: Plan, preds: Shape, target: Shape, name: str) -> Shape:
    """Return an image's spatial shape. In (N, 1, H, W), the 1 is a channel and not a depth."""
    longer = tuple(preds if len(preds) >= len(target) else target)
    has_channels = plan.preds_shape[1] > 1 or (len(longer) > 3 and longer[1] == 1)
    size = longer[2:] if has_channels or len(preds) != len(target) else longer[1:]
    if len(size) not in (2, 3):
        raise ValueError(
            f"{name} takes 2D or 3D images, as scores (N, C, ...) or labels (N, ...); got preds of "
            f"shape {tuple(preds)} and target of shape {tuple(target)}. For a single "
            "image, add the batch dimension: mask[None]."
        )
    return size


def parse_spacing(spacing: Any) -> tuple[float, ...]:
    """Check a voxel spacing, which is one number for all axes or one for each."""
    steps = as_list(spacing)
    if not all(isinstance(step, int | float) and 0 < step < math.inf for step in steps):
        raise ValueError(f"spacing must hold a positive, finite size for each axis, got {steps}.")
    if len(steps) not in (1, 2, 3):
        raise ValueError(f"spacing must hold one number for each of 2 or 3 axes, got {steps}.")
    return tuple(map(float, steps))


def for_axes(spacing: tuple[float, ...], size: Shape) -> tuple[float, ...]:
    if len(spacing) not in (1, len(size)):
        hint = (
            " For one volume, add the batch axis: preds[None]. If dimension 1 is spatial, add a "
            "channel: preds[:, None]."
        )
        raise ValueError(
            f"spacing has {len(spacing)} numbers, but the images have the {len(size)} axes {size}. "
            f"Give one for each axis, in the array's order.{hint if len(size) == 2 else ''}"
        )
    return spacing * (len(size) // len(spacing))

"""`Upsampled`: low-resolution scores that count as if resized to the target."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from deepml._batch.arguments import one_of
from deepml._batch.shapes import Plan, Shape
from deepml._batch.tensors import as_tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Upsampled:
    """Takes the place of `preds` for a model whose scores are smaller than its masks.

    The result is that of `F.interpolate` to the target's size, bilinear for images and trilinear
    for volumes, in at least float32. Only a pixel whose two best scores are within rounding of
    each other can differ. Metrics of a confusion matrix never hold the resized tensor. Any other
    metric, and the Trainer's criterion, is given it.

    Args:
        logits: Float scores, (N, C, h, w) or (N, C, d, h, w). C is 1 for a binary task.
        align_corners: As for `F.interpolate`. Take the value that the model was trained with.

    >>> from deepml.metrics import IoU
    >>> logits = torch.tensor([[[[2.0, -2.0]]]])
    >>> IoU()(Upsampled(logits), torch.tensor([[[1, 1, 1, 0], [1, 1, 0, 0]]]))
    tensor(0.8000)
    """

    logits: Tensor
    align_corners: bool = False

    def __post_init__(self) -> None:
        one_of("align_corners", self.align_corners, (False, True))
        object.__setattr__(self, "align_corners", bool(self.align_corners))
        if not isinstance(self.logits, Tensor):
            object.__setattr__(self, "logits", as_tensor(self.logits, "logits"))
        shape = tuple(self.logits.shape)
        if not self.logits.is_floating_point():
            raise ValueError(
                f"Upsampled takes float scores, got {self.logits.dtype}. Pass the model's output "
                "without an argmax or a threshold."
            )
        if len(shape) not in (4, 5) or 0 in shape[1:]:
            raise ValueError(
                f"Upsampled takes scores of shape (N, C, h, w) or (N, C, d, h, w), got {shape}. "
                "Add a missing channel with logits[:, None], or a missing batch with logits[None]."
            )


class UpsampledBatch(NamedTuple):
    """A batch whose plan is that of the resized scores, while `raw_preds` are the small ones."""

    plan: Plan
    raw_preds: Tensor
    raw_target: Tensor  # (N, channels, ...), with the axes of the mask
    align_corners: bool

    def samples(self, start: int, stop: int) -> "UpsampledBatch":
        preds, target, plan = self.raw_preds[start:stop], self.raw_target[start:stop], self.plan
        plan = plan._replace(
            preds_shape=(len(preds), *plan.preds_shape[1:]),
            target_shape=(len(target), *plan.target_shape[1:]),
        )
        return UpsampledBatch(plan, preds, target, self.align_corners)


def resized_shape(logits: Tensor, target: Any) -> Shape:
    axes, shape = logits.ndim - 2, tuple(getattr(target, "shape", ()))
    if len(shape) - axes not in (1, 2) or shape[0] != len(logits) or 0 in shape[1:]:
        got = f"the shape {shape}" if shape else f"a {type(target).__name__}"
        sizes = "H, W" if axes == 2 else "D, H, W"
        raise ValueError(
            f"Upsampled logits of shape {tuple(logits.shape)} take their size from a target of "
            f"shape ({len(logits)}, {sizes}) or ({len(logits)}, C, {sizes}), but target is {got}."
        )
    return *logits.shape[:2], *shape[-axes:]


def resized_dtype(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


def resized(preds: Any, target: Any) -> Any:
    """Resize an `Upsampled` to the target, with its gradient. Other preds are left as they are."""
    if not isinstance(preds, Upsampled):
        return preds
    size = resized_shape(preds.logits, target)[2:]
    return functional.interpolate(
        preds.logits.to(resized_dtype(preds.logits)),
        size,
        mode="bilinear" if len(size) == 2 else "trilinear",
        align_corners=preds.align_corners,
    )

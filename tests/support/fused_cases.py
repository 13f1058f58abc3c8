"""What the fused kernels have to get right, on a GPU or in Triton's interpreter."""

import numpy as np
import torch
from batches import relaid

from deepml import metrics as m
from deepml import reports

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def _cropped(tensor):
    larger = torch.zeros(*tensor.shape[:2], *(side + 3 for side in tensor.shape[2:]))
    larger = larger.to(tensor.device, tensor.dtype)
    return larger[(..., *(slice(1, side + 1) for side in tensor.shape[2:]))].copy_(tensor)


def _misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


LAYOUTS = {
    "planes": lambda tensor: tensor,
    "classes last": lambda tensor: relaid(tensor, "classes last"),
    "reversed": lambda tensor: (
        tensor.permute(*range(tensor.ndim)[::-1]).contiguous().permute(*range(tensor.ndim)[::-1])
    ),
    "cropped": _cropped,
    "misaligned": _misaligned,
}


def scores_and_labels(classes, *shape, labels=1, dtype=torch.float32):
    """Logits in steps of a half, which tie, against targets of which some are 255 or -100."""
    logits = torch.randn(shape[0], classes, *shape[1:]).mul(4).round().div(2)
    target = torch.randint(2 if labels > 1 else max(2, classes), (shape[0], labels, *shape[1:]))
    target.view(-1)[1::7], target.view(-1)[2::11] = 255, -100
    return logits.to(dtype), target


def awkward(logits):
    logits = logits.clone()
    for at, score in enumerate([np.inf, -np.inf, 80, -1e4, -0.0]):
        logits.view(-1)[at * 3 :: 41] = score
    return logits


VOID = {"ignore_index": [255, -100]}


def of_probabilities(classes, labels=1):
    """Each metric whose kernel works out a softmax or a sigmoid."""
    task = {"num_classes": classes, "is_multiclass": classes > 1 and labels == 1, **VOID}
    return {
        "loss": m.LogLoss(**task),
        "calibration": m.CalibrationError(**task),
        "of logits": m.CalibrationError(**task, bins=40, from_logits=True),
        "weighted": m.LogLoss(**task, sample_weights=True),
        "report": reports.MetricReport({"loss": m.Perplexity(**task)}),
    }

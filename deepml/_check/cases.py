"""What is checked and timed. The batches are seeded, and made on the CPU."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torchmetrics as stock
from torch import Tensor

from deepml import metrics, reports
from deepml._batch.options import Settings, parse_settings

VOID = 255
PredsAndTarget = tuple[Tensor, Tensor]
Peer = Callable[[], stock.Metric]


def _scores(classes: int, samples: int, *size: int, region: int = 1) -> PredsAndTarget:
    """Make logits in steps of a quarter, which tie and resize exactly, and targets with void."""
    generator = torch.Generator().manual_seed(0)
    coarse = (samples, 1, *(side // region for side in size))
    target = torch.randint(max(2, classes), coarse, generator=generator)
    void = torch.rand(coarse, generator=generator) < 0.05
    for dim in range(2, target.ndim):
        target, void = (part.repeat_interleave(region, dim) for part in (target, void))
    logits = torch.randn(samples, classes, *size, generator=generator).mul_(4).round_().div_(4)
    if classes == 1:
        logits += 2 * target - 1
    else:
        logits.scatter_add_(1, target, torch.full(target.shape, 4.0))
    return logits, target.masked_fill(void, VOID)[:, 0]


def masks(classes: int, samples: int) -> PredsAndTarget:
    return _scores(classes, samples, 32, 40, region=8)


def _tokens() -> PredsAndTarget:
    logits, target = _scores(5000, 2, 9)
    return logits.bfloat16().mT.contiguous().mT, target


def _faulty(classes: int, *shape: int, dtype: torch.dtype = torch.float32) -> PredsAndTarget:
    logits, target = _scores(classes, *shape)
    for at, score in enumerate((math.nan, math.inf, -math.inf, -0.0)):
        logits.view(-1)[at::997] = score
    for at, label in enumerate((-1, 2**40, max(2, classes))):
        target.view(-1)[at::101] = label
    return logits.to(dtype), target


def _channels_last() -> PredsAndTarget:
    logits, target = _faulty(21, 2, 37, 41, dtype=torch.float16)
    return logits.contiguous(memory_format=torch.channels_last), target.byte()


def _labels() -> PredsAndTarget:
    target = _faulty(21, 2, 37, 41)[1]
    return target.roll(5, 2), target


def _multilabel() -> PredsAndTarget:
    logits, target = _faulty(1, 6, 37, 41)
    return logits.view(2, 3, -1), target.view(2, 3, -1)


def _small_logits(classes: int, samples: int, side: int) -> PredsAndTarget:
    logits, target = _scores(classes, samples, side, side, region=8)
    return logits, target.repeat_interleave(4, 1).repeat_interleave(4, 2)


def _values() -> PredsAndTarget:
    preds, errors = _scores(2, 50, 3)[0].unbind(1)
    return preds, preds + errors


def _settings(classes: int | None, is_multiclass: bool = True, **options: Any) -> Settings:
    parsed = parse_settings(classes, is_multiclass, ignore_index=VOID, infers_classes=True)
    return parsed._replace(**options)


# Each holds ties, infinities, NaN, void, and labels that are out of range.
COUNTS: dict[str, tuple[Settings, Callable[[], PredsAndTarget]]] = {
    "21 classes": (_settings(21), partial(_faulty, 21, 3, 129, 131)),
    "Image by image": (_settings(21, per_image=True), partial(_faulty, 21, 3, 37, 41)),
    "Channels-last float16, uint8 labels": (_settings(21), _channels_last),
    "bfloat16": (_settings(21), partial(_faulty, 21, 2, 37, 41, dtype=torch.bfloat16)),
    "Predicted labels": (_settings(21), _labels),
    "300 classes": (_settings(300), partial(_faulty, 300, 500)),
    "Right or wrong": (_settings(None), partial(_faulty, 40, 500)),
    "Top 5": (_settings(None, top_k=5), partial(_faulty, 40, 500)),
    "Binary": (_settings(1, False), partial(_faulty, 1, 3, 129, 131)),
    "Multilabel": (_settings(3, False, thresholds=(0.25, 0.5, 0.75)), _multilabel),
}


class Trial(NamedTuple):
    metric: Callable[[], Any]
    batch: Callable[[], PredsAndTarget]
    upsampled: bool = False
    weighted: bool = False
    reads_on_host: bool = False  # Then it waits by design, and needs numba.


_ROWS, _MASKS = partial(_scores, 40, 500), partial(masks, 5, 3)
_BINARY = partial(masks, 1, 3)


def _with_void(kind: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], Any]:
    return partial(kind, *args, ignore_index=VOID, **options)


VALUES = {
    "Accuracy": Trial(_with_void(metrics.Accuracy), _ROWS),
    "F1Score, weighted": Trial(
        _with_void(metrics.F1Score, 40, sample_weights=True), _ROWS, weighted=True
    ),
    "MatthewsCorrCoef": Trial(_with_void(metrics.MatthewsCorrCoef, 40), _ROWS),
    "IoU, per image": Trial(_with_void(metrics.IoU, 5, per_image=True), _MASKS),
    "IoU, Upsampled": Trial(
        _with_void(metrics.IoU, 5), partial(_small_logits, 5, 2, 32), upsampled=True
    ),
    "DiceCoefficient, binary": Trial(_with_void(metrics.DiceCoefficient), _BINARY),
    "BoundaryIoU": Trial(_with_void(metrics.BoundaryIoU, 5), _MASKS),
    "HausdorffDistance": Trial(
        _with_void(metrics.HausdorffDistance, 5), _MASKS, reads_on_host=True
    ),
    "LesionF1": Trial(_with_void(metrics.LesionF1), _BINARY, reads_on_host=True),
    "AUROC": Trial(_with_void(metrics.AUROC), _BINARY),
    "MeanAveragePrecision, binned": Trial(
        _with_void(metrics.MeanAveragePrecision, bins=1000, from_logits=True), _BINARY
    ),
    "CalibrationError": Trial(_with_void(metrics.CalibrationError, 40), _ROWS),
    "LogLoss": Trial(_with_void(metrics.LogLoss, 40), _ROWS),
    "LogLoss, binary": Trial(_with_void(metrics.LogLoss), _BINARY),
    "CalibrationError, binary": Trial(_with_void(metrics.CalibrationError), _BINARY),
    "Perplexity, bfloat16 tokens": Trial(_with_void(metrics.Perplexity, 5000), _tokens),
    "MeanSquaredError": Trial(metrics.MeanSquaredError, _values),
    "R2Score": Trial(partial(metrics.R2Score, 3), _values),
    "ClassificationReport": Trial(_with_void(reports.ClassificationReport, 40), _ROWS),
    "SegmentationReport": Trial(_with_void(reports.SegmentationReport, 5), _MASKS),
}


def _iou(
    classes: int, batch: Callable[[], PredsAndTarget], upsampled: bool = False
) -> tuple[Trial, Peer]:
    task, options = ("binary", {}) if classes == 1 else ("multiclass", {"num_classes": classes})
    peer = _with_void(stock.JaccardIndex, task, validate_args=False, **options)
    return Trial(_with_void(metrics.IoU, classes), batch, upsampled), peer


def _binary_masks() -> PredsAndTarget:
    logits, target = _scores(1, 8, 512, 512, region=32)
    return logits[:, 0], target


TIMES = {
    "IoU, 4x21x512x512": _iou(21, partial(_scores, 21, 4, 512, 512, region=32)),
    "IoU, noise, 2x150x256x256": _iou(150, partial(_scores, 150, 2, 256, 256)),
    "Binary IoU, 8x512x512": _iou(1, _binary_masks),
    "IoU, Upsampled 2x19x128x128": _iou(19, partial(_small_logits, 19, 2, 128), upsampled=True),
    "Accuracy, 256x1000": (
        Trial(_with_void(metrics.Accuracy), partial(_scores, 1000, 256)),
        _with_void(stock.Accuracy, "multiclass", num_classes=1000, validate_args=False),
    ),
}

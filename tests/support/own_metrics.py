"""Metrics as users write them. Stored samples name this module and these classes."""

import torch

from deepml.metrics import AdditiveMetric, ConfusionMetric, IoU


class Tversky(ConfusionMetric):
    def __init__(self, alpha):
        super().__init__(per_image=True)
        self.alpha = alpha

    def score(self, counts):
        return counts.tp / (counts.tp + self.alpha * counts.fp + (1 - self.alpha) * counts.fn)


class Cropped(IoU):
    def update(self, preds, target):
        super().update([preds[0][:3]], [target[0][:3]])


class MeanRelativeError(AdditiveMetric):
    higher_is_better = False
    terms = ("error", "entries")

    def measure(self, preds, target):
        error = ((preds - target) / target).abs()
        return error, torch.ones_like(error)

    def score(self, error, entries):
        return error / entries

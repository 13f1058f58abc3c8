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


class PlainF1(torch.nn.Module):
    """Macro F1 as a plain module, in which an absent class scores 0."""

    def __init__(self, classes):
        super().__init__()
        self.classes = classes

    def forward(self, preds, target):
        guess, scores = preds.argmax(1), []
        for label in range(self.classes):
            hits = ((guess == label) & (target == label)).sum()
            scores.append(
                2 * hits / ((guess == label).sum() + (target == label).sum()).clamp(min=1)
            )
        return torch.stack(scores).mean()

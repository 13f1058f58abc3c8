"""Seeded inputs that look like a half-trained model's."""

import torch
from torch.nn import functional

VOID = 255


def masks(samples, classes, side, void=0.05):
    """Regions of about 32x32 pixels, some of them void."""
    coarse = torch.randint(classes, (samples, 1, side // 32, side // 32)).float()
    coarse[torch.rand(coarse.shape) < void] = VOID
    return functional.interpolate(coarse, (side, side))[:, 0].long()


def logits_for(target, classes):
    """Noise, with the target's class raised so that about three in four entries are right."""
    logits = torch.randn(len(target), classes, *target.shape[1:])
    if classes == 1:
        return logits + (target == 1)[:, None] * 2 - 1
    own = target.where(target != VOID, 0)[:, None] if target.ndim > 1 else target[:, None]
    return logits.scatter_add_(1, own, torch.full(own.shape, 2.7))


def segmentation(samples, classes, side):
    torch.manual_seed(0)
    target = masks(samples, max(2, classes), side)
    return logits_for(target, classes), target


def label_maps(samples, classes, side):
    """The predicted regions are the true ones, shifted, with one pixel in twenty speckled."""
    torch.manual_seed(0)
    target = masks(samples, classes, side)
    preds = target.roll((3, 5), (1, 2))
    speckled = (preds == VOID) | (torch.rand(preds.shape) < 0.05)
    return preds.where(~speckled, torch.randint_like(preds, classes)), target


def classification(samples, classes):
    torch.manual_seed(0)
    target = torch.randint(classes, (samples,))
    return logits_for(target, classes), target

"""The portable kernel's short cut on a CPU, for a classifier's batch that has no fault.

Such a batch is small. NumPy has less overhead than torch, and its argmax is vectorised.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deepml._batch.tally import FLAGS
from deepml._batch.tensors import Batch
from deepml._kernels import decode

Array = NDArray[Any]

# NumPy has one thread, so larger batches are left to torch.
_MAX_SCORES = 2**22


def count(batch: Batch) -> Tensor | None:
    """None for any other batch."""
    plan, preds, target = batch
    samples, classes, _ = plan.preds_shape
    if plan.binary or not plan.scores or preds.ndim != 2 or plan.settings.per_image:
        return None
    if target.is_floating_point() or samples * classes > _MAX_SCORES:
        return None
    scores, truth = decode.widen(preds).numpy(), target.numpy().ravel().astype(np.int64, copy=False)
    for label in plan.settings.ignore:
        if not (kept := truth != label).all():
            scores, truth = scores[kept], truth[kept]
    # An argmax costs less than a max. Read as unsigned, a negative label is large.
    unsigned = truth.view(np.uint64)
    if not len(truth) or unsigned.item(unsigned.argmax()) >= classes:
        return None

    layout, k = plan.form.layout, plan.settings.top_k
    if k > 1:
        ranks = _ranks(scores, truth)
        return None if ranks is None else _totals(ranks < k)
    if _has_nan(scores):
        return None
    guess = scores.argmax(1)
    if layout == "totals":
        return _totals(guess == truth)
    if layout == "matrix":
        found = truth * (classes + 1) + guess
    else:
        found = np.concatenate([truth[guess == truth], classes + guess, 2 * classes + truth])
    return torch.from_numpy(np.bincount(FLAGS + found, minlength=FLAGS + plan.form.size))


def _has_nan(scores: Array) -> bool:
    return math.isnan(scores.item(scores.argmax()))


def _totals(hits: Array) -> Tensor:
    right = np.count_nonzero(hits)
    return torch.from_numpy(np.array([0] * FLAGS + [len(hits) - right, right] * 2, np.int64))


def _ranks(scores: Array, truth: Array) -> Array | None:
    """How many classes come before the target's. Of equal scores, the lower class comes first."""
    samples, classes = scores.shape
    own = scores[np.arange(samples), truth, None]
    signs = torch.from_numpy(scores).sub(torch.from_numpy(own)).sign_()
    # Unless a score is tied with the target's or NaN, all other signs are 1 or -1.
    if signs.ravel().dot(signs.ravel()).item() == samples * (classes - 1):
        return (signs.sum(1).numpy() + (classes - 1)) / 2
    if _has_nan(scores):
        return None
    return np.where(np.arange(classes) < truth[:, None], scores >= own, scores > own).sum(1)

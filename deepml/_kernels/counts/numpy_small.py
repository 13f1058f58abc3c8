"""The portable kernel's short cut on a CPU, for a small batch that has no fault.

NumPy has less overhead than torch, and its argmax is vectorised along a classifier's rows.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from deepml._batch.shapes import Plan
from deepml._batch.tally import FLAGS, OUTSIDE_UNIT, UNIT_HIGH, UNIT_LOW
from deepml._batch.tensors import Batch
from deepml._kernels import decode

Array = NDArray[Any]

# NumPy has one thread and makes more passes, so larger batches are left to torch.
_MAX_SCORES = 2**22
_MAX_ENTRIES = 2**12


def count(batch: Batch, out: Array) -> bool:
    """Add the batch's tally to `out`. Return False, and add nothing, for any other batch."""
    plan, preds, target = batch
    samples, channels, pixels = plan.preds_shape
    in_rows = plan.scores and not plan.binary and pixels == 1
    if plan.settings.per_image or samples * channels * pixels > _MAX_SCORES:
        return False
    if not in_rows and samples * plan.target_shape[1] * pixels > _MAX_ENTRIES:
        return False
    # NumPy lacks most narrow floats.
    preds = preds.float() if plan.scores and preds.itemsize < 4 else preds
    target = target.float() if target.itemsize < 4 and target.is_floating_point() else target
    return (_binary if plan.binary else _multiclass)(plan, preds.numpy(), target.numpy(), out)


def _counted(plan: Plan, truth: Array) -> Array:
    marks = (truth != np.int64(label) for label in plan.settings.ignore)
    return functools.reduce(np.logical_and, marks)


def _multiclass(plan: Plan, preds: Array, truth: Array, out: Array) -> bool:
    if truth.dtype.kind == "f":
        return False
    if not plan.scores:
        preds = preds.ravel().astype(np.int64, copy=False)
    elif preds.ndim > 2:
        preds = preds.reshape(plan.preds_shape).swapaxes(1, 2).reshape(-1, plan.classes)
    truth, classes = np.asarray(truth.ravel(), np.int64), plan.classes
    if plan.settings.ignore and not (kept := _counted(plan, truth)).all():
        preds, truth = preds[kept], truth[kept]
    if not (len(truth) and _are_classes(truth, classes)):
        return False

    if (k := plan.settings.top_k) > 1:
        if (ranks := _ranks(preds, truth)) is not None:
            _add_totals(ranks < k, out)
        return ranks is not None
    if _has_nan(preds) if plan.scores else not _are_classes(preds, classes):
        return False
    guess, layout = preds.argmax(1) if plan.scores else preds, plan.form.layout
    if layout == "totals":
        _add_totals(guess == truth, out)
    elif layout == "matrix":
        np.add.at(out[FLAGS:], truth * (classes + 1) + guess, 1)
    else:
        cells = np.concatenate([truth[guess == truth], classes + guess, 2 * classes + truth])
        np.add.at(out[FLAGS:], cells, 1)
    return True


def _binary(plan: Plan, preds: Array, truth: Array, out: Array) -> bool:
    preds, truth = preds.reshape(plan.preds_shape), truth.reshape(plan.preds_shape)
    cuts, starts = _cuts_and_starts(plan, preds.dtype)
    cells = starts + 3 * (truth == 1) + (preds > cuts)
    if plan.settings.ignore and not (kept := _counted(plan, truth)).all():
        cells, preds, truth = cells[:, kept], preds[kept], truth[kept]
    if not (truth.size and _are_bits(truth)):
        return False
    if _has_nan(preds) if plan.scores else not _are_bits(preds):
        return False
    out += np.bincount(cells.ravel(), minlength=len(out))
    out[OUTSIDE_UNIT] += np.count_nonzero((preds < UNIT_LOW) | (preds > UNIT_HIGH))
    return True


@functools.lru_cache(maxsize=64)
def _cuts_and_starts(plan: Plan, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return the thresholds and the first cells, each (interpretation, 1, channel, 1)."""
    cuts = np.array(decode.listed_cuts(plan.settings) if plan.scores else [0, 0], dtype)
    starts = np.arange(FLAGS, FLAGS + plan.form.size, 6)
    return cuts.reshape(2, 1, -1, 1), starts.reshape(2, 1, -1, 1)


def _are_classes(labels: Array, classes: int) -> bool:
    # An argmax costs less than a max. Read as unsigned, a negative label is large.
    unsigned = labels.view(np.uint64)
    return unsigned.item(unsigned.argmax()) < (classes or 2**63)


def _are_bits(labels: Array) -> bool:
    return np.count_nonzero(labels) == np.count_nonzero(labels == 1)


def _has_nan(scores: Array) -> bool:
    return math.isnan(scores.item(scores.argmax()))


def _add_totals(hits: Array, out: Array) -> None:
    right, cells = hits.tobytes().count(1), out.data  # Python's types are quicker for so little.
    for start in (FLAGS, FLAGS + 2):
        cells[start] += len(hits) - right
        cells[start + 1] += right


def _ranks(scores: Array, truth: Array) -> Array | None:
    """Count the classes that rank above the target. Of equal scores, the lower class is first."""
    samples, classes = scores.shape
    own = scores[np.arange(samples), truth, None]
    signs = torch.from_numpy(scores).sub(torch.from_numpy(own)).sign_()
    # Unless a score is tied with the target's or NaN, all other signs are 1 or -1.
    if signs.ravel().dot(signs.ravel()).item() == samples * (classes - 1):
        return (signs.sum(1).numpy() + (classes - 1)) / 2
    if _has_nan(scores):
        return None
    return np.where(np.arange(classes) < truth[:, None], scores >= own, scores > own).sum(1)

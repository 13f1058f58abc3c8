"""Checks for input that is valid, but looks like a mistake.

A check gives a message, or False if the batch clears the stream, or None if it cannot tell.
"""

from collections.abc import Callable
from typing import Literal

from torch import Tensor

from deepml._batch.devices import on_host
from deepml._batch.options import Settings
from deepml._batch.samples import SampleInfo
from deepml._batch.tally import UNIT_HIGH, UNIT_LOW
from deepml._batch.tensors import Batch
from deepml._kernels import decode
from deepml._warnings import warn

Verdict = str | Literal[False] | None
Check = Callable[[Batch], Verdict]

# Most checks need only a share of the entries.
_SAMPLE = 2**16
# Fewer than `_FEW` entries may look odd by chance. `_ENOUGH` settle a check for the stream.
_FEW, _ENOUGH = 16, 2**12
_THRESHOLD = (
    "threshold is a probability, also for logits, so {} calls {} positive. For a cut at a logit "
    "of x, pass sigmoid(x): 0.5 for 0."
)


class InputChecker:
    """Looks at a stream's batches until they have settled each check. Warns of each once."""

    def __init__(self) -> None:
        self.warned: set[str] = set()
        self.restart()

    def restart(self) -> None:
        """Open all checks again, because the next stream may come from another loader."""
        self._open: dict[Settings, list[Check]] = {}

    def is_open(self, settings: Settings) -> bool:
        """Tell whether a check has yet to be settled for these settings."""
        return bool(self._open.get(settings, _CHECKS))

    def look(self, batches: list[Batch], info: SampleInfo, may_wait: bool = False) -> None:
        """Run the open checks. Values off the CPU are read only if the host `may_wait`."""
        for batch in batches:
            if (checks := self._open.get(batch.plan.settings)) is None:
                checks = [*_CHECKS, _ScaleOfItsOwn()]
            if checks:
                target = batch.raw_target
                readable = on_host(target) or (may_wait and not target.is_meta)
                is_unnamed = info.ids is None and info.positions is None  # Or else it is a batch.
                self._open[batch.plan.settings] = [
                    check
                    for check in checks
                    if (is_unnamed if check is _one_mask_without_a_batch else readable)
                    and self._stays_open(check, batch)
                ]

    def _stays_open(self, check: Check, batch: Batch) -> bool:
        verdict = check.__name__ not in self.warned and check(batch)
        if verdict:
            self.warn_once(verdict, check.__name__)
        return verdict is None

    def warn_once(self, message: str, kind: str = "") -> None:
        if (kind or message) not in self.warned:
            self.warned.add(kind or message)
            warn(message)

    def clear(self, kind: str) -> None:
        """Mark a check as settled, so that it never warns."""
        self.warned.add(kind)


def check_threshold(settings: Settings) -> None:
    if settings.from_logits and 0 in settings.thresholds:
        warn(_THRESHOLD.format(0, "everything"))
    elif settings.from_logits and settings.thresholds == (1,):
        warn(_THRESHOLD.format(1, "nothing"))


def _threshold_meant_as_a_logit(batch: Batch) -> Verdict:
    settings = batch.plan.settings
    if 0 not in settings.thresholds or settings.from_logits is not None:
        return False
    if not (batch.plan.binary and batch.plan.scores):
        return False
    are_logits = decode.outside_unit(_sample(batch.raw_preds)).any()
    return _THRESHOLD.format(0, "everything") if are_logits else None


class _ScaleOfItsOwn:
    """Finds binary scores that are read as logits, although none is negative."""

    __name__ = "scale of its own"

    def __init__(self) -> None:
        self._entries = self._negatives = self._above_1 = 0

    def __call__(self, batch: Batch) -> Verdict:
        plan, settings = batch.plan, batch.plan.settings
        only_ranks = settings.needs_scores and not settings.needs_chances
        if not (plan.binary and plan.scores) or settings.from_logits is not None or only_ranks:
            return False
        scores = _sample(batch.raw_preds)
        if (scores < UNIT_LOW).any():
            return False
        self._entries += len(scores)
        self._negatives += int((_sample(batch.raw_target) == 0).sum())
        self._above_1 += int((scores > UNIT_HIGH).sum())
        # A new model's logits may all be positive, but few are large, and it has no threshold.
        needed = self._entries / 10 if settings.thresholds == (0.5,) else 1
        if self._negatives >= _FEW and self._above_1 >= needed:
            return (
                "Some scores exceed 1, so all are read as logits, but none is negative. For scores "
                "on a scale of their own, pass from_logits=False and a threshold on that scale. "
                "Divide percentages by 100. If they are logits, pass from_logits=True."
            )
        return None if self._entries < _ENOUGH else False


def _logits_read_as_probabilities(batch: Batch) -> Verdict:
    plan = batch.plan
    if plan.binary or not plan.settings.needs_chances or plan.settings.from_logits:
        return False
    rows = _sample_of_rows(batch.raw_preds, 1)
    if decode.outside_unit(rows).any() or ((rows.sum(1) - 1).abs() < 0.05).any():
        return False
    if rows.numel() < _FEW:  # A few logits may lie in [0, 1] by chance, and later ones will not.
        return None
    return (
        "The scores all lie in [0, 1] and are read as probabilities, but their rows do not sum to "
        "1. If they are logits, pass from_logits=True."
    )


def _rows_read_as_labels(batch: Batch) -> Verdict:
    plan, preds, target = batch
    if plan.binary or plan.scores or preds.shape != target.shape or preds.ndim < 2:
        return False
    # One-hot rows have their classes in dimension 1, or last, where `one_hot` puts them.
    for dim in {1, preds.ndim - 1}:
        width = preds.shape[dim]
        if width < 2 or plan.classes not in (0, width):
            continue
        guess, truth = (_sample_of_rows(part, dim) for part in (preds, target))
        if not (_is_hard(guess) and _is_hard(truth)):
            return False
        one_hot = (truth.sum(1) == 1).all() and (guess.sum(1) == 1).all()
        # Any two of these signs are enough. One alone is common in small masks.
        if sum([bool(one_hot), len(truth) > 1, plan.classes > 2]) >= 2:
            return (
                f"Integer preds and target of shape {tuple(preds.shape)} look like one-hot or "
                "multilabel rows, but each 0 and 1 is read as a label. Pass the argmax of one-hot "
                "rows, or is_multiclass=False for independent labels."
            )
    return None if preds.numel() == preds.shape[1] else False


def _mask_divided_by_255(batch: Batch) -> Verdict:
    plan, _, target = batch
    if not (plan.binary and target.is_floating_point()):
        return False
    top = target.amax().item()
    if not top < 0.5:  # A void of 255 has become 1, or was put in afterwards.
        sample = _sample(target)
        top = sample.where((sample > 0) & (sample < 1), 0).amax().item()
    elif top <= 0:
        return None
    label = round(top * 255)
    # The tolerance is bfloat16's. A larger share of 255 may be a smoothed label, such as 0.2.
    if 1 <= label <= 50 and abs(top * 255 - label) < min(0.005 * label, 0.05):
        return (
            f"target looks divided by 255, as by ToTensor: it holds {label}/255, which counts as "
            "negative. Load masks without scaling, or pass (target > 0)."
        )
    return False


def _arguments_swapped(batch: Batch) -> Verdict:
    plan, preds, target = batch
    if not target.is_floating_point() or not (plan.binary or (plan.one_hot and not plan.scores)):
        return False
    if plan.binary:
        truth = _sample(target)
        if not _is_hard(_sample(preds)):
            return False
        # A resized mask is soft only along its outlines, and a scaled one has its own check.
        like_scores = (truth > 0) & (truth < 1) & (truth.amax() > 1.01 / 255)
    else:
        rows = _sample_of_rows(target, 1)
        # A mixup row raises two classes above the rest, also with label smoothing.
        raised = (rows > rows.amin(1, keepdim=True)).sum(1)
        like_scores = raised > 2 if rows.shape[1] > 3 else (rows != 0).all(1)
    if like_scores.float().mean() > 0.5:
        return (
            "The arguments look swapped: preds holds labels, and target holds scores. The order "
            "is (preds, target), unlike scikit-learn's."
        )
    return False


def _one_mask_without_a_batch(batch: Batch) -> Verdict:
    plan, preds, _ = batch
    if not plan.settings.per_image or preds.ndim != 2 or plan.preds_shape[1] > 1:
        return False
    if min(preds.shape) < max(16, max(preds.shape) / 4):
        return False
    return (
        f"The batch dimension looks missing: a mask of shape {tuple(preds.shape)} is read as "
        f"{len(preds)} images of one row. Pass mask[None]. For rows that are samples, add a "
        "channel: rows[:, None]."
    )


_CHECKS: list[Check] = [
    _threshold_meant_as_a_logit,
    _logits_read_as_probabilities,
    _rows_read_as_labels,
    _mask_divided_by_255,
    _arguments_swapped,
    _one_mask_without_a_batch,
]


def _is_hard(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _sample(values: Tensor) -> Tensor:
    return _sample_of_rows(values[..., None], -1)[:, 0]


def _sample_of_rows(values: Tensor, dim: int) -> Tensor:
    """Take evenly spaced rows along `dim`, without copying the rest."""
    values = values.movedim(dim, -1)
    while values.numel() > max(_SAMPLE, 6 * values.shape[-1]):
        longest = max(range(values.ndim - 1), key=values.size)
        values = values.movedim(longest, 0)[::3]
    return values.flatten(0, -2).float()

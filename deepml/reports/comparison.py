"""Whether one model beats another on the same samples."""

import dataclasses
import math

import torch

from deepml.reports.bootstrap import Resampling
from deepml.reports.names import Id
from deepml.reports.report import Report
from deepml.reports.snapshot import Snapshot, pick


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`regressions` has (id, change in its score) of each sample that got worse, largest first.

    An image's score is its Dice for a Dice key, its accuracy for `pixel_accuracy`, else its IoU.
    """

    key: str
    difference: float
    low: float
    high: float
    p_value: float
    level: float
    regressions: list[tuple[Id, float]] = dataclasses.field(repr=False)

    def __str__(self) -> str:
        verdict = "b is better" if self.low > 0 else "a is better" if self.high < 0 else "undecided"
        return (
            f"{self.key}: b - a = {self.difference:+.4f}, {self.level * 100:g}% interval "
            f"[{self.low:+.4f}, {self.high:+.4f}], p = {self.p_value:.2g}: {verdict}"
        )


def compare(
    a: Report,
    b: Report,
    key: str,
    *,
    of_class: int | str | None = None,
    level: float = 0.95,
    resamples: int = 2000,
    seed: int = 0,
) -> Comparison:
    """Score `key` of b minus that of a, with both scored on the same resamples.

    The result has `difference`, `low`, `high`, the two-sided `p_value`, and `regressions`.

    >>> from deepml.reports import ClassificationReport
    >>> a, b, target = ClassificationReport(), ClassificationReport(), torch.ones(40).long()
    >>> a.update(torch.arange(40) >= 10, target)
    >>> b.update(torch.arange(40) != 20, target)
    >>> result = compare(a, b, "accuracy")
    >>> round(result.difference, 3), result.p_value < 0.05, result.regressions
    (0.225, True, [(20, -1.0)])
    """
    _check_settings(a, b)
    first, second, label = a._snapshot(), b._snapshot(), a._label(of_class)
    _check_samples(first, second)

    def differences(resampling: Resampling | None) -> list[torch.Tensor]:
        pairs = zip(first.scores(resampling), second.scores(resampling), strict=True)
        return [pick(after, key, label) - pick(before, key, label) for before, after in pairs]

    resampling = Resampling(level, resamples, seed)
    (given,), resampled = differences(None), differences(resampling)
    draws = torch.cat([given[:0], *resampled])
    valid, tail = int((~draws.isnan()).sum()), int(min((draws <= 0).sum(), (draws >= 0).sum()))
    p_value = min(1.0, 2 * (tail + 1) / (valid + 1)) if valid else math.nan
    changes = (second.samples.each(key, label) - first.samples.each(key, label)).tolist()
    worse = [pair for pair in zip(first.names.ids, changes, strict=True) if pair[1] < 0]
    difference, low, high = resampling.interval(given[0], resampled).tolist()
    return Comparison(key, difference, low, high, p_value, level, sorted(worse, key=lambda p: p[1]))


def _check_settings(a: Report, b: Report) -> None:
    if not (isinstance(a, Report) and isinstance(b, Report)) or a._kind != b._kind:
        raise ValueError(f"Cannot compare a {type(a).__name__} with a {type(b).__name__}.")
    second = b._options()
    for name, value in a._options().items():
        # One model may give logits and the other probabilities. As text, NaN equals NaN.
        if name != "from_logits" and repr(value) != repr(second[name]):
            raise ValueError(f"The reports differ in {name}: {value} and {second[name]}.")


def _check_samples(a: Snapshot, b: Snapshot) -> None:
    ids = a.names.ids
    for side, own, other in (("a", ids, set(b.names.ids)), ("b", b.names.ids, set(ids))):
        if extra := [each for each in own if each not in other]:
            raise ValueError(
                f"The reports differ in ids: {len(extra)} are only in {side}, such as {extra[:3]}."
            )
    if a.names.groups != b.names.groups:
        raise ValueError("The reports differ in their groups. Give both the same ones.")
    if differing := (a.samples.targets != b.samples.targets).any(1).nonzero()[:, 0].tolist():
        raise ValueError(
            f"The reports differ in the targets of {len(differing)} samples, such as "
            f"{[ids[row] for row in differing[:3]]}. Without ids, both need the same order."
        )

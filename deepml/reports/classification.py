"""The report on whole samples. Its rows are each sample's target, prediction and confidence."""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepml._batch.arguments import positive_int
from deepml._batch.devices import wide_float
from deepml._batch.options import IgnoreIndex, Threshold, parse_settings
from deepml._batch.tally import NAN, OUTSIDE_UNIT, Vote, by_vote
from deepml._engine import averaging
from deepml._engine.averaging import Averaging, Counts
from deepml._engine.source import Source
from deepml._engine.state import State
from deepml._kernels import decode
from deepml._kernels.rows import top_probability
from deepml.reports.names import Id
from deepml.reports.report import Report
from deepml.reports.snapshot import Samples, Scores
from deepml.reports.storage import require

_FORMULAS: dict[str, averaging.Formula] = {
    "f1": averaging.f_beta,
    "precision": averaging.precision,
    "recall": averaging.recall,
}


class Confusion(NamedTuple):
    target: str
    predicted: str
    samples: int


class Mistake(NamedTuple):
    id: Id
    target: str
    predicted: str
    confidence: float


class ClassificationReport(Report):
    """Accuracy, F1, precision and recall, with intervals and the mistakes behind them.

    Takes scores (N, C) or labels (N,) against labels (N,); binary scores (N,) against 0/1; or
    multilabel scores (N, C) against 0/1. `class_names` has one name for each class, and
    `ConfusionMetric` describes the other arguments.

    >>> report = ClassificationReport(2, class_names=["cat", "dog"])
    >>> report.update(torch.tensor([[0.25, 0.75], [0.1, 0.9]]), torch.tensor([0, 1]))
    >>> report.compute()["accuracy"]
    tensor(0.5000)
    >>> report.mistakes(1)
    [Mistake(id=0, target='cat', predicted='dog', confidence=0.75)]
    """

    _kind, _unit, _main_key = "classification", "sample", "f1"

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        class_names: Sequence[str] | None = None,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        include_background: bool = True,
        absent: float = math.nan,
        zero_division: float = 0.0,
        **kwargs: Any,
    ) -> None:
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        rules = Averaging.parse(settings, "macro", include_background, absent, zero_division)
        # A confidence depends on the reading, also where the predicted class does not.
        settings = settings._replace(from_logits=None if from_logits is None else bool(from_logits))
        super().__init__(settings, rules, class_names, **kwargs)
        labels = 1 if settings.task == "multiclass" else int(num_classes)
        # (target | predicted from probabilities | from logits), and the two readings' confidences.
        self._declare("classes", 0, labels, 3, dtype=torch.int32)
        self._declare("confidences", 0, labels, 2, dtype=torch.float64)

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"zero_division": self._averaging.zero_division}

    def _rows(self, source: Source) -> State:
        batch = source.batch(self._settings)
        plan, tally = batch.plan, source.count(self._settings)[0]
        if not plan.preds_shape[0]:
            return tally, *(
                self._slots[name].empty.to(tally.device) for name in ("classes", "confidences")
            )
        if plan.preds_shape[2] != 1:
            raise ValueError(
                "ClassificationReport takes one prediction a sample, got preds of shape "
                f"{tuple(source.preds.shape)}. Flatten them, or use SegmentationReport for masks."
            )
        target = decode.targets(batch.target, plan)
        predicted = decode.predictions(batch, target)
        scores = batch.preds.to(wide_float(tally.device))
        if not plan.scores:
            confidences = [torch.full_like(scores, math.nan)] * 2
        elif plan.binary:
            readings = zip(predicted, (scores, scores.sigmoid()), strict=True)
            confidences = [chance.where(guess == 1, 1 - chance) for guess, chance in readings]
        else:
            confidences = [scores.amax(1, keepdim=True), top_probability(scores)]
            tally = tally.clone()
            tally[OUTSIDE_UNIT] = (decode.outside_unit(scores).any(1, True) & (target >= 0)).sum()
        classes = torch.cat([target, predicted[0], predicted[-1]], 2).int()
        return tally, classes, torch.cat(confidences, 2).clamp(0, 1)

    def _samples(self, rows: State, logits: Vote) -> "_Predictions":
        classes, confidences = rows
        return _Predictions(
            classes[..., 0].long(),
            by_vote(logits, classes[..., 1], classes[..., 2]).long(),
            by_vote(logits, confidences[..., 0], confidences[..., 1]),
            self._form.classes,
            self._averaging,
        )

    def _check_rows(self, rows: State) -> None:
        classes, confidences = rows
        codes = self._form.classes if self._settings.task == "multiclass" else 2
        require(((classes >= NAN) & (classes < codes)).all(), "a class is out of range")
        require(not ((confidences < 0) | (confidences > 1)).any(), "a confidence is out of range")

    def _convention(self) -> str:
        return "" if self._settings.task == "binary" else "Classes weigh the same, unless weighted."

    def _name(self, code: int, label: int) -> str:
        if code < 0:
            return "void"
        if self._settings.task != "multilabel":
            return self.class_names[code]
        return self.class_names[label] if code else f"not {self.class_names[label]}"

    def _all_mistakes(self) -> Iterator[Mistake]:
        samples, names, _ = self._snapshot()
        assert isinstance(samples, _Predictions)
        wrong = samples.counted & ~samples.right
        columns = samples.targets[wrong], samples.predicted[wrong], samples.confidence[wrong]
        found = zip(wrong.nonzero().tolist(), *(column.tolist() for column in columns), strict=True)
        for (row, label), target, predicted, confidence in found:
            sides = self._name(target, label), self._name(predicted, label)
            yield Mistake(names.ids[row], *sides, confidence)

    def mistakes(self, count: int = 10) -> list[Mistake]:
        """(id, target, predicted, confidence) of the most confident wrong predictions."""
        # Predicted labels have a confidence of NaN, and go last.
        ranked = sorted(
            self._all_mistakes(), key=lambda m: -m.confidence if m.confidence >= 0 else 1
        )
        return ranked[: positive_int("count", count)]

    def confusions(self, count: int = 10) -> list[Confusion]:
        """(target, predicted, samples) of the commonest kinds of mistake."""
        pairs = collections.Counter((m.target, m.predicted) for m in self._all_mistakes())
        return [Confusion(*pair, n) for pair, n in pairs.most_common(positive_int("count", count))]


class _Predictions(Samples):
    """Codes and confidences are (N, 1) for one class a sample, and (N, C) for C labels."""

    def __init__(
        self, targets: Tensor, predicted: Tensor, confidence: Tensor, classes: int, rules: Averaging
    ) -> None:
        self.targets, self.predicted, self.confidence = targets, predicted, confidence
        self._classes, self._rules = classes, rules
        self._binary = targets.shape[1] == classes
        self.counted = targets >= 0
        self.right = self.counted & (targets == predicted)

    @functools.cached_property
    def _outcomes(self) -> Tensor:
        """(N, 4 x labels): 1 under each label's outcome. Made once for all runs of resamples."""
        positive, negative, right = self.targets == 1, self.targets == 0, self.right
        marks = [positive & right, negative & (self.predicted == 1), positive & ~right]
        marks.append(negative & right)
        return torch.cat(marks, 1).to(self.confidence.dtype)

    @functools.cached_property
    def _right_and_counted(self) -> Tensor:
        return torch.stack([self.right.sum(1), self.counted.sum(1)], 1).to(self.confidence.dtype)

    def _counts(self, weights: Tensor) -> Counts:
        target, predicted, counted, right = self.targets, self.predicted, self.counted, self.right
        if self._binary:
            return Counts(*(weights @ self._outcomes.to(weights.dtype)).chunk(4, 1))
        by_sample = weights.T.contiguous()

        def by_class(codes: Tensor, kept: Tensor) -> Tensor:
            sums = by_sample.new_zeros(self._classes + 1, len(weights))
            return sums.index_add_(0, codes.where(kept, self._classes)[:, 0], by_sample)[:-1].T

        tp, fn = by_class(target, right), by_class(target, counted & ~right)
        fp = by_class(predicted, counted & ~right & (predicted >= 0))
        return Counts(tp, fp, fn, (tp + fn).sum(1, keepdim=True) - tp - fp - fn)

    def scores(self, weights: Tensor) -> Scores:
        counts, rules = self._counts(weights), self._rules
        right, total = (weights @ self._right_and_counted.to(weights.dtype)).unbind(1)
        by_class = {key: rules.scores(formula, counts) for key, formula in _FORMULAS.items()}
        overall = {"accuracy": right / total}
        for suffix, each in (("", rules), ("_weighted", rules._replace(average="weighted"))):
            for key, formula in _FORMULAS.items():
                overall[key + suffix] = each.value(formula, counts, None, by_class[key])
        return Scores(overall, by_class)

    def each(self, key: str, label: int | None) -> Tensor:
        if label is None:
            return self.right.sum(1).double() / self.counted.sum(1)
        column, code = (label, 1) if self._binary else (0, label)
        involved = self.counted & ((self.targets == code) | (self.predicted == code))
        return self.right.double().where(involved, math.nan)[:, column]

    def pooled(self) -> Counts:
        counts = self._counts(self.confidence.new_ones(1, len(self.targets)))
        return Counts(*(count[0] for count in counts))

    def support(self) -> dict[str, Tensor]:
        counts = self.pooled()
        return {"samples": counts.tp + counts.fn}

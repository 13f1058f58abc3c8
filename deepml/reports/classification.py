"""The report on whole samples. Its rows are each sample's target, prediction and confidence."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepml._batch.arguments import as_list, positive_int
from deepml._batch.devices import wide_float
from deepml._batch.options import (
    ClassNames,
    IgnoreIndex,
    Settings,
    Threshold,
    count_named,
    numbered,
    parse_settings,
)
from deepml._batch.tally import FLAGS, OUTSIDE_UNIT, IsLogits, as_interpreted
from deepml._engine import averaging
from deepml._engine.averaging import Averaging
from deepml._engine.names import Id
from deepml._engine.source import AnySource, Source
from deepml._engine.states import State
from deepml._kernels import decode
from deepml._kernels.rows import top_probability
from deepml._per_sample import wording
from deepml._per_sample.base import Rows, Scoring, no_rows
from deepml._per_sample.counts import (
    F_SCORE,
    PRECISION,
    RECALL,
    CountFormula,
    Pooled,
    PredictionRows,
    Predictions,
    Ratio,
    ShareRight,
)
from deepml._per_sample.terms import Terms
from deepml.reports.counting import CountingReport
from deepml.reports.rendering import contents
from deepml.reports.store.members import Metrics
from deepml.reports.store.snapshot import Snapshot

_FORMULAS: dict[str, tuple[str, averaging.Formula, Ratio]] = {
    "f1": ("the F1 score", averaging.f_beta, F_SCORE),
    "precision": (wording.PRECISION, averaging.precision, PRECISION),
    "recall": (wording.RECALL, averaging.recall, RECALL),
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


class ClassificationReport(CountingReport):
    """Accuracy, F1, precision and recall, with intervals and the mistakes behind them.

    Takes scores (N, C) or labels (N,) against labels (N,); binary scores (N,) against 0/1; or
    multilabel scores (N, C) against 0/1. `ConfusionMetric` describes the other arguments.

    Args:
        class_names: One name for each class. Labels may then be these names, and `num_classes`
            may be left out. Two names without it are a binary task, with the positive second.
        metrics: More scores by name, such as `{"auroc": AUROC()}`, with the report's task and void.
        sample_weights: Whether `update` takes a `sample_weight`, which weighs every score.

    >>> report = ClassificationReport(2, class_names=["cat", "dog"])
    >>> report.update(torch.tensor([[0.25, 0.75], [0.1, 0.9]]), torch.tensor([0, 1]))
    >>> report.compute()["accuracy"]
    tensor(0.5000)
    >>> report.mistakes(1)
    [Mistake(id=0, target='cat', predicted='dog', confidence=0.75)]
    >>> report = ClassificationReport(class_names=["cat", "dog", "eel"])
    >>> report(["cat", "eel"], ["cat", "dog"])["accuracy"]
    tensor(0.5000)
    """

    _kind, _main_key = "classification", "f1"
    _case_keys = "accuracy", *_FORMULAS
    _columns = "tp", "fp", "fn", "tn", "samples"
    _reads_names = True

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        class_names: ClassNames = None,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        include_background: bool = True,
        absent: float = math.nan,
        zero_division: float = 0.0,
        metrics: Metrics | None = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        if class_names is not None and num_classes == 1:
            class_names = class_names if isinstance(class_names, Mapping) else as_list(class_names)
            named = count_named(class_names, ignore_index)
            num_classes = named if named > 2 or (named == 2 and is_multiclass) else 1
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        rules = Averaging.parse(settings, "macro", include_background, absent, zero_division)
        # A confidence depends on from_logits, also where the predicted class does not.
        settings = settings._replace(from_logits=None if from_logits is None else bool(from_logits))
        super().__init__(
            settings, rules, class_names, metrics, sample_weights=sample_weights, **kwargs
        )

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"zero_division": self._averaging.zero_division}

    def _source(self, preds: Any, target: Any, info: dict[str, Any]) -> AnySource:
        if self._settings.task != "multilabel":
            known = self.class_names, self._settings.ignore
            preds, target = numbered(preds, "preds", *known), numbered(target, "target", *known)
        return super()._source(preds, target, info)

    def _own_scorings(self) -> dict[str, Scoring]:
        rows, rules = PredictionRows(self._settings), self._averaging
        accuracy = functools.partial(
            wording.of, "the share of predictions that are right", self._settings
        )
        scorings = {"accuracy": Scoring(rows, ShareRight, describe=accuracy)}
        for suffix, each in (("", rules), ("_weighted", rules._replace(average="weighted"))):
            for key, (meaning, formula, ratio) in _FORMULAS.items():
                has_own = self._settings.task == "binary" and key != "f1"
                scorings[key + suffix] = Scoring(
                    rows,
                    functools.partial(Pooled, rule=CountFormula(formula, ratio, each)),
                    by_class=not suffix,
                    ranked_by=None if has_own else "accuracy",
                    describe=functools.partial(
                        wording.of_counts, meaning, self._settings, each, divides=key != "f1"
                    ),
                )
        return scorings

    def _key_of_regressions(self, key: str) -> str:
        """Use F1 to find the samples that got worse. Precision would miss a new false alarm."""
        return key if key in self._metrics else "f1"

    def _more_rows(self) -> list[Rows]:
        return [_Confidences(self._settings)]

    def _predictions(self, snapshot: Snapshot) -> Predictions:
        samples = self._counted(snapshot)
        assert isinstance(samples, Predictions)
        return samples

    def _matrix_of(self, samples: Predictions, once: Tensor) -> Tensor:
        return samples.matrix(once)

    def _targets(self, snapshot: Snapshot) -> Tensor:
        return self._predictions(snapshot).target

    def _class_counts(self, snapshot: Snapshot) -> Mapping[str, Tensor]:
        target = self._targets(snapshot)
        if self._settings.task == "multiclass":
            return {"samples": target[target >= 0].bincount(minlength=len(self._row_names))}
        return {"samples": (target == 1).sum(0)}

    def _conventions(self, snapshot: Snapshot) -> list[str]:
        means = (
            [] if self._settings.task == "binary" else ["Classes weigh the same, unless weighted."]
        )
        return super()._conventions(snapshot) + means

    def _name(self, code: int, label: int) -> str:
        if code < 0:
            return "void"
        if self._settings.task != "multilabel":
            return self.class_names[code]
        return self.class_names[label] if code else f"not {self.class_names[label]}"

    def _by_sample(self) -> contents.NamedColumns:
        snapshot, more = self._snapshot(), {}
        if self._settings.task != "multilabel":
            samples = self._predictions(snapshot)
            named = np.array(["void", *self.class_names], object)
            more["target"] = named[samples.target[:, 0].numpy().clip(-1) + 1]
            more["predicted"] = named[samples.predicted[:, 0].numpy().clip(-1) + 1]
            more["confidence"] = self._confidences(snapshot)[:, 0].numpy()
        return contents.by_sample(snapshot, self._keys_of(snapshot, ["accuracy"]), more)

    def _confidences(self, snapshot: Snapshot) -> Tensor:
        return snapshot.scores.samples(_Confidences(self._settings)).terms[:, 0]

    def _all_mistakes(self, snapshot: Snapshot) -> Iterator[Mistake]:
        samples, names = self._predictions(snapshot), snapshot.names
        confidences = self._confidences(snapshot)
        wrong = samples.counted & ~samples.right
        columns = samples.target[wrong], samples.predicted[wrong], confidences[wrong]
        mistakes = zip(
            wrong.nonzero().tolist(), *(column.tolist() for column in columns), strict=True
        )
        for (row, label), target, predicted, confidence in mistakes:
            sides = self._name(target, label), self._name(predicted, label)
            yield Mistake(names.ids[row], *sides, confidence)

    def mistakes(self, count: int = 10) -> list[Mistake]:
        """List (id, target, predicted, confidence) of the most confident wrong predictions."""
        snapshot = self._snapshot()
        snapshot.names.trusted()
        # Predicted labels have a confidence of NaN, and go last.
        ranked = sorted(
            self._all_mistakes(snapshot), key=lambda m: -m.confidence if m.confidence >= 0 else 1
        )
        return ranked[: positive_int("count", count)]

    def confusions(self, count: int = 10) -> list[Confusion]:
        """List (target, predicted, samples) of the commonest kinds of mistake."""
        mistakes = self._all_mistakes(self._snapshot())
        pairs = collections.Counter((m.target, m.predicted) for m in mistakes)
        return [Confusion(*pair, n) for pair, n in pairs.most_common(positive_int("count", count))]


class _Confidences(Rows):
    """For each sample and label, the chance that the model gives its prediction.

    It is kept twice: for scores that are probabilities, and for logits.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._labels = 1 if settings.task == "multiclass" else settings.classes or 1
        self.empty = {"confidences": no_rows(self._labels, 2, dtype=torch.float64)}

    def measure(self, source: Source) -> State:
        batch = source.batch(self._settings)
        plan, scores = batch.plan, batch.preds.to(wide_float(source.preds.device))
        flags = scores.new_zeros(FLAGS, dtype=torch.int64)
        if not plan.scores or not len(scores):
            return flags, scores.new_full((len(scores), self._labels, 2), math.nan)
        target = decode.targets(batch.target, plan)
        if plan.binary:
            both_ways = zip(
                decode.predictions(batch, target), (scores, scores.sigmoid()), strict=True
            )
            confidences = [chance.where(guess == 1, 1 - chance) for guess, chance in both_ways]
        else:
            confidences = [scores.amax(1, keepdim=True), top_probability(scores)]
            flags[OUTSIDE_UNIT] = (decode.outside_unit(scores).any(1, True) & (target >= 0)).sum()
        both = torch.cat(confidences, 2).clamp(0, 1)
        if self._settings.from_logits is False:  # Raw scores are no probabilities.
            both = both.masked_fill(decode.outside_unit(scores).any(1, True), math.nan)
        return flags, both

    def samples(self, rows: State, logits: IsLogits, sample_weight: Tensor | None) -> Terms:
        confidences = as_interpreted(logits, *rows[0].unbind(2))[:, None]
        if self._settings.from_logits is False:
            confidences = confidences.masked_fill(confidences.isnan().any(), math.nan)
        return Terms(sample_weight, confidences)

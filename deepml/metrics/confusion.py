"""The base of a metric that is one formula on each class's counts."""

import functools
import math
from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from deepml._batch.devices import moved
from deepml._batch.options import IgnoreIndex, Threshold, parse_settings, spell
from deepml._batch.tally import FLAGS, IsLogits, as_interpreted
from deepml._engine.averaging import Average, Averaging, Counts, counts_of
from deepml._engine.counting import CountingMetric
from deepml._engine.overrides import is_built_in
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._per_sample import wording
from deepml._per_sample.base import ReportContext, Scoring, mean_rules
from deepml._per_sample.case_means import PerImage
from deepml._per_sample.counts import CountFormula, Pooled, Ratio, count_rows
from deepml._per_sample.wording import Wording


class ConfusionMetric(CountingMetric):
    """The base of a metric that is one formula on each class's counts. Define `score`.

    If nothing was counted, the value is NaN.

    Shapes:
        Multiclass: float scores (N, C, ...) or integer labels (N, ...), against labels (N, ...) or
        one-hot rows (N, C, ...). Binary: scores or 0/1, against 0/1, each (N, ...) or (N, 1, ...).
        Multilabel: both (N, C, ...).

    Args:
        num_classes: 1 for a binary task, else the number of classes or labels.
        is_multiclass: False makes several classes independent labels.
        threshold: The probability above which an entry is positive, or one for each label.
            It is a probability for logits too. A multiclass task has none.
        from_logits: Whether scores are logits. None decides it once, from the whole stream. False
            compares them with `threshold` as they are, so both may be on any scale.
        ignore_index: One or several target values whose entries are left out. One that is a class
            leaves the mean. Predicting it elsewhere is a miss, and no false positive.
        average: "macro", "micro", "weighted" (by targets), or None for one value a class.
        include_background: False leaves class 0 out of the average, unless the task is binary. Its
            pixels still count as other classes' errors.
        absent: The score of a class in neither targets nor predictions. NaN leaves it out. If
            that leaves none, averaged IoU, Dice and specificity are 1, and others `zero_division`.
        zero_division: The score of any other 0/0. NaN leaves it out.
        per_image: Score each image, then average over images, then over classes.
        sample_weights: Whether `update` takes a `sample_weight`, one for each sample. A batch
            without it counts as ones. A sample of weight 0 is still checked, and can show logits.
        kwargs: The keyword arguments of `torchmetrics.Metric`.

    >>> class MissRate(ConfusionMetric):
    ...     higher_is_better = False
    ...
    ...     def score(self, counts):
    ...         return counts.fn / (counts.fn + counts.tp)
    >>> MissRate()(torch.tensor([0.9, 0.2, 0.4, 0.1]), torch.tensor([1, 1, 1, 0]))
    tensor(0.6667)
    """

    # The average when every class is absent. None leaves it to the formula.
    _all_absent_value: float | None = None
    _ratio: ClassVar[Ratio | None] = None  # Set by our own metrics. A user's `score` is probed.

    def __init__(
        self,
        num_classes: int = 1,
        is_multiclass: bool | None = None,
        *,
        threshold: Threshold = 0.5,
        from_logits: bool | None = None,
        ignore_index: IgnoreIndex = None,
        average: Average = "macro",
        include_background: bool = True,
        absent: float = math.nan,
        zero_division: float = 0.0,
        per_image: bool = False,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        settings = parse_settings(num_classes, is_multiclass, threshold, from_logits, ignore_index)
        super().__init__(
            settings._replace(per_image=bool(per_image)), sample_weights=sample_weights, **kwargs
        )
        self._averaging = Averaging.parse(
            settings, average, include_background, absent, zero_division
        )
        if per_image:
            interpretations = 2 if self._form.layout == "binary" else 1
            units = 1 if average == "micro" else self._form.classes
            self._declare(self._image_state_name(), interpretations, 2, units, dtype=torch.float64)
            if not is_built_in(self.score):
                self._keep_apart()

    @abstractmethod
    def score(self, counts: Counts) -> Tensor:
        """Return a value for each class. Let 0/0 be NaN: `zero_division` fills it in."""

    def _formula_name(self) -> str:
        return type(self).__name__.lower()

    def _scores_like(self, other: Metric) -> bool:
        """Check that two formulas agree on any counts, if images are scored as they arrive."""
        if not self._settings.per_image or not isinstance(other, ConfusionMetric):
            return True
        units = 1 if self._averaging.average == "micro" else self._form.classes
        generator = torch.Generator().manual_seed(0)
        draws = torch.rand(
            4, 1 + 4096 // units, units, generator=generator, dtype=torch.float64, device="cpu"
        )
        # From 0 to a million, and most of them small.
        counts = (1e6 ** draws.square()).floor() - 1
        own, theirs = (
            each.score(Counts(*moved(counts, each.device))).cpu() for each in (self, other)
        )
        return torch.allclose(own.double(), theirs.double(), rtol=1e-12, atol=0, equal_nan=True)

    def _image_state_name(self) -> str:
        words, averaging = ["image", self._formula_name()], self._averaging
        if averaging.average == "micro":
            words.append("microforeground" if averaging.skips_background else "micro")
        if not math.isnan(averaging.absent):
            words.append("absent" + spell(averaging.absent))
        if averaging.zero_division != 0:
            words.append("zerodivision" + spell(averaging.zero_division))
        return "_".join(words)

    def _measure(self, source: Source) -> State:
        weights = self._weights(source)
        pooled, images = source.count(self._settings, weights)
        if images is None or not self._settings.per_image:
            return (pooled,)
        sums = []
        for logits in (False, True) if self._form.layout == "binary" else (False,):
            units = self._averaging.units(counts_of(self._form.of_one_image, images, logits))
            scores = self._averaging.scores(self.score, units)
            terms = torch.stack([scores.where(~scores.isnan(), 0), ~scores.isnan()])
            sums.append((terms if weights is None else terms * weights[:, None]).sum(1))
        return pooled, torch.stack(sums)

    def _is_logits(self, tally: Tensor) -> IsLogits:
        """Tell whether the scores are logits. An argmax does not care, which saves launches."""
        return self._settings.task != "multiclass" and super()._is_logits(tally)

    def _value(self, state: State, logits: IsLogits) -> Tensor:
        scores = None
        if self._settings.per_image:
            total, images = as_interpreted(logits, state[1][0], state[1][-1])
            scores = total / images
        counts = counts_of(self._form, state[0][FLAGS:], logits)
        return self._averaging.value(self.score, counts, self._all_absent_value, scores)

    def _stated_ratio(self) -> Ratio:
        """Return what kind of formula `score` is, with any bounds that a subclass has set."""
        ratio = self._ratio if is_built_in(self.score) else None
        ratio = ratio or Ratio.probed(self.score, self._form.classes)

        def bound(name: str, otherwise: float, open_end: float) -> float:
            if next(kind for kind in type(self).__mro__ if name in vars(kind)) is CountingMetric:
                return otherwise
            return open_end if getattr(self, name) is None else getattr(self, name)

        lowest = bound("plot_lower_bound", ratio.bounds[0], -math.inf)
        return ratio._replace(bounds=(lowest, bound("plot_upper_bound", ratio.bounds[1], math.inf)))

    def _in_words(self) -> Wording:
        settings, divides = self._settings, self._all_absent_value is None
        return wording.of_counts(
            wording.meaning_of(self), settings, self._averaging, settings.per_image, divides
        )

    def _scoring(self, context: ReportContext) -> Scoring:
        rules = mean_rules(self._averaging, self.num_classes)
        rule = CountFormula(self.score, self._stated_ratio, rules, self._all_absent_value)
        score = functools.partial(PerImage.of if self._settings.per_image else Pooled, rule=rule)
        return Scoring(count_rows(context, self._settings), score, self._averaging.average is None)

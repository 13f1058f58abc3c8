"""For each stock class that we can match: our metric, with that class's conventions.

A counterpart has the stock class's name, from which collections and wrappers make their keys.
Pickles name the stock class and `deepml.convert`, and saved reports hold its options.
"""

import functools
import importlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric, classification

from deepml import metrics
from deepml._batch.tally import FLAGS, NAN_SCORES, Form, IsLogits
from deepml._engine import averaging
from deepml._engine.averaging import Averaging, Counts, Formula
from deepml._engine.compiled import after_pending_updates
from deepml._engine.metric import StreamingMetric
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels import fused
from deepml._kernels.ranks import Levels
from deepml._per_sample import wording
from deepml._per_sample.base import ReportContext, Scoring
from deepml._per_sample.counts import ACCURACY, RECALL, Ratio
from deepml._per_sample.wording import Wording


class StockAveraging(Averaging):
    """torchmetrics' averaging, in which only a multiclass macro mean leaves absent classes out."""

    def scores(self, formula: Formula, units: Counts) -> Tensor:
        return formula(units).nan_to_num(self.zero_division)

    def value(
        self, formula: Formula, counts: Counts, blank: float | None, scores: Tensor | None = None
    ) -> Tensor:
        """Compute the averaged score. `blank` is its value when no class has any weight."""
        scores = self.scores(formula, self.units(counts)) if scores is None else scores
        if self.average in (None, "micro"):
            return scores.squeeze(-1)
        if self.average == "weighted":
            weights = counts.tp + counts.fn
        elif self.multiclass:
            weights = self.only_averaged(self._present(counts), False)
        else:
            weights = torch.ones_like(scores)
        mean = (scores * weights).sum(-1) / weights.sum(-1)
        return mean.nan_to_num(blank)

    def _present(self, counts: Counts) -> Tensor:
        return counts.tp + counts.fp + counts.fn > 0


class OverTargets(StockAveraging):
    """A mean over the classes in the targets, which leaves out those that are only predicted."""

    def _present(self, counts: Counts) -> Tensor:
        return counts.tp + counts.fn > 0


# The stock options that we match at these values only.
_FIXED = {"multidim_average": ("global",), "thresholds": (None,), "max_fpr": (None, 1)}


class _Call:
    """Stands for a function's result in a pickle or a deep copy."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, ()


class Counterpart(StreamingMetric):
    """The base of the converted metrics. It takes the stock options by name."""

    _task: ClassVar[str]
    # The stock options that decide the value, besides the classes, the threshold and the void.
    _options: ClassVar[tuple[str, ...]] = ()
    _stock_states: ClassVar[tuple[str, ...]] = ("confmat",)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_task" in vars(cls):
            cls.__jit_unused_properties__ = [*cls.__jit_unused_properties__, *cls._stock_states]
            for name in cls._stock_states:
                setattr(cls, name, property(lambda self, name=name: self._stock_state(name)))  # type: ignore[misc]

    def __init__(self, *, num_classes: int = 1, **options: Any) -> None:
        if num_classes == 1 and self._task != "Binary":
            raise ValueError("It has only one class.")
        options["is_multiclass"] = self._task == "Multiclass"
        super().__init__(num_classes=num_classes, **options)

    def _in_words(self) -> Wording:
        given = self._arguments
        options = ", ".join(f"{name}={given[name]!r}" for name in self._options if name in given)
        return wording.of(
            f"torchmetrics' {type(self).__name__}({options})", vars(self)["_settings"]
        )

    def _stock_state(self: Any, name: str) -> Tensor:
        """Return a copy of what the stock class would hold in this state."""
        if name == "confmat":
            return self.confusion_matrix
        after_pending_updates()
        tally = self._tally
        counts = averaging.exact_counts(self._form, tally[FLAGS:], self._is_logits(tally))
        is_pooled = self._task == "Multiclass" and self._averaging.average == "micro"
        count = getattr(counts, name)
        return count.sum(0, keepdim=True) if is_pooled and self._top_k == 1 else count.clone()

    def __copy__(self) -> "Counterpart":
        copied = object.__new__(type(self))
        copied.__setstate__(self.__getstate__())
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle by converting a stock metric, which then gets all arguments and the state."""
        options = {k: v for k, v in self._arguments.items() if k in self._options}
        if (classes := self._settings.classes) != 1:
            options["num_labels" if self._task == "Multilabel" else "num_classes"] = classes
        options["validate_args"] = False
        stock = _Call(functools.partial(getattr(classification, type(self).__name__), **options))
        return importlib.import_module("deepml").convert, (stock,), self.__getstate__()

    def _measure(self, source: Source) -> State:
        return super()._measure(self._as_stock_reads(source))  # type: ignore[safe-super]

    def _fused_launch(self, source: Source) -> fused.Launch | None:
        return super()._fused_launch(self._as_stock_reads(source))

    def _reads_otherwise(self, preds: Tensor, target: Tensor) -> bool:
        """Tell whether to read tensors of one shape entry by entry, as torchmetrics does."""
        if preds.shape != target.shape or self._task == "Multilabel":
            return False
        return (
            target.shape[1:2] == (2,) if self._task == "Binary" else not self._settings.needs_scores
        )

    def _as_stock_reads(self, source: Source) -> Source:
        if not self._reads_otherwise(source.given, source.target):
            return source
        preds = source.preds if self._task == "Binary" else source.preds.long()
        return Source(preds[:, None], source.target[:, None])


class _Averaged(Counterpart, metrics.ConfusionMetric):
    _options: ClassVar[tuple[str, ...]] = "average", "top_k", "zero_division"
    _stock_states: ClassVar[tuple[str, ...]] = Counts._fields
    _all_absent_value: float | None = 0.0
    _averaging_of_top_k: type[StockAveraging] = StockAveraging

    def __init__(self, *, top_k: int = 1, **options: Any) -> None:
        self._top_k = top_k
        super().__init__(**options)
        kind = StockAveraging if top_k == 1 else self._averaging_of_top_k
        self._averaging = kind(*self._averaging._replace(ignored=self._left_out()))

    def _left_out(self) -> tuple[int, ...]:
        """Leave out no class: an `ignore_index` that is a class stays in the mean."""
        return ()

    def _declare(self, name: str, *shape: int, **options: Any) -> None:
        ending = "" if self._top_k == 1 else f"_best{self._top_k}"
        super()._declare(name + ending, *shape, **options)

    def _constructed(self, given: dict[str, Any], attributes: Collection[str]) -> None:
        super()._constructed(given, attributes)
        self._is_one_tally &= self._top_k == 1

    def _measure(self, source: Source) -> State:
        """Count a batch. With `top_k`, predict the target if it is among the best k."""
        if self._top_k == 1:
            return super()._measure(source)
        scores, target = source.preds, source.target
        if scores.shape != (*target.shape[:1], self.num_classes, *target.shape[1:]):
            raise ValueError(
                f"top_k needs scores (N, {self.num_classes}, ...) and labels (N, ...), got the "
                f"shapes {tuple(scores.shape)} and {tuple(target.shape)}."
            )
        best, labels = scores.topk(self._top_k, 1)
        is_hit = (labels == target[:, None]).any(1)
        (tally,) = super()._measure(Source(target.long().where(is_hit, labels[:, 0]), target))
        has_nan = best[:, 0].isnan()  # NaN ranks first.
        for void in self._settings.ignore:
            has_nan &= target.long() != void
        tally[NAN_SCORES] += has_nan.sum()
        return (tally,)

    def _scoring(self, context: ReportContext) -> Scoring:
        if self._top_k != 1:
            raise ValueError('With top_k, only an accuracy with average="micro" can.')
        return super()._scoring(context)


class _Accuracy(_Averaged):
    _options = "average", "top_k"
    _averaging_of_top_k = OverTargets

    def _stated_ratio(self) -> Ratio:
        return RECALL if self._task == "Multiclass" else ACCURACY

    def score(self, counts: Counts) -> Tensor:
        if self._task == "Multiclass":
            return averaging.recall(counts)
        return (counts.tp + counts.tn) / (counts.tp + counts.fp + counts.fn + counts.tn)

    def _is_a_share(self) -> bool:
        return self._task == "Binary" or self._averaging.average == "micro"

    def _value(self, state: State, logits: IsLogits) -> Tensor:
        if not self._is_a_share():
            return super()._value(state, logits)
        right, total = self._form.correct_and_total(state[0][FLAGS:], logits)
        return right / total.clamp(min=1)

    def _scoring(self, context: ReportContext) -> Scoring:
        """Score a plain proportion as our accuracy, which has an exact interval."""
        if not self._is_a_share():
            return super()._scoring(context)
        settings, multiclass = context.agreed(self._settings), self._task == "Multiclass"
        if self._top_k != 1:
            return metrics.TopKAccuracy(self._top_k, ignore_index=settings.ignore)._scoring(context)
        options: Any = {"threshold": settings.thresholds, "ignore_index": settings.ignore}
        options["from_logits"] = settings.from_logits
        return metrics.Accuracy(settings.classes, multiclass, **options)._scoring(context)


class _Precision(_Averaged, metrics.Precision):
    _averaging_of_top_k = OverTargets


class _Recall(_Averaged, metrics.Recall):
    _averaging_of_top_k = OverTargets


class _F1Score(_Averaged, metrics.F1Score):
    pass


class _FBetaScore(_Averaged, metrics.FBetaScore):
    _options = *_Averaged._options, "beta"


class _Specificity(_Averaged, metrics.Specificity):
    _options = "average", "top_k"


class _JaccardIndex(_Averaged, metrics.IoU):
    _options = "average", "zero_division"
    _stock_states = ("confmat",)
    _all_absent_value = math.nan

    def _left_out(self) -> tuple[int, ...]:
        return self._averaging.ignored


class _CohenKappa(Counterpart, metrics.CohenKappa):
    _options = ("weights",)

    def __init__(self, **options: Any) -> None:
        super().__init__(zero_division=math.nan, **options)


class _MatthewsCorrCoef(Counterpart, metrics.MatthewsCorrCoef):
    def _of_cells(self, form: Form, cells: Tensor, logits: IsLogits = False) -> Tensor:
        """Compute MCC with the labels pooled. For two classes, 0/0 is replaced by its limit."""
        hits, predicted, targets = (
            margin.sum(1) if form.layout == "binary" else margin
            for margin in form.margins(cells, logits)
        )
        right, total = hits.sum(-1), targets.sum(-1)
        scores = self._score(hits, predicted, targets, total[:, None])
        if hits.shape[-1] == 2:
            limit = (2 * right - total) / (right * (total - right) * total).sqrt()
            scores = scores.where(~scores.isnan(), limit.clamp(-1, 1))
        return scores.nan_to_num(0)


class _ConfusionMatrix(Counterpart, metrics.ConfusionMatrix):
    _options = ("normalize",)

    def _value(self, state: State, logits: IsLogits) -> Tensor:
        return super()._value(state, logits).nan_to_num(0)

    def plot(self, *args: Any, **kwargs: Any) -> Any:
        """Plot as the stock class does, with its arguments, such as `labels`."""
        return getattr(classification, type(self).__name__).plot(self, *args, **kwargs)


class _Ranking(Counterpart):
    _options = ("average",)
    _stock_states = ()
    if TYPE_CHECKING:  # TorchScript would try to compile the annotation.
        _averaging: Averaging

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._averaging = self._averaging._replace(ignored=())


class _AUROC(_Ranking, metrics.AUROC):
    def _area(self, ranked: Levels) -> Tensor:
        return super()._area(ranked).nan_to_num(0)


class _AveragePrecision(_Ranking, metrics.MeanAveragePrecision):
    """A class without positives scores 0, but a multiclass task mostly leaves it out."""

    def _area(self, ranked: Levels) -> Tensor:
        areas = super()._area(ranked)
        return areas if self._multiclass else areas.nan_to_num(0)

    def _averaged(self, ranked: Iterator[Levels], area: Callable[[Levels], Tensor]) -> Tensor:
        areas, support = torch.cat([torch.stack([area(g), g.positives.sum(1)]) for g in ranked], 1)
        all_targets_are_0 = support[1:].sum() == 0
        return self._averaging.mean(
            areas.masked_fill(areas.isnan() & all_targets_are_0, 0), support
        )


_FAMILIES = (
    *(_Accuracy, _Precision, _Recall, _F1Score, _FBetaScore, _Specificity, _JaccardIndex),
    *(_CohenKappa, _MatthewsCorrCoef, _ConfusionMatrix, _AUROC, _AveragePrecision),
)
BY_NAME: dict[str, type[Counterpart]] = {
    name: type(name, (family,), {"_task": task, "__module__": __name__})
    for family in _FAMILIES
    for task in ("Binary", "Multiclass", "Multilabel")
    if hasattr(classification, name := task + family.__name__[1:])
}
globals().update(BY_NAME)  # Old pickles name them here.


def counterpart(stock: Metric, **sync: Any) -> Counterpart:
    """Make our metric with a stock one's options, or raise ValueError with the reason."""
    name, given = type(stock).__name__, vars(stock)
    if name not in BY_NAME or type(stock) is not getattr(classification, name):
        if stock.is_differentiable:
            raise ValueError("It is differentiable, and may serve as a loss.")
        raise ValueError("It is none of the stock classes that we can match.")
    for option, matched in _FIXED.items():
        if getattr(stock, option, matched[0]) not in matched:
            raise ValueError(f"We match it only with {option}={matched[0]!r}.")
    kind = BY_NAME[name]
    options = {"num_classes": given.get("num_labels", given.get("num_classes", 1))}
    for option in {"threshold", "ignore_index", *kind._options} & given.keys():
        options[option] = None if given[option] == "none" else given[option]
    if options.get("threshold") == 0.5:
        del options["threshold"]  # So that it takes a report's own.
    return kind(**dict(sorted(options.items())), **sync)

"""Refusing metrics that would score the padding which the criterion ignores."""

from collections.abc import Iterator, Sequence

from torch import nn
from torchmetrics import Metric

from deepml._batch.losses import option
from deepml._engine import arguments
from deepml._engine.collectives import gather_objects
from deepml._engine.metric import StreamingMetric
from deepml._warnings import warn
from deepml.training.output import Output


class PaddingCheck:
    def __init__(self, criterion: object, metrics: dict[str, nn.Module]) -> None:
        label = self._label = option(criterion, "ignore_index", None)
        self._counting = [
            (key, is_ours)
            for key, metric in (metrics.items() if isinstance(label, int) and label >= 0 else ())
            for is_ours in _without_ignore_index(metric)
        ]

    def look(self, first: Output | None) -> None:
        """Check a phase's first batch. All processes call this, even one without a batch."""
        if not self._counting:
            return
        preds = first.preds if first and first.loss is None else None
        shape: Sequence[int] = getattr(getattr(preds, "logits", preds), "shape", ())
        if any(gather_objects(len(shape) > 1 and self._label < max(shape[1], 2))):
            key, is_ours = max(self._counting, key=lambda metric: metric[1])
            message = (
                f"The criterion ignores targets of {self._label}, but the metric {key!r} would "
                f"score them. Give it ignore_index={self._label}"
            )
            if is_ours:
                raise ValueError(f"{message}, or ignore_index=() to count them on purpose.")
            warn(f"{message}, unless they should count.")
        self._counting = []


def _without_ignore_index(metric: nn.Module) -> Iterator[bool]:
    """For each metric within that could ignore a label and does not, yield whether it is ours."""
    if isinstance(metric, StreamingMetric) and "ignore_index" in arguments.defaults(type(metric)):
        if metric._arguments.get("ignore_index") is None:
            yield not arguments.our_base(type(metric)).__module__.startswith("deepml._convert")
    elif isinstance(metric, Metric) and getattr(metric, "ignore_index", 0) is None:
        yield False
    else:
        for child in (*metric.children(), *vars(metric).get("_metrics", {}).values()):
            yield from _without_ignore_index(child)

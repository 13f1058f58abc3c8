"""`MetricReport`, which scores only the metrics that it is given."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deepml._batch.devices import wide_float, without_autocast
from deepml._batch.options import ClassNames, Settings, parse_class_names
from deepml._batch.tally import FLAGS
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._per_sample.base import Rows, Scoring
from deepml._per_sample.detections import fingerprints
from deepml._per_sample.terms import TermRows
from deepml.reports.report import Report
from deepml.reports.store import widened
from deepml.reports.store.members import Metrics
from deepml.reports.store.snapshot import Snapshot

_MARKED_ENTRIES = 4096


class MetricReport(Report):
    """Intervals, worst samples and paired tests for any of our metrics, or for your own.

    It takes what its metrics take. The first key is the headline.

    Args:
        metrics: The scores by name. Those with a value for each class share one table, so the
            first of them sets the classes.
        class_names: One name for each of those classes, in their order or by their numbers.
        sample_weights: Whether `update` takes a `sample_weight`, which weighs every score.

    >>> from deepml.metrics import Perplexity
    >>> report = MetricReport({"perplexity": Perplexity(2, ignore_index=-100)})
    >>> chances = torch.tensor([[[0.5, 0.5], [0.5, 0.5]], [[0.25, 0.5], [0.75, 0.5]]])
    >>> report.update(chances, torch.tensor([[0, 1], [0, -100]]), ids=["long", "short"])
    >>> report.worst(1)
    [('short', 4.0)]
    """

    _kind, _settled = "metric", ("is_multiclass",)

    def __init__(
        self,
        metrics: Metrics,
        *,
        class_names: ClassNames = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(sample_weights=sample_weights, **kwargs)
        if not metrics:
            raise ValueError('metrics is empty. Name at least one, as in {"iou": IoU(3)}.')
        self._declare("flags", FLAGS)
        self._keep(metrics)
        self._main_key = next(iter(self._metrics))
        first = next(filter(_labels, self._layout()[0].values()), None)
        if class_names is not None and first is None:
            raise ValueError("Got class_names, but no metric here has a value for each class.")
        self._labels = _labels(first) if first else ()
        if first and first.labels:
            class_names = _names_of(first.labels, class_names)
        is_binary = first and not first.labels and len(self._labels) == 1
        task = Settings("binary" if is_binary else "multiclass", len(self._labels))
        self.class_names = parse_class_names(class_names, task)
        self._row_names = self.class_names[1:] if is_binary else self.class_names
        directions = {metric.higher_is_better for metric in self._metrics.values()}
        # torchmetrics refuses to set this attribute in the usual way.
        vars(self)["higher_is_better"] = directions.pop() if len(directions) == 1 else None

    def _options(self) -> dict[str, Any]:
        return {"class_names": list(self.class_names) or None}

    def _scorings(self) -> dict[str, Scoring]:
        scorings = super()._scorings()
        labels = {key: _labels(scoring) for key, scoring in scorings.items()}
        first = next(filter(None, labels.values()), ())
        return {
            key: each if labels[key] == first else each._replace(by_class=False, vector=False)
            for key, each in scorings.items()
        }

    def _class_numbers(self) -> Sequence[int]:
        return self._labels

    def _more_rows(self) -> list[Rows]:
        """Keep a digest of each target, unless the rows of objects hold one already."""
        if any(scoring.rows.takes_records for scoring in self._scorings().values()):
            return []
        return [TermRows("target_marks", (1, 2, 1), _marks)]

    def _targets(self, snapshot: Snapshot) -> Tensor:
        rows = snapshot.scores.rows
        return rows["target_marks"].flatten(1) if "target_marks" in rows else fingerprints(rows)

    def _conventions(self, snapshot: Snapshot) -> list[str]:
        weighted = "weighted " if self._weighted else ""
        return [f"Scores are over {len(snapshot.names.ids):,} {weighted}samples."]


def _names_of(labels: tuple[int, ...], class_names: ClassNames) -> ClassNames:
    """Name the classes: from a mapping by their numbers, and from a list by their order."""
    if class_names is None:
        return list(map(str, labels))
    if not isinstance(class_names, Mapping):
        return class_names
    by_label = {str(label): name for label, name in class_names.items()}
    if unnamed := [label for label in labels if str(label) not in by_label]:
        raise ValueError(f"class_names lacks a name for the class {unnamed[0]}.")
    return [by_label[str(label)] for label in labels]


def _labels(scoring: Scoring) -> tuple[int, ...]:
    """List the classes that have a value of their own, by scoring no samples."""
    if scoring.labels:
        return scoring.labels
    cpu = torch.device("cpu")
    rows = [widened(part, wide_float(cpu)) for part in scoring.rows.empty.values()]
    with without_autocast(cpu):
        score = scoring.score(scoring.rows.samples(rows, False, None))
        _, by_class = score.under(torch.ones(1, 0, dtype=wide_float(cpu), device=cpu))
    count = 0 if by_class is None else by_class.shape[1]
    return (1,) if count == 1 else tuple(range(count))


def target_marks(target: Tensor) -> Tensor:
    """Digest each target into two sums (N, 2), to tell whether two reports share samples."""
    flat, wide = target.reshape(len(target), target[:1].numel()), wide_float(target.device)
    sizes = flat[:, :: flat.shape[1] // _MARKED_ENTRIES + 1].to(wide).nan_to_num(0, 0, 0).abs()
    return torch.stack([sizes.sum(1), sizes.square().sum(1)], 1)


def _marks(source: Source) -> State:
    flags = source.target.new_zeros(FLAGS, dtype=torch.int64)
    return flags, target_marks(source.target)[:, None, :, None]

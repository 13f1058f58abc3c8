"""What the reports on classes share: their options, their pooled counts and their matrix."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deepml import plotting
from deepml._batch.options import Settings, parse_class_names
from deepml._batch.tally import FLAGS
from deepml._engine.averaging import Averaging
from deepml._engine.counting import CountingMetric
from deepml._engine.source import Source
from deepml._per_sample import wording
from deepml._per_sample.base import ReportContext
from deepml._per_sample.counts import Counted
from deepml._warnings import is_remaking
from deepml.reports.rendering.formats import visible
from deepml.reports.report import Report
from deepml.reports.store import members
from deepml.reports.store.members import Metrics, threshold_of
from deepml.reports.store.snapshot import SAMPLE_WEIGHT, Snapshot


class CountingReport(Report, CountingMetric):
    def __init__(
        self,
        settings: Settings,
        averaging: Averaging,
        class_names: Any,
        metrics: Metrics | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(settings, **kwargs)
        self._averaging = averaging
        self.class_names = parse_class_names(class_names, settings)
        self._row_names = self.class_names[1:] if settings.task == "binary" else self.class_names
        if settings.thresholds != (0.5,) and not is_remaking():  # Loaded ones stay as they are.
            cut = list(settings.thresholds), settings.from_logits is False
            given = members.checked(metrics, ())
            metrics = {key: members.with_threshold(each, *cut) for key, each in given.items()}
        self._keep(metrics)

    @abstractmethod
    def _matrix_of(self, samples: Any, once: Tensor) -> Tensor:
        """Return the confusion matrix (1, C, C + 1) of a multiclass task."""

    def _options(self) -> dict[str, Any]:
        settings = self._settings
        return {
            "num_classes": settings.classes,
            "is_multiclass": settings.task == "multiclass",
            "threshold": list(settings.thresholds),
            "from_logits": settings.from_logits,
            "ignore_index": list(settings.ignore),
            "include_background": not self._averaging.skips_background,
            "absent": self._averaging.absent,
            "class_names": list(self.class_names),
        }

    def _context(self, key: str) -> ReportContext:
        return ReportContext(type(self).__name__, key, self._settings)

    def _class_numbers(self) -> Sequence[int]:
        return range(1, 2) if self._settings.task == "binary" else super()._class_numbers()

    def _cells_of_batch(self, source: Source) -> Tensor:
        return source.count(self._settings, self._weights(source))[0][FLAGS:]

    def _tally_of_rows(self, flags: Tensor, rows: Mapping[str, Tensor]) -> Tensor:
        own = self._layout()[1][0]
        kept, weight = [rows[name] for name in own.empty], rows.get(SAMPLE_WEIGHT)
        once = each_once(rows)
        both: list[Any] = [own.samples(kept, logits, weight) for logits in (False, True)]
        if self._form.layout == "binary":
            cells = torch.cat([samples.cells(once).chunk(2, 1)[0] for samples in both], 1)
        elif self._form.layout == "matrix":
            cells = self._matrix_of(both[0], once)
        else:
            cells = both[0].cells(once)
        return torch.cat([flags, cells.flatten().to(flags.dtype)])

    def _counted(self, snapshot: Snapshot) -> Counted:
        samples = snapshot.scores[self._main_key].samples
        assert isinstance(samples, Counted)
        return samples

    def _case_counts(self, snapshot: Snapshot, label: int) -> Mapping[str, Tensor]:
        return self._counted(snapshot).each(label)._asdict()

    def _conventions(self, snapshot: Snapshot) -> list[str]:
        settings, weighted = self._settings, "weighted " if self._weighted else ""
        samples = f"{len(snapshot.names.ids):,} {weighted}{self._sample_name}s"
        said = [f"Counts are pooled over {samples}."]
        if settings.task != "multiclass":
            cuts = f"{settings.thresholds[0]:g}" if len(settings.thresholds) == 1 else "its own cut"
            said.append(f"A label is positive at {wording.what_is_cut(settings)} above {cuts}.")
            same = list(settings.thresholds), [*settings.thresholds] * len(self._row_names)
            for key, metric in self._metrics.items():
                if (cut := threshold_of(metric)) and cut not in same:
                    said.append(f"But {visible(key)} has threshold={cut if cut[1:] else cut[0]}.")
        rules = [
            *wording.absent_class(settings, self._averaging),
            *wording.background(self._averaging),
            *wording.void(settings.ignore),
        ]
        return said + wording.sentences(rules)

    def plot_confusion(self, ax: Any = None) -> Any:
        """Draw the confusion matrix as shares of each target class. Returns (figure, axes)."""
        state, logits = self._checked_total()
        matrix = self._matrix(state[0].cpu(), logits).double()
        shares = (matrix / matrix.sum(-1, keepdim=True)).nan_to_num()
        return plotting.confusion_matrix(shares[..., :-1].numpy(), self.class_names, ax)


def each_once(rows: Mapping[str, Tensor]) -> Tensor:
    """Return the weights (1, N) that count each sample once."""
    first = next(iter(rows.values()))
    return first.new_ones(1, len(first), dtype=torch.float64)

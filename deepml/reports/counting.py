"""What the reports on classes share: their options, their pooled counts and their matrix."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deepml import plotting
from deepml._batch.options import Settings, parse_class_names
from deepml._batch.tally import FLAGS
from deepml._engine.averaging import Averaging, counts_of
from deepml._engine.counting import CountingMetric
from deepml._engine.source import Source
from deepml._per_sample import wording
from deepml._per_sample.base import Frame
from deepml._per_sample.counts import Counted
from deepml._warnings import is_remaking
from deepml.reports import members
from deepml.reports.members import Metrics, threshold_of
from deepml.reports.rendering.formats import visible
from deepml.reports.report import Report
from deepml.reports.snapshot import SAMPLE_WEIGHT, Snapshot
from deepml.reports.storage import require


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
        if settings.thresholds != (0.5,) and not is_remaking():  # Stored members stay as they are.
            cut = list(settings.thresholds), settings.from_logits is False
            given = members.checked(metrics, ())
            metrics = {key: members.with_threshold(each, *cut) for key, each in given.items()}
        self._keep(metrics)

    @abstractmethod
    def _matrix_of(self, samples: Any, once: Tensor) -> Tensor:
        """(1, C, C + 1) of a multiclass task."""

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

    def _frame(self, key: str) -> Frame:
        return Frame(type(self).__name__, key, self._settings)

    def _class_numbers(self) -> Sequence[int]:
        return range(1, 2) if self._settings.task == "binary" else super()._class_numbers()

    def _cells_of_batch(self, source: Source) -> Tensor:
        return source.count(self._settings, self._weights(source))[0][FLAGS:]

    def _tally_of_rows(self, flags: Tensor, rows: Mapping[str, Tensor]) -> Tensor:
        own = self._layout()[1][0]
        kept, weight = [rows[name] for name in own.empty], rows.get(SAMPLE_WEIGHT)
        once = _once(rows)
        readings: list[Any] = [own.samples(kept, logits, weight) for logits in (False, True)]
        if self._form.layout == "binary":
            cells = torch.cat([samples.cells(once).chunk(2, 1)[0] for samples in readings], 1)
        elif self._form.layout == "matrix":
            cells = self._matrix_of(readings[0], once)
        else:
            cells = readings[0].cells(once)
        return torch.cat([flags, cells.flatten().to(flags.dtype)])

    def _check_tally(self, tally: Tensor, rows: Mapping[str, Tensor]) -> None:
        require(self._same_margins(tally, rows), "the counts disagree")

    def _same_margins(self, tally: Tensor, rows: Mapping[str, Tensor]) -> bool:
        own, slack = self._layout()[1][0], 1e-4 if self._weighted else 0
        for logits in (False, True):
            samples: Any = own.samples(
                [rows[name] for name in own.empty], logits, rows.get(SAMPLE_WEIGHT)
            )
            summed = samples.counts(_once(rows))
            pooled = counts_of(self._form, tally[None, FLAGS:], logits)
            if not torch.allclose(torch.cat(pooled), torch.cat(summed), slack, 0):
                return False
        return True

    def _counted(self, snapshot: Snapshot) -> Counted:
        samples = snapshot.scores[self._main_key].samples
        assert isinstance(samples, Counted)
        return samples

    def _case_counts(self, snapshot: Snapshot, label: int) -> Mapping[str, Tensor]:
        return self._counted(snapshot).each(label)._asdict()

    def _conventions(self, snapshot: Snapshot) -> list[str]:
        settings, absent = self._settings, self._averaging.absent
        weighted = "weighted " if self._weighted else ""
        words = [f"Counts are pooled over {len(snapshot.names.ids):,} {weighted}{self._unit}s."]
        if settings.task != "multiclass":
            cuts = f"{settings.thresholds[0]:g}" if len(settings.thresholds) == 1 else "its own cut"
            words.append(f"A label is positive at {wording.what_is_cut(settings)} above {cuts}.")
            same = list(settings.thresholds), [*settings.thresholds] * len(self._row_names)
            for key, metric in self._metrics.items():
                if (cut := threshold_of(metric)) and cut not in same:
                    words.append(f"But {visible(key)} has threshold={cut if cut[1:] else cut[0]}.")
        if settings.task != "binary":
            fate = "is left out of the mean" if math.isnan(absent) else f"scores {absent:g}"
            words.append(f"A class in neither targets nor predictions {fate}.")
        if self._averaging.skips_background:
            words.append("Class 0 is not averaged.")
        if settings.ignore:
            words.append(f"Targets of {', '.join(map(str, settings.ignore))} are ignored.")
        return words

    def plot_confusion(self, ax: Any = None) -> Any:
        """Draw the confusion matrix as shares of each target class. Returns (figure, axes)."""
        state, logits = self._checked_total()
        matrix = self._matrix(state[0].cpu(), logits).double()
        shares = (matrix / matrix.sum(-1, keepdim=True)).nan_to_num()
        return plotting.confusion_matrix(shares[..., :-1].numpy(), self.class_names, ax)


def _once(rows: Mapping[str, Tensor]) -> Tensor:
    first = next(iter(rows.values()))
    return first.new_ones(1, len(first), dtype=torch.float64)

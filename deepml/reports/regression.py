"""The report on real-valued predictions. Its rows are each sample's errors for each output."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deepml._batch.arguments import as_list, positive_int
from deepml._batch.options import parse_missing, spelled_missing
from deepml._batch.tally import FLAGS
from deepml._engine import faults
from deepml._per_sample import errors, wording
from deepml._per_sample.base import ReportContext, Scoring
from deepml.metrics import MeanAbsoluteError, R2Score, RootMeanSquaredError
from deepml.reports.report import Report
from deepml.reports.store import members
from deepml.reports.store.members import Metrics
from deepml.reports.store.snapshot import Snapshot

_OWN: dict[str, Any] = {"mae": MeanAbsoluteError, "rmse": RootMeanSquaredError, "r2": R2Score}


class RegressionReport(Report):
    """MAE, RMSE and R2 for each output, with intervals. Print it for the table.

    Takes two tensors of one shape, (N, ...) or (N, num_outputs, ...). `of_class` picks an output,
    by its number or its name. `MeanSquaredError` describes `ignore_index`.

    Args:
        metrics: More scores by name: regression metrics, and your own `AdditiveMetric` subclasses.
        sample_weights: Whether `update` takes a `sample_weight`, which weighs every score.

    >>> report = RegressionReport()
    >>> report.update([1.0, 2.0, 7.0], [1.0, 3.0, 5.0], ids=["a", "b", "c"])
    >>> report.compute()["mae"]
    tensor(1.)
    >>> report.worst(1)
    [('c', 2.0)]
    """

    _kind, _main_key = "regression", "mae"
    _case_keys = tuple(_OWN)
    _columns = "entries", "samples"
    _bad_values = faults.TARGETS_NOT_FINITE

    higher_is_better = None

    def __init__(
        self,
        num_outputs: int = 1,
        *,
        output_names: Sequence[str] | None = None,
        ignore_index: float | Sequence[float] | None = None,
        metrics: Metrics | None = None,
        sample_weights: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(sample_weights=sample_weights, **kwargs)
        self.num_outputs = outputs = positive_int("num_outputs", num_outputs)
        self._missing = parse_missing(ignore_index)
        R2Score(outputs)  # Raises if the state would be too large.
        names = range(outputs) if output_names is None else as_list(output_names)
        if len(names) != outputs:
            raise ValueError(f"Got {len(names)} output_names for num_outputs={outputs}.")
        self.output_names = self._row_names = tuple(map(str, names))
        self._declare(f"flags_outputs{outputs}{spelled_missing(self._missing)}", FLAGS)
        self._keep(metrics)

    def _options(self) -> dict[str, Any]:
        return {
            "num_outputs": self.num_outputs,
            "output_names": list(self.output_names),
            "ignore_index": list(self._missing),
        }

    def _context(self, key: str) -> ReportContext:
        return ReportContext(type(self).__name__, key, None, self.num_outputs, tuple(self._missing))

    def _own_scorings(self) -> dict[str, Scoring]:
        made = {
            key: kind(self.num_outputs, ignore_index=self._missing) for key, kind in _OWN.items()
        }
        scorings = {
            key: members.scoring_of(metric, self._context(key)) for key, metric in made.items()
        }
        # R2 reads the batch for all three, since it is the strictest about shapes.
        return {key: each._replace(rows=scorings["r2"].rows) for key, each in scorings.items()}

    def _terms(self, snapshot: Snapshot) -> Tensor:
        """Return the sums of each sample's errors, as (N, terms, outputs)."""
        return snapshot.scores.rows["error_terms"][:, 0]

    def _targets(self, snapshot: Snapshot) -> Tensor:
        terms = self._terms(snapshot)
        # Two sums of one target differ by rounding, in proportion to its spread.
        spread = (terms[:, errors.TARGET_DEVIATIONS] / terms[:, errors.ENTRIES].clamp(min=1)).sqrt()
        mean = terms[:, errors.TARGET_MEAN]
        return torch.cat(
            [mean.abs() + spread, mean * (mean.abs() > spread), terms[:, errors.ENTRIES]], 1
        )

    def _case_counts(self, snapshot: Snapshot, label: int) -> Mapping[str, Tensor]:
        return {"entries": self._terms(snapshot)[:, errors.ENTRIES, label]}

    def _class_counts(self, snapshot: Snapshot) -> Mapping[str, Tensor]:
        entries = self._terms(snapshot)[:, errors.ENTRIES]
        return {"entries": entries.sum(0), "samples": (entries > 0).sum(0)}

    def _conventions(self, snapshot: Snapshot) -> list[str]:
        weighted = "weighted " if self._weighted else ""
        said = [f"Errors are pooled over {len(snapshot.names.ids):,} {weighted}samples."]
        if self.num_outputs > 1:
            said.append("Each output is scored on its own, and then all weigh the same.")
        return said + wording.sentences(wording.void(self._missing))

"""The base of the metrics whose state is a tally of confusion counts."""

from typing import Any

from torch import Tensor

from deepml._batch.options import Settings
from deepml._batch.tally import FLAGS, MAX_MATRIX_CLASSES, Vote
from deepml._engine import slips
from deepml._engine.compiled import after_pending_updates
from deepml._engine.flagged import FlaggedMetric
from deepml._engine.source import Source
from deepml._engine.state import State


class NoMatrixError(ValueError, AttributeError):
    """An AttributeError too, so that `hasattr` and the tools that inspect modules carry on."""


class CountingMetric(FlaggedMetric):
    plot_lower_bound: float | None = 0.0
    plot_upper_bound: float | None = 1.0
    plot_legend_name: str | None = "Class"

    def __init__(self, settings: Settings, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        slips.check_threshold(settings)
        self._settings, self._form = settings, settings.form
        self._from_logits = settings.from_logits
        self.num_classes = settings.classes
        name = f"counts_{settings.spelled()}"
        if self._form != settings._replace(dense=False).form:
            name = f"dense_{name}"
        self._declare(name, FLAGS + self._form.size)

    def _measure(self, source: Source) -> State:
        return source.count(self._settings, self._weights(source))[:1]

    @property
    def confusion_matrix(self) -> Tensor:
        """This process's counts, with targets in rows and predictions in columns.

        The shape is (C, C) for multiclass, (2, 2) for binary and (C, 2, 2) for multilabel. Counts
        are int64, or float64 with sample weights.
        """
        after_pending_updates()
        return self._matrix(self._tally, self._vote(self._tally))[..., :-1].clone()

    def __getattr__(self, name: str) -> Any:
        if name == "confusion_matrix":  # The property has raised, and Python dropped the reason.
            self._matrix(self._tally, False)
        return super().__getattr__(name)

    def _matrix(self, tally: Tensor, logits: Vote) -> Tensor:
        """With the last column, which holds predictions of a void label."""
        if self._form.layout not in ("matrix", "binary"):
            raise NoMatrixError(
                f"A confusion matrix is kept only if num_classes is given and at most "
                f"{MAX_MATRIX_CLASSES}; it is {self.num_classes}. Use ConfusionMatrix."
            )
        return self._form.matrix(tally[FLAGS:], logits).squeeze(0)

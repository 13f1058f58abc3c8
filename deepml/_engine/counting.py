"""The base of the metrics whose state is a tally of confusion counts."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from deepml._batch.options import Settings
from deepml._batch.shapes import make_plan
from deepml._batch.tally import FLAGS, MAX_MATRIX_CLASSES, IsLogits
from deepml._batch.tensors import Batch
from deepml._engine import input_checks
from deepml._engine.compiled import after_pending_updates
from deepml._engine.metric import StreamingMetric
from deepml._engine.source import Source
from deepml._engine.states import State
from deepml._kernels import counts, fused


class NoMatrixError(ValueError, AttributeError):
    """There is no confusion matrix. It is an AttributeError too, so that `hasattr` works."""


class CountingMetric(StreamingMetric):
    """A metric whose first state is a tally, in the form that its settings give."""

    plot_lower_bound: float | None = 0.0
    plot_upper_bound: float | None = 1.0
    plot_legend_name: str | None = "Class"

    # A subclass's test of (preds, target) for a batch that its `_measure` does not count as given.
    _reads_otherwise: Any = None

    def __init__(self, settings: Settings, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        input_checks.check_threshold(settings)
        self._settings, self._form = settings, settings.form
        self._from_logits = settings.from_logits
        self.num_classes = settings.classes
        name = f"counts_{settings.spelled()}"
        if self._form != settings._replace(dense=False).form:
            name = f"dense_{name}"
        self._declare(name, FLAGS + self._form.size)

    def _constructed(self, given: dict[str, Any], attributes: Collection[str]) -> None:
        self._is_one_tally = len(self._specs) == 1 and not self._weighted
        super()._constructed(given, [*attributes, "_is_one_tally"])

    def _feed(self, preds: Any, target: Any, info: dict[str, Any], scored: bool = False) -> Any:
        """Add a batch. Two tensors that need no conversion go straight to the kernel."""
        if (
            not (info or scored or is_dynamo_compiling())
            and self._is_one_tally
            and type(preds) is type(target) is Tensor
            and preds.layout is target.layout is torch.strided
            and (device := preds.device) == target.device
            and (preds.ndim and target.ndim and not target.requires_grad)
            and not (self._reads_otherwise and self._reads_otherwise(preds, target))
        ):
            settings, preds = self._settings, preds.detach() if preds.requires_grad else preds
            plan = make_plan(settings, preds.shape, preds.dtype, target.shape, target.dtype)
            needs_more = plan.one_hot or (plan.needs_checks and self._checker.is_open(settings))
            if not needs_more and (launch := counts.direct_launch(Batch(plan, preds, target))):
                return self._add_by(launch, device)
        return super()._feed(preds, target, info, scored)

    def _measure(self, source: Source) -> State:
        return source.count(self._settings, source.weights() if self._weighted else None)[:1]

    def _fused_launch(self, source: Source) -> fused.Launch | None:
        return source.fused_count(self._settings) if self._is_one_tally else None

    @property
    def confusion_matrix(self) -> Tensor:
        """This process's counts, with targets in rows and predictions in columns.

        The shape is (C, C) for multiclass, (2, 2) for binary and (C, 2, 2) for multilabel. Counts
        are int64, or float64 with sample weights.
        """
        after_pending_updates()
        return self._matrix(self._tally, self._is_logits(self._tally))[..., :-1].clone()

    def __getattr__(self, name: str) -> Any:
        # Such a property has raised, and Python dropped the reason.
        if name in ("confusion_matrix", "confmat") and hasattr(type(self), name):
            self._matrix(self._tally, False)
        return super().__getattr__(name)

    def _matrix(self, tally: Tensor, logits: IsLogits) -> Tensor:
        """Return the matrix with its last column, which holds predictions of a void label."""
        if self._form.layout not in ("matrix", "binary"):
            raise NoMatrixError(
                f"A confusion matrix is kept only if num_classes is given and at most "
                f"{MAX_MATRIX_CLASSES}; it is {self.num_classes}. Use ConfusionMatrix."
            )
        return self._form.matrix(tally[FLAGS:], logits).squeeze(0)

"""torchmetrics' rules for the classes in an average. Old pickles name these."""

import torch
from torch import Tensor

from deepml._engine.averaging import Averaging, Counts, Formula


class StockAveraging(Averaging):
    """Every class has a score. Only a multiclass macro mean leaves the absent ones out."""

    def scores(self, formula: Formula, units: Counts) -> Tensor:
        return formula(units).nan_to_num(self.zero_division)

    def value(
        self, formula: Formula, counts: Counts, blank: float | None, scores: Tensor | None = None
    ) -> Tensor:
        """`blank` is the value when no class has any weight."""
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
    """A class that is only predicted is left out too."""

    def _present(self, counts: Counts) -> Tensor:
        return counts.tp + counts.fn > 0

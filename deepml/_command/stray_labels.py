"""A label that only one model predicts is a class of its report alone. The others get it too."""

from collections.abc import Sequence
from typing import Any

import torch

from deepml._readers.sheets import in_order
from deepml.reports import ClassificationReport
from deepml.reports.report import examined


def shared_classes(reports: Sequence[Any]) -> list[str] | None:
    """None if the true labels differ too."""
    true = {
        tuple(report.class_names[label] for label in examined(report).targets.unique().tolist())
        for report in reports
    }
    names = {name for report in reports for name in report.class_names}
    return in_order(names) if len(true) == 1 else None


def with_classes(report: Any, names: list[str]) -> ClassificationReport:
    """A class on neither side leaves the means, so no score changes. AUROC and AP are dropped."""
    if list(report.class_names) == names:
        return report
    snapshot, number = examined(report).snapshot, {name: at for at, name in enumerate(names)}
    samples: Any = snapshot.scores["accuracy"].samples
    renumbered = torch.tensor([number[name] for name in report.class_names])
    preds, target = (renumbered[side[:, 0].long()] for side in (samples.predicted, samples.target))
    widened = ClassificationReport(len(names), class_names=names)
    widened.update(preds, target, snapshot.names.ids, snapshot.names.groups)
    return widened

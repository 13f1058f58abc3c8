"""A label that only one model predicts is a class of its report alone. The others get it too."""

from typing import Any

import torch

from deepml._readers.sheets import in_order
from deepml.reports import ClassificationReport
from deepml.reports.report import Examined, examined


def with_shared_classes(reports: list[Any]) -> list[Any]:
    """They stay as they are if their true labels differ too."""
    names = in_order({name for report in reports for name in report.class_names})
    if all(list(report.class_names) == names for report in reports):
        return reports
    found = list(map(examined, reports))
    if len(set(map(_true_labels, found))) > 1:
        return reports
    return [
        report if list(report.class_names) == names else _widened(each, names)
        for report, each in zip(reports, found, strict=True)
    ]


def _true_labels(report: Examined) -> tuple[str, ...]:
    return tuple(report.options["class_names"][label] for label in report.targets.unique().tolist())


def _widened(report: Examined, names: list[str]) -> ClassificationReport:
    """A class on neither side leaves the means, so no score changes. AUROC and AP are dropped."""
    snapshot, number = report.snapshot, {name: at for at, name in enumerate(names)}
    samples: Any = snapshot.scores["accuracy"].samples
    renumbered = torch.tensor([number[name] for name in report.options["class_names"]])
    preds, target = (renumbered[side[:, 0].long()] for side in (samples.predicted, samples.target))
    widened = ClassificationReport(len(names), class_names=names)
    widened.update(preds, target, snapshot.names.ids, snapshot.names.groups)
    return widened

"""Reports whose samples have given scores."""

import numpy as np

from deepml.metrics import DiceCoefficient
from deepml.reports import ClassificationReport, RegressionReport, SegmentationReport


def right_on(right, **names):
    report = ClassificationReport()
    report.update(np.asarray(right), np.ones(len(right), int), **names)
    return report


def errors(values, **names):
    report = RegressionReport()
    report.update(np.asarray(values, float), np.zeros(len(values)), **names)
    return report


def dice_report(dice, class_names=None, pixels=100, **names):
    """`dice` is (N, classes), in steps of 1 / `pixels`. NaN is a class in neither mask."""
    dice = np.asarray(dice, float).reshape(len(dice), -1, 1)
    task, at, shift = (dice.shape[1], False), np.arange(2 * pixels), (pixels * (1 - dice)).round()
    metrics = {"case_dice": DiceCoefficient(*task, per_image=True)}
    report = SegmentationReport(*task, class_names=class_names, metrics=metrics)
    report.update((shift <= at) & (at < shift + pixels), (at < pixels) & ~np.isnan(dice), **names)
    return report

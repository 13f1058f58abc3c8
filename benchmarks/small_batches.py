"""64 samples of 10 classes, where all the cost is overhead: a set, and the first call."""

import os
import tempfile
import time
from functools import partial
from unittest import mock

import torchmetrics.classification as stock
from torchmetrics import MetricCollection

from benchmarks import inputs
from benchmarks.memory import in_new_process
from benchmarks.timing import check_equal, medians, ms, print_table
from deepml import metrics

CLASSES = 10


def four_metrics(accuracy):
    """A macro accuracy is the mean recall. A collection then counts once, and else twice."""
    options = {"num_classes": CLASSES, "validate_args": False}
    ours = {
        "accuracy": metrics.Accuracy() if accuracy == "micro" else metrics.Recall(CLASSES),
        "f1": metrics.F1Score(CLASSES),
        "precision": metrics.Precision(CLASSES),
        "recall": metrics.Recall(CLASSES),
    }
    theirs = {
        "accuracy": stock.MulticlassAccuracy(average=accuracy, **options),
        "f1": stock.MulticlassF1Score(**options),
        "precision": stock.MulticlassPrecision(**options),
        "recall": stock.MulticlassRecall(**options),
    }
    return {"ours": metrics.MetricSet(ours), "theirs": MetricCollection(theirs)}


def measure(call, accuracy):
    batch, sets = inputs.classification(64, CLASSES), four_metrics(accuracy)
    taken = medians({name: partial(getattr(one, call), *batch) for name, one in sets.items()}, 101)
    for key in sets["ours"]:
        check_equal({name: one.compute()[key] for name, one in sets.items()})
    return taken["ours"], taken["theirs"]


def first_call():
    batch, start = inputs.classification(64, CLASSES), time.perf_counter()
    metric = metrics.F1Score(CLASSES)
    metric.update(*batch)
    metric.compute()
    return time.perf_counter() - start


def run():
    rows = []
    for call in ("update", "forward"):
        for accuracy in ("micro", "macro"):
            ours, theirs = measure(call, accuracy)
            rows.append(
                [f"{call}, {accuracy} accuracy", ms(ours), ms(theirs), f"{theirs / ours:.1f}"]
            )
    header = ["Work", "MetricSet", "MetricCollection", "Ratio"]
    print_table("Milliseconds for accuracy, F1, precision and recall, 64x10", header, rows)
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        row = ["The first update and compute ever, ms", ms(in_new_process(first_call))]
    print_table("F1 of 64x10", ["", "deepml"], [row])

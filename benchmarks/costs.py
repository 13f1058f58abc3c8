"""Sharing, scaling, memory and compilation of the counting metrics."""

import os
import tempfile
import time
from unittest import mock

from benchmarks import inputs
from benchmarks.inputs import VOID
from benchmarks.memory import in_new_process, peak_during
from benchmarks.selection import binary_masks
from benchmarks.timing import kernel, medians, print_table
from deepml import metrics
from deepml.reports import SegmentationReport


def four_metrics(classes):
    return {
        "accuracy": metrics.Accuracy(ignore_index=VOID),
        "iou": metrics.IoU(classes, ignore_index=VOID),
        "dice": metrics.DiceCoefficient(classes, ignore_index=VOID),
        "pixel_accuracy": metrics.PixelAccuracy(ignore_index=VOID),
    }


def relative_to_iou():
    batch, iou = inputs.segmentation(8, 21, 512), metrics.IoU(21, ignore_index=VOID)
    together, report = (
        metrics.MetricSet(four_metrics(21)),
        SegmentationReport(21, ignore_index=VOID),
    )
    larger = inputs.segmentation(80, 21, 512)
    contenders = {
        "iou": lambda: iou.update(*batch),
        "set": lambda: together.update(*batch),
        "report": lambda: report.update(*batch),
        "larger": lambda: iou.update(*larger),
    }
    taken = medians(contenders, 41)
    return {name: time_taken / taken["iou"] for name, time_taken in taken.items()}


def update_memory():
    batch, iou = inputs.segmentation(8, 21, 512), metrics.IoU(21, ignore_index=VOID)
    iou.update(*batch)
    return peak_during(lambda: iou.update(*batch))


def bounded_ap_memory(batches):
    batch, metric = binary_masks(8), metrics.MeanAveragePrecision(bins=16_384, from_logits=True)
    metric.update(*batch)
    return peak_during(lambda: [metric.update(*batch) for _ in range(batches)])


def first_update():
    batch, start = inputs.segmentation(8, 21, 512), time.perf_counter()
    metrics.IoU(21, ignore_index=VOID).update(*batch)
    return time.perf_counter() - start


def run():
    rows = {}
    for name in ("numba", "portable"):
        with kernel(name), tempfile.TemporaryDirectory() as cache:
            with mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
                first, later = in_new_process(first_update), in_new_process(first_update)
            ratios = relative_to_iou()
            figures = {
                "MetricSet of four / IoU alone": ratios["set"],
                "SegmentationReport / IoU": ratios["report"],
                "Ten times the pixels / once": ratios["larger"],
                "Memory beyond the inputs, MB": in_new_process(update_memory),
                "The first update ever, s": first,
                "The first update of a later process, s": later,
            }
        for what, figure in figures.items():
            rows.setdefault(what, [what]).append(f"{figure:.2f}")
    print_table("One update of 8x21x512x512", ["", "numba", "portable"], list(rows.values()))
    peaks = {f"{n} batches": f"{in_new_process(bounded_ap_memory, n):.0f}" for n in (5, 50, 500)}
    print_table("Peak MB", ["", *peaks], [["Bounded AP, 8x1x512x512", *peaks.values()]])

"""The cost of an interval."""

import torch
import torchmetrics as stock

from benchmarks import inputs
from benchmarks.inputs import VOID
from benchmarks.memory import in_new_process, peak_during
from benchmarks.timing import check_equal, medians, ms, print_table
from deepml.reports import SegmentationReport


def filled(images):
    report = SegmentationReport(150, ignore_index=VOID)
    report.update(*inputs.label_maps(images, 150, 64))
    return report


def interval_memory():
    report = filled(5000)
    return peak_during(lambda: report.interval("iou"))


def against_bootstrapper():
    preds, target = inputs.segmentation(64, 21, 128)
    batches = list(zip(preds.split(8), target.split(8), strict=True))

    def ours():
        report = SegmentationReport(21, ignore_index=VOID)
        for batch in batches:
            report.update(*batch)
        return report.interval("iou", resamples=200)[1:]

    def theirs():
        iou = stock.classification.MulticlassJaccardIndex(
            21, ignore_index=VOID, validate_args=False
        )
        wrapper = stock.wrappers.BootStrapper(iou, 200, quantile=torch.tensor([0.025, 0.975]))
        for batch in batches:
            wrapper.update(*batch)
        return wrapper.compute()["quantile"]

    (low, high), ends = ours(), theirs()
    for own, other in zip((low, high), ends, strict=True):
        # Each side has its own 200 draws, so the ends agree only roughly.
        check_equal({"ours": own, "theirs": other}, tolerance=(high - low) / 4)
    return medians({"ours": ours, "theirs": theirs}, 1)


def run():
    reports = {images: filled(images) for images in (500, 5000)}
    taken = medians({n: lambda r=report: r.interval("iou") for n, report in reports.items()}, 5)
    taken |= against_bootstrapper()
    rows = [
        ["2,000 resamples of 500 images, 150 classes, ms", ms(taken[500])],
        ["The same of 5,000 images, ms", ms(taken[5000])],
        ["The same, peak MB", f"{in_new_process(interval_memory):.0f}"],
        ["200 resamples of 64x21x128x128, updates included, ms", ms(taken["ours"])],
        ["The same with torchmetrics' BootStrapper, ms", ms(taken["theirs"])],
    ]
    print_table("Intervals", ["Work", "Cost"], rows)

"""The cost of intervals and tests."""

import numpy as np
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

from benchmarks import inputs
from benchmarks.inputs import VOID
from benchmarks.memory import in_new_process, peak_during
from benchmarks.timing import check_equal, medians, ms, print_table, seconds
from deepml.metrics import AUROC
from deepml.reports import ClassificationReport, SegmentationReport, compare


def filled(images):
    report = SegmentationReport(150, ignore_index=VOID)
    report.update(*inputs.label_maps(images, 150, 64))
    return report


def scored(samples, seed=0):
    target = np.arange(samples) % 2
    return np.random.default_rng(seed).normal(2 * target - 1), target


def ranking(samples, seed=0):
    report = ClassificationReport(metrics={"auroc": AUROC()})
    report.update(*scored(samples, seed))
    return report


def image_memory():
    report = filled(5000)
    return peak_during(lambda: report.interval("iou"))


def ranking_memory():
    """With the report itself."""
    return peak_during(lambda: ranking(10**6).interval("auroc"))


def against_scipy():
    scores, target = scored(25_000)

    def theirs():
        options = {"paired": True, "vectorized": False, "method": "percentile", "batch": 100}
        found = stats.bootstrap((target, scores), roc_auc_score, n_resamples=2000, rng=0, **options)
        return found.confidence_interval

    return timed_if_close(lambda: ranking(25_000).interval("auroc")[1:], theirs)


def timed_if_close(ours, theirs):
    """The peer takes so long that it runs once. Its method is another, so widths agree roughly."""
    ends = []
    slow = seconds(lambda: ends.extend(theirs()))
    low, high = ours()
    check_equal({"ours": high - low, "theirs": ends[1] - ends[0]}, tolerance=(high - low) / 3)
    return medians({"ours": ours}, 5)["ours"], slow


def growth():
    reports = {samples: ranking(samples) for samples in (10**4, 10**5, 10**6)}
    taken = medians({n: lambda r=report: r.interval("auroc") for n, report in reports.items()}, 3)
    return [[f"AUROC of {samples:,} samples, ms", ms(taken[samples])] for samples in reports]


def printing():
    """It needs only what every release has, so it can time an older one."""
    generator = torch.Generator().manual_seed(0)
    target, guess = torch.randint(1000, (2, 50_000), generator=generator)
    report = ClassificationReport(1000)
    report.update(target.where(torch.rand(50_000, generator=generator) < 0.8, guess), target)
    taken = medians({"print": lambda: str(report)}, 3)["print"]
    return [["Printing a report of 50,000 samples and 1,000 classes, ms", ms(taken)]]


def images():
    reports = {count: filled(count) for count in (500, 5000)}
    taken = medians({n: lambda r=report: r.interval("iou") for n, report in reports.items()}, 5)
    return [
        ["IoU of 500 images and 150 classes, ms", ms(taken[500])],
        ["The same of 5,000 images, ms", ms(taken[5000])],
        ["The same, peak MB", f"{in_new_process(image_memory):.0f}"],
    ]


def rankings():
    ours, theirs = against_scipy()
    a, b = ranking(25_000), ranking(25_000, seed=1)
    tested = medians({"compare": lambda: compare(a, b, "auroc")}, 3)["compare"]
    return [
        ["AUROC of 25,000 samples, update included, ms", ms(ours)],
        ["The same with `scipy.stats.bootstrap` and `roc_auc_score`, ms", ms(theirs)],
        ["`compare` of two such reports, ms", ms(tested)],
    ]


def memory():
    return [["The same with the report itself, peak MB", f"{in_new_process(ranking_memory):.0f}"]]


def run():
    parts = images, rankings, growth, memory, printing
    print_table("Intervals", ["Work", "Cost"], [row for part in parts for row in part()])

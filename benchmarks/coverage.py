"""How often intervals hold the truth, and how often equal models are told apart.

Every trial goes through a real report. `python -m benchmarks.coverage [WORDS]` runs the cells whose
names hold any of the words.
"""

import argparse
import functools
import itertools
import math
import zlib
from typing import NamedTuple

import numpy as np
from scipy import integrate, stats

from benchmarks import detectors
from benchmarks.timing import print_table
from deepml.metrics import (
    AUROC,
    BalancedAccuracy,
    CalibrationError,
    DiceCoefficient,
    MeanAveragePrecision,
    SensitivityAtSpecificity,
)
from deepml.reports import (
    ClassificationReport,
    DetectionReport,
    RegressionReport,
    SegmentationReport,
    compare,
)

Z = stats.norm.ppf(0.975)
MANY = 2_000_000  # Images from which a true value is worked out.
PIXELS = 2048


class Found(NamedTuple):
    share: float  # of intervals that held the truth, or of tests with p below 0.05
    width: float = math.nan  # the mean, over that of the textbook's interval
    textbook: float = math.nan  # the textbook's own share
    is_a_test: bool = False


CELLS = {}


def cell(name, trial, truth=None, trials=2000):
    """`trial` takes a generator. It gives our interval and the textbook's, or two p-values."""

    def run(trials=trials):
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        ours, textbook = np.array([trial(rng) for _ in range(trials)]).swapaxes(0, 1)
        if truth is None:
            return Found(
                np.mean(ours < 0.05),
                textbook=math.nan if np.isnan(textbook).all() else np.mean(textbook < 0.05),
                is_a_test=True,
            )
        true = truth()
        covered = [np.mean((low <= true) & (true <= high)) for low, high in (ours.T, textbook.T)]
        width = np.diff(ours).mean() / np.diff(textbook).mean()
        return Found(covered[0], width, math.nan if math.isnan(width) else covered[1])

    CELLS[name] = run


def filled(report, preds, target, groups=None):
    report.update(preds, target, groups=groups)
    return report


NO_TEXTBOOK = math.nan, math.nan


# Classification


def recall(rate, positives, rng):
    found = rng.random(positives) < rate
    report = filled(ClassificationReport(), found, np.ones(positives, int))
    wilson = stats.binomtest(int(found.sum()), positives).proportion_ci(method="wilson")
    return report.interval("recall")[1:], wilson


def recall_in_groups(rate, groups, rng):
    """Groups have 4 positives on average, and each has its own rate."""
    group = np.arange(groups).repeat(rng.geometric(1 / 4, groups))
    found = rng.random(len(group)) < rng.beta(10 * rate, 10 - 10 * rate, groups)[group]
    report = filled(ClassificationReport(), found, np.ones(len(group), int), group)
    return report.interval("recall")[1:], NO_TEXTBOOK


def balanced_accuracy(rng):
    """Ten positives of 200, and 90% right on both sides."""
    target = np.arange(200) < 10
    report = ClassificationReport(metrics={"it": BalancedAccuracy()})
    return filled(report, target == (rng.random(200) < 0.9), target).interval("it")[1:], NO_TEXTBOOK


def gain_in_accuracy(rng):
    """Of 100 samples, the second model mends 3% and spoils 1%."""
    kinds = rng.choice(3, 100, p=[0.96, 0.03, 0.01])
    a, b = (filled(ClassificationReport(), kinds != wrong, np.ones(100, int)) for wrong in (1, 2))
    found = compare(a, b, "accuracy")
    return (found.low, found.high), NO_TEXTBOOK


PRIORS = np.array([0.4, 0.3, 0.15, 0.1, 0.05])
SURE = 0.75  # The model knows this share of the samples, and guesses the rest.


def macro_f1(samples, rng):
    target = rng.choice(5, samples, p=PRIORS)
    preds = np.where(rng.random(samples) < SURE, target, rng.integers(5, size=samples))
    return filled(ClassificationReport(5), preds, target).interval("f1")[1:], NO_TEXTBOOK


def true_macro_f1():
    guessed = (1 - SURE) / 5
    return np.mean(2 * PRIORS * (SURE + guessed) / (PRIORS * (1 + SURE) + guessed))


SHIFT = math.sqrt(2) * stats.norm.ppf(0.93)  # Of the positives' normal scores, for AUROC 0.93.


def ranked(metric, target, rng, **options):
    scores = rng.normal(SHIFT * target)
    report = filled(ClassificationReport(from_logits=True, metrics={"it": metric}), scores, target)
    return scores, report.interval("it", **options)[1:]


def auroc(negatives, rng):
    scores, ends = ranked(AUROC(), np.repeat([1, 0], [25, negatives]), rng)
    wins = scores[:25, None] > scores[25:]
    error = math.sqrt(wins.mean(1).var(ddof=1) / 25 + wins.mean(0).var(ddof=1) / negatives)
    return ends, wins.mean() + Z * error * np.array([-1, 1])


def average_precision(samples, rng):
    return ranked(MeanAveragePrecision(), (rng.random(samples) < 0.25) * 1, rng)[1], NO_TEXTBOOK


def true_average_precision():
    def precision(cut):
        found = stats.norm.sf(cut - SHIFT)
        return found / (found + 3 * stats.norm.sf(cut)) * stats.norm.pdf(cut - SHIFT)

    return integrate.quad(precision, -8, 12)[0]


def sensitivity(rng):
    metric, target = SensitivityAtSpecificity(specificity=0.9), np.repeat([1, 0], [50, 150])
    return ranked(metric, target, rng, resamples=500)[1], NO_TEXTBOOK


def calibration(power, rng):
    """A stated chance p comes true with p ** power, so the error is 2/3 - 2 / (2 + power)."""
    stated = rng.beta(2, 1, 300)
    report = ClassificationReport(metrics={"ece": CalibrationError()})
    filled(report, stated, rng.random(300) < stated**power)
    return report.interval("ece", resamples=500)[1:], NO_TEXTBOOK


# Segmentation


def images(rng, count, quality=None, failures=0.0):
    """(hits, union) of each image. Sizes are log-normal, and most overlaps good but a few poor."""
    union = np.clip(rng.lognormal(5, 1, count), 20, PIXELS).round()
    quality = rng.beta(6, 2, count) if quality is None else quality
    return (union * quality * (rng.random(count) >= failures)).round(), union


def grouped_images(rng, groups):
    """Groups have 4 images on average, which share much of their quality."""
    group = np.arange(groups).repeat(rng.geometric(1 / 4, groups))
    quality = (2 * rng.beta(6, 2, groups)[group] + rng.beta(6, 2, len(group))) / 3
    return *images(rng, len(group), quality), group


def segmented(hits, union, groups=None):
    """Each target has `union` pixels, of which the prediction finds `hits`."""
    report = SegmentationReport(metrics={"case_dice": DiceCoefficient(per_image=True)})
    pixels = np.arange(union.max())
    return filled(report, *(pixels < count[:, None, None] for count in (hits, union)), groups)


def dice(hits, union):
    return 2 * hits / (hits + union)


def masks(key, draw, count, rng):
    hits, union, *group = draw(rng, count)
    ends = segmented(hits, union, *group).interval(key, resamples=500)[1:]
    if key != "case_dice" or group:
        return ends, NO_TEXTBOOK
    each = dice(hits, union)
    return ends, stats.t.interval(0.95, count - 1, each.mean(), stats.sem(each) + 1e-300)


@functools.cache
def true_of_masks(key, draw):
    hits, union, *_ = draw(np.random.default_rng(0), MANY)
    if key == "iou_worst_decile":
        return np.sort(hits / union)[: len(hits) // 10].mean()
    return hits.sum() / union.sum() if key == "iou" else dice(hits, union).mean()


def with_failures(rng, count):
    return images(rng, count, failures=0.05)


def two_models(key, count, gain, rng):
    """Both find the same images hard. The first finds `gain` less of each."""
    shared, union = rng.beta(6, 2, count), images(rng, count)[1]
    hits = [(union * shared * rng.beta(9, 1, count) * own).round() for own in (1 - gain, 1)]
    ours = compare(*(segmented(each, union) for each in hits), key, resamples=999).p_value
    return ours, stats.ttest_rel(*(dice(each, union) for each in hits)).pvalue


# Regression


def rmse(heavy, samples, rng):
    errors = rng.laplace(0, 0.5**0.5, samples) if heavy else rng.normal(size=samples)
    found = filled(RegressionReport(), errors, np.zeros(samples)).interval("rmse")
    return found[1:], found.value * np.sqrt(samples / stats.chi2.ppf([0.975, 0.025], samples))


def skewed_gain(rng):
    """Each of 15 errors falls by an exponential amount, whose mean is 1."""
    gains = rng.exponential(size=15)
    a, b = (filled(RegressionReport(), 1 + each, np.zeros(15)) for each in (gains, 0 * gains))
    found = compare(b, a, "mae")
    return (found.low, found.high), stats.t.interval(0.95, 14, gains.mean(), stats.sem(gains))


def one_run_against_three(rng):
    """Of one recipe, whose seed moves the score twice as far as the luck of 50 samples does."""
    errors = rng.gamma(9, 1, 50) + 3 + rng.normal(0, 0.5, (4, 50)) + rng.normal(0, 0.14, (4, 1))
    one, *three = (filled(RegressionReport(), each, np.zeros(50)) for each in errors)
    return compare(one, three, "mae").p_value, stats.ttest_rel(errors[0], errors[1:].mean(0)).pvalue


# Detection


def detected(preds, target, classes):
    return filled(DetectionReport(classes, box_format="xywh"), preds, target)


def box_map(classes, count, rng):
    report = detected(*detectors.simulate(count, classes, rng), classes)
    return report.interval("map")[1:], NO_TEXTBOOK


@functools.cache
def true_box_map(classes):
    batch = detectors.simulate(100_000, classes, np.random.default_rng(0))
    return detected(*batch, classes).compute()["map"].item()


def two_detectors(classes, count, rng):
    *models, target = detectors.simulate(count, classes, rng, models=2)
    a, b = (detected(preds, target, classes) for preds in models)
    return compare(a, b, "map", resamples=200).p_value, math.nan


def _add_cells():
    for classes, count in itertools.product((5, 20, 80), (50, 500)):
        name, truth = f"mAP of {classes} classes: {count}", functools.partial(true_box_map, classes)
        cell(name, functools.partial(box_map, classes, count), truth, trials=300)
        equal = functools.partial(two_detectors, classes, count)
        cell(
            f"Equal detectors, {name}", equal, trials=1000 if (classes, count) == (80, 500) else 300
        )
    bind = functools.partial
    for rate in (0.9, 0.98):
        for count in (20, 50, 200):
            cell(f"Recall {rate}: {count}", bind(recall, rate, count), bind(float, rate))
    for count in (5, 10, 30, 200):
        cell(f"Recall 0.9 in groups: {count}", bind(recall_in_groups, 0.9, count), lambda: 0.9)
    for name, key, draw, counts in (
        ("Pooled IoU", "iou", images, (5, 10, 30, 200)),
        ("Dice by case", "case_dice", images, (5, 10, 30, 200)),
        ("Pooled IoU in groups", "iou", grouped_images, (5, 10, 30, 200)),
        ("Dice by case in groups", "case_dice", grouped_images, (5, 10, 30, 200)),
        ("Dice with 5% total misses", "case_dice", with_failures, (5, 10, 30, 200)),
        ("Worst decile", "iou_worst_decile", images, (30, 200)),
    ):
        for count in counts:
            cell(f"{name}: {count}", bind(masks, key, draw, count), bind(true_of_masks, key, draw))
    for count in (50, 200):
        cell(f"Macro F1: {count}", bind(macro_f1, count), true_macro_f1)
    cell("Balanced accuracy, 10 positives: 200", balanced_accuracy, lambda: 0.9, trials=500)
    cell("Difference in accuracy: 100", gain_in_accuracy, lambda: 0.02, trials=500)
    cell("Difference in MAE, skewed: 15", skewed_gain, lambda: 1, trials=500)
    cell("One run against three seeds: 50", one_run_against_three, trials=500)
    for count in (25, 75, 225):
        cell(f"AUROC 0.93, 25 positives: {25 + count}", bind(auroc, count), lambda: 0.93)
    for count in (100, 400):
        cell(f"AP: {count}", bind(average_precision, count), true_average_precision)
    cell("Sensitivity at 0.9: 200", sensitivity, lambda: stats.norm.sf(stats.norm.ppf(0.9) - SHIFT))
    cell("ECE of 0: 300", bind(calibration, 1), lambda: 0, trials=300)
    cell("ECE of 0.17: 300", bind(calibration, 2), lambda: 1 / 6, trials=300)
    for name, heavy in (("RMSE", False), ("RMSE with heavy tails", True)):
        for count in (5, 10, 30, 200):
            cell(f"{name}: {count}", bind(rmse, heavy, count), lambda: 1)
    for name, key in (("Dice", "case_dice"), ("IoU", "iou")):
        for count in (2, 3, 5, 10, 30):
            cell(f"Equal models' {name}: {count}", bind(two_models, key, count, 0))
    for count, gain in ((30, 0.05), (100, 0.03)):
        cell(f"Power on Dice: {count}", bind(two_models, "case_dice", count, gain))


_add_cells()

# What the test suite runs.
QUICK = [
    "Recall 0.98: 50",
    "Pooled IoU: 5",
    "Dice by case: 10",
    "Pooled IoU in groups: 10",
    "Macro F1: 200",
    "AUROC 0.93, 25 positives: 100",
    "AP: 100",
    "RMSE: 30",
    "Equal models' Dice: 3",
    "Equal models' IoU: 10",
]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print the table of docs/statistics.md.")
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--trials", type=int, help="default: as in that table")
    options = parser.parse_args()
    rows = []
    for name, run in CELLS.items():
        if any(word in name for word in options.words):
            found = run(options.trials) if options.trials else run()
            figures = f"{found.share:.1%}", f"{found.textbook:.1%}", f"{found.width:.2f}"
            rows.append([name, *("" if "nan" in figure else figure for figure in figures)])
    print_table("Simulation", ["Cell: units", "Ours", "Textbook", "Width"], rows)

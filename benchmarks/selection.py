"""Ranking and regression metrics beside the peers."""

import ignite.metrics as ignite
import torch
import torcheval.metrics as torcheval
import torchmetrics as stock
from ignite.metrics.regression import R2Score as IgniteR2

from benchmarks import inputs
from benchmarks.timing import check_equal, medians, ms, print_table
from deepml import metrics


def whole_pass(make, batches, feed=lambda metric, *batch: metric.update(*batch)):
    def run():
        metric = make()
        for batch in batches:
            feed(metric, *batch)
        return metric.compute()

    return run


def as_pair(metric, *batch):
    metric.update(batch)


def exact_map():
    logits, target = inputs.classification(50_000, 100)
    batches = list(zip(logits.split(500), target.split(500), strict=True))

    def one_hot(metric, preds, labels):
        metric.update((preds.softmax(1), torch.nn.functional.one_hot(labels, 100)))

    precision = stock.classification.MulticlassAveragePrecision
    return {
        "deepml": whole_pass(lambda: metrics.MeanAveragePrecision(100), batches),
        "torchmetrics": whole_pass(lambda: precision(100, validate_args=False), batches),
        "torcheval": whole_pass(
            lambda: torcheval.MulticlassAUPRC(num_classes=100),
            batches,
            lambda metric, preds, labels: metric.update(preds.softmax(1), labels),
        ),
        "ignite": whole_pass(ignite.AveragePrecision, batches, one_hot),
    }


def binary_masks(samples):
    torch.manual_seed(0)
    target = inputs.masks(samples, 2, 512, void=0)
    return inputs.logits_for(target, 1), target[:, None]


def bounded_ap():
    batches, precision = [binary_masks(8)], stock.classification.BinaryAveragePrecision
    return {
        "deepml": whole_pass(
            lambda: metrics.MeanAveragePrecision(bins=16_384, from_logits=True), batches
        ),
        "torchmetrics": whole_pass(lambda: precision(1000, validate_args=False), batches),
        "torcheval": whole_pass(
            lambda: torcheval.BinaryBinnedAUPRC(threshold=1000),
            batches,
            lambda metric, preds, labels: metric.update(preds.sigmoid().ravel(), labels.ravel()),
        ),
    }


def regression(name, ignite_metric):
    torch.manual_seed(0)
    target = torch.randn(16, 1, 512, 512)
    preds = target + torch.randn_like(target) / 2
    flat = [(preds.ravel(), target.ravel())]
    return {
        "deepml": whole_pass(getattr(metrics, name), [(preds, target)]),
        "torchmetrics": whole_pass(getattr(stock, name), flat),
        "torcheval": whole_pass(getattr(torcheval, name), flat),
        "ignite": whole_pass(ignite_metric, flat, as_pair),
    }


# The contenders, the rounds, and how closely the values must agree.
WORK = {
    "Exact mAP, 50,000x100": (exact_map, 5, 1e-5),
    "Bounded AP, 8x1x512x512": (bounded_ap, 3, 1e-3),
    "MSE, 16x1x512x512": (
        lambda: regression("MeanSquaredError", ignite.MeanSquaredError),
        41,
        1e-5,
    ),
    "R², 16x1x512x512": (lambda: regression("R2Score", IgniteR2), 41, 1e-5),
}


def run():
    columns, rows = ["deepml", "torchmetrics", "torcheval", "ignite"], []
    for work, (make, rounds, tolerance) in WORK.items():
        contenders = make()
        check_equal({name: one_pass() for name, one_pass in contenders.items()}, tolerance)
        taken = medians(contenders, rounds)
        rows.append([work, *(ms(taken[name]) if name in taken else "" for name in columns)])
    print_table("Milliseconds for all updates and the compute", ["Work", *columns], rows)

"""One update of a counting metric: our kernels, the peers, and one read of the inputs."""

from collections.abc import Callable
from typing import NamedTuple

import ignite.metrics as ignite
import torch
import torcheval.metrics as torcheval
import torchmetrics.classification as stock

from benchmarks import inputs
from benchmarks.inputs import VOID
from benchmarks.timing import check_equal, kernel, medians, ms, print_table
from deepml import metrics

FAST = {"validate_args": False}
PEERS = "torchmetrics", "torcheval", "ignite"


class Entry(NamedTuple):
    update: Callable
    value: Callable


def plain(metric, preds, target, call="update"):
    update = metric if call == "forward" else metric.update
    return Entry(lambda: update(preds, target), metric.compute)


def mean_iou(matrix):
    matrix = matrix.double()
    return (matrix.diag() / (matrix.sum(0) + matrix.sum(1) - matrix.diag())).nanmean()


def torcheval_iou(labels, target, classes):
    """It has neither an IoU nor a void label, so its user masks and reads the matrix."""
    metric = torcheval.MulticlassConfusionMatrix(classes, device=target.device)

    def update():
        counted = target != VOID
        metric.update(labels()[counted], target[counted])

    return Entry(update, lambda: mean_iou(metric.compute()))


def iou(preds, target, classes):
    def jaccard():
        return stock.MulticlassJaccardIndex(classes, ignore_index=VOID, **FAST).to(target.device)

    peers = {"torchmetrics": plain(jaccard(), preds, target)}
    if not preds.is_floating_point():
        # ignite takes only scores.
        peers["torcheval"] = torcheval_iou(lambda: preds, target, classes)
    else:
        matrix, by_hand = ignite.ConfusionMatrix(classes, device=target.device), jaccard()
        peers |= {
            "torcheval": torcheval_iou(lambda: preds.argmax(1), target, classes),
            "ignite": Entry(
                lambda: matrix.update((preds, target)), lambda: mean_iou(matrix.compute())
            ),
            "by hand": Entry(lambda: by_hand.update(preds.max(1).indices, target), by_hand.compute),
        }
    return lambda: plain(metrics.IoU(classes, ignore_index=VOID), preds, target), peers


def binary_iou(preds, target):
    jaccard = stock.BinaryJaccardIndex(ignore_index=VOID, **FAST).to(target.device)
    matrix = torcheval.BinaryConfusionMatrix(threshold=0.0, device=target.device)
    two_classes = ignite.ConfusionMatrix(2, device=target.device)

    def update_torcheval():
        counted = target != VOID
        matrix.update(preds[:, 0][counted], target[counted])

    def positive_iou(metric):
        cells = metric.compute().double()
        return cells[1, 1] / (cells.sum() - cells[0, 0])

    peers = {
        "torchmetrics": plain(jaccard, preds[:, 0], target),
        "torcheval": Entry(update_torcheval, lambda: positive_iou(matrix)),
        "ignite": Entry(
            lambda: two_classes.update((torch.cat([-preds, preds], 1), target)),
            lambda: positive_iou(two_classes),
        ),
    }
    return lambda: plain(metrics.IoU(ignore_index=VOID), preds, target), peers


def accuracy(preds, target, k=1, call="update"):
    device = target.device
    top = (
        ignite.Accuracy(device=device)
        if k == 1
        else ignite.TopKCategoricalAccuracy(k, device=device)
    )
    micro = stock.MulticlassAccuracy(preds.shape[1], top_k=k, average="micro", **FAST).to(device)
    peers = {"torchmetrics": plain(micro, preds, target, call)}
    if call == "update":
        peers["torcheval"] = plain(torcheval.MulticlassAccuracy(k=k, device=device), preds, target)
        peers["ignite"] = Entry(lambda: top.update((preds, target)), top.compute)

    def ours():
        return plain(metrics.Accuracy() if k == 1 else metrics.TopKAccuracy(k), preds, target, call)

    return ours, peers


def macro_f1(preds, target):
    classes, device = preds.shape[1], target.device
    parts = [kind(average=False, device=device) for kind in (ignite.Precision, ignite.Recall)]
    present = torch.cat([preds.argmax(1), target]).unique()

    def ignite_f1():
        precision, recall = (part.compute() for part in parts)
        return (2 * precision * recall / (precision + recall)).nan_to_num()[present].mean()

    f1 = torcheval.MulticlassF1Score(num_classes=classes, average="macro", device=device)
    peers = {
        "torchmetrics": plain(stock.MulticlassF1Score(classes, **FAST).to(device), preds, target),
        "torcheval": plain(f1, preds, target),
        "ignite": Entry(lambda: [part.update((preds, target)) for part in parts], ignite_f1),
    }
    return lambda: plain(metrics.F1Score(classes), preds, target), peers


def converted(batch, **how):
    return batch[0].to(**how), batch[1]


WORK = {
    "IoU, 8x21x512x512": (lambda: inputs.segmentation(8, 21, 512), iou, 21),
    "IoU, 8x21x513x513": (lambda: inputs.segmentation(8, 21, 513), iou, 21),
    "IoU, 2x150x512x512": (lambda: inputs.segmentation(2, 150, 512), iou, 150),
    "IoU, 4x21x512x512 bfloat16": (
        lambda: converted(inputs.segmentation(4, 21, 512), dtype=torch.bfloat16),
        iou,
        21,
    ),
    "IoU, 4x21x512x512 channels-last": (
        lambda: converted(inputs.segmentation(4, 21, 512), memory_format=torch.channels_last),
        iou,
        21,
    ),
    "Binary IoU, 16x1x512x512": (lambda: inputs.segmentation(16, 1, 512), binary_iou),
    "IoU from labels, 4x1024x1024": (lambda: inputs.label_maps(4, 19, 1024), iou, 19),
    "Accuracy, 256x1000": (lambda: inputs.classification(256, 1000), accuracy),
    "Top-5, 256x1000": (lambda: inputs.classification(256, 1000), accuracy, 5),
    "Macro F1, 256x1000": (lambda: inputs.classification(256, 1000), macro_f1),
    "Accuracy, 64x10": (lambda: inputs.classification(64, 10), accuracy),
    "Accuracy forward, 64x10": (lambda: inputs.classification(64, 10), accuracy, 1, "forward"),
}


def measure(work, kernels):
    make, entries, *options = WORK[work]
    preds, target = make()
    ours, peers = entries(preds, target, *options)
    contenders = peers | {name: ours() for name in kernels}
    values = {}
    for name, entry in contenders.items():
        with kernel(name if name in kernels else ""):
            entry.update()
        values[name] = entry.value()
    check_equal(values)

    updates = {name: entry.update for name, entry in contenders.items()}
    updates["read"] = lambda: (preds.sum(), target.sum())
    return medians(updates, 7, around=lambda name: kernel(name if name in kernels else ""))


def run(only=""):
    kernels = "numba", "portable"
    results = {work: measure(work, kernels) for work in WORK if only in work}
    columns = [*kernels, "read", *PEERS, "by hand"]
    times = [[work, *(ms(t[c]) if c in t else "" for c in columns)] for work, t in results.items()]
    print_table("Milliseconds an update", ["Work", *columns], times)

    ratios = []
    for work, taken in results.items():
        fastest = min(taken[peer] for peer in PEERS if peer in taken)
        speed_ups = [f"{fastest / taken[name]:.1f}" for name in kernels]
        ratios.append([work, *speed_ups, f"{taken[kernels[0]] / taken['read']:.1f}"])
    header = ["Work", *(f"fastest peer / {name}" for name in kernels), f"{kernels[0]} / read"]
    print_table("Ratios", header, ratios)
    return results

"""Logits at a quarter of the mask's size: `Upsampled`, against resizing them first."""

import torch
import torchmetrics.classification as stock
from torch.nn import functional

from benchmarks.timing import check_equal, kernel, medians, ms, print_table
from deepml import metrics

SIDE = 512
KERNELS = "numba", "portable"


def outlines(samples, classes):
    """Masks of a few dozen rounded regions, and logits that have them nearly right."""
    torch.manual_seed(0)
    fields = functional.interpolate(torch.randn(samples, 32, 6, 6), SIDE, mode="bicubic")
    target = torch.randint(max(2, classes), (32,))[fields.max(1).indices]
    small = target.roll((2, 3), (1, 2))[:, None, ::4, ::4]
    logits = torch.randn(samples, classes, SIDE // 4, SIDE // 4)
    if classes == 1:
        return logits + 6 * small - 3, target
    return logits.scatter_add_(1, small, torch.full(small.shape, 6.0)), target


def noise(samples, classes):
    logits, target = outlines(samples, classes)
    return torch.randn_like(logits), target


WORK = {
    "2x19, outlines": (outlines, 2, 19),
    "2x19, noise": (noise, 2, 19),
    "2x150, outlines": (outlines, 2, 150),
    "2x150, noise": (noise, 2, 150),
    "Binary 8x1, outlines": (outlines, 8, 1),
}


def measure(work, rounds=5):
    make, samples, classes = WORK[work]
    logits, target = make(samples, classes)

    def resized():
        return functional.interpolate(logits, SIDE, mode="bilinear")

    if classes == 1:
        theirs = stock.BinaryJaccardIndex(validate_args=False), lambda: resized()[:, 0]
    else:
        theirs = stock.MulticlassJaccardIndex(classes, validate_args=False), resized
    contenders = {"torchmetrics, resized": theirs}
    for name in KERNELS:
        contenders[name] = metrics.IoU(classes), lambda: metrics.Upsampled(logits)
        contenders[f"{name}, resized"] = metrics.IoU(classes), resized

    def updating(metric, preds):
        return lambda: metric.update(preds(), target)

    def its_kernel(name):
        return kernel(next((each for each in KERNELS if name.startswith(each)), ""))

    taken = medians(
        {name: updating(*pair) for name, pair in contenders.items()}, rounds, its_kernel
    )
    check_equal({name: metric.compute() for name, (metric, _) in contenders.items()})
    return taken


def run(only=""):
    columns = ["numba", "numba, resized", "portable", "portable, resized", "torchmetrics, resized"]
    table = []
    for work in (work for work in WORK if only in work):
        taken = measure(work)
        speed_up = taken["torchmetrics, resized"] / taken["numba"]
        table.append([work, *(ms(taken[name]) for name in columns), f"{speed_up:.0f}"])
    header = ["Logits of 128x128, masks of 512x512", *columns, "torchmetrics / numba"]
    print_table("Milliseconds an update of IoU", header, table)

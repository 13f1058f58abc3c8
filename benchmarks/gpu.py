"""The GPU's table: the fused kernels beside their targets, the peers, and one read of the inputs.

Under TRITON_INTERPRET=1 it runs on tiny CPU tensors, which only shows that it works.
"""

import contextlib
import itertools
import os
import time
from functools import partial
from unittest import mock

import torch
import torchmetrics.classification as stock
from torch import nn
from torch.nn import functional
from torchmetrics import MetricCollection
from torchmetrics.text import Perplexity

from benchmarks import counting, inputs
from benchmarks.counting import FAST, Entry, mean_iou, plain
from benchmarks.inputs import VOID
from benchmarks.timing import check_equal, kernel, medians, print_table
from deepml import Trainer, metrics
from deepml._kernels import fused
from deepml._kernels.fused import tiles

IS_TRIAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_TRIAL else "cuda"
ROUNDS = 1 if IS_TRIAL else 5


def masks(samples, classes, side, dtype=torch.float32, noise=False, last=False):
    samples, side = (1, 32) if IS_TRIAL else (samples, side)
    logits, target = inputs.segmentation(samples, classes, side)
    if noise:
        logits, target = torch.randn_like(logits), torch.randint_like(target, max(2, classes))
    elif classes > 1:  # A good model is right on about nine pixels in ten.
        logits.scatter_add_(1, target.clamp(max=classes - 1)[:, None], logits[:, :1] * 0 + 1)
    layout = torch.channels_last if last else torch.contiguous_format
    return logits.to(dtype, memory_format=layout), target


def rows(samples, classes, dtype=torch.float32, noise=False):
    samples, classes = (8, min(classes, 1100)) if IS_TRIAL else (samples, classes)
    target, logits = torch.randint(classes, (samples,)), torch.randn(samples, classes, dtype=dtype)
    logits[torch.arange(samples), target] += 0 if noise else 5
    return logits, target


def tokens():
    logits, target = rows(4096, 128_256, torch.bfloat16)
    return logits.unflatten(0, (4, -1)).transpose(1, 2), target.view(4, -1)


def with_bincount(labels, target, classes, value):
    matrix = torch.zeros(classes, classes, dtype=torch.int64, device=target.device)

    def update():
        cells = (target * classes + labels()).masked_fill_(target == VOID, classes**2)
        matrix.add_(cells.flatten().bincount(minlength=classes**2 + 1)[:-1].view_as(matrix))

    return Entry(update, lambda: value(matrix))


def iou(preds, target):
    classes = preds.shape[1]
    if classes == 1:
        ours, peers = counting.binary_iou(preds, target)
        by_hand = lambda: preds[:, 0] > 0, target, 2, lambda m: m[1, 1] / (m.sum() - m[0, 0])
    else:
        ours, peers = counting.iou(preds, target, classes)
        by_hand = lambda: preds.argmax(1), target, classes, mean_iou
    peers.pop("by hand", None)
    return ours, peers | {"bincount": with_bincount(*by_hand)}


def iou_of_labels(preds, target):
    ours, peers = counting.iou(preds, target, 19)
    return ours, peers | {"bincount": with_bincount(lambda: preds, target, 19, mean_iou)}


def upsampled(preds, target):
    classes = preds.shape[1]

    def labels():
        return functional.interpolate(preds.float(), target.shape[1:], mode="bilinear").argmax(1)

    def ours():
        return plain(metrics.IoU(classes, ignore_index=VOID), metrics.Upsampled(preds), target)

    return ours, {"bincount": with_bincount(labels, target, classes, mean_iou)}


def three_metrics(classes):
    members = {"iou": metrics.IoU(classes, ignore_index=VOID)}
    members["dice"] = metrics.DiceCoefficient(classes, ignore_index=VOID)
    return metrics.MetricSet(members | {"acc": metrics.PixelAccuracy(ignore_index=VOID)})


def a_set(preds, target, call="update"):
    def of_iou(together):
        return plain(together, preds, target, call)._replace(
            value=lambda: together.compute()["iou"]
        )

    options = {"num_classes": preds.shape[1], "ignore_index": VOID, **FAST}
    theirs = {
        "iou": stock.MulticlassJaccardIndex(**options),
        "dice": stock.MulticlassF1Score(**options),
        "acc": stock.MulticlassAccuracy(average="micro", **options),
    }
    peers = {"torchmetrics": of_iou(MetricCollection(theirs).to(target.device))}
    return lambda: of_iou(three_metrics(preds.shape[1])), peers


def token_accuracy(preds, target):
    _, peers = counting.accuracy(preds.transpose(1, 2).flatten(0, 1), target.flatten())
    return lambda: plain(metrics.Accuracy(), preds, target), peers


def perplexity(preds, target):
    """The peer gets float32, as it would lose most digits in bfloat16. The values are logs."""
    theirs, ours = Perplexity().to(target.device), metrics.Perplexity(preds.shape[1])
    peer = Entry(
        lambda: theirs.update(preds.transpose(1, 2).float(), target), lambda: theirs.compute().log()
    )
    own = plain(ours, preds, target)._replace(value=lambda: ours.compute().log())
    return lambda: own, {"torchmetrics": peer}


def calibration(preds, target):
    theirs = stock.MulticlassCalibrationError(preds.shape[1], **FAST).to(target.device)
    peer = Entry(lambda: (theirs.reset(), theirs.update(preds, target)), theirs.compute)
    ours = metrics.CalibrationError(preds.shape[1])
    return lambda: plain(ours, preds, target), {"torchmetrics": peer}


def quartered(logits, target):
    return logits[..., ::4, ::4].contiguous(), target


# Upper bounds, but for "speed-up".
LARGE = {"reads": 1.25, "scratch MB": 1}
SMALL = {"launches": 1, "host µs": 15, "speed-up": 5}
TOKENS = {"reads": 1.3, "scratch MB": 1}

LAYOUTS = {
    "8x19x1024x1024": (partial(masks, 8, 19, 1024), iou),
    "8x21x513x513": (partial(masks, 8, 21, 513), iou),
    "8x19x1024x1024 bfloat16": (partial(masks, 8, 19, 1024, torch.bfloat16), iou),
    "8x19x1024x1024 channels-last": (partial(masks, 8, 19, 1024, last=True), iou),
    "4x150x512x512": (partial(masks, 4, 150, 512), iou),
    "4x150x512x512 channels-last": (partial(masks, 4, 150, 512, last=True), iou),
    "binary 32x1x1024x1024": (partial(masks, 32, 1, 1024), iou),
    "macro F1 of 32,768x1000": (partial(rows, 32_768, 1000), counting.macro_f1),
}
WORK = {
    **{
        f"{name}, {'noise' if noise else 'a good model'}": (partial(make, noise=noise), work, LARGE)
        for (name, (make, work)), noise in itertools.product(LAYOUTS.items(), (False, True))
    },
    "labels 16x1024x1024": (
        partial(inputs.label_maps, *((1, 19, 32) if IS_TRIAL else (16, 19, 1024))),
        iou_of_labels,
        LARGE,
    ),
    "top-5 of 32,768x1000": (partial(rows, 32_768, 1000), partial(counting.accuracy, k=5), LARGE),
    "calibration of 32,768x1000": (partial(rows, 32_768, 1000), calibration, LARGE),
    "upsampled 8x150x128x128": (lambda: quartered(*masks(8, 150, 512)), upsampled, {}),
    "accuracy of 64x10": (partial(rows, 64, 10), counting.accuracy, SMALL),
    "macro F1 of 256x1000": (partial(rows, 256, 1000), counting.macro_f1, SMALL),
    "IoU of 2x21x64x64": (partial(masks, 2, 21, 64), iou, SMALL),
    "a set of three, 8x19x1024x1024": (partial(masks, 8, 19, 1024), a_set, LARGE | {"launches": 3}),
    "its forward": (partial(masks, 8, 19, 1024), partial(a_set, call="forward"), {}),
    "token accuracy, 4,096x128,256": (tokens, token_accuracy, TOKENS),
    "perplexity, 4,096x128,256": (tokens, perplexity, TOKENS),
}


def one_read(batch):
    """Sums the memory as int64, which no dtype or layout slows down."""
    words = [part.new_empty(0, dtype=torch.int64).set_(part.untyped_storage()) for part in batch]
    return lambda: [part.sum() for part in words]


def costs(update):
    """Of one call: the host's time, and what it allocates and launches."""
    if IS_TRIAL:
        return {"host µs": 0, "scratch MB": 0, "launches": 0}
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    for _ in range(20):  # Too few to fill the queue, so the host never waits.
        update()
    host, scratch = (time.perf_counter() - start) / 20, torch.cuda.max_memory_allocated() - before
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        update()
        torch.cuda.synchronize()
    launches = sum(event.device_type.name == "CUDA" for event in profile.events())
    return {"host µs": host * 1e6, "scratch MB": scratch / 1e6, "launches": launches}


def prepared(name):
    make, work, _ = WORK[name]
    with torch.device(DEVICE):
        batch = make()
    return batch, *work(*batch)


def measure(name):
    batch, ours, peers = prepared(name)
    contenders = {"ours": ours()} | peers
    for entry in contenders.values():
        entry.update()
    check_equal({who: entry.value() for who, entry in contenders.items()}, 2e-4)
    updates = {who: entry.update for who, entry in contenders.items()}
    taken = medians(updates | {"read": one_read(batch)}, ROUNDS)
    fastest = min(peers, key=taken.get)
    figures = {
        "µs": taken["ours"] * 1e6,
        "reads": taken["ours"] / taken["read"],
        **costs(updates["ours"]),
        "speed-up": taken[fastest] / taken["ours"],
    }
    missed = [
        f"{key} of {bound}"
        for key, bound in WORK[name][2].items()
        if (figures[key] < bound if key == "speed-up" else figures[key] > bound)
    ]
    cells = {key: f"{figure:,.2f}".removesuffix(".00") for key, figure in figures.items()}
    return {"Work": name, **cells, "over": fastest, "misses": ", ".join(missed)}


def trainer_step():
    """The microseconds that the Trainer and a set of three add to a step of a small model."""
    steps = 2 if IS_TRIAL else 300
    with torch.device(DEVICE):
        batches = [(torch.randn(2, 3, 32, 32), inputs.masks(2, 19, 32))] * steps
        model, criterion = nn.Conv2d(3, 19, 1), nn.CrossEntropyLoss(ignore_index=VOID)
    optimizer, together = torch.optim.SGD(model.parameters(), 0.01), three_metrics(19)

    def bare():
        for images, target in batches:
            optimizer.zero_grad()
            criterion(model(images), target).backward()
            optimizer.step()

    trainer = Trainer(model, optimizer, criterion, device=DEVICE, progress=False)
    taken = medians({"bare": bare, "ours": lambda: trainer.fit(batches, metrics=together)}, ROUNDS)
    return (taken["ours"] - taken["bare"]) / steps * 1e6


SWEEP = {
    "TILE_SCORES": [512, 2048],
    "UNROLL": [2, 8],
    "PROGRAMS_A_MULTIPROCESSOR": [8, 16, 64],
}


def sweep(name):
    """Reads, with each constant of the tiles changed in turn."""
    batch, ours, _ = prepared(name)
    cells = []
    for change in [{}, *({key: value} for key, values in SWEEP.items() for value in values)]:
        fused._launchers.clear()  # noqa: SLF001
        with mock.patch.multiple(tiles, **change) if change else contextlib.nullcontext():
            taken = medians({"ours": ours().update, "read": one_read(batch)}, ROUNDS)
        cells.append(f"{taken['ours'] / taken['read']:.2f}")
    return [name, *cells]


def run(sweeps=None):
    """`sweeps` picks the rows whose names hold that text, and times them with other tiles."""
    with kernel("triton"):
        if sweeps is not None:
            changes = [f"{key}={value}" for key, values in SWEEP.items() for value in values]
            found = (sweep(name) for name in WORK if sweeps in name)
            return print_table("Reads, by the tiles", ["Work", "as they are", *changes], found)
        table = list(map(measure, WORK))
        print_table("One update", list(table[0]), [list(row.values()) for row in table])
        print(f"\nThe Trainer with that set adds {trainer_step():.0f} µs a step. The target is 60.")

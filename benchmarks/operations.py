"""What a call asks of an accelerator, counted on tensors that have no values.

Each operation is a launch, and each byte that it touches takes time. Neither count is a timing.
"""

import weakref
from typing import NamedTuple

import torch
import torchmetrics as stock
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.timing import print_table
from deepml import metrics

FAST = {"validate_args": False}


class Cost(NamedTuple):
    operations: int
    traffic: float  # The bytes of all their arguments and results, over those of the inputs.


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.bytes = [], 0
        self.largest = self.alive = self.peak = 0  # The bytes of new tensors.

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.names.append(function.name())
            self.bytes += size_of(args, kwargs, result)
            for part in tree_leaves(result):
                if torch.is_tensor(part) and not any(part is given for given in args):
                    self._change(part.nbytes)
                    weakref.finalize(part.untyped_storage(), self._change, -part.nbytes)
        return result

    def _change(self, size):
        self.alive += size
        self.largest, self.peak = max(self.largest, size), max(self.peak, self.alive)


def size_of(*parts):
    return sum(part.nbytes for part in tree_leaves(parts) if torch.is_tensor(part))


def counted(metric, call, batch):
    """A call after the first, which also fills caches."""
    method = getattr(metric.to(batch[1].device), call)
    method(*batch)
    with Counter() as counter:
        method(*batch)
    return counter


def cost(metric, call, batch):
    counter = counted(metric, call, batch)
    return Cost(len(counter.names), counter.bytes / size_of(batch))


def masks(device):
    return scores_and_labels((2, 21, 512, 512), (2, 512, 512), device)


def binary_masks(device):
    return scores_and_labels((8, 512, 512), (8, 512, 512), device)


def rows(device):
    return scores_and_labels((256, 1000), (256,), device)


def values(device):
    return torch.randn(2, 8, 512, 512, device=device).unbind()


def scores_and_labels(scores, labels, device):
    return torch.randn(scores, device=device), torch.randint(2, labels, device=device)


def our_iou():
    return metrics.IoU(21, ignore_index=255)


def their_iou():
    return stock.JaccardIndex("multiclass", num_classes=21, ignore_index=255, **FAST)


# The method, the batch, our metric and torchmetrics'.
CALLS = {
    "IoU, 21 classes": ("update", masks, our_iou, their_iou),
    "Binary IoU": (
        "update",
        binary_masks,
        metrics.IoU,
        lambda: stock.JaccardIndex("binary", **FAST),
    ),
    "Accuracy, 256x1000": (
        "update",
        rows,
        metrics.Accuracy,
        lambda: stock.Accuracy("multiclass", num_classes=1000, **FAST),
    ),
    "Macro F1, 256x1000": (
        "update",
        rows,
        lambda: metrics.F1Score(1000),
        lambda: stock.F1Score("multiclass", num_classes=1000, average="macro", **FAST),
    ),
    "MSE": ("update", values, metrics.MeanSquaredError, stock.MeanSquaredError),
    "IoU forward, 21 classes": ("forward", masks, our_iou, their_iou),
}


def our_cost(name):
    call, batch, ours, _ = CALLS[name]
    return cost(ours(), call, batch("meta"))


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


VOLUME = blank(1, 400, 512, 512, dtype=torch.uint8)
TOKENS = blank(7_500, 50_000), blank(7_500, dtype=torch.int64)
LARGE = {
    "IoU, 8x19x128x256 upsampled to 512x1024": (
        lambda: metrics.IoU(19, ignore_index=255),
        (metrics.Upsampled(blank(8, 19, 128, 256)), blank(8, 512, 1024, dtype=torch.int64)),
    ),
    "Binary IoU, 8x1x128x128 upsampled to 512x512": (
        metrics.IoU,
        (metrics.Upsampled(blank(8, 1, 128, 128)), blank(8, 512, 512, dtype=torch.int64)),
    ),
    "Dice of 14 classes, 400x512x512 uint8": (lambda: metrics.DiceCoefficient(14), (VOLUME,) * 2),
    "Binary Dice, 400x512x512 uint8": (metrics.DiceCoefficient, (VOLUME,) * 2),
    "Top-5, 1.5 GB of logits": (metrics.TopKAccuracy, TOKENS),
}


def large_update(name):
    make, batch = LARGE[name]
    return counted(make(), "update", batch)


def run():
    table = []
    for name, (call, batch, _, theirs) in CALLS.items():
        # torchmetrics reads values back for most of these, so it needs real tensors.
        costs = our_cost(name), cost(theirs(), call, batch("cpu"))
        table.append([name, *(text for ops, moved in costs for text in (f"{ops}", f"{moved:.1f}"))])
    header = ["Call", "Operations", "Traffic", "torchmetrics: operations", "traffic"]
    print_table("What a call asks of an accelerator", header, table)
    table = [
        [name, f"{len(work.names)}", f"{work.largest / 1e6:.0f}", f"{work.peak / 1e6:.0f}"]
        for name, work in zip(LARGE, map(large_update, LARGE), strict=True)
    ]
    header = ["Update", "Operations", "Largest new tensor, MB", "All at once, MB"]
    print_table("Large batches on an accelerator", header, table)

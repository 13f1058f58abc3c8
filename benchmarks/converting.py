"""A collection of torchmetrics' Jaccard, F1 and accuracy, before and after `deepml.convert`."""

import functools

import torch
from torchmetrics import Accuracy, F1Score, JaccardIndex, MetricCollection

import deepml
from benchmarks import inputs
from benchmarks.timing import kernel, medians, ms, print_table


def collection(classes, **options):
    options |= {"task": "multiclass", "num_classes": classes, "ignore_index": inputs.VOID}
    return MetricCollection(
        [JaccardIndex(**options), F1Score(average="macro", **options), Accuracy(**options)]
    )


def row(title, batch, call, rounds):
    classes = batch[0].shape[1]
    contenders = {
        "stock": collection(classes),
        "unchecked": collection(classes, validate_args=False),
        "numba": deepml.convert(collection(classes), strict=True),
        "portable": deepml.convert(collection(classes), strict=True),
    }
    calls = {
        name: functools.partial(getattr(each, call), *batch) for name, each in contenders.items()
    }
    times = medians(calls, rounds, lambda name: kernel(name if name == "numba" else "portable"))
    for each in contenders.values():
        torch.testing.assert_close(each.compute(), contenders["stock"].compute())
    gains = (f"{times['stock'] / times[name]:.1f}x" for name in ("numba", "portable"))
    return [f"{title}, `{call}`", *map(ms, times.values()), *gains]


def run():
    batches = {
        "8x21x512x512": (inputs.segmentation(8, 21, 512), 3),
        "64x10": (inputs.classification(64, 10), 15),
    }
    rows = [
        row(title, batch, call, rounds)
        for title, (batch, rounds) in batches.items()
        for call in ("update", "forward")
    ]
    header = ["Batch", "Stock", "`validate_args=False`", "Converted, numba", "Portable"]
    print_table(
        "A converted collection, ms a call", [*header, "Gain, numba", "Gain, portable"], rows
    )

"""A loader's predictions from all processes, in the order of its data set."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from deepml.training.forward import Forward, to_device
from deepml.training.progress import Bar
from deepml.training.sharding import Shards, Share


def predictions(shards: Shards, forward: Forward, title: str | None) -> Tensor | list[Any]:
    if shards.is_shared_stream:
        raise ValueError(
            "A stream's order across several processes is unknown, so predict cannot keep it. Use "
            "a map-style data set, or one process."
        )
    (batches, total), own = shards.one_pass(0), []
    with forward.evaluating(), contextlib.closing(Bar(title, total, dict)) as bar:
        for done, (batch, share, drawn, _) in enumerate(batches, 1):
            preds = forward.preds(batch, drawn, share.listed if share else None)
            places = _places(share, len(preds)) or [done] * len(preds)
            real = share.real if share and share.real < len(share.indices) else None
            # A compiled model may write its next output into the same memory.
            preds = preds[:real].clone() if isinstance(preds, Tensor) else preds[:real]
            own.append((to_device(preds, torch.device("cpu"), widen=True), places[:real]))
            bar.advance()
    parts = [part for parts in shards.processes.gather_large(own) for part in parts if part[1]]
    if not parts:
        raise shards.empty()
    places = [place for _, each in parts for place in each]
    return _joined(
        [preds for preds, _ in parts], sorted(range(len(places)), key=places.__getitem__)
    )


def _places(share: Share | None, rows: int) -> list[int] | None:
    """Return what the rows are sorted by, or None if only the batches have an order."""
    if not share or not all(hasattr(index, "__index__") for index in share.indices):
        return None
    indices = list(map(int, share.indices))
    is_a_run = indices == list(range(indices[0], indices[0] + share.real))
    if share.reordered or not (rows == len(indices) or is_a_run):
        raise ValueError(
            "A custom collate_fn or predict reorders, drops or adds samples, so the predictions "
            "cannot be put into the data set's order. Keep one row a sample, in the batch's order."
        )
    return indices if rows == len(indices) else indices[:1] * rows


def _joined(batches: list[Any], order: list[int]) -> Tensor | list[Any]:
    if all(isinstance(each, Tensor) for each in batches) and _alike([b[0] for b in batches]):
        return torch.cat(batches)[order]
    samples = [sample for each in batches for sample in each]
    samples = [samples[at] for at in order]
    return torch.stack(samples) if _alike(samples) else samples


def _alike(samples: list[Any]) -> bool:
    return all(isinstance(each, Tensor) and each.shape == samples[0].shape for each in samples)

"""Adding entries to the cells of a table."""

import torch
from torch import Tensor

from deepml._batch.devices import on_host

_SHORT_SUM = 64


def histogram(cells: Tensor, size: int) -> Tensor:
    """Count how often each of 0 .. size - 1 occurs."""
    cells = cells.flatten()
    if on_host(cells):
        return torch.bincount(cells, minlength=size)
    # `bincount` would wait for the largest cell.
    totals = torch.zeros(size, dtype=torch.int64, device=cells.device)
    return totals.scatter_add_(0, cells.long(), totals.new_ones(()).expand_as(cells))


def add_to_cells(totals: Tensor, cells: Tensor, amounts: Tensor | None = None) -> None:
    """Add 1, or its amount, for each of (M, K) cells. The cost follows them, and not the table."""
    if amounts is None and cells.numel() >= len(totals):
        totals += histogram(cells, len(totals))
        return
    cells = cells.long()
    amounts = (totals.new_ones(()) if amounts is None else amounts).expand_as(cells).flatten()
    if totals.dtype != torch.float32:
        totals.scatter_add_(0, cells.flatten(), amounts)
        return
    # A long sum in float32 rounds away what it adds, so the rows are dealt to several tables.
    tables = max(1, min(len(cells) // _SHORT_SUM, cells.numel() // len(totals)))
    table = torch.arange(len(cells), device=cells.device)[:, None] % tables
    parts = totals.new_zeros(len(totals), tables)
    parts.view(-1).scatter_add_(0, (cells * tables + table).flatten(), amounts)
    totals += parts.sum(1)

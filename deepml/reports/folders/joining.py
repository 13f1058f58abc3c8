"""Joins the reports on single classes, since a hundred masks of one CT do not fit in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deepml._batch.tally import FLAGS
from deepml.reports.segmentation import SegmentationReport


def fill(whole: SegmentationReport, parts: Sequence[SegmentationReport]) -> None:
    """Each part is binary, has the same samples, and becomes a channel of the empty whole."""
    tallies, names, counts, *terms = zip(
        *(part.metric_state.values() for part in parts), strict=True
    )
    flags, cells = tallies[0][:FLAGS], [tally[FLAGS:] for tally in tallies]
    state = [
        torch.cat([flags, _as_channels(cells)]),
        names[0],
        [_as_channels([torch.cat(rows) for rows in counts])],
        *([torch.cat([torch.cat(rows) for rows in each], -1)] for each in terms),
    ]
    whole.merge_state(dict(zip(whole.metric_state, state, strict=True)))


def _as_channels(cells: list[Tensor]) -> Tensor:
    """In a binary form, the channel comes after the two readings."""
    return torch.cat([each.unflatten(-1, (2, -1)) for each in cells], -1).flatten(-2)

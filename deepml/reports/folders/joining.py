"""Joins reports on the same samples into one that a single `update` could not feed."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deepml._batch.tally import FLAGS
from deepml.reports.classification import ClassificationReport
from deepml.reports.segmentation import SegmentationReport


def fill(whole: SegmentationReport, parts: Sequence[SegmentationReport]) -> None:
    """Each part is binary, and becomes a channel: a hundred masks of a CT do not fit in memory."""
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


def fill_with_scaled_volumes(
    whole: SegmentationReport, source: SegmentationReport, scales: Sequence[float]
) -> None:
    """All metrics of a report get one spacing, but distances are in mm and volumes in mL."""
    state: Any = source.metric_state
    name = next(name for name in state if name.startswith("volume_error"))
    terms = torch.cat(state[name])
    terms[:, :, 0] *= torch.tensor(scales, dtype=terms.dtype, device="cpu")[:, None, None]
    whole.merge_state(state | {name: [terms]})


def fill_from_labels_and_scores(
    whole: ClassificationReport, by_labels: ClassificationReport, by_scores: ClassificationReport
) -> None:
    """The labels decide what is predicted, and the scores how the samples rank."""
    labelled: Any = by_labels.metric_state
    scored: Any = by_scores.metric_state
    # A confidence is that of the class which the scores predict.
    agree = (labelled["classes"][0] == scored["classes"][0])[..., 1:]
    confidences = scored["confidences"][0].where(agree, math.nan)
    whole.merge_state(scored | labelled | {"confidences": [confidences]})

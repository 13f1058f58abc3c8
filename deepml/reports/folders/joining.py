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
    """Fill a report from one binary report a channel, for masks too many to load at once."""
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
    """Join binary cells, so that the layout is (interpretation, channel, ...)."""
    return torch.cat([each.unflatten(-1, (2, -1)) for each in cells], -1).flatten(-2)


def fill_with_scaled_volumes(
    whole: SegmentationReport, source: SegmentationReport, scales: Sequence[float]
) -> None:
    """Fill a report from another, with volumes rescaled: distances are in mm, volumes in mL."""
    state: Any = source.metric_state
    name = next(name for name in state if name.startswith("volume_error"))
    terms = torch.cat(state[name])
    terms[:, :, 0] *= torch.tensor(scales, dtype=terms.dtype, device="cpu")[:, None, None]
    whole.merge_state(state | {name: [terms]})


def fill_from_labels_and_scores(
    whole: ClassificationReport, by_labels: ClassificationReport, by_scores: ClassificationReport
) -> None:
    """Fill a report with the predictions of `by_labels` and the ranking of `by_scores`."""
    labelled: Any = by_labels.metric_state
    scored: Any = by_scores.metric_state
    # A confidence is that of the class which the scores predict.
    agree = (labelled["classes"][0] == scored["classes"][0])[..., 1:]
    confidences = scored["confidences"][0].where(agree, math.nan)
    whole.merge_state(scored | labelled | {"confidences": [confidences]})

"""What is known about the samples of a batch, beyond their values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class SampleInfo(NamedTuple):
    """What is known about the samples of a batch, beyond their values."""

    ids: Any = None
    groups: Any = None
    positions: list[int] | None = None


def count_samples(preds: Any, target: Any) -> int:
    """The length of whichever is an array, or else of what is inside the dicts and lists."""
    parts = [target, preds]
    for part in parts:
        if getattr(part, "ndim", 0):
            return len(part)
        if isinstance(part, Mapping):
            parts += part.values()
        elif isinstance(part, list | tuple):
            lengths = {len(item) if getattr(item, "ndim", 0) else None for item in part}
            # Tensors of one length are several outputs. Anything else is one item a sample.
            parts.append(
                part[0] if len(lengths) == 1 and None not in lengths else np.empty(len(part))
            )
    return 1

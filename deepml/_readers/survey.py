"""Where no option names the classes, they are the labels that occur. That takes one more pass."""

from pathlib import Path

from deepml._readers import files, labels
from deepml._readers.ahead import ahead
from deepml._readers.decoding import WHITES, label_sets, soft_greys
from deepml._readers.labels import Labels, LabelValues
from deepml._readers.masks import MOST_LABELS, blaming
from deepml._readers.pairing import Pair
from deepml._warnings import warn

# More labels than this beside a binary truth are the greys of a probability map.
_MOST_STRAY_LABELS = 8


def occurring(pairs: list[Pair], void: LabelValues, workers: int) -> Labels:
    paths = [path for pair in pairs for path in (pair.truth, pair.pred) if path]
    readings = list(ahead(_label_sets, paths, workers, "Finding the labels", "file"))
    # A grey palette may hold the labels or only show them. The other files tell which.
    certain = frozenset(void).union(*(first for first, *others in readings if not others))
    held = {
        path: next((found for found in sets if found <= certain), sets[0]) - set(void)
        for path, sets in zip(paths, readings, strict=True)
    }
    values = set().union(*held.values())
    if values <= {0, *WHITES} and all(len(found - {0}) < 2 for found in held.values()):
        return labels.numbered([1])

    fullest = max(held, key=lambda path: len(held[path]))
    true_values = set().union(*(held[pair.truth] for pair in pairs))
    if len(true_values - {0}) < 2 and len(held[fullest]) > _MOST_STRAY_LABELS:
        raise ValueError(f"{fullest} {soft_greys(sorted(held[fullest]))}")
    if len(values) > MOST_LABELS:
        raise ValueError(
            f"The files hold {len(values):,} different values, and the limit is {MOST_LABELS:,}. "
            f"Check that they are masks, starting with {fullest}."
        )
    if 255 in values and len(values) > 2:
        warn(
            f"255 is scored as one of {len(values)} classes. If it marks void, pass --ignore 255. "
            "If it is the white of smoothed masks, apply a threshold to them."
        )
    return labels.numbered(values)


def _label_sets(path: Path) -> list[frozenset[int]]:
    mask = files.read(path)
    with blaming(path):
        return label_sets(mask)

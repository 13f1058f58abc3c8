"""What shows only over several files, and warnings that are given once for all of them."""

import collections
from collections.abc import Mapping
from pathlib import Path

from deepml._readers.loading import Loaded
from deepml._readers.masks import COLOUR, Array
from deepml._warnings import warn


class Doubts:
    """Warns, once each, of what was read one way but may have been meant another."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self._first_palettes: dict[str, tuple[Path, Array]] = {}
        self._first_values = {name: ("--labels", value) for name, value in values.items()}
        self._told: set[str] = set()

    def look(self, loaded: Loaded) -> None:
        for kind, doubt in loaded.doubts.items():
            self._warn_once(kind, doubt)
        for path, segments in loaded.segments.items():
            self._compare_segments(path, segments)
        for side, (path, colours) in loaded.palettes.items():
            first = self._first_palettes.setdefault(side, (path, colours))
            self._compare_palettes(*first, path, colours)
        if len(loaded.palettes) == 2:
            # Each side may have colours of its own. But Pillow's GIFs drop the unused ones.
            truth, pred = loaded.palettes["truth"], loaded.palettes["pred"]
            fewer, more = sorted(({COLOUR, *truth[1]}, {COLOUR, *pred[1]}), key=len)
            if fewer <= more:
                self._compare_palettes(*truth, *pred)

    def _warn_once(self, kind: str, doubt: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            warn(doubt)

    def _compare_segments(self, path: Path, segments: Mapping[int, str]) -> None:
        uses = collections.Counter(segments.values())
        for value, name in segments.items():
            source, first = self._first_values.setdefault(name.casefold(), (str(path), value))
            if first != value and uses[name] == 1:
                raise ValueError(
                    f"{path} gives the segment {name!r} the value {value}, but {source} gives it "
                    f"{first}. To read the segments by name, list them all in a file for --labels."
                )

    def _compare_palettes(self, a: Path, a_colours: Array, b: Path, b_colours: Array) -> None:
        if "palettes" not in self._told and _has_moved(a_colours, b_colours):
            self._warn_once(
                "palettes",
                f"{a} and {b} keep one colour at different places in their palettes, and the "
                "places are read as the labels. If the colours are the classes, give them in a "
                'file for --labels, as in "road": "#804080".',
            )


def _has_moved(first: Array, second: Array) -> bool:
    """Black also pads a palette, so it does not count."""
    shared = (set(first.tolist()) & set(second.tolist())) - {COLOUR}
    return bool(shared - set(first[first == second].tolist()))

"""A bar with running values while a phase lasts, and one line for each finished epoch."""

import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Mapping
from typing import Any, TextIO

from tqdm import tqdm

_SECONDS_BETWEEN_DRAWS = 0.2
_SECONDS_BETWEEN_LOG_LINES = 60.0
_MAX_SCORES_SHOWN = 12


def _in_notebook() -> bool:
    return "ipykernel" in sys.modules


def _stream() -> TextIO:
    # A notebook shows stderr in red.
    return sys.stdout if _in_notebook() else sys.stderr


def _shown(scores: Mapping[str, Any]) -> str:
    """Format the scores. Of many, the parts of vectors and dicts are left out."""
    few = len(scores) <= _MAX_SCORES_SHOWN
    kept = {key: float(score) for key, score in scores.items() if few or "/" not in key}
    return " ".join(f"{key}={score:#.4g}" for key, score in kept.items())


def say(title: str, scores: Mapping[str, Any]) -> None:
    line = f"{title}  {_shown(scores)}".rstrip()
    if _stream().isatty():  # A terminal would break the line inside a number.
        width = shutil.get_terminal_size().columns
        line = textwrap.fill(line, width, subsequent_indent="  ", break_on_hyphens=False)
    print(line, file=_stream(), flush=True)


class Bar:
    """Shows progress if it has a title. A log file gets a whole line now and then."""

    def __init__(
        self, title: str | None, steps: int | None, running: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._title, self._steps, self._running = title, steps, running
        self._done = 0
        self._bar = None
        self._pause = _SECONDS_BETWEEN_LOG_LINES
        self._next_draw = time.monotonic() + self._pause
        if title and (_in_notebook() or _stream().isatty()):
            counter = "|{bar:10}| {n}/{total} {remaining}" if steps else "{n} {elapsed}"
            self._bar = tqdm(
                desc=title,
                total=steps,
                file=_stream(),
                leave=False,
                dynamic_ncols=not _in_notebook(),
                bar_format="{desc} " + counter + "{postfix}",
            )
            self._pause, self._next_draw = _SECONDS_BETWEEN_DRAWS, 0.0

    def advance(self) -> bool:
        """Count a batch, and tell whether the running values were read."""
        self._done += 1
        # Computing the values makes a GPU wait, so it is done only when they will be seen.
        if not self._title or time.monotonic() < self._next_draw:
            return False
        if self._bar is None:
            say(f"{self._title} {self._done}/{self._steps or '?'}", self._running())
        else:
            self._bar.n = self._done
            self._bar.set_postfix_str(_shown(self._running()))
        self._next_draw = time.monotonic() + self._pause
        return True

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

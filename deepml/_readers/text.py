"""Opens text files, and shortens lists for messages."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

MOST_BYTES = 2 * 10**9


@contextlib.contextmanager
def opened(path: Path, kind: str) -> Iterator[TextIO]:
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise ValueError(
                f"{path} has {size:,} bytes, and the limit is {MOST_BYTES:,}. Leave out what is "
                "not scored, or feed a report from Python."
            )
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as {kind} in UTF-8.") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None


def few_listed(items: Sequence[str], most: int) -> str:
    return ", ".join([*items[:most], "..."] if len(items) > most else items)


def few_quoted(items: Iterable[object], most: int = 5) -> str:
    return few_listed(list(map(repr, items)), most)

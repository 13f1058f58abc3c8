"""Reads ahead on a few threads. The decoders release the GIL."""

import collections
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")


def ahead(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int, title: str, unit: str
) -> Iterator[Result]:
    """In order, and with a bar on a terminal. At most `workers` + 1 results wait in memory."""
    pool = ThreadPoolExecutor(workers, thread_name_prefix="deepml-reader")
    try:
        waiting = collections.deque(pool.submit(work, item) for item in items[: workers + 1])
        with tqdm(total=len(items), desc=title, unit=unit, leave=False, disable=None) as bar:
            for place in range(workers + 1, len(items) + workers + 1):
                result = waiting.popleft().result()
                waiting.extend(pool.submit(work, item) for item in items[place : place + 1])
                yield result
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)

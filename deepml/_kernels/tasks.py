"""Independent calls, spread over torch's threads."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from deepml._kernels import threads

Result = TypeVar("Result")


def each(
    function: Callable[..., Result], tasks: Sequence[Sequence[Any]], costs: Sequence[float]
) -> list[Result]:
    """`[function(*task) for task in tasks]`. A cost below 1 marks a task that is mostly Python.

    One thread does all of those, because several would only queue for the GIL. The others go
    dearest first, so that the threads finish together.
    """
    heavy = sorted((n for n, cost in enumerate(costs) if cost >= 1), key=lambda n: -costs[n])
    light = deque(n for n, cost in enumerate(costs) if cost < 1)
    team = min(len(heavy) + bool(light), torch.get_num_threads())
    if team <= 1:
        return [function(*task) for task in tasks]
    shared = deque(heavy)
    queues = iter([light, *[deque[int]()] * team])
    results: list[Any] = [None] * len(tasks)

    def work() -> None:
        try:
            for queue in (next(queues), shared):
                while (place := _take(queue)) is not None:
                    results[place] = function(*tasks[place])
        except BaseException:  # Such as Ctrl-C. The other threads then stop too.
            light.clear()
            shared.clear()
            raise

    threads.share(work, team)
    return results


def _take(queue: deque[int]) -> int | None:
    try:
        return queue.popleft()
    except IndexError:
        return None

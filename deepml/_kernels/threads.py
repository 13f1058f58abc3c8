"""Runs a function that releases the GIL on several threads at once.

After each operation, torch's OpenMP threads spin for some milliseconds. Threads of our own would
compete with them for the cores, so the work goes to those same threads where that is possible.
"""

import ctypes
import functools
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# OpenMP hangs in a forked process, which may also have been forked before this import.
_UNFORKED = os.getpid() if multiprocessing.parent_process() is None else None


def share(work: Callable[[], None], threads: int) -> None:
    """Call `work` up to `threads` times at once. Each call takes pieces until none is left."""
    start_team = _openmp() if os.getpid() == _UNFORKED else None
    if start_team is None:
        helpers = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        return

    errors: list[BaseException] = []
    turns = list(map(_guarded, [work] * threads, [errors] * threads))
    for turn in turns:
        next(turn)
    # No Python runs in this callback but the rest of one turn. Its argument is `next`'s default.
    start_team(_Task(functools.partial(next, map(next, turns))), None, threads, 0)
    if errors:
        raise errors[0]


def _guarded(work: Callable[[], None], errors: list[BaseException]) -> Iterator[None]:
    """Run `work` and collect its exception, which would be lost on its way through C.

    A function would take a pending Ctrl-C on entry, before its `try`. A generator resumes inside.
    """
    try:
        yield
        work()
    except BaseException as error:
        errors.append(error)


@functools.cache
def _openmp() -> Any:
    """Return the entry point of the OpenMP runtime that torch is linked to, or None."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


@functools.cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """Return a thread pool for each process id, since a fork leaves the threads behind."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="deepml")


# Independent calls, spread over torch's threads.


Result = TypeVar("Result")


def run_tasks(
    function: Callable[..., Result], tasks: Sequence[Sequence[Any]], costs: Sequence[float]
) -> list[Result]:
    """Run `function(*task)` for all tasks on threads. Costs below 1 mark mostly Python work.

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

    share(work, team)
    return results


def _take(queue: deque[int]) -> int | None:
    try:
        return queue.popleft()
    except IndexError:
        return None

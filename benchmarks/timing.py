"""Interleaved timing, and printing tables."""

import contextlib
import itertools
import os
import random
import statistics
import time

import torch

# A timed stretch lasts at least this long, so that the clock's own cost does not count.
SHORTEST_STRETCH = 0.005


def seconds(work, calls=1):
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def medians(contenders, rounds=15, around=contextlib.nullcontext):
    """Seconds a call. Every round runs each contender once, in a new order."""
    calls, times = {}, {name: [] for name in contenders}
    for name, work in contenders.items():
        with around(name):
            work()
            calls[name] = max(1, int(SHORTEST_STRETCH / seconds(work)))
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            with around(name):
                times[name].append(seconds(contenders[name], calls[name]))
    return {name: statistics.median(taken) for name, taken in times.items()}


@contextlib.contextmanager
def kernel(name):
    before = os.environ.get("DEEPML_KERNEL", "")
    os.environ["DEEPML_KERNEL"] = name
    try:
        yield
    finally:
        os.environ["DEEPML_KERNEL"] = before


def check_equal(values, tolerance=1e-5):
    numbers = {name: float(value) for name, value in values.items()}
    first = next(iter(numbers.values()))
    if not all(abs(number - first) <= tolerance for number in numbers.values()):
        raise AssertionError(f"The contenders disagree: {numbers}")


def ms(time_taken):
    milliseconds = time_taken * 1000
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:#.3g}"


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in itertools.chain([header, ["---"] + ["--:"] * (len(header) - 1)], rows):
        print("| " + " | ".join(row) + " |", flush=True)

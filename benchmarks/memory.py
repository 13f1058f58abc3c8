"""Resident memory, each figure from a process of its own. Needs Linux."""

import ctypes
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def megabytes(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def peak_during(work):
    """The megabytes that `work` needs beyond what is in use before it."""
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory that is still resident would hide the need.
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes()
    work()
    return megabytes("VmHWM") - before


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()

"""Changes to state that are made whole or not at all, whatever threads and Ctrl-C do."""

import os
import threading
from functools import partial
from typing import Any

# A metric's attributes, the new values of some, and (list, item) for each list that grows.
Commit = tuple[dict[str, Any], dict[str, Any], list[tuple[list[Any], Any]]]

# Held while state is read or replaced, which takes microseconds. Batches are measured outside it.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


def all_at_once(commits: list[Commit]) -> None:
    """Python handles a signal only between its own instructions, and the last line runs in C."""
    calls = []
    for attributes, new, rows in commits:
        calls.append(partial(attributes.update, new))
        calls += [partial(held.append, part) for held, part in rows]
    list(map(partial.__call__, calls))

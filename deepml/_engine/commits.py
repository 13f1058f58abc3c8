"""Changes to state that are made whole or not at all, whatever threads and Ctrl-C do."""

import os
import threading
from functools import partial
from typing import Any

# A call of a built-in method, such as `dict.update` or `list.append`.
Change = partial[Any]

# Held while state is read or replaced, which takes microseconds. Batches are measured outside it.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


def all_at_once(changes: list[Change]) -> None:
    """Python handles a signal only between its own instructions, and this loop runs in C."""
    list(map(partial.__call__, changes))

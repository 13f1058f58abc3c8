"""Ways to watch what a call asks of torch, and to take another device's branches."""

import functools
import sys
import weakref
from importlib import resources

import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

PACKAGE = str(resources.files("deepml"))


@functools.cache
def torchs_table():
    path = resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_text("utf-8"), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["func"].partition("(")[0]: entry for entry in entries}


def runs_on_mps(name):
    entry = torchs_table()[name]
    backends = " ".join(entry.get("dispatch", {}))
    if "MPS" in backends.replace("SparseMPS", "") or "Composite" in backends:
        return True
    if "structured_delegate" in entry:
        return runs_on_mps(entry["structured_delegate"])
    return not backends


class Operations(TorchDispatchMode):
    """Notes what is asked of the meta device, and what of that MPS could not do."""

    def __init__(self):
        super().__init__()
        self.seen, self.refused = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, result)) if torch.is_tensor(t) and t.is_meta]
        name, dtypes = function.name().removeprefix("aten::"), {t.dtype for t in tensors}
        if tensors:
            self.seen.add(name)
            scales_a_bool = "alpha" in (kwargs or {}) and torch.bool in dtypes
            if torch.float64 in dtypes or scales_a_bool or not runs_on_mps(name):
                self.refused.add(name)
        return result


def peak_megabytes(work):
    """Of torch's allocations."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / 1e6


def replace_everywhere(monkeypatch, attribute, value):
    for name, module in list(sys.modules.items()):
        if name.startswith("deepml.") and hasattr(module, attribute):
            monkeypatch.setattr(module, attribute, value)


def our_calls(work):
    """The (file, function) of each Python call into the package. numba reports its loops too."""
    calls = []

    def note(frame, event, _):
        file = frame.f_code.co_filename
        if event == "call" and file.startswith(PACKAGE) and not file.endswith("numba_loops.py"):
            calls.append((file, frame.f_code.co_name))

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


class Recording(TorchDispatchMode):
    """Does to CPU tensors what a CUDA graph does: `replay` repeats the operations without Python.

    Unlike a capture, the recording itself runs them too.
    """

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or "lift_fresh" in function.name()):
            self.steps.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        for function, args, kwargs, result in self.steps:
            again = function(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and old is not new:
                    old.copy_(new.view_as(old))


class Counter(TorchDispatchMode):
    """Notes each operation that is no view, and the bytes of the new tensors."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.largest = self.alive = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.names.append(function.name())
            for part in tree_leaves(result):
                if torch.is_tensor(part) and not any(part is given for given in args):
                    self._change(part.nbytes)
                    weakref.finalize(part.untyped_storage(), self._change, -part.nbytes)
        return result

    def _change(self, size):
        self.alive += size
        self.largest, self.peak = max(self.largest, size), max(self.peak, self.alive)

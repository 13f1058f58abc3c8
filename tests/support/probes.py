"""Ways to watch what a call asks of torch, and to take another device's branches."""

import functools
import sys
from importlib import resources

import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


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

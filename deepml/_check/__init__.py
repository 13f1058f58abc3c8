"""`deepml check`: whether a device gives the CPU's results, and how fast."""

import importlib.util
import platform
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from deepml._check import cases, checks
from deepml._extras import with_version
from deepml._kernels.choice import active_kernel
from deepml._warnings import DeepmlWarning

# Runs every check with every kernel, and gives the lines of a page in Markdown.


class DeviceCheck:
    """Runs the checks on a device. `failures` fills up as `lines` is read."""

    def __init__(self, device: str | None) -> None:
        self.failures: list[str] = []
        self._device = _usable(device)
        self._kernels = list(dict.fromkeys([checks.default_kernel(self._device), "portable"]))

    def lines(self) -> Iterator[str]:
        yield self._heading()
        for table in (self._counts(), self._values(), self._situations(), self._times()):
            header = next(table)
            yield from ("", _row(header), _row("---" for _ in header))
            yield from map(_row, table)
        yield ""
        yield from (f"- {failure}" for failure in self.failures)
        yield f"Failed checks: {len(self.failures)}." if self.failures else "All checks passed."

    def _heading(self) -> str:
        device = self._device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
        packages = "deepml", "torch", "torchmetrics", *self._kernels[:-1]
        return (
            f"Device {device} ({name}, {torch.get_num_threads()} threads), on which the kernel in "
            f"use is {active_kernel(device)}.\n{platform.system()}, Python "
            f"{platform.python_version()}, {', '.join(map(with_version, packages))}."
        )

    def _counts(self) -> Iterator[list[str]]:
        yield ["Counts equal the CPU's", *self._kernels]
        for name, (settings, make) in cases.COUNTS.items():
            yield [name, *self._each(name, partial(checks.same_counts, settings, make()))]

    def _values(self) -> Iterator[list[str]]:
        waits = [f"{kernel}: no wait" for kernel in self._kernels if kernel != "numba"]
        yield ["Values equal the CPU's", *self._kernels, *waits]
        for name, trial in cases.VALUES.items():
            if trial.reads_on_host and not _has("numba"):
                continue
            batch = trial.batch()
            row = [name, *self._each(name, partial(checks.same_values, trial, batch))]
            check = partial(checks.never_waits, trial, batch)
            for kernel in self._kernels[-len(waits) :]:
                about = f"{name}, without a wait"
                row.append("by design" if trial.reads_on_host else self._one(about, kernel, check))
            yield row

    def _situations(self) -> Iterator[list[str]]:
        yield ["Right in a situation", *self._kernels]
        is_cuda = self._device.type == "cuda"
        for name, check in (checks.ON_CUDA if is_cuda else checks.ON_ANY_DEVICE).items():
            yield [name, *self._each(name, check)]

    def _times(self) -> Iterator[list[str]]:
        yield ["Milliseconds an update", *self._kernels, "torchmetrics", "one read"]
        for name, (trial, peer) in cases.TIMES.items():
            batch = trial.batch()
            ours = partial(checks.time_ours, trial, peer, batch)
            others = partial(checks.time_peer, trial, peer, batch), partial(checks.time_read, batch)
            yield [name, *self._each(name, ours), *(self._one(name, "", each) for each in others)]

    def _each(self, name: str, check: Callable[[torch.device], float | None]) -> list[str]:
        return [self._one(name, kernel, check) for kernel in self._kernels]

    def _one(self, name: str, kernel: str, check: Callable[[torch.device], float | None]) -> str:
        try:
            current = torch.cuda.device(self._device if self._device.type == "cuda" else -1)
            with checks.forcing(kernel), current, warnings.catch_warnings():
                # A fused kernel that gives way to the portable one says so in a warning.
                warnings.filterwarnings("error", category=DeepmlWarning)
                seconds = check(self._device)
        except checks.SkippedError:
            return "skipped"
        except Exception as error:  # Whatever a device does wrong belongs on the page.
            reason = " ".join(str(error).split())[:300]
            self.failures.append(f"{name} ({kernel or 'peer'}): {type(error).__name__}: {reason}")
            return "MISMATCH" if isinstance(error, AssertionError) else "FAILED"
        return "ok" if seconds is None else f"{1000 * seconds:,.3f}"


def _usable(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        torch.zeros((), device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"torch cannot compute on the device {name!r}. Name one that this machine has, such as "
            f"cpu, cuda, cuda:1 or mps. ({str(error).splitlines()[0][:200]})"
        ) from error
    return torch.device(name)


def _has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"

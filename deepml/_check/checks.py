"""One comparison or timing. A comparison raises if the device disagrees with the CPU."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from deepml._batch.options import Settings
from deepml._batch.upsampled import Upsampled, resized
from deepml._check.cases import Peer, PredsAndTarget, Trial
from deepml._engine.source import Source
from deepml._kernels import counts
from deepml._kernels.choice import active_kernel

CPU = torch.device("cpu")
_ROUNDS, _SHORTEST_ROUND = 5, 0.02


@contextlib.contextmanager
def forcing(kernel: str) -> Iterator[None]:
    """An empty name stands for the default kernel."""
    before, os.environ["DEEPML_KERNEL"] = os.environ.get("DEEPML_KERNEL", ""), kernel
    try:
        yield
    finally:
        os.environ["DEEPML_KERNEL"] = before


def default_kernel(device: torch.device) -> str:
    with forcing(""):
        return active_kernel(device)


def on_the_cpu() -> contextlib.AbstractContextManager[None]:
    """Count with the CPU's best kernel, whatever the size of the batch."""
    return forcing(default_kernel(CPU))


def same_counts(settings: Settings, batch: PredsAndTarget, device: torch.device) -> None:
    def tally(where: torch.device) -> Any:
        return counts.count(Source(batch[0].to(where), batch[1].to(where)).batch(settings))[:2]

    with on_the_cpu():
        wanted = tally(CPU)
    torch.testing.assert_close(tally(device), wanted, rtol=0, atol=0, check_device=False)


def same_values(trial: Trial, batch: PredsAndTarget, device: torch.device) -> None:
    def values(where: torch.device) -> Any:
        metric, (arguments, info) = trial.metric().to(where), _placed(trial, batch, where)
        metric.update(*arguments, **info)
        return metric(*arguments, **info), metric.compute()

    with on_the_cpu():
        wanted = values(CPU)
    assert_close(values(device), wanted)


def never_waits(trial: Trial, batch: PredsAndTarget, device: torch.device) -> None:
    """CUDA can report a wait. For others, a meta tensor stands in, whose values cannot be read."""
    device = device if device.type == "cuda" else torch.device("meta")
    metric, (arguments, info) = trial.metric().to(device), _placed(trial, batch, device)
    metric(*arguments, **info)  # The first call may compile a kernel, and check it.
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
        metric(*arguments, **info)
        metric.update(*arguments, **info)


def time_ours(trial: Trial, peer: Peer, batch: PredsAndTarget, device: torch.device) -> float:
    """The seconds of an update, if it gives the peer's value."""
    metric, ((preds, target), _) = trial.metric().to(device), _placed(trial, batch, device)
    assert_close(metric(preds, target), peer().to(device)(resized(preds, target), target))
    return _seconds(lambda: metric.update(preds, target), device)


def time_peer(trial: Trial, peer: Peer, batch: PredsAndTarget, device: torch.device) -> float:
    metric, ((preds, target), _) = peer().to(device), _placed(trial, batch, device)
    return _seconds(lambda: metric.update(resized(preds, target), target), device)


def time_read(batch: PredsAndTarget, device: torch.device) -> float:
    placed = [part.to(device) for part in batch]
    return _seconds(lambda: [part.sum() for part in placed], device)


def assert_close(got: Any, wanted: Any) -> None:
    # MPS works in float32.
    torch.testing.assert_close(
        got, wanted, rtol=1e-4, atol=1e-6, equal_nan=True, check_device=False
    )


def _placed(
    trial: Trial, batch: PredsAndTarget, device: torch.device
) -> tuple[Any, dict[str, Tensor]]:
    """The arguments of an update."""
    preds, target = (part.to(device) for part in batch)
    weights = torch.linspace(0, 2, len(target), device=device)
    info = {"sample_weight": weights} if trial.weighted else {}
    return (Upsampled(preds) if trial.upsampled else preds, target), info


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.zeros((), device=device).item()  # This waits for all the work before it.
        return (time.perf_counter() - start) / calls

    timed(1)
    calls = max(1, int(_SHORTEST_ROUND / timed(1)))
    return statistics.median(timed(calls) for _ in range(_ROUNDS))

"""One comparison or timing. A comparison raises if the device disagrees with the CPU."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from deepml import metrics, reports
from deepml._batch.options import Settings
from deepml._batch.upsampled import Upsampled, resized
from deepml._check.cases import VOID, Peer, PredsAndTarget, Trial, masks
from deepml._engine.source import Source
from deepml._kernels import counts
from deepml._kernels.choice import active_kernel
from deepml.training.processes import destroy_group

CPU = torch.device("cpu")
_ROUNDS, _SHORTEST_ROUND = 5, 0.02


@contextlib.contextmanager
def forcing(kernel: str) -> Iterator[None]:
    """Force a kernel for a while. An empty name stands for the default one."""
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
    """Check that an update never waits for the device. Without CUDA, meta tensors stand in."""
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
    """Check that our value is the peer's, and return the seconds that an update takes."""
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
    """Return the arguments of an update, on the device."""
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


# Metrics in the situations that training on a GPU brings. Each raises if a result is wrong.


_CLASSES = 5


class SkippedError(Exception):
    """The machine lacks what a check needs."""


def _metrics(device: torch.device) -> metrics.MetricSet:
    kinds: dict[str, Any] = {
        "iou": metrics.IoU,
        "dice": metrics.DiceCoefficient,
        "loss": metrics.LogLoss,
        "calibration": metrics.CalibrationError,
    }
    members = {name: kind(_CLASSES, ignore_index=VOID) for name, kind in kinds.items()}
    members["accuracy"] = metrics.PixelAccuracy(ignore_index=VOID)
    return metrics.MetricSet(members).to(device)


def _batches(device: torch.device) -> list[PredsAndTarget]:
    logits, target = (part.to(device) for part in masks(_CLASSES, 12))
    return list(zip(logits.split(2), target.split(2), strict=True))


def _expect(got: Any, batches: list[PredsAndTarget], make: Any = _metrics) -> None:
    with on_the_cpu():
        reference = make(CPU)
        for batch in batches:
            reference.update(*(part.detach().cpu() for part in batch))
        assert_close(got, reference.compute())


def _two_epochs(
    together: metrics.MetricSet, step: Callable[..., Any], batches: list[PredsAndTarget]
) -> None:
    for epoch in (batches[:4], batches[4:]):
        together.reset()
        for batch in epoch:
            step(*batch)
        _expect(together.compute(), epoch)


def _one_by_one(together: metrics.MetricSet) -> Callable[..., Any]:
    """Return a call that updates each member alone, which takes another path than a set does."""
    members: Any = together.values()
    return lambda *batch: [member.update(*batch) for member in members]


def graph_replay(device: torch.device) -> None:
    together, batches = _metrics(device), _batches(device)
    for update in (_one_by_one(together), together.update, together):
        _two_epochs(together, _captured(update, batches[0]), batches)


def _captured(update: Callable[..., Any], batch: PredsAndTarget) -> Callable[..., None]:
    inputs, graph = [part.clone() for part in batch], torch.cuda.CUDAGraph()
    update(*inputs)
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        update(*inputs)

    def replay(*batch: torch.Tensor) -> None:
        for static, part in zip(inputs, batch, strict=True):
            static.copy_(part)
        graph.replay()

    return replay


def reduce_overhead(device: torch.device) -> None:
    torch.compiler.reset()
    together, batches = _metrics(device), _batches(device)
    step = torch.compile(
        lambda logits, target: together(logits.clone(), target),
        mode="reduce-overhead",
        fullgraph=True,
    )
    # A shifted target, as a language model's, is not aligned as the graph's copy of it is.
    _two_epochs(together, step, [(x[..., :-1], y[..., 1:]) for x, y in batches])
    if device.type == "cuda" and together["iou"].update_called:
        raise AssertionError("The update stayed outside the step's CUDA graph.")


def side_stream(device: torch.device) -> None:
    together, batches, stream = _metrics(device), _batches(device), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _two_epochs(together, _one_by_one(together), batches)


def autocast(device: torch.device) -> None:
    together = _metrics(device)
    with torch.autocast(device.type, torch.bfloat16 if device == CPU else torch.float16):
        _two_epochs(together, together, _batches(device))


def deterministic_mode(device: torch.device) -> None:
    before, states = torch.are_deterministic_algorithms_enabled(), []
    torch.use_deterministic_algorithms(True)
    try:
        for together in (_metrics(device), _metrics(device)):
            _two_epochs(together, together.update, _batches(device))
            states.append([member.metric_state for member in together.values()])
    finally:
        torch.use_deterministic_algorithms(before)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def many_scores(device: torch.device, pixels: int = 2**30 + 16) -> None:
    """Check a huge batch, in which class 1 is predicted in the last 8 pixels and true in 5."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < 8 * pixels:
        raise SkippedError
    logits = torch.zeros(1, 2, pixels, dtype=torch.bfloat16, device=device)
    target = torch.zeros(1, pixels, dtype=torch.uint8, device=device)
    logits[:, 1, -8:], target[:, -5:] = 2, 1
    got = metrics.ConfusionMatrix(2)(logits, target).tolist()
    torch.testing.assert_close(got, [[pixels - 8, 3], [0, 5]], rtol=0, atol=0)


@contextlib.contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    """Make a group of this process alone, on the loopback interface."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    if not (dist.is_available() and dist.is_backend_available(backend)) or dist.is_initialized():
        raise SkippedError
    with mock.patch.dict(os.environ, {f"{backend.upper()}_SOCKET_IFNAME": "lo"}):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            destroy_group(device)


def host_states_in_a_group(device: torch.device) -> None:
    """Check that states on the host, such as ids, sync in a group that sends only from a GPU."""

    def make(_: torch.device) -> metrics.MetricSet:
        report = reports.SegmentationReport(_CLASSES, ignore_index=VOID)
        return metrics.MetricSet({"report": report, **dict(_metrics(CPU).items())})

    for where in (device, CPU):
        together, batches = make(CPU), _batches(where)
        with _process_group(device):
            for batch in batches:
                together.update(*batch)
            got = together.compute()
        _expect(got, batches, make)


def fsdp2(device: torch.device) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    together, seen = _metrics(device), []
    with _process_group(device):
        model = nn.Conv2d(_CLASSES, _CLASSES, 1, device=device)
        narrow = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        fully_shard(model, mesh=init_device_mesh(device.type, (1,)), mp_policy=narrow)
        for inputs, target in _batches(device):
            together.update(logits := model(inputs), target)
            logits.sum().backward()
            seen.append((logits, target))
        got = together.compute()
    _expect(got, seen)


Situation = Callable[[torch.device], None]

ON_ANY_DEVICE: dict[str, Situation] = {"Autocast": autocast}
ON_CUDA: dict[str, Situation] = {
    **ON_ANY_DEVICE,
    "Deterministic mode": deterministic_mode,
    "A CUDA graph's replay, over two epochs": graph_replay,
    'mode="reduce-overhead"': reduce_overhead,
    "A side stream": side_stream,
    "More than 2^31 scores": many_scores,
    "An NCCL group, and states on the host": host_states_in_a_group,
    "Logits from an FSDP2 model": fsdp2,
}

"""Metrics in the situations that training on a GPU brings. Each raises if a result is wrong."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from deepml import metrics, reports
from deepml._check.cases import VOID, PredsAndTarget, masks
from deepml._check.checks import CPU, assert_close, on_the_cpu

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
    """A metric on its own adds straight to its state, and a set goes through scratch."""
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
    """Class 1 wins only in the last 8 pixels, of which 5 are its own."""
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
            dist.destroy_process_group()


def host_states_in_a_group(device: torch.device) -> None:
    """NCCL sends only from a GPU, but ids live on the host, as does a metric that never moved."""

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

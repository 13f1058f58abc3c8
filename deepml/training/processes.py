"""The process group, and what the processes do together."""

import atexit
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from deepml._engine.collectives import gather_objects

T = TypeVar("T")

_BYTES_AT_ONCE = 2**23


def choose_device(wanted: torch.device | str | int | None, model: nn.Module) -> torch.device:
    if wanted is None:
        wanted = next((p.device for p in model.parameters() if not p.is_cpu), None)
        if str(wanted) == "cuda:0" and "LOCAL_RANK" in os.environ:
            wanted = "cuda"  # A plain model.cuda() puts every process on the first GPU.
    if wanted is None:
        alone_on_a_mac = torch.backends.mps.is_available() and "WORLD_SIZE" not in os.environ
        wanted = "cuda" if torch.cuda.is_available() else "mps" if alone_on_a_mac else "cpu"
    device = torch.device(wanted)
    if device.type == "cuda" and device.index is None:
        # A scheduler may show each process only its own GPU.
        local = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        return torch.device("cuda", local % torch.cuda.device_count())
    return device


def refuse_sharded(model: nn.Module) -> None:
    # By name, because importing FSDP takes a second.
    kinds = {kind.__name__ for part in model.modules() for kind in type(part).__mro__}
    if kinds & {"FullyShardedDataParallel", "FSDPModule"}:
        raise TypeError(
            "The Trainer keeps a whole model on each process, so it cannot run one that FSDP has "
            "sharded. Pass the plain model, or use deepml's metrics in Lightning or your own loop."
        )


def users_parallel(model: nn.Module) -> DistributedDataParallel | None:
    wrapper = getattr(model, "_orig_mod", model)
    return wrapper if isinstance(wrapper, DistributedDataParallel) else None


class Processes:
    """Joins the running process group, starts one under `torchrun`, or stands for one process."""

    def __init__(self, device: torch.device) -> None:
        launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
        running = dist.is_available() and dist.is_initialized()
        if device.type == "cuda" and (launched or running):
            torch.cuda.set_device(device)
        if launched and not running:
            if device.type == "cuda" and dist.is_nccl_available():  # Windows has none.
                dist.init_process_group("nccl", device_id=device)
            else:
                dist.init_process_group("gloo")
            atexit.register(_leave, device)
        self.device = device
        self.rank = dist.get_rank() if launched or running else 0
        self.count = dist.get_world_size() if launched or running else 1

    def from_first(self, value: T) -> T:
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, 0)
        return box[0]

    def total(self, value: float) -> float:
        summed = torch.tensor(value, dtype=torch.float32, device=self.device)
        dist.all_reduce(summed)
        return float(summed)

    def all(self, condition: bool) -> bool:
        return condition if self.count == 1 else self.total(condition) == self.count

    def gather_large(self, own: T) -> list[T]:
        """Gather an object from each process in pieces, because NCCL stages them on the GPU."""
        if self.count == 1:
            return [own]
        whole = pickle.dumps(own)
        starts = range(0, max(gather_objects(len(whole))), _BYTES_AT_ONCE)
        pieces = [gather_objects(whole[start : start + _BYTES_AT_ONCE]) for start in starts]
        return [pickle.loads(b"".join(each)) for each in zip(*pieces, strict=True)]

    def on_first(self, work: Callable[[], T]) -> T:
        """Do the work on rank 0, and give every process its result or its error."""
        result: Any = None
        failure = None
        if self.rank == 0:
            try:
                result = work()
            except Exception as error:
                failure = error
        result, shared_failure = self.from_first((result, failure))
        if shared_failure is not None:
            raise failure or shared_failure
        return result

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.count > 1 else ():
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0)
            if not tensor.is_contiguous():
                tensor.detach().copy_(dense)


def _leave(device: torch.device) -> None:
    # After an error the others may be inside a collective, and an orderly exit would wait for them.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        destroy_group(device)


def destroy_group(device: torch.device) -> None:
    # torch 2.6 keeps the GIL as it frees a group, and so can deadlock with gloo's threads. It
    # releases the GIL as it frees a backend, so the backend is freed last.
    backend = dist.distributed_c10d._get_default_group()._get_backend(device)
    dist.destroy_process_group()
    del backend

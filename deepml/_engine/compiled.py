"""The custom operations that stand for an update inside `torch.compile`.

Both run the usual code, so a compiled step has the checks and the values of an eager one. `count`
only launches kernels on the buffers that it is given, and may be part of a CUDA graph. `update` is
for states that grow or live on the host. It keeps them out of the graph, and itself out of CUDA's.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from deepml._batch.upsampled import Upsampled
from deepml._engine.states import LOCK

# The live handles, by the id of their token's storage.
HANDLES: weakref.WeakValueDictionary[int, "Handle"] = weakref.WeakValueDictionary()


class Handle:
    """Lets a custom operation find the metric or set that it updates.

    The token is a tensor, so that metrics of one kind share a compiled step. Metrics of equal `key`
    give values of one shape.
    """

    def __init__(self, owner: Any, device: torch.device, key: str = "") -> None:
        self.owner, self.key = weakref.ref(owner), key
        with torch.inference_mode(False):
            # `update` declares that it mutates `order`, so no compiler drops or reorders it.
            self.order = self.token = torch.empty(1, device="cpu")
        self._place_token(device)

    def follow(self, device: torch.device) -> None:
        """Move the token to the owner's device. One on the CPU would rule out CUDA graphs."""
        if device != self.token.device:
            self._place_token(device)

    def _place_token(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.token = torch.empty(1, device=device)
        if self.token.is_cuda:  # Or else a CUDA graph would be given a copy of it.
            torch._dynamo.mark_static_address(self.token, guard=False)
        self._storage = self.token.untyped_storage()
        HANDLES[id(self._storage)] = self


def _run(
    token: Tensor,
    buffers: list[Tensor],
    values: list[Tensor],
    tensors: list[Tensor],
    names: str,
    align_corners: bool | None,
) -> None:
    """Feed the named tensors to the token's owner, and copy the batch's values into `values`."""
    owner: Any = HANDLES[id(token.untyped_storage())].owner()
    metrics, has_others = owner._graph_members()
    if has_others:
        tensors = [part.clone() for part in tensors]  # They may keep what a graph will overwrite.
    info: dict[str, Any] = dict(zip(names.split(), tensors, strict=True))
    preds, target = info.pop("preds"), info.pop("target")
    preds = preds if align_corners is None else Upsampled(preds, align_corners)
    with _standing_in(metrics, buffers):
        scores = owner._feed(preds, target, info, bool(values))
    owner._handle.follow(metrics[0].device if metrics else token.device)
    for metric, value, score in zip(metrics, values, scores or (), strict=False):
        # A matrix of counts cannot turn into floats here, so it shows a fault as on a GPU.
        value.copy_(score if value.is_floating_point() else score.nan_to_num(-1))
        vars(metric)["_forward_cache"] = None  # No tensor that was made here may outlive the call.


@contextlib.contextmanager
def _standing_in(metrics: Sequence[Any], buffers: list[Tensor]) -> Iterator[None]:
    """Swap these buffers in for the metrics' own: a compiler may pass copies, and write back."""
    places = [(vars(m), name) for m in metrics for name in m._specs]
    copies = [
        (attributes, name, attributes[name], given)
        for (attributes, name), given in zip(places, buffers, strict=False)
        if given is not attributes[name]
    ]
    with LOCK if copies else contextlib.nullcontext():
        try:
            for attributes, name, _, given in copies:
                attributes[name] = given
            yield
        finally:
            for attributes, name, own, _ in copies:
                attributes[name] = own


_BATCH = "Tensor(a!)[] values, Tensor[] tensors, str names, bool? align_corners"
# A torch that lacks this tag makes no CUDA graph of a step that holds a CPU tensor, as `order` is.
_NO_CUDA_GRAPHS: dict[str, Any] = (
    {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)

count = torch.library.custom_op(
    "deepml::count",
    _run,
    mutates_args=["buffers", "values"],
    schema=f"(Tensor token, Tensor(b!)[] buffers, {_BATCH}) -> ()",
)
update = torch.library.custom_op(
    "deepml::update",
    lambda order, token, *batch: _run(token, [], *batch),
    mutates_args=["order", "values"],
    schema=f"(Tensor(b!) order, Tensor token, {_BATCH}) -> ()",
    **_NO_CUDA_GRAPHS,
)
count.register_fake(lambda *arguments: None)
update.register_fake(lambda *arguments: None)


def after_pending_updates() -> None:
    """End a graph that is about to read a state, because its updates have yet to run."""
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(_nothing)()


def _nothing() -> None:
    pass

"""An update inside `torch.compile`: one operation in the graph, which runs the usual code.

The state stays out of the graph. So nothing recompiles as it changes, and a compiled step has the
checks, the vote and the values of an eager one.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deepml._batch.upsampled import Upsampled

Update = Callable[..., None]

_UPDATES: weakref.WeakValueDictionary[int, Update] = weakref.WeakValueDictionary()
_SCHEMA = "(Tensor(a!) token, Tensor[] tensors, str names, bool? align_corners) -> ()"
# A CUDA graph would replay the launches without our Python. A torch that lacks this tag makes no
# CUDA graph of a step that holds a CPU tensor, such as the token.
_TAGS: dict[str, Any] = (
    {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)


@torch.library.custom_op("deepml::update", mutates_args=["token"], schema=_SCHEMA, **_TAGS)
def _run(token: Tensor, tensors: list[Tensor], names: str, align_corners: bool | None) -> None:
    """The token names the update. It is said to change, so that no compiler drops this call."""
    update: Any = _UPDATES[int(token)]
    tensors = [part.clone() for part in tensors] if update.keeps_inputs else tensors
    given: dict[str, Any] = dict(zip(names.split(), tensors, strict=True))
    preds = given.pop("preds")
    preds = preds if align_corners is None else Upsampled(preds, align_corners)
    update(preds, given.pop("target"), **given)


_run.register_fake(lambda *arguments: None)


def compilable(update: Update, keeps_inputs: bool = False) -> Update:
    """Of `update(preds, target, **info)`. A graph reuses its memory, so what is kept is copied."""

    @functools.wraps(update)
    def wrapped(*args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            return update(*args, **kwargs)
        given = dict(zip(("preds", "target"), args, strict=False))
        given.update({name: part for name, part in kwargs.items() if part is not None})
        align_corners = None
        if isinstance(preds := given.get("preds"), Upsampled):
            given["preds"], align_corners = preds.logits, preds.align_corners
        tensors = [part.detach() for part in given.values() if isinstance(part, Tensor)]
        if len(args) > 2 or len(tensors) < len(given) or preds is None or "target" not in given:
            return torch.compiler.disable(update)(*args, **kwargs)
        return _run(token, tensors, " ".join(given), align_corners)

    with torch.inference_mode(False):
        token = torch.tensor(id(wrapped), device="cpu")
    vars(wrapped)["keeps_inputs"] = keeps_inputs
    _UPDATES[id(wrapped)] = wrapped
    return wrapped


def after_pending_updates() -> None:
    """Ends a graph that is about to read a state, because its updates have yet to run."""
    if torch.compiler.is_compiling():
        torch.compiler.disable(_nothing)()


def _nothing() -> None:
    pass

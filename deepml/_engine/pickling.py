"""A metric's pickle: the arguments of our constructor, the states, and all other attributes.

What the constructor derives from its arguments is left out, so no private class is named. The other
attributes are those of torch and torchmetrics, the public ones, and what a subclass has added.
"""

import functools
from collections.abc import Iterable
from typing import Any

from torchmetrics import Metric, SumMetric

from deepml import _old_pickles
from deepml._engine import arguments
from deepml._warnings import remaking

_VERSION = 4
# torchmetrics has an entry for each state in these.
_BY_STATE = "_defaults", "_reductions"


@functools.cache
def _stock_attributes() -> set[str]:
    return {name for name in vars(SumMetric()) if name.startswith("_")}


def derived(attributes: Iterable[str]) -> set[str]:
    """Return those of the attributes set by our constructor that a pickle leaves out."""
    return {name for name in attributes if name.startswith("_")} - _stock_attributes()


def pickled(metric: Any) -> dict[str, Any]:
    attributes = {k: v for k, v in Metric.__getstate__(metric).items() if k not in metric._derived}
    attributes["_forward_cache"] = None  # A CUDA graph may have reused its memory.
    # Copies, because a pickle for another process shares its tensors' memory.
    copies = metric._copy_state_dict()
    states = {name: copies.pop(name) for name in metric._specs}
    attributes = {k: v for k, v in attributes.items() if k not in states} | copies
    for table in _BY_STATE:
        attributes[table] = {k: v for k, v in attributes[table].items() if k not in states}
    return {
        "version": _VERSION,
        "arguments": metric._arguments,
        "states": states,
        "warned": sorted(metric._checker.warned),
        "attributes": attributes,
    }


def remade(metric: Any, **changes: Any) -> Any:
    """Return a new metric of this class and with its own attributes, but with other arguments."""
    saved, new = pickled(metric), object.__new__(type(metric))
    restore(new, saved | {"arguments": saved["arguments"] | changes, "states": {}})
    return new


def restore(metric: Any, saved: dict[str, Any]) -> None:
    """Fill in a new object. A subclass's own `__init__` is not called."""
    base = arguments.our_base(type(metric))
    if "_defaults" in saved:
        saved = _old_pickles.upgraded_metric(saved, arguments.defaults(base), base is type(metric))
    elif saved["version"] > _VERSION:
        raise ValueError("This metric was pickled by a newer deepml. Upgrade to open it.")
    own, attributes = vars(metric), saved["attributes"]
    # Our constructor may read the subclass's own attributes.
    own.clear()
    own.update({k: v for k, v in attributes.items() if k not in _stock_attributes()})
    with remaking():
        base.__init__(metric, **saved["arguments"])
    ours, device = {table: own[table] for table in _BY_STATE}, metric.device
    own.update({k: v for k, v in attributes.items() if k not in metric._derived})
    own.update({table: ours[table] | attributes[table] for table in _BY_STATE})
    own["_persistent"] = dict.fromkeys(own["_defaults"], False) | attributes["_persistent"]
    own["_device"] = device
    metric._checker.warned.update(saved["warned"])
    for name, state in zip(metric._specs, saved["states"].values(), strict=bool(saved["states"])):
        setattr(metric, name, state)

"""The constructor arguments that a metric remembers, and how pickles and reports remake it.

A pickle holds those arguments, the states, and all other attributes.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torchmetrics import Metric, SumMetric

from deepml import _old_pickles
from deepml._warnings import remaking

# These say where a state lives and how it syncs. torchmetrics keeps them as attributes.
SYNC_OPTIONS = (
    *("compute_on_cpu", "compute_with_cache", "dist_sync_fn", "dist_sync_on_step"),
    *("distributed_available_fn", "process_group", "sync_on_compute"),
)


def is_ours(kind: type) -> bool:
    """Tell whether the class is deepml's own, and not a user's subclass."""
    return kind.__module__.startswith("deepml.")


def our_base(kind: type) -> Any:
    """Return the class itself if it is ours, and otherwise its nearest base that is."""
    return next(filter(is_ours, kind.__mro__))


def recording(constructor: Callable[..., None]) -> Callable[..., None]:
    """Wrap a constructor, so that the outermost call records its arguments on the metric."""
    _, *names = inspect.signature(constructor).parameters

    @functools.wraps(constructor)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> None:
        if "_arguments" in vars(self):
            return constructor(self, *args, **kwargs)
        before = dict(vars(self))
        vars(self)["_arguments"] = {}
        args = tuple(map(_reusable, args))
        kwargs = {name: _reusable(value) for name, value in kwargs.items()}
        constructor(self, *args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        arguments = {name: plain(given[name]) for name in given if name not in SYNC_OPTIONS}
        self._constructed(arguments, changed(self, before))

    return wrapped


def changed(metric: Any, before: Mapping[str, Any]) -> set[str]:
    """Name the attributes that have been set since `before`."""
    return {k for k, v in vars(metric).items() if k not in before or v is not before[k]}


def _reusable(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def plain(value: Any) -> Any:
    """Return a copy in which arrays and other containers are lists and dicts."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if hasattr(value, "items"):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | Iterator):
        return [plain(item) for item in value]
    return value


def _for_json(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Iterable) and not isinstance(value, Mapping | str | Iterator):
        return [_for_json(item) for item in value]
    raise TypeError(value)


def for_json(args: Sequence[Any], named: Mapping[str, Any]) -> tuple[list[Any], Any] | None:
    """Return the arguments that decide a score, as JSON holds them, or None if it cannot."""
    left_out = *SYNC_OPTIONS, "sample_weights"
    try:
        return _for_json(args), {k: _for_json(v) for k, v in named.items() if k not in left_out}
    except TypeError:
        return None


def defaults(kind: type) -> dict[str, Any]:
    """Return the constructor's parameters with their defaults, and then those of its bases."""
    by_name: dict[str, Any] = {}
    for base in kind.__mro__:
        if "__init__" in vars(base) and any(map(is_ours, base.__mro__)):
            _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            named = (p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
            by_name |= {p.name: p.default for p in named if p.name not in by_name}
    return by_name


def was_given(metric: Any, name: str) -> bool:
    """Tell whether the user chose this argument, and did not leave it at its default."""
    if name not in metric._arguments:
        return False
    kind, given = type(metric), metric._subclass_arguments
    if given is None or metric._arguments[name] != defaults(our_base(kind))[name]:
        return True
    # A subclass may have passed on its own default.
    own = list(inspect.signature(kind.__init__).parameters)[1:]
    return name not in own or name in (*own[: len(given[0])], *given[1])


# A pickle leaves out what the constructor derives from its arguments, so it names no private class.
_VERSION = 4
_FIELDS = "version", "arguments", "states", "warned", "attributes"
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
    # At the top, where a subclass's `__getstate__` expects its own attributes.
    nested = _stock_attributes().union(_FIELDS)
    own = {k: attributes.pop(k) for k in [*attributes] if k not in nested}
    return own | {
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
    """Restore a pickle into a new object, without calling a subclass's own `__init__`."""
    base = our_base(type(metric))
    if "_defaults" in saved:
        saved = _old_pickles.upgraded_metric(saved, defaults(base), base is type(metric))
    elif saved["version"] > _VERSION:
        raise ValueError("This metric was pickled by a newer deepml. Upgrade to open it.")
    own = vars(metric)
    attributes = saved["attributes"] | {k: v for k, v in saved.items() if k not in _FIELDS}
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

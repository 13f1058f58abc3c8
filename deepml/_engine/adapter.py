"""Declared state inside a `torchmetrics.Metric`, and the repairs that this takes.

Only this module and `stock` rely on that library's private names.
"""

import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from deepml import _released
from deepml._batch.arguments import refuse_stock_arguments
from deepml._batch.tally import FLAGS
from deepml._engine.collectives import Route
from deepml._engine.commits import LOCK, Commit
from deepml._engine.compiled import after_pending_updates, compilable
from deepml._engine.state import Held, Merge, Slot, State
from deepml._warnings import warn

_MAX_STATE_MIB = 256
_CPU = torch.device("cpu")

# A `MetricCollection` updates only one of the metrics whose states look alike after one batch.
# This state is NaN, which looks like nothing else. It is never saved, synced or shown.
_UNLIKE_ANY_OTHER = "unlike_any_other"


class SlotMetric(Metric):
    """A metric whose states are slots.

    They are replaced and never changed in place, because a `MetricCollection` or a loaded
    checkpoint may hold the same tensors.
    """

    __jit_unused_properties__: ClassVar[list[str]] = [
        *Metric.__jit_unused_properties__,
        *("update_count", "update_called"),
    ]

    is_differentiable: bool | None = False
    higher_is_better: bool | None = True
    full_state_update: bool | None = False

    # Whether `update`, `compute` and `forward` are all ours, and not a user's overrides.
    _built_in = True
    # Options that it keeps as attributes, and that may be changed.
    _read_on_use: tuple[str, ...] = ()

    def __init__(self, **kwargs: Any) -> None:
        refuse_stock_arguments(type(self).__name__, kwargs)
        # A cached value goes stale on a load, and skips a sync that other processes wait for.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self._slots: dict[str, Slot] = {}
        if not self._built_in:
            self._keep_apart()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        was_apart = isinstance(attributes["_defaults"], _released.KeptApart)
        super().__setstate__(_released.metric_attributes(attributes))
        if was_apart:
            self._keep_apart()

    def _keep_apart(self) -> None:
        """Stay out of a collection's compute groups: a user's code shapes this state too."""
        self.add_state(_UNLIKE_ANY_OTHER, torch.full((), math.nan, device="cpu"), "sum")

    def _declare(
        self,
        name: str,
        *shape: int,
        dtype: torch.dtype = torch.int64,
        merge: Merge | None = None,
        stays_on_host: bool = False,
    ) -> None:
        """Add a slot. It grows by rows if `shape` starts with 0.

        States load, merge and share a compute group by their names, so the names have to spell
        every option that the state depends on.
        """
        cells = math.prod(shape) + sum(slot.empty.numel() for slot in self._slots.values())
        if (cells - FLAGS) * 8 > _MAX_STATE_MIB * 2**20:
            raise ValueError(
                f"This {type(self).__name__} would need at least {cells * 8 / 2**20:,.0f} MiB of "
                f"state, and the limit is {_MAX_STATE_MIB} MiB. Use fewer classes, outputs or bins."
            )
        empty = torch.zeros(shape, dtype=dtype, device="cpu")
        self._slots[name] = slot = Slot(empty, shape[0] == 0, merge, stays_on_host)
        device = self.device
        self.add_state(name, [] if slot.grows else empty, "cat" if slot.grows else merge or "sum")
        self._move(device)

    # Reading and changing the state

    def _state(self) -> State:
        after_pending_updates()
        with LOCK:
            own = self.__dict__
            state = [slot.joined(own[name], self.device) for name, slot in self._slots.items()]
        return [part.cpu() for part in state] if self.compute_on_cpu else state

    def _with_batch(self, batch: State) -> Commit:
        """What adds a batch's state to this one. The caller holds the lock."""
        # Writing to the dict spares each step a dozen microseconds in nn.Module.__setattr__.
        own, device = self.__dict__, batch[0].device
        if own["_is_synced"]:
            raise TorchMetricsUserError(
                "This metric is synced: it holds all processes' totals. Call reset() or unsync()."
            )
        if device != own["_device"]:
            self._move(device)
        new, rows = {"_update_count": own["_update_count"] + 1, "_computed": None}, []
        for (name, slot), part in zip(own["_slots"].items(), batch):  # noqa: B905
            if slot.grows:
                rows.append((own[name], part.cpu() if self.compute_on_cpu else part))
            elif slot.merge:
                new[name] = slot.merge(torch.stack([own[name], part]))
            else:
                new[name] = own[name] + part
        return own, new, rows

    def _move(self, device: torch.device) -> None:
        own, for_rows = self.__dict__, _CPU if self.compute_on_cpu else device
        with LOCK:
            placed = {
                name: slot.moved_to(own[name], for_rows if slot.grows else device)
                for name, slot in self._slots.items()
            }
            own.update(placed, _device=device)

    @contextlib.contextmanager
    def _whole(self) -> Iterator[None]:
        """For stock code that replaces the states one by one: all of it is undone if it fails."""
        after_pending_updates()
        with LOCK:
            before = {**self.__dict__, **self._copy_state_dict()}
            try:
                yield
            except BaseException:
                self.__dict__.update(before)
                raise

    def reset(self) -> None:
        """Forget all batches."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(SlotMetric.reset)(self)
        with self._whole():
            for name, slot in self._slots.items():
                self._defaults[name] = slot.start(self.device)
                if slot.grows:  # The stock method empties a list, and someone may have kept it.
                    self.__dict__[name] = []
            super().reset()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_slots", ()):
            after_pending_updates()
            # A collection hands one metric's state to another, and both may go on to add to it.
            value = _unshared(value)
            if isinstance(value, Tensor) and name == next(iter(self._slots)):
                self.__dict__["_device"] = value.device
        elif name in self._fixed_options() and sys._getframe(1).f_locals.get("self") is not self:
            self._warn_of_assignment(name)
        super().__setattr__(name, value)

    @classmethod
    @functools.cache
    def _fixed_options(cls) -> set[str]:
        """The arguments of our own constructors."""
        makers = (base.__init__ for base in cls.__mro__ if _is_ours(base))  # type: ignore[misc]
        names = {name for maker in makers for name in inspect.signature(maker).parameters}
        return names - {*cls._read_on_use}

    def _warn_of_assignment(self, name: str) -> None:
        kind = type(self)
        if _is_ours(kind) or name not in self.__dict__:  # A subclass may read its own attribute.
            warn(
                f"Setting {name} has no effect: a metric's options are fixed at construction. Make "
                f"a new one, {kind.__name__}(..., {name}=...)."
            )

    def _apply(self, fn: Callable[..., Any], exclude_state: Sequence[str] = ()) -> nn.Module:
        """Take the device from `to`, `half` and their kin, and never the dtype."""
        super()._apply(fn, [*exclude_state, *self._slots, _UNLIKE_ANY_OTHER])
        self._move(self.device)
        self._computed = None
        return self

    # Calls

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        if self._built_in:
            return compilable(update)

        @functools.wraps(update)
        def counted_once(*args: Any, **kwargs: Any) -> None:
            count = self._update_count  # The stock wrapper has counted, and a commit would again.
            call = torch.compiler.disable(update) if torch.compiler.is_compiling() else update
            call(*args, **kwargs)
            self._update_count = count

        return super()._wrap_update(counted_once)

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        # Unlike the stock wrapper, this one leaves no sync behind after an error.
        @functools.wraps(compute)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return torch.compiler.disable(wrapped)(*args, **kwargs)
            if self._computed is not None:
                return self._computed
            with self._all_processes():
                value = compute(*args, **kwargs)
            self._computed = value if self.compute_with_cache else None
            return value

        return wrapped

    def _remember(self, batch_value: Any) -> Any:
        self.__dict__["_forward_cache"] = batch_value  # Lightning logs this.
        return batch_value

    # Several processes

    @contextlib.contextmanager
    def _all_processes(self) -> Iterator[None]:
        was_synced = self._is_synced
        self.sync(self.dist_sync_fn, should_sync=self._to_sync and not was_synced)
        try:
            yield
        finally:
            self.unsync(self._is_synced and self._should_unsync and not was_synced)

    def _step_route(self) -> Route | None:
        """How `forward` reaches the other processes, if it has to."""
        if not (self.dist_sync_on_step and self.distributed_available_fn()):
            return None
        return Route(self.dist_sync_fn or gather_all_tensors, self.process_group, self.device)

    def _synced(self, state: State, route: Route) -> State:
        pairs = zip(self._slots.values(), state, strict=True)
        return [slot.synced(part, route) for slot, part in pairs]

    def _sync_dist(
        self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None
    ) -> None:
        route = Route(dist_sync_fn, process_group or self.process_group, self.device)
        synced = {}
        for name, slot in self._slots.items():
            part = slot.synced(slot.joined(self.__dict__[name], self.device), route)
            synced[name] = [part] if slot.grows else part
        reductions = self._reductions
        self._reductions = {name: reductions[name] for name in self._users_states()}
        try:
            super()._sync_dist(dist_sync_fn, process_group)
        finally:
            self._reductions = reductions
        self.__dict__.update(synced)

    def _users_states(self) -> list[str]:
        """Those that a subclass has made with `add_state`."""
        return [name for name in self.metric_state if name not in self._slots]

    def _copy_state_dict(self) -> dict[str, Any]:
        if self._users_states():
            return super()._copy_state_dict()
        return {name: _unshared(self.__dict__[name]) for name in self._slots}

    # Merging, saving and loading

    @property
    def metric_state(self) -> dict[str, Any]:
        """The states by name."""
        after_pending_updates()
        return {name: getattr(self, name) for name in self._defaults if name != _UNLIKE_ANY_OTHER}

    @property
    def update_count(self) -> int:
        """The number of batches since the last `reset`."""
        after_pending_updates()
        return self._update_count

    @property
    def update_called(self) -> bool:
        """Whether there has been a batch since the last `reset`."""
        return self.update_count > 0

    def persistent(self, mode: bool = False) -> None:
        """Whether `state_dict` holds the states."""
        self._persistent.update(dict.fromkeys(self.metric_state, mode))

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the state of a metric with the same options, as if this one had seen its batches."""
        other = getattr(incoming_state, "metric_state", incoming_state)
        if not isinstance(other, dict) or other.keys() != self.metric_state.keys():
            got = list(other) if isinstance(other, dict) else type(other).__name__
            raise ValueError(
                f"Cannot merge states that were counted with different options: expected "
                f"{list(self.metric_state)}, got {got}."
            )
        self._check_shapes(other)
        if isinstance(incoming_state, Metric) and not self._scores_like(incoming_state):
            raise ValueError(
                f"Cannot merge states that were counted with different options: this "
                f"{type(self).__name__} and the other have parameters of their own, which differ."
            )
        with self._whole():
            growing = [name for name, slot in self._slots.items() if slot.grows]
            rows = {name: self.__dict__[name] + list(other[name]) for name in growing}
            self._reduce_states(other)
            self.__dict__.update(rows)  # The stock order, theirs first, is meant for `forward`.
            self._move(self.device)
            self._update_count += getattr(incoming_state, "update_count", 1)
            self._computed = None

    def _scores_like(self, other: Metric) -> bool:
        """False if a user's formula has shaped the other's state in another way than this one's."""
        return True

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        placed = {
            name: slot.moved_to(incoming_state[name], self.device)
            for name, slot in self._slots.items()
            if not slot.grows
        }
        super()._reduce_states(incoming_state | placed | {_UNLIKE_ANY_OTHER: math.nan})

    def _check_shapes(self, states: dict[str, Any]) -> None:
        for name, slot in self._slots.items():
            if not slot.grows and states[name].shape != slot.empty.shape:
                raise ValueError(
                    f"{name} needs the shape {slot.empty.shape}, got {states[name].shape}."
                )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        lacking = [prefix + name for name in self._slots if prefix + name not in state_dict]
        if not lacking:
            self._check_shapes({name: state_dict[prefix + name] for name in self._slots})
        elif len(lacking) < len(self._slots):
            # Loading a part would mix two streams. The last argument collects torch's errors.
            args[-1].append(f"The state was counted with different options: it lacks {lacking}.")
            return
        with self._whole():
            super()._load_from_state_dict(state_dict, prefix, *args)
            self._move(self.device)
            self._computed = None


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("deepml.")


def _unshared(held: Held) -> Held:
    return list(held) if isinstance(held, list) else held

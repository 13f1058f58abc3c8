"""The torchmetrics contract. No other module touches that library's private names."""

import contextlib
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.utilities.exceptions import TorchMetricsUserError
from torchmetrics.wrappers.abstract import WrapperMetric

from deepml._batch.devices import moved, on_host
from deepml._batch.tally import FLAGS, OUTSIDE_UNIT, Vote, read_flags
from deepml._engine import collectives, faults
from deepml._engine.commits import LOCK, Change, all_at_once
from deepml._engine.slips import Watch
from deepml._engine.source import Source
from deepml._extras import require

# One tensor for each declared state. The first is a tally, and so starts with the flags.
State = Sequence[Tensor]
Merge = Callable[[Tensor], Tensor]

_MAX_STATE_MIB = 256


class StreamingMetric(Metric):
    """A metric whose state is a value: a batch is measured on its own, then merged in.

    A subclass declares its states, and gives `_measure` (a batch's state) and `_value` (a state's
    score). States are replaced and never changed in place, because a `MetricCollection` or a
    loaded checkpoint may hold the same tensors.
    """

    is_differentiable: bool | None = False
    higher_is_better: bool | None = True
    full_state_update: bool | None = False

    __jit_unused_properties__: ClassVar[list[str]] = [
        *Metric.__jit_unused_properties__,
        *("_tally", "confusion_matrix"),
    ]

    _from_logits: bool | None = None
    _bad_values = faults.LABELS_OUT_OF_RANGE
    # Whether `_measure` and `_value` tell all: a user's subclass may override the public methods.
    _built_in = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._built_in = all(map(is_ours, (cls.update, cls.compute, cls.forward)))
        if is_ours(cls.forward) and not is_ours(cls.update):
            # That `update` may take other arguments than preds and target.
            cls.forward = cls._stock_forward  # type: ignore[method-assign]

    def __init__(self, **kwargs: Any) -> None:
        # A cached value goes stale on a load, and skips a sync that other processes wait for.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self._empty: dict[str, Tensor] = {}
        self._merges: dict[str, Merge] = {}
        self._growing: set[str] = set()
        self._outside_before: Tensor | int = 0
        self._watch = Watch()
        if not self._built_in:
            self._keep_apart()

    def _keep_apart(self) -> None:
        """Stay out of a collection's compute groups: a user's code shapes this state too."""
        self._defaults = _UnlikeAnyOther(self._defaults)

    @abstractmethod
    def _measure(self, source: Source) -> State: ...

    @abstractmethod
    def _value(self, state: State, logits: Vote) -> Any: ...

    def _declare(
        self, name: str, *shape: int, dtype: torch.dtype = torch.int64, merge: Merge | None = None
    ) -> None:
        """Add a state. It is summed, unless `merge` reduces a stack or `shape` starts with 0.

        A `MetricCollection` merges metrics whose states have equal names and look alike after one
        batch, so the name has to spell every option that the state depends on.
        """
        cells = math.prod(shape) + sum(empty.numel() for empty in self._empty.values())
        if (cells - FLAGS) * 8 > _MAX_STATE_MIB * 2**20:
            raise ValueError(
                f"This {type(self).__name__} would need at least {cells * 8 / 2**20:,.0f} MiB of "
                f"state, and the limit is {_MAX_STATE_MIB} MiB. Use fewer classes, outputs or bins."
            )
        self._empty[name] = torch.zeros(shape, dtype=dtype, device="cpu")
        if shape[0] == 0:
            self._growing.add(name)
            self.add_state(name, [], "cat")
        else:
            self.add_state(name, self._empty[name], merge or "sum")
        if merge:
            self._merges[name] = merge
        self._move(self.device)

    def update(self, preds: Any, target: Any) -> None:
        """Add a batch. If it is refused, the state stays as it was."""
        self._add(Source(preds, target))

    def _add(self, source: Source) -> State:
        batch = self._measure(source)
        if source.suspects:
            self._watch.look(source.suspects, source.labels)
        self._commit(batch)
        return batch

    def compute(self) -> Any:
        """The value of all batches since the last `reset`, over all processes."""
        with self._reading() as (state, logits):
            return faults.finished(self._value(state, logits), state[0])

    @torch.jit.unused
    def forward(self, preds: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        """Add a batch, as `update` does, and return that batch's own value."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(StreamingMetric.forward)(
                self, preds, target, *args, **kwargs
            )
        if not self._built_in:
            return self._stock_forward(preds, target, *args, **kwargs)
        batch = self._add(self._source(preds, target, *args, **kwargs))
        stream = self._tally
        if self.dist_sync_on_step and self.distributed_available_fn():
            sync = self.dist_sync_fn or gather_all_tensors, self.process_group
            stream = collectives.total(stream[:FLAGS], *sync, self.device)
            batch = [self._combined(*item, *sync) for item in zip(self._empty, batch, strict=True)]
        value = faults.finished(self._value(batch, self._vote(stream)), batch[0])
        self.__dict__["_forward_cache"] = value  # Lightning logs this.
        return value

    def _source(self, preds: Any, target: Any) -> Source:
        return Source(preds, target)

    @torch.jit.unused
    def _stock_forward(self, *args: Any, **kwargs: Any) -> Any:
        """The stock `forward` resets the state first, and an error there would lose it."""
        with self._whole():
            self._outside_before = self._tally[OUTSIDE_UNIT]
            value = super().forward(*args, **kwargs)
            self._outside_before = 0
        return value

    def _commit(self, batch: State) -> None:
        with LOCK:
            all_at_once(self._changes(batch))

    def _changes(self, batch: State) -> list[Change]:
        """What adds a batch's state to this one. The caller holds the lock."""
        if self._is_synced:
            raise TorchMetricsUserError(
                "This metric is synced: it holds all processes' totals. Call reset() or unsync()."
            )
        # Writing to the dict spares each step a dozen microseconds in nn.Module.__setattr__.
        own, device = self.__dict__, batch[0].device
        if device != own["_device"]:
            self._move(device)
        new = {"_update_count": own["_update_count"] + 1, "_computed": None}
        changes: list[Change] = [partial(own.update, new)]
        for name, part in zip(self._empty, batch):  # noqa: B905
            if name in self._growing:
                changes.append(
                    partial(own[name].append, part.cpu() if self.compute_on_cpu else part)
                )
            elif name in self._merges:
                new[name] = self._merges[name](torch.stack([own[name], part]))
            else:
                new[name] = own[name] + part
        return changes

    @property
    def _tally(self) -> Tensor:
        return self.__dict__[next(iter(self._empty))]

    def _state(self) -> State:
        with LOCK:
            state = [self._joined(name) for name in self._empty]
        return [part.cpu() for part in state] if self.compute_on_cpu else state

    def _joined(self, name: str) -> Tensor:
        state = self.__dict__[name]
        if not isinstance(state, list):
            return state
        return torch.cat(state) if state else _moved(self._empty[name], self.device)

    def _vote(self, tally: Tensor) -> Vote:
        if self._from_logits is not None:
            return self._from_logits
        if on_host(tally):
            return bool(read_flags(tally)[OUTSIDE_UNIT] or self._outside_before)
        return tally[OUTSIDE_UNIT] + self._outside_before > 0

    @contextlib.contextmanager
    def _reading(self) -> Iterator[tuple[State, Vote]]:
        """The checked state of all processes, and whether it came from logits."""
        with self._all_processes():
            state = self._state()
            tally = state[0][:FLAGS].cpu()
            faults.report(tally.tolist(), type(self).__name__, self._bad_values, self._from_logits)
            yield state, bool(self._vote(tally))

    @contextlib.contextmanager
    def _all_processes(self) -> Iterator[None]:
        was_synced = self._is_synced
        self.sync(self.dist_sync_fn, should_sync=self._to_sync and not was_synced)
        try:
            yield
        finally:
            self.unsync(self._is_synced and self._should_unsync and not was_synced)

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(update)
        def wrapped(*args: Any, **kwargs: Any) -> None:
            if torch.compiler.is_compiling():
                return torch.compiler.disable(update)(*args, **kwargs)
            return update(*args, **kwargs)

        @functools.wraps(update)
        def counted_once(*args: Any, **kwargs: Any) -> None:
            count = self._update_count  # The stock wrapper has counted, and `_commit` would again.
            wrapped(*args, **kwargs)
            self._update_count = count

        return wrapped if self._built_in else super()._wrap_update(counted_once)

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        # Unlike the stock wrapper, this one leaves no sync behind after an error.
        @functools.wraps(compute)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self._computed is not None:
                return self._computed
            with self._all_processes():
                value = compute(*args, **kwargs)
            self._computed = value if self.compute_with_cache else None
            return value

        return wrapped

    def _combined(self, name: str, part: Tensor, gather: Callable[..., Any], group: Any) -> Tensor:
        route = gather, group, self.device
        if name in self._growing:
            # Every process has to send the same dtype, also one that saw no data.
            return torch.cat(
                collectives.gathered(part.to(_moved(self._empty[name], part.device).dtype), *route)
            )
        if name in self._merges:
            return self._merges[name](torch.stack(collectives.gathered(part, *route)))
        return collectives.total(part, *route)

    def _sync_dist(
        self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None
    ) -> None:
        group = process_group or self.process_group
        for name in self._empty:
            state = self._combined(name, self._joined(name), dist_sync_fn, group)
            setattr(self, name, [state] if name in self._growing else state)
        reductions = self._reductions
        self._reductions = {key: fn for key, fn in reductions.items() if key not in self._empty}
        try:
            super()._sync_dist(dist_sync_fn, process_group)  # States that a subclass has added.
        finally:
            self._reductions = reductions

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the state of a metric with the same options, as if this one had seen its batches."""
        other = getattr(incoming_state, "metric_state", incoming_state)
        if not isinstance(other, dict) or set(other) != set(self._defaults):
            got = list(other) if isinstance(other, dict) else type(other).__name__
            raise ValueError(
                f"Cannot merge states that were counted with different options: expected "
                f"{list(self._defaults)}, got {got}."
            )
        self._check_shapes(other)
        if isinstance(incoming_state, Metric):
            self._check_formula(incoming_state)
        with self._whole():
            rows = {name: self.__dict__[name] + list(other[name]) for name in self._growing}
            self._reduce_states(other)
            self.__dict__.update(rows)  # The stock order, theirs first, is meant for `forward`.
            self._move(self.device)
            self._update_count += getattr(incoming_state, "update_count", 1)
            self._computed = None

    def _check_formula(self, other: Metric) -> None:
        """Refuse a metric whose state has these names, but came from another formula of a user."""

    @contextlib.contextmanager
    def _whole(self) -> Iterator[None]:
        """For stock code that replaces the states one by one: all of it is undone if it fails."""
        with LOCK:
            before = {**self.__dict__, **self._copy_state_dict()}
            try:
                yield
            except BaseException:
                self.__dict__.update(before)
                raise

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        fixed = self._empty.keys() - self._growing
        moved = {name: _moved(incoming_state[name], self.device) for name in fixed}
        super()._reduce_states(incoming_state | moved)

    def _copy_state_dict(self) -> dict[str, Any]:
        if len(self._defaults) > len(self._empty):
            return super()._copy_state_dict()
        return {name: _unshared(self.__dict__[name]) for name in self._empty}

    def _check_shapes(self, states: dict[str, Any]) -> None:
        for name, empty in self._empty.items():
            if name not in self._growing and states[name].shape != empty.shape:
                raise ValueError(f"{name} needs the shape {empty.shape}, got {states[name].shape}.")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        found = {
            name: state_dict[prefix + name] for name in self._empty if prefix + name in state_dict
        }
        if len(found) == len(self._empty):
            self._check_shapes(found)
        elif found:
            # Loading a part would mix two streams. The last argument collects torch's errors.
            lacking = [prefix + name for name in self._empty if name not in found]
            args[-1].append(f"The state was counted with different options: it lacks {lacking}.")
            return
        with self._whole():
            super()._load_from_state_dict(state_dict, prefix, *args)
            self._move(self.device)
            self._computed = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_watch": Watch(), **state})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_empty", ()):
            # A collection hands one metric's state to another, and both may go on to add to it.
            value = _unshared(value)
            if isinstance(value, Tensor) and name == next(iter(self._empty)):
                self.__dict__["_device"] = value.device
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[..., Any], exclude_state: Sequence[str] = ()) -> nn.Module:
        """Take the device from `to`, `half` and their kin, and never the dtype."""
        super()._apply(fn, [*exclude_state, *self._empty])
        self._move(self.device)
        self._computed = None
        return self

    def _move(self, device: torch.device) -> None:
        own = self.__dict__
        for name, empty in self._empty.items():
            if name in self._growing:
                rows = [part for part in own[name] if device.type == "meta" or not part.is_meta]
                own[name] = rows if self.compute_on_cpu else _moved(rows, device)
            else:
                own[name] = _moved(empty if own[name].is_meta else own[name], device)
        own["_device"] = device

    def reset(self) -> None:
        """Forget all batches."""
        for name, empty in self._empty.items():
            self._defaults[name] = [] if name in self._growing else _moved(empty, self.device)
        self._watch.restart()
        with self._whole():
            # The stock method empties lists in place, and someone may have kept them.
            self.__dict__.update({name: [] for name in self._growing})
            super().reset()

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot a value or a list of values, by default `compute()`. Returns (figure, axes)."""
        require("matplotlib", "Plotting")
        return self._plot(val, ax)


class _UnlikeAnyOther(dict[str, Any]):
    def keys(self) -> Any:
        """A collection first compares these, and an iterator equals nothing."""
        return iter(self)


def _unshared(state: Any) -> Any:
    return list(state) if isinstance(state, list) else state


def _moved(state: Any, device: torch.device) -> Any:
    if isinstance(state, list):
        return [_moved(part, device) for part in state]
    if state.dtype == torch.uint8:  # Text, which only the host reads.
        return state.cpu()
    return moved(state, device)


def is_ours(code: Any) -> bool:
    return code.__module__.startswith("deepml.")


def is_built_in(metric: object) -> bool:
    return isinstance(metric, StreamingMetric) and metric._built_in


def grows(module: nn.Module) -> bool:
    """Whether the state grows with the data, here or in a wrapped metric."""
    states = (state for metric in _metrics(module) for state in metric._defaults.values())
    return any(isinstance(state, list) for state in states)


@contextlib.contextmanager
def computing(module: nn.Module, *, sync: bool) -> Iterator[None]:
    """Make `compute` of any metric local, or else safe for a process that saw no data."""
    before = [(metric, metric._to_sync, metric.dist_sync_fn) for metric in _metrics(module)]
    for metric, to_sync, gather in before:
        metric._to_sync, metric._computed = to_sync and sync, None
        if not isinstance(metric, StreamingMetric):
            metric.dist_sync_fn = gather or collectives.gather_any_shapes
    try:
        yield
    finally:
        for metric, to_sync, gather in before:
            metric._to_sync, metric.dist_sync_fn = to_sync, gather
            if not sync:
                metric._computed = None


def _metrics(module: nn.Module) -> list[Metric]:
    """Wrappers leave the syncing to the metrics inside them."""
    found = (part for part in module.modules() if isinstance(part, Metric))
    return [metric for metric in found if not isinstance(metric, WrapperMetric)]

"""The base of all our metrics: a `torchmetrics.Metric` whose state is updated in place.

A metric owns one buffer for each state of fixed size, and adds to it in place. So a CUDA graph that
has captured an update goes on counting, also after `reset`. Whatever else enters or leaves the
metric is copied. Only this package relies on torchmetrics' private names.
"""

import contextlib
import functools
import inspect
import math
import sys
import traceback
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_sum
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.utilities.exceptions import TorchMetricsUserError
from torchmetrics.wrappers import Running

from deepml._batch.arguments import one_of, refuse_stock_arguments
from deepml._batch.devices import is_capturing, moved, on_host
from deepml._batch.options import Settings
from deepml._batch.samples import SampleInfo, forwarded_info
from deepml._batch.tally import FLAGS, OUTSIDE_UNIT, IsLogits, read_flags
from deepml._engine import arguments, faults, overrides
from deepml._engine.collectives import Route
from deepml._engine.compiled import Handle, after_pending_updates
from deepml._engine.input_checks import InputChecker
from deepml._engine.overrides import built_in, is_built_in
from deepml._engine.source import AnySource, Listed, Source, source_of
from deepml._engine.states import LOCK, Merge, State, StateSpec
from deepml._extras import require
from deepml._kernels import fused

M = TypeVar("M", bound="StreamingMetric")

_MAX_STATE_MIB = 256
_CPU = torch.device("cpu")

# A `MetricCollection` updates only one of the metrics whose states look alike after one batch.
# This state is NaN, which looks like nothing else. It is never saved, synced or shown.
_UNLIKE_ANY_OTHER = "unlike_any_other"


class StreamingMetric(Metric):
    """A metric that measures each batch on its own, and then adds it to its state.

    A subclass calls `_declare` for each state, and the first starts with the `FLAGS` fault counts.
    It gives `_measure`, `_value`, and for reports `_scoring` (see `_per_sample.base`).
    """

    __jit_unused_properties__: ClassVar[list[str]] = [
        *Metric.__jit_unused_properties__,
        *("update_count", "update_called", "_tally", "confusion_matrix"),
    ]

    is_differentiable: bool | None = False
    higher_is_better: bool | None = True
    full_state_update: bool | None = False

    _description = ""  # What it is, for `methods_text`. "{0.name}" stands for an attribute.
    _from_logits: bool | None = None
    _bad_values = faults.LABELS_OUT_OF_RANGE
    _sample_info: tuple[str, ...] = ("sample_weight",)  # The further arguments of `update`.
    _names_samples = False  # Whether it asks the Trainer for the samples' places in the data set.
    _reads_names = False  # Whether labels may be strings, which it numbers itself.
    _works_on_host = False
    _read_on_use: tuple[str, ...] = ()  # Options that are attributes, and may be changed.
    _built_in = True  # Whether `update`, `compute` and `forward` are all ours.
    _outside_before: Tensor | int = 0
    # What a user's subclass was called with, if JSON can hold it.
    _subclass_arguments: tuple[list[Any], dict[str, Any]] | None = None

    if TYPE_CHECKING:  # TorchScript would try to compile the annotations.
        _settings: Settings  # Set by the metrics on classes.
        _arguments: dict[str, Any]
        _derived: set[str]
        _handle: Handle
        _can_replay: bool

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if arguments.is_ours(cls) and "__init__" in vars(cls):
            cls.__init__ = arguments.recording(cls.__init__)  # type: ignore[method-assign]
        cls._built_in = all(map(is_built_in, (cls.update, cls.compute, cls.forward)))
        overrides.wrap(cls)

    def __new__(cls: type[M], *args: Any, **kwargs: Any) -> M:
        metric = super().__new__(cls)
        if not arguments.is_ours(cls):
            vars(metric)["_subclass_arguments"] = arguments.for_json(args, kwargs)
        return metric

    def __init__(self, *, sample_weights: bool = False, **kwargs: Any) -> None:
        refuse_stock_arguments(type(self).__name__, kwargs)
        one_of("sample_weights", sample_weights, (False, True))
        before = dict(vars(self))
        # A cached value skips a sync that other processes wait for.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        # A user's class may have another base, whose attributes a pickle has to hold.
        self._inherited = arguments.changed(self, before)
        del vars(self)["update"], vars(self)["compute"]  # They would form a reference cycle.
        self._specs: dict[str, StateSpec] = {}
        self._weighted = bool(sample_weights)
        self._checker = InputChecker()
        if not self._built_in:
            self._keep_apart()

    def _constructed(self, given: dict[str, Any], attributes: Collection[str]) -> None:
        """Note the arguments of our outermost constructor, and the attributes that it has set."""
        grows = any(spec.grows for spec in self._specs.values())
        ours = set(attributes) - vars(self).pop("_inherited")
        vars(self).update(
            _arguments=given,
            _derived=arguments.derived([*ours, "_derived", "_handle", "_can_replay"]),
            _handle=Handle(self, self.device, f"{type(self).__qualname__}{given}"),
            _can_replay=not (grows or self._works_on_host),
        )
        self._place_constants()

    def _wrap_update(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return method  # `overrides` wraps the class's methods, and not each instance's.

    _wrap_compute = _wrap_update  # type: ignore[assignment]

    def _declare(
        self,
        name: str,
        *shape: int,
        dtype: torch.dtype = torch.int64,
        merge: Merge | None = None,
        stays_on_host: bool = False,
    ) -> None:
        """Add a state. It grows by rows if `shape` starts with 0.

        States load, merge and share a compute group by their names, so the names have to spell
        every option that the state depends on.
        """
        if self._weighted and shape[0]:
            name, dtype = f"weighted_{name}", torch.float64
        cells = math.prod(shape) + sum(spec.empty.numel() for spec in self._specs.values())
        if (cells - FLAGS) * 8 > _MAX_STATE_MIB * 2**20:
            raise ValueError(
                f"This {type(self).__name__} would need at least {cells * 8 / 2**20:,.0f} MiB of "
                f"state, and the limit is {_MAX_STATE_MIB} MiB. Use fewer classes, outputs or bins."
            )
        empty = torch.zeros((), dtype=dtype, device="cpu").expand(shape)
        self._specs[name] = spec = StateSpec(empty, shape[0] == 0, merge, stays_on_host)
        vars(self)[name] = [] if spec.grows else spec.allocate(self.device)
        self._defaults[name], self._persistent[name] = [] if spec.grows else empty, False
        self._reductions[name] = dim_zero_cat if spec.grows else merge or dim_zero_sum

    def _keep_apart(self) -> None:
        """Stay out of a collection's compute groups, because a user's code shapes the state."""
        self.add_state(_UNLIKE_ANY_OTHER, torch.full((), math.nan, device="cpu"), "sum")

    # What a subclass gives

    @abstractmethod
    def _measure(self, source: Source) -> State:
        """Return this batch's own state, a tensor for each `_declare`, or raise ValueError."""

    def _measure_list(self, source: Listed) -> State:
        """Return the state of a batch that is a list, by measuring each sample on its own."""
        by_state = zip(self._specs.values(), *source.each(self._measure), strict=True)
        return [spec.merged(parts) for spec, *parts in by_state]

    def _fused_launch(self, source: Source) -> fused.Launch | None:
        """Return a call that adds the batch straight to the buffers, if a fused kernel can."""
        return None

    @abstractmethod
    def _value(self, state: State, logits: IsLogits) -> Any:
        """Return the value of a state, with no wait for a device."""

    # Adding a batch

    @built_in
    def update(self, preds: Any, target: Any, *, sample_weight: Any = None) -> None:
        """Add a batch. If it is refused, the state stays as it was.

        Args:
            sample_weight: A finite weight of 0 or more for each sample. Needs a metric that was
                made with `sample_weights=True`.
        """
        self._feed(preds, target, {} if sample_weight is None else {"sample_weight": sample_weight})

    @built_in
    @torch.jit.unused
    def forward(self, preds: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        """Add a batch, with the arguments of `update`, and return that batch's own value."""
        if not self._built_in:
            return self._stock_forward(preds, target, *args, **kwargs)
        if args or (kwargs and any(name not in self._sample_info for name in kwargs)):
            kwargs = self._update_signature.bind(preds, target, *args, **kwargs).arguments
            del kwargs["preds"], kwargs["target"]
        return self._feed(preds, target, kwargs, scored=True)[0]

    def _feed(self, preds: Any, target: Any, info: dict[str, Any], scored: bool = False) -> Any:
        """Add a batch. If `scored`, return a list that holds the batch's value."""
        if is_dynamo_compiling():
            from deepml._engine import tracing

            return tracing.feed(self, preds, target, info, scored)
        source = self._source(preds, target, info)
        if is_capturing():
            self._refuse_capture(source)
        launch = None
        if not isinstance(source, Source):
            batch = self._measure_list(source)
        elif scored or on_host(source.given) or not (launch := self._fused_launch(source)):
            batch = self._measure(source)
        if source.to_check:
            self._checker.look(source.to_check, source.info)
        if launch:
            return self._add_by(launch, source.given.device)  # type: ignore[union-attr]
        add_together([(self, batch)])
        return [self._batch_result(batch)] if scored else None

    def _add_by(self, launch: fused.Launch, device: torch.device) -> None:
        with LOCK:
            own = self._ready_on(device)
            launch(*map(own.get, own["_specs"]))
            own["_update_count"] += 1

    def _source(self, preds: Any, target: Any, info: dict[str, Any]) -> AnySource:
        """Wrap a batch, with the sample info that was given or that a set has forwarded."""
        source, forwarded = source_of(preds, target), forwarded_info(self)
        if not (info or forwarded):
            return source
        given = {name: info.get(name) for name in self._sample_info}
        if not self._weighted and given.pop("sample_weight", None) is not None:
            raise ValueError(
                f"Got sample_weight, but this {type(self).__name__} takes none. Make it with "
                "sample_weights=True."
            )
        if forwarded:
            missing = [name for name, value in given.items() if value is None]
            given |= {name: getattr(forwarded, name) for name in [*missing, "positions"]}
        source.info = SampleInfo.of(len(source.given), **given)
        return source

    def _zeros(self, device: torch.device) -> list[Tensor]:
        """Return an empty state."""
        return [spec.zeros(device) for spec in self._specs.values()]

    def _graph_members(self) -> tuple[list["StreamingMetric"], bool]:
        """Return the metrics of ours that `_feed` updates, and whether it updates others too."""
        return [self], False

    def _filter_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        """Drop weights that are meant for another member of the calling collection."""
        taken = super()._filter_kwargs(**kwargs)
        if "sample_weight" in taken and not self._weighted and is_built_in(self.update):
            holders = (
                frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe())
            )
            holder = next((each for each in holders if isinstance(each, MetricCollection)), self)
            if any(map(_takes_weights, holder.modules())):
                del taken["sample_weight"]
        return taken

    def _weights(self, source: Source) -> Tensor | None:
        """Return the samples' weights, if this metric was made for them."""
        return source.weights() if self._weighted else None

    def _refuse_capture(self, source: AnySource) -> None:
        if self._works_on_host or (isinstance(source, Source) and on_host(source.given)):
            reason = "it is worked out on the CPU"
        elif not self._can_replay:
            reason = "it keeps a row for each sample"
        else:
            return
        raise RuntimeError(
            f"A CUDA graph cannot replay this {type(self).__name__}'s update, because {reason}. "
            "Update it outside the graph."
        )

    def _ready_on(self, device: torch.device) -> dict[str, Any]:
        """Prepare for a batch, under the lock. Return `__dict__`, which is faster than setattr."""
        own = self.__dict__
        if own["_is_synced"]:
            raise TorchMetricsUserError(
                "This metric is synced: it holds all processes' totals. Call reset() or unsync()."
            )
        if device != own["_device"]:
            self._move(device)
        own["_computed"] = None
        return own

    # Values

    @built_in
    @overrides.synced
    def compute(self) -> Any:
        """Return the value of all batches since the last `reset`, over all processes."""
        return self._stream_value(self._state())

    def _stream_value(self, state: State) -> Any:
        """Return the value of all batches. Faults that the flags show raise or warn here."""
        state, logits = self._checked(state)
        return faults.finished(self._value(state, logits), state[0])

    def _batch_value(self, state: State, route: Route | None) -> Any:
        """Return one batch's value. The whole stream decides whether its scores are logits."""
        stream = self._tally if route is None else route.total(self._tally[:FLAGS])
        return faults.finished(self._value(state, self._is_logits(stream)), state[0])

    def _batch_result(self, batch: State) -> Any:
        """Return what `forward` gives for the batch that was just added."""
        route = None
        if self.dist_sync_on_step and self.distributed_available_fn():
            route = Route(self.dist_sync_fn or gather_all_tensors, self.process_group, self.device)
            batch = list(map(partial(StateSpec.synced, route=route), self._specs.values(), batch))
        value = self.__dict__["_forward_cache"] = self._batch_value(batch, route)  # For Lightning.
        return value

    @property
    def _tally(self) -> Tensor:
        return self.__dict__[next(iter(self._specs))]

    def _is_logits(self, tally: Tensor) -> IsLogits:
        """Tell whether the scores are logits: as stated, or else if any lay outside [0, 1]."""
        if self._from_logits is not None:
            return self._from_logits
        if on_host(tally):
            return bool(read_flags(tally)[OUTSIDE_UNIT] or self._outside_before)
        return tally[OUTSIDE_UNIT] + self._outside_before > 0

    def _checked(self, state: State) -> tuple[State, IsLogits]:
        """Raise or warn of flagged faults. Return the state, and whether it came from logits."""
        if is_capturing():
            raise RuntimeError("A CUDA graph cannot replay compute(), which reads the state.")
        flags = state[0][:FLAGS].cpu()
        faults.report(flags.tolist(), type(self).__name__, self._bad_values)
        if flags[OUTSIDE_UNIT]:
            self._judge_outside_unit(state)
        return state, bool(self._is_logits(flags))

    def _judge_outside_unit(self, state: State) -> None:
        """Raise or warn if scores outside [0, 1] are not what this metric was told to expect."""
        if self._from_logits is False:
            has_threshold = arguments.was_given(self, "threshold")
            name, needs_them = type(self).__name__, self._settings.needs_probabilities
            faults.on_scores_outside_unit(name, needs_them, has_threshold)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot a value or a list of values, by default `compute()`. Returns (figure, axes)."""
        require("matplotlib", "Plotting")
        return self._plot(val, ax)

    # Copying, assigning and moving the state

    def _state(self) -> State:
        """Return a copy of this process's state."""
        after_pending_updates()
        with LOCK:
            own = self.__dict__
            state = [spec.copied(own[name], self.device) for name, spec in self._specs.items()]
        return [part.cpu() for part in state] if self.compute_on_cpu else state

    @property
    def metric_state(self) -> dict[str, Any]:
        """A copy of the states by name."""
        states = states_of(self)
        rows = (name for name, spec in self._specs.items() if spec.grows)
        return states | {name: [part.clone() for part in states[name]] for name in rows}

    def _copy_state_dict(self) -> dict[str, Any]:
        with self._only_users_states():
            own, copies = self.__dict__, super()._copy_state_dict()
            # Rows are never changed, so a new list of them is copy enough.
            specs = self._specs.items()
            return {k: list(own[k]) if s.grows else own[k].clone() for k, s in specs} | copies

    def __setattr__(self, name: str, value: Any) -> None:
        if is_dynamo_compiling():
            return torch.compiler.disable(setattr)(self, name, value)
        if spec := self.__dict__.get("_specs", {}).get(name):
            return self._assign(name, spec, value)
        if name in ("_computed", "_update_count"):  # A collection sets these for every batch.
            return object.__setattr__(self, name, value)
        is_option = name in _fixed_options(type(self))
        if is_option and sys._getframe(1).f_locals.get("self") is not self:
            self._refuse_assignment(name)
        super().__setattr__(name, value)

    def _assign(self, name: str, spec: StateSpec, value: Any) -> None:
        """Copy a value into a state, which follows it to another device."""
        own = self.__dict__
        with LOCK:
            own["_computed"] = None
            if spec.grows:
                own[name] = list(value) if isinstance(value, list) else [value]
                return
            if spec.checked(name, value).device != own["_device"]:
                self._move(value.device)
            own[name].copy_(value.detach() if value.requires_grad else value)

    def _refuse_assignment(self, name: str) -> None:
        kind = type(self)
        if arguments.is_ours(kind) or name not in self.__dict__:  # A subclass may read its own.
            raise AttributeError(
                f"Cannot set {name}: a metric's options are fixed at construction. Make "
                f"a new one, {kind.__name__}(..., {name}=...)."
            )

    def _move(self, device: torch.device) -> None:
        own, for_rows = self.__dict__, _CPU if self.compute_on_cpu else device
        with LOCK:
            placed = {
                name: spec.moved_to(own[name], for_rows if spec.grows else device)
                for name, spec in self._specs.items()
            }
            own.update(placed, _device=next(iter(placed.values())).device)
        self._place_constants()

    def _place_constants(self) -> None:
        if "_handle" in vars(self):
            self._handle.follow(self.device)
        if "_settings" in vars(self):
            fused.place_constants(self._settings, self.device)

    def _apply(self, fn: Callable[..., Any], exclude_state: Sequence[str] = ()) -> nn.Module:
        """Move to the device that `to`, `half` and the like ask for, but keep the dtype."""
        if is_dynamo_compiling():
            return torch.compiler.disable(self._apply)(fn, exclude_state)
        # The last batch's value stays where it is: a CUDA graph may have reused its memory.
        last, self._forward_cache = self._forward_cache, None
        super()._apply(fn, [*exclude_state, *self._specs, _UNLIKE_ANY_OTHER])
        self._move(self.device)
        self._computed, self._forward_cache = None, last
        return self

    def reset(self) -> None:
        """Forget all batches."""
        if is_dynamo_compiling():
            return torch.compiler.disable(StreamingMetric.reset)(self)
        self._checker.restart()
        own, steps = self.__dict__, []
        with self._only_users_states():
            for name, spec in self._specs.items():
                if spec.grows or _is_called_by_running():
                    empty: Any = [] if spec.grows else spec.allocate(self.device)
                    steps.append(partial(own.__setitem__, name, empty))
                else:
                    steps.append(partial(own[name].zero_))
            _all_at_once(steps)
            super().reset()

    @contextlib.contextmanager
    def _only_users_states(self) -> Iterator[None]:
        """Hide our states from stock code, and leave it those that a subclass has added."""
        with LOCK:
            own = self.__dict__
            whole = {table: own[table] for table in ("_defaults", "_reductions")}
            try:
                for table, entries in whole.items():
                    own[table] = {k: v for k, v in entries.items() if k not in self._specs}
                yield
            finally:
                own.update(whole)

    @contextlib.contextmanager
    def _rollback_on_error(self) -> Iterator[None]:
        """Undo stock code that changes the states one by one, if it fails."""
        after_pending_updates()
        with LOCK:
            own, copies = dict(self.__dict__), self._copy_state_dict()
            buffers = [name for name, spec in self._specs.items() if not spec.grows]
            steps = [partial(own[name].copy_, copies.pop(name)) for name in buffers]
            try:
                yield
            except BaseException:
                _all_at_once([*steps, partial(self.__dict__.update, own | copies)])
                raise

    @built_in
    @torch.jit.unused
    def _stock_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run a subclass's `update` and `compute` as torchmetrics does, which resets in between."""
        if is_dynamo_compiling():
            return torch.compiler.disable(self._stock_forward)(*args, **kwargs)
        with self._rollback_on_error():
            self._outside_before = self._tally[OUTSIDE_UNIT].clone()
            try:
                return super().forward(*args, **kwargs)
            finally:
                del self._outside_before

    @property
    def update_count(self) -> int:
        """The number of batches since the last `reset`, without those that a CUDA graph replays."""
        after_pending_updates()
        return self._update_count

    @property
    def update_called(self) -> bool:
        """Whether there has been a batch since the last `reset`."""
        return self.update_count > 0

    # Several processes

    @contextlib.contextmanager
    def _all_processes(self) -> Iterator[None]:
        """Hold the totals of all processes. Unlike `sync_context`, it unsyncs after an error."""
        was_synced = self._is_synced
        try:
            self.sync(self.dist_sync_fn, should_sync=self._to_sync and not was_synced)
            yield
        finally:
            self.unsync(self._is_synced and self._should_unsync and not was_synced)

    def _checked_total(self) -> tuple[State, IsLogits]:
        """Return the checked state of all processes, and whether it came from logits."""
        with self._all_processes():
            return self._checked(self._state())

    def _sync_dist(
        self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None
    ) -> None:
        route = Route(dist_sync_fn, process_group or self.process_group, self.device)
        synced = {
            name: spec.synced(spec.copied(self.__dict__[name], self.device), route)
            for name, spec in self._specs.items()
        }
        reductions = self._reductions
        ours = *self._specs, _UNLIKE_ANY_OTHER
        self._reductions = {name: each for name, each in reductions.items() if name not in ours}
        self._is_synced = True  # From here on, `unsync` has to put the state back.
        try:
            super()._sync_dist(dist_sync_fn, process_group)
        finally:
            self._reductions = reductions
        for name, part in synced.items():
            setattr(self, name, part)

    # Merging, saving and loading

    def persistent(self, mode: bool = False) -> None:
        """Set whether `state_dict` holds the states."""
        self._persistent.update(dict.fromkeys(self._defaults.keys() - {_UNLIKE_ANY_OTHER}, mode))

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the state of a metric with the same options, as if this one had seen its batches."""
        other = states_of(incoming_state)
        names = [name for name in self._defaults if name != _UNLIKE_ANY_OTHER]
        if not isinstance(other, dict) or other.keys() != set(names):
            got = list(other) if isinstance(other, dict) else type(other).__name__
            raise ValueError(
                f"Cannot merge states that were counted with different options: expected "
                f"{names}, got {got}."
            )
        if isinstance(incoming_state, Metric) and not self._scores_like(incoming_state):
            raise ValueError(
                f"Cannot merge states that were counted with different options: this "
                f"{type(self).__name__} and the other have parameters of their own, which differ."
            )
        with self._rollback_on_error():
            growing = [name for name, spec in self._specs.items() if spec.grows]
            rows = {name: self.__dict__[name] + list(other[name]) for name in growing}
            self._reduce_states(other)
            self.__dict__.update(rows)  # The stock order, theirs first, is meant for `forward`.
            self._move(self.device)
            self._update_count += getattr(incoming_state, "update_count", 1)

    def _scores_like(self, other: Metric) -> bool:
        """Tell whether the two states were made by the same formula, where that is a user's."""
        return True

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        placed = {
            name: spec.moved_to(spec.checked(name, incoming_state[name]), self.device)
            for name, spec in self._specs.items()
            if not spec.grows
        }
        super()._reduce_states(incoming_state | placed | {_UNLIKE_ANY_OTHER: math.nan})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        lacking = [prefix + name for name in self._specs if prefix + name not in state_dict]
        if 0 < len(lacking) < len(self._specs):
            # Loading a part would mix two streams. The last argument collects torch's errors.
            args[-1].append(f"The state was counted with different options: it lacks {lacking}.")
            return
        for name, spec in self._specs.items():
            if not (lacking or spec.grows or self.device.type == "meta"):  # The buffers stay.
                state_dict[prefix + name] = moved(state_dict[prefix + name], self.device)
        with self._rollback_on_error():
            super()._load_from_state_dict(state_dict, prefix, *args)
            self._move(self.device)

    def __getnewargs__(self) -> tuple[()]:
        return ()

    def __getstate__(self) -> dict[str, Any]:
        return arguments.pickled(self)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        arguments.restore(self, saved)


def states_of(source: Any) -> Any:
    """Return a metric's states by name, without copying our rows. Anything else stays as it is."""
    if not isinstance(source, StreamingMetric):
        return getattr(source, "metric_state", source)
    after_pending_updates()
    return {k: v for k, v in source._copy_state_dict().items() if k != _UNLIKE_ANY_OTHER}


def add_together(measured: Sequence[tuple[StreamingMetric, State]]) -> None:
    """Add each metric's measured batch to its state: to all of them, or to none."""
    by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    steps: list[partial[Any]] = []
    with LOCK:
        for metric, batch in measured:
            own = metric._ready_on(batch[0].device)
            steps.append(partial(own.__setitem__, "_update_count", own["_update_count"] + 1))
            for (name, spec), part in zip(own["_specs"].items(), batch):  # noqa: B905
                if spec.grows:
                    part = part.cpu() if own["compute_on_cpu"] else part
                    steps.append(partial(own[name].append, part))
                elif spec.merge:
                    steps.append(partial(own[name].copy_, spec.merged([own[name], part])))
                else:
                    by_dtype.setdefault(part.dtype, []).append((own[name], part))
        for pairs in by_dtype.values():
            if len(pairs) == 1:
                steps.append(partial(Tensor.add_, *pairs[0]))
            else:  # On a GPU, this is one launch.
                steps.append(partial(torch._foreach_add_, *zip(*pairs, strict=True)))
        _all_at_once(steps[::-1])


def _all_at_once(steps: Sequence[partial[Any]]) -> None:
    """Run C calls with no Python code between them, so that Ctrl-C cannot split them."""
    list(map(partial.__call__, steps))


@functools.cache
def _fixed_options(kind: Any) -> set[str]:
    return arguments.defaults(arguments.our_base(kind)).keys() - set(kind._read_on_use)


def _takes_weights(module: nn.Module) -> bool:
    if isinstance(module, StreamingMetric) and is_built_in(module.update):
        return module._weighted
    return isinstance(module, Metric) and "sample_weight" in module._update_signature.parameters


def _is_called_by_running() -> bool:
    """Tell whether the caller is torchmetrics' `Running`, which keeps the old buffers."""
    frame, its_file = inspect.currentframe(), Running.update.__code__.co_filename
    while frame and frame.f_code.co_filename != its_file:
        frame = frame.f_back
    return frame is not None

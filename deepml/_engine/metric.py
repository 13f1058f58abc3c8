"""The way of a batch through a metric: read it, measure it, merge it in."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from deepml._batch.arguments import one_of
from deepml._batch.named_labels import as_names
from deepml._batch.options import Settings
from deepml._batch.samples import SampleInfo
from deepml._engine.adapter import SlotMetric
from deepml._engine.collectives import Route
from deepml._engine.commits import LOCK, all_at_once
from deepml._engine.slips import Watch
from deepml._engine.source import AnySource, Listed, Source, source_of
from deepml._engine.state import State
from deepml._extras import require

F = TypeVar("F", bound=Callable[..., Any])

# A set's sample info, on its way past wrappers and overrides to the metrics that it is meant for.
_LENT: ContextVar[tuple[list[nn.Module], SampleInfo] | None] = ContextVar("lent", default=None)


def built_in(method: F) -> F:
    """Marks a method of ours, to tell it from a user's override."""
    vars(method)["is_built_in"] = True
    return method


def is_built_in(method: Any) -> bool:
    return getattr(method, "is_built_in", False)


class StreamingMetric(SlotMetric):
    """A metric whose state is a value: a batch is measured on its own, then merged in.

    A subclass declares its slots, and gives `_measure` (a batch's state) and the value of a state.
    """

    # How it counts a batch, if it does.
    _settings: Settings
    # Whether it asks the Trainer for the samples' places in the data set.
    _names_samples = False
    # Whether labels may be strings, which it has to number before they become a source.
    _reads_names = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._built_in = all(map(is_built_in, (cls.update, cls.compute, cls.forward)))
        if is_built_in(cls.forward) and not is_built_in(cls.update):
            # That `update` may take other arguments than preds and target.
            cls.forward = cls._stock_forward  # type: ignore[method-assign]

    def __init__(self, *, sample_weights: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        one_of("sample_weights", sample_weights, (False, True))
        self._weighted = bool(sample_weights)
        self._watch = Watch()

    def _declare(self, name: str, *shape: int, **options: Any) -> None:
        """With sample weights, a slot of fixed size is float64, under a name of its own."""
        if self._weighted and shape[0]:
            name, options["dtype"] = f"weighted_{name}", torch.float64
        super()._declare(name, *shape, **options)

    @abstractmethod
    def _measure(self, source: Source) -> State: ...

    def _measure_list(self, source: Listed) -> State:
        """What the samples give one by one."""
        by_slot = zip(self._slots.values(), *source.each(self._measure), strict=True)
        return [slot.merged(parts) for slot, *parts in by_slot]

    @abstractmethod
    def _stream_value(self, state: State) -> Any:
        """The value of all batches. It may look at the state, and raise or warn."""

    @abstractmethod
    def _batch_value(self, state: State, route: Route | None) -> Any:
        """The value of the batch just added, with no wait for a device."""

    def _weights(self, source: Source) -> Tensor | None:
        """(N,), if this metric was built for them."""
        return source.weights() if self._weighted else None

    @built_in
    def update(self, preds: Any, target: Any, *, sample_weight: Any = None) -> None:
        """Add a batch. If it is refused, the state stays as it was.

        Args:
            sample_weight: A finite weight of 0 or more for each sample. Needs a metric that was
                made with `sample_weights=True`.
        """
        self._add(self._source(preds, target, sample_weight=sample_weight))

    @built_in
    def compute(self) -> Any:
        """The value of all batches since the last `reset`, over all processes."""
        with self._all_processes():
            return self._stream_value(self._state())

    @built_in
    @torch.jit.unused
    def forward(self, preds: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        """Add a batch, with the arguments of `update`, and return that batch's own value."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(StreamingMetric.forward)(
                self, preds, target, *args, **kwargs
            )
        if not self._built_in:
            return self._stock_forward(preds, target, *args, **kwargs)
        return value_of_batch(self, self._add(self._source(preds, target, *args, **kwargs)))

    @built_in
    @torch.jit.unused
    def _stock_forward(self, *args: Any, **kwargs: Any) -> Any:
        """The stock `forward` resets the state first, and an error there would lose it."""
        with self._whole(), self._remembering_the_stream():
            return super().forward(*args, **kwargs)

    def _remembering_the_stream(self) -> contextlib.AbstractContextManager[None]:
        """Keeps what a batch's value needs to know of the earlier ones, through that reset."""
        return contextlib.nullcontext()

    def _source(self, preds: Any, target: Any, *, sample_weight: Any = None) -> AnySource:
        """Takes the arguments of `update`."""
        if sample_weight is None and _LENT.get() is None:
            return source_of(preds, target)
        return self._source_with(preds, target, sample_weight=sample_weight)

    def _source_with(self, preds: Any, target: Any, **given: Any) -> AnySource:
        """`given` has all the sample info that this metric uses, with None for what is missing."""
        if not self._weighted and given.pop("sample_weight", None) is not None:
            self._watch.warn_once(
                f"This {type(self).__name__} ignores sample_weight. Make it with "
                "sample_weights=True."
            )
        if lent := lent_to(self):
            missing = [name for name, value in given.items() if value is None]
            given |= {name: getattr(lent, name) for name in [*missing, "positions"]}
        source = source_of(preds, target)
        source.info = SampleInfo.of(len(source.given), **given)
        return source

    def _add(self, source: AnySource) -> State:
        batch = self._measure(source) if isinstance(source, Source) else self._measure_list(source)
        if source.suspects:
            self._watch.look(source.suspects, source.info)
        with LOCK:
            attributes, new, rows = commit = self._with_batch(batch)
            if rows:
                all_at_once([commit])
            else:
                attributes.update(new)  # One step as it is, and a small batch feels the difference.
        return batch

    def _commit(self, batch: State) -> None:
        commit_together([(self, batch)])

    def reset(self) -> None:
        """Forget all batches."""
        self._watch.restart()
        super().reset()

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot a value or a list of values, by default `compute()`. Returns (figure, axes)."""
        require("matplotlib", "Plotting")
        return self._plot(val, ax)


# What a set of metrics needs of its members. These are functions, so that users do not see them.


def takes_source(metric: Any) -> bool:
    """Whether `measure` does all that this metric's `update` would."""
    return isinstance(metric, StreamingMetric) and all(
        map(is_built_in, (metric.update, metric.forward))
    )


def is_all_ours(metric: Any) -> bool:
    return isinstance(metric, StreamingMetric) and metric._built_in


def is_weighted(metric: Any) -> bool:
    return isinstance(metric, StreamingMetric) and metric._weighted


def names_samples(metric: Any) -> bool:
    return isinstance(metric, StreamingMetric) and metric._names_samples


def needs_own_source(metric: StreamingMetric, preds: Any, target: Any) -> bool:
    return metric._reads_names and not (as_names(preds) is None and as_names(target) is None)


def detail(metric: StreamingMetric) -> tuple[bool, bool]:
    """The most detailed count should go first, because the others can be derived from it."""
    settings = vars(metric).get("_settings")
    return (settings.per_image, settings.classes is not None) if settings else (False, False)


def measure(metric: StreamingMetric, source: AnySource) -> State:
    return metric._measure(source) if isinstance(source, Source) else metric._measure_list(source)


def commit_together(measured: Sequence[tuple[StreamingMetric, State]]) -> None:
    with LOCK:
        all_at_once([metric._with_batch(batch) for metric, batch in measured])


def value_of_batch(metric: StreamingMetric, batch: State) -> Any:
    route = metric._step_route()
    state = batch if route is None else metric._synced(batch, route)
    return metric._remember(metric._batch_value(state, route))


@contextlib.contextmanager
def lending(info: SampleInfo, borrowers: list[nn.Module]) -> Iterator[None]:
    token = _LENT.set((borrowers, info))
    try:
        yield
    finally:
        _LENT.reset(token)


def lent_to(borrower: nn.Module) -> SampleInfo | None:
    lent = _LENT.get()
    return lent[1] if lent and any(borrower is each for each in lent[0]) else None

"""The base of the metrics that count faults in their input, and vote on whether it is logits."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor

from deepml._batch.devices import on_host
from deepml._batch.tally import FLAGS, OUTSIDE_UNIT, Vote, read_flags
from deepml._engine import faults
from deepml._engine.collectives import Route
from deepml._engine.metric import StreamingMetric
from deepml._engine.state import State


class FlaggedMetric(StreamingMetric):
    """Its first slot starts with the flags. A subclass gives `_measure` and `_value`."""

    __jit_unused_properties__: ClassVar[list[str]] = [
        *StreamingMetric.__jit_unused_properties__,
        *("_tally", "confusion_matrix"),
    ]

    _from_logits: bool | None = None
    _bad_values = faults.LABELS_OUT_OF_RANGE
    _outside_before: Tensor | int = 0

    @abstractmethod
    def _value(self, state: State, logits: Vote) -> Any: ...

    @property
    def _tally(self) -> Tensor:
        return self.__dict__[next(iter(self._slots))]

    def _vote(self, tally: Tensor) -> Vote:
        if self._from_logits is not None:
            return self._from_logits
        if on_host(tally):
            return bool(read_flags(tally)[OUTSIDE_UNIT] or self._outside_before)
        return tally[OUTSIDE_UNIT] + self._outside_before > 0

    def _checked(self, state: State) -> tuple[State, Vote]:
        """The state, if no fault forbids reading it, and whether it came from logits."""
        flags = state[0][:FLAGS].cpu()
        faults.report(flags.tolist(), type(self).__name__, self._bad_values, self._from_logits)
        return state, bool(self._vote(flags))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[tuple[State, Vote]]:
        """The checked state of all processes."""
        with self._all_processes():
            yield self._checked(self._state())

    def _stream_value(self, state: State) -> Any:
        state, logits = self._checked(state)
        return faults.finished(self._value(state, logits), state[0])

    def _batch_value(self, state: State, route: Route | None) -> Any:
        stream = self._tally if route is None else route.total(self._tally[:FLAGS])
        return faults.finished(self._value(state, self._vote(stream)), state[0])

    @contextlib.contextmanager
    def _remembering_the_stream(self) -> Iterator[None]:
        self._outside_before = self._tally[OUTSIDE_UNIT]
        try:
            yield
        finally:
            self._outside_before = 0

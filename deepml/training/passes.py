"""A training loader as one endless run of batches, whose position a checkpoint can hold."""

from collections.abc import Iterator
from typing import Any

from deepml.training import randomness
from deepml.training.sharding import Batch, Shards


class Passes:
    """Starts the loader again whenever it runs out. `first` is the first pass's `set_epoch`."""

    def __init__(self, shards: Shards, first: int) -> None:
        self.shards = shards
        self._batches: Iterator[Batch] = iter(())
        self._start: dict[str, Any] = {"number": first - 1}
        self._taken = 0

    def draw(self) -> Batch:
        if (batch := next(self._batches, None)) is None:
            shards, number = self.shards, self._start["number"] + 1
            random = randomness.capture(shards.processes.device, shards.generators())
            self._start = {"number": number, "random": random, "workers": shards.has_workers}
            self._batches, self._taken = shards.one_pass(number)[0], 0
            if (batch := next(self._batches, None)) is None:
                raise shards.empty()
        self._taken += 1
        return batch

    def position(self) -> dict[str, Any]:
        state = self.shards.loader.state_dict() if self.shards.is_stateful else None
        return {"start": self._start, "taken": self._taken, "state": state, "deal": self._deal()}

    def seek(self, position: dict[str, Any] | None, epochs_done: int) -> None:
        """Replay a saved pass up to its position. The caller then restores the random state."""
        shards, is_used = self.shards, self._taken > 0
        position = position or {"start": {"number": epochs_done - 1}, "taken": 0, "deal": None}
        self._start, self._taken, self._batches = position["start"], position["taken"], iter(())
        if position["deal"] != self._deal():  # These are other batches, so the next pass begins.
            return
        if self._start["workers"]:
            shards.start_workers()
        else:
            shards.drop_workers()
        randomness.restore(self._start["random"], shards.processes.device, shards.generators())
        skip = 0 if is_used and isinstance(shards.given, Iterator) else self._taken
        self._batches = shards.one_pass(self._start["number"], skip, position["state"])[0]

    def _deal(self) -> list[Any]:
        return [self.shards.processes.count, getattr(self.shards.given, "batch_size", None)]

"""The state of one call of `fit`: what is saved after an epoch, and how it comes back."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Generator, Tensor, nn

from deepml._engine.collectives import gather_objects
from deepml._warnings import warn
from deepml.training import modes, randomness
from deepml.training.callbacks import Callbacks
from deepml.training.checkpoints import (
    Checkpoints,
    check_storable,
    load_weights,
    named_parts,
    plain_values,
    weights_of,
)
from deepml.training.ema import MovingAverage
from deepml.training.journal import History, Monitor, epochs_in
from deepml.training.processes import Processes
from deepml.training.schedule import changed_arguments
from deepml.training.sharding import Batch, Shards
from deepml.training.stepping import Stepper


class Passes:
    """Repeats a loader without end. `first` is the number of the first pass, for `set_epoch`."""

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


# By name, each module's mode in training and each parameter's `requires_grad`.
Switches = dict[str, bool]
# The folders that a Trainer has written to, each with its run's best epoch and first switches.
Folders = dict[Path, tuple[Checkpoints, Monitor, Switches]]


@dataclasses.dataclass
class Run:
    model: nn.Module
    criterion: Any
    stepper: Stepper
    average: MovingAverage
    callbacks: Callbacks
    history: History
    best: Monitor
    loaders: list[Shards]
    passes: Passes | None
    processes: Processes
    keeps_best: bool
    _folder: Checkpoints | None = None
    _best_weights: dict[str, Any] | None = None
    _first: Switches = dataclasses.field(default_factory=dict)

    def open(self, path: Path, resume: bool, known: Folders, held: contextlib.ExitStack) -> None:
        """Start or resume the run in a folder, which stays locked until `held` closes."""
        self.callbacks.check_storable()
        if (scheduler := self._parts()["scheduler"]) is not None:
            check_storable("the scheduler", scheduler.state_dict())
        new = Checkpoints(path), self.best, self._switches()
        folder, earlier, self._first = known.get(path, new)
        saved = self.processes.on_first(lambda: folder.open(resume, held))
        earlier = Monitor(**saved["best"]) if saved else earlier
        if earlier.key != self.best.key:
            raise ValueError(
                f"The run in {path} monitors {earlier.key!r}, not {self.best.key!r}. Keep that "
                "monitor, or choose another checkpoint_dir."
            )
        if saved:
            # If this Trainer wrote the checkpoint, keep the model's current frozen parts and modes.
            self._restore(saved, {} if path in known else saved["switched"])
            self.processes.on_first(lambda: folder.save_if_best(saved))
        else:
            earlier.epochs_without_gain = 0
        self._folder, self.best, self._first = known[path] = folder, earlier, self._first

    def save(self) -> None:
        if folder := self._folder:
            with modes.in_train_mode(self.model):
                contents = self._contents()
                self.processes.on_first(lambda: folder.save(contents))

    def note_if_best(self) -> None:
        if self.keeps_best and not self._folder and self.best.epoch == epochs_in(self.history):
            with modes.in_train_mode(self.model), self.average.in_model(self.model):
                weights, criterion = weights_of(self.model), self._states("criterion")
                self._best_weights = {"model": _copied(weights), **copy.deepcopy(criterion)}

    def restore_best(self) -> None:
        if self._folder and self.best.epoch is not None:
            self._best_weights = self.processes.on_first(self._folder.best_weights)
        if self._best_weights:
            self.average.forget()
            with modes.in_train_mode(self.model):
                load_weights(self.model, self._best_weights["model"])
            self._load_states(self._best_weights, "criterion")

    def _parts(self) -> dict[str, Any]:
        schedule = self.stepper.schedule
        return {
            "criterion": self.criterion if isinstance(self.criterion, nn.Module) else None,
            "optimizer": self.stepper.optimizer,
            "scheduler": None if schedule.function else schedule.scheduler,
            "scaler": self.stepper.scaler,
        }

    def _modules(self) -> nn.Module:
        return nn.ModuleDict({"model": self.model, "criterion": self._parts()["criterion"]})

    def _switches(self) -> Switches:
        with modes.in_train_mode(self.model):
            return {
                name: part.requires_grad if isinstance(part, Tensor) else part.training
                for name, part in named_parts(self._modules()).items()
            }

    def _switch(self, switches: Switches) -> None:
        changed = {}
        for name, part in named_parts(self._modules()).items():
            if isinstance(part, Tensor):
                part.requires_grad = switches.get(name, part.requires_grad)
            elif name in switches:
                changed[part] = switches[name]
        modes.set_modes(self._modules(), changed)

    def _kinds(self) -> dict[str, str]:
        kinds = {key: type(self._parts()[key]).__name__ for key in ("optimizer", "scheduler")}
        return kinds | ({"scheduler": "function"} if self.stepper.schedule.function else {})

    def _states(self, *keys: str) -> dict[str, Any]:
        parts = {key: self._parts()[key] for key in keys}
        return {key: {} if p is None else plain_values(p.state_dict()) for key, p in parts.items()}

    def _load_states(self, saved: dict[str, Any], *keys: str) -> None:
        for key in keys:
            if (part := self._parts()[key]) is not None and saved[key]:
                # ZeRO empties the other processes' entries in the dicts that it is given.
                part.load_state_dict(plain_values(saved[key]))

    def _contents(self) -> dict[str, Any]:
        weights, trained = weights_of(self.model), {}
        if self.average.means:
            with self.average.in_model(self.model):
                weights, trained = _copied(weights_of(self.model)), weights
        if hasattr(self.stepper.optimizer, "consolidate_state_dict"):
            self.stepper.optimizer.consolidate_state_dict()
        device, schedule = self.processes.device, self.stepper.schedule
        return {
            **(self._states(*self._parts()) if self.processes.rank == 0 else {}),
            **({"scheduler": {"total": schedule.total}} if schedule.function else {}),
            "model": weights,
            "trained": trained,
            "average_updates": self.average.updates(self.model) if trained else {},
            # Only the run's own changes, so that a script may go on with other parts frozen.
            "switched": dict(sorted(self._switches().items() - self._first.items())),
            "kinds": self._kinds(),
            "steps": self.stepper.steps,
            "planned_steps": schedule.planned_steps,
            "positions": gather_objects(self.passes and plain_values(self.passes.position())),
            "history": self.history,
            "best": dataclasses.asdict(self.best),
            "callbacks": gather_objects(plain_values(self.callbacks.state_dict())),
            "random": gather_objects(randomness.capture(device, self._generators())),
        }

    def _generators(self) -> list[Generator]:
        return [generator for shards in self.loaders for generator in shards.generators()]

    def _restore(self, saved: dict[str, Any], switches: Switches) -> None:
        schedule = self.stepper.schedule
        # A function makes its scheduler anew, and so may follow any other.
        if (
            saved["kinds"] | ({"scheduler": "function"} if schedule.function else {})
            != self._kinds()
        ):
            raise ValueError(
                f"The checkpoint needs {saved['kinds']}; the Trainer has {self._kinds()}."
            )
        # First, because a callback may bring back the layers and parameter groups that it added.
        rank, states = self.processes.rank, saved["callbacks"]
        self.callbacks.load_state_dict(states[rank if rank < len(states) else 0])
        groups = self.stepper.optimizer.param_groups
        if len(saved["optimizer"].get("param_groups", groups)) > len(groups):
            raise ValueError(
                "The checkpoint's optimizer has more parameter groups than this one. A callback "
                "that adds one needs a state_dict, and a load_state_dict that adds it again."
            )
        if changes := [*changed_arguments(schedule.scheduler, saved["scheduler"])]:
            warn(
                "The run goes on with the checkpoint's schedule, not this scheduler's: "
                f"{'; '.join(dict.fromkeys(changes))}. To extend a run, make lr_scheduler a "
                "function of the optimizer and the number of steps."
            )
        modes.enter_train_mode(self.model)
        self._switch(switches)
        load_weights(self.model, saved["model"])
        self.average.forget()
        if saved["trained"]:
            self.average.load(self.model, saved["average_updates"])
            load_weights(self.model, saved["trained"])
        self._load_states(saved, *self._parts())
        self.history.clear()
        self.history.update(saved["history"])
        self.stepper.steps, schedule.planned_steps = saved["steps"], saved["planned_steps"]
        schedule.resumed_total = saved["scheduler"].get("total", 0)
        if saved["steps"] is None:  # Before version 4, they were not counted.
            estimate = epochs_in(self.history) * (schedule.plan.steps_per_epoch or 0)
            self.stepper.steps = schedule.planned_steps = estimate
        if self.passes:
            positions = saved["positions"]
            self.passes.seek(positions[rank % len(positions)], epochs_in(self.history))
        if rank < len(saved["random"]):
            for shards in self.loaders:
                shards.start_workers()  # That draws a seed, which the saved run had drawn already.
            randomness.restore(saved["random"][rank], self.processes.device, self._generators())
        modes.enter_eval_mode(self.model, self.stepper.optimizer)


def _copied(weights: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
        for key, value in weights.items()
    }

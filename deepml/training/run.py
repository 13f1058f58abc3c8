"""The state of one call of `fit`: what is saved after an epoch, and how it comes back."""

import contextlib
import copy
import dataclasses
from pathlib import Path
from typing import Any

from torch import Tensor, nn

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
from deepml.training.journal import History, epochs_in
from deepml.training.monitor import Monitor
from deepml.training.processes import Processes
from deepml.training.schedule import changed_arguments, changed_own_arguments
from deepml.training.sharding import Shards
from deepml.training.stepping import Stepper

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
    processes: Processes
    keeps_best: bool
    _folder: Checkpoints | None = None
    _best_weights: dict[str, Any] | None = None
    _first: Switches = dataclasses.field(default_factory=dict)

    def open(self, path: Path, resume: bool, known: Folders, held: contextlib.ExitStack) -> None:
        """Take up the run in a folder, which is ours until `held` closes."""
        self.callbacks.check_storable()
        if self.stepper.scheduler is not None:
            check_storable("the scheduler", self.stepper.scheduler.state_dict())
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
            # In a folder that it knows, the Trainer's model has the switches, or its user's newer.
            self._restore(saved, {} if path in known else saved["switched"])
            self.processes.on_first(lambda: folder.save_if_best(saved))
        else:
            earlier.epochs_without_gain = 0
        self._folder, self.best, self._first = known[path] = folder, earlier, self._first

    def save(self) -> None:
        if folder := self._folder:
            with modes.awake(self.model):
                contents = self._contents()
                self.processes.on_first(lambda: folder.save(contents))

    def note_if_best(self) -> None:
        if self.keeps_best and not self._folder and self.best.epoch == epochs_in(self.history):
            with modes.awake(self.model), self.average.in_model(self.model):
                weights, criterion = weights_of(self.model), self._states("criterion")
                self._best_weights = {"model": _copied(weights), **copy.deepcopy(criterion)}

    def restore_best(self) -> None:
        if self._folder and self.best.epoch is not None:
            self._best_weights = self.processes.on_first(self._folder.best_weights)
        if self._best_weights:
            self.average.forget()
            with modes.awake(self.model):
                load_weights(self.model, self._best_weights["model"])
            self._load_states(self._best_weights, "criterion")

    def _parts(self) -> dict[str, Any]:
        return {
            "criterion": self.criterion if isinstance(self.criterion, nn.Module) else None,
            "optimizer": self.stepper.optimizer,
            "scheduler": self.stepper.scheduler,
            "scaler": self.stepper.scaler,
        }

    def _modules(self) -> nn.Module:
        return nn.ModuleDict({"model": self.model, "criterion": self._parts()["criterion"]})

    def _switches(self) -> Switches:
        with modes.awake(self.model):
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
        return {key: type(self._parts()[key]).__name__ for key in ("optimizer", "scheduler")}

    def _states(self, *keys: str) -> dict[str, Any]:
        parts = {key: self._parts()[key] for key in keys}
        return {key: {} if p is None else plain_values(p.state_dict()) for key, p in parts.items()}

    def _load_states(self, saved: dict[str, Any], *keys: str) -> None:
        for key in keys:
            if (part := self._parts()[key]) is not None and saved[key]:
                part.load_state_dict(saved[key])

    def _contents(self) -> dict[str, Any]:
        weights, trained = weights_of(self.model), {}
        if self.average.means:
            with self.average.in_model(self.model):
                weights, trained = _copied(weights_of(self.model)), weights
        return {
            **self._states(*self._parts()),
            "model": weights,
            "trained": trained,
            "unaveraged": self.average.not_yet_averaged(self.model) if trained else [],
            # Only the run's own changes, so that a script may go on with other parts frozen.
            "switched": dict(sorted(self._switches().items() - self._first.items())),
            "kinds": self._kinds(),
            "schedule": self.stepper.schedule_arguments,
            "history": self.history,
            "best": dataclasses.asdict(self.best),
            "callbacks": gather_objects(plain_values(self.callbacks.state_dict())),
            "random": gather_objects(randomness.capture(self.processes.device, self.loaders)),
        }

    def _restore(self, saved: dict[str, Any], switches: Switches) -> None:
        if saved["kinds"] != self._kinds():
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
        self._check_schedule(saved)
        modes.wake(self.model)
        self._switch(switches)
        load_weights(self.model, saved["model"])
        self.average.forget()
        if saved["trained"]:
            self.average.update(self.model, saved["unaveraged"])
            load_weights(self.model, saved["trained"])
        self._load_states(saved, *self._parts())
        self.history.clear()
        self.history.update(saved["history"])
        if rank < len(saved["random"]):
            randomness.restore(saved["random"][rank], self.processes.device, self.loaders)
        modes.rest(self.model, self.stepper.optimizer)

    def _check_schedule(self, saved: dict[str, Any]) -> None:
        changes = [
            *changed_arguments(self.stepper.scheduler, saved["scheduler"]),
            *changed_own_arguments(self.stepper.schedule_arguments, saved["schedule"]),
        ]
        if changes:
            warn(
                "The run goes on with the checkpoint's schedule, not this scheduler's: "
                f"{'; '.join(dict.fromkeys(changes))}. For a new schedule, load the checkpoint's "
                '"model" and use another checkpoint_dir.'
            )
        self.stepper.schedule_arguments |= saved["schedule"]


def _copied(weights: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
        for key, value in weights.items()
    }

"""The state of one call of `fit`: what is saved after an epoch, and how it comes back."""

import contextlib
import copy
import dataclasses
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from deepml._engine.collectives import gather_objects
from deepml._warnings import warn
from deepml.training import randomness
from deepml.training.callbacks import Callbacks
from deepml.training.checkpoints import Checkpoints, load_weights, plain_values, weights_of
from deepml.training.ema import Average
from deepml.training.journal import History, epochs_in
from deepml.training.monitor import Monitor
from deepml.training.processes import Processes
from deepml.training.schedule import changed_arguments, changed_own_arguments
from deepml.training.sharding import Shards
from deepml.training.stepping import Stepper

# The folders that a Trainer has written to, each with the best epoch of its run.
Folders = dict[Path, tuple[Checkpoints, Monitor]]


@dataclasses.dataclass
class Run:
    model: nn.Module
    criterion: Any
    stepper: Stepper
    average: Average
    callbacks: Callbacks
    history: History
    best: Monitor
    loaders: list[Shards]
    processes: Processes
    keeps_best: bool
    _folder: Checkpoints | None = None
    _best_weights: dict[str, Any] | None = None

    def open(self, path: Path, resume: bool, known: Folders, held: contextlib.ExitStack) -> None:
        """Take up the run in a folder, which is ours until `held` closes."""
        folder, earlier = known.get(path, (Checkpoints(path), self.best))
        saved = self.processes.on_first(lambda: folder.open(resume, held))
        earlier = Monitor(**saved["best"]) if saved else earlier
        if earlier.key != self.best.key:
            raise ValueError(
                f"The run in {path} monitors {earlier.key!r}, not {self.best.key!r}. Keep that "
                "monitor, or choose another checkpoint_dir."
            )
        if saved:
            self._restore(saved)
            self.processes.on_first(lambda: folder.save_if_best(saved))
        else:
            earlier.epochs_without_gain = 0
        self._folder, self.best = known[path] = folder, earlier

    def save(self) -> None:
        if folder := self._folder:
            contents = self._contents()
            self.processes.on_first(lambda: folder.save(contents))

    def note_if_best(self) -> None:
        if self.keeps_best and not self._folder and self.best.epoch == epochs_in(self.history):
            with self.average.in_model():
                weights, criterion = weights_of(self.model), self._states("criterion")
                self._best_weights = {"model": _copied(weights), **copy.deepcopy(criterion)}

    def restore_best(self) -> None:
        if self._folder and self.best.epoch is not None:
            self._best_weights = self.processes.on_first(self._folder.best_weights)
        if self._best_weights:
            self.average.forget()
            load_weights(self.model, self._best_weights["model"])
            self._load_states(self._best_weights, "criterion")

    def _parts(self) -> dict[str, Any]:
        return {
            "criterion": self.criterion if isinstance(self.criterion, nn.Module) else None,
            "optimizer": self.stepper.optimizer,
            "scheduler": self.stepper.scheduler,
            "scaler": self.stepper.scaler,
        }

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
        if self.average.exists:
            with self.average.in_model():
                weights, trained = _copied(weights_of(self.model)), weights
        return {
            **self._states(*self._parts()),
            "model": weights,
            "trained": trained,
            "kinds": self._kinds(),
            "schedule": self.stepper.schedule_arguments,
            "history": self.history,
            "best": dataclasses.asdict(self.best),
            "callbacks": gather_objects(plain_values(self.callbacks.state_dict())),
            "random": gather_objects(randomness.capture(self.processes.device, self.loaders)),
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        if saved["kinds"] != self._kinds():
            raise ValueError(
                f"The checkpoint needs {saved['kinds']}; the Trainer has {self._kinds()}."
            )
        self._check_schedule(saved)
        load_weights(self.model, saved["model"])
        self.average.forget()
        if saved["trained"]:
            self.average.update(self.model)  # Its first update is a copy.
            load_weights(self.model, saved["trained"])
        self._load_states(saved, *self._parts())
        self.history.clear()
        self.history.update(saved["history"])
        rank, states = self.processes.rank, saved["callbacks"]
        self.callbacks.load_state_dict(states[rank if rank < len(states) else 0])
        if rank < len(saved["random"]):
            randomness.restore(saved["random"][rank], self.processes.device, self.loaders)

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

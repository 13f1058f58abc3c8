"""The Trainer: epochs, history, and the decisions between them."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from deepml import plotting
from deepml._batch.arguments import one_of, positive_int
from deepml._engine.collectives import gather_objects
from deepml._engine.members import Members
from deepml._warnings import warn
from deepml.metrics.metric_set import MetricSet
from deepml.tracking import Logger
from deepml.training import progress, randomness
from deepml.training.batches import Predict, predict_pair
from deepml.training.checkpoints import Checkpoints, load_weights, plain_values, weights_of
from deepml.training.divergence import FiniteWeights
from deepml.training.epoch import Forward, Training, empty_loader, run_epoch
from deepml.training.loss import Criterion, Loss
from deepml.training.monitor import Monitor, find_monitor
from deepml.training.processes import Processes, choose_device, refuse_sharded
from deepml.training.schedule import changed_arguments
from deepml.training.sharding import Shards, length
from deepml.training.stepping import Stepper, gradient_scaler

Metrics = Mapping[str, nn.Module] | MetricSet | None

_NARROW_DTYPES = {"32": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Trainer:
    """Trains and evaluates a model with exact scores, alone or under `torchrun`.

    A loader gives batches of (inputs, target), each (N, ...).

    Args:
        model: Moved to `device`. It may be compiled, or wrapped in your own DDP.
        optimizer: None if you only evaluate.
        criterion: (preds, target) -> the batch's mean loss.
        device: By default where the model is if that is an accelerator, else the best one there is.
        logger: Gets each epoch's scores.
        progress: Whether to show a bar and a line for each epoch.
        precision: "32", "bf16-mixed" or "16-mixed".
        lr_scheduler: `ReduceLROnPlateau` follows the monitored value.
        lr_scheduler_step_policy: Whether it steps after each "epoch" or each optimizer "step".
        gradient_accumulation_steps: The batches in one optimizer step.
        gradient_clip_max_norm: The largest norm of all gradients together.
        predict: (model, batch) -> (preds, target), for batches or outputs of another form.

    >>> from deepml.metrics import Accuracy
    >>> model = nn.Linear(2, 2)
    >>> batches = [(torch.eye(2), torch.tensor([0, 1]))]
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    >>> trainer = Trainer(model, optimizer, nn.CrossEntropyLoss(), progress=False)
    >>> trainer.fit(batches, batches, epochs=9, metrics={"acc": Accuracy()})["val_acc"][-1]
    1.0
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        criterion: Criterion,
        *,
        device: torch.device | str | int | None = None,
        logger: Logger | None = None,
        progress: bool = True,
        precision: Literal["32", "bf16-mixed", "16-mixed"] = "32",
        lr_scheduler: Any = None,
        lr_scheduler_step_policy: Literal["epoch", "step"] = "epoch",
        gradient_accumulation_steps: int = 1,
        gradient_clip_max_norm: float | None = None,
        predict: Predict | None = None,
    ) -> None:
        one_of("precision", str(precision), tuple(_NARROW_DTYPES))
        if logger is not None and not isinstance(logger, Logger):
            raise TypeError("logger needs the methods log(scores, epoch) and flush().")
        refuse_sharded(model)
        self.device = choose_device(device, model)
        self._stepper = Stepper(
            gradient_scaler(self.device, enabled=precision == "16-mixed"),
            lr_scheduler_step_policy,
            gradient_accumulation_steps,
            gradient_clip_max_norm,
        )
        self.model, self.optimizer, self.criterion = model, optimizer, criterion
        self.lr_scheduler, self.logger = lr_scheduler, logger
        self.history: dict[str, list[float]] = {}
        self._predict, self._narrow = predict or predict_pair, _NARROW_DTYPES[str(precision)]
        self._processes = Processes(self.device)
        self._shows_progress = progress and self._processes.rank == 0
        self._runs: dict[Path, tuple[Checkpoints, Monitor]] = {}
        self._finite = FiniteWeights()
        self._best_epoch: int | None = None
        self._forward()

    def fit(
        self,
        train_loader: Iterable[Any],
        val_loader: Iterable[Any] | None = None,
        epochs: int = 1,
        metrics: Metrics = None,
        *,
        val_metrics: Metrics = None,
        monitor: str | None = None,
        patience: int | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> dict[str, list[float]]:
        """Train, validate after each epoch, and return `history`. The model ends in eval mode.

        Args:
            epochs: How many more to run; with `resume`, how many in all.
            metrics: Scored in both phases, as `train_<key>` and `val_<key>`.
            val_metrics: Scored in validation only.
            monitor: The history key that picks the best epoch: `val_loss`, or else `train_loss`.
            patience: Stop after this many epochs in a row without a new best.
            checkpoint_dir: Gets `last.pt` and `best.pt`.
            resume: Go on from `last.pt`, if it is there.
        """
        epochs = positive_int("epochs", epochs)
        stop_after = math.inf if patience is None else positive_int("patience", patience)
        if self.optimizer is None:
            raise ValueError("fit needs an optimizer.")
        if resume and checkpoint_dir is None:
            raise ValueError("resume=True needs a checkpoint_dir.")
        if val_loader is None and _named(val_metrics):
            raise ValueError("val_metrics needs a val_loader.")
        sets = {"train": self._metric_set(metrics)}
        shards = {"train": self._shards(train_loader, sets["train"], training=True)}
        if val_loader is not None:
            sets["val"] = self._metric_set(metrics, val_metrics)
            shards["val"] = self._shards(val_loader, sets["val"], training=False)
        best = find_monitor(monitor, sets)
        last = epochs if resume else self._epochs_done() + epochs
        self._stepper.start(
            self.optimizer, self.lr_scheduler, best.higher_is_better, last, length(train_loader)
        )
        folder, loaders = None, list(shards.values())
        with contextlib.ExitStack() as run:
            if checkpoint_dir is not None:
                path = Path(checkpoint_dir).resolve()
                folder, best = self._open_run(path, best, resume, loaders, run)
            forward, training = self._forward(), self._training()
            self._finite.look(forward)
            self._best_epoch = best.epoch
            run.callback(self.model.eval)
            if self.logger and self._processes.rank == 0:
                run.callback(self.logger.flush)
            while (done := self._epochs_done()) < last and best.epochs_without_gain < stop_after:
                title, lr = f"epoch {done + 1}/{last}", float(self.optimizer.param_groups[0]["lr"])
                bar = self._title(f"{title} train")
                phases = {
                    "train": run_epoch(forward, shards["train"], sets["train"], done, bar, training)
                }
                self._finite.check(forward, done + 1)
                # Each process has its own BatchNorm statistics, and so a model of its own.
                self._processes.copy_from_first(forward.buffers())
                if "val" in shards:
                    bar = self._title(f"{title} val")
                    phases["val"] = run_epoch(forward, shards["val"], sets["val"], 0, bar)
                scores = {f"{phase}_{k}": v for phase in phases for k, v in phases[phase].items()}
                try:
                    self._record(scores | {"lr": lr}, title)
                finally:  # A logger's failure must not cost the epoch.
                    self._stepper.end_epoch(best.observe(scores, done + 1))
                    self._best_epoch = best.epoch
                    if folder:
                        self._save(folder, best, loaders)
        if self._shows_progress and self._epochs_done() < last:
            progress.say(f"Stopped early: {best.key} was best in epoch {best.epoch}.", {})
        return self.history

    def evaluate(self, loader: Iterable[Any], metrics: Metrics = None) -> dict[str, float]:
        """The loss and the metrics over a loader, each sample counted once. No history is kept."""
        metric_set = self._metric_set(metrics)
        shards = self._shards(loader, metric_set, training=False)
        forward = self._forward()
        self._processes.copy_from_first([*forward.parameters(), *forward.buffers()])
        return run_epoch(forward, shards, metric_set, 0, self._title("evaluate"))

    def plot_history(self, ax: Any = None, *, keys: Iterable[str] | None = None) -> tuple[Any, Any]:
        """Draw a panel for each metric, and mark the best epoch. Returns (figure, list of axes).

        `keys` picks what to draw, such as `["loss", "val_iou", "dice/3"]`.
        """
        return plotting.history(self.history, ax, keys, self._best_epoch)

    def _forward(self, wrapped: bool = False) -> Forward:
        """Without a user's own DDP by default, whose calls would wait for the other processes."""
        parallel = self._users_parallel()
        model = parallel.module if parallel and not wrapped else self.model
        forward = Forward(model, self._predict, Loss(self.criterion), self.device, self._narrow)
        return forward.to(self.device)

    def _users_parallel(self) -> DistributedDataParallel | None:
        wrapper = getattr(self.model, "_orig_mod", self.model)
        return wrapper if isinstance(wrapper, DistributedDataParallel) else None

    def _training(self) -> Training:
        forward = self._forward(wrapped=True)
        if self._processes.count == 1 or self._users_parallel():
            return Training(forward, self._stepper, self._users_parallel())
        parallel = DistributedDataParallel(forward)
        return Training(parallel, self._stepper, parallel)

    def _metric_set(self, metrics: Metrics, more: Metrics = None) -> Members:
        first, second = _named(metrics), _named(more)
        if "loss" in first | second:
            raise ValueError("A metric cannot be named 'loss': that key is the criterion's.")
        for key in first.keys() & second.keys():
            if first[key] is not second[key]:
                raise ValueError(f"metrics and val_metrics both have a metric named {key!r}.")
        return Members(first | second).to(self.device)

    def _shards(self, loader: Iterable[Any], metrics: Members, training: bool) -> Shards:
        if self._processes.count == 1 and length(loader) == 0:
            raise empty_loader("training" if training else "evaluation")
        indexed = metrics.wants_positions
        return Shards(loader, self._processes, training=training, indexed=indexed)

    def _title(self, title: str) -> str | None:
        return title if self._shows_progress else None

    def _epochs_done(self) -> int:
        return len(self.history.get("train_loss", ()))

    def _record(self, scores: dict[str, float], title: str) -> None:
        done = self._epochs_done()
        # NaN stands for the epochs in which a key was not scored, so that all lists line up.
        self.history.update(
            {
                key: [*self.history.get(key, [math.nan] * done), scores.get(key, math.nan)]
                for key in self.history | scores
            }
        )
        if self.logger and self._processes.rank == 0:
            self.logger.log(scores, done + 1)
            self.logger.flush()
        if self._shows_progress:
            progress.say(title, {key: score for key, score in scores.items() if key != "lr"})

    def _open_run(
        self,
        path: Path,
        best: Monitor,
        resume: bool,
        loaders: list[Shards],
        run: contextlib.ExitStack,
    ) -> tuple[Checkpoints, Monitor]:
        folder, earlier = self._runs.get(path, (Checkpoints(path), best))
        saved = self._processes.on_first(lambda: folder.open(resume, run))
        earlier = Monitor(**saved["best"]) if saved else earlier
        if earlier.key != best.key:
            raise ValueError(
                f"The run in {path} monitors {earlier.key!r}, not {best.key!r}. Keep that monitor, "
                "or choose another checkpoint_dir."
            )
        if saved:
            self._restore(saved, loaders)
            self._processes.on_first(lambda: folder.save_if_best(saved))
        else:
            earlier.epochs_without_gain = 0
        self._runs[path] = folder, earlier
        return folder, earlier

    def _stateful(self) -> dict[str, Any]:
        return {
            "criterion": self.criterion if isinstance(self.criterion, nn.Module) else None,
            "optimizer": self.optimizer,
            "scheduler": self.lr_scheduler,
            "scaler": self._stepper.scaler,
        }

    def _kinds(self) -> dict[str, str]:
        return {key: type(self._stateful()[key]).__name__ for key in ("optimizer", "scheduler")}

    def _save(self, folder: Checkpoints, best: Monitor, loaders: list[Shards]) -> None:
        contents: dict[str, Any] = {
            key: {} if part is None else plain_values(part.state_dict())
            for key, part in self._stateful().items()
        }
        contents["model"], contents["history"] = weights_of(self.model), self.history
        contents["kinds"] = self._kinds()
        contents["best"] = dataclasses.asdict(best)
        contents["random"] = gather_objects(randomness.capture(self.device, loaders))
        self._processes.on_first(lambda: folder.save(contents))

    def _restore(self, saved: dict[str, Any], loaders: list[Shards]) -> None:
        if saved["kinds"] != self._kinds():
            raise ValueError(
                f"The checkpoint needs {saved['kinds']}; the Trainer has {self._kinds()}."
            )
        if changes := "; ".join(changed_arguments(self.lr_scheduler, saved["scheduler"])):
            warn(
                f"The run goes on with the checkpoint's schedule, not this scheduler's: {changes}. "
                'For a new schedule, load the checkpoint\'s "model" and use another checkpoint_dir.'
            )
        load_weights(self.model, saved["model"])
        for key, part in self._stateful().items():
            if part is not None and saved[key]:
                part.load_state_dict(saved[key])
        self.history.clear()
        self.history.update(saved["history"])
        if self._processes.rank < len(saved["random"]):
            randomness.restore(saved["random"][self._processes.rank], self.device, loaders)


def _named(metrics: Metrics) -> dict[str, nn.Module]:
    return {} if metrics is None else Members(cast(Any, metrics)).given

"""The Trainer: epochs, history, and the decisions between them."""

import contextlib
import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from deepml import plotting
from deepml._batch.arguments import one_of, positive_int
from deepml._engine.collectives import gather_objects
from deepml.metrics.metric_set import MetricSet
from deepml.tracking import Logger
from deepml.training import journal, modes, progress
from deepml.training.callbacks import Callbacks
from deepml.training.ema import MovingAverage
from deepml.training.epoch import Phase, named_metrics
from deepml.training.forward import Forward, Predict, predict_pair
from deepml.training.loss import Criterion, Loss
from deepml.training.predicting import predictions
from deepml.training.processes import Processes, choose_device, refuse_sharded, users_parallel
from deepml.training.run import Folders, Passes, Run
from deepml.training.schedule import Schedule
from deepml.training.sharding import Batch, Shards
from deepml.training.stepping import FiniteWeights, Learner, Stepper, gradient_scaler

Metrics = Mapping[str, nn.Module] | MetricSet | None
Validation = Iterable[Any] | Mapping[str, Iterable[Any]] | None

_NARROW_DTYPES = {"32": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Trainer:
    """Trains and evaluates a model with exact scores, alone or under `torchrun`.

    A loader gives batches of (inputs, target), each (N, ...). Its `set_epoch` is called before each
    pass, or that of its sampler or iterable data set.

    Args:
        model: Moved to `device`. It may be compiled, or wrapped in your own DDP.
        optimizer: None if you only evaluate. One that has `train()` and `eval()`, as schedule-free
            ones do, is switched with the model.
        criterion: (preds, target) -> the batch's mean loss. None if `predict` brings the loss.
            Labels for cross-entropy or NLL become int64, without a channel of 1. A target in the
            shape of `preds`, give or take that channel, becomes floats that do not broadcast; your
            own criterion gets a trial call to see if it lines them up. Other integers become int64.
            Metrics get the target as it is. Parts of a criterion that are in eval mode stay so.
        device: By default where the model is if that is an accelerator, else the best one there is.
        logger: Gets each epoch's scores. It may be a list of loggers.
        progress: Whether to show a bar and a line for each epoch.
        precision: "32", "bf16-mixed" or "16-mixed". The last has a gradient scaler, which makes a
            GPU wait on each step, and needs torch 2.8 on MPS. A step that it skips does not count
            for the schedule, the average or the callbacks.
        lr_scheduler: A function of (optimizer, steps) that makes a scheduler for that many
            optimizer steps, or a scheduler. `ReduceLROnPlateau` follows the monitored value. Any
            other whose `step` needs an argument, as timm's do, belongs in a callback.
        lr_scheduler_step_policy: Whether a scheduler steps after each "epoch" or optimizer "step".
            None is "epoch", but refuses a schedule that plainly counts steps.
        gradient_accumulation_steps: The batches in one optimizer step, weighted as if they were
            one. An epoch's last group may be shorter.
        gradient_clip_max_norm: The largest norm of all gradients together, after unscaling.
        predict: (model, batch) -> (preds, target) or an `Output`, for batches of another form.
        ema_decay: Keeps a moving average of the weights, which validation and `evaluate` use.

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
        criterion: Criterion | None = None,
        *,
        device: torch.device | str | int | None = None,
        logger: Logger | Sequence[Logger] | None = None,
        progress: bool = True,
        precision: Literal["32", "bf16-mixed", "16-mixed"] = "32",
        lr_scheduler: Any = None,
        lr_scheduler_step_policy: Literal["epoch", "step"] | None = None,
        gradient_accumulation_steps: int = 1,
        gradient_clip_max_norm: float | None = None,
        predict: Predict | None = None,
        ema_decay: float | None = None,
    ) -> None:
        one_of("precision", str(precision), tuple(_NARROW_DTYPES))
        journal.as_loggers(logger)
        refuse_sharded(model)
        self.device = choose_device(device, model)
        self._stepper = Stepper(
            gradient_scaler(self.device, enabled=precision == "16-mixed"),
            Schedule(lr_scheduler_step_policy),
            gradient_accumulation_steps,
            gradient_clip_max_norm,
        )
        self.model, self.optimizer, self.criterion = model, optimizer, criterion
        self.lr_scheduler, self.logger = lr_scheduler, logger
        self.history: dict[str, list[float]] = {}
        self._predict, self._narrow = predict or predict_pair, _NARROW_DTYPES[str(precision)]
        self._processes = Processes(self.device)
        self._shows_progress = progress and self._processes.rank == 0
        self._folders: Folders = {}
        self._average, self._finite = MovingAverage(ema_decay), FiniteWeights()
        self._best_epoch: int | None = None
        self._training: Phase | None = None
        self._phase_names = ["train", "val"]
        self._passes: Passes | None = None
        self._forward()

    @property
    def steps(self) -> int:
        """The number of optimizer steps so far, over all calls of `fit` and resumed runs."""
        return self._stepper.steps

    def fit(
        self,
        train_loader: Iterable[Any],
        val_loader: Validation = None,
        epochs: int = 1,
        metrics: Metrics = None,
        *,
        steps_per_epoch: int | None = None,
        val_metrics: Metrics = None,
        monitor: str | None = None,
        patience: int | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
        callbacks: Iterable[Any] = (),
        restore_best: bool = False,
    ) -> dict[str, list[float]]:
        """Train, validate after each epoch, and return `history`. The model ends in eval mode.

        Args:
            val_loader: One loader, or a dict of several, whose keys are then `val_<name>_<key>`.
            epochs: How many more to run; with `resume`, how many in all.
            metrics: Scored in both phases, as `train_<key>` and `val_<key>`.
            steps_per_epoch: End each epoch after this many optimizer steps. The loader goes on
                where it stopped and starts again when it runs out, so it may be endless.
            val_metrics: Scored in validation only.
            monitor: The history key that picks the best epoch. By default the loss of the first
                validation set, or else `train_loss`.
            patience: Stop after this many epochs in a row without a new best.
            checkpoint_dir: Gets `last.pt` and `best.pt`.
            resume: Go on from `last.pt`, if it is there.
            callbacks: Objects with `after_step(trainer)` or `after_epoch(trainer, scores)`, or
                functions like the latter. A true result from `after_epoch` stops the run.
            restore_best: Leave the model with the weights of the best epoch.
        """
        epochs = positive_int("epochs", epochs)
        stop_after = math.inf if patience is None else positive_int("patience", patience)
        if steps_per_epoch is not None:
            steps_per_epoch = positive_int("steps_per_epoch", steps_per_epoch)
        if self.optimizer is None:
            raise ValueError("fit needs an optimizer.")
        if resume and checkpoint_dir is None:
            raise ValueError("resume=True needs a checkpoint_dir.")
        phases = self._phases(train_loader, val_loader, metrics, val_metrics, bool(steps_per_epoch))
        best = journal.find_monitor(monitor, {name: each.metrics for name, each in phases.items()})
        judge = next(
            (phases[name] for name in list(phases)[1:] if best.key == f"{name}_loss"), None
        )
        if judge and self.criterion is None and judge.lacks_loss(self._forward()):
            raise ValueError(
                f"fit needs a loss in validation to monitor {best.key!r}. Give the Trainer a "
                "criterion, let predict return deepml.Output(..., loss=) in eval mode too, or "
                'choose a metric or "train_loss" as monitor=.'
            )
        self._phase_names += [name for name in phases if name not in self._phase_names]
        last = epochs if resume else self._epochs_done() + epochs
        schedule = self._stepper.schedule
        plan = self._stepper.plan(epochs, steps_per_epoch, phases["train"].shards)
        schedule.start(self.lr_scheduler, self.optimizer, best.higher_is_better, plan)
        self._stepper.start(self.optimizer)
        run = Run(
            self.model,
            self.criterion,
            self._stepper,
            self._average,
            Callbacks(callbacks, self),
            self.history,
            best,
            [phase.shards for phase in phases.values()],
            self._passes,
            self._processes,
            keeps_best=restore_best,
        )
        with contextlib.ExitStack() as held:
            held.enter_context(self._average.training(self.model))
            modes.enter_eval_mode(self.model, self.optimizer)
            if checkpoint_dir is not None:
                run.open(Path(checkpoint_dir).resolve(), resume, self._folders, held)
            schedule.make(last - self._epochs_done(), self.steps if resume else None)
            for logger in self._loggers():
                held.callback(logger.flush)
            forward, learner = self._forward(), self._learner(run.callbacks)
            self._finite.look(forward)
            self._best_epoch = run.best.epoch

            stopping: list[str] = []
            while self._epochs_done() < last and run.best.epochs_without_gain < stop_after:
                title = f"epoch {self._epochs_done() + 1}/{last}"
                attempts = self._stepper.attempts
                scores = self._epoch(phases, forward, learner, title)
                steps = steps_per_epoch or self._stepper.attempts - attempts
                if stopping := self._end_epoch(run, scores, title, steps):
                    break
            if restore_best:
                run.restore_best()
        if self._shows_progress and self._epochs_done() < last:
            no_gain = f"{best.key} was best in epoch {run.best.epoch}"
            cause = f"{stopping[0]} gave a true result" if stopping else no_gain
            progress.say(f"Stopped early: {cause}.", {})
        return self.history

    def _epoch(
        self, phases: dict[str, Phase], forward: Forward, learner: Learner, title: str
    ) -> dict[str, float]:
        """Train, and then validate."""
        done, lr = self._epochs_done(), float(self._stepper.optimizer.param_groups[0]["lr"])
        self._training, bar = phases["train"], self._bar(f"{title} train")

        def check_weights() -> None:
            self._finite.check(forward, done + 1, self.steps)

        try:
            modes.enter_train_mode(self.model)
            # Parts of the criterion that the user has put in eval mode stay so.
            modes.train_except(forward, [each for each in forward.modules() if not each.training])
            modes.set_optimizer(self.optimizer, training=True)
            with torch.enable_grad():
                batches = self._batches(self._training.shards)
                scores = {
                    "train": self._training.run(forward, bar, *batches, learner, check_weights)
                }
        finally:
            self._training = None
            modes.enter_eval_mode(self.model, self.optimizer)
        check_weights()
        # Each process has its own BatchNorm statistics, and so a model of its own.
        self._processes.copy_from_first([*forward.buffers(), *self._average.means.values()])
        for name, phase in list(phases.items())[1:]:
            with self._average.in_model(self.model):
                scores[name] = phase.evaluate(forward, self._bar(f"{title} {name}"))
        return journal.flattened(scores) | {"lr": lr}

    def _batches(self, shards: Shards) -> tuple[Iterator[Batch], int | None]:
        """Return the next epoch's training batches, and their number if it is known."""
        if (passes := self._passes) is None:
            return shards.one_pass(self._epochs_done())
        steps = self._stepper.schedule.plan.steps_per_epoch or 0
        end = self.steps + steps
        batches = iter(lambda: passes.draw() if self.steps < end else None, None)
        return batches, steps * self._stepper.accumulation

    def _end_epoch(self, run: Run, scores: dict[str, float], title: str, steps: int) -> list[str]:
        """Record, log and save an epoch. Return the callbacks of any process that want to stop."""
        journal.record(self.history, scores)
        epoch = self._epochs_done()
        self._stepper.schedule.after_epoch(run.best.observe(scores, epoch), steps)
        self._best_epoch = run.best.epoch
        run.note_if_best()
        actions: list[Callable[[], None]] = [
            partial(journal.log, logger, scores, epoch) for logger in self._loggers()
        ]
        if self._shows_progress:
            shown = {key: score for key, score in scores.items() if key != "lr"}
            actions.append(partial(progress.say, title, shown))
        # Saved last, with what the callbacks have changed, and even if one of the others fails.
        journal.do_all([*actions, partial(run.callbacks.after_epoch, scores), run.save])
        return [name for names in gather_objects(run.callbacks.stopping) for name in names]

    def evaluate(self, loader: Iterable[Any], metrics: Metrics = None) -> dict[str, float]:
        """Return the loss and the metrics over a loader, each sample counted once."""
        # Called from `after_step`, it must not reset the metrics that are scoring the epoch.
        busy = set(self._training.metrics.modules()) if self._training else set()
        free = {
            key: metric if busy.isdisjoint(metric.modules()) else copy.deepcopy(metric)
            for key, metric in named_metrics(metrics).items()
        }
        phase = Phase(loader, free, self._processes, self.criterion)
        with self._evaluating() as forward:
            return phase.evaluate(forward, self._bar("evaluate"))

    def predict(self, loader: Iterable[Any]) -> Tensor | list[Any]:
        """Return the predictions: on the CPU, in the data set's order, on every process.

        They are one tensor, or a list with an item a sample if those are dicts or differ in shape.
        Floats have at least 32 bits. Batches need no target, and your own `predict` may give None.
        """
        shards = Shards(loader, self._processes, indexed=True)
        with self._evaluating() as forward:
            return predictions(shards, forward, self._bar("predict"))

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[Forward]:
        """Yield the forward pass with rank 0's weights, averaged if there is an average."""
        forward = self._forward()
        self._processes.copy_from_first([*forward.parameters(), *forward.buffers()])
        self._processes.copy_from_first(self._average.means.values())
        try:
            modes.set_optimizer(self.optimizer, training=False)
            with self._average.in_model(self.model):
                yield forward
        finally:
            modes.set_optimizer(self.optimizer, bool(self._training) or self.model.training)

    def plot_history(self, ax: Any = None, *, keys: Iterable[str] | None = None) -> tuple[Any, Any]:
        """Draw a panel for each metric, and mark the best epoch. Returns (figure, list of axes).

        `keys` picks what to draw, such as `["loss", "val_iou", "dice/3"]`.
        """
        return plotting.history(self.history, ax, keys, self._best_epoch, self._phase_names)

    def _phases(
        self, train: Iterable[Any], val: Validation, metrics: Metrics, more: Metrics, by_steps: bool
    ) -> dict[str, Phase]:
        loaders = _validation_sets(val)
        if not loaders and named_metrics(more):
            raise ValueError("val_metrics needs a val_loader.")
        scored = named_metrics(metrics, more)
        shared = self._processes, self.criterion
        phases = {name: Phase(each, scored, *shared) for name, each in loaders.items()}
        for phase in phases.values():
            phase.shards.check_stream()
        later = next(iter(phases.values()), None)
        first = Phase(
            train, named_metrics(metrics), *shared, later, training=True, by_steps=by_steps
        )
        if by_steps and self._passes and self._passes.shards.given is train:
            first.shards = self._passes.shards
        else:
            self._passes = Passes(first.shards, self._epochs_done()) if by_steps else None
        return {"train": first, **phases}

    def _forward(self, wrapped: bool = False) -> Forward:
        """Build the forward pass, by default without a user's DDP, which waits for the others."""
        parallel = users_parallel(self.model)
        model = parallel.module if parallel and not wrapped else self.model
        loss = None if self.criterion is None else Loss(self.criterion)
        return Forward(model, self._predict, loss, self.device, self._narrow).to(self.device)

    def _learner(self, callbacks: Callbacks) -> Learner:
        after_step: list[Callable[[], None]] = []
        if self._average.decay is not None:
            after_step.append(partial(self._average.update, self.model))
        if callbacks.watch_steps:
            after_step.append(callbacks.after_step)
        return Learner(self._forward(wrapped=True), self._stepper, self._processes, after_step)

    def _loggers(self) -> list[Logger]:
        return journal.as_loggers(self.logger) if self._processes.rank == 0 else []

    def _bar(self, title: str) -> str | None:
        return title if self._shows_progress else None

    def _epochs_done(self) -> int:
        return journal.epochs_in(self.history)


def _validation_sets(val: Validation) -> dict[str, Iterable[Any]]:
    if not isinstance(val, Mapping):
        return {} if val is None else {"val": val}
    if not val or not all(isinstance(name, str) and name and "/" not in name for name in val):
        raise ValueError(f'val_loader needs names that are strings without "/", got {list(val)}.')
    return {f"val_{name}": loader for name, loader in val.items()}

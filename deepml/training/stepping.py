"""From a batch's loss to an optimizer step: scaling, accumulation, clipping and the schedule."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau

from deepml._batch.arguments import one_of, positive_float, positive_int
from deepml._batch.devices import on_host
from deepml._batch.losses import Weight
from deepml._warnings import warn
from deepml.training.forward import Forward, Step
from deepml.training.processes import Processes, users_parallel
from deepml.training.schedule import meant_for_steps, own_arguments, refuse_step_arguments


def gradient_scaler(device: torch.device, enabled: bool) -> torch.amp.GradScaler:
    if enabled and device.type == "mps" and torch.__version__ < "2.8":
        raise ValueError(
            'precision="16-mixed" needs a gradient scaler, which works on MPS from torch 2.8 on. '
            'Upgrade torch, or use "bf16-mixed" or "32".'
        )
    return torch.amp.GradScaler(device.type, enabled=enabled)


class Stepper:
    def __init__(
        self,
        scaler: torch.amp.GradScaler,
        policy: str,
        accumulation: int,
        max_norm: float | None,
    ) -> None:
        one_of("lr_scheduler_step_policy", policy, ("epoch", "step"))
        self.scaler, self._policy = scaler, policy
        self.scheduler: Any = None
        self.schedule_arguments: dict[str, Any] = {}
        self._accumulation = positive_int("gradient_accumulation_steps", accumulation)
        self._max_norm = (
            None if max_norm is None else positive_float("gradient_clip_max_norm", max_norm)
        )

    def start(
        self,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        maximises: bool,
        epochs: int,
        batches: int | None,
    ) -> None:
        """Take up the optimizer and scheduler for a run of `epochs` times `batches`."""
        if scheduler is not self.scheduler:
            self.schedule_arguments = own_arguments(scheduler)
            steps = batches and batches // self._accumulation
            complaint = next(meant_for_steps(scheduler, epochs, steps), None)
            if complaint and self._policy == "epoch":
                warn(complaint)
        if isinstance(scheduler, ReduceLROnPlateau):
            mode = "max" if maximises else "min"
            if self._policy != "epoch" or scheduler.mode != mode:
                raise ValueError(
                    "ReduceLROnPlateau follows the monitored value once an epoch, so it needs "
                    f'lr_scheduler_step_policy="epoch" and mode="{mode}".'
                )
        elif scheduler is not None:
            refuse_step_arguments(scheduler)
        self.optimizer, self.scheduler = optimizer, scheduler
        if optimizer.state and not all(map(on_host, self._parameters())):
            optimizer.load_state_dict(optimizer.state_dict())  # Moves it to where the model now is.
        self._clear()

    def _clear(self) -> None:
        self.optimizer.zero_grad()
        self._batches = 0
        self._weight: Weight = 0

    def _parameters(self) -> list[Tensor]:
        return [tensor for group in self.optimizer.param_groups for tensor in group["params"]]

    @property
    def completes_group(self) -> bool:
        """Whether the next batch ends in a step."""
        return self._batches + 1 == self._accumulation

    @property
    def is_due(self) -> bool:
        return self._batches == self._accumulation

    def backward(
        self, loss: Tensor, weight: Weight, is_sum: bool, peers: Processes | None = None
    ) -> None:
        """With `peers`, the group ends here, and counts by its share of their groups' weight."""
        total = self._weight + weight
        if not is_sum and (self._batches or peers):
            # The gradients stay the weighted mean of the group so far, so it may end at any batch.
            whole = peers.total(float(total)) / peers.count if peers else total
            whole = whole + (whole == 0)
            share = weight / whole
            earlier = self._weight / whole if peers else 1 - share
            for tensor in self._parameters():
                if tensor.grad is not None:
                    tensor.grad.mul_(earlier)
            loss = loss * share
        with contextlib.ExitStack() as hooks:
            if not isinstance(weight, Tensor) and weight == 0:
                # A mean of nothing has NaN gradients. DDP still needs the pass to be made.
                for tensor in self._parameters():
                    if tensor.requires_grad:
                        hooks.enter_context(tensor.register_hook(torch.zeros_like))
            self.scaler.scale(loss).backward()
        self._batches, self._weight = self._batches + 1, total

    def step(self, listeners: list[Callable[[], None]]) -> None:
        """Apply what has accumulated, if anything has. The listeners still see the gradients."""
        if not self._batches:
            return
        if self._max_norm is not None:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self._parameters(), self._max_norm)
        if self.scheduler is not None and self._policy == "step":
            listeners = [self.scheduler.step, *listeners]
        scale = self.scaler.get_scale() if listeners else None  # Reading it makes a GPU wait.
        self.scaler.step(self.optimizer)
        self.scaler.update()
        # The scale falls only when the scaler has skipped the step.
        if scale is not None and self.scaler.get_scale() >= scale:
            for listener in listeners:
                listener()
        self._clear()

    def end_epoch(self, monitored: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(monitored)
        elif self.scheduler is not None and self._policy == "epoch":
            self.scheduler.step()


class Learner:
    """Trains on batches, together with the other processes."""

    def __init__(
        self,
        forward: Forward,
        stepper: Stepper,
        processes: Processes,
        after_step: list[Callable[[], None]],
    ) -> None:
        self._stepper, self._processes, self._after_step = stepper, processes, after_step
        self._plain = forward
        self._forward: Callable[..., Step] = forward
        self._parallel = users_parallel(forward.model)
        self._wraps = processes.count > 1 and not self._parallel
        self._synced: set[torch.nn.Parameter] | None = None

    def backward(self, batch: Any, drawn: int | None, last: bool) -> Step:
        # DDP knows only the parameters that were trainable when it was made.
        if self._wraps:
            trainable = {each for each in self._plain.parameters() if each.requires_grad}
            if trainable != self._synced:
                self._forward = self._parallel = DistributedDataParallel(self._plain)
                self._synced = trainable
        ends_group = last or self._stepper.completes_group
        deferred = None if ends_group else self._parallel
        with deferred.no_sync() if deferred else contextlib.nullcontext():
            step = self._forward(batch, drawn)
            if step.loss is None:
                raise ValueError(
                    "fit needs a loss. Give the Trainer a criterion, or let predict return "
                    "deepml.Output(preds, target, loss=...)."
                )
            weighs = ends_group and step.output.loss_weight is not None
            peers = self._processes if weighs and self._processes.count > 1 else None
            self._stepper.backward(step.loss, step.weight, step.is_sum, peers)
        return step

    def step_if_due(self) -> None:
        if self._stepper.is_due:
            self.step()

    def step(self) -> None:
        self._stepper.step(self._after_step)

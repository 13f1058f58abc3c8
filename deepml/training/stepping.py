"""From a batch's loss to an optimizer step: scaling, accumulation, clipping and the schedule."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from deepml._batch.arguments import one_of, positive_float, positive_int
from deepml._batch.devices import on_host
from deepml._warnings import warn
from deepml.training.loss import Weight
from deepml.training.schedule import meant_for_steps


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
        self._scheduler: Any = None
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
        if self._policy == "epoch" and scheduler is not self._scheduler:
            steps = batches and batches // self._accumulation
            if complaint := next(meant_for_steps(scheduler, epochs, steps), None):
                warn(complaint)
        if isinstance(scheduler, ReduceLROnPlateau):
            mode = "max" if maximises else "min"
            if self._policy != "epoch" or scheduler.mode != mode:
                raise ValueError(
                    "ReduceLROnPlateau follows the monitored value once an epoch, so it needs "
                    f'lr_scheduler_step_policy="epoch" and mode="{mode}".'
                )
        self._optimizer, self._scheduler = optimizer, scheduler
        if optimizer.state and not all(map(on_host, self._parameters())):
            optimizer.load_state_dict(optimizer.state_dict())  # Moves it to where the model now is.
        self._clear()

    def _clear(self) -> None:
        self._optimizer.zero_grad()
        self._batches = 0
        self._weight: Weight = 0

    def _parameters(self) -> list[Tensor]:
        return [tensor for group in self._optimizer.param_groups for tensor in group["params"]]

    @property
    def completes_group(self) -> bool:
        """Whether the next batch ends in a step."""
        return self._batches + 1 == self._accumulation

    @property
    def is_due(self) -> bool:
        return self._batches == self._accumulation

    def backward(self, loss: Tensor, weight: Weight, is_sum: bool) -> None:
        if self._batches and not is_sum:
            # The gradients stay the weighted mean of the group so far, so it may end at any batch.
            total = self._weight + weight
            share = weight / (total + (total == 0))
            for tensor in self._parameters():
                if tensor.grad is not None:
                    tensor.grad.mul_(1 - share)
            loss = loss * share
        self.scaler.scale(loss).backward()
        self._batches += 1
        self._weight = self._weight + weight

    def step(self) -> None:
        """Apply what has accumulated, if anything has."""
        if not self._batches:
            return
        if self._max_norm is not None:
            self.scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self._parameters(), self._max_norm)
        scheduled = self._scheduler is not None and self._policy == "step"
        scale = self.scaler.get_scale() if scheduled else None  # Reading it makes a GPU wait.
        self.scaler.step(self._optimizer)
        self.scaler.update()
        self._clear()
        # The scale falls only when the scaler has skipped the step.
        if scale is not None and self.scaler.get_scale() >= scale:
            self._scheduler.step()

    def end_epoch(self, monitored: float) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(monitored)
        elif self._scheduler is not None and self._policy == "epoch":
            self._scheduler.step()

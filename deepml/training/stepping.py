"""From a batch's loss to an optimizer step: scaling, accumulation, clipping and the schedule."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from deepml.metrics.settings import one_of, positive_float, positive_int
from deepml.training.loss import Weight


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
        self._accumulation = positive_int("gradient_accumulation_steps", accumulation)
        self._max_norm = (
            None if max_norm is None else positive_float("gradient_clip_max_norm", max_norm)
        )

    def start(self, optimizer: torch.optim.Optimizer, scheduler: Any, maximises: bool) -> None:
        """Take up the optimizer and scheduler that the Trainer holds now."""
        if isinstance(scheduler, ReduceLROnPlateau):
            mode = "max" if maximises else "min"
            if self._policy != "epoch" or scheduler.mode != mode:
                raise ValueError(
                    "ReduceLROnPlateau follows the monitored value once an epoch, so it needs "
                    f'lr_scheduler_step_policy="epoch" and mode="{mode}".'
                )
        self._optimizer, self._scheduler = optimizer, scheduler
        if optimizer.state and not all(tensor.is_cpu for tensor in self._parameters()):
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
        self.scaler.step(self._optimizer)
        self.scaler.update()
        self._clear()
        if self._scheduler is not None and self._policy == "step":
            self._scheduler.step()

    def end_epoch(self, monitored: float) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(monitored)
        elif self._scheduler is not None and self._policy == "epoch":
            self._scheduler.step()

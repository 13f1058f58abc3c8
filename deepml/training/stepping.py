"""From a batch's loss to an optimizer step: scaling, accumulation, clipping and divergence."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from deepml._batch.arguments import positive_float, positive_int
from deepml._batch.devices import on_host
from deepml._batch.losses import Weight
from deepml._engine.collectives import gather_objects
from deepml.training.forward import Forward, Step
from deepml.training.processes import Processes, users_parallel
from deepml.training.schedule import Plan, Schedule
from deepml.training.sharding import Shards, length

_ADVICE = (
    "That epoch was not recorded or saved. Look for NaN in the data or the loss, or lower the "
    "learning rate; resume=True then goes on from the last checkpoint."
)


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
        schedule: Schedule,
        accumulation: int,
        max_norm: float | None,
    ) -> None:
        self.scaler, self.schedule = scaler, schedule
        self.steps = self.attempts = 0  # The scaler may skip an attempt.
        self.accumulation = positive_int("gradient_accumulation_steps", accumulation)
        self._max_norm = (
            None if max_norm is None else positive_float("gradient_clip_max_norm", max_norm)
        )

    def plan(self, epochs: int, steps_per_epoch: int | None, shards: Shards) -> Plan:
        whole, own, size = length(shards.given), shards.count_batches(), self.accumulation
        steps = steps_per_epoch or (own and -(-own // size))
        before = (steps_per_epoch or 0) * size, whole or 0, own or 0
        miscounts = {count for n in before for count in (n, n // size, -(-n // size))}
        return Plan(epochs, steps, miscounts)

    def start(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        is_sharded = hasattr(optimizer, "consolidate_state_dict")
        if optimizer.state and not is_sharded and not all(map(on_host, self._parameters())):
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
        """Tell whether the next batch ends in an optimizer step."""
        return self._batches + 1 == self.accumulation

    @property
    def is_due(self) -> bool:
        return self._batches == self.accumulation

    def backward(
        self, loss: Tensor, weight: Weight, is_sum: bool, peers: Processes | None = None
    ) -> None:
        """Add a batch's gradient. With `peers`, weigh this group against theirs, as it ends."""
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
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.attempts += 1
        # The scale falls only when the scaler has skipped the step.
        if (new_scale := self.scaler.get_scale()) >= scale:
            self.steps += 1
            for listener in (self.schedule.after_step, *listeners):
                listener()
        elif not new_scale:
            raise FloatingPointError(f"No gradient scale gives finite gradients. {_ADVICE}")
        self._clear()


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


class FiniteWeights:
    """Ends a run whose weights turn NaN. A mask that has never been finite is left alone."""

    def __init__(self) -> None:
        self._were_finite: set[str] = set()

    def look(self, module: nn.Module) -> list[str]:
        """Return the names of the tensors that are no longer finite."""
        bad = []
        for name, tensor in module.state_dict(keep_vars=True).items():
            if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
                continue
            if nn.parameter.is_lazy(tensor) or _is_finite(tensor):
                self._were_finite.add(name)
            elif name in self._were_finite or (tensor.requires_grad and tensor.isnan().any()):
                bad.append(name)
        return bad

    def check(self, module: nn.Module, epoch: int, steps: int) -> None:
        """Raise on every process if the weights of any have gone bad."""
        if bad := [name for names in gather_objects(self.look(module)) for name in names]:
            raise FloatingPointError(
                f"In epoch {epoch}, by step {steps}, {bad[0]} became NaN or infinite. {_ADVICE}"
            )


def _is_finite(tensor: Tensor) -> bool:
    unreadable = tensor.layout != torch.strided or tensor.element_size() == 1  # Sparse, or 8-bit.
    return unreadable or bool(tensor.isfinite().all())

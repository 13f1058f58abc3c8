"""Warnings about a learning-rate schedule that is not the one that its user has in mind."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from deepml.training.checkpoints import plain_values

# Where torch keeps an argument under another name.
_ARGUMENTS = {
    "base_lrs": "the initial rates",
    "max_lrs": "max_lr",
    "min_lrs": "min_lr",
    "total_size": "step_size_up + step_size_down",
    "step_ratio": "step_size_up's share of the cycle",
    "_milestones": "milestones",
    "_schedule_phases": "the phases",
    "_anneal_func_type": "anneal_strategy",
}


def _parts(scheduler: Any) -> list[Any]:
    """What a SequentialLR or a ChainedScheduler is made of."""
    return getattr(scheduler, "_schedulers", [])


def refuse_step_arguments(scheduler: Any) -> None:
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError as error:
        raise TypeError(
            f"The Trainer calls {type(scheduler).__name__}.step() without arguments: {error}. "
            "Leave lr_scheduler out, and step it in a callback, such as "
            'lambda trainer, scores: scheduler.step(len(trainer.history["lr"])).'
        ) from None


def meant_for_steps(scheduler: Any, epochs: int, steps_per_epoch: int | None) -> Iterator[str]:
    """Complaints about cycles that `epochs` steps do not finish."""
    for part in _parts(scheduler):
        yield from meant_for_steps(part, epochs, steps_per_epoch)
    if isinstance(scheduler, OneCycleLR | CyclicLR):
        steps = scheduler.total_steps if isinstance(scheduler, OneCycleLR) else scheduler.total_size
        # A cycle shorter than one epoch's steps counts epochs, which later calls of `fit` may run.
        if steps > epochs + 1 and steps >= (steps_per_epoch or 0):
            yield (
                f"{type(scheduler).__name__} spans {steps:.0f} steps, but is stepped once an "
                f'epoch, {epochs} times in all. Give the Trainer lr_scheduler_step_policy="step".'
            )


def changed_arguments(scheduler: Any, saved: dict[str, Any]) -> Iterator[str]:
    """Those that loading the state `saved` would overwrite."""
    for part, state in zip(_parts(scheduler), saved.get("_schedulers", ()), strict=False):
        yield from changed_arguments(part, state)
    # Only torch's classes are known to leave their arguments alone as they step.
    stock = [kind for kind in type(scheduler).__mro__ if kind.__module__.startswith("torch.")]
    if not stock:
        return
    names = {name: name for name in inspect.signature(stock[0]).parameters} | _ARGUMENTS
    for key, now in plain_values(scheduler.state_dict()).items():
        if key in names and key != "last_epoch" and repr(saved.get(key, now)) != repr(now):
            yield f"{names[key]} was {saved[key]}, and is now {now}"


def own_arguments(scheduler: Any) -> dict[str, Any]:
    """Those of a class of the user's, which may change them as it steps: ask before it has."""
    if not hasattr(scheduler, "state_dict") or type(scheduler).__module__.startswith("torch."):
        return {}
    names = inspect.signature(type(scheduler)).parameters.keys() - {"last_epoch"}
    state = plain_values(scheduler.state_dict())
    return {key: state[key] for key in state if key in names and type(state[key]) in (int, float)}


def changed_own_arguments(now: dict[str, Any], saved: dict[str, Any]) -> Iterator[str]:
    for key in now:
        if repr(saved.get(key, now[key])) != repr(now[key]):
            yield f"{key} was {saved[key]}, and is now {now[key]}"

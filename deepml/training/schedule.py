"""The learning-rate schedule: when it is stepped, and whether it fits the run."""

import contextlib
import copy
import inspect
import itertools
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.optim import lr_scheduler as stock

from deepml._batch.arguments import one_of
from deepml._warnings import warn
from deepml.training.checkpoints import plain_values

_AS_FUNCTION = (
    "Let the Trainer count, with lr_scheduler=lambda optimizer, steps: "
    "OneCycleLR(optimizer, max_lr, total_steps=steps) or the like."
)
_CHOOSE_POLICY = (
    'Give the Trainer lr_scheduler_step_policy="step" if the schedule counts optimizer steps, or '
    '"epoch" if this is meant.'
)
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


class Plan(NamedTuple):
    """The length of a call of `fit`."""

    epochs: int
    steps_per_epoch: int | None
    miscounts: set[int]  # An epoch's steps as counted before sharding or accumulation.


class Schedule:
    def __init__(self, policy: str | None) -> None:
        one_of("lr_scheduler_step_policy", policy, (None, "epoch", "step"))
        self._policy = policy
        self.scheduler: Any = None
        self.planned_steps = 0  # Of the finished epochs. A gradient scaler may have skipped some.
        self._optimizer: Any = None

    def start(self, given: Any, optimizer: Any, maximises: bool, plan: Plan) -> None:
        """Check and adopt a scheduler, or a function that makes one."""
        if optimizer is not self._optimizer:
            self._optimizer, self._first_rates = optimizer, dict[int, Any]()
        self.plan = plan
        # A function's number of steps: in this call, and in the checkpoint that it resumes.
        self.total = self.resumed_total = 0
        is_function = isinstance(given, type) or (callable(given) and not hasattr(given, "step"))
        self.function = given if is_function else None
        if is_function:
            if self._policy == "epoch":
                raise ValueError(
                    "An lr_scheduler that is a function is stepped after each optimizer step. "
                    "Leave lr_scheduler_step_policy out."
                )
            if plan.steps_per_epoch is None:
                raise ValueError(
                    "The loader has no length, so the lr_scheduler function cannot be told the "
                    "number of steps. Give fit steps_per_epoch."
                )
            self._note_rates()
            given = None
        elif isinstance(given, stock.ReduceLROnPlateau):
            mode = "max" if maximises else "min"
            if self._policy == "step" or given.mode != mode:
                raise ValueError(
                    "ReduceLROnPlateau follows the monitored value once an epoch, so it needs "
                    f'lr_scheduler_step_policy="epoch" and mode="{mode}".'
                )
        elif given is not None and given is not self.scheduler:
            _refuse_step_arguments(given)
            if self._policy != "epoch":
                _refuse_other_length(given, plan, self._policy == "step")
            if self._policy is None:
                _refuse_by_epochs(given, optimizer, plan)
        self.scheduler = given

    def _note_rates(self) -> None:
        for index, group in enumerate(self._optimizer.param_groups):
            # An earlier scheduler may have decayed "lr", even to 0.
            self._first_rates.setdefault(index, copy.deepcopy(group.get("initial_lr", group["lr"])))

    def make(self, epochs_left: int, steps_done: int | None) -> None:
        """Call the user's function. With `steps_done`, its schedule spans the whole run."""
        if self.function is None or epochs_left <= 0:
            return
        self._note_rates()
        groups = self._optimizer.param_groups
        loaded = [group["lr"] for group in groups]
        for index, group in enumerate(groups):
            group.pop("initial_lr", None)
            group["lr"] = copy.deepcopy(self._first_rates[index])
        total = epochs_left * (self.plan.steps_per_epoch or 0)
        self._steps_left = self.total = total = total + (
            0 if steps_done is None else self.planned_steps
        )
        self.scheduler = self.function(self._optimizer, total)
        _refuse_step_arguments(self.scheduler)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(steps_done or 0):
                self.after_step()
        if total == self.resumed_total:  # The replay lacks what a callback did to the rates.
            for group, rate in zip(groups, loaded, strict=True):
                group["lr"] = rate

    def after_step(self) -> None:
        if self.function is not None:
            self._steps_left -= 1
            if self._steps_left >= 0:  # A loader's length may be an estimate.
                self.scheduler.step()
        elif self.scheduler is not None and self._policy == "step":
            self.scheduler.step()

    def after_epoch(self, monitored: float, steps: int) -> None:
        planned = self.plan.steps_per_epoch or steps
        self.planned_steps += planned
        if self.function is not None and steps != planned:
            warn(
                f"The loader's length promised the schedule {planned} steps an epoch, but it gave "
                f"{steps}. Give fit steps_per_epoch."
            )
        if isinstance(self.scheduler, stock.ReduceLROnPlateau):
            self.scheduler.step(monitored)
        elif self.scheduler is not None and self.function is None and self._policy != "step":
            self.scheduler.step()


def _refuse_step_arguments(scheduler: Any) -> None:
    try:
        inspect.signature(scheduler.step).bind()
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"The Trainer calls {type(scheduler).__name__}.step() without arguments: {error}. "
            "Leave lr_scheduler out, and step it in a callback, such as "
            'lambda trainer, scores: scheduler.step(len(trainer.history["lr"])).'
        ) from None


def _refuse_other_length(scheduler: Any, plan: Plan, by_steps: bool) -> None:
    if not plan.steps_per_epoch:
        return
    steps = plan.epochs * plan.steps_per_epoch
    miscounts = {plan.epochs * each for each in plan.miscounts if each > plan.steps_per_epoch}
    lengths = set(_lengths(scheduler))
    runs_out = by_steps and isinstance(scheduler, stock.OneCycleLR) and min(lengths) < steps
    if steps not in lengths and (wrong := lengths if runs_out else lengths & miscounts):
        raise ValueError(
            f"The schedule spans {min(wrong)} steps, but after sharding and accumulation this run "
            f"has {steps}. {_AS_FUNCTION} To train in stages, give fit all epochs, stop it from a "
            "callback, and resume."
        )


def _refuse_by_epochs(scheduler: Any, optimizer: Any, plan: Plan) -> None:
    """Refuse a schedule that plainly counts optimizer steps, and would be stepped by epochs."""
    groups, steps = optimizer.param_groups, plan.epochs * (plan.steps_per_epoch or 0)
    if not any(group["lr"] for group in groups) and any(g.get("initial_lr") for g in groups):
        problem = "the whole first epoch would have a learning rate of 0"
    elif steps > plan.epochs and steps in _lengths(scheduler):
        problem = f"it would take only {plan.epochs} of its {steps} steps"
    elif plan.epochs >= 3 and plan.steps_per_epoch != 1 and _only_rises(scheduler, groups, plan):
        problem = f"the learning rate would rise in each of the {plan.epochs} epochs"
    else:
        cycle = getattr(scheduler, "total_steps", getattr(scheduler, "total_size", 0))
        # A cycle shorter than one epoch's steps counts epochs, which later calls of `fit` may run.
        if cycle > plan.epochs + 1 and cycle >= (plan.steps_per_epoch or 0) != 1:
            warn(f"A cycle of {cycle:.0f} steps is stepped once an epoch. {_CHOOSE_POLICY}")
        return
    raise ValueError(f"The schedule is stepped once an epoch, so {problem}. {_CHOOSE_POLICY}")


def _only_rises(scheduler: Any, groups: list[dict[str, Any]], plan: Plan) -> bool:
    """Tell whether the learning rate only rises, by stepping a copy of the scheduler."""
    if not isinstance(scheduler, stock.LRScheduler):
        return False
    kept: dict[int, Any] = {id(each): each for group in groups for each in group["params"]}
    with contextlib.suppress(Exception), warnings.catch_warnings():  # It may be a user's code.
        warnings.simplefilter("ignore")
        groups = copy.deepcopy(groups, kept)
        kept[id(scheduler.optimizer)] = types.SimpleNamespace(param_groups=groups, step=None)
        trial = copy.deepcopy(scheduler, kept)
        for _ in range(plan.epochs - 1):
            before = max(float(group["lr"]) for group in groups)
            trial.step()
            if max(float(group["lr"]) for group in groups) <= before:
                return False
        return True
    return False


def _lengths(scheduler: Any) -> Iterator[int]:
    """Yield the numbers of steps after which the schedule, or a part of it, has decayed."""
    parts = getattr(scheduler, "_schedulers", [])
    yield from itertools.chain.from_iterable(map(_lengths, parts))
    if isinstance(scheduler, stock.SequentialLR):
        yield from (max(scheduler._milestones, default=0) + each for each in _lengths(parts[-1]))
    elif isinstance(scheduler, stock.LinearLR | stock.PolynomialLR):
        if getattr(scheduler, "end_factor", 0) < getattr(scheduler, "start_factor", 1):
            yield scheduler.total_iters
    elif isinstance(scheduler, stock.LambdaLR):  # Those of transformers.
        given = getattr(scheduler.lr_lambdas[0], "keywords", {})
        phases = (given.get(f"num_{phase}_steps") or 0 for phase in ("warmup", "stable", "decay"))
        if "num_training_steps" in given or "num_decay_steps" in given:
            yield given.get("num_training_steps") or sum(phases)
    else:
        yield from filter(None, (getattr(scheduler, key, 0) for key in ("total_steps", "T_max")))


def changed_arguments(scheduler: Any, saved: dict[str, Any]) -> Iterator[str]:
    """Describe the arguments of a torch scheduler that loading `saved` would overwrite."""
    parts = getattr(scheduler, "_schedulers", [])
    for part, state in zip(parts, saved.get("_schedulers", ()), strict=False):
        yield from changed_arguments(part, state)
    # Only torch's classes are known to leave their arguments alone as they step.
    kinds = [kind for kind in type(scheduler).__mro__ if kind.__module__.startswith("torch.")]
    if not kinds:
        return
    names = {name: name for name in inspect.signature(kinds[0]).parameters} | _ARGUMENTS
    for key, now in plain_values(scheduler.state_dict()).items():
        if key in names and key != "last_epoch" and repr(saved.get(key, now)) != repr(now):
            yield f"{names[key]} was {saved[key]}, and is now {now}"

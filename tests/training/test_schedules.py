"""Schedules that fit the run, against torch's own stepped by hand, and those that do not."""

import itertools
from functools import partial

import pytest
import torch
import toy
from torch.optim import lr_scheduler as stock

from deepml import Trainer
from deepml._warnings import DeepmlWarning

BATCHES = list(toy.loader())  # Five.


def one_cycle(optimizer, steps):
    return stock.OneCycleLR(optimizer, 0.3, total_steps=steps)


def warm_cosine(optimizer, steps):
    parts = stock.LinearLR(optimizer, 0.1, 1, 2), stock.CosineAnnealingLR(optimizer, steps - 2)
    return stock.SequentialLR(optimizer, parts, [2])


def _linear(step, *, num_warmup_steps, num_training_steps):
    falling = (num_training_steps - step) / (num_training_steps - num_warmup_steps)
    return min(step / num_warmup_steps, falling)


def linear(optimizer, steps, warm_up=2):
    rule = partial(_linear, num_warmup_steps=warm_up, num_training_steps=steps)
    return stock.LambdaLR(optimizer, rule)


FUNCTIONS = [one_cycle, warm_cosine, linear, stock.CosineAnnealingLR, stock.PolynomialLR]


def by_hand(function, steps):
    optimizer = toy.trainer().optimizer
    scheduler, rates = function(optimizer, steps), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def recording(function, **options):
    trainer, rates = toy.trainer(**options), []
    trainer.lr_scheduler = function
    trainer.optimizer.register_step_pre_hook(lambda it, *_: rates.append(it.param_groups[0]["lr"]))
    return trainer, rates


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("accumulation", "per_epoch", "steps"), [(1, None, 20), (2, None, 12), (3, 7, 28)]
)
def test_a_function_gets_the_true_steps_of_each_call(function, accumulation, per_epoch, steps):
    trainer, rates = recording(function, gradient_accumulation_steps=accumulation)
    for _ in range(2):
        trainer.fit(toy.loader(), epochs=4, steps_per_epoch=per_epoch)
    assert rates == by_hand(function, steps) * 2
    assert trainer.steps == 2 * steps


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("same_trainer", [False, True])
def test_a_resumed_run_may_be_extended(tmp_path, function, same_trainer):
    trainer, rates = recording(function)
    trainer.fit(BATCHES, epochs=2, checkpoint_dir=tmp_path, resume=True)
    trainer, rates = (trainer, rates) if same_trainer else recording(function)
    for _ in range(2):
        trainer.fit(BATCHES, epochs=5, checkpoint_dir=tmp_path, resume=True)
    assert rates[-15:] == by_hand(function, 25)[10:]
    assert trainer.steps == 25


def test_a_function_may_take_over_from_a_stored_checkpoint(tmp_path):
    toy.copy_stored("checkpoint_1.pt", tmp_path)
    trainer, rates = recording(linear)
    trainer.fit(BATCHES, BATCHES, 3, checkpoint_dir=tmp_path, resume=True)
    assert rates == by_hand(linear, 15)[5:]


def test_what_a_function_cannot_do():
    with pytest.raises(ValueError, match="steps_per_epoch"):
        recording(one_cycle)[0].fit(itertools.cycle(BATCHES))
    with pytest.raises(ValueError, match="Leave lr_scheduler_step_policy out"):
        recording(one_cycle, lr_scheduler_step_policy="epoch")[0].fit(BATCHES)
    for result in (None, stock.ReduceLROnPlateau):
        with pytest.raises(TypeError, match=r"step\(\) without arguments"):
            recording(lambda optimizer, _, r=result: r and r(optimizer))[0].fit(BATCHES)


def test_a_length_that_was_too_low_does_not_overrun_the_schedule():
    class Estimated(list):
        def __len__(self):
            return 4

    trainer, rates = recording(one_cycle)
    with pytest.warns(DeepmlWarning, match="4 steps an epoch, but it gave 5"):
        trainer.fit(Estimated(BATCHES), epochs=3)
    assert rates[:12] == by_hand(one_cycle, 12)


class OwnWarmUp(stock.LRScheduler):
    def get_lr(self):
        return [rate * min(1, (self.last_epoch + 1) / 100) for rate in self.base_lrs]


@pytest.mark.parametrize(
    ("scheduler", "epochs", "problem"),
    [
        (partial(linear, steps=60, warm_up=10), 1, "learning rate of 0"),
        (partial(stock.LinearLR, start_factor=0.01, total_iters=500), 3, "rise in each of the 3"),
        (OwnWarmUp, 9, "rise in each"),
        (partial(stock.CyclicLR, base_lr=0.01, max_lr=0.1), 4, "rise in each"),
        (partial(one_cycle, steps=10), 2, "only 2 of its 10"),
        (partial(warm_cosine, steps=40), 8, "only 8 of its 40"),
        (partial(stock.CosineAnnealingLR, T_max=20), 4, "only 4 of its 20"),
        (partial(stock.LinearLR, start_factor=1, end_factor=0, total_iters=20), 4, "only 4"),
    ],
)
def test_a_schedule_of_steps_needs_its_policy(scheduler, epochs, problem):
    trainer = toy.trainer(scheduler=scheduler)
    rate = trainer.optimizer.param_groups[0]["lr"]
    for _ in range(2):
        with pytest.raises(ValueError, match=f'{problem}.*policy="step".*"epoch"'):
            trainer.fit(BATCHES, epochs=epochs)
    assert (trainer.steps, trainer.optimizer.param_groups[0]["lr"]) == (0, rate)
    for policy in ("step", "epoch"):
        trainer = toy.trainer(scheduler=scheduler, lr_scheduler_step_policy=policy)
        assert len(trainer.fit(BATCHES, epochs=epochs)["lr"]) == epochs


@pytest.mark.parametrize("function", [one_cycle, warm_cosine, linear, stock.CosineAnnealingLR])
@pytest.mark.parametrize("policy", [None, "step"])
def test_a_length_that_ignores_accumulation_is_refused(function, policy):
    options = {"gradient_accumulation_steps": 2, "lr_scheduler_step_policy": policy}
    trainer = toy.trainer(scheduler=lambda optimizer: function(optimizer, 20), **options)
    with pytest.raises(ValueError, match=r"spans 20 steps.*has 12.*lambda optimizer, steps"):
        trainer.fit(BATCHES, epochs=4)
    assert trainer.steps == 0


def test_a_cycle_that_would_run_out_is_refused():
    options = {"gradient_accumulation_steps": 2, "lr_scheduler_step_policy": "step"}
    trainer = toy.trainer(scheduler=partial(one_cycle, steps=4 * (5 // 2)), **options)
    with pytest.raises(ValueError, match=r"spans 8 steps.*has 12"):
        trainer.fit(BATCHES, epochs=4)


@pytest.mark.parametrize("calls", [[8], [1] * 8, [4, 4]])
@pytest.mark.parametrize(
    "function",
    [
        one_cycle,
        warm_cosine,
        stock.CosineAnnealingLR,
        stock.PolynomialLR,
        lambda optimizer, _: stock.StepLR(optimizer, 3),
        lambda optimizer, _: stock.ConstantLR(optimizer),
        lambda optimizer, _: stock.LinearLR(optimizer, total_iters=2),
        lambda optimizer, _: stock.CosineAnnealingWarmRestarts(optimizer, 1),
        lambda optimizer, _: stock.CosineAnnealingWarmRestarts(optimizer, 2, 2),
        lambda optimizer, _: stock.CosineAnnealingWarmRestarts(optimizer, 40),
    ],
)
def test_an_ordinary_schedule_by_epochs_is_left_alone(function, calls):
    trainer = toy.trainer(scheduler=lambda optimizer: function(optimizer, 8))
    for epochs in calls:
        trainer.fit(BATCHES * 3, epochs=epochs)
    assert trainer.history["lr"] == by_hand(function, 8)


def test_a_long_cycle_in_a_short_run_may_be_meant():
    with pytest.warns(DeepmlWarning, match="cycle of 15 steps.*lr_scheduler_step_policy"):
        toy.trainer(scheduler=partial(one_cycle, steps=15)).fit(BATCHES, epochs=2)


def test_a_rate_that_is_a_tensor():
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.1))
    options = {"lr_scheduler": stock.CosineAnnealingLR, "progress": False}
    trainer = Trainer(model, optimizer, torch.nn.CrossEntropyLoss(), **options)
    for _ in range(2):
        history = trainer.fit(BATCHES, epochs=2)
    assert history["lr"] == pytest.approx([0.1, 0.05] * 2)


def test_a_function_starts_from_the_rate_before_an_earlier_schedule():
    first, rates = recording(stock.CosineAnnealingLR)
    first.fit(BATCHES)
    options = {"lr_scheduler": stock.CosineAnnealingLR, "progress": False}
    Trainer(first.model, first.optimizer, first.criterion, **options).fit(BATCHES)
    assert rates == pytest.approx(2 * by_hand(stock.CosineAnnealingLR, 5))


def test_resuming_keeps_a_rate_that_a_callback_set(tmp_path):
    def tenth_and_stop(trainer, scores):
        trainer.optimizer.param_groups[0]["lr"] /= 10
        return True

    for callbacks in ([tenth_and_stop], []):
        trainer, rates = recording(stock.CosineAnnealingLR)
        trainer.fit(BATCHES, epochs=2, callbacks=callbacks, checkpoint_dir=tmp_path, resume=True)
    assert rates == pytest.approx([r / 10 for r in by_hand(stock.CosineAnnealingLR, 10)[5:]])

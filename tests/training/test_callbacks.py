"""Callbacks, several loggers, the moving average of the weights, and `restore_best`."""

import copy
import shutil

import pytest
import torch
import toy
from project import STORED
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim import swa_utils
from toy import Scripted

from deepml._warnings import DeepmlWarning
from deepml.metrics import Accuracy
from deepml.tracking import TensorboardLogger


class Watcher:
    def __init__(self):
        self.steps, self.epochs = 0, []

    def after_step(self, trainer):
        assert trainer.model[0].weight.grad.any()
        self.steps += 1

    def after_epoch(self, trainer, scores):
        assert not trainer.model.training
        self.epochs.append((self.steps, scores))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_hooks_run_after_each_optimizer_step_and_each_epoch():
    watcher, trainer = Watcher(), toy.trainer(gradient_accumulation_steps=2)
    history = trainer.fit(toy.loader(), toy.loader(), 2, callbacks=[watcher])
    rows = [{key: values[epoch] for key, values in history.items()} for epoch in range(2)]
    assert watcher.epochs == [(3, rows[0]), (6, rows[1])]
    assert history == toy.trainer(gradient_accumulation_steps=2).fit(toy.loader(), toy.loader(), 2)


def test_a_function_stops_the_run_after_the_checkpoint_and_states_come_back(tmp_path):
    def second_epoch(trainer, scores):
        return len(trainer.history["lr"]) == 2

    options = {"epochs": 3, "checkpoint_dir": tmp_path, "resume": True}
    history = toy.trainer().fit(toy.loader(), callbacks=[second_epoch, Watcher()], **options)
    assert len(history["lr"]) == 2
    assert torch.load(tmp_path / "last.pt")["history"] == history
    resumed, added = Watcher(), Watcher()
    toy.trainer().fit(toy.loader(), callbacks=[resumed, added], **options)
    assert (resumed.steps, added.steps) == (15, 5)
    with pytest.warns(DeepmlWarning, match="Watcher.*Renamed"):
        toy.trainer().fit(toy.loader(), callbacks=type("Renamed", (Watcher,), {})(), **options)


@pytest.mark.parametrize("callback", [Watcher, "stop", object()])
def test_what_is_no_callback_is_refused(callback):
    with pytest.raises(TypeError, match="after_epoch"):
        toy.trainer().fit(toy.loader(), callbacks=[callback])


def test_a_failure_of_one_logger_or_callback_costs_nothing_else(tmp_path):
    class Offline(TensorboardLogger):
        def log(self, scores, epoch):
            raise ConnectionError

    def draw_and_fail(trainer, scores):
        board.writer.add_image("mask", torch.ones(1, 2, 2), 1)
        raise ZeroDivisionError

    board = TensorboardLogger(tmp_path / "log")
    trainer = toy.trainer(logger=[Offline(tmp_path / "offline"), board])
    with pytest.raises(ZeroDivisionError):
        trainer.fit(toy.loader(), epochs=2, callbacks=[draw_and_fail], checkpoint_dir=tmp_path)
    tags = EventAccumulator(str(tmp_path / "log")).Reload().Tags()
    assert (tags["scalars"], tags["images"]) == (["loss/train", "lr"], ["mask"])
    assert torch.load(tmp_path / "last.pt")["history"] == trainer.history
    with pytest.raises(TypeError, match="logger needs"):
        toy.trainer(logger=[board, print])


def normed():
    return toy.network(toy.batch_norm())


class ByTorch:
    """torch's average with a decay of 0.8, which warms up unless it has had so many updates."""

    def __init__(self, updates=0):
        def average(means, weights, count):
            decay = min(0.8, (1 + updates + int(count)) / (10 + updates + int(count)))
            swa_utils.get_ema_multi_avg_fn(decay)(means, weights, count)

        self.model = swa_utils.AveragedModel(normed(), multi_avg_fn=average, use_buffers=True)

    def after_step(self, trainer):
        self.model.update_parameters(trainer.model)

    def loss(self):
        return toy.trainer(self.model.module).evaluate(toy.loader())["loss"]


def test_validation_and_the_checkpoint_have_torchs_average_and_training_is_untouched(tmp_path):
    plain, trainer = toy.trainer(normed()), toy.trainer(normed(), ema_decay=0.8)
    plain.fit(toy.loader(), epochs=3, callbacks=[by_torch := ByTorch()])
    for epochs in (2, 1):
        history = trainer.fit(toy.loader(), toy.loader(), epochs, checkpoint_dir=tmp_path)
    wanted = by_torch.loss()
    assert history["val_loss"][-1] == trainer.evaluate(toy.loader())["loss"] == wanted
    assert history["train_loss"] == plain.history["train_loss"]
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    saved = normed()
    saved.load_state_dict(torch.load(tmp_path / "last.pt")["model"])
    assert toy.trainer(saved).evaluate(toy.loader())["loss"] == wanted


def test_the_stored_checkpoint_with_an_average_and_a_callback(tmp_path):
    """It is of one epoch. Going on from it must give what two epochs in a row do."""
    shutil.copy(STORED / "checkpoint_2.pt", tmp_path / "last.pt")
    resumed, whole = (toy.trainer(normed(), ema_decay=0.8) for _ in range(2))
    watcher, loaders = Watcher(), (toy.loader(), toy.loader())
    resumed.fit(*loaders, 2, callbacks=[watcher], checkpoint_dir=tmp_path, resume=True)
    history = whole.fit(*loaders, 2, callbacks=[warm := ByTorch(updates=99)])
    assert resumed.history["train_loss"] == pytest.approx(history["train_loss"], rel=1e-5)
    assert resumed.history["val_loss"][1] == pytest.approx(warm.loss(), rel=1e-5)
    assert (watcher.steps, len(watcher.epochs)) == (10, 1)


def test_the_average_of_a_model_that_cannot_be_copied_or_has_16_bits():
    class Climbing(nn.Module):
        def __init__(self):
            super().__init__()
            self.height = nn.Parameter(torch.ones((), dtype=torch.bfloat16))
            self.mask = nn.Parameter(torch.tensor(-torch.inf), requires_grad=False)
            self.lazy = nn.LazyLinear(1)
            self.cached = self.height * 2  # deepcopy refuses a tensor with a history.

        def forward(self, inputs):
            return self.height + self.mask.exp() + 0 * self.lazy(inputs)

    model = Climbing()
    trainer = toy.trainer(model, lambda preds, _: -preds.mean(), lr=1, ema_decay=0.999)
    trainer.optimizer.param_groups[0]["momentum"] = 0
    trainer.fit(toy.loader(1, 1))
    trainer._average._updates = dict.fromkeys(trainer._average.means, 10**6)  # Past the warm-up.
    trainer.fit(toy.loader(19, 1))
    average = 2
    for height in range(3, 22):
        average = 0.999 * average + 0.001 * height
    assert -trainer.evaluate(toy.loader())["loss"] == pytest.approx(average, abs=0.01)
    assert model.height == 21


def test_weights_that_the_user_loads_take_the_averages_place(tmp_path):
    trainer = toy.trainer(normed(), ema_decay=0.9)
    options = {"val_metrics": {"score": Scripted(1, 2, 1)}, "monitor": "val_score"}
    history = trainer.fit(toy.loader(), toy.loader(5), 3, checkpoint_dir=tmp_path, **options)
    trainer.model.load_state_dict(torch.load(tmp_path / "best.pt")["model"])
    assert trainer.evaluate(toy.loader(5))["loss"] == history["val_loss"][1]


@pytest.mark.parametrize("decay", [1, -0.1, "0.9", True])
def test_a_decay_is_below_one(decay):
    with pytest.raises(ValueError, match="ema_decay"):
        toy.trainer(ema_decay=decay)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, preds, target):
        return nn.functional.cross_entropy(preds * self.scale, target)


@pytest.mark.parametrize("decay", [None, 0.5])
@pytest.mark.parametrize("where", ["memory", "folder", "resumed"])
def test_restore_best_leaves_the_weights_that_earned_the_best_score(tmp_path, where, decay):
    scores = {"score": Scripted(1, 3, 2, 2)}

    def fit(epochs):
        trainer = toy.trainer(normed(), Tempered(), ema_decay=decay)
        trainer.optimizer.add_param_group({"params": trainer.criterion.scale})
        options = {"checkpoint_dir": tmp_path, "resume": True} if where != "memory" else {}
        options |= {"val_metrics": scores, "monitor": "val_score", "restore_best": True}
        trainer.fit(toy.loader(), toy.loader(5), epochs, **options)
        return trainer

    if where == "resumed":
        fit(3)
    trainer = fit(4)
    plain = toy.trainer(copy.deepcopy(trainer.model), trainer.criterion)
    for each in (trainer, plain):
        assert each.evaluate(toy.loader(5))["loss"] == trainer.history["val_loss"][1]


def test_evaluating_between_steps_leaves_the_epochs_scores_alone():
    class Peek:
        def after_step(self, trainer):
            self.seen = trainer.evaluate(toy.loader(seed=1), metrics)

    metrics, peek, trainer = {"accuracy": Accuracy()}, Peek(), toy.trainer()
    history = trainer.fit(toy.loader(), metrics=metrics, callbacks=[peek])
    assert history == toy.trainer().fit(toy.loader(), metrics={"accuracy": Accuracy()})
    assert peek.seen == trainer.evaluate(toy.loader(seed=1), metrics)
    assert metrics["accuracy"].compute() == peek.seen["accuracy"]


def test_resuming_keeps_what_was_logged_by_step(tmp_path):
    class BySteps(Watcher):
        def after_step(self, trainer):
            self.steps += 1
            trainer.logger.writer.add_scalar("mine", 0.5, self.steps)

    for epochs in (1, 2):
        trainer = toy.trainer(logger=TensorboardLogger(tmp_path / "log"))
        trainer.fit(
            toy.loader(), epochs=epochs, checkpoint_dir=tmp_path, resume=True, callbacks=[BySteps()]
        )
        trainer.logger.close()
    events = EventAccumulator(str(tmp_path / "log")).Reload()
    assert [event.step for event in events.Scalars("mine")] == list(range(1, 11))


def test_a_new_head_starts_the_average_anew():
    trainer = toy.trainer(ema_decay=0.9)
    trainer.fit(toy.loader())
    trainer.model[-1] = nn.Linear(8, 3)
    fresh = toy.trainer(copy.deepcopy(trainer.model), ema_decay=0.9)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1, momentum=0.5)
    expected = fresh.fit(toy.loader(), toy.loader())["val_loss"]
    assert trainer.fit(toy.loader(), toy.loader())["val_loss"][1:] == expected

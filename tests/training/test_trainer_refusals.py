"""What would fail after an epoch is refused before the first step. What can go on, goes on."""

import errno
import os
import threading

import numpy as np
import pytest
import torch
import toy
from torch import nn

from deepml import Output
from deepml._warnings import DeepmlWarning


def assert_untrained(trainer):
    assert trainer.history == {}
    wanted = toy.network().state_dict()
    torch.testing.assert_close(trainer.model.state_dict(), wanted, rtol=0, atol=0)


class ByEpoch:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, epoch, metric=None):
        self.optimizer.param_groups[0]["lr"] = 1 / (1 + epoch)


@pytest.mark.parametrize("policy", ["epoch", "step"])
def test_a_scheduler_that_needs_the_epoch_is_refused_with_a_fix_that_works(policy):
    trainer = toy.trainer(lr=1, scheduler=ByEpoch, lr_scheduler_step_policy=policy)
    with pytest.raises(TypeError, match=r"ByEpoch\.step.*'epoch'.*callback") as caught:
        trainer.fit(toy.loader())
    assert_untrained(trainer)
    fix = eval(str(caught.value).split("such as ")[1][:-1], {"scheduler": trainer.lr_scheduler})
    trainer.lr_scheduler = None
    assert trainer.fit(toy.loader(), epochs=3, callbacks=[fix])["lr"] == [1, 1 / 2, 1 / 3]


@pytest.mark.parametrize(("result", "epochs"), [(12, 1), ("text", 1), (torch.ones(()), 1), (0, 3)])
def test_a_callbacks_result_that_is_no_boolean_gets_one_warning(result, epochs):
    callbacks = [lambda *_: None, lambda *_: result]
    with pytest.warns(DeepmlWarning, match=r"callbacks\[1\] \(<lambda>\) is no boolean") as caught:
        history = toy.trainer().fit(toy.loader(5), epochs=3, callbacks=callbacks)
    assert (len(history["lr"]), len(caught)) == (epochs, 1)


@pytest.mark.parametrize("result", [True, np.True_, torch.tensor(True), torch.tensor([True])])
def test_the_callback_that_stops_a_run_is_named(result, capsys):
    class Enough:
        def after_epoch(self, trainer, scores):
            return result

    toy.trainer(progress=True).fit(toy.loader(5), epochs=3, callbacks=[Enough()])
    assert capsys.readouterr().err.endswith("early: callbacks[0] (Enough) gave a true result.\n")


class Holding:
    def __init__(self, *state):
        self.states = list(state)

    def after_epoch(self, trainer, scores):
        self.states.append(1)

    def step(self):
        pass

    def state_dict(self):
        return {"first": self.states[0]}

    def load_state_dict(self, state):
        self.states = [state["first"]]


@pytest.mark.parametrize("state", [np.ones(2), lambda: 1, threading.Lock(), ByEpoch(None)])
@pytest.mark.parametrize("owner", ["callback Holding", "scheduler"])
def test_a_state_that_cannot_be_stored(tmp_path, owner, state):
    trainer, callbacks = toy.trainer(), [Holding(state)]
    if owner == "scheduler":
        trainer.lr_scheduler = callbacks.pop()
    with pytest.raises(TypeError, match=f"{owner}.*plain Python values"):
        trainer.fit(toy.loader(), callbacks=callbacks, checkpoint_dir=tmp_path)
    assert_untrained(trainer)
    assert len(trainer.fit(toy.loader(), callbacks=callbacks)["lr"]) == 1


def test_a_callback_may_have_no_state_at_first(tmp_path):
    toy.trainer().fit(toy.loader(), callbacks=[Holding()], checkpoint_dir=tmp_path)
    assert torch.load(tmp_path / "last.pt")["callbacks"] == [{"Holding 1": {"first": 1}}]


def with_own_loss(when):
    def predict(model, batch):
        preds = model(batch[0] + torch.rand(()))
        loss = nn.functional.cross_entropy(preds, batch[1]) if when(model, batch) else None
        return Output(preds, batch[1], loss=loss)

    trainer = toy.trainer(predict=predict)
    trainer.criterion = None
    return trainer


@pytest.mark.parametrize("monitor", [None, "val_loss"])
def test_a_monitored_loss_that_only_training_has(monitor):
    trainer = with_own_loss(lambda model, batch: model.training)
    with pytest.raises(ValueError, match=r"'val_loss'.*monitor="):
        trainer.fit(toy.loader(), toy.loader(), monitor=monitor)
    assert_untrained(trainer)
    assert "val_loss" not in trainer.fit(toy.loader(), toy.loader(), monitor="train_loss")


@pytest.mark.parametrize(
    "val",
    [
        lambda: toy.loader(shuffle=True, generator=torch.Generator().manual_seed(1)),
        lambda: toy.loader(num_workers=1, persistent_workers=True),
        lambda: iter(list(toy.loader())),
    ],
)
def test_looking_for_the_validations_loss_leaves_the_run_alone(val):
    """Only the short last batch has a loss there. Monitoring `train_loss` needs no look."""

    def fit(monitor):
        trainer = with_own_loss(lambda model, batch: model.training or len(batch[1]) < 5)
        return trainer.fit(toy.loader(shuffle=True), val(), monitor=monitor), torch.rand(())

    assert fit("val_loss") == fit("train_loss")


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    (tmp_path / ".lock").write_text("1\nanother-machine\n")  # As a killed run may leave it.
    for epochs in (1, 2):
        with pytest.warns(DeepmlWarning, match="cannot be locked") as caught:
            toy.trainer().fit(toy.loader(), epochs=epochs, checkpoint_dir=tmp_path, resume=True)
        assert len(caught) == 1
    assert len(torch.load(tmp_path / "last.pt")["history"]["lr"]) == 2


def test_a_lock_that_is_held_is_named(tmp_path):
    fcntl = pytest.importorskip("fcntl")
    with (tmp_path / ".lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(FileExistsError, match=r"no such run, delete .*\.lock"):
            toy.trainer().fit(toy.loader(), checkpoint_dir=tmp_path)

"""A run that uses every kind of state."""

import itertools
import os
import random
from functools import partial

import numpy as np
import torch
import toy
from torch.utils.data import DataLoader

from deepml.metrics import Accuracy


class Shrinking:
    """A callback whose state changes the weights, and which moves the random state on."""

    def __init__(self):
        self.state = {"steps": 0, "factor": np.float64(1)}

    def after_step(self, trainer):
        self.state["steps"] += 1
        trainer.model[0].bias.data *= self.state["factor"] - self.state["steps"] / 999

    def after_epoch(self, trainer, scores):
        self.state["factor"] -= scores["val_loss"] / 99
        random.random()

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def run(folder, epochs=4, on_step=lambda: None, count=23, ema_decay=0.7, **loading):
    def predict(model, batch):
        on_step()
        return model(batch[0] + random.random() / 9 + np.random.rand() / 9), batch[1]

    random.seed(0)
    np.random.seed(0)
    trainer = toy.trainer(
        toy.network(toy.batch_norm(), torch.nn.Dropout(0.2)),
        lr=np.float64(0.1),
        scheduler=partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.3, total_steps=999),
        lr_scheduler_step_policy="step",
        gradient_accumulation_steps=2,
        precision="16-mixed",
        predict=predict,
        ema_decay=ema_decay,
    )
    train = DataLoader(toy.samples(count), 5, shuffle=True, **loading)
    options = {"checkpoint_dir": folder, "resume": True, "callbacks": [Shrinking()]}
    trainer.fit(train, toy.loader(seed=1), epochs, {"acc": Accuracy()}, **options)
    return trainer


def assert_same_run(folder, reference):
    for name in ("last.pt", "best.pt"):
        got, wanted = (torch.load(each / name, weights_only=True) for each in (folder, reference))
        for key in ("model", "trained", "callbacks"):
            torch.testing.assert_close(got[key], wanted[key], rtol=0, atol=0)
        assert (got["history"], got["best"]) == (wanted["history"], wanted["best"])
    assert sorted(os.listdir(folder)) == ["best.pt", "last.pt"]


def run_until_paused(folder, point, at, pipe):
    """At that "step" or "save", it says so through the pipe, and waits to be killed."""
    calls = itertools.count(1)

    def pausing(function):
        def wrapped(*args):
            if next(calls) == at:
                pipe.send("paused")
                pipe.recv()
            return function(*args)

        return wrapped

    if point == "step":
        run(folder, on_step=pausing(lambda: None))
    else:
        os.replace = pausing(os.replace)
        run(folder)

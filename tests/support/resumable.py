"""A run that uses every kind of state."""

import contextlib
import itertools
import os
import random
from functools import partial

import numpy as np
import torch
import toy
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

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


class Shuffled(IterableDataset):
    """This process's share of `toy.samples`, in an order that the global random state decides."""

    def __init__(self, passes=10**9):
        self.passes, self.epoch = passes, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        inputs, target = toy.samples(23)[rank::world]
        for _ in range(self.passes):
            for at in torch.randperm(len(inputs)).tolist():
                yield inputs[at] + (random.random() + np.random.rand() + self.epoch) / 9, target[at]


class EndlessSampler:
    def __iter__(self):
        rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        while True:
            yield from (torch.randperm(10) * world + rank).tolist()


class Noisy(TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + torch.rand(4) / 9, target


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(*toy.samples(23).tensors), 5, shuffle=True),
    "generator": lambda: toy.loader(shuffle=True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda: toy.loader(shuffle=True, num_workers=1),
    "persistent": lambda: toy.loader(70, shuffle=True, num_workers=1, persistent_workers=True),
    "endless sampler": lambda: toy.loader(sampler=EndlessSampler()),
    "stream": lambda: DataLoader(Shuffled(1), 3),
    "stream in a worker": lambda: DataLoader(Shuffled(1), 3, num_workers=1),
    "endless stream": lambda: DataLoader(Shuffled(), 5),
}


class Killed(Exception):
    pass


def run_by_steps(folder, kind, killed_at=None):
    """Four epochs of three steps of two batches."""

    def predict(model, batch):
        if model.training and trainer.steps == killed_at:
            raise Killed
        return model(batch[0] + random.random() / 9 + np.random.rand() / 9), batch[1]

    random.seed(0)
    np.random.seed(0)
    model = toy.network(toy.batch_norm(), torch.nn.Dropout(0.2))
    trainer = toy.trainer(model, gradient_accumulation_steps=2, predict=predict, ema_decay=0.9)
    trainer.lr_scheduler = lambda it, steps: torch.optim.lr_scheduler.OneCycleLR(it, 0.3, steps)
    options = {"steps_per_epoch": 3, "checkpoint_dir": folder, "resume": True}
    with contextlib.suppress(Killed):
        trainer.fit(LOADERS[kind](), toy.loader(seed=1), 4, {"acc": Accuracy()}, **options)
    return trainer

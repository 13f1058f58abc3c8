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

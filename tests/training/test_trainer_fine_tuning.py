"""Frozen parts, layers and optimizers that act on a change of mode, and models that change."""

import copy
import shutil
from functools import partial

import pytest
import torch
import toy
from project import STORED
from torch import nn
from torch.nn.utils import prune

BATCHES = list(toy.loader())
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def with_backbone():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(4, 8), toy.batch_norm(), nn.Dropout(0.3))
    return nn.Sequential(backbone, nn.Dropout(0.1), nn.Linear(8, 3))


def frozen():
    model = with_backbone()
    model[0].requires_grad_(False).eval()
    return model


@pytest.mark.parametrize("decay", [None, 0.5])
@pytest.mark.parametrize("mode", [False, True])
def test_a_frozen_backbone_keeps_its_mode_through_calls_and_trainers(mode, decay):
    def make():
        model = frozen()
        model[0].train(mode)
        return toy.trainer(model, ema_decay=decay)

    trainer = make()
    trainer.evaluate(BATCHES)
    trainer.fit(BATCHES, BATCHES, 2)
    trainer.fit(BATCHES)
    assert not any(module.training for module in trainer.model.modules())
    toy.trainer(trainer.model).fit(BATCHES)

    plain = make()
    toy.epoch_by_hand(plain, BATCHES * 3)
    toy.epoch_by_hand(toy.trainer(plain.model), BATCHES)
    assert_equal(trainer.model.state_dict(), plain.model.state_dict())


def in_eval_mode_while_training(model, **options):
    seen = []

    def predict(model, batch):
        seen.append([name for name, each in model.named_modules() if not each.training])
        return model(batch[0]), batch[1]

    toy.trainer(model, predict=predict).fit(BATCHES[:1], **options)
    return [[name for name in names if name.count(".") < 2] for names in seen]


BACKBONE = ["0", "0.0", "0.1", "0.2"]


@pytest.mark.parametrize(
    ("prepare", "wanted"),
    [
        (lambda model: model[0].eval(), []),
        (lambda model: model[1].eval(), ["1"]),
        (lambda model: [each.eval() for each in model], []),
        (lambda model: model.eval(), []),
        (lambda model: model.eval()[0].requires_grad_(False).eval(), BACKBONE),
        (lambda model: model.eval().train()[0].requires_grad_(False), []),
        (lambda model: model[0].requires_grad_(False).eval()[0].requires_grad_(True), ["0.1"]),
        (lambda model: model[0].requires_grad_(False).eval()[2].train(), BACKBONE[:3]),
    ],
)
def test_which_parts_stay_in_eval_mode(prepare, wanted):
    model = with_backbone()
    prepare(model)
    assert in_eval_mode_while_training(model, epochs=2) == [wanted] * 2


def test_a_models_own_train_has_its_say():
    class FixedNorm(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0][1].eval()

    assert in_eval_mode_while_training(FixedNorm(*with_backbone()), epochs=2) == [["0.1"]] * 2


def backbone_of(trainer):
    return getattr(trainer.model, "_orig_mod", trainer.model)[0]


def thaw(trainer, scores):
    if len(trainer.history["lr"]) == 1:
        backbone_of(trainer).requires_grad_(True)


def freeze(trainer, scores):
    if len(trainer.history["lr"]) == 1:
        backbone_of(trainer).requires_grad_(False).eval()


@pytest.mark.parametrize(("make", "callback"), [(frozen, thaw), (with_backbone, freeze)])
def test_what_a_callback_freezes_or_thaws_is_resumed(tmp_path, make, callback):
    for epochs in (1, 2, 3):
        model = make()
        # The names are the plain model's, however it is wrapped.
        trainer = toy.trainer(torch.compiler.disable(model) if epochs == 1 else model)
        trainer.fit(BATCHES, None, epochs, checkpoint_dir=tmp_path, resume=True, callbacks=callback)

    plain = toy.trainer(make())
    toy.epoch_by_hand(plain, BATCHES)
    plain.model[0].requires_grad_(callback is thaw).train(callback is thaw)
    toy.epoch_by_hand(plain, BATCHES * 2)
    assert_equal(model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize("new_trainers", [False, True])
def test_a_script_may_freeze_other_parts_for_each_stage_of_one_run(tmp_path, new_trainers):
    trainer, stages = toy.trainer(), [False, True, False]
    for epochs, learns in enumerate(stages, 1):
        trainer = toy.trainer() if new_trainers else trainer
        trainer.model[0].requires_grad_(learns)
        trainer.fit(BATCHES, epochs=epochs, checkpoint_dir=tmp_path, resume=True)
    plain = toy.trainer()
    for learns in stages:
        plain.model[0].requires_grad_(learns)
        toy.epoch_by_hand(plain, BATCHES)
    assert_equal(trainer.model.state_dict(), plain.model.state_dict())


class Once:
    """Changes a model and its optimizer after the first epoch, and again on a resume."""

    def __init__(self, change, parts):
        self.change, self.done = partial(change, parts), False

    def after_epoch(self, trainer, scores):
        self.load_state_dict({"done": True})

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        if state["done"] and not self.done:
            self.change()
        self.done = state["done"]


def replace_head(parts):
    torch.manual_seed(1)
    parts.model[-1] = nn.Linear(8, 3)
    parts.optimizer.add_param_group({"params": parts.model[-1].parameters(), "lr": 0.3})


def prune_head(parts):
    prune.l1_unstructured(parts.model[-1], "weight", 0.5)


def test_a_callback_brings_its_parameter_group_back(tmp_path):
    def head_only():
        trainer = toy.trainer()
        trainer.optimizer = torch.optim.SGD(trainer.model[-1].parameters(), 0.1, momentum=0.5)
        return trainer

    def add_body(parts):
        parts.optimizer.add_param_group({"params": parts.model[0].parameters(), "lr": 0.01})
        parts.model.zero_grad()

    options = {"checkpoint_dir": tmp_path, "resume": True}
    for epochs in (2, 3):
        trainer = head_only()
        trainer.fit(BATCHES, epochs=epochs, callbacks=[Once(add_body, trainer)], **options)
    plain = head_only()
    toy.epoch_by_hand(plain, BATCHES)
    add_body(plain)
    toy.epoch_by_hand(plain, BATCHES * 2)
    assert_equal(trainer.model.state_dict(), plain.model.state_dict())
    with pytest.raises(ValueError, match="load_state_dict that adds it again"):
        head_only().fit(BATCHES, epochs=4, **options)


class AveragedByHand(dict):
    def __init__(self, warm=False):
        self.counts, self.warm = {}, warm

    def update(self, model):
        for name, weight in model.named_parameters():
            count = self.counts[name] + 1 if name in self else 99 * self.warm
            self.counts[name], decay = count, min(0.8, (1 + count) / (10 + count))
            self[name] = decay * self.get(name, weight.detach()) + (1 - decay) * weight.detach()

    def loss(self, model):
        for name, weight in model.named_parameters():
            weight.data = self[name]
        return toy.loss_by_hand(model.eval())


@pytest.mark.parametrize("stops", [[2], [1, 2]])
@pytest.mark.parametrize("change", [replace_head, prune_head])
def test_a_layer_that_a_callback_changes_is_averaged_from_then_on(tmp_path, change, stops):
    for epochs in stops:
        trainer = toy.trainer(ema_decay=0.8)
        options = {"checkpoint_dir": tmp_path, "resume": True, "callbacks": Once(change, trainer)}
        history = trainer.fit(BATCHES, BATCHES, epochs, **options)

    plain, average = toy.trainer(), AveragedByHand()
    toy.epoch_by_hand(plain, BATCHES, lambda: average.update(plain.model))
    change(plain)
    if change is replace_head:
        del average["2.weight"], average["2.bias"]
    toy.epoch_by_hand(plain, BATCHES, lambda: average.update(plain.model))
    assert history["val_loss"][1] == pytest.approx(average.loss(plain.model), rel=1e-6)


class LowRank(nn.Linear):
    """A frozen weight and a trainable update, which are one tensor in eval mode."""

    def __init__(self):
        super().__init__(8, 8)
        self.weight.requires_grad = self.is_merged = False
        self.up, self.down = nn.Parameter(torch.randn(8, 2) / 4), nn.Parameter(torch.ones(2, 8) / 4)

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).detach()
        self.is_merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.is_merged else inputs @ (self.up @ self.down).T)


def adapted():
    torch.manual_seed(0)
    return toy.network(LowRank())


@pytest.mark.parametrize("decay", [None, 0.8])
def test_layers_that_merge_in_eval_mode_train_validate_save_and_resume(tmp_path, decay):
    for epochs in (2, 3):
        trainer = toy.trainer(adapted(), ema_decay=decay)
        history = trainer.fit(BATCHES, BATCHES, epochs, checkpoint_dir=tmp_path, resume=True)
    assert history["train_loss"] == toy.trainer(adapted()).fit(BATCHES, None, 3)["train_loss"]

    plain, average = toy.trainer(adapted()), AveragedByHand()
    toy.epoch_by_hand(plain, BATCHES * 3, lambda: average.update(plain.model))
    torch.testing.assert_close(trainer.model.train().state_dict(), plain.model.state_dict())
    wanted = pytest.approx(average.loss(plain.model) if decay else toy.loss_by_hand(plain.model))
    assert history["val_loss"][-1] == wanted
    assert trainer.evaluate(BATCHES)["loss"] == wanted
    fresh = adapted()
    fresh.load_state_dict(torch.load(tmp_path / "last.pt")["model"])
    assert toy.loss_by_hand(fresh.eval()) == wanted


@pytest.mark.parametrize("in_folder", [False, True])
def test_restore_best_with_layers_that_merge(tmp_path, in_folder):
    trainer = toy.trainer(adapted())
    options = {"val_metrics": {"score": toy.Scripted(2, 1)}, "monitor": "val_score"}
    options |= {"checkpoint_dir": tmp_path if in_folder else None, "restore_best": True}
    trainer.fit(BATCHES, BATCHES[:1], 2, **options)
    plain = toy.trainer(adapted())
    toy.epoch_by_hand(plain, BATCHES)
    torch.testing.assert_close(trainer.model.train().state_dict(), plain.model.state_dict())


class Peek:
    def __init__(self):
        self.losses = []

    def after_step(self, trainer):
        self.losses.append(trainer.evaluate(BATCHES)["loss"])


@pytest.mark.parametrize("decay", [None, 0.8])
def test_evaluating_between_steps_gives_layers_their_modes_back(decay):
    trainer, plain = toy.trainer(adapted(), ema_decay=decay), toy.trainer(adapted())
    trainer.fit(BATCHES, callbacks=[Peek()])
    toy.epoch_by_hand(plain, BATCHES)
    torch.testing.assert_close(trainer.model.train().state_dict(), plain.model.state_dict())


class TwoPoints(torch.optim.SGD):
    """As a schedule-free optimizer, it steps from other weights than those that it wants scored."""

    def __init__(self, parameters):
        super().__init__([{"params": parameters, "training": True}], 0.1)

    def train(self, mode=True):
        (group,) = self.param_groups
        if mode != group["training"]:
            for weight in group["params"]:
                weight.data *= 2 if mode else 0.5
        group["training"] = mode

    def eval(self):
        self.train(False)


@pytest.mark.parametrize("make", [toy.network, adapted])
def test_an_optimizers_modes_are_set(tmp_path, make):
    def with_two_points():
        trainer = toy.trainer(make())
        trainer.optimizer = TwoPoints([p for p in trainer.model.parameters() if p.requires_grad])
        return trainer

    peek = Peek()
    for epochs in (1, 2):
        options = {"checkpoint_dir": tmp_path, "resume": True, "callbacks": [peek]}
        history = with_two_points().fit(BATCHES, BATCHES, epochs, **options)

    plain = with_two_points()
    toy.epoch_by_hand(plain, BATCHES * 2)
    plain.optimizer.eval()
    torch.testing.assert_close(torch.load(tmp_path / "last.pt")["model"], plain.model.state_dict())
    wanted = toy.loss_by_hand(plain.model)
    assert [history["val_loss"][1], peek.losses[-1]] == pytest.approx([wanted] * 2)


def test_the_stored_checkpoint_with_a_thawed_backbone_and_a_new_head(tmp_path):
    """It is of the first epoch below, with `thaw`, `Once(replace_head)` and an ema_decay of 0.8."""

    def make():
        trainer = toy.trainer(ema_decay=0.8)
        trainer.model[0].requires_grad_(False).eval()
        return trainer

    shutil.copy(STORED / "checkpoint_3.pt", tmp_path / "last.pt")
    trainer, options = make(), {"checkpoint_dir": tmp_path, "resume": True}
    history = trainer.fit(BATCHES, BATCHES, 2, callbacks=Once(replace_head, trainer), **options)

    plain, average = make(), AveragedByHand(warm=True)
    toy.epoch_by_hand(plain, BATCHES, lambda: average.update(plain.model))
    average.warm = False  # Only the new head warms up.
    first = average.loss(copy.deepcopy(plain.model))
    plain.model[0].requires_grad_(True)
    replace_head(plain)
    del average["2.weight"], average["2.bias"]
    toy.epoch_by_hand(plain, BATCHES, lambda: average.update(plain.model))
    assert history["val_loss"] == pytest.approx([first, average.loss(plain.model)], rel=1e-5)

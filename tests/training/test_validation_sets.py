"""A dict of loaders as `val_loader`."""

import pytest
import torch
import toy
from sklearn.metrics import accuracy_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, RandomSampler

from deepml import Trainer
from deepml.metrics import Accuracy, F1Score
from deepml.tracking import TensorboardLogger


def sets(**options):
    return {"near": toy.loader(17, seed=1, **options), "near_2": toy.loader(9, seed=2, **options)}


def test_each_set_has_its_own_scores_in_the_history_the_log_and_the_plot(tmp_path):
    trainer = toy.trainer(logger=TensorboardLogger(tmp_path))
    history = trainer.fit(
        toy.loader(), sets(), 2, {"acc": Accuracy()}, val_metrics={"f1": F1Score(3, average=None)}
    )
    for name, loader in sets().items():
        inputs, target = loader.dataset.tensors
        preds = trainer.model(inputs)
        loss = torch.nn.functional.cross_entropy(preds, target).item()
        wanted = loss, accuracy_score(target, preds.argmax(1))
        assert (history[f"val_{name}_loss"][-1], history[f"val_{name}_acc"][-1]) == pytest.approx(
            wanted
        )
    assert "val_loss" not in history
    logged = EventAccumulator(str(tmp_path)).Reload().Scalars("near_2_acc/val")
    assert [each.value for each in logged] == pytest.approx(history["val_near_2_acc"])

    _, axes = trainer.plot_history()
    assert [panel.get_title() for panel in axes] == ["loss", "acc", "f1"]
    assert len({(line.get_color(), line.get_marker()) for line in axes[2].lines}) == 6
    _, (panel,) = trainer.plot_history(keys=["loss"])
    drawn = {line.get_label(): list(line.get_ydata()) for line in panel.lines}
    assert drawn == {name: history[f"{name}_loss"] for name in ("train", "val_near", "val_near_2")}
    assert len({line.get_color() for line in panel.lines}) == 3


def test_monitor_and_patience_follow_one_set():
    whole = {name: toy.loader(5) for name in "ab"}
    score = toy.Scripted(1, 5, 2, 4, 3, 3, 4, 9)  # For a, b, a, b and so on.
    options = {"val_metrics": {"score": score}, "monitor": "val_b_score", "patience": 2}
    history = toy.trainer().fit(toy.loader(), whole, 9, **options)
    assert (history["val_a_score"], history["val_b_score"]) == ([1, 2, 3], [5, 4, 3])


def test_a_resumed_run_equals_a_whole_one_and_monitors_the_first_set(tmp_path):
    for epochs in (1, 3):
        resumed = toy.trainer()
        loaders = toy.loader(shuffle=True), sets(shuffle=True)
        resumed.fit(*loaders, epochs, checkpoint_dir=tmp_path, resume=True)
    assert resumed.history == toy.trainer().fit(*loaders, 3)
    assert torch.load(tmp_path / "last.pt")["best"]["key"] == "val_near_loss"


@pytest.mark.parametrize(
    ("loaders", "options", "message"),
    [
        ({}, {}, "needs names"),
        ({0: toy.loader()}, {}, r"needs names .* got \[0\]"),
        (
            sets(),
            {"monitor": "val_loss"},
            "Choose from: train_loss, val_near_loss, val_near_2_loss",
        ),
        (sets(), {"metrics": {"2_loss": Accuracy()}}, "give the key 'val_near_2_loss'"),
    ],
)
def test_refusals(loaders, options, message):
    with pytest.raises(ValueError, match=message):
        toy.trainer().fit(toy.loader(), loaders, **options)


def test_a_monitored_set_needs_a_loss():
    model = toy.network()
    trainer = Trainer(model, torch.optim.SGD(model.parameters()), progress=False)
    with pytest.raises(ValueError, match="to monitor 'val_near_2_loss'"):
        trainer.fit(toy.loader(), sets(), monitor="val_near_2_loss")


def test_epochs_of_a_number_of_steps():
    data, steps = toy.samples(7), []
    trainer = toy.trainer()
    trainer.model.register_forward_pre_hook(lambda _, inputs: steps.append(len(inputs[0])))
    trainer.fit(DataLoader(data, 4, sampler=RandomSampler(data, num_samples=5 * 4)), epochs=2)
    assert steps == [4] * 10

import dataclasses
import io
import math
import shutil
import sys
from functools import partial

import pytest
import sklearn.metrics as sk
import torch
import torchmetrics
import toy
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Subset, TensorDataset
from toy import Scripted

from deepml import Trainer
from deepml import metrics as m
from deepml.reports import ClassificationReport
from deepml.tracking import TensorboardLogger
from deepml.training import progress
from deepml.training.forward import to_device


def evaluate(criterion, preds, target, batch_size):
    loader = DataLoader(TensorDataset(preds, target), batch_size)
    return Trainer(nn.Identity(), None, criterion, progress=False, device="cpu").evaluate(loader)


def assert_same_weights(first, second, **tolerance):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **tolerance)


def test_fit_trains_as_a_plain_loop_does_and_scores_exactly():
    class Hits(nn.Module):
        def forward(self, predictions, targets):
            return (predictions.argmax(1) == targets).float().mean()

    metrics = {
        "f1": m.F1Score(3),
        "stock": torchmetrics.classification.MulticlassF1Score(3),
        "plain": Hits(),
    }
    trainer, val = toy.trainer(toy.network(nn.Dropout(0.1))), toy.loader(17, seed=1)
    history = trainer.fit(
        toy.loader(shuffle=True), val, 2, metrics, val_metrics={"auc": m.AUROC(3)}
    )

    plain = toy.trainer(toy.network(nn.Dropout(0.1)))
    for _ in range(2):
        seen = []
        for inputs, target in toy.loader(shuffle=True):
            plain.optimizer.zero_grad()
            preds = plain.model(inputs)
            functional.cross_entropy(preds, target).backward()
            plain.optimizer.step()
            seen.append((preds.detach(), target))
        list(val)  # It draws a seed.
    assert_same_weights(trainer.model, plain.model, rtol=0, atol=0)

    inputs, truth = val.dataset.tensors
    phases = {
        "train": map(torch.cat, zip(*seen, strict=True)),
        "val": (trainer.model(inputs), truth),
    }
    wanted = {"lr": 0.1}
    for phase, (preds, target) in phases.items():
        f1 = sk.f1_score(target, preds.argmax(1), average="macro")
        wanted[f"{phase}_loss"] = functional.cross_entropy(preds, target).item()
        wanted[f"{phase}_plain"] = sk.accuracy_score(target, preds.argmax(1))
        wanted |= {f"{phase}_f1": f1, f"{phase}_stock": f1}
    wanted["val_auc"] = sk.roc_auc_score(truth, preds.detach().softmax(1), multi_class="ovr")
    assert {key: values[-1] for key, values in history.items()} == pytest.approx(wanted, rel=1e-6)
    assert type(history) is dict
    assert all(list(map(type, values)) == [float, float] for values in history.values())
    assert metrics["f1"].confusion_matrix.sum() == 17


def test_history_grows_across_calls_and_plots():
    trainer = toy.trainer()
    trainer.fit(toy.loader(), epochs=2)
    history = trainer.fit(toy.loader(), toy.loader(), metrics={"acc": m.Accuracy()})
    assert history is trainer.history
    assert [math.isnan(value) for value in history["val_acc"]] == [True, True, False]
    axes = trainer.plot_history()[1]
    assert [(ax.get_title(), len(ax.lines)) for ax in axes] == [("loss", 2), ("acc", 2)]
    assert list(axes[0].lines[0].get_ydata()) == history["train_loss"]


def test_the_plot_has_one_panel_a_metric_and_marks_the_best_epoch():
    trainer = toy.trainer()
    metrics = {
        "iou": m.IoU(3, average=None),
        "named": Scripted(*[dict.fromkeys("abcdefghijk", 1)] * 6),
    }
    val_metrics = {"score": Scripted(1, 3, 2), "report": ClassificationReport(3)}
    loaders = toy.loader(5), toy.loader(5)
    trainer.fit(*loaders, 3, metrics, val_metrics=val_metrics, monitor="val_score")

    def drawn(**options):
        return [(ax.get_title(), len(ax.lines)) for ax in trainer.plot_history(**options)[1]]

    assert drawn()[:4] == [("loss", 2), ("iou", 6), ("named", 22), ("score", 1)]
    assert ("report/f1", 1) in drawn()
    assert drawn(keys=["val_iou", "loss", "lr"]) == [("iou", 3), ("loss", 2), ("lr", 1)]
    assert drawn(keys="iou/1") == [("iou", 2)]
    (mark,) = trainer.plot_history(keys=["score"])[1][0].collections
    assert mark.get_segments()[0][:, 0].tolist() == [2, 2]
    with pytest.raises(ValueError, match=r"no 'io'.*train_iou"):
        drawn(keys=["io"])


def test_evaluate_changes_nothing():
    trainer = toy.trainer(toy.network(toy.batch_norm()))
    assert list(trainer.evaluate(toy.loader(), {"acc": m.Accuracy()})) == ["loss", "acc"]
    assert_same_weights(trainer.model, toy.network(toy.batch_norm()), rtol=0, atol=0)
    assert (trainer.history, trainer.model.training) == ({}, True)


WEIGHTS = torch.tensor([0.2, 1.0, 5.0])


@pytest.mark.parametrize("batch_size", [1, 2, 7])
@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(ignore_index=255),
        nn.CrossEntropyLoss(WEIGHTS, ignore_index=255, label_smoothing=0.1),
        nn.NLLLoss(WEIGHTS, ignore_index=255),
        partial(functional.cross_entropy, weight=WEIGHTS, ignore_index=255),
    ],
)
def test_the_loss_does_not_depend_on_the_batch_size(criterion, batch_size):
    preds, target = torch.randn(7, 3, 4, 4), torch.randint(3, (7, 4, 4))
    target[:2], target[3, 1:] = 255, 255
    got = evaluate(criterion, preds, target.to(torch.uint8)[:, None], batch_size)
    assert got["loss"] == pytest.approx(criterion(preds, target).item(), rel=1e-6)


@pytest.mark.parametrize(
    ("criterion", "preds", "target", "loss"),
    [
        (nn.MSELoss(), [[1.0], [2.0], [4.0]], [1, 2, 3], 1 / 3),
        (nn.L1Loss(), [1.0, 2.0, 4.0], [[1.0], [2.0], [3.0]], 1 / 3),
        (nn.L1Loss(reduction="sum"), [1.0, 2.0, 4.0], [1.0, 2.0, 3.0], 1 / 3),
        (lambda p, t: ((p - t) ** 2).mean(), [[1.0], [2.0], [4.0]], [1.0, 2.0, 3.0], 1 / 3),
        (lambda p, t: ((p.squeeze(1) - t) ** 2).mean(), [[1.0], [2.0], [4.0]], [1, 2, 3], 1 / 3),
        (
            lambda p, t: (p - t.type_as(p)[:, None]).abs().mean(),
            [[1.0], [2.0], [4.0]],
            [1, 2, 3],
            1 / 3,
        ),
        (lambda p, t: functional.l1_loss(p[:, 0], t), [[1.0], [2.0], [4.0]], [1, 2, 3], 1 / 3),
        (nn.BCEWithLogitsLoss(), [[[[0.0]]]] * 3, [[[True]]] * 3, math.log(2)),
        (nn.CrossEntropyLoss(), [[0.0, 0.0]] * 3, [[0, 1]] * 3, math.log(2)),
        (nn.CrossEntropyLoss(), [[0.0, 0.0]] * 3, [1.0] * 3, math.log(2)),
        (nn.CrossEntropyLoss(), [[0.0, 0.0]] * 3, [-100] * 3, math.nan),
    ],
)
def test_the_loss_gets_the_target_that_it_needs(criterion, preds, target, loss):
    got = evaluate(criterion, torch.tensor(preds), torch.tensor(target), 2)
    assert got["loss"] == pytest.approx(loss, nan_ok=True)


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(("weights", "void"), [(None, -100), (torch.tensor([0.0, 1, 1]), 0)])
def test_a_batch_of_void_leaves_training_finite(steps, weights, void):
    inputs, target = toy.samples(8).tensors
    batches = [(inputs, torch.full_like(target, void))] * 3 + [(inputs, target)]
    trainer = toy.trainer(criterion=nn.CrossEntropyLoss(weights), gradient_accumulation_steps=steps)
    wanted = functional.cross_entropy(trainer.model(inputs), target, weights).item()
    assert trainer.fit(batches)["train_loss"] == pytest.approx([wanted])
    assert all(weights.isfinite().all() for weights in trainer.model.parameters())


@pytest.mark.parametrize("count", [64, 75])
@pytest.mark.parametrize(
    "criterion",
    [None, nn.CrossEntropyLoss(WEIGHTS, ignore_index=1), nn.CrossEntropyLoss(reduction="sum")],
)
def test_four_batches_of_8_are_one_of_32(count, criterion):
    whole = toy.trainer(criterion=criterion, lr=0.01)
    parts = toy.trainer(criterion=criterion, lr=0.01, gradient_accumulation_steps=4)
    whole.fit(toy.loader(count, 32), epochs=2)
    parts.fit(toy.loader(count, 8), epochs=2)
    assert_same_weights(parts.model, whole.model, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("32", torch.float32), ("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)],
)
def test_precision_and_clipping_after_unscaling(precision, dtype):
    trainer, seen = toy.trainer(lr=1, precision=precision, gradient_clip_max_norm=0.01), set()
    trainer.model.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    before = nn.utils.parameters_to_vector(trainer.model.parameters())
    trainer.fit(toy.loader(20, 20), toy.loader(), metrics={"acc": m.Accuracy()})
    moved = nn.utils.parameters_to_vector(trainer.model.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)
    assert seen == {dtype}


@pytest.mark.parametrize(("policy", "rates"), [("epoch", [1, 1 / 2]), ("step", [1, 1 / 8])])
def test_schedulers(policy, rates):
    halving = partial(lr_scheduler.ExponentialLR, gamma=0.5)
    options = {"lr_scheduler_step_policy": policy, "gradient_accumulation_steps": 2}
    assert (
        toy.trainer(lr=1, scheduler=halving, **options).fit(toy.loader(), epochs=2)["lr"] == rates
    )


def test_plateau_and_patience_follow_the_monitor():
    plateau = partial(lr_scheduler.ReduceLROnPlateau, mode="max", factor=0.5, patience=0)
    scores = {"score": Scripted(math.nan, 1, 2, 2, math.nan, 9)}
    options = {"val_metrics": scores, "monitor": "val_score", "patience": 2}
    history = toy.trainer(lr=1, scheduler=plateau).fit(toy.loader(), toy.loader(5), 9, **options)
    assert history["lr"] == [1, 0.5, 0.5, 0.5, 0.25]


def test_predict_for_dict_batches():
    batches = [{"x": x, "y": y, "files": ["a"] * len(y)} for x, y in toy.loader()]
    trainer = toy.trainer(predict=lambda model, batch: (model(batch["x"]), batch["y"]))
    assert trainer.fit(iter(batches)) == toy.trainer().fit(toy.loader())


def test_a_report_knows_samples_by_their_place_in_the_data_set():
    ordered, shuffled = ClassificationReport(3), ClassificationReport(3)
    toy.trainer().evaluate(toy.loader(), {"report": ordered})
    scores = toy.trainer().evaluate(toy.loader(shuffle=True), {"report": shuffled})
    assert ordered.worst(23) == shuffled.worst(23)
    assert scores["report/accuracy"] == ordered.compute()["accuracy"]


def test_reports_leave_the_shuffle_alone_and_take_draws_with_replacement():
    plain = toy.trainer().fit(toy.loader(shuffle=True), epochs=2)
    nested = {"all": m.MetricSet({"report": ClassificationReport(3)})}
    history = toy.trainer().fit(toy.loader(shuffle=True), epochs=2, metrics=nested)
    assert history["train_loss"] == plain["train_loss"]
    report, sampler = ClassificationReport(3), torch.utils.data.WeightedRandomSampler([1, 1], 9)
    toy.trainer().fit(toy.loader(sampler=sampler), metrics={"report": report})
    assert len(report.worst()) == 9


@pytest.mark.parametrize("form", [list, lambda rows: [{"y": row} for row in rows], lambda _: None])
def test_targets_that_are_no_tensor_weigh_by_samples(form):
    batches = [
        (torch.tensor(values), form(torch.zeros(len(values), 5))) for values in ([1.0] * 3, [5.0])
    ]
    trainer = Trainer(nn.Identity(), None, lambda preds, _: preds.mean(), progress=False)
    assert trainer.evaluate(batches) == {"loss": 2}


def test_a_half_precision_model_without_autocast():
    preds = torch.tensor([0.5, 0.5], dtype=torch.bfloat16)
    assert evaluate(nn.BCELoss(), preds, torch.tensor([0, 1]), 2)["loss"] == pytest.approx(
        math.log(2)
    )


def test_every_tensor_of_a_batch_is_moved():
    pair = dataclasses.make_dataclass("Pair", ["rows", "name"], frozen=True)
    moved = to_device({"a": (pair([torch.ones(1)], "x"),)}, torch.device("meta"))["a"][0]
    assert (moved.rows[0].is_meta, moved.name) == (True, "x")


def test_a_distributed_sampler_is_reshuffled():
    data = Subset(toy.samples(9), range(9))
    sampler = torch.utils.data.DistributedSampler(data, 1, 0)
    toy.trainer().fit(DataLoader(data, 3, sampler=sampler), epochs=3)
    assert sampler.epoch == 2


INPUTS, TARGET = toy.samples(4).tensors


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"train_loader": []}, ValueError, "training loader is empty"),
        ({"val_loader": toy.loader(3, drop_last=True)}, ValueError, "evaluation loader is empty"),
        ({"train_loader": iter([])}, ValueError, "generator"),
        ({"train_loader": [{"x": INPUTS, "y": TARGET}]}, TypeError, "got a dict.*predict="),
        ({"train_loader": [(INPUTS, TARGET, TARGET)]}, TypeError, "tuple of 3"),
        ({"train_loader": [(INPUTS, TARGET / 3)]}, ValueError, "whole class labels"),
        ({"metrics": {"loss": m.Accuracy()}}, ValueError, "named 'loss'"),
        ({"metrics": {"acc": sk.accuracy_score}}, TypeError, "'acc' must be a torch.nn.Module"),
        ({"metrics": {"iou": m.IoU(7)}}, ValueError, "Metric 'iou'"),
        ({"metrics": {"a": m.IoU(3)}, "val_metrics": {"a": m.IoU(3)}}, ValueError, "both"),
        ({"val_loader": None, "val_metrics": {"a": m.IoU(3)}}, ValueError, "needs a val_loader"),
        ({"monitor": "val_ac", "metrics": {"acc": m.Accuracy()}}, ValueError, "train_acc, val_acc"),
        (
            {"monitor": "val_r/f2", "metrics": {"r": ClassificationReport(3)}},
            ValueError,
            "val_r/f1",
        ),
        ({"monitor": "val_l1", "metrics": {"l1": nn.L1Loss()}}, ValueError, "higher_is_better"),
        ({"resume": True}, ValueError, "checkpoint_dir"),
        ({"epochs": 1.5}, ValueError, "epochs"),
    ],
)
def test_clear_errors_before_any_step(options, error, message):
    trainer = toy.trainer()
    with pytest.raises(error, match=message):
        trainer.fit(**{"train_loader": toy.loader(), "val_loader": toy.loader(), **options})
    assert trainer.history == {}
    assert_same_weights(trainer.model, toy.network(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "bf16-mixed"),
        ({"gradient_accumulation_steps": 0}, "positive"),
        ({"scheduler": partial(lr_scheduler.ReduceLROnPlateau, mode="max")}, 'mode="min"'),
        ({"criterion": nn.MSELoss()}, "broadcast"),
        ({"criterion": functional.l1_loss}, "broadcast"),
        ({"criterion": nn.CrossEntropyLoss(reduction="none")}, "one number"),
    ],
)
def test_bad_setups(options, message):
    with pytest.raises(ValueError, match=message):
        toy.trainer(**options).fit(toy.loader())


def logged(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def test_ctrl_c_keeps_finished_epochs_in_history_and_log(tmp_path):
    class Interrupting(Scripted):
        def forward(self, preds, target):
            if (value := super().forward(preds, target)) is None:
                raise KeyboardInterrupt
            return value

    trainer = toy.trainer(logger=TensorboardLogger(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(toy.loader(5), toy.loader(5), 9, {"top_5": Interrupting(1, 2, 3, 4, 5, None)})
    assert trainer.history["val_top_5"] == [2, 4]
    tags = {"loss/train", "loss/val", "top_5/train", "top_5/val", "lr"}
    assert logged(tmp_path).keys() == tags
    for tag, values in logged(tmp_path).items():
        key = "_".join(reversed(tag.split("/")))
        assert values == pytest.approx(dict(enumerate(trainer.history[key], 1)), rel=1e-7)


@pytest.mark.parametrize("same_logger", [False, True])
def test_going_back_to_an_earlier_epoch_purges_the_later_ones_from_the_log(tmp_path, same_logger):
    def fit(epochs):
        trainer = toy.trainer(logger=logger)
        trainer.fit(toy.loader(), epochs=epochs, checkpoint_dir=tmp_path, resume=True)

    logger = TensorboardLogger(tmp_path / "log")
    fit(2)
    shutil.copy(tmp_path / "last.pt", tmp_path / "early.pt")
    fit(4)
    shutil.copy(tmp_path / "early.pt", tmp_path / "last.pt")
    logger = logger if same_logger else TensorboardLogger(tmp_path / "log")
    fit(4)
    events = plugin_event_accumulator.EventAccumulator(str(tmp_path / "log")).Reload()
    assert [event.step for event in events.Tensors("loss/train")] == [1, 2, 3, 4]


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Counted(m.Accuracy):
    computes = 0

    def compute(self):
        self.computes += 1
        return super().compute()


def test_a_log_file_gets_a_line_an_epoch_and_no_running_computes(capsys):
    counted = Counted()
    history = toy.trainer(progress=True).fit(toy.loader(), epochs=2, metrics={"acc": counted})
    loss, accuracy = history["train_loss"][1], history["train_acc"][1]
    lines = capsys.readouterr().err.split("\n")
    assert lines[1:] == [f"epoch 2/2  train_loss={loss:#.4g} train_acc={accuracy:#.4g}", ""]
    assert counted.computes == 2


@pytest.mark.parametrize("notebook", [False, True])
def test_the_bar_shows_running_values_of_cheap_metrics(notebook, monkeypatch):
    screen = Terminal()
    monkeypatch.setattr(sys, "stdout" if notebook else "stderr", screen)
    monkeypatch.setattr(progress, "_in_notebook", lambda: notebook)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_DRAWS", 0)
    batches = [(torch.eye(2), torch.tensor(target)) for target in ([0, 1], [0, 0])]
    stock = torchmetrics.classification.MulticlassAccuracy(2, average="micro")
    trainer = Trainer(nn.Identity(), None, nn.CrossEntropyLoss(), device="cpu")
    trainer.evaluate(batches, {"acc": m.Accuracy(), "stock": stock, "auc": m.AUROC(2)})
    drawn = screen.getvalue()
    assert "acc=1.000 stock=1.000" in drawn
    assert "acc=0.7500 stock=0.7500" in drawn
    assert "auc" not in drawn
    assert "\n" not in drawn

"""Ordinary mistakes with a criterion, a schedule or a loader, and right programs like them."""

import functools
import math
from functools import partial

import pytest
import torch
import toy
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.optim import lr_scheduler
from torch.utils import data

from deepml import Trainer
from deepml._warnings import DeepmlWarning
from deepml.reports import ClassificationReport


class Perceptual(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head = nn.BatchNorm1d(1, eps=1e-12).eval(), nn.Identity()

    def forward(self, preds, target):
        return functional.mse_loss(self.head(self.features(preds)), self.features(target))


def test_a_criterion_keeps_the_modes_that_its_owner_set():
    model, criterion, modes = nn.Linear(1, 1), Perceptual(), []
    model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.tensor([10.0])})
    criterion.head.register_forward_hook(lambda module, *_: modes.append(module.training))
    batches = [(torch.arange(4.0)[:, None],) * 2]
    trainer = toy.trainer(model, criterion, lr=0)
    for _ in range(2):
        history = trainer.fit(batches, batches)
    assert history["train_loss"] == history["val_loss"] == pytest.approx([100, 100])
    assert criterion.features.running_mean == 0
    assert modes == [True, False, True, False]
    assert [module.training for module in criterion.modules()] == [True, False, True]


def test_a_criterions_own_train_has_its_say():
    class Fixed(Perceptual):
        def train(self, mode=True):
            super().train(mode)
            self.features.eval()

    criterion, batches = Fixed(), [(torch.arange(4.0)[:, None],) * 2]
    criterion.features.train()
    toy.trainer(nn.Linear(1, 1), criterion).fit(batches, batches, 2)
    assert criterion.features.running_mean == 0


def test_a_model_inside_its_criterion_still_trains():
    criterion, modes = nn.CrossEntropyLoss(), []
    criterion.model = toy.network().eval()
    criterion.model.register_forward_hook(lambda module, *_: modes.append(module.training))
    toy.trainer(criterion.model, criterion).fit(toy.loader(5), toy.loader(5))
    assert modes == [True, False]


def loss_of(criterion, preds, target):
    return Trainer(nn.Identity(), None, criterion, progress=False).evaluate([(preds, target)])


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize(
    ("criterion", "preds", "target"),
    [
        (nn.CrossEntropyLoss(), (4, 1, 2, 2), (4, 1, 2, 2)),
        (nn.CrossEntropyLoss(), (4, 1, 2, 2), (4, 2, 2)),
        (nn.CrossEntropyLoss(), (4,), (4,)),
        (functional.cross_entropy, (1, 1), (1,)),
        (nn.NLLLoss(), (4, 1), (4,)),
        (lambda preds, target: nn.CrossEntropyLoss()(preds, target) + 1, (4, 1), (4, 1)),
    ],
)
def test_cross_entropy_on_one_logit_is_refused(criterion, preds, target, dtype):
    labels = (torch.arange(1, 1 + math.prod(target)) % 2).reshape(target).to(dtype)
    with pytest.raises(ValueError, match="BCEWithLogitsLoss"):
        loss_of(criterion, torch.randn(preds), labels)


class TwoSided(nn.CrossEntropyLoss):
    def forward(self, preds, target):
        return super().forward(torch.cat([-preds, preds], 1), target)


@pytest.mark.parametrize(
    ("criterion", "preds", "target", "loss"),
    [
        (lambda *pair: functional.cross_entropy(*pair), [0.0, 0.0], [0.25, 0.75], math.log(2)),
        (nn.CrossEntropyLoss(), [[3.0]], [0], 0),
        (TwoSided(), [[0.0], [0.0]], [0, 1], math.log(2)),
    ],
)
def test_one_row_of_logits_has_right_uses(criterion, preds, target, loss):
    got = loss_of(criterion, torch.tensor(preds), torch.tensor(target))
    assert got["loss"] == pytest.approx(loss)


@pytest.mark.parametrize(
    ("precision", "middle"), [("32", nn.Identity), ("16-mixed", toy.batch_norm)]
)
def test_a_nan_batch_ends_the_run_and_spares_the_checkpoint(tmp_path, precision, middle):
    trainer, batches = toy.trainer(toy.network(middle()), precision=precision), list(toy.loader())
    trainer.fit(batches, checkpoint_dir=tmp_path)
    before = (tmp_path / "last.pt").read_bytes()
    spoiled = [*batches, (batches[0][0] * math.nan, batches[0][1])]
    for loader in (spoiled, batches):
        with pytest.raises(FloatingPointError, match="epoch 2"):
            trainer.fit(loader, epochs=2, checkpoint_dir=tmp_path)
        assert (tmp_path / "last.pt").read_bytes() == before
    history = trainer.fit(batches, epochs=2, checkpoint_dir=tmp_path, resume=True)
    assert list(map(math.isfinite, history["train_loss"])) == [True, True]


def test_masks_of_infinity_and_lazy_layers_are_no_divergence():
    model = toy.network(nn.LazyLinear(8))
    model.register_buffer("mask", torch.tensor([-math.inf, math.nan]))
    model.transitions = nn.Parameter(torch.tensor([-math.inf, 0]))
    assert len(toy.trainer(model).fit(toy.loader(), epochs=2)["lr"]) == 2


def test_an_epoch_is_finished_and_saved_when_the_logger_raises(tmp_path):
    class Offline:
        def log(self, scores, epoch):
            raise ConnectionError

        def flush(self):
            pass

    halving = partial(lr_scheduler.ExponentialLR, gamma=0.5)
    trainer = toy.trainer(lr=1, scheduler=halving, logger=Offline())
    with pytest.raises(ConnectionError):
        trainer.fit(toy.loader(), epochs=2, checkpoint_dir=tmp_path)
    assert torch.load(tmp_path / "last.pt")["history"] == trainer.history
    trainer.logger = None
    assert trainer.fit(toy.loader())["lr"] == [1, 0.5]


def warmed_up(optimizer, length):
    parts = lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, length)
    return lr_scheduler.SequentialLR(optimizer, parts, [1])


@pytest.mark.parametrize(
    ("scheduler", "name"),
    [
        (lr_scheduler.CosineAnnealingLR, "T_max"),
        (lr_scheduler.CosineAnnealingWarmRestarts, "T_0"),
        (warmed_up, "T_max"),
        (lambda optimizer, n: lr_scheduler.OneCycleLR(optimizer, 0.1, n), "total_steps"),
        (lambda optimizer, n: lr_scheduler.ReduceLROnPlateau(optimizer, patience=n), "patience"),
    ],
)
def test_resuming_names_the_schedulers_changed_arguments(tmp_path, scheduler, name):
    def fit(length, epochs):
        trainer = toy.trainer(scheduler=lambda optimizer: scheduler(optimizer, length))
        trainer.fit(toy.loader(), epochs=epochs, checkpoint_dir=tmp_path, resume=True)

    fit(3, 2)
    fit(3, 3)
    with pytest.warns(DeepmlWarning, match=f"{name} was 3, and is now 4") as caught:
        fit(4, 3)
    assert len(caught) == 1


def test_the_schedule_waits_for_a_step_that_the_scaler_skips():
    scheduler = partial(lr_scheduler.ExponentialLR, gamma=0.5)
    options = {"precision": "16-mixed", "lr_scheduler_step_policy": "step"}
    trainer, steps = toy.trainer(lr=0.01, scheduler=scheduler, **options), []
    trainer.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    batches = list(toy.loader(20))
    trainer.fit([(batches[0][0] * 1e4, batches[0][1]), *batches])
    assert 0 < len(steps) == trainer.steps < 5
    assert trainer.optimizer.param_groups[0]["lr"] == 0.01 * 0.5 ** len(steps)


class Stream(data.IterableDataset):
    def __init__(self):
        self.epoch, self.read = None, []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.read.append(self.epoch)
        return iter(toy.loader())

    def __len__(self):
        return 99  # An estimate.


class OwnLoader(data.DataLoader):
    set_epoch = Stream.set_epoch

    def __iter__(self):
        self.read.append(self.epoch)
        return super().__iter__()


def test_streams_and_loaders_are_told_the_epoch():
    bare, inner, own = Stream(), Stream(), OwnLoader(toy.samples(9), 3)
    own.read = []
    for loader in (bare, data.DataLoader(inner, None), own):
        toy.trainer().fit(loader, epochs=3, metrics={"report": ClassificationReport(3)})
    assert bare.read == inner.read == own.read == [0, 1, 2]


class Exhausted(data.TensorDataset):
    def __getitem__(self, index):
        return next(iter([])) if index == 8 else super().__getitem__(index)


@pytest.mark.parametrize(("workers", "report"), [(0, False), (0, True), (1, False)])
def test_a_loader_that_ends_before_its_length(workers, report):
    loader = data.DataLoader(Exhausted(*toy.samples(32).tensors), 4, num_workers=workers)
    metrics = {"report": ClassificationReport(3)} if report else {}
    with pytest.warns(DeepmlWarning, match="after 2 of its 8 batches.*StopIteration") as caught:
        toy.trainer().fit(loader, epochs=2, metrics=metrics)
    assert len(caught) == 1


def test_a_batch_sampler_may_overestimate_its_length():
    class Buckets(list):
        def __len__(self):
            return 9

    loader = data.DataLoader(toy.samples(4), batch_sampler=Buckets([[0, 1], [2, 3]]))
    for metrics in ({}, {"report": ClassificationReport(3)}):
        assert toy.trainer().evaluate(loader, metrics)["loss"] > 0


# Sequences of several lengths. The first number is the logit, so samples 1, 4 and 6 are mistakes.
SEQUENCES = [
    (torch.full((length,), logit), label)
    for length, logit, label in zip(
        [2, 5, 3, 4, 1, 3, 6, 2],
        [1.0, -2.0, -3.0, 4.0, 5.0, 6.0, -7.0, -8.0],
        [1, 1, 0, 1, 0, 1, 1, 0],
        strict=True,
    )
]


def padded(samples):
    sequences, labels = zip(*samples, strict=True)
    return pad_sequence(sequences, batch_first=True), torch.tensor(labels)


def longest_first(samples):
    return padded(sorted(samples, key=lambda sample: -len(sample[0])))


def scored(report, **loading):
    def predict(model, batch):
        return batch[0][:, 0], batch[1]

    trainer = Trainer(nn.Identity(), None, nn.BCEWithLogitsLoss(), progress=False, predict=predict)
    return trainer.evaluate(data.DataLoader(SEQUENCES, 4, **loading), {"r": report})["r/accuracy"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collate_fn_that_only_pads_keeps_the_samples_places(workers):
    report = ClassificationReport()
    scored(report, collate_fn=padded, shuffle=True, num_workers=workers)
    assert [mistake.id for mistake in report.mistakes()] == [6, 4, 1]


@pytest.mark.parametrize(
    ("collate_fn", "accuracy"),
    [
        (longest_first, 5 / 8),
        (lambda samples: padded([each for each in samples if len(each[0]) != 5]), 5 / 7),
        (lambda samples: padded([each for each in samples if len(each[0]) != 6]), 5 / 7),
        (lambda samples: padded(samples + [each for each in samples if len(each[0]) == 6]), 5 / 9),
    ],
)
def test_a_collate_fn_that_sorts_drops_or_adds_needs_ids(collate_fn, accuracy, tmp_path):
    report = ClassificationReport()
    assert scored(report, collate_fn=collate_fn) == pytest.approx(accuracy)
    report.save(tmp_path / "report")
    for each in (report, ClassificationReport.load(tmp_path / "report")):
        assert each.interval("accuracy").value == pytest.approx(accuracy)
        assert sum(kind.samples for kind in each.confusions()) > 0
        for naming in (each.worst, each.mistakes, each.cases, functools.partial(each.subset, [0])):
            with pytest.raises(ValueError, match=r"collate_fn.*ids="):
                naming()


def test_a_reports_subclass_gets_the_places_of_shuffled_samples():
    class Sharpened(ClassificationReport):
        def update(self, preds, target):
            super().update(preds * 2, target)

    report = Sharpened()
    scored(report, collate_fn=padded, shuffle=True)
    assert [mistake.id for mistake in report.mistakes()] == [6, 4, 1]


def test_an_fsdp_model_is_refused():
    from torch.distributed.fsdp import FSDPModule

    sharded = type("FSDPLinear", (nn.Linear, FSDPModule), {})  # As fully_shard makes its classes.
    layer = nn.Linear(8, 8)
    layer.__class__ = sharded
    with pytest.raises(TypeError, match="FSDP"):
        toy.trainer(toy.network(layer))

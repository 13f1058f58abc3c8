"""Ids, groups, spacing and weights, from a set to each kind of member."""

import lightning
import numpy as np
import pytest
import torch
import torchmetrics as stock
from registry import assert_right, data, fed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from deepml import metrics as m
from deepml._batch.samples import SampleInfo
from deepml.metrics import MetricSet
from deepml.reports import ClassificationReport

BATCH = torch.tensor([0, 1, 1]), torch.tensor([1, 1, 1])
INFO = {"ids": ("a", "b", "c"), "groups": np.array([7, 7, 8]), "spacing": [(1, 2.5)] * 3}


class Passing(ClassificationReport):
    def update(self, preds, target):
        super().update(preds, target)


class Renaming(ClassificationReport):
    def update(self, preds, target, ids):
        super().update(preds, target, ids=[name.upper() for name in ids])


class Volume(stock.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros(()), "sum")

    def update(self, preds, target, spacing):
        self.total += (preds * spacing.prod(1)).sum()

    def compute(self):
        return self.total


class Patients(nn.Module):
    def forward(self, preds, target, groups=()):
        return len(set(groups))


@pytest.mark.parametrize("call", ["update", "forward"])
def test_each_member_gets_what_it_uses(call):
    reports = [ClassificationReport(), Passing(), ClassificationReport(), ClassificationReport()]
    members = {
        "plain report": reports[0],
        "subclass": reports[1],
        "nested": MetricSet({"report": reports[2]}),
        "collected": stock.MetricCollection({"report": reports[3]}),
        "renaming": Renaming(),
        "volume": Volume(),
        "patients": Patients(),
        "accuracy": m.Accuracy(),
        "stock": stock.classification.BinaryAccuracy(),
    }
    metrics = MetricSet(members)
    getattr(metrics, call)(*BATCH, **INFO)
    for report in reports:
        assert report.worst(1) == [("a", 0)]
        assert "2 groups" in report.to_dict()["convention"]
    assert members["renaming"].worst(1) == [("A", 0)]
    values = metrics.compute()
    assert [values[key] for key in ("volume", "patients")] == [5, 2]
    assert values["accuracy"] == values["stock"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("info", "error", "message"),
    [
        ({"ids": ["d"]}, ValueError, "1 ids for a batch of 3"),
        ({"groups": torch.arange(4)}, ValueError, "4 groups"),
        ({"spacing": [1.0, 1.0]}, ValueError, "a row for each"),
        ({"spacing": [torch.ones(2)] * 3}, ValueError, "torch.stack"),
        ({"sample_weight": [1, 1]}, ValueError, "3 samples"),
        ({"sample_weight": [1, 1, 1]}, ValueError, "sample_weights=True"),
        ({"id": [1, 2, 3]}, TypeError, "got 'id'"),
    ],
)
def test_bad_info_loses_nothing(info, error, message):
    metrics = fed(MetricSet({"ours": m.Accuracy(), "stock": stock.Accuracy("binary")}), BATCH)
    with pytest.raises(error, match=message):
        metrics.update(BATCH[1], BATCH[1], **info)
    assert metrics.compute() == pytest.approx({"ours": 2 / 3, "stock": 2 / 3})


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("form", [tuple, np.array, torch.tensor])
def test_spacing_as_a_loader_collates_it(samples, form):
    rows = [[1.0 + index, 5.0] for index in range(samples)]
    info = SampleInfo.of(samples, spacing=default_collate([form(row) for row in rows]))
    assert info.spacing.tolist() == rows
    assert info[:1].spacing.tolist() == rows[:1]


def test_as_many_samples_as_axes_leave_a_list_of_tensors_ambiguous():
    assert SampleInfo.of(2, spacing=default_collate([(1, 5)] * 2)).spacing.tolist() == [[1, 5]] * 2
    with pytest.warns(UserWarning, match="one tensor an axis"):
        assert SampleInfo.of(2, spacing=default_collate([(1, 5), (2, 6)])).spacing[1, 0] == 2


def test_a_bootstrapper_draws_the_spacing_with_its_samples():
    """One mask is off by a pixel of 2 mm, and the other by two of 1 mm."""
    target = torch.zeros(2, 9, 9).long()
    target[:, 2:5, 2:5] = 1
    preds = torch.stack([target[0].roll(1, 0), target[1].roll(2, 0)])
    drawn = stock.wrappers.BootStrapper(m.HausdorffDistance(), 9, sampling_strategy="multinomial")
    metrics = MetricSet({"hd": drawn})
    metrics.update(preds, target, spacing=[[2, 2], [1, 1]])
    assert metrics.compute() == {"hd/mean": 2, "hd/std": 0}


def test_a_call_gives_the_batch_and_keeps_the_stream():
    members = {
        "ours": m.Accuracy(),
        "stock": stock.Accuracy("binary"),
        "range": stock.wrappers.MinMaxMetric(m.Accuracy()),
        "nested": MetricSet({"recall": m.Recall()}),
        "plain": nn.L1Loss(),
    }
    metrics, keys = MetricSet(members), ["ours", "stock", "range/raw", "nested/recall"]
    metrics(torch.tensor([1.0]), torch.tensor([1]))
    batch = metrics(torch.tensor([0.0, 0, 1]), torch.tensor([1, 1, 1]))
    assert [batch[key] for key in [*keys, "plain"]] == pytest.approx([1 / 3] * 4 + [2 / 3])
    assert [metrics.compute()[key] for key in [*keys, "plain"]] == [1 / 2] * 5
    assert dict(metrics.items()) == dict(metrics) == members
    assert list(metrics.values()) == [metrics[key] for key in metrics]


def test_lightning_logs_a_set():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.scores = MetricSet({"iou": m.IoU(4, ignore_index=255)})

        def validation_step(self, batch):
            self.scores(*batch)
            self.log_dict(self.scores, on_step=True, on_epoch=True)

    trainer = lightning.Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, enable_checkpointing=False
    )
    trainer.validate(Module(), DataLoader(TensorDataset(*data("iou")), 7), verbose=False)
    assert_right("iou", trainer.callback_metrics["iou_epoch"], *data("iou"))
    assert_right("iou", trainer.logged_metrics["iou_step"], *(x[7:] for x in data("iou")))

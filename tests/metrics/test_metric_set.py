import pickle

import pytest
import torch
import torchmetrics as stock
from registry import CASES, assert_right, data, fed
from torch import nn

from deepml import metrics as m
from deepml._kernels import counts as kernels
from deepml.metrics import MetricSet
from deepml.reports import SegmentationReport


class MeanPrediction(nn.Module):
    def forward(self, predictions, targets):
        return predictions.mean()


@pytest.fixture
def readings(monkeypatch):
    seen, count = [], kernels.count
    monkeypatch.setattr(kernels, "count", lambda *batch: seen.append(batch) or count(*batch))
    return seen


def test_members_that_read_alike_share_one_reading(readings, kernel):
    names = ["pixel_accuracy", "accuracy", "iou", "dice_3d", "iou_per_image", "specificity", "mcc"]
    members = {name: CASES[name].make() for name in names}
    batch, report = data("iou"), SegmentationReport(4, ignore_index=255)
    values = fed(MetricSet(members | {"report": report}), batch).compute()
    assert len(readings) == 1
    assert values["report/iou"] == values["iou"]
    for name in names:
        assert_right(name, values[name], *batch)


def test_binary_members_share_too(readings):
    members = {"acc": m.Accuracy(), "iou": m.IoU(), "bin": m.BinaryAccuracy()}
    values = fed(MetricSet(members), ([0.2, 0.4], [1, 0]), ([-3.0, 2.0], [0, 1])).compute()
    assert len(readings) == 2
    assert values == pytest.approx({"acc": 3 / 4, "iou": 2 / 3, "bin": 3 / 4})


def test_members_that_read_differently_do_not():
    members = {
        "low": m.BinaryAccuracy(0.3),
        "high": m.BinaryAccuracy(0.7),
        "logits": m.BinaryAccuracy(0.7, from_logits=True),
        "void": m.BinaryAccuracy(0.7, ignore_index=0),
    }
    values = fed(MetricSet(members), ([0.9, 0.1, 0.5, 0.8], [1, 0, 1, 1])).compute()
    assert values == pytest.approx({"low": 1, "high": 3 / 4, "logits": 1 / 2, "void": 2 / 3})
    tops = MetricSet({"1": m.Accuracy(), "2": m.TopKAccuracy(2)})
    assert fed(tops, ([[3.0, 2, 1]], [1])).compute() == {"1": 0, "2": 1}


def test_all_kinds_together_give_a_flat_dict():
    shared = m.ConfusionMatrix(2)
    members = {
        "matrix": shared,
        "again": shared,
        "recall@0.5": m.Recall(2, average=None),
        "train": stock.classification.MulticlassAccuracy(2, average="micro"),
        "range": stock.wrappers.MinMaxMetric(m.Accuracy()),
        "group": stock.MetricCollection({"acc": m.Accuracy()}),
        "plain": MeanPrediction(),
    }
    metrics = MetricSet(members).to("cpu")
    for _ in range(2):
        metrics.reset()
        metrics.update(torch.tensor([[1.0, 0]] * 3), torch.tensor([0, 0, 0]))
        metrics.update(torch.zeros(0, 2), torch.zeros(0).long())
        metrics.update(torch.tensor([[5.0, 0]]), torch.tensor([1]))
        assert metrics.compute() == {
            "recall@0.5/0": 1,
            "recall@0.5/1": 0,
            **dict.fromkeys(["train", "range/raw", "range/max", "range/min", "group/acc"], 3 / 4),
            "plain": (3 * 0.5 + 2.5) / 4,
        }
    assert metrics["again"].compute().tolist() == [[3, 0], [1, 0]]


def test_a_refused_batch_reaches_no_member_and_the_error_names_the_key():
    metrics = MetricSet({"acc": m.Accuracy(), "plain": MeanPrediction(), "iou": m.IoU(2)})
    with pytest.raises(ValueError, match=r"Metric 'iou': target holds 5"):
        metrics.update(torch.tensor([0]), torch.tensor([5]))
    with pytest.raises(RuntimeError, match=r"Metric 'plain': mean"):
        metrics.update(torch.tensor([0]), torch.tensor([0]))
    assert all(value.isnan() for value in metrics.compute().values())


@pytest.mark.parametrize(
    ("members", "message"),
    [({"f": len}, "'f' must be a torch.nn.Module"), ({"c": m.IoU}, "call it"), ([m.IoU()], "dict")],
)
def test_what_is_no_metric(members, message):
    with pytest.raises(TypeError, match=message):
        MetricSet(members)


def test_a_subclass_that_works_in_forward():
    class Shifted(m.IoU):
        def forward(self, preds, target):
            return super().forward(preds, target - 1)

    assert fed(MetricSet({"iou": Shifted(3)}), ([0, 1], torch.tensor([1, 2]))).compute()["iou"] == 1


def test_names_that_collide():
    with pytest.raises(ValueError, match="'iou/0'"):
        MetricSet({"iou": m.IoU(2, average=None), "iou/0": m.Accuracy()}).compute()


@pytest.mark.parametrize("size", [1, 2, 7])
@pytest.mark.parametrize("weights", [None, torch.tensor([0.2, 1, 5])])
def test_a_loss_weighs_by_what_it_divides_by(size, weights):
    preds, target = torch.randn(7, 3, 4), torch.randint(3, (7, 4))
    target[0], target[3, 1:] = -100, -100
    narrow = target.to(torch.int8)
    losses = {how: nn.CrossEntropyLoss(weights, reduction=how) for how in ("mean", "sum")}
    values = fed(MetricSet(losses), *zip(preds.split(size), narrow.split(size), strict=True))
    wanted = losses["mean"](preds, target).item()
    assert values.compute() == pytest.approx({"mean": wanted, "sum": wanted})
    assert fed(MetricSet(losses), (preds[:1], target[:1])).compute()["mean"].isnan()


def test_a_member_that_is_replaced_gets_the_later_batches():
    metrics, later = MetricSet({"it": m.IoU(2)}), m.IoU(2)
    metrics.update(torch.tensor([0, 1]), torch.tensor([1, 0]))
    metrics.members[0] = later
    metrics.update(torch.tensor([0, 1]), torch.tensor([0, 1]))
    assert later.compute() == metrics.compute()["it"] == 1


def test_a_clone_has_its_own_state_and_one_prefix():
    metrics = MetricSet({"acc": m.Accuracy(), "mean": MeanPrediction()})
    metrics.update(torch.tensor([1.0, 0]), torch.tensor([1, 1]))
    train = metrics.clone(prefix="train_")
    val = pickle.loads(pickle.dumps(train)).clone(prefix="val_")
    val.update(torch.tensor([1.0, 1]), torch.tensor([1, 1]))
    assert metrics.clone().compute() == {"acc": 0.5, "mean": 0.5}
    assert train.clone().compute() == {"train_acc": 0.5, "train_mean": 0.5}
    assert val.compute() == {"val_acc": 0.75, "val_mean": 0.75}
    assert val["acc"] is val["val_acc"]

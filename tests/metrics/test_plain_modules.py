"""A plain module's value is one call on all batches, or else their mean with a warning."""

import pickle

import pytest
import sklearn.metrics as sk
import torch
from own_metrics import PlainF1
from registry import fed
from torch import nn

from deepml import Trainer
from deepml._engine import plain_modules
from deepml._warnings import DeepmlWarning
from deepml.metrics import MeanAbsoluteError, MetricSet

TARGET = torch.arange(40) % 10


def batches(*tensors, size=4):
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


class Right(nn.Module):
    def forward(self, preds, target):
        return (preds.argmax(1) == target).float().mean()


def test_a_perfect_models_f1_is_1_at_any_batch_size():
    trainer = Trainer(nn.Identity(), None, progress=False)
    loader = batches(torch.eye(10)[TARGET], TARGET)
    assert trainer.evaluate(loader, {"f1": PlainF1(10)}) == {"f1": pytest.approx(1)}


@pytest.mark.parametrize("size", [1, 7, 40])
def test_the_value_is_that_of_all_samples(size):
    logits, metrics = torch.randn(40, 10), MetricSet({"f1": PlainF1(10)})
    for _ in range(2):
        metrics.reset()
        first, *rest = batches(logits.clone(), TARGET, size=size)
        again = pickle.loads(pickle.dumps(fed(metrics, first)))
        first[0].zero_()  # A loader may use its memory again.
        for each in (metrics, again):
            wanted = sk.f1_score(TARGET, logits.argmax(1), average="macro")
            assert fed(each, *rest).compute()["f1"] == pytest.approx(wanted, abs=1e-6)


def test_sample_info_and_dicts_come_along():
    class Heaviest(nn.Module):
        def forward(self, preds, target, sample_weight, ids):
            return {"id": ids[sample_weight.argmax()], "range": preds.aminmax()}

    metrics = MetricSet({"it": Heaviest()})
    metrics.update(torch.ones(2), torch.ones(2), ids=[5, 6], sample_weight=[1, 3])
    metrics.update(torch.zeros(1), torch.ones(1), ids=[7], sample_weight=[2])
    assert metrics.compute() == {"it/id": 6, "it/range/0": 0, "it/range/1": 1}


def test_modules_share_one_copy_and_some_keep_none():
    class Pairwise(Right):
        batchwise = True

    with_buffer = Right()
    with_buffer.register_buffer("scale", torch.ones(()))
    members = [Right(), PlainF1(10), nn.CrossEntropyLoss(), Pairwise(), with_buffer]
    metrics = fed(MetricSet(dict(zip("abcde", members, strict=True))), (torch.eye(10), TARGET[:10]))
    first, second, *others = (member.kept for member in metrics.members)
    assert first[0]["preds"] is second[0]["preds"]
    assert others == [None] * 3


@pytest.mark.parametrize("reason", ["exceed 256 MiB", "shapes differ", "raised"])
def test_past_that_it_is_the_mean_with_one_warning(reason, monkeypatch):
    class Small(PlainF1):
        def forward(self, preds, target):
            assert len(preds) <= 4
            return super().forward(preds, target)

    given = batches(torch.randn(40, 10, 3), torch.randint(10, (40, 3)))
    if reason == "exceed 256 MiB":
        monkeypatch.setattr(plain_modules, "_MOST_BYTES", 2000)
    elif reason == "shapes differ":
        given[3] = tuple(part[..., :2] for part in given[3])
    module = Small(10) if reason == "raised" else PlainF1(10)
    metrics = fed(MetricSet({"f1": module, "right": Right()}), *given)
    with pytest.warns(DeepmlWarning, match=f"{reason}.*ConfusionMetric") as caught:
        values = [metrics.compute(), metrics.compute()]
    assert len(caught) == 1  # The share that is right is plainly a mean.
    assert metrics.members[0].kept is None
    scores = [
        sk.f1_score(
            t.flatten(), p.argmax(1).flatten(), labels=range(10), average="macro", zero_division=0
        )
        for p, t in given
    ]
    assert [each["f1"] for each in values] == pytest.approx([sum(scores) / 10] * 2, abs=1e-6)


def test_nothing_waits_for_a_device():
    batch = torch.eye(10, device="meta"), torch.arange(10, device="meta")
    metrics = fed(
        MetricSet({"f1": PlainF1(10)}),
        batch,
        batch,
        [part[:, None] if part.ndim < 2 else part[..., None] for part in batch],
    )
    assert metrics.members[0].dropped[0] == "their shapes differ"


def test_a_metric_inside_sees_each_sample_once_with_its_weight():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = MeanAbsoluteError(sample_weights=True)

        def forward(self, preds, target):
            return self.inner(preds, target)

    both = MetricSet({"it": Wrapper()})
    for _ in range(2):
        both.update(torch.tensor([1.0, 5.0]), torch.zeros(2), sample_weight=[3, 1])
    assert both.compute()["it"] == both["it"].inner.compute() == 2


def test_a_sparse_target():
    class Dense(nn.Module):
        batchwise = True

        def forward(self, preds, target):
            return (preds - target.to_dense()).abs().mean()

    assert MetricSet({"it": Dense()})(torch.zeros(2, 2), torch.eye(2).to_sparse())["it"] == 0.5

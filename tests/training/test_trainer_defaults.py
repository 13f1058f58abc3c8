"""Padding, a fresh moving average, divergence and narrow predictions, under default settings."""

import math

import pytest
import torch
import torchmetrics
import toy
from torch import nn

from deepml import Output, Trainer, convert
from deepml._warnings import DeepmlWarning
from deepml.metrics import Accuracy, MetricSet, Perplexity
from deepml.reports import ClassificationReport, MetricReport
from deepml.training import progress

# A perfect model of two tokens, which says nothing useful about the four that are padding.
TOKENS = torch.tensor([[1, 2, 0, 0, 0, 0]])
LOGITS = 99.0 * nn.functional.one_hot(TOKENS.where(TOKENS > 0, 4), 5).transpose(1, 2)


def padded(ignore_index=0, **options):
    return toy.trainer(nn.PReLU(), nn.CrossEntropyLoss(ignore_index=ignore_index), **options)


@pytest.mark.parametrize("where", ["metrics", "val_metrics"])
@pytest.mark.parametrize(
    "make",
    [
        lambda **options: Accuracy(**options),
        lambda **options: Perplexity(5, **options),
        lambda **options: MetricSet({"a": Accuracy(**options)}),
        lambda **options: MetricReport({"a": Perplexity(5, **options)}),
    ],
)
def test_padding_that_the_loss_ignores_is_not_scored_by_accident(make, where):
    trainer, batches = padded(), [(LOGITS, TOKENS)]
    with pytest.raises(ValueError, match=r"'it'.*ignore_index=0, or ignore_index=\(\)"):
        trainer.fit(batches, batches, **{where: {"it": make()}})
    assert trainer.steps == 0
    with pytest.raises(ValueError, match="ignore_index=0"):
        trainer.evaluate(batches, {"it": make()})
    assert list(trainer.evaluate(batches, {"it": make(ignore_index=0)}).values()) == [0, 1]


def test_padding_may_be_counted_on_purpose():
    metrics = {"it": Accuracy(ignore_index=())}
    assert padded().evaluate([(LOGITS, TOKENS)], metrics)["it"] == pytest.approx(1 / 3)


def test_a_reports_ignore_index_covers_its_members():
    batches = [(LOGITS[0].T, TOKENS[0])]
    report = ClassificationReport(5, ignore_index=0)
    assert padded().evaluate(batches, {"it": report})["it/accuracy"] == 1
    with pytest.raises(ValueError, match="ignore_index=0"):
        padded().evaluate(batches, {"it": ClassificationReport(5)})


@pytest.mark.parametrize("wrap", [lambda metric: metric, convert])
def test_stock_and_converted_metrics_get_a_warning(wrap):
    def evaluate(**options):
        metric = wrap(torchmetrics.Accuracy("multiclass", num_classes=5, **options))
        return padded().evaluate([(LOGITS, TOKENS)] * 2, {"it": metric})["it"]

    with pytest.warns(DeepmlWarning, match="ignore_index=0") as caught:
        evaluate()
    assert len(caught) == 1
    assert evaluate(ignore_index=0) == 1


def test_no_refusal_for_a_label_that_is_no_class_or_a_criterion_that_is_not_called():
    def own_loss(model, batch):
        return Output(*batch, loss=torch.tensor(0.0))

    for trainer in (padded(255), padded(-100), padded(predict=own_loss)):
        assert trainer.evaluate([(LOGITS, TOKENS)], {"it": Accuracy()})["it"] == pytest.approx(
            1 / 3
        )


def test_a_fresh_average_keeps_up_with_a_short_run():
    def accuracy(decay):
        trainer, loaders = toy.trainer(ema_decay=decay), (toy.loader(1000), toy.loader(500, 500, 1))
        return trainer.fit(*loaders, metrics={"acc": Accuracy()})["val_acc"][0]

    assert accuracy(0.999) >= accuracy(None) - 0.02 > 0.6


@pytest.mark.parametrize("on_host", [True, False])
def test_a_nan_loss_ends_a_long_epoch(request, monkeypatch, on_host):
    if not on_host:
        request.getfixturevalue("as_on_an_accelerator")
        monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOG_LINES", 0)
    batches = list(toy.loader())
    spoiled = batches[0][0] * math.nan, batches[0][1]
    with pytest.raises(FloatingPointError, match="epoch 1, by step 6"):
        toy.trainer(progress=not on_host).fit([*batches, spoiled, *batches * 8000])


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_predictions_under_mixed_precision_are_float32(precision):
    def as_records(model, batch):
        return [{"scores": row} for row in model(batch[0])], None

    options = {"precision": precision, "progress": False}
    logits = Trainer(toy.network(), None, **options).predict(toy.loader())
    assert logits.numpy().dtype == "float32"
    records = Trainer(toy.network(), None, predict=as_records, **options).predict(toy.loader())
    torch.testing.assert_close(records, [{"scores": row} for row in logits])

"""What `predict` can bring with a `deepml.Output`: its own loss, logs, and sample info."""

import pytest
import sklearn.metrics as sk
import torch
import torchmetrics
import toy
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from deepml import Output, Trainer
from deepml.metrics import Accuracy, IoU
from deepml.reports import ClassificationReport


def with_terms(model, batch):
    preds = model(batch["x"])
    terms = {"ce": functional.cross_entropy(preds, batch["y"]), "size": preds.square().mean()}
    info = {"ids": batch["file"], "groups": batch["patient"]}
    return Output(preds, batch["y"], loss=sum(terms.values()), logs=terms, **info)


def test_a_loss_of_logged_terms_trains_as_a_criterion_does():
    def criterion(preds, target):
        return functional.cross_entropy(preds, target) + preds.square().mean()

    plain, own = toy.trainer(criterion=criterion), toy.trainer(predict=with_terms)
    own.criterion = None
    wanted = plain.fit(toy.loader(), toy.loader(), 2)
    history = own.fit(toy.records(), toy.records(), 2)
    assert {key: history[key] for key in wanted} == wanted
    inputs, target = toy.samples(23).tensors
    preds = own.model(inputs).detach().double()
    assert history["val_ce"][1] == pytest.approx(sk.log_loss(target, preds.softmax(1)), rel=1e-5)
    assert history["val_size"][1] == pytest.approx(preds.square().mean().item())
    assert history["train_ce"][0] + history["train_size"][0] == pytest.approx(
        history["train_loss"][0]
    )


def test_a_report_gets_names_and_groups_whatever_the_collate_fn_does():
    def backwards(samples):
        return torch.utils.data.default_collate(samples[::-1])

    trainer, report = toy.trainer(predict=with_terms), ClassificationReport(3)
    trainer.evaluate(toy.records(shuffle=True, collate_fn=backwards), {"report": report})
    inputs, target = toy.samples(23).tensors
    hits = (trainer.model(inputs).argmax(1) == target).tolist()
    assert dict(report.worst(99)) == {f"{index}.png": hit for index, hit in enumerate(hits)}
    assert "6 groups" in report.to_dict()["convention"]


def test_without_any_loss_there_are_only_metrics():
    trainer = toy.trainer()
    trainer.criterion = None
    wanted = toy.trainer().evaluate(toy.loader(), {"acc": Accuracy()})["acc"]
    assert Trainer(trainer.model, None).evaluate(toy.loader(), {"acc": Accuracy()}) == {
        "acc": wanted
    }
    with pytest.raises(ValueError, match=r"fit needs a loss.*Output"):
        trainer.fit(toy.loader())


@pytest.mark.parametrize("batch_size", [1, 2, 5, 12])
def test_with_padding_the_loss_and_the_gradient_do_not_depend_on_the_batch_size(
    batch_size, request
):
    if batch_size == 2:
        request.getfixturevalue("as_on_an_accelerator")
    inputs, target = toy.sentences(12).tensors
    plain = toy.trainer()
    wanted = functional.cross_entropy(plain.model(inputs).flatten(0, 1), target.flatten())
    wanted.backward()
    plain.optimizer.step()

    trainer = toy.trainer(predict=toy.by_tokens, gradient_accumulation_steps=12)
    history = trainer.fit(DataLoader(toy.sentences(12), batch_size))
    assert history["train_loss"] == history["train_nll"] == pytest.approx([wanted.item()])
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict())


def test_loss_weight_also_weighs_a_criterion():
    def predict(model, batch):
        return Output(*batch, loss_weight=batch[1].sum())

    trainer = Trainer(nn.Identity(), None, lambda p, t: (p * t).sum() / t.sum(), predict=predict)
    loader = DataLoader(TensorDataset(torch.tensor([1.0, 7, 4]), torch.tensor([2.0, 0, 1])))
    assert trainer.evaluate(loader) == {"loss": 2}


class TotalWeight(torchmetrics.SumMetric):
    def update(self, preds, target, sample_weight):
        super().update(sample_weight)


def test_weights_may_be_meant_for_the_validation_alone():
    def predict(model, batch):
        return Output(model(batch[0]), batch[1], sample_weight=torch.full(batch[1].shape, 2.0))

    trainer, loaders = toy.trainer(predict=predict), (toy.loader(), toy.loader())
    history = trainer.fit(*loaders, 1, {"acc": Accuracy()}, val_metrics={"total": TotalWeight()})
    assert history["val_total"] == [46]
    assert list(trainer.evaluate(toy.loader())) == ["loss"]
    with pytest.raises(ValueError, match="weight"):
        trainer.fit(*loaders, 1, {"acc": Accuracy()})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ids": ["a", "b"]}, "ids"),
        ({"groups": torch.arange(6)}, "groups"),
        ({"sample_weight": torch.ones(4)}, "sample_weight"),
        ({"logs": {"loss": 1}}, "'loss', which the loss has"),
        ({"logs": {"acc": 1}}, "'acc', which a metric has"),
        ({"logs": {"iou/1": 1}}, "'iou/1', which a metric has"),
        ({"logs": {"each": torch.ones(5)}}, r"logs\['each'\] must be one number"),
        ({"logs": [1]}, "dict of names"),
        ({"loss": torch.ones(5)}, "loss must be one number"),
        ({"loss_weight": -1}, "0 or more"),
    ],
)
def test_a_bad_output_is_refused_before_any_step(given, message, tmp_path):
    trainer = toy.trainer(predict=lambda model, batch: Output(model(batch[0]), batch[1], **given))
    metrics = {"metrics": {"acc": Accuracy()}, "val_metrics": {"iou": IoU(3, average=None)}}
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.fit(toy.loader(), toy.loader(), **metrics, checkpoint_dir=tmp_path)
    assert (trainer.history, list(tmp_path.iterdir())) == ({}, [])
    torch.testing.assert_close(
        trainer.model.state_dict(), toy.network().state_dict(), rtol=0, atol=0
    )


def test_a_key_that_only_some_batches_log_is_the_mean_of_those():
    def predict(model, batch):
        return Output(batch, batch, logs={"last": batch.mean()} if len(batch) < 3 else None)

    batches = [torch.ones(3), torch.tensor([1.0, 4.0]), torch.tensor([4.0])]
    assert Trainer(nn.Identity(), None, predict=predict).evaluate(batches) == {"last": 3}

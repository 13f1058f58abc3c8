"""`Trainer.predict` in one process. tests/processes has several."""

import pytest
import torch
import toy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from deepml import Output, Trainer, Upsampled

INPUTS = toy.samples(23).tensors[0]


def predicted(loader, model=None, **options):
    model = toy.network(nn.Dropout()) if model is None else model
    return Trainer(model, None, progress=False, device="cpu", **options).predict(loader)


class EachAlone(nn.Module):
    """Takes a list of images, as torchvision's detectors do."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return [self.function(image) for image in images]


@pytest.mark.parametrize(
    "loader",
    [
        toy.loader(),
        toy.loader(batch_size=2, shuffle=True),
        toy.loader(sampler=torch.arange(23).flip(0)),
        DataLoader(TensorDataset(INPUTS), 1),
        DataLoader(INPUTS, 2, shuffle=True),
        DataLoader(
            dict(zip(map(str, range(23)), INPUTS, strict=True)),
            5,
            sampler=list(map(str, range(23))),
        ),
        INPUTS.split(5),
        iter(list(toy.loader())),
    ],
)
def test_one_tensor_in_the_data_sets_order(loader):
    preds = predicted(loader)
    torch.testing.assert_close(preds, toy.network()(INPUTS))
    assert not preds.requires_grad


@pytest.mark.parametrize(
    "form", [lambda x: (x, None), lambda x: Output(x, None), lambda x: (x.numpy(), None)]
)
def test_a_users_predict_needs_no_target(form):
    preds = predicted(toy.records(shuffle=True), predict=lambda model, b: form(model(b["x"])))
    torch.testing.assert_close(preds, toy.network()(INPUTS))


def test_the_weights_and_precision_of_evaluate():
    trainer = toy.trainer(ema_decay=0.9, precision="bf16-mixed")
    trainer.fit(toy.loader())
    trained = trainer.model.train()[0].weight.clone()
    preds = trainer.predict(toy.loader())
    assert preds.equal(preds.bfloat16().float())
    loss = nn.functional.cross_entropy(preds.float(), toy.samples(23).tensors[1]).item()
    assert loss == pytest.approx(trainer.evaluate(toy.loader())["loss"])
    assert loss != pytest.approx(toy.loss_by_hand(trainer.model), rel=0.005)
    assert trainer.model.training
    assert torch.equal(trainer.model[0].weight, trained)


@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("with_targets", [False, True])
def test_records_and_unlike_sizes_come_back_as_a_list(batch_size, with_targets):
    images = [torch.rand(3, 2, width) for width in (4, 2, 2, 5, 3)]
    data = [(image, {"labels": torch.ones(1)}) for image in images] if with_targets else images
    collate = (lambda samples: tuple(zip(*samples, strict=True))) if with_targets else list
    loader = DataLoader(data, batch_size, shuffle=True, collate_fn=collate)
    for function in (lambda image: {"boxes": image[0], "scores": image[1, 0]}, torch.neg):
        preds = predicted(loader, EachAlone(function))
        assert isinstance(preds, list)
        torch.testing.assert_close(preds, list(map(function, images)))
    stacked = predicted(loader, EachAlone(torch.sum))
    torch.testing.assert_close(stacked, torch.stack([image.sum() for image in images]))


@pytest.mark.parametrize("channels", [1, 2])
def test_listed_samples_that_are_as_long_as_their_batch(channels):
    images, texts = list(torch.rand(3, channels, 4, 4)), ["ab"[:channels]] * 3
    loader = DataLoader(images, 2, collate_fn=list)
    assert torch.equal(predicted(loader, EachAlone(torch.neg)), -torch.stack(images))
    assert predicted(DataLoader(texts, 2), EachAlone(len)) == [channels] * 3


def test_batches_of_unlike_shapes_and_upsampled_logits():
    batches = [torch.rand(2, 1, 3, 3), torch.rand(1, 1, 4, 4)]
    torch.testing.assert_close(predicted(batches, nn.Identity()), [*batches[0], *batches[1]])
    masks = torch.zeros(2, 6, 6)
    preds = predicted(batches[:1], predict=lambda _, logits: (Upsampled(logits), masks))
    torch.testing.assert_close(preds, nn.functional.interpolate(batches[0], 6, mode="bilinear"))


def test_a_model_may_write_each_output_into_the_same_memory():
    memory = torch.empty_like(INPUTS[:1])
    preds = predicted(INPUTS.split(1), predict=lambda _, batch: (memory.copy_(batch), None))
    assert torch.equal(preds, INPUTS)


def test_several_rows_a_sample_need_an_ordered_loader():
    def twice(model, batch):
        return batch[0].repeat_interleave(2, 0), None

    assert torch.equal(predicted(toy.loader(), predict=twice), INPUTS.repeat_interleave(2, 0))
    with pytest.raises(ValueError, match="drops or adds samples"):
        predicted(toy.loader(shuffle=True), predict=twice)


@pytest.mark.parametrize(
    ("loader", "predict", "message"),
    [
        ({"a": toy.loader()}, None, "Only val_loader may be a dict"),
        (toy.loader(0), None, "loader is empty"),
        (
            toy.loader(collate_fn=lambda s: torch.utils.data.default_collate(s[::-1])),
            None,
            "reorders",
        ),
        (toy.loader(), lambda _, batch: ({"out": batch[0]}, None), "got a dict. Of several"),
        (toy.loader(), lambda _, batch: ((batch[0], batch[0]), None), "got a tuple. Of several"),
        (DataLoader(INPUTS[:4], 2), lambda _, batch: ((batch, batch), None), "Of several"),
        (DataLoader(TensorDataset(*[INPUTS[:6]] * 3), 3), None, "list of 3. For other batches"),
        ([(INPUTS, INPUTS, INPUTS)], None, "tuple of 3. For other batches"),
    ],
)
def test_refusals(loader, predict, message):
    with pytest.raises((ValueError, TypeError), match=message):
        predicted(loader, predict=predict)

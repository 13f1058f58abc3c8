"""Batches whose inputs, preds or target are lists. The four samples' losses are 1, 5, 9 and 1."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from deepml import Output, Trainer

LOSSES = [1.0, 5.0, 9.0, 1.0]
SIZES = [9, 1, 0, 2]


class Mean(nn.Module):
    """Gives each sample's loss, which is all that its input holds, in the form that is asked."""

    def __init__(self, form):
        super().__init__()
        self.form, self.scale = form, nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        self.losses = self.scale * torch.stack([item.mean() for item in inputs])
        return self.form(self.losses)


def images(shape):
    return [torch.full(shape(index), loss) for index, loss in enumerate(LOSSES)]


INPUTS = {
    "equal": images(lambda index: (3, 4, 4)),
    "unlike": images(lambda index: (3, 4 + index, 4)),
    "gray": images(lambda index: (1, 4 + index, 4)),
}
TARGETS = {
    "boxes": [torch.zeros(rows, 4) for rows in SIZES],
    "records": [{"boxes": torch.zeros(rows, 4), "labels": torch.zeros(rows)} for rows in SIZES],
    "masks": [torch.zeros(4 + index, 4) for index in range(4)],
    "channels": [torch.zeros(1, 4 + index, 4) for index in range(4)],
    "equal": [torch.zeros(3, 4, 4)] * 4,
}
PREDS = {
    "tensor": lambda losses: losses,
    "none": lambda losses: None,
    "records": lambda losses: [{"scores": loss.expand(7)} for loss in losses],
    "maps": lambda losses: [loss.expand(3, 4, 4) for loss in losses],
    "terms": lambda losses: {"box": losses.mean()},
}


def cut(size, *columns):
    return [[column[at : at + size] for column in columns] for at in range(0, 4, size)]


def zipped(samples):
    return tuple(zip(*samples, strict=True))


def loaders(inputs, target):
    for size in (1, 2, 3):
        yield cut(size, inputs, target)
        yield DataLoader(list(zip(inputs, target, strict=True)), size, collate_fn=zipped)


def trainer_of(preds, **options):
    model = Mean(PREDS.get(preds, preds))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    criterion = None if "predict" in options else lambda preds, target: model.losses.mean()
    return Trainer(model, optimizer, criterion, progress=False, device="cpu", **options)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("preds", PREDS)
def test_a_list_has_one_item_a_sample(preds, target):
    trainer = trainer_of(preds)
    stacked = cut(3, torch.stack(INPUTS["equal"]), TARGETS[target])
    assert trainer.evaluate(stacked) == {"loss": 4}
    for inputs in INPUTS.values():
        for loader in loaders(inputs, TARGETS[target]):
            assert trainer.evaluate(loader) == {"loss": 4}


@pytest.mark.parametrize("size", [1, 2, 3])
def test_images_without_objects_have_a_gradient(size):
    trainer = trainer_of("terms", gradient_accumulation_steps=4)
    assert trainer.fit(cut(size, torch.tensor(LOSSES), TARGETS["boxes"]))["train_loss"] == [4]
    assert trainer.model.scale.item() == pytest.approx(1 - 0.1 * 4)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("preds", ["none", "records", "maps"])
def test_a_users_own_predict_on_pairs_and_dicts(preds, target):
    def predict(model, batch):
        inputs, target = batch.values() if isinstance(batch, dict) else batch
        output = model(inputs)
        return Output(output, target, loss=model.losses.mean(), ids=range(len(inputs)))

    for loader in loaders(INPUTS["gray"], TARGETS[target]):
        dicts = [{"images": list(inputs), "targets": list(target)} for inputs, target in loader]
        for batches in (loader, dicts):
            trainer = trainer_of(preds, predict=predict, gradient_accumulation_steps=4)
            assert trainer.fit(batches)["train_loss"] == [4]
            assert trainer.model.scale.item() == pytest.approx(1 - 0.1 * 4)


@pytest.mark.parametrize("inputs", [1, 2])
@pytest.mark.parametrize("size", [2, 3])
def test_tensors_of_the_batchs_length_are_several_outputs(inputs, size):
    class TwoHeads(nn.Module):
        def forward(self, given):
            return [given if inputs == 1 else given[0]] * 2

    def sample(value):
        return value if inputs == 1 else (value, value), (value, value)

    trainer = Trainer(TwoHeads(), None, lambda preds, _: preds[0].mean(), progress=False)
    values = torch.tensor(LOSSES)[:, None]
    assert trainer.evaluate(list(map(sample, values.split(size)))) == {"loss": 4}
    assert trainer.evaluate(DataLoader(list(map(sample, values)), size)) == {"loss": 4}


@pytest.mark.parametrize(
    "pair",
    [
        lambda losses: (losses, torch.zeros(int(losses[0]), 6)),  # All the images' boxes in one.
        lambda losses: (losses.expand(7, -1), losses),  # Time first, as for CTC.
    ],
)
def test_the_inputs_decide_between_two_tensors(pair):
    def predict(model, batch):
        return Output(*pair(batch["x"]), loss=batch["x"].mean())

    batches = [{"x": part} for part in torch.tensor(LOSSES).split(3)]
    assert Trainer(nn.Identity(), None, predict=predict).evaluate(batches) == {"loss": 4}

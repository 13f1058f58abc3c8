"""A small model and data set for the Trainer's tests."""

import shutil

import torch
from project import STORED
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from deepml import Output, Trainer


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator)
    noise = torch.randn(count, 3, generator=generator) / 2
    return TensorDataset(inputs, (inputs[:, :3] + noise).argmax(1))


def loader(count=23, batch_size=5, seed=0, **options):
    return DataLoader(samples(count, seed), batch_size, **options)


def records(count=23, batch_size=5, **options):
    """`samples` as dicts, each with a file's name and one of a patient's four."""
    rows = [
        {"x": x, "y": y, "file": f"{index}.png", "patient": index // 4}
        for index, (x, y) in enumerate(samples(count))
    ]
    return DataLoader(rows, batch_size, **options)


def sentences(count):
    """Of six tokens, of which 0 to 6 are no padding."""
    inputs, target = (part.unflatten(0, (count, 6)) for part in samples(6 * count).tensors)
    lengths = torch.arange(count)[:, None] ** 2 % 7
    return TensorDataset(inputs, target.where(torch.arange(6) < lengths, -100))


def by_tokens(model, batch):
    """A `predict` for `sentences`. With only padding, its loss and its gradient are 0/0."""
    preds, counted = model(batch[0]).transpose(1, 2), batch[1] != -100
    each = nn.functional.cross_entropy(preds, batch[1].clamp(0), reduction="none")
    loss = (each * counted).sum() / counted.sum()
    return Output(preds, batch[1], loss=loss, loss_weight=counted.sum(), logs={"nll": loss})


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.ReLU(), nn.Linear(8, 3))


def batch_norm():
    """Over pairs of features, so that a batch of one sample can train."""
    return nn.Sequential(nn.Unflatten(1, (4, 2)), nn.BatchNorm1d(4), nn.Flatten())


def trainer(model=None, criterion=None, lr=0.1, scheduler=None, **options):
    model = network() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.5)
    options = {"progress": False, "device": "cpu", **options}
    criterion = nn.CrossEntropyLoss() if criterion is None else criterion
    return Trainer(
        model, optimizer, criterion, lr_scheduler=scheduler and scheduler(optimizer), **options
    )


def copy_stored(checkpoint, folder):
    shutil.copy(STORED / checkpoint, folder / "last.pt")


def epoch_by_hand(parts, batches, after_step=lambda: None):
    """A plain loop over a Trainer's model and optimizer, in whatever modes they have."""
    for inputs, target in batches:
        parts.optimizer.zero_grad()
        nn.functional.cross_entropy(parts.model(inputs), target).backward()
        parts.optimizer.step()
        after_step()


def loss_by_hand(model):
    """Over `loader()`."""
    inputs, target = samples(23).tensors
    return nn.functional.cross_entropy(model(inputs), target).item()


class Scripted(nn.Module):
    """A plain metric that gives the next of its values for each batch."""

    higher_is_better = True

    def __init__(self, *values):
        super().__init__()
        self.values = iter(values)

    def forward(self, preds, target):
        return next(self.values)

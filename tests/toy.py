"""A small model and data set for the Trainer's tests."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from deepml import Trainer


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator)
    noise = torch.randn(count, 3, generator=generator) / 2
    return TensorDataset(inputs, (inputs[:, :3] + noise).argmax(1))


def loader(count=23, batch_size=5, seed=0, **options):
    return DataLoader(samples(count, seed), batch_size, **options)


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


class Scripted(nn.Module):
    """A plain metric that gives the next of its values for each batch."""

    higher_is_better = True

    def __init__(self, *values):
        super().__init__()
        self.values = iter(values)

    def forward(self, preds, target):
        return next(self.values)

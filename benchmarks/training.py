"""What the Trainer, and metrics inside it, add to an epoch."""

import logging
import warnings

import ignite.engine
import lightning
import torch
import torchmetrics.classification as stock
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import inputs
from benchmarks.costs import four_metrics
from benchmarks.inputs import VOID
from benchmarks.memory import in_new_process, megabytes
from benchmarks.timing import check_equal, medians, ms, print_table
from deepml import Trainer, metrics


def small_cnn():
    torch.manual_seed(0)
    stages = [
        (nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in [(1, 16), (16, 32)]
    ]
    model = nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(32 * 7 * 7, 10))
    return model, torch.optim.SGD(model.parameters(), 0.01), nn.CrossEntropyLoss()


def images(steps, batch_size):
    count = steps * batch_size
    return DataLoader(
        TensorDataset(torch.rand(count, 1, 28, 28), torch.arange(count) % 10), batch_size
    )


def by_hand(loader, model, optimizer, criterion):
    for batch, target in loader:
        optimizer.zero_grad()
        criterion(model(batch), target).backward()
        optimizer.step()


def with_deepml(loader, *parts):
    Trainer(*parts, device="cpu").fit(loader)


def with_ignite(loader, *parts):
    ignite.engine.create_supervised_trainer(*parts).run(loader)


def with_lightning(loader, model, optimizer, criterion):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return criterion(model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    off = {f"enable_{part}": False for part in ("checkpointing", "progress_bar", "model_summary")}
    lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, **off).fit(Module(), loader)


def loops():
    # Many short rounds, because a shared machine's speed drifts within seconds.
    loader = images(25, 64)

    def epoch(loop):
        parts = small_cnn()
        loop(loader, *parts)
        return parts[0][-1].weight.detach().norm()

    each = {
        "By hand": by_hand,
        "By hand again, to show the noise": by_hand,
        "deepml": with_deepml,
        "ignite": with_ignite,
        "Lightning": with_lightning,
    }
    check_equal({name: epoch(loop) for name, loop in each.items()})
    return medians({name: lambda loop=loop: epoch(loop) for name, loop in each.items()}, 101)


def block(channels_in, channels):
    sizes = [(channels_in, channels), (channels, channels)]
    layers = [(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in sizes]
    return nn.Sequential(*layers[0], *layers[1])


class UNet(nn.Module):
    def __init__(self, classes, width=16):
        super().__init__()
        self.down, self.bottom = block(3, width), block(width, 2 * width)
        self.up = nn.Sequential(block(3 * width, width), nn.Conv2d(width, classes, 1))

    def forward(self, batch):
        fine = self.down(batch)
        coarse = self.bottom(nn.functional.max_pool2d(fine, 2))
        return self.up(torch.cat([fine, nn.functional.interpolate(coarse, scale_factor=2)], 1))


def with_metrics():
    loader = DataLoader(TensorDataset(torch.rand(40, 3, 128, 128), inputs.masks(40, 21, 128)), 8)
    options = {"num_classes": 21, "ignore_index": VOID, "validate_args": False}
    theirs = {
        "accuracy": stock.MulticlassAccuracy(average="micro", **options),
        "iou": stock.MulticlassJaccardIndex(**options),
        "dice": stock.MulticlassF1Score(**options),
        "pixel_accuracy": stock.MulticlassAccuracy(average="micro", **options),
    }

    def epoch(members):
        torch.manual_seed(0)
        model = UNet(21)
        parts = torch.optim.Adam(model.parameters()), nn.CrossEntropyLoss(ignore_index=VOID)
        return Trainer(model, *parts, device="cpu", progress=False).fit(loader, metrics=members)

    each = {"No metrics": {}, "Four of ours": four_metrics(21), "Four of torchmetrics'": theirs}
    check_equal({name: epoch(each[name])["train_iou"][0] for name in list(each)[1:]})
    return medians({name: lambda m=members: epoch(m) for name, members in each.items()}, 31)


def memory_by_step():
    trainer, loader = Trainer(*small_cnn(), device="cpu", progress=False), images(1000, 4)
    members, used = {"accuracy": metrics.Accuracy(), "f1": metrics.F1Score(10)}, {}

    def batches():
        for thousands in range(1, 11):
            yield from loader
            used[thousands * 1000] = megabytes()

    trainer.fit(batches(), metrics=members)
    return used


def print_overheads(title, taken):
    base = next(iter(taken.values()))
    rows = [[name, ms(each), f"{each / base - 1:+.1%}"] for name, each in taken.items()]
    print_table(title, ["", "ms", "Overhead"], rows)


def run():
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    print_overheads("An epoch of a small CNN: 25 batches of 64x1x28x28", loops())
    print_overheads(
        "An epoch of a small U-Net: 5 batches of 8x3x128x128, 21 classes", with_metrics()
    )
    used = in_new_process(memory_by_step)
    row = ["One long epoch", f"{used[1000]:.1f}", f"{used[10_000]:.1f}"]
    print_table("Resident MB", ["", "step 1,000", "step 10,000"], [row])

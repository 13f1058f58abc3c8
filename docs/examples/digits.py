"""The demo: classify scikit-learn's handwritten digits, find them on a canvas, and score the masks.

Run `python docs/examples/digits.py [FOLDER]`. It needs scikit-learn, and the extras `plot` and
`folders`.
"""

import contextlib
import io
import json
import shlex
import sys
import time
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from deepml import Trainer
from deepml.__main__ import main as deepml_command
from deepml.metrics.classification import Accuracy, TopKAccuracy
from deepml.metrics.segmentation import DiceCoefficient, IoU, PixelAccuracy
from deepml.reports import SegmentationReport
from deepml.tracking import TensorboardLogger

CLASS_NAMES = ["background", *(f"digit {digit}" for digit in range(10))]
SIDE = 24


def digits():
    """(images, labels) for training, and for validation."""
    loaded = load_digits()
    images, labels = torch.tensor(loaded.images).float() / 16, torch.tensor(loaded.target)
    return (images[:1400], labels[:1400]), (images[1400:], labels[1400:])


def canvases(images, labels):
    """Four digits on each noisy canvas, none used twice. Their ink is the mask."""
    count = len(images) // 4
    canvas, masks = torch.zeros(count, 1, SIDE, SIDE), torch.zeros(count, SIDE, SIDE).byte()
    for place, row in enumerate(torch.randperm(len(images))[: 4 * count].tolist()):
        which, quarter = divmod(place, 4)
        top, left = (torch.tensor(divmod(quarter, 2)) * 12 + torch.randint(5, (2,))).tolist()
        canvas[which, 0, top : top + 8, left : left + 8] = images[row]
        masks[which, top : top + 8, left : left + 8] = (images[row] > 0.3) * (labels[row] + 1)
    return TensorDataset(canvas + torch.randn_like(canvas) * 0.1, masks)


def convolutions(width, dilations):
    layers, channels = [], 1
    for dilation in dilations:
        layers.append(nn.Conv2d(channels, width, 3, padding=dilation, dilation=dilation))
        layers += [nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    return layers


def train(model, train_set, val_set, epochs, metrics, log_dir):
    loaders = DataLoader(train_set, 32, shuffle=True), DataLoader(val_set, 128)
    optimizer = torch.optim.AdamW(model.parameters())
    steps = epochs * len(loaders[0])
    trainer = Trainer(
        model,
        optimizer,
        nn.CrossEntropyLoss(),
        lr_scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps),
        lr_scheduler_step_policy="step",
        logger=TensorboardLogger(log_dir),
    )
    history = trainer.fit(*loaders, epochs=epochs, metrics=metrics)
    print("Final:", ", ".join(f"val_{key} {history[f'val_{key}'][-1]:.4f}" for key in metrics))
    return trainer


def classify(parts, folder):
    model = nn.Sequential(*convolutions(16, [1, 1]), nn.Flatten(), nn.Linear(16 * 8 * 8, 10))
    sets = [TensorDataset(images[:, None], labels) for images, labels in parts]
    metrics = {"accuracy": Accuracy(), "top5_acc": TopKAccuracy(k=5)}
    train(model, *sets, 6, metrics, folder / "classify")


def segment(parts, folder):
    model = nn.Sequential(*convolutions(32, [1, 1, 2, 2, 1]), nn.Conv2d(32, 11, 1))
    train_set = torch.utils.data.ConcatDataset([canvases(*parts[0]) for _ in range(4)])
    val_set = canvases(*parts[1])
    metrics = {
        "iou": IoU(num_classes=11, is_multiclass=True),
        "dice": DiceCoefficient(num_classes=11, is_multiclass=True),
        "pixel_acc": PixelAccuracy(),
    }
    trainer = train(model, train_set, val_set, 10, metrics, folder / "segment")
    figure, _ = trainer.plot_history()
    figure.savefig(folder / "history.png", dpi=90)

    report = SegmentationReport(11, class_names=CLASS_NAMES)
    trainer.evaluate(DataLoader(val_set, 128), {"report": report})
    save_masks(model, val_set, folder)
    return report


@torch.no_grad()
def save_masks(model, val_set, folder):
    canvas, truth = val_set.tensors
    preds = model.cpu().eval()(canvas).argmax(1).byte()
    for name, masks in (("predictions", preds), ("truth", truth)):
        (folder / name).mkdir(exist_ok=True)
        for number, mask in enumerate(masks):
            Image.fromarray(mask.numpy()).save(folder / name / f"canvas_{number:02}.png")
    labels = {name: value for value, name in enumerate(CLASS_NAMES)}
    (folder / "dataset.json").write_text(json.dumps({"labels": labels}, indent=2))


def score_files(folder):
    paths = [str(folder / name) for name in ("predictions", "truth", "dataset.json", "scores")]
    arguments = ["score", paths[0], paths[1], "--labels", paths[2], "--out", paths[3]]
    print(f"$ deepml {shlex.join(arguments)}", flush=True)
    with contextlib.redirect_stdout(io.StringIO()):  # The page has the same tables.
        if status := deepml_command(arguments):
            sys.exit(status)
    return SegmentationReport.load(folder / "scores/report.npz")


def summary(report, **options):
    return "{:.4f}, with a 95% interval from {:.4f} to {:.4f}".format(
        *report.interval("iou", **options)
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else time.strftime("runs/demo-%Y%m%d-%H%M%S"))
    torch.manual_seed(0)
    print("1. Which digit is this?")
    classify(digits(), folder)
    print("\n2. Which pixels belong to which digit?")
    report = segment(digits(), folder)
    print("\n3. The same masks as PNG files, scored from the shell")
    from_files = score_files(folder)
    print(f"\nMean IoU: {summary(report)}")
    print(f"Digit 7 from tensors: {summary(report, of_class='digit 7')}")
    print(f"Digit 7 from files:   {summary(from_files, of_class='digit 7')}")
    print(f"Curves: {folder / 'history.png'}, or tensorboard --logdir {folder}")
    print(f"Open the page: {folder / 'scores/report.html'}")

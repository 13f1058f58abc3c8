"""What each process does under torchrun: torchrun_job.py FOLDER PART... Results go to FOLDER."""

import os
import sys
from functools import partial
from pathlib import Path

import registry
import resumable
import torch
import torch.distributed as dist
import torchmetrics
import toy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils import data

from deepml import Output, Trainer, Upsampled
from deepml import metrics as m
from deepml.distributed import EvalSampler
from deepml.reports import ClassificationReport
from deepml.tracking import TensorboardLogger
from deepml.training import processes

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SIZES = [(23, 17), (7, 2), (2, 1)]


class LargestScore(nn.Module):
    def forward(self, preds, target):
        return preds.max()


def val_metrics():
    return {
        "f1": m.F1Score(3),
        "ap": m.MeanAveragePrecision(3),
        "report": ClassificationReport(3),
        "plain": LargestScore(),
        "stock": torchmetrics.classification.MulticlassAUROC(3),
    }


def fit(folder):
    results = {}
    for train, val in SIZES:
        model, metrics = toy.network(toy.batch_norm()), val_metrics()
        torch.manual_seed(RANK)
        model[0].reset_parameters()
        trainer = toy.trainer(
            model, progress=True, logger=TensorboardLogger(folder / f"log{train}")
        )
        loaders = toy.loader(train, 4, shuffle=True), toy.loader(val, 3, seed=1)
        trainer.fit(*loaders, 2, val_metrics=metrics, checkpoint_dir=folder / f"run{train}")
        # One process alone can read the metrics afterwards.
        worst = metrics["report"].worst(99) if RANK == 0 else None
        results[train] = trainer.history, model.state_dict(), worst
    return results


def loaders(dataset):
    own = [index for index in range(len(dataset)) if (index > 1) == (RANK == 0) and RANK < 2]
    return {
        "ordered": data.DataLoader(dataset, 3),
        "shuffled": data.DataLoader(dataset, 3, True, num_workers=1, persistent_workers=True),
        "distributed": data.DataLoader(dataset, 3, sampler=data.DistributedSampler(dataset)),
        "eval": data.DataLoader(dataset, 3, sampler=EvalSampler(dataset)),
        "uneven": data.DataLoader(dataset, 3, sampler=own),
    }


def frozen(folder):
    """With a learning rate of 0, the scores of training can be told from outside."""
    results = {}
    for size in (19, 1):
        for kind, loader in loaders(toy.samples(size)).items():
            order, report = [], ClassificationReport(3)
            trainer = toy.trainer(lr=0, gradient_accumulation_steps=2)
            trainer.model.register_forward_pre_hook(
                lambda _, x, o=order: o.append(x[0].sum().item())
            )
            history = trainer.fit(loader, epochs=2, metrics={"report": report})
            reshuffled = order[: len(order) // 2] != order[len(order) // 2 :]
            results[size, kind] = history["train_loss"][-1], report.worst(99), reshuffled
            results[size, kind] += (trainer.evaluate(loader)["loss"],)
    return results


def outputs(folder):
    """With a learning rate of 0, and a term that only training has. The last process stops it."""

    def predict(model, batch):
        preds, info = model(batch["x"]), {"ids": batch["file"], "groups": batch["patient"]}
        terms = {"ce": nn.functional.cross_entropy(preds, batch["y"])}
        terms |= {"aux": preds.square().mean()} if model.training else {}
        return Output(preds, batch["y"], loss=sum(terms.values()), logs=terms, **info)

    def without_loss(model, batch):
        return Output(model(batch["x"]), batch["y"], ids=batch["file"], groups=batch["patient"])

    def stop(trainer, scores):
        board.writer.add_text("note", "From every process", 1)
        return RANK == WORLD - 1 and len(trainer.history["lr"]) == 2

    board, reports = TensorboardLogger(folder / "board"), []
    for each in (without_loss, predict):
        report, trainer = ClassificationReport(3), toy.trainer(lr=0, predict=each, logger=board)
        trainer.fit(toy.records(shuffle=True), metrics={"report": report})
        reports.append((report.worst(99), report.to_dict()["convention"]))
    trainer = toy.trainer(lr=0, predict=predict)
    options = {"callbacks": [stop], "checkpoint_dir": folder / "stopped", "restore_best": True}
    return trainer.fit(toy.records(shuffle=True), toy.records(), 9, **options), reports


def scans(folder):
    """Scan n is off by one voxel of n + 1 mm. No number of processes divides the seven."""
    rows = [
        {"x": torch.tensor([[9.0, -9]]), "y": torch.tensor([[0, 1]]), "mm": (9.0, n + 1.0)}
        for n in range(7)
    ]

    def predict(model, batch):
        preds = model(batch["x"])
        return Output(preds, batch["y"], loss=preds.mean(), spacing=batch["mm"])

    loader, trainer = data.DataLoader(rows, 2), toy.trainer(nn.PReLU(), lr=0, predict=predict)
    metrics = {"hd": m.HausdorffDistance()}
    return trainer.fit(loader, loader, metrics=metrics)


def predictions(folder):
    """From an average of the weights, after a run with two validation sets."""
    processes._BYTES_AT_ONCE = 500
    trainer, sets = toy.trainer(ema_decay=0.9), {"a": toy.loader(5), "b": toy.loader(2, seed=1)}
    history = trainer.fit(toy.loader(), sets, checkpoint_dir=folder / "averaged")
    kinds = loaders(toy.samples(23)) | {"shuffled": toy.loader(shuffle=True), "one": toy.loader(1)}
    found = {kind: trainer.predict(loader) for kind, loader in kinds.items()}
    records = toy.trainer(predict=lambda _, batch: ([{"x": x} for x in batch[0]], None))
    return history, found, records.predict(kinds["distributed"])


def tokens(folder):
    trainer = toy.trainer(predict=toy.by_tokens, gradient_accumulation_steps=9)
    history = trainer.fit(data.DataLoader(toy.sentences(12), 2))
    return history["train_loss"], trainer.model.state_dict()


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return zip(*self.samples, strict=True)


def uneven_stream(first):
    """Of `toy.samples(23)`, rank 0 has so many, and rank 1 the rest."""
    return data.DataLoader(Stream(toy.samples(23)[slice(first, 23) if RANK else slice(first)]), 3)


def streams(folder):
    trainer, metrics = toy.trainer(gradient_accumulation_steps=2), {"r": ClassificationReport(3)}
    sets = {"uneven": uneven_stream(4), "empty": uneven_stream(0)}
    history = trainer.fit(uneven_stream(9), sets, val_metrics=metrics)
    return history, trainer.steps, trainer.model.state_dict()


def by_steps(folder):
    histories = {}
    for kind in ("shuffled", "persistent", "endless sampler", "stream", "endless stream"):
        for killed_at in (4, 9, None):
            resumed = resumable.run_by_steps(folder / f"{kind} parts", kind, killed_at)
        histories[kind] = resumed.history, resumable.run_by_steps(folder / kind, kind).history
    return histories


def schedules(folder):
    def note(optimizer, steps):
        promised[kind] = steps
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    promised, taken = {}, {}
    kinds = loaders(toy.samples(19)) | {"dropping": toy.loader(19, 3, drop_last=True)}
    for kind, loader in kinds.items():
        trainer = toy.trainer(gradient_accumulation_steps=1 + (kind == "ordered"))
        trainer.lr_scheduler = note
        trainer.fit(loader, epochs=2)
        taken[kind] = trainer.steps
    return promised, taken


def zero(folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def fit(epochs, sharded=True):
        trainer = toy.trainer()
        arguments = (torch.optim.Adam,) if sharded else ()
        kind = ZeroRedundancyOptimizer if sharded else torch.optim.Adam
        trainer.optimizer = kind(trainer.model.parameters(), *arguments, lr=0.05)
        options = {"checkpoint_dir": folder / f"zero{sharded}", "resume": True}
        return trainer.fit(toy.loader(), toy.loader(), epochs, **options)

    return [fit(epochs) for epochs in (1, 1, 3)][-1], fit(3, sharded=False)


def refusals(folder):
    attempts = {
        "unsharded": data.DataLoader(Stream(toy.samples(6).tensors), 2),
        "list": list(toy.loader()),
        "same samples": data.DataLoader(toy.samples(6), 2, sampler=[0, 1, 2]),
        "own data": toy.loader(6 + RANK),
        "own split": data.DataLoader(data.Subset(toy.samples(6), [RANK]), 2),
        "empty": toy.loader(0),
        "taken folder": toy.loader(),
    }
    messages = {}
    for kind, loader in attempts.items():
        try:
            toy.trainer().fit(loader, checkpoint_dir=folder / "run23" if "folder" in kind else None)
        except (ValueError, FileExistsError) as error:
            messages[kind] = str(error)
    cycle = partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=1, epochs=2, steps_per_epoch=5)
    cycling = toy.trainer(scheduler=cycle, lr_scheduler_step_policy="step")
    padding = toy.trainer(criterion=nn.CrossEntropyLoss(ignore_index=0))
    spoiled = toy.samples(20_000)
    spoiled.tensors[0][5] = torch.nan
    others = {
        "unsharded validation": lambda: padding.fit(toy.loader(), attempts["unsharded"]),
        "stream's order": lambda: padding.predict(uneven_stream(9)),
        "schedule": lambda: cycling.fit(toy.loader(), epochs=2),
        "padding": lambda: padding.evaluate(toy.loader(1), {"acc": m.Accuracy()}),
        "long epoch": lambda: toy.trainer().fit(data.DataLoader(spoiled)),
    }
    for kind, attempt in others.items():
        try:
            attempt()
        except (ValueError, FloatingPointError) as error:
            messages[kind] = f"{error} After {padding.steps + cycling.steps} steps."
    # BatchNorm's statistics go bad on the last process alone, as the scaler skips its step.
    inputs, target = toy.samples(2 * WORLD).tensors
    inputs[-1] = torch.nan
    try:
        trainer = toy.trainer(toy.network(toy.batch_norm()), precision="16-mixed")
        trainer.fit(data.DataLoader(data.TensorDataset(inputs, target), 2))
    except FloatingPointError as error:
        messages["nan"] = str(error)
    return messages


def sorting(folder):
    """The collate_fn puts the padding first."""

    def collate(samples):
        return data.default_collate(samples[::-1])

    return toy.trainer(lr=0).fit(toy.loader(7, collate_fn=collate), toy.loader(7))


def own_wrapper(folder):
    parallel, reductions = nn.parallel.DistributedDataParallel(toy.network(toy.batch_norm())), []

    def counted(group, bucket):
        reductions.append(bucket.index())
        return allreduce_hook(group, bucket)

    parallel.register_comm_hook(None, counted)
    trainer = toy.trainer(parallel, gradient_accumulation_steps=4)
    trainer.fit(toy.loader(6 * WORLD, 1), toy.loader(1), checkpoint_dir=folder / "wrapped")
    return len(reductions)


def own_loss(folder):
    """The output has no rows to cut the padding from."""

    def predict(model, batch):
        return {"loss": nn.functional.cross_entropy(model(batch[0]), batch[1])}, batch[1]

    trainer = toy.trainer(criterion=lambda output, _: output["loss"], lr=0, predict=predict)
    return trainer.fit(toy.loader(7), toy.loader(7))


def upsampled(folder):
    """The padding is cut from the small logits, so no batch goes through the model twice."""
    sizes = []

    def predict(model, batch):
        sizes.append(len(batch[1]))
        return Upsampled(model(batch[0])[..., None, None]), batch[1][:, None, None].repeat(1, 2, 3)

    history = toy.trainer(lr=0, predict=predict).fit(toy.loader(7))
    return history, sum(sizes), toy.trainer().evaluate(toy.loader(7))


def resume(folder):
    resumable.run(folder / "parts", 2)
    return [resumable.run(folder / name).history for name in ("parts", "whole")]


def unfreezing(folder):
    def thaw(trainer, scores):
        trainer.model.requires_grad_(True)

    trainer = toy.trainer()
    trainer.model[0].requires_grad_(False)
    trainer.fit(toy.loader(8, 8 // WORLD), epochs=2, callbacks=[thaw])
    return trainer.model.state_dict()


def metrics(folder):
    values = {}
    for name, case in registry.CASES.items():
        preds, target = registry.data(name)
        alone, stepped = case.make(), case.make(dist_sync_on_step=True)
        if RANK == 1:
            alone.update(preds, target)
        step = stepped(preds[RANK::WORLD], target[RANK::WORLD])
        values[name] = [alone.compute(), alone.compute(), step, stepped.compute()]
        weighted, weights = case.make(sample_weights=True), registry.whole_weights(12)
        if RANK == 1:
            weighted.update(preds, target, sample_weight=weights)
        values[name, "weighted"] = weighted.compute()
        if preds.ndim > 2:
            dealt = (side[RANK::WORLD] for side in registry.unlike_sizes(name))
            values[name, "listed"] = registry.fed(case.make(), dealt).compute()
    for name, case in registry.OBJECTS.items():
        batch, (alone, dealt, trained) = registry.data(name), (case.make() for _ in range(3))
        if RANK == 1:
            alone.update(*batch)
        dealt.update(*(side[RANK::WORLD] for side in batch))
        pairs = list(zip(*batch, strict=True))
        loader = data.DataLoader(pairs, 5, collate_fn=lambda some: tuple(zip(*some, strict=True)))
        Trainer(nn.Identity(), None, progress=False).evaluate(loader, {"it": trained})
        values[name] = [metric.compute() for metric in (alone, dealt, trained)]
    padded, ranked, mixed = m.Accuracy(), m.MeanAveragePrecision(), m.BinaryAccuracy()
    for index in EvalSampler(range(3)):
        padded.update([[1, 0, 0][index]], [1])
    if RANK == 0:
        ranked.update([0.9, 0.6, 0.2], [1, 0, 1])
    mixed.update([0.2 if RANK else 5.0], [1])
    report = ClassificationReport()
    report.update([1], [1], ids=["same"])
    try:
        report.compute()
    except ValueError as error:
        values["duplicate"] = str(error)
    return values | {"by hand": [metric.compute().item() for metric in (padded, ranked, mixed)]}


if __name__ == "__main__":
    folder, parts = Path(sys.argv[1]), sys.argv[2:]
    if parts[0] == "metrics":
        dist.init_process_group("gloo")
    torch.save({part: globals()[part](folder) for part in parts}, folder / f"rank{RANK}.pt")

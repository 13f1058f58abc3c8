"""A LightningModule that is written for torchmetrics, before and after `deepml.convert`.

Each process under torchrun runs: lightning_job.py FOLDER. Results go to FOLDER.
"""

import sys
from pathlib import Path

import lightning
import torch
import torchmetrics as tm
import toy
from torchmetrics.wrappers import ClasswiseWrapper, MetricTracker

import deepml

TASK = {"task": "multiclass", "num_classes": 3}


class Classifier(lightning.LightningModule):
    def __init__(self, converted):
        super().__init__()
        self.net, self.logged = toy.network(), []
        scores = tm.MetricCollection(
            [tm.Accuracy(**TASK), tm.F1Score(average="macro", **TASK), tm.JaccardIndex(**TASK)]
        )
        self.train_scores, self.val_scores = scores.clone("train_"), scores.clone("val_")
        self.auroc, self.loss = tm.AUROC(**TASK), tm.MeanMetric()
        self.recalls = ClasswiseWrapper(tm.Recall(average=None, **TASK), ["cat", "dog", "eel"])
        self.tracker = MetricTracker(tm.CohenKappa(**TASK))
        if converted:
            deepml.convert(self)

    def training_step(self, batch):
        logits = self.net(batch[0])
        self.train_scores(logits, batch[1])
        self.log_dict(self.train_scores, on_step=True, on_epoch=True)
        return torch.nn.functional.cross_entropy(logits, batch[1])

    def on_train_batch_end(self, *_):
        self.logged.append(dict(self.trainer.callback_metrics))

    def on_validation_epoch_start(self):
        self.tracker.increment()

    def validation_step(self, batch):
        logits = self.net(batch[0])
        for metric in (self.val_scores, self.auroc, self.recalls, self.tracker):
            metric.update(logits, batch[1])
        self.loss.update(torch.nn.functional.cross_entropy(logits, batch[1]))
        self.log_dict(self.val_scores)
        self.log_dict({"val_auroc": self.auroc, "val_loss": self.loss})

    def on_validation_epoch_end(self):
        self.log_dict(self.recalls.compute() | {"best_kappa": self.tracker.best_metric()})
        self.recalls.reset()

    def on_train_end(self):
        self.logged.append(dict(self.trainer.callback_metrics))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


def fit(model, epochs, checkpoint=None):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=epochs, **quiet)
    torch.manual_seed(0)
    trainer.fit(model, toy.loader(48, 8), toy.loader(40, 8, seed=1), ckpt_path=checkpoint)
    return trainer


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    first = fit(Classifier(converted=False), 1)
    first.save_checkpoint(folder / "before.ckpt")
    found = []
    for model in map(Classifier, (False, True)):
        ours = sum(type(part).__module__.startswith("deepml") for part in model.modules())
        fit(model, 3, folder / "before.ckpt")
        found.append((ours, model.logged))
    torch.save(found, folder / f"rank{first.global_rank}.pt")

"""One pass over a loader, for training and for evaluation alike."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from deepml._batch.samples import SampleInfo, count_samples
from deepml._engine.collectives import gather_objects
from deepml._engine.members import Members
from deepml.training.batches import Predict, to_device
from deepml.training.loss import Loss, MeanLoss, Weight, mean_of
from deepml.training.progress import Bar
from deepml.training.sharding import Shards, Share
from deepml.training.stepping import Stepper


class Forward(nn.Module):
    """Batch -> (preds, target, loss, weight).

    DDP wraps this and not the model, so `predict` gets the model as the user knows it, and a
    criterion's own parameters stay in step too.
    """

    def __init__(
        self,
        model: nn.Module,
        predict: Predict,
        loss: Loss,
        device: torch.device,
        narrow: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.model, self.criterion = model, loss.criterion
        self.predict, self.loss, self.device, self._narrow = predict, loss, device, narrow

    @contextlib.contextmanager
    def phase(self, training: bool) -> Iterator[None]:
        """Sets the modes for a while. What the criterion's owner has put in eval mode stays so."""
        modes = {module: module.training for module in self.modules()}
        self.train(training)
        for module in modes.keys() - set(self.model.modules()):
            module.training = module.training and modes[module]
        try:
            yield
        finally:
            for module, was_training in modes.items():
                module.training = was_training

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        if self._narrow is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self._narrow)

    def forward(self, batch: Any) -> tuple[Any, Any, Tensor, Weight]:
        with self.precision():
            pair = self.predict(self.model, to_device(batch, self.device))
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"predict must return (preds, target), got {type(pair).__name__}.")
            return *pair, *self.loss(*pair)


class Training(NamedTuple):
    run: Callable[[Any], tuple[Any, Any, Tensor, Weight]]
    stepper: Stepper
    parallel: DistributedDataParallel | None


def run_epoch(
    forward: Forward,
    shards: Shards,
    metrics: Members,
    number: int,
    title: str | None,
    training: Training | None = None,
) -> dict[str, float]:
    """The scores of all processes together. A `title` asks for a progress bar."""
    metrics.reset()
    mean_loss = MeanLoss(forward.loss.is_sum)
    batches, steps = shards.epoch(number)

    def running() -> dict[str, Any]:
        return {"loss": mean_of([mean_loss.parts()]), **metrics.running()}

    bar, done = Bar(title, steps, running) if title else None, 0
    with torch.set_grad_enabled(training is not None), contextlib.ExitStack() as stack:
        stack.enter_context(forward.phase(training is not None))
        if bar:
            stack.callback(bar.close)
        for done, (batch, share) in enumerate(batches, 1):
            if training:
                with _gradient_sync(training, last=done == steps):
                    preds, target, loss, weight = training.run(batch)
                    training.stepper.backward(loss, weight, forward.loss.is_sum)
            else:
                preds, target, loss, weight = forward(batch)

            if share and 0 < share.real < len(share.indices):
                preds, target, loss, weight = _unpadded(forward, shards, share, preds, target)
            if not share or share.real:
                mean_loss.add(loss, weight)
                rows = count_samples(preds, target) if shards.indexed else 0
                positions = shards.positions(share, rows)
                metrics.add(preds, target, SampleInfo(positions=positions), may_wait=done == 1)
            if training and training.stepper.is_due:
                training.stepper.step()
            if bar:
                bar.advance()
    if training:
        training.stepper.step()

    everyone = gather_objects((done, mean_loss.parts()))
    if not any(count for count, _ in everyone):
        raise empty_loader("training" if training else "evaluation")
    metrics.keep_synced()
    scores = {key: float(score) for key, score in metrics.compute().items()}
    return {"loss": mean_of([parts for _, parts in everyone]), **scores}


@torch.no_grad()
def _unpadded(
    forward: Forward, shards: Shards, share: Share, *pair: Any
) -> tuple[Any, Any, Tensor, Weight]:
    rows = (len(share.indices),)
    if not share.reordered and all(isinstance(p, Tensor) and p.shape[:1] == rows for p in pair):
        preds, target = (part[: share.real] for part in pair)
        with forward.precision():
            return preds, target, *forward.loss(preds, target)
    # The samples cannot be told apart in this output, so the real ones go through the model again.
    with forward.phase(training=False):
        return forward(shards.without_padding(share))


def _gradient_sync(training: Training, last: bool) -> contextlib.AbstractContextManager[Any]:
    if training.parallel is None or last or training.stepper.completes_group:
        return contextlib.nullcontext()
    return training.parallel.no_sync()


def empty_loader(purpose: str) -> ValueError:
    return ValueError(
        f"The {purpose} loader is empty. Check the data set's size, and drop_last against the "
        "batch size. A generator is empty after one epoch: use a DataLoader or a list."
    )

"""One pass over a loader, for training and for evaluation alike."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from deepml._batch.devices import on_host, wide_float
from deepml._batch.losses import Weight
from deepml._batch.samples import SampleInfo
from deepml._batch.upsampled import Upsampled
from deepml._engine.collectives import gather_objects
from deepml._engine.members import Members
from deepml.training.forward import Forward, Step
from deepml.training.loss import PaddingCheck
from deepml.training.modes import put_back, set_modes
from deepml.training.output import Output
from deepml.training.processes import Processes
from deepml.training.progress import Bar
from deepml.training.sharding import Batch, Shards, Share
from deepml.training.stepping import Learner

# For each key, the weighted total and the weight.
Parts = dict[str, tuple[float, float]]

# Several processes must stop at the same batch, so they cannot go by the bar's clock.
_BATCHES_BETWEEN_CHECKS = 100


class Phase:
    """A loader, and the metrics that score it."""

    def __init__(
        self,
        loader: Iterable[Any],
        metrics: dict[str, nn.Module],
        processes: Processes,
        criterion: Any,
        later: "Phase | None" = None,
        **sharding: bool,
    ) -> None:
        """Set up a phase. `later` is the validation that follows it, from the same `predict`."""
        self.metrics: Members = Members(metrics).to(processes.device)
        self.shards = Shards(loader, processes, indexed=self.metrics.wants_positions, **sharding)
        # With the validation's metrics, a clash shows before an epoch is spent.
        everything = (later or self).metrics
        self._names = list(everything.given)
        self.padding: PaddingCheck = later.padding if later else PaddingCheck(criterion, metrics)
        # Weights that no metric of either phase takes are left in, to be refused.
        self._skips_weights = not self.metrics.takes_weights and (
            everything.takes_weights or not metrics
        )

    def evaluate(self, forward: Forward, title: str | None) -> dict[str, float]:
        with forward.evaluating():
            return self.run(forward, title, *self.shards.one_pass(0))

    def run(
        self,
        forward: Forward,
        title: str | None,
        batches: Iterator[Batch],
        total: int | None,
        learner: Learner | None = None,
        check_weights: Callable[[], None] = lambda: None,
    ) -> dict[str, float]:
        """Return the scores of all processes together. A `title` asks for a progress bar."""
        self.metrics.reset()
        means, done, processes = Means(), 0, self.shards.processes

        def running() -> dict[str, Any]:
            return pooled([means.parts()]) | self.metrics.running()

        with contextlib.closing(Bar(title, total, running)) as bar:
            for done, (batch, share, drawn, last) in enumerate(batches, 1):
                step = learner.backward(batch, drawn, last) if learner else forward(batch, drawn)
                if done == 1:
                    self.padding.look(step.output)
                self._refuse_taken_keys(step.logs, self._names)
                if share and 0 < share.real < len(share.indices):
                    step = self._unpadded(forward, step, share)
                if not share or share.real:
                    pair, info = (step.output.preds, step.output.target), self._info(step, share)
                    self.metrics.add(*pair, info, may_wait=done == 1)
                    means.add(step)
                if learner:
                    learner.step_if_due()
                may_wait = bar.advance() or means.is_on_host
                is_due = may_wait if processes.count == 1 else done % _BATCHES_BETWEEN_CHECKS == 0
                if learner and is_due and not processes.all(means.loss_is_finite()):
                    check_weights()
            if learner:
                learner.step()
        if not done:
            self.padding.look(None)

        counts, parts = zip(*gather_objects((done, means.parts())), strict=True)
        if not any(counts):
            raise self.shards.empty()
        self.metrics.keep_synced()
        scores = {key: float(score) for key, score in self.metrics.compute().items()}
        own = pooled(parts)
        self._refuse_taken_keys(own.keys() - {"loss"}, scores)
        return own | scores

    def lacks_loss(self, forward: Forward) -> bool:
        """Evaluate until a batch has a loss, and tell whether none had."""
        lacks = False
        with self.shards.preview() as batches, forward.evaluating():
            try:
                for batch in batches:
                    if not (lacks := forward(batch).loss is None):
                        break
            except Exception:  # It may need a trained model. If not, validation raises it again.
                lacks = False
        return all(gather_objects(lacks))

    def _info(self, step: Step, share: Share | None) -> SampleInfo:
        info = step.info.without_weights() if self._skips_weights else step.info
        if self.shards.indexed and info.ids is None:
            info = dataclasses.replace(info, positions=self.shards.positions(share, step.samples))
        return info

    @torch.no_grad()
    def _unpadded(self, forward: Forward, step: Step, share: Share) -> Step:
        output, rows = step.output, (len(share.indices),)
        small = output.preds if isinstance(output.preds, Upsampled) else None
        pair = small.logits if small else output.preds, output.target
        is_pooled = output.loss is not None or output.loss_weight is not None or step.logs
        has_rows = all(isinstance(part, Tensor) and part.shape[:1] == rows for part in pair)
        if has_rows and not is_pooled and not share.reordered:
            preds, target = (part[: share.real] for part in pair)
            preds = Upsampled(preds, small.align_corners) if small else preds
            with forward.precision():
                real = forward.step(Output(preds, target), share.real)
            return real._replace(info=step.info[: share.real])
        # The padding cannot be cut from this output, so the real samples go through it again.
        with put_back(forward):
            # Their statistics have seen these samples.
            buffered = [each for each in forward.modules() if list(each.buffers(recurse=False))]
            set_modes(forward, dict.fromkeys(buffered, False))
            return forward(self.shards.without_padding(share), share.real)

    @staticmethod
    def _refuse_taken_keys(logs: Iterable[str], names: Iterable[str]) -> None:
        for key in logs:
            if key == "loss" or any(f"{key}/".startswith(f"{name}/") for name in names):
                owner = "the loss" if key == "loss" else "a metric"
                raise ValueError(
                    f"Output's logs has the key {key!r}, which {owner} has in the history. "
                    "Give it another name."
                )


def named_metrics(metrics: Any, more: Any = None) -> dict[str, nn.Module]:
    """Join two dicts or sets of metrics, either of which may be None."""
    first, second = ({} if each is None else Members(each).given for each in (metrics, more))
    if "loss" in first | second:
        raise ValueError("A metric cannot be named 'loss': that key is the criterion's.")
    for key in first.keys() & second.keys():
        if first[key] is not second[key]:
            raise ValueError(f"metrics and val_metrics both have a metric named {key!r}.")
    return first | second


class Means:
    """The means of the loss and of `logs`. Their sums stay on the device until asked for."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Any, Weight]] = {}

    def add(self, step: Step) -> None:
        if step.loss is not None:
            self._add("loss", step.loss, step.weight, step.is_sum)
        for key, value in step.logs.items():
            self._add(key, value, step.samples if step.output.loss_weight is None else step.weight)

    def _add(self, key: str, value: Tensor, weight: Weight, is_sum: bool = False) -> None:
        total, seen = self._sums.get(key, (0.0, 0))
        if isinstance(weight, Tensor) or weight:  # A mean of nothing is NaN.
            wide = value.item() if on_host(value) else value.detach().to(wide_float(value.device))
            total = total + (wide if is_sum else wide * weight)
        self._sums[key] = total, seen + weight

    @property
    def is_on_host(self) -> bool:
        return not isinstance(self._sums.get("loss", (0.0,))[0], Tensor)

    def loss_is_finite(self) -> bool:
        return math.isfinite(self._sums.get("loss", (0.0,))[0])

    def parts(self) -> Parts:
        return {key: (float(total), float(seen)) for key, (total, seen) in self._sums.items()}


def pooled(processes: Iterable[Parts]) -> dict[str, float]:
    sums: Parts = {}
    for parts in processes:
        for key, (total, weight) in parts.items():
            earlier = sums.get(key, (0.0, 0.0))
            sums[key] = earlier[0] + total, earlier[1] + weight
    return {key: total / weight if weight else math.nan for key, (total, weight) in sums.items()}

"""One pass over a loader, for training and for evaluation alike."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from deepml._batch.samples import SampleInfo
from deepml._batch.upsampled import Upsampled
from deepml._engine.collectives import gather_objects
from deepml._engine.members import Members
from deepml.training import randomness
from deepml.training.forward import Forward, Step
from deepml.training.means import Means, pooled
from deepml.training.modes import put_back, set_modes
from deepml.training.output import Output
from deepml.training.processes import Processes
from deepml.training.progress import Bar
from deepml.training.sharding import Shards, Share, length
from deepml.training.stepping import Learner


class Phase:
    """A loader, and the metrics that score it."""

    def __init__(
        self,
        loader: Iterable[Any],
        metrics: dict[str, nn.Module],
        processes: Processes,
        *,
        training: bool = False,
        later: "Phase | None" = None,
    ) -> None:
        """`later` is the validation that follows this phase, from the same `predict`."""
        self._purpose = "training" if training else "evaluation"
        if processes.count == 1 and length(loader) == 0:
            raise self._empty()
        self.metrics: Members = Members(metrics).to(processes.device)
        indexed = self.metrics.wants_positions
        self.shards = Shards(loader, processes, training=training, indexed=indexed)
        # With the validation's names, a clash in `logs` shows before an epoch is spent.
        everything = (later or self).metrics
        self._names = list(everything.given)
        # Weights that no metric of either phase takes are left in, to be refused.
        self._skips_weights = not self.metrics.takes_weights and (
            everything.takes_weights or not metrics
        )

    def run(
        self, forward: Forward, title: str | None, epoch: int = 0, learner: Learner | None = None
    ) -> dict[str, float]:
        """The scores of all processes together. A `title` asks for a progress bar."""
        self.metrics.reset()
        means, done = Means(), 0
        batches, steps = self.shards.epoch(epoch)

        def running() -> dict[str, Any]:
            return pooled([means.parts()]) | self.metrics.running()

        with (
            torch.enable_grad() if learner else forward.evaluating(),
            contextlib.closing(Bar(title, steps, running)) as bar,
        ):
            for done, (batch, share) in enumerate(batches, 1):
                drawn, last = self.shards.drawn(share, done, steps), done == steps
                step = learner.backward(batch, drawn, last) if learner else forward(batch, drawn)
                self._refuse_taken_keys(step.logs, self._names)
                if share and 0 < share.real < len(share.indices):
                    step = self._unpadded(forward, step, share)
                if not share or share.real:
                    pair, info = (step.output.preds, step.output.target), self._info(step, share)
                    self.metrics.add(*pair, info, may_wait=done == 1)
                    means.add(step)
                if learner:
                    learner.step_if_due()
                bar.advance()
            if learner:
                learner.step()

        counts, parts = zip(*gather_objects((done, means.parts())), strict=True)
        if not any(counts):
            raise self._empty()
        self.metrics.keep_synced()
        scores = {key: float(score) for key, score in self.metrics.compute().items()}
        own = pooled(parts)
        self._refuse_taken_keys(own.keys() - {"loss"}, scores)
        return own | scores

    def lacks_loss(self, forward: Forward, device: torch.device) -> bool:
        """Evaluates until a batch has a loss, and leaves the random state as it was."""
        state, lacks = randomness.capture(device, [self.shards]), False
        try:
            with forward.evaluating():
                for batch in self.shards.preview():
                    if not (lacks := forward(batch).loss is None):
                        break
        except Exception:  # It may need a trained model. If not, validation raises it again.
            lacks = False
        randomness.rewind(state, device, [self.shards])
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

    def _empty(self) -> ValueError:
        return ValueError(
            f"The {self._purpose} loader is empty. Check the data set's size, and drop_last "
            "against the batch size. A generator is empty after one epoch: use a DataLoader or a "
            "list."
        )


def named_metrics(metrics: Any, more: Any = None) -> dict[str, nn.Module]:
    """Each is a dict, a MetricSet or None."""
    first, second = ({} if each is None else Members(each).given for each in (metrics, more))
    if "loss" in first | second:
        raise ValueError("A metric cannot be named 'loss': that key is the criterion's.")
    for key in first.keys() & second.keys():
        if first[key] is not second[key]:
            raise ValueError(f"metrics and val_metrics both have a metric named {key!r}.")
    return first | second

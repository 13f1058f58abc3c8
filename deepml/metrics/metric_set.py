"""Several metrics of any kind, updated together."""

from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any

from torch import Tensor, nn

from deepml import _released
from deepml._batch.listed import is_listed
from deepml._batch.samples import NO_INFO, SampleInfo, count_samples
from deepml._engine.compiled import compilable
from deepml._engine.members import Members
from deepml._engine.metric import built_in, lent_to

__getattr__ = _released.moved_from(__name__)


class MetricSet(nn.Module):
    """Named metrics that are updated together. Those that read a batch alike share one reading.

    A member is a deepml metric, any torchmetrics metric, or a plain `nn.Module` that maps
    (preds, target) to a value. A plain module is reported as the mean of its batch values,
    weighted by samples. That is not exact for a ratio such as F1: see `ConfusionMetric`.
    `preds` and `target` have the shapes (N, ...) that the members take.

    >>> import torch
    >>> from deepml.metrics import IoU, PixelAccuracy
    >>> metrics = MetricSet({"acc": PixelAccuracy(), "iou": IoU(2, average=None)})
    >>> metrics.update(torch.tensor([[0, 1, 1, 1]]), torch.tensor([[0, 0, 1, 1]]))
    >>> metrics.compute()
    {'acc': tensor(0.7500), 'iou/0': tensor(0.5000), 'iou/1': tensor(0.6667)}
    """

    def __init__(self, metrics: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.members = Members(metrics)
        self._compilable_update = compilable(self._eager_update, self.members.may_keep_inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: part
            for name, part in super().__getstate__().items()
            if name != "_compilable_update"
        }

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(_released.set_attributes(attributes))
        self._compilable_update = compilable(self._eager_update, self.members.may_keep_inputs)

    @built_in
    def update(self, preds: Any, target: Any, **info: Any) -> None:
        """Add a batch to every member. If a deepml metric refuses it, none takes it.

        Args:
            info: Any of `ids`, `groups`, `spacing` and `sample_weight`, with one item a sample.
                Each member gets those that it uses, or that its `update` names.
        """
        self._compilable_update(preds, target, **info)

    def _eager_update(self, preds: Any, target: Any, **info: Any) -> None:
        self.members.add(preds, target, self._info(preds, target, info))

    def forward(self, preds: Any, target: Any, **info: Any) -> dict[str, Tensor]:
        """Add a batch, as `update` does, and return that batch's own values."""
        return self.members.add_and_score(preds, target, self._info(preds, target, info))

    @built_in
    def compute(self) -> dict[str, Tensor]:
        """A flat dict of scalars. A vector gives `name/0`, a dict `name/key`, a matrix nothing."""
        return self.members.compute()

    @built_in
    def reset(self) -> None:
        """Forget all batches."""
        self.members.reset()

    def keys(self) -> KeysView[str]:
        """The members' names."""
        return self.members.given.keys()

    def values(self) -> ValuesView[nn.Module]:
        """The members."""
        return self.members.given.values()

    def items(self) -> ItemsView[str, nn.Module]:
        """The pairs of name and member."""
        return self.members.given.items()

    def __getitem__(self, key: str) -> nn.Module:
        return self.members.given[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def _info(self, preds: Any, target: Any, given: dict[str, Any]) -> SampleInfo:
        if not given:
            return lent_to(self) or NO_INFO
        if unknown := given.keys() - {"ids", "groups", "spacing", "sample_weight"}:
            raise TypeError(
                f"Sample info is ids, groups, spacing or sample_weight, got {min(unknown)!r}."
            )
        # To a plain module, two lists may be the several outputs of one model.
        by_sample = is_listed(preds, target) and self.members.reads_lists
        return SampleInfo.of(len(target) if by_sample else count_samples(preds, target), **given)

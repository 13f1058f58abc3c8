"""Several metrics of any kind, updated together."""

import copy
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any

from torch import Tensor, nn

from deepml import _old_pickles
from deepml._engine.members import Members
from deepml._engine.overrides import built_in
from deepml._engine.plain_modules import PlainModule

__getattr__ = _old_pickles.moved_from(__name__)


class MetricSet(nn.Module):
    """Named metrics that are updated together. Those with like options count a batch only once.

    A member is a deepml metric, any torchmetrics metric, or a plain `nn.Module` that maps
    (preds, target) to a value. A plain module is called once on all batches, if they are alike and
    take up to 256 MiB. Otherwise it gives the mean of their values, with a warning.
    `preds` and `target` have the shapes (N, ...) that the members take.

    >>> import torch
    >>> from deepml.metrics import IoU, PixelAccuracy
    >>> metrics = MetricSet({"acc": PixelAccuracy(), "iou": IoU(2, average=None)})
    >>> metrics.update(torch.tensor([[0, 1, 1, 1]]), torch.tensor([[0, 0, 1, 1]]))
    >>> metrics.compute()
    {'acc': tensor(0.7500), 'iou/0': tensor(0.5000), 'iou/1': tensor(0.6667)}
    """

    _prefix = ""  # What `clone` has put before the members' names.

    def __init__(self, metrics: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.members = Members(metrics)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the metrics as they were given, so that the pickle names no private class."""
        attributes = super().__getstate__()
        modules = {name: each for name, each in self._modules.items() if name != "members"}
        plain = {at: each for at, each in enumerate(self.members) if isinstance(each, PlainModule)}
        return {
            "metrics": self.members.given,
            "sums": [plain[at].sums if at in plain else None for at in range(len(self.members))],
            "batches": {
                at: (each.kept, each.kept_bytes, each.dropped) for at, each in plain.items()
            },
            "attributes": attributes | {"_modules": modules},
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        saved = _old_pickles.upgraded_set(saved) if "_modules" in saved else saved
        super().__setstate__(saved["attributes"])
        members = Members(saved["metrics"])
        for at, (member, sums) in enumerate(zip(members, saved["sums"], strict=True)):
            if isinstance(member, PlainModule) and sums:
                # An earlier pickle has no batches, and goes on with their mean.
                kept, size, dropped = saved.get("batches", {}).get(at, (None, 0, None))
                vars(member).update(
                    sums=sums, kept=kept and [*kept], kept_bytes=size, dropped=dropped
                )
        self._modules = {"members": members} | self._modules

    @built_in
    def update(self, preds: Any, target: Any, **info: Any) -> None:
        """Add a batch to every member. If a deepml metric refuses it, none takes it.

        Args:
            info: Any of `ids`, `groups`, `spacing` and `sample_weight`, with one item a sample.
                Each member gets those that it uses, or that its `update` names.
        """
        self.members._feed(preds, target, info)

    def forward(self, preds: Any, target: Any, **info: Any) -> dict[str, Tensor]:
        """Add a batch, as `update` does, and return that batch's own values."""
        return self.members.flat(self.members._feed(preds, target, info, scored=True))

    @built_in
    def compute(self) -> dict[str, Tensor]:
        """Return a flat dict: `name/0` for a vector, `name/key` for a dict, and no matrix."""
        return self.members.compute()

    @built_in
    def reset(self) -> None:
        """Forget all batches."""
        self.members.reset()

    def clone(self, prefix: str | None = None) -> "MetricSet":
        """Return a deep copy. A `prefix` goes before its names, in the place of an earlier one."""
        cloned = copy.deepcopy(self)
        if prefix is not None:
            metrics = {prefix + key.removeprefix(self._prefix): m for key, m in cloned.items()}
            cloned.__setstate__(cloned.__getstate__() | {"metrics": metrics})
            cloned._prefix = prefix
        return cloned

    def keys(self) -> KeysView[str]:
        """Return the members' names."""
        return self.members.given.keys()

    def values(self) -> ValuesView[nn.Module]:
        """Return the members."""
        return self.members.given.values()

    def items(self) -> ItemsView[str, nn.Module]:
        """Return the pairs of name and member."""
        return self.members.given.items()

    def __getitem__(self, key: str) -> nn.Module:
        return self.members.given[key if key in self.keys() else self._prefix + key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

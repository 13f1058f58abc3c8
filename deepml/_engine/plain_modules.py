"""A plain module as a metric, and any metric's value as named scalars."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from deepml._batch import losses
from deepml._batch.arguments import as_list
from deepml._batch.devices import wide_float
from deepml._batch.samples import count_samples
from deepml._engine.collectives import gather_objects
from deepml._engine.states import LOCK
from deepml._warnings import warn

Call = dict[str, Any]  # The arguments of a module's forward.
Values = dict[str, Tensor]

_CPU, _SIDES = torch.device("cpu"), ("preds", "target")
_MOST_BYTES = 256 * 2**20
_TRIED_PARTS = 8
_TOO_LARGE = "together they exceed 256 MiB"
_UNLIKE = "their shapes differ"
_INEXACT = (
    "{} is reported as the mean of its batches' values, because {}. A ratio such as F1 or IoU then "
    "changes with the batch size: write it as a deepml.metrics.ConfusionMetric. If it is meant for "
    "each batch, set batchwise = True in its class."
)


def scalars(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and not value.ndim:
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from scalars(f"{name}/{key}" if name else str(key), item)
    elif isinstance(value, (list, tuple)):  # torch 2.6 cannot trace a union.
        yield from scalars(name, dict(enumerate(value)))
    elif value is not None:
        value = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, float))
        if value.numel() == 1:
            yield name, value.reshape(())
        elif value.ndim == 1:
            yield from scalars(name, value.unbind())


class PlainModule(nn.Module):
    """Makes a metric of a module that maps (preds, target) to a value.

    It keeps the batches, and its value is one call on all of them. Where that cannot be done, the
    value is the mean of the batches' values, weighted by samples or by what a loss divides by.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.warned = module, False
        self.reset()

    def reset(self) -> None:
        self.sums: dict[str, tuple[Tensor, losses.Weight]] = {}
        self.kept: list[Call] | None = [] if _wants_one_call(self.module) else None
        self.kept_bytes = 0
        # Set once the batches are dropped: the reason, and the values that `_is_mean` checks.
        self.dropped: tuple[str, list[Values]] | None = None

    def forward(
        self, preds: Any, target: Any, copy: Callable[[Tensor], Tensor], **info: Any
    ) -> Any:
        """Add a batch, and return its value. With `copy`, several modules keep the same copies."""
        if losses.takes_classes(self.module) and not target.is_floating_point():
            target = target.long()
        call = {"preds": preds, "target": target, **info}
        # Copied first, because a module may change its inputs, and a loader may use them again.
        if self.kept is not None and not (obstacle := self._obstacle(call)):
            call = {k: copy(part) if isinstance(part, Tensor) else part for k, part in call.items()}
        values = self._values(preds, target, **info)
        weight: losses.Weight = count_samples(preds, target)
        reduction = losses.option(self.module, "reduction", None)
        if "sample_weight" in info:
            weight = info["sample_weight"].sum()
        elif losses.takes_classes(self.module) and reduction != "none":
            weight = losses.class_weight(self.module, target)
        with LOCK:
            sums = dict(self.sums)
            for name, value in values.items():
                total, seen = sums.get(name, (0, 0))
                value = value.detach().to(wide_float(value.device))
                value = value if reduction == "sum" else value * weight
                # The mean of a batch that is all void is 0/0.
                counted = torch.where(value.new_ones(()) * weight > 0, value, 0)
                sums[name] = total + counted, seen + weight
            if self.kept is not None and obstacle:
                self._drop(obstacle, call)
            elif self.kept is not None:
                self.kept.append(call)
                self.kept_bytes += _bytes(call)
            self.sums = sums
        return values.get("", values)

    def _values(self, preds: Any, target: Any, **info: Any) -> Values:
        values = dict(scalars("", self.module(preds, target, **info)))
        if not values:
            raise ValueError("Its forward must return a scalar, a vector or a dict of them.")
        return values

    def _obstacle(self, call: Call) -> str:
        """Say why this batch cannot be kept with the others, or return ""."""
        if not all(isinstance(call[side], Tensor) and call[side].ndim for side in _SIDES):
            return "they are not tensors with a row for each sample"
        if any(call[side].layout != torch.strided for side in _SIDES):
            return "they are sparse"
        if self.kept and _form(call) != _form(self.kept[0]):
            return _UNLIKE
        return _TOO_LARGE if self.kept_bytes + _bytes(call) > _MOST_BYTES else ""

    def _drop(self, reason: str, last: Call | None = None) -> None:
        """Drop the kept batches, after testing on some whether the module is a mean."""
        trial, kept = [], self.kept or []
        # A module may refuse these sizes, and then it is not plainly a mean.
        with contextlib.suppress(Exception), torch.no_grad():
            whole = _joined(kept) if sum(len(call["preds"]) for call in kept) > 1 else last or {}
            if (count := min(_TRIED_PARTS, samples := len(whole["preds"]))) > 1:
                size = samples // count
                parts = [slice(at * size, (at + 1) * size) for at in range(count)]
                rows = (
                    {k: v[part] for k, v in whole.items()} for part in [slice(count * size), *parts]
                )
                trial = [self._values(**_joined([call])) for call in rows]
        vars(self).update(kept=None, dropped=(reason, trial))

    def compute(self) -> Any:
        """Return the value of all processes' batches."""
        form = _form(self.kept[0]) if self.kept else None
        own = (
            self._own_sums(),
            len(self.kept or ()),
            self.kept_bytes,
            form,
            self.dropped and self.dropped[0],
        )
        sums, batches, sizes, forms, reasons = zip(*gather_objects(own), strict=True)
        mean, reason = _mean(sums), next(filter(None, reasons), "")
        if not reason and sum(batches) > 1:
            reason = _TOO_LARGE if sum(sizes) > _MOST_BYTES else ""
            reason = _UNLIKE if len(set(forms) - {None}) > 1 else reason
            if not reason:
                values, reason = self._in_one_call(forms)
                if values:
                    return _result(values)
        if reason:
            if self.kept:
                self._drop(reason)
            is_mean = _is_mean(self.dropped[1], mean) if self.dropped else True
            if not all(gather_objects(is_mean)) and not self.warned:
                self.warned = True
                warn(_INEXACT.format(type(self.module).__name__, reason))
        return _result(mean)

    def _in_one_call(self, forms: Sequence[Any]) -> tuple[Values, str]:
        """Call the module once on all batches. Return the values, or why there are none."""
        parts = self.kept or []
        result: tuple[Values, str] | None = None
        if len(forms) > 1:
            own = [_placed(_joined(parts), _CPU)] if parts else []
            parts = [call for each in gather_objects(own) for call in each]
        if self.kept:  # On every process, since the module may use a collective.
            try:
                with torch.no_grad():
                    values = self._values(**_placed(_joined(parts), self.kept[0]["preds"].device))
                result = {name: value.float().cpu() for name, value in values.items()}, ""
            except Exception as error:  # It accepted each batch, so only the size can be at fault.
                result = {}, f"one call on all of them raised {error!r}"
        return next(filter(None, gather_objects(result)))

    def _own_sums(self) -> dict[str, tuple[float, float]]:
        return {name: (total.item(), float(seen)) for name, (total, seen) in self.sums.items()}

    def local_mean(self) -> Any:
        """Return the mean of this process's batches, which is cheap enough for a progress bar."""
        return _result(_mean([self._own_sums()]))


def _wants_one_call(module: nn.Module) -> bool:
    """Tell whether to keep batches for one call. Not for losses, sums, or possible networks."""
    is_torchs = type(module).__module__ == nn.L1Loss.__module__
    has_tensors = any(True for _ in itertools.chain(module.parameters(), module.buffers()))
    is_sum = losses.option(module, "reduction", None) == "sum"
    # A metric inside would count the samples twice, and without their weights or spacing.
    has_state = has_tensors or any(isinstance(part, Metric) for part in module.modules())
    return not (is_torchs or has_state or is_sum or getattr(module, "batchwise", False))


def _form(call: Call) -> tuple[Any, ...]:
    return tuple((name, tuple(getattr(part, "shape", ())[1:])) for name, part in call.items())


def _bytes(call: Call) -> int:
    return sum(part.nbytes for part in call.values() if isinstance(part, Tensor))


def _joined(calls: Sequence[Call]) -> Call:
    """Return one new batch of all their samples."""
    columns = {name: [call[name] for call in calls] for name in calls[0]}
    return {
        name: torch.cat([part.to(parts[0].device) for part in parts])
        if all(isinstance(part, Tensor) for part in parts)
        else [item for part in parts for item in as_list(part)]
        for name, parts in columns.items()
    }


def _placed(call: Call, device: torch.device) -> Call:
    return {k: part.to(device) if isinstance(part, Tensor) else part for k, part in call.items()}


def _is_mean(trial: list[Values], overall: Values) -> bool:
    """Tell whether the value of some samples was the mean of their parts' values.

    Equal parts show nothing, unless all other batches gave that value too.
    """
    if not trial or any(values.keys() != overall.keys() for values in trial):
        return False
    table = [[float(values[name]) for name in overall] for values in (*trial, overall)]
    whole, *parts, mean = np.array(table)
    is_close = functools.partial(np.isclose, rtol=1e-5, atol=0)
    is_telling = ~is_close(np.min(parts, 0), np.max(parts, 0)) | is_close(whole, mean)
    return bool((is_close(whole, np.mean(parts, 0)) & is_telling).all())


def _mean(parts: Sequence[dict[str, tuple[float, float]]]) -> Values:
    means = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        totals, seen = zip(*(part[name] for part in parts if name in part), strict=True)
        means[name] = torch.tensor(sum(totals) / (sum(seen) or torch.nan), dtype=torch.float32)
    return means


def _result(values: Values) -> Any:
    return values.get("", values or torch.tensor(torch.nan, dtype=torch.float32))

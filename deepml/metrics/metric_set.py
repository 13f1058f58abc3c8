"""Several metrics of any kind, fed from one reading of each batch."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics.wrappers import MinMaxMetric

from deepml import _released
from deepml._batch.samples import SampleInfo
from deepml._engine.batch_mean import BatchMean, scalars
from deepml._engine.commits import LOCK, all_at_once
from deepml._engine.metric import StreamingMetric, computing, grows, is_built_in, is_ours
from deepml._engine.slips import Watch
from deepml._engine.source import POSITIONS, Source

__getattr__ = _released.moved_from(__name__)


class MetricSet(nn.Module):
    """Named metrics that are updated together. Those that read a batch alike share one reading.

    A member is a deepml metric, any torchmetrics metric, or a plain `nn.Module` that maps
    (preds, target) to a value. A plain module is reported as the mean of its batch values,
    weighted by samples. That is not exact for a ratio such as F1: see `ConfusionMetric`.
    `preds` and `target` have the shapes (N, ...) that the members take.

    >>> from deepml.metrics import IoU, PixelAccuracy
    >>> metrics = MetricSet({"acc": PixelAccuracy(), "iou": IoU(2, average=None)})
    >>> metrics.update(torch.tensor([[0, 1, 1, 1]]), torch.tensor([[0, 0, 1, 1]]))
    >>> metrics.compute()
    {'acc': tensor(0.7500), 'iou/0': tensor(0.5000), 'iou/1': tensor(0.6667)}
    """

    def __init__(self, metrics: Mapping[str, nn.Module]) -> None:
        super().__init__()
        if not hasattr(metrics, "items"):
            raise TypeError(f"Expected a dict of names and metrics, got {type(metrics).__name__}.")
        self._given = dict(metrics.items())
        self._watch = Watch()
        places: dict[int, int] = {}
        self._first_keys: list[str] = []
        # A list, because a ModuleDict refuses keys such as "map@0.5" and "train".
        self.members = nn.ModuleList()
        for key, metric in self._given.items():
            if not isinstance(key, str):
                raise TypeError(f"A metric's name must be a string, got {key!r}.")
            if not isinstance(metric, nn.Module):
                kind = "a class; call it" if isinstance(metric, type) else type(metric).__name__
                raise TypeError(f"Metric {key!r} must be a torch.nn.Module instance, got {kind}.")
            if id(metric) not in places:
                places[id(metric)] = len(self.members)
                streams = all(hasattr(metric, name) for name in ("update", "compute", "reset"))
                self.members.append(metric if streams else BatchMean(metric))
                self._first_keys.append(key)
        self._places = {key: places[id(metric)] for key, metric in self._given.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_watch": Watch(), **state})

    def __getitem__(self, key: str) -> nn.Module:
        return self._given[key]

    def _distinct(self) -> list[tuple[str, Any]]:
        return list(zip(self._first_keys, self.members, strict=True))

    def update(self, preds: Any, target: Any) -> None:
        """Add a batch to every member. If a deepml metric refuses it, none takes it."""
        self._update(preds, target, SampleInfo())

    def _update(self, preds: Any, target: Any, labels: SampleInfo, may_wait: bool = False) -> None:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._update)(preds, target, labels, may_wait)
        ours = [item for item in self._distinct() if _takes_source(item[1])]
        others = [item for item in self._distinct() if not _takes_source(item[1])]
        source, measured = None, []
        for key, metric in sorted(ours, key=lambda item: _detail(item[1]), reverse=True):
            with _naming(key):
                source = source or Source(preds, target, labels)
                measured.append((metric, metric._measure(source)))
        if source and source.suspects:
            self._watch.look(source.suspects, labels, may_wait)
        if others and isinstance(preds, Tensor) and preds.is_floating_point():
            preds = preds.detach().to(torch.promote_types(preds.dtype, torch.float32))
        if isinstance(target, Tensor) and target.shape[:1] == (0,):
            others = []  # Stock metrics raise on an empty batch.
        for key, metric in others:
            with _naming(key), torch.no_grad(), _lending(labels.positions):
                if isinstance(metric, MetricSet):
                    metric._update(preds, target, labels, may_wait)
                elif isinstance(metric, StreamingMetric) and not is_ours(metric.forward):
                    metric(preds, target)
                else:
                    metric.update(preds, target)  # Some stock wrappers lose batches in `forward`.
        with LOCK:
            all_at_once([change for metric, state in measured for change in metric._changes(state)])

    def compute(self) -> dict[str, Tensor]:
        """A flat dict of scalars. A vector gives `name/0`, a dict `name/key`, a matrix nothing."""
        values = []
        for key, metric in self._distinct():
            with _naming(key), computing(metric, sync=True):
                values.append(metric.compute())
        return self._flat(values)

    def _running(self) -> dict[str, Tensor]:
        """This process's values so far, of the members that are cheap to compute."""
        values: list[Any] = []
        for key, metric in self._distinct():
            values.append(None)
            # A stock metric may refuse to compute early on, such as R2Score on one sample.
            tolerated = () if is_built_in(metric) else (ValueError, RuntimeError)
            # A MinMaxMetric would take each running value for a final one.
            if not grows(metric) and not isinstance(metric, MinMaxMetric):
                with _naming(key), warnings.catch_warnings(), contextlib.suppress(*tolerated):
                    warnings.simplefilter("ignore")
                    with computing(metric, sync=False):
                        values[-1] = _local_value(metric)
        return self._flat(values)

    def _flat(self, values: list[Any]) -> dict[str, Tensor]:
        flat = [item for key, at in self._places.items() for item in scalars(key, values[at])]
        names = [name for name, _ in flat]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"Two metrics give a value named {twice!r}. Rename one of them.")
        return dict(flat)

    def _known_keys(self, key: str) -> list[str] | None:
        """The names of a member's values, if they can be told before it has seen data."""
        metric: Any = self._given[key]
        if not is_built_in(metric):
            return None
        metric.reset()
        with computing(metric, sync=False):
            return [name for name, _ in scalars(key, metric.compute())]

    def _keep_synced(self) -> None:
        """Leave the totals of all processes in our metrics, so that one process can read them."""
        for _, metric in self._distinct():
            if isinstance(metric, StreamingMetric):
                metric.sync(metric.dist_sync_fn, should_sync=metric.sync_on_compute)

    def reset(self) -> None:
        """Forget all batches."""
        self._watch.restart()
        for _, metric in self._distinct():
            metric.reset()


def _takes_source(metric: Any) -> bool:
    return (
        isinstance(metric, StreamingMetric) and is_ours(metric.update) and is_ours(metric.forward)
    )


def _detail(metric: Any) -> tuple[bool, bool]:
    """The most detailed count goes first, because the others can be derived from it."""
    settings = getattr(metric, "_settings", None)
    return (settings.per_image, settings.classes is not None) if settings else (False, False)


def _local_value(metric: Any) -> Any:
    if isinstance(metric, MetricSet):
        return metric._running()
    return metric.mean([metric.own()]) if isinstance(metric, BatchMean) else metric.compute()


@contextlib.contextmanager
def _lending(positions: list[int] | None) -> Iterator[None]:
    token = POSITIONS.set(positions)
    try:
        yield
    finally:
        POSITIONS.reset(token)


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"Metric {key!r}: {error.args[0]}",)
            raise
        raise RuntimeError(f"Metric {key!r}: {error!r}") from error

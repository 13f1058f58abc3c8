"""Updates named metrics of any kind together, counting each batch as few times as possible."""

import contextlib
import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.wrappers import BootStrapper, MinMaxMetric
from torchmetrics.wrappers.abstract import WrapperMetric

from deepml._batch.devices import is_capturing
from deepml._batch.options import as_names
from deepml._batch.records import is_listed
from deepml._batch.samples import (
    NO_INFO,
    SampleInfo,
    count_samples,
    forward_sample_info,
    forwarded_info,
)
from deepml._batch.upsampled import Upsampled, resized
from deepml._engine.compiled import Handle
from deepml._engine.input_checks import InputChecker
from deepml._engine.metric import StreamingMetric, add_together
from deepml._engine.overrides import is_built_in
from deepml._engine.plain_modules import PlainModule, scalars
from deepml._engine.source import AnySource, Source, source_of
from deepml._engine.stock import computing, grows

ByKey = dict[str, Any]


class Members(nn.ModuleList):
    """The metrics of a `MetricSet` or a Trainer. A metric under two names is held once.

    It is a list, because a ModuleDict refuses keys such as "map@0.5" and "train".
    """

    def __init__(self, metrics: Mapping[str, nn.Module]) -> None:
        super().__init__()
        if not hasattr(metrics, "items"):
            raise TypeError(f"Expected a dict of names and metrics, got {type(metrics).__name__}.")
        self.given = dict(metrics.items())
        self._checker = InputChecker()
        self._first_keys: list[str] = []
        places: dict[int, int] = {}
        for key, metric in self.given.items():
            if not isinstance(key, str):
                raise TypeError(f"A metric's name must be a string, got {key!r}.")
            if not isinstance(metric, nn.Module):
                kind = "a class; call it" if isinstance(metric, type) else type(metric).__name__
                raise TypeError(f"Metric {key!r} must be a torch.nn.Module instance, got {kind}.")
            if id(metric) not in places:
                places[id(metric)] = len(self)
                streams = all(hasattr(metric, name) for name in ("update", "compute", "reset"))
                self.append(metric if streams else PlainModule(metric))
                self._first_keys.append(key)
        self._places = {key: places[id(metric)] for key, metric in self.given.items()}
        self._handle = Handle(self, self._first_device())

    def _first_device(self) -> torch.device:
        # While a cycle of references is unpickled, a member may not be restored yet.
        devices = (vars(metric).get("_device") for metric in self._graph_members()[0])
        return next(filter(None, devices), torch.device("cpu"))

    def _apply(self, *args: Any, **kwargs: Any) -> "Members":
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._apply)(*args, **kwargs)
        super()._apply(*args, **kwargs)
        self._handle.follow(self._first_device())
        return self

    def _graph_members(self) -> tuple[list[Any], bool]:
        """Return the members that are all ours, and whether there are others."""
        metrics = [metric for metric in self._modules.values() if is_all_ours(metric)]
        return metrics, len(metrics) < len(self._modules)

    def _distinct(self) -> list[tuple[str, Any]]:
        """List each distinct member with its first key. A nested set appears as its `Members`."""
        return list(zip(self._first_keys, map(_unwrapped, self), strict=True))

    @property
    def wants_positions(self) -> bool:
        return any(metric._names_samples for metric in _our_metrics(self))

    @property
    def takes_weights(self) -> bool:
        return any(_takes_weights(metric) for _, metric in self._distinct())

    def _feed(self, preds: Any, target: Any, given: dict[str, Any], scored: bool = False) -> Any:
        """Add a batch with the sample info that a user gave, as `add` does."""
        if torch.compiler.is_dynamo_compiling():
            from deepml._engine import tracing

            return tracing.feed(self, preds, target, given, scored)
        if not given:
            return self.add(preds, target, forwarded_info(self) or NO_INFO, scored=scored)
        if unknown := given.keys() - {"ids", "groups", "spacing", "sample_weight"}:
            raise TypeError(
                f"Sample info is ids, groups, spacing or sample_weight, got {min(unknown)!r}."
            )
        # To a plain module, two lists may be the several outputs of one model.
        by_sample = is_listed(preds, target) and any(map(_takes_source, self.modules()))
        info = SampleInfo.of(len(target) if by_sample else count_samples(preds, target), **given)
        return self.add(preds, target, info, scored=scored)

    def add(
        self,
        preds: Any,
        target: Any,
        info: SampleInfo,
        may_wait: bool = False,
        scored: bool = False,
    ) -> list[Any]:
        """Add a batch. If one of our metrics refuses it, none takes it.

        Args:
            may_wait: Allows the input checks to look at values off the CPU.
            scored: Return the batch's own value for each distinct member.
        """
        if info.sample_weight is not None and not self.takes_weights:
            raise ValueError(
                "Got sample_weight, but none of these metrics takes it. Make those that should "
                "with sample_weights=True."
            )
        sharing, others = self._sorted(preds, target, scored)
        if (is_recorded := is_capturing()) and others:
            raise RuntimeError(
                f"A CUDA graph cannot replay the update of {next(iter(others))!r}, which runs "
                "Python that is not ours. Update it outside the graph."
            )
        source, measured, naming = None, [], _Naming("")
        with naming:
            for naming.key, metric in sharing.items():
                source = source or source_of(preds, target, info)
                if is_recorded:
                    metric._refuse_capture(source)
                measure = metric._measure if isinstance(source, Source) else metric._measure_list
                measured.append((metric, measure(source)))
        if source and source.to_check:
            self._checker.look(source.to_check, info, may_wait)

        values = (
            _feed_others(others, source, preds, target, info, may_wait, scored) if others else {}
        )
        if measured:
            add_together(measured)
        if not scored:
            return []
        for key, (metric, batch) in zip(sharing, measured, strict=True):
            values[key] = metric._batch_result(batch)
        return [values.get(key) for key in self._first_keys]

    def _sorted(self, preds: Any, target: Any, scored: bool) -> tuple[ByKey, ByKey]:
        """Split the members into those that share a source, most detailed first, and the rest."""
        are_tensors = isinstance(preds, Tensor) and isinstance(target, Tensor)
        known = vars(self).setdefault("_known", {}) if are_tensors else {}
        held = list(map(id, self))

        def has_names() -> bool:
            return not (as_names(preds) is None and as_names(target) is None)

        if scored not in known or known[scored][0] != held:
            sharing: ByKey = {}
            others: ByKey = {}
            for key, metric in self._distinct():
                shares = is_all_ours(metric) if scored else _takes_source(metric)
                shares = shares and not (metric._reads_names and has_names())
                (sharing if shares else others)[key] = metric
            order = sorted(sharing, key=lambda key: _detail(sharing[key]), reverse=True)
            known[scored] = held, ({key: sharing[key] for key in order}, others)
        return known[scored][1]

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in ("_known", "_handle")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._handle = Handle(self, self._first_device())

    def compute(self) -> dict[str, Tensor]:
        values = []
        for key, metric in self._distinct():
            with _Naming(key), computing(metric, sync=True):
                values.append(metric.compute())
        return self.flat(values)

    def running(self) -> dict[str, Tensor]:
        """Return this process's values so far, of the members that are cheap to compute."""
        values: list[Any] = []
        for key, metric in self._distinct():
            values.append(None)
            # A stock metric may refuse to compute early on, such as R2Score on one sample.
            tolerated = () if is_all_ours(metric) else (ValueError, RuntimeError)
            # A MinMaxMetric would take each running value for a final one.
            if not grows(metric) and not isinstance(metric, MinMaxMetric):
                with _Naming(key), warnings.catch_warnings(), contextlib.suppress(*tolerated):
                    warnings.simplefilter("ignore")
                    values[-1] = _local_value(metric)
        return self.flat(values)

    def flat(self, values: list[Any]) -> dict[str, Tensor]:
        """Flatten the distinct members' values into one dict of named scalars."""
        flat = [item for key, at in self._places.items() for item in scalars(key, values[at])]
        names = [name for name, _ in flat]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"Two metrics give a value named {twice!r}. Rename one of them.")
        return dict(flat)

    def known_keys(self, key: str) -> list[str] | None:
        """Return the names of a member's values, if they are known before it has seen data."""
        metric: Any = self.given[key]
        if not is_all_ours(metric):
            return None
        metric.reset()
        return [name for name, _ in scalars(key, _local_value(metric))]

    def keep_synced(self) -> None:
        """Leave the totals of all processes in our metrics, so that one process can read them."""
        for _, metric in self._distinct():
            if isinstance(metric, Members):
                metric.keep_synced()
            elif isinstance(metric, StreamingMetric):
                metric.sync(metric.dist_sync_fn, should_sync=metric.sync_on_compute)

    def reset(self) -> None:
        self._checker.restart()
        for _, metric in self._distinct():
            metric.reset()


def is_all_ours(metric: Any) -> bool:
    """Tell whether it is our metric, with no override of `update`, `compute` or `forward`."""
    return isinstance(metric, StreamingMetric) and metric._built_in


def _takes_source(metric: Any) -> bool:
    """Tell whether `_measure` does all that this metric's `update` would."""
    is_ours = isinstance(metric, StreamingMetric)
    return is_ours and is_built_in(metric.update) and is_built_in(metric.forward)


def _our_metrics(module: nn.Module) -> list[StreamingMetric]:
    return [each for each in module.modules() if isinstance(each, StreamingMetric)]


def _detail(metric: StreamingMetric) -> tuple[bool, bool]:
    """Rank a metric's counts. The most detailed go first, because others follow from them."""
    settings = vars(metric).get("_settings")
    return (settings.per_image, settings.classes is not None) if settings else (False, False)


def _unwrapped(metric: Any) -> Any:
    members = None if isinstance(metric, StreamingMetric) else next(metric.children(), None)
    is_a_set = isinstance(members, Members)
    is_plain = is_a_set and all(map(is_built_in, (metric.update, metric.compute, metric.reset)))
    return members if is_plain else metric


def _is_a_set(metric: Any) -> bool:
    return isinstance(metric, Members)


def _feed_others(
    others: ByKey,
    source: AnySource | None,
    preds: Any,
    target: Any,
    info: SampleInfo,
    may_wait: bool,
    scored: bool,
) -> dict[str, Any]:
    if isinstance(preds, Upsampled) and not all(map(_is_a_set, others.values())):
        large = source.preds if isinstance(source, Source) else resized(preds, target)
        preds = large.to(preds.logits.device)
    if isinstance(preds, Tensor) and preds.is_floating_point():
        preds = preds.detach().to(torch.promote_types(preds.dtype, torch.float32))
    if isinstance(target, Tensor) and target.shape[:1] == (0,):
        return {}  # Stock metrics raise on an empty batch.
    values, copy_once = {}, functools.cache(Tensor.clone)
    for key, metric in others.items():
        with _Naming(key), torch.no_grad():
            if isinstance(metric, PlainModule):
                with forward_sample_info(info, list(metric.modules())):
                    values[key] = metric(preds, target, copy_once, **_asked(metric, info))
            else:
                values[key] = _feed_one(metric, preds, target, info, may_wait, scored)
    return values


def _feed_one(
    metric: Any, preds: Any, target: Any, info: SampleInfo, may_wait: bool, scored: bool
) -> Any:
    """Update a member that shares no source, and return the batch's value if it is `scored`."""
    if isinstance(metric, Members):
        info = info if metric.takes_weights else info.without_weights()
        values = metric.add(preds, target, info, may_wait, scored)
        return metric.flat(values) if scored else None

    asked = _asked(metric, info)
    with forward_sample_info(info, list(metric.modules())):
        if _works_in_forward(metric) or (scored and _has_sound_forward(metric)):
            return metric(preds, target, **asked)
        metric.update(preds, target, **asked)
    if not scored:
        return None
    alone = copy.deepcopy(metric)
    alone.reset()
    _feed_one(alone, preds, target, info, may_wait, scored=False)
    return _local_value(alone)


def _works_in_forward(metric: Any) -> bool:
    return isinstance(metric, StreamingMetric) and not is_built_in(metric.forward)


def _has_sound_forward(metric: Any) -> bool:
    """Tell whether `forward` keeps earlier batches, which some stock wrappers lose."""
    return isinstance(metric, Metric) and not isinstance(metric, WrapperMetric)


def _asked(metric: Any, info: SampleInfo) -> dict[str, Any]:
    return {name: value for name, value in info.given().items() if name in _asked_for(metric)}


def _asked_for(metric: Any) -> frozenset[str]:
    """Return the argument names in a member's own code. Ours get theirs by forwarding."""
    if isinstance(metric, BootStrapper):
        # It resamples the batch's rows, and has to resample these along with them.
        inner: Any = metric.metrics[0]
        drawn = {"spacing", "sample_weight"} if _takes_weights(inner) else {"spacing"}
        return _parameters(type(inner).update) & drawn
    if isinstance(metric, PlainModule):
        method = metric.module.forward
    else:
        method = metric.forward if _works_in_forward(metric) else metric.update
    method = inspect.unwrap(method, stop=inspect.ismethod)
    function = getattr(method, "__func__", None)  # A scripted module has none.
    return frozenset() if function is None or is_built_in(function) else _parameters(function)


@functools.lru_cache(maxsize=256)
def _parameters(method: Callable[..., Any]) -> frozenset[str]:
    """Return the names of the parameters after self, preds and target."""
    return frozenset(list(inspect.signature(method).parameters)[3:])


def _takes_weights(metric: Any) -> bool:
    if isinstance(metric, Members):
        return metric.takes_weights
    return "sample_weight" in _asked_for(metric) or any(
        each._weighted for each in _our_metrics(metric)
    )


def _local_value(metric: Any) -> Any:
    if isinstance(metric, Members):
        return metric.running()
    if isinstance(metric, PlainModule):
        return metric.local_mean()
    with computing(metric, sync=False):
        return metric.compute()


class _Naming:
    """Adds a member's key to its errors. A class is faster than a generator context manager."""

    def __init__(self, key: str) -> None:
        self.key = key

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not isinstance(error, Exception):
            return
        if len(error.args) != 1 or not isinstance(error.args[0], str):
            raise RuntimeError(f"Metric {self.key!r}: {error!r}") from error
        error.args = (f"Metric {self.key!r}: {error.args[0]}",)

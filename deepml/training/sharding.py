"""A loader's batches for this process, and which of their samples count."""

import collections
import contextlib
import copy
import hashlib
import io
import itertools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.utils import data

from deepml._batch.samples import MisplacedPositions
from deepml._engine.collectives import gather_objects
from deepml._warnings import warn
from deepml.training import randomness
from deepml.training.collating import Watched
from deepml.training.processes import Processes

_STANDARD_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


class Share(NamedTuple):
    """A batch's places in the data set. Those after the first `real` only pad the shard."""

    indices: list[Any]
    real: int
    reordered: bool = False  # By the collate_fn, so that the rows do not follow `indices`.
    listed: bool | None = None  # Whether the batch has an item a sample, if that is known.


class Batch(NamedTuple):
    data: Any
    share: Share | None
    drawn: int | None  # How many samples the loader took for it.
    is_last: bool


class _Feed:
    """A batch sampler that passes over `skip` batches, and notes the indices that it hands out."""

    def __init__(self) -> None:
        self.start((), 0)

    def start(self, source: Iterable[Iterable[Any]], skip: int) -> None:
        self._source, self._skip = itertools.chain(source), skip
        self.waiting: collections.deque[list[Any]] = collections.deque()

    def catch_up(self) -> None:
        _drop(self._source, self._skip)
        self._skip = 0

    def __iter__(self) -> Iterator[list[Any]]:
        self.catch_up()
        for indices in map(list, self._source):
            self.waiting.append(indices)
            yield indices


class Shards:
    """Deals a loader out by index, or takes it as a stream that shards itself.

    Training needs equally many steps on all processes, and so pads. Evaluation does not.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        processes: Processes,
        *,
        training: bool = False,
        indexed: bool = False,
        by_steps: bool = False,
    ) -> None:
        """Wrap a loader. `indexed` tracks the samples' indices, and `by_steps` allows resuming."""
        self.given = self.loader = cast(Any, loader)
        self.processes, self._training, self._by_steps = processes, training, by_steps
        self._names_rows: bool | None = None
        self._ended_early = self._is_checked = False
        if not isinstance(loader, Iterable):
            raise TypeError(f"Expected a DataLoader, got {type(loader).__name__}.")
        if isinstance(loader, dict) and any(
            isinstance(x, data.DataLoader) for x in loader.values()
        ):
            raise TypeError("Only val_loader may be a dict of loaders. Pass them one at a time.")
        if processes.count == 1 and length(loader) == 0:
            raise self.empty()
        is_map = isinstance(loader, data.DataLoader) and not self._is_iterable_dataset()
        has_indices = is_map and self.samplers()[0] is not None
        if processes.count > 1 and not has_indices and (is_map or isinstance(loader, Sequence)):
            raise ValueError(
                "On several processes, a list of batches or batch_size=None would count samples "
                "twice. Use a DataLoader with a batch size, or an iterable data set that shards "
                "itself."
            )
        if processes.count > 1 and _wraps_a_loader(loader):
            raise ValueError(
                f"On several processes, the DataLoader inside a {type(loader).__name__} cannot be "
                "sharded, and samples could count twice. Pass that DataLoader itself."
            )
        may_be_endless = by_steps and length(loader) is None
        self._is_dealt = processes.count > 1 and has_indices and not may_be_endless
        self.is_shared_stream = processes.count > 1 and not self._is_dealt
        # An index that comes twice in an epoch would name several rows of a report.
        repeats = by_steps or getattr(self.samplers()[1], "replacement", False)
        self.indexed = indexed and not repeats
        self.is_stateful = hasattr(loader, "load_state_dict") and not self._is_dealt
        is_plain = type(loader).__iter__ is data.DataLoader.__iter__
        needs_places = has_indices and (self.indexed or self._is_dealt)
        needs_copy = by_steps and is_plain and not self.is_stateful
        self._feed = _Feed() if needs_places or (needs_copy and has_indices) else None
        # Validation on the same loader would reset the iterator of its persistent workers.
        needs_copy |= by_steps and not self.is_stateful and _has_persistent_workers(loader)
        self._overrides: dict[str, Any] = {"in_order": True} if self._feed or needs_copy else {}
        if self._feed:
            self._overrides["batch_sampler"] = self._feed
        # A subclass that handles its batches itself would trip over the watcher's tuples.
        if needs_places and is_plain and self._collates_itself():
            self._overrides["collate_fn"] = Watched(self.given.collate_fn)
        if self._overrides:
            # A copy keeps the loader's class and settings. Its guard forbids setting the sampler.
            self.loader = copy.copy(loader)
            vars(self.loader).update(self._overrides, _iterator=None)

    def count_batches(self) -> int | None:
        """Return how many batches each process trains on in a pass, if the loader says."""
        batcher, sampler = self.samplers()
        if self._is_dealt and self._has_standard_sampler():
            return len(_batched(range(-(-len(sampler) // self.processes.count)), batcher))
        lengths = gather_objects(length(self.given))
        return None if None in lengths else (max if self._is_dealt else min)(lengths)

    def one_pass(
        self, number: int, skip: int = 0, state: Any = None
    ) -> tuple[Iterator[Batch], int | None]:
        """Start a pass after `skip` batches, or at a loader's `state`. Also return its length."""
        self._set_epoch(number)
        shares = self._shares() if self._is_dealt else None
        total = length(self.given if shares is None else shares)
        if self._feed:
            source = self.samplers()[0] if shares is None else [share.indices for share in shares]
            may_draw = self._by_steps and shares is None and not self._has_standard_sampler()
            self._feed.start(randomness.isolated(source) if may_draw else source, skip)
            items = iter(self.loader)
            self._feed.catch_up()
        elif self.is_stateful and state is not None:
            self.loader.load_state_dict(state)
            items = iter(self.loader)
        else:
            in_workers = self._is_iterable_dataset() and getattr(self.given, "num_workers", 0) > 0
            is_replayable = self.is_stateful or in_workers or type(self.loader) is list
            may_draw = self._by_steps and not is_replayable
            items = randomness.isolated(self.loader) if may_draw else iter(self.loader)
            _drop(items, skip)
        batches = self._batches(items, shares, skip, total)
        return self._in_step(batches) if self.is_shared_stream else batches, total

    def _batches(
        self, items: Iterator[Any], shares: list[Share] | None, done: int, total: int | None
    ) -> Iterator[Batch]:
        batcher, sampler = self.samplers()
        size = getattr(batcher, "batch_size", None)
        for item in items:
            share, drawn, done = None, size, done + 1
            if self._feed:
                drawn = len(indices := self._feed.waiting.popleft())
                share = shares[done - 1] if shares else Share(indices, drawn)
                if "collate_fn" in self._overrides:
                    item, reordered, listed = item
                    share = share._replace(reordered=reordered, listed=listed or None)
                elif not self._collates_itself():  # torch's collation lists only texts.
                    texts = isinstance(item, list | tuple) and all(map(_is_text, item))
                    share = share._replace(listed=texts)
            elif size and done == total and (samples := length(sampler)):
                drawn = min(size, samples - (done - 1) * size)
            yield Batch(item, share, drawn, done == total and not self._by_steps)
        # Streams, and batch samplers that fill buckets, often give an estimate for their length.
        is_exact = not self._is_iterable_dataset() and type(batcher) in (
            data.BatchSampler,
            type(None),
        )
        if (self._feed.waiting if self._feed else is_exact) and done < (total or 0):
            message = (
                f"The loader ended after {done} of its {total} batches, so samples were left out. "
                "A StopIteration inside the data set's __getitem__ or the collate_fn does that."
            )
            if self._training and self._is_dealt:  # The others would wait for ever.
                raise RuntimeError(message)
            if not self._ended_early:
                self._ended_early = True
                warn(message)

    def _in_step(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield a stream's batches. Training stops for all processes once one has run out."""
        batch = next(batches, None)
        self._refuse_same(batch and batch.data)
        if not self._training:
            yield from itertools.chain([batch] if batch else [], batches)
            return
        all_have_one = self.processes.all(batch is not None)
        while batch and all_have_one:
            earlier: Batch = batch
            if self._by_steps:  # Looking ahead would put a checkpoint at the wrong position.
                yield earlier
            batch = next(batches, None)
            all_have_one = self.processes.all(batch is not None)
            if not self._by_steps:  # DDP has to know the last batch, to sync its gradients.
                yield earlier._replace(is_last=not all_have_one)

    def check_stream(self) -> None:
        """Refuse a stream that does not shard itself, ahead of its first use."""
        if self.is_shared_stream and not _is_one_shot(self.given):
            with self.preview() as batches:
                self._refuse_same(next(iter(batches), None))

    def _refuse_same(self, first: Any) -> None:
        digests = [] if self._is_checked else [*filter(None, gather_objects(_digest(first)))]
        if len(set(digests)) < len(digests):
            raise ValueError(
                "Several processes drew the same first batch, so samples would count twice. Let "
                "the stream yield only this process's shard, as itertools.islice(samples, rank, "
                "None, world_size) does, or use a map-style data set."
            )
        self._is_checked = True

    @contextlib.contextmanager
    def preview(self) -> Iterator[Iterable[Any]]:
        """Yield batches to look at, without using up a generator, workers or the random state."""
        loader, state = self.given, randomness.capture(self.processes.device, self.generators())
        if _has_persistent_workers(loader):
            loader = copy.copy(loader)
            vars(loader).update(persistent_workers=False)
        yield () if _is_one_shot(loader) else loader
        randomness.restore(state, self.processes.device, self.generators())

    def generators(self) -> list[torch.Generator]:
        owned = (getattr(owner, "generator", None) for owner in (self.loader, *self.samplers()))
        return [generator for generator in owned if isinstance(generator, torch.Generator)]

    @property
    def has_workers(self) -> bool:
        """Tell whether persistent workers are running. Only their start draws a seed."""
        return _has_persistent_workers(self.loader) and self.loader._iterator is not None

    def start_workers(self) -> None:
        # A subclass's `__iter__` may be a generator, which starts nothing.
        for start in (iter, data.DataLoader.__iter__):
            if _has_persistent_workers(self.loader) and not self.has_workers:
                start(self.loader)

    def drop_workers(self) -> None:
        if self.has_workers:
            self.loader._iterator = None

    def empty(self) -> ValueError:
        return ValueError(
            f"The {'training' if self._training else 'evaluation'} loader is empty. Check the data "
            "set's size, and drop_last against the batch size. A generator is empty after one "
            "pass: use a DataLoader or a list."
        )

    def positions(self, share: Share | None, rows: int) -> list[Any] | None:
        """Return the places in the data set of a batch's `rows`, if a metric wants them."""
        if not (share and self.indexed):
            return None
        if self._names_rows is None:
            # They are of no use where each of the data set's samples gives several rows.
            dropped = rows < share.real and self._collates_itself()
            self._names_rows = rows == share.real or dropped
        if not self._names_rows:
            return None
        # A report needs a name of its own for each row.
        added = [f"{share.indices[0]}+{row}" for row in range(share.real, rows)]
        positions = share.indices[: min(rows, share.real)] + added
        return MisplacedPositions(positions) if share.reordered or rows != share.real else positions

    def _collates_itself(self) -> bool:
        return self.given.collate_fn is not data.default_collate

    def _set_epoch(self, number: int) -> None:
        owners, dataset = self.samplers(), getattr(self.given, "dataset", None)
        if self._training:
            owners += [self.given, dataset if isinstance(dataset, data.IterableDataset) else None]
        for owner in owners:
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(number)
        if self._overrides and hasattr(self.given, "set_epoch"):
            workers = self.loader._iterator
            vars(self.loader).update(vars(self.given) | self._overrides, _iterator=workers)

    def _is_iterable_dataset(self) -> bool:
        return isinstance(getattr(self.given, "dataset", self.given), data.IterableDataset)

    def _has_standard_sampler(self) -> bool:
        batcher, sampler = self.samplers()
        return type(batcher) is data.BatchSampler and type(sampler) in _STANDARD_SAMPLERS

    def without_padding(self, share: Share) -> Any:
        """Load a batch again, without the samples that only pad the shard."""
        loader = self.given
        return loader.collate_fn([loader.dataset[index] for index in share.indices[: share.real]])

    def samplers(self) -> list[Any]:
        batcher = getattr(self.given, "batch_sampler", None)
        return [batcher, getattr(batcher, "sampler", getattr(self.given, "sampler", None))]

    def _shares(self) -> list[Share]:
        batcher, sampler = self.samplers()
        rank, count = self.processes.rank, self.processes.count
        is_plain = type(batcher) is data.BatchSampler
        if is_plain and type(sampler).__iter__ is data.DistributedSampler.__iter__:
            if (sampler.rank, sampler.num_replicas) != (rank, count):
                raise ValueError(
                    f"The DistributedSampler is for rank {sampler.rank} of {sampler.num_replicas}, "
                    f"but this is rank {rank} of {count}."
                )
            self._check_same_data(sampler.seed)
            return _padded(batcher, len(range(rank, len(sampler.dataset), count)))
        if not self._has_standard_sampler():
            return self._own_shards(_whole(batcher))
        self._check_same_data()
        order = self.processes.from_first(list(sampler))
        if not self._training:
            # With the same batches as one process has, even a mean of batch values is the same.
            return _whole(_batched(order, batcher))[rank::count]
        own = order[rank::count]
        padding = [order[rank % len(order)]] if len(own) < -(-len(order) // count) else []
        return _padded(_batched(own + padding, batcher), len(own))

    def _check_same_data(self, seed: int = 0) -> None:
        dataset = self.given.dataset
        chosen = tuple(map(int, dataset.indices)) if isinstance(dataset, data.Subset) else ()
        marks = gather_objects((len(dataset), hash(chosen), seed))
        if len(set(marks)) > 1:
            raise ValueError(
                "The Trainer shards the data set, so all processes need the same one, but theirs "
                f"differ (sizes {[mark[0] for mark in marks]}). Pass the whole data set, and give "
                "random_split and DistributedSampler the same seed on every process."
            )

    def _own_shards(self, shares: list[Share]) -> list[Share]:
        """Accept a user's own sampler if no two processes draw the same sample."""
        drawn = gather_objects({_plain(index) for share in shares for index in share.indices})
        if sum(map(len, drawn)) > len(set().union(*drawn)):
            raise ValueError(
                "The loader's custom sampler gives the same samples to several processes, so they "
                "would count twice. Let it yield only this process's shard, or use shuffle=, a "
                "DistributedSampler or deepml.distributed.EvalSampler."
            )
        if not self._training:
            return shares
        steps, spares = zip(*gather_objects((len(shares), shares[:1])), strict=True)
        filler = itertools.cycle(shares or list(itertools.chain(*spares)))
        return shares + [Share(next(filler).indices, 0) for _ in range(max(steps) - len(shares))]


def length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _drop(items: Iterator[Any], count: int) -> None:
    collections.deque(itertools.islice(items, count), maxlen=0)


class _ByValue(pickle.Pickler):
    """Writes a tensor as its bytes. Its usual pickle holds an address."""

    def persistent_id(self, item: Any) -> bytes | None:
        if not isinstance(item, torch.Tensor):
            return None
        return item.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def _digest(batch: Any) -> bytes | None:
    try:
        _ByValue(file := io.BytesIO()).dump(batch)
    except Exception:  # A batch may hold anything, and pickle raises many kinds.
        return None
    return None if batch is None else hashlib.sha256(file.getbuffer()).digest()


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes)


def _plain(index: Any) -> Any:
    return index.item() if hasattr(index, "item") else index


def _batched(indices: Sequence[Any], like: data.BatchSampler) -> data.BatchSampler:
    return data.BatchSampler(indices, like.batch_size, like.drop_last)


def _whole(batches: Iterable[Iterable[Any]]) -> list[Share]:
    return [Share(indices, len(indices)) for indices in map(list, batches)]


def _padded(batches: Iterable[list[Any]], real: int) -> list[Share]:
    shares = []
    for indices in batches:
        shares.append(Share(indices, min(real, len(indices))))
        real -= shares[-1].real
    return shares


def _has_persistent_workers(loader: Any) -> bool:
    return isinstance(loader, data.DataLoader) and loader.persistent_workers


def _wraps_a_loader(loader: Any) -> bool:
    """Tell whether an object holds a DataLoader of a map-style data set."""
    return not isinstance(loader, data.DataLoader) and any(
        isinstance(part, data.DataLoader) and not isinstance(part.dataset, data.IterableDataset)
        for part in getattr(loader, "__dict__", {}).values()
    )


def _is_one_shot(loader: Any) -> bool:
    """Tell whether drawing a batch uses it up for good."""
    stream = getattr(loader, "dataset", None)
    if isinstance(stream, data.IterableDataset) and not getattr(loader, "num_workers", 0):
        return iter(stream) is iter(stream)
    return isinstance(loader, Iterator)

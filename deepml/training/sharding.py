"""A loader's batches for this process, and which of their samples count."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from torch.utils import data

from deepml._batch.samples import MisplacedPositions
from deepml._engine.collectives import gather_objects
from deepml._warnings import warn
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


class _Feed:
    """A batch sampler that notes the indices that it hands out."""

    def __init__(self) -> None:
        self.source: Iterable[Iterable[Any]] = ()
        self.drawn: list[list[Any]] = []

    def __iter__(self) -> Iterator[list[Any]]:
        self.drawn = []
        for indices in self.source:
            self.drawn.append(list(indices))
            yield self.drawn[-1]


class Shards:
    """Training needs equally many steps on all processes and so pads. Evaluation does not."""

    def __init__(
        self, loader: Iterable[Any], processes: Processes, *, training: bool, indexed: bool
    ) -> None:
        """`indexed` asks for the samples' places, also in a single process."""
        self._given = cast(Any, loader)
        self._processes, self._training = processes, training
        self._feed = _Feed()
        self.loader: Any = loader
        self._overrides: dict[str, Any] = {}
        self._names_rows: bool | None = None
        self._warned: set[str] = set()
        if not isinstance(loader, Iterable):
            raise TypeError(f"Expected a DataLoader, got {type(loader).__name__}.")
        if isinstance(loader, dict) and any(
            isinstance(x, data.DataLoader) for x in loader.values()
        ):
            raise TypeError("Only val_loader may be a dict of loaders. Pass them one at a time.")
        has_indices = (
            isinstance(loader, data.DataLoader)
            and not isinstance(loader.dataset, data.IterableDataset)
            and loader.batch_sampler is not None
        )
        if processes.count > 1 and not has_indices:
            raise ValueError(
                "On several processes the Trainer shards a DataLoader by index, so it needs one "
                "with a map-style data set and a batch size. An iterable data set, a list of "
                "batches or batch_size=None would count samples twice or leave a process waiting."
            )
        # With replacement, an index would name several rows of a report.
        self.indexed = indexed and not getattr(self.samplers()[1], "replacement", False)
        if has_indices and (self.indexed or processes.count > 1):
            self._overrides = {"batch_sampler": self._feed, "in_order": True}
            # A subclass that handles its batches itself would trip over the watcher's pairs.
            if self._collates_itself() and type(loader).__iter__ is data.DataLoader.__iter__:
                self._overrides["collate_fn"] = Watched(self._given.collate_fn)
            # A copy keeps the loader's class and settings. Its guard forbids setting the sampler.
            self.loader = copy.copy(loader)
            vars(self.loader).update(self._overrides, _iterator=None)

    def epoch(self, number: int) -> tuple[Iterator[tuple[Any, Share | None]], int | None]:
        """The batches with their shares, and how many there are, each if that is known."""
        self._set_epoch(number)
        if self._processes.count == 1:
            self._feed.source = self.samplers()[0]
            return self._batches(None, length(self._given)), length(self._given)
        shares = self._shares()
        self._feed.source = [share.indices for share in shares]
        return self._batches(shares, len(shares)), len(shares)

    def preview(self) -> Iterable[Any]:
        """The user's batches, without using up a generator or starting persistent workers."""
        loader = self._given
        if getattr(loader, "persistent_workers", False):
            loader = copy.copy(loader)
            vars(loader).update(persistent_workers=False)
        return () if isinstance(loader, Iterator) else loader

    def drawn(self, share: Share | None, done: int, steps: int | None) -> int | None:
        """How many samples the loader took for the batch that it has just given."""
        if share:
            return len(share.indices)
        batcher, sampler = self.samplers()
        size = getattr(batcher, "batch_size", None)
        total = length(sampler) if size and done == steps else None
        return min(size, total - (done - 1) * size) if size and total else size

    def positions(self, share: Share | None, rows: int) -> list[Any] | None:
        """The places in the data set of a batch's `rows`, if a metric wants them."""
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

    def _warn(self, message: str, kind: str = "") -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)

    def _collates_itself(self) -> bool:
        return self._given.collate_fn is not data.default_collate

    def _set_epoch(self, number: int) -> None:
        owners, dataset = self.samplers(), getattr(self._given, "dataset", None)
        if self._training:
            owners += [self._given, dataset if isinstance(dataset, data.IterableDataset) else None]
        for owner in owners:
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(number)
        if self._overrides and hasattr(self._given, "set_epoch"):
            workers = self.loader._iterator
            vars(self.loader).update(vars(self._given) | self._overrides, _iterator=workers)

    def _batches(
        self, shares: list[Share] | None, steps: int | None
    ) -> Iterator[tuple[Any, Share | None]]:
        done = 0
        for done, batch in enumerate(self.loader, 1):
            share = None
            if self._overrides:
                drawn = self._feed.drawn[done - 1]
                share = shares[done - 1] if shares else Share(drawn, len(drawn))
                if "collate_fn" in self._overrides:
                    batch, reordered, listed = batch
                    share = share._replace(reordered=reordered, listed=listed or None)
                elif not self._collates_itself():  # torch's own lists nothing but texts.
                    texts = isinstance(batch, list | tuple) and all(map(_is_text, batch))
                    share = share._replace(listed=texts)
            yield batch, share
        unfinished = done < len(self._feed.drawn) if self._overrides else self._length_is_exact()
        if unfinished and done < (steps or 0):
            message = (
                f"The loader ended after {done} of its {steps} batches, so samples were left out. "
                "A StopIteration inside the data set's __getitem__ or the collate_fn does that."
            )
            if self._training and self._processes.count > 1:  # The others would wait for ever.
                raise RuntimeError(message)
            self._warn(message, "ended early")

    def _length_is_exact(self) -> bool:
        """Streams, and batch samplers that fill buckets, often give an estimate."""
        dataset, batcher = getattr(self._given, "dataset", self._given), self.samplers()[0]
        plain = batcher is None or type(batcher) is data.BatchSampler
        return plain and not isinstance(dataset, data.IterableDataset)

    def without_padding(self, share: Share) -> Any:
        """Load a batch again."""
        loader = self._given
        return loader.collate_fn([loader.dataset[index] for index in share.indices[: share.real]])

    def samplers(self) -> list[Any]:
        batcher = getattr(self._given, "batch_sampler", None)
        return [batcher, getattr(batcher, "sampler", getattr(self._given, "sampler", None))]

    def _shares(self) -> list[Share]:
        batcher, sampler = self.samplers()
        rank, count = self._processes.rank, self._processes.count
        plain = type(batcher) is data.BatchSampler
        if plain and type(sampler).__iter__ is data.DistributedSampler.__iter__:
            if (sampler.rank, sampler.num_replicas) != (rank, count):
                raise ValueError(
                    f"The DistributedSampler is for rank {sampler.rank} of {sampler.num_replicas}, "
                    f"but this is rank {rank} of {count}."
                )
            self._check_same_data(sampler.seed)
            return _padded(batcher, len(range(rank, len(sampler.dataset), count)))
        if not plain or type(sampler) not in _STANDARD_SAMPLERS:
            return self._own_shards(_whole(batcher))
        self._check_same_data()
        order = self._processes.from_first(list(sampler))
        if not self._training:
            # With the same batches as one process has, even a mean of batch values is the same.
            return _whole(_batched(order, batcher))[rank::count]
        own = order[rank::count]
        padding = [order[rank % len(order)]] if len(own) < -(-len(order) // count) else []
        return _padded(_batched(own + padding, batcher), len(own))

    def _check_same_data(self, seed: int = 0) -> None:
        dataset = self._given.dataset
        chosen = tuple(map(int, dataset.indices)) if isinstance(dataset, data.Subset) else ()
        marks = gather_objects((len(dataset), hash(chosen), seed))
        if len(set(marks)) > 1:
            raise ValueError(
                "The Trainer shards the data set, so all processes need the same one, but theirs "
                f"differ (sizes {[mark[0] for mark in marks]}). Pass the whole data set, and give "
                "random_split and DistributedSampler the same seed on every process."
            )

    def _own_shards(self, shares: list[Share]) -> list[Share]:
        """A sampler that we do not know is trusted if no two processes draw the same sample."""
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

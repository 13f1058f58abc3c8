"""A loader's batches for this process, and which of their samples count."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils import data

from deepml.metrics.collectives import gather_objects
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
        self._given: Any = loader
        self._processes, self._training = processes, training
        self._feed = _Feed()
        self.loader: Any = loader
        if not isinstance(loader, Iterable):
            raise TypeError(f"Expected a DataLoader, got {type(loader).__name__}.")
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
            # A copy keeps the loader's class and settings. Its guard forbids setting the sampler.
            self.loader = copy.copy(loader)
            vars(self.loader).update(batch_sampler=self._feed, _iterator=None, in_order=True)

    def epoch(self, number: int) -> tuple[Iterator[tuple[Any, Share | None]], int | None]:
        """The batches with their shares, and how many there are, each if that is known."""
        for sampler in self.samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(number)
        if self.loader is self._given:
            return zip(self.loader, itertools.repeat(None)), length(self.loader)
        if self._processes.count == 1:
            self._feed.source = self._given.batch_sampler
            steps = ((batch, self._feed.drawn[at]) for at, batch in enumerate(self.loader))
            return ((batch, Share(drawn, len(drawn))) for batch, drawn in steps), length(
                self._given
            )
        shares = self._shares()
        self._feed.source = [share.indices for share in shares]
        return zip(self.loader, shares, strict=True), len(shares)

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

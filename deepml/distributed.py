"""Exact evaluation on several processes, in a loop of your own or in Lightning."""

import os
from collections.abc import Iterator, Sized

import torch.distributed as dist
from torch.utils.data import DistributedSampler

__all__ = ["EvalSampler"]


class EvalSampler(DistributedSampler[int]):
    """Gives process r the samples r, r + P, r + 2P and so on, without padding.

    `DistributedSampler` repeats samples to even out the shards, and the repeats change the score.
    These shards may differ by one sample, so run no collective inside the loop: call the model
    itself and not its `DistributedDataParallel` wrapper. Lightning leaves this sampler in place.

    `num_replicas` and `rank` default to the process group's, or else to what `torchrun` has set.

    >>> [list(EvalSampler(range(5), num_replicas=2, rank=rank)) for rank in (0, 1)]
    [[0, 2, 4], [1, 3]]
    """

    def __init__(
        self, dataset: Sized, num_replicas: int | None = None, rank: int | None = None
    ) -> None:
        super().__init__(dataset, 1, 0, shuffle=False)  # type: ignore[arg-type]
        self._samples, self._given = dataset, (num_replicas, rank)
        self._shard()

    def _shard(self) -> range:
        """Find the shard on each use, since a trainer may start the process group later."""
        if dist.is_available() and dist.is_initialized():
            detected = dist.get_world_size(), dist.get_rank()
        else:
            detected = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
        pairs = zip(self._given, detected, strict=True)
        self.num_replicas, self.rank = (own if given is None else given for given, own in pairs)
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"rank must be below {self.num_replicas}, got {self.rank}.")
        return range(self.rank, len(self._samples), self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        return iter(self._shard())

    def __len__(self) -> int:
        return len(self._shard())

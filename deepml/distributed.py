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
        if not (dist.is_available() and dist.is_initialized()) and num_replicas is rank is None:
            # The Trainer may start the group only after the loaders are made.
            num_replicas = int(os.environ.get("WORLD_SIZE", 1))
            rank = int(os.environ.get("RANK", 0))
        super().__init__(dataset, num_replicas, rank, shuffle=False)  # type: ignore[arg-type]
        self._shard = range(self.rank, len(dataset), self.num_replicas)
        self.num_samples, self.total_size = len(self._shard), len(dataset)

    def __iter__(self) -> Iterator[int]:
        return iter(self._shard)

"""Random states: saved in types that `torch.load(weights_only=True)` accepts, and kept apart."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch


def capture(device: torch.device, generators: Sequence[torch.Generator]) -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
        "loaders": [generator.get_state() for generator in generators],
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(
    state: dict[str, Any], device: torch.device, generators: Sequence[torch.Generator]
) -> None:
    _swap(state["python"], state["numpy"], state["cpu"])
    for generator, saved in zip(generators, state["loaders"], strict=False):
        generator.set_state(saved)
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def isolated(items: Iterable[Any]) -> Iterator[Any]:
    """Iterate with a random state of its own, so that the items can be replayed without a model."""
    seed = int(torch.empty((), dtype=torch.int64).random_())
    own: tuple[Any, ...] = (
        random.Random(random.getrandbits(64)).getstate(),
        np.random.RandomState(np.random.randint(2**31)).get_state(),
        torch.Generator().manual_seed(seed).get_state(),
    )
    iterator = itertools.chain(items)
    while True:
        outer = _swap(*own)
        try:
            item = next(iterator)
        except StopIteration:
            return
        finally:
            own = _swap(*outer)
        yield item


def _swap(python: Any, numpy: Any, cpu: torch.Tensor) -> tuple[Any, ...]:
    earlier = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)
    return earlier

"""The random state of a process, in types that `torch.load(weights_only=True)` accepts."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from deepml.training.sharding import Shards


def _generators(loaders: Sequence[Shards]) -> list[torch.Generator]:
    owners = [owner for shards in loaders for owner in (shards.loader, *shards.samplers())]
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def capture(device: torch.device, loaders: Sequence[Shards]) -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
        "loaders": [generator.get_state() for generator in _generators(loaders)],
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device, loaders: Sequence[Shards]) -> None:
    for shards in loaders:
        if getattr(shards.loader, "persistent_workers", False):
            iter(shards.loader)  # Starting them draws a seed, which the first run did long ago.
    rewind(state, device, loaders)


def rewind(state: dict[str, Any], device: torch.device, loaders: Sequence[Shards]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    for generator, saved in zip(_generators(loaders), state["loaders"], strict=False):
        generator.set_state(saved)
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)

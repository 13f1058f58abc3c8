"""The ids and groups of samples, as a state that torchmetrics can sync, merge and save.

A stored format: each batch is a line of JSON in a uint8 tensor, [samples, rank, ids, groups].
A line without samples, from rank -1, says that several reports were pooled. One from rank -2 says
that some ids are positions whose rows had changed places.
"""

import collections
import dataclasses
import functools
import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from deepml._batch.arguments import as_list
from deepml._batch.samples import MisplacedPositions, SampleInfo

Id = int | str

_POOLED, _MISPLACED = -1, -2


@dataclasses.dataclass(frozen=True, eq=False)
class Names:
    """The samples' ids and groups, sorted by id so that their order of arrival has no effect."""

    ids: list[Id]
    groups: list[Id] | None
    rows: NDArray[np.int64] | None  # Each sample's row in the state. None if already in order.
    pooled: bool = False  # Whether they come from several reports, which may be folds.
    misplaced: bool = False  # Whether an id may be that of another sample.

    def trusted(self) -> "Names":
        """Return these names, or raise if they cannot tell a user which sample is which."""
        if self.misplaced:
            raise ValueError(
                "A collate_fn or predict has reordered, dropped or added samples, so the report "
                "cannot tell which sample is which. Its scores are right. To name samples, let "
                "`predict` return Output(..., ids=)."
            )
        return self

    @functools.cached_property
    def distinct_groups(self) -> list[Id]:
        return sorted(set(self.groups or ()), key=sort_key)

    @functools.cached_property
    def unit_of_sample(self) -> NDArray[np.int64]:
        """Each sample's unit: the index of its group, or without groups its own index."""
        if self.groups is None:
            return np.arange(len(self.ids))
        places = {group: place for place, group in enumerate(self.distinct_groups)}
        return np.array([places[group] for group in self.groups])


class Seen:
    """The ids that a list state holds so far, kept to find duplicates."""

    def __init__(self) -> None:
        self._chunks: list[Tensor] = []
        self._read = 0
        self._ids: set[Id] = set()
        self._given: tuple[bool, bool] | None = None

    def encode(self, labels: SampleInfo, samples: int, chunks: list[Tensor]) -> Tensor:
        """Encode a batch's ids and groups as a line, after checking them against `chunks`."""
        # Positions are of no use where each of the data set's samples gives several rows.
        by_position = labels.ids is None and len(labels.positions or ()) == samples
        ids = _checked("ids", labels.positions if by_position else labels.ids, samples)
        groups = _checked("groups", labels.groups, samples)
        if not samples:
            return _line(0, ids, groups)
        self._catch_up(chunks)
        if self._given not in (None, (ids is not None, groups is not None)):
            raise _inconsistent()
        _refuse_duplicates(ids or [], self._ids)
        line = _line(samples, ids, groups)
        if by_position and isinstance(labels.positions, MisplacedPositions):
            return torch.cat([line, _as_text([0, _MISPLACED, [], groups and []])])
        return line

    def _catch_up(self, chunks: list[Tensor]) -> None:
        if chunks is not self._chunks or len(chunks) < self._read:
            self._chunks, self._read, self._ids, self._given = chunks, 0, set(), None
        for chunk in chunks[self._read :]:
            for _, _, ids, groups in _lines(chunk):
                self._ids.update(ids or ())
                self._given = ids is not None, groups is not None
        self._read = len(chunks)


def _checked(what: str, given: Any, samples: int) -> list[Id] | None:
    if given is None:
        return None
    if type(given) is list and len(given) == samples and set(map(type, given)) <= {int, str}:
        return given.copy()  # The checks below take seconds for a million.
    values = [os.fspath(v) if isinstance(v, os.PathLike) else v for v in as_list(given)]
    values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
    for value in values:
        if not isinstance(value, int | str):
            raise ValueError(f"{what} must be integers, strings or paths, got {value!r}.")
    if len(values) != samples:
        raise ValueError(f"Got {len(values)} {what} for a batch of {samples} samples.")
    return values


def _lines(text: Tensor) -> list[Any]:
    return [json.loads(line) for line in np.asarray(text).tobytes().splitlines()]


def _inconsistent() -> ValueError:
    return ValueError("Give ids with every batch or with none, and the same for groups.")


def _refuse_duplicates(ids: list[Id], earlier: set[Id]) -> None:
    if len(set(ids)) < len(ids) or not earlier.isdisjoint(ids):
        times = collections.Counter(ids)
        twice = next(each for each in ids if times[each] > 1 or each in earlier)
        raise ValueError(
            f"Duplicate id {twice!r}: each sample counts once. Call reset() between passes, and "
            "shard with deepml.distributed.EvalSampler, which adds no padding."
        )


def sort_key(name: Id) -> tuple[bool, Id]:
    return isinstance(name, str), name


def decode(text: Tensor) -> Names:
    lines = _lines(text)
    if len({(ids is None, groups is None) for _, _, ids, groups in lines}) > 1:
        raise _inconsistent()
    ids: list[Id] = [each for line in lines for each in line[2] or ()]
    groups = [each for line in lines for each in line[3] or ()]
    if ids:
        _refuse_duplicates(ids, set())
        keys: list[Any] = ids if len(set(map(type, ids))) == 1 else list(map(sort_key, ids))
        rows = np.array(sorted(range(len(ids)), key=keys.__getitem__))
        ids = [ids[row] for row in rows.tolist()]
    else:
        rows = _by_position(lines)
        ids = list(range(len(rows)))
    in_order = (rows == np.arange(len(rows))).all()
    groups = [groups[row] for row in rows.tolist()] if groups else []
    ranks = {rank for _, rank, _, _ in lines}
    marks = _POOLED in ranks, _MISPLACED in ranks
    return Names(ids, groups or None, None if in_order else rows, *marks)


def encode(ids: list[Id], groups: list[Id] | None, pooled: bool = False) -> Tensor:
    text = _line(len(ids), ids, groups)
    return torch.cat([text, pooled_mark([text])]) if pooled else text


def pooled_mark(chunks: Sequence[Tensor]) -> Tensor:
    """Make the line that marks a pooled report. It has ids and groups if the others do."""
    for chunk in chunks:
        for _, _, ids, groups in _lines(chunk):
            return _as_text([0, _POOLED, ids and [], groups and []])
    return _line(0, None, None)


def _line(samples: int, ids: list[Id] | None, groups: list[Id] | None) -> Tensor:
    if not samples:
        return torch.zeros(0, dtype=torch.uint8, device="cpu")
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return _as_text([samples, rank, ids, groups])


def _as_text(fields: list[Any]) -> Tensor:
    line = json.dumps(fields, separators=(",", ":")) + "\n"
    return torch.frombuffer(bytearray(line, "ascii"), dtype=torch.uint8)


def places(names: Names, wanted: Any) -> list[int]:
    """Return the indices of the wanted ids, in ascending order."""
    wanted = as_list(wanted)
    if any(isinstance(each, bool) for each in wanted):
        raise ValueError("Give the ids of the samples to keep, not a mask of True and False.")
    ids = _checked("ids", wanted, len(wanted)) or []
    place = {each: at for at, each in enumerate(names.ids)}
    if unknown := [each for each in ids if each not in place]:
        raise ValueError(
            f"The report lacks {len(unknown)} of these ids, such as {unknown[:3]}. Its own look "
            f"like {names.ids[:3]}."
        )
    return sorted({place[each] for each in ids})


def refuse_clashes(own: Sequence[Tensor], other: Sequence[Tensor]) -> None:
    """Raise unless the ids and groups of two reports can be merged."""
    first, second = (
        [line for chunk in chunks for line in _lines(chunk)] for chunks in (own, other)
    )
    if len({(ids is None, groups is None) for _, _, ids, groups in first + second}) > 1:
        raise ValueError("Cannot merge: both reports need ids or neither, and the same for groups.")
    seen = {each for line in first for each in line[2] or ()}
    if twice := [each for line in second for each in line[2] or () if each in seen]:
        raise ValueError(
            f"Duplicate id {twice[0]!r}: both reports hold {len(twice)} of the same ids, and each "
            "sample counts once. A Trainer numbers the samples of each fold from 0, unless "
            "predict returns Output(..., ids=...)."
        )


def most_letters(samples: int) -> int:
    """Return an upper bound on the bytes that the names of this many samples can take."""
    return 2**20 + samples * 2**16


def check(text: Tensor, samples: int) -> None:
    """Raise unless a file's text names exactly this many samples."""
    lines = _lines(text)
    for count, rank, ids, groups in lines:
        if not (type(count) is type(rank) is int and count >= 0):
            raise ValueError(f"A batch has {count!r} samples, from process {rank!r}.")
        for what, given in (("ids", ids), ("groups", groups)):
            if _checked(what, given, count) != given:
                raise ValueError(f"A batch's {what} are no list.")
    if sum(line[0] for line in lines) != samples:
        raise ValueError(f"The names are not those of {samples} samples.")
    decode(text)


def _by_position(lines: list[Any]) -> NDArray[np.int64]:
    """Order the rows as if processes took the samples in turn, as under `EvalSampler`."""
    seen: collections.Counter[int] = collections.Counter()
    turns, ranks = [np.arange(0)], [np.arange(0)]
    for samples, rank, _, _ in lines:
        turns.append(np.arange(seen[rank], seen[rank] + samples))
        ranks.append(np.full(samples, rank))
        seen[rank] += samples
    return np.lexsort([np.concatenate(ranks), np.concatenate(turns)])

"""The folder with last.pt and best.pt, and their format."""

import collections
import contextlib
import io
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from deepml._files import check_version, locked, partials, replacing

_FORMAT, _VERSION = "deepml checkpoint", 4
_PARTS = "model", "criterion", "optimizer", "scheduler", "scaler"
# The keys that each version lacks, with the values to assume for them.
_ADDED_AFTER: dict[int, dict[str, Any]] = {
    1: {"trained": {}, "callbacks": [{}]},
    2: {"switched": {}},
    3: {"steps": None, "planned_steps": None, "positions": [None], "average_updates": {}},
}
_KEYS = {*_PARTS, "kinds", "history", "best", "random"}.union(*_ADDED_AFTER.values())


class Checkpoints:
    """A run's folder. Rank 0 alone uses it, so the other machines need not share its disk."""

    def __init__(self, folder: Path) -> None:
        self._last, self._best = folder / "last.pt", folder / "best.pt"
        self._own: list[int] | None = None

    def open(self, resume: bool, run: contextlib.ExitStack) -> dict[str, Any] | None:
        """Lock the folder until `run` closes. Return the checkpoint to resume from, if any."""
        self._last.parent.mkdir(parents=True, exist_ok=True)
        run.enter_context(locked(self._last.parent))
        checkpoint = None
        if resume and self._last.exists():
            checkpoint, self._own = _read(self._last), _checksums(self._last)
        self._refuse_other_runs()
        for partial in partials(self._last) + partials(self._best):
            if not zipfile.is_zipfile(partial):  # A complete one stays until it is replaced.
                partial.unlink()
        return checkpoint

    def _refuse_other_runs(self) -> None:
        on_disk = _checksums(self._last)
        if on_disk not in (None, self._own) or (self._own is None and self._best.exists()):
            advice = "Pass resume=True to go on with it, or choose" if on_disk else "Choose"
            raise FileExistsError(
                f"{self._last.parent} holds another run's checkpoints. {advice} another "
                "checkpoint_dir."
            )

    def save(self, contents: dict[str, Any]) -> None:
        self._refuse_other_runs()
        _write(self._last, contents)
        self._own = _checksums(self._last)
        self.save_if_best(contents)

    def best_weights(self) -> dict[str, Any]:
        if not self._best.exists():
            raise FileNotFoundError(f"restore_best needs {self._best}, which is gone.")
        contents = _read(self._best)
        return {key: contents[key] for key in ("model", "criterion")}

    def save_if_best(self, contents: dict[str, Any]) -> None:
        """Write best.pt. Resuming does so too, since a kill may come between the two files."""
        if contents["best"]["epoch"] == len(contents["history"]["train_loss"]):
            _write(self._best, contents)


def _checksums(path: Path) -> list[int] | None:
    """Identify a checkpoint by the checksums in its index."""
    try:
        with zipfile.ZipFile(path) as archive:
            return [member.CRC for member in archive.infolist()]
    except FileNotFoundError:
        return None
    except zipfile.BadZipFile:
        return []


def _write(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as file:
        try:
            torch.save({"format": _FORMAT, "version": _VERSION, **contents}, file)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as either.
            raise OSError(f"Could not write {path}; the last one is kept: {error}") from error
        file.seek(0)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
            raise TypeError(
                f"A state_dict holds {', '.join(unsafe)}, which torch.load(weights_only=True) "
                "refuses. Keep only tensors and plain Python values in it."
            )
    for partial in partials(path):
        with contextlib.suppress(PermissionError):  # What kept it there may still hold it.
            partial.unlink()


def check_storable(owner: str, state: Any) -> None:
    try:
        torch.save(plain_values(state), file := io.BytesIO())
        torch.load(io.BytesIO(file.getbuffer()), map_location="cpu", weights_only=True)
    except Exception as error:  # pickle raises many kinds.
        raise TypeError(
            f"The state_dict of {owner} cannot be stored for torch.load(weights_only=True). Keep "
            "only tensors and plain Python values in it."
        ) from error


def _read(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch.load checks no checksums.
                raise zipfile.BadZipFile("wrong checksum")
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:
        raise ValueError(
            f"{path} is damaged or is not a deepml checkpoint, and was left as it is. If best.pt "
            "is whole, copy it over last.pt to go on from there."
        ) from error
    if not isinstance(contents, dict) or contents.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a deepml checkpoint, and was left as it is.")
    for version, added in _ADDED_AFTER.items():
        if contents.get("version") == version:
            contents |= added | {"version": version + 1}
    if "unaveraged" in contents:
        contents["average_updates"] = dict.fromkeys(contents.pop("unaveraged"), 0)
    check_version(path, contents.get("version"), _VERSION)
    if missing := _KEYS - contents.keys():
        raise ValueError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}.")
    return contents


def plain_values(state: Any) -> Any:
    """Replace NumPy scalars, as from `lr=np.float64(...)`, which need a pickle to load."""
    if isinstance(state, np.generic):
        return state.item()
    if type(state) in (dict, collections.Counter):
        return type(state)({plain_values(key): plain_values(item) for key, item in state.items()})
    return type(state)(map(plain_values, state)) if type(state) in (list, tuple) else state


def _plain_names(model: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """Map each key to its name without torch.compile and DDP around any part."""
    wrapped = [
        f"{name}.module.".lstrip(".")
        for name, part in model.named_modules()
        if isinstance(part, DistributedDataParallel)
    ]
    names = {}
    for key in keys:
        prefix = next((prefix for prefix in wrapped if key.startswith(prefix)), "")
        plain = prefix.removesuffix("module.") + key.removeprefix(prefix)
        names[key] = plain.replace("_orig_mod.", "")
    return names


def weights_of(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()
    return {plain: state[key] for key, plain in _plain_names(model, state).items()}


def named_parts(model: nn.Module) -> dict[str, nn.Module | nn.Parameter]:
    modules = {f"{name}.": module for name, module in model.named_modules()}
    parts = modules | dict(model.named_parameters())
    return {plain: parts[key] for key, plain in _plain_names(model, parts).items()}


def load_weights(model: nn.Module, weights: dict[str, Any]) -> None:
    # The model's own state_dict carries the version marks that some layers look for.
    state = model.state_dict()
    names = _plain_names(model, state)
    if differing := sorted(set(names.values()) ^ weights.keys()):
        raise ValueError(f"The checkpoint is of another model. These weights differ: {differing}")
    state.update({key: weights[plain] for key, plain in names.items()})
    model.load_state_dict(state)

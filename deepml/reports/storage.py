"""A saved report: an .npz of plain arrays, one of them a JSON header."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepml._files import check_version, replacing

_FORMAT, _VERSION = "deepml report", 1


def write(path: Path, kind: str, options: dict[str, Any], state: dict[str, Tensor]) -> None:
    header = {"format": _FORMAT, "version": _VERSION, "kind": kind, "options": options}
    arrays: dict[str, Any] = {name: part.cpu().numpy() for name, part in state.items()}
    with replacing(path) as file:
        np.savez_compressed(file, header=np.array(json.dumps(header)), **arrays)


def read(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The options and the state."""
    with path.open("rb") as file:
        try:
            arrays = dict(np.load(file, allow_pickle=False))
            header = json.loads(arrays.pop("header").item())
            version = header["version"] if header["format"] == _FORMAT else None
            if version == _VERSION and header["kind"] == kind:
                return header["options"], {k: torch.from_numpy(v) for k, v in arrays.items()}
        except Exception as error:
            raise damaged(path) from error
    if version is None:
        raise damaged(path)
    check_version(path, version, _VERSION)
    raise ValueError(f"{path} holds a {header['kind']} report, not a {kind} report.")


def damaged(path: Path) -> ValueError:
    return ValueError(f"{path} is damaged or is not a deepml report.")

"""Finds the masks in two folders, and which belong together. No file is opened here."""

import collections
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from deepml._warnings import warn
from deepml.reports.folders.images import JPEG_FAULT, JPEG_SUFFIXES
from deepml.reports.folders.readers import SUFFIXES, suffix_of

_LISTED = 20


class Naming(NamedTuple):
    """Regular expressions. A file's key is its relative path, with slashes and without suffix."""

    id_pattern: str | None = None  # Finds the id in the name. Otherwise the key is the id.
    not_in_id: str | None = None  # Is taken out of the key first.
    no_mask: str | None = None  # Matches the keys of files that are passed over.
    truth_ending: str = ""  # What the name of each true mask ends with.


class Pair(NamedTuple):
    id: str
    pred: Path | None
    truth: Path
    group: str | None


class _File(NamedTuple):
    path: Path
    key: str
    suffix: str


_ById = dict[str | None, list[_File]]


def pair(
    preds: Path, truth: Path, naming: Naming, group_pattern: str | None, may_miss: bool
) -> list[Pair]:
    """Sorted by id. All faults are raised together."""
    for option, pattern in ("--id-pattern", naming.id_pattern), ("--group-pattern", group_pattern):
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"{option} '{pattern}' is no regular expression: {error}.") from None
    truths, guesses = _by_id(truth, naming, naming.truth_ending), _by_id(preds, naming, "")
    truths, guesses = _without_seg(truths, guesses), _without_seg(guesses, truths)
    nameless, extra = truths.pop(None, []), guesses.pop(None, [])
    extra += [file for name in guesses.keys() - truths.keys() for file in guesses.pop(name)]
    pairs = []
    for name, (file, *_) in sorted(truths.items()):
        assert name is not None
        pred = guesses[name][0].path if name in guesses else None
        group = _found(group_pattern, name, file.key) if group_pattern else None
        pairs.append(Pair(name, pred, file.path, group))

    lists = [*truths.values(), *guesses.values()]
    spare = f" No truth has the name of {min(extra).path}." if extra else ""
    faults: dict[str, list[Path] | list[str]] = {
        f"The pattern '{naming.id_pattern}' finds no id in these truths. Change --id-pattern, or "
        "move them out of the folder.": [file.path for file in nameless],
        f"The pattern '{group_pattern}' finds no group in these truths. Change --group-pattern.": [
            each.truth for each in pairs if group_pattern and each.group is None
        ],
        "These files have one id. Keep one of each, or tell them apart with --id-pattern.": [
            " and ".join(str(file.path) for file in files) for files in lists if len(files) > 1
        ],
        f"Each of these {JPEG_FAULT}": [
            files[0].path for files in lists if files[0].suffix in JPEG_SUFFIXES
        ],
        f"These truths have no prediction in {preds}.{spare} If the names differ, pair them with "
        "--id-pattern. To score them as misses, pass --missing empty.": [
            each.truth for each in pairs if each.pred is None and not may_miss
        ],
    }
    if any(faults.values()):
        raise ValueError("\n".join(_listed(*fault) for fault in faults.items() if fault[1]))
    if extra:
        warn(f"{_some(len(extra), 'prediction')} no truth, and no score: {_few(extra)}.")
    return pairs


def _by_id(folder: Path, naming: Naming, ending: str) -> _ById:
    if not folder.is_dir():
        cause = (
            "is a file. Give the folder that holds the masks" if folder.exists() else "is not there"
        )
        raise ValueError(f"{folder} {cause}.")
    found = collections.defaultdict(list)
    for file in sorted(_files(folder)):
        passed_over = naming.no_mask and re.search(naming.no_mask, file.key)
        if file.key.endswith(ending) and not passed_over:
            key = re.sub(naming.not_in_id, "", file.key) if naming.not_in_id else file.key
            stem, suffix = key.rpartition("/")[2], file.path.name[-len(file.suffix) :]
            name = _found(naming.id_pattern, stem, stem + suffix) if naming.id_pattern else key
            found[name].append(file)
    if not found:
        kinds = f"named *{ending}.png" if ending else f"that end in {', '.join(SUFFIXES)}"
        raise ValueError(f"{folder} holds no masks. Give a folder with files {kinds}.")
    # A JPEG beside a mask of its name is the photograph.
    return {
        name: [file for file in files if file.suffix not in JPEG_SUFFIXES] or files
        for name, files in found.items()
    }


def _without_seg(own: _ById, others: _ById) -> _ById:
    """3D Slicer's a.seg.nrrd is the case a, unless the other side has an a.seg too."""
    short = {name: name.removesuffix(".seg") for name in own.keys() - others.keys() if name}
    free = {name: bare for name, bare in short.items() if bare in others and bare not in own}
    return {free.get(name or "", name): files for name, files in own.items()}


def _files(folder: Path) -> Iterator[_File]:
    def refuse(error: OSError) -> None:
        raise error

    for place, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(place)
        above = {folder.joinpath(step).resolve() for step in here.relative_to(folder).parents}
        if here.resolve() in above:  # A link that leads back up.
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            if (suffix := suffix_of(name)) and not name.startswith("."):
                relative = (here / name).relative_to(folder).as_posix()[: -len(suffix)]
                text = os.fsencode(relative).decode("utf-8", "backslashreplace")
                # macOS stores an accent apart from its letter.
                yield _File(here / name, unicodedata.normalize("NFC", text), suffix)


def _found(pattern: str, *texts: str) -> str | None:
    """In the first text that matches: the pattern's groups, or without any the whole match."""
    for text in texts:
        if match := re.search(unicodedata.normalize("NFC", pattern), text):
            return "_".join(filter(None, match.groups())) or match[0] or None
    return None


def _listed(fault: str, items: list[Path] | list[str]) -> str:
    more = [f"and {len(items) - _LISTED:,} more"] * (len(items) > _LISTED)
    return "\n  ".join([fault, *map(str, items[:_LISTED]), *more])


def _some(count: int, noun: str) -> str:
    return f"1 {noun} has" if count == 1 else f"{count:,} {noun}s have"


def _few(files: list[_File]) -> str:
    return ", ".join(str(file.path) for file in sorted(files)[:3]) + ", ..." * (len(files) > 3)

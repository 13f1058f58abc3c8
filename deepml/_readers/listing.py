"""Finds the masks in a folder, and the id of each."""

import collections
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from deepml._readers.coco import ONLY_COCO
from deepml._readers.files import SUFFIXES, suffix_of
from deepml._readers.images import JPEG_SUFFIXES


class Naming(NamedTuple):
    """Regular expressions. A file's key is its relative path, with slashes and without suffix."""

    id_pattern: str | None = None  # Finds the id in the name. Otherwise the key is the id.
    not_in_id: str | None = None  # Is taken out of the key first.
    no_mask: str | None = None  # Matches the keys of files that are passed over.
    truth_ending: str = ""  # What the name of each true mask ends with.


class FoundFile(NamedTuple):
    path: Path
    key: str
    suffix: str
    of_class: str = ""  # Of a class file, whose key is that of its folder.


ById = dict[str | None, list[FoundFile]]


def masks_in(
    folder: Path, naming: Naming, ending: str, classes: Sequence[str] | None
) -> list[FoundFile]:
    found = sorted(_files(folder)) if folder.is_dir() else []
    if all(file.suffix in JPEG_SUFFIXES for file in found) and any(
        path.suffix.lower() in (".xml", ".txt") for path in (folder, *folder.rglob("*"))
    ):
        raise ValueError(f"{folder} holds no masks, but XML or text. {ONLY_COCO}.")
    if not folder.is_dir():
        cause = (
            "is a file. Give the folder that holds the masks" if folder.exists() else "is not there"
        )
        raise ValueError(f"{folder} {cause}.")
    files = [
        file
        for file in found
        if file.key.endswith(ending)
        and not (naming.no_mask and re.search(naming.no_mask, file.key))
    ]
    if not files:
        kinds = f"named *{ending}.png" if ending else f"that end in {', '.join(SUFFIXES)}"
        raise ValueError(f"{folder} holds no masks. Give a folder with files {kinds}.")
    if classes is None:
        return files
    class_files = []
    for file in files:
        case, _, stem = file.key.removesuffix(".seg").rpartition("/")
        if not case and not classes:
            raise ValueError(
                f"{file.path} is in no case's folder, as --class-files needs. If it holds all the "
                "classes of a case, name them with --labels."
            )
        if case and (stem in classes or not classes):
            class_files.append(file._replace(key=case, of_class=stem))
    return class_files or files


def by_id(files: list[FoundFile], naming: Naming) -> ById:
    found: ById = collections.defaultdict(list)
    for file in sorted(files, key=lambda file: (file.of_class, file.suffix in JPEG_SUFFIXES)):
        key = re.sub(naming.not_in_id, "", file.key) if naming.not_in_id else file.key
        stem, suffix = key.rpartition("/")[2], file.path.name[-len(file.suffix) :]
        texts = [key] if file.of_class else [stem, stem + suffix]
        same = found[found_by(naming.id_pattern, *texts) if naming.id_pattern else key]
        # A JPEG beside a mask of its name is the photograph.
        if file.suffix not in JPEG_SUFFIXES or all(f.suffix in JPEG_SUFFIXES for f in same):
            same.append(file)
    return dict(found)


def without_seg(own: ById, others: ById) -> ById:
    """3D Slicer's a.seg.nrrd is the case a, unless the other side has an a.seg too."""
    short = {name: name.removesuffix(".seg") for name in own.keys() - others.keys() if name}
    free = {name: bare for name, bare in short.items() if bare in others and bare not in own}
    return {free.get(name or "", name): files for name, files in own.items()}


def _files(folder: Path) -> Iterator[FoundFile]:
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
                yield FoundFile(here / name, unicodedata.normalize("NFC", text), suffix)


def found_by(pattern: str, *texts: str) -> str | None:
    """In the first text that matches: the pattern's groups, or without any the whole match."""
    for text in texts:
        if match := re.search(unicodedata.normalize("NFC", pattern), text):
            return "_".join(filter(None, match.groups())) or match[0] or None
    return None

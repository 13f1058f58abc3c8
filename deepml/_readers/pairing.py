"""Finds the masks in a folder, and the id of each."""

import collections
import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from deepml._readers.coco import ONLY_COCO
from deepml._readers.formats import JPEG_FAULT, JPEG_SUFFIXES, SUFFIXES, suffix_of
from deepml._readers.text import few_listed
from deepml._warnings import warn


class Naming(NamedTuple):
    """The patterns that find ids in a file's key: its relative path, without the suffix."""

    id_pattern: str | None = None  # Finds the id in the name. Otherwise the key is the id.
    not_in_id: str | None = None  # Is taken out of the key first.
    no_mask: str | None = None  # Matches the keys of files that are passed over.
    truth_ending: str = ""  # What the name of each true mask ends with.


class _ListedFile(NamedTuple):
    path: Path
    key: str
    suffix: str
    of_class: str = ""  # Of a class file, whose key is that of its folder.


_ById = dict[str | None, list[_ListedFile]]


def _list_masks(
    folder: Path, naming: Naming, ending: str, classes: Sequence[str] | None
) -> list[_ListedFile]:
    listed = sorted(_files(folder)) if folder.is_dir() else []
    boxes = ".xml", ".txt"
    if all(file.suffix in JPEG_SUFFIXES for file in listed) and any(
        path.suffix.lower() in boxes for path in folder.rglob("*")
    ):
        raise ValueError(f"{folder} holds no masks, but XML or text. {ONLY_COCO}.")
    if not folder.is_dir():
        cause = (
            "is a file. Give the folder that holds the masks" if folder.exists() else "is not there"
        )
        advice = f" {ONLY_COCO}." if folder.suffix.lower() in boxes else ""
        raise ValueError(f"{folder} {cause}.{advice}")
    files = [
        file
        for file in listed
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


def _group_by_id(files: list[_ListedFile], naming: Naming) -> _ById:
    by_id: _ById = collections.defaultdict(list)
    for file in sorted(files, key=lambda file: (file.of_class, file.suffix in JPEG_SUFFIXES)):
        key = re.sub(naming.not_in_id, "", file.key) if naming.not_in_id else file.key
        stem, suffix = key.rpartition("/")[2], file.path.name[-len(file.suffix) :]
        texts = [key] if file.of_class else [stem, stem + suffix]
        same = by_id[_first_match(naming.id_pattern, *texts) if naming.id_pattern else key]
        # A JPEG beside a mask of its name is the photograph.
        if file.suffix not in JPEG_SUFFIXES or all(f.suffix in JPEG_SUFFIXES for f in same):
            same.append(file)
    return dict(by_id)


def _without_seg(own: _ById, others: _ById) -> _ById:
    """Drop the ".seg" of 3D Slicer's a.seg.nrrd from ids, unless the other side has it too."""
    short = {name: name.removesuffix(".seg") for name in own.keys() - others.keys() if name}
    free = {name: bare for name, bare in short.items() if bare in others and bare not in own}
    return {free.get(name or "", name): files for name, files in own.items()}


def _files(folder: Path) -> Iterator[_ListedFile]:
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
                yield _ListedFile(here / name, unicodedata.normalize("NFC", text), suffix)


def _first_match(pattern: str, *texts: str) -> str | None:
    """Search the texts in turn. Return the first match's groups, or without any all of it."""
    for text in texts:
        if match := re.search(unicodedata.normalize("NFC", pattern), text):
            return "_".join(filter(None, match.groups())) or match[0] or None
    return None


# Finds which masks belong together. No file is opened here.


Missing = Literal["skip", "empty"] | None

_LISTED = 20


class Pair(NamedTuple):
    """A prediction and its truth. With class files, a sample has one pair for each class."""

    id: str
    pred: Path | None
    truth: Path
    group: str | None
    of_class: int = 0
    class_files: tuple[Path, ...] = ()  # Those of the two that hold this class alone.
    has_truth: bool = True  # Otherwise `truth` is another class's file, and only lends its grid.


class Pairing(NamedTuple):
    pairs: list[Pair]  # Sorted by id.
    classes: Sequence[str]  # Of the class files, if any.
    skipped: int  # The truths that are left out for want of a prediction.
    pooled: bool = False  # Whether the predictions come from several folders.


def pair_files(
    preds: Sequence[Path],
    truth: Path,
    naming: Naming,
    group_pattern: str | None,
    missing: Missing,
    classes: Sequence[str] | None,
) -> Pairing:
    """Pair the predictions with the truths by id. All faults are raised together.

    `classes` is None without class files, and empty if the truth's files name the classes.
    """
    for option, pattern in ("--id-pattern", naming.id_pattern), ("--group-pattern", group_pattern):
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"{option} '{pattern}' is no regular expression: {error}.") from None
    truths, guesses, classes = _sides(preds, truth, naming, classes)
    nameless, shared = truths.pop(None, []), truths.keys() & guesses.keys()
    names = sorted(filter(None, shared if missing == "skip" and shared else truths))
    pairs = [
        each
        for name in names
        for each in _pairs(name, guesses.get(name, []), truths[name], group_pattern, classes)
    ]
    extra = [
        file
        for name, files in guesses.items()
        for file in files
        if name not in truths or file.of_class not in ("", *classes)
    ]
    rivals = [
        list(files)
        for side in (truths, guesses)
        for name in names
        for _, files in itertools.groupby(side.get(name, []), lambda file: file.of_class)
    ]

    def shown(each: Pair) -> Path | str:
        return f"{each.id}: {classes[each.of_class]}" if classes else each.truth

    spare = f" No truth has the name of {min(extra).path}." if extra else ""
    may_miss = missing == "empty" or (missing == "skip" and shared)
    faults: dict[str, Sequence[Path | str]] = {
        f"The pattern '{naming.id_pattern}' finds no id in these truths. Change --id-pattern, or "
        "move them out of the folder.": [file.path for file in nameless],
        f"The pattern '{group_pattern}' finds no group in these truths. Change --group-pattern.": [
            each.truth for each in pairs if group_pattern and each.group is None
        ],
        "These files have one id. Keep one of each, or tell them apart with --id-pattern.": [
            " and ".join(str(file.path) for file in files) for files in rivals if len(files) > 1
        ],
        f"Each of these {JPEG_FAULT}": [
            files[0].path for files in rivals if files[0].suffix in JPEG_SUFFIXES
        ],
        f"These truths have no prediction in {', '.join(map(str, preds))}.{spare} If the names "
        "differ, pair them with --id-pattern. To leave them out, as for one fold, pass --missing "
        "skip. To score them as misses, pass --missing empty.": [
            shown(each) for each in pairs if each.pred is None and each.has_truth and not may_miss
        ],
        f"These classes have no file in {truth}. To leave them out, pass --missing skip. If they "
        "are absent there, pass --missing empty.": [
            shown(each) for each in pairs if not each.has_truth and not missing
        ],
    }
    if any(faults.values()):
        raise ValueError("\n".join(_listed(*fault) for fault in faults.items() if fault[1]))
    if extra:
        some = "1 prediction has" if len(extra) == 1 else f"{len(extra):,} predictions have"
        warn(
            f"{some} no truth, and no score: {few_listed([str(f.path) for f in sorted(extra)], 3)}."
        )
    return Pairing(pairs, classes, len(truths) - len(names), len(preds) > 1)


def _sides(
    preds: Sequence[Path], truth: Path, naming: Naming, classes: Sequence[str] | None
) -> tuple[_ById, _ById, Sequence[str]]:
    """Return the truths and the predictions by id, and the classes of the class files."""
    true = _list_masks(truth, naming, naming.truth_ending, classes)
    guessed = [file for folder in preds for file in _list_masks(folder, naming, "", classes)]
    if classes and not any(file.of_class for file in (*true, *guessed)):
        raise ValueError(
            f"--class-files finds no file such as {truth / 'CASE' / classes[0]}.nii.gz on either "
            "side. Name each file after its class, or leave the option out."
        )
    classes = classes or sorted({file.of_class for file in true if file.of_class})
    truths, guesses = _group_by_id(true, naming), _group_by_id(guessed, naming)
    return _without_seg(truths, guesses), _without_seg(guesses, truths), classes


def warn_of_class_files(pairs: Sequence[Pair], classes: Collection[str]) -> None:
    """Warn if the masks look like one file for each class: their names recur in each folder."""
    stems = collections.Counter(each.id.rpartition("/")[2] for each in pairs if "/" in each.id)
    shared = [stem for stem, folders in stems.items() if folders > 1]
    may_be_classes = len(classes) <= 2 or not set(shared).isdisjoint(classes)
    if may_be_classes and len({re.sub(r"\d", "", stem) for stem in shared}) > 1:
        warn(
            f"Several folders hold {few_listed(shared, 3)}, and each file counts as a case of "
            "its own. If a folder is a case and its files are its classes, pass --class-files. If "
            "they are scans of one patient, pass --group-pattern."
        )


def _pairs(
    name: str,
    preds: list[_ListedFile],
    truths: list[_ListedFile],
    pattern: str | None,
    classes: Sequence[str],
) -> Iterator[Pair]:
    group = _first_match(pattern, name, truths[0].key) if pattern else None
    sides = [{file.of_class: file for file in files} for files in (preds, truths)]
    for number, of_class in enumerate(classes or [""]):
        pred, truth = (side.get(of_class, side.get("")) for side in sides)
        lender = truth or truths[0]
        alone = tuple(file.path for file in (pred, lender) if file and file.of_class)
        yield Pair(
            name, pred.path if pred else None, lender.path, group, number, alone, bool(truth)
        )


def _listed(fault: str, items: Sequence[Path | str]) -> str:
    lines = [fault, *map(str, items[:_LISTED])]
    if len(items) > _LISTED:
        lines.append(f"and {len(items) - _LISTED:,} more")
    return "\n  ".join(lines)

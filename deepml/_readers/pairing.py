"""Finds which masks belong together. No file is opened here."""

import collections
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from deepml._readers import listing
from deepml._readers.images import JPEG_FAULT, JPEG_SUFFIXES
from deepml._readers.listing import ById, FoundFile, Naming
from deepml._readers.masks import few
from deepml._warnings import warn

Missing = Literal["skip", "empty"] | None

_LISTED = 20


class Pair(NamedTuple):
    """With class files, a sample has one pair for each class."""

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


def pair(
    preds: Sequence[Path],
    truth: Path,
    naming: Naming,
    group_pattern: str | None,
    missing: Missing,
    classes: Sequence[str] | None,
) -> Pairing:
    """All faults are raised together.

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
        warn(f"{some} no truth, and no score: {few([str(f.path) for f in sorted(extra)], 3)}.")
    return Pairing(pairs, classes, len(truths) - len(names), len(preds) > 1)


def _sides(
    preds: Sequence[Path], truth: Path, naming: Naming, classes: Sequence[str] | None
) -> tuple[ById, ById, Sequence[str]]:
    """The truths, the predictions, and the classes of the class files."""
    true = listing.masks_in(truth, naming, naming.truth_ending, classes)
    guessed = [file for folder in preds for file in listing.masks_in(folder, naming, "", classes)]
    if classes and not any(file.of_class for file in (*true, *guessed)):
        raise ValueError(
            f"--class-files finds no file such as {truth / 'CASE' / classes[0]}.nii.gz on either "
            "side. Name each file after its class, or leave the option out."
        )
    classes = classes or sorted({file.of_class for file in true if file.of_class})
    truths, guesses = listing.by_id(true, naming), listing.by_id(guessed, naming)
    return listing.without_seg(truths, guesses), listing.without_seg(guesses, truths), classes


def warn_of_class_files(pairs: Sequence[Pair], classes: Collection[str]) -> None:
    """Binary masks whose names recur from folder to folder, and are more than numbered."""
    stems = collections.Counter(each.id.rpartition("/")[2] for each in pairs if "/" in each.id)
    shared = [stem for stem, folders in stems.items() if folders > 1]
    may_be_classes = len(classes) <= 2 or not set(shared).isdisjoint(classes)
    if may_be_classes and len({re.sub(r"\d", "", stem) for stem in shared}) > 1:
        warn(
            f"Several folders hold {few(shared, 3)}, and each file counts as a case of its own. If "
            "a folder is a case and its files are its classes, pass --class-files. If they are "
            "scans of one patient, pass --group-pattern."
        )


def _pairs(
    name: str,
    preds: list[FoundFile],
    truths: list[FoundFile],
    pattern: str | None,
    classes: Sequence[str],
) -> Iterator[Pair]:
    group = listing.found_by(pattern, name, truths[0].key) if pattern else None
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

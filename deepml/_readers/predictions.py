"""A sheet's labels and columns of scores -> numbered classes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deepml._readers.masks import Array, few_quoted
from deepml._readers.sheets import Sheet, as_number, folded, in_order, warn_of_spellings
from deepml._warnings import warn

MOST_CLASSES = 32_768


class Classified(NamedTuple):
    names: list[str]  # Of a binary task, the negative label and then the positive one.
    is_binary: bool
    target: Array
    pred: Array | None
    scores: Array | None  # A column for each name, or one for the positive label alone.


def classified(
    sheet: Sheet, truth: str, pred: str | None, scores: Sequence[str], positive: str | None
) -> Classified:
    columns = [sheet.filled(name) for name in (truth, pred) if name]
    found = [set(column) for column in columns]
    label_of = {cell: cell for cell in set().union(*found)}
    if all(re.fullmatch(r"(0|-?[1-9]\d*)(\.0+)?", cell) for cell in label_of):
        label_of = {cell: cell.partition(".")[0] for cell in label_of}  # As pandas writes integers.
    _look(sheet, *({label_of[cell] for cell in cells} for cells in found))
    labels = in_order(set(label_of.values()))
    by_label = _columns_of(labels, scores) if len(scores) > 1 else {}
    names = in_order({*labels, *by_label})

    if positive is None and set(names) <= {"0", "1"}:
        positive = "1"
    if positive is not None:
        names = _two_sides(names, label_of.get(positive.strip(), positive.strip()))
        if len(scores) == 1:
            _look_at_the_side(scores[0], *names)
    elif len(scores) == 1 or len(names) == 1:
        raise ValueError(
            f"{sheet.path} has the labels {few_quoted(names)}. Name the positive one of two with "
            "--positive, or give --scores a column for each label."
        )
    number = {name: at for at, name in enumerate(names)}
    code = {cell: number[label] for cell, label in label_of.items()}
    target, *guessed = (np.fromiter(map(code.__getitem__, each), np.int64) for each in columns)
    ordered = [by_label[name] for name in names] if by_label else scores
    stacked = np.stack([sheet.numbers[name] for name in ordered], 1) if scores else None
    return Classified(names, positive is not None, target, next(iter(guessed), None), stacked)


def _look(sheet: Sheet, true: set[str], guessed: set[str] | None = None) -> None:
    """For numbers that are no labels, and for one class under two spellings."""
    labels = true | (guessed or set())
    fractions = [each for each in labels - true if as_number(each.replace(",", ".")) % 1 > 0]
    if guessed and 2 * len(fractions) > len(guessed):
        raise ValueError(
            f"{sheet.path} predicts {min(fractions)!r}, which is no true label. Pass --regression "
            "for quantities, and --scores in place of --pred for probabilities."
        )
    if len(labels) > MOST_CLASSES:
        raise ValueError(
            f"{sheet.path} has {len(labels):,} labels, and the limit is {MOST_CLASSES:,}. For "
            "quantities, pass --regression."
        )
    warn_of_spellings(labels, "classes")
    if guessed and true.isdisjoint(guessed):
        warn(
            f"The predictions ({few_quoted(sorted(guessed))}) share no label with the truth "
            f"({few_quoted(sorted(true))}). Write the labels alike in both columns."
        )


def _two_sides(names: list[str], positive: str) -> list[str]:
    others = [name for name in names if name != positive]
    if len(others) > 1:
        raise ValueError(
            f"--positive must name one of two labels. Got {positive!r} for {few_quoted(names)}."
        )
    return [*(others or ["0" if positive == "1" else f"not {positive}"]), positive]


def _look_at_the_side(column: str, negative: str, positive: str) -> None:
    last_words = rf"(^|[\W_]){re.escape(negative)}$"
    if re.search(last_words, column, re.I) and not folded(column).endswith(folded(positive)):
        warn(
            f"{column!r} is read as the score of {positive!r}, but is named after {negative!r}. "
            "Check --positive and --scores."
        )


def _columns_of(labels: list[str], columns: Sequence[str]) -> dict[str, str]:
    """Each label's column. One that is left over is of a class that no row has."""
    plain = {column: folded(column) for column in columns}
    found = {}
    for label in labels:
        ending = re.compile(rf"(?<!\d(?=\d)){re.escape(folded(label))}$")  # 11 does not end in 1.
        if fitting := [column for column, name in plain.items() if ending.search(name)]:
            found[label] = min(fitting, key=lambda each: (len(each), not each.endswith(label)))
    if len(set(found.values())) == len(labels):
        start = found[labels[0]][: -len(labels[0])]
        spare = {each.removeprefix(start): each for each in columns if each not in found.values()}
        return spare | found
    numbered = {str(at): column for at, column in enumerate(columns)}
    if numbered.keys() >= set(labels):
        return numbered
    lacking = [label for label in labels if label not in found] or labels
    raise ValueError(
        f"Each label needs one of --scores whose name ends in it, as p_cat does in cat. There is "
        f"none for {few_quoted(lacking)} among {few_quoted(columns)}."
    )

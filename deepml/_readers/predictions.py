"""Reads a sheet's labels as numbered classes, and its scores in the order of those."""

import contextlib
import itertools
import re
import string
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from deepml._readers import sheets
from deepml._readers.masks import Array
from deepml._readers.sheets import Sheet, as_number, folded, in_order, warn_of_spellings
from deepml._readers.text import few_quoted
from deepml._warnings import warn

MOST_CLASSES = 32_768
# A number as programs write it. 01 and 3E10 (leading zero, unsigned exponent) are codes.
_NUMBER = re.compile(r"[+-]?(0|[1-9]\d{0,99})(\.\d*)?([eE][+-]\d\d?)?")
# A share of the rows without the commonest prediction. An SVM's scores contradict far fewer.
_MOST_DISAGREEING = 0.2
_ROUNDED = 1e-3  # A probability may lie this far outside [0, 1], as the metrics allow.

Scale = Literal["probabilities", "logits", "a scale of their own"]


class Classified(NamedTuple):
    names: list[str]  # Of a binary task, the negative label and then the positive one.
    task: Literal["binary", "multiclass", "multilabel"]
    target: Array
    pred: Array | None
    scores: Array | None  # A column for each name, or one for the positive label alone.


def classified(
    sheet: Sheet, truth: str, pred: str | None, scores: Sequence[str], positive: str | None
) -> Classified:
    columns = [sheet.filled(name) for name in (truth, pred) if name]
    distinct = [set(column) for column in columns]
    positive = positive and positive.strip()
    label_of = _labels_of(distinct[0], set().union(*distinct, [positive or ""]))
    _check_labels(sheet, *({label_of[cell] for cell in cells} for cells in distinct))
    labels = in_order({label_of[cell] for cells in distinct for cell in cells})
    by_label = _columns_of(labels, scores) if len(scores) > 1 else {}
    names = in_order({*labels, *by_label})

    if positive is None and set(names) <= {"0", "1"}:
        positive = "1"
    if positive is not None:
        names = _two_sides(names, label_of.get(positive, positive))
        if len(scores) == 1:
            _check_the_side(sheet, scores[0], *names)
    elif len(scores) == 1 or len(names) == 1:
        raise ValueError(
            f"{sheet.path} has the labels {few_quoted(names)}. Name the positive one of two with "
            "--positive, or give --scores a column for each label."
        )
    number = {name: at for at, name in enumerate(names)}
    code = {cell: number[label_of[cell]] for cells in distinct for cell in cells}
    target, *guessed = (np.fromiter(map(code.__getitem__, each), np.int64) for each in columns)
    ordered = [by_label[name] for name in names] if by_label else scores
    stacked = np.stack([sheet.numbers[name] for name in ordered], 1) if scores else None
    task: Literal["binary", "multiclass"] = "multiclass" if positive is None else "binary"
    return Classified(names, task, target, next(iter(guessed), None), stacked)


def multilabel(
    sheet: Sheet, truths: list[str], preds: list[str], scores: list[str], positive: str | None
) -> Classified:
    """Read a binary task for each of `truths`. Its other columns go by name, or else by order."""

    def in_order_of_truths(columns: list[str]) -> list[str]:
        named = _by_name(truths, columns) if columns else None
        return [named[truth] for truth in truths] if named else columns

    sides, labels = map(in_order_of_truths, (preds, scores)), []
    for truth, pred, score in itertools.zip_longest(truths, *sides):
        for name in filter(None, (truth, pred)) if positive is None else ():
            if odd := {cell for cell in set(sheet.filled(name)) if _whole(cell) not in ("0", "1")}:
                raise ValueError(
                    f"Several truths are columns of 0 and 1, but {name!r} holds "
                    f"{few_quoted(sorted(odd))}. Name the positive one of two with --positive."
                )
        labels.append(classified(sheet, truth, pred, [score] if score else [], positive))
    target, guessed, scored = (
        None if each[0] is None else np.column_stack(each)
        for each in zip(*(label[2:] for label in labels), strict=True)
    )
    assert target is not None
    return Classified(truths, "multilabel", target, guessed, scored)


def on_a_scale(data: Classified, thresholds: Sequence[float]) -> tuple[Array, Scale]:
    """Return the scores, with one column for a binary task, and say what they are."""
    assert data.scores is not None
    scores, is_one_a_label = data.scores, data.task == "multilabel" or data.scores.shape[1] == 1
    scale: Scale = "logits"
    is_probability = all(0 < cut < 1 for cut in thresholds)
    if scores.min() >= -_ROUNDED and scores.max() <= 1 + _ROUNDED:
        scores, scale = scores.clip(0, 1), "probabilities"
        if not all(0 <= cut <= 1 for cut in thresholds):
            raise ValueError("The scores lie from 0 to 1, so --threshold must too, as 0.2 for 20%.")
    elif is_one_a_label and (scores.min() >= 0 or scores.max() <= 0 or not is_probability):
        scale = "a scale of their own"
    elif scores.min() >= 0 and np.allclose(sums := scores.sum(1, keepdims=True), sums[0], 0.02):
        scores, scale = scores / sums, "probabilities"  # Percentages, or counts.
    elif scores.min() >= 0:
        warn(
            f"The scores reach {scores.max():g}, so they are read as logits, but none is "
            "negative. If they are not, scale them to lie from 0 to 1."
        )
    if data.task == "binary" and scores.shape[1] == 2:
        scores = np.diff(scores) if scale == "logits" else scores[:, 1:]
    return scores, scale


def _whole(cell: str) -> str | None:
    is_whole = _NUMBER.fullmatch(cell) and Fraction(cell).denominator == 1
    return str(Fraction(cell)) if is_whole else None


def _labels_of(true: set[str], cells: set[str]) -> dict[str, str]:
    """Return each cell's label. 1.0 is 1, except in a truth of codes such as 250.0 and 250.1."""
    whole = {cell: _whole(cell) for cell in cells}
    if all(whole[cell] for cell in true):
        return {cell: number or cell for cell, number in whole.items()}
    spelled = {whole[cell]: cell for cell in sorted(true) if whole[cell]}
    return {cell: cell if cell in true else spelled.get(whole[cell], cell) for cell in whole}


def _check_labels(sheet: Sheet, true: set[str], guessed: set[str] | None = None) -> None:
    """Refuse numbers that are no labels, and warn of one class under two spellings."""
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
        message = (
            f"The predictions ({few_quoted(sorted(guessed))}) share no label with the truth "
            f"({few_quoted(sorted(true))}). Write the labels alike in both columns."
        )
        if len(true) > 1:
            raise ValueError(message)
        warn(message)  # All samples are of one class, which a model may miss.


def _two_sides(names: list[str], positive: str) -> list[str]:
    others = [name for name in names if name != positive]
    if len(others) > 1:
        raise ValueError(
            f"--positive must name one of two labels. Got {positive!r} for {few_quoted(names)}."
        )
    return [*(others or ["0" if positive == "1" else f"not {positive}"]), positive]


def _check_the_side(sheet: Sheet, column: str, negative: str, positive: str) -> None:
    """Check that the scores are the positive label's: by a complement column, or by name."""
    sides, scores = {negative: column}, sheet.numbers[column]
    for other in sheet.header if sheet.path.is_file() else ():  # A pipe can be read only once.
        if _by_name([negative, positive], [column, other]) != sides | {positive: other}:
            continue
        sums = np.zeros(1)
        with contextlib.suppress(ValueError):  # It need not hold numbers.
            sums = scores + sheets.read(sheet.path, [], [other]).numbers[other]
        if any(np.allclose(sums, total, rtol=0.02) for total in (1, 100)):
            raise ValueError(
                f"{column!r} is the score of {negative!r}, but one column must be that of the "
                f"positive label {positive!r}. Pass --scores {other!r}, or change --positive."
            )
    is_longer = len(positive) > len(negative) and folded(column).endswith(folded(positive))
    last_words = rf"(^|\W){re.escape(negative.replace('_', ' '))}$"
    if re.search(last_words, column.replace("_", " "), re.IGNORECASE) and not is_longer:
        warn(
            f"{column!r} is read as the score of {positive!r}, but is named after {negative!r}. "
            "Check --positive and --scores."
        )


def _columns_of(labels: list[str], columns: Sequence[str]) -> dict[str, str]:
    """Return each label's column: by name, or else by order if the labels count from 0."""
    if named := _by_name(labels, columns):
        return named
    numbered = {str(at): column for at, column in enumerate(columns)}
    if numbered.keys() >= set(labels):
        return numbered
    lacking = [label for label in labels if not any(folded(label) in folded(c) for c in columns)]
    raise ValueError(
        f"Each label needs one of --scores that is named after it, as p_cat is after cat. There is "
        f"none for {few_quoted(lacking or labels)} among {few_quoted(columns)}."
    )


def _by_name(labels: list[str], columns: Sequence[str]) -> dict[str, str] | None:
    """Find each label's column by the end of its name, after cutting any shared ending."""
    backwards = zip(*(column[::-1] for column in columns), strict=False)
    shared = "".join(x[0] for x in itertools.takewhile(lambda x: len(set(x)) == 1, backwards))
    cuts = range(len(shared.rstrip(string.digits)), -1, -1)  # No cut parts a number.
    ways = [{each: each[: len(each) - cut] for each in columns} for cut in cuts]
    ways.append({each: re.sub(r"(?<=\d)\D.*", "", each) for each in columns})
    return next(filter(None, (_by_ending(labels, stems) for stems in ways)), None)


def _by_ending(labels: list[str], stems: Mapping[str, str]) -> dict[str, str] | None:
    """Match labels to the ends of the columns' `stems`. Leftovers are classes without a row."""
    plain = {column: folded(stem) for column, stem in stems.items()}
    column_of = {}
    for label in labels:
        ending = re.compile(rf"(?<!\d(?=\d)){re.escape(folded(label))}$")  # 11 does not end in 1.
        if not (fitting := [column for column, name in plain.items() if ending.search(name)]):
            return None
        column_of[label] = min(fitting, key=lambda c: (len(stems[c]), not stems[c].endswith(label)))
    start, used = stems[column_of[labels[0]]][: -len(labels[0])], set(column_of.values())
    leftovers = {stems[each].removeprefix(start): each for each in stems if each not in used}
    column_of = leftovers | column_of
    return column_of if len(used) == len(labels) and len(column_of) == len(stems) else None


def warn_of_disagreement(pred: Array, scores: Array) -> None:
    """Warn if the scores cannot be those that the predictions came from."""
    if scores.shape[1] == 1:
        order = np.lexsort([pred, scores[:, 0]])
        # As the cut rises past a row, a predicted 1 starts to disagree and a predicted 0 stops.
        disagreeing = (pred == 0).sum() + (2 * pred[order] - 1).cumsum().min(initial=0)
    else:
        disagreeing = (scores[np.arange(len(pred)), pred] < scores.max(1)).sum()
    if disagreeing > _MOST_DISAGREEING * (len(pred) - np.bincount(pred).max()) + 1:
        warn(
            f"The scores disagree with --pred in {disagreeing / len(pred):.1%} of the rows"
            f"{', even at the best cut' if scores.shape[1] == 1 else ''}. Check that each column "
            "is its own label's score, and not that of the predicted label."
        )

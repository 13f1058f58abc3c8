"""Which values in the files make up which classes."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deepml._readers import masks
from deepml._readers.masks import (
    COLOUR,
    MOST_LABELS,
    Array,
    MaskError,
    MaskFile,
    RunLengths,
    spelled,
)
from deepml._readers.text import few_listed

LabelValues = tuple[int, ...]

_EXAMPLE = '{"labels": {"background": 0, "liver": 1, "vessel": "#ff0000"}}'


class Labels(NamedTuple):
    """A task's classes, which exclude each other, or regions, which may overlap or be just one."""

    names: tuple[str, ...]
    values: tuple[LabelValues, ...]
    regions: bool = False
    outside: LabelValues = (0,)  # What lies in no region.
    void: LabelValues = ()
    others_are_void: bool = False
    has_background: bool = False  # Whether class 0 is one. It has no surface and no lesions.
    averages_background: bool = True
    advice: Mapping[int, str] = {}  # For unknown labels that have a known cause.

    @property
    def known(self) -> set[int]:
        """All label values but the void."""
        return set(self.outside if self.regions else ()).union(*self.values)

    def as_regions(self, names: Sequence[str]) -> "Labels":
        """Return only these classes, as regions. All other labels lie outside them."""
        values = tuple(self.values[self.names.index(name)] for name in names)
        kept = self.void, self.others_are_void
        return Labels(tuple(names), values, True, tuple(self.known), *kept, advice=self.advice)


def labels_from_values(values: Iterable[int]) -> Labels:
    """Make a class of each value, named after it. 0 and one other make a binary task."""
    values = sorted(values)
    if len(others := [value for value in values if value] or [1]) == 1:
        return Labels((str(others[0]),), (tuple(others),), regions=True)
    return _each_a_class(values)


def labels_from_count(classes: int) -> Labels:
    if classes > MOST_LABELS:
        raise ValueError(f"--classes must be at most {MOST_LABELS:,}, got {classes}.")
    return labels_from_values([1]) if classes == 1 else _each_a_class(list(range(classes)))


def _each_a_class(values: list[int]) -> Labels:
    names, each = tuple(map(str, values)), tuple((value,) for value in values)
    return Labels(names, each, has_background=values[0] == 0)


def labels_from_file(path: Path) -> Labels:
    """Read the labels from nnU-Net's dataset.json."""
    try:
        return _parsed(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path} is not valid JSON, at line {error.lineno}, column {error.colno}: {error.msg}. "
            f"It should read like {_EXAMPLE}."
        ) from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    except ValueError as error:
        raise ValueError(f"{path} {error}") from None
    except OSError as error:
        raise ValueError(
            f"{path} cannot be read: {error.strerror}. Give --labels a dataset.json."
        ) from None


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    unique: dict[str, Any] = {}
    for name, value in items:
        if name in unique and unique[name] != value:
            raise ValueError(f"gives {name!r} twice, with different values. Keep one.")
        unique[name] = value
    return unique


def _parsed(content: Any) -> Labels:
    given = content.get("labels") if isinstance(content, dict) else None
    if not isinstance(given, dict):
        raise ValueError(f'has no names under "labels". It should read like {_EXAMPLE}.')
    items = list(given.items())
    are_numbers = all(map(_is_label, given))
    if are_numbers and any(isinstance(name, str) and not _is_label(name) for _, name in items):
        items = [(str(name), key) for key, name in items]  # As the first nnU-Net had it.
    zero_is_background = are_numbers and all(_role(name) != "background" for name, _ in items)

    background: LabelValues = ()
    void: LabelValues = ()
    background_name, classes = "background", []
    for name, value in items:
        if _role(name) == "ignore":
            void += _values(name, value)
        elif _role(name) == "background" or (zero_is_background and _values(name, value) == (0,)):
            background_name, background = name, background + _values(name, value)
        else:
            classes.append((name, _values(name, value)))
    if not 0 < len(classes) < MOST_LABELS:
        raise ValueError(
            f"has {len(classes)} classes besides the background. Give from 1 to {MOST_LABELS - 1}."
        )
    names, values = zip(*classes, strict=True)
    used = [value for each in values for value in each]
    for name, special in (background_name, background), ("ignore", void):
        if shared := set(special) & {*used, *(background if name == "ignore" else ())}:
            raise ValueError(
                f"gives {spelled(min(shared))} to {name!r} and to another name. Keep one."
            )
    if not background and min(used) < COLOUR and 0 not in (*used, *void):
        background = (0,)

    several = any(sum(value < COLOUR for value in each) > 1 for each in values)
    if several or len(set(used)) < len(used) or (len(values) == 1 and not background):
        return Labels(names, values, True, background, void)
    if max(map(min, values)) < COLOUR:  # So that the order in the file makes no difference.
        names, values = zip(*sorted(classes, key=lambda item: min(item[1])), strict=True)
    if background:
        names, values = (background_name, *names), (background, *values)
    if min(*used, *background, COLOUR) == COLOUR:
        # A model gives numbers even where its truth has colours: the places in this list.
        values = tuple((*each, place) for place, each in enumerate(values))
    return Labels(
        names,
        values,
        void=void,
        has_background=bool(background),
        averages_background=not background,
    )


def _role(name: str) -> str:
    return name.strip().lower()


def _is_label(text: str) -> bool:
    return bool(re.fullmatch(r"\s*(-?[0-9]{1,15}|#[0-9a-fA-F]{6})\s*", text))


def _values(name: str, given: Any) -> LabelValues:
    codes = []
    for value in given if isinstance(given, list) and given else [given]:
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
        if not _is_label(text):
            raise ValueError(
                f"gives {name!r} the value {json.dumps(value)}. Give a whole number, a list of "
                'them for a region, or a colour as "#rrggbb".'
            )
        codes.append(COLOUR + int(text[1:], 16) if text.startswith("#") else int(text))
    return tuple(dict.fromkeys(codes))


# A mask's codes -> the classes or regions that a report takes.


# What the foreground of a binary mask is saved as.
WHITES = 1, 255, 65535
_USUAL_VOIDS = 255, 65535, -1, -100

_GIVE_COLOURS = 'Give each class its colour in a file for --labels, as in "road": "#804080".'
_IS_COLOURED = (
    f"is a colour mask, or has 3 layers. {_GIVE_COLOURS} For layers, save one file each, and pass "
    "--class-files."
)


class Decoder:
    """Decodes masks to (channel, ...): one channel of classes, or one of 0 and 1 a region."""

    def __init__(self, labels: Labels, needs_void: bool = False, any_white: bool = False) -> None:
        """Set up the labels. `any_white` takes any one label beside 0 for a binary foreground."""
        self.labels, self._any_white = labels, any_white
        known, classes = labels.known, 2 if labels.regions else len(labels.names)
        self._known = known | set(labels.void)
        self.has_colours = max(self._known) >= COLOUR
        self._white = next((w for w in WHITES if known == {0, w}), None)
        named = zip(labels.names, labels.values, strict=True)
        self.value_of = {name.casefold(): values[0] for name, values in named if len(values) == 1}
        self._class_of = {value: n for n, values in enumerate(labels.values) for value in values}

        # The report keeps the files' own void where it can, and so equals one that is fed by hand.
        self.void = tuple(value for value in labels.void if value < COLOUR)
        clashes = any(
            0 <= value < classes and (labels.regions or self._class_of.get(value) != value)
            for value in self.void
        )
        self._zero_is_nothing = labels.regions or labels.has_background
        needs_void |= bool(labels.void or labels.others_are_void or not self._zero_is_nothing)
        if clashes or (needs_void and not self.void):
            self.void = (max(255, classes),)
        ends = classes - 1, *self.void[:1]
        self._dtype = np.uint8 if min(ends) >= 0 and max(ends) < 256 else np.int64

    def decode(self, mask: MaskFile, is_truth: bool) -> Array:
        _check_count(mask)
        codes = np.ascontiguousarray(mask.codes)
        if self._is_decoded(mask):
            return codes[None]
        runs = RunLengths(codes)
        present = runs.present()
        values = self.labels_of(mask, present, is_truth)
        channels = []
        for row in self._rows(values, is_truth):
            table = np.zeros(present[-1] + 1, self._dtype)
            table[present] = row
            as_it_is = row == present.tolist() and codes.dtype == self._dtype
            channels.append(codes if as_it_is else runs.filled(table.take(runs.heads)))
        return channels[0][None] if len(channels) == 1 else np.stack(channels)

    def empty(self, like: Array) -> Array:
        """Return an empty prediction: background, or the void label if there is no background."""
        return np.full_like(like, 0 if self._zero_is_nothing else self.void[0])

    def are_alike(self, first: int, second: int) -> bool:
        """Tell whether two labels count for the same classes."""
        return all(row[0] == row[1] for row in self._rows([first, second], False))

    def by_name(self, mask: MaskFile) -> dict[int, int]:
        """Map the file's values to labels by their segment names, if all of those are known."""
        names = {value: name.casefold() for value, name in mask.segments.items()}
        are_known = self.value_of.keys() >= set(names.values())
        return {value: self.value_of[name] for value, name in names.items()} if are_known else {}

    def _is_decoded(self, mask: MaskFile) -> bool:
        """Tell whether each code is its own class already, so that decoding can be skipped."""
        if self.has_colours or mask.segments or not mask.numbers or mask.codes.dtype != self._dtype:
            return False
        codes = list(range(int(mask.codes.max()) + 1))
        are_labels = mask.numbers[0][codes].tolist() == codes and self._known.issuperset(codes)
        return are_labels and self._rows(codes, True) == self._rows(codes, False) == [codes]

    def _rows(self, values: list[int], is_truth: bool) -> list[list[int]]:
        labels, void = self.labels, self.void[0] if self.void else 0
        if not labels.regions:
            return [[void if v in labels.void else self._class_of.get(v, void) for v in values]]
        return [
            [(void if is_truth else 0) if v in labels.void else int(v in region) for v in values]
            for region in labels.values
        ]

    def labels_of(self, mask: MaskFile, present: Array, is_truth: bool) -> list[int]:
        """Return each present code's label, by the first interpretation that knows them all."""
        candidates = list(self._candidates(mask, present, is_truth))
        if not candidates:
            raise MaskError(_IS_COLOURED)
        for values in candidates:
            if self._known.issuperset(values):
                return values
        if self.labels.others_are_void:
            return candidates[0]
        raise MaskError(self._unknown(min(candidates, key=lambda v: len(set(v) - self._known))))

    def _candidates(self, mask: MaskFile, present: Array, is_truth: bool) -> Iterator[list[int]]:
        if self.has_colours:
            yield mask.colours[present].tolist()
        by_name = self.by_name(mask)
        for numbers in mask.numbers:
            values = [by_name.get(value, value) for value in numbers[present].tolist()]
            white = max(values)
            is_white = white in WHITES or self._any_white
            # In a task of two labels, a prediction of just 0 and 255 means white, not void.
            is_void = is_truth and white in self.labels.void
            if self._white and is_white and set(values) <= {0, white} and not is_void:
                values = [self._white if value else 0 for value in values]
            yield values

    def _unknown(self, values: list[int]) -> str:
        unknown = sorted(set(values) - self._known)
        listed = few_listed([spelled(value) for value in unknown], 5)
        if self._any_white:
            return f"has the label {listed} beside another, but a class file holds one class."
        if unknown[0] >= COLOUR:
            return (
                f"has the unknown colour {listed}. {_GIVE_COLOURS} Outlines must not be smoothed."
            )
        if self._white and len(unknown) > 2:
            return soft_values_message(unknown)
        fix = "Choose --classes, --labels or a --protocol that has it."
        may_be_void = [max(values)] if self._white and unknown[0] in WHITES else unknown
        if voids := [value for value in _USUAL_VOIDS if value in may_be_void]:
            fix += f" If {voids[0]} marks void, pass --ignore {voids[0]}."
        return f"has the unknown label {listed}. {self.labels.advice.get(unknown[0], fix)}"


class ObjectDecoder(Decoder):
    """Each value but 0, or each colour but black, is an object, and keeps its number."""

    def __init__(self) -> None:
        super().__init__(labels_from_count(1))
        self.has_colours = True  # So the order in a palette makes no difference.

    def decode(self, mask: MaskFile, is_truth: bool) -> Array:
        numbers = mask.numbers[0] if mask.numbers else mask.colours - COLOUR
        if numbers.min() < 0:
            raise MaskError(f"holds {numbers.min()}. Number the objects from 1, and the rest 0.")
        return numbers.astype(np.min_scalar_type(-numbers.max() - 1))[mask.codes][None]


def _check_count(mask: MaskFile) -> None:
    if len(mask.colours) > masks.MOST_LABELS:
        raise masks.too_many_values(len(mask.colours), masks.MOST_LABELS)


def soft_values_message(values: list[int]) -> str:
    return (
        f"holds soft values or unknown labels, such as {values[len(values) // 2]}, but the task is "
        "binary. Apply a threshold before saving, or give the classes with --classes or --labels."
    )


def label_sets(mask: MaskFile) -> list[frozenset[int]]:
    """Return the set of labels in a mask, for each way to interpret its values."""
    _check_count(mask)
    if not mask.numbers:
        raise MaskError(_IS_COLOURED)
    present = RunLengths(mask.codes.ravel("K")).present()
    return [frozenset(numbers[present].tolist()) for numbers in mask.numbers]

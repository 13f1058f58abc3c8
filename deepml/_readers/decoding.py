"""A mask's codes -> the classes or regions that a report takes."""

from collections.abc import Iterator

import numpy as np

from deepml._readers import masks
from deepml._readers.labels import Labels, counted
from deepml._readers.masks import COLOUR, Array, MaskError, MaskFile, RunLengths, spelled

# What the foreground of a binary mask is saved as.
WHITES = 1, 255, 65535
_USUAL_VOIDS = 255, 65535, -1, -100

_GIVE_COLOURS = 'Give each class its colour in a file for --labels, as in "road": "#804080".'
_IS_COLOURED = (
    f"is a colour mask, or has 3 layers. {_GIVE_COLOURS} For layers, save one file each, and pass "
    "--class-files."
)


class Decoder:
    """Its arrays are (channel, ...): one channel of classes, or one of 0 and 1 for each region."""

    def __init__(self, labels: Labels, needs_void: bool = False, any_white: bool = False) -> None:
        """`any_white` takes any one label beside 0 for the foreground of a binary task."""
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
        """The prediction of nothing: background, and a miss where there is none."""
        return np.full_like(like, 0 if self._zero_is_nothing else self.void[0])

    def are_alike(self, first: int, second: int) -> bool:
        """Whether two labels count for the same classes."""
        return all(row[0] == row[1] for row in self._rows([first, second], False))

    def by_name(self, mask: MaskFile) -> dict[int, int]:
        """The label for each of the file's values, if it names them and all the names are known."""
        names = {value: name.casefold() for value, name in mask.segments.items()}
        are_known = self.value_of.keys() >= set(names.values())
        return {value: self.value_of[name] for value, name in names.items()} if are_known else {}

    def _is_decoded(self, mask: MaskFile) -> bool:
        """Whether each code up to the largest is its own class, which is quick to see."""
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
        """The label of each code that is present, by the first reading in which all are known."""
        readings = list(self._readings(mask, present, is_truth))
        if not readings:
            raise MaskError(_IS_COLOURED)
        for values in readings:
            if self._known.issuperset(values):
                return values
        if self.labels.others_are_void:
            return readings[0]
        raise MaskError(self._unknown(min(readings, key=lambda v: len(set(v) - self._known))))

    def _readings(self, mask: MaskFile, present: Array, is_truth: bool) -> Iterator[list[int]]:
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
        listed = masks.few([spelled(value) for value in unknown], 5)
        if self._any_white:
            return f"has the label {listed} beside another, but a class file holds one class."
        if unknown[0] >= COLOUR:
            return (
                f"has the unknown colour {listed}. {_GIVE_COLOURS} Outlines must not be smoothed."
            )
        if self._white and len(unknown) > 2:
            return soft_greys(unknown)
        fix = "Choose --classes, --labels or a --protocol that has it."
        suspects = [max(values)] if self._white and unknown[0] in WHITES else unknown
        if voids := [value for value in _USUAL_VOIDS if value in suspects]:
            fix += f" If {voids[0]} marks void, pass --ignore {voids[0]}."
        return f"has the unknown label {listed}. {self.labels.advice.get(unknown[0], fix)}"


class ObjectDecoder(Decoder):
    """Each value but 0, or each colour but black, is an object, and keeps its number."""

    def __init__(self) -> None:
        super().__init__(counted(1))
        self.has_colours = True  # So the order in a palette makes no difference.

    def decode(self, mask: MaskFile, is_truth: bool) -> Array:
        numbers = mask.numbers[0] if mask.numbers else mask.colours - COLOUR
        if numbers.min() < 0:
            raise MaskError(f"holds {numbers.min()}. Number the objects from 1, and the rest 0.")
        return numbers.astype(np.min_scalar_type(-numbers.max() - 1))[mask.codes][None]


def _check_count(mask: MaskFile) -> None:
    if len(mask.colours) > masks.MOST_LABELS:
        raise masks.too_many_values(len(mask.colours), masks.MOST_LABELS)


def soft_greys(values: list[int]) -> str:
    return (
        f"holds soft values or unknown labels, such as {values[len(values) // 2]}, but the task is "
        "binary. Apply a threshold before saving, or give the classes with --classes or --labels."
    )


def label_sets(mask: MaskFile) -> list[frozenset[int]]:
    """The labels in a mask, under each way to read it."""
    _check_count(mask)
    if not mask.numbers:
        raise MaskError(_IS_COLOURED)
    present = RunLengths(mask.codes.ravel("K")).present()
    return [frozenset(numbers[present].tolist()) for numbers in mask.numbers]

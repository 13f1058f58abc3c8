"""Constructor options that decide how a batch is counted: their checks and their spelling."""

import contextlib
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from deepml._batch.arguments import as_list, one_of, positive_int, refuse_stock_arguments
from deepml._batch.tally import MAX_MATRIX_CLASSES, TOTALS, Form

Task = Literal["binary", "multiclass", "multilabel"]
Threshold = float | Sequence[float] | Tensor
ClassNames = Sequence[str] | Mapping[Any, str] | None
IgnoreIndex = int | Sequence[int] | None

NO_THRESHOLD = (
    "A multiclass task has no threshold, because it takes the argmax. To cut two classes at one, "
    "use num_classes=1 and pass one column: preds[:, 1] of probabilities, or preds[:, 1] - "
    "preds[:, 0] of logits. For independent labels, use is_multiclass=False."
)


class Settings(NamedTuple):
    """The options for counting a batch. `task` and `classes` are None if the shapes decide them."""

    task: Task | None
    classes: int | None
    ignore: tuple[int, ...] = ()
    thresholds: tuple[float, ...] = (0.5,)
    from_logits: bool | None = None
    top_k: int = 1
    dense: bool = False
    per_image: bool = False
    needs_scores: bool = False
    needs_chances: bool = False  # Whether the size of a probability matters, beyond its rank.
    binned: bool = False  # Whether scores are ranked by bins, which assume probabilities or logits.

    @property
    def needs_probabilities(self) -> bool:
        """Whether raw scores, which are neither probabilities nor logits, give a wrong value."""
        return self.needs_chances or self.binned

    @property
    def form(self) -> Form:
        if self.classes is None:
            return TOTALS
        if self.task != "multiclass":
            return Form("binary", self.classes)
        dense = self.dense or self.classes <= MAX_MATRIX_CLASSES
        return Form("matrix" if dense else "margins", self.classes)

    def spelled(self) -> str:
        """Spell the options for a state's name. This is a stored format, which omits defaults."""
        words: list[str] = [self.task or "any"]
        if self.classes not in (None, 1):
            words[0] += str(self.classes)
        if self.top_k != 1:
            words.append(f"top{self.top_k}")
        words += [f"ignore{spell(label)}" for label in self.ignore]
        if len(self.thresholds) > 1:
            listed = ",".join(map(spell, self.thresholds))
            words.append("thresholds" + hashlib.sha256(listed.encode()).hexdigest()[:16])
        elif self.thresholds != (0.5,):
            words.append("threshold" + spell(self.thresholds[0]))
        if self.from_logits is not None:
            words.append("logits" if self.from_logits else "probabilities")
        return "_".join(words)


def spell(number: float) -> str:
    """Spell a number without the dot that `state_dict` would take for a path: -0.5 is m0p5."""
    return repr(number).replace(".", "p").replace("-", "m").replace("+", "")


def digest(*options: Any) -> str:
    """Hash options that are too many to spell in a state's name."""
    return hashlib.sha256(repr(options).encode()).hexdigest()[:16]


def parse_settings(
    num_classes: int | None,
    is_multiclass: bool | None,
    threshold: Threshold = 0.5,
    from_logits: bool | None = None,
    ignore_index: IgnoreIndex = None,
    *,
    infers_classes: bool = False,
    needs_scores: bool = False,
) -> Settings:
    """Check the options. `needs_scores` refuses predicted labels, and keeps `from_logits`."""
    is_multiclass = _switch("is_multiclass", is_multiclass)
    from_logits = _switch("from_logits", from_logits)
    task: Task | None
    if isinstance(num_classes, str) and num_classes in get_args(Task):
        refuse_stock_arguments("This metric", {"task": num_classes})
    if num_classes is None and infers_classes:
        task = None if is_multiclass is None else "multiclass" if is_multiclass else "multilabel"
    elif (num_classes := positive_int("num_classes", num_classes)) > 1:
        task = "multilabel" if is_multiclass is False else "multiclass"
    elif is_multiclass:
        raise ValueError(
            "is_multiclass=True needs num_classes of 2 or more, got 1. "
            "For a single output channel, use is_multiclass=False."
        )
    else:
        task = "binary"

    thresholds = _thresholds(threshold, num_classes if task == "multilabel" else None, from_logits)
    if task == "multiclass":
        if thresholds != (0.5,):
            raise ValueError(NO_THRESHOLD)
        # An argmax does not depend on it, and metrics that count alike should share a state.
        from_logits = from_logits if needs_scores else None
    ignore = _ignored_labels(ignore_index)
    return Settings(task, num_classes, ignore, thresholds, from_logits, needs_scores=needs_scores)


def _switch(name: str, value: bool | None) -> bool | None:
    one_of(name, value, (None, False, True))
    return None if value is None else bool(value)


def _ignored_labels(ignore_index: IgnoreIndex) -> tuple[int, ...]:
    labels = [] if ignore_index is None else as_list(ignore_index)
    if not all(type(label) is int and abs(label) < 2**62 for label in labels):
        raise ValueError(f"ignore_index must be an integer or several, got {ignore_index!r}.")
    return tuple(sorted(set(labels)))


def _thresholds(
    threshold: Threshold, labels: int | None, from_logits: bool | None
) -> tuple[float, ...]:
    values = as_list(threshold)
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
        raise ValueError(f"threshold must be a finite number, got {threshold!r}.")
    if from_logits is not False and not all(0 <= value <= 1 for value in values):
        raise ValueError(
            f"threshold must be a probability in [0, 1], also for logits, got {threshold!r}. For "
            "scores on a scale of their own, add from_logits=False."
        )
    if len(values) not in (1, labels):
        raise ValueError(
            f"Got {len(values)} thresholds. Give one, or one for each label of a multilabel "
            "task (num_classes=<labels>, is_multiclass=False)."
        )
    return tuple(map(float, values if len(set(values)) > 1 else values[:1]))


def parse_class_names(class_names: Any, settings: Settings) -> tuple[str, ...]:
    """Return one name for each class or label. A binary task has a negative and a positive."""
    binary = settings.task == "binary"
    wanted = 2 if binary else settings.classes or 0
    if class_names is None:
        return ("negative", "positive") if binary else tuple(map(str, range(wanted)))
    if isinstance(class_names, Mapping):
        class_names = _in_order(class_names, settings)
    names = tuple(map(str, as_list(class_names)))
    if binary and len(names) == 1:
        names = (f"not {names[0]}", names[0])
    if len(names) != wanted:
        raise ValueError(f"Got {len(names)} class_names for num_classes={settings.classes}.")
    return names


def count_named(class_names: Sequence[Any] | Mapping[Any, Any], ignore_index: IgnoreIndex) -> int:
    """Count the classes that the names stand for. A mapping may name the void too."""
    if not isinstance(class_names, Mapping):
        return len(class_names)
    labels = {int(key) for key in map(str, class_names) if key.isdecimal()}
    return 1 + max(labels - set(_ignored_labels(ignore_index)), default=0)


def _in_order(id2label: Mapping[Any, Any], settings: Settings) -> list[Any]:
    """List a mapping's names by label, without the void. Keys may be strings, as from JSON."""
    by_label = {str(label): name for label, name in id2label.items()}
    for void in settings.ignore:
        if not 0 <= void < max(2, settings.classes or 0):
            by_label.pop(str(void), None)
    labels = list(map(str, range(len(by_label))))
    if settings.task == "binary" and list(by_label) == ["1"]:
        return [by_label["1"]]
    if lacking := [label for label in labels if label not in by_label]:
        raise ValueError(
            f"class_names must map each label from 0 to its name, as id2label does, but lacks "
            f"{lacking[0]} and has {min(by_label.keys() - set(labels))!r}. If the labels have "
            "gaps, as COCO's do, give a list with some name in each gap."
        )
    return [by_label[label] for label in labels]


def parse_missing(ignore_index: float | Sequence[float] | None) -> list[float]:
    """Return the target values that a regression leaves out, in a canonical order."""
    missing = [] if ignore_index is None else as_list(ignore_index)
    if not all(type(value) in (int, float) for value in missing):
        raise ValueError(f"ignore_index must be a number or several, got {ignore_index!r}.")
    return [float(text) for text in sorted({repr(value + 0.0) for value in missing})]


def spelled_missing(values: Sequence[float]) -> str:
    return "".join(f"_ignore{spell(value)}" for value in values)


_MOST_NAMES_SHOWN = 20


def as_names(labels: Any) -> NDArray[Any] | None:
    """Return the labels as an array if they hold strings, and otherwise None."""
    if not (isinstance(labels, Tensor) or np.ma.is_masked(labels)):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # `as_tensor` tells why.
            array = np.asarray(labels)
            if array.dtype.kind in "OTU" and any(isinstance(item, str) for item in array.flat):
                return array
    return None


def numbered(labels: Any, side: str, class_names: Sequence[str], voids: Sequence[int]) -> Any:
    """Replace class names by their numbers. Labels that hold no strings are returned as given."""
    if (names := as_names(labels)) is None:
        return labels
    numbers = {str(void): void for void in voids} | {n: at for at, n in enumerate(class_names)}
    given = list(map(str, names.flat))
    for name in dict.fromkeys(given):
        if name not in numbers:
            known = ", ".join(map(repr, class_names[:_MOST_NAMES_SHOWN]))
            more = ", ..." if len(class_names) > _MOST_NAMES_SHOWN else ""
            raise ValueError(
                f"{side} holds the label {name!r}, but the class_names are {known}{more}. Give "
                "the report the name of every class, spelled as in the labels."
            )
        if class_names.count(name) > 1:
            raise ValueError(f"Several classes are named {name!r}. Give {side} as numbers.")
    return np.array([numbers[name] for name in given]).reshape(names.shape)

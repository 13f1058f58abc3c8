"""What a score means, in the words of a paper's methods."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from deepml._batch.options import Settings
from deepml._engine.averaging import Averaging

# A report replaces {sample} with its own word, such as "image".
POOLED = ", from counts pooled over the {sample}s"
BY_CASE = ", scored in each {sample} and averaged over the {sample}s"
IN_SPACING = "lengths are in the unit of the given voxel spacing, and otherwise in voxels"
PRECISION = "precision, TP / (TP + FP)"
RECALL = "recall (sensitivity), TP / (TP + FN)"
EQUAL = "the classes' scores are averaged with equal weight"
_AVERAGES = {
    "macro": EQUAL,
    "micro": "the classes are pooled",
    "weighted": "each class weighs as much as its targets",
}


class Wording(NamedTuple):
    """A score's description, split into clauses so that shared ones are said only once."""

    meaning: str  # It follows "{key} is".
    rules: tuple[str, ...] = ()
    of_the_mean: tuple[str, ...] = ()  # Rules that apply to the mean over classes alone.

    def plus(self, *rules: str, meaning: str = "") -> "Wording":
        return Wording(self.meaning + meaning, (*self.rules, *rules), self.of_the_mean)


def of(meaning: str, settings: Settings | None, rules: Averaging | None = None) -> Wording:
    """Describe a score with the conventions that its threshold, void and average imply."""
    if settings is None:
        return Wording(meaning)
    cut, of_the_mean = [], []
    # Where the shapes decide the task, only a threshold that was given is sure to be used.
    may_cut = settings.task != "multiclass" and (settings.task or settings.thresholds != (0.5,))
    if may_cut and not settings.needs_scores:
        cuts = ", ".join(f"{cut:g}" for cut in settings.thresholds)
        cut = [f"{what_is_cut(settings)} counts as positive above {cuts}"]
    if rules is not None and settings.classes != 1:
        of_the_mean = [_AVERAGES[rules.average or "macro"], *background(rules)]
        if settings.per_image and rules.multiclass and 0 not in rules.left_out:
            of_the_mean.append("class 0 is averaged too")
    return Wording(meaning, (*cut, *void(settings.ignore)), tuple(of_the_mean))


# A report's printed note and its paragraph for a paper both take these clauses.


def void(values: Sequence[float]) -> list[str]:
    named = ", ".join(str(value).removesuffix(".0") for value in values)
    return [f"targets of {named} are ignored"] if values else []


def background(rules: Averaging) -> list[str]:
    return ["class 0 is not averaged"] if rules.skips_background else []


def absent_class(settings: Settings, rules: Averaging) -> list[str]:
    if settings.classes == 1 or rules.average == "micro":
        return []
    of_the_mean = " of the mean" if math.isnan(rules.absent) else ""
    return [f"a class in neither targets nor predictions {fate(rules.absent)}{of_the_mean}"]


def sentences(clauses: Sequence[str]) -> list[str]:
    return [f"{clause[0].upper()}{clause[1:]}." for clause in clauses]


def what_is_cut(settings: Settings) -> str:
    return "a score" if settings.from_logits is False else "a probability"


def fate(score: float) -> str:
    return "is left out" if math.isnan(score) else f"scores {score:g}"


def absent_case(rules: Averaging) -> str:
    return f"a class in neither mask of one {{sample}} {fate(rules.absent)} there"


def of_counts(
    meaning: str, settings: Settings, rules: Averaging, by_case: bool = False, divides: bool = False
) -> Wording:
    """Describe a formula on counts. `divides` says that it can be 0/0 for a present class."""
    text = of(meaning + (BY_CASE if by_case else POOLED), settings, rules)
    text = text.plus(*([absent_case(rules)] if by_case else absent_class(settings, rules)))
    return text.plus(f"a ratio of 0/0 {fate(rules.zero_division)}") if divides else text


def meaning_of(metric: Any) -> str:
    """Say what a metric is. A user's subclass may have another formula than its base."""
    description = vars(type(metric)).get("_description")
    own = f"the authors' own metric {type(metric).__name__}"
    return description.format(metric) if description else own


def by_default(metric: Any) -> Wording:
    attributes = vars(metric)
    return of(meaning_of(metric), attributes.get("_settings"), attributes.get("_averaging"))


def words_of(metric: Any) -> Wording:
    """Return a metric's meaning, conventions and unit, for `methods_text`."""
    return metric._in_words() if hasattr(metric, "_in_words") else by_default(metric)

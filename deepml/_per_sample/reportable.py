"""The base of the metrics that can go into a report."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from deepml._engine.flagged import FlaggedMetric
from deepml._engine.stock import SYNC_OPTIONS
from deepml._per_sample import wording
from deepml._per_sample.base import Frame, Scoring
from deepml._per_sample.wording import Wording

M = TypeVar("M", bound="Reportable")

# These say where a state lives and how it syncs. A report has its own.
_NOT_OF_THE_SCORE = *SYNC_OPTIONS, "sample_weights"


class Arguments(NamedTuple):
    """A constructor's, as values that JSON can hold."""

    positional: list[Any]
    named: dict[str, Any]


class Reportable(FlaggedMetric):
    """It remembers its arguments, so that a saved report can make it again."""

    _called = ""  # What it is, in a paper. "{0.name}" stands for an attribute.
    # Unknown for a metric from an old pickle.
    _arguments: tuple[list[Any], dict[str, Any]] | None = None

    def __new__(cls: type[M], *args: Any, **kwargs: Any) -> M:
        metric = super().__new__(cls)
        named = {name: value for name, value in kwargs.items() if name not in _NOT_OF_THE_SCORE}
        if args or named:  # Unpickling gives none.
            try:
                vars(metric)["_arguments"] = _plain(args), {k: _plain(v) for k, v in named.items()}
            except TypeError:
                vars(metric)["_arguments"] = None
        return metric

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        vars(self).setdefault("_arguments", ([], {}))

    @abstractmethod
    def _scoring(self, frame: Frame) -> Scoring:
        """Raises ValueError, with a sentence about "it", if the report is no place for it."""

    def _in_words(self) -> Wording:
        """Its meaning, conventions and unit, for `methods_text`."""
        own = vars(self)
        return wording.of(self._meaning(), own.get("_settings"), own.get("_averaging"))

    def _meaning(self) -> str:
        """A user's subclass may have another formula."""
        called = vars(type(self)).get("_called")
        return called.format(self) if called else f"the authors' own metric {type(self).__name__}"


def words_of(metric: Reportable) -> Wording:
    return metric._in_words()


def scoring_of(metric: Reportable, frame: Frame) -> Scoring:
    return metric._scoring(frame)


def arguments_of(metric: Reportable) -> Arguments | None:
    return None if metric._arguments is None else Arguments(*metric._arguments)


def task_of(metric: Reportable) -> str | None:
    return metric._settings.task


def scores_alike(first: Reportable, second: Reportable) -> bool:
    return first._scores_like(second)


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Collection) and not isinstance(value, Mapping | str):
        return [_plain(item) for item in value]
    raise TypeError(value)

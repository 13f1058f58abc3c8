"""Which values in the files make up which classes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from deepml._readers.masks import COLOUR, MOST_LABELS, spelled

LabelValues = tuple[int, ...]

_EXAMPLE = '{"labels": {"background": 0, "liver": 1, "vessel": "#ff0000"}}'


class Labels(NamedTuple):
    """Classes exclude each other, and regions may overlap. A binary task is one region."""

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
        """All but the void."""
        return set(self.outside if self.regions else ()).union(*self.values)

    def as_regions(self, names: Sequence[str]) -> "Labels":
        """These classes alone. All other labels lie outside them."""
        values = tuple(self.values[self.names.index(name)] for name in names)
        kept = self.void, self.others_are_void
        return Labels(tuple(names), values, True, tuple(self.known), *kept, advice=self.advice)


def numbered(values: Iterable[int]) -> Labels:
    """Each value is a class, named after it. 0 and one other make a binary task."""
    values = sorted(values)
    if len(others := [value for value in values if value] or [1]) == 1:
        return Labels((str(others[0]),), (tuple(others),), regions=True)
    return _each_a_class(values)


def counted(classes: int) -> Labels:
    if classes > MOST_LABELS:
        raise ValueError(f"--classes must be at most {MOST_LABELS:,}, got {classes}.")
    return numbered([1]) if classes == 1 else _each_a_class(list(range(classes)))


def _each_a_class(values: list[int]) -> Labels:
    names, each = tuple(map(str, values)), tuple((value,) for value in values)
    return Labels(names, each, has_background=values[0] == 0)


def from_file(path: Path) -> Labels:
    """nnU-Net's dataset.json."""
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
    found: dict[str, Any] = {}
    for name, value in items:
        if name in found and found[name] != value:
            raise ValueError(f"gives {name!r} twice, with different values. Keep one.")
        found[name] = value
    return found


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
    found = []
    for value in given if isinstance(given, list) and given else [given]:
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
        if not _is_label(text):
            raise ValueError(
                f"gives {name!r} the value {json.dumps(value)}. Give a whole number, a list of "
                'them for a region, or a colour as "#rrggbb".'
            )
        found.append(COLOUR + int(text[1:], 16) if text.startswith("#") else int(text))
    return tuple(dict.fromkeys(found))

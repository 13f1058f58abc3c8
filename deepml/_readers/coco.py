"""COCO's annotations, and a detector's results for them -> one record an image on each side."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deepml._readers.masks import Array, few_quoted
from deepml._readers.text import opened

Record = dict[str, Array]


class Coco(NamedTuple):
    classes: list[str]  # By rising id. A record's labels are places in this list.
    images: dict[int | str, dict[str, Any]]  # By id.
    preds: list[Record]
    target: list[Record]


def read(results: Path, annotations: Path) -> Coco:
    found, truth = _loaded(results), _loaded(annotations)
    if not isinstance(truth, dict):
        raise ValueError(f"{annotations} is no file of annotations. Name the results first.")
    images, categories = (_by_id(annotations, truth, part) for part in ("images", "categories"))
    categories = dict(
        sorted(categories.items(), key=lambda item: (isinstance(item[0], str), item[0]))
    )
    known = {"image_id": images, "category_id": categories}
    detections = found if isinstance(found, list) else _part(results, found, "annotations")
    objects = _part(annotations, truth, "annotations")
    return Coco(
        [str(each.get("name") or name).strip() for name, each in categories.items()],
        images,
        _records(_Entries(results, detections), known, is_truth=False),
        _records(_Entries(annotations, objects), known, is_truth=True),
    )


def _loaded(path: Path) -> Any:
    with opened(path, "JSON") as file:
        try:
            return json.load(file)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise ValueError(f"{path} is not valid JSON, at {place}: {error.msg}.") from None
        except RecursionError:
            raise ValueError(f"{path} is nested too deeply to be one of COCO's files.") from None


def _part(path: Path, content: Any, name: str) -> list[Any]:
    if not (isinstance(content, dict) and isinstance(content.get(name), list)):
        raise ValueError(f'{path} has no list of "{name}", as COCO\'s files do.')
    return content[name]


def _by_id(path: Path, truth: dict[str, Any], name: str) -> dict[int | str, dict[str, Any]]:
    entries, found = _Entries(path, _part(path, truth, name), f"{name}, "), {}
    for at, key in enumerate(entries.ids("id")):
        if key in found:
            raise entries.error(at, f"repeats the id {key!r}. Give each an id of its own")
        found[key] = entries.items[at]
    if not found:
        raise ValueError(f"{path} has no {name}.")
    return found


class _Entries(NamedTuple):
    path: Path
    items: list[Any]
    part: str = ""

    def error(self, at: int, fault: str) -> ValueError:
        return ValueError(f"{self.path}, {self.part}entry {at + 1} {fault}.")

    def column(self, key: str) -> list[Any]:
        try:
            return [each[key] for each in self.items]
        except (KeyError, TypeError):
            at = next(
                at for at, e in enumerate(self.items) if not isinstance(e, dict) or key not in e
            )
            advice = ". Only boxes are scored from the shell" if key == "bbox" else ""
            raise self.error(at, f'has no "{key}"{advice}') from None

    def ids(self, key: str) -> list[int | str]:
        """7, 7.0 and "7" are one id."""
        given = self.column(key)
        if set(map(type, given)) <= {int}:
            return given
        texts = [str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in given]
        return [int(t) if t.isdecimal() and t == str(int(t)) else t for t in texts]

    def places(self, key: str, known: Mapping[int | str, Any]) -> Array:
        place, ids = {name: at for at, name in enumerate(known)}, self.ids(key)
        places = np.array([place.get(name, -1) for name in ids], np.int64)
        if (places < 0).any():
            at, theirs = int(places.argmin()), few_quoted(known, 14)
            raise self.error(
                at, f'has the "{key}" {ids[at]!r}, but the annotations have {theirs}. Use their ids'
            )
        return places

    def numbers(self, key: str, given: list[Any], shape: tuple[int, ...] = ()) -> Array:
        if (found := _finite(given, (len(given), *shape))) is None:
            at = next(at for at, each in enumerate(given) if _finite(each, shape) is None)
            wanted = "[x, y, width, height]" if shape else "a finite number"
            raise self.error(at, f'has the "{key}" {json.dumps(given[at])[:80]}. Give {wanted}')
        return found


def _finite(given: Any, shape: tuple[int, ...]) -> Array | None:
    try:
        found = np.array(given, np.float64) if all(shape) else np.empty(shape)
    except (TypeError, ValueError, OverflowError):
        return None
    return found if found.shape == shape and np.isfinite(found).all() else None


def _records(entries: _Entries, known: Mapping[str, Any], is_truth: bool) -> list[Record]:
    image, labels = (entries.places(key, ids) for key, ids in known.items())
    boxes = entries.numbers("bbox", entries.column("bbox"), (4,))
    if (negative := np.flatnonzero((boxes[:, 2:] < 0).any(1))).size:
        raise entries.error(negative[0], 'has a negative side. A "bbox" is [x, y, width, height]')
    columns = {"boxes": boxes, "labels": labels}
    if is_truth:
        usual = {"area": boxes[:, 2] * boxes[:, 3], "iscrowd": np.zeros(len(boxes))}
        for key, otherwise in usual.items():
            stated = zip((each.get(key) for each in entries.items), otherwise, strict=True)
            columns[key] = entries.numbers(key, [b if a is None else a for a, b in stated])
    else:
        columns["scores"] = entries.numbers("score", entries.column("score"))
    order = image.argsort(kind="stable")  # Equal scores keep their order in an image.
    ends = np.bincount(image, minlength=len(known["image_id"])).cumsum()[:-1]
    parts = (np.split(column[order], ends) for column in columns.values())
    return [dict(zip(columns, each, strict=True)) for each in zip(*parts, strict=True)]

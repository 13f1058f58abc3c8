"""Reads COCO's annotations and a detector's results into one record an image on each side."""

import collections
import json
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from deepml._readers.masks import Array
from deepml._readers.sheets import folded
from deepml._readers.text import few_quoted, opened

Record = dict[str, Array]
Id = int | str
ById = Mapping[Id, dict[str, Any]]

ONLY_COCO = (
    "Boxes are read from COCO's JSON alone, so convert VOC's XML, YOLO's text files or Label "
    "Studio's own JSON to that"
)


class Coco(NamedTuple):
    classes: list[str]  # By rising id. A record's labels are places in this list.
    images: dict[Id, dict[str, Any]]  # An id that is text stays so, as it decides ties.
    preds: list[Record]
    target: list[Record]
    has_id_0: bool  # Whether an annotation has the id 0.


def read(results: Path, annotations: Path, box_format: str) -> Coco:
    """Read both files. The results' boxes stay in their own format."""
    preds, truth = _loaded(results), _loaded(annotations)
    if not isinstance(truth, dict):
        raise ValueError(
            f"{annotations} is no file of annotations. Name the results first. {ONLY_COCO}."
        )
    images, categories = (_by_id(annotations, truth, part) for part in ("images", "categories"))
    categories = dict(
        sorted(categories.items(), key=lambda item: (isinstance(item[0], str), item[0]))
    )
    objects = _Entries(annotations, _part(annotations, truth, "annotations"))
    true = objects.places("image_id", images), objects.places("category_id", categories)
    preds = {"annotations": preds} if isinstance(preds, list) else preds
    detections = _Entries(results, _part(results, preds, "annotations"))
    own_images, own_categories = (
        _by_id(results, preds, part) if preds.get(part) else {} for part in ("images", "categories")
    )
    predicted = (
        _images_of(detections, own_images, images),
        _categories_of(detections, own_categories, categories),
    )
    return Coco(
        [str(each.get("name") or name).strip() for name, each in categories.items()],
        {each["id"] if type(each["id"]) is str else name: each for name, each in images.items()},
        _records(detections, *predicted, len(images), box_format),
        _records(objects, *true, len(images), None),
        any(each.get("id") == 0 for each in objects.items),
    )


def stem_of(image: Mapping[str, Any]) -> Id:
    """Return the id that Ultralytics gives an image: its file's stem, as a number if it is one."""
    stem = PureWindowsPath(str(image.get("file_name", ""))).stem  # It knows both slashes.
    return int(stem) if stem.isdecimal() else stem


def _loaded(path: Path) -> Any:
    if path.is_dir():
        raise ValueError(f"{path} is a folder. {ONLY_COCO}.")
    with opened(path, "JSON") as file:
        try:
            return json.load(file)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            advice = "" if path.suffix.lower() == ".json" else f" {ONLY_COCO}."
            raise ValueError(
                f"{path} is not valid JSON, at {place}: {error.msg}.{advice}"
            ) from None
        except RecursionError:
            raise ValueError(f"{path} is nested too deeply to be one of COCO's files.") from None


def _part(path: Path, content: Any, name: str) -> list[Any]:
    if not (isinstance(content, dict) and isinstance(content.get(name), list)):
        raise ValueError(f'{path} has no list of "{name}", as COCO\'s files do. {ONLY_COCO}.')
    return content[name]


def _by_id(path: Path, truth: dict[str, Any], name: str) -> ById:
    entries, by_id = _Entries(path, _part(path, truth, name), f"{name}, "), {}
    for at, key in enumerate(entries.ids("id")):
        if key in by_id:
            raise entries.error(at, f"repeats the id {key!r}. Give each an id of its own")
        by_id[key] = entries.items[at]
    if not by_id:
        raise ValueError(f"{path} has no {name}.")
    return by_id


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
            advice = {
                "bbox": ". Only boxes are scored from the shell",
                "image_id": f". {ONLY_COCO}",
            }
            raise self.error(at, f'has no "{key}"{advice.get(key, "")}') from None

    def ids(self, key: str) -> list[Id]:
        """Return a column of ids, normalised so that 7, 7.0 and "7" are equal."""
        given = self.column(key)
        if set(map(type, given)) <= {int}:
            return given
        texts = [str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in given]
        return [int(t) if t.isdecimal() and t == str(int(t)) else t for t in texts]

    def places(self, key: str, known: ById, renamed: Mapping[Id, Id] = {}) -> Array:
        """Return the place of each entry's id among the known, after any `renamed` is replaced."""
        place, ids = {name: at for at, name in enumerate(known)}, self.ids(key)
        place |= {name: place[other] for name, other in renamed.items()}
        places = np.array([place.get(name, -1) for name in ids], np.int64)
        if (places < 0).any():
            at, theirs = int(places.argmin()), few_quoted(known, 14)
            raise self.error(
                at, f'has the "{key}" {ids[at]!r}, but the annotations have {theirs}. Use their ids'
            )
        return places

    def numbers(self, key: str, given: list[Any], shape: tuple[int, ...] = ()) -> Array:
        if (array := _finite(given, (len(given), *shape))) is None:
            at = next(at for at, each in enumerate(given) if _finite(each, shape) is None)
            wanted = "[x, y, width, height]" if shape else "a finite number"
            raise self.error(at, f'has the "{key}" {json.dumps(given[at])[:80]}. Give {wanted}')
        return array


def _finite(given: Any, shape: tuple[int, ...]) -> Array | None:
    try:
        array = np.array(given, np.float64) if all(shape) else np.empty(shape)
    except (TypeError, ValueError, OverflowError):
        return None
    return array if array.shape == shape and np.isfinite(array).all() else None


def _images_of(detections: _Entries, listed: ById, images: ById) -> Array:
    """Find each detection's image by the file that the results name, by its id, or by its stem."""
    used = dict(zip(detections.ids("image_id"), detections.items, strict=True))
    named = {key: listed.get(key, each) for key, each in used.items()}
    if (used.keys() - images.keys()) & set(map(stem_of, images.values())):
        named = {key: {"file_name": f"{key}.jpg"} | each for key, each in named.items()}
    renamed = _matched(detections.path, named, images, "file_name", stem_of)
    return detections.places("image_id", images, renamed)


def _categories_of(detections: _Entries, listed: ById, categories: ById) -> Array:
    """Find each detection's category by the name that the results list, or else by its id."""
    named = {key: listed.get(key, {}) for key in detections.ids("category_id")}
    renamed = _matched(detections.path, named, categories, "name", lambda x: folded(str(x["name"])))
    return detections.places("category_id", categories, renamed)


def _matched(
    path: Path, own: ById, known: ById, field: str, plain: Callable[[Any], Id]
) -> dict[Id, Id]:
    """Return the known id for each of the results' own, if both sides have names in `field`."""
    by_name, matches = collections.defaultdict(list), {}
    for key, each in known.items():
        if each.get(field):
            by_name[plain(each)].append(key)
    for key, each in own.items():
        if by_name and each.get(field):
            alike = by_name[plain(each)]
            alike = [other for other in alike if known[other][field] == each[field]] or alike
            if len(alike) != 1 and key not in alike:
                raise ValueError(
                    f"{path} has detections for {plain(each)!r}, but the annotations have that "
                    f'"{field}" {len(alike)} times. Name both alike, or give a plain list of '
                    "results with the annotations' ids."
                )
            matches[key] = key if key in alike else alike[0]
    return matches


def _records(
    entries: _Entries, image: Array, labels: Array, images: int, box_format: str | None
) -> list[Record]:
    """Return one record an image. Annotations have no `box_format`."""
    boxes = entries.numbers("bbox", entries.column("bbox"), (4,))
    least = boxes[:, :2] if box_format == "xyxy" else 0
    if (negative := np.flatnonzero((boxes[:, 2:] < least).any(1))).size:
        fix = "Check --box-format" if box_format else 'A "bbox" is [x, y, width, height]'
        raise entries.error(negative[0], f"has a negative side. {fix}")
    columns = {"boxes": boxes, "labels": labels}
    if box_format is None:
        usual = {"area": boxes[:, 2] * boxes[:, 3], "iscrowd": np.zeros(len(boxes))}
        for key, otherwise in usual.items():
            stated = zip((each.get(key) for each in entries.items), otherwise, strict=True)
            columns[key] = entries.numbers(key, [b if a is None else a for a, b in stated])
    else:
        columns["scores"] = entries.numbers("score", entries.column("score"))
    order = image.argsort(kind="stable")  # Equal scores keep their order in an image.
    ends = np.bincount(image, minlength=images).cumsum()[:-1]
    parts = (np.split(column[order], ends) for column in columns.values())
    return [dict(zip(columns, each, strict=True)) for each in zip(*parts, strict=True)]

"""Saved reports of any kind, with the settings that `score` keeps beside their arrays."""

import collections
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from deepml import reports
from deepml._readers import sheets
from deepml._readers.text import few_quoted
from deepml.reports.comparing.runs import Run
from deepml.reports.folders.scoring import MEASURED
from deepml.reports.rendering.formats import counted
from deepml.reports.report import Report
from deepml.reports.store import files

Models = dict[str, list[Report]]

MOST_SUBGROUPS = 200
_SETTINGS = "settings.json"
_MOST_BYTES = 2**24
# Each kind's class, and the key that is taken if none is named.
_KINDS: dict[str, tuple[type[Report], str | None]] = {
    "segmentation": (reports.SegmentationReport, "iou"),
    "classification": (reports.ClassificationReport, "f1"),
    "regression": (reports.RegressionReport, "mae"),
    "detection": (reports.DetectionReport, "map"),
    "metric": (reports.MetricReport, None),
}


class SavedRun(NamedTuple):
    report: Report
    main_key: str
    settings: dict[str, str]


def write(path: Path, report: Report, settings: Mapping[str, str]) -> None:
    report.save(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(zipfile.ZipInfo(_SETTINGS), json.dumps(settings))


def models(*places: str) -> list[list[SavedRun]]:
    """Load each model's seeds: files or folders, joined by + unless that is part of a name."""
    parts = ([given] if Path(given).exists() else given.split("+") for given in places)
    by_model = [[_read(Path(part).expanduser()) for part in each] for each in parts]
    every = [run for seeds in by_model for run in seeds]
    if not _may_have_stray_labels(every):
        return by_model
    alike = iter(_with_shared_classes([run.report for run in every]))
    return [[run._replace(report=next(alike)) for run in seeds] for seeds in by_model]


def usual_key(runs: Sequence[SavedRun]) -> str:
    """Return the default key. Scores without a threshold are compared by their AUROC."""
    settings = [run.settings for run in runs]
    is_uncut = any(each.keys().isdisjoint(("predictions", "threshold")) for each in settings)
    return "auroc" if is_uncut and all("scores" in each for each in settings) else runs[0].main_key


def check_units(runs: Sequence[SavedRun], keys: Sequence[str]) -> None:
    """Raise if a key depends on a unit in which the runs differ."""
    for key in filter(MEASURED.__contains__, keys):
        setting = "volumes" if key == "volume_error" else "unit"
        if len(units := {run.settings[setting] for run in runs if setting in run.settings}) > 1:
            raise ValueError(
                f"The reports measure {key} in {' and in '.join(sorted(units))}. Score all with "
                "one --spacing."
            )


def shared_settings(runs: Sequence[SavedRun]) -> dict[str, str]:
    """Return the settings in which the runs agree."""
    stated = [run.settings for run in runs]
    return {k: said for k, said in stated[0].items() if all(each.get(k) == said for each in stated)}


def by_subgroup(models: Models, path: Path, by: str) -> dict[str, Models]:
    """Return, for each value of the column, the models on its samples."""
    sheet = sheets.read(path, [0, 1, by])
    # R and pandas put unnamed row numbers first, unless those are all that can be the ids.
    is_numbered = sheet.header[0] in ("", "Unnamed: 0") and "".join(sheet.texts[0]).isdecimal()
    column = int(is_numbered and sheets.folded(sheet.header[1]) != sheets.folded(by))
    value_of = dict(zip(sheet.ids(column), sheet.texts[by], strict=True))
    subgroups: dict[str, Models] = collections.defaultdict(dict)
    for name, reports_of_seeds in models.items():
        members = collections.defaultdict(list)
        for each in Run.of(reports_of_seeds[0]).snapshot.names.ids:
            # cases.csv has an apostrophe before an id that looks like a formula.
            members[value_of.get(str(each), value_of.get(f"'{each}", ""))].append(each)
        if lacking := members.get(""):
            fix = f"Its first named column must hold the ids, and has {few_quoted(value_of, 3)}"
            if (first := str(lacking[0])) in value_of:
                row = sheet.rows[list(value_of).index(first)]
                fix = f"Fill in the empty cells, as in row {row}, with 'unknown' if need be"
            raise ValueError(
                f"{path} has no {by!r} for {counted(len(lacking), 'id')} of {name}: "
                f"{few_quoted(lacking)}. {fix}."
            )
        if len(members) > MOST_SUBGROUPS:
            raise ValueError(
                f"{by!r} has {len(members):,} values, and the limit is {MOST_SUBGROUPS}. Sort "
                "them into fewer, in a column of its own."
            )
        for value, ids in members.items():
            subgroups[value][name] = [report.subset(ids) for report in reports_of_seeds]
    sheets.warn_of_spellings(subgroups, "subgroups")
    return {value: subgroups[value] for value in sheets.in_order(subgroups)}


def _may_have_stray_labels(runs: Sequence[SavedRun]) -> bool:
    """Tell whether all runs are CSV files of labels, and one has no scores to name the classes."""
    return any("scores" not in run.settings for run in runs) and all(
        isinstance(report, reports.ClassificationReport) and "truth" in settings
        for report, _, settings in runs
    )


def _read(path: Path) -> SavedRun:
    path = path / "report.npz" if path.is_dir() else path
    if not path.exists():
        raise ValueError(f"{path} is not there. `deepml score` writes a report with --out.")
    if path.suffix != ".npz" and not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path} is not a deepml report. Give what `deepml score --out DIR` writes: DIR, or "
            "its report.npz."
        )
    kind, key = _KINDS.get(files.kind_of(path), _KINDS["segmentation"])
    report = kind.load(path)
    settings = {}
    with files.blaming(path), zipfile.ZipFile(path) as archive:
        if _SETTINGS in archive.namelist():
            settings = dict(json.loads(archive.open(_SETTINGS).read(_MOST_BYTES)))
    return SavedRun(report, key or next(iter(report.compute())), settings)


def _with_shared_classes(given: list[Any]) -> list[Any]:
    """Give all reports the labels that only some predict, unless their true labels differ too."""
    names = sheets.in_order({name for report in given for name in report.class_names})
    if all(list(report.class_names) == names for report in given):
        return given
    runs = list(map(Run.of, given))
    if not all(run.options["is_multiclass"] for run in runs):
        return given
    true = {tuple(run.snapshot.classes[at] for at in run.targets.unique().tolist()) for run in runs}
    if len(true) > 1:
        return given
    return [
        run.report if list(run.snapshot.classes) == names else _widened(run, names) for run in runs
    ]


def _widened(run: Run, names: list[str]) -> Report:
    """Score the labels again with more classes. Those are absent, so no score changes."""
    snapshot, number = run.snapshot, {name: at for at, name in enumerate(names)}
    samples: Any = snapshot.scores["accuracy"].samples
    renumbered = torch.tensor([number[name] for name in snapshot.classes])
    preds, target = (renumbered[side[:, 0].long()] for side in (samples.predicted, samples.target))
    widened = reports.ClassificationReport(len(names), class_names=names)
    widened.update(preds, target, snapshot.names.ids, snapshot.names.groups)
    return widened

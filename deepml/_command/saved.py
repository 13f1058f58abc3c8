"""Saved reports of any kind, with the settings that `score` keeps beside their arrays."""

import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from deepml import reports
from deepml._warnings import warn
from deepml.reports import storage
from deepml.reports.report import Report

_SETTINGS = "settings.json"
_MOST_BYTES = 2**24
# Each kind's class, and the key that is taken if none is named.
_KINDS = {
    "segmentation": ("SegmentationReport", "iou"),
    "classification": ("ClassificationReport", "f1"),
    "regression": ("RegressionReport", "mae"),
    "detection": ("DetectionReport", "map"),
    "metric": ("MetricReport", None),
}


class Run(NamedTuple):
    report: Report
    usual_key: str
    settings: dict[str, str]


def write(path: Path, report: Report, settings: Mapping[str, str]) -> None:
    report.save(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(zipfile.ZipInfo(_SETTINGS), json.dumps(settings))


def seeds(given: str) -> list[Run]:
    """Of one model: files or folders, joined by + unless that is part of a name."""
    parts = [given] if Path(given).exists() else given.split("+")
    return [_read(Path(part).expanduser()) for part in parts]


def shared_settings(runs: Sequence[Run]) -> dict[str, str]:
    """Those in which the runs agree. The reports check their other options themselves."""
    stated = [run.settings for run in runs]
    if len(units := {each["unit"] for each in stated if "unit" in each}) > 1:
        warn(f"The reports measure in {' and in '.join(sorted(units))}. Give all one --spacing.")
    return {k: said for k, said in stated[0].items() if all(each.get(k) == said for each in stated)}


def _read(path: Path) -> Run:
    path = path / "report.npz" if path.is_dir() else path
    if not path.exists():
        raise ValueError(f"{path} is not there. `deepml score` writes a report with --out.")
    name, key = _KINDS.get(storage.kind_of(path), _KINDS["segmentation"])
    report = getattr(reports, name).load(path)
    settings = {}
    with storage.blaming(path), zipfile.ZipFile(path) as archive:
        if _SETTINGS in archive.namelist():
            settings = dict(json.loads(archive.open(_SETTINGS).read(_MOST_BYTES)))
    return Run(report, key or next(iter(report.compute())), settings)

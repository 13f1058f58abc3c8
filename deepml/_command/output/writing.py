"""The files of `--out`, and the JSON."""

import contextlib
import json
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from deepml._command import saved
from deepml._command.output import page
from deepml._command.output.page import Study
from deepml.reports.rendering import report_page
from deepml.reports.rendering.report_page import Contents
from deepml.reports.store import files

FILES = "report.npz", "classes.csv", "cases.csv", "report.html"


@contextlib.contextmanager
def prepared(out: Path, inputs: Sequence[Path]) -> Iterator[None]:
    """Make the output folder, or raise before any work is done. A failure removes new folders."""
    new = [folder for folder in (out, *out.parents) if not folder.exists()]
    with _naming(f"into {out}"):
        _refuse_losses(out.resolve(), inputs)  # Unresolved, new/../old would look empty.
        out.mkdir(parents=True, exist_ok=True)
        _stage(out).cleanup()
    for left in out.glob(".????????.partial"):  # By a run that was killed as it wrote.
        shutil.rmtree(left, ignore_errors=True)
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            for made in new:
                made.rmdir()
        raise


def _refuse_losses(out: Path, inputs: Sequence[Path]) -> None:
    """Raise unless all that would be replaced is an earlier run's output, and no input."""
    fix = "Move it, or choose another --out."
    taken = [out / name for name in FILES if (out / name).exists()]
    for path in taken:
        if path.is_dir():
            raise ValueError(f"{path} is a folder. {fix}")
        if any(each.exists() and each.samefile(path) for each in inputs):
            raise ValueError(f"--out would write over {path}, which this command reads. {fix}")
    if taken:
        try:
            files.kind_of(out / FILES[0])
        except (ValueError, FileNotFoundError):
            raise ValueError(
                f"--out would write over {taken[0]}, and no report of deepml's shows that an "
                f"earlier run wrote it. {fix}"
            ) from None


def write(out: Path, study: Study, title: str) -> None:
    """Write the output files, which replace older ones only once all are complete."""
    texts = report_page.to_csv(study.contents), study.cases(), page.to_html(study, title)
    with _stage(out) as stage:
        with _naming(out / FILES[0]):
            saved.write(Path(stage, FILES[0]), study.report, page.settings_of(study))
        for name, text in zip(FILES[1:], texts, strict=True):
            with _naming(out / name):
                Path(stage, name).write_bytes(text.encode("utf-8", "backslashreplace"))
        for name in FILES:
            Path(stage, name).replace(out / name)


def _stage(out: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(".partial", ".", out)


@contextlib.contextmanager
def _naming(place: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(
            f"Cannot write {place}: {error.strerror or error}. Choose another folder for --out."
        ) from None


def to_json(contents: Contents) -> str:
    """Write strict JSON, in which NaN and infinity become null."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(contents), indent=2, allow_nan=False)

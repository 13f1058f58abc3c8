"""The files of `--out`, and the JSON."""

import contextlib
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deepml.reports.folders import page
from deepml.reports.folders.scoring import Job
from deepml.reports.rendering import report_page
from deepml.reports.rendering.report_page import Contents
from deepml.reports.segmentation import SegmentationReport

FILES = "report.npz", "classes.csv", "cases.csv", "report.html"


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden folder, whose files move to `out` once all are whole. It is made before the work."""
    new = [folder for folder in (out, *out.parents) if not folder.exists()]
    if taken := [out / name for name in FILES if (out / name).is_dir()]:
        raise ValueError(f"{taken[0]} is a folder. Move it, or choose another --out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        stage = tempfile.TemporaryDirectory(".partial", ".", out)
    except OSError as error:
        raise ValueError(
            f"Cannot write into {out}: {error.strerror}. Choose another folder for --out."
        ) from None
    try:
        with stage as folder:
            yield Path(folder)
            for name in FILES:
                Path(folder, name).replace(out / name)
    except BaseException:
        with contextlib.suppress(OSError):
            for made in new:
                made.rmdir()
        raise


def write(
    folder: Path, job: Job, report: SegmentationReport, contents: Contents, title: str
) -> None:
    report.save(folder / "report.npz")
    texts = {
        "classes.csv": report_page.to_csv(contents),
        "cases.csv": report.to_csv(per="case"),
        "report.html": page.to_html(job, report, contents, title),
    }
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode("utf-8", "backslashreplace"))


def to_json(contents: Contents) -> str:
    """Strict JSON has no NaN or infinity, so those are null."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(contents), indent=2, allow_nan=False)

"""`deepml compare`: a paired test of two saved reports."""

from pathlib import Path
from typing import Any

from deepml._command.console import without_collecting


def add(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="test whether one model beats another",
        description="Test whether B beats A on the same cases.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument(
        "a", metavar="A.npz", type=Path, help="a report from `score --out` or `save`"
    )
    parser.add_argument("b", metavar="B.npz", type=Path, help="another one")
    parser.add_argument("--key", help="the score to compare (default: iou, f1 or mae)")


def _run(a: Path, b: Path, key: str | None) -> int:
    with without_collecting():
        from deepml import reports
        from deepml.reports.storage import kind_of

    kinds: dict[str, tuple[Any, str]] = {
        "segmentation": (reports.SegmentationReport, "iou"),
        "classification": (reports.ClassificationReport, "f1"),
        "regression": (reports.RegressionReport, "mae"),
    }
    kind, usual_key = kinds.get(kind_of(a), kinds["segmentation"])
    print(reports.compare(kind.load(a), kind.load(b), key or usual_key), flush=True)
    return 0

"""The command line: arguments and printing. A command imports torch only once it runs."""

import argparse
import contextlib
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="deepml", description="Exact scores, with error bars.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in (_add_score, _add_compare, _add_check):
        add(commands)
    options = vars(parser.parse_args(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console can show every name.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return options.pop("run")(**options)
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, ImportError, MemoryError) as error:
        _tell(f"deepml: error: {str(error) or 'out of memory. Try --workers 1.'}")
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _tell(f"deepml: warning: {message}")


def _tell(message: str) -> None:
    """On standard error, clear of a progress bar, and without obeying what a file's name holds."""
    from tqdm import tqdm

    shown = (c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)
    tqdm.write("".join(shown), sys.stderr)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Importing torch makes many objects for good, and searching them for garbage is slow."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def _without_native_output() -> Iterator[None]:
    """ITK's reader of MHA writes straight to descriptor 2, and has no switch."""
    with (
        open(os.dup(2), "w", buffering=1, errors="backslashreplace") as kept,
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stderr(kept if sys.stderr is sys.__stderr__ else sys.stderr),
    ):
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 2)


def _add_score(commands: Any) -> None:
    parser = commands.add_parser(
        "score",
        help="score a folder of masks against the truth",
        description="Score a folder of predicted masks against a folder of true ones. They may be "
        "PNG, TIFF, BMP, GIF, NIfTI, NRRD, MHA or .npy, and pair by their paths, less the suffix.",
    )
    parser.set_defaults(run=_score)
    parser.add_argument(
        "preds", metavar="PREDS", nargs="+", help="the predictions; several folders are pooled"
    )
    parser.add_argument("truth", metavar="TRUTH", help="the folder of true masks")

    group = parser.add_argument_group("classes (by default, the labels that occur)")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--protocol",
        metavar="NAME",
        help="a benchmark's rules: voc, cityscapes, ade20k, kits23, brats2023, brats2023-men or "
        "brats2023-met",
    )
    add("--labels", metavar="JSON", help="nnU-Net's dataset.json; colours as #rrggbb work too")
    add("--classes", metavar="N", type=int, help="the labels 0 to N - 1; 1 is a binary task")
    group.add_argument(
        "--ignore", metavar="V", type=int, action="append", help="a void value; may be repeated"
    )

    add = parser.add_argument_group("scores (always IoU, Dice and case_dice)").add_argument
    add(
        "--metrics",
        metavar="LIST",
        help="any of hd, hd95, assd, nsd, lesion_dice, lesion_hd95 and lesion_f1, joined by commas",
    )
    add("--tolerance", metavar="MM", type=distances, help="of nsd: one, or one for each class")

    add = parser.add_argument_group("pairing").add_argument
    add("--id-pattern", metavar="REGEX", help="pair files by what this finds in their names")
    add("--group-pattern", metavar="REGEX", help="finds a case's patient or video, for intervals")
    add(
        "--missing",
        choices=["skip", "empty"],
        help="leave out a truth without a prediction, or score it as a miss",
    )
    add("--class-files", action="store_true", help="a case is a folder, with a file for each class")

    add = parser.add_argument_group("geometry").add_argument
    add(
        "--spacing",
        metavar="X,Y[,Z]",
        help="the voxel's size in mm, with x along a row; or `header`, for a TIFF's calibration",
    )
    add("--geometry", choices=["ignore"], help="pair voxels as stored, whatever the headers say")

    add = parser.add_argument_group("running").add_argument
    add("--workers", metavar="N", type=int, help="threads that read files (default: up to 4)")
    add(
        "--out",
        metavar="DIR",
        type=Path,
        help="write report.html, classes.csv, cases.csv and report.npz there",
    )
    add("--json", action="store_true", help="print JSON in place of the table")


def distances(text: str) -> list[float]:
    """argparse calls a bad value by this function's name."""
    return [float(part) for part in text.split(",")]


def _score(out: Path | None, json: bool, **options: Any) -> int:
    # Idle threads of torch would otherwise spin, on the cores that read the next files.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    with _without_collecting():
        from deepml.reports.folders import outputs, page, readers, scoring

    prepared = outputs.prepared(out) if out else contextlib.nullcontext()
    with readers.quiet(), _without_native_output(), prepared:
        job = scoring.prepare(**options)
        report = job.run()
        contents = page.contents_of(job, report)
        if out:
            *preds, truth = (Path(f).resolve().name for f in (*options["preds"], options["truth"]))
            title = f"{', '.join(dict.fromkeys(preds))} against {truth}"
            outputs.write(out, report, contents, page.to_html(job, report, contents, title))
    print(outputs.to_json(contents) if json else page.to_text(job, contents), flush=True)
    if out:
        _tell(f"The page is {out / 'report.html'}")
    return 0


def _add_compare(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="test whether one model beats another",
        description="Test whether B beats A on the same cases.",
    )
    parser.set_defaults(run=_compare)
    parser.add_argument(
        "a", metavar="A.npz", type=Path, help="a report from `score --out` or `save`"
    )
    parser.add_argument("b", metavar="B.npz", type=Path, help="another one")
    parser.add_argument("--key", help="the score to compare (default: iou, f1 or mae)")


def _compare(a: Path, b: Path, key: str | None) -> int:
    with _without_collecting():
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


def _add_check(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="test and time the metrics on a device",
        description="Compare a device's counts and values with the CPU's, check that the host "
        "never waits for it, and time it. Exits with 1 if a check fails.",
    )
    parser.set_defaults(run=_check)
    parser.add_argument("--device", help="such as cuda:1, mps or cpu (default: a GPU, if any)")


def _check(device: str | None) -> int:
    from deepml._check.run import Check

    check = Check(device)
    for line in check.lines():
        print(line, flush=True)
    return 1 if check.failures else 0


if __name__ == "__main__":
    sys.exit(main())

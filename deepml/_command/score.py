"""`deepml score`: folders of masks against the truth."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import Any

from deepml._command.console import tell, without_collecting, without_native_output


def add(commands: Any) -> None:
    parser = commands.add_parser(
        "score",
        help="score a folder of masks against the truth",
        description="Score a folder of predicted masks against a folder of true ones. They may be "
        "PNG, TIFF, BMP, GIF, NIfTI, NRRD, MHA or .npy, and pair by their paths, less the suffix.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument(
        "preds", metavar="PREDS", nargs="+", help="the predictions; several folders are pooled"
    )
    parser.add_argument("truth", metavar="TRUTH", help="the folder of true masks")

    group = parser.add_argument_group("classes (by default, the labels that occur)")
    flag = group.add_mutually_exclusive_group().add_argument
    flag(
        "--protocol",
        metavar="NAME",
        help="a benchmark's rules: voc, cityscapes, ade20k, kits23, brats2023, brats2023-men or "
        "brats2023-met",
    )
    flag("--labels", metavar="JSON", help="nnU-Net's dataset.json; colours as #rrggbb work too")
    flag("--classes", metavar="N", type=int, help="the labels 0 to N - 1; 1 is a binary task")
    # This was short for --classes before there was --class-files.
    group.add_argument("--class", dest="classes", type=int, help=argparse.SUPPRESS)
    group.add_argument(
        "--ignore", metavar="V", type=int, action="append", help="a void value; may be repeated"
    )

    flag = parser.add_argument_group("scores (always IoU, Dice and case_dice)").add_argument
    flag(
        "--metrics",
        metavar="LIST",
        help="any of hd, hd95, assd, nsd, lesion_dice, lesion_hd95 and lesion_f1, joined by commas",
    )
    flag("--tolerance", metavar="MM", type=distances, help="of nsd: one, or one for each class")

    flag = parser.add_argument_group("pairing").add_argument
    flag("--id-pattern", metavar="REGEX", help="pair files by what this finds in their names")
    flag("--group-pattern", metavar="REGEX", help="finds a case's patient or video, for intervals")
    flag(
        "--missing",
        choices=["skip", "empty"],
        help="leave out a truth without a prediction, or score it as a miss",
    )
    flag(
        "--class-files", action="store_true", help="a case is a folder, with a file for each class"
    )

    flag = parser.add_argument_group("geometry").add_argument
    flag(
        "--spacing",
        metavar="X,Y[,Z]",
        help="the voxel's size in mm, with x along a row; or `header`, for a TIFF's calibration",
    )
    flag("--geometry", choices=["ignore"], help="pair voxels as stored, whatever the headers say")

    flag = parser.add_argument_group("running").add_argument
    flag("--workers", metavar="N", type=int, help="threads that read files (default: up to 4)")
    flag(
        "--out",
        metavar="DIR",
        type=Path,
        help="write report.html, classes.csv, cases.csv and report.npz there",
    )
    flag("--json", action="store_true", help="print JSON in place of the table")


def distances(text: str) -> list[float]:
    """argparse calls a bad value by this function's name."""
    return [float(part) for part in text.split(",")]


def _run(out: Path | None, json: bool, **options: Any) -> int:
    # Idle threads of torch would otherwise spin, on the cores that read the next files.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    with without_collecting():
        from deepml._command.output import folder_page, writing
        from deepml._readers import files
        from deepml.reports.folders import scoring

    prepared = writing.prepared(out) if out else contextlib.nullcontext()
    with files.quiet(), without_native_output(), prepared:
        job = scoring.prepare(**options)
        report = job.run()
        contents = folder_page.contents_of(job, report)
        if out:
            *preds, truth = (Path(f).resolve().name for f in (*options["preds"], options["truth"]))
            title = f"{', '.join(dict.fromkeys(preds))} against {truth}"
            writing.write(out, report, contents, folder_page.to_html(job, report, contents, title))
    print(writing.to_json(contents) if json else folder_page.to_text(job, contents), flush=True)
    if out:
        tell(f"The page is {out / 'report.html'}")
    return 0

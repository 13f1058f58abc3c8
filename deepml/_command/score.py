"""`deepml score`: folders of masks, COCO's JSON or a CSV, against the truth."""

import argparse
import contextlib
import functools
import os
from pathlib import Path
from typing import Any

from deepml._command.console import tell, without_collecting, without_native_output

_USAGE = """%(prog)s PREDS [PREDS ...] TRUTH [options]          folders of masks
       %(prog)s results.json annotations.json [options]    COCO's boxes
       %(prog)s results.csv --truth COL --scores COLS [options]"""
_OF_A_CSV = "truth_column", "pred", "scores", "id", "group", "positive", "regression", "threshold"
_OF_BOXES = "box_format", "max_detections"


def add(commands: Any) -> None:
    parser = commands.add_parser(
        "score",
        help="score masks, boxes or a CSV against the truth",
        usage=_USAGE,
        description="Masks may be PNG, TIFF, BMP, GIF, NIfTI, NRRD, MHA or .npy, and pair by their "
        "paths, less the suffix.",
        formatter_class=functools.partial(argparse.HelpFormatter, max_help_position=26),
    )
    parser.set_defaults(run=functools.partial(_run, parser))
    flag = parser.add_argument
    flag("preds", metavar="PREDS", nargs="+", help="the predictions; several folders are pooled")
    # With nargs="?", no option could stand between the two.
    flag("truth", metavar="TRUTH", help="the true masks or boxes; none for a CSV").required = False
    flag(
        "--out",
        metavar="DIR",
        type=Path,
        help="write report.html, classes.csv, cases.csv and report.npz there",
    )
    flag("--json", action="store_true", help="print JSON in place of the table")

    group = parser.add_argument_group("classes of masks (by default, the labels that occur)")
    flag = group.add_mutually_exclusive_group().add_argument
    flag(
        "--protocol",
        metavar="NAME",
        help="a benchmark's rules: voc, cityscapes, ade20k, kits23, brats2023, brats2023-men or "
        "brats2023-met",
    )
    flag("--labels", metavar="JSON", help="nnU-Net's dataset.json; colours as #rrggbb work too")
    flag("--classes", metavar="N", type=int, help="the labels 0 to N - 1; 1 is a binary task")
    flag("--instances", action="store_true", help="no classes: the labels number objects")
    group.add_argument(
        "--ignore", metavar="V", type=int, action="append", help="a void value; may be repeated"
    )

    flag = parser.add_argument_group(
        "scores (masks always have IoU, Dice and case_dice)"
    ).add_argument
    flag(
        "--metrics",
        metavar="LIST",
        help="joined by commas. For masks: precision, recall, volume_error, hd, hd95, assd, nsd, "
        "lesion_dice, lesion_hd95, lesion_f1, lesion_precision and lesion_recall. For a CSV: "
        "specificity, npv, balanced_accuracy, mcc, kappa, brier, ece and log_loss",
    )
    flag("--tolerance", metavar="MM", type=numbers, help="of nsd: one, or one for each class")
    flag("--missed", metavar="MM", type=float, help="the distance of a miss; nan leaves it out")
    flag("--match-iou", metavar="IOU", type=float, help="of objects and lesions (default: 0.5)")

    flag = parser.add_argument_group("files of masks").add_argument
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
    flag(
        "--spacing",
        metavar="X,Y[,Z]",
        help="the voxel's size in mm, with x along a row; or `header`, for a TIFF's calibration",
    )
    flag("--geometry", choices=["ignore"], help="pair voxels as stored, whatever the headers say")
    flag("--workers", metavar="N", type=int, help="threads that read files (default: up to 4)")

    flag = parser.add_argument_group("COCO's boxes").add_argument
    flag("--box-format", choices=["xywh", "xyxy", "cxcywh"], help="of the results (default: xywh)")
    flag("--max-detections", metavar="N", type=int, help="for each image and class (default: 100)")

    flag = parser.add_argument_group("columns of a CSV").add_argument
    flag(
        "--truth",
        metavar="COLS",
        dest="truth_column",
        help="the true labels, as any text; several columns of 0 and 1 are a multilabel task",
    )
    flag("--pred", metavar="COLS", help="the predicted labels; otherwise the scores decide")
    flag("--scores", metavar="COLS", help="the positive label's, or one named after each label")
    flag(
        "--threshold",
        metavar="X",
        type=numbers,
        help="a score above it is positive; one, or one for each column of --truth",
    )
    flag("--positive", metavar="LABEL", help="of two labels; it makes the task binary")
    flag("--regression", action="store_true", help="--truth and --pred hold quantities")
    flag("--id", metavar="COL", help="the samples' names (default: their order)")
    flag("--group", metavar="COL", help="the patient or the like, for intervals")


def numbers(text: str) -> list[float]:
    """Parse a list with commas. argparse's error for a bad one shows this function's name."""
    return [float(part) for part in text.split(",")]


def _run(parser: argparse.ArgumentParser, out: Path | None, json: bool, **options: Any) -> int:
    paths = [Path(each) for each in (*options["preds"], options["truth"]) if each is not None]
    if len(paths) == 1 and paths[0].is_dir():
        parser.error("the following arguments are required: TRUTH")
    # Idle threads of torch would otherwise spin, on the cores that read the next files.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    with without_collecting():
        from deepml._command.output import page, writing
        from deepml._readers import formats

    inputs = [*paths, Path(options["labels"])] if options["labels"] else paths
    prepared = writing.prepared(out, inputs) if out else contextlib.nullcontext()
    with formats.quiet_libraries(), without_native_output(), prepared:
        study = _study(paths, options)
        if out:
            *preds, last = (path.resolve().name for path in paths)
            title = f"{', '.join(dict.fromkeys(preds))} against {last}" if preds else last
            writing.write(out, study, title)
    contents = study.contents | {"settings": page.settings_of(study) | {"scope": study.scope}}
    print(writing.to_json(contents) if json else page.to_text(study), flush=True)
    if out:
        tell(f"The page is {out / 'report.html'}")
    return 0


def _study(paths: list[Path], options: dict[str, Any]) -> Any:
    from deepml._command.inputs import boxes, masks, rows

    columns = {name: options.pop(name) for name in _OF_A_CSV}
    if len(paths) == 1:
        metrics = options.pop("metrics")
        _refuse(options, "a CSV")
        return rows.study(paths[0], metrics=metrics, **columns)
    names = {name: columns.pop(name) for name in ("id", "group")}
    _refuse(columns, "PREDS and TRUTH. A CSV stands alone, and holds both")
    _refuse(names, "PREDS and TRUTH. Masks take --id-pattern and --group-pattern")
    of_boxes = {name: options.pop(name) for name in _OF_BOXES}
    if any(path.suffix.lower() == ".json" and not path.is_dir() for path in paths):
        _refuse(options, "COCO's JSON")
        if len(paths) > 2:
            raise ValueError("Give one file of results, and then the annotations.")
        return boxes.study(paths[0], paths[1], **of_boxes)
    _refuse(of_boxes, "masks")
    return (masks.study_of_objects if options["instances"] else masks.study)(**options)


def _refuse(options: dict[str, Any], kind: str) -> None:
    for name, value in options.items():
        if name not in ("preds", "truth") and value is not None and value is not False:
            flag = name.removesuffix("_column").replace("_", "-")
            raise ValueError(f"--{flag} is no option for {kind}.")

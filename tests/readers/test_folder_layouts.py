"""Folds, and one file for each class."""

import json
import re
import tracemalloc

import numpy as np
import pytest
from by_definition import Surfaces
from mask_files import AFFINE, counted, counts, folders, pair_of, refusal, save

from deepml.__main__ import main
from deepml._warnings import DeepmlWarning
from deepml.reports import SegmentationReport, score_folders

ORGANS = {"aorta": 1, "liver": 2, "spleen": 3}
CASES = {name: pair_of((9, 8, 7), range(4), seed) for seed, name in enumerate("abc")}
COUNTS = [each for pair in CASES.values() for each in counted(*pair, ORGANS.values())]


def test_one_fold(tmp_path, capsys):
    both = folders(tmp_path, CASES, ".npy")
    (both[0] / "b.npy").unlink()
    assert re.search("--missing skip.*--missing empty", refusal(capsys, "score", *both))
    expected = counted(*CASES["a"], range(4)) + counted(*CASES["c"], range(4))
    assert counts(score_folders(*both, missing="skip")) == expected
    assert main(["score", *map(str, both), "--missing", "skip"]) == 0
    assert "2 cases. Without a prediction, and so left out: 1." in capsys.readouterr().out


def test_skipping_every_case_is_refused(tmp_path, capsys):
    save(tmp_path / "pred/x.npy", CASES["a"][0]), save(tmp_path / "truth/a.npy", CASES["a"][1])
    said = refusal(capsys, "score", tmp_path / "pred", tmp_path / "truth", "--missing", "skip")
    assert "If the names differ" in said


def test_folds_are_pooled(tmp_path, capsys):
    pred, truth = folders(tmp_path, CASES, ".npy")
    (other := tmp_path / "other").mkdir()
    (pred / "a.npy").rename(other / "a.npy")
    expected = [each for pair in CASES.values() for each in counted(*pair, range(4))]
    assert counts(score_folders([pred, str(other)], truth)) == expected
    assert main(list(map(str, ["score", pred, other, truth, "--out", tmp_path]))) == 0
    assert counts(SegmentationReport.load(tmp_path / "report.npz")) == expected
    capsys.readouterr()
    save(other / "b.npy", CASES["b"][0])
    assert f"{pred}/b.npy and {other}/b.npy" in refusal(capsys, "score", pred, other, truth)


def split(root, sides=("pred", "truth"), inner=""):
    for name, pair in CASES.items():
        for side, mask in zip(("pred", "truth"), pair, strict=True):
            if side not in sides:
                save(root / side / f"{name}.nii", mask)
                continue
            for (organ, value), white in zip(ORGANS.items(), (1, 255, 3), strict=True):
                save(root / side / name / inner / f"{organ}.nii", np.uint8(mask == value) * white)
    (root / "l.json").write_text(json.dumps({"labels": {"background": 0, **ORGANS}}))
    return root / "pred", root / "truth"


@pytest.mark.parametrize("sides", ["pred truth", "pred", "truth", "pred truth, unnamed"])
def test_class_files(sides, tmp_path):
    labels, tolerances = None if "unnamed" in sides else tmp_path / "l.json", [1, 2, 3]
    options = {"labels": labels, "metrics": "hd95,nsd,lesion_f1", "tolerance": tolerances}
    report = score_folders(*split(tmp_path, sides), class_files=True, **options)
    assert (report.class_names, counts(report)) == (tuple(ORGANS), COUNTS)
    rows = iter(report.cases())
    for name, (pred, truth) in CASES.items():
        for value, tolerance in zip(ORGANS.values(), tolerances, strict=True):
            row, both = next(rows), Surfaces(pred == value, truth == value, np.diag(AFFINE)[:3])
            assert (row["id"], row["tn"]) == (name, ((pred != value) & (truth != value)).sum())
            expected = both.hausdorff(95), both.dice(tolerance)
            assert (row["hd95"], row["nsd"]) == pytest.approx(expected, rel=1e-6)
    dice = [2 * tp / (2 * tp + fp + fn) for tp, fp, fn in COUNTS]
    assert report.compute()["case_dice"] == pytest.approx(np.mean(dice))


def test_class_files_may_overlap_and_their_page_draws_the_lowest(tmp_path, capsys):
    cases = {"a/body": ([[1, 1, 1, 0]], [[1, 1, 1, 0]]), "a/bone": ([[1, 0, 0, 0]], [[1, 1, 0, 0]])}
    both = folders(tmp_path, cases)
    assert main(["score", *map(str, both), "--class-files", "--out", str(tmp_path)]) == 0
    assert "\n1 case.\n" in capsys.readouterr().out
    assert counts(SegmentationReport.load(tmp_path / "report.npz")) == [(3, 0, 0), (1, 0, 1)]
    assert "</i>bone</span>" in (tmp_path / "report.html").read_text()


def test_labels_pass_over_the_scan_beside_class_files(tmp_path):
    both = split(tmp_path, ["truth"], "segmentations")
    (both[1] / "a/ct.nii.gz").touch()
    options = {"labels": tmp_path / "l.json", "id_pattern": r"^\w"}
    assert counts(score_folders(*both, class_files=True, **options)) == COUNTS


@pytest.mark.parametrize("sides", [[0], [1], [0, 1]])
def test_a_class_file_that_is_missing(sides, tmp_path, capsys):
    both = split(tmp_path)
    for side in sides:
        (both[side] / "a/liver.nii").unlink()
    assert refusal(capsys, "score", *both, "--class-files").endswith(".\n  a: liver\n")
    pair = [mask * 0 if side in sides else mask for side, mask in enumerate(CASES["a"])]
    for missing, liver in (("empty", counted(*pair, [2])[0]), ("skip", (0, 0, 0))):
        report = score_folders(*both, class_files=True, missing=missing, metrics="hd")
        assert counts(report) == [COUNTS[0], liver, *COUNTS[2:]]
    assert np.isnan([report.cases()[1][key] for key in ("case_dice", "hd")]).all()


def test_faults_of_class_files(tmp_path, capsys):
    pred, truth = split(tmp_path, ["truth"])
    assert "name them with --labels" in refusal(capsys, "score", pred, truth, "--class-files")
    arguments = "--class-files", "--labels", tmp_path / "l.json"
    assert "finds no file such as" in refusal(capsys, "score", pred, pred, *arguments)
    save(truth / "b/liver.nii", CASES["b"][1])
    assert "a class file holds one class" in refusal(capsys, "score", pred, truth, *arguments)


def test_memory_holds_a_few_class_files_at_a_time(tmp_path):
    organ = np.pad(np.ones((5, 5), np.uint8), 500)
    both = folders(tmp_path, {f"a/organ {n}": (organ, organ) for n in range(40)})
    tracemalloc.start()
    try:
        assert counts(score_folders(*both, class_files=True, workers=1)) == [(25, 0, 0)] * 40
        assert tracemalloc.get_traced_memory()[1] < 20 * organ.nbytes
    finally:
        tracemalloc.stop()


def test_class_files_without_the_option_are_warned_of(tmp_path):
    pair = pair_of((9, 9), [0, 1])
    organs = folders(tmp_path / "1", {f"{c}/{organ}": pair for c in "ab" for organ in ORGANS})
    with pytest.warns(DeepmlWarning, match="hold aorta, liver, spleen.*--class-files"):
        score_folders(*organs)
    score_folders(*organs, group_pattern="^.")
    score_folders(*folders(tmp_path / "2", {f"{c}/frame_{n}": pair for c in "ab" for n in "12"}))

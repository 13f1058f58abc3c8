"""What each output says of how it was scored, and how the page shows a worst case."""

import csv
import itertools
import math

import nibabel
import numpy as np
import pytest
from command_output import Parsed, as_json, printed, values
from mask_files import folders, pair_of, refusal, save

from deepml._command.output import pictures
from deepml._warnings import DeepmlWarning
from deepml.reports import SegmentationReport, score_folders

CASES = {name: pair_of((6, 5, 4), [0, 1, 2], seed) for seed, name in enumerate("ab")}


@pytest.mark.parametrize(
    ("suffix", "given", "unit"),
    [(".nii", [], "mm"), (".npy", [], "pixels"), (".npy", ["--spacing", "1,2,3"], "mm")],
)
def test_each_output_states_its_settings(suffix, given, unit, tmp_path, capsys):
    arguments = ["score", *folders(tmp_path, CASES, suffix), "--metrics", "hd95,nsd", *given]
    arguments += ["--tolerance", 1.5, "--missed", 99]
    said = as_json(capsys, *arguments)["settings"]
    assert (said["unit"], said["tolerance"]) == (unit, f"1.5 {unit}")
    assert said["surface_convention"].startswith("deepmind")
    assert said["empty_cases"].endswith(f"miss is 99 {unit}")
    assert said["version"].startswith("deepml ")
    text = " ".join(printed(capsys, *arguments, "--out", tmp_path).out.split())
    for words in said.values():
        assert words in text
        assert words in Parsed(tmp_path / "report.html").text


@pytest.mark.parametrize(
    ("protocol", "option", "holds"),
    [
        ("kits23", "--tolerance 5", False),
        ("kits23", "--spacing 1,1,1", False),
        ("brats2023", "--missed nan", False),
        ("brats2023", "--missed 374", True),
        ("voc", "--ignore 2", False),
        ("voc", "--ignore 255", True),
        ("voc", "--metrics nsd --tolerance 5", True),
    ],
)
def test_an_option_that_overrides_a_protocol_ends_its_claim(
    protocol, option, holds, tmp_path, capsys
):
    both = folders(tmp_path, {"00001-000": (CASES["a"][1],) * 2}, ".npy")
    out = printed(capsys, "score", *both, "--protocol", protocol, *option.split()).out
    assert ("by the rules of" in out) == holds
    assert (f"as in {protocol} but for {option.split()[0]}." in out) != holds


def test_the_distance_of_a_miss(tmp_path, capsys):
    truth = np.pad(np.ones((2, 2)), [(0, 1), (0, 2)])
    both = folders(tmp_path, {"moved": (np.roll(truth, 2, 1), truth), "missed": (truth * 0, truth)})
    for missed, mean in (None, (2 + 5) / 2), (10, 6), (math.nan, 2):
        assert score_folders(*both, metrics="hd", missed=missed).compute()["hd"] == mean
    assert "--missed must be a distance" in refusal(capsys, "score", *both, "--missed=-1")
    with pytest.warns(DeepmlWarning, match="--missed has no effect"):
        score_folders(*both, missed=1)


def test_precision_and_recall_are_by_case(tmp_path, capsys):
    cases = {"a": ([[1, 1, 1, 1]], [[1, 0, 0, 0]]), "b": ([[1, 0, 0, 0]], [[1, 1, 1, 0]])}
    both = folders(tmp_path, cases)
    found = values(as_json(capsys, "score", *both, "--metrics", "precision,recall"))
    assert (found["precision"], found["recall"]) == pytest.approx((5 / 8, 2 / 3))


@pytest.mark.parametrize(
    ("suffix", "given", "voxel", "unit"),
    [
        (".nii", [], 0.0022, "mL"),
        (".npy", [], 1, "pixels"),
        (".nii", ["--class-files"], 0.0022, "mL"),
    ],
)
def test_volumes(suffix, given, voxel, unit, tmp_path, capsys):
    cases = {f"{name}/organ": (pred == 1, truth == 1) for name, (pred, truth) in CASES.items()}
    cases |= {f"{name}/rest": (pred == 2, truth == 2) for name, (pred, truth) in CASES.items()}
    arguments = *folders(tmp_path, cases, suffix), "--group-pattern", ".", "--out", tmp_path
    found = as_json(capsys, "score", *arguments, "--metrics", "volume_error", *given)
    volumes = voxel * np.array([np.sum(cases[name], (1, 2, 3)) for name in sorted(cases)])
    assert found["settings"]["volumes"] == unit
    assert values(found)["volume_error"] == pytest.approx(abs(np.diff(volumes)).mean())
    rows = list(csv.DictReader((tmp_path / "cases.csv").read_text().splitlines()))
    written = [[float(row[f"{side}_volume"]) for side in ("predicted", "true")] for row in rows]
    assert written == pytest.approx(volumes)
    saved = SegmentationReport.load(tmp_path / "report.npz")
    assert saved.compute()["volume_error"] == pytest.approx(values(found)["volume_error"])


@pytest.mark.parametrize(("least", "matches"), [(0.5, 1), (0.3, 2)])
def test_lesions_are_found_by_class(least, matches, tmp_path, capsys):
    truth = [[1, 1, 0, 1, 1, 1, 0, 0, 0, 0, 0, 2], [0] * 12]
    pred = [[1, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 2], [0] * 12]
    given = "--metrics", "lesion_f1,lesion_precision,lesion_recall", "--match-iou", least
    printed(capsys, "score", *folders(tmp_path, {"a": (pred, truth)}), *given, "--out", tmp_path)
    _, one, two = SegmentationReport.load(tmp_path / "report.npz").to_dict()["classes"]
    keys = "lesion_precision", "lesion_recall", "lesion_f1"
    assert [one[key] for key in keys] == pytest.approx([matches / 4, matches / 2, matches / 3])
    assert [two[key] for key in keys] == [1, 1, 1]


def test_id_and_group_stay_short_for_the_patterns(tmp_path, capsys):
    save(tmp_path / "pred/p_a1.npy", CASES["a"][0]), save(tmp_path / "truth/a1.npy", CASES["a"][1])
    given = "--id-pattern", r"a\d", "--group-pattern", "a", "--out", tmp_path
    printed(capsys, "score", tmp_path / "pred", tmp_path / "truth", *given)
    assert '\n"a1","a",' in (tmp_path / "cases.csv").read_text()


@pytest.mark.parametrize(
    ("order", "flips", "suffix"),
    [
        *zip(
            itertools.permutations(range(3)),
            itertools.product([1, -1], repeat=3),
            [".nii"] * 6,
            strict=False,
        ),
        ((0, 1, 2), (-1, -1, 1), ".nrrd"),
    ],
)
@pytest.mark.parametrize(("thick", "sides"), [(None, "RL"), (0, "AP")])
def test_a_scan_is_drawn_upright(thick, sides, order, flips, suffix, tmp_path, capsys):
    """An L whose corner is at the patient's right, front and top, however the file stores it."""
    truth = np.zeros((6, 6, 6), np.uint8)
    if thick is None:
        truth[3:, -1, -1] = truth[-1, -2, -1] = 1
    else:
        truth[-1, 3:, -1] = truth[-1, -1, -2] = 1
    affine = np.diag([2 if thick == 0 else 1, 1, 1, 1.0])
    stored = nibabel.Nifti1Image(truth, affine).as_reoriented(np.column_stack([order, flips]))
    for side, volume in ("truth", np.asarray(stored.dataobj)), ("pred", truth * 0):
        save(tmp_path / side / f"a{suffix}", volume, stored.affine)
    printed(capsys, "score", tmp_path / "pred", tmp_path / "truth", "--out", tmp_path)
    found = Parsed(tmp_path / "report.html")
    drawn = found.pictures("truth")[0] != pictures.BACKGROUND
    assert np.argwhere(drawn).tolist() == [[0, 0], [0, 1], [0, 2], [1, 0]]
    assert "|".join([*sides, "truth"]) in "|".join(found.text)


def test_a_picture_is_drawn_as_it_is_indexed(tmp_path, capsys):
    truth = np.asfortranarray(np.uint8([[0, 1, 1], [0, 0, 0]]))
    printed(capsys, "score", *folders(tmp_path, {"a": (truth, truth)}, ".npy"), "--out", tmp_path)
    found = Parsed(tmp_path / "report.html")
    assert ((found.pictures("truth")[0] != pictures.BACKGROUND) == truth).all()
    assert "R" not in found.text
    assert "No pixel of it is wrong." in found.text


def test_the_slice_shows_the_class_that_is_named_and_the_page_says_why(tmp_path, capsys):
    pred, truth = np.zeros((2, 20, 20, 9), np.uint8)
    pred[:15, :, 1:4] = truth[:, :, 1:4] = 1
    truth[3:5, 3, 7] = 2
    both = folders(tmp_path, {"a": (pred, truth)}, ".nii")
    printed(capsys, "score", *both, "--out", tmp_path)
    said = "|".join(Parsed(tmp_path / "report.html").text)
    assert "class: 2 (0.0000) · slice 7|It has 2 voxels in the truth, and is not predicted" in said

"""Folders that can be scored, but whose first reading would mislead."""

import json
import re

import numpy as np
import pytest
from mask_files import blobs, folders, pair_of, refusal

from deepml.__main__ import main
from deepml._warnings import DeepmlWarning
from deepml.reports import score_folders

CITYSCAPES = np.array([7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33])
STREET, SCENE = blobs((30, 40), range(19), 0), blobs((30, 40), range(0, 150, 7), 0)
CELLS = np.kron(np.arange(52).reshape(4, 13), np.pad(np.ones((3, 3), int), 1))
LESIONS = np.where(CELLS < 6, CELLS, 0)
RENUMBERED = {
    "train ids": (STREET, CITYSCAPES[STREET], {"protocol": "cityscapes"}),
    "imperfect": (np.where(CELLS[:, :40].repeat(2, 0)[:30] == 1, 0, STREET), STREET + 1, {}),
    "from 0": (SCENE, SCENE + 1, {"protocol": "ade20k"}),
    "one for many": (LESIONS > 1, np.where(LESIONS > 1, LESIONS, 0), {}),
    "one among many": (LESIONS > 0, LESIONS, {"classes": 6}),
    "many for one": (LESIONS, LESIONS > 0, {}),
    "one lesion": (CELLS == 1, (CELLS == 1) * 2, {}),
    "inverted": (CELLS == 0, CELLS > 0, {}),
    "cells": (np.r_[0, np.random.default_rng(0).permutation(51) + 1][CELLS], CELLS, {}),
}


@pytest.mark.parametrize("mistake", RENUMBERED)
def test_shapes_that_agree_under_other_labels(mistake, tmp_path):
    *pair, options = RENUMBERED[mistake]
    both = folders(tmp_path, {"city_000000_000001_gtFine_labelIds": pair})
    with pytest.warns(DeepmlWarning, match="agree, but their labels differ.*--instances") as caught:
        score_folders(*both, **options)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "pred",
    [STREET * 0, STREET * 0 + 3, STREET > 9, np.roll(STREET, 2, 0), blobs((30, 40), range(19), 1)],
)
def test_a_poor_model_gets_no_warning(pred, tmp_path):
    truth = STREET if pred.dtype != bool else STREET[::-1]
    assert score_folders(*folders(tmp_path, {"a": (pred, truth)})).compute()["iou"] < 0.5


@pytest.mark.parametrize(
    "labels",
    [
        {"0": "0", "1": "1", "2": "2"},
        {"0": 0, "1": 1, "2": 2},
        {"0": "bg", "1": "a", "2": "b"},
        {"0": "background", "1": "1", "2": "2"},
        {"0": "bg", "1": 1, "2": 2},
        {"bg": 0, "a": 1, "b": 2},
    ],
)
def test_with_numbers_as_keys_0_is_the_background(labels, tmp_path):
    (tmp_path / "l.json").write_text(json.dumps({"labels": labels}))
    both = folders(tmp_path, {"a": ([[0, 0, 1, 1, 1, 2]], [[0, 0, 1, 1, 2, 2]])})
    dice = [1, 4 / 5, 2 / 3] if "bg" in labels else [4 / 5, 2 / 3]
    found = score_folders(*both, labels=tmp_path / "l.json").compute()["case_dice"]
    assert found == pytest.approx(np.mean(dice))


def test_a_void_is_suggested_only_for_a_usual_value(tmp_path, capfd):
    both = folders(tmp_path, {"00001-000": ([[0, 1, 2, 2]], [[0, 1, 2, 4]])})
    said = refusal(capfd, "score", *both, "--protocol", "brats2023")
    assert "Before 2023, BraTS numbered the enhancing tumour 4" in said
    assert "--ignore" not in said + refusal(capfd, "score", *both, "--classes", 4)


def test_healthy_cases_are_told_apart(tmp_path, capsys):
    lesion = np.pad(np.ones((8, 8), int), 4)
    cases = dict.fromkeys("abc", (lesion * 0, lesion * 0))
    cases |= {"moved": (np.roll(lesion, 2, 0), lesion), "false": (lesion, lesion * 0)}
    assert main(["score", *map(str, folders(tmp_path, cases)), "--metrics", "lesion_dice"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert f"lesion_dice {(3 + 6 / 8 + 0) / 5:.4f}" in text
    assert re.search(f"In 3 of 5 cases .* lesion_dice .* other 2 it is {(6 / 8 + 0) / 2:.4f}", text)
    assert "An image with an empty target scores 1" not in text  # case_dice leaves it out.


def test_the_next_run_cleans_up_after_a_killed_one(tmp_path):
    both, out = folders(tmp_path, {"a": pair_of((9, 9), [0, 1])}), tmp_path / "out"
    for folder in (".k3_x9abc.partial", ".mine"):
        (out / folder).mkdir(parents=True)
        (out / folder / "report.npz").touch()
    assert main(["score", *map(str, both), "--out", str(out)]) == 0
    assert [path.name for path in out.glob(".*")] == [".mine"]


@pytest.mark.parametrize(("most", "name"), [(600, "report.npz"), (4000, "report.html")])
def test_a_file_that_cannot_be_written_is_named(most, name, tmp_path, capsys):
    both, out = folders(tmp_path, {"a": pair_of((9, 9), [0, 1])}), tmp_path / "out"
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, limits[1]))
    try:
        said = refusal(capsys, "score", *both, "--out", out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"Cannot write {out / name}: File too large" in said
    assert not out.exists()

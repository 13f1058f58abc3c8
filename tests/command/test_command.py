"""What `deepml score` and `deepml compare` print and write."""

import csv
import io
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from command_output import Parsed, printed
from mask_files import folders, pair_of, refusal
from project import ROOT

from deepml.__main__ import main
from deepml._command.output import page, pictures
from deepml.reports import ClassificationReport, SegmentationReport, compare, score_folders
from deepml.reports.folders.protocols import PROTOCOLS
from deepml.reports.folders.scoring import METRICS

FILES = ["cases.csv", "classes.csv", "report.html", "report.npz"]
CASES = {f"case {n}": pair_of((12, 16), [0, 1, 2], n) for n in range(8)}


def test_help_names_every_choice_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "deepml", "score", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0
    assert not re.search(r"\| +(torch|numpy)$", done.stderr, re.M)
    words = re.findall(r"[\w-]+", re.sub(r"-\n +", "-", done.stdout))
    assert {*PROTOCOLS, *METRICS} <= set(words)


def test_the_headline_comes_first(tmp_path, capsys):
    both = folders(tmp_path, {"a": ([[1, 1, 2, 0]], [[1, 2, 2, 0]])}, ".npy")
    out, err = printed(capsys, "score", *both, "--protocol", "kits23")
    lines = out.splitlines()
    assert lines[0].startswith(f"Dice by case: {(1 + 2 / 3 + 2 / 3) / 3:.4f}, 95% interval")
    assert lines[1].startswith("Surface Dice: ")
    assert lines[2] == "1 case, by the rules of kits23."
    assert lines[4].split()[:5] == ["class", "case_dice", "95%", "interval", "nsd"]
    assert err == ""


def test_a_terminal_gets_a_bar_with_the_time_left(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert re.search(
        r"Scoring.* 0/8 \[00:00<", printed(capsys, "score", *folders(tmp_path, CASES)).err
    )


@pytest.mark.filterwarnings("always::deepml._warnings.DeepmlWarning")
def test_json_is_strict_and_alone_on_standard_output(tmp_path, capsys):
    both = folders(tmp_path, CASES)
    (both[1] / "case 0.png").unlink()
    with pytest.warns(UserWarning, match="no truth"):
        expected = score_folders(*both, classes=4).to_dict()
    arguments = ["score", *both, "--classes", 4, "--json", "--out", tmp_path / "out"]
    out, err = printed(capsys, *arguments)
    found = json.loads(out, parse_constant=pytest.fail)
    assert found.pop("settings")["unit"] == "pixels"
    assert found == json.loads(json.dumps(expected), parse_constant=lambda _: None)
    assert found["classes"][3]["iou"] is None
    assert err.startswith("deepml: warning: 1 prediction has no truth")


def test_missing_predictions_are_told(tmp_path, capsys):
    both = folders(tmp_path, CASES)
    (both[0] / "case 3.png").unlink()
    out, _ = printed(capsys, "score", *both, "--missing", "empty", "--out", tmp_path / "out")
    assert "8 cases. Without a prediction, and so scored as a miss: 1." in out
    assert any(text.endswith("no prediction") for text in Parsed(tmp_path / "out/report.html").text)


def test_the_files_of_out(tmp_path, capsys):
    both, out = folders(tmp_path, CASES), tmp_path / "new/out"
    printed(capsys, "score", *both, "--metrics", "hd95", "--out", out)
    assert sorted(path.name for path in out.iterdir()) == FILES
    report = score_folders(*both, metrics="hd95")
    assert SegmentationReport.load(out / "report.npz").to_text() == report.to_text()
    assert (out / "classes.csv").read_text() == report.to_csv()
    assert (out / "cases.csv").read_text() == report.to_csv(per="case")

    found = Parsed(out / "report.html")
    links = [each[key] for _, each in found.tags for key in ("src", "href") if key in each]
    assert len(links) == 6 * 3
    assert all(link.startswith("data:image/png") for link in links)
    assert [text for text in found.text if text in CASES] == [name for name, _ in report.worst(6)]
    dots = [each["d"].count("M") for _, each in found.tags if each.get("class") == "dots"]
    assert dots == [8] * (3 + 3 + 2)  # IoU, Dice and HD95, which the background lacks.


@pytest.mark.parametrize("labels", [[0, 1], [0, 1, 2]])
def test_the_page_has_an_interval_for_each_class_and_metric(labels, tmp_path, capsys):
    both = folders(tmp_path, {n: pair_of((12, 16), labels, n) for n in range(8)})
    metrics = ["--metrics", "hd95,lesion_f1"]
    out, _ = printed(capsys, "score", *both, *metrics, "--json", "--out", tmp_path)
    row, cells = json.loads(out)["classes"][-1], "|".join(Parsed(tmp_path / "report.html").text)
    expected = (
        f"{row[key]:.4f}|[{row[f'{key}_low']:.4f}, {row[f'{key}_high']:.4f}]"
        for key in ("iou", "case_dice", "hd95", "lesion_f1")
    )
    assert "|".join([row["class"], *expected]) in cells


@pytest.mark.parametrize(
    ("labels", "last"),
    [
        ({"a": 1, "b": 2, "ignore": 9}, "other class"),
        ({"a": [1, 2], "b": 2, "ignore": 9}, "missed"),
    ],
)
def test_errors_are_drawn(labels, last, tmp_path, capsys):
    (tmp_path / "l.json").write_text(json.dumps({"labels": labels}))
    both = folders(tmp_path, {"a": ([[0, 1, 1, 0, 2, 1]], [[0, 9, 1, 1, 0, 2]])})
    printed(capsys, "score", *both, "--labels", tmp_path / "l.json", "--out", tmp_path)
    found = Parsed(tmp_path / "report.html")
    kinds = [pictures.ERRORS[kind] for kind in ("right", "missed", "false alarm", last)]
    assert found.pictures("errors")[0].tolist() == [[pictures.BACKGROUND, pictures.VOID, *kinds]]
    (truth,), (pred,) = found.pictures("truth")[0], found.pictures("prediction")[0]
    assert truth[2] == truth[3] == pred[1] != pred[4] == truth[5]


def test_a_volume_shows_its_worst_slice(tmp_path, capsys):
    pred, truth = np.zeros((2, 60, 50, 9), np.uint8)
    pred[20:30, 20:30, 1:4] = truth[20:30, 20:30, 1:4] = 1
    pred[20, 20, 2], truth[22:24, 22:25, 6] = 0, 1
    printed(capsys, "score", *folders(tmp_path, {"a": (pred, truth)}, ".nii"), "--out", tmp_path)
    found = Parsed(tmp_path / "report.html")
    assert any(text.endswith("slice 6") for text in found.text)
    assert (found.pictures("errors")[0] == pictures.ERRORS["missed"]).sum() == 6


def test_names_stay_text(tmp_path, capsys):
    file, label = "=1+1 <img src=x onerror=a()>\x1b[2J", '@A1</title></svg><script>"&amp;'
    (tmp_path / "l.json").write_text(json.dumps({"labels": {label: 1, "b\ud800": 2}}))
    pred, truth = folders(tmp_path, {file: CASES["case 0"]})
    arguments = ["score", pred.rename(tmp_path / "<u>"), truth, "--labels", tmp_path / "l.json"]
    assert "\x1b" not in printed(capsys, *arguments, "--out", tmp_path).out
    found = Parsed(tmp_path / "report.html")
    assert not [tag for tag, each in found.tags if tag in ("script", "u") or "onerror" in each]
    assert {file.replace("\x1b", r"\x1b"), label} <= set(found.text)
    row = list(csv.DictReader(io.StringIO((tmp_path / "cases.csv").read_text())))[1]
    assert (row["id"], row["class"]) == (f"'{file}", f"'{label}")
    (truth / f"{file}.png").write_text("")
    assert "\x1b" not in refusal(capsys, *arguments)


@pytest.mark.parametrize(
    ("error", "status"), [(OSError("disk full"), 1), (KeyboardInterrupt(), 130)]
)
def test_outputs_are_whole_or_not_there(error, status, tmp_path, capsys, monkeypatch):
    arguments, out = ["score", *map(str, folders(tmp_path, CASES))], tmp_path / "out"
    printed(capsys, *arguments, "--out", out)
    before = {path: path.read_bytes() for path in out.iterdir()}

    def fail(*_):
        raise error

    monkeypatch.setattr(page, "to_html", fail)
    for folder in (out, tmp_path / "new/out"):
        assert main([*arguments, "--classes", "5", "--out", str(folder)]) == status
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    assert not (tmp_path / "new").exists()


def test_an_out_that_cannot_be_written_is_refused_before_the_work(tmp_path, capsys):
    (tmp_path / "file").touch()
    (tmp_path / "report.html").mkdir()
    assert "Cannot write into" in refusal(capsys, "score", "no", "no", "--out", tmp_path / "file")
    assert "report.html is a folder" in refusal(capsys, "score", "no", "no", "--out", tmp_path)


@pytest.mark.parametrize("way", ["plain", "detour", "link", "hard link", "linked folder"])
def test_an_input_is_never_written_over(way, tmp_path, capsys):
    run, link, columns = tmp_path / "run", tmp_path / "link", ("--truth", "target", "--pred", "id")
    (tmp_path / "a.csv").write_text("id,target\n0,0\n1,1\n")
    printed(capsys, "score", tmp_path / "a.csv", *columns, "--out", run)
    given, out, before = run / "cases.csv", run, (run / "cases.csv").read_bytes()
    if way == "detour":
        out = tmp_path / "new/../run"
    elif way == "linked folder":
        (out := link).symlink_to(run)
    elif way != "plain":
        (link.symlink_to if way == "link" else link.hardlink_to)(given)
        given = link
    assert "which this command reads" in refusal(capsys, "score", given, *columns, "--out", out)
    assert "which this command reads" in refusal(
        capsys, "score", "a", "b", "--labels", given, "--out", out
    )
    assert (run / "cases.csv").read_bytes() == before


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_someone_else_is_never_written_over(name, tmp_path, capsys):
    (tmp_path / name).write_text("mine")
    assert f"write over {tmp_path / name}" in refusal(capsys, "score", "a", "b", "--out", tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_compare(tmp_path, capsys):
    pred, truth = folders(tmp_path, CASES)
    for name, preds in (("a", pred), ("b", truth)):
        printed(capsys, "score", preds, truth, "--out", tmp_path / name)
    a, b = tmp_path / "a/report.npz", tmp_path / "b/report.npz"
    for key, options in (("iou", []), ("case_dice", ["--key", "case_dice"])):
        out = printed(capsys, "compare", a, b, *options).out
        assert out == f"{compare(*map(SegmentationReport.load, (a, b)), key)}\n"
        assert f"p = {2 / 2**8:.2g}: b is better" in out
    assert "'case_dice'" in refusal(capsys, "compare", a, b, "--key", "typo")
    assert "cases.csv is not a" in refusal(capsys, "compare", a, a.with_name("cases.csv"))
    assert "gone.npz" in refusal(capsys, "compare", a, tmp_path / "gone.npz")


def test_compare_takes_any_kind_of_report(tmp_path, capsys):
    for name, right in (("a", 10), ("b", 30)):
        report = ClassificationReport()
        report.update(np.arange(40) < right, np.ones(40, int))
        report.save(tmp_path / f"{name}.npz")
    out = printed(capsys, "compare", tmp_path / "a.npz", tmp_path / "b.npz").out
    assert out.startswith(f"f1: b - a = {60 / 70 - 20 / 50:+.4f}")

"""`deepml table`, from folds of masks to the paper."""

import csv
import json
import re

import numpy as np
import pytest
from command_output import printed
from mask_files import refusal, save

from deepml.__main__ import main
from deepml.reports import ClassificationReport, SegmentationReport, table

TRUTH = np.repeat([1, 2], 8)[None].repeat(2, 0)
# How many of each class's 8 columns a method loses, in each of ten cases.
LOST = {"U-Net": 3 + np.arange(10) % 3, "Ours": np.arange(10) % 2, "a&b": 2 + np.arange(10) % 4}
SITES = np.array(["Oslo", "=<R&D>"] * 5)
META = "case,age,Site\n" + "".join(f"c{n},,{site}\n" for n, site in enumerate(SITES)) + "other,1,\n"


def dice(lost):
    return np.mean(2 * (8 - lost) / (16 - lost))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    (root / "dataset.json").write_text('{"labels": {"background": 0, "liver": 1, "spleen": 2}}')
    (root / "meta.csv").write_text(META)
    for name, lost in LOST.items():
        for n in range(10):
            save(root / f"truth/c{n}.npy", TRUTH)
            save(root / f"{name}/fold_{n % 5}/c{n}.npy", TRUTH * (np.arange(16) % 8 >= lost[n]))
        given = root / "truth", "--labels", root / "dataset.json", "--out", root / name
        assert main(["score", *map(str, [*(root / name).glob("fold_*"), *given])]) == 0
    return root


def arguments(root, *more):
    models = (f"{name}={root / name}" for name in LOST)
    return "table", *models, "--keys", "case_dice", "--baseline", "U-Net", *more


def by_site(root):
    return "--subgroups", root / "meta.csv", "--by", "site"


def test_three_methods_of_five_folds_by_class(root, capsys):
    out = printed(capsys, *arguments(root, "--by-class", "--format", "latex")).out
    reports = {name: SegmentationReport.load(root / name / "report.npz") for name in LOST}
    assert out.startswith(table(reports, "case_dice", baseline="U-Net", by_class=True).to_latex())
    assert re.search(r"(?s)liver.*spleen", out)
    assert re.search(rf"liver .*textbf{{{dice(LOST['Ours']):.3f}}}", out)
    assert "paired permutation test" in out
    assert re.search(r"Unit: pixels\..*Version: deepml", out, re.S)


@pytest.mark.parametrize("keys", ["dice,case_dice,iou", "case_dice"])
def test_a_table_names_the_scores_that_are_no_mean_over_cases(keys, root, capsys):
    out = printed(capsys, "table", root / "Ours", "--keys", keys).out
    pooled = re.findall("For (.*), the counts of all images are pooled", out)
    assert pooled == (["Dice and IoU"] if "iou" in keys else [])


def test_each_subgroup_has_its_own_baseline(root, capsys):
    found = json.loads(printed(capsys, *arguments(root, *by_site(root), "--format", "json")).out)
    assert len(found["rows"]) == 6
    for row in found["rows"]:
        own, base = (dice(LOST[name][row["subgroup"] == SITES]) for name in (row["model"], "U-Net"))
        assert (row["value"], row["samples"]) == (pytest.approx(own), 5)
        if row["model"] != "U-Net":
            assert (row["difference"], row["paired"]) == (pytest.approx(own - base), True)
    assert found["settings"]["unit"] == "pixels"


@pytest.mark.parametrize(
    ("format", "site"),
    [
        ("text", "site: =<R&D> (n = 5)"),
        ("markdown", "site: =&lt;R&amp;D&gt; (n = 5)"),
        ("html", "site: =&lt;R&amp;D&gt; (n = 5)"),
        ("latex", r"site: =\textless{}R\&D\textgreater{} (n = 5)"),
        ("csv", '"\'=<R&D>",'),
    ],
)
def test_blocks_in_each_format(format, site, root, capsys):
    out = printed(capsys, *arguments(root, *by_site(root), "--cell", "sd", "--format", format)).out
    assert site in out
    assert (
        f"{np.std(2 * (8 - LOST['U-Net'][::2]) / (16 - LOST['U-Net'][::2]), ddof=1):.3f}"[:-1]
        in out
    )
    assert out.count("begin{tabular}") + out.count("<table") <= 1


def test_seeds_and_the_usual_key(root, capsys):
    seeds = f"{root / 'U-Net'}+{root / 'a&b/report.npz'}"
    out = printed(capsys, "table", f"mean={seeds}", root / "Ours", "--format", "csv").out
    mean, ours = csv.DictReader(out.splitlines())
    assert (mean["key"], mean["runs"], ours["model"]) == ("iou", "2", str(root / "Ours"))
    assert float(mean["value"]) == pytest.approx(1 - np.mean([LOST["U-Net"], LOST["a&b"]]) / 8)
    assert printed(capsys, "compare", seeds, root / "Ours").out.startswith("iou: b - a = +")


def test_ids_that_are_numbers_and_a_model_that_lacks_a_subgroup(tmp_path, capsys):
    for name, samples in ("few", 4), ("all+more", 8):
        report = ClassificationReport()
        report.update(np.arange(samples) != 1, np.ones(samples, int))
        report.save(tmp_path / name)
    (tmp_path / "meta.csv").write_text(
        "id;site\n" + "".join(f"{n};{9 + n // 4}\n" for n in range(8))
    )
    given = *by_site(tmp_path), "--baseline", "a", "--keys", "accuracy", "--format", "json"
    out = printed(capsys, "table", f"a={tmp_path}/few", f"b={tmp_path}/all+more", *given).out
    rows = [(row["subgroup"], row["model"], row["value"]) for row in json.loads(out)["rows"]]
    assert rows == [("9", "a", 0.75), ("9", "b", 0.75), ("10", "b", 1)]


@pytest.mark.parametrize(
    ("meta", "said"),
    [
        (META.replace("c3,", "c3.npy,"), "no 'site' for 1 id of U-Net: 'c3'"),
        (
            META.replace("c4,,Oslo", "c4,,"),
            "no 'site' for 1 id of U-Net: 'c4'. Fill in the empty cells, as in row 6",
        ),
        (META.replace("c3,", "c1,"), "row 5: the id 'c1' is also in row 3"),
        (META.replace("Site", "place"), "no column 'site', only 'case', 'age', 'place'"),
    ],
)
def test_a_fault_in_the_subgroups(meta, said, root, tmp_path, capsys):
    (tmp_path / "meta.csv").write_text(meta)
    assert said in refusal(capsys, *arguments(root, *by_site(tmp_path)))


def test_faults_of_the_arguments(root, capsys, monkeypatch):
    assert "go together" in refusal(capsys, *arguments(root, "--by", "site"))
    assert "truth/report.npz is not there" in refusal(capsys, "table", root / "truth")
    assert "Two models are named 'a'" in refusal(capsys, "table", *[f"a={root / 'Ours'}"] * 2)
    assert "baseline must be" in refusal(
        capsys, *arguments(root, *by_site(root), "--baseline", "x")
    )
    monkeypatch.setattr("deepml._command.saved.MOST_SUBGROUPS", 1)
    assert "the limit is 1" in refusal(capsys, *arguments(root, *by_site(root)))


def test_reports_in_other_units(root, tmp_path, capsys):
    both = root / "Ours/fold_0", root / "truth", "--missing", "skip", "--metrics", "hd"
    printed(capsys, "score", *both, "--out", tmp_path / "a")
    printed(capsys, "score", *both, "--spacing", "2,2", "--out", tmp_path / "b")
    for command, flag in ("table", "--keys"), ("compare", "--key"):
        given = command, tmp_path / "a", tmp_path / "b", flag
        assert "hd in mm and in pixels" in refusal(capsys, *given, "hd")
        assert "Unit" not in printed(capsys, *given, "iou").out


def test_one_folder_in_two_units(tmp_path, capsys):
    for name in "a.nii", "b.npy":
        save(tmp_path / name, np.uint8(TRUTH[..., None]))
    said = refusal(capsys, "score", tmp_path, tmp_path, "--metrics", "hd")
    assert "a is measured in mm, and b in pixels" in said


@pytest.mark.parametrize(
    ("ids", "meta"),
    [
        ("1 2", '"","id","site"\n"1",2,"b"\n"2",1,"a"'),
        ("0 1", "Unnamed: 0,id,site\n0,1,b\n1,0,a"),
        ("0 1", ",site\n0,a\n1,b"),
        ("x y", ",age,site\nx,3,a\ny,3,b"),
        ("-abc =d", "id,site\n'-abc,a\n=d,b"),
    ],
)
def test_the_ids_of_subgroups(ids, meta, tmp_path, capsys):
    report = ClassificationReport()
    report.update([1, 0], [1, 1], ids=ids.split())
    report.save(tmp_path / "report.npz")
    (tmp_path / "meta.csv").write_text(meta)
    out = printed(capsys, "table", tmp_path, *by_site(tmp_path), "--format", "json").out
    assert {row["subgroup"]: row["value"] for row in json.loads(out)["rows"]} == {"a": 1, "b": 0}


def test_a_csv_of_predictions_is_sent_to_score_first(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("truth,guess\ncat,dog\n")
    assert main(["compare", str(path), str(path)]) == 1
    assert "what `deepml score --out DIR` writes" in capsys.readouterr().err

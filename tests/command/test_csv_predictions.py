"""`deepml score results.csv`, against scikit-learn."""

import csv
import json
import re

import numpy as np
import pytest
from command_output import Parsed, as_json, printed, values
from mask_files import refusal
from scipy.special import softmax
from sklearn import metrics

from deepml._readers import predictions, text
from deepml.reports import ClassificationReport, compare

RANDOM = np.random.default_rng(0)
TRUE = RANDOM.integers(3, size=40)
LOGITS = RANDOM.normal(size=(40, 3)) + np.eye(3)[TRUE]
CHANCES, OTHER = softmax(LOGITS, 1), np.where(RANDOM.random(40) < 0.7, TRUE, 0)
CLEAN = (
    "file,True label,guess,p\na,NA,NA,0.5\nb,01,1,0.25\nc,1,1,1e-3\nd,é,é,1\nf,é,NA,1\ne,01,01,0\n"
)
COLUMNS = "--truth", "True label", "--pred", "guess", "--id", "file"


@pytest.fixture
def sheet(tmp_path):
    def written(content=None, **columns):
        with (tmp_path / "results.csv").open("w", encoding="utf-8", newline="") as file:
            rows = zip(*(np.asarray(each).tolist() for each in columns.values()), strict=True)
            file.write(content) if content is not None else csv.writer(file).writerows(
                [columns, *rows]
            )
        return tmp_path / "results.csv"

    return written


def expected(true, pred, chances=None):
    average = "macro" if true.max() > 1 else "binary"
    found = {"accuracy": (true == pred).mean(), "f1": metrics.f1_score(true, pred, average=average)}
    if chances is not None:
        hot = np.eye(3)[true] if chances.ndim == 2 else true
        found["auroc"] = metrics.roc_auc_score(hot, chances)
        found["ap"] = metrics.average_precision_score(hot, chances)
    return found


def assert_values(contents, wanted):
    assert {key: values(contents)[key] for key in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize("has_pred", [False, True])
@pytest.mark.parametrize(
    ("labels", "columns", "scores"),
    [
        (["wildcat", "cat", "big dog"], ["p_wildcat", "P_Cat", "p_big_dog"], CHANCES),
        (["11", "1", "0"], ["s11", "s1", "s0"], LOGITS),
        (["0", "1", "2"], ["p10", "p1", "p2"], CHANCES),
        (["0", "1", "2"], ["p1", "p2", "p3"], CHANCES),
        (["0", "2", "1"], ["class_0_prob", "class_2_prob", "class_1_prob"], CHANCES),
        (["2", "1", "0"], ["P(2)", "P(1)", "P(0)"], CHANCES),
        (["1", "0", "2"], ["p_1.0", "p_0.0", "p_2.0"], CHANCES),
        (["1", "2", "3"], ["p_1.0", "p_2.0", "p_3.0"], CHANCES),
        (["2", "0", "1"], ["2_fox", "0_cat", "1_dog"], CHANCES),
        (["dog", "cat", "fox"], ["dog_score", "cat_score", "fox_score"], CHANCES),
    ],
)
def test_a_column_of_scores_for_each_label(labels, columns, scores, has_pred, sheet, capsys):
    names = np.array(labels)
    guess = np.append(TRUE[:2], scores.argmax(1)[2:]) if has_pred else scores.argmax(1)
    path = sheet(y=names[TRUE], guess=names[guess], **dict(zip(columns, scores.T, strict=True)))
    given = ["--scores", ",".join(columns), *(["--pred", "guess"] if has_pred else [])]
    found = as_json(capsys, "score", path, "--truth", "y", *given)
    assert_values(found, expected(TRUE, guess, CHANCES))
    assert {row["class"]: row["samples"] for row in found["classes"]} == dict(
        zip(labels, np.bincount(TRUE), strict=True)
    )


def test_a_column_of_scores_for_a_label_that_no_row_has(sheet, capsys):
    path = sheet(y=["a", "b"], p_a=[0.8, 0.1], p_b=[0.1, 0.2], p_c=[0.1, 0.7])
    found = as_json(capsys, "score", path, "--truth", "y", "--scores", "p_c,p_a,p_b")
    assert [(row["class"], row["f1"]) for row in found["classes"]] == [("a", 1), ("b", 0), ("c", 0)]


@pytest.mark.parametrize(
    "given",
    [
        "--truth y --scores p",
        "--truth y --scores margin",
        "--truth floats --scores p --pred decided",
        "--truth name --scores p --positive ill",
        "--truth name --scores z_well,z_ill --positive ill",
        "--truth y --scores q,p",
    ],
)
def test_binary_tasks(given, sheet, capsys):
    true, margin = (TRUE == 1) * 1, LOGITS[:, 1] - LOGITS[:, 0]
    p = 1 / (1 + np.exp(-margin))
    truths = {"y": true, "floats": true * 1.0, "name": np.where(true, "ill", "well")}
    logits = {"z_well": LOGITS[:, 0], "z_ill": LOGITS[:, 1], "margin": margin}
    path = sheet(**truths, **logits, p=p, q=1 - p, decided=(p > 0.5) * 1)
    assert_values(as_json(capsys, "score", path, *given.split()), expected(true, margin > 0, p))


@pytest.mark.parametrize(
    ("true", "guess", "recalls"),
    [
        ("0 0 1 1", "-0.0 0.0 1.0 -0.0", {"1": 0.5}),
        ("0.000000e+00 1.000000e+00", "0 1", {"1": 1}),
        ("-1 +1 +1", "-1.0 1.0 ?", {"1": 0.5, "-1": 1, "?": 0}),
        ("1 1.5 2", "1.0 1.5 2.0", {"1": 1, "1.5": 1, "2": 1}),
        ("250.1 250.10 250.0", "250.1 250.1 250.0", {"250.1": 1, "250.10": 0, "250.0": 1}),
        ("250.0 250.00 250.1", "250.0 250.0 250.1", {"250.0": 1, "250.00": 0, "250.1": 1}),
        ("1E1 10", "10 10", {"1E1": 0, "10": 1}),
    ],
)
def test_whole_numbers_are_compared_as_numbers(true, guess, recalls, sheet, capsys):
    path = sheet(y=true.split(), guess=guess.split())
    found = as_json(capsys, "score", path, "--truth", "y", "--pred", "guess")
    assert {row["class"]: row["recall"] for row in found["classes"]} == recalls


@pytest.mark.parametrize(
    ("labels", "columns"), [("0 1", "p0 p1"), ("inactive active", "p_inactive p_active")]
)
def test_the_other_labels_column_is_refused(labels, columns, sheet, capsys):
    labels, (wrong, right), p = np.array(labels.split()), columns.split(), CHANCES[:, 1]
    true = (TRUE == 1) * 1
    path = sheet(y=labels[true], model0=p, model1=p / 2, **{wrong: (1 - p).round(2), right: p})
    given = "score", path, "--truth", "y", "--positive", labels[1], "--scores"
    assert f"Pass --scores {right!r}" in refusal(capsys, *given, wrong)
    for column in (right, "model0"):
        assert_values(as_json(capsys, *given, column), {"auroc": metrics.roc_auc_score(true, p)})


@pytest.mark.filterwarnings("always::deepml._warnings.DeepmlWarning")
def test_scores_that_contradict_the_predictions(sheet, capsys):
    def said(scores, **columns):
        given = "--truth", "y", "--pred", "guess", "--scores", scores
        return printed(capsys, "score", sheet(**columns), *given).err

    p = (np.arange(100) + 0.25) / 100
    assert not said("p", y=p.round(), guess=(p > 0.2) * 1, p=p)
    # The confidence in the predicted label: no cut beats calling the 10 positives negative.
    p = np.append(p[:45].repeat(2), p[50::5])
    assert "in 10.0% of the rows" in said("p", y=p.round(), guess=p.round(), p=np.maximum(p, 1 - p))
    guess = CHANCES.argmax(1)
    swapped = dict(zip(["p1", "p0", "p2"], CHANCES.T, strict=True))
    assert f"in {(guess < 2).mean():.1%} of" in said("p0,p1,p2", y=TRUE, guess=guess, **swapped)


def test_predicted_labels_need_no_threshold(sheet, capsys):
    path = sheet(y=[0, 1], guess=[0, 0], p=[0.1, 0.6])
    found = as_json(capsys, "score", path, "--truth", "y", "--pred", "guess", "--scores", "p")
    assert_values(found, {"accuracy": 0.5, "auroc": 1})
    assert "above 0.5" not in found["convention"]


def test_two_other_labels_are_two_classes(sheet, capsys):
    path = sheet(y=list("aabb"), guess=list("abbb"))
    found = as_json(capsys, "score", path, "--truth", "y", "--pred", "guess")
    assert values(found)["f1"] == pytest.approx((2 / 3 + 4 / 5) / 2)


def test_regression(sheet, capsys, tmp_path):
    true, pred = np.array([1, 2, 4, 8.5]), np.array([1.5, 2, -1, 8])
    given = ["--truth", "y", "--pred", "guess", "--regression", "--out"]
    found = as_json(capsys, "score", sheet(y=true, guess=pred), *given, tmp_path)
    assert_values(found, {"mae": 1.5, "r2": metrics.r2_score(true, pred)})
    assert "|row 4|4|-1|-5|" in "|".join(Parsed(tmp_path / "report.html").text)


def test_the_report_is_the_one_that_python_gives(sheet, capsys, tmp_path):
    ids, groups = [f"{n:02}" for n in range(40)], [f"p{n // 4}" for n in range(40)]
    path = sheet(file=ids, patient=groups, y=TRUE, guess=OTHER)
    given = ["--truth", "y", "--pred", "guess", "--id", "file", "--group", "patient", "--out"]
    found = as_json(capsys, "score", path, *given, tmp_path)
    by_hand = ClassificationReport(3)
    by_hand.update(OTHER, TRUE, ids, groups)
    assert found["summary"] == by_hand.to_dict()["summary"]
    assert (
        compare(by_hand, ClassificationReport.load(tmp_path / "report.npz"), "f1").difference == 0
    )
    assert (tmp_path / "cases.csv").read_text() == by_hand.to_csv(per="sample")


@pytest.mark.parametrize("naming", [[], ["--id", "file", "--group", "patient"]])
def test_labels_that_only_one_model_predicts(naming, sheet, capsys, tmp_path):
    true, guess = np.array(["cat", "dog", "fox"])[[TRUE, OTHER]]
    preds = {"a": ["?", *guess[1:]], "b": guess, "c": [*true[:-2], "zebu", "eel"]}
    named = {"y": true, "file": np.arange(40)[::-1], "patient": np.arange(40) // 4}
    named |= zip(["cat", "dog", "fox"], np.eye(3)[OTHER].T, strict=True)
    for model, pred in preds.items():
        given = "--truth", "y", "--pred", "guess", *naming, "--out", tmp_path / model
        scores = ["--scores", "cat,dog,fox"] if model == "b" else []
        said = as_json(capsys, "score", sheet(guess=pred, **named), *given, *scores)["settings"]
        assert ("'eel', 'zebu'" in said.get("only_predicted", "")) == (model == "c")
        assert ("order of the rows" in said["ids"]) == (not naming)
    models = [f"{model}={tmp_path / model}" for model in preds]
    found = printed(capsys, "table", *models, "--baseline", "b", "--format", "json").out
    f1 = {model: metrics.f1_score(true, pred, average="macro") for model, pred in preds.items()}
    rows = json.loads(found)["rows"]
    assert {row["model"]: row["value"] for row in rows} == pytest.approx(f1)
    assert rows[0]["paired"]
    assert rows[2]["paired"]
    compared = printed(capsys, "compare", tmp_path / "a", tmp_path / "c").out
    assert f"{f1['c'] - f1['a']:+.4f}" in compared

    other = sheet(y=["cat", "dog"], guess=["cat", "dog"])
    printed(capsys, "score", other, "--truth", "y", "--pred", "guess", "--out", tmp_path / "d")
    assert "Only one has 'fox'" in refusal(capsys, "compare", tmp_path / "b", tmp_path / "d")


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";").replace(";p\n", ";p, of 1\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "Excel": "\ufeff" + CLEAN.replace("\n", ",,\r\n") + ",,,,,\r\n",
    "empty rows": "\n,,,\n" + CLEAN.replace("\n", "\n \n"),
    "names": CLEAN.replace("file,True label,guess", " FILE ,true_label,Guess "),
    "quotes": re.sub(r"[^,\n]+", r' "\g<0>"', CLEAN),
    "joined files": CLEAN.replace("\nc,", "\nfile,True label,guess,p\nc,"),
    "a delimiter in a name": CLEAN.replace(",p\n", ',"p; a; b; c; d; e"\n'),
    "and without quotes": CLEAN.replace(",p\n", ",p; a; b; c; d; e\n"),
    "a line break in the first name": CLEAN.replace("file", '"\nfi\nle"'),
    "a long cell": CLEAN.replace("0.25", "x" * 140_000),
    "a parted accent": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_a_csv(form, sheet, capsys):
    found = as_json(capsys, "score", sheet(FORMS[form]), *COLUMNS)
    recalls = {row["class"]: row["recall"] for row in found["classes"]}
    assert recalls == {"1": 1, "01": 0.5, "NA": 1, "é": 0.5}


NUMBERS = "--truth", "p", "--pred", "p", "--regression"


@pytest.mark.parametrize(
    ("content", "given", "said"),
    [
        (CLEAN.replace("guess", "y"), COLUMNS, "no column 'guess', only 'file', 'True label', 'y'"),
        (CLEAN.replace(",p\n", ",guess\n"), COLUMNS, "2 columns named 'guess'"),
        ("Results\n" + CLEAN, COLUMNS, "remove any title"),
        ("Results,,,\n" + CLEAN, COLUMNS, "remove any title"),
        (CLEAN.replace("\nc,1,1", "\n\nc,1, "), COLUMNS, "row 5: 'guess' is empty"),
        (CLEAN.replace("d,", "b,"), COLUMNS, "row 5: the id 'b' is also in row 3"),
        (CLEAN.replace(".", ","), COLUMNS, "row 2: 5 cells .* decimals with a point"),
        (CLEAN.replace(",", ";").replace(".", ","), NUMBERS, "row 2: .*'0,5'.* with a point"),
        (CLEAN.replace("0.25", "nan"), NUMBERS, "row 3: 'p' is 'nan'"),
        (CLEAN.replace(",0.25", ""), NUMBERS, "row 3: 'p' is empty"),
        (CLEAN.replace("c,1", 'c,"1'), COLUMNS, "row 4: .* quotes"),
        (CLEAN.partition("\n")[0], COLUMNS, "no row below its header"),
        (CLEAN, ("--truth", "guess", "--pred", "p"), "Pass --regression"),
        (CLEAN, ("--truth", "guess", "--scores", "p"), "Name the positive one"),
        (CLEAN, (*COLUMNS, "--positive", "1"), "must name one of two labels"),
        ("y,a,b\ncat,0,1\ndog,1,0", ("--truth", "y", "--scores", "a,b"), "none for 'cat', 'dog'"),
        ("y,a\n0,0\n1,NA", ("--truth", "y", "--pred", "a"), "row 3: 'a' is 'NA'.* missing"),
        ("y,a\n0,0\n#N/A,1", ("--truth", "y", "--pred", "a"), "row 3: 'y' is '#N/A'"),
        ("y,a\n0,nan\n1,1.0", ("--truth", "y", "--pred", "y", "--group", "a"), "row 2: 'a' is"),
        ("y,a\ncat,0\ndog,1", ("--truth", "y", "--pred", "a"), "share no label"),
        ("p,q\n1.004,\n2,\n4,\n7,", NUMBERS, "row 5 is the sum"),
        (CLEAN, ("--pred", "guess"), "one CSV with --truth"),
        (CLEAN, (*COLUMNS, "--ignore", "0"), "--ignore is no option for a CSV"),
        (CLEAN, ("other.csv", *COLUMNS), "A CSV stands alone"),
    ],
)
def test_a_fault_is_named(content, given, said, sheet, capsys):
    assert re.search(said, refusal(capsys, "score", sheet(content), *given))


def test_another_encoding_and_the_limits(sheet, capsys, monkeypatch):
    path = sheet(CLEAN)
    monkeypatch.setattr(predictions, "MOST_CLASSES", 3)
    assert "has 4 labels, and the limit is 3" in refusal(capsys, "score", path, *COLUMNS)
    path.write_text(CLEAN, "utf-16")
    assert "Save it as CSV in UTF-8" in refusal(capsys, "score", path, *COLUMNS)
    monkeypatch.setattr(text, "MOST_BYTES", 10)
    assert "the limit is 10." in refusal(capsys, "score", path, *COLUMNS)


@pytest.mark.filterwarnings("always::deepml._warnings.DeepmlWarning")
@pytest.mark.parametrize(
    ("content", "given", "said"),
    [
        ("a,A\nb,b", [], "different classes"),
        ("a,a.\nb,b", [], "different classes"),
        ("a,0\na,1", [], "share no label"),
    ],
)
def test_cells_that_may_be_meant_otherwise(content, given, said, sheet, capsys):
    path = sheet(f"y,guess\n{content}")
    assert said in printed(capsys, "score", path, "--truth", "y", "--pred", "guess", *given).err


@pytest.mark.filterwarnings("always::deepml._warnings.DeepmlWarning")
@pytest.mark.parametrize(
    ("column", "scores", "said"),
    [
        ("p", [3, 97.5], "^$"),
        ("p", [-3, 97.5], "^$"),
        ("P Ill", [0.1, 0.9], "score of 'not ill', but is named after 'ill'"),
        ("p_not_ill", [0.1, 0.9], "^$"),
        ("skill", [0.1, 0.9], "^$"),
    ],
)
def test_scores_that_may_be_meant_otherwise(column, scores, said, sheet, capsys):
    path = sheet(y=["ill", "not ill"], **{column: scores})
    given = "--truth", "y", "--scores", column, "--positive", "not ill"
    assert re.search(said, printed(capsys, "score", path, *given).err)


def test_the_page_names_the_surest_mistakes_and_cells_stay_text(sheet, capsys, tmp_path):
    bad, ids = "=1+1<script>\x1b[2J", ["@a", "<u>", "c"]
    path = sheet(**{"<s>": ids}, y=[bad, "well", "well"], p=[0.4, 0.9, 0.1])
    given = "--truth", "y", "--scores", "p", "--id", "<s>", "--positive", bad, "--out", tmp_path
    assert "\x1b" not in printed(capsys, "score", path, *given).out
    found, shown = Parsed(tmp_path / "report.html"), bad.replace("\x1b", r"\x1b")
    assert not {tag for tag, _ in found.tags} & {"script", "u", "s"}
    assert f"<u>|well|{shown}|0.9000|@a|{shown}|well|0.6000" in "|".join(found.text)
    assert f'"\'@a","","\'{bad}"' in (tmp_path / "cases.csv").read_text()

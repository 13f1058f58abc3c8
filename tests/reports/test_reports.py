import json
import math
import zipfile
from pathlib import Path

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from registry import binary, fed, labels, masks, multiclass
from scipy import special, stats

from deepml.reports import ClassificationReport, SegmentationReport, compare


def segmented(samples=60, seed=0, **names):
    batch = masks(samples, np.random.default_rng(seed))
    report = SegmentationReport(4, ignore_index=255)
    report.update(*batch, **names)
    return report, *(part.numpy() for part in batch)


def mean_iou(matrices):
    matrix = matrices.sum(0)
    return (matrix.diagonal() / (matrix.sum(0) + matrix.sum(1) - matrix.diagonal())).mean()


def matrices_of(preds, target):
    pairs = (labels(p[None], t[None]) for p, t in zip(preds, target, strict=True))
    return np.array([sk.confusion_matrix(*pair, labels=range(4)) for pair in pairs])


def jackknife_error(statistic, units):
    without = [statistic(np.delete(np.arange(units), unit)) for unit in range(units)]
    return np.std(without) * math.sqrt(units - 1)


def test_segmentation_scores():
    report, preds, target = segmented(25)
    pair = labels(preds, target)
    images = [labels(p[None], t[None]) for p, t in zip(preds, target, strict=True)]
    each = [sk.jaccard_score(t, p, labels=np.unique(t), average="macro") for t, p in images]
    wanted = {
        "iou": sk.jaccard_score(*pair, average="macro"),
        "dice": sk.f1_score(*pair, average="macro"),
        "pixel_accuracy": sk.accuracy_score(*pair),
        "class_accuracy": sk.balanced_accuracy_score(*pair),
        "frequency_weighted_iou": sk.jaccard_score(*pair, average="weighted"),
        "iou_by_image": np.mean(each),
        "iou_worst_decile": np.mean(sorted(each)[:3]),
    }
    assert {key: report.compute()[key] for key in wanted} == pytest.approx(wanted)
    assert dict(report.worst(3)) == pytest.approx({i: each[i] for i in np.argsort(each)[:3]})


def test_binary_images_by_hand():
    report = SegmentationReport(ignore_index=9, class_names=["lesion"])
    cases = {
        "both empty": ([0, 0], [0, 0]),
        "false alarm": ([1, 0], [0, 0]),
        "half": ([1, 0], [1, 1]),
        "missed": ([0, 0], [0, 1]),
        "void": ([1, 1], [9, 9]),
    }
    for name, (preds, target) in cases.items():
        report.update([preds], [target], ids=name)
    assert report.worst() == [("false alarm", 0), ("missed", 0), ("half", 0.5), ("both empty", 1)]
    assert report.worst(of_class="lesion") == report.worst(of_class=1) == report.worst(3)
    assert (report.compute()["iou_by_image"], report.compute()["iou_by_class"]) == (3 / 8, 1 / 4)
    (row,) = report.to_dict()["classes"]
    wanted = {
        "class": "lesion",
        "iou": 1 / 4,
        "pixels": 3,
        "images": 2,
        "missed": 1,
        "hallucinated": 1,
    }
    assert {key: row[key] for key in wanted} == wanted


@pytest.mark.parametrize("level", [0.95, 0.8])
def test_on_many_images_an_interval_is_the_textbooks(level):
    report, *batch = segmented(300)
    matrices = matrices_of(*batch)
    error = jackknife_error(lambda rows: mean_iou(matrices[rows]), 300)
    value, *ends = report.interval("iou", level=level)
    assert value == pytest.approx(mean_iou(matrices))
    assert ends == pytest.approx(stats.t.interval(level, 299, value, error), abs=error / 5)


def test_every_score_of_a_resample_is_that_of_its_images():
    for report, batch in (
        (SegmentationReport(4, ignore_index=255), masks(33, np.random.default_rng(0))),
        (ClassificationReport(4, ignore_index=255), multiclass(33, np.random.default_rng(0))),
        (ClassificationReport(3, False), binary(33, np.random.default_rng(0), (3,))),
    ):
        rows = np.random.default_rng(5).integers(33, size=33)
        weights = torch.from_numpy(np.bincount(rows, minlength=33))[None].double()
        scores = fed(report.clone(), batch)._snapshot().scores
        for key, wanted in report(*(part[rows] for part in batch)).items():
            assert scores[key].under(weights).overall == pytest.approx(wanted.item()), key


def test_groups_are_resampled_whole():
    report, preds, target = segmented(30)
    thrice = SegmentationReport(4, ignore_index=255)
    for _ in range(3):
        thrice.update(preds, target, groups=torch.arange(30))
    assert thrice.interval("iou") == pytest.approx(report.interval("iou"))
    assert math.isnan(segmented(3, groups=["one"] * 3)[0].interval("iou").low)


def test_the_order_of_arrival_changes_no_interval():
    ids = [Path(f"{index}.png") for index in range(20)]
    report, preds, target = segmented(20, ids=ids)
    backwards = SegmentationReport(4, ignore_index=255)
    for row in reversed(range(20)):
        backwards.update(preds[row, None], target[row, None], ids=np.array([f"{row}.png"]))
    assert backwards.to_dict() == report.to_dict()
    result = compare(report, backwards, "dice")
    assert (result.difference, result.low, result.high, result.p_value) == (0, 0, 0, 1)


def test_positions_follow_the_turns_of_the_processes(monkeypatch):
    shards = [ClassificationReport(), ClassificationReport()]
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for rank, preds in enumerate(([1, 0, 1], [1, 1])):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        shards[rank].update(preds, [1] * len(preds))
    monkeypatch.undo()
    shards[1].merge_state(shards[0])
    assert shards[1].worst(1) == [(2, 0)]


def test_a_class_found_only_in_the_wrong_place_is_missed():
    (row,) = fed(SegmentationReport(), ([[1, 0]], [[0, 1]])).to_dict()["classes"]
    assert (row["missed"], row["hallucinated"]) == (1, 0)


def test_compare_is_paired():
    a, preds, target = segmented()
    worse = preds.copy()
    worse[:20, 1] -= 1
    worse[7] *= -1
    b = fed(SegmentationReport(4, ignore_index=255), (worse, target))
    first, second = matrices_of(preds, target), matrices_of(worse, target)
    result = compare(a, b, "iou")
    assert result.difference == pytest.approx(mean_iou(second) - mean_iou(first))
    error = jackknife_error(lambda rows: mean_iou(second[rows]) - mean_iou(first[rows]), 60)
    # One image got far worse, which stretches that side.
    assert 1 < (result.difference - result.low) / (2 * error) < 1.6
    assert result.high - result.difference == pytest.approx(2 * error, rel=0.05)
    assert result.regressions[0][0] == 7
    assert (result.p_value < 0.05) == (result.high < 0)


def test_regressions_follow_the_key():
    target = [[0] * 8 + [1] * 2]
    a, b = (
        fed(SegmentationReport(2), (preds, target)) for preds in ([[0] * 5 + [1] * 5], [[0] * 10])
    )
    assert compare(a, b, "pixel_accuracy").regressions == []
    assert compare(a, b, "iou").regressions == [(0, pytest.approx(2 / 5 - (5 / 8 + 2 / 5) / 2))]


@pytest.mark.parametrize(
    ("target", "words"), [([0] * 29, "too narrow"), ([0] * 30 + [1], "the 1 of")]
)
def test_a_small_sample_gets_a_warning(target, words):
    assert words in fed(ClassificationReport(3), (target, target)).to_dict()["convention"]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: segmented(5, ids=[0, 1, 2, 3, 9])[0], r"ids: 1 are only in a, such as \[4\]"),
        (lambda: segmented(5, seed=1)[0], "targets of 5 samples"),
        (lambda: segmented(5, groups=range(5))[0], "groups"),
        (lambda: SegmentationReport(4), r"ignore_index: \[255\] and \[\]"),
        (lambda: ClassificationReport(4), "Cannot compare"),
    ],
)
def test_compare_names_the_difference(other, message):
    with pytest.raises(ValueError, match=message):
        compare(segmented(5)[0], other(), "iou")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"ids": ["c", "c"]}, "Duplicate id 'c'"),
        ({"ids": ["c", "a"]}, "Duplicate id 'a'"),
        ({"ids": ["c"]}, "1 ids for a batch of 2"),
        ({"ids": [0.5, 1.5]}, "integers, strings or paths"),
        ({}, "every batch or with none"),
        ({"ids": ["c", "d"], "groups": [0, 0]}, "every batch or with none"),
    ],
)
def test_bad_names_are_refused_and_lose_nothing(names, message):
    report, *batch = segmented(2, ids=["a", "b"])
    with pytest.raises(ValueError, match=message):
        report.update(*batch, **names)
    report(*batch, ids=["c", "d"])
    assert sorted(dict(report.worst())) == ["a", "b", "c", "d"]
    report.reset()
    report.update(*batch, ids=["a", "b"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "miou"}, "'iou', 'dice'"),
        ({"key": "iou", "level": 95}, "between 0 and 1"),
        ({"key": "iou", "of_class": 4}, "0 to 3"),
        ({"key": "iou", "of_class": "cat"}, "of_class"),
    ],
)
def test_bad_questions(options, message):
    with pytest.raises(ValueError, match=message):
        segmented(3)[0].interval(**options)


def test_classification_equals_scikit_learns_report():
    preds, target = (part.numpy() for part in multiclass(90, np.random.default_rng(0), void=False))
    report = fed(ClassificationReport(4, class_names=list("abcd")), (preds, target))
    guess, contents = preds.argmax(1), report.to_dict()
    wanted = sk.classification_report(target, guess, target_names=list("abcd"), output_dict=True)
    for row in contents["classes"]:
        got = [row[key] for key in ("precision", "recall", "f1", "samples")]
        assert got == pytest.approx(list(wanted[row["class"]].values()))
    for suffix, average in (("", "macro avg"), ("_weighted", "weighted avg")):
        got = [report.compute()[key + suffix] for key in ("precision", "recall", "f1")]
        assert got == pytest.approx(list(wanted[average].values())[:3])
    found = stats.binomtest(sum(guess[target == 2] == 2), sum(target == 2))
    assert report.interval("recall", of_class="c")[1:] == pytest.approx(found.proportion_ci())

    confidence = special.softmax(preds.astype(float), 1).max(1) * (guess != target)
    row = confidence.argmax()
    first = row, "abcd"[target[row]], "abcd"[guess[row]], pytest.approx(confidence[row])
    assert report.mistakes(1) == [first]
    off_diagonal = sk.confusion_matrix(target, guess) * (1 - np.eye(4))
    assert [each.samples for each in report.confusions(3)] == sorted(off_diagonal.flat)[:-4:-1]


def test_multilabel_mistakes_by_hand():
    report = ClassificationReport(2, False, class_names=["sea", "sky"])
    report.update([[0.75, 0.125], [0.75, 0.75]], [[0, 1], [1, 1]], ids=["x", "y"])
    assert report.mistakes() == [("x", "sky", "not sky", 0.875), ("x", "not sea", "sea", 0.75)]
    assert report.worst() == [("x", 0), ("y", 1)]
    with pytest.raises(ValueError, match="SegmentationReport"):
        report.update(torch.zeros(1, 2, 3), torch.zeros(1, 2, 3), ids=["z"])


@pytest.mark.parametrize("kind", [SegmentationReport, ClassificationReport])
@pytest.mark.parametrize("samples", [0, 9])
def test_save_and_load(kind, samples, tmp_path):
    report = kind(3, False, threshold=[0.2, 0.5, 0.7], class_names=["猫", "a\nb", "=1"], absent=0)
    batch = binary(samples, np.random.default_rng(0), (3,))
    report.update(*batch, ids=[f"é{i}" for i in range(samples)], groups=np.arange(samples) // 2)
    report.save(tmp_path / "report")
    loaded = kind.load(tmp_path / "report")
    assert (str(loaded), loaded.worst()) == (str(report), report.worst())
    assert loaded.confusion_matrix.equal(report.confusion_matrix)
    assert [path.name for path in tmp_path.iterdir()] == ["report"]


def rewritten(change):
    return lambda path: np.savez(path, **change(dict(np.load(path))))


def new_header(old, new):
    return rewritten(lambda arrays: arrays | {"header": arrays["header"].item().replace(old, new)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "damaged"),
        (lambda path: path.write_text("iou,0.5"), "damaged"),
        (rewritten(lambda arrays: {"x": np.array([{}])}), "not a deepml report"),
        (rewritten(lambda arrays: arrays | {"image_counts": np.zeros((2, 12), int)}), "damaged"),
        (new_header('"version": 2', '"version": 3'), "version 3"),
        (new_header("segmentation", "classification"), "holds a classification report"),
    ],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, damage, message):
    segmented(3)[0].save(tmp_path / "a.npz")
    damage(tmp_path / "a.npz")
    with pytest.raises(ValueError, match=message):
        SegmentationReport.load(tmp_path / "a.npz")


def altered(name, change):
    def apply(arrays):
        found = next(key for key in arrays if key.startswith(name))
        return arrays | {found: change(arrays[found])}

    return rewritten(apply)


def added(place, amount):
    def change(array):
        array[place] += amount
        return array

    return change


def named(*line):
    return altered("names", lambda _: np.frombuffer(json.dumps(line).encode(), np.uint8))


def claims_a_terabyte(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(b"(3, 12), }" + b" " * 9, b"(9999999999, 12), }"))


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        (SegmentationReport, altered("image_counts", added((0, 0), 1000))),
        (SegmentationReport, altered("image_counts", added((0, 8), 1))),
        (SegmentationReport, altered("image_counts", added(([0, 1], 0), [1000, -1000]))),
        (SegmentationReport, altered("image_counts", lambda counts: counts + 0.5)),
        (SegmentationReport, altered("counts", added(5, 1))),
        (SegmentationReport, altered("counts", added(2, -1))),
        (SegmentationReport, named(10**10, 0, None, None)),
        (SegmentationReport, named(3, 0, None, ["p", "q"])),
        (SegmentationReport, named(3, 0, None, [["p"], "q", None])),
        (SegmentationReport, named(3, 0, "abc", None)),
        (SegmentationReport, altered("names", lambda text: np.tile(text, 10**5))),
        (SegmentationReport, new_header('"num_classes": 4', '"num_classes": 10000000')),
        (SegmentationReport, claims_a_terabyte),
        (ClassificationReport, altered("classes", added((0, 0, 0), 99))),
        (ClassificationReport, altered("classes", lambda classes: (classes + 1) % 4)),
        (ClassificationReport, altered("confidences", added(0, 2))),
    ],
)
def test_an_altered_file_is_refused(tmp_path, kind, damage):
    make = masks if kind is SegmentationReport else multiclass
    fed(kind(4, ignore_index=255), make(3, np.random.default_rng(0))).save(tmp_path / "a.npz")
    kind.load(tmp_path / "a.npz")
    damage(tmp_path / "a.npz")
    with pytest.raises(ValueError, match="damaged"):
        kind.load(tmp_path / "a.npz")


@pytest.mark.filterwarnings("ignore:.*NaN scores")
@pytest.mark.parametrize("kind", [SegmentationReport, ClassificationReport])
@pytest.mark.parametrize("classes", [1, 3, 257])
def test_odd_but_true_files_open(tmp_path, kind, classes):
    shape = (-1, 1) if kind is SegmentationReport else (-1,)
    preds, target = (torch.tensor(x).view(shape) for x in ([999, 999, 7, 1, 0], [0, 1, 999, 1, 1]))
    scores = torch.full((5, classes, *shape[1:]), math.nan)
    report = kind(classes, ignore_index=999)
    for batch in ((preds, target), (scores, target)):
        fed(report, batch).save(tmp_path / "a.npz")
        new_header('"version": 2', '"version": 1')(tmp_path / "a.npz")
        assert str(kind.load(tmp_path / "a.npz")) == str(report)


def test_an_interval_keeps_no_resample():
    report = fed(ClassificationReport(1000), (np.arange(4000) % 999, np.arange(4000) % 1000))
    with torch.profiler.profile(profile_memory=True) as profile:
        report.interval("f1", of_class=0, resamples=4000)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    assert np.cumsum([event.self_cpu_memory_usage for event in events]).max() < 4000 * 1000 * 8


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    segmented(3)[0].save(tmp_path / "a.npz")
    monkeypatch.setattr(np, "savez_compressed", lambda file, **_: file.write(b"PK") / 0)
    with pytest.raises(ZeroDivisionError):
        segmented(5)[0].save(tmp_path / "a.npz")
    assert len(SegmentationReport.load(tmp_path / "a.npz").worst()) == 3


@pytest.mark.filterwarnings("ignore:.*NaN scores")
def test_nan_scores_give_no_numbers():
    report = fed(SegmentationReport(), ([[math.nan, 1.0], [1.0, 1.0]], [[1, 1], [1, 1]]))
    assert all(map(math.isnan, report.interval("iou")))
    assert "NaN scores" in report.to_dict()["convention"]

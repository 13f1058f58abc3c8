"""Each protocol against its rules, worked on dense arrays."""

import numpy as np
import pytest
from by_definition import Surfaces, lesion_counts, lesion_wise
from mask_files import AFFINE, blobs, folders, pair_of, save

from deepml.reports import SegmentationReport, compare, score_folders

SPACING = np.diag(AFFINE)[:3].astype(np.float32).astype(float)
CITYSCAPES = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]


def pooled_iou(pairs, labels, counts):
    """`counts` says which true values count."""
    pred, truth = (np.concatenate([pair[side].ravel() for pair in pairs]) for side in (0, 1))
    pred, truth = pred[counts(truth)], truth[counts(truth)]
    with np.errstate(invalid="ignore"):
        return np.array(
            [
                ((pred == n) & (truth == n)).sum() / ((pred == n) | (truth == n)).sum()
                for n in labels
            ]
        )


def assert_scores(report, key, by_class):
    found = report.to_dict()
    np.testing.assert_allclose([row[key] for row in found["classes"]], by_class, rtol=1e-9)
    assert found["summary"][key]["value"] == pytest.approx(np.nanmean(by_class), rel=1e-9)


def dice(pred, truth):
    return 2 * (pred & truth).sum() / (pred.sum() + truth.sum())


def test_voc(tmp_path):
    pairs = [pair_of((30, 40 + n), [*range(20), 255], n) for n in range(3)]
    report = score_folders(*folders(tmp_path, dict(enumerate(pairs))), protocol="voc")
    assert_scores(report, "iou", pooled_iou(pairs, range(21), lambda truth: truth != 255))
    assert (report.class_names[0], report.class_names[15]) == ("background", "person")


def test_ade20k(tmp_path):
    pairs = [pair_of((30, 40), [0, 0, 0, *range(1, 151, 3), 150], n) for n in range(3)]
    report = score_folders(*folders(tmp_path, dict(enumerate(pairs))), protocol="ade20k")
    assert_scores(report, "iou", np.nan_to_num(pooled_iou(pairs, range(1, 151), lambda t: t > 0)))


@pytest.fixture
def cityscapes(tmp_path):
    """The folders as the benchmark has them. The class `train` is nowhere."""
    files = {}
    for seed, city in enumerate(["frankfurt", "frankfurt", "bad-honnef"]):
        name, pair = f"{city}_000001_00000{seed}", pair_of((48, 96), [*range(31), 32, 33], seed)
        pred = tmp_path / f"results/{name}_leftImg8bit.png"
        truth = tmp_path / f"val/{city}/{name}_gtFine_labelIds.png"
        save(pred, pair[0]), save(truth, pair[1])
        for other in ("color.png", "instanceIds.png", "labelTrainIds.png", "polygons.json"):
            truth.with_name(f"{name}_gtFine_{other}").touch()
        files[str(pred), str(truth)] = pair
    return files, score_folders(tmp_path / "results", tmp_path / "val", protocol="cityscapes")


def test_cityscapes(cityscapes):
    files, report = cityscapes
    expected = pooled_iou(files.values(), CITYSCAPES, lambda truth: np.isin(truth, CITYSCAPES))
    assert_scores(report, "iou", expected)
    assert report.cases()[0]["id"] == "bad-honnef_000001_000002"


def test_cityscapes_against_its_own_scripts(cityscapes):
    official = pytest.importorskip("cityscapesscripts.evaluation.evalPixelLevelSemanticLabeling")
    (files, report), options = cityscapes, official.args
    options.evalInstLevelScore, options.JSONOutput, options.quiet = False, False, True
    theirs = official.evaluateImgLists(*zip(*files, strict=True), options)
    assert_scores(report, "iou", [theirs["classScores"][name] for name in report.class_names])
    assert report.compute()["iou"] == pytest.approx(theirs["averageScoreClasses"])


def by_region(pairs, regions, score):
    """Each region's mean over the cases."""
    scores = [
        [score(np.isin(p, r), np.isin(t, r), n) for n, r in enumerate(regions)] for p, t in pairs
    ]
    return np.mean(scores, 0)


def test_kits23(tmp_path):
    kidney = pair_of((10, 9, 6), [0, 0, 1])
    pairs = [pair_of((10, 9, 6), range(4)), kidney, (kidney[0] * 3, kidney[1])]
    for number, (pred, truth) in enumerate(pairs):
        save(tmp_path / f"pred/case_0000{number}.nii.gz", pred)
        for name in ("segmentation", "imaging", "instances/kidney_instance-1_annotation-1"):
            save(tmp_path / f"dataset/case_0000{number}/{name}.nii.gz", truth)
    report = score_folders(tmp_path / "pred", tmp_path / "dataset", protocol="kits23")

    def nsd(pred, truth, region):
        if not (pred.any() and truth.any()):
            return pred.any() == truth.any()
        tolerance = [1.0330772532390826, 1.1328796488598762, 1.1498198361434828][region]
        return Surfaces(pred, truth, SPACING).dice(tolerance)

    regions = (1, 2, 3), (2, 3), (2,)
    overlap = by_region(pairs, regions, lambda p, t, _: dice(p, t) if (p | t).any() else 1)
    assert_scores(report, "case_dice", overlap)
    assert_scores(report, "nsd", by_region(pairs, regions, nsd))


@pytest.mark.parametrize(
    ("protocol", "rule"),
    [("brats2023", (3, 50)), ("brats2023-men", (1, 50)), ("brats2023-met", (1, 2))],
)
def test_brats(protocol, rule, tmp_path):
    pred, truth = np.zeros((2, 30, 12, 8), np.uint8)
    # Two lesions that only a wide dilation joins, a small one that is missed, and a false alarm.
    truth[:5, :5, :4], truth[9:14, :5, :4], truth[27:29, 9:11, 6] = (
        blobs((5, 5, 4), [1, 2, 3], 1),
        3,
        3,
    )
    pred[1:6, :4, :4], pred[9:12, :5, :3], pred[19:21, :2, :2] = 3, 1, 2
    oedema = np.uint8(truth > 0) * 2
    pairs = [(pred, truth), (oedema, oedema), (oedema, truth)]
    for number, pair in enumerate(pairs):
        name = f"BraTS-MET-0013{number}-000"
        save(tmp_path / f"pred/{name[10:]}.nii.gz", pair[0])
        for kind in ("seg", "t1c", "t2f"):
            save(tmp_path / f"truth/{name}/{name}-{kind}.nii.gz", pair[1])
    report = score_folders(tmp_path / "pred", tmp_path / "truth", protocol=protocol)

    def scores(pred, truth, _):
        if pred.any() and truth.any():
            whole = dice(pred, truth), Surfaces(pred, truth, SPACING).hausdorff(95)
        else:
            whole = (0, 374) if (pred | truth).any() else (1, 0)
        return *whole, *lesion_wise(pred, truth, SPACING, *rule)

    expected = by_region(pairs, [(1, 2, 3), (1, 3), (3,)], scores).T
    for key, each in zip(
        ["case_dice", "hd95", "lesion_dice", "lesion_hd95"], expected, strict=True
    ):
        assert_scores(report, key, each)
    assert (report.class_names, report.cases()[0]["id"]) == (("WT", "TC", "ET"), "00130-000")


def test_each_further_metric(tmp_path):
    pair = pair_of((12, 9, 6), [0, 0, 0, 0, 1], seed=1)
    keys = ["hd", "hd95", "assd", "nsd", "lesion_dice", "lesion_hd95", "lesion_f1"]
    report = score_folders(*folders(tmp_path, {"a": pair}, ".nii"), metrics=keys, tolerance=1)
    masks = [mask > 0 for mask in pair]
    both, ((matches, *wrong),) = Surfaces(*masks, SPACING), lesion_counts(*masks, 0.5)
    expected = [both.hausdorff(), both.hausdorff(95), both.average(), both.dice(1)]
    expected += [*lesion_wise(*masks, SPACING, 3, 50), 2 * matches / (2 * matches + sum(wrong))]
    assert [report.compute()[key] for key in keys] == pytest.approx(expected)


def test_a_folders_report_compares_with_one_that_was_fed_by_hand(tmp_path):
    pairs = {name: pair_of((9, 9), [0, 1, 2, 11], n) for n, name in enumerate("abc")}
    by_hand = SegmentationReport(3, ignore_index=11)
    by_hand.update(*map(np.stack, zip(*pairs.values(), strict=True)), ids=list(pairs))
    report = score_folders(*folders(tmp_path, pairs), classes=3, ignore=11)
    assert compare(report, by_hand, "iou").difference == 0

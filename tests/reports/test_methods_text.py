"""The paragraph for a paper names what ran, and nothing else."""

import dataclasses
import inspect
import re

import numpy as np
import pytest
from cases import dice_report, errors, right_on
from project import ROOT
from registry import fed

from deepml import metrics as m
from deepml._per_sample.wording import words_of
from deepml.reports import (
    DetectionReport,
    MetricReport,
    SegmentationReport,
    compare,
    score_folders,
    table,
)


def cited(text):
    """The first author of each source. All must be in the manual's list."""
    found = re.findall(r"([A-Z]\w+)(?: and [A-Z]\w+| et al\.)? \(?((?:19|20)\d\d)\)", text)
    sources = (ROOT / "docs/statistics.md").read_text("utf-8").partition("## Sources")[2]
    for name, year in found:
        assert re.search(rf"^- {name}\b.*\({year}\)", sources, re.M)
    return {name for name, _ in found}


def test_a_plain_accuracy():
    a, b = (right_on(np.arange(40) >= wrong) for wrong in (9, 2))
    text = table({"a": a}, "accuracy").methods_text(level=0.9)
    assert cited(text) == {"Clopper"}
    assert re.search(r"deepml.* on 40 samples.* 90% confidence", text)
    assert not re.search("jackknife|bootstrap|test|seed|group|class|f1", text)
    result = compare(a, b, "accuracy")
    assert cited(result.methods_text()) == {"McNemar", "Bonett"}
    assert len(dataclasses.astuple(result)) == 8


def test_dice_and_hd95_with_groups_and_seeds():
    rng, target = np.random.default_rng(0), np.zeros((16, 8, 8), int)
    target[:, 1:7, 1:7] = 1

    def run():
        members = {
            "case_dice": m.DiceCoefficient(2, per_image=True),
            "hd95": m.HausdorffDistance(2, percentile=95, missed=374),
        }
        report, preds = SegmentationReport(2, metrics=members), np.zeros_like(target)
        for mask, side in zip(preds, rng.integers(3, 8, 16), strict=True):
            mask[1:side, 1:side] = 1
        report.update(preds, target, groups=np.arange(16) // 2)
        return report

    found = table(
        {"one": run(), "three": [run(), run(), run()]}, ["case_dice", "hd95"], baseline="one"
    )
    text = found.methods_text()
    assert cited(text) == {"Nikolov", "Efron", "Holm"}
    for words in (
        *("16 images in 8 groups", "percentile 95", "scores 374", "voxel spacing"),
        *("jackknife over the groups", "3 for three", "single seed was run for one", "2 tests"),
    ):
        assert words in text
    assert not re.search("permutation|bootstrap|pooled", text)
    assert "BCa" in found.methods_text(method="bca", resamples=50)


def test_a_detector():
    report = DetectionReport(1, max_detections=300)
    for width in range(10, 16):
        found = {"boxes": [[0, 0, width, 10]], "labels": [0], "scores": [width / 20]}
        report.update([found], [{"boxes": [[0, 0, 10, 10]], "labels": [0]}])
    text = table({"it": report}, "map").methods_text()
    assert cited(text) == {"Lin", "Efron"}
    assert re.search(
        "0.5 to 0.95.*boxes.*300 detections.*jackknife over the images.*downwards", text
    )
    assert (
        '"map_75" is average precision (at 101 recalls), at an IoU of 0.75.'
        in report.methods_text()
    )


@pytest.mark.parametrize(
    ("method", "sources"), [("auto", {"Efron"}), ("bca", {"Efron"}), ("conservative", {"Gaffke"})]
)
def test_each_method_is_named(method, sources):
    text = dice_report(np.arange(70, 82) / 100).methods_text(method=method, resamples=50)
    assert (cited(text), "BCa" in text) == (sources, method == "bca")


def test_the_swaps_that_were_tried():
    base = np.arange(1.0, 31)
    many, few = (
        compare(errors(base[:n]), errors(base[:n] ** 1.1), "mae", resamples=99).methods_text()
        for n in (30, 8)
    )
    assert ("99 random swaps" in many, "all swaps" in few, "random" in few) == (True, True, False)


def test_a_users_subclass_does_not_borrow_our_name():
    class Tversky(m.DiceCoefficient):
        def score(self, counts):
            return counts.tp / (counts.tp + 0.3 * counts.fp + 0.7 * counts.fn)

    text = fed(MetricReport({"it": Tversky()}), ([1, 0, 1, 1], [1, 1, 0, 1])).methods_text()
    assert ("own metric Tversky" in text, "Dice" in text) == (True, False)


def test_each_built_in_score_says_what_it_is():
    for name, kind in inspect.getmembers(m, inspect.isclass):
        if not hasattr(kind, "_scoring") or inspect.isabstract(kind):
            continue
        required = {"SurfaceDice": {"tolerance": 2}, "DetectionAP": {"num_classes": 2}}
        required |= {"PanopticQuality": {"things": [1], "stuffs": [2]}, "FBetaScore": {"beta": 2}}
        required |= {
            "SensitivityAtSpecificity": {"specificity": 0.9},
            "Perplexity": {"num_classes": 5},
        }
        assert "own metric" not in words_of(kind(**required.get(name, {}))).meaning


def test_folders_that_are_pooled_may_be_folds(tmp_path):
    for folder, cases in (("truth", "ab"), ("fold_0", "a"), ("fold_1", "b")):
        (tmp_path / folder).mkdir()
        for case in cases:
            np.save(tmp_path / folder / f"{case}.npy", [[0, 1, 1]])
    report = score_folders([tmp_path / "fold_0", tmp_path / "fold_1"], tmp_path / "truth")
    assert "cross-validation" in table({"it": report}, "case_dice").methods_text()

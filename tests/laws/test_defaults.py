"""Every metric of classes, made with no option, on each task.

An oracle scores one class from two masks. What a default averages is spelled out here, from the
manual: all classes, but no background for the metrics that measure shapes.
"""

import inspect
from functools import partial

import by_definition
import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from registry import band, calibration, sensitivity_at_75
from scipy import special

from deepml import metrics as m
from deepml.reports import SegmentationReport, compare, score_folders


def flat(score, **options):
    return lambda guess, truth, chance: score(truth.ravel(), guess.ravel(), **options)


def ranked(score):
    return lambda guess, truth, chance: score(truth.ravel(), chance.ravel())


def by_case(score):
    return lambda guess, truth, chance: np.mean(list(map(score, guess, truth)))


def surfaces(score):
    return by_case(lambda *pair: score(by_definition.Surfaces(*pair, (1, 1), "deepmind")))


def boundary_iou(guess, truth, chance):
    a, b = (np.array([band(one, 1) for one in side]) for side in (guess, truth))
    return (a & b).sum() / (a | b).sum()


def of_lesions(score):
    def oracle(guess, truth, chance):
        pairs = zip(guess, truth, strict=True)
        return score(*np.sum([by_definition.lesion_counts(*x, 0.5).pop() for x in pairs], 0))

    return oracle


OF_SHAPES = {
    m.HausdorffDistance: surfaces(lambda both: both.hausdorff(100)),
    m.AverageSurfaceDistance: surfaces(lambda both: both.average()),
    m.SurfaceDice: surfaces(lambda both: both.dice(1)),
    m.LesionWise: by_case(lambda *pair: by_definition.lesion_wise(*pair, (1, 1), 3, 50)[0]),
    m.LesionF1: of_lesions(lambda tp, fp, fn: 2 * tp / (2 * tp + fp + fn)),
    m.lesions.LesionPrecision: of_lesions(lambda tp, fp, fn: tp / (tp + fp)),
    m.lesions.LesionRecall: of_lesions(lambda tp, fp, fn: tp / (tp + fn)),
    m.VolumeError: by_case(lambda guess, truth: abs(guess.sum() - truth.sum())),
}
BY_CLASS = OF_SHAPES | {
    m.IoU: flat(sk.jaccard_score),
    m.DiceCoefficient: flat(sk.f1_score),
    m.F1Score: flat(sk.f1_score),
    m.FBetaScore: flat(sk.fbeta_score, beta=2),
    m.Precision: flat(sk.precision_score),
    m.Recall: flat(sk.recall_score),
    m.NegativePredictiveValue: flat(sk.precision_score, pos_label=False),
    m.Specificity: flat(sk.recall_score, pos_label=False),
    m.BoundaryIoU: boundary_iou,
    m.AUROC: ranked(sk.roc_auc_score),
    m.MeanAveragePrecision: ranked(sk.average_precision_score),
    m.SensitivityAtSpecificity: ranked(sensitivity_at_75),
}
# For labels and probabilities. These score a multiclass task as a whole, and others by channel.
AS_A_WHOLE = {
    m.Accuracy: lambda y, p: sk.accuracy_score(y, p.argmax(1)),
    m.PixelAccuracy: lambda y, p: sk.accuracy_score(y, p.argmax(1)),
    m.BalancedAccuracy: lambda y, p: sk.balanced_accuracy_score(y, p.argmax(1)),
    m.MatthewsCorrCoef: lambda y, p: sk.matthews_corrcoef(y, p.argmax(1)),
    m.CohenKappa: lambda y, p: sk.cohen_kappa_score(y, p.argmax(1)),
    m.LogLoss: sk.log_loss,
    m.BrierScore: sk.brier_score_loss,
    m.CalibrationError: lambda y, p: (
        calibration(p[:, 1], y) if p.shape[1] == 2 else calibration(p.max(1), p.argmax(1) == y)
    ),
}
REQUIRED = {
    m.SurfaceDice: {"tolerance": 1},
    m.FBetaScore: {"beta": 2},
    m.SensitivityAtSpecificity: {"specificity": 0.75},
}
TASKS = {"binary": (1,), "multiclass": (3,), "multilabel": (3, False)}


def scans(task):
    """Logits and a target in which each class is a square, and the higher classes fare worse."""
    rng, truth = np.random.default_rng(0), np.zeros((3, 3, 24, 30), bool)
    for label in range(3):
        truth[:, label, 3:15, 9 * label + 1 : 9 * label + 9] = True
    if task == "multiclass":
        truth[:, 0] = ~truth[:, 1:].any(1)
    guess = np.stack([np.roll(truth[:, label], 2 * label + 1, 1) for label in range(3)], 1)
    logits = 4.0 * guess - 2 + rng.normal(size=truth.shape) * 0.7
    if task == "binary":
        return logits[:, :1], truth[:, :1]
    return logits, truth


def ours(kind, task):
    logits, truth = scans(task)
    target = truth.argmax(1) if task == "multiclass" else truth
    return kind(*TASKS[task], **REQUIRED.get(kind, {}))(logits, target).item()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kind", BY_CLASS)
def test_the_default_mean_over_classes(kind, task):
    logits, truth = scans(task)
    guess, chance = logits > 0, special.expit(logits)
    if task == "multiclass":
        guess, chance = logits == logits.max(1, keepdims=True), special.softmax(logits, 1)
    labels = range(task == "multiclass" and kind in OF_SHAPES, logits.shape[1])
    each = [BY_CLASS[kind](guess[:, n], truth[:, n], chance[:, n]) for n in labels]
    assert ours(kind, task) == pytest.approx(np.mean(each), 1e-6)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kind", AS_A_WHOLE)
def test_the_default_of_a_score_of_all_classes(kind, task):
    logits, truth = (np.moveaxis(part, 1, -1).reshape(-1, part.shape[1]) for part in scans(task))
    if task == "multiclass":
        each = [AS_A_WHOLE[kind](truth.argmax(1), special.softmax(logits, 1))]
    else:
        columns = zip(truth.T, special.expit(logits.T), strict=True)
        each = [AS_A_WHOLE[kind](y, np.stack([1 - p, p], 1)) for y, p in columns]
    assert ours(kind, task) == pytest.approx(np.mean(each), 1e-6)


def test_no_metric_of_classes_is_left_untried():
    kinds = (kind for kind in vars(m).values() if isinstance(kind, type))
    of_classes = {k for k in kinds if "is_multiclass" in inspect.signature(k.__init__).parameters}
    without_a_mean = {m.ConfusionMetric, m.ConfusionMatrix, m.Perplexity}
    assert of_classes - {*BY_CLASS, *AS_A_WHOLE} == without_a_mean


def test_a_missed_first_region_counts_unless_it_is_called_background():
    truth = torch.ones(1, 3, 4, 4, 4, dtype=torch.uint8)
    preds = truth * torch.tensor([0, 1, 1]).view(3, 1, 1, 1)
    brats = partial(m.HausdorffDistance, 3, False, percentile=95, missed=374, absent=0)
    assert brats()(preds, truth) == pytest.approx(374 / 3)
    assert brats(include_background=False)(preds, truth) == 0


def test_a_default_compares_with_the_option_that_it_stands_for():
    logits, truth = scans("multiclass")
    reports = [
        SegmentationReport(3, metrics={"hd": m.HausdorffDistance(3, **options)})
        for options in ({}, {"include_background": False}, {"include_background": True})
    ]
    for report in reports:
        report.update(logits, truth.argmax(1))
    assert compare(*reports[:2], "hd").difference == 0
    with pytest.raises(ValueError, match="include_background=False and include_background=True"):
        compare(*reports[::2], "hd")


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        ("binary", '{"a": 1}'),
        ("multiclass", '{"background": 0, "a": 1, "b": 2}'),
        ("multilabel", '{"background": 0, "a": [1, 2], "b": [2, 3], "c": 3}'),
    ],
)
def test_the_command_and_the_classes_agree(task, labels, tmp_path):
    logits, truth = scans("multiclass")
    maps = {"preds": logits.argmax(1), "truth": truth.argmax(1)}
    for side, masks in maps.items():
        if task == "multilabel":
            masks[:, 18:22, 2:20] = 3
        np.minimum(masks, 1 if task == "binary" else 3, out=masks)
        (tmp_path / side).mkdir()
        for case, mask in enumerate(masks):
            np.save(tmp_path / side / f"{case}.npy", mask)
    (tmp_path / "dataset.json").write_text(f'{{"labels": {labels}}}')
    if task == "multilabel":
        regions = [1, 2], [2, 3], [3]
        maps = {k: np.stack([np.isin(v, each) for each in regions], 1) for k, v in maps.items()}
    metrics = {
        "hd": m.HausdorffDistance,
        "hd95": partial(m.HausdorffDistance, percentile=95),
        "assd": m.AverageSurfaceDistance,
        "nsd": partial(m.SurfaceDice, tolerance=1),
        "lesion_dice": m.LesionWise,
        "lesion_hd95": partial(m.LesionWise, score="hd95"),
        "lesion_f1": m.LesionF1,
    }
    folders = (tmp_path / side for side in maps)
    found = score_folders(*folders, labels=tmp_path / "dataset.json", metrics=metrics, tolerance=1)
    for key, kind in metrics.items():
        assert found.compute()[key] == pytest.approx(kind(*TASKS[task])(*maps.values())), key

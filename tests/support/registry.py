"""Every metric, with random inputs for it and its value by scikit-learn or by its definition.

The laws, the contract and the tests on several processes all run over CASES. OBJECTS take lists of
records or label maps, and have laws of their own.
"""

import pickle
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import by_definition
import numpy as np
import objects
import sklearn.metrics as sk
import torch
from own_metrics import MeanRelativeError
from scipy import ndimage, special
from torch.utils._pytree import tree_map_only

from deepml import metrics as m
from deepml.reports import (
    ClassificationReport,
    DetectionReport,
    MetricReport,
    RegressionReport,
    SegmentationReport,
)

VOID = 255


class Case(NamedTuple):
    make: Callable
    data: Callable  # (samples, numpy generator) -> (preds, target)
    oracle: Callable  # (preds, target) as arrays -> value
    exact: bool = True  # Whether batching must leave every bit as it is.
    on_host: bool = False  # Whether it reads the values on the host, wherever they are.


def tensors(*arrays):
    return tuple(torch.from_numpy(np.asarray(array)) for array in arrays)


def multiclass(samples, rng, classes=4, size=(), void=True):
    target = rng.integers(classes, size=(samples, *size))
    logits = rng.normal(size=(samples, classes, *size)) * 2
    logits += 2 * np.moveaxis(np.eye(classes)[target], -1, 1)
    logits[:, 0] -= 9 * (rng.random(target.shape) < 0.2)
    logits[:1, 0] = -3  # So that even one sample is no row of probabilities.
    if void:
        target[1:][rng.random(target[1:].shape) < 0.15] = VOID
    return tensors(logits.astype("f4"), target)


def binary(samples, rng, size=()):
    target = rng.integers(2, size=(samples, *size))
    logits = np.round(rng.normal(size=target.shape) + target - 0.5, 1)  # With ties.
    logits[:1] = -1.5
    return tensors(logits.astype("f4"), target)


def regression(samples, rng, size=()):
    target = rng.normal(size=(samples, *size)) + 1000
    return tensors((target + rng.normal(size=target.shape) / 2).astype("f4"), target.astype("f4"))


masks = partial(multiclass, size=(6, 5))
volumes = partial(multiclass, size=(2, 3, 3))
multilabel = partial(binary, size=(3,))
binary_masks = partial(binary, size=(1, 6, 5))


def labels(preds, target):
    counted = target != VOID
    return target[counted], preds.argmax(1)[counted]


def on_labels(score, **options):
    return lambda preds, target: score(*labels(preds, target), **options)


def on_signs(score, **options):
    return lambda preds, target: score(target.ravel(), preds.ravel() > 0, **options)


def top_2(preds, target):
    kept = target != VOID
    return sk.top_k_accuracy_score(target[kept], preds[kept], k=2, labels=range(4))


def specificity(truth, guess):
    matrices = sk.multilabel_confusion_matrix(truth, guess)
    return np.mean(np.nan_to_num(matrices[:, 0, 0] / matrices[:, 0].sum(1)))


def negative_predictive_value(truth, guess):
    classes = np.union1d(truth, guess)
    return np.mean([sk.precision_score(truth != c, guess != c, zero_division=0) for c in classes])


def per_class_iou(truth, guess):
    scores = sk.jaccard_score(truth, guess, labels=range(4), average=None)
    return np.where(np.isin(range(4), [truth, guess]), scores, np.nan)


def per_image_iou(preds, target):
    pairs = (labels(p[None], t[None]) for p, t in zip(preds, target, strict=True))
    return np.nanmean(np.nanmean([per_class_iou(*pair) for pair in pairs], 0))


def multilabel_f1(preds, target):
    used = (target.any(0)) | (preds > 0).any(0)
    scores = sk.f1_score(target, preds > 0, average=None)
    return scores[used].mean() if used.any() else 0


def one_against_all(area, preds, target):
    kept = target != VOID
    chances = special.softmax(preds[kept].astype("f8"), 1)
    return by_column(area, chances, np.eye(4)[target[kept]])


def by_column(area, preds, target):
    areas = [area(t, p) for p, t in zip(preds.T, target.T, strict=True) if t.any()]
    return np.nanmean(areas) if areas else np.nan


def as_column(area):
    return lambda preds, target: by_column(area, preds[:, None], target[:, None])


def calibration(confidence, right):
    bins = np.ceil(confidence * 15).clip(1, 15)
    return sum(abs((confidence - right)[bins == b].sum()) for b in set(bins)) / len(right)


def top_label_calibration(preds, target):
    kept = target != VOID
    chances = special.softmax(preds[kept].astype("f8"), 1)
    return calibration(chances.max(1), chances.argmax(1) == target[kept])


def band(mask, depth):
    return mask & ~ndimage.binary_erosion(mask, np.ones((3, 3)), depth, border_value=0)


def boundary_iou(preds, target, classes=4, depth=1):
    guess, scores = np.where(target == VOID, VOID, preds.argmax(1)), []
    for label in range(classes):
        a, b = (np.array([band(one == label, depth) for one in x]) for x in (guess, target))
        scores.append((a & b).sum() / (a | b).sum())
    return np.nanmean(scores)


def of_softmax(score):
    def oracle(preds, target):
        kept = target != VOID
        chances = special.softmax(np.moveaxis(preds, 1, -1)[kept].astype("f8"), 1)
        return score(target[kept], chances, labels=range(4))

    return oracle


def of_sigmoid(score):
    def oracle(preds, target):
        return score(target.ravel(), special.expit(preds.astype("f8")).ravel(), labels=[0, 1])

    return oracle


def perplexity(*pair, labels):
    return np.exp(sk.log_loss(*pair, labels=labels))


def sensitivity_at_75(target, preds):
    fpr, tpr, _ = sk.roc_curve(target, preds, drop_intermediate=False)
    return np.nan if target.all() else tpr[fpr <= 0.25].max()


def of_masks(preds, target):
    """For each class, the pairs of masks of the samples in which it occurs."""
    if preds.shape == target.shape:
        sides = [(preds[:, 0] > 0, target[:, 0] == 1)]
    else:
        guess = np.where(target == VOID, VOID, preds.argmax(1))
        sides = [(guess == label, target == label) for label in range(1, preds.shape[1])]
    return [[pair for pair in zip(*side, strict=True) if np.any(pair)] for side in sides]


def on_surfaces(score, spacing, convention, missed=None):
    def of_case(guess, truth):
        if guess.any() and truth.any():
            return score(by_definition.Surfaces(guess, truth, spacing, convention))
        return np.linalg.norm(np.multiply(truth.shape, spacing)) if missed is None else missed

    return lambda *batch: np.nanmean(
        [np.mean([of_case(*pair) for pair in pairs]) for pairs in of_masks(*batch)]
    )


def lesion_dice(preds, target):
    pairs = zip(preds[:, 0] > 0, target[:, 0] == 1, strict=True)
    return np.mean([by_definition.lesion_wise(*pair, (1, 1), 0, 1)[0] for pair in pairs])


def lesion_f1(preds, target):
    scores = []
    for pairs in filter(None, of_masks(preds, target)):
        tp, fp, fn = np.sum([by_definition.lesion_counts(*pair, 0.5).pop() for pair in pairs], 0)
        scores.append(2 * tp / (2 * tp + fp + fn))
    return np.mean(scores)


def volume_error(preds, target):
    by_class = filter(None, of_masks(preds, target))
    return np.mean([np.mean([abs(a.sum() - b.sum()) * 0.5 for a, b in x]) for x in by_class])


def coco(key, thresholds=None):
    return lambda *batch: objects.coco(*batch, thresholds, sizes=[""])[key]


def matching(preds, target, per_image=False):
    counts = [objects.matches(*pair, 0.3) for pair in zip(preds, target, strict=True)]
    return np.nanmean([objects.matching_score(x) for x in (counts if per_image else [sum(counts)])])


def wide(score, **options):
    return lambda preds, target: score(target.astype("f8"), preds.astype("f8"), **options)


void = {"ignore_index": VOID}
macro = {"average": "macro"}
OnHost = partial(Case, exact=False, on_host=True)
CASES = {
    "accuracy": Case(partial(m.Accuracy, **void), multiclass, on_labels(sk.accuracy_score)),
    "binary_accuracy": Case(m.BinaryAccuracy, binary, on_signs(sk.accuracy_score)),
    "top_2": Case(partial(m.TopKAccuracy, 2, **void), multiclass, top_2),
    "pixel_accuracy": Case(partial(m.PixelAccuracy, **void), masks, on_labels(sk.accuracy_score)),
    "binary_pixel_accuracy": Case(m.PixelAccuracy, binary_masks, on_signs(sk.accuracy_score)),
    "iou": Case(partial(m.IoU, 4, **void), masks, on_labels(sk.jaccard_score, **macro)),
    "iou_per_class": Case(
        partial(m.IoU, 4, average=None, **void), multiclass, on_labels(per_class_iou)
    ),
    "iou_per_image": Case(partial(m.IoU, 4, per_image=True, **void), masks, per_image_iou, False),
    "binary_iou": Case(m.IoU, binary_masks, on_signs(sk.jaccard_score, zero_division=1)),
    "dice_3d": Case(
        partial(m.DiceCoefficient, 4, **void), volumes, on_labels(sk.f1_score, **macro)
    ),
    "boundary_iou": Case(partial(m.BoundaryIoU, 4, **void), masks, boundary_iou),
    "hd95": OnHost(
        partial(m.HausdorffDistance, 4, percentile=95, spacing=(0.7, 1.3), **void),
        masks,
        on_surfaces(lambda surfaces: surfaces.hausdorff(95), (0.7, 1.3), "deepmind"),
    ),
    "assd_3d": OnHost(
        partial(m.AverageSurfaceDistance, 4, convention="monai", **void),
        volumes,
        on_surfaces(lambda surfaces: surfaces.average(), (1, 1, 1), "monai"),
    ),
    "binary_surface_dice": OnHost(
        partial(m.SurfaceDice, tolerance=0.5),
        binary_masks,
        on_surfaces(lambda surfaces: surfaces.dice(0.5), (1, 1), "deepmind", missed=0),
    ),
    "lesion_dice": OnHost(
        partial(m.LesionWise, dilation=0, min_volume=1), binary_masks, lesion_dice
    ),
    "lesion_f1": OnHost(partial(m.LesionF1, 4, **void), masks, lesion_f1),
    "volume_error": OnHost(
        partial(m.VolumeError, 4, spacing=(2, 0.25), **void), masks, volume_error
    ),
    "precision": Case(
        partial(m.Precision, 4, **void), multiclass, on_labels(sk.precision_score, **macro)
    ),
    "weighted_recall": Case(
        partial(m.Recall, 4, average="weighted", **void),
        multiclass,
        on_labels(sk.recall_score, average="weighted"),
    ),
    "f1_300_classes": Case(
        partial(m.F1Score, 300),
        partial(multiclass, classes=300, void=False),
        lambda preds, target: sk.f1_score(target, preds.argmax(1), average="macro"),
    ),
    "multilabel_f1": Case(partial(m.F1Score, 3, False), multilabel, multilabel_f1),
    "micro_f2": Case(
        partial(m.FBetaScore, 3, False, beta=2, average="micro"),
        multilabel,
        on_signs(sk.fbeta_score, beta=2),
    ),
    "npv": Case(
        partial(m.NegativePredictiveValue, 4, **void), masks, on_labels(negative_predictive_value)
    ),
    "specificity": Case(partial(m.Specificity, 4, **void), masks, on_labels(specificity)),
    "balanced_accuracy": Case(
        partial(m.BalancedAccuracy, 4, **void), multiclass, on_labels(sk.balanced_accuracy_score)
    ),
    "mcc": Case(
        partial(m.MatthewsCorrCoef, 4, **void), multiclass, on_labels(sk.matthews_corrcoef)
    ),
    "binary_mcc": Case(m.MatthewsCorrCoef, binary, on_signs(sk.matthews_corrcoef)),
    "kappa": Case(
        partial(m.CohenKappa, 4, zero_division=np.nan, **void),
        multiclass,
        on_labels(sk.cohen_kappa_score),
    ),
    "quadratic_kappa": Case(
        partial(m.CohenKappa, 4, weights="quadratic", zero_division=np.nan, **void),
        multiclass,
        on_labels(sk.cohen_kappa_score, weights="quadratic", labels=range(4)),
    ),
    "confusion_matrix": Case(
        partial(m.ConfusionMatrix, 4, **void),
        multiclass,
        on_labels(sk.confusion_matrix, labels=range(4)),
    ),
    "map": Case(
        partial(m.MeanAveragePrecision, 4, **void),
        multiclass,
        partial(one_against_all, sk.average_precision_score),
    ),
    "multilabel_map": Case(
        partial(m.MeanAveragePrecision, 3, False),
        multilabel,
        partial(by_column, sk.average_precision_score),
    ),
    "auroc": Case(
        partial(m.AUROC, 4, **void), multiclass, partial(one_against_all, sk.roc_auc_score)
    ),
    "binary_auroc": Case(m.AUROC, binary, as_column(sk.roc_auc_score)),
    # The scores are 0.1 apart, so these bins separate all of them.
    "binned_ap": Case(
        partial(m.MeanAveragePrecision, bins=1024, from_logits=True),
        binary,
        as_column(sk.average_precision_score),
    ),
    "binned_auroc": Case(
        partial(m.AUROC, 3, False, bins=1024, from_logits=True),
        multilabel,
        partial(by_column, sk.roc_auc_score),
    ),
    "calibration": Case(
        partial(m.CalibrationError, 4, **void), multiclass, top_label_calibration, False
    ),
    "binary_calibration": Case(
        m.CalibrationError,
        binary,
        lambda preds, target: calibration(special.expit(preds.astype("f8")), target),
        False,
    ),
    "sensitivity": Case(
        partial(m.SensitivityAtSpecificity, 3, False, specificity=0.75),
        multilabel,
        partial(by_column, sensitivity_at_75),
    ),
    "log_loss": Case(partial(m.LogLoss, 3, False), multilabel, of_sigmoid(sk.log_loss), False),
    "perplexity": Case(partial(m.Perplexity, 4, **void), masks, of_softmax(perplexity), False),
    "brier": Case(
        partial(m.BrierScore, 4, **void), multiclass, of_softmax(sk.brier_score_loss), False
    ),
    "mse": Case(m.MeanSquaredError, regression, wide(sk.mean_squared_error), False),
    "rmse": Case(
        partial(m.RootMeanSquaredError, 3),
        partial(regression, size=(3,)),
        wide(sk.root_mean_squared_error),
        False,
    ),
    "mae": Case(
        partial(m.MeanAbsoluteError, 3, average=None),
        partial(regression, size=(3,)),
        wide(sk.mean_absolute_error, multioutput="raw_values"),
        False,
    ),
    "r2": Case(m.R2Score, regression, wide(sk.r2_score), False),
    "r2_outputs": Case(
        partial(m.R2Score, 3), partial(regression, size=(3,)), wide(sk.r2_score), False
    ),
    "own_additive": Case(
        MeanRelativeError,
        partial(regression, size=(3,)),
        wide(sk.mean_absolute_percentage_error),
        False,
    ),
    "segmentation_report": Case(
        partial(SegmentationReport, 4, **void), masks, on_labels(sk.jaccard_score, **macro)
    ),
    "metric_report": Case(
        partial(MetricReport, {"iou": m.IoU(4, **void), "nll": m.LogLoss(4, **void)}),
        masks,
        on_labels(sk.jaccard_score, **macro),
        False,
    ),
    "regression_report": Case(RegressionReport, regression, wide(sk.r2_score), False),
    "classification_report": Case(
        partial(ClassificationReport, 4, **void), multiclass, on_labels(sk.f1_score, **macro)
    ),
}


OBJECTS = {
    "box_map": Case(partial(m.DetectionAP, 5, box_format="xywh"), objects.detections, coco("map")),
    "mask_ap": Case(
        partial(m.DetectionAP, 5, iou_type="segm", iou_thresholds=0.6, average=None),
        partial(objects.detections, masks=True),
        coco("classes", [0.6]),
    ),
    "detection_report": Case(
        partial(DetectionReport, 5, box_format="xywh"), objects.detections, coco("map")
    ),
    "cells": Case(partial(m.InstanceMatching, iou_threshold=0.3), objects.cells, matching),
    "cells_per_image": Case(
        partial(m.InstanceMatching, iou_threshold=0.3, per_image=True),
        partial(objects.cells, depth=(2,)),
        partial(matching, per_image=True),
    ),
    "panoptic": Case(
        partial(m.PanopticQuality, objects.THINGS, objects.STUFFS, average=None),
        objects.panoptic,
        objects.panoptic_quality,
    ),
}

MEMBERS = [name for name in CASES if not name.endswith(("report", "confusion_matrix"))]


def holding(name, **options):
    """A report of the kind and the task that a case's data call for."""
    metric, (preds, target) = CASES[name].make(), data(name)
    options["metrics"] = {"it": metric}
    if target.is_floating_point():
        return RegressionReport(getattr(metric, "num_outputs", 1 + 2 * (preds.ndim > 1)), **options)
    kind = SegmentationReport if preds.ndim > 2 else ClassificationReport
    classes = preds.shape[1] if preds.ndim > 1 else 1
    void = metric._settings.ignore or None
    return kind(classes, preds.shape != target.shape, ignore_index=void, **options)


def data(name, samples=12, seed=0):
    return (CASES.get(name) or OBJECTS[name]).data(samples, np.random.default_rng(seed))


def unlike_sizes(name, samples=5):
    """Masks as two lists. Some have the same height, which must not make them several outputs."""
    cropped = (
        [one[..., : 2 + at % 3].contiguous() for at, one in enumerate(side)]
        for side in data(name, samples)
    )
    return tuple(cropped)


def whole_weights(samples, seed=0):
    """The first sample shows that the scores are logits, and R² needs a second."""
    weights = torch.from_numpy(np.random.default_rng(seed).integers(4, size=samples))
    weights[:2] += 1
    return weights


def repeated(batch, weights):
    return [part.repeat_interleave(weights, 0) for part in batch]


_EXPECTED = {}


def expected(name, preds, target):
    """Many tests ask about the same batch, and the oracles are slow."""
    key = name, pickle.dumps(tree_map_only(torch.Tensor, torch.Tensor.numpy, (preds, target)))
    if key not in _EXPECTED:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if name in OBJECTS:
                found = OBJECTS[name].oracle(preds, target)
            else:
                found = CASES[name].oracle(preds.numpy(), target.numpy())
        _EXPECTED[key] = np.asarray(found, dtype=float)
    return _EXPECTED[key].copy()


def headline(value):
    """Of a report's dict, the score that its oracle gives."""
    return (
        next(value[key] for key in ("iou", "f1", "r2", "map") if key in value)
        if isinstance(value, dict)
        else value
    )


def assert_right(name, value, preds, target):
    got, wanted = headline(value).cpu().numpy(), expected(name, preds, target)
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-7)


def fed(metric, *batches):
    for batch in batches:
        metric.update(*batch)
    return metric

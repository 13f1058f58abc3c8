"""Mistakes that could be meant get one warning, and the others advice that does no harm."""

import warnings

import numpy as np
import pytest
import torch
from own_metrics import Tversky
from registry import fed
from torch.nn import functional

from deepml import Trainer
from deepml import metrics as m
from deepml._warnings import DeepmlWarning
from deepml.reports import ClassificationReport, SegmentationReport

EYE, MASK = torch.eye(5).long(), torch.arange(90 * 120).view(90, 120) % 3
SCALED = torch.tensor([0, 1, 1, 0]) / 255
CHANCES = torch.tensor([[0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1]])
ONE_HOT_LAST = functional.one_hot(MASK[None, :7, :9])

MISTAKES = {
    "one-hot": (lambda: m.Accuracy(5), EYE.roll(1, 0), EYE, "one-hot or multilabel"),
    "one-hot, classes unknown": (m.Accuracy, EYE.roll(1, 0), EYE.float(), "one-hot"),
    "one one-hot row": (lambda: m.Accuracy(5), EYE[:1], EYE[1:2], "one-hot"),
    "a head of zeros": (lambda: m.Perplexity(5), 0.0 * EYE, range(5), "from_logits=True"),
    "small logits": (lambda: m.CalibrationError(5), EYE / 4 + 0.5, range(5), "do not sum to 1"),
    "one-hot of two": (lambda: m.F1Score(2), EYE[:2, :2], EYE[:2, :2], "one-hot"),
    "one-hot last": (lambda: m.IoU(3), ONE_HOT_LAST, ONE_HOT_LAST, "one-hot"),
    "multilabel": (lambda: m.F1Score(5), EYE.cumsum(0), EYE.cumsum(1), "is_multiclass=False"),
    "scaled": (m.IoU, torch.zeros(4), SCALED, "divided by 255"),
    "scaled in bfloat16": (m.AUROC, torch.rand(4), SCALED.bfloat16(), "divided by 255"),
    "scaled with a void": (m.DiceCoefficient, torch.rand(3), [0, 1 / 255, 1], "divided by 255"),
    "scaled label 4": (SegmentationReport, torch.rand(4, 1), 4 * SCALED[:, None], "4/255"),
    "swapped": (m.CalibrationError, [0, 0, 1, 1], [0.4, 0.4, 0.6, 0.6], "swapped"),
    "swapped floats": (m.AUROC, [0.0, 0, 1, 1], [0.1, 0.4, 0.6, 1], "swapped"),
    "swapped rows": (lambda: m.Precision(4), [0, 1], CHANCES, "swapped"),
    "swapped logits": (lambda: ClassificationReport(4), [0, 1], CHANCES - 0.2, "swapped"),
    "logit threshold": (lambda: m.F1Score(threshold=0), [-2.0, 3], [0, 1], "is a probability"),
    "one mask": (lambda: SegmentationReport(3), MASK, MASK, "batch dimension"),
    "one mask of scores": (lambda: m.IoU(per_image=True), MASK / 2, MASK > 0, "batch dimension"),
}


@pytest.mark.parametrize("kind", MISTAKES)
@pytest.mark.parametrize("in_a_set", [False, True])
def test_a_slip_warns_once(kind, in_a_set):
    make, preds, target, message = MISTAKES[kind]
    metric = m.MetricSet({"a": make(), "b": make()}) if in_a_set else make()
    with pytest.warns(DeepmlWarning, match=message) as caught:  # noqa: PT031
        fed(metric, *[(preds, target)] * 2).reset()
        metric.update(preds, target)
    assert [warning.filename.rpartition("/")[2] for warning in caught] == ["registry.py"]


def resized(mask, **options):
    return functional.interpolate(mask[None, None].float(), (37, 41), **options)[0]


DISC = (torch.arange(-45, 45)[:, None] ** 2 + torch.arange(-60, 60) ** 2) < 900
MIXUP = 0.9 * (0.7 * EYE + 0.3 * EYE.roll(1, 0)) + 0.02
RIGHT = {
    "a row of labels": (m.IoU(4), [[0, 1, 1, 1]], [[0, 0, 1, 1]]),
    "masks of two classes of five": (m.IoU(5), DISC[None].long(), DISC[None].long()),
    "smoothed": (m.F1Score(), torch.rand(2), [0.1, 0.9]),
    "smoothed negatives": (m.F1Score(), torch.rand(2), [0.2, 0.2]),
    "a soft outline": (m.IoU(), resized(DISC) > 0, resized(DISC, mode="bilinear", antialias=True)),
    "mixup": (m.Accuracy(5), torch.arange(5), MIXUP),
    "any chance above 0": (m.F1Score(threshold=0), [0, 0.5], [0, 1]),
    "sequences": (m.IoU(3, per_image=True), MASK[:20], MASK[:20]),
    "rows with a channel": (SegmentationReport(3), MASK[:, None], MASK[:, None]),
}


@pytest.mark.parametrize("kind", RIGHT)
def test_right_input_gives_no_warning(kind):
    metric, *batch = RIGHT[kind]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        metric.update(*batch)
    assert caught == []


def test_empty_masks_and_an_earlier_loader_hide_no_mistake():
    metric = fed(m.IoU(), (torch.rand(4), SCALED * 255))
    metric.reset()
    metric.update(torch.rand(4), torch.zeros(4))
    with pytest.warns(DeepmlWarning, match="255"):
        metric.update(torch.rand(4), SCALED)


@pytest.mark.parametrize(("kind", "threshold"), [(m.BinaryAccuracy, 0), (m.BoundaryIoU, 1)])
def test_a_threshold_meant_as_a_logit(kind, threshold):
    with pytest.warns(DeepmlWarning, match="threshold is a probability"):
        kind(threshold=threshold, from_logits=True)


@pytest.mark.parametrize("options", [{}, {"bins": 64, "from_logits": True}])
def test_a_cut_that_no_probability_can_hold(options):
    scores = [40.0, 55, 70, 90, 120, 150]
    with pytest.warns(DeepmlWarning, match="No probability can hold"):
        fed(m.AUROC(**options), (scores, [0, 0, 0, 1, 1, 1])).best_threshold()


@pytest.mark.parametrize("metric", [m.IoU(), m.AUROC(), m.BoundaryIoU(), m.CalibrationError()])
def test_targets_have_the_slack_of_scores(metric, kernel):
    preds, target = torch.tensor([[[0.25, 0.75, 0.75]]]), [[[-1e-7, 1.0000002, 1e-7]]]
    assert metric(preds, torch.tensor(target)) == metric(preds, [[[0, 1, 0]]])


@pytest.mark.parametrize(
    ("metric", "preds", "target", "advised", "not_advised"),
    [
        (m.F1Score(), [0.2, 0.8], [-1, 1], r"-1 and \+1.*target > 0", "ignore_index"),
        (m.F1Score(2), [0, 1], [-1.0, 1], r"-1 and \+1", "ignore_index"),
        (m.F1Score(), [-1, 1], [0, 1], "preds > 0", "num_classes"),
        (m.F1Score(), [0, 1, 1], [-1, 0, 1], "ignore_index=-1", r"\+1"),
        (m.DiceCoefficient(4), [0] * 4, [0, 1, 2, 4], "num_classes.* 5", "ignore_index=4"),
        (m.IoU(4), [0] * 2, [4, 255], "num_classes.*ignore_index=255", "ignore_index=4"),
        (m.IoU(), [0, 1], [1, 2], "num_classes", "ignore_index=2"),
        (m.IoU(3), [0], torch.tensor([1.0000002]), r"holds 1\.0000002", "255"),
        (m.IoU(3), [0, 0], torch.tensor([1, 2]) / 255, "divided by 255", "nearest"),
        (m.AUROC(), [0, 1], [-1.5, 2.5], "swapped", "nearest"),
        (m.Accuracy(), [0, 1], ["cat", "dog"], "strings, such as 'cat'", "list"),
        (m.Accuracy(), np.array(["a"], object), [0], "preds holds strings", "ndarray"),
        (m.AUROC(), [1, 5], [0, 1], r"preds\.float\(\)", "ignore_index"),
        (m.AUROC(2), [[1, 5]], [0], r"preds\.float\(\)", "ignore_index"),
    ],
)
def test_advice(metric, preds, target, advised, not_advised):
    with pytest.raises(ValueError, match=advised) as caught:
        metric.update(preds, target)
    with pytest.raises(AssertionError):
        caught.match(not_advised)


def test_a_users_formula_merges_only_with_the_same():
    batch = [[1, 1, 1, 1]], [[1, 0, 0, 0]]
    metric = fed(Tversky(0.25), batch)
    with pytest.raises(ValueError, match="different options"):
        metric.merge_state(fed(Tversky(0.26), batch))
    metric.merge_state(fed(Tversky(0.25), ([[1]], [[1]])))
    assert metric.compute() == pytest.approx((4 / 7 + 1) / 2)


def test_the_trainer_looks_at_its_first_batch_on_any_device(as_on_an_accelerator):
    batches = [(torch.zeros(4), SCALED)] * 2
    m.IoU().update(*batches[0])  # By itself, a metric never makes a device wait.
    trainer = Trainer(torch.nn.Identity(), None, torch.nn.BCELoss(), progress=False)
    with pytest.warns(DeepmlWarning, match="divided by 255"):
        trainer.evaluate(batches, {"iou": m.IoU()})


@pytest.mark.parametrize(
    "make",
    [
        lambda: m.F1Score(2, threshold=0.8),
        lambda: m.CohenKappa(3, threshold=0.8),
        lambda: m.HausdorffDistance(2, threshold=0.8),
        lambda: ClassificationReport(2, threshold=0.8),
        lambda: m.Accuracy(threshold=0.8)([[0.4, 0.6], [0.1, 0.9]], [0, 1]),
    ],
)
def test_an_argmax_has_no_threshold(make):
    with pytest.raises(ValueError, match=r"has no threshold.*preds\[:, 1\]"):
        make()


@pytest.mark.parametrize(
    ("metric", "name"),
    [
        (m.F1Score(), "threshold"),
        (m.FBetaScore(beta=2), "average"),
        (m.IoU(3), "num_classes"),
        (m.HausdorffDistance(), "spacing"),
        (SegmentationReport(), "class_names"),
        (Tversky(0.3), "ignore_index"),
    ],
)
def test_options_are_fixed_at_construction(metric, name):
    with pytest.raises(AttributeError, match=f"Cannot set {name}"):
        setattr(metric, name, None)


def test_an_attribute_that_is_read_on_use_may_be_set():
    class Own(m.F1Score):
        def __init__(self):
            super().__init__()
            self.threshold = 0.1

    own, f_beta = Own(), m.FBetaScore(beta=1)
    own.threshold, f_beta.beta = 0.2, 2
    assert f_beta([1, 1, 0, 0], [1, 0, 1, 1]) == pytest.approx(5 / 14)


def test_masks_with_a_channel_last_are_thin_volumes():
    masks = MASK[None, ..., None] > 0
    with pytest.warns(DeepmlWarning, match="thin volumes"):
        m.SurfaceDice(tolerance=1)(masks, masks)


@pytest.mark.parametrize("given", [{}, {"spacing": (2, 1, 1)}, {"spacing": [(2, 1, 1)]}])
def test_a_volume_without_its_batch_axis(given):
    volume = torch.ones(4, 5, 6).long()
    with pytest.raises(ValueError, match=r"batch axis: preds\[None\]"):
        m.HausdorffDistance(spacing=(2, 1, 1)).update(volume, volume, **given)


def test_all_lesions_are_below_the_least_volume():
    small, large = torch.zeros(2, 1, 30, 30).long()
    small[:, :5, :5] = large[:, :9, :9] = 1
    with pytest.warns(DeepmlWarning, match="All true lesions so far were dropped"):
        m.LesionWise()(0 * small, small)
    assert fed(m.LesionWise(), (0 * large, large), (0 * small, small)).compute() == 0.5

"""Small inputs that metric libraries get wrong, with values worked by hand."""

from math import inf, nan

import numpy as np
import pytest
import torch
from registry import fed
from sklearn.metrics import cohen_kappa_score
from torchmetrics import MetricCollection

from deepml.metrics import (
    AUROC,
    Accuracy,
    BalancedAccuracy,
    BinaryAccuracy,
    CohenKappa,
    ConfusionMatrix,
    ConfusionMetric,
    DiceCoefficient,
    F1Score,
    FBetaScore,
    IoU,
    MatthewsCorrCoef,
    MeanAbsoluteError,
    MeanAveragePrecision,
    MeanSquaredError,
    PixelAccuracy,
    Precision,
    R2Score,
    Recall,
    Specificity,
    TopKAccuracy,
)
from deepml.reports import SegmentationReport

pytestmark = pytest.mark.usefixtures("kernel")


def u8(values):
    return torch.tensor(values, dtype=torch.uint8)


def bf16(values):
    return torch.tensor(values, dtype=torch.bfloat16)


def f16(values):
    return torch.tensor(values, dtype=torch.float16)


def value_of(metric, batches):
    tensors = [[torch.as_tensor(part) for part in batch] for batch in batches]
    return fed(metric.clone(), *tensors).compute()


TWO_IMAGES = [([[1, 1, 1, 1]], [[1, 1, 1, 1]]), ([[0, 0, 0, 0]], [[1, 0, 0, 0]])]
FALSE_ALARM = [([[1, 1], [1, 1], [0, 0]], [[1, 1], [0, 0], [0, 0]])]
TWO_OF_FOUR = [([[0, 1, 1, 1]], [[0, 0, 1, 1]])]
ALL_NEGATIVE = [([0, 0], [0, 0])]

# fmt: off
RIGHT = {
    "logits guessed per batch": (BinaryAccuracy(), [([.2, .4], [1, 1]), ([-3., 2.], [0, 1])], 1),
    "a hair over 1": (BinaryAccuracy(), [([.1, .2, .3, 1.00001], [0, 0, 0, 1])], 1),
    "sigmoid in half precision": (BinaryAccuracy(), [(bf16([.003, -2]), [1, 0])], 1),
    "threshold is a probability": (BinaryAccuracy(.7), [([.8, .9, -2.], [0, 1, 0])], 1),
    "positive is strictly above": (BinaryAccuracy(.7), [([.7, .71], [0, 1])], 1),
    "stated logits inside [0, 1]": (BinaryAccuracy(from_logits=True), [([.2, 0.], [1, 0])], 1),
    "void makes no logits": (BinaryAccuracy(ignore_index=9), [([.2, -5.], [0, 9])], 1),
    "soft binary targets": (BinaryAccuracy(), [([.9, .1, .1], [.6, .5, .2])], 1),
    "(N,1) against (N,)": (Accuracy(), [([[2.], [-2.], [3.]], [1, 0, 0])], 2 / 3),
    "mean of batches": (Accuracy(), [([[1., 0.]] * 3, [0, 0, 0]), ([[1., 0.]], [1])], 3 / 4),
    "labels without num_classes": (Accuracy(), [([1, 0], [1, 1]), ([7, 4], [7, 4])], 3 / 4),
    "labels beyond 32 bits": (Accuracy(), [([2**32, 2**40], [0, 2**40])], 1 / 2),
    "uint8 wraps onto void": (Accuracy(ignore_index=-100), [([0, 3], u8([156, 3]))], 1 / 2),
    "mixup": (Accuracy(is_multiclass=True), [([[.1, .9]], [[.7, .3]])], 0),
    "one-hot target": (F1Score(3), [([[0., 1, 0], [1, 0, 0]], [[0, 1, 0], [0, 0, 1]])], 1 / 3),
    "multilabel entries": (Accuracy(is_multiclass=False), [([[.1, .9]], [[1., 1.]])], 1 / 2),
    "infinite logits": (Accuracy(), [([[-inf, -inf], [0, inf], [inf, inf]], [0, 1, 0])], 1),
    "NaN on void": (Accuracy(ignore_index=9), [([[nan, 0], [0, 1]], [9, 1])], 1),
    "ties flatter": (TopKAccuracy(k=2), [([[0.] * 4] * 4, [0, 1, 2, 3])], 1 / 2),
    "top-2 below top-1": (TopKAccuracy(k=2), [([[0.] * 4] * 4, [0, 0, 0, 0])], 1),
    "k beyond the classes": (TopKAccuracy(k=5), [([[1., 0.]], [1])], 1),
    "one channel": (DiceCoefficient(1, False), [([[[[-5., -5, 5, 5]]]], [[[[1., 1, 0, 0]]]])], 0),
    "nothing there": (IoU(1, False), [([[[[-5., -5.]]]], [[[0, 0]]])], 1),
    "nothing there, F1": (F1Score(), ALL_NEGATIVE, 0),
    "nothing there, stated": (Precision(zero_division=1), ALL_NEGATIVE, 1),
    "nothing there, specificity": (Specificity(), ALL_NEGATIVE, 1),
    "only background": (IoU(3, include_background=False), ALL_NEGATIVE, 1),
    "only void": (IoU(3, ignore_index=0, absent=1), ALL_NEGATIVE, nan),
    "absent classes": (IoU(4, True), TWO_OF_FOUR, 7 / 12),
    "absent, per class": (IoU(4, True, average=None), TWO_OF_FOUR, [1 / 2, 2 / 3, nan, nan]),
    "micro": (IoU(4, average="micro"), TWO_OF_FOUR, 3 / 5),
    "weighted": (IoU(2, average="weighted"), [([0, 0, 1, 1], [0, 0, 0, 1])], 5 / 8),
    "weighted, no support": (
        IoU(2, average="weighted", include_background=False), [([1], [0])], 0),
    "void": (
        DiceCoefficient(2, True, ignore_index=255), [([[0, 1, 1, 0]], [[0, 1, 0, 255]])], 2 / 3),
    "several voids": (IoU(2, ignore_index=[-1, 255]), [([0, 1, 1], [-1, 255, 1])], 1),
    "void predicted": (IoU(2, True, ignore_index=255), [([[0, 255, 1]], [[0, 1, 1]])], 3 / 4),
    "void predicted, binary": (IoU(ignore_index=255), [([255, 255, 1], [0, 1, 1])], 1 / 2),
    "ignored class predicted": (
        Precision(3, ignore_index=0, average="micro"), [([0, 1], [1, 1])], 1),
    "background": (IoU(2, True, include_background=False), [([[1] * 4], [[0, 0, 0, 1]])], 1 / 4),
    "uint8 arithmetic": (IoU(21, True), [(u8([[20, 19, 0, 18]]), u8([[20, 19, 0, 18]]))], 1),
    "whole floats": (IoU(3), [([[0, 2]], [[[0., 2.]]])], 1),
    "data set mean": (IoU(2, True), TWO_IMAGES, 31 / 40),
    "per-image mean": (IoU(2, True, per_image=True), TWO_IMAGES, 5 / 8),
    "per-image micro": (IoU(2, per_image=True, average="micro"), TWO_IMAGES, 4 / 5),
    "per-image logits come late": (
        IoU(per_image=True), [([[.2, .4]], [[1, 1]]), ([[-3., 2.]], [[1, 1]])], 3 / 4),
    "per-image, a void image": (
        IoU(per_image=True, absent=1, ignore_index=9), [([[1], [0]], [[0], [9]])], 0),
    "false alarm": (DiceCoefficient(1, per_image=True), FALSE_ALARM, 1 / 2),
    "both empty scoring 1": (DiceCoefficient(1, per_image=True, absent=1.), FALSE_ALARM, 2 / 3),
    "a threshold a label": (
        Recall(2, False, threshold=[.2, .8], average=None), [([[.5, .5]], [[1, 1]])], [1, 0]),
    "F1 of batches": (F1Score(), [([1, 1, 1], [1, 1, 1]), ([1, 0, 0], [0, 0, 0])], 6 / 7),
    "macro by default": (F1Score(2), [([0, 0, 0, 0], [0, 0, 0, 1])], 3 / 7),
    "never predicted": (Precision(2, zero_division=nan), [([0, 0], [0, 1])], 1 / 2),
    "ignored class": (Recall(3, ignore_index=0), [([0, 1, 0, 2, 2], [0, 1, 1, 2, 2])], 3 / 4),
    "F-beta": (FBetaScore(beta=2), [([1, 1, 0, 0], [1, 0, 1, 1])], 5 / 14),
    "no support": (BalancedAccuracy(3), [([0, 2, 1, 1], [0, 0, 1, 1])], 3 / 4),
    "MCC, void predicted": (
        MatthewsCorrCoef(2, ignore_index=9), [([0, 9, 1, 1], [0, 0, 1, 1])], 6 / 80**.5),
    "normalised rows": (
        ConfusionMatrix(3, normalize="true"), TWO_OF_FOUR, [[.5, .5, 0], [0, 1, 0], [0, 0, 0]]),
    "normalised columns": (
        ConfusionMatrix(normalize="pred"), TWO_OF_FOUR, [[1, 1 / 3], [0, 2 / 3]]),
    "normalised whole": (ConfusionMatrix(2, normalize="all"), TWO_OF_FOUR, [[.25, .25], [0, .5]]),
    "sigmoid makes ties": (MeanAveragePrecision(), [([18., 19., 20., 21.], [0, 0, 0, 1])], 1),
    "ties in half precision": (AUROC(), [(bf16([7, 8, 9, 10]), [0, 0, 0, 1])], 1),
    "softmax makes ties": (AUROC(2), [([[0., 80.], [0., 90.], [0., 100.]], [0, 1, 1])], 1),
    "infinite scores": (AUROC(), [([-inf, -inf, inf, 0], [0, 1, 1, 0])], 5 / 8),
    "infinite rows": (AUROC(2), [([[-inf, 0], [0, inf], [inf, 0], [0, 0]], [0, 1, 0, 1])], 5 / 8),
    "no positives": (MeanAveragePrecision(2, False), [([[.9, .3], [.2, .6]], [[1, 0], [0, 0]])], 1),
    "AUROC of one class": (AUROC(), [([.9, .2], [1, 1])], nan),
    "sums of squares cancel": (
        R2Score(), [([7000.5, 7000.5], [7000., 7001.]), ([7002.5, 7002.5], [7002., 7003.])], .8),
    "an absolute epsilon": (R2Score(), [([.004, .003, .002, .001], [.001, .002, .003, .004])], -3),
    "a constant target, hit": (R2Score(), [([.1] * 3, [.1] * 3), ([.1], [.1])], 1),
    "a constant target, missed": (R2Score(), [([.1] * 3, [.1] * 3), ([.2], [.1])], 0),
    "half precision overflows": (MeanSquaredError(), [(f16([300, 0]), f16([0, 0]))], 45000),
    "uint8 differences wrap": (MeanSquaredError(), [(u8([0]), u8([20]))], 400),
    "MAE of (N,1)": (MeanAbsoluteError(), [([[1.], [2.], [3.]], [1., 2., 3.])], 0),
    "missing depth": (
        MeanAbsoluteError(ignore_index=[nan, -.1]), [([nan, 5, 3], [nan, -.1, 1])], 2),
    "missing in one output": (
        R2Score(2, ignore_index=nan),
        [([[0., 1], [1, 2], [2, 4]], [[nan, 1], [1, 2], [2, 3]])], .75),
}

REFUSED = {
    "one-hot or multilabel": (Accuracy(), [[.1, .9]], [[1., 0.]], "is_multiclass"),
    "the same for pixels": (PixelAccuracy(), [[[[.1]], [[.9]]]], [[[[1.]], [[0.]]]], "ambiguous"),
    "one-hot or a volume": (IoU(2), [[[[0]], [[1]]]], [[[[0]], [[1]]]], "argmax"),
    "two columns": (BinaryAccuracy(), [[.1, .9]], [1], "two columns"),
    "beyond the classes": (Accuracy(), [[1., 0., 0.]], [7], "holds 7.*0 to 2"),
    "a 0/255 mask": (IoU(1, False), [[[[-5., 5.]]]], u8([[[0, 255]]]), "divide it by 255"),
    "void without ignore_index": (IoU(21, True), [[0, 1]], [[0, 255]], "ignore_index=255"),
    "predicted out of range": (IoU(3, True), [[4, 2]], [[0, 2]], "preds hold 4"),
    "interpolated mask": (IoU(3), [[0, 1]], [[0, .5]], "nearest"),
    "multi-hot rows": (F1Score(3), [[0., 1, 0]], [[1, 1, 0]], "is_multiclass=False"),
    "classes last": (IoU(3), torch.zeros(1, 2, 2, 3), torch.zeros(1, 2, 2), "dimension 1"),
    "other sizes": (IoU(3), torch.zeros(1, 3, 2, 2), torch.zeros(1, 4, 1), r"\(1, 4, 1\)"),
    "labels for top-k": (TopKAccuracy(), [0, 1], [0, 1], "scores"),
    "integer scores": (AUROC(), [0, 5], [0, 1], "floats"),
    "broadcasting": (MeanSquaredError(), [[1., 2.]], [1.], "broadcast"),
    "NaN target": (MeanSquaredError(), [1.], [nan], r"ignore_index=float\('nan'\)"),
    "columns for R2": (R2Score(), [[1., 2.]], [[1., 2.]], "num_outputs=2"),
}
# fmt: on


@pytest.mark.parametrize("kind", RIGHT)
def test_right_value(kind):
    metric, batches, right = RIGHT[kind]
    wanted = torch.tensor(right, dtype=torch.float32)
    torch.testing.assert_close(value_of(metric, batches), wanted, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", REFUSED)
def test_refusal_names_the_cause(kind):
    metric, preds, target, message = REFUSED[kind]
    with pytest.raises(ValueError, match=message):
        metric.update(torch.as_tensor(preds), torch.as_tensor(target))
    assert not any(len(state) and state.any() for state in metric.metric_state.values())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: IoU(0), "positive integer"),
        (lambda: IoU(None), "positive integer"),
        (lambda: IoU(1, True), "2 or more"),
        (lambda: IoU(threshold=1.5), "probability"),
        (lambda: IoU(3, False, threshold=[0.1, 0.2]), "2 thresholds"),
        (lambda: IoU(average="mean"), "average"),
        (lambda: IoU(ignore_index=0.5), "integer"),
        (lambda: IoU(ignore=255), "Unexpected keyword"),
        (lambda: TopKAccuracy(0), "k must"),
        (lambda: FBetaScore(beta=0), "beta"),
        (lambda: ConfusionMatrix(3, class_names=["a"]), "1 class_names"),
        (lambda: ConfusionMatrix(100_000), "76,295 MiB"),
        (lambda: AUROC(10_000, bins=16_384, from_logits=True), "2,500 MiB"),
        (lambda: AUROC(bins=100), "from_logits"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_class_names_as_a_mapping():
    for id2label in ({1: "b", 0: "a"}, {"1": "b", "0": "a", "255": "void"}):
        assert ConfusionMatrix(2, class_names=id2label, ignore_index=255).class_names == ("a", "b")
    assert ConfusionMatrix(class_names={1: "spam"}).class_names == ("not spam", "spam")
    for wrong in ({"a": 0, "b": 1}, {1: "a", 2: "b"}):
        with pytest.raises(ValueError, match="as id2label does, but lacks 0"):
            ConfusionMatrix(2, class_names=wrong)


def test_weighted_kappa_of_many_grades_and_a_predicted_void():
    preds, target = np.random.default_rng(0).integers(300, size=(2, 500))
    wanted = cohen_kappa_score(target, preds, weights="linear", labels=range(300))
    assert CohenKappa(300, weights="linear")(preds, target) == pytest.approx(wanted)
    # The one mistake costs 2. By chance, the three targets cost 3/3, 3/3 and 5/3.
    kappa = CohenKappa(3, weights="linear", ignore_index=9)([0, 1, 9], [0, 1, 2])
    assert kappa == pytest.approx(1 - 2 / (11 / 3))


def test_a_masked_array_is_refused():
    with pytest.raises(ValueError, match="ignore_index"):
        MeanAbsoluteError().update([1.0, 2.0], np.ma.array([1.0, -9999.0], mask=[0, 1]))


def test_a_formula_that_averages_by_itself_is_refused():
    class Summed(ConfusionMetric):
        def score(self, counts):
            return counts.tp.sum()

    with pytest.raises(ValueError, match="for each class"):
        Summed(2)([0], [0])


def test_nan_scores_are_not_class_0():
    with pytest.warns(UserWarning, match="NaN"):
        assert value_of(Accuracy(), [([[nan, nan], [1.0, 0.0]], [0, 0])]).isnan()


def test_logits_called_probabilities_get_a_warning():
    with pytest.warns(UserWarning, match="from_logits=False"):
        assert value_of(BinaryAccuracy(from_logits=False), [([0.2, -3.0], [0, 0])]) == 1


def test_forward_reads_scores_as_the_stream_has_shown_them():
    metric = BinaryAccuracy()
    assert [metric(*batch) for batch in (([0.2], [1]), ([-3.0], [0]), ([0.2], [1]))] == [0, 1, 1]


def test_a_refused_batch_keeps_the_epoch():
    metric, first = Accuracy(), torch.tensor([[1.0, 0.0, 0.0]])
    metric(first.repeat(3, 1), [0, 0, 0])
    with pytest.raises(ValueError, match="7"):
        metric(first, [7])
    metric(first, [1])
    assert metric.compute() == 3 / 4


def test_a_collection_keeps_different_metrics_apart():
    metrics = MetricCollection({"low": BinaryAccuracy(0.3), "high": BinaryAccuracy(0.7)})
    fed(metrics, ([0.9, 0.1], [1, 0]), ([0.5, 0.5], [1, 1]))
    assert metrics.compute() == {"low": 1, "high": 1 / 2}


def test_casting_the_parent_leaves_the_totals():
    parent = torch.nn.ModuleDict({"mae": MeanAbsoluteError()}).to(torch.bfloat16)
    assert fed(parent["mae"], *[(bf16([1]), bf16([0]))] * 1000).compute() == 1


def test_counts_pass_2_to_the_24():
    pixels = torch.zeros(1, 2**24 + 1000, dtype=torch.uint8)
    assert fed(IoU(2), (pixels, pixels)).confusion_matrix[0, 0] == 16_778_216


def test_deterministic_mode():
    batch = torch.randn(2, 21, 32, 32), torch.randint(21, (2, 32, 32))
    free = fed(IoU(21), batch)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            fixed = fed(IoU(21), batch)
    finally:
        torch.use_deterministic_algorithms(False)
    assert fixed.compute() == free.compute()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < batch[0].nbytes


@pytest.mark.parametrize("make", [Accuracy, lambda: IoU(100_000)])
def test_100_000_classes_keep_little_state(make):
    metric = make()
    for _ in range(3):
        metric.update(torch.eye(2, 100_000), [0, 1])
    assert metric.compute() == 1
    assert sum(state.nbytes for state in metric.metric_state.values()) < 10**7


@pytest.mark.parametrize("kind", [MatthewsCorrCoef, CohenKappa])
@pytest.mark.parametrize("classes", [1, 2])
def test_a_trillion_pixels(kind, classes):
    metric = fed(kind(classes), ([0], [0]))
    for _ in range(40):
        metric.merge_state(metric.clone())
    metric.update([1, 1, 1, 1, 0], [1, 1, 1, 0, 1])
    # With tn near infinity both tend to 2 tp / (2 tp + fp + fn).
    assert metric.compute() == pytest.approx(3 / 4, rel=1e-7)


def test_r2_far_from_zero_in_batches_of_one():
    steps = np.arange(50.0)
    batches = [([1e12 + step + 0.5], [1e12 + step]) for step in steps]
    assert fed(R2Score(), *batches).compute() == pytest.approx(1 - 0.25 / steps.var(), rel=1e-7)


@pytest.mark.parametrize("offset", [0, 1e12])
@pytest.mark.parametrize("missing", [None, nan])
def test_regression_on_a_batch_of_several_pieces(offset, missing):
    target = torch.randn(2, 2, 401, 401).double() + offset
    preds = target + torch.randn_like(target) / 2
    if missing:
        target[0, 0, :350] = missing
    errors, centred = (preds - target).numpy(), (target - offset).numpy()
    squared, rest = np.nanmean(errors**2, (0, 2, 3)), {"ignore_index": missing, "average": None}
    wanted = {
        MeanSquaredError: squared,
        MeanAbsoluteError: np.nanmean(abs(errors), (0, 2, 3)),
        R2Score: 1 - squared / np.nanvar(centred, (0, 2, 3)),
    }
    for kind, value in wanted.items():
        np.testing.assert_allclose(kind(2, **rest)(preds, target), value, rtol=2e-7)
    preds[1, 1, 9, 9] = nan
    assert R2Score(2, **rest)(preds, target).isnan().all()


def test_a_custom_formula_gets_every_option():
    class FalseAlarmRate(ConfusionMetric):
        higher_is_better = False

        def score(self, counts):
            return counts.fp / (counts.fp + counts.tn)

    batch = [[0, 1, 1, 2], [1, 1, 1, 1]], [[0, 0, 1, 9], [1, 1, 1, 0]]
    assert FalseAlarmRate(3, ignore_index=9)(*batch) == pytest.approx((0 + 2 / 3) / 2)
    per_image = FalseAlarmRate(3, ignore_index=9, include_background=False, per_image=True)
    assert per_image(*batch) == pytest.approx((1 / 2 + 1) / 2)


MASKS = (
    [[0, 0, 0, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0, 0, 2], [0, 0, 0, 0, 0, 0, 0, 2]],
    [[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0, 1, 2], [0, 0, 0, 0, 0, 0, 0, 0]],
)


@pytest.mark.parametrize(
    ("options", "iou", "dice"),
    [
        ({}, 0.6696, 0.7937),
        ({"absent": 0}, 0.5022, 0.5952),
        ({"absent": 1}, 0.7522, 0.8452),
        ({"per_image": True}, 0.5758, 0.6163),
        ({"per_image": True, "absent": 1}, 0.7735, 0.8002),
        ("_by_image", 0.7563, 0.8158),
        ("_by_class", 0.7425, 0.7830),
        ("", 0.6696, 0.7937),
    ],
)
def test_conventions_of_mean_iou(options, iou, dice):
    batch = [torch.tensor(masks).view(3, 2, 4) for masks in MASKS]
    if isinstance(options, str):
        scores = SegmentationReport(4)(*batch)
        got = [scores["iou" + options], scores["dice" + options]]
    else:
        got = [IoU(4, **options)(*batch), DiceCoefficient(4, **options)(*batch)]
    assert got == pytest.approx([iou, dice], abs=5e-5)

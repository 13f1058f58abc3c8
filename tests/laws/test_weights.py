"""Sample weights: the laws for every metric, and scikit-learn's values for each family."""

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
import torchmetrics as stock
from batches import batches, counted_by_hand
from hypothesis import given, settings
from hypothesis import strategies as st
from registry import (
    CASES,
    assert_right,
    binary,
    data,
    headline,
    masks,
    multiclass,
    regression,
    repeated,
    whole_weights,
)
from scipy import special

from deepml import metrics as m
from deepml._kernels.counts import count

every = pytest.mark.parametrize("name", CASES)
seeds = st.integers(0, 2**32 - 1)


def weighted(name):
    return CASES[name].make(sample_weights=True)


def fed(metric, preds, target, weights, size=10**9):
    for batch in zip(*(part.split(size) for part in (preds, target, weights)), strict=True):
        metric.update(*batch[:2], sample_weight=batch[2])
    return metric


@every
@settings(max_examples=max(6, settings().max_examples // 4))
@given(samples=st.integers(2, 20), seed=seeds, size=st.integers(1, 9))
def test_whole_weights_equal_repeated_samples(name, samples, seed, size):
    batch, weights = data(name, samples, seed), whole_weights(samples, seed)
    value = fed(weighted(name), *batch, weights, size).compute()
    assert_right(name, value, *repeated(batch, weights))


@every
@pytest.mark.parametrize("unit", [1e-9 / 7, 1e9 / 7])
def test_only_the_ratios_of_weights_matter(name, unit):
    batch, weights = data(name), whole_weights(12)
    value = weighted(name)(*batch, sample_weight=weights.double() * unit)
    assert_right(name, value / unit if "matrix" in name else value, *repeated(batch, weights))


@every
def test_no_weights_are_ones_and_no_weight_at_all_is_nan(name):
    batch, metric = data(name), weighted(name)
    value = headline(metric(*batch, sample_weight=[0] * 12))
    assert (value == 0).all() if "matrix" in name else value.isnan().all()
    metric.update(batch[0][:0], batch[1][:0], sample_weight=[])
    metric.update(*batch)
    assert_right(name, metric.compute(), *batch)


@every
def test_the_weighted_state_is_apart(name):
    batch, weights = data(name), whole_weights(12)
    first, second = (
        fed(weighted(name), *(part[rows] for part in (*batch, weights)))
        for rows in (slice(5), slice(5, None))
    )
    with pytest.raises(ValueError, match="different options"):
        first.merge_state(CASES[name].make())
    first.merge_state(second)
    assert_right(name, first.compute(), *repeated(batch, weights))


@every
def test_on_an_accelerator(name, as_on_an_accelerator):
    batch, weights, metric = data(name), whole_weights(12), weighted(name)
    assert_right(name, metric(*batch, sample_weight=weights), *repeated(batch, weights))
    assert headline(metric(*batch, sample_weight=-weights)).isnan().all()
    with pytest.raises(ValueError, match="sample_weight that is negative"):
        metric.compute()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], "holds -1"),
        ([1, np.nan], "holds nan"),
        ([1, np.inf], "holds inf"),
        ([1], "2 samples"),
        (np.ones((2, 3)), "covers its whole image"),
        (["a", "b"], "strings"),
    ],
)
def test_bad_weights_lose_nothing(weights, message):
    metric = m.IoU(sample_weights=True)
    metric.update([[1, 1, 0]], [[1, 0, 0]], sample_weight=0.5)
    with pytest.raises(ValueError, match=message):
        metric.update([[1, 1, 1]] * 2, [[1, 1, 1]] * 2, sample_weight=weights)
    assert metric.compute() == 1 / 2


def test_a_metric_without_weights_refuses_them():
    metric, batch = m.Accuracy(), ([0, 1], [1, 1])
    alone = stock.MetricCollection([m.Accuracy(), m.F1Score()])
    for call in (metric, metric.update, alone, alone.update):
        with pytest.raises(ValueError, match="sample_weights=True"):
            call(*batch, sample_weight=[0, 1])
    assert not metric.update_called
    mixed = stock.MetricCollection({"plain": metric, "weighted": m.Accuracy(sample_weights=True)})
    mixed.update(*batch, sample_weight=[0, 1])
    assert mixed(*batch, sample_weight=[0, 1]) == mixed.compute() == {"plain": 0.5, "weighted": 1}


def test_a_set_gives_weights_to_those_built_for_them():
    class Passing(m.Accuracy):
        def update(self, preds, target):
            super().update(preds, target)

    class Hits(torch.nn.Module):
        def forward(self, preds, target, sample_weight):
            return ((preds == target) * sample_weight).sum() / sample_weight.sum()

    members = {
        "plain": m.Accuracy(2),
        "totals": m.Accuracy(sample_weights=True),
        "matrix": m.Accuracy(2, sample_weights=True),
        "subclass": Passing(sample_weights=True),
        "wrapped": stock.wrappers.MinMaxMetric(m.Accuracy(sample_weights=True)),
        "nested": m.MetricSet({"plain": m.Accuracy()}),
        "module": Hits(),
    }
    values = fed(m.MetricSet(members), *torch.tensor([[0, 1], [1, 1], [1, 3]]), size=1).compute()
    assert values == {key: 1 / 2 if "plain" in key else 3 / 4 for key in values}


@settings(max_examples=max(100, settings().max_examples))
@given(batch=batches())
def test_awkward_batches_weigh_as_a_plain_loop_does(batch, monkeypatch):
    monkeypatch.setenv("DEEPML_KERNEL", "portable")
    samples = len(batch.preds)
    rows = torch.stack([counted_by_hand(batch.samples(n, n + 1)).flatten() for n in range(samples)])
    weights = torch.arange(samples).double() / 2
    pooled = count(batch, weights).pooled
    assert pooled[:3].equal(rows[:, :3].sum(0).double())
    assert pooled[4:].equal(weights @ rows[:, 4:].double())


def test_a_bootstrapper_in_a_set_draws_the_weights_with_their_samples():
    drawn = stock.wrappers.BootStrapper(m.Accuracy(sample_weights=True), 5)
    right = torch.arange(40) % 2
    metrics = m.MetricSet({"drawn": drawn})
    metrics.update(right, torch.ones(40).long(), sample_weight=right, ids=range(40))
    assert metrics.compute() == {"drawn/mean": 1, "drawn/std": 0}


def of_labels(score, **options):
    def oracle(preds, target, weights):
        each = np.broadcast_to(weights.reshape(-1, *[1] * (target.ndim - 1)), target.shape)
        kept = target != 255
        return score(target[kept], preds.argmax(1)[kept], sample_weight=each[kept], **options)

    return oracle


def of(score, read=lambda preds: preds.astype("f8"), **options):
    return lambda preds, target, w: score(target, read(preds), sample_weight=w, **options)


def softmax(preds):
    return special.softmax(preds.astype("f8"), 1)


def sigmoid(preds):
    return special.expit(preds.astype("f8"))


def sensitivity(target, preds, sample_weight):
    fpr, tpr, _ = sk.roc_curve(target, preds, sample_weight=sample_weight, drop_intermediate=False)
    return tpr[fpr <= 0.2].max()


def classes(samples, rng):
    return multiclass(samples, rng, void=False)


def images(samples, rng):
    return multiclass(samples, rng, size=(9, 8))


def labels(samples, rng):
    return binary(samples, rng, (3,))


VOID, MACRO = {"ignore_index": 255}, {"average": "macro"}
BINS = {"bins": 1024, "from_logits": True}
FAMILIES = [
    (m.Accuracy, VOID, multiclass, of_labels(sk.accuracy_score)),
    (m.TopKAccuracy, {"k": 2}, classes, of(sk.top_k_accuracy_score)),
    (m.IoU, {"num_classes": 4} | VOID, images, of_labels(sk.jaccard_score, **MACRO)),
    (m.DiceCoefficient, {"num_classes": 4} | VOID, masks, of_labels(sk.f1_score, **MACRO)),
    (
        m.F1Score,
        {"num_classes": 3, "is_multiclass": False},
        labels,
        of(sk.f1_score, lambda p: p > 0, **MACRO),
    ),
    (m.BalancedAccuracy, {"num_classes": 4}, classes, of_labels(sk.balanced_accuracy_score)),
    (m.MatthewsCorrCoef, {"num_classes": 4}, classes, of_labels(sk.matthews_corrcoef)),
    (
        m.CohenKappa,
        {"num_classes": 4, "weights": "linear"},
        classes,
        of_labels(sk.cohen_kappa_score, weights="linear"),
    ),
    (
        m.ConfusionMatrix,
        {"num_classes": 4, "normalize": "true"},
        classes,
        of_labels(sk.confusion_matrix, normalize="true"),
    ),
    (m.AUROC, {}, binary, of(sk.roc_auc_score)),
    (m.AUROC, BINS, binary, of(sk.roc_auc_score)),
    (
        m.AUROC,
        {"num_classes": 4, "average": "weighted"},
        classes,
        of(sk.roc_auc_score, softmax, multi_class="ovr", average="weighted"),
    ),
    (
        m.MeanAveragePrecision,
        {"num_classes": 3, "is_multiclass": False, "average": "micro"},
        labels,
        of(sk.average_precision_score, average="micro"),
    ),
    (m.SensitivityAtSpecificity, {"specificity": 0.8}, binary, of(sensitivity)),
    (m.LogLoss, {"num_classes": 4}, classes, of(sk.log_loss, softmax)),
    (m.BrierScore, {}, binary, of(sk.brier_score_loss, sigmoid)),
    (m.MeanSquaredError, {}, regression, of(sk.mean_squared_error)),
    (m.MeanAbsoluteError, {}, regression, of(sk.mean_absolute_error)),
    (m.R2Score, {}, regression, lambda p, t, w: sk.r2_score(t.astype("f8"), p, sample_weight=w)),
]


@pytest.mark.parametrize(("kind", "options", "draw", "oracle"), FAMILIES)
def test_equals_scikit_learn(kind, options, draw, oracle, kernel):
    rng = np.random.default_rng(0)
    batch, weights = draw(90, rng), rng.exponential(size=90) * (rng.random(90) < 0.8) / 100
    metric = fed(kind(**options, sample_weights=True), *batch, torch.from_numpy(weights), 32)
    wanted = oracle(*(part.numpy() for part in batch), weights)
    np.testing.assert_allclose(metric.compute(), wanted, rtol=1e-6)


@given(seed=seeds)
def test_bounds_hold_the_weighted_value(seed):
    rng = np.random.default_rng(seed)
    batch, weights = binary(30, rng), torch.from_numpy(rng.exponential(size=30) ** 3 / 10)
    for kind, options in (
        (m.MeanAveragePrecision, {}),
        (m.AUROC, {}),
        (m.SensitivityAtSpecificity, {"specificity": 0.7}),
    ):
        exact, binned = (
            fed(kind(bins=bins, from_logits=True, sample_weights=True, **options), *batch, weights)
            for bins in (None, 32)
        )
        low, high = binned.bounds()
        assert low <= exact.compute() <= high


def test_a_weighted_curve_equals_scikit_learns():
    rng = np.random.default_rng(0)
    (preds, target), weights = binary(50, rng), rng.integers(3, size=50) / 7
    metric = fed(m.AUROC(sample_weights=True), preds, target, torch.from_numpy(weights))
    wanted = sk.roc_curve(target, preds, sample_weight=weights, drop_intermediate=False)
    np.testing.assert_allclose(metric.curve()[:2], wanted[:2])


@given(seed=seeds)
def test_rounded_weights_give_a_constant_prediction_no_correlation(seed):
    rng = np.random.default_rng(seed)
    metric = m.MatthewsCorrCoef(5, zero_division=np.nan, sample_weights=True)
    assert metric([2] * 50, rng.integers(5, size=50), sample_weight=rng.random(50)).isnan()

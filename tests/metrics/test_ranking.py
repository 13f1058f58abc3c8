import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from hypothesis import given
from hypothesis import strategies as st
from registry import binary, fed, multiclass
from scipy import special

from deepml.metrics import (
    AUROC,
    CalibrationError,
    F1Score,
    MeanAveragePrecision,
    SensitivityAtSpecificity,
)

AREAS = {MeanAveragePrecision: sk.average_precision_score, AUROC: sk.roc_auc_score}
both = pytest.mark.parametrize("kind", AREAS)
seeds = st.integers(0, 2**32 - 1)


@both
@pytest.mark.parametrize("average", ["macro", "micro", "weighted", None])
@pytest.mark.parametrize("logits", [False, True])
def test_averages_over_pixels(kind, average, logits):
    preds, target = multiclass(5, np.random.default_rng(0), size=(6, 7))
    chances, kept = special.softmax(preds.double().numpy(), 1), (target != 255).numpy()
    truth = np.eye(4)[target.numpy()[kept]]
    wanted = AREAS[kind](truth[:, 1:], np.moveaxis(chances, 1, -1)[kept][:, 1:], average=average)
    options = {"average": average, "ignore_index": 255, "include_background": False}
    skip = slice(1, None) if average is None else ()
    batch = preds if logits else chances, target
    np.testing.assert_allclose(kind(4, **options)(*batch)[skip], wanted, rtol=1e-6)
    low, high = fed(kind(4, bins=4096, from_logits=logits, **options), batch).bounds()
    assert (low.numpy()[skip] <= wanted).all()
    assert (wanted <= high.numpy()[skip]).all()
    assert (high - low).max() < 0.02


@both
@given(seed=seeds, bins=st.sampled_from([1, 2, 7, 64, 1000]), scale=st.sampled_from([0.01, 1, 30]))
def test_bounds_hold_the_exact_value(kind, seed, bins, scale):
    preds, target = binary(60, np.random.default_rng(seed))
    for logits, scores in ((True, preds * scale), (False, (preds * scale).sigmoid())):
        exact = AREAS[kind](target, scores)
        for metric in (kind(bins=bins, from_logits=logits), kind()):
            low, high = fed(metric, (scores, target)).bounds()
            assert 0 <= low.item() <= exact <= high.item() + 1e-15
            assert low <= metric.compute() <= high


def test_bounds_of_one_bin_by_hand():
    batch = [0.1, 0.2, 0.3, 0.4], [1, 1, 0, 0]
    assert fed(AUROC(bins=1, from_logits=False), batch).bounds() == pytest.approx((0, 1))
    bounds = fed(MeanAveragePrecision(bins=1, from_logits=False), batch).bounds()
    assert bounds == pytest.approx(((1 / 3 + 2 / 4) / 2, 1))


def test_bins_tell_apart_probabilities_a_hair_outside_the_range():
    batch = [-1e-5, -1e-6, 0.0, 1.0, 1.000001, 1.00001], [0, 1, 0, 1, 0, 1]
    assert AUROC(bins=16_384, from_logits=False)(*batch) == pytest.approx(6 / 9)


@given(seeds)
def test_rows_with_the_same_probabilities_tie(seed):
    row = torch.from_numpy(np.random.default_rng(seed).normal(size=40))
    row[0] = row[1:].logsumexp(0)  # Log-odds near 0 show the last bit of the sum.
    preds = torch.stack([torch.cat([row[:1], row[1:][torch.randperm(39)]]) for _ in range(50)])
    assert AUROC(40, average=None)(preds, torch.arange(50) % 2)[0] == 0.5


@pytest.mark.parametrize("options", [{}, {"bins": 4096, "from_logits": True}])
def test_curves_equal_scikit_learns(options):
    preds, target = batch = binary(80, np.random.default_rng(0))
    precision, recall, thresholds = fed(MeanAveragePrecision(**options), batch).curve()
    wanted = sk.precision_recall_curve(target, preds)
    np.testing.assert_allclose([precision.flip(0), recall.flip(0)], wanted[:2])
    reached = [(preds.double().sigmoid() > cut)[target == 1].double().mean() for cut in thresholds]
    np.testing.assert_allclose(reached, recall)
    fpr, tpr, _ = fed(AUROC(**options), batch).curve()
    np.testing.assert_allclose([fpr, tpr], sk.roc_curve(target, preds, drop_intermediate=False)[:2])


@given(seed=seeds, logits=st.booleans(), bins=st.sampled_from([None, 4096]))
def test_best_threshold_gives_the_best_f1(seed, logits, bins):
    preds, target = binary(40, np.random.default_rng(seed), size=(2,))
    preds = preds + 0.013 if logits else (preds + 0.013).sigmoid()
    ranking = fed(MeanAveragePrecision(2, False, bins=bins, from_logits=logits), (preds, target))
    got = F1Score(2, False, threshold=ranking.best_threshold(), average=None)(preds, target)
    for label in range(2):
        precision, recall, _ = sk.precision_recall_curve(target[:, label], preds[:, label])
        best = (2 * precision * recall / (precision + recall + 1e-30)).max()
        assert got[label] == pytest.approx(best)


@pytest.mark.parametrize("bins", [None, 16, 16_384])
@pytest.mark.parametrize(
    ("scores", "logits"),
    [([0.5, 0.5, 0.01], False), ([2.25, 2.25, -1], True), ([0, 0, -3.0], True)],
)
def test_best_threshold_with_scores_on_a_bins_edge(bins, scores, logits):
    batch = torch.tensor(scores), [1, 1, 0]
    threshold = fed(AUROC(bins=bins, from_logits=logits), batch).best_threshold()
    assert F1Score(threshold=threshold, from_logits=logits)(*batch) == 1


def test_best_threshold_is_the_best_that_a_probability_can_state():
    batch = [5.0, 38, 45, 50], [0, 0, 1, 1]
    with pytest.warns(UserWarning, match="F1 is 0.8 and not 1"):
        threshold = fed(AUROC(), batch).best_threshold()
    assert F1Score(threshold=threshold)(*batch) == pytest.approx(4 / 5)


def test_best_threshold_at_the_edges():
    assert fed(AUROC(), ([0.3, 0.6], [0, 0])).best_threshold() == 1
    with pytest.warns(UserWarning, match="No probability"):
        assert fed(AUROC(), ([0.0, 0.0, 0.5], [1, 1, 1])).best_threshold() == 0.25
    low = torch.tensor(0.3).nextafter(torch.tensor([0.0, 0.3, 1.0]))
    for pair in (low[:2], low[1:]):
        threshold = fed(AUROC(), (pair, [0, 1])).best_threshold()
        assert F1Score(threshold=threshold)(pair, [0, 1]) == 1


@both
def test_curve_plots(kind):
    metric = fed(kind(4, ignore_index=255), multiclass(30, np.random.default_rng(0)))
    lines = metric.plot_curve()[1].lines
    np.testing.assert_allclose(lines[3].get_ydata(), metric.curve()[3][kind is AUROC])
    assert len(lines) == 4


def test_calibration_by_hand():
    # Bins of a fifth: 0.2 belongs to the first, and 0 and 1 are not lost.
    batch = torch.tensor([0.0, 0.2, 0.3, 1.0]), [0, 1, 0, 0]
    metric = CalibrationError(bins=5)
    assert metric(*batch) == pytest.approx((0.8 + 0.3 + 1) / 4)
    observed = metric.plot_reliability()[1].lines[-1]
    np.testing.assert_allclose(observed.get_xydata(), [[0.1, 0.5], [0.3, 0], [1, 0]], rtol=1e-6)
    assert CalibrationError(2, False)([[0.9, 0.3]], [[1, 0]]) == pytest.approx(0.2)
    assert CalibrationError(2)([[torch.inf, 0]], [1]) == 1


@pytest.mark.parametrize("scale", [1, 1e30, -1])
def test_raw_cuts_are_on_the_scores_own_scale(scale):
    scores = torch.tensor([40.0, 55, 70, 90, 120, 150]) * scale
    target = scores > scores.median()
    metric = fed(AUROC(), (scores, target))
    assert metric.best_threshold(raw=True) == pytest.approx(80 * scale)
    fpr, tpr, cuts = metric.curve(raw=True)
    above = scores > cuts[:, None]
    np.testing.assert_allclose(
        [above[:, side].sum(1) / 3 for side in (~target, target)], [fpr, tpr]
    )


def test_raw_cuts_at_the_edges():
    assert fed(AUROC(), ([0.3, 0.6], [0, 0])).best_threshold(raw=True) == torch.inf
    assert fed(AUROC(), ([0.0, 0.0, 0.5], [1, 1, 1])).best_threshold(raw=True) < 0
    cut = fed(AUROC(), ([-torch.inf, 3, torch.inf], [0, 1, 1])).best_threshold(raw=True)
    assert -torch.inf < cut < 3
    binned = fed(AUROC(bins=36, from_logits=True), ([-2.5, 3.5], [0, 1]))
    assert binned.best_threshold(raw=True) == 3
    with pytest.warns(UserWarning, match="log-odds"):
        fed(AUROC(2), ([[3.0, 0], [0, 3]], [0, 1])).curve(raw=True)


@pytest.mark.parametrize(("specificity", "found"), [(0.9, 2), (0.7, 3), (1, 1), (0, 4)])
def test_a_specificity_that_is_met_exactly(specificity, found):
    target = [1, 0, 1, 0, 0, 1, *[0] * 7, 1]
    metric = SensitivityAtSpecificity(specificity=specificity)
    assert metric(-torch.arange(14.0), target) == found / 4


@pytest.mark.parametrize("specificity", [0, 0.5, 0.9, 1])
@pytest.mark.parametrize("average", [None, "micro"])
@pytest.mark.parametrize("bins", [None, 4096])
def test_the_operating_point_is_the_best_point_of_the_roc_curve(specificity, average, bins):
    target = torch.randint(2, (40, 3))
    logits = (torch.randn(40, 3) + target).mul(4).round() / 4
    options = {"average": average, "bins": bins, "from_logits": True}
    metric = SensitivityAtSpecificity(3, False, specificity=specificity, **options)
    value, point = metric(logits, target), metric.operating_point()
    torch.testing.assert_close(point.sensitivity, value)
    columns = (
        [(logits.flatten(), target.flatten())] if average else zip(logits.T, target.T, strict=True)
    )
    for (scores, truth), (cut, *found) in zip(
        columns, torch.stack(point, -1).view(-1, 3).tolist(), strict=True
    ):
        fpr, tpr, _ = sk.roc_curve(truth, scores, drop_intermediate=False)
        wanted = max(
            (a, 1 - b) for a, b in zip(tpr, fpr, strict=True) if 1 - b >= specificity - 1e-12
        )
        assert found == pytest.approx(wanted)
        called = scores.double().sigmoid() > cut
        assert [sk.recall_score(truth, called, pos_label=side) for side in (1, 0)] == pytest.approx(
            wanted
        )


def test_an_operating_point_that_is_undefined_or_no_probability():
    metric = SensitivityAtSpecificity(specificity=0.9)
    assert torch.stack(metric.operating_point()).isnan().all()
    metric.update([90.0], [1])
    assert torch.stack(metric.operating_point()).isnan().all()
    metric.update([70.0], [0])
    assert metric.operating_point(raw=True) == (80, 1, 1)
    with pytest.warns(UserWarning, match="raw=True"):
        assert metric.operating_point().threshold.isnan()

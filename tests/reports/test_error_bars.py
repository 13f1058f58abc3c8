"""Intervals where the jackknife alone fails, those that are asked for, and the cautions."""

import numpy as np
import pytest
from cases import dice_report, errors, right_on
from registry import fed
from scipy import stats

from deepml import metrics as m
from deepml.reports import ClassificationReport, MetricReport, compare, table


def cautions(page, **options):
    lines = page.to_dict(**options)["convention"].splitlines()
    marked = [line for line in lines if line.startswith("Caution: ")]
    assert lines[: len(marked)] == marked
    return " ".join(marked)


def screening(classes=1, **names):
    """All 10 positives are found, and 171 of 190 negatives."""
    report = ClassificationReport(classes, metrics={"balanced": m.BalancedAccuracy(classes)})
    report.update(*np.repeat([[1, 0, 1], [1, 0, 0]], [10, 171, 19], 1), **names)
    return report


@pytest.mark.parametrize(("classes", "key"), [(1, "balanced"), (2, "balanced"), (2, "recall")])
def test_a_small_class_without_a_mistake_gives_no_certainty(classes, key):
    """For two classes, Price and Bonett add one success and one failure to each."""
    shares, sizes = np.array([11 / 12, 172 / 192]), np.array([12, 192])
    error = np.sqrt((shares * (1 - shares) / sizes).sum()) / 2
    wanted = stats.norm.interval(0.95, shares.mean(), error)
    assert screening(classes).interval(key)[1:] == pytest.approx(wanted)
    grouped = screening(classes, groups=np.arange(200) // 2).interval(key)
    assert grouped.low <= wanted[0] + 1e-12


def test_the_mean_recall_of_skewed_classes_is_covered():
    rng, priors, held = np.random.default_rng(0), 0.7 ** np.arange(10), 0
    for target in rng.choice(10, (100, 100), p=priors / priors.sum()):
        preds = np.where(rng.random(100) < 0.93, target, (target + rng.integers(1, 10, 100)) % 10)
        _, low, high = fed(ClassificationReport(10), (preds, target)).interval("recall")
        held += low <= 0.93 <= high
    assert held >= 92


def test_paired_shares_get_bonett_and_prices_interval():
    """The figures are those of the example of `ci.prop.ps`, in Bonett's R package statpsych."""
    a, b = np.repeat([[0, 1, 0, 1], [0, 0, 1, 1]], [12, 4, 26, 6], 1)
    result = compare(right_on(a), right_on(b), "accuracy")
    assert (result.low, result.high) == pytest.approx((0.2548067, 0.6251933), abs=1e-7)


def test_one_more_mistake_lowers_the_differences_lower_end():
    a = right_on(np.arange(100) >= 10)
    lows = [
        compare(a, right_on(np.arange(100) >= wrong), "accuracy").low for wrong in range(10, 18)
    ]
    assert (np.diff(lows) < 0).all()


def test_the_calibration_errors_allowance_fades():
    """A chance p comes true with p ** 1.4. Over such test sets, the error's SD is about 0.012."""
    rng = np.random.default_rng(0)
    stated = rng.beta(2, 1, (200, 1000))
    came_true = rng.random(stated.shape) < stated**1.4
    bins = (stated * 15).astype(int)
    each = [
        abs(np.bincount(*pair)).sum() / 1000 for pair in zip(bins, stated - came_true, strict=True)
    ]
    widths = []
    for batch in zip(stated[:8], came_true, strict=False):
        report = fed(ClassificationReport(metrics={"ece": m.CalibrationError()}), batch)
        widths.append(np.diff(report.interval("ece", resamples=300)[1:]))
    assert 0.9 < np.mean(widths) / (2 * 1.96 * np.std(each)) < 1.35


@pytest.mark.parametrize("size", [1, 4])
def test_bca_equals_scipys_over_whole_groups(size):
    values = np.random.default_rng(0).lognormal(size=(25, size))
    report = errors(values.ravel(), groups=np.arange(25).repeat(size))
    found = report.interval("mae", method="bca", resamples=20_000)
    wanted = stats.bootstrap([values.mean(1)], np.mean, n_resamples=20_000, random_state=0)
    assert found[1:] == pytest.approx(wanted.confidence_interval, rel=0.015)


def test_bca_has_no_interval_without_a_spread():
    contents = right_on([1] * 9).to_dict(method="bca", resamples=50)
    assert np.isnan(contents["summary"]["accuracy"]["low"])
    assert "do not lie on both sides" in contents["convention"]


@pytest.mark.parametrize("size", [1, 3])
def test_gaffkes_bound_of_zeros_and_ones_is_clopper_and_pearsons(size):
    right, groups = (np.arange(20) >= 3).repeat(size), np.arange(20).repeat(size)
    wanted = stats.binomtest(17, 20).proportion_ci()
    reports = {
        "case_dice": dice_report(right, groups=groups),
        "accuracy": right_on(right, groups=groups),
    }
    for key, report in reports.items():
        found = report.interval(key, method="conservative", resamples=20_000)
        assert found[1:] == pytest.approx(wanted, abs=0.006)


def test_gaffkes_bound_allows_for_the_cases_that_a_class_has():
    """Where n cases score x, an unseen share of Beta(1, n) scores 0 or 1."""
    report = dice_report(np.c_[np.full(30, 0.9), np.r_[np.full(10, 0.8), np.full(20, np.nan)]])
    found = report.interval("case_dice", of_class=1, method="conservative", resamples=20_000)
    share = stats.beta.ppf(0.975, 1, 10)
    assert found[1:] == pytest.approx((0.8 - 0.8 * share, 0.8 + 0.2 * share), abs=0.006)


def test_conservative_keeps_a_shares_exact_interval_and_refuses_other_scores():
    report = right_on(np.arange(40) >= 4)
    found = report.interval("accuracy", method="conservative")
    assert found[1:] == pytest.approx(stats.binomtest(36, 40).proportion_ci())
    assert "missing in f1" in report.to_dict(method="conservative")["convention"]
    for other, key in ((report, "f1"), (errors([1, 2, 3]), "mae")):
        with pytest.raises(ValueError, match=f"'{key}' is neither"):
            other.interval(key, method="conservative")


def test_a_mean_over_few_cases_says_what_can_go_unseen():
    dice = np.random.default_rng(0).integers(70, 90, 100) / 100
    for count, words in ((50, "as common as 6% can go unseen"), (99, 'method="conservative"')):
        assert words in cautions(dice_report(dice[:count]), resamples=50)
    assert not cautions(dice_report(dice), resamples=50)
    assert not cautions(dice_report(dice[:50]), resamples=50, method="conservative")
    assert "far from the rest" in cautions(dice_report(np.r_[dice, 0]), resamples=50)
    loss = fed(MetricReport({"loss": m.LogLoss()}), (dice[:30], np.ones(30, int)))
    assert "as common as 10% can go unseen" in cautions(loss)


def test_a_rare_class_says_what_can_go_unseen_in_it():
    dice = np.random.default_rng(0).integers(70, 90, (120, 2)) / 100
    dice[12:, 1] = np.nan
    found = table({"a": dice_report(dice)}, "case_dice", by_class=True)
    assert "only 12 images, where a failure as common as 22%" in cautions(found)


@pytest.mark.parametrize("key", ["precision", "f1", "ap"])
def test_case_control_weights_get_a_caution(key):
    target = np.arange(100) % 2
    report = ClassificationReport(metrics={"ap": m.MeanAveragePrecision()}, sample_weights=True)
    scores = np.random.default_rng(0).normal(3 * target - 1.5)
    report.update(scores, target, sample_weight=np.where(target, 1, 19))
    assert "Weights are unequal" in cautions(table({"a": report}, key))


def test_pooled_folds_are_not_called_exact(tmp_path):
    pooled, folds = ClassificationReport(), np.arange(200).reshape(2, 100)
    pooled.merge_state(right_on(folds[0] % 9 > 0, ids=folds[0]))
    assert not cautions(pooled)
    pooled.merge_state(right_on(folds[1] % 9 > 0, ids=folds[1]))
    pooled.save(tmp_path / "folds.npz")
    loaded = ClassificationReport.load(tmp_path / "folds.npz")
    for page in (pooled, loaded.subset(range(150)), table({"a": loaded}, "accuracy")):
        assert "share training data" in cautions(page)
        assert "exact" not in page.to_text()
    pooled.reset()
    assert not cautions(fed(pooled, ([1] * 40, [1] * 40)))


def test_a_score_without_a_value_has_its_reason():
    assert "no finite value" in errors([1, np.inf, 2]).to_dict()["convention"]

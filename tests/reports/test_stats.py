"""The statistics alone, on plain arrays, against SciPy and formulas from textbooks."""

import numpy as np
import pytest
from scipy import special, stats

from deepml._stats import differences
from deepml._stats.differences import Swaps
from deepml._stats.intervals import Kind, Method, Traits, estimate, estimate_runs
from deepml._stats.resampling import LeftOut, Resampling

SHARE = Traits(Kind.MEASURED, 0, 1)


def mean(values):
    """Each column of (N, K) values is a score of its own."""
    values = np.asarray(values, float).reshape(len(values), -1)

    def scorer(weights):
        weights = weights.dense() if isinstance(weights, LeftOut) else weights
        return weights @ values / weights.sum(1, keepdims=True)

    return scorer


def singly(samples, **options):
    return Resampling(np.arange(samples), **options)


def measure(scorer, traits, resampling):
    return estimate(scorer, [traits], resampling)[0]


def permutation_p(*arguments):
    return differences.permutation_test(*arguments)[0].p_value


def covered(estimates, truth):
    low, high = np.transpose([each.interval(0.95) for each in estimates])
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("right", [0, 1, 31, 40])
def test_a_proportion_is_exact(right):
    found = measure(mean(np.arange(40) < right), Traits(Kind.PROPORTION, 0, 1), singly(40))
    assert found.interval(0.9) == pytest.approx(stats.binomtest(right, 40).proportion_ci(0.9))


@pytest.mark.parametrize(
    ("bounds", "there", "back", "slope"),
    [
        ((-np.inf, np.inf), lambda x: x, lambda x: x, 1),
        ((0, 1), special.logit, special.expit, 1 / (0.7 * 0.3)),
        ((-1, 1), np.arctanh, np.tanh, 1 / (1 - 0.7**2)),
        ((0, np.inf), np.log, np.exp, 1 / 0.7),
        ((-np.inf, 1), lambda x: -np.log(1 - x), lambda x: 1 - np.exp(-x), 1 / 0.3),
    ],
)
def test_students_interval_on_the_scale_of_the_bounds(bounds, there, back, slope):
    values = np.linspace(0.5, 0.9, 7)
    wanted = back(np.array(stats.t.interval(0.95, 6, there(0.7), stats.sem(values) * slope)))
    found = measure(mean(values), Traits(Kind.COUNTED, *bounds), singly(7))
    assert found.interval(0.95) == pytest.approx(wanted)


def test_a_value_outside_its_stated_bounds_has_none():
    values = np.linspace(2, 3, 7)
    wanted = stats.t.interval(0.95, 6, 2.5, stats.sem(values))
    assert measure(mean(values), SHARE, singly(7)).interval(0.95) == pytest.approx(wanted)


def test_two_unlike_distances_give_no_absurd_end():
    values = [1.0, 60.0]
    linear = stats.t.interval(0.95, 1, np.mean(values), stats.sem(values))[1]
    high = measure(mean(values), Traits(Kind.MEASURED, 0), singly(2)).interval(0.95)[1]
    assert linear < high < 5 * linear


def test_blocks_give_the_error_of_all_units():
    values = np.random.default_rng(0).exponential(size=20_000)
    found = measure(mean(values), Traits(Kind.MEASURED), singly(20_000, resamples=1000))
    assert found.spread.error == pytest.approx(stats.sem(values), rel=0.07)


def test_samples_without_a_spread():
    perfect = measure(mean([1] * 12), SHARE, singly(12))
    assert perfect.interval(0.95) == pytest.approx(stats.binomtest(12, 12).proportion_ci())
    unbounded = measure(mean([0] * 12), Traits(Kind.MEASURED, 0), singly(12))
    alone = measure(mean([0.2, 0.4]), SHARE, Resampling(np.zeros(2, int)))
    for found, reason in ((unbounded, Method.NO_SPREAD), (alone, Method.TOO_FEW)):
        assert found.method is reason
        assert np.isnan(found.interval(0.95)).all()


@pytest.mark.parametrize("samples", [5, 30])
def test_skewed_means_are_covered(samples):
    values = np.random.default_rng(0).beta(5, 1, (samples, 3000))
    assert 0.94 <= covered(estimate(mean(values), [SHARE] * 3000, singly(samples)), 5 / 6) <= 0.98


def test_a_kink_is_covered():
    """The sum of 10 absolute means, all truly 0, is biased by more than its error."""
    values = np.random.default_rng(0).normal(size=(100, 3000))

    def gaps(weights):
        return abs(mean(values)(weights)).reshape(len(weights), 300, 10).mean(2)

    found = estimate(gaps, [Traits(Kind.KINKED, 0, 1)] * 300, singly(100, resamples=300))
    assert covered(found, 0) >= 0.93


def test_runs_cover_their_seeds():
    rng = np.random.default_rng(0)
    images = rng.normal(0.7, 0.05, (50, 2000))
    runs = np.array([images + rng.normal(0, 0.03, 2000) for _ in range(4)])
    found = [estimate_runs(list(map(mean, runs[..., at])), SHARE, singly(50)) for at in range(2000)]
    assert 0.94 <= covered(found, 0.7) <= 0.985


@pytest.mark.parametrize(("samples", "tolerance"), [(2, 1e-12), (9, 1e-12), (16, 0.02)])
def test_the_permutation_test_equals_scipys(samples, tolerance):
    a, b = np.random.default_rng(1).normal([[0], [0.5]], size=(2, samples))
    wanted = stats.permutation_test(
        (a - b,), np.mean, permutation_type="samples", n_resamples=np.inf
    )
    found = permutation_p(mean(np.r_[a, b]), a != b, singly(samples))
    assert found == pytest.approx(wanted.pvalue, abs=tolerance)


def test_few_differing_units_among_many_are_tested_exactly():
    a = np.linspace(0, 1, 600)
    b = a + (np.arange(600) < 15)
    groups = Resampling(np.arange(600) // 3)
    assert permutation_p(mean(np.r_[a, b]), a != b, groups) == 2 / 2**5


def test_the_interval_of_a_difference_is_never_shortened_and_claims_no_more_than_its_test():
    rng = np.random.default_rng(0)
    for samples in [2, 3, 5, 6, 8] * 20:
        a = rng.beta(6, 3, samples)
        b = a + rng.beta(1, 12, samples) - 0.01
        p_value = permutation_p(mean(np.r_[a, b]), a != b, singly(samples))
        found = differences.paired(
            mean(a), mean(b), SHARE, singly(samples), 0.95, Swaps(p_value, 0)
        )
        assert found.low < found.value < found.high
        assert found.low <= 0 or p_value < 0.05
        own = differences.paired(mean(a), mean(b), SHARE, singly(samples), 0.95, Swaps(np.nan, 0))
        assert (found.low <= own.low, found.high >= own.high) == (True, True)
        assert found.p_value == p_value


def test_unpaired_means_of_equal_size_get_students_p():
    a, b = np.linspace(0, 1, 12), np.linspace(0, 2, 12)
    sides = (measure(mean(x), Traits(Kind.COUNTED), singly(12)) for x in (a, b))
    statistic = stats.ttest_ind(b, a, equal_var=False).statistic
    assert differences.unpaired(*sides, 0.95).p_value == pytest.approx(
        2 * stats.t.sf(statistic, 11)
    )


def test_holm_by_hand():
    adjusted = differences.holm([0.04, np.nan, 0.01, 0.03, 0.6])
    np.testing.assert_allclose(adjusted, [0.09, np.nan, 0.04, 0.09, 0.6])

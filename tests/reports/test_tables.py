"""A table's marks, cells, classes and cautions."""

import csv
import io

import numpy as np
import pytest
from cases import dice_report, errors, right_on
from registry import fed
from scipy import stats

from deepml._warnings import DeepmlWarning
from deepml.reports import RegressionReport, compare, table

ORGANS = [f"organ_{letter}" for letter in "abcdefghi"]


@pytest.fixture(scope="module")
def dice():
    """Of three models in 12 cases of 9 organs. The second is as good as the first."""
    rng = np.random.default_rng(0)
    best = rng.integers(70, 90, (12, 9))
    close = best + np.resize([[3], [-3], [2], [-3]], (12, 1))
    return {"best": best / 100, "close": close / 100, "poor": (best - 20) / 100}


@pytest.fixture(scope="module")
def by_class(dice):
    models = {name: dice_report(each, class_names=ORGANS) for name, each in dice.items()}
    return table(models, "case_dice", by_class=True, percent=True, resamples=200)


def test_ties_with_the_best_are_marked(by_class):
    marks = {(row["model"], row["best"], row["tied"]) for row in by_class.to_dict()["rows"]}
    assert marks == {("best", True, False), ("close", False, True), ("poor", False, False)}
    for text in (by_class.to_text(), by_class.to_markdown(), by_class.to_html()):
        assert text.count("†") == 9 + 1
    assert by_class.to_latex().count(r"$\dagger$") == 9 + 1


def test_each_class_has_a_column(by_class, dice):
    rows = list(csv.DictReader(io.StringIO(by_class.to_csv())))
    assert [row["class"] for row in rows] == ORGANS * 3
    assert [float(row["value"]) for row in rows[-9:]] == pytest.approx(dice["poor"].mean(0))
    assert max(map(len, by_class.to_text().splitlines())) <= 100
    assert by_class.to_markdown().splitlines()[0].count("organ") == 9


def test_cells_with_the_spread_of_the_cases(by_class, dice):
    each = 100 * dice["poor"][:, 0]
    assert f"{each.mean():.1f} ± {each.std(ddof=1):.1f}" in by_class.to_text(cell="sd")
    median = "{:.3f} [{:.3f}, {:.3f}]".format(*np.percentile(each, [50, 25, 75]))
    assert median in by_class.to_text(cell="median", digits=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": ["iou", "dice"], "by_class": True}, "one key"),
        ({"keys": "pixel_accuracy", "by_class": True}, "A class's score"),
        ({"keys": "iou", "cell": "sd"}, "needs a mean over cases"),
        ({"keys": "iou", "cell": "range"}, "cell must be one of"),
        ({"keys": "iou", "method": "conservative"}, "'iou' is neither"),
        ({"keys": "iou", "method": "wald"}, "method must be one of"),
    ],
)
def test_what_a_score_cannot_show_is_refused(dice, options, message):
    with pytest.raises(ValueError, match=message):
        table({"a": dice_report(dice["best"])}, **options)


def test_a_table_keeps_the_reports_caution(dice):
    report = dice_report(dice["best"][:8])
    cautions = [line for line in report.to_dict()["convention"].splitlines() if "Caution" in line]
    assert f"as common as {1 - 0.05 ** (1 / 8):.0%}" in cautions[0]
    note = table({"a": report}, "case_dice").to_dict()["convention"].splitlines()
    assert note[: len(cautions)] == cautions
    assert "conservative" in note[1]


def test_a_row_that_lacks_a_case_is_paired_on_the_rest():
    base = np.random.default_rng(0).gamma(9, 1, 60)
    a, b = errors(base), errors(base - np.linspace(0, 0.2, 60))
    shared = [at for at in range(60) if at != 7]
    with pytest.warns(DeepmlWarning, match="paired on the 59 samples"):
        found = table(
            {"a": a, "b": b.subset(shared), "site": b.subset(range(50))}, "mae", baseline="a"
        )
    contents, wanted = found.to_dict(), compare(a.subset(shared), b.subset(shared), "mae")
    _, row, site = contents["rows"]
    assert (row["paired"], site["paired"]) == (True, False)
    assert (row["difference"], row["p_uncorrected"]) == (wanted.difference, wanted.p_value)
    assert "Caution: a and b are paired on the 59 samples" in contents["convention"]
    assert "Caution: a and site share 50 samples" in contents["convention"]


def test_two_sites_that_are_numbered_from_0_share_nothing():
    a, b = (fed(RegressionReport(), ([0.0] * n, np.arange(n) + n)) for n in (20, 30))
    assert "share" not in table({"a": a, "b": b}, "mae").to_dict()["convention"]


def test_many_tests_get_enough_swaps():
    """Six tests of 100 swaps could not get below 0.06."""
    base = np.arange(1.0, 31)
    models = {"base": errors(base)} | {f"m{n}": errors(base + n) for n in range(1, 7)}
    rows = table(models, "mae", baseline="base", resamples=100).to_dict()["rows"]
    assert max(row["p_value"] for row in rows[1:]) <= 0.01


def test_a_single_runs_seed_is_not_claimed():
    base = np.arange(1.0, 31)
    models = {"one": errors(base), "three": [errors(base + shift) for shift in (1, 2, 4)]}
    assert "The seed of one is not covered" in table(models, "mae").to_dict()["convention"]


def test_the_method_changes_intervals_and_no_test():
    models = {"a": right_on(np.arange(40) >= 9), "b": right_on(np.arange(30) >= 2)}
    found = table(models, "accuracy", baseline="a")
    ours, bca = (found.to_dict(method=method)["rows"][1] for method in ("auto", "bca"))
    assert ours["low"] == pytest.approx(stats.binomtest(28, 30).proportion_ci().low)
    assert (bca["low"] > ours["low"], bca["p_value"]) == (True, ours["p_value"])


def test_groups_on_one_side_leave_a_row_untested():
    right = np.arange(8) >= 2
    models = {"a": right_on(right), "b": right_on(~right, groups=np.arange(8) // 2)}
    assert [row["tied"] for row in table(models, "accuracy").to_dict()["rows"]] == [False, False]


def test_the_forest_plot_says_what_is_corrected():
    models = {"a": right_on(np.arange(40) >= 9), "b": right_on(np.arange(40) >= 2)}
    (panel,) = table(models, "accuracy", baseline="a").plot()[1]
    assert "not corrected" in panel.get_xlabel()
    assert "Holm" in panel.texts[0].get_text()


def test_the_more_cautious_verdict_stands():
    """All eight samples get worse, but one of them makes nearly all of the difference."""
    a, b = errors([1] * 8), errors([1.1] * 7 + [9])
    result = compare(a, b, "mae")
    assert (result.p_value, result.low < 0) == (2 / 2**8, True)
    assert str(result).endswith("undecided")
    assert (
        "holds 0 for b in mae"
        in table({"a": a, "b": b}, "mae", baseline="a").to_dict()["convention"]
    )

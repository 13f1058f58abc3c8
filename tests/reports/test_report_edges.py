"""Reports on scores that are NaN, infinite, absent, far from 1 or not in float64."""

import csv
import io
import math

import numpy as np
import pytest
import torch
from probes import replace_everywhere
from registry import CASES, assert_right, data, fed, repeated, whole_weights

from deepml import metrics as m
from deepml.reports import ClassificationReport, RegressionReport, SegmentationReport, table

REPORTS = [name for name in CASES if name.endswith("_report")]


@pytest.mark.parametrize("name", REPORTS)
def test_a_subset_without_the_nan_sample_has_the_others_score(name, kernel, tmp_path):
    preds, target = data(name)
    spoiled = preds.clone()
    spoiled.view(-1)[0] = torch.nan
    report = fed(CASES[name].make(), (spoiled, target))
    report.save(tmp_path / "nan.npz")
    for each in report, type(report).load(tmp_path / "nan.npz"):
        assert_right(name, each.subset(range(1, 12)).compute(), preds[1:], target[1:])
        with pytest.warns(UserWarning, match="NaN scores"):
            assert all(map(torch.isnan, each.subset(range(5)).compute().values()))


def test_a_group_keeps_the_nan_of_its_slices():
    report, nan = SegmentationReport(), math.nan
    report.update([[nan, 1], [nan, 0], [1, 1]], [[1, 1], [1, 0], [1, 0]], groups=["a", "a", "b"])
    assert report.by_group().subset(["b"]).compute()["iou"] == 1 / 2
    with pytest.warns(UserWarning, match="NaN scores"):
        assert [row["tp"] for row in report.by_group().cases()] == [1, 1]


def test_an_infinite_miss_leaves_the_median():
    truth = torch.zeros(3, 1, 9).long().index_fill(2, torch.tensor(0), 1)
    preds = torch.stack([truth[0].roll(1), truth[1].roll(2), 0 * truth[2]])
    report = SegmentationReport(metrics={"hd": m.HausdorffDistance(missed=math.inf)})
    found = fed(report, (preds, truth)).to_dict()["summary"]["hd"]
    assert [found[key] for key in ("value", "q1", "median", "q3")] == [math.inf, 1.5, 2, math.inf]


@pytest.mark.parametrize(("average", "alone"), [(None, math.nan), ("macro", 1)])
def test_a_binary_member_on_empty_masks_has_its_own_value_everywhere(average, alone):
    empty, metric = torch.zeros(2, 4).long(), m.DiceCoefficient(per_image=True, average=average)
    report = fed(SegmentationReport(metrics={"own": metric}), (empty, empty))
    found = report.compute()["own"], report.interval("own").value, metric(empty, empty)
    np.testing.assert_array_equal([*found, report.to_dict()["classes"][0]["own"]], alone)


class Percent(m.ConfusionMetric):
    plot_upper_bound = 100

    def score(self, counts):
        return 100 * counts.tp / (counts.tp + counts.fn)


@pytest.mark.parametrize("hits", [39, 40])
def test_an_interval_keeps_to_the_bounds_that_a_users_class_states(hits):
    report = ClassificationReport(metrics={"own": Percent()})
    report.update(torch.arange(40) < hits, torch.ones(40).long())
    value, low, high = report.interval("own")
    assert 75 < low < value <= high <= 100


@pytest.mark.parametrize("scale", [1e-170, 1e170])
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"confusion_matrix"}))
def test_the_scale_of_the_weights_changes_nothing(name, scale):
    batch, weights, metric = data(name), whole_weights(12), CASES[name].make(sample_weights=True)
    metric.update(*batch, sample_weight=weights.double() * scale)
    assert_right(name, metric.compute(), *repeated(batch, weights))
    if name in REPORTS:
        plain, key = CASES[name].make(sample_weights=True), next(iter(metric.compute()))
        plain.update(*batch, sample_weight=weights)
        assert metric.interval(key) == pytest.approx(plain.interval(key))


def test_the_error_of_a_subclass_is_not_laid_to_the_file(tmp_path):
    class Own(RegressionReport):
        def __init__(self):
            super().__init__()

    fed(Own(), ([1.0], [2.0])).save(tmp_path / "own.npz")
    with pytest.raises(TypeError, match="unexpected keyword argument 'num_outputs'"):
        Own.load(tmp_path / "own.npz")


def test_one_row_a_sample():
    report = ClassificationReport(2, class_names=["=cat", 'a "dog", maybe'])
    report.update([[0.25, 0.75], [0.5, 0.125]], [0, 0], ids=["a", "b"])
    assert list(csv.reader(io.StringIO(report.to_csv(per="sample")))) == [
        ["id", "group", "target", "predicted", "confidence", "accuracy"],
        ["a", "", "'=cat", 'a "dog", maybe', "0.75", "0.0"],
        ["b", "", "'=cat", "'=cat", "0.5", "1.0"],
    ]
    values = fed(RegressionReport(), ([1.0, 2.0], [3.0, 2.0])).to_csv(per="sample")
    assert [row["mae"] for row in csv.DictReader(io.StringIO(values))] == ["2.0", "0.0"]


@pytest.mark.parametrize("form", ["to_csv", "to_latex", "to_html", "to_markdown", "to_text"])
def test_a_format_takes_no_path(form):
    report = fed(RegressionReport(), ([1.0], [2.0]))
    for each in report, table({"a": report}, "mae"):
        with pytest.raises(TypeError, match=r"returns the text.*'out'\).write_text"):
            getattr(each, form)("out")


@pytest.mark.parametrize("weighted", [False, True])
def test_rows_from_a_device_without_float64_compute_on_the_cpu(weighted, monkeypatch):
    reports = {
        "regression_report": RegressionReport(sample_weights=weighted),
        "classification_report": CASES["classification_report"].make(
            metrics={"nll": m.LogLoss(4, ignore_index=255)}, sample_weights=weighted
        ),
    }
    with monkeypatch.context() as on_the_device:
        replace_everywhere(on_the_device, "wide_float", lambda device: torch.float32)
        for name, report in reports.items():
            report.update(*data(name))
    assert_right("classification_report", reports[name].compute(), *data(name))
    preds, target = data("regression_report")
    wanted = (preds - target).abs().mean()
    assert reports["regression_report"].compute()["mae"] == pytest.approx(wanted)

"""torchmetrics' metrics and string labels in reports."""

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
import torchmetrics as tm
from project import STORED
from torchmetrics import classification as stock

from deepml import Trainer
from deepml.metrics import Accuracy, F1Score, MetricSet
from deepml.reports import ClassificationReport, MetricReport, SegmentationReport, compare

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torchmetrics")

NAMES = ["cat", "dog", "eel"]
PREDS, TARGET = ["cat", "eel", "dog", "dog", "cat"], ["cat", "dog", "dog", "eel", "cat"]


def members(task):
    options = {"task": task, "num_classes": 4, "num_labels": 4}
    found = {
        "acc": tm.Accuracy(**options),
        "macro_f1": tm.F1Score(average="macro", **options),
        "each": tm.JaccardIndex(average="none", **options),
        "mcc": tm.MatthewsCorrCoef(**options),
        "auroc": tm.AUROC(**options),
        "ap": tm.AveragePrecision(**options),
    }
    more = {"top2": tm.Accuracy(top_k=2, **options)} if task == "multiclass" else {}
    return found | more


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_stock_metrics_keep_their_values_and_get_error_bars(task, tmp_path):
    """Class 3 never occurs."""
    preds = torch.randn(60) if task == "binary" else torch.randn(60, 4) - 9 * torch.eye(4)[3]
    target = (
        torch.randint(3, (60,))
        if task == "multiclass"
        else (preds + torch.randn_like(preds) > 0).long()
    )
    classes = (1, None) if task == "binary" else (4, task == "multiclass")
    given = members(task)
    wanted = {key: metric(preds, target) for key, metric in given.items()}
    for report in (ClassificationReport(*classes, metrics=given), MetricReport(given)):
        report.update(preds, target)
        report.save(tmp_path / "report.npz")
        loaded = type(report).load(tmp_path / "report.npz")
        for each in (report, loaded):
            torch.testing.assert_close({key: each.compute()[key] for key in given}, wanted)
    for key in given:
        value, low, high = loaded.interval(key, resamples=100)
        assert low < value < high, key
    assert compare(report, loaded, "acc").difference == 0
    assert not any(type(metric).__module__.startswith("deepml") for metric in given.values())


def test_a_stock_accuracy_has_the_interval_of_a_share():
    report = ClassificationReport(
        class_names=NAMES, metrics={"acc": stock.MulticlassAccuracy(3, average="micro")}
    )
    report.update(PREDS, TARGET)
    assert report.interval("acc") == report.interval("accuracy")


def test_a_stock_metric_on_masks():
    preds, target = torch.randint(3, (2, 6, 4, 4))
    report = SegmentationReport(
        3, ignore_index=0, metrics={"f": stock.MulticlassF1Score(3, ignore_index=0)}
    )
    torch.testing.assert_close(
        report(preds, target)["f"], stock.MulticlassF1Score(3, ignore_index=0)(preds, target)
    )


def test_a_stored_report_with_stock_metrics():
    """Of the labels [0, 1, 1, 1] against [0, 1, 1, 2], of four classes."""
    values = ClassificationReport.load(STORED / "converted_report_2.npz").compute()
    assert (values["micro"], *values["each"]) == pytest.approx([3 / 4, 1, 2 / 3, 0, 0])


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (stock.MulticlassAUROC(3, thresholds=9), "only with thresholds=None"),
        (stock.MulticlassConfusionMatrix(3), "being a MulticlassConfusionMatrix"),
        (stock.MulticlassF1Score(3, top_k=2), "With top_k, only an accuracy"),
        (stock.MulticlassF1Score(4), "num_classes=4, but the report"),
    ],
)
def test_a_stock_metric_that_does_not_fit(metric, message):
    with pytest.raises(ValueError, match=message):
        ClassificationReport(3, metrics={"m": metric})


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda labels: np.array(labels, object)])
def test_names_as_labels(form, tmp_path):
    report = ClassificationReport(class_names=NAMES)
    report.update(form(PREDS[:2]), form(TARGET[:2]))
    report.save(tmp_path / "report.npz")
    report = ClassificationReport.load(tmp_path / "report.npz")
    report.update(torch.eye(3)[[1, 1, 0]], form(TARGET[2:]))
    assert report.compute()["f1"] == pytest.approx(sk.f1_score(TARGET, PREDS, average="macro"))
    assert sorted(report.confusions()) == [("dog", "eel", 1), ("eel", "dog", 1)]


def test_two_names_are_a_binary_task_whose_second_is_positive():
    report = ClassificationReport(class_names=["spam", "ham"], ignore_index=-1)
    assert report([0.9, 0.9, 0.9], ["ham", "spam", -1])["precision"] == 1 / 2
    assert report("ham", "ham")["recall"] == 1


def test_a_name_that_spells_the_void_is_a_class():
    report = ClassificationReport(class_names=["-1", "1"], ignore_index=-1)
    assert report(["1", "1"], ["-1", "1"])["accuracy"] == 1 / 2


@pytest.mark.parametrize(
    ("options", "classes"),
    [
        ({"class_names": iter(NAMES)}, 3),
        ({"class_names": dict(enumerate(NAMES)), "ignore_index": 0}, 3),
        ({"class_names": {"0": "no", "1": "yes", "255": "void"}, "ignore_index": 255}, 1),
        ({"class_names": NAMES[:2], "is_multiclass": True}, 2),
        ({"class_names": NAMES, "is_multiclass": False}, 3),
    ],
)
def test_the_names_give_the_number_of_classes(options, classes):
    assert ClassificationReport(**options).num_classes == classes


@pytest.mark.parametrize(
    ("names", "target", "message"),
    [
        (NAMES, ["cat", "Dog"], "target holds the label 'Dog', but .* are 'cat', 'dog', 'eel'"),
        (NAMES, np.array(["cat", None]), "the label 'None'"),
        (["cat", "crane", "crane"], ["cat", "crane"], "Several classes are named 'crane'"),
    ],
)
def test_a_label_that_names_no_one_class(names, target, message):
    report = ClassificationReport(class_names=names)
    with pytest.raises(ValueError, match=message):
        report.update(["cat", "cat"], target)
    assert report.update_count == 0


def test_names_in_a_set_and_in_the_trainer():
    report = ClassificationReport(class_names=NAMES, metrics={"each": F1Score(3, average="none")})
    loader = torch.utils.data.DataLoader(
        list(zip(torch.eye(3)[[0, 2, 1, 1, 0]], TARGET, strict=True)), 2
    )
    scores = Trainer(torch.nn.Identity(), None, progress=False).evaluate(loader, {"r": report})
    assert scores["r/accuracy"] == pytest.approx(sk.accuracy_score(TARGET, PREDS))
    report.reset()
    with pytest.raises(ValueError, match=r"'acc'.* holds strings"):
        MetricSet({"r": report, "acc": Accuracy()}).update(PREDS, TARGET)
    assert report.update_count == 0

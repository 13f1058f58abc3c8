"""Our constructors, given torchmetrics' arguments."""

import inspect

import pytest
import torch

from deepml import metrics as m
from deepml.reports import ClassificationReport


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: m.F1Score(task="multiclass", num_classes=3), 'For task, .*average="micro"'),
        (lambda: m.Accuracy("binary"), "For task, leave it out"),
        (
            lambda: m.IoU(task="multilabel", num_labels=7),
            "write num_classes=7, is_multiclass=False",
        ),
        (lambda: m.Accuracy(top_k=3), r"write TopKAccuracy\(k=3\)"),
        (lambda: m.AUROC(thresholds=100), "write bins="),
        (lambda: m.Recall(multidim_average="samplewise"), "write per_image=True"),
        (lambda: ClassificationReport(validate_args=False), "For validate_args, leave it out"),
    ],
)
def test_the_error_names_what_to_write(make, message):
    with pytest.raises(ValueError, match=f"{message}.*deepml.convert"):
        make()


@pytest.mark.parametrize("kind", [m.F1Score, m.IoU, m.AUROC, m.R2Score, m.HausdorffDistance])
def test_an_average_of_none_as_a_word(kind):
    preds = torch.randn(4, 3, 5, 5)
    real = "num_outputs" in inspect.signature(kind.__init__).parameters
    target = torch.randn_like(preds) if real else torch.randint(3, (4, 5, 5))
    value, wanted = (kind(3, average=average)(preds, target) for average in ("none", None))
    assert value.shape == (3,)
    torch.testing.assert_close(value, wanted, equal_nan=True)


def test_an_average_of_none_as_a_word_for_objects():
    box = [{"boxes": [[0, 0, 5, 5]], "labels": [1], "scores": [1]}]
    assert m.DetectionAP(2, average="none")(box, box).nan_to_num(-1).tolist() == [-1, 1]
    ones = torch.ones(1, 2, 2, 2)
    found = m.PanopticQuality([1], [2], average="none")(ones, ones)
    assert found.nan_to_num(-1).tolist() == [1, -1]

"""What the registry's laws do not show of a user's `AdditiveMetric`."""

import math

import pytest
import torch
from own_metrics import MeanRelativeError
from registry import fed
from torchmetrics import MetricCollection

from deepml.metrics import AdditiveMetric


class Within(AdditiveMetric):
    terms = ("hits", "entries")

    def __init__(self, margin, **options):
        super().__init__(**options)
        self.margin = margin

    def measure(self, preds, target):
        return (preds - target).abs() <= self.margin, ~target.isnan()

    def score(self, hits, entries):
        return hits / entries


def test_a_formula_may_leave_out_missing_targets():
    assert Within(1)([0.0, 0, 0], [1.0, 5, math.nan]) == 1 / 2


@pytest.mark.parametrize("shapes", [((3, 1), (3,)), ((3,), (3, 1))])
def test_a_channel_of_one_is_not_broadcast(shapes):
    preds, target = torch.tensor([1.0, 2, 6]).view(shapes[0]), torch.tensor([1.0, 2, 3])
    assert MeanRelativeError()(preds, target.view(shapes[1])) == pytest.approx(1 / 3)


def test_half_precision_is_measured_in_float32():
    preds, target = torch.tensor([60_000.0]).half(), torch.tensor([0.5]).half()
    assert MeanRelativeError()(preds, target) == 119_999


def test_other_parameters_neither_merge_nor_share_a_state():
    with pytest.raises(ValueError, match="parameters of their own"):
        Within(1).merge_state(Within(2))
    Within(1).merge_state(Within(1, sync_on_compute=False))
    both = MetricCollection({"near": Within(1), "far": Within(2)})
    assert fed(both, ([0.0], [0.0]), ([0.0], [2.0])).compute() == {"near": 1 / 2, "far": 1}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"measure": lambda self, preds, target: (preds.sum(), target)}, "Leave the summing"),
        ({"measure": lambda self, preds, target: preds}, "each of the terms"),
        ({"score": lambda self, error, entries: torch.stack([error, entries])}, "one number"),
        ({"terms": "error"}, "as a tuple"),
    ],
)
def test_a_formula_of_the_wrong_form(members, message):
    with pytest.raises((ValueError, TypeError), match=message):
        type("Own", (MeanRelativeError,), members)()([1.0, 2.0], [1.0, 2.0])


def test_narrow_integers_do_not_wrap():
    preds, target = torch.tensor([[10], [20]], dtype=torch.uint8)
    assert MeanRelativeError()(preds, target) == 1 / 2

"""A pickle is the public class, its arguments and its state. A deep copy goes the same way."""

import copy
import pickle
import pickletools
import re
import sys
import threading

import pytest
import torch
import torchmetrics
import torchmetrics.classification as stock
from own_metrics import Tversky
from project import STORED
from registry import CASES, OBJECTS, assert_right, data, fed

import deepml
from deepml import metrics as m
from deepml.reports import ClassificationReport

copies = pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda metric: pickle.loads(pickle.dumps(metric))]
)


def names_in(thing):
    codes = pickletools.genops(pickle.dumps(thing, protocol=2))
    return {name.replace(" ", ".") for code, name, _ in codes if code.name == "GLOBAL"}


def private_names(thing):
    return {name for name in names_in(thing) if re.match(r"deepml.*\._", name)}


@pytest.mark.parametrize("name", CASES | OBJECTS)
def test_no_private_class_is_named(name):
    metric = fed((CASES | OBJECTS)[name].make(), data(name))
    assert private_names([metric, m.MetricSet({"it": metric, "l1": torch.nn.L1Loss()})]) == set()


@pytest.mark.parametrize("path", sorted(STORED.glob("pickled_*")), ids=lambda path: path.name)
def test_an_old_pickle_is_saved_again_without_them(path):
    names = private_names(torch.load(path, weights_only=False))
    assert names <= {f"{m.Counts.__module__}.Counts"}  # One sample holds that public result too.


@copies
def test_a_converted_metric_is_the_stock_class_converted(copied):
    theirs = stock.MultilabelFBetaScore(2.0, 3, threshold=0.3, average=None, ignore_index=-1)
    ours, batch = deepml.convert(theirs.clone()), (torch.rand(9, 3), torch.randint(-1, 2, (9, 3)))
    assert {name for name in names_in(ours) if "deepml" in name} == {"deepml.convert"}
    again = copied(fed(ours, batch))
    torch.testing.assert_close(fed(again, batch).compute(), theirs(*batch))
    assert (again.update_count, ours.update_count, again.threshold) == (2, 1, 0.3)


def doubled(metric, inputs, value):
    return 2 * value


@copies
def test_what_was_changed_after_construction_is_kept(copied):
    metric = m.FBetaScore(beta=1, sync_on_compute=False, compute_on_cpu=True).eval()
    metric.beta, metric.note = 2, "mine"
    metric.persistent(True)
    metric.register_forward_hook(doubled)
    batch = [1, 1, 0, 0], [1, 0, 1, 1]
    again = copied(fed(metric, batch))
    assert (again.note, again.update_count, again.training) == ("mine", 1, False)
    assert (again.sync_on_compute, again.compute_on_cpu) == (False, True)
    assert list(again.state_dict()) == ["counts_binary"]
    assert again(*batch) == pytest.approx(2 * 5 / 14)


class Once(m.IoU):
    made = 0

    def __init__(self, secret):
        Once.made += 1
        self._secret = secret
        super().__init__(4, ignore_index=255)
        self.add_state("batches", torch.tensor(0), "sum")
        self.layer = torch.nn.Linear(1, 1)

    def update(self, preds, target):
        super().update(preds, target)
        self.batches += 1


@copies
def test_a_subclass_keeps_its_attributes_without_its_constructor(copied):
    metric = fed(Once("mine"), data("iou"))
    made, again = Once.made, copied(metric)
    assert (Once.made, again._secret, again.batches) == (made, "mine", 1)
    assert again.layer.weight == metric.layer.weight
    assert_right("iou", again.compute(), *data("iou"))
    again.reset()
    assert again.batches == 0
    assert copied(Tversky(0.25)).alpha == 0.25


@copies
def test_arguments_are_remembered_as_they_were(copied):
    names, members = ["a", "b", "c"], {"f2": m.FBetaScore(3, beta=2, ignore_index=9)}
    report = ClassificationReport(class_names=names, ignore_index=iter([9]), metrics=members)
    names.clear()
    members.clear()
    again = fed(copied(report), ([0, 1, 2], [0, 1, 9]))
    assert (again.class_names, again.compute()["f2"]) == (("a", "b", "c"), 1)


def test_a_pickle_opens_without_its_extra_and_without_its_warnings(monkeypatch):
    with pytest.warns(UserWarning, match="almost the least"):
        metric = fed(m.HausdorffDistance(4, percentile=0.95, ignore_index=255), data("hd95"))
    monkeypatch.setitem(sys.modules, "numba", None)
    assert pickle.loads(pickle.dumps(metric)).compute() == metric.compute()


def test_a_pickle_of_a_later_version_is_refused():
    with pytest.raises(ValueError, match="newer deepml"):
        m.IoU().__setstate__(m.IoU().__getstate__() | {"version": 5})


class Recording(torchmetrics.Metric):
    def __init__(self, **options):
        super().__init__(**options)
        self._sizes = []


class Locked(m.IoU, Recording):
    def __getstate__(self):
        state = super().__getstate__()
        del state["lock"]
        return state


def test_a_subclass_finds_its_own_attributes_and_keeps_another_bases():
    metric = Locked(3)
    metric.lock, metric._sizes = threading.Lock(), [16]
    assert copy.deepcopy(metric)._sizes == [16]


def test_a_member_whose_hook_leads_to_its_set():
    metric = m.IoU(3)
    metric.register_forward_hook(m.MetricSet({"iou": metric}).reset)
    metric.update([0, 1], [0, 1])
    assert copy.deepcopy(metric).compute() == 1


def test_rows_in_metric_state_are_copies():
    metric = m.AUROC()
    metric.update([0.2, 0.7], [0, 1])
    metric.metric_state["scores"][0].neg_()
    assert metric.compute() == 1

"""`convert` on collections, wrappers and modules, and what it leaves alone."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torchmetrics as tm
from project import STORED
from torch import nn
from torchmetrics import classification as stock
from torchmetrics import wrappers

from deepml import convert
from deepml.metrics import IoU, MetricSet

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torchmetrics")


def batches():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3, 9, 4, generator=generator)
    return list(zip(logits, torch.randint(3, (3, 9), generator=generator), strict=True))


def f1(**options):
    return tm.F1Score(task="multiclass", num_classes=4, **options)


def is_ours(metric):
    return type(metric).__module__.startswith("deepml.")


def collection(**options):
    members = {
        "f1": f1(average="macro"),
        "top2": stock.MulticlassAccuracy(4, top_k=2),
        "counts": stock.MulticlassStatScores(4),
        "iou": wrappers.ClasswiseWrapper(stock.MulticlassJaccardIndex(4, None), list("abcd")),
        "auroc": stock.MulticlassAUROC(4),
        "matrix": stock.MulticlassConfusionMatrix(4),
    }
    return tm.MetricCollection(members, **options)


def used_before():
    metrics = collection()
    metrics.update(*batches()[0])
    metrics.reset()
    return metrics


CONTAINERS = {
    "cloned": lambda: collection().clone(prefix="val_"),
    "without groups": lambda: collection(compute_groups=False),
    "given groups": lambda: collection(compute_groups=[["f1", "counts"], ["matrix", "iou"]]),
    "found groups": used_before,
    "nested": lambda: tm.MetricCollection([collection(prefix=each, postfix="_") for each in "xy"]),
    "composed": lambda: (f1() + stock.MulticlassRecall(4)) / 2,
    "indexed": lambda: f1(average=None)[1],
    "set": lambda: MetricSet({"f1": f1(average=None), "iou": IoU(4)}),
    "extremes": lambda: wrappers.MinMaxMetric(f1()),
    "resampled": lambda: wrappers.BootStrapper(f1(), 3),
}


@pytest.mark.parametrize("call", ["update", "forward"])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_container_gives_the_same_keys_and_values(kind, call):
    before, after = CONTAINERS[kind](), CONTAINERS[kind]()
    assert convert(after) is after
    assert not any(isinstance(part, stock.MulticlassF1Score) for part in after.modules())
    for part in before.modules():  # A stock collection can leave a wrapped metric's cache stale.
        vars(part)["compute_with_cache"] = False
    values = [], []
    for metric, found in zip((before, after), values, strict=True):
        torch.manual_seed(0)
        for batch in batches():
            found += [getattr(metric, call)(*batch), metric.compute()]
        metric.reset()
        found += [getattr(metric, call)(*batch), copy.deepcopy(metric).compute()]
    torch.testing.assert_close(*values)


def test_a_collection_counts_a_batch_once_for_those_that_read_it_alike():
    kinds = stock.MulticlassAccuracy, stock.MulticlassJaccardIndex, stock.MulticlassCohenKappa
    metrics = tm.MetricCollection([convert(kind(4)) for kind in kinds])
    metrics.update(*batches()[0])
    assert metrics.compute_groups == {0: [kind.__name__ for kind in kinds]}


def test_a_tracker_keeps_the_epochs_that_it_has():
    before, after = (wrappers.MetricTracker(tm.MetricCollection({"f1": f1()})) for _ in range(2))
    for batch in batches():
        for tracker in (before, after):
            tracker.increment()
            tracker.update(*batch)
        convert(after)
    assert [is_ours(each["f1"]) for each in after] == [True, False, True, True]
    assert after.best_metric(return_step=True) == before.best_metric(return_step=True)


def test_a_metric_that_stands_twice_stays_one():
    model, metric = nn.Linear(1, 1), f1()
    model.a, model.b, model.plain = metric, metric, {"val": [metric]}
    model.plain["loop"] = model.plain
    saved = model.state_dict()
    convert(model, strict=True).load_state_dict(saved)
    assert is_ours(model.a)
    assert model.a is model.b is model.plain["val"][0]


def test_options_device_and_syncing_carry_over():
    def gather(part, group):
        return [part, part]

    options = {"dist_sync_fn": gather, "distributed_available_fn": lambda: True}
    matrix = convert(stock.MultilabelConfusionMatrix(2, 0.25, dist_sync_on_step=True, **options))
    assert matrix([[0.3, 0.1]], [[1, 1]]).tolist() == [[[0, 0], [0, 2]], [[0, 0], [2, 0]]]
    assert matrix.compute() is matrix.compute()  # So one process may ask again by itself.
    assert (matrix.num_labels, matrix.threshold) == (2, 0.25)
    with pytest.raises(AttributeError, match="Cannot set threshold"):
        matrix.threshold = 0.5
    moved = convert(f1().to("meta", torch.float16).eval())
    assert (is_ours(moved), moved.device.type, moved.training) == (True, "meta", False)


class Subclass(stock.BinaryF1Score):
    pass


def changed(change):
    change(metric := f1())
    return metric


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (stock.BinaryCalibrationError, "none of the stock classes"),
        (Subclass, "none of the stock classes"),
        (tm.MeanSquaredError, "differentiable"),
        (lambda: f1(multidim_average="samplewise"), "only with multidim_average='global'"),
        (lambda: stock.BinaryAUROC(thresholds=9), "only with thresholds=None"),
        (lambda: stock.BinaryAUROC(max_fpr=0.1), "only with max_fpr=None"),
        (lambda: stock.MulticlassAccuracy(average="micro"), "num_classes must be"),
        (lambda: changed(lambda metric: metric.update(*batches()[0])), "seen data"),
        (lambda: changed(lambda metric: metric.load_state_dict({"tp": torch.ones(1)})), "seen"),
        (lambda: changed(lambda metric: metric.persistent(True)), "persistent"),
        (lambda: changed(lambda metric: metric.set_dtype(torch.float64)), "set_dtype"),
        (lambda: changed(lambda metric: metric.register_forward_hook(print)), "hooks"),
        (lambda: wrappers.Running(f1()), "part of a Running"),
        (lambda: (f1(),), "tuple"),
    ],
)
def test_what_stays_and_why(make, reason):
    metrics = {"odd": (odd := make()), "usual": f1()}
    with pytest.raises(ValueError, match=rf"\n  odd\S* \(\w+\): [^\n]*{reason}"):
        convert(metrics, strict=True)
    assert not is_ours(metrics["usual"])
    assert is_ours(convert(metrics)["usual"])
    assert metrics["odd"] is odd
    assert not any(map(is_ours, odd if isinstance(odd, tuple) else odd.modules()))


def test_any_object_may_hold_the_metrics():
    trainer = SimpleNamespace(f1=f1())
    callback = SimpleNamespace(_f1=f1(), helper=SimpleNamespace(all=[f1()]), _trainer=trainer)
    callback.helper.callback, callback.losses = callback, [tm.MeanMetric(), tm.RunningMean()]
    assert convert([callback], strict=True) == [callback]
    assert is_ours(callback._f1)
    assert is_ours(callback.helper.all[0])
    assert not is_ours(trainer.f1)
    assert convert(callback, strict=True) is callback  # A second call finds ours.


@pytest.mark.parametrize("holder", [nn.Linear(1, 1), SimpleNamespace(f1=None), {}])
def test_finding_no_metric_is_told(holder):
    with pytest.warns(UserWarning, match="no metric .* where the metrics are made"):
        assert convert(holder) is holder
    with pytest.raises(ValueError, match=r"no metric .* where the metrics are made"):
        convert(holder, strict=True)


def test_the_stock_states_are_only_read():
    metric = convert(stock.BinaryRecall())
    metric.update([1, 0], [1, 1])
    metric.tp.zero_()
    with pytest.raises(AttributeError):
        metric.tp = torch.zeros(1)
    assert metric.compute() == 0.5


def test_a_class_is_refused():
    with pytest.raises(TypeError, match="a class; call it"):
        convert(stock.BinaryF1Score)


def test_plots():
    metrics = convert(collection())
    metrics.update(*batches()[0])
    _, ax = metrics["f1"].plot()
    assert ax.get_ylabel() == "MulticlassF1Score"
    _, ax = metrics["matrix"].plot(labels=list("abcd"))
    assert [label.get_text() for label in ax.get_xticklabels()] == list("abcd")


def test_a_stored_pickle_goes_on():
    """Each metric has seen its batch, and its options are the stock class's arguments."""
    for ours, options, batch in torch.load(STORED / "pickled_converted_1.pt", weights_only=False):
        theirs = getattr(stock, type(ours).__name__)(**options)
        torch.testing.assert_close(ours(*batch), theirs(*batch))
        theirs.update(*batch)
        torch.testing.assert_close(ours.compute(), theirs.compute())

"""A metric owns its buffers, which stay where they are. Whatever enters or leaves is copied."""

import copy
import gc
import weakref

import pytest
import torch
import torchmetrics.classification as stock
from own_metrics import Cropped
from probes import Recording, replace_everywhere
from registry import CASES, assert_right, data, fed, headline
from torchmetrics import MetricCollection
from torchmetrics.wrappers import Running

import deepml
from deepml import metrics as m
from deepml._batch.tensors import as_tensor

every = pytest.mark.parametrize("name", CASES)
REPLAYABLE = [name for name in CASES if CASES[name].make()._can_replay]


def halves(name):
    preds, target = data(name)
    return (preds[:6], target[:6]), (preds[6:], target[6:])


def buffers(metric):
    states = (getattr(metric, name) for name in metric.metric_state)
    return [state for state in states if torch.is_tensor(state)]


@every
def test_the_buffers_stay_where_they_are(name):
    (first, second), other = halves(name), CASES[name].make()
    with torch.inference_mode():
        metric = CASES[name].make(
            dist_sync_fn=lambda part, group: [part], distributed_available_fn=lambda: True
        )
        before = buffers(metric)
        metric(*first)
        metric.reset()
    fed(other, first).persistent(True)
    metric.load_state_dict(other.state_dict())
    metric.merge_state(fed(CASES[name].make(), second))
    assert_right(name, metric.to("cpu").half().compute(), *data(name))
    assert list(map(id, buffers(metric))) == list(map(id, before))
    assert not any(buffer.is_inference() for buffer in before)


@every
def test_what_has_left_or_entered_is_never_changed(name):
    first, second = halves(name)
    metric, twin = CASES[name].make(), CASES[name].make()
    metric.persistent(True)
    left = [metric(*first), metric.compute(), metric.metric_state, metric.state_dict()]
    left += [getattr(metric, "confusion_matrix", None)]
    shallow, kept = copy.copy(metric), copy.deepcopy(left)
    twin.load_state_dict(left[3])
    for each in (metric, twin):
        fed(each, second).reset()
    torch.testing.assert_close(left, kept, rtol=0, atol=0, equal_nan=True)
    assert_right(name, shallow.compute(), *first)


@pytest.mark.parametrize("name", REPLAYABLE)
@pytest.mark.parametrize("how", ["update", "forward", "set", "collection"])
def test_a_replayed_update_counts_over_two_epochs(name, how, as_on_an_accelerator):
    metric, twin = CASES[name].make(compute_with_cache=True), CASES[name].make()
    holder = {"set": m.MetricSet, "collection": MetricCollection}.get(how)
    stepped = holder({"a": twin, "b": metric}) if holder else metric
    call, inputs = stepped if how == "forward" else stepped.update, copy.deepcopy(halves(name)[0])
    call(*inputs)
    with Recording() as graph:
        call(*inputs)
    for epoch in (halves(name), halves(name)[::-1]):
        stepped.reset()
        for batch in epoch:
            metric.compute()  # A cached value would now go stale.
            for given, part in zip(inputs, batch, strict=True):
                given.copy_(part)
            graph.replay()
        assert_right(name, metric.compute(), *data(name))


@pytest.mark.parametrize("name", sorted(CASES.keys() - REPLAYABLE))
@pytest.mark.parametrize("in_a_set", [False, True])
def test_what_cannot_be_replayed_says_so(name, in_a_set, as_on_an_accelerator, monkeypatch):
    metric = CASES[name].make()
    replace_everywhere(monkeypatch, "is_capturing", lambda: True)
    reason = "on the CPU" if metric._works_on_host else "a row for each sample"
    with pytest.raises(RuntimeError, match=f"CUDA graph cannot replay .* {reason}"):
        (m.MetricSet({"it": metric}) if in_a_set else metric).update(*data(name))
    assert metric.update_count == 0


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda labels: m.IoU(2).update(labels, labels), "on the CPU"),
        (lambda labels: m.IoU(2).update(labels.to("meta"), labels), "copy from cpu"),
        (lambda labels: m.IoU(2).update(labels.to("meta"), labels.to("meta")), "copy from cpu"),
        (lambda labels: m.IoU(2).compute(), "reads the state"),
        (lambda labels: m.MetricSet({"l1": torch.nn.L1Loss()})(labels, labels), "not ours"),
    ],
)
def test_other_things_that_a_capture_refuses(call, reason, monkeypatch):
    replace_everywhere(monkeypatch, "is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match=reason):
        call(torch.arange(2))


@every
def test_an_assigned_state_is_followed_to_its_device_and_never_broadcast(name):
    metric, source = CASES[name].make(), fed(CASES[name].make(), data(name))
    first, state = next(iter(source.metric_state.items()))
    with pytest.raises(ValueError, match="needs the shape"):
        setattr(metric, first, state[:1])
    setattr(metric, first, state.to("meta"))
    assert all(buffer.is_meta for buffer in buffers(metric))
    for key, part in source.metric_state.items():
        setattr(metric, key, part)
    assert_right(name, metric.compute(), *data(name))


def test_a_collections_followers_move_with_their_leader():
    collection, labels = MetricCollection([m.IoU(3), m.F1Score(3)]), torch.arange(3)
    collection.update(labels, labels)
    collection.update(labels.to("meta"), labels.to("meta"))
    assert [each.device.type for each in collection.values(copy_state=False)] == ["meta"] * 2


@pytest.mark.parametrize("name", ["iou", "iou_per_image", "mse", "log_loss", "own_additive"])
def test_a_running_window_keeps_its_batches(name):
    first, second = halves(name)
    window = Running(CASES[name].make(), 2)
    window.update(*second)
    window(*first)
    window.update(*second)
    assert_right(name, window.compute(), *data(name))


@pytest.mark.parametrize(
    "make",
    [
        *(CASES[name].make for name in ("iou", "segmentation_report", "auroc", "calibration")),
        lambda: Cropped(4, ignore_index=255),
        lambda: deepml.convert(stock.MulticlassJaccardIndex(4, ignore_index=255)),
        lambda: m.MetricSet({"iou": CASES["iou"].make()}),
    ],
)
def test_a_metric_is_freed_without_the_collector(make):
    labels = torch.zeros(2, 3, 3, dtype=torch.int64)
    metric = make()
    preds = labels if isinstance(metric, Cropped) else torch.randn(2, 4, 3, 3)
    gc.disable()
    try:
        headline(fed(metric, (preds, labels)).compute())
        parts = [weakref.ref(part) for part in metric.modules()]
        del metric
        assert [part() for part in parts] == [None] * len(parts)
    finally:
        gc.enable()


def test_a_subclasses_value_and_a_pickles_state_are_copies():
    class Raw(m.IoU):
        def compute(self):
            return self.counts_binary[4:]

    metric = fed(Raw(), ([1, 0], [1, 1]))
    value, saved = metric.compute(), metric.__getstate__()
    metric.reset()
    assert value.sum() == saved["states"]["counts_binary"].sum() == 2 * 2


def test_a_refused_forward_of_a_subclass_leaves_no_trace_of_its_logits():
    metric = Cropped()
    metric([[3.0, -3.0, 1]], [[1, 0, 1]])
    with pytest.raises(ValueError, match="target holds 7"):
        metric([[3.0, -3.0, 1]], [[1, 7, 1]])
    metric.reset()
    assert fed(metric, ([[0.9, 0.2, 0.1]], [[1, 0, 0]])).compute() == 1


def test_the_result_of_an_asynchronous_collective_is_read_as_its_tensor():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    scores = AsyncCollectiveTensor(torch.tensor([[2.0, 0], [3, 1]]))
    assert as_tensor(scores, "preds").data_ptr() == scores.elem.data_ptr()

"""Updates inside `torch.compile`. `-m inductor` runs the tests that need a C++ compiler."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import sklearn.metrics as sk
import torch
import torchmetrics as stock
from own_metrics import Tversky
from registry import CASES, assert_right, data, fed, repeated, whole_weights
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import deepml
from deepml import metrics as m


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def test_every_metric_in_one_whole_graph_that_never_recompiles():
    metrics, backend = [case.make() for case in CASES.values()], CompileCounterWithBackend("eager")

    @torch.compile(backend=backend, fullgraph=True)
    def step(batches):
        for metric, batch in zip(metrics, batches, strict=True):
            metric.update(*batch)

    halves = [[[part[at : at + 6].clone() for part in data(n)] for n in CASES] for at in (0, 6)]
    step(halves[1])
    for metric in metrics:
        metric.reset()
    step(halves[0])
    step(halves[1])
    assert backend.frame_count == 1
    for part in tree_leaves(halves):
        part.zero_()  # A graph uses that memory again.
    for name, metric in zip(CASES, metrics, strict=True):
        assert_right(name, metric.compute(), *data(name))
        assert metric.update_count == 2


@pytest.mark.filterwarnings("ignore:Metric `Spearman")
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)]
)
def test_a_training_step_with_a_set(backend):
    """Only the last batch shows that all were logits. The stock metric keeps its inputs."""
    members = {"f1": m.F1Score(), "auc": m.AUROC(), "stock": stock.SpearmanCorrCoef()}
    metrics, scale = m.MetricSet(members), torch.ones((), requires_grad=True)

    @torch.compile(backend=backend, fullgraph=True)
    def step(inputs, target):
        scores = inputs * scale
        metrics.update(scores, target)
        return (scores + 1).cumsum(0).sum()

    preds = torch.tensor([0.1, 0.4, 0.3, 0.9, -2.0, 0.2])
    target = torch.tensor([1.0, 1, 0, 1, 0, 0])
    for batch in zip(preds.split(2), target.split(2), strict=True):
        step(*batch).backward()
    with pytest.raises(ValueError, match="'f1': target holds 7"):
        step(preds[:2], 7 * target[:2])
    values = metrics.compute()
    assert values["f1"] == pytest.approx(sk.f1_score(target, preds > 0))
    assert values["auc"] == pytest.approx(sk.roc_auc_score(target, preds))
    assert values["stock"] == stock.functional.spearman_corrcoef(preds, target)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)]
)
@pytest.mark.parametrize("device", ["host", "accelerator"])
def test_forward_in_one_whole_graph_that_never_recompiles(backend, device, request):
    if device == "accelerator":
        request.getfixturevalue("as_on_an_accelerator")
    names = [name for name in CASES if "report" not in name]
    metrics, counter = [CASES[name].make() for name in names], CompileCounterWithBackend(backend)

    @torch.compile(backend=counter, fullgraph=True)
    def step(batches):
        return [metric(*batch) for metric, batch in zip(metrics, batches, strict=True)]

    halves = [[[part[at : at + 6].clone() for part in data(n)] for n in names] for at in (0, 6)]
    step(halves[1])
    for metric in metrics:
        metric.reset()
    step(halves[0])
    for name, metric, batch, value in zip(names, metrics, halves[1], step(halves[1]), strict=True):
        assert_right(name, metric.compute(), *data(name))
        assert metric._forward_cache is value  # Lightning logs it.
        eager = fed(CASES[name].make(), [part[:6] for part in data(name)])
        torch.testing.assert_close(value, eager(*batch), equal_nan=True)
    assert counter.frame_count == 1


def test_forward_of_sets_and_of_converted_metrics():
    def stock_metrics():
        kinds = stock.Accuracy, stock.ConfusionMatrix, stock.AUROC
        return {kind.__name__: kind("multiclass", num_classes=3) for kind in kinds}

    converted = stock.MetricCollection(deepml.convert(stock_metrics()))
    together = m.MetricSet({"acc": m.Accuracy(), "recall": m.Recall(3, average=None)})

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(preds, target):
        return {name: each(preds, target) for name, each in members}, together(preds, target)

    members, target = list(converted.items()), torch.arange(9) % 3
    for preds in torch.randn(2, 9, 3):
        values, of_the_set = step(preds, target)
        torch.testing.assert_close(values, stock.MetricCollection(stock_metrics())(preds, target))
        recalls = sk.recall_score(target, preds.argmax(1), average=None)
        assert list(of_the_set.values()) == pytest.approx([recalls.mean(), *recalls])


@pytest.mark.parametrize(
    ("make", "operation"),
    [
        (m.F1Score, "count"),
        (m.LogLoss, "count"),
        (lambda: m.MetricSet({"f1": m.F1Score(), "mse": m.MeanSquaredError()}), "count"),
        (m.AUROC, "update"),
        (lambda: m.MetricSet({"f1": m.F1Score(), "l1": torch.nn.L1Loss()}), "update"),
        (lambda: Tversky(0.5), "update"),
    ],
)
def test_only_fixed_states_of_ours_may_enter_a_cuda_graph(make, operation, as_on_an_accelerator):
    """New metrics of one kind share the compiled step."""
    backend, batch = CompileCounterWithBackend("eager"), (torch.rand(4), torch.arange(4.0) % 2)
    step = torch.compile(lambda each: each.update(*batch), backend=backend, fullgraph=True)
    for metric in [make() for _ in range(3)]:
        step(metric)
        torch.testing.assert_close(metric.compute(), fed(make(), batch).compute())
    (graph,) = backend.graphs
    assert re.findall(r"ops\.deepml\.(\w+)", graph.code) == [operation]


def test_copies_keep_their_own_state():
    (preds, target), weights = data("iou"), whole_weights(12)
    first = m.MetricSet({"iou": CASES["iou"].make(sample_weights=True)})
    second, third = copy.deepcopy(first), pickle.loads(pickle.dumps(first))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(metrics):
        metrics.update(m.Upsampled(preds), target, sample_weight=weights)

    for metrics in (second, third, third):
        step(metrics)
    assert [each["iou"].update_count for each in (first, second, third)] == [0, 1, 2]
    assert_right("iou", second.compute()["iou"], *repeated((preds, target), weights))


@pytest.mark.parametrize(
    "read",
    [
        lambda metric: metric.compute(),
        lambda metric: metric.confusion_matrix,
        lambda metric: metric.metric_state,
        lambda metric: metric.update_called,
        lambda metric: metric.reset(),
    ],
)
def test_code_after_an_update_sees_its_batch(read):
    batch, metric = data("iou"), CASES["iou"].make()

    @torch.compile(backend="eager")
    def step(preds, target):
        metric.update(preds, target)
        return read(metric)

    eager = fed(CASES["iou"].make(), batch)
    torch.testing.assert_close(step(*batch), read(eager))
    assert metric.update_count == eager.update_count


def test_what_is_no_tensor_ends_the_graph():
    metric = m.IoU(2)
    torch.compile(lambda preds: metric.update(preds + 0, [0, 1]), backend="eager")(torch.arange(2))
    assert metric.compute() == 1


def test_a_device_is_not_waited_for(as_on_an_accelerator):
    metric = m.IoU(3)
    step = torch.compile(lambda *batch: metric.update(*batch), backend="eager", fullgraph=True)
    step(torch.arange(3, device="meta"), torch.arange(3, device="meta"))
    step(torch.arange(3), torch.arange(3) + 1)
    with pytest.raises(ValueError, match="given 1 targets"):
        metric.compute()


def test_metrics_work_while_another_thread_compiles():
    metric, together, values = m.IoU(2), m.MetricSet({"iou": m.IoU(2)}), []

    def use():
        for each in (metric, together):
            each.reset()
            each.update([0, 1], [0, 1])
            each([0, 1], [0, 1])
        values.extend([metric.compute(), together.compute()["iou"], metric.update_count])

    def backend(graph, inputs):
        with ThreadPoolExecutor(1) as other:
            other.submit(use).result()
        return graph

    torch.compile(lambda values: values + 1, backend=backend)(torch.ones(1))
    assert values == [1, 1, 2]


def test_a_refused_batch_costs_no_other_metric_its_own():
    first, second = m.IoU(3), m.IoU(2)

    @torch.compile(backend="aot_eager")
    def step(labels):
        first.to(labels.device).update(labels, labels)
        second.update(labels, labels)

    with pytest.raises(ValueError, match="target holds 2"):
        step(torch.arange(3))
    assert (first.confusion_matrix.sum(), second.update_count) == (3, 0)

"""Updates inside `torch.compile`. `-m inductor` runs the one test that needs a C++ compiler."""

import copy
import pickle

import pytest
import sklearn.metrics as sk
import torch
import torchmetrics as stock
from registry import CASES, assert_right, data, fed, repeated, whole_weights
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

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

"""What holds for every metric of objects. Their batches are lists, and they work on the host."""

import copy
import pickle

import numpy as np
import pytest
import torch
from registry import OBJECTS, assert_right, data, fed, headline
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection

from deepml import Trainer
from deepml.metrics import MetricSet
from deepml.reports import MetricReport, compare, table

every = pytest.mark.parametrize("name", OBJECTS)
members = pytest.mark.parametrize("name", [name for name in OBJECTS if "report" not in name])


def pieces(batch, size):
    return [[side[at : at + size] for side in batch] for at in range(0, len(batch[0]), size)]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=2e-7, atol=0, equal_nan=True)


@every
@pytest.mark.parametrize("seed", range(1, 5))
def test_any_batching_gives_the_oracle(name, seed):
    batch = data(name, 3 * seed, seed)
    assert_right(name, fed(OBJECTS[name].make(), *pieces(batch, seed)).compute(), *batch)


@every
def test_forward_merging_and_empty_batches(name):
    first, second = pieces(batch := data(name), 6)
    metric, other = OBJECTS[name].make(), OBJECTS[name].make()
    assert headline(metric.compute()).isnan().all()
    assert headline(metric([], [])).isnan().all()
    assert_right(name, metric(*first), *first)
    metric.merge_state(fed(other, second, ([], [])))
    assert_right(name, metric.compute(), *batch)
    assert headline(metric.compute()).dtype == torch.float32
    metric.reset()
    assert_right(name, fed(metric, second).compute(), *second)


@every
def test_tensors_of_any_dtype_and_stride_are_neither_changed_nor_kept(name):
    batch, metric = data(name), OBJECTS[name].make()
    given = tree_map(lambda x: torch.from_numpy(np.asfortranarray(x, float).copy("K")), batch)
    before = copy.deepcopy(given)
    torch.set_default_dtype(torch.float16)
    try:
        metric.update(*tree_map(torch.Tensor.requires_grad_, given))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(given, before)
    for part in tree_leaves(given):
        part.data.zero_()
    assert_right(name, metric.compute(), *batch)


@every
def test_a_bad_sample_is_named_and_the_batch_stays_out(name):
    first, (preds, target) = pieces(batch := data(name), 6)
    metric = fed(OBJECTS[name].make(), first)
    bad = {"scores": [1.0]} if isinstance(preds[0], dict) else preds[3] + 0.5
    with pytest.raises(ValueError, match=r"Sample 3 of the batch.*preds"):
        metric.update([*preds[:3], bad, *preds[4:]], target)
    with pytest.raises(ValueError, match="preds has 5 and target 6"):
        metric(preds[1:], target)
    assert_right(name, fed(metric, (preds, target)).compute(), *batch)


@every
def test_a_pickle_and_a_state_dict_go_on(name):
    first, second = pieces(batch := data(name), 6)
    metric, loaded = fed(OBJECTS[name].make(), first), OBJECTS[name].make()
    for each in (metric, loaded):
        each.persistent(True)
    loaded.load_state_dict(metric.state_dict())
    for each in (pickle.loads(pickle.dumps(metric)), loaded, metric.clone().half()):
        assert_right(name, fed(each, second).compute(), *batch)


@members
def test_in_a_set_a_collection_and_the_trainer(name):
    batch, make = data(name), OBJECTS[name].make
    for holder in (MetricSet({"a": make()}), MetricCollection({"a": make(), "b": make()})):
        values = fed(holder, *pieces(batch, 5)).compute()
        found = values.get("b", torch.stack(list(values.values())).squeeze(0))
        assert_right(name, found, *batch)
    pairs, metric = list(zip(*batch, strict=True)), make()
    loader = DataLoader(pairs, 5, collate_fn=lambda some: tuple(zip(*some, strict=True)))
    Trainer(torch.nn.Identity(), None, progress=False).evaluate(loader, {"it": metric})
    assert_right(name, metric.compute(), *batch)


@members
def test_in_a_report(name, tmp_path):
    batch, make = data(name), OBJECTS[name].make
    report = MetricReport({"it": make()})
    report.update(*(side[::-1] for side in batch), ids=range(12)[::-1])
    report.save(tmp_path / "report.npz")
    loaded = MetricReport.load(tmp_path / "report.npz")
    assert_right(name, loaded.compute()["it"], *batch)
    assert_right(name, loaded.subset(range(6)).compute()["it"], *pieces(batch, 6)[0])
    value, low, high = loaded.interval("it")
    assert 0 <= low < value < high <= 1
    assert f"{value:.4f}" in str(loaded)
    assert len(loaded.worst(3)) == 3
    assert compare(report, loaded, "it").p_value == 1
    assert "second" in table({"first": report, "second": loaded}, ["it"]).to_markdown()

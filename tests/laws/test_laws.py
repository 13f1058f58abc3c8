"""What holds for every metric, on random data."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from registry import CASES, assert_right, data, fed, headline

pytestmark = pytest.mark.parametrize("name", CASES)
sizes, seeds = st.integers(1, 40), st.integers(0, 2**32 - 1)


def assert_same(name, first, second):
    tolerance = 0 if CASES[name].exact else 2e-7
    torch.testing.assert_close(first, second, rtol=tolerance, atol=0, equal_nan=True)


@given(samples=sizes, seed=seeds)
def test_value_equals_the_oracle(name, kernel, samples, seed):
    batch = data(name, samples, seed)
    assert_right(name, fed(CASES[name].make(), batch).compute(), *batch)


@given(samples=sizes, seed=seeds, size=st.integers(1, 9))
def test_batching_and_order_change_nothing(name, samples, seed, size):
    preds, target = data(name, samples, seed)
    order = torch.from_numpy(np.random.default_rng(seed).permutation(samples))
    batches = [(preds[rows], target[rows]) for rows in order.split(size)]
    whole = fed(CASES[name].make(), (preds, target))
    assert_same(name, fed(CASES[name].make(), *batches).compute(), whole.compute())


@given(samples=sizes, seed=seeds, cut=sizes)
def test_merging_equals_concatenating(name, samples, seed, cut):
    preds, target = data(name, samples, seed)
    merged = fed(CASES[name].make(), (preds[:cut], target[:cut]))
    merged.merge_state(fed(CASES[name].make(), (preds[cut:], target[cut:])))
    assert_same(name, merged.compute(), fed(CASES[name].make(), (preds, target)).compute())


def test_an_empty_batch_changes_nothing(name, kernel):
    preds, target = data(name)
    empties = [(preds[:0], target[:0]), (torch.tensor([]), torch.tensor([]))]
    metric = fed(CASES[name].make(), *empties, (preds, target), *empties)
    metric(*empties[0])
    assert_same(name, metric.compute(), fed(CASES[name].make(), (preds, target)).compute())


def test_nothing_counted_is_nan(name):
    value = headline(CASES[name].make().compute())
    assert (value == 0).all() if name == "confusion_matrix" else value.isnan().all()


def test_forward_gives_the_batch_and_keeps_the_stream(name):
    (preds, target), metric = data(name), CASES[name].make()
    metric(preds[:5], target[:5])
    assert_right(name, metric(preds[5:], target[5:]), preds[5:], target[5:])
    assert_right(name, metric.compute(), preds, target)
    assert metric.update_count == 2


def test_inputs_are_neither_changed_nor_kept(name):
    (preds, target), metric = data(name), CASES[name].make()
    for given_preds in (preds.clone().requires_grad_(), preds.double()):
        given_target = target.clone()
        metric.reset()
        metric.update(given_preds, given_target)
        assert given_preds.equal(preds)
        assert given_target.equal(target)
        given_preds.data.zero_()
        given_target.zero_()
        assert_right(name, metric.compute(), preds, target)
        assert not headline(metric.compute()).requires_grad


def test_arrays_and_odd_strides_give_the_same(name, kernel):
    preds, target = data(name)
    backwards = [np.ascontiguousarray(part.numpy()[::-1])[::-1] for part in (preds, target)]
    spaced = [torch.stack([part, part], -1)[..., 0] for part in (preds, target)]
    fortran = [torch.from_numpy(np.asfortranarray(part.numpy())) for part in (preds, target)]
    for batch in (backwards, spaced, fortran):
        assert_right(name, CASES[name].make()(*batch), preds, target)


@pytest.mark.parametrize("default", [torch.float64, torch.float16])
def test_default_dtype_and_autocast_change_nothing(name, default):
    batch = data(name)
    wanted = fed(CASES[name].make(), batch).compute()
    torch.set_default_dtype(default)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            got = fed(CASES[name].make(), batch).compute()
    finally:
        torch.set_default_dtype(torch.float32)
    assert headline(got).dtype == (torch.int64 if name == "confusion_matrix" else torch.float32)
    assert_same(name, got, wanted)


def test_a_nan_score_spoils_the_value_until_reset(name, kernel):
    (preds, target), metric = data(name), CASES[name].make()
    spoiled = preds.clone()
    spoiled.view(-1)[0] = torch.nan
    assert headline(metric(spoiled, target)).isnan().all()
    metric.update(preds, target)
    with pytest.warns(UserWarning, match="1 NaN scores"):
        assert headline(metric.compute()).isnan().all()
    metric.reset()
    assert_right(name, fed(metric, (preds, target)).compute(), preds, target)


def test_a_refused_batch_loses_nothing(name, kernel):
    preds, target = data(name)
    wild = target.clone()
    wild.view(-1)[-1] = torch.inf if target.is_floating_point() else 1000
    metric = fed(CASES[name].make(), (preds[:5], target[:5]))
    for call in (metric, metric.update):
        for batch in ((preds, wild), (preds, target[:1]), (None, target)):
            with pytest.raises(ValueError, match=r"target|preds"):
                call(*batch)
    assert metric.update_count == 1
    assert_right(name, fed(metric, (preds[5:], target[5:])).compute(), preds, target)


def test_the_host_never_waits(name):
    """A meta tensor has no values, so any operation that reads one raises."""
    if CASES[name].on_host:
        pytest.skip("documented to read its masks on the host")
    metric, batch = CASES[name].make(), [part.to("meta") for part in data(name)]
    metric.update(*batch)
    assert headline(metric(*batch)).is_meta
    assert metric.device.type == "meta"


def test_the_code_for_accelerators_gives_the_same(name, as_on_an_accelerator):
    (preds, target), metric = data(name), CASES[name].make()
    assert_right(name, metric(preds, target), preds, target)
    assert_right(name, metric.compute(), preds, target)
    target.view(-1)[-1] = torch.inf if target.is_floating_point() else 1000
    value = headline(metric(preds, target))
    assert (value == -1).all() if name == "confusion_matrix" else value.isnan().all()
    with pytest.raises(ValueError, match=r"was given 1 .*targets"):
        metric.compute()

"""A list of samples of unlike sizes gives what its samples give one by one."""

import numpy as np
import pytest
import torch
from registry import CASES, data, fed, unlike_sizes, whole_weights
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from deepml import Output, Trainer, Upsampled
from deepml import metrics as m
from deepml.reports import RegressionReport, SegmentationReport

OF_MASKS = [name for name in CASES if data(name)[0].ndim > 2]
each_metric = pytest.mark.parametrize("name", OF_MASKS)


def one_by_one(metric, preds, target, **info):
    for at, pair in enumerate(zip(preds, target, strict=True)):
        metric.update(
            *(part[None] for part in pair), **{k: v[at : at + 1] for k, v in info.items()}
        )
    return metric


def same(first, second):
    torch.testing.assert_close(first, second, rtol=1e-6, atol=0, equal_nan=True)


@each_metric
def test_lists_tuples_and_arrays(name, kernel):
    preds, target = unlike_sizes(name)
    wanted = one_by_one(CASES[name].make(), preds, target).compute()
    same(
        fed(CASES[name].make(), (preds[:2], target[:2]), (preds[2:], target[2:])).compute(), wanted
    )
    same(CASES[name].make()(tuple(map(np.asarray, preds)), tuple(map(np.asarray, target))), wanted)
    both = m.MetricSet({"it": CASES[name].make(), "twin": CASES[name].make()})
    found = fed(both, ([one.clone().requires_grad_() for one in preds], target))["twin"].compute()
    same(found, wanted)


@each_metric
def test_with_weights(name):
    batch, weights = unlike_sizes(name), whole_weights(5)
    metric, alone = (CASES[name].make(sample_weights=True) for _ in range(2))
    metric.update(*batch, sample_weight=weights)
    same(metric.compute(), one_by_one(alone, *batch, sample_weight=weights).compute())


@each_metric
def test_a_bad_sample_is_named_and_the_whole_batch_stays_out(name):
    (preds, target), metric = unlike_sizes(name), CASES[name].make()
    before = fed(metric, (preds[:1], target[:1])).compute()
    target[3] = torch.full_like(target[3], torch.inf if target[3].is_floating_point() else 99)
    with pytest.raises(ValueError, match=r"Sample 2 of the batch: .*target"):
        metric.update(preds[1:], target[1:])
    with pytest.raises(ValueError, match="preds has 2 and target 3"):
        metric.update(preds[:2], target[:3])
    same(metric.compute(), before)


def report_with_distances():
    return SegmentationReport(
        4, ignore_index=255, metrics={"hd": m.HausdorffDistance(4, ignore_index=255)}
    )


def test_ids_groups_and_spacing_through_a_set_and_the_trainer():
    preds, target = unlike_sizes("hd95")
    info = {"ids": list("edcba"), "groups": [0, 0, 1, 1, 2], "spacing": torch.rand(5, 2) + 1}
    wanted = one_by_one(report_with_distances(), preds, target, **info).to_csv(per="case")
    together = m.MetricSet({"report": report_with_distances()})
    together.update(preds, target, **info)
    assert together["report"].to_csv(per="case") == wanted
    with pytest.raises(ValueError, match=r"Sample 1 of the batch \(id 'y'\)"):
        together.update(preds[:2], [target[0], target[1] + 9], ids=["x", "y"], groups=[0, 0])
    with pytest.raises(ValueError, match="Duplicate id 'x'"):
        together.update(preds[:2], target[:2], ids=["x", "x"], groups=[0, 0])

    def predict(model, batch):
        preds, target, ids, groups, spacing = batch
        return Output(preds, target, ids=ids, groups=groups, spacing=np.stack(spacing))

    samples = list(zip(preds, target, *info.values(), strict=True))
    loader = DataLoader(samples, 2, collate_fn=lambda rows: list(zip(*rows, strict=True)))
    trainer, report = Trainer(nn.Identity(), None, predict=predict), report_with_distances()
    trainer.evaluate(loader, {"report": report})
    assert report.to_csv(per="case") == wanted


def test_depth_maps_of_unlike_sizes():
    preds, target = (
        [torch.ones(2, 3), torch.ones(1, 2)],
        [torch.zeros(2, 3), torch.tensor([[1.0, 4]])],
    )
    assert m.MeanAbsoluteError()(preds, target) == 9 / 8
    assert m.R2Score()(*([x[None] for x in side] for side in (preds, target))) == pytest.approx(
        1 - 15 / 13.875
    )
    assert fed(RegressionReport(), (preds, target)).worst() == [(1, 1.5), (0, 1)]


def test_small_scores_against_masks_at_their_own_sizes():
    logits, target = torch.randn(2, 3, 4, 4), [torch.randint(3, (9, 7)), torch.randint(3, (5, 8))]
    pairs = zip(logits, target, strict=True)
    resized = [functional.interpolate(x[None], y.shape, mode="bilinear")[0] for x, y in pairs]
    same(m.IoU(3)(Upsampled(logits), target), m.IoU(3)(resized, target))


def test_rows_of_equal_length_stay_one_tensor():
    assert m.Accuracy()([torch.tensor([2.0, 1]), torch.tensor([2.0, 1])], [0, 1]) == 1 / 2
    assert m.Accuracy()([[0, 1, 1], [1]], [[0, 1, 0], [1]]) == 3 / 4

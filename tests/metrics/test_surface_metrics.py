"""The surface and lesion metrics as users call them."""

import math
import signal
import sys
import time
import tracemalloc
from functools import partial

import by_definition
import numpy as np
import pytest
import torch
from by_definition import CONVENTIONS, awkward_mask
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection

import deepml
from deepml import metrics as m
from deepml._kernels import surfaces
from deepml._kernels.masks import packing
from deepml._kernels.surfaces import search
from deepml._warnings import DeepmlWarning
from deepml.reports import ClassificationReport, SegmentationReport, compare

NAN = math.nan
FIVE = [
    m.HausdorffDistance,
    m.AverageSurfaceDistance,
    partial(m.SurfaceDice, tolerance=1),
    m.LesionWise,
    m.LesionF1,
]


def row(*labels):
    """One image of one row. Under the convention "monai", every pixel of it is surface."""
    return torch.tensor([[labels]])


def close(value, expected):
    np.testing.assert_allclose(value, expected, rtol=1e-6)


def four(classes, is_multiclass=None, **options):
    return m.MetricSet(
        {
            "hd": m.HausdorffDistance(classes, is_multiclass, **options),
            "hd95": m.HausdorffDistance(classes, is_multiclass, percentile=95, **options),
            "masd": m.AverageSurfaceDistance(classes, is_multiclass, pooled=False, **options),
            "nsd": m.SurfaceDice(classes, is_multiclass, tolerance=1.2, **options),
        }
    )


def four_by_definition(*case):
    found = by_definition.Surfaces(*case)
    return [found.hausdorff(), found.hausdorff(95), found.average(pooled=False), found.dice(1.2)]


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("size", [(9, 70), (5, 6, 7), (1, 6, 7), (6, 7, 1)], ids=str)
def test_regions_with_a_spacing_for_each_sample(convention, size):
    random = np.random.default_rng(size)
    preds, target = np.reshape([awkward_mask(random, size) for _ in range(12)], (2, 3, 2, *size))
    spacing = random.uniform(0.5, 3, (3, len(size)))
    expected = [
        [four_by_definition(*pair, steps, convention) for pair in zip(*masks, strict=True)]
        for *masks, steps in zip(preds, target, spacing, strict=True)
    ]
    metrics = four(2, False, convention=convention, spacing=9, average=None)
    close(list(metrics(preds, target, spacing=spacing).values()), np.mean(expected, 0).T.ravel())


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_sparse_labels_above_255_and_the_background(dtype):
    labels = [0, 2, 255, 256, 512, 2035]
    preds, target = np.random.default_rng(0).choice(labels, (2, 4, 5, 6))
    expected = np.full(2036, NAN)
    expected[labels] = [
        by_definition.Surfaces(preds == n, target == n, [1] * 3).average() for n in labels
    ]
    batch = torch.tensor(preds[None], dtype=dtype), torch.tensor(target[None]).float()
    close(m.AverageSurfaceDistance(2036, average=None, include_background=True)(*batch), expected)
    close(m.AverageSurfaceDistance(2036, average=None)(*batch), [NAN, *expected[1:]])
    close(m.AverageSurfaceDistance(2036)(*batch), np.nanmean(expected[1:]))


def test_every_form_of_a_batch_gives_one_value():
    random = np.random.default_rng(0)
    preds, target = torch.tensor(
        np.array([[awkward_mask(random, (5, 6, 7), "blobs")] for _ in range(2)])
    )
    expected = by_definition.Surfaces(preds[0], target[0], (3, 1, 2)).average()
    rows = [torch.stack([~mask, mask], 1) for mask in (preds, target)]
    forms = [
        (1, preds, target),
        (1, preds[:, None].to(torch.int8), target.double()),
        (1, preds.float(), target[:, None].bfloat16()),
        (1, preds * 0.2 + 0.4, target * 0.6 + torch.rand(target.shape) * 0.4),
        (1, (preds * 3 - 2.9).half(), torch.where(target, 1.0, -0.0)),
        (1, np.asfortranarray(preds), target.numpy().astype(">u2")),
        (2, preds.long()[:, None], target.long()[:, None]),
        (2, preds.long(), rows[1]),
        (2, rows[0].float().to(memory_format=torch.channels_last_3d), target),
        (2, rows[0].bfloat16(), rows[1].float()),
    ]
    for classes, *batch in forms:
        close(m.AverageSurfaceDistance(classes, spacing=(3, 1, 2))(*batch), expected)


def test_a_later_batch_can_make_the_first_one_logits():
    metric = m.HausdorffDistance(convention="monai")
    assert metric(row(0.9, 0.0, 0.0, 0.2), row(1, 0, 0, 0)) == 0
    assert metric(row(5.0, 5.0, -5.0, -5.0), row(1, 0, 0, 0)) == 1
    assert metric.compute() == (3 + 1) / 2


def test_a_threshold_for_each_label():
    preds, target = torch.cat([row(0.9, 0.6, 0.3)] * 2)[None], torch.cat([row(1, 0, 0)] * 2)[None]
    metric = m.HausdorffDistance(2, False, threshold=[0.7, 0.2], average=None)
    assert metric(preds, target).tolist() == [0, 2]


@pytest.mark.filterwarnings("ignore:All true lesions")
def test_missed_and_absent_classes():
    batch, options = (row(1, 0, 2, 0), row(1, 3, 0, 0)), {"spacing": (5, 3), "average": None}
    for metric in (m.HausdorffDistance, m.AverageSurfaceDistance):
        close(metric(5, **options)(*batch), [NAN, 0, 13, 13, NAN])
        close(metric(5, missed=374, absent=0, **options)(*batch), [NAN, 0, 374, 374, 0])
        close(metric(5, missed=NAN, **options)(*batch), [NAN, 0, NAN, NAN, NAN])
        close(metric(5, spacing=(5, 3))(*batch), 26 / 3)
    close(m.SurfaceDice(5, tolerance=99, absent=1, **options)(*batch), [NAN, 1, 0, 0, 1])
    close(m.LesionF1(5, **options)(*batch), [NAN, 1, 0, 0, NAN])
    close(m.LesionWise(5, min_volume=0, **options)(*batch), [NAN, 1, 0, 0, 1])
    close(m.LesionWise(5, score="hd95", min_volume=0, **options)(*batch), [NAN, 0, 374, 374, 0])
    close(m.LesionWise(5, min_volume=15, absent=NAN, **options)(*batch), [NAN, 1, 0, 1, NAN])


@pytest.mark.parametrize("make", FIVE)
def test_an_image_that_is_all_void_is_not_absent(make):
    close(make(3, ignore_index=9, absent=1)(row(1, 2), row(9, 9)), NAN)
    close(make(3, absent=0.5)(row(0, 0), row(0, 0)), 0.5)
    preds, target = torch.zeros(1, 2, 1, 2).long(), torch.cat([row(9, 9), row(9, 0)])[None]
    close(make(2, False, ignore_index=9, absent=1, average=None)(preds, target), [NAN, 1])
    close(make(absent=1)(torch.zeros(2, 0, 3), torch.zeros(2, 0, 3)), NAN)


@pytest.mark.parametrize("void", [0, 2, -1, 255])
def test_void_is_taken_out_of_both_masks(void):
    metric = m.HausdorffDistance(4, ignore_index=void, convention="monai", average=None)
    close(
        metric(row(1, 1, void, 1, 1, 77), row(1, 3, 3, void, void, void)),
        [NAN, 1, NAN, math.hypot(1, 6)],
    )


def test_a_tolerance_for_each_class():
    batch = row(1, 0, 0, 2, 0, 0), row(0, 0, 1, 0, 0, 2)
    for tolerance in ([0, 1.9, 2], [1.9, 2], torch.tensor([1.9, 2])):
        metric = m.SurfaceDice(3, tolerance=tolerance, convention="monai", average=None)
        close(metric(*batch), [NAN, 0, 1])


@pytest.mark.filterwarnings("ignore:All true lesions")
def test_weights_count_as_repeats():
    preds, target = torch.randint(3, (2, 4, 6, 7))
    weights = torch.tensor([2, 0, 1, 3])
    for make in FIVE:
        repeated = make(3)(*(part.repeat_interleave(weights, 0) for part in (preds, target)))
        close(make(3, sample_weights=True)(preds, target, sample_weight=weights / 7), repeated)


def test_the_rule_of_brats_by_hand():
    target = row(1, 1, 0, 0, 1, 1, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 1, 0, 0, 0, 0)
    preds = row(0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1)
    # The first two pairs are one lesion, which shares a component of 6 with the next. The single
    # pixel is dropped with its neighbour. That leaves one miss and one false alarm.
    close(m.LesionWise(dilation=1, min_volume=1)(preds, target), (4 / 10 + 2 / 8) / 4)
    hd95 = m.LesionWise(score="hd95", dilation=1, min_volume=1)
    close(hd95(preds, target), (4 + 5 + 374 + 374) / 4)
    assert (hd95.higher_is_better, m.LesionWise().higher_is_better) == (False, True)


def test_lesion_f1_pools_its_counts():
    metric = m.LesionF1()
    assert metric(row(1, 0, 0, 1, 0, 1), row(1, 1, 0, 1, 0, 1)) == 1
    assert metric(row(1, 0, 0, 0, 0, 0), row(1, 1, 1, 0, 0, 0)) == 0
    assert metric.compute() == 6 / 8
    batch = row(1, 0, 1, 0, 1, 2), row(1, 0, 1, 2, 1, 0)
    for average, expected in (("macro", 1 / 2), ("micro", 6 / 8), ("weighted", 3 / 4)):
        assert m.LesionF1(3, average=average)(*batch) == expected


def test_a_set_scans_and_measures_once(monkeypatch):
    calls = []
    for module, name in ((packing, "pack"), (surfaces, "pair_distances")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=real: calls.append(f.__name__) or f(*a))
    for holder in (four(3), SegmentationReport(3, metrics=dict(four(3).items()))):
        calls.clear()
        holder.update(*torch.randint(3, (2, 1, 8, 8)))
        assert calls == ["pack", "pair_distances"]


def test_a_collection_keeps_options_apart_that_agree_on_its_first_batch():
    options = [{}, {"percentile": 0}, {"spacing": 2}, {"missed": 1}, {"absent": 7}]
    metrics = MetricCollection({str(n): m.HausdorffDistance(**o) for n, o in enumerate(options)})
    for preds, target in (
        ((1, 1),) * 2,
        (row(1, 0, 0), row(0, 0, 1)),
        (row(1), row(0)),
        (row(0),) * 2,
    ):
        metrics.update(
            *(row(*part) if isinstance(part, tuple) else part for part in (preds, target))
        )
    root = math.sqrt(2)
    expected = [(2 + root) / 3, (1 + root) / 3, (4 + 2 * root) / 3, 1, (2 + root + 7) / 4]
    close(list(metrics.compute().values()), expected)


def test_the_names_of_the_states_are_a_stored_format():
    assert [list(make(3, spacing=(2, 1)).metric_state)[1] for make in FIVE] == [
        "hausdorff_multiclass3_8a0baf8991bd85bb",
        "average_distance_multiclass3_3c8fe9d69258f068",
        "surface_dice_multiclass3_bedbd7eb0f193fac",
        "lesion_dice_multiclass3_6b0bb07c875de5d3",
        "lesion_f1_multiclass3_da109f00ddedf9a7",
    ]


def test_threads_change_no_bit(monkeypatch):
    monkeypatch.setattr(surfaces, "_WORDS_FOR_A_THREAD", 50)
    monkeypatch.setattr(packing, "_VOXELS_FOR_A_THREAD", 50)
    monkeypatch.setattr(packing, "_WORDS_FOR_A_THREAD", 50)
    batch, values = torch.randint(9, (2, 3, 6, 20, 20)).clamp(max=5) ** 2 // 4, []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        values.append(four(7, average=None)(*batch))
    torch.testing.assert_close(*values, rtol=0, atol=0, equal_nan=True)


def test_validation_takes_each_scans_spacing_from_the_output():
    scans = [
        {"x": row(9.0, -9, -9)[0], "y": row(0, 0, 1)[0], "mm": (1.0, n)} for n in (1.0, 2.0, 6.0)
    ]
    model = torch.nn.PReLU()

    def predict(model, batch):
        preds = model(batch["x"])
        return deepml.Output(preds, batch["y"], loss=preds.mean(), spacing=batch["mm"])

    optimizer = torch.optim.SGD(model.parameters(), 0)
    trainer = deepml.Trainer(model, optimizer, None, predict=predict, progress=False)
    loader = DataLoader(scans, batch_size=2)
    history = trainer.fit(loader, loader, 1, val_metrics={"hd": m.HausdorffDistance()})
    assert history["val_hd"] == [2 * (1 + 2 + 6) / 3]


def test_a_report_has_intervals_and_counts_the_missed_cases(tmp_path):
    """Scan n is off by n voxels of 2 mm in class 1. Class 2 is right, but missed in two scans."""
    target = torch.zeros(12, 1, 20, dtype=torch.int64)
    target[..., 0], target[..., -1] = 1, 2
    preds = target * (target == 2)
    preds[range(12), 0, range(12)], preds[:2, 0, -1] = 1, 0
    members = {
        "hd": m.HausdorffDistance(3, missed=60),
        "left_out": m.HausdorffDistance(3, missed=NAN),
        "lesion_hd95": m.LesionWise(3, score="hd95", min_volume=0),
        "f1": m.LesionF1(3),
    }
    report, perfect = (SegmentationReport(3, metrics=members) for _ in range(2))
    report.update(preds, target, ids=range(12), spacing=[(1, 2)] * 12)
    perfect.update(target, target, ids=range(12), spacing=[(1, 2)] * 12)
    report.save(tmp_path / "report")

    for each in (report, SegmentationReport.load(tmp_path / "report")):
        value, low, high = each.interval("hd")
        assert 0 < low < value == (11 + 2 * 60 / 12) / 2 < high
        summary = each.to_dict()
        close(each.compute()["left_out"], 11 / 2)
        close(each.compute()["f1"], (2 / 24 + 20 / 22) / 2)
        for key in ("hd", "left_out", "lesion_hd95"):
            assert [row[f"{key}_one_sided"] for row in summary["classes"]][1:] == [0, 2]
    _, low, high = report.interval("hd", of_class=1)
    assert high - low == pytest.approx(
        2 * 2.201 * np.std(range(0, 24, 2), ddof=1) / 12**0.5, rel=0.2
    )
    assert [name for name, _ in report.worst(2, key="hd")] == [1, 0]
    assert compare(perfect, report, "hd").p_value == 2 / 2**12


def test_a_report_refuses_what_it_cannot_do_with_distances():
    with pytest.raises(ValueError, match="SegmentationReport"):
        ClassificationReport(metrics={"hd": m.HausdorffDistance()})
    report = SegmentationReport(metrics={"hd": m.HausdorffDistance()})
    report.update(row(1, 0), row(1, 0), groups=["patient"])
    with pytest.raises(ValueError, match="hd"):
        report.by_group()


@pytest.mark.parametrize("make", FIVE)
@pytest.mark.parametrize(
    "spacing", [(0, 1), (1, -1), (NAN, 1), (1, math.inf), (1,) * 3, (1,) * 4, ()], ids=str
)
def test_bad_spacing_is_refused(make, spacing):
    with pytest.raises(ValueError, match="spacing"):
        make(spacing=spacing).update(row(1, 0), row(1, 0))
    metric = make()
    with pytest.raises(ValueError, match="spacing"):
        metric.update(row(1, 0), row(1, 0), spacing=[spacing])
    assert metric.update_count == 0


@pytest.mark.parametrize(
    ("make", "options"),
    [
        *[(m.HausdorffDistance, {"percentile": value}) for value in (-1, 101, NAN, "95")],
        *[(m.HausdorffDistance, {"spacing": value}) for value in (0, "1", None, [[1, 1]])],
        *[(m.HausdorffDistance, {"missed": value}) for value in (-1, "diagonal")],
        (m.HausdorffDistance, {"convention": "MONAI"}),
        (m.HausdorffDistance, {"average": "micro"}),
        (m.AverageSurfaceDistance, {"pooled": "yes"}),
        *[(m.SurfaceDice, {"tolerance": value}) for value in (-1, NAN, [1, 2], {1: 2}, None)],
        (m.LesionWise, {"score": "iou"}),
        *[(m.LesionWise, {"dilation": value}) for value in (-1, 1.5)],
        (m.LesionWise, {"min_volume": -1}),
        *[(m.LesionF1, {"match_iou": value}) for value in (0, 50)],
    ],
)
def test_bad_options_are_refused(make, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make(4, **options)


def test_a_share_for_a_percentile_gets_a_warning():
    with pytest.warns(DeepmlWarning, match="pass 95"):
        m.HausdorffDistance(percentile=0.95)


@pytest.mark.parametrize("shape", [(4,), (8, 8), (1, 2, 3, 4, 5), (1, 1, 2, 3, 4, 5)], ids=str)
def test_only_2d_and_3d_images_are_taken(shape):
    with pytest.raises(ValueError, match=r"takes 2D or 3D images.*mask\[None\]"):
        m.HausdorffDistance()(*torch.ones(2, *shape, dtype=torch.bool))


def test_labels_out_of_range_are_named():
    with pytest.raises(ValueError, match="preds hold 7"):
        m.HausdorffDistance(3)(row(1, 7), row(1, 0))
    with pytest.raises(ValueError, match="target holds 255"):
        m.HausdorffDistance()(row(1, 0), row(255, 0).byte())


@pytest.mark.parametrize("make", FIVE)
def test_a_missing_extra_is_named(make, monkeypatch):
    unpickled = make()
    monkeypatch.setitem(sys.modules, "numba", None)
    for use in (make, lambda: unpickled.update(row(1), row(1))):
        with pytest.raises(ImportError, match="extra `fast`, and needs numba: pip install numba"):
            use()


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_long_call(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    noise = torch.randint(200, (1, 32, 128, 256), dtype=torch.uint8).expand(8, -1, -1, -1)
    truth = torch.zeros_like(noise)
    truth[..., 0, :200] = torch.arange(200)
    metric = m.HausdorffDistance(200)
    value = metric(noise[:1, :3, :40], truth[:1, :3, :40])
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        start = time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            metric.update(noise, truth)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert time.monotonic() - start < 2.5
    assert metric.compute() == value


def many_lesions(count, side=64):
    truth = np.zeros((side,) * 3, bool)
    for corner in np.random.default_rng(0).permutation(list(np.ndindex(4, 4, 4)))[:count]:
        truth[tuple(slice(14 * at + 5, 14 * at + 8) for at in corner)] = True
    return truth


@pytest.mark.parametrize("spacing", [(1, 1), (0.7, 2.5), (1, 1, 1), (3, 0.5, 0.8)])
@pytest.mark.parametrize("filled", [0.6, 1])
def test_hd95_of_lesions_that_share_one_huge_prediction(spacing, filled):
    truth = many_lesions(40)[:37, :22, 5:36]
    truth = truth.any(1) if len(spacing) == 2 else truth
    guess = np.random.default_rng(0).random(truth.shape) < filled
    metric = m.LesionWise(score="hd95", dilation=1, min_volume=0, spacing=spacing)
    close(
        metric(guess[None], truth[None]), by_definition.lesion_wise(guess, truth, spacing, 1, 0)[1]
    )


def test_a_huge_prediction_is_not_measured_again_for_each_lesion(monkeypatch):
    measured, measure = [], search.measure_far
    monkeypatch.setattr(
        search, "measure_far", lambda *a: (measured.append(len(a[-1])), measure(*a))
    )
    speckle = np.random.default_rng(0).random((1, 64, 64, 64)) < 0.5
    m.LesionWise(score="hd95", min_volume=0)(speckle, many_lesions(60)[None])
    assert 0 < sum(measured) < 60 * speckle.size / 4


@pytest.mark.parametrize("metric", [m.LesionF1(), m.LesionWise()])
def test_speckle_takes_under_five_times_the_memory_of_an_image_of_labels(metric):
    preds, target = np.random.default_rng(0).random((2, 1, 60, 100, 100)) < 0.5
    metric.update(preds[:, :9], target[:, :9])
    tracemalloc.start()
    metric.update(preds, target)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5 * 4 * preds.size

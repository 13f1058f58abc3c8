"""Surface distances and lesion scores of whole scans."""

import contextlib
import os
import statistics
import tempfile
import time
from functools import partial
from unittest import mock

import numpy as np
import torch

from benchmarks import phantoms
from benchmarks.memory import in_new_process, peak_during
from benchmarks.timing import medians, ms, print_table, seconds
from deepml import metrics as m

KEYS = "hd", "hd95", "assd", "nsd"
TOLERANCE = 2.0


def read_scans(prediction, truth):
    import nibabel

    images = nibabel.load(prediction), nibabel.load(truth)
    volumes = [np.asanyarray(image.dataobj).astype(np.uint8).T for image in images]
    return *volumes, tuple(map(float, images[1].header.get_zooms()[::-1]))


def untrained():
    _, truth, spacing = phantoms.tumours()
    return phantoms.noise(truth.shape, 4), truth, spacing


def scoring(metrics, prediction, truth):
    metrics, batch = m.MetricSet(metrics), [torch.from_numpy(a)[None] for a in (prediction, truth)]

    def work():
        metrics.reset()
        metrics.update(*batch)
        return metrics.compute()

    return work


def ours(prediction, truth, spacing, keys=KEYS, **options):
    makers = {
        "hd": m.HausdorffDistance,
        "hd95": partial(m.HausdorffDistance, percentile=95),
        "assd": m.AverageSurfaceDistance,
        "nsd": partial(m.SurfaceDice, tolerance=TOLERANCE),
    }
    classes = int(max(prediction.max(), truth.max())) + 1
    metrics = {key: makers[key](classes, spacing=spacing, **options) for key in keys}
    return scoring(metrics, prediction, truth)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def race(convention, prediction, truth, spacing, rounds):
    """Seconds for us and for the peer, which is too slow to be warmed up."""
    from benchmarks.surface_peers import PEERS

    work = ours(prediction, truth, spacing, convention=convention, average=None)
    peer = PEERS[convention]
    labels = np.intersect1d(np.unique(prediction), np.unique(truth))[1:]
    values, own_times, peer_times = work(), [], []
    got = [[values[f"{key}/{n}"] for key in KEYS] for n in labels]
    for _ in range(rounds):
        start = time.perf_counter()
        wanted = [peer(prediction == n, truth == n, spacing, TOLERANCE) for n in labels]
        peer_times.append(time.perf_counter() - start)
        own_times += [seconds(work) for _ in range(3)]
        np.testing.assert_allclose(got, wanted, rtol=1e-4)
    return statistics.median(own_times), statistics.median(peer_times)


def against_peers(scans):
    rows = []
    for work, case, rounds in (("Head and neck", scans, 3), ("Noise", untrained(), 1)):
        for convention, name in (("deepmind", "surface-distance"), ("monai", "MONAI")):
            own, peer = race(convention, *case, rounds)
            rows.append([f"{work}, {name}", ms(own), ms(peer), f"{peer / own:.0f}"])
    print_table("Surfaces", ["Work and peer", "deepml, ms", "peer, ms", "peer / deepml"], rows)


def noise_memory():
    ours(*phantoms.tumours())()
    return peak_during(ours(*untrained()))


def first_call():
    scans = phantoms.tumours()
    return seconds(lambda: ours(*scans)())


def lesion_work():
    *volumes, spacing = phantoms.tumours()
    regions, options = map(phantoms.regions, volumes), {"is_multiclass": False, "spacing": spacing}
    score = partial(scoring, **dict(zip(("prediction", "truth"), regions, strict=True)))
    return {
        "plain": score({"hd95": m.HausdorffDistance(3, percentile=95, **options)}),
        "lesions": score({key: m.LesionWise(3, score=key, **options) for key in ("dice", "hd95")}),
    }


def ratios(scans):
    prediction, truth, spacing = scans
    contenders = {
        "four": ours(*scans),
        "hd95": ours(*scans, keys=["hd95"]),
        "strays": ours(phantoms.with_strays(prediction, spacing), truth, spacing),
        "large": ours(*phantoms.head_and_neck()),
        "small": ours(*phantoms.head_and_neck(zoom=0.1 ** (1 / 3))),
        **lesion_work(),
    }
    taken = medians(contenders, 21) | medians(dict.fromkeys((1, 2), ours(*scans)), 61, threads)
    return [
        [work, f"{taken[over] / taken[under]:.2f}"]
        for work, over, under in (
            ("The four / HD95 alone", "four", "hd95"),
            ("With a far stray blob for each class / without", "strays", "four"),
            ("Ten times the voxels / once", "large", "small"),
            ("One thread / two", 1, 2),
            ("Lesion-wise Dice and HD95 / plain HD95", "lesions", "plain"),
        )
    ] + [["Lesion-wise Dice and HD95, ms", ms(taken["lesions"])]]


def costs(scans):
    rows = ratios(scans)
    rows.append(["Noise, memory beyond the inputs, MB", f"{in_new_process(noise_memory):.0f}"])
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        for which in ("ever", "of a later process"):
            rows.append([f"The first call {which}, s", f"{in_new_process(first_call):.2f}"])
    print_table("Surfaces and lesions", ["", "deepml"], rows)


def run(files=None):
    scans = read_scans(*files) if files else phantoms.head_and_neck()
    with threads(1):
        against_peers(scans)
        costs(scans)

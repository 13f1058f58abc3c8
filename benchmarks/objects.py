"""Detections and label maps, beside the official evaluators and the fastest ones."""

import functools
import os
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_map
from torchmetrics.detection import PanopticQuality as StockPanopticQuality

from benchmarks import detectors, object_peers
from benchmarks.timing import check_equal, medians, ms, print_table, seconds
from deepml.metrics import DetectionAP, InstanceMatching, PanopticQuality
from deepml.reports import DetectionReport, compare

THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()


def boxes(images, models=1):
    """Each image has exactly 100 detections, as tensors in float32."""
    *found, true = detectors.simulate(
        images, 80, np.random.default_rng(0), models, false_alarms=200
    )
    found = [
        [{k: np.resize(v, (100, *v.shape[1:])) for k, v in x.items()} for x in s] for s in found
    ]
    narrow = functools.partial(torch.tensor, dtype=torch.float32)
    return tree_map(lambda x: torch.tensor(x) if x.dtype == int else narrow(x), [*found, true])


def streamed(kind, preds, target):
    metric = kind(80, box_format="xywh")
    for at in range(0, len(preds), 16):
        metric.update(preds[at : at + 16], target[at : at + 16])
    return metric


def of_tensors(module, preds, target):
    """The peers take COCO's dicts, and detections as one array."""
    keys = "boxes", "scores", "labels"
    rows = torch.column_stack([torch.cat([x[key] for x in preds]) for key in keys]).double()
    images = np.arange(len(preds)).repeat([len(x["scores"]) for x in preds])
    truth = object_peers.as_truth(target, 80)
    with object_peers.quietly():
        known = module.COCO(truth)
        evaluator = module.COCOeval(known, known.loadRes(np.c_[images, rows]), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator.stats[0]


def row(work, ours, peer, theirs):
    return [work, ms(ours), peer, ms(theirs), f"{theirs / ours:,.1f}"]


def detections():
    import hotcoco
    import ultrafast_pycocotools

    preds, others, target = boxes(5000, 2)
    contenders = {
        "ours": lambda: streamed(DetectionAP, preds, target).summary()["map"],
        "hotcoco": lambda: of_tensors(hotcoco, preds, target),
        "ultrafast-pycocotools": lambda: of_tensors(ultrafast_pycocotools, preds, target),
    }
    values, dicts = (
        {k: work() for k, work in contenders.items()},
        object_peers.as_coco(preds, target, 80),
    )
    slow = seconds(lambda: values.update(official=object_peers.pycocotools(*dicts).stats[0]))
    check_equal(values, 1e-12)
    a, b = (streamed(DetectionReport, each, target) for each in (preds, others))
    taken = medians(contenders, 5) | {"pycocotools": slow}
    tests = {
        "Its interval": lambda: a.interval("map"),
        "Its paired test": lambda: compare(a, b, "map"),
    }
    for peer in list(taken)[1:]:
        yield row(
            "COCO's 12 numbers: 5,000 images, 100 boxes each", taken["ours"], peer, taken[peer]
        )
    for name, work in tests.items():
        yield row(name, seconds(work), "hotcoco's one evaluation", taken["hotcoco"])
    held = sum(x.nbytes for state in a.metric_state.values() for x in state)
    print(f"\nThe state takes {held / 500_000:.1f} bytes a detection.")


def masks():
    y, x, radius = (
        np.random.default_rng(0).uniform([0, 0, 20], [640, 640, 120], (100, 3)).T[..., None, None]
    )
    rows, columns = np.ogrid[:640, :640]
    true, found = (torch.from_numpy(np.hypot(rows - y, columns - x - d) < radius) for d in (0, 6))
    labels, metric = torch.zeros(100, dtype=torch.int64), DetectionAP(1, iou_type="segm")
    batch = (
        [{"masks": found, "labels": labels, "scores": torch.rand(100)}],
        [{"masks": true, "labels": labels}],
    )
    official = object_peers.pycocotools(*object_peers.as_coco(*batch, 1), "segm")
    check_equal({"ours": metric(*batch), "official": official.stats[0]})
    contenders = {
        "ours": lambda: metric.update(*batch),
        "read": lambda: [side.view(torch.int64).sum() for side in (found, true)],
    }
    taken = medians(contenders)
    yield row("100 masks of 640x640 on each side", taken["ours"], "one read", taken["read"])


def nuclei(side, count):
    """Discs near the points of a grid, and the same a little off and under other numbers."""
    rng, across = np.random.default_rng(0), int(count**0.5) + 1
    place, inside = np.divmod(np.arange(side), side / across)
    number = (place[:, None] * across + place).astype(int)
    maps = []
    for _ in range(2):
        y, x, radius = (
            rng.uniform([0.45, 0.45, 0.3], [0.55, 0.55, 0.4], (across**2, 3)) * side / across
        )[number].transpose(2, 0, 1)
        is_object = (np.hypot(inside[:, None] - y, inside - x) < radius) & (number < count)
        maps.append(
            torch.from_numpy((1 + rng.permutation(across**2))[number] * is_object).int()[None]
        )
    return maps


def cells():
    from stardist.matching import matching

    preds, target = nuclei(2048, 2000)
    contenders = {
        "ours": lambda: InstanceMatching(iou_threshold=THRESHOLDS)(preds, target),
        "peer": lambda: np.mean(
            [x.f1 for x in matching(target[0].numpy(), preds[0].numpy(), THRESHOLDS)]
        ),
    }
    check_equal({name: work() for name, work in contenders.items()})
    taken = medians(contenders, 3)
    yield row("2,000 nuclei in 2048x2048, 10 thresholds", taken["ours"], "StarDist", taken["peer"])


def panoptic():
    things, stuffs = list(range(1, 81)), list(range(81, 134))
    maps = [x[0, :427].long() for x in nuclei(640, 45)]
    kinds = torch.randint(1, 134, (5, 8), generator=torch.Generator().manual_seed(0))
    kinds = kinds.repeat_interleave(92, 0).repeat_interleave(92, 1)[:427, :640]
    preds, target = (torch.stack([kinds.where(x > 0, 133), x], -1)[None] for x in maps)
    with tempfile.TemporaryDirectory() as folder:
        official = object_peers.panopticapi(
            preds.numpy(), target.numpy(), things, stuffs, Path(folder)
        )
        contenders = {
            "ours": lambda: PanopticQuality(things, stuffs)(preds, target),
            "panopticapi": lambda: official()["pq"],
            "torchmetrics": lambda: StockPanopticQuality(things, stuffs)(preds, target),
        }
        check_equal({name: work() for name, work in contenders.items()})
        taken = medians(contenders, 3)
    for peer in list(taken)[1:]:
        yield row("A panoptic image of 427x640", taken["ours"], peer, taken[peer])


def peak(work):
    """Of NumPy's allocations, which are all that grow here."""
    tracemalloc.start()
    work()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def growth():
    def detected(images):
        return lambda batch=boxes(images): streamed(DetectionAP, *batch).summary()  # noqa: B008

    def matched(side, count):
        return functools.partial(
            InstanceMatching(iou_threshold=[0.1, *THRESHOLDS]), *nuclei(side, count)
        )

    for name, works in {
        "5,000 images of boxes, over 500": (detected(500), detected(5000)),
        "100,000 objects in a map, over 10,000": (matched(1265, 10_000), matched(4000, 100_000)),
    }.items():
        small, large = medians(dict(enumerate(works)), 3).values()
        yield [name, f"{large / small:.1f}", f"{peak(works[1]) / peak(works[0]):.1f}"]


def run():
    os.environ["RAYON_NUM_THREADS"], threads = "1", torch.get_num_threads()
    torch.set_num_threads(1)
    rows = [each for part in (detections, masks, cells, panoptic) for each in part()]
    print_table("Objects, on one thread", ["Work", "Ours, ms", "Peer", "Its ms", "Ratio"], rows)
    print_table("Growth", ["Work", "Time", "Memory"], growth())
    torch.set_num_threads(threads)

"""Awkward detections and label maps, and their scores straight from the published rules.

Each side is a list with one item an image. `nox -s peers` holds these oracles to the official code.
"""

import itertools
import warnings

import numpy as np
from scipy.optimize import linear_sum_assignment

THINGS, STUFFS = [7, 1, 3], [20, 4]
SIZES = {"": (0, 1e10), "_small": (0, 32**2), "_medium": (32**2, 96**2), "_large": (96**2, 1e10)}


def detections(images, rng, masks=False):
    """Boxes as x, y, w, h on a coarse grid, so that IoUs tie and areas lie on the ranges' ends.

    Class 3 of 5 is only predicted, and class 4 is on neither side.
    """

    def boxes(count):
        sides = rng.choice([0, 8, 16, 32, 32, 64, 96, 96, 104], (count, 2))
        return np.hstack([8 * rng.integers(1, 5, (count, 2)), sides]).astype(float)

    preds, target = [], []
    for _ in range(images):
        true = boxes(count := rng.choice([0, 1, 3, 8]))
        labels, crowd = rng.integers(3, size=count), rng.random(count) < 0.2
        target.append({"boxes": true, "labels": labels, "iscrowd": crowd})
        if rng.random() < 0.5:
            target[-1]["area"] = rng.choice([0, 500, 32**2, 96**2, 20_000], count)
        copied = rng.integers(count, size=rng.choice([0, 3, 40])) if count else np.arange(0)
        moves = rng.choice([0, 0, 0, 4, 8], (len(copied), 4)) * (masks or rng.choice([1, 0.7]))
        found = np.vstack([true[copied] + moves, boxes(false := rng.integers(4))])
        labels = np.append(labels[copied], rng.integers(4, size=false))
        preds.append({"boxes": found, "labels": labels, "scores": rng.random(len(found)).round(1)})
    for record in preds + target if masks else ():
        x, y, w, h = record.pop("boxes").T[..., None, None]
        rows, columns = np.ogrid[:141, :139]
        record["masks"] = (rows >= y) & (rows < y + h) & (columns >= x) & (columns < x + w)
    return preds, target


def _areas_and_overlaps(found, true):
    if "masks" in found:
        a, b = (side["masks"].reshape(-1, 141 * 139).astype("f4") for side in (found, true))
        return a.sum(1, float), b.sum(1, float), (a @ b.T).astype(float)
    a, b = found["boxes"][:, None], true["boxes"][None]
    sides = np.minimum(a[..., :2] + a[..., 2:], b[..., :2] + b[..., 2:])
    sides = (sides - np.maximum(a[..., :2], b[..., :2])).clip(min=0)
    return a[:, 0, 2:].prod(1), b[0, :, 2:].prod(1), sides.prod(2)


def _matched(found, true, measured, label, threshold, low, high, cap):
    """(score, whether it is a hit, rank) of the detections that count, and the objects that do."""
    areas, true_areas, shared = measured
    crowd, sizes = true["iscrowd"], true.get("area", true_areas)
    own = [at for at, each in enumerate(true["labels"]) if each == label]
    counts = {at: not crowd[at] and low <= sizes[at] <= high for at in own}
    order = [at for at, each in enumerate(found["labels"]) if each == label]
    kept, taken = [], set()
    for rank, at in enumerate(sorted(order, key=lambda at: -found["scores"][at])[:cap]):
        choices = []
        for other in set(own) - taken:
            union = areas[at] if crowd[other] else areas[at] + true_areas[other] - shared[at, other]
            if shared[at, other] and (iou := shared[at, other] / union) >= threshold:
                choices.append((counts[other], iou, other))
        is_hit, _, other = max(choices, default=(False, 0, None))
        if choices and not crowd[other]:
            taken.add(other)
        if is_hit or (not choices and low <= areas[at] <= high):
            kept.append((found["scores"][at], is_hit, rank))
    return kept, sum(counts.values())


def coco(preds, target, thresholds=None, cap=100, sizes=SIZES):
    """COCO's numbers, and under "classes" each class's AP."""
    thresholds = np.linspace(0.5, 0.95, 10) if thresholds is None else np.array(thresholds)
    images = [(*pair, _areas_and_overlaps(*pair)) for pair in zip(preds, target, strict=True)]
    summary = {}
    for size in sizes:
        ap, recalls = (
            np.full((5, len(thresholds)), np.nan),
            np.full((3, 5, len(thresholds)), np.nan),
        )
        for label, (step, threshold) in itertools.product(range(5), enumerate(thresholds)):
            each = [_matched(*image, label, threshold, *SIZES[size], cap) for image in images]
            if objects := sum(count for _, count in each):
                ranked = sorted((one for kept, _ in each for one in kept), key=lambda one: -one[0])
                _, hit, rank = np.reshape(ranked, (-1, 3)).T
                recall, precision = hit.cumsum() / objects, hit.cumsum() / (1 + np.arange(len(hit)))
                points = (precision[recall >= point] for point in np.linspace(0, 1, 101))
                ap[label, step] = np.mean([right.max(initial=0) for right in points])
                recalls[:, label, step] = [hit[rank < n].sum() / objects for n in (1, 10, cap)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a mean of nothing
            summary |= {
                f"map{size}": np.nanmean(ap),
                f"mar{size or '_100'}": np.nanmean(recalls[2]),
            }
            if not size:
                summary |= {f"map_{n}": np.nanmean(ap[:, thresholds == n / 100]) for n in (50, 75)}
                summary |= {"mar_1": np.nanmean(recalls[0]), "mar_10": np.nanmean(recalls[1])}
                summary["classes"] = ap.mean(1)
    return summary


def _blocks(rng, shape, values):
    """Blocks that are 4 pixels long and 2 high, some of them of one value."""
    return rng.choice(values, shape).repeat(2, -2).repeat(4, -1)


def _disturbed(rng, true, values):
    guess = np.roll(true, rng.integers(3), -1)
    return np.where(rng.random(true.shape) < rng.choice([0, 0.1]), rng.choice(values), guess)


def cells(images, rng, depth=()):
    """The numbers have gaps and differ between the sides. Some images are empty."""
    preds, target = [], []
    for _ in range(images):
        numbers = np.append([0, 0], rng.integers(1, 10**6, rng.choice([0, 3, 12, 12])))
        target.append(_blocks(rng, (*depth, rng.integers(2, 5), 4), numbers))
        guess = _disturbed(rng, target[-1], [0, 5]) * 7 % rng.choice([5, 1009, 1009])
        preds.append(guess)
    return preds, target


def matches(guess, true, threshold):
    """Matches, false alarms, misses, and the matches' sum of IoU."""
    a, b = ([side == n for n in np.unique(side[side > 0])] for side in (guess, true))
    iou = np.reshape([(x & y).sum() / (x | y).sum() for x in a for y in b], (len(a), len(b)))
    chosen = iou[linear_sum_assignment((iou >= threshold) * (iou + 10**4), maximize=True)]
    chosen = chosen[chosen >= threshold]
    return np.array([len(chosen), len(a) - len(chosen), len(b) - len(chosen), chosen.sum()])


def matching_score(counts, score="f1"):
    tp, fp, fn, iou = counts
    if not tp:
        return 0 if fp or fn else np.nan
    f1 = tp / (tp + (fp + fn) / 2)
    scores = {
        "precision": tp / (tp + fp),
        "recall": tp / (tp + fn),
        "accuracy": tp / (tp + fp + fn),
    }
    return (scores | {"f1": f1, "rq": f1, "sq": iou / tp, "pq": f1 * iou / tp})[score]


def panoptic(images, rng):
    """Classes 0 and 99 are void. Stuff comes with instances, which mean nothing."""
    kinds = np.array(
        [[1, 1], [1, 2], [1, 9000], [1, -1], [3, 0], [3, -1], [20, 0], [20, 5], [0, 0]]
    )
    kinds = np.vstack([kinds, [[99, 3], [7, 1], [7, 2]]])
    preds, target = [], []
    for _ in range(images):
        true = _blocks(rng, (rng.integers(1, 4), 4), range(10))
        wrong = np.where(rng.random(12) < 0.2, rng.integers(12, size=12), np.arange(12))
        preds.append(kinds[wrong[_disturbed(rng, true, range(12))]])
        target.append(kinds[true])
    return preds, target


def segments(image):
    """The masks by (class, instance)."""
    keys = {(c, i if c in THINGS else 0) for c, i in image.reshape(-1, 2) if c in THINGS + STUFFS}
    return {(c, i): (image[..., 0] == c) & ((image[..., 1] == i) | (c in STUFFS)) for c, i in keys}


def panoptic_quality(preds, target, score="pq"):
    """For each class: the sorted things, then the sorted stuffs."""
    counts = {label: np.zeros(4) for label in sorted(THINGS) + sorted(STUFFS)}
    for guess, true in zip(preds, target, strict=True):
        void, true = ~np.isin(true[..., 0], THINGS + STUFFS), segments(true)
        crowds = {label: true.pop((label, -1), False) for label in counts}
        for (label, _), mask in segments(guess).items():
            for key, other in true.items():
                iou = (mask & other).sum() / ((mask | other) & ~void).sum()
                if key[0] == label and iou > 0.5:
                    counts[label] += 1, 0, -1, iou
                    break
            else:
                counts[label][1] += (mask & (void | crowds[label])).sum() <= mask.sum() / 2
        for label, _ in true:
            counts[label][2] += 1
    return np.array([matching_score(each, score) for each in counts.values()])

"""Simulated test sets of boxes, and detectors for them. Boxes are x, y, w, h."""

import numpy as np


def scenes(images, classes, rng):
    """As in COCO, an image has 7 objects on average, of about three classes, and most are rare."""
    shares = 1 / np.arange(1, classes + 1)
    image = np.arange(images).repeat(rng.geometric(1 / 8, images) - 1)
    present = rng.choice(classes, (images, 4), p=shares / shares.sum())
    sides = np.exp(rng.normal(4, 0.8, (len(image), 1)) + rng.normal(0, 0.3, (len(image), 2)))
    return {
        "image": image,
        "labels": present[image, rng.integers(4, size=len(image))],
        "boxes": np.hstack([rng.uniform(0, 500, (len(image), 2)), sides]),
        # Images and objects differ in how hard they are, for every detector.
        "hard": rng.normal(0, 0.6, images)[image] + rng.normal(0, 0.6, len(image)),
    }


def detect(true, images, classes, rng, skill=0.0, false_alarms=10):
    """`false_alarms` are by image. A box that fits well tends to have a high score."""
    ease = (
        skill - true["hard"] + 0.7 * np.sin(true["labels"]) + rng.normal(0, 0.4, len(true["hard"]))
    )
    seen = ease + rng.logistic(size=len(ease)) > -2
    off = rng.normal(size=(len(ease), 4)) * 0.07 * np.exp(-ease / 3)[:, None]
    boxes = abs(true["boxes"] + off * np.tile(true["boxes"][:, 2:], 2))
    false = scenes(round(images * false_alarms / 7), classes, rng)
    logits = np.append((ease + 1)[seen], np.full(len(false["image"]), -1.5))
    return {
        "image": np.append(true["image"][seen], false["image"] % images),
        "labels": np.append(true["labels"][seen], false["labels"]),
        "boxes": np.vstack([boxes[seen], false["boxes"]]),
        "scores": 1 / (1 + np.exp(-logits - rng.normal(size=len(logits)))),
    }


def as_records(flat, images):
    order = flat["image"].argsort(kind="stable")
    ends = np.bincount(flat["image"], minlength=images).cumsum()[:-1]
    keys = [key for key in ("boxes", "labels", "scores") if key in flat]
    columns = (np.split(flat[key][order], ends) for key in keys)
    return [dict(zip(keys, parts, strict=True)) for parts in zip(*columns, strict=True)]


def simulate(images, classes, rng, models=1, **options):
    """Each model's predictions, and then the target. The models are equally good."""
    true = scenes(images, classes, rng)
    found = [detect(true, images, classes, rng, **options) for _ in range(models)]
    return [as_records(side, images) for side in (*found, true)]

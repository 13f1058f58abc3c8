"""What `deepml score` is timed against: `folder_peers.py NAME PREDS TRUTH`. None imports torch."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

WORKERS, TOLERANCE = 2, 2.0


def decoding(preds, truths):
    from PIL import Image

    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(lambda path: np.asarray(Image.open(path)).shape, preds + truths))
    return {}


def cityscapesscripts(preds, truths):
    from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official

    options = official.args
    options.evalInstLevelScore, options.JSONOutput, options.quiet = False, False, True
    return {"iou": official.evaluateImgLists(preds, truths, options)["averageScoreClasses"]}


def surface_distance(preds, truths):
    import nibabel
    import surface_distance as peer

    scores = []
    for paths in zip(preds, truths, strict=True):
        images = [nibabel.load(path) for path in paths]
        # In the order of the memory, which is quicker than nibabel's.
        pred, truth = (np.asarray(image.dataobj).T for image in images)
        spacing = images[1].header.get_zooms()[::-1]
        for label in range(1, truth.max() + 1):
            found = peer.compute_surface_distances(truth == label, pred == label, spacing)
            hd95 = peer.compute_robust_hausdorff(found, 95)
            scores.append((hd95, peer.compute_surface_dice_at_tolerance(found, TOLERANCE)))
    return dict(zip(("hd95", "nsd"), np.mean(scores, 0).tolist(), strict=True))


if __name__ == "__main__":
    name, *folders = sys.argv[1:]
    print(json.dumps(globals()[name](*(sorted(map(str, Path(f).iterdir())) for f in folders))))

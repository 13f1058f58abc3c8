"""`nox -s installed` runs this against an installed copy. The argument names its extras."""

import subprocess
import sys
from importlib import resources
from pathlib import Path

import numpy as np
import torch
from torch import nn

import deepml
from deepml.metrics import DetectionAP, HausdorffDistance, IoU, active_kernel
from deepml.reports import SegmentationReport
from deepml.tracking import TensorboardLogger


def lacks(work):
    """What the work asks to have installed, if anything."""
    try:
        work()
    except ImportError as error:
        return str(error).rpartition("pip install ")[2]
    return None


def score(*arguments):
    command = [Path(sys.executable).with_name("deepml"), "score", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


if __name__ == "__main__":
    extras = sys.argv[1].split(",")
    assert "site-packages" in deepml.__file__
    assert resources.files("deepml").joinpath("py.typed").is_file()
    assert not {"numba", "triton", "tensorboard", "nibabel"} & sys.modules.keys()
    assert active_kernel() == ("numba" if "fast" in extras else "portable")
    assert lacks(HausdorffDistance) == (None if "fast" in extras else "numba")
    box = [{"boxes": [[0, 0, 4, 4]], "labels": [0], "scores": [0.9]}]
    assert (
        DetectionAP(1)(box, box) == 1
        if "fast" in extras
        else lacks(lambda: DetectionAP(1)) == "numba"
    )

    masks, model = torch.randint(3, (8, 16, 16)), nn.Conv2d(3, 3, 1)
    batches = [(torch.eye(3)[masks].movedim(-1, 1), masks)]
    optimizer, logger = torch.optim.Adam(model.parameters(), 0.3), TensorboardLogger("log")
    trainer = deepml.Trainer(model, optimizer, nn.CrossEntropyLoss(), logger=logger, progress=False)
    assert trainer.fit(batches, batches, 20, {"iou": IoU(3)})["val_iou"][-1] == 1
    logger.close()
    report = SegmentationReport(3)
    trainer.evaluate(batches, {"report": report})
    value, low, high = report.interval("iou")
    assert 0 < low < value == high == 1
    for plot in (trainer.plot_history, report.plot_classes, IoU().plot):
        assert lacks(plot) == (None if "plot" in extras else "matplotlib")

    for folder in ("arrays", "volumes"):
        Path(folder).mkdir(exist_ok=True)
    if "folders" in extras:
        import nibabel

        nibabel.Nifti1Image(masks.byte().numpy(), np.eye(4)).to_filename("volumes/a.nii")
        assert "IoU: 1.0000" in score("volumes", "volumes", "--out", "scores").stdout
    else:
        np.save("arrays/a.npy", masks[0].numpy())
        assert "IoU: 1.0000" in score("arrays", "arrays").stdout
        Path("volumes/a.nii").touch()
        assert "pip install nibabel" in score("volumes", "volumes").stderr
    print("The installed package trains, evaluates and scores files.")

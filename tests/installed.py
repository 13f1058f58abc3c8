"""`nox -s wheel` runs this against an installed copy. The argument is the installed extras."""

import subprocess
import sys
from importlib import resources
from pathlib import Path

import numpy as np
import torch
from torch import nn

import deepml
from deepml.metrics import IoU, active_kernel
from deepml.reports import SegmentationReport
from deepml.tracking import TensorboardLogger

if __name__ == "__main__":
    has_extras = bool(sys.argv[1])
    assert "site-packages" in deepml.__file__
    assert resources.files("deepml").joinpath("py.typed").is_file()
    assert not {"numba", "triton", "tensorboard"} & sys.modules.keys()
    assert active_kernel() == ("numba" if has_extras else "portable")

    masks, model = torch.randint(3, (8, 16, 16)), nn.Conv2d(3, 3, 1)
    batches = [(torch.eye(3)[masks].movedim(-1, 1), masks)]
    optimizer, logger = torch.optim.Adam(model.parameters(), 0.3), TensorboardLogger("log")
    trainer = deepml.Trainer(model, optimizer, nn.CrossEntropyLoss(), logger=logger, progress=False)
    assert trainer.fit(batches, batches, 20, {"iou": IoU(3)})["val_iou"][-1] == 1
    logger.close()
    report = SegmentationReport(3)
    trainer.evaluate(batches, {"report": report})
    assert report.interval("iou") == (1, 1, 1)

    for plot in (trainer.plot_history, report.plot_classes, IoU().plot):
        try:
            outcome = plot()
        except ImportError as error:
            outcome = str(error)
        assert (outcome == "Plotting needs matplotlib: pip install matplotlib") != has_extras

    Path("masks").mkdir(exist_ok=True)
    np.save("masks/a.npy", masks[0].numpy())
    command = [Path(sys.executable).with_name("deepml"), "score", "masks", "masks"]
    assert b"IoU: 1.0000" in subprocess.check_output(command + ["--out", "scores"] * has_extras)
    print("The installed package trains, evaluates and scores files.")

"""On an accelerator, each operation is a launch and each byte takes time."""

import pytest

from benchmarks.operations import (
    CALLS,
    LARGE,
    TOKENS,
    VOLUME,
    blank,
    counted,
    large_update,
    our_cost,
)
from deepml import metrics as m

LIMITS = {
    "IoU, 21 classes": (14, 2.4),
    "Binary IoU": (12, 7.3),
    "Accuracy, 256x1000": (14, 1.1),
    "Macro F1, 256x1000": (20, 1.4),
    "MSE": (12, 8.6),
    "IoU forward, 21 classes": (39, 2.4),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_asks_little_of_the_device(name):
    cost, (operations, traffic) = our_cost(name), LIMITS[name]
    assert cost.operations <= operations
    assert 1 <= cost.traffic <= traffic


@pytest.mark.parametrize("name", LARGE)
def test_a_large_batch_goes_in_few_pieces_of_bounded_size(name):
    work = large_update(name)
    assert len(work.names) <= (100 if "upsampled" in name else 400)
    assert work.largest <= 256e6
    assert work.largest <= work.peak <= 1e9


@pytest.mark.parametrize(
    ("metric", "batch"),
    [
        (m.TopKAccuracy(sample_weights=True), TOKENS),
        (m.DiceCoefficient(300), (VOLUME, VOLUME)),
        (m.IoU(), (blank(1, 400, 512, 512),) * 2),
        (m.IoU(3), (blank(1, 3, 200, 512, 512),) * 2),
    ],
    ids=["weighted", "margins", "float target", "one-hot"],
)
def test_other_readings_keep_that_bound(metric, batch):
    work = counted(metric, "update", batch)
    assert work.largest <= 256e6
    assert work.peak <= 1e9

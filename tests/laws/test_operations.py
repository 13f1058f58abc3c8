"""On an accelerator, each operation is a launch and each byte takes time."""

import pytest

from benchmarks.operations import CALLS, our_cost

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

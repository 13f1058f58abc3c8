"""The cost of an update: the portable kernel's scratch on an accelerator, and our Python calls."""

import pytest
import torch
from probes import Counter, our_calls

from deepml import metrics as m


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


VOLUME = blank(1, 400, 512, 512, dtype=torch.uint8)
TOKENS = blank(7_500, 50_000), blank(7_500, dtype=torch.int64)
MASKS = blank(8, 512, 1024, dtype=torch.int64)


@pytest.mark.parametrize(
    ("metric", "batch"),
    [
        (m.TopKAccuracy(sample_weights=True), TOKENS),
        (m.DiceCoefficient(300), (VOLUME, VOLUME)),
        (m.IoU(), (blank(1, 400, 512, 512),) * 2),
        (m.IoU(3), (blank(1, 3, 200, 512, 512),) * 2),
        (m.IoU(19, ignore_index=255), (m.Upsampled(blank(8, 19, 128, 256)), MASKS)),
        (m.IoU(), (m.Upsampled(blank(8, 1, 128, 256)), MASKS)),
        (m.DiceCoefficient(14), (VOLUME, VOLUME)),
        (m.DiceCoefficient(), (VOLUME, VOLUME)),
        (m.TopKAccuracy(), TOKENS),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_large_batch_goes_in_pieces_of_bounded_size(metric, batch):
    with Counter() as work:
        metric.update(*batch)
    assert 0 < work.largest <= 256e6
    assert work.peak <= 1e9


@pytest.mark.parametrize(
    ("metric", "shape"),
    [(m.Accuracy(), (64, 10)), (m.IoU(5, ignore_index=255), (2, 5, 8, 8)), (m.F1Score(), (64, 1))],
)
def test_an_update_makes_few_calls_in_few_files(metric, shape, kernel):
    batch = torch.randn(shape, requires_grad=True), torch.randint(2, (shape[0], *shape[2:]))
    metric.update(*batch)
    calls = our_calls(lambda: metric.update(*batch))
    assert len(calls) <= 20
    assert len({file for file, _ in calls}) <= 8


def test_two_private_bases_are_enough():
    bases = [base.__name__ for base in m.IoU.__mro__[1:] if base.__module__.startswith("deepml")]
    assert bases == ["ConfusionMetric", "CountingMetric", "StreamingMetric"]

"""Log loss, perplexity and the Brier score, beyond the registry's laws."""

import math

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from probes import peak_megabytes
from registry import fed
from torch.nn import functional

from deepml.metrics import Accuracy, BrierScore, LogLoss, MetricSet, Perplexity


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("classes", [1, 2, 5])
def test_probabilities_equal_scikit_learn(classes, dtype):
    rng = np.random.default_rng(0)
    chances = rng.dirichlet(np.ones(max(2, classes)), 40).astype(dtype)
    target = np.arange(40) % chances.shape[1]
    chances[0], chances[1] = np.eye(chances.shape[1])[[1, 1]]  # Surely wrong, and surely right.
    preds = chances[:, 1] if classes == 1 else chances
    assert LogLoss(classes)(preds, target) == pytest.approx(sk.log_loss(target, chances))
    assert BrierScore(classes)(preds, target) == pytest.approx(sk.brier_score_loss(target, chances))


def test_logits_are_never_clipped():
    assert LogLoss()([-200.0], [1]) == LogLoss(2)([[100.0, -100]], [1]) == 200
    assert LogLoss()([30.0], [1]) == pytest.approx(math.exp(-30), rel=1e-6, abs=0)


def test_infinite_logits(request):
    for _ in range(2):
        assert LogLoss(3)([[0, 0, -math.inf]], [1]) == pytest.approx(math.log(2))
        assert LogLoss(2)([[math.inf, 0]], [0]) == BrierScore(2)([[math.inf, 0]], [0]) == 0
        assert LogLoss(2)([[0, -math.inf]], [1]) == math.inf
        assert LogLoss()([math.inf, -math.inf], [1, 0]) == 0
        request.getfixturevalue("as_on_an_accelerator")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_long_rows(dtype, kernel):
    logits = (torch.randn(6, 3000) * torch.tensor([1e-3, 1, 9, 99, 1, 1])[:, None]).to(dtype)
    logits[4, 5:], logits[5] = -math.inf, -logits[5].abs()
    target = torch.tensor([0, 2999, 5, 7, 4, 1])
    for rows in (slice(6), *range(6)):
        batch = logits[rows].view(-1, 3000), target[rows].view(-1)
        wanted = functional.cross_entropy(batch[0].double(), batch[1])
        assert LogLoss(3000)(*batch) == pytest.approx(wanted.item(), rel=1e-6)
    halves = (torch.arange(3000) < 2).to(dtype).expand(2, -1) / 2
    assert LogLoss(3000)(halves, [0, 1]) == pytest.approx(math.log(2))
    logits[0, 0] = math.inf
    assert LogLoss(3000)(logits[:1], [0]) == pytest.approx(0, abs=1e-30)
    for nan in (math.nan, -math.nan):
        logits[1, 9] = nan
        with pytest.warns(UserWarning, match="1 NaN"):
            assert fed(LogLoss(3000), (logits, target)).compute().isnan()


def test_the_stream_decides_what_scores_are():
    metric = fed(LogLoss(2), ([[1.0, 0]], [0]), ([[-1.0, 0]], [1]))
    assert metric.compute() == pytest.approx(math.log(1 + 1 / math.e))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_language_model_in_one_set_without_a_copy(dtype, kernel):
    logits, tokens = (3 * torch.randn(2, 300, 50_257)).to(dtype), torch.randint(50_257, (2, 300))
    tokens[0, 200:], tokens[1, :9] = -100, logits[1, :9].argmax(1)
    logits[0, -1] = torch.nan
    padding = {"ignore_index": -100}
    metrics = MetricSet({"ppl": Perplexity(50_257, **padding), "acc": Accuracy(**padding)})
    peak = peak_megabytes(lambda: metrics.update(logits.transpose(1, 2), tokens))
    assert peak < 10
    counted = tokens != -100
    loss = functional.cross_entropy(logits[counted].float(), tokens[counted], reduction="none")
    right = logits[counted].argmax(1) == tokens[counted]
    wanted = {"ppl": loss.double().mean().exp().item(), "acc": right.double().mean().item()}
    assert metrics.compute() == pytest.approx(wanted, rel=1e-5)

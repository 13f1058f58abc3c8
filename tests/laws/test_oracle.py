"""Random shapes, dtypes, strides and options, through the public classes, against scikit-learn."""

import numpy as np
import pytest
import sklearn.metrics as sk
import torch
from batches import FLOATS, INTEGERS, relaid
from hypothesis import given, settings
from hypothesis import strategies as st

from deepml import metrics as m

SCORES = {
    m.IoU: sk.jaccard_score,
    m.DiceCoefficient: sk.f1_score,
    m.Precision: sk.precision_score,
    m.Recall: sk.recall_score,
}


class Trial:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.samples = self.pick([1, 2, 9])
        self.size = self.pick([(), (1,), (6,), (5, 7), (1, 1), (3, 4, 5), (40, 41)])
        self.void = self.pick([None, 100, 0])

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def scores(self, channels):
        values = self.rng.normal(size=(self.samples, channels, *self.size)).round(self.pick([0, 3]))
        values.flat[0] = -3
        return torch.from_numpy(values).to(self.pick(FLOATS))

    def target(self, classes, channels=1):
        values = self.rng.integers(classes, size=(self.samples, channels, *self.size))
        if self.void:
            values[self.rng.random(values.shape) < 0.2] = self.void
        values.flat[0] = 1
        return torch.from_numpy(values).to(self.pick([*INTEGERS, torch.float32]))

    def value(self, metric, *batch):
        step = self.pick([1, 4, 9])
        for parts in zip(*(part.split(step) for part in batch), strict=True):
            metric.update(
                *(relaid(p, self.pick(["as it is", "classes last", "spaced"])) for p in parts)
            )
        return metric.compute().numpy()


def rows(tensor):
    return tensor.double().movedim(1, -1).flatten(0, -2).numpy()


many = settings(max_examples=max(40, settings().max_examples))
pytestmark = [pytest.mark.usefixtures("kernel"), pytest.mark.filterwarnings("ignore")]


@many
@given(st.integers(0, 2**32 - 1))
def test_multiclass(seed):
    trial = Trial(seed)
    classes, kind = trial.pick([2, 3, 19, 40, 99]), trial.pick(list(SCORES))
    preds, target = trial.scores(classes), trial.target(classes)
    truth, guess = rows(target)[:, 0], rows(preds).argmax(1)
    truth, guess = truth[truth != trial.void], guess[truth != trial.void]
    if trial.pick([False, True]):
        preds = preds.double().argmax(1, keepdim=True).to(trial.pick(INTEGERS))
    if trial.pick([False, True]) and len(trial.size) != 3:
        target = target[:, 0]

    options = {
        "average": trial.pick(["macro", "micro", "weighted"]),
        "zero_division": trial.pick([0, 1]),
    }
    background = trial.pick([True, False])
    metric = kind(classes, ignore_index=trial.void, include_background=background, **options)
    averaged = sorted({*truth, *guess} - {trial.void, None if background else 0})
    wanted = SCORES[kind](truth, guess, labels=averaged, **options)
    np.testing.assert_allclose(trial.value(metric, preds, target), wanted, rtol=1e-6)
    accuracy = trial.value(m.Accuracy(ignore_index=trial.void), preds, target)
    np.testing.assert_allclose(accuracy, sk.accuracy_score(truth, guess), rtol=1e-6)


@many
@given(st.integers(0, 2**32 - 1))
def test_binary_and_multilabel(seed):
    trial = Trial(seed)
    channels, kind = trial.pick([1, 1, 2, 5]), trial.pick(list(SCORES))
    preds, target = trial.scores(channels), trial.target(2, channels)
    threshold, chances = trial.pick([0.2, 0.5, 0.9]), rows(preds.double().sigmoid())
    if trial.pick([False, True]):
        preds = preds.sigmoid()
        chances = rows(preds)

    wanted, ranked = [], []
    for column in np.stack([rows(target).T, chances.T, rows(preds).T], 1):
        truth, chance, raw = column[:, column[0] != trial.void]
        present = truth.any() or (chance > threshold).any()
        wanted.append(SCORES[kind](truth, chance > threshold) if present else np.nan)
        ranked.append(sk.average_precision_score(truth, raw) if truth.any() else np.nan)
    options = {"ignore_index": trial.void, "average": None}
    got = trial.value(kind(channels, False, threshold=threshold, **options), preds, target)
    np.testing.assert_allclose(got, np.squeeze(wanted), rtol=1e-6)
    got = trial.value(m.MeanAveragePrecision(channels, False, **options), preds, target)
    np.testing.assert_allclose(got, np.squeeze(ranked), rtol=1e-6)


@many
@given(st.integers(0, 2**32 - 1))
def test_regression(seed):
    trial = Trial(seed)
    outputs = trial.pick([1, 3])
    preds, target = trial.scores(outputs), trial.target(9, outputs)
    pairs = [
        (t[t != trial.void], p[t != trial.void])
        for t, p in zip(rows(target).T, rows(preds).T, strict=True)
    ]
    for kind, score in {
        m.RootMeanSquaredError: sk.root_mean_squared_error,
        m.MeanAbsoluteError: sk.mean_absolute_error,
        m.R2Score: sk.r2_score,
    }.items():
        wanted = [score(*pair) if len(pair[0]) else np.nan for pair in pairs]
        got = trial.value(kind(outputs, ignore_index=trial.void, average=None), preds, target)
        np.testing.assert_allclose(got, np.squeeze(wanted), rtol=1e-6, atol=1e-9)

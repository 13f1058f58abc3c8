"""The median absolute error: the least that a new family needs to get error bars."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from registry import fed
from sklearn.metrics import median_absolute_error

from deepml._batch.tally import FLAGS
from deepml._engine.metric import StreamingMetric
from deepml._per_sample.base import Rows, Samples, Score, Scoring, Values, no_rows
from deepml._stats.intervals import Kind, Traits
from deepml.reports import MetricReport, compare


def measure(source):
    errors = (source.preds.double() - source.target.double()).abs()
    return errors.new_zeros(FLAGS, dtype=torch.int64), errors


@dataclasses.dataclass(frozen=True, eq=False)
class Errors(Samples):
    errors: torch.Tensor


class ErrorRows(Rows):
    def __init__(self):
        self.empty = {"absolute_errors": no_rows(dtype=torch.float64)}

    def measure(self, source):
        return measure(source)

    def samples(self, rows, logits, sample_weight):
        return Errors(sample_weight, rows[0])


class Median(Score):
    def under(self, weights):
        if not isinstance(weights, torch.Tensor):
            weights = torch.from_numpy(weights.dense())
        if self.samples.sample_weight is not None:
            weights = weights * self.samples.sample_weight
        errors, order = self.samples.errors.sort()
        if not len(errors):
            return Values(weights.new_full((len(weights),), math.nan), None)
        running = weights[:, order].cumsum(1)
        return Values(errors[(running < running[:, -1:] / 2).sum(1)], None)

    def traits(self, unit_of_sample):
        return {None: Traits(Kind.STEPPED, 0, math.inf)}

    def each(self, label):
        return self.samples.errors

    def evidence(self, label):
        return self.samples.errors


class MedianAbsoluteError(StreamingMetric):
    _description = "the median absolute error"
    higher_is_better = False

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self._declare("flags", FLAGS)
        self._declare("errors", 0, dtype=torch.float64)

    def _measure(self, source):
        return measure(source)

    def _value(self, state, logits):
        return state[1].median()

    def _scoring(self, context):
        return Scoring(ErrorRows(), Median)


def test_it_gets_intervals_subsets_and_tests():
    preds, target = np.random.default_rng(0).normal(size=(2, 101))
    a, b = (
        fed(MetricReport({"it": MedianAbsoluteError()}), (each, target))
        for each in (preds, (preds + target) / 2)
    )
    value, low, high = a.interval("it")
    assert low < value == pytest.approx(median_absolute_error(target, preds))
    assert value < high
    wanted = median_absolute_error(target[:11], preds[:11])
    assert a.subset(range(11)).compute()["it"] == pytest.approx(wanted)
    assert str(compare(a, b, "it")).endswith("b is better")

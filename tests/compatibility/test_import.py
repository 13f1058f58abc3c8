"""`import deepml` is quick, and still leads to everything."""

import subprocess
import sys

import pytest
from project import ROOT

import deepml

BARE_IMPORT = """
import pickle, sys
import deepml
assert not {"numpy", "torch"} & sys.modules.keys()
assert {"Trainer", "metrics"} <= set(dir(deepml))
assert pickle.loads(b"cdeepml.metrics.averaging\\nCounts\\n.") is deepml.metrics.Counts
assert deepml.training.trainer.Trainer is deepml.Trainer
deepml.metrics.segmentation.IoU, deepml.tracking.Logger, deepml.plotting.bars
deepml.reports.compare, deepml.distributed.EvalSampler
from deepml import *
assert (Output, Trainer) == (deepml.Output, deepml.Trainer)
"""


def test_a_bare_import_loads_the_rest_on_first_use():
    subprocess.run([sys.executable, "-c", BARE_IMPORT], check=True, cwd=ROOT)


def test_an_unknown_name():
    with pytest.raises(AttributeError, match="no attribute 'Trainor'"):
        _ = deepml.Trainor

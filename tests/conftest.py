import gc
import os

import matplotlib
import matplotlib.pyplot as plt
import pytest
import torch
from hypothesis import HealthCheck, settings
from probes import replace_everywhere

from deepml._kernels import choice

matplotlib.use("Agg")

common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=8, derandomize=True, **common)
settings.register_profile("stress", max_examples=1500, **common)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "slow: trains or simulates for a minute; ask with -m slow")
    config.addinivalue_line("markers", "inductor: compiles C++ for a minute; ask with -m inductor")


def pytest_collection_finish():
    gc.freeze()  # The imports' objects stay for good, and searching them for garbage is slow.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def _isolated():
    choice._scores_so_far = 0  # Or else a test's kernel would depend on the tests before it.
    torch.default_generator.manual_seed(0)  # Seeding the GPUs too takes milliseconds.
    yield
    plt.close("all")


@pytest.fixture(params=["numba", "portable"])
def kernel(request, monkeypatch):
    monkeypatch.setitem(os.environ, "DEEPML_KERNEL", request.param)
    return request.param


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """Takes the branches for other devices, on CPU tensors whose values can be checked."""
    monkeypatch.setitem(os.environ, "DEEPML_KERNEL", "portable")
    replace_everywhere(monkeypatch, "on_host", lambda tensor: False)


@pytest.fixture
def without_float64(monkeypatch):
    """As on MPS."""
    replace_everywhere(monkeypatch, "wide_float", lambda device: torch.float32)

"""`deepml check`, with its large timed batches left out."""

import sys

import pytest
import torch

from deepml.__main__ import main
from deepml._check import cases, checks
from deepml._engine import faults
from deepml._kernels import decode
from deepml._kernels.counts import numpy_small

with_fsdp2_on_a_cpu = pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 lacks it")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.fixture
def check(monkeypatch, capsys):
    def run(**only):
        for table, name in ({"TIMES": "Accuracy, 256x1000"} | only).items():
            monkeypatch.setattr(cases, table, {name: getattr(cases, table)[name]})
        return main(["check", "--device", "cpu"]), capsys.readouterr().out

    return run


def test_the_cpu_passes(check):
    status, page = check()
    assert status == 0, page
    assert "| Binary | ok | ok |" in page
    times = page.partition("| Accuracy, 256x1000 | ")[2].partition(" |\n")[0].split(" | ")
    assert [float(time) > 0 for time in times] == [True] * 4


def test_a_wrong_kernel_fails(check, monkeypatch):
    right = decode.argmax
    monkeypatch.setattr(decode, "argmax", lambda scores: right(-scores))
    status, page = check(COUNTS="21 classes", VALUES="IoU, per image")
    assert status == 1
    assert "| 21 classes | ok | MISMATCH |" in page
    assert "| IoU, per image | ok | MISMATCH | ok |" in page
    assert "- 21 classes (portable): " in page


def test_a_wait_fails(check, monkeypatch):
    monkeypatch.setattr(faults, "on_host", lambda tensor: True)
    status, page = check(COUNTS="Binary", VALUES="Accuracy")
    assert status == 1
    assert "| Accuracy | ok | ok | FAILED |" in page


@pytest.mark.parametrize("device", ["gpu", "meta", f"cuda:{torch.cuda.device_count()}"])
def test_a_device_that_is_not_there_is_named(device, capsys):
    assert main(["check", "--device", device]) == 1
    assert f"cannot compute on the device {device!r}" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:FSDP2")
@pytest.mark.parametrize(
    "situation",
    [
        checks.deterministic_mode,
        lambda device: checks.many_scores(device, 100),
        pytest.param(checks.host_states_in_a_group, marks=on_linux),
        pytest.param(checks.fsdp2, marks=[on_linux, with_fsdp2_on_a_cpu]),
        pytest.param(checks.reduce_overhead, marks=pytest.mark.inductor),
    ],
)
def test_the_situations_that_a_cpu_can_play_tell_right_from_wrong(situation, monkeypatch):
    monkeypatch.setenv("DEEPML_KERNEL", "portable")
    situation(torch.device("cpu"))
    right = decode.argmax
    monkeypatch.setattr(decode, "argmax", lambda scores: right(-scores))
    monkeypatch.setattr(numpy_small, "count", lambda batch, out: False)
    with pytest.raises(AssertionError):
        situation(torch.device("cpu"))

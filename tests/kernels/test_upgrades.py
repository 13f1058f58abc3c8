"""The compiled loops under an upgrade, and under numba's own switch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest
import torch

import deepml
from deepml import metrics as m
from deepml._kernels import choice

LOOP = """
from deepml._kernels import jit
from deepml._kernels.marks import ANSWER

@jit.loop
def answer():
    return ANSWER
"""


def test_a_change_in_another_file_compiles_a_loop_again(tmp_path):
    """The package is cut down to `jit`, so that no process has to import torch."""
    kernels = tmp_path / "deepml/_kernels"
    kernels.mkdir(parents=True)
    (kernels.parent / "__init__.py").touch()
    shutil.copy(Path(deepml.__file__).parent / "_kernels/jit.py", kernels)
    (kernels / "loop.py").write_text(LOOP)
    script = (
        "from deepml._kernels.loop import answer; print(answer(), len(answer.stats.cache_hits))"
    )
    environment, printed = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONPATH": ""}, []
    for answer in (1, 1, 2):
        (kernels / "marks.py").write_text(f"ANSWER = {answer}")
        command = sys.executable, "-c", script
        printed.append(subprocess.check_output(command, cwd=tmp_path, env=environment).split())
    assert printed == [[b"1", b"0"], [b"1", b"1"], [b"2", b"0"]]


@pytest.mark.parametrize("forced", ["", "numba"])
def test_without_numbas_compiler(forced, monkeypatch):
    monkeypatch.setenv("DEEPML_KERNEL", forced)
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    monkeypatch.setattr(choice, "cached_choice", choice.choose)
    masks = torch.ones(1, 300, 300, dtype=torch.int64)
    assert (m.active_kernel(), m.IoU(2)(masks, masks)) == ("portable", 1)
    with pytest.raises(RuntimeError, match="Unset NUMBA_DISABLE_JIT"):
        m.HausdorffDistance().update(masks, masks)

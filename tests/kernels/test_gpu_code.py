"""Compiles the fused kernels for real GPUs, as their launchers would, and reads the machine code.

It needs no GPU: a stand-in takes the place of Triton's driver. `nox -s triton` runs it.
"""

import os
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

from deepml import metrics as m
from deepml._engine.source import source_of
from deepml._kernels import counts, likelihood

triton = pytest.importorskip("triton")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from triton.backends.compiler import GPUTarget  # noqa: E402

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
I64, U8 = torch.int64, torch.uint8


def blank(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


CITY, MASKS = blank(F32, 4, 19, 1024, 2048), blank(I64, 4, 1024, 2048)
TOKENS = blank(BF16, 4, 1024, 128_256).transpose(1, 2), blank(I64, 4, 1024)
VOID = {"ignore_index": [255, -100]}

# The metric, its batch, and whether the scores have to be read 16 bytes at a time.
WORK = {
    "planes": (m.IoU(19, **VOID), CITY, MASKS, True),
    "channels-last": (m.IoU(19), last(CITY.half()), MASKS.byte(), False),
    "150 classes": (
        m.IoU(150, per_image=True),
        blank(BF16, 8, 150, 512, 512),
        blank(U8, 8, 512, 512),
        True,
    ),
    "margins": (m.F1Score(1000), blank(F32, 256, 1000), blank(I64, 256), False),
    "one sample": (m.Accuracy(), blank(F32, 1, 10), blank(torch.int32, 1), False),
    "tokens": (m.Accuracy(**VOID), *TOKENS, True),
    "top-5": (m.TopKAccuracy(), *TOKENS, True),
    "labels": (m.Accuracy(**VOID), MASKS, MASKS.to(torch.uint16), True),
    "over 2^31": (m.IoU(), blank(F16, 2**32 + 16), blank(torch.bool, 2**32 + 16), True),
    "float masks": (m.IoU(**VOID), CITY[:, 0], MASKS.float(), True),
    "multilabel": (
        m.F1Score(3, False, threshold=[0.1, 0.2, 0.3]),
        blank(F32, 99, 3),
        blank(I64, 99, 3),
        False,
    ),
    "binary labels": (m.IoU(), MASKS.byte(), MASKS.byte(), False),
    "upsampled": (m.IoU(19), m.Upsampled(blank(BF16, 4, 19, 256, 512)), MASKS, False),
    "upsampled volume": (
        m.IoU(),
        m.Upsampled(blank(F32, 2, 1, 8, 8, 8), True),
        blank(U8, 2, 32, 32, 32),
        False,
    ),
    "perplexity": (m.Perplexity(128_256, **VOID), *TOKENS, True),
    "loss of planes": (m.LogLoss(19), CITY, MASKS, True),
    "binary loss": (m.LogLoss(), blank(BF16, 64), blank(F32, 64), False),
    "calibration": (m.CalibrationError(1000), blank(F16, 256, 1000), blank(I64, 256), False),
    "calibration of labels": (
        m.CalibrationError(3, False, from_logits=True),
        blank(F32, 99, 3),
        blank(I64, 99, 3),
        False,
    ),
}


@pytest.fixture
def compiled(monkeypatch):
    """Returns the kernels for a metric's batch. Each is 'launched', to check its arguments."""
    kernels = []

    def runner(kernel, grid):
        def run(*arguments):
            assert len(arguments) == len(kernel.src.signature)

        assert 0 < grid[0] < 2**31
        assert 0 < grid[1] < 2**16
        kernels.append(kernel)
        return run

    def compile_for(capability, metric, preds, target):
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=driver))
        source = source_of(preds, target)
        batch = source._to_count(source._plan(metric._settings))
        if metric._settings.needs_chances:
            launcher = likelihood._launcher(batch, getattr(metric, "_bins", 0), False)
        else:
            launcher = counts._launcher(batch)
        kernels.clear()
        variant = launcher.compile(batch)
        launcher.trial(batch)
        return variant, list(kernels)

    monkeypatch.setattr(triton.compiler.CompiledKernel, "__getitem__", runner)
    return compile_for


def spilled_bytes(kernel, folder):
    (folder / "kernel").write_bytes(kernel.asm["cubin"])
    tool = triton.knobs.nvidia.cuobjdump.path
    usage = subprocess.check_output([tool, "-res-usage", folder / "kernel"], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", WORK)
def test_compiles_with_wide_loads_and_no_spills(name, capability, compiled, tmp_path):
    *work, is_wide = WORK[name]
    _, (first, *others) = compiled(capability, *work)
    assert f".target sm_{capability}" in first.asm["ptx"]
    assert not is_wide or re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", first.asm["ptx"])
    assert not any(spilled_bytes(kernel, tmp_path) for kernel in (first, *others))


def test_images_of_many_sizes_compile_few_variants(compiled):
    sizes = [(2 + n % 3, 300 + 7 * n, 500 - 3 * n) for n in range(60)]
    batches = [(blank(F32, n, 3, *size), blank(I64, n, *size)) for n, *size in sizes]
    assert len({compiled(90, m.IoU(3), *batch)[0] for batch in batches}) <= 2

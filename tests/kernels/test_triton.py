"""Without a GPU: `nox -s triton` runs this file as it is, and again under TRITON_INTERPRET=1."""

import os

import pytest
import torch
from batches import batches, counted_by_hand
from hypothesis import given, settings
from registry import CASES, assert_right, data

from deepml.metrics import ConfusionMatrix, active_kernel

triton = pytest.importorskip("triton")

from deepml._kernels.counts import triton as cuda  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
interpreted = pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")


@interpreted
@settings(max_examples=150)
@given(batches(floats=cuda._SCORES, integers=cuda._TARGETS))
def test_counts_as_a_plain_loop_does(batch):
    assert cuda.count(batch).equal(counted_by_hand(batch))


@interpreted
@pytest.mark.parametrize(
    "name", ["iou", "iou_per_image", "binary_iou", "multilabel_f1", "accuracy"]
)
def test_metrics_use_it_without_the_portable_kernel(name, monkeypatch):
    monkeypatch.setenv("DEEPML_KERNEL", "triton")
    monkeypatch.delattr(cuda.portable, "count")
    assert active_kernel() == "triton"
    assert_right(name, CASES[name].make()(*data(name)), *data(name))


@interpreted
def test_noise_takes_few_rounds(monkeypatch):
    monkeypatch.setenv("DEEPML_KERNEL", "triton")
    preds, target = torch.randn(1, 40, cuda._BLOCK), torch.randint(40, (1, cuda._BLOCK))
    sums, add = [], cuda._add
    monkeypatch.setattr(cuda, "_add", lambda *args: sums.append(add(*args)))
    wanted = torch.bincount((40 * target + preds.argmax(1)).flatten(), minlength=1600)
    assert ConfusionMatrix(40)(preds, target).flatten().equal(wanted)
    assert 0 < len(sums) < 20 < wanted.count_nonzero()


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize("layout", ["matrix", "totals", "binary"])
@pytest.mark.parametrize(("scores", "labels"), [("fp32", "i64"), ("bf16", "u8"), ("fp16", "i32")])
def test_compiles_for_a_gpu(layout, scores, labels):
    from triton.backends.compiler import GPUTarget

    constants = {"CHANNELS": 21, "LAYOUT": layout, "IGNORED": 1, "BLOCK": cuda._BLOCK}
    pointers = {"preds": scores, "target": labels, "cuts": "fp32", "ignore": "i64", "tally": "i64"}
    signature = dict.fromkeys(cuda.count_block.arg_names, "i32")
    signature |= {name: f"*{kind}" for name, kind in pointers.items()}
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(cuda.count_block, signature, constants)
    built = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert built.asm["cubin"]
    assert "atom.global" in built.asm["ptx"] or "red.global" in built.asm["ptx"]

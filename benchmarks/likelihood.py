"""Perplexity over a large vocabulary, and what sample weights cost."""

import torch
import torchmetrics as stock

from benchmarks import inputs
from benchmarks.inputs import VOID
from benchmarks.memory import in_new_process, peak_during
from benchmarks.timing import check_equal, medians, ms, print_table
from deepml import metrics

VOCABULARY = 50_257


def tokens(dtype):
    torch.manual_seed(0)
    logits = torch.randn(4, 512, VOCABULARY, dtype=dtype).mul_(3)
    target = torch.randint(VOCABULARY, (4, 512))
    target[0, 400:] = -100
    return logits, target


def memory_of_a_set(dtype):
    logits, target = tokens(dtype)
    together = metrics.MetricSet(
        {
            "perplexity": metrics.Perplexity(VOCABULARY, ignore_index=-100),
            "accuracy": metrics.Accuracy(ignore_index=-100),
        }
    )
    together.update(logits[:1, :32].transpose(1, 2), target[:1, :32])  # Loads the compiled loop.
    return peak_during(lambda: together.update(logits.transpose(1, 2), target))


def perplexity(dtype):
    logits, target = tokens(dtype)
    ours = metrics.Perplexity(VOCABULARY, ignore_index=-100)
    theirs = stock.text.Perplexity(ignore_index=-100)
    contenders = {
        "ours": lambda: ours.update(logits.transpose(1, 2), target),
        "theirs": lambda: theirs.update(logits, target),
    }
    taken = medians(contenders, 7)
    # In bfloat16, torchmetrics rounds each batch's summed loss to 8 bits.
    losses = {"ours": ours.compute().log(), "theirs": theirs.compute().log()}
    check_equal(losses, 1e-4 if dtype == torch.float32 else 0.1)
    share = in_new_process(memory_of_a_set, dtype) / (logits.nbytes / 1e6)
    ratio = taken["theirs"] / taken["ours"]
    return [ms(taken["ours"]), ms(taken["theirs"]), f"{ratio:.1f}", f"{share:.1%}"]


def weighted_iou(samples, classes):
    batch, weights = inputs.segmentation(samples, classes, 512), torch.rand(samples)
    plain, weighted = (
        metrics.IoU(classes, ignore_index=VOID, sample_weights=flag) for flag in (False, True)
    )
    contenders = {
        "plain": lambda: plain.update(*batch),
        "weighted": lambda: weighted.update(*batch, sample_weight=weights),
    }
    taken = medians(contenders, 41)
    return [ms(taken["plain"]), ms(taken["weighted"]), f"{taken['weighted'] / taken['plain']:.2f}"]


def run():
    rows = [[name, *perplexity(getattr(torch, name))] for name in ("float32", "bfloat16")]
    header = ["Logits", "deepml, ms", "torchmetrics, ms", "Speed-up", "Extra memory with Accuracy"]
    print_table("Perplexity of 4x512 tokens by 50,257", header, rows)
    rows = [[f"{n}x{c}x512x512", *weighted_iou(n, c)] for n, c in ((8, 21), (2, 150), (16, 1))]
    print_table("IoU with sample weights", ["Work", "Plain, ms", "Weighted, ms", "Ratio"], rows)

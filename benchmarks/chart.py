"""The chart in docs/performance.md."""

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.counting import PEERS


def draw(results, path):
    masks = {work: taken for work, taken in results.items() if "IoU" in work}
    fused = next(name for name in ("numba", "triton") if name in next(iter(masks.values())))
    series = {
        "fastest peer": ("#999999", [min(t[p] for p in PEERS if p in t) for t in masks.values()]),
        "deepml, portable": ("#8fb8de", [taken["portable"] for taken in masks.values()]),
        f"deepml, {fused}": ("#2a6fb0", [taken[fused] for taken in masks.values()]),
        "one read of the inputs": ("#d9731a", [taken["read"] for taken in masks.values()]),
    }
    figure, ax = plt.subplots(figsize=(8, 5), layout="constrained")
    for place, (label, (colour, times)) in enumerate(series.items()):
        rows = np.arange(len(masks)) + place * 0.2 - 0.3
        bars = ax.barh(rows, np.array(times) * 1000, 0.19, color=colour, label=label)
        ax.bar_label(bars, fmt="%.3g", padding=3, fontsize=8)
    ax.set_yticks(range(len(masks)), masks)
    ax.set_xlabel("milliseconds an update")
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)

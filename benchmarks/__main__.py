import argparse
import platform

import torch

from benchmarks import (
    chart,
    converting,
    costs,
    counting,
    folders,
    likelihood,
    objects,
    operations,
    reports,
    selection,
    sheets,
    small_batches,
    surfaces,
    training,
    upsampled,
)

ON_THE_CPU = {
    "small": small_batches,
    "upsampled": upsampled,
    "operations": operations,
    "converting": converting,
    "costs": costs,
    "selection": selection,
    "likelihood": likelihood,
    "objects": objects,
    "training": training,
    "reports": reports,
    "folders": folders,
    "sheets": sheets,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print the tables of docs/performance.md.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--only", choices=["counting", *ON_THE_CPU, "surfaces"], help="run one part"
    )
    parser.add_argument("--chart", metavar="PNG", help="also draw the counting table")
    parser.add_argument(
        "--scans", nargs=2, metavar="NIFTI", help="a prediction and its truth, for surfaces"
    )
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")

    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else cpu
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    if options.only in (None, "counting"):
        results = counting.run(options.device)
        if options.chart:
            chart.draw(results, options.chart)
    for name, part in ON_THE_CPU.items():
        if options.only == name or (options.only is None and options.device == "cpu"):
            part.run()
    if options.only == "surfaces" or (options.only is None and options.device == "cpu"):
        surfaces.run(options.scans)

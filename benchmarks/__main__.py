import argparse
import importlib
import platform

import torch

ON_THE_CPU = [
    *("counting", "small_batches", "upsampled", "converting", "costs", "selection", "likelihood"),
    *("objects", "training", "reports", "folders", "sheets", "surfaces"),
]


def part(name):
    """Imported on demand, so that a part needs only its own peers."""
    return importlib.import_module(f"benchmarks.{name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print the tables of docs/performance.md.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", choices=ON_THE_CPU, help="run one part of the CPU's")
    parser.add_argument("--chart", metavar="PNG", help="also draw the counting table")
    parser.add_argument(
        "--scans", nargs=2, metavar="NIFTI", help="a prediction and its truth, for surfaces"
    )
    parser.add_argument(
        "--sweep", metavar="TEXT", help="time the GPU's rows that hold this text with other tiles"
    )
    options = parser.parse_args()
    has_gpu = options.device == "cuda" and torch.cuda.is_available()
    if options.device == "cuda" and not (has_gpu or part("gpu").IS_TRIAL):
        parser.error("there is no CUDA device")

    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    hardware = torch.cuda.get_device_name() if has_gpu else cpu
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    if options.device == "cuda":
        part("gpu").run(options.sweep)
    for name in ON_THE_CPU if options.device == "cpu" else ():
        if options.only in (None, name):
            results = part(name).run(*[options.scans] * (name == "surfaces"))
            if name == "counting" and options.chart:
                part("chart").draw(results, options.chart)

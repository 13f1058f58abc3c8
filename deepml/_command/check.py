"""`deepml check`: a device's results against the CPU's."""

from typing import Any


def add(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="test and time the metrics on a device",
        description="Compare a device's counts and values with the CPU's, check that the host "
        "never waits for it, try CUDA graphs and the like, and time it. "
        "Exits with 1 if a check fails.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument("--device", help="such as cuda:1, mps or cpu (default: a GPU, if any)")


def _run(device: str | None) -> int:
    from deepml._check import DeviceCheck

    check = DeviceCheck(device)
    for line in check.lines():
        print(line, flush=True)
    return 1 if check.failures else 0

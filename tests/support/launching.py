"""Starts real torchrun jobs on 127.0.0.1."""

import os
import socket
import subprocess
import sys

import torchrun_job
from project import ROOT


def torchrun(folder, nodes, *parts, script=torchrun_job.__file__):
    """`nodes` has each node's number of processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={port}", f"--nnodes={len(nodes)}"]
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
    }
    with (folder / "output").open("w") as log:
        jobs = [
            subprocess.Popen(
                [
                    *launcher,
                    f"--node-rank={node}",
                    f"--nproc-per-node={each}",
                    script,
                    folder,
                    *parts,
                ],
                env=environment,
                stdout=log,
                stderr=log,
            )
            for node, each in enumerate(nodes)
        ]
        try:
            codes = [job.wait(240) for job in jobs]
        finally:
            for job in jobs:
                job.terminate()
    return codes, (folder / "output").read_text()

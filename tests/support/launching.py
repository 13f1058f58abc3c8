"""Starts processes, and real torchrun jobs on 127.0.0.1."""

import multiprocessing
import os
import socket
import sys

import torch
import torchrun_job
from project import ROOT

# The imports take longer than most jobs, so an idle process makes them once, and is then forked.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "deepml.reports",
        "deepml.training.trainer",
        "sklearn.metrics",
        "torch._dynamo",
        "torch.distributed.run",
    ]
)


def _node(log, environment, arguments):
    from torch.distributed.run import main

    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(environment)
    torch.set_num_threads(1)
    main(list(map(str, arguments)))


def torchrun(folder, nodes, *parts, script=torchrun_job.__file__, forked=True):
    """`nodes` has each node's number of processes. Those that are not forked start a new Python."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--nnodes={len(nodes)}"]
    if forked:
        options += ["--run-path", "--start-method=fork"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/support")]),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
    }
    jobs = []
    try:
        for node, each in enumerate(nodes):
            own = [*options, f"--node-rank={node}", f"--nproc-per-node={each}", script, folder]
            jobs.append(
                FORKS.Process(None, _node, args=(folder / "output", environment, [*own, *parts]))
            )
            jobs[-1].start()
        for job in jobs:
            job.join(240)
        return [job.exitcode for job in jobs], (folder / "output").read_text()
    finally:
        for job in jobs:
            job.terminate()

"""Runs a test module as two processes, which meet at a file."""

import os
import subprocess
import sys
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist


def exit_codes_of_two_ranks(module, folder):
    command = [sys.executable, "-m", module, str(folder / "meeting")]
    root = Path(__file__).parents[2]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    processes = [subprocess.Popen([*command, rank], cwd=root, env=os.environ | loopback) for rank in "01"]
    return [process.wait() for process in processes]


@contextmanager
def as_a_rank():
    """Joins the other process. If the body passes in both, this one exits with 0."""
    store, rank = dist.FileStore(sys.argv[1], 2), int(sys.argv[2])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5))
    yield
    dist.barrier()
    # A thread of gloo's that drops a tensor while Python is shutting down would abort the process.
    os._exit(0)

"""Runs a test module as two processes, which meet at a file."""

import os
import subprocess
import sys
from pathlib import Path


def exit_codes_of_two_ranks(module, folder):
    command = [sys.executable, "-m", module, str(folder / "meeting")]
    root = Path(__file__).parents[2]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    processes = [subprocess.Popen([*command, rank], cwd=root, env=os.environ | loopback) for rank in "01"]
    return [process.wait() for process in processes]

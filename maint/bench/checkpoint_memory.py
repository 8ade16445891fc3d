"""Measures the peak memory of `tl-blockscaled quantize` on one file that holds many copies of a model.

python -m maint.bench.checkpoint_memory [--copies 10] [OPTION OF THE COMMAND ...]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tl_blockscaled as bs
from maint.capture_layers import MODEL

CONSTANT_BYTES = 150_000_000
"""Allowed beyond three times the largest tensor, and beyond what starting the command takes."""

# A child's ru_maxrss starts at its parent's.
_CHILD = """
import sys
from tl_blockscaled.cli import main
if sys.argv[1:] and main(sys.argv[1:]):
    sys.exit(1)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def peak_bytes(*arguments: object) -> int:
    command = [sys.executable, "-c", _CHILD, *map(str, arguments)]
    return 1024 * int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--copies", type=int, default=10)
    parser.add_argument("--output", default="out", help="a name: a folder's, or a .safetensors file's")
    arguments, options = parser.parse_known_args()
    tensors = bs.load(MODEL)
    largest = max(tensor.nbytes for tensor in tensors.values())
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.safetensors")
        bs.save({f"{n}.{name}": t for n in range(arguments.copies) for name, t in tensors.items()}, source)
        idle, start = peak_bytes(), time.perf_counter()
        peak = peak_bytes("quantize", source, Path(folder, Path(arguments.output).name), *options)
        print(
            f"{source.stat().st_size / 1e6:.0f} MB in {time.perf_counter() - start:.0f} s; largest tensor "
            f"{largest / 1e6:.0f} MB; peak {peak / 1e6:.0f} MB, of which starting takes {idle / 1e6:.0f} MB"
        )
    if peak > idle + 3 * largest + CONSTANT_BYTES:
        sys.exit("that is more than the documented bound")


if __name__ == "__main__":
    main()

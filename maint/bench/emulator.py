"""Times the CPU emulator on the SM120 GEMM: the first call with its build, and the calls after it.

maint/run python -m maint.bench.emulator [M N K]
"""

import argparse
import os
import statistics
import tempfile
import time

import torch

from tl_blockscaled import emulate
from tl_blockscaled.testing import assert_matches, distinct_operands

RUNS = 5


def seconds_of_calls(m: int, n: int, k: int, calls: int) -> list[float]:
    from tl_blockscaled.kernels.epilogue import Epilogue
    from tl_blockscaled.kernels.sm120 import GemmConfig, gemm

    a, w, expected = distinct_operands(m, n, k)
    kernel, seconds = emulate.build(gemm(GemmConfig(n, k, epilogue=Epilogue("float32"))), "sm_120a"), []
    for seed in range(calls):
        out, start = torch.zeros(m, n), time.perf_counter()
        kernel.run(a.codes, a.scales, w.codes, w.scales, None, None, None, out, seed=seed)
        seconds.append(time.perf_counter() - start)
        assert_matches(out, expected, operands=(a, w))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("m", 512), ("n", 512), ("k", 1024)):
        parser.add_argument(name, type=int, nargs="?", default=default)
    shape = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TILELANG_CACHE_DIR"] = empty
        (first_ever,) = seconds_of_calls(1, shape.n + 1, shape.k, 1)
        first, *later = seconds_of_calls(shape.m, shape.n, shape.k, 1 + RUNS)
    built = statistics.median(later)
    print(
        f"On an empty cache the first kernel builds in {first_ever:.1f} s, the next in {first - built:.1f} s."
    )
    print(f"Once built, {shape.m}x{shape.n}x{shape.k} takes {built:.2f} s (median of {RUNS}), and is exact.")


if __name__ == "__main__":
    main()

"""Deals the checks to worker processes, which build their kernels side by side."""

import argparse
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from .. import stress
from .checks import JOBS, Stress


def run_jobs(settings: Stress, names: Sequence[str], workers: int) -> int:
    """Prints a verdict on each job as it ends, and gives the count of those that failed."""
    own, start = threading.local(), time.monotonic()
    context = multiprocessing.get_context("spawn")

    def fails(name: str) -> bool:
        if not hasattr(own, "worker"):
            own.worker = ProcessPoolExecutor(1, context, torch.set_num_threads, (1,))
        began = time.monotonic()
        try:
            verdict = "ok" if own.worker.submit(settings.passes, name).result() else "FAILED"
        except BrokenProcessPool:
            verdict = "FAILED, as its process crashed or ran out of time"
        now = time.monotonic()
        print(f"[{now - start:4.0f} s] {name}: {verdict} ({now - began:.0f} s)", flush=True)
        if verdict != "ok":
            # After a fault on the GPU, every later call of that process would fail too.
            own.worker.shutdown(wait=False)
            del own.worker
        return verdict != "ok"

    with ThreadPoolExecutor(workers) as threads:
        return sum(threads.map(fails, names))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="maint.stress", description=stress.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cases", type=int, default=2000, help="random cases of all families (2000)")
    parser.add_argument("--repeats", type=int, default=200, help="of each family at each size (200)")
    parser.add_argument("--seed", type=int, default=0, help="of the first case (0)")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="a part of a family's name")
    parser.add_argument(
        "--workers", type=int, default=len(os.sched_getaffinity(0)), help="(one for each core)"
    )
    parser.add_argument("--seconds", type=int, help="the limit for each family (300, or 3600 in a rehearsal)")
    parser.add_argument(
        "--emulate", metavar="ARCH", help="rehearse on the CPU, at small sizes and with no streams"
    )
    args = parser.parse_args(argv)
    if not args.emulate and not torch.cuda.is_available():
        parser.error("there is no GPU; rehearse with --emulate sm_90a --cases 24 --repeats 2")
    if not (names := [name for name in JOBS if any(text in name for text in args.only)]):
        parser.error(f"--only matches none of these: {'; '.join(JOBS)}")
    where = f"a rehearsal of {args.emulate} on the CPU" if args.emulate else torch.cuda.get_device_name()
    start, limit = time.monotonic(), args.seconds or (3600 if args.emulate else 300)
    failed = run_jobs(Stress(args.cases, args.repeats, args.seed, args.emulate, limit), names, args.workers)
    print(f"{where}: {failed} of {len(names)} families failed, in {time.monotonic() - start:.0f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Times `linear` beside cuBLAS and the peers that are installed, and checks the results that it timed."""

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import tl_blockscaled as bs
from tl_blockscaled.cli._cases import SHAPES, TOKENS, Case, parse_shape, relative_error, values
from tl_blockscaled.ops.operands import activation_kind
from tl_blockscaled.ops.prepare import lay_out
from tl_blockscaled.ops.timing import Burst, burst_length, race

from .contenders import CONTENDERS, OURS, fill_caches, installed
from .host import host_microseconds
from .report import Row, markdown_row, summary


def time_gemms(case: Case, n: int, k: int, ms: Sequence[int], names: Sequence[str]) -> Iterator[Row]:
    w, binds = case.random_weights(n, k), {}
    for name in names:
        with reported(name):
            if bind := CONTENDERS[name](case, w, ms):
                binds[name] = bind
    for m in ms:
        a, bursts = case.random_activations(m, k), {}
        for name, bind in binds.items():
            with reported(name):
                bursts[name] = Burst(bind(a), burst_length(m, w.codes.nbytes))
        times, operands = race(bursts), (values(a), values(w))
        errors = {name: relative_error(burst.last, *operands) for name, burst in bursts.items()}
        for name in [name for name, error in errors.items() if not error < case.max_error]:
            with reported(name):
                del times[name]
                raise ArithmeticError(f"its error on {case}, {m}x{n}x{k} is {errors[name]:.1e}")
        yield Row(case=str(case), n=n, k=k, m=m, microseconds=times, error=errors)


def time_host(case: Case, n: int, k: int) -> float:
    w = lay_out(case.random_weights(n, k), activation_kind(case.activations), case.round_weights)
    a = case.random_activations(1, k)
    return host_microseconds(lambda _: bs.linear(a, w, fast_accumulation=case.fast_accumulation))


@contextlib.contextmanager
def reported(name: str) -> Iterator[None]:
    """A peer that fails is named and left out, and the rest are still timed."""
    try:
        yield
    except Exception as error:
        if name in OURS:
            raise
        print(f"{name} failed: {type(error).__name__}: {str(error)[-300:]}", file=sys.stderr)


def versions(names: Sequence[str]) -> dict[str, str]:
    found = {"torch": torch.__version__, "CUDA": str(torch.version.cuda)}
    distributions = importlib.metadata.packages_distributions()
    for module in ("tilelang", *names):
        for distribution in distributions.get(module, [])[:1]:
            found[module] = importlib.metadata.version(distribution)
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.bench", description=__doc__)
    parser.add_argument(
        "--cases", nargs="+", type=Case.parse, default=[Case("nvfp4", "bf16")], metavar="WEIGHTS:ACTIVATIONS"
    )
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=SHAPES, metavar="NxK")
    parser.add_argument("--m", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=installed())
    parser.add_argument("--json", type=Path, help="also write every figure there")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a CUDA GPU, and a build of PyTorch that sees it")
    names, card, found = args.contenders, torch.cuda.get_device_name(), versions(args.contenders)

    # An autotuner would take the others' kernels for noise of its own, so GemLite warms up alone.
    compiled = [name for name in names if name not in ("cublas", "scaled_mm", "gemlite")]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for name, case, (n, k) in itertools.product(compiled, args.cases, args.shapes):
            pool.submit(fill_caches, name, case, n, k, args.m)

    print(", ".join([card, *(f"{name} {version}" for name, version in found.items())]))
    rows, host = [], {}
    for case in args.cases:
        host[str(case)] = time_host(case, *args.shapes[0])
        print(f"\n{case}, in microseconds. An eager call takes the host {host[str(case)]:.1f}.\n")
        print(markdown_row(["N x K", "M", *names]), markdown_row(["---:"] * (2 + len(names))), sep="\n")
        for n, k in args.shapes:
            for row in time_gemms(case, n, k, args.m, names):
                cells = (
                    f"{row['microseconds'][name]:.1f}" if name in row["microseconds"] else ""
                    for name in names
                )
                print(markdown_row([f"{n}x{k}", str(row["m"]), *cells]), flush=True)
                rows.append(row)
        print("", *summary([row for row in rows if row["case"] == str(case)]), sep="\n")
        if args.json:
            args.json.write_text(json.dumps({"card": card, "versions": found, "host": host, "gemms": rows}))


if __name__ == "__main__":
    main()

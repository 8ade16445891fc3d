"""Times the quantizer beside a device copy, and NVFP4 x bf16 beside cuBLAS and the peers that are installed.

python -m maint.bench [--shapes 8192x8192 ...] [--m 1 16 ...] [--contenders ours cublas ...] [--json FILE]
"""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tl_blockscaled as bs

from .contenders import CONTENDERS, fill_caches, installed, random_weights
from .timing import Burst, copies_for, host_microseconds, race

SHAPES = ((8192, 8192), (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
TOKENS = (1, 16, 64, 256, 1024, 4096)
QUANTIZED_SHAPE = (16384, 8192)

_MAX_ERROR = 5e-3
"""Rounding the output to bfloat16 gives 1.7e-3, and rounding the weights too 2.4e-3."""


def time_quantizer() -> dict[str, float]:
    x = torch.randn(QUANTIZED_SHAPE, device="cuda", dtype=torch.bfloat16)
    q, copy, few = bs.quantize(x, "nvfp4"), torch.empty_like(x), x[:16].clone()
    bursts = {
        "copy": Burst(lambda _: copy.copy_(x), 8),
        "given": Burst(lambda _: bs.quantize(x, "nvfp4", tensor_scale=q.tensor_scale).codes, 8),
        "computed": Burst(lambda _: bs.quantize(x, "nvfp4").codes, 8),
        "16 rows": Burst(lambda _: bs.quantize(few, "nvfp4", tensor_scale=q.tensor_scale).codes, 64),
    }
    times = race(bursts)
    expected = bs.quantize(x[-256:].cpu(), "nvfp4", tensor_scale=q.tensor_scale.cpu()).codes
    if not all(torch.equal(bursts[name].last[-256:].cpu(), expected) for name in ("given", "computed")):
        sys.exit("the quantizer's bytes differ from the CPU's")
    copy_rate, rate = 2 * x.nbytes / times["copy"] / 1e6, (x.nbytes + q.nbytes) / times["given"] / 1e6
    print(
        f"quantize {QUANTIZED_SHAPE} bf16, given its tensor scale: {times['given']:.1f} us, {rate:.2f} TB/s, "
        f"{rate / copy_rate:.3f} of a copy's {copy_rate:.2f}\n"
        f"  computing its tensor scale: {times['computed']:.1f} us; 16 rows, given: {times['16 rows']:.2f} us"
    )
    return times


def time_gemms(n: int, k: int, ms: Sequence[int], names: Sequence[str]) -> Iterator[dict[str, Any]]:
    w = random_weights(n, k)
    dense, multiplies = bs.dequantize(w), {}
    for name in names:
        with reported(name):
            multiplies[name] = CONTENDERS[name](w, ms)
    for m in ms:
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        calls = copies_for(w.codes.nbytes) * 4 if m <= 256 else min(copies_for(w.codes.nbytes), 7)
        bursts = {}
        for name, multiply in multiplies.items():
            with reported(f"{name} at M = {m}"):
                bursts[name] = Burst(partial(multiply, x), calls)
        times, sample = race(bursts), slice(None, None, max(1, m // 256))
        expected = x[sample].double() @ dense.double().T
        errors = {
            name: float((b.last[sample] - expected).norm() / expected.norm()) for name, b in bursts.items()
        }
        cells = (
            "-" if name not in times else f"{times[name]:.1f}" if errors[name] < _MAX_ERROR else "WRONG"
            for name in names
        )
        print(table_row([f"{n}x{k}", str(m), *cells]), flush=True)
        yield {"n": n, "k": k, "m": m, "microseconds": times, "error": errors}


def summarise(rows: Sequence[dict[str, Any]], names: Sequence[str]) -> None:
    for name in names:
        both = [row for row in rows if all(row["error"].get(each, 1) < _MAX_ERROR for each in (name, "ours"))]
        if not both:
            continue
        line = f"{name}: largest error {max(row['error'][name] for row in both):.1e}"
        ratios = [(row["m"], row["microseconds"][name] / row["microseconds"]["ours"]) for row in both]
        if name != "ours":
            mean = statistics.geometric_mean(ratio for _, ratio in ratios)
            line += f"; its time over ours {mean:.2f} in geometric mean"
            if small := [ratio for m, ratio in ratios if m <= 16]:
                line += f", {statistics.geometric_mean(small):.2f} for M up to 16"
            line += f", {min(r for _, r in ratios):.2f} at least"
        print(line)


@contextlib.contextmanager
def reported(what: str) -> Iterator[None]:
    """A peer that fails is named and left out, and the rest are still timed."""
    try:
        yield
    except Exception as error:
        print(f"{what} failed: {type(error).__name__}: {str(error)[-300:]}", file=sys.stderr)


def table_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(f"{cell:>10}" for cell in cells) + " |"


def shape(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    return n, k


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.bench", description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", type=shape, default=SHAPES, metavar="NxK")
    parser.add_argument("--m", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=installed())
    parser.add_argument("--json", type=Path, help="also write every figure there")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a CUDA GPU, and a build of PyTorch that sees it")

    # Autotuners would take the others' kernels for noise of their own, so GemLite warms up alone.
    compiled = [name for name in args.contenders if name not in ("cublas", "gemlite")]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for name in compiled:
            for n, k in args.shapes:
                pool.submit(fill_caches, name, n, k, args.m)

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    quantizer = time_quantizer()
    w, x = (
        bs.prepare(random_weights(*args.shapes[0])),
        torch.ones(1, args.shapes[0][1], device="cuda").bfloat16(),
    )
    host = host_microseconds(lambda _: bs.linear(x, w))
    print(f"an eager linear call takes the host {host:.1f} us\n")
    print(
        table_row(["N x K", "M", *args.contenders]),
        table_row(["---:"] * (2 + len(args.contenders))),
        sep="\n",
    )
    rows = [row for n, k in args.shapes for row in time_gemms(n, k, args.m, args.contenders)]
    summarise(rows, args.contenders)
    if args.json:
        figures = {"card": torch.cuda.get_device_name(), "quantizer": quantizer, "host": host, "gemms": rows}
        args.json.write_text(json.dumps(figures, indent=1))
    if any(
        not row["error"].get(name, 1) < _MAX_ERROR
        for row in rows
        for name in {"ours", "unprepared"} & {*args.contenders}
    ):
        sys.exit("one of our own results was wrong or missing")


if __name__ == "__main__":
    main()

"""Times every format's quantizer under every rule and option, and its dequantizer, beside a device copy.

python -m maint.bench.quantizers [--shape 16384x8192] [--formats mxfp4 ...] [--walks [8x4x128x16 ...]]

`--walks` also tries each format's default rule with other walks, written run x items x threads x width.
`--training` times the quantizers of a training step instead.
"""

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch

import tl_blockscaled as bs
from tl_blockscaled.backends.quantize import plan_dequantize, plan_quantize, plan_quantize_tiles
from tl_blockscaled.cli._cases import parse_shape
from tl_blockscaled.formats import FORMATS, GROUP_SIZES, Format, get_format
from tl_blockscaled.formats.rules import tensor_scale_target
from tl_blockscaled.ops.quantize import run_quantizer
from tl_blockscaled.ops.timing import ROTATED_BYTES, Burst, copies_for, race
from tl_blockscaled.runtime import typical_target
from tl_blockscaled.specs.quantize import QuantizeSpec
from tl_blockscaled.tiling.walk import Walk
from tl_blockscaled.toolchain import arch_of_device

from . import training_quantizers

LEAST_SHARE = 0.93
"""Of a copy's bytes per second, for a format's default rule."""
LEAST_OTHER_SHARE = 0.85
"""For any other rule but `search`."""
LEAST_TRANSPOSED = 0.70
MOST_SEARCH_COST = 8.0
"""NVFP4's `search` over its `nearest`."""

TRANSPOSED = "transposed"
OPTIONS: dict[str, dict[str, Any]] = {
    TRANSPOSED: {},
    "stochastic": {"rounding": "stochastic", "seed": 1},
    "16 rows": {"block_rows": 16},
}
"""Each format's default rule is also timed with these."""

_BLOCK_WALKS = ("8x2x128x16", "8x4x256x16", "32x2x128x16", "32x4x128x16", "16x4x128x8", "32x8x128x8")
_ROW_WALKS = ("256x2x256x16", "512x1x512x16", "64x8x128x16", "256x4x256x8", "128x8x128x8")
_MOST_WORKERS = 16
"""Each takes longer to import TileLang than to compile a kernel."""
_CHECKED_ROWS = 128
_NEAR_TIES = 1e-3
"""The share of bytes in which `search` may differ from the CPU."""


@dataclass(frozen=True)
class Case:
    format: Format
    rule: str | None
    """None times the dequantizer."""
    walk: Walk | None = None
    option: str | None = None
    """A key of `OPTIONS`."""

    def __str__(self) -> str:
        group = f" {self.format.group_size}" if self.format.has_variants else ""
        walk = " " + "x".join(map(str, astuple(self.walk))) if self.walk else ""
        return f"{self.format}{group} {self.rule or 'dequantize'}{walk} {self.option or ''}".rstrip()


def cases_of(format: Format, walks: Sequence[Walk] | None) -> list[Case]:
    if walks is not None and not walks:
        walks = [parse_walk(text) for text in (_ROW_WALKS if format.per_row else _BLOCK_WALKS)]
    tried = (Case(format, format.rules[0], walk) for walk in walks or () if not format.variant)
    # Whole rows have a kernel of their own for a transposed view.
    names = OPTIONS if not format.variant else [TRANSPOSED] * format.per_row
    options = (Case(format, format.rules[0], None, option) for option in names)
    return [*(Case(format, rule) for rule in format.rules), *tried, *options, Case(format, None)]


def precompile(case: Case, k: int, arch: str) -> str | None:
    """Fills the cache on disk, or says why the format cannot take the walk."""
    format, target = case.format, typical_target(arch)
    if case.rule is None:
        plan = plan_dequantize(target, format, (1, k), torch.bfloat16, format.has_tensor_scale)
    elif case.option:
        asked = {key: value for key, value in OPTIONS[case.option].items() if key != "seed"}
        spec = QuantizeSpec(format, case.rule, by_columns=not asked, **asked)
        plan = plan_quantize_tiles(target, spec, (1, k), 1)
    else:
        plan = plan_quantize(target, QuantizeSpec(format, case.rule, walk=case.walk), (1, k))
    try:
        plan.bind(torch.device("cuda"))
    except ValueError as refusal:
        if case.walk is None:
            raise
        return str(refusal)
    return None


def calls(x: torch.Tensor) -> int:
    """In a burst. Small ones need many, to hide the start of the graph."""
    return max(8, copies_for(x.nbytes))


def measure(case: Case, x: torch.Tensor, copy: Burst) -> dict[str, Any]:
    format, rule = case.format, case.rule or case.format.rules[0]
    given = x.abs().max().item() / tensor_scale_target(format, rule) if format.has_tensor_scale else None
    made: list[bs.QuantizedTensor] = []
    options = OPTIONS[case.option] if case.option else {}
    x = x.view(x.shape[::-1]).T if case.option == TRANSPOSED else x

    def quantize(_: int) -> torch.Tensor:
        if case.walk is None:
            made[:] = [bs.quantize(x, format, rule, given, **options)]
        else:
            codes, scales, used, _ = run_quantizer(QuantizeSpec(format, rule, walk=case.walk), x, given, None)
            made[:] = [bs.QuantizedTensor(codes, scales, format, x.shape, used)]
        return made[0].codes

    quantize(0)
    burst = Burst(quantize if case.rule else lambda _: bs.dequantize(made[0], x.dtype), calls(x))
    times, q = race({"ours": burst, "copy": copy}), made[0]
    rows = slice(None, None, max(1, len(x) // _CHECKED_ROWS - 1))
    # A row's random bits and shared scales depend on where it is.
    rows = slice(_CHECKED_ROWS) if options else rows
    expected = bs.quantize(x[rows].cpu(), format, rule, given, **options)
    pairs = [(q.codes, expected.codes), (q.scale_bytes(), expected.scale_bytes())]
    if case.rule is None:
        pairs.append((burst.last, bs.dequantize(expected, x.dtype)))
    wrong = max(float((ours[rows].cpu() != theirs).double().mean()) for ours, theirs in pairs)
    rate, copy_rate = (x.nbytes + q.nbytes) / times["ours"] / 1e6, 2 * x.nbytes / times["copy"] / 1e6
    right = wrong <= (_NEAR_TIES if rule == "search" else 0)
    return {"microseconds": times["ours"], "rate": rate, "share": rate / copy_rate, "right": right}


def shortfalls(results: dict[Case, dict[str, Any]], nbytes: int) -> list[str]:
    found = [f"{case} differs from the CPU" for case, result in results.items() if not result["right"]]
    # What fits in L2 says nothing of bandwidth.
    for case, result in results.items() if nbytes >= ROTATED_BYTES else ():
        least = {None: LEAST_SHARE, TRANSPOSED: LEAST_TRANSPOSED}.get(case.option, 0)
        least = least if case.rule == case.format.rules[0] else LEAST_OTHER_SHARE
        if case.walk is None and case.rule not in (None, "search") and result["share"] < least:
            found.append(f"{case} moves {result['share']:.3f} of a copy's bytes, below {least}")
    if Case(bs.NVFP4, "search") in results:
        search, plain = (results[Case(bs.NVFP4, rule)]["microseconds"] for rule in ("search", "nearest"))
        print(f"\nnvfp4 search costs {search / plain:.2f} times nearest")
        if search > MOST_SEARCH_COST * plain:
            found.append(f"nvfp4 search costs more than {MOST_SEARCH_COST} times nearest")
    return found


def parse_walk(text: str) -> Walk:
    run, items, threads, width = map(int, text.split("x"))
    return Walk(run, items, threads, width)


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.bench.quantizers", description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=parse_shape, default=(16384, 8192), metavar="ROWSxK")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--walks", nargs="*", type=parse_walk, help="with none named, a few likely ones")
    parser.add_argument("--json", type=Path, help="also write every figure there")
    parser.add_argument("--training", action="store_true", help="time the quantizers of a training step")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a CUDA GPU, and a build of PyTorch that sees it")
    if args.training:
        return training_quantizers.run(args.shape, "cuda", args.json)

    formats = [
        get_format(name, size)
        for name in args.formats
        for size in (GROUP_SIZES if FORMATS[name].has_variants else [None])
    ]
    cases = [case for format in formats for case in cases_of(format, args.walks)]
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    with ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(precompile, case, args.shape[1], arch_of_device("cuda")) for case in cases]
    refusals = {case: job.result() for case, job in zip(cases, jobs, strict=True)}

    x = torch.randn(args.shape, device="cuda", dtype=torch.bfloat16)
    out = torch.empty_like(x)
    copy, results = Burst(lambda _: out.copy_(x), calls(x)), {}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {args.shape} bf16\n")
    print(f"| {'Kernel':<36} |      us |  TB/s | Of a copy |\n|---|---:|---:|---:|")
    for case in cases:
        if refusals[case]:
            print(f"{case}: {refusals[case]}", file=sys.stderr)
            continue
        result = results[case] = measure(case, x, copy)
        share = f"{result['share']:.3f}" if result["right"] else "WRONG"
        print(
            f"| {case!s:<36} | {result['microseconds']:7.1f} | {result['rate']:5.2f} | {share:>9} |",
            flush=True,
        )
    if args.json:
        figures = {str(case): result for case, result in results.items()}
        args.json.write_text(json.dumps({"card": torch.cuda.get_device_name(), **figures}, indent=1))
    if found := shortfalls(results, x.nbytes):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()

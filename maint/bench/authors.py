"""Times the example of a pipeline beside `linear` with the same epilogue, on prepared weights.

python -m maint.bench.authors [--shape 8192x8192] [--m 64 4096] [--json FILE]
"""

import argparse
import runpy
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tl_blockscaled as bs
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import Schedule
from tl_blockscaled.ops.operands import activation_kind
from tl_blockscaled.ops.prepare import lay_out
from tl_blockscaled.ops.timing import burst_length, clones
from tl_blockscaled.testing import Place
from tl_blockscaled.tiling import Tile

from .fused import Contest, run

MOST_RATIOS = {"bf16": 1.10, "nvfp4": 1.25}

_EXAMPLE = Path(__file__).parents[2] / "examples" / "09_pipeline.py"


def gelu(x: Any) -> Any:
    return x * torch.sigmoid(1.702 * x)


def contest(kind: str, shape: tuple[int, int, int], tile: Tile, schedule: Schedule) -> Contest:
    (m, n, k), place = shape, Place.here()
    func, mma, output, pipeline = runpy.run_path(str(_EXAMPLE))["gelu_gemm"](tile, schedule, n, k)
    kernel, x = place.build(func), torch.randn(m, k, device=place.device, dtype=torch.bfloat16)
    a = x if kind == "bf16" else bs.quantize(x, kind)
    w = bs.quantize(torch.randn(n, k, device=place.device, dtype=torch.bfloat16) / k**0.5, "nvfp4")
    weights, bias = clones(lay_out(w, activation_kind(kind))), torch.randn(n).to(x)
    y, own = output.empty(place.device, rows=m), [mma.b.arguments(each) for each in weights]
    rest = *output.arguments(y, 1.0 if a is x else a, w, bias), *pipeline.arguments(place.device)

    def ours(i: int) -> Any:
        kernel(*mma.a.arguments(a), *own[i % len(own)], *rest)
        return y

    def theirs(i: int) -> Any:
        return bs.linear(a, weights[i % len(weights)], bias, epilogue=gelu, out_format="mxfp8")

    return Contest(ours, theirs, burst_length(m, w.nbytes), tolerance=2e-3)


def shortfall(name: str, result: dict[str, Any]) -> str | None:
    ratio, most = result["ours"] / result["theirs"], MOST_RATIOS[name.split()[0]]
    if not result["right"]:
        return f"{name} gives another result"
    return f"{name} takes {ratio:.2f} times linear's time, above {most}" if ratio > most else None


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.bench.authors", description=__doc__.splitlines()[0])
    parser.add_argument("--shape", default="8192x8192", help="N x K")
    parser.add_argument("--m", nargs="+", type=int, default=[64, 4096])
    parser.add_argument("--json", type=Path, help="also write every figure there")
    args = parser.parse_args()
    (n, k), place, makers = map(int, args.shape.split("x")), Place.here(), {}
    for kind in MOST_RATIOS:
        for m in args.m:
            tile = Tile.default(find_atom(place.arch, kind, "nvfp4", prepared=True), m)
            schedule = Schedule.default(tile, (m, n, k), place.sm_count)
            how = schedule.kind + f" clusters of {schedule.per_cluster}" * (schedule.per_cluster > 1)
            makers[f"{kind} x nvfp4, M = {m}, {how}"] = partial(contest, kind, (m, n, k), tile, schedule)
    run(makers, shortfall, args.json)


if __name__ == "__main__":
    main()

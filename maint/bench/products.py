"""Times the fused products beside their unfused steps, and `grouped_linear` beside its floor."""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import tl_blockscaled as bs
from tl_blockscaled.ops.prepare import lay_out
from tl_blockscaled.ops.timing import Burst, burst_length, clones, race

from .report import markdown_row

HIDDEN, INTERMEDIATE = 4096, 14336
"""Llama-3-8B's MLP."""
EXPERTS, EXPERT_N, EXPERT_K, TOP = 32, 5760, 2880, 4
ROWS = (16, 4096)
MOST_OVER_FLOOR = 1.4

_TENSOR_SCALE = 2.0**-6
_MAX_DIFFERENCE = 0.05
"""The unfused steps round to bfloat16 on the way, which moves about one 4-bit code in a hundred."""

Op = Callable[[torch.Tensor, Any], Any]


def weights(n: int, k: int, format: str = "nvfp4") -> bs.QuantizedTensor:
    return bs.quantize(torch.randn(n, k, device="cuda", dtype=torch.bfloat16) * 0.02, format)


def gated(m: int) -> dict[str, tuple[Op, bs.QuantizedTensor]]:
    def fused(x: torch.Tensor, w: Any) -> Any:
        return bs.gated_linear(x, w, out_format="nvfp4", out_tensor_scale=_TENSOR_SCALE)

    def unfused(x: torch.Tensor, w: Any) -> Any:
        return bs.silu_mul_quantize(*bs.linear(x, w).chunk(2, -1), "nvfp4", tensor_scale=_TENSOR_SCALE)

    gate, up = weights(INTERMEDIATE, HIDDEN), weights(INTERMEDIATE, HIDDEN)
    return {"fused": (fused, bs.interleave(gate, up)), "unfused": (unfused, bs.cat([gate, up]))}


def activated(m: int) -> dict[str, tuple[Op, bs.QuantizedTensor]]:
    def fused(x: torch.Tensor, w: Any) -> Any:
        return bs.linear(x, w, epilogue=F.silu, out_format="nvfp4", out_tensor_scale=_TENSOR_SCALE)

    def unfused(x: torch.Tensor, w: Any) -> Any:
        return bs.quantize(F.silu(bs.linear(x, w)), "nvfp4", tensor_scale=_TENSOR_SCALE)

    w = weights(INTERMEDIATE, HIDDEN)
    return {"fused": (fused, w), "unfused": (unfused, w)}


def with_residual(m: int) -> dict[str, tuple[Op, bs.QuantizedTensor]]:
    w, residual = weights(HIDDEN, INTERMEDIATE), torch.randn(m, HIDDEN, device="cuda").bfloat16()
    return {
        "fused": (lambda x, w: bs.linear(x, w, residual=residual), w),
        "unfused": (lambda x, w: bs.linear(x, w) + residual, w),
    }


FUSIONS = {
    "gate, up, SwiGLU, quantize": gated,
    "up, SiLU, quantize": activated,
    "down, residual": with_residual,
}


def fusion_bursts(name: str, m: int) -> dict[str, Burst]:
    torch.manual_seed(0)
    ops = FUSIONS[name](m)
    x, bursts = torch.randn(m, ops["fused"][1].shape[1], device="cuda").bfloat16(), {}
    for way, (op, w) in ops.items():
        copies = [lay_out(clone, torch.bfloat16) for clone in clones(w)]
        bursts[way] = Burst(partial(_on_a_copy, op, x, copies), burst_length(m, w.codes.nbytes))
    return bursts


def _on_a_copy(op: Op, x: torch.Tensor, copies: list[Any], index: int) -> Any:
    return op(x, copies[index % len(copies)])


def time_fusion(name: str, m: int) -> dict[str, Any]:
    bursts = fusion_bursts(name, m)
    times, results = race(bursts), [burst.last for burst in bursts.values()]
    fused, unfused = (
        each.float() if isinstance(each, torch.Tensor) else bs.dequantize(each) for each in results
    )
    if not (fused - unfused).norm() < _MAX_DIFFERENCE * unfused.norm():
        sys.exit(f"{name} differs from its unfused steps at M = {m}")
    return {"op": name, "m": m, "ours": times["fused"], "against": times["unfused"], "most": 1.0}


def routed_counts(m: int) -> torch.Tensor:
    scores = torch.randn(m // TOP, EXPERTS, generator=torch.Generator().manual_seed(0))
    return scores.topk(TOP).indices.flatten().bincount(minlength=EXPERTS)


def experts_burst(m: int) -> tuple[Burst, torch.Tensor, list[bs.QuantizedTensor]]:
    torch.manual_seed(0)
    parts = [weights(EXPERT_N, EXPERT_K, "mxfp4") for _ in range(EXPERTS)]
    x, counts = torch.randn(m, EXPERT_K, device="cuda").bfloat16(), routed_counts(m).cuda()
    copies = [bs.stack(parts) for _ in range(3)]
    return Burst(lambda index: bs.grouped_linear(x, copies[index % len(copies)], counts), 9), x, parts


def time_experts(m: int) -> dict[str, Any]:
    (burst, x, parts), counts = experts_burst(m), routed_counts(m).tolist()
    square, copy = torch.randn(2, 8192, 8192, device="cuda").bfloat16()
    limits = {"copy": Burst(lambda _: copy.copy_(square), 8), "cublas": Burst(lambda _: square @ square.T, 1)}
    times = race({"ours": burst, **limits})
    expected = torch.cat(
        [rows.float() @ bs.dequantize(w).T for rows, w in zip(x.split(counts), parts, strict=True)]
    )
    if not (burst.last - expected).norm() < 5e-3 * expected.norm():
        sys.exit(f"grouped_linear is wrong at M = {m}")
    used_bytes = sum(w.nbytes for count, w in zip(counts, parts, strict=True) if count)
    reading = times["copy"] * used_bytes / (2 * square.nbytes)
    arithmetic = times["cublas"] * m * EXPERT_N * EXPERT_K / len(square) ** 3
    floor = max(reading, arithmetic)
    return {"op": "experts", "m": m, "ours": times["ours"], "against": floor, "most": MOST_OVER_FLOOR}


def fill_caches(name: str | None, m: int) -> None:
    _ = experts_burst(m) if name is None else fusion_bursts(name, m)


def measure() -> Iterator[dict[str, Any]]:
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(fill_caches, name, m) for name in (*FUSIONS, None) for m in ROWS]:
            job.result()
    yield from (time_fusion(name, m) for name in FUSIONS for m in ROWS)
    yield from map(time_experts, ROWS)


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.bench.products", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write every figure there")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a CUDA GPU, and a build of PyTorch that sees it")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(markdown_row(["Op", "M", "us", "Unfused or floor", "Ratio"]), markdown_row(["---"] * 5), sep="\n")
    rows = []
    for row in measure():
        figures = f"{row['ours']:.1f}", f"{row['against']:.1f}", f"{row['ours'] / row['against']:.2f}"
        print(markdown_row([row["op"], str(row["m"]), *figures]), flush=True)
        rows.append(row)
    if args.json:
        args.json.write_text(json.dumps(rows))
    if short := [
        f"{row['op']} at M = {row['m']}" for row in rows if row["ours"] > row["most"] * row["against"]
    ]:
        sys.exit(f"too slow: {'; '.join(short)}")


if __name__ == "__main__":
    main()

"""Times the tutorial's GEMM beside `linear`, and each fused op beside its steps.

python -m maint.bench.fused [--only gemm quantizers chain] [--variants] [--json FILE]

`--variants` also tries other tiles for the GEMM, and other walks for RMSNorm.
"""

import argparse
import json
import multiprocessing
import runpy
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import rms_norm, silu

import tl_blockscaled as bs
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.ops.operands import activation_kind
from tl_blockscaled.ops.prepare import lay_out
from tl_blockscaled.ops.quantize import run_quantizer
from tl_blockscaled.ops.timing import Burst, copies_for, race
from tl_blockscaled.reference.fused import hadamard
from tl_blockscaled.specs.quantize import QuantizeSpec
from tl_blockscaled.testing import Place
from tl_blockscaled.tiling import Tile
from tl_blockscaled.tiling.walk import Walk

MOST_GEMM_RATIO = 1.5
LEAST_NORM_SHARE = 0.8
"""Of a copy's bytes per second, at 4096 tokens."""

MODEL, HIDDEN, TOKENS = 4096, 14336, (16, 4096)
"""Llama-3-8B's MLP."""
GEMM_SHAPE = (4096, 8192, 8192)

NARROW_CHAIN = (512, 256)
"""The inputs and hidden columns of an adapter."""

_TUTORIAL = Path(__file__).parents[2] / "examples" / "03_gemm.py"
_TENSOR_SCALE = 2.0**-7
_BF16_TILE = ("bf16", (256, 128, 128), 3)
_OTHER_TILES = (
    ("nvfp4", (128, 256, 256), 2),
    ("nvfp4", (128, 256, 128), 4),
    ("nvfp4", (256, 128, 128), 4),
    ("bf16", (128, 256, 256), 2),
    ("bf16", (256, 128, 64), 6),
)
_OTHER_WALKS = (Walk(64, 4, 128), Walk(256, 1, 256), Walk(128, 2, 256))


@dataclass(frozen=True)
class Contest:
    """Each call takes the number of a copy of its inputs."""

    ours: Callable[[int], Any]
    theirs: Callable[[int], Any]
    calls: int
    tolerance: float
    """On the relative difference of the two. Steps taken apart round to bfloat16 in between."""
    streamed: torch.Tensor | None = None
    """Copies of the one input, where the rate is to be set beside a device copy's."""


def gemm(place: Place, a_kind: str, shape: tuple[int, int, int] | None = None, stages: int = 2) -> Contest:
    example, (m, n, k) = runpy.run_path(str(_TUTORIAL)), GEMM_SHAPE
    atom = find_atom(place.arch, a_kind, "nvfp4")
    tile = Tile(atom, shape, (4, 2), stages) if shape else example["tile_for"](place.arch)
    kernel = place.build(example["gemm"](tile, m, n, k))
    x = _noise(place, m, k)
    a = x if a_kind == "bf16" else bs.quantize(x, a_kind, tensor_scale=_TENSOR_SCALE)
    weights = [bs.quantize(_noise(place, n, k), "nvfp4", tensor_scale=_TENSOR_SCALE) for _ in range(4)]
    prepared, y = [lay_out(w, activation_kind(a_kind)) for w in weights], x.new_empty(m, n)
    parts, alpha = ((x, None), _TENSOR_SCALE) if a is x else ((a.codes, a.scales), _TENSOR_SCALE**2)

    def ours(i: int) -> torch.Tensor:
        kernel(*parts, weights[i % 4].codes, weights[i % 4].scales, alpha, y)
        return y

    return Contest(ours, lambda i: bs.linear(a, prepared[i % 4]), calls=4, tolerance=2e-3)


def quantizer(place: Place, name: str, m: int, walk: Walk | None = None) -> Contest:
    k = 2 * HIDDEN if name == "silu_mul" else MODEL
    xs, weight = _noise(place, copies_for(2 * m * k), m, k), _noise(place, k)
    rotation = hadamard(torch.eye(32, device=place.device), 32).bfloat16()
    nvfp4: dict[str, Any] = {"format": "nvfp4", "tensor_scale": _TENSOR_SCALE}

    def norm(x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, (k,), weight, 1e-6)

    def per_token(x: torch.Tensor) -> bs.QuantizedTensor:
        largest = torch.linalg.vector_norm(x, float("inf"), -1, dtype=torch.float32)
        return bs.quantize(x, "nvfp4", tensor_scale=largest / bs.NVFP4.max)

    def walked(x: torch.Tensor, _: torch.Tensor) -> bs.QuantizedTensor:
        spec = QuantizeSpec(bs.NVFP4, "nearest", step="rms_norm", walk=walk)
        emulate = place.arch if place.emulated else None
        codes, scales, used, _ = run_quantizer(spec, x, _TENSOR_SCALE, emulate, None, weight, 1e-6)
        return bs.QuantizedTensor(codes, scales, bs.NVFP4, x.shape, used)

    ours, theirs = {
        "rms_norm": (
            walked if walk else lambda x, _: bs.rms_norm_quantize(x, weight, **nvfp4),
            lambda x, _: bs.quantize(norm(x), **nvfp4),
        ),
        "rms_norm per token": (
            lambda x, _: bs.rms_norm_quantize(x, weight, "nvfp4"),
            lambda x, _: per_token(norm(x)),
        ),
        "rms_norm mxfp8": (
            lambda x, _: bs.rms_norm_quantize(x, weight, "mxfp8"),
            lambda x, _: bs.quantize(norm(x), "mxfp8"),
        ),
        "residual rms_norm": (
            lambda x, r: bs.rms_norm_quantize(x, weight, residual=r, **nvfp4)[0],
            lambda x, r: bs.quantize(norm(x + r), **nvfp4),
        ),
        "silu_mul": (
            lambda x, _: bs.silu_mul_quantize(*x.chunk(2, -1), **nvfp4),
            lambda x, _: bs.quantize(silu(x[:, :HIDDEN]) * x[:, HIDDEN:], **nvfp4),
        ),
        "per_token": (lambda x, _: bs.quantize_per_token(x), lambda x, _: per_token(x)),
        "hadamard": (
            lambda x, _: bs.hadamard_quantize(x, "mxfp4"),
            lambda x, _: bs.quantize((x.view(-1, 32) @ rotation).view(m, k), "mxfp4"),
        ),
    }[name]
    half = len(xs) // 2
    calls = (lambda i, run=run: run(xs[i % len(xs)], xs[(i + half) % len(xs)]) for run in (ours, theirs))
    streamed = xs if name.startswith("rms_norm") and m == max(TOKENS) else None
    return Contest(*calls, calls=max(len(xs), 4), tolerance=0.06, streamed=streamed)


def chain(place: Place, m: int, k: int, hidden: int) -> Contest:
    a = bs.quantize(_noise(place, m, k), "nvfp4")
    layers = [
        [
            bs.quantize(_noise(place, *shape) / shape[1] ** 0.5, "nvfp4")
            for shape in ((hidden, k), (k, hidden))
        ]
        for _ in range(4)
    ]
    prepared = [[lay_out(w, bs.NVFP4) for w in pair] for pair in layers]

    def ours(i: int) -> torch.Tensor:
        return bs.chained_linear(a, *prepared[i % 4], activation=silu, hidden_scale=_TENSOR_SCALE)

    def theirs(i: int) -> torch.Tensor:
        w1, w2 = prepared[i % 4]
        return bs.linear(bs.quantize(silu(bs.linear(a, w1)), "nvfp4", tensor_scale=_TENSOR_SCALE), w2)

    return Contest(ours, theirs, calls=4, tolerance=0.06)


def contests(place: Place, only: list[str], variants: bool) -> Iterator[tuple[str, Callable[[], Contest]]]:
    if "gemm" in only:
        yield "tutorial gemm", partial(gemm, place, "nvfp4")
        for tile in (_BF16_TILE, *_OTHER_TILES * variants) * (place.arch == "sm_90a"):
            yield "gemm, {} x nvfp4, tile {}, {} stages".format(*tile), partial(gemm, place, *tile)
    if "quantizers" in only:
        names = ("rms_norm", "rms_norm per token", "rms_norm mxfp8", "residual rms_norm")
        for name in (*names, "silu_mul", "per_token", "hadamard"):
            yield from ((f"{name}, {m} tokens", partial(quantizer, place, name, m)) for m in TOKENS)
        for walk in _OTHER_WALKS * variants:
            yield f"{walk}", partial(quantizer, place, "rms_norm", max(TOKENS), walk)
    if "chain" in only:
        for k, hidden in ((MODEL, HIDDEN), NARROW_CHAIN):
            for m in TOKENS:
                yield f"chained_linear {k}-{hidden}-{k}, {m} tokens", partial(chain, place, m, k, hidden)


def precompile(make: Callable[[], Contest]) -> None:
    contest = make()
    contest.ours(0), contest.theirs(0)
    torch.cuda.synchronize()
    del contest
    torch.cuda.empty_cache()


def measure(contest: Contest) -> dict[str, Any]:
    bursts = {name: Burst(getattr(contest, name), contest.calls) for name in ("ours", "theirs")}
    if (xs := contest.streamed) is not None:
        out = torch.empty_like(xs)
        bursts["copy"] = Burst(lambda i: out[i % len(xs)].copy_(xs[i % len(xs)]), contest.calls)
    result: dict[str, Any] = race(bursts)
    result["right"] = difference(bursts["ours"].last, bursts["theirs"].last) < contest.tolerance
    if xs is not None:
        moved = xs[0].nbytes + bursts["ours"].last.nbytes
        result["share"] = moved / result["ours"] / (2 * xs[0].nbytes / result["copy"])
    return result


def difference(*results: Any) -> float:
    ours, theirs = (
        each.float() if isinstance(each, torch.Tensor) else bs.dequantize(each) for each in results
    )
    return float((ours - theirs).norm() / theirs.norm())


def shortfall(name: str, result: dict[str, Any]) -> str | None:
    ratio = result["ours"] / result["theirs"]
    if not result["right"]:
        return f"{name} gives another result"
    if name == "tutorial gemm" and ratio > MOST_GEMM_RATIO:
        return f"{name} takes {ratio:.2f} times linear's time, above {MOST_GEMM_RATIO}"
    if name.endswith("tokens") and ratio >= 1:
        return f"{name} is no faster than its steps"
    if name.endswith("tokens") and result.get("share", 1) < LEAST_NORM_SHARE:
        return f"{name} moves {result['share']:.2f} of a copy's bytes, below {LEAST_NORM_SHARE}"
    return None


def _noise(place: Place, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=place.device, dtype=torch.bfloat16)


def main() -> None:
    parts = ["gemm", "quantizers", "chain"]
    parser = argparse.ArgumentParser("python -m maint.bench.fused", description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--variants", action="store_true")
    parser.add_argument("--json", type=Path, help="also write every figure there")
    args = parser.parse_args()
    run(dict(contests(Place.here(), args.only, args.variants)), shortfall, args.json)


def run(
    makers: dict[str, Callable[[], Contest]],
    judge: Callable[[str, dict[str, Any]], str | None],
    path: Path | None,
) -> None:
    """Compiles all contests at once, prints their table, and exits with whatever `judge` finds short."""
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a CUDA GPU, and a build of PyTorch that sees it")
    results, found = {}, []
    with ProcessPoolExecutor(min(16, len(makers)), mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = {name: pool.submit(precompile, make) for name, make in makers.items()}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(f"| {'Kernel':<52} |      us | Steps, or linear | Ratio | Of a copy |\n|---|---:|---:|---:|---:|")
    for name, make in makers.items():
        if error := jobs[name].exception():
            found.append(f"{name} failed: {error!r}")
            continue
        result = results[name] = measure(make())
        ours, theirs, share = result["ours"], result["theirs"], result.get("share")
        cells = f"{name:<52} | {ours:7.1f} | {theirs:16.1f} | {ours / theirs:5.2f}"
        print(f"| {cells} | {f'{share:.2f}' if share else '':>9} |", flush=True)
        found.append(judge(name, result))
    if path:
        path.write_text(json.dumps({"card": torch.cuda.get_device_name(), **results}, indent=1))
    if any(found):
        sys.exit("\n".join(filter(None, found)))


if __name__ == "__main__":
    main()

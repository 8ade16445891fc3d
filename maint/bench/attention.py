"""Times `decode_attention` beside cuDNN's bfloat16 attention, and checks the results that it timed.

There are 32 heads of queries and 8 of keys, all of 128. Our pages hold 16 tokens and are shuffled, while
cuDNN reads dense tensors. Both rotate their caches past L2.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import geometric_mean

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tl_blockscaled as bs
from tl_blockscaled.backends.kv_cache import plan_append, plan_decode
from tl_blockscaled.formats import get_format
from tl_blockscaled.ops.timing import Burst, Call, copies_for, race
from tl_blockscaled.runtime import load_all, target_of
from tl_blockscaled.specs.kv_cache import AppendSpec, DecodeSpec

from .report import markdown_row

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16
SHAPES = ((1, 32768), (16, 8192), (64, 4096))
SHORT = (1, 512)
LEAST_SPEEDUPS = {"nvfp4": 2.2, "mxfp8": 1.5}
_MOST_ERROR = 5e-3
_CALLS = 16


class Problem:
    def __init__(self, batch: int, keys: int) -> None:
        torch.manual_seed(0)
        self.q = torch.randn(batch, HEADS, HEAD_DIM, device="cuda", dtype=torch.bfloat16)
        self.kv = torch.randn(2, batch, keys, KV_HEADS, HEAD_DIM, device="cuda", dtype=torch.bfloat16)
        self.table = torch.randperm(batch * keys // PAGE_SIZE, device="cuda").int().view(batch, -1)
        self.lengths = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
        self.slots = (self.table[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device="cuda")).flatten(1)

    def caches(self, format: str) -> list[bs.KVCache]:
        sizes = self.table.numel(), PAGE_SIZE, KV_HEADS, HEAD_DIM, format
        cache = bs.KVCache(*sizes, "cuda")
        cache.append(*self.kv.flatten(1, 2), self.slots.flatten())
        return [bs.KVCache(*sizes, data=cache.data.clone()) for _ in range(copies_for(cache.nbytes))]

    def ours(self, caches: list[bs.KVCache]) -> Call:
        return lambda n: bs.decode_attention(self.q, caches[n % len(caches)], self.table, self.lengths)

    def cudnn(self) -> Call:
        copies = [self.kv.transpose(2, 3).contiguous() for _ in range(copies_for(self.kv.nbytes))]

        def call(n: int) -> torch.Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return scaled_dot_product_attention(
                    self.q[:, :, None], *copies[n % len(copies)], enable_gqa=True
                )

        return call

    def error(self, cache: bs.KVCache, out: torch.Tensor) -> float:
        """Compares the last sequence with float64 attention over its dequantized keys and values."""
        k, v = cache.read(self.slots[-1], torch.float64)
        scores = torch.einsum("hgd,khd->hgk", self.q[-1].double().view(KV_HEADS, -1, HEAD_DIM), k)
        exact = torch.einsum("hgk,khd->hgd", (scores * HEAD_DIM**-0.5).softmax(-1), v).flatten(0, 1)
        return ((out[-1] - exact).norm() / exact.norm()).item()


def build_kernels() -> None:
    """Builds them side by side, where the first calls would build one after another."""
    target, recipes = target_of(torch.device("cuda", torch.cuda.current_device())), []
    for format in map(get_format, LEAST_SPEEDUPS):
        layout, wide = bs.KVCache(1, PAGE_SIZE, KV_HEADS, HEAD_DIM, format)._layout, torch.bfloat16
        recipes += plan_append(
            target, AppendSpec(format, format.rules[0], layout, wide, wide, torch.int64)
        ).recipes
        spec = DecodeSpec(format, layout, HEADS // KV_HEADS, wide, torch.int32, torch.int32)
        recipes += plan_decode(target, spec, (1, HEADS, HEAD_DIM), 1, 1).recipes
    load_all(recipes)


def measure(batch: int, keys: int) -> tuple[dict[str, float], float]:
    """Gives each contender's microseconds, and our largest error."""
    problem = Problem(batch, keys)
    caches = {format: problem.caches(format) for format in LEAST_SPEEDUPS}
    calls = max(_CALLS, *map(len, caches.values()))
    bursts = {format: Burst(problem.ours(each), calls) for format, each in caches.items()}
    times = race({"cuDNN": Burst(problem.cudnn(), calls), **bursts})
    return times, max(problem.error(each[0], bursts[format].last) for format, each in caches.items())


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.bench.attention", description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="also write every figure there")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a CUDA GPU, and a build of PyTorch that sees it")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, in microseconds\n")
    print(markdown_row(("Batch x keys", "cuDNN", *LEAST_SPEEDUPS, "Error")))
    times, misses = {}, []
    build_kernels()
    for shape in (*SHAPES, SHORT):
        times[shape], error = measure(*shape)
        cells = (f"{each:.1f}" for each in times[shape].values())
        print(markdown_row(("{} x {}".format(*shape), *cells, f"{error:.1e}")), flush=True)
        if not error <= _MOST_ERROR:
            misses.append(f"the result at {shape} is wrong, so its time means nothing")
    for format, least in LEAST_SPEEDUPS.items():
        speedup = geometric_mean(times[shape]["cuDNN"] / times[shape][format] for shape in SHAPES)
        print(f"{format} is {speedup:.2f} times as fast in geometric mean over the first three")
        if speedup < least:
            misses.append(f"{format} falls short of {least} times the speed of cuDNN")
        if times[SHORT][format] > times[SHORT]["cuDNN"]:
            misses.append(f"{format} is slower than cuDNN at {SHORT}")
    if args.json:
        args.json.write_text(json.dumps({str(shape): each for shape, each in times.items()}))
    if misses:
        sys.exit("\n".join(misses))


if __name__ == "__main__":
    main()

"""Measures how each op's time and memory grow when a size grows tenfold, and fails if they outgrow the work.

maint/run python -m maint.growth [--device cuda]

Time may grow as the arithmetic does, and memory only as the tensors that the call reads and writes. Time is
the least of three calls. Memory is the peak that PyTorch allocates during a call, which counts its results.
"""

import argparse
import inspect
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

import tl_blockscaled as bs
from tl_blockscaled.ops.prepare import lay_out

Call = Callable[[], Any]

_FACTOR = 10
_TIME_SLACK, _MEMORY_SLACK = 2.0, 1.5
"""The larger size falls out of the processor's caches, and a workspace may fill up only at that size."""
_WIDTH, _HEAD, _PAGE = 1024, 128, 16


class Case(NamedTuple):
    make: Callable[..., Call]
    axis: str
    """This names an argument of `make`, whose default is the usual size."""
    work: int = _FACTOR
    """The arithmetic grows this many times when that size grows tenfold."""
    data: int = _FACTOR
    """The tensors that the call reads and writes grow this many times."""

    @property
    def usual(self) -> int:
        return inspect.signature(self.make).parameters[self.axis].default


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def quantizer(op: Any, rows: int = 1024, k: int = _WIDTH, **options: Any) -> Call:
    return partial(op, normal(rows, k), **{"format": "nvfp4", **options})


def mixture(tokens: int = 1024, experts: int = 8, hidden: int = 256, has_gradient: bool = False) -> Call:
    """The tokens choose among the first eight experts, however many there are."""
    shapes = (experts, 2 * hidden, _WIDTH), (experts, _WIDTH, hidden)
    stacks = [lay_out(bs.quantize(normal(*each), "mxfp4"), torch.bfloat16) for each in shapes]
    x, routes = normal(tokens, _WIDTH), (torch.randint(8, (tokens, 2)), normal(tokens, 2))
    layer = partial(bs.moe, x.requires_grad_(has_gradient), *stacks, *routes)
    return (lambda: torch.autograd.grad(layer().sum(), x)) if has_gradient else layer


def appending(tokens: int = 1024, pages: int = 1024) -> Call:
    cache = bs.KVCache(pages, _PAGE, 8, _HEAD, "nvfp4")
    return partial(cache.append, *normal(2, tokens, 8, _HEAD), torch.randperm(pages * _PAGE)[:tokens])


def reading(tokens: int = 1024) -> Call:
    return partial(bs.KVCache(1024, _PAGE, 8, _HEAD, "nvfp4").read, torch.randperm(1024 * _PAGE)[:tokens])


def decoding(sequences: int = 2, keys: int = 2048, pages: int = 2048) -> Call:
    cache, table = (
        bs.KVCache(pages, _PAGE, 8, _HEAD, "nvfp4"),
        torch.randint(pages, (sequences, keys // _PAGE)),
    )
    return partial(
        bs.decode_attention, normal(sequences, 32, _HEAD), cache, table, torch.full((sequences,), keys)
    )


def prefill(heads: int = 2, tokens: int = 512) -> Call:
    """Only SM120 has these kernels, so another GPU runs them with software for its missing instructions."""
    q, k, v = normal(3, heads, tokens, _HEAD)
    is_emulated = q.is_cuda and torch.cuda.get_device_capability()[0] != 12
    return partial(bs.attention, q, k, v, causal=True, emulate="sm_120a" if is_emulated else None)


def training_step(recipe: str, tokens: int = 512, features: int = 512) -> Call:
    layer, x = bs.TrainingLinear(_WIDTH, features, recipe=recipe), normal(tokens, _WIDTH).requires_grad_()
    grad = normal(tokens, features)
    return lambda: torch.autograd.grad(layer(x), (x, layer.weight), grad)


CASES: dict[str, list[Case]] = {
    "quantize, stochastic": [Case(partial(quantizer, bs.quantize, rounding="stochastic"), "rows")],
    "quantize, 16x16": [Case(partial(quantizer, bs.quantize, block_rows=16), "k")],
    "quantize, given scales": [Case(partial(quantizer, bs.quantize, block_scales=1.0), "rows")],
    "quantize, transposed": [
        Case(partial(quantizer, bs.quantize, format=bs.Quantizer("fp8", transposed=True)), "rows")
    ],
    "quantize_both": [Case(partial(quantizer, bs.quantize_both, rotate=True), "rows")],
    "moe": [
        Case(mixture, "tokens"),
        Case(mixture, "hidden"),
        Case(mixture, "experts", work=1, data=1),
    ],
    "moe's gradient": [
        Case(partial(mixture, has_gradient=True), "tokens"),
        # On Hopper the backward pass undoes the repack of a whole stack, though it dequantizes one expert.
        Case(partial(mixture, has_gradient=True), "experts"),
    ],
    "KVCache.append": [Case(appending, "tokens"), Case(appending, "pages", work=1, data=1)],
    "KVCache.read": [Case(reading, "tokens")],
    "decode_attention": [
        Case(decoding, "sequences"),
        Case(decoding, "keys"),
        Case(decoding, "pages", work=1, data=1),
    ],
    "attention": [Case(prefill, "heads"), Case(prefill, "tokens", work=_FACTOR**2)],
    "TrainingLinear, nvfp4": [
        Case(partial(training_step, "nvfp4"), "tokens"),
        Case(partial(training_step, "nvfp4"), "features"),
    ],
    "TrainingLinear, qat": [Case(partial(training_step, "qat"), "tokens")],
}


def seconds_of(call: Call, device: str) -> float:
    """On the CPU it counts this process's own time, which other programs hardly disturb."""
    wait = torch.get_device_module(device).synchronize
    clock = time.process_time if device == "cpu" else time.perf_counter
    wait()
    start = clock()
    call()
    wait()
    return clock() - start


def peak_bytes_of(call: Call, device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda each: each.start_ns())
    return max(accumulate((each.nbytes() for each in events if each.name() == "[memory]"), initial=0))


def measure(case: Case, factor: int, device: str) -> tuple[float, int]:
    """Gives seconds and bytes. A first call builds the kernels."""
    with torch.device(device):
        call = case.make(**{case.axis: case.usual * factor})
    call()
    return min(seconds_of(call, device) for _ in range(3)), peak_bytes_of(call, device)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--only", default="", metavar="TEXT", help="a part of an op's name")
    args, failed = parser.parse_args(), False
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; leave --device out")
    if not (chosen := [(op, case) for op, cases in CASES.items() if args.only in op for case in cases]):
        parser.error(f"--only matches none of these: {'; '.join(CASES)}")
    # More threads would count their waiting as time, and the profiler would log each start and stop.
    torch.set_num_threads(1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    print(f"{'op':24}{'tenfold':16}{'ms':>9}{'grew':>7}{'work':>6}{'MB':>9}{'grew':>7}{'data':>6}")
    for op, case in chosen:
        (seconds, peak), (more_seconds, more_peak) = (measure(case, n, args.device) for n in (1, _FACTOR))
        slower, larger = more_seconds / seconds, max(more_peak, 1) / max(peak, 1)
        outgrows = slower > _TIME_SLACK * case.work or larger > _MEMORY_SLACK * case.data
        failed |= outgrows
        sizes = f"{case.axis}={case.usual}"
        print(
            f"{op:24}{sizes:16}{seconds * 1e3:9.2f}{slower:7.1f}{case.work:6}"
            f"{peak / 1e6:9.2f}{larger:7.1f}{case.data:6}{'  FAILED' * outgrows}",
            flush=True,
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

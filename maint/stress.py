"""Stresses the public ops on a GPU, against the CPU: random cases, repeats, streams, threads and size.

maint/run python -m maint.stress
maint/run python -m maint.stress --emulate sm_90a --cases 12 --repeats 2    # a rehearsal, with no GPU

Outputs start as 0xFF bytes, between guard bytes. N, K and the formats come from a short list, which keeps
the kernels few. M, the values, strides, offsets and experts' counts are random.
"""

import argparse
import math
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import tl_blockscaled as bs
from tl_blockscaled.ops.operands import activation_kind
from tl_blockscaled.ops.prepare import lay_out
from tl_blockscaled.ops.repacked import RepackedTensor

Result = torch.Tensor | bs.QuantizedTensor
_GUARD, _POISON, _EXPERTS, _PAGE_SIZE = 256, 0xFF, 3, 16


@dataclass(frozen=True)
class Family:
    """`format` is that of the weights, or of a quantizer's result."""

    op: str
    format: str
    k: int
    n: int = 0
    tokens: str = "bf16"
    prepared: bool = False


FAMILIES = (
    Family("quantize", "nvfp4", 464),
    Family("quantize", "mxfp6_e3m2", 261),
    Family("quantize", "fp8", 1040),
    Family("dequantize", "int4", 464),
    Family("rms_norm_quantize", "mxfp8", 1024),
    Family("linear", "nvfp4", 1344, 264, prepared=True),
    Family("linear", "nvfp4", 464, 33, "nvfp4"),
    Family("linear", "mxfp4", 1344, 264, "fp8", prepared=True),
    Family("linear", "int4", 1344, 264, "fp8", prepared=True),
    Family("linear", "mxfp8", 416, 72),
    Family("linear", "mxfp6_e2m3", 1344, 264, prepared=True),
    Family("linear", "uint4", 1300, 264, prepared=True),
    Family("linear", "fp8", 1344, 264, "fp8", prepared=True),
    Family("linear", "fp8_block", 1300, 264, "fp8_block", prepared=True),
    Family("gated_linear", "mxfp4", 416, 144, prepared=True),
    Family("grouped_linear", "nvfp4", 416, 144, prepared=True),
    Family("moe", "mxfp4", 416, 144, prepared=True),
    Family("decode_attention", "nvfp4", 128),
    Family("decode_attention", "mxfp8", 64),
)


class Guarded(TorchFunctionMode):
    """Poisons each empty tensor that this thread makes, and puts guard bytes on both sides of it."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func not in (torch.empty, torch.empty_like, torch.Tensor.new_empty) or not out.numel():
            return out
        buffer = torch.full((out.nbytes + 2 * _GUARD,), _POISON, dtype=torch.uint8, device=out.device)
        self._buffers.append(buffer)
        return buffer[_GUARD:-_GUARD].view(out.dtype).view(out.shape)

    def check(self) -> None:
        assert self._buffers, "no output was guarded"
        for buffer in self._buffers:
            guards = torch.cat([buffer[:_GUARD], buffer[-_GUARD:]])
            assert (guards == _POISON).all(), "a guard byte was overwritten"


@dataclass(frozen=True)
class Case:
    family: Family
    seed: int
    m: int

    def call(self, device: str, emulate: str | None = None) -> Callable[[], Result]:
        """The op, with operands that depend on the seed alone."""
        family, rng, generator = (
            self.family,
            random.Random(self.seed),
            torch.Generator().manual_seed(self.seed),
        )
        op, k = partial(getattr(bs, family.op), emulate=emulate), family.k

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator).bfloat16()

        offset, step = rng.choice([(0, 1), (0, 1), (8, 1), (1, 1), (0, 2)])
        wide = normal(self.m, offset + k * step) * 2.0 ** rng.randint(-4, 4)
        host, x = (each[:, offset::step] for each in (wide, wide.to(device)))
        if family.op == "quantize":
            return partial(op, x, family.format)
        if family.op == "dequantize":
            return partial(op, bs.quantize(host, family.format).to(device))
        if family.op == "rms_norm_quantize":
            return partial(op, x, normal(k).to(device), family.format)
        if family.op == "decode_attention":
            return _decoding(op, x, family.format, generator)
        if family.op == "moe":
            shapes = (_EXPERTS, family.n, k), (_EXPERTS, k, family.n // 2)
            stacks = [bs.quantize(normal(*each) / math.sqrt(k), family.format).to(device) for each in shapes]
            ids = torch.randint(-2, _EXPERTS + 2, (self.m, 2), generator=generator)
            routes = ids.to(device), normal(self.m, 2).to(device)
            return partial(op, x, *(laid_out(w, emulate) for w in stacks), *routes, out_dtype=torch.float32)
        a = x if family.tokens == "bf16" else bs.quantize(host, family.tokens).to(device)
        experts, counts = _EXPERTS if family.op == "grouped_linear" else 1, []
        parts = [bs.quantize(normal(family.n, k) / math.sqrt(k), family.format) for _ in range(experts)]
        w = (bs.stack(parts) if experts > 1 else parts[0]).to(device)
        if experts > 1:
            ends = sorted(rng.choice([0, self.m, rng.randint(0, self.m)]) for _ in range(experts))
            counts = [torch.tensor(ends).diff(prepend=torch.tensor([0])).to(device)]
        if family.prepared:
            w = laid_out(w, emulate, family.tokens)
        return partial(op, a, w, *counts, out_dtype=torch.float32)

    def check(self, actual: Result) -> None:
        expected, op = self.call("cpu")(), self.family.op
        if op in ("quantize", "dequantize"):
            assert same_bits(actual, expected), "the bytes differ from the CPU's"
        elif op == "rms_norm_quantize":
            # The order of the sum of squares moves a few values across a tie.
            ours, theirs = bs.dequantize(actual.cpu()), bs.dequantize(expected)
            assert (ours - theirs).norm() <= 1e-2 * theirs.norm(), "the values differ from the CPU's"
        else:
            # FP8 tensor cores keep about 13 bits of a sum, and what lies between two products is rounded.
            share = 2e-3 if self.family.tokens.startswith("fp8") else 5e-5
            share = {"moe": 4e-3, "decode_attention": 1e-2}.get(op, share)
            torch.testing.assert_close(
                actual.cpu(), expected, rtol=0, atol=share * float(expected.abs().max())
            )


def _decoding(op: Any, x: torch.Tensor, format: str, generator: torch.Generator) -> Callable[[], Result]:
    """Appends the rows of `x` as keys and values, and attends to them for a few sequences that share them."""
    tokens, size = x.shape
    pages = torch.randperm(-(-tokens // _PAGE_SIZE), generator=generator)
    slots = (pages[:, None] * _PAGE_SIZE + torch.arange(_PAGE_SIZE)).flatten()[:tokens].to(x.device)
    cache, table = (
        bs.KVCache(len(pages), _PAGE_SIZE, 1, size, format, x.device),
        pages.repeat(3, 1).to(x.device),
    )
    q = torch.randn(3, 2, 3, size, generator=generator).div(8).to(x)
    lengths = torch.randint(1, tokens + 1, (3,), generator=generator).to(x.device)

    def call() -> Result:
        cache.append(x[:, None], x.flip(0)[:, None], slots, **op.keywords)
        return op(q, cache, table, lengths)

    return call


def laid_out(w: bs.QuantizedTensor, emulate: str | None, tokens: str = "bf16") -> bs.QuantizedTensor:
    kind = activation_kind(tokens)
    return RepackedTensor(w, kind) if emulate == "sm_90a" else lay_out(w, kind)


def same_bits(first: Result, second: Result) -> bool:
    def stored(result: Result) -> list[torch.Tensor]:
        is_plain = isinstance(result, torch.Tensor)
        parts = [result] if is_plain else [result.codes, result.scales, result.tensor_scale]
        return [part.cpu().reshape(-1).view(torch.uint8) for part in parts if part is not None]

    return all(torch.equal(*pair) for pair in zip(stored(first), stored(second), strict=True))


@dataclass(frozen=True)
class Stress:
    cases: int
    repeats: int
    seed: int
    emulate: str | None

    @property
    def device(self) -> str:
        return "cpu" if self.emulate else "cuda"

    @property
    def sizes(self) -> tuple[int, ...]:
        """Values of M that lead to different kernels."""
        return (3,) if self.emulate else (3, 130, 2100)

    def of_family(self, family: Family) -> list[str]:
        """What failed among its share of the random cases, and among its repeats."""
        failures = []
        for seed in range(self.seed, self.seed + self.cases)[FAMILIES.index(family) :: len(FAMILIES)]:
            case = Case(family, seed, round(self.sizes[-1] ** random.Random(-seed - 1).random()))
            failures += attempt(case, partial(self._match, case))
        for m in self.sizes:
            case = Case(family, self.seed, m)
            failures += attempt(f"repeats of {case}", partial(self._repeat, case))
        return failures

    def _guarded(self, call: Callable[[], Result]) -> Result:
        with Guarded() as guards:
            result = call()
        guards.check()
        return result

    def _match(self, case: Case) -> None:
        case.check(self._guarded(case.call(self.device, self.emulate)))

    def _repeat(self, case: Case) -> None:
        call = case.call(self.device, self.emulate)
        case.check(first := call())
        assert all(same_bits(self._guarded(call), first) for _ in range(self.repeats)), "the bits vary"

    def side_by_side(self, case: Case) -> None:
        """The same kernel on other values: from one thread on two streams, then from a thread on each."""
        calls = [replace(case, seed=case.seed + i).call(self.device, self.emulate) for i in range(2)]
        alone = [call() for call in calls]
        streams = [None if self.emulate else torch.cuda.Stream() for _ in calls]
        self._wait()

        def run(side: int, count: int) -> list[Result]:
            with nullcontext() if self.emulate else torch.cuda.stream(streams[side]):
                return [calls[side]() for _ in range(count)]

        rounds = max(1, self.repeats // 10)
        results = [(side, run(side, 1)) for _ in range(rounds) for side in range(2)]
        with ThreadPoolExecutor(2) as pool:
            results += enumerate(pool.map(run, range(2), [rounds] * 2))
        self._wait()
        assert all(same_bits(each, alone[side]) for side, batch in results for each in batch), "the bits vary"

    def past_32_bits(self) -> None:
        """2^31 + 2^14 elements through `quantize`, `dequantize` and `linear`. A rehearsal has few rows."""
        rows, k, place = 3 if self.emulate else 2**17 + 1, 2**14, {"emulate": self.emulate}
        x = torch.full((rows, k), 6.0, dtype=torch.bfloat16, device=self.device)
        x[-1] = 96
        q = self._guarded(lambda: bs.quantize(x, "nvfp4", tensor_scale=1.0, **place))
        assert torch.equal(self._guarded(lambda: bs.dequantize(q, x.dtype, **place)), x), (
            "dequantize is wrong"
        )
        y = self._guarded(lambda: bs.linear(x, q[-2:], out_dtype=torch.float32, **place))
        assert torch.equal(y, x[:, :1].float() * x[-2:, 0].float() * k), "linear is wrong"

    def _wait(self) -> None:
        if not self.emulate:
            torch.cuda.synchronize()

    def failures(self, workers: int) -> Iterator[str]:
        # The workers compile, and leave their kernels on disk for the checks after them.
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:
            for failures in pool.map(self.of_family, FAMILIES):
                yield from failures
        for case in (Case(family, self.seed, m) for family in FAMILIES for m in self.sizes):
            yield from attempt(f"streams and threads of {case}", partial(self.side_by_side, case))
        yield from attempt("more than 2^31 elements", self.past_32_bits)


def attempt(name: object, check: Callable[[], None]) -> list[str]:
    try:
        check()
    except Exception as error:
        return [f"FAILED {name}: {type(error).__name__}: {error}"]
    return []


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=2000, help="random cases in all (2000)")
    parser.add_argument("--repeats", type=int, default=200, help="of each family at each size (200)")
    parser.add_argument("--seed", type=int, default=0, help="of the first case (0)")
    parser.add_argument("--workers", type=int, default=min(len(FAMILIES), os.cpu_count() or 1))
    parser.add_argument(
        "--emulate", metavar="ARCH", help="rehearse on the CPU, at small sizes and with no streams"
    )
    args = parser.parse_args(argv)
    if not args.emulate and not torch.cuda.is_available():
        parser.error("there is no GPU; rehearse with --emulate sm_90a --cases 12 --repeats 2")
    start, failed = time.monotonic(), 0
    for failure in Stress(args.cases, args.repeats, args.seed, args.emulate).failures(args.workers):
        print(failure, flush=True)
        failed += 1
    seconds = time.monotonic() - start
    where = f"a rehearsal of {args.emulate} on the CPU" if args.emulate else torch.cuda.get_device_name()
    print(f"{where}: {args.cases} cases, {args.repeats} repeats, {failed} failed, {seconds:.0f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())

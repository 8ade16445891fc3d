"""Puts a family through its checks, in a worker process."""

import faulthandler
import random
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import tl_blockscaled as bs

from .calls import Call, Draw, fixed_training_seed
from .comparisons import Results, have_same_bits
from .families import FAMILIES, Family
from .guards import are_intact, guardable_plans, guarding

_LARGE = "tensors past 2^31 elements"
JOBS = (_LARGE, *FAMILIES)

_MOST_FAILURES = 3
"""A job stops after this many, since more would only repeat them."""


@dataclass(frozen=True)
class Stress:
    cases: int
    repeats: int
    seed: int
    emulate: str | None
    seconds: int
    """A job that takes longer ends its process, and says where it was."""

    @property
    def device(self) -> str:
        return "cpu" if self.emulate else "cuda"

    def passes(self, job: str) -> bool:
        """Runs one of `JOBS`, and prints each failure at once."""
        failures = 0
        faulthandler.dump_traceback_later(self.seconds, exit=True)
        with guardable_plans(), fixed_training_seed():
            for name, check in self._checks(job):
                try:
                    check()
                except Exception:
                    print(f"FAILED {job}, {name}:\n{traceback.format_exc(-4)}", flush=True)
                    if (failures := failures + 1) == _MOST_FAILURES:
                        break
        faulthandler.cancel_dump_traceback_later()
        return not failures

    def _checks(self, job: str) -> Iterator[tuple[str, Callable[[], None]]]:
        if job == _LARGE:
            yield from (("a matrix", self._large_matrix), ("a cache", self._large_cache))
            return
        family = FAMILIES[job]
        sizes = family.sizes[:1] if self.emulate else family.sizes
        for m in sizes:
            yield f"repeats at M = {m}", partial(self._repeat, family, m)
            yield f"streams and threads at M = {m}", partial(self._side_by_side, family, m)
        for seed in range(self.seed, self.seed + self.cases)[list(FAMILIES).index(job) :: len(FAMILIES)]:
            m = round(sizes[-1] ** random.Random(-seed - 1).random())
            yield f"seed {seed} at M = {m}", partial(self._match, family, seed, m)

    def _call(self, family: Family, seed: int, m: int) -> Call:
        return family.make_call(Draw(seed, m, self.device, self.emulate))

    def _guarded(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with guarding() as guards:
            results = call(*args, **kwargs)
        assert are_intact(guards, self.device), "a guard byte was overwritten"
        return results

    def _match(self, family: Family, seed: int, m: int) -> None:
        family.check(self._guarded(self._call(family, seed, m)), seed, m)

    def _repeat(self, family: Family, m: int) -> None:
        """It waits for the GPU only at its end, since all the workers share that."""
        call, intact, same = self._call(family, self.seed, m), [], []
        family.check(first := call(), self.seed, m)
        for _ in range(self.repeats):
            with guarding() as guards:
                results = call()
            intact.append(are_intact(guards, self.device))
            same.append(have_same_bits(results, first))
        assert _all(intact), "a guard byte was overwritten"
        assert _all(same), "the bits vary"

    def _side_by_side(self, family: Family, m: int) -> None:
        """Runs one op on two sets of values: from one thread on two streams, then from a thread on each."""
        calls = [self._call(family, self.seed + side, m) for side in range(2)]
        alone = [call() for call in calls]
        streams = [None if self.emulate else torch.cuda.Stream() for _ in calls]
        self._wait()

        def run(side: int, count: int) -> list[Results]:
            with nullcontext() if self.emulate else torch.cuda.stream(streams[side]):
                return [calls[side]() for _ in range(count)]

        rounds = max(1, self.repeats // 10)
        results = [(side, run(side, 1)) for _ in range(rounds) for side in range(2)]
        with ThreadPoolExecutor(2) as pool:
            results += enumerate(pool.map(run, range(2), [rounds] * 2))
        self._wait()
        same = [have_same_bits(each, alone[side]) for side, batch in results for each in batch]
        assert _all(same), "the bits vary"

    def _large_matrix(self) -> None:
        """NVFP4 holds its 2^31 + 2^14 values exactly, both along its rows and down its columns."""
        (rows, k), run = (17, 256) if self.emulate else (2**17 + 1, 2**14), self._guarded_op
        x = torch.full((rows, k), 6.0, dtype=torch.bfloat16, device=self.device)
        x[-1] = 96
        q = run(bs.quantize, x, "nvfp4", tensor_scale=1.0)
        assert torch.equal(run(bs.dequantize, q, x.dtype), x), "quantize or dequantize is wrong"
        y = run(bs.linear, x, q[-2:], out_dtype=torch.float32)
        assert torch.equal(y, x[:, :1].float() * x[-2:, 0].float() * k), "linear is wrong"
        transposed = run(bs.quantize, x.T, "nvfp4", tensor_scale=1.0)
        assert torch.equal(run(bs.dequantize, transposed, x.dtype), x.T), "the transpose is wrong"
        both = run(bs.quantize_both, x, "nvfp4", tensor_scale=1.0)
        assert have_same_bits(both, (q, transposed)), "quantize_both is wrong"

    def _large_cache(self) -> None:
        """Its last page lies past 2^32 bytes. A token that sees one key gives that key's value."""
        pages, page_size, heads, size = 2 if self.emulate else 2**20, 16, 2, 128
        cache = bs.KVCache(pages, page_size, heads, size, "nvfp4", self.device)
        v = torch.full((1, heads, size), 6.0, dtype=torch.bfloat16, device=self.device)
        table, lengths = (
            torch.tensor(each, dtype=torch.int32, device=self.device) for each in ([[pages - 1]], [1])
        )
        cache.append(-v, v, table[0] * page_size, emulate=self.emulate)
        assert not cache.data[:-1].max(), "append wrote to another page"
        q = torch.zeros((1, 3 * heads, size), dtype=v.dtype, device=self.device)
        out = self._guarded_op(bs.decode_attention, q, cache, table, lengths)
        assert torch.equal(out, q + 6), "decode_attention is wrong"

    def _guarded_op(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._guarded(op, *args, emulate=self.emulate, **kwargs)

    def _wait(self) -> None:
        if not self.emulate:
            torch.cuda.synchronize()


def _all(flags: list[torch.Tensor]) -> bool:
    return not flags or bool(torch.stack(flags).all())

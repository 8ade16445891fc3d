"""Times our kernels and every peer's alike. It replays CUDA graphs in short bursts that alternate."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from ..integers import ceil_div
from ..tensor import QuantizedTensor

Name = TypeVar("Name")

Call = Callable[[int], torch.Tensor]
"""A call runs once on the nth of its copies of the data, counted modulo their number."""

ROTATED_BYTES = 256 << 20
"""This is several times a GPU's L2, so that no call finds its weights there."""

_REST_SECONDS = 0.02
_LONG_BURST_US = 1500


def copies_for(nbytes: int) -> int:
    return min(64, max(2, ceil_div(ROTATED_BYTES, nbytes)))


def clones(w: QuantizedTensor) -> list[QuantizedTensor]:
    """Copies the weights, prepared or not, until no call can find its own in L2."""
    return [w._with_parts(torch.clone) for _ in range(copies_for(w.nbytes))]


def burst_length(m: int, nbytes: int) -> int:
    """Counts the GEMMs in a burst, on weights of `nbytes`. Many large ones would reach the power limit."""
    return 4 * copies_for(nbytes) if m <= 256 else min(copies_for(nbytes), 7)


class Burst:
    """Holds `calls` calls in one graph. `last` is the output of the last of them."""

    def __init__(self, call: Call, calls: int) -> None:
        call(0)
        torch.cuda.synchronize()
        # A graph holds only the addresses of its inputs, and `call` keeps them alive.
        self._graph, self._call, self._calls = torch.cuda.CUDAGraph(), call, calls
        with torch.cuda.graph(self._graph):
            for index in range(calls - 1):
                call(index)
            self.last = call(calls - 1)

    def microseconds(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The first replay keeps the GPU busy while the timed one is launched.
        self._graph.replay()
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        elapsed = start.elapsed_time(end) * 1e3
        # Without a rest, whoever comes next would be timed at the power limit.
        if elapsed > _LONG_BURST_US:
            time.sleep(_REST_SECONDS)
        return elapsed / self._calls


class HostBurst:
    """Holds one call on the CPU, to race like a `Burst`."""

    def __init__(self, call: Call) -> None:
        self._call, self.last = call, call(0)

    def microseconds(self) -> float:
        start = time.perf_counter()
        self.last = self._call(0)
        return (time.perf_counter() - start) * 1e6


def race(bursts: Mapping[Name, Burst | HostBurst], rounds: int = 7) -> dict[Name, float]:
    """Gives each contender's median microseconds per call."""
    laps = [{name: burst.microseconds() for name, burst in bursts.items()} for _ in range(rounds)]
    return {name: statistics.median(lap[name] for lap in laps) for name in bursts}

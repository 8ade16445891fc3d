"""Says which keys each sequence of a batch has, and deals them out to the blocks.

A step is 16 keys, and a lap is one step for each warp of a block. The laps of all units (see `merge.Unit`)
lie end to end, and each block takes an equal run of them. So the GPU is evenly loaded whatever the lengths,
which only the kernel reads.
"""

from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

import tilelang.language as T

from ...backends.kv_cache import STEP_KEYS
from ...integers import ceil_div
from ...macros import variable
from ...macros.bits import WARP_LANES, scan_lanes
from ...specs.kv_cache import MOST_KEYS


class Span(NamedTuple):
    """Gives the keys, from `first` to `end`, that any new token of a sequence of `length` sees."""

    length: Any
    first: Any
    end: Any
    laps: Any
    """Each unit of the sequence takes this many, and at least one, in which it may write zeros."""


@dataclass(frozen=True)
class Run:
    """A block takes the laps from `first` to `end`. Only the last runs are shorter than `laps`."""

    laps: Any
    first: Any
    end: Any
    sequence: Any
    start: Any
    """This sequence, whose laps begin at `start`, is the run's first or lies a little before it."""


class Batch(NamedTuple):
    """Holds what the kernel is told of its sequences."""

    page_size: int
    warps: int
    Table: Any
    Lengths: Any
    pages: Any
    tokens: Any
    window: Any

    def span(self, sequence: Any) -> Span:
        length = variable(T.cast(T.max(T.min(variable(self.Lengths[sequence]), MOST_KEYS), 0), "int32"))
        end = variable(T.min(length, T.cast(self.Table.shape[1], "int32") * self.page_size))
        first = variable(T.min(T.max(variable(T.max(length - self.tokens + 1, 0)) - self.window, 0), end))
        laps = ceil_div(end - first // STEP_KEYS * STEP_KEYS, STEP_KEYS * self.warps)
        return Span(length, first, end, variable(T.max(laps, 1)))

    @T.inline
    def run_of(self, block: Any, blocks: Any, units: Any) -> Run:
        """Finds a block's run. A sequence has so many `units`, and each lane adds up some sequences' laps."""
        count, lane = T.cast(self.Lengths.shape[0], "int32"), T.get_thread_binding() % WARP_LANES
        own, each = T.alloc_var("int32"), variable(ceil_div(count, WARP_LANES))
        own = 0
        for n in T.serial(each):
            span = self.span(variable(T.min(lane * each + n, count - 1)))
            own += T.Select(lane * each + n < count, span.laps * units, 0)
        up_to_lane = scan_lanes(add, own)
        total = variable(T.shfl_sync(up_to_lane, WARP_LANES - 1))
        laps = variable(T.truncdiv(total + blocks - 1, blocks))
        first = variable(T.min(block * laps, total))
        earlier = variable(T.cast(T.popcount(T.cast(T.ballot(up_to_lane <= first), "uint32")), "int32"))
        start = variable(T.shfl_sync(up_to_lane - own, earlier % WARP_LANES))
        return Run(laps, first, T.bind(variable(T.min(first + laps, total))), earlier * each, start)

    def look_up(self, sequence: Any, span: Span, step: Any) -> Any:
        """Gives the table's entry for the step's key n, in lanes n and n + 16."""
        key = T.min(step * STEP_KEYS + T.get_thread_binding() % STEP_KEYS, span.end - 1)
        return self.Table[T.int64(sequence), variable(T.cast(key, "uint32") // self.page_size)]

    def page(self, entry: Any) -> Any:
        """Gives a page that is safe to read, whatever the table says."""
        return T.Select(self._has(entry), T.cast(entry, "int32"), 0)

    def doubts(self, span: Span, step: Any, entry: Any) -> Any:
        """Gives a word that is zero if the step needs no mask.

        Bit n is set if the step's key n is not there, and bit n + 16 if some token may not see it.
        """
        lane = T.get_thread_binding() % WARP_LANES
        key, is_upper = variable(step * STEP_KEYS + lane % STEP_KEYS), lane >= STEP_KEYS
        first = T.Select(is_upper, span.length - self.window, span.first)
        end = T.Select(is_upper, span.length - self.tokens + 1, span.end)
        return T.cast(T.ballot(T.Or(T.Or(key < first, key >= end), T.Not(self._has(entry)))), "uint32")

    def sees(self, span: Span, token: Any, key: Any) -> Any:
        position = span.length - self.tokens + token
        return T.And(key <= position, position - key < self.window)

    def _has(self, entry: Any) -> Any:
        return T.cast(entry, unsigned := f"u{self.Table.dtype}") < T.cast(self.pages, unsigned)

"""Builds the kernel that attends to a paged cache with a few tokens, where reading it is the whole cost.

A lap is one step for each warp of a block. The laps of all units lie end to end, and each block takes an
equal run of them. So the GPU is evenly loaded whatever the lengths, which only the kernel reads.
"""

import math
from functools import partial
from operator import add
from typing import Any, NamedTuple

import tilelang.language as T

from ...backends.kv_cache import MMA_ROWS, PARTIAL_EXTRA, STEP_KEYS, DecodeTile
from ...integers import ceil_div
from ...macros.bits import WARP_LANES, scan_lanes, variable
from ...macros.jobs import wait_for_inputs
from ...runtime import Target
from ...specs.kv_cache import MOST_KEYS, DecodeSpec
from ...specs.operands import dtype_name
from .decode_warp import WarpAttention
from .merge import COLUMNS, PASS_CONFIGS, Partial, Unit, result_types


class Span(NamedTuple):
    """Some token of a sequence of `length` sees each of the keys from `first` to `end`."""

    length: Any
    first: Any
    end: Any
    laps: Any
    """Each unit of the sequence takes this many, and at least one, in which it may write zeros."""


class Batch(NamedTuple):
    """Holds what the kernel is told of its sequences."""

    spec: DecodeSpec
    tile: DecodeTile
    Table: Any
    Lengths: Any
    pages: Any
    tokens: Any
    window: Any
    cuts: Any
    """If it is zero, a unit counts as one lap, and so no blocks share it."""

    def span(self, sequence: Any) -> Span:
        length = variable(T.cast(T.max(T.min(variable(self.Lengths[sequence]), MOST_KEYS), 0), "int32"))
        end = variable(T.min(length, T.cast(self.Table.shape[1], "int32") * self.spec.layout.tokens))
        first = variable(T.min(T.max(variable(T.max(length - self.tokens + 1, 0)) - self.window, 0), end))
        laps = ceil_div(end - first // STEP_KEYS * STEP_KEYS, STEP_KEYS * self.tile.warps)
        return Span(length, first, end, variable(T.Select(self.cuts != 0, T.max(laps, 1), 1)))

    def look_up(self, sequence: Any, span: Span, step: Any) -> Any:
        """Starts to load the page of the step's key n, in lanes n and n + 16."""
        key = step * STEP_KEYS + T.get_thread_binding() % STEP_KEYS
        column = variable(T.truncdiv(T.min(key, span.end - 1), self.spec.layout.tokens))
        return self.Table[T.int64(sequence), column]

    def doubts(self, span: Span, step: Any, page: Any) -> Any:
        """Sets bit n if the step's key n is not there, and bit n + 16 if some token may not see it."""
        lane = T.get_thread_binding() % WARP_LANES
        key, is_upper = variable(step * STEP_KEYS + lane % STEP_KEYS), lane >= STEP_KEYS
        first = T.Select(is_upper, span.length - self.window, span.first)
        end = T.Select(is_upper, span.length - self.tokens + 1, span.end)
        return T.cast(T.ballot(T.Or(T.Or(key < first, key >= end), T.Not(self.has(page)))), "uint32")

    def has(self, page: Any) -> Any:
        return T.And(page >= 0, page < self.pages)

    def sees(self, span: Span, token: Any, key: Any) -> Any:
        position = span.length - self.tokens + token
        return T.And(key <= position, position - key < self.window)


@T.macro
def _find_run(batch: Batch, units: Any, block: Any, blocks: Any) -> tuple[Any, ...]:
    """Gives the laps in a block's run, where its own starts and ends, and the first sequence with its start.

    Each lane sums up a run of sequences.
    """
    count, lane = T.cast(batch.Lengths.shape[0], "int32"), T.get_thread_binding() % WARP_LANES
    own, sequence, start = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
    each = variable(ceil_div(count, WARP_LANES))
    own = 0
    for n in T.serial(each):
        laps = batch.span(variable(T.min(lane * each + n, count - 1))).laps
        own += T.Select(lane * each + n < count, laps * units, 0)
    up_to_lane = scan_lanes(add, own)
    total = variable(T.shfl_sync(up_to_lane, WARP_LANES - 1))
    run = variable(T.truncdiv(total + blocks - 1, blocks))
    first = variable(T.min(block * run, total))
    earlier = variable(T.popcount(T.cast(T.ballot(up_to_lane <= first), "uint32")))
    sequence = T.cast(earlier, "int32") * each
    start = T.shfl_sync(up_to_lane - own, T.cast(earlier, "int32") % WARP_LANES)
    return run, first, variable(T.min(first + run, total)), sequence, start


@T.macro
def _attend(
    batch: Batch,
    unit: Unit,
    span: Span,
    steps: tuple[Any, Any],
    warp: WarpAttention,
    operands: tuple[Any, ...],
) -> None:
    """Takes this warp's share of the `steps`. It loads the next keys and values as it frees registers."""
    Q, Data, factor = operands
    sequence, head, stride = unit.sequence, unit.kv_head, batch.tile.warps
    step, page, doubts = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("uint32")
    named, end = T.alloc_var(batch.Table.dtype), steps[1]
    step = steps[0]
    # TileLang would cut a branch into one for each statement, if its condition were not bound to a name.
    has_any = step < end
    if has_any:
        named = batch.look_up(sequence, span, step)
    places = [unit.place(first + warp.g) for first in range(0, unit.rows, MMA_ROWS)]
    warp.start(Q, [(T.int64(sequence) * batch.tokens + token, own) for token, own in places])
    if has_any:
        doubts = batch.doubts(span, step, named)
        page = T.Select(batch.has(named), T.cast(named, "int32"), 0)
        named = batch.look_up(sequence, span, step + stride)
        warp.keys.load(Data, head, step, page)
        warp.values.load(Data, head, step, page)
        while step < end:
            warp.score(factor)
            own_doubts = doubts
            if own_doubts != 0:
                warp.mask(own_doubts, step, partial(batch.sees, span), [token for token, _ in places])
            step += stride
            has_more = step < end
            if has_more:
                doubts = batch.doubts(span, step, named)
                page = T.Select(batch.has(named), T.cast(named, "int32"), 0)
                named = batch.look_up(sequence, span, step + stride)
                warp.keys.load(Data, head, step, page)
            warp.accumulate()
            if has_more:
                warp.values.load(Data, head, step, page)


def decode_kernel(spec: DecodeSpec, tile: DecodeTile, target: Target) -> Any:
    """Writes `Out` for each unit that one block takes whole. `merge_kernel` finishes the others."""
    sequences, threads, across = T.dynamic("sequences"), tile.warps * WARP_LANES, spec.head_dim // COLUMNS
    out_type, partials_type = result_types(spec, tile.rows)

    def strided(name: str, shape: tuple[Any, Any], dtype: Any) -> Any:
        return T.StridedTensor(shape, (T.dynamic(f"{name}_stride", "int64"), 1), dtype_name(dtype))

    q_type = strided("q", (T.dynamic("queries"), spec.layout.heads * spec.group * spec.head_dim), spec.dtype)

    @T.prim_func
    def decode_attention(
        Q: q_type,  # type: ignore[valid-type]
        Data: T.Tensor((T.dynamic("bytes", "int64"),), "uint8"),  # type: ignore[valid-type]
        Table: strided("table", (sequences, T.dynamic("width")), spec.page_type),  # type: ignore[valid-type]
        Lengths: T.Tensor((sequences,), dtype_name(spec.length_type)),  # type: ignore[valid-type]
        Out: out_type,  # type: ignore[valid-type]
        Partials: partials_type,  # type: ignore[valid-type]
        Owned: T.Tensor((T.dynamic("blocks"), 2), "int32"),  # type: ignore[valid-type]
        pages: T.int32,
        tokens: T.int32,
        window: T.int32,
        cuts: T.int32,
        score_factor: T.float32,
        out_factor: T.float32,
    ) -> None:
        T.annotate_pass_configs(PASS_CONFIGS)
        with T.Kernel(Owned.shape[0], threads=threads) as block:
            T.annotate_min_blocks_per_sm(tile.blocks_per_sm)
            of_warps = T.alloc_shared((tile.warps, tile.rows, spec.head_dim + PARTIAL_EXTRA), "float32")
            lap, sequence, start = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
            thread, batch = (
                T.get_thread_binding(),
                Batch(spec, tile, Table, Lengths, pages, tokens, window, cuts),
            )
            units = variable(Unit.tiles(spec, tile.rows, tokens) * spec.layout.heads)
            # After a shuffle, ptxas knows that a warp branches as one.
            number = variable(T.shfl_sync(thread // WARP_LANES, 0))
            wait_for_inputs(target.dependent_launch)
            run, first, end, found, its_start = _find_run(
                batch, units, block, T.cast(Owned.shape[0], "int32")
            )
            lap = first
            sequence = found
            start = its_start
            if thread == 0:
                Owned[block, 0] = 0
                Owned[block, 1] = 0
            while lap < end:
                span = batch.span(sequence)
                if lap >= start + span.laps * units:
                    start += span.laps * units
                    sequence += 1
                else:
                    named = variable(sequence * units + T.truncdiv(lap - start, span.laps))
                    unit = Unit.numbered(spec, tile.rows, tokens, named)
                    done = variable(T.truncmod(lap - start, span.laps))
                    laps = variable(T.min(span.laps - done, end - lap))
                    if thread == 0 and done == 0 and laps < span.laps:
                        Owned[block, 0] = named
                        Owned[block, 1] = T.truncdiv(lap + span.laps - 1, run) - block + 1
                    begin, last = span.first // STEP_KEYS + done * tile.warps, ceil_div(span.end, STEP_KEYS)
                    last = T.Select(done + laps == span.laps, last, begin + laps * tile.warps)
                    steps = variable(begin + number), variable(T.Select(span.first < span.end, last, 0))
                    slot = variable(T.Select(laps == span.laps, -1, 2 * block + T.cast(done == 0, "int32")))
                    lap += laps
                    warp = WarpAttention(spec, tile.rows, target.arch)
                    _attend(
                        batch,
                        unit,
                        span,
                        steps,
                        warp,
                        (Q, Data, variable(score_factor * (warp.unit / math.log(2)))),
                    )
                    warp.store(of_warps, number, unit.own_rows)
                    T.sync_threads()
                    for turn in T.serial(ceil_div(tile.rows * across, threads)):
                        row = (turn * threads + thread) // across
                        if row < unit.own_rows:
                            merged = Partial(spec.head_dim, thread % across * COLUMNS)
                            merged.add(of_warps, tile.warps, lambda n: (n, row))  # noqa: B023
                            if slot < 0:
                                merged.finish(Out, unit, row, out_factor)
                            else:
                                merged.store(Partials, slot, row)
                    T.sync_threads()

    return decode_attention

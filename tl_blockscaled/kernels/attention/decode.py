# mypy: disable-error-code="valid-type"
"""Builds the kernel that attends to a paged cache with a few tokens, where reading it is the whole cost."""

from functools import partial
from typing import Any

import tilelang.language as T

from ...backends.kv_cache import MMA_ROWS, PARTIAL_EXTRA, STEP_KEYS, DecodeTile
from ...integers import ceil_div
from ...macros import variable
from ...macros.bits import WARP_LANES
from ...macros.instructions import wait_for_inputs
from ...runtime import Target
from ...specs.kv_cache import DecodeSpec
from ...specs.operands import dtype_name
from .decode_batch import Batch, Span
from .decode_warp import WarpAttention
from .merge import COLUMNS, PASS_CONFIGS, Partial, Unit, result_types


def decode_kernel(spec: DecodeSpec, tile: DecodeTile, target: Target) -> Any:
    """Writes `Out` for each unit that one block takes whole. `merge_kernel` finishes the others."""
    sequences, threads, across = T.dynamic("sequences"), tile.warps * WARP_LANES, spec.head_dim // COLUMNS
    out_type, partials_type = result_types(spec, tile.rows)

    def strided(name: str, shape: tuple[Any, Any], dtype: Any) -> Any:
        return T.StridedTensor(shape, (T.dynamic(f"{name}_stride", "int64"), 1), dtype_name(dtype))

    q_type = strided("q", (T.dynamic("queries"), spec.layout.heads * spec.group * spec.head_dim), spec.dtype)

    @T.macro
    def attend(
        Q: Any, Data: Any, factor: Any, batch: Batch, unit: Unit, span: Span, first: Any, end: Any
    ) -> Any:
        """Takes this warp's steps, from `first` on. Each step's page is looked up two steps before."""
        warp = WarpAttention(spec, tile.rows, target.arch)
        step, page = T.alloc_var("int32"), T.alloc_var("int32")
        entry, next_doubts = T.alloc_var(batch.Table.dtype), T.alloc_var("uint32")
        step = first
        # TileLang would cut a branch into one for each statement, if its condition were not bound to a name.
        has_any = step < end
        if has_any:
            entry = batch.look_up(unit.sequence, span, step)
        places = [unit.place(row + warp.g) for row in range(0, tile.rows, MMA_ROWS)]
        queries = [
            warp.fetch(Q, T.int64(unit.sequence) * batch.tokens + token, head) for token, head in places
        ]
        warp.reset()
        if has_any:
            next_doubts = batch.doubts(span, step, entry)
            page = batch.page(entry)
            entry = batch.look_up(unit.sequence, span, step + tile.warps)
            warp.keys.load(Data, unit.kv_head, step, page)
            warp.values.load(Data, unit.kv_head, step, page)
            warp.take_queries(queries, factor)
            while step < end:
                doubts, first_key = variable(next_doubts), variable(step * STEP_KEYS)
                if doubts != 0:
                    warp.drop_values(doubts)
                keys, values = warp.decode()
                step += tile.warps
                next_doubts = batch.doubts(span, step, entry)
                page = batch.page(entry)
                entry = batch.look_up(unit.sequence, span, step + tile.warps)
                warp.score(keys)
                # ptxas waits for all loads at once, so the values' must not start later than the keys'.
                has_more = step < end
                if has_more:
                    warp.keys.load(Data, unit.kv_head, step, page)
                    warp.values.load(Data, unit.kv_head, step, page)
                if doubts != 0:
                    warp.mask(doubts, first_key, partial(batch.sees, span), [token for token, _ in places])
                warp.accumulate(values)
        return warp

    @T.macro
    def merge_warps(of_warps: Any, unit: Unit, slot: Any, Out: Any, Partials: Any, factor: Any) -> None:
        """A negative `slot` means that the block has taken the whole unit."""
        thread = T.get_thread_binding()
        T.sync_threads()
        for turn in T.serial(ceil_div(tile.rows * across, threads)):
            row = (turn * threads + thread) // across
            if row < unit.own_rows:
                merged = Partial(spec.head_dim, thread % across * COLUMNS)
                merged.add(of_warps, tile.warps, partial(_in_row, row))
                if slot < 0:
                    merged.finish(Out, unit, row, factor)
                else:
                    merged.store(Partials, slot, row)
        T.sync_threads()

    @T.prim_func
    def decode_attention(
        Q: q_type,
        Data: T.Tensor((T.dynamic("bytes", "int64"),), "uint8"),
        Table: strided("table", (sequences, T.dynamic("width")), spec.page_type),
        Lengths: T.Tensor((sequences,), dtype_name(spec.length_type)),
        Out: out_type,
        Partials: partials_type,
        Owned: T.Tensor((T.dynamic("blocks"), 2), "int32"),
        pages: T.int32,
        tokens: T.int32,
        window: T.int32,
        score_factor: T.float32,
        out_factor: T.float32,
    ) -> None:
        T.annotate_pass_configs(PASS_CONFIGS)
        with T.Kernel(Owned.shape[0], threads=threads) as block:
            T.annotate_min_blocks_per_sm(tile.blocks_per_sm)
            of_warps = T.alloc_shared((tile.warps, tile.rows, spec.head_dim + PARTIAL_EXTRA), "float32")
            lap, sequence, start = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
            batch = Batch(spec.layout.tokens, tile.warps, Table, Lengths, pages, tokens, window)
            thread, units = (
                T.get_thread_binding(),
                variable(Unit.tiles(spec, tile.rows, tokens) * spec.layout.heads),
            )
            # After a shuffle, ptxas knows that a warp branches as one.
            own_warp = variable(T.shfl_sync(thread // WARP_LANES, 0))
            wait_for_inputs(target.dependent_launch)
            run = batch.run_of(block, T.cast(Owned.shape[0], "int32"), units)
            lap = run.first
            sequence = run.sequence
            start = run.start
            if thread == 0:
                Owned[block, 0] = 0
                Owned[block, 1] = 0
            while lap < run.end:
                span = batch.span(sequence)
                if lap >= start + span.laps * units:
                    start += span.laps * units
                    sequence += 1
                else:
                    number = variable(sequence * units + T.truncdiv(lap - start, span.laps))
                    unit = Unit.numbered(spec, tile.rows, tokens, number)
                    done = variable(T.truncmod(lap - start, span.laps))
                    laps = variable(T.min(span.laps - done, run.end - lap))
                    if thread == 0 and done == 0 and laps < span.laps:
                        Owned[block, 0] = number
                        Owned[block, 1] = T.truncdiv(lap + span.laps - 1, run.laps) - block + 1
                    slot = variable(T.Select(laps == span.laps, -1, 2 * block + T.cast(done == 0, "int32")))
                    lap += laps

                    first = span.first // STEP_KEYS + done * tile.warps
                    end = T.min(first + laps * tile.warps, ceil_div(span.end, STEP_KEYS))
                    steps = variable(first + own_warp), variable(T.Select(span.first < span.end, end, 0))
                    warp = attend(Q, Data, score_factor, batch, unit, span, *steps)
                    warp.store(of_warps, own_warp, unit.own_rows)
                    merge_warps(of_warps, unit, slot, Out, Partials, out_factor)

    return decode_attention


def _in_row(row: Any, warp: Any) -> tuple[Any, Any]:
    return warp, row

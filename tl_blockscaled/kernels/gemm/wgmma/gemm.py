"""16-bit or FP8 activations x 4-bit weights on Hopper's wgmma.

The operands are swapped: weights are decoded into the register operand, and tokens are the instruction's N.
One warp feeds a ring of stages by TMA. Blocks are persistent, or else a cluster of them shares one tile's K.
"""

from typing import Any

import tilelang.language as T

from ....layouts.strips import STRIP_ROWS
from ....macros import instructions
from ....macros.lookup import hold_int4_constants
from ....tiling.decoding import Decoding
from ..decoding import OWN_SYNCHRONISATION, TOKEN_TYPES, DecodingGemm, stage_table, table_param
from .cluster import reduce_share
from .consumer import Consumer, sync_consumers
from .output import store_directly, store_staged
from .ring import alloc_ring
from .share import Share
from .tile import WgmmaTile


def wgmma_gemm(problem: DecodingGemm, decoding: Decoding, tile: WgmmaTile, sm_count: int) -> Any:
    """(A, W, Table, a_scale, w_scale, bias, Y). W is strips; `Table` is the decoding's, if it has one."""
    tile.check(decoding)
    m, n, epilogue = problem.rows(), problem.weight_rows, problem.epilogue
    grid = problem.grid(m, tile.tokens, tile.channels, alignments=(1, STRIP_ROWS))
    if tile.staged != (problem.fusion is not None) or (grid.experts and tile.split_k > 1):
        raise ValueError(
            f"{tile!r} must be staged for a fusion and only then, and cannot split an expert's K"
        )
    strips_shape = decoding.strips.shape(n, problem.k)
    steps = -(-strips_shape[1] // tile.records)
    workers = grid.tiles if tile.split_k > 1 else T.min(grid.tiles, sm_count * tile.blocks_per_sm)

    def turns(worker: Any) -> Any:
        return 1 if tile.split_k > 1 else T.truncdiv(grid.tiles - worker + workers - 1, workers)

    @T.prim_func
    def wgmma(
        A: T.Tensor((m, problem.token_k), TOKEN_TYPES[decoding.operand]),  # type: ignore[valid-type]
        W: T.Tensor(strips_shape, "uint32"),  # type: ignore[valid-type]
        Table: table_param(decoding),  # type: ignore[valid-type]
        a_scale: epilogue.a_scale_param(m),  # type: ignore[valid-type]
        w_scale: epilogue.w_scale_param(n),  # type: ignore[valid-type]
        bias: epilogue.bias_param(n),  # type: ignore[valid-type]
        Y: problem.out_param(m),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        finish = problem.declare_finish(Y)
        with T.Kernel(
            workers * tile.split_k,
            threads=tile.threads,
            cluster_dims=tile.split_k if tile.split_k > 1 else None,
        ) as block:
            T.import_source(instructions.SOURCE)
            T.annotate_min_blocks_per_sm(tile.blocks_per_sm)
            ring = alloc_ring(tile, decoding)
            thread = T.get_thread_binding()
            worker, rank = block // tile.split_k, block % tile.split_k
            first_step, last_step = rank * steps // tile.split_k, (rank + 1) * steps // tile.split_k
            problem.wait_for_inputs()

            if thread >= tile.consumer_threads:
                T.dec_max_nreg(tile.producer_registers)
                if thread < tile.consumer_threads + 32:
                    ring.start()
                    walker = grid.walk(finish)
                    for turn in T.serial(turns(worker)):
                        at = walker.place(worker + turn * workers)
                        if at.found:
                            for step in T.serial(first_step, last_step):
                                ring.fill(A, W, at.token, at.channel // STRIP_ROWS, step)
            else:
                T.inc_max_nreg(tile.consumer_registers)
                table = stage_table(decoding, Table) if decoding.uses_table else None
                if decoding.uses_table:
                    sync_consumers(tile)
                lookup = hold_int4_constants() if decoding.is_fp8 and decoding.is_integer else table
                consumer, walker = Consumer.alloc(tile, decoding, ring), grid.walk(finish)
                consumer.start()
                for turn in T.serial(turns(worker)):
                    at = walker.place(worker + turn * workers)
                    if at.found:
                        share = Share(tile, at, rank)
                        operands = share.load(epilogue, decoding.unit, n, a_scale, w_scale, bias)
                        if finish is not None:
                            finish.prefetch(at, tile.tokens, tile.channels, thread)
                        if grid.experts is None:
                            consumer.multiply(first_step, last_step, lookup)
                        else:
                            consumer.multiply_rows(at.end_row - at.token, steps, lookup, tile.widths)
                        if tile.split_k == 1:
                            ring.release_previous()
                        sums = (
                            consumer.acc
                            if tile.split_k == 1
                            else reduce_share(share, consumer.acc, ring.tokens)
                        )
                        share.apply(epilogue, operands, sums)
                        if finish is None:
                            store_directly(share, sums, Y)
                        else:
                            store_staged(share, sums, finish)
                        if tile.split_k > 1:
                            T.cluster_wait()
                consumer.finish()
                if finish is not None:
                    finish.clear_rest(walker, block, workers * tile.split_k, thread, tile.consumer_threads)

    return wgmma

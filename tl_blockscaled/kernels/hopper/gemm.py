"""16-bit or FP8 activations x 4-bit weights on Hopper's wgmma.

The operands are swapped: weights are decoded into the register operand, and tokens are the instruction's N.
One warp feeds a ring of stages by TMA. Blocks are persistent, or else a cluster of them shares one tile's K.
"""

from typing import Any

import tilelang.language as T

from ...layouts.strips import STRIP_ROWS
from ...macros import instructions
from ...macros.lookup import hold_int4_constants
from ...tiling.decoding import Decoding
from ..decoding import OWN_SYNCHRONISATION, TOKEN_TYPES, DecodingGemm, stage_table, table_param
from ..raster import place
from .consumer import Consumer, sync_consumers
from .output import TileOutput
from .ring import alloc_ring
from .tile import PRODUCER_REGISTERS, WgmmaTile


def wgmma_gemm(problem: DecodingGemm, decoding: Decoding, tile: WgmmaTile, sm_count: int) -> Any:
    """(A, W, Table, a_scale, w_scale, bias, Y). W is strips; `Table` is the decoding's, if it has one."""
    tile.check(decoding)
    m, n, epilogue = problem.rows(), problem.n, problem.epilogue
    output = TileOutput(tile, epilogue, n, decoding.unit)
    strips_shape = decoding.strips.shape(n, problem.k)
    steps = -(-strips_shape[1] // tile.records)
    channel_tiles, token_tiles = -(-n // tile.channels), T.ceildiv(m, tile.tokens)
    tiles = channel_tiles * token_tiles
    workers = tiles if tile.split_k > 1 else T.min(tiles, sm_count * tile.blocks_per_sm)

    def turns(worker: Any) -> Any:
        return 1 if tile.split_k > 1 else T.truncdiv(tiles - worker + workers - 1, workers)

    def first_token_and_strip(index: Any) -> tuple[Any, Any]:
        token_tile, channel_tile = place(index, token_tiles, channel_tiles, tile.tokens)
        return token_tile * tile.tokens, channel_tile * tile.strips

    @T.prim_func
    def wgmma(
        A: T.Tensor((m, problem.token_k), TOKEN_TYPES[decoding.operand]),  # type: ignore[valid-type]
        W: T.Tensor(strips_shape, "uint32"),  # type: ignore[valid-type]
        Table: table_param(decoding),  # type: ignore[valid-type]
        a_scale: epilogue.a_scale_param(m),  # type: ignore[valid-type]
        w_scale: epilogue.w_scale_param(n),  # type: ignore[valid-type]
        bias: epilogue.bias_param(n),  # type: ignore[valid-type]
        Y: epilogue.out_param(m, n),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        with T.Kernel(
            workers * tile.split_k,
            threads=tile.threads,
            cluster_dims=tile.split_k if tile.split_k > 1 else None,
        ) as block:
            T.import_source(instructions.SOURCE)
            T.annotate_min_blocks_per_sm(tile.blocks_per_sm)
            ring = alloc_ring(tile, decoding)
            thread = T.get_thread_binding()
            warp, lane = thread // 32, thread % 32
            worker, rank = block // tile.split_k, block % tile.split_k
            first_step, last_step = rank * steps // tile.split_k, (rank + 1) * steps // tile.split_k
            problem.wait_for_inputs()

            if thread >= tile.consumer_threads:
                T.dec_max_nreg(PRODUCER_REGISTERS)
                if thread < tile.consumer_threads + 32:
                    ring.start()
                    for turn in T.serial(turns(worker)):
                        first_token, first_strip = first_token_and_strip(worker + turn * workers)
                        for step in T.serial(first_step, last_step):
                            ring.fill(A, W, first_token, first_strip, step)
            else:
                T.inc_max_nreg(tile.consumer_registers)
                table = stage_table(decoding, Table) if decoding.uses_table else None
                if decoding.uses_table:
                    sync_consumers(tile)
                is_int4_lookup = decoding.is_fp8 and decoding.is_integer
                lookup = hold_int4_constants() if is_int4_lookup else table
                consumer = Consumer.alloc(tile, decoding, ring)
                consumer.start()
                for turn in T.serial(turns(worker)):
                    first_token, first_strip = first_token_and_strip(worker + turn * workers)
                    channel = T.alloc_var(
                        "int32", (first_strip + warp * tile.fragments) * STRIP_ROWS + 2 * (lane // 4)
                    )
                    token = T.alloc_var("int32", first_token + 2 * (lane % 4))
                    operands = output.load_operands(channel, w_scale, bias)
                    consumer.multiply(first_step, last_step, lookup)
                    if tile.split_k == 1:
                        ring.release_previous()
                        output.store(consumer.acc, Y, token, channel, a_scale, operands)
                    else:
                        output.reduce_and_store(
                            consumer.acc, ring.tokens, rank, Y, token, channel, a_scale, operands
                        )
                consumer.finish()

    return wgmma

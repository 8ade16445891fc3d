"""16-bit activations x NVFP4 weights on Hopper's wgmma.

The operands are swapped: weights are decoded into the register operand, and tokens are the instruction's N.
One warp feeds a ring of stages by TMA. Blocks are persistent, or else a cluster of them shares one tile's K.
"""

from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from ...layouts.strips import (
    RECORD_CODE_WORDS,
    RECORD_K,
    RECORD_WORDS,
    STRIP_BITS,
    STRIP_CODES,
    STRIP_ROWS,
    STRIP_SCALES,
)
from ...macros import instructions
from ...macros.decode import DECODERS
from ...macros.instructions import prefetch_l2, spread_half
from ..decoding import MMA_TYPES, OWN_SYNCHRONISATION, DecodingGemm
from .output import TileOutput
from .tile import WgmmaTile

_SWIZZLE_128B = 1
_RASTER_TOKENS = 1024
"""Tiles are visited in bands of this many tokens, so that one wave shares its operands in L2."""


def wgmma_gemm(problem: DecodingGemm, tile: WgmmaTile, sm_count: int) -> Any:
    """(A, W, SFW, a_scale, w_scale, bias, Y). W is strips, which hold their scales, so SFW is unused."""
    m, n, k, epilogue = problem.rows(), problem.n, problem.k, problem.epilogue
    decoder, mma_type = DECODERS[problem.dtype], MMA_TYPES[problem.dtype]
    output = TileOutput(tile, epilogue, n)
    strips, records = STRIP_CODES.tiles((n, k))
    steps = -(-records // tile.records)
    channel_tiles, token_tiles = -(-n // tile.channels), T.ceildiv(m, tile.tokens)
    tiles = channel_tiles * token_tiles
    workers = tiles if tile.split_k > 1 else T.min(tiles, sm_count * tile.blocks_per_sm)
    band = max(1, _RASTER_TOKENS // tile.tokens)
    batches = 4 * tile.records // tile.batch

    def origin(index: Any) -> tuple[Any, Any]:
        """A tile's first token and first strip."""
        first, within = index // (band * channel_tiles) * band, index % (band * channel_tiles)
        height = T.min(band, token_tiles - first)
        return (first + T.truncmod(within, height)) * tile.tokens, T.truncdiv(within, height) * tile.strips

    def turns(worker: Any) -> Any:
        return 1 if tile.split_k > 1 else T.truncdiv(tiles - worker + workers - 1, workers)

    @T.macro
    def place(index: Any) -> tuple[Any, Any]:
        """`origin`, held in variables: TileLang would repeat its divisions at every use."""
        token, strip = T.alloc_var("int32"), T.alloc_var("int32")
        token = origin(index)[0]
        strip = origin(index)[1]
        return token, strip

    @T.macro
    def advance(ring: Any) -> None:
        ring[0] += 1
        if ring[0] == tile.stages:
            ring[0] = 0
            ring[1] ^= 1

    @T.macro
    def produce(A: Any, W: Any, shared: Any, worker: Any, first_step: Any, last_step: Any) -> None:
        tokens, weights, full, empty = shared
        ring = T.alloc_local((2,), "int32")
        T.clear(ring)
        for turn in T.serial(turns(worker)):
            token, strip = place(worker + turn * workers)
            for step in T.serial(first_step, last_step):
                stage = ring[0]
                T.assume(stage >= 0 and stage < tile.stages)
                T.mbarrier_wait_parity(empty[stage], ring[1] ^ 1)
                record = step * tile.records
                T.tma_copy(
                    W[strip : strip + tile.strips, record : record + tile.records, :],
                    weights[stage, :, :, :],
                    barrier=full[stage],
                    leader_scope_threads=32,
                )
                for i in T.unroll(tile.records):
                    T.tma_copy(
                        A[token : token + tile.tokens, (record + i) * RECORD_K : (record + i + 1) * RECORD_K],
                        tokens[stage * tile.records + i, :, :],
                        barrier=full[stage],
                        leader_scope_threads=32,
                    )
                if T.shuffle_elect(32):
                    T.mbarrier_arrive(full[stage])
                advance(ring)

    @T.macro
    def read_record(
        weights: Any, stage: Any, record: int, warp: Any, lane: Any, codes: Any, factors: Any
    ) -> None:
        scales = T.alloc_local((2,), "uint32")
        for fragment in T.unroll(tile.fragments):
            strip = warp * tile.fragments + fragment
            T.ptx_ldmatrix(
                T.bool(False),
                4,
                T.access_ptr(weights[stage, strip, record, 4 * lane], "r", extent=4),
                T.access_ptr(codes[fragment, 0], "w", extent=4),
            )
            word = RECORD_CODE_WORDS + STRIP_SCALES.offset((2 * (lane // 4), 0), STRIP_SCALES.tile) // 4
            scales[0:2] = T.lds64(weights[stage, strip, record, word])
            for row in (0, 1):
                for pair in (0, 1):
                    factors[fragment, row, pair] = decoder.scales(
                        scales[row], scales[row], 2 * pair, 2 * pair + 1, same_row=True
                    )

    @T.macro
    def release_previous(empty: Any, ring: Any, lane: Any) -> None:
        if lane == 0:
            T.mbarrier_arrive(empty[T.Select(ring[0] == 0, tile.stages - 1, ring[0] - 1)])

    @T.macro
    def consume_stage(
        shared: Any, descriptor: Any, ring: Any, is_first: Any, warp: Any, lane: Any, a: Any, acc: Any
    ) -> None:
        _, weights, full, empty = shared
        codes = T.alloc_local((tile.fragments, 4), "uint32")
        factors = T.alloc_local((tile.fragments, 2, 2), "uint32")
        stage = ring[0]
        T.assume(stage >= 0 and stage < tile.stages)
        T.mbarrier_wait_parity(full[stage], ring[1])
        for batch in tuple(range(batches)):
            # Decode into one half of `a` while the previous batch still reads the other.
            slices = tuple(
                enumerate(range(batch * tile.batch, (batch + 1) * tile.batch), batch % 2 * tile.batch)
            )
            for slot, k16 in slices:
                if k16 % 4 == 0:
                    read_record(weights, stage, k16 // 4, warp, lane, codes, factors)
                for fragment in T.unroll(tile.fragments):
                    for register in (0, 1, 2, 3):
                        factor = spread_half(factors[fragment, register % 2, k16 % 4 // 2], k16 % 2)
                        a[slot, fragment, register] = decoder.weights(
                            codes[fragment, k16 % 4], STRIP_BITS[register], factor
                        )
            T.warpgroup_fence_operand(
                a[batch % 2 * tile.batch, 0, 0], num_regs=tile.batch * tile.fragments * 4
            )
            T.warpgroup_arrive()
            for slot, k16 in slices:
                for fragment in T.unroll(tile.fragments):
                    T.ptx_wgmma_rs(
                        "float32",
                        f"m64n{tile.tokens}k16",
                        True,
                        mma_type,
                        mma_type,
                        "fp32",
                        a.data,
                        (slot * tile.fragments + fragment) * 4,
                        descriptor.data,
                        (stage * tile.records + k16 // 4) * (tile.token_record_bytes // 16) + k16 % 4 * 2,
                        acc.data,
                        fragment * tile.tokens // 2,
                        1,
                        1,
                        1,
                    )
            T.warpgroup_commit_batch()
            T.warpgroup_wait(1)
            if batch == 0 and not is_first:
                release_previous(empty, ring, lane)
        advance(ring)

    @T.prim_func
    def wgmma(
        A: T.Tensor((m, k), problem.dtype),  # type: ignore[valid-type]
        W: T.Tensor((strips, records, RECORD_WORDS), "uint32"),  # type: ignore[valid-type]
        SFW: T.Tensor((1,), "float32"),  # type: ignore[valid-type]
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
            tokens = T.alloc_shared((tile.token_records, tile.tokens, RECORD_K), problem.dtype)
            weights = T.alloc_shared((tile.stages, tile.strips, tile.records, RECORD_WORDS), "uint32")
            T.annotate_layout({tokens: make_swizzled_layout(tokens)})
            full = T.alloc_barrier([1] * tile.stages)
            empty = T.alloc_barrier([4 * tile.consumers] * tile.stages)
            shared = (tokens, weights, full, empty)

            thread = T.get_thread_binding()
            warp, lane = thread // 32, thread % 32
            worker, rank = block // tile.split_k, block % tile.split_k
            first_step, last_step = rank * steps // tile.split_k, (rank + 1) * steps // tile.split_k

            ahead = min(
                tile.prefetch_records,
                steps // tile.split_k * tile.records,
                records - (tile.split_k - 1) * steps // tile.split_k * tile.records,
            )
            if ahead > 0 and thread < tile.strips and origin(worker)[1] + thread < strips:
                prefetch_l2(
                    W[origin(worker)[1] + thread, first_step * tile.records, 0], ahead * RECORD_WORDS * 4
                )
            problem.wait_for_inputs()

            if thread >= tile.consumer_threads:
                T.dec_max_nreg(tile.producer_registers)
                if thread < tile.consumer_threads + 32:
                    produce(A, W, shared, worker, first_step, last_step)
            else:
                T.inc_max_nreg(tile.consumer_registers)
                a = T.alloc_local((2 * tile.batch, tile.fragments, 4), "uint32")
                acc = T.alloc_local((tile.fragments, tile.tokens // 8, 4), "float32")
                descriptor = T.alloc_wgmma_desc()
                T.initialize_wgmma_descriptor(descriptor, tokens.access_ptr("r"), _SWIZZLE_128B, 1, 64)
                ring = T.alloc_local((2,), "int32")
                T.clear(ring)
                for turn in T.serial(turns(worker)):
                    first_token, first_strip = place(worker + turn * workers)
                    channel = T.alloc_var(
                        "int32", (first_strip + warp * tile.fragments) * STRIP_ROWS + 2 * (lane // 4)
                    )
                    token = T.alloc_var("int32", first_token + 2 * (lane % 4))
                    operands = output.load_operands(channel, w_scale, bias)
                    T.clear(acc)
                    T.warpgroup_fence_operand(acc, num_regs=tile.accumulators)
                    for step in T.serial(first_step, last_step):
                        consume_stage(shared, descriptor, ring, step == first_step, warp, lane, a, acc)
                    T.warpgroup_wait(0)
                    T.warpgroup_fence_operand(acc, num_regs=tile.accumulators)
                    if tile.split_k == 1:
                        release_previous(empty, ring, lane)
                        output.store(acc, Y, token, channel, a_scale, operands)
                    else:
                        output.reduce_and_store(acc, tokens, rank, Y, token, channel, a_scale, operands)

    return wgmma

"""Multiplies a few tokens of 16-bit or FP8 activations by 4-bit weights, whose reading is the whole cost.

Weights go from global memory straight to registers, and take the 16-row side of `mma.sync`. A block owns a
few strips of rows for all of K. Its warps take turns along K, and add their sums in a fixed order at the end.
"""

from functools import partial
from operator import add
from typing import Any

import tilelang.language as T

from ....backends.decoding.configs import SmallMConfig
from ....layouts.strips import RECORD_K, STRIP_ROWS
from ....macros import instructions
from ....macros.codes import SOURCE
from ....macros.jobs import Job, Jobs, wait_for_inputs
from ....macros.output import OutputParameters
from ....macros.prepared.decoding import TOKEN_TYPES, table_param
from ....macros.roles import OWN_SYNCHRONISATION
from ....runtime import Target
from ....specs.epilogue import ROW_PADDING
from ....specs.gemm import GemmSpec
from ....toolchain.targets import VECTOR_BYTES
from .pairs import PairStep
from .quads import QuadStep
from .step import Held
from .weights import RowMajorWeights, StripWeights

_FINISHING_THREADS = 64


def small_m_gemm(spec: GemmSpec, tile: SmallMConfig, target: Target, static_m: int | None) -> Any:
    """If the weights are repacked, `W` is strips and `SFW` is the decoding's table."""
    m, n, k, decoding = static_m or T.dynamic("m"), spec.weight_rows, spec.token_k, spec.decoding
    assert decoding is not None
    weights = StripWeights(decoding.strips, n, k) if spec.storage else RowMajorWeights(decoding.format, n, k)
    scales_param = weights.scales_param() if isinstance(weights, RowMajorWeights) else table_param(decoding)
    stepper: Any = (QuadStep if decoding.is_fp8 else PairStep)(tile, decoding, weights)  # type: ignore[arg-type]
    strips, records, _ = decoding.strips.shape(n, k)
    steps, vector_k = -(-records * RECORD_K // stepper.k), VECTOR_BYTES // decoding.operand.itemsize
    groups, threads = tile.groups, 32 * tile.warps
    ahead = min(tile.prefetch_steps, records)

    @T.macro
    def load(A: Any, W: Any, SFW: Any, held: Held, slot: int, origin: Any, step: Any) -> None:
        first_token, first_strip, g, q = origin
        for strip in T.unroll(tile.strips):
            overhangs = strips % tile.strips != 0 or spec.experts is not None
            source = T.int64(T.min(first_strip + strip, strips - 1) if overhangs else first_strip + strip)
            stepper.load_weights(W, SFW, source, step, g, q, held, slot * tile.strips + strip)
        for group in T.unroll(groups):
            token = T.int64(T.min(first_token + 8 * group + g, m - 1))
            for half in (0, 1):
                column = step * stepper.k + (2 * q + half) * vector_k
                inside = None if k == steps * stepper.k else column < k
                held.tokens[slot * groups + group, 4 * half : 4 * half + 4] = T.ldg128(
                    A[token, column], inside
                )

    @T.macro
    def store(acc: Any, job: Job, output: OutputParameters) -> None:
        sums = T.alloc_shared((tile.warps * tile.tokens, tile.channels + ROW_PADDING), "float32")
        total, thread = T.alloc_local((1,), "float32"), T.get_thread_binding()
        for strip in T.unroll(tile.strips):
            for token in T.unroll(2 * groups):
                for row in T.unroll(2):
                    line = thread // 32 * tile.tokens + 8 * (token // 2) + 2 * (thread % 4) + token % 2
                    column = STRIP_ROWS * strip + thread % 32 // 4 * 2 + row
                    sums[line, column] = acc[strip, token // 2, 2 * row + token % 2]
        T.sync_threads()
        for batch in T.unroll(T.ceildiv(tile.tokens * tile.channels, threads)):
            index = batch * threads + thread
            token, channel = index // tile.channels, index % tile.channels
            row, column = job.token + token, job.channel + channel
            if token < tile.tokens and row < m and column < n:
                total[0] = sums[token, channel]
                for other in T.unroll(1, tile.warps):
                    total[0] += sums[other * tile.tokens + token, channel]
                value = output.scaled_inside(total[0] * decoding.unit, row, column)
                if output.staging is None:
                    output.out[T.int64(row), column] = value
                else:
                    sums[token, channel] = value
        if output.staging is not None:
            T.sync_threads()
            if thread < _FINISHING_THREADS:
                rows = (tile.tokens, tile.tokens, partial(add, job.token))
                output.staging.finish(
                    sums, 0, output.staging.begin(sums, *rows, job, thread, _FINISHING_THREADS)
                )

    @T.prim_func
    def small_m(
        A: T.Tensor((m, k), TOKEN_TYPES[decoding.operand]),  # type: ignore[valid-type]
        W: weights.codes_param(),  # type: ignore[valid-type]
        SFW: scales_param,  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        output, jobs = OutputParameters.of(spec, m, target.arch), Jobs(tile.work(spec, target, m))
        with T.Kernel(jobs.blocks, threads=threads) as block:
            T.import_source(instructions.SOURCE + SOURCE)
            T.annotate_min_blocks_per_sm(tile.blocks_per_sm)
            codes = T.alloc_local((tile.depth * tile.strips, stepper.code_words), "uint32")
            scales = T.alloc_local((tile.depth * tile.strips, 2), "uint32")
            tokens = T.alloc_local((tile.depth * groups, 8), "uint32")
            acc = T.alloc_local((tile.strips, groups, 4), "float32")

            thread = T.get_thread_binding()
            warp, g, q = thread // 32, thread % 32 // 4, thread % 4
            if spec.experts is not None:
                wait_for_inputs(target.dependent_launch)
            jobs.start(block)
            job = jobs[0]
            first_strip = job.channel // STRIP_ROWS
            held, origin = Held(codes, scales, tokens), (job.token, first_strip, g, q)
            if spec.experts is None:
                stream = thread % weights.prefetch_streams
                prefetched = first_strip + thread // weights.prefetch_streams
                if ahead and prefetched < T.min(first_strip + tile.strips, strips):
                    weights.prefetch(W, prefetched, stream, ahead)
                wait_for_inputs(target.dependent_launch)

            if job.found:
                T.clear(acc)
                for slot in tuple(range(tile.depth)):
                    if warp + slot * tile.warps < steps:
                        load(A, W, SFW, held, slot, origin, warp + slot * tile.warps)
                lookup = stepper.alloc_lookup(SFW)
                stride = tile.depth * tile.warps
                for turn in T.unroll(T.ceildiv(steps, stride), unroll_factor=1):
                    for slot in tuple(range(tile.depth)):
                        step = turn * stride + slot * tile.warps + warp
                        if step < steps:
                            stepper.multiply(held, slot, step, q, lookup, acc)
                        if step + stride < steps:
                            load(A, W, SFW, held, slot, origin, step + stride)
                store(acc, job, output)
            output.clear_rest(jobs, threads)

    return small_m
